"""Keeps a rollout's ledger: which nodes are changing, have changed and have failed, also once their Node is gone."""

from collections.abc import Mapping

from controller.drivers import forgetting
from controller.drivers.desired_revision import DesiredRevision
from controller.node import evidence
from controller.node.facts import PRE_UNLOAD_FAILED, VERIFY_FAILED
from controller.node.handlers import failing, watching
from controller.rollout.managed_node import ManagedNode, count
from controller.snapshot.node import Node
from controller.stored import digests
from controller.stored.ledger import LOSSES, NODE_VANISHED, Entry, Ledger
from controller.stored.state import Failure, NodeState

_NAMES_KEPT = 20


def _culprits(managed: ManagedNode, reason: str) -> tuple[str, ...]:
    """What a failure of the node for that reason is blamed on. An edit to any of these earns another try."""
    revision, desired, target = managed.facts.revision, managed.desired, managed.desired.target
    if desired.build is None or (desired.is_safe and not managed.is_first):
        return ()
    operands = (digests.operands_culprit(revision.revision.operands.config),) if revision.operands_are_new else ()
    settings = (digests.settings_culprit(revision.revision.hash, revision.revision.loader),)
    test = (digests.verify_culprit(revision.verify.dump()),) if reason == VERIFY_FAILED and revision.verify else ()
    if target is None:
        return (settings if desired.driver_differs or not operands else operands) + test
    driver: tuple[str, ...] = (digests.driver_culprit(target.driver.kernel, target.driver_key),)
    if reason == "DevicesNotBound":
        # requireDevices is no part of the driver, and changes this verdict.
        driver += settings
    if not revision.is_new_driver(target):
        return (operands or driver) + test
    return (driver + operands if reason in failing.OPERAND_REASONS else driver) + test


def _entry(managed: ManagedNode, state: NodeState, ledger: Ledger, failure: Failure | None = None) -> Entry:
    """The ledger's entry for a node that is changing, or has had that failure."""
    revision, desired, reason = managed.facts.revision, managed.desired, failure.reason if failure else ""
    entry = ledger.changing.get(managed.node.uid)
    # What it was given can differ from what it is to get next: it is to leave, is quarantined, or has a new kernel.
    is_left_as_it_is = desired.build is None and not desired.differs and not desired.target
    was_given = failing.has_been_given_its_change(state)
    # Operands that worked before can be gone back to, even where the driver is the first.
    broke_operands = failing.is_of_new_operands(managed.facts, reason)
    if broke_operands and desired.build is None and failing.tries_new_operands(state, managed.facts):
        culprit = digests.operands_culprit(revision.revision.operands.config)
        entry = Entry(managed.node.name, managed.key, (culprit,), is_canary=not ledger.proven, is_first_install=False)
    elif not entry or was_given > entry.was_given or not (is_left_as_it_is or (failure and entry.key != managed.key)):
        entry = Entry(
            node=managed.node.name,
            key=managed.key,
            culprits=_culprits(managed, reason),
            is_canary=failing.is_canary(state, managed.facts, desired),
            is_first_install=failing.is_first_install(state, managed.facts, desired) and not broke_operands,
            was_given=was_given,
            is_good=desired.is_safe,
        )
    if failure and not entry.was_given and reason not in LOSSES and managed.node.up:
        # It is alive, and stuck on its way to the build. That is no loss, and no fault unless a hook has failed.
        entry = entry._replace(culprits=entry.culprits if reason == PRE_UNLOAD_FAILED else (), was_given=True)
    if failure and reason not in LOSSES and revision.is_odd(managed.node):
        # The fault may be the one that it had before. A loss is never put down to the node.
        entry = entry._replace(is_canary=False)
    if failure:
        entry = entry if failure.build is None else entry._replace(key=failure.build)
        return entry._replace(reason=reason, message=failure.message, is_repeat=failure.is_repeat, is_excused=False)
    is_excused = failing.is_excused(state, managed.facts, desired) or bool(state.change and state.change.was_excused)
    return entry._replace(is_excused=is_excused)


def catch_up(revision: DesiredRevision, nodes: list[ManagedNode], present: Mapping[str, Node]) -> Ledger:
    """Enters what has become of the nodes that were changing or watched. `present` is every Node, by UID."""
    ledger = forgetting.turned(revision.fate.ledger, revision.direction)
    failed, changed, proven = dict(ledger.failed), dict.fromkeys(ledger.changed), set(ledger.proven)
    excused, watched = {*ledger.excused, *(uid for uid in ledger.watched if uid not in present)}, set[str]()
    had_failed = set(ledger.failed_nodes)

    def has_ended(uid: str) -> None:
        changed.pop(uid, None)
        changed[uid] = None

    for uid, entry in ledger.changing.items():
        if uid not in present and entry.is_excused and not entry.is_good and entry.culprits:
            has_ended(uid)
            excused.add(uid)
        elif uid not in present and not entry.is_excused and uid not in had_failed:
            failed[uid, entry.key] = entry._replace(
                reason=NODE_VANISHED, message="The node was deleted during its change."
            )
    for managed in nodes:
        uid, state = managed.node.uid, managed.state
        # The write that was to enter a failure may have been lost, and the node be moving on from it in this pass.
        failure = (at := state if state.failure else managed.found).failure
        if failure and failure.counts and failure.rollout == revision.rollout_id and _is_news(uid, failure, ledger):
            entry = _entry(managed, at, ledger, failure)
            failed[uid, entry.key] = entry
        if state.change:
            continue
        if (ended := ledger.changing.get(uid)) and ended.was_given and _has_shown_something(managed):
            has_ended(uid)
            excused.update([uid] if _ends_excused(managed, ended) else [])
            if managed.desired.build == ended.key and not managed.desired.differs:
                proven.add(ended.key)
        if state.watch and _is_still_watched(managed):
            watched.add(uid)
        elif uid in ledger.watched and state.watch and state.watch.is_excused:
            excused.add(uid)
        if uid in had_failed:
            failed = {at: entry for at, entry in failed.items() if at[0] != uid or not _is_forgiven(managed, entry)}
    names = ledger.last_names | {uid: entry.node for uid, entry in ledger.changing.items()}
    names |= {uid: present[uid].name for uid in excused - ledger.excused if uid in present}
    return ledger._replace(
        failed=failed,
        changed=tuple(uid for uid in changed if uid in present or uid in excused),
        proven=frozenset(proven),
        watched=frozenset(watched),
        excused=frozenset(excused),
        last_excused=max((names.get(uid, "") for uid in excused - ledger.excused), default="") or ledger.last_excused,
        last_names={uid: names[uid] for uid in list(changed)[-_NAMES_KEPT:] if uid in watched and uid in names},
        fleet=ledger.fleet or count(managed for managed in nodes if managed.is_served),
        group_has_passed=ledger.group_has_passed or (revision.awaits_its_canary_group and _has_group_passed(nodes)),
        lost_joiners=_lost_joiners(ledger, nodes),
    )


def _ends_excused(managed: ManagedNode, entry: Entry) -> bool:
    """Whether the node's change ends with an excused loss.

    It has had one, or it is being removed and no watch will see it go, as with `soak: 0s`.
    """
    if managed.found.change and managed.found.change.was_excused:
        return True
    is_on_trial = bool(entry.culprits) and not entry.is_good
    return is_on_trial and managed.node.is_marked_for_removal and not managed.state.watch


def _has_shown_something(managed: ManagedNode) -> bool:
    """Whether a change that has ended counts. Not on a node that leaves, or had no devices before it and has none."""
    state = managed.state
    lacks_devices = state.watch.lacks_devices if state.watch else evidence.all_missing(state, managed.facts)
    return managed.selected and not lacks_devices


def _is_news(uid: str, failure: Failure, ledger: Ledger) -> bool:
    """Whether the failure must be entered. A node has one entry for each build, which a loss or a repeat replaces."""
    if failure.build is None:
        return uid not in ledger.failed_nodes
    entered = ledger.failed.get((uid, failure.build))
    if entered is None or (failure.reason in LOSSES and not entered.is_loss):
        return True
    return failure.is_repeat and not entered.is_repeat


def _is_still_watched(managed: ManagedNode) -> bool:
    """Whether a changed node's watch goes on. Like a soak, it ends only on a sign of life."""
    watch, facts = managed.state.watch, managed.facts
    if not watch or not watch.was_changed or not watching.is_watched(managed.state, facts, managed.desired):
        return False
    is_over = facts.clock.passed(watch.until) and not watch.faltering_since
    return not (is_over and evidence.is_alive_after(facts, watch.until))


def _has_group_passed(nodes: list[ManagedNode]) -> bool:
    group = [
        each for each in nodes if each.facts.revision.is_in_canary_group(each.node) and each.desired.build is not None
    ]
    unfinished = (each for each in group if each.state.change or (each.desired.differs and each.node.up))
    return all(each.state.failure for each in unfinished) and any(each.serves_its_build for each in group)


def _lost_joiners(ledger: Ledger, nodes: list[ManagedNode]) -> dict[str, float]:
    """The joiners that were lost in a row and that no verdict counts, by name, each with the end of its watch.

    A node that joined after them and has outlived its watch ends the row.
    """
    lost, survived = dict(ledger.lost_joiners), 0.0
    for managed in nodes:
        watch, facts = managed.found.watch, managed.facts
        if not watch or watch.was_changed or not (lost or facts.now < watch.until):
            continue
        if watch.is_excused and managed.node.up:
            lost.pop(managed.node.name, None)
        elif failing.loss_since(watch.boot, facts):
            lost |= {managed.node.name: watch.until} if facts.now < watch.until and _is_uncounted(managed) else {}
        elif lost and managed.node.up and facts.clock.passed(watch.until):
            survived = max(survived, watch.until)
    return dict(
        sorted(((name, until) for name, until in lost.items() if until >= survived), key=lambda each: -each[1])[:5]
    )


def _is_uncounted(lost: ManagedNode) -> bool:
    """Whether a joiner's loss may be the driver's doing, and yet halts nothing.

    A good build is never halted. On any other a cordon excuses the loss, and patch tools cordon each node that they
    reboot, so such a node counts while it is down. An autoscaler's removal of a new node is routine.
    """
    if lost.node.is_marked_for_removal:
        return False
    return not lost.node.cordoned if lost.desired.is_safe else lost.node.cordoned and not lost.node.up


def _is_forgiven(managed: ManagedNode, failure: Entry) -> bool:
    """Whether a failure is dropped from the ledger, now that its node's change has ended.

    It still counts against an upgrade that is on trial.
    """
    if failure.is_first_install:
        return not failure.is_loss and managed.desired.build == failure.key and managed.serves_its_build
    return (managed.node.up or managed.facts.is_held) and not (failure.culprits and managed.facts.revision.on_trial)


def closed(ledger: Ledger, nodes: list[ManagedNode]) -> Ledger:
    """The ledger to store, once the nodes have their next states. It lists those whose deletion would count."""
    failed = set(ledger.failed_nodes)
    changing = {
        managed.node.uid: _entry(managed, state, ledger)
        for managed in nodes
        if (state := managed.state).change and failing.is_at_stake(state, managed.facts, managed.desired)
        if not state.failure or managed.node.uid in failed
    }
    return ledger._replace(changing=changing, fleet=ledger.fleet if changing or ledger.has_begun else 0)
