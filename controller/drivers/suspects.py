"""Builds that have cost nodes. An edit or a rollback ends a rollout's ledger, but must not end what it has shown.

Say the build for a new kernel hangs its canary, and the admin then mistypes the image. The rollback wants that very
build again for the nodes that wait, and so does a revert of the typo. It is a *suspect* by then, so no further node
gets it until the admin retries with that build in the spec.
"""

from collections.abc import Mapping

from controller.stored import digests
from controller.stored.ledger import LOSSES, Entry
from controller.stored.revisions import Fate

# An annotation holds 256 KiB, and most of that is the ledger's.
_MOST_KEPT, _LONGEST_MESSAGE = 50, 500


def with_suspects(fate: Fate, more: Mapping[str, tuple[str, str]]) -> Fate:
    """The fate with those too. A suspect keeps its first cause, and the oldest give way if there are too many."""
    new = ((key, (reason, text[:_LONGEST_MESSAGE])) for key, (reason, text) in more.items() if key not in fate.suspects)
    return fate._replace(suspects=dict([*fate.suspects.items(), *new][-_MOST_KEPT:]))


def decisive_losses(fate: Fate) -> list[Entry]:
    """The ledger's losses of nodes that had a new driver, where they have failed its build or halted the rollout."""
    losses = (each for each in fate.ledger.failed.values() if each.reason in LOSSES and _blames_a_new_driver(each))
    return [each for each in losses if each.is_canary or fate.halt or each.key in fate.failed_builds]


def _blames_a_new_driver(entry: Entry) -> bool:
    return entry.was_given and not entry.is_good and any(map(digests.kernel_of_culprit, entry.culprits))


def before_forgetting(fate: Fate) -> Fate:
    """The fate with the suspects that its ledger shows."""
    return with_suspects(fate, {each.key: (each.reason, each.told) for each in decisive_losses(fate)})
