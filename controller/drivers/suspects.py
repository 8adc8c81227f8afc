"""Builds that nodes were lost with. An edit or a rollback ends a rollout's ledger, but not what that has shown.

Say the build for a new kernel hangs its canary, and the admin then mistypes the image. The rollback wants that very
build again for the nodes that wait, and so does a revert of the typo. It is a *suspect* by then, so no further node
gets it until the admin retries.
"""

from collections import Counter
from collections.abc import Mapping

from controller.snapshot.problem import Problem
from controller.stored import digests
from controller.stored.ledger import LOSSES, Entry
from controller.stored.revisions import Fate, Suspect

# An annotation holds 256 KiB, and most of that is the ledger's.
_MOST_KEPT, _LONGEST_MESSAGE = 50, 500


def with_suspects(fate: Fate, more: Mapping[str, Suspect]) -> Fate:
    """The fate with those too. A suspect keeps its first cause, and the oldest give way if there are too many."""
    new = [
        (key, suspect._replace(message=suspect.message[:_LONGEST_MESSAGE]))
        for key, suspect in more.items()
        if key not in fate.suspects
    ]
    return fate._replace(suspects=dict([*fate.suspects.items(), *new][-_MOST_KEPT:])) if new else fate


def in_its_ledger(fate: Fate) -> dict[str, Suspect]:
    """By key, the new drivers that have failed by a loss, or have lost more than one node in a rollout that halted."""
    losses = [each for each in fate.ledger.failed.values() if each.reason in LOSSES and _kernel_blamed(each)]
    counts = Counter(each.key for each in losses for _ in range(1 + each.is_repeat))
    return {
        each.key: Suspect(_kernel_blamed(each), each.reason, each.told)
        for each in reversed(losses)
        if each.is_canary or each.key in fate.failed_builds or (fate.halt and counts[each.key] > 1)
    }


def _kernel_blamed(entry: Entry) -> str:
    """The kernel of the new driver that the failure is blamed on. Empty if it is blamed on none."""
    kernels = map(digests.kernel_of_culprit, entry.culprits) if entry.was_given and not entry.is_good else ()
    return next(filter(None, kernels), "")


def before_forgetting(fate: Fate) -> Fate:
    """The fate with the suspects that its ledger shows."""
    return with_suspects(fate, in_its_ledger(fate))


def why_held_back(suspect: Suspect) -> Problem:
    held_back = f"No further node gets that build for kernel {suspect.kernel} until kmod-operator retry is run."
    return Problem(suspect.reason, f"{suspect.message} {held_back}")
