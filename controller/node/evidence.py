"""Rule 1, evidence: only good news counts. Whether a node serves, and whether it was alive to show it.

Say a driver hangs its node 25 seconds into a soak of 60. The Node stays Ready for 50 seconds more, and its pods and
devices look as well as ever, so at 60 seconds `why_not_serving` finds nothing. But `is_alive_after` waits for the
kubelet's Lease to change after the 60th second, which it never does. The soak does not end, the node keeps its place,
and at 75 seconds it is NotReady and lost.
"""

from controller.node.facts import Facts
from controller.snapshot.problem import Problem
from controller.stored.state import Change, NodeState, Offered

DEVICES_MISSING, FEWER_DEVICES = "DevicesMissing", "FewerDevices"
DOWN = Problem("NodeDown", "The node is not Ready; it is skipped until it returns.")
_NOT_LOADED = Problem("Loading", "Its driver is not loaded.")
_NOT_SET_UP = Problem("Loading", "Its driver is loaded, and is being set up.")
_OUTDATED = Problem("OperandFailed", "An operand still has its old settings.")
# A kubelet renews its Lease every ten seconds.
_JUST_NOW_SECONDS, _SILENT_SECONDS = 15, 60


def why_not_serving(state: NodeState, facts: Facts) -> Problem | None:
    """Why the node does not serve. None if it does.

    A node serves while it is up, with its driver loaded and set up, its operands ready and its devices on offer. In a
    change it must offer all that it did when the change began. At rest any of the devices that it had are enough.
    """
    if not facts.node.up:
        return DOWN
    if state.driver and not state.driver.loaded:
        return _NOT_LOADED
    if state.driver and not state.driver.is_ready:
        return facts.set_up.failure or facts.set_up.hindrance or facts.set_up.awaited or _NOT_SET_UP
    if not facts.operands.ready:
        return facts.operands.failure or facts.operands.waiting
    if state.change:
        # A revision with no operands, as a deleted policy's is, has no newer settings for those that a node keeps.
        wanted = facts.revision.revision.operands
        if facts.operands.outdated and wanted and state.has_started_operands(wanted.config):
            return _OUTDATED
        return _missing(state, state.change, facts, ours=True) or others_missing(state, facts)
    return all_missing(state, facts)


def others_missing(state: NodeState, facts: Facts) -> Problem | None:
    """The devices from someone else's plugin that a changed node has not got back. None if there are none.

    They are counted apart from ours, since our taint may keep that plugin off the node.
    """
    return _missing(state, state.change, facts, ours=False) if state.change and state.driver else None


def _missing(state: NodeState, change: Change, facts: Facts, *, ours: bool) -> Problem | None:
    """The first shortfall among the devices of our own plugins, or with `ours` false among everyone else's.

    What no operand is to offer any more is not missed. Where the edit has put another plugin in its place, or has
    changed which devices the plugin offers, one device is enough.
    """
    if not change.offered:
        return None
    node, devices = facts.node, facts.devices
    lineup = state.operands or ("" if state.stopped_operands else facts.plugin_of_any_policy)
    ours_before, ours_now = devices.names(node, change.offered_by), devices.names(node, lineup)
    on_offer, unchanged = devices.on_offer(node), devices.expected_of(ours_now, change.offered_under)
    for name, count in change.offered:
        if (name in ours_before | ours_now) != ours:
            continue
        successors = {name} if name in ours_now or not ours else ours_now - ours_before
        offered = sum(on_offer.get(each, 0) for each in successors)
        if successors and offered < (count if name in unchanged or not ours else 1):
            return _too_few(DEVICES_MISSING, min(successors), offered, count)
    return None


def shortfall_at_rest(state: NodeState, facts: Facts) -> Problem | None:
    """Reports the devices that a node at rest has lost: FewerDevices for some, and DevicesMissing for all."""
    if not state.offered or (state.offered_by_another and not facts.plugin_of_another_policy):
        return None
    on_offer = facts.devices.on_offer(facts.node)
    for name, count in state.offered:
        if (offered := on_offer.get(name, 0)) < count:
            reason = FEWER_DEVICES if _offers_some_of(state.offered, facts) else DEVICES_MISSING
            return _too_few(reason, name, offered, count)
    return None


def _offers_some_of(devices: Offered, facts: Facts) -> bool:
    on_offer = facts.devices.on_offer(facts.node)
    return any(on_offer.get(name) for name, _ in devices)


def all_missing(state: NodeState, facts: Facts) -> Problem | None:
    """Reports a node that offers none of the devices that it has had."""
    shortfall = shortfall_at_rest(state, facts)
    return shortfall if shortfall and shortfall.reason == DEVICES_MISSING else None


def unnamed_devices(state: NodeState, facts: Facts) -> Offered:
    """For a driver whose policy names no devices: those that came back after its change, and that no policy names."""
    if not state.change or not state.driver or facts.devices.of_the_policy(facts.node, state.operands):
        return ()
    return tuple((name, count) for name, count in state.change.offered if not facts.devices.is_named(name))


def shortfall_in_watch(state: NodeState, facts: Facts) -> Problem | None:
    """Why a watched node does not serve as it did in its soak. None if it does.

    Devices that no policy names may be another driver's, so they are missed only here, and only once all have gone.
    """
    assert state.watch
    if why := why_not_serving(state, facts):
        return None if why.reason == DEVICES_MISSING and state.watch.lacks_devices else why
    if not state.offered_unnamed or facts.is_tainted_by_another or _offers_some_of(state.offered_unnamed, facts):
        return None
    name, count = state.offered_unnamed[0]
    return _too_few(DEVICES_MISSING, name, 0, count)


def with_devices_recounted(state: NodeState, facts: Facts) -> NodeState:
    """Counts the node's devices afresh, as its change ends.

    A node that had lost them all, and still has none, goes on missing them. Otherwise any edit would make it healthy.
    """
    assert state.change
    has_lost_its_operands = bool(state.change.offered_by) and not state.operands
    fresh = with_devices_noted(state._replace(offered=(), offered_by_another=has_lost_its_operands), facts)
    if fresh.offered or not all_missing(state, facts):
        return fresh
    before, now = (facts.devices.names(facts.node, each) for each in (state.change.offered_by, state.operands))
    if not before - now:
        return with_devices_noted(state, facts)
    # Its plugin has gone. One that takes its place is to offer the same devices, under its own name.
    count = sum(count for _, count in state.offered)
    return fresh._replace(offered=((min(now - before), count),)) if now - before else fresh


def with_devices_noted(state: NodeState, facts: Facts) -> NodeState:
    """Stores the most devices that the node has offered, so that losing some is noticed.

    Names that the policy no longer has a plugin or driver for are dropped.
    """
    node, devices, had = facts.node, facts.devices, dict(state.offered)
    offered, by_another = devices.of_the_policy(node, state.operands), frozenset[str]()
    if (theirs := facts.plugin_of_another_policy) or state.offered_by_another:
        ours = devices.names(node, state.operands)
        if not theirs and any(count for name, count in offered if name not in ours):
            # A policy has taken their plugin away, and the kubelet has yet to notice.
            return state
        by_another, named = devices.names(node, theirs) - ours, dict(devices.of_the_policy(node, theirs))
        offered = tuple((name, count) for name, count in offered if name in ours or (theirs and name in named))
    most = tuple((name, count) for name, now in offered if (count := max(now, had.get(name, 0))))
    is_borrowed = bool(by_another) and not by_another.isdisjoint(dict(most))
    is_noted = (most, is_borrowed) == (state.offered, state.offered_by_another)
    return state if is_noted else state._replace(offered=most, offered_by_another=is_borrowed)


def _too_few(reason: str, name: str, offered: int, before: int) -> Problem:
    return Problem(reason, f"The node offers {offered} of {name}, and offered {before} before.")


def is_alive_after(facts: Facts, moment: float) -> bool:
    """Whether the kubelet's Lease was seen to change after that moment. A node with no Lease goes by Ready."""
    beat = facts.heartbeat
    return facts.node.up and beat is not None and (beat.renewal is None or beat.alive_after >= moment)


def was_just_seen_alive(facts: Facts) -> bool:
    """Whether the kubelet's Lease changed within about one renewal. A node that has no Lease counts as alive."""
    beat = facts.heartbeat
    return beat is not None and (beat.renewal is None or facts.now - beat.seen_at <= _JUST_NOW_SECONDS)


def silence(facts: Facts) -> Problem | None:
    """Reports a node that is still Ready, though its Lease cannot be read or has long been the same."""
    beat = facts.heartbeat
    if beat is None or beat.renewal is None:
        return None
    is_refused = beat.error and not beat.may_pass
    if not is_refused and not facts.clock.overdue(max(beat.first_read, beat.seen_at), _SILENT_SECONDS):
        return None
    if beat.error:
        return Problem("LeaseUnreadable", f"The Lease of {facts.node.name} cannot be read: {beat.error}")
    return Problem("NodeSilent", f"{facts.node.name} is Ready, but its kubelet does not renew its Lease.")
