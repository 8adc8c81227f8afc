"""Taking away is as guarded as giving: within an hour, no more nodes than the budget leave by a selector or a label."""

from controller.drivers.desired_revision import DesiredRevision
from controller.node.desired import AWAITS_LEAVE
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import Clock

_HOUR = 3600


def let_go(revision: DesiredRevision, nodes: list[ManagedNode], limit: int, clock: Clock) -> dict[str, float]:
    """Lets waiting nodes leave, up to the limit. Returns when each was allowed to, by UID.

    A node leaves only once that is stored. The hour does not run out while any node waits, or a typo would strip the
    fleet overnight all the same.
    """
    waiting = sorted((each for each in nodes if each.desired.problem is AWAITS_LEAVE and each.node.up), key=_name)
    if not waiting and not revision.fate.let_go:
        return {}
    selected = {each.node.uid for each in nodes if each.selected}
    leaving = {each.node.uid for each in nodes if each.state.is_taken_on}
    recent = {
        uid: since
        for uid, since in revision.fate.let_go.items()
        if uid not in selected and (waiting or uid in leaving or not clock.passed(since + _HOUR))
    }
    return recent | {each.node.uid: clock.now for each in waiting[: max(limit - len(recent), 0)]}


def _name(managed: ManagedNode) -> str:
    return managed.node.name
