"""Runs many histories, or replays one with a trace."""

import argparse
import gc
import sys
import time
import traceback
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context

from controller.node.transitions import Move
from tests.simulation.history import play


def _verdict(seed, *, crowded):
    try:
        operator = play(seed, crowded=crowded).operator
    except Exception as error:
        return seed, str(error) if isinstance(error, AssertionError) else repr(error), set(), 0.0
    return seed, None, operator.moves, operator.idle_seconds


def _run(seeds, jobs, crowded):
    verdict = partial(_verdict, crowded=crowded)
    began, failed, idle, unreached = time.monotonic(), 0, 0.0, set(Move.__members__)
    with get_context("fork").Pool(jobs) if jobs > 1 else nullcontext() as pool:
        verdicts = pool.imap(verdict, seeds, chunksize=20) if pool else map(verdict, seeds)
        for seed, violation, moves, idle_seconds in verdicts:
            unreached, idle = unreached - moves, idle + idle_seconds
            if violation is not None:
                failed += 1
                print(f"seed {seed}: {violation[:300]}", flush=True)
    took = time.monotonic() - began
    print(f"{len(seeds)} histories from seed {seeds[0]} in {took:.0f} s, {len(seeds) / took:.1f} a second")
    print(f"Passes that wrote nothing took {idle / jobs / took:.0%} of that")
    print(f"Moves that none of them made: {', '.join(sorted(unreached)) or 'none'}")
    if failed:
        print(f"To see one: python -m tests.simulation{' --crowded' * crowded} --replay SEED")
    return failed


def _replay(seed, crowded):
    trace, failure = [], ""
    try:
        play(seed, trace, crowded=crowded)
    except Exception as error:
        trace += getattr(error, "__notes__", ())
        failure = f"VIOLATION: {error}" if isinstance(error, AssertionError) else traceback.format_exc()
    print("\n".join([*trace, failure]).rstrip())
    return int(bool(failure))


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=1000, metavar="N")
    parser.add_argument("--first-seed", type=int, default=0, metavar="S")
    parser.add_argument("--jobs", type=int, default=1, metavar="J", help="processes to run them in")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run this one, and print all that happens")
    parser.add_argument("--crowded", action="store_true", help="larger fleets, with each plan compared to a fresh one")
    options = parser.parse_args(arguments)
    if options.histories < 1 or options.jobs < 1:
        parser.error("--histories and --jobs must be at least 1")
    if options.replay is None:
        count = options.histories
        failed = _run(range(options.first_seed, options.first_seed + count), options.jobs, options.crowded)
    else:
        count, failed = 1, _replay(options.replay, options.crowded)
    print(f"{count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    # As the operator does.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    sys.exit(main())
