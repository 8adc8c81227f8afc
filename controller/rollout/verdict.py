"""Rule 3, the verdict: faults roll back, losses only halt. It follows from the ledger alone.

A *fault* is evidence against the build, such as a failed load. A *loss* is a changed node that went down, rebooted
unasked or was deleted, for a cause that is unknown.

Say 100 nodes are being upgraded, with maxFailures at its 1%. If the canary hangs, the build has failed and the fleet
goes back. Once the canary has soaked, a spot node that vanishes is tolerated, and a second one halts the rollout: no
node that serves is touched until the admin retries or undoes. Two nodes whose load fails would roll it back instead.
"""

from collections import defaultdict
from typing import NamedTuple

from api.v1alpha1.upgrade import UpgradePolicy
from controller.snapshot.problem import Problem
from controller.stored.ledger import IN_A_ROW, Entry, Ledger


class Verdict(NamedTuple):
    """What the ledger's failures mean for the rollout."""

    # Fails the revision that is on trial.
    fatal: Entry | None = None
    # By key, the builds that have failed with nothing to go back to. No further node gets one.
    failed_builds: dict[str, Problem] = {}  # noqa: RUF012 (never changed)
    # Nodes may go nowhere but to a good build.
    halt: Problem | None = None
    # We start no further node. One that joins gets the last good build if there is one, and else the new one.
    stall: Problem | None = None
    # Only makes the policy Stalled.
    alarm: Problem | None = None


def _count(entries: list[Entry]) -> int:
    return sum(1 + entry.is_repeat for entry in entries)


def tolerated_losses(upgrade: UpgradePolicy, fleet: int) -> int:
    """How many nodes of a fleet of that size may be lost. One always may, since any fleet loses a node now and then."""
    return max(upgrade.tolerated_failures(fleet), 1)


def judge(ledger: Ledger, upgrade: UpgradePolicy, *, on_trial: bool) -> Verdict:
    """Works out the verdict from the ledger.

    A first driver is judged for each kernel by itself, since its failure on one says nothing of another.
    """
    tolerated = upgrade.tolerated_failures(ledger.fleet)
    upgrades, by_build = list[Entry](), defaultdict[str, list[Entry]](list)
    for entry in ledger.failed.values():
        if entry.culprits and entry.was_given:
            (upgrades if on_trial and not entry.is_first_install else by_build[entry.key]).append(entry)
    failed_builds = {key: why for key, entries in by_build.items() if (why := _why_failed(entries, tolerated))}
    return Verdict(_fatal(upgrades, tolerated), failed_builds, _halt(ledger, upgrade), _stall(ledger), _alarm(ledger))


def _fatal(entries: list[Entry], tolerated: int) -> Entry | None:
    """The failure that rolls an upgrade back, if any: a fault past maxFailures, or a canary's fault or loss."""
    faults = [entry for entry in entries if not entry.is_loss]
    return faults[0] if _count(faults) > tolerated else next((entry for entry in entries if entry.is_canary), None)


def _why_failed(entries: list[Entry], tolerated: int) -> Problem | None:
    """Why a build with nothing to go back to has failed, or None.

    One odd node does not fail a first driver: a fault that left the canary alive earns it a second.
    """
    canaries = [entry for entry in entries if entry.is_canary]
    faults = [entry for entry in entries if not entry.is_loss]
    decisive = next((entry for entry in canaries if entry.is_loss or not entry.is_first_install), None)
    if not decisive and (len(canaries) > 1 or _count(faults) > max(tolerated, 1)):
        decisive = faults[0]
    return decisive and Problem(decisive.reason, f"{decisive.told} No other node of its kind gets that build.")


def _halt(ledger: Ledger, upgrade: UpgradePolicy) -> Problem | None:
    """Why losses halt the rollout, or None.

    One loss is always tolerated, unless the node had not got the build yet: then the change itself may be unsafe.
    """
    losses = [entry for entry in ledger.failed.values() if entry.is_loss and not entry.is_good]
    early = [entry for entry in losses if not entry.was_given]
    late = [entry for entry in losses if entry.was_given and not entry.is_canary]
    if not early and _count(late) <= tolerated_losses(upgrade, ledger.fleet):
        return None
    names = ", ".join(dict.fromkeys(entry.node for entry in late[-5:] if entry.node))
    what = f"{early[0].told} It did not have the new build." if early else f"Nodes were lost: {names}. {late[-1].told}"
    return Problem("RolloutHalted", f"{what} Healthy nodes stay as they are. Run kmod-operator retry, or undo.")


def _stall(ledger: Ledger) -> Problem | None:
    """Stops the rollout after three excused losses in a row.

    An autoscaler that removes each node as we empty it would otherwise have us evict for ever.
    """
    if not ledger.has_a_row_of_excuses:
        return None
    last = f", most recently {ledger.last_excused}" if ledger.last_excused else ""
    message = f"Something else has removed or rebooted three changed nodes in a row{last}."
    return Problem("NodesKeepGoing", f"{message} No further node starts until kmod-operator retry is run.")


def _alarm(ledger: Ledger) -> Problem | None:
    if len(ledger.lost_joiners) < IN_A_ROW:
        return None
    names = ", ".join(sorted(ledger.lost_joiners)[:5])
    return Problem("JoinersLost", f"Nodes in a row went down or rebooted soon after they had got the driver: {names}.")


def untolerated(ledger: Ledger, upgrade: UpgradePolicy) -> set[str]:
    """The UIDs of the failed nodes that keep their places even when they are deleted."""
    entries = list(ledger.failed.values())
    is_past = _count(entries) > tolerated_losses(upgrade, ledger.fleet)
    return {
        uid
        for (uid, _), each in ledger.failed.items()
        if is_past or (each.is_loss and (each.is_canary or not each.was_given))
    }
