"""All that a ledger forgets, and when. Otherwise it only grows, or loses a node that has come through after all.

| When                        | Failures kept                                    | Changed nodes kept   | Proofs kept |
|-----------------------------|--------------------------------------------------|----------------------|-------------|
| an edit to the operands     | losses, and faults of first drivers              | all, and failed ones | none        |
| another driver, or a revert | the same, of the builds that the spec still has  | all                  | none        |
| a retry                     | none                                             | all                  | unfailed    |
| a rollback begins           | none                                             | all                  | none        |
| a deletion begins           | none                                             | none                 | none        |
| the rollout ends            | of the builds that have failed, or are not good  | down or outdated     | none        |

What the losses have shown of a build is kept apart, in `suspects.py`.
"""

from collections.abc import Callable, Set

from controller.stored.ledger import Entry, Ledger


def _standing(ledger: Ledger, stands: Callable[[Entry], bool]) -> dict[tuple[str, str], Entry]:
    return {at: each for at, each in ledger.failed.items() if (each.is_first_install or each.is_loss) and stands(each)}


def for_other_operands(ledger: Ledger, stands: Callable[[Entry], bool]) -> Ledger:
    """The ledger after an edit to the operands alone. The same driver's rollout goes on, and keeps its losses."""
    changed = tuple(dict.fromkeys((*ledger.changed, *ledger.failed_nodes)))
    return ledger._replace(
        changing={}, failed=_standing(ledger, stands), changed=changed, proven=frozenset(), group_has_passed=False
    )


def for_another_attempt(ledger: Ledger, stands: Callable[[Entry], bool]) -> Ledger:
    """The ledger for another driver, a revert or a retry. It has no direction until it is `turned`."""
    return Ledger(failed=_standing(ledger, stands), changed=ledger.changed)


def turned(ledger: Ledger, direction: str) -> Ledger:
    """The ledger for a rollout that now goes in that direction: forward, back or out."""
    if ledger.direction == direction:
        return ledger
    if direction == "out":
        return Ledger(direction)
    return Ledger(direction, changed=ledger.changed) if ledger.direction else ledger._replace(direction=direction)


def after_the_rollout(ledger: Ledger, is_cleared: Callable[[str], bool], to_be_mended: Set[str]) -> Ledger:
    """The ledger to keep while no node is changing or watched. `is_cleared` says that a build is good, and not failed.

    It keeps the entries of all other builds. Otherwise nodes that come to one slowly, as on patch day, could all fail
    on it and each be the first to. `to_be_mended` has the UIDs of the nodes that are down, or differ from what is
    wanted. If we changed such a node, it goes on counting against the budget.
    """
    failed = {at: entry for at, entry in ledger.failed.items() if not is_cleared(entry.key)}
    kept = Ledger(ledger.direction, failed=failed, fleet=ledger.fleet) if failed else Ledger()
    return kept._replace(
        changed=tuple(uid for uid in ledger.changed if uid in to_be_mended), lost_joiners=ledger.lost_joiners
    )
