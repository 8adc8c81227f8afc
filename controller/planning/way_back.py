"""A good revision to go back to, for a policy that has none of its own though its nodes have a working driver."""

from collections import Counter
from dataclasses import replace

from controller.drivers.history import History, Record
from controller.drivers.recovery import settings_for
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision, revision_of
from controller.loaders.registry import Loaders
from controller.objects.context import PlanContext
from controller.planning.revisions import load_history
from controller.rollout.managed_node import FoundNode


def with_a_way_back(
    context: PlanContext, history: History, wanted: Revision, nodes: list[FoundNode], loaders: Loaders
) -> History:
    """The history with a good revision and its good builds, rebuilt from what the nodes run if it lacks them.

    A revision that lists no builds is good for the kernels on which a driver has worked, less those known as untried.
    """
    if not history.last_good:
        found = loaders.foreign.way_back(nodes) or _recovered(context, history, wanted, nodes, loaders)
        if found:
            history = history.with_good(found)
        elif theirs := _last_good_of_predecessor(context, nodes):
            history = _with_inherited(context, history, theirs, wanted, nodes)
        else:
            history = _with_one_given_by_label(history, wanted, nodes)
    good, latest = history.last_good, history.latest
    if not good or not latest or good.fate.good_builds is not None:
        return history
    left_serving = {good.revision.build_key(*each) for each in _served(nodes) if good.revision.driver(each[0])}
    return history.with_good_builds(frozenset(left_serving) - good.fate.untried - latest.fate.untried)


def _with_one_given_by_label(history: History, wanted: Revision, nodes: list[FoundNode]) -> History:
    """The history with a way back for the nodes that have a driver by a version label, if the spec now replaces that.

    Such a revision is not good while other nodes wait for their labels.
    """
    for record in (each for each in reversed(history.records) if each.revision.manual and not wanted.manual):
        drivers = (each.state.driver for each in nodes)
        loaded = (each for each in drivers if each.loaded and record.driver_of(each))
        if any(wanted.driver_key(each.kernel) != record.revision.driver_key(each.kernel) for each in loaded):
            return history.with_way_back(record)
    return history


def _served(nodes: list[FoundNode]) -> set[tuple[str, str]]:
    """Each kernel and architecture on which a driver has worked."""
    platforms = set()
    for found in nodes:
        state, handover = found.state, found.handover
        had = (
            state.driver,
            state.change and state.change.previous,
            handover.predecessor_state.driver,
            handover.foreign,
        )
        platforms |= {(driver.kernel, found.node.architecture) for driver in had if driver and driver.ever_loaded}
    return platforms


def _recovered(
    context: PlanContext, history: History, wanted: Revision, nodes: list[FoundNode], loaders: Loaders
) -> Revision | None:
    """A revision for what the loaders show that the nodes run, after the revisions were lost, as in a restore."""
    running: dict[str, Counter[Driver]] = {}
    for found in nodes:
        assigned = found.state.driver
        # With an admin's version there is no rollback. With none at all there is, for a node that changes loader.
        is_admins = assigned.manual and bool(assigned.version or assigned.loader == wanted.loader)
        is_from_a_rollout = not assigned.manual and history.driver_of(assigned)
        if not assigned.ever_loaded or is_admins or is_from_a_rollout or found.state.is_disrupted:
            continue
        if assigned.runs_operands:
            # No loader shows those, and the modules are no way back without them.
            continue
        is_wanted = (driver := wanted.driver(assigned.kernel)) and driver.digest == assigned.digest
        if not is_wanted and (driver := loaders.by_name[assigned.loader].running_driver(found.node, assigned)):
            running.setdefault(assigned.loader, Counter())[driver] += 1
    if not running:
        return None
    loader = max(running, key=lambda name: running[name].total())
    settings = settings_for(running[loader])
    return revision_of(context.names, settings, loader, manual=False) if settings else None


def _last_good_of_predecessor(context: PlanContext, nodes: list[FoundNode]) -> Record | None:
    """The last good revision of the policy whose nodes this one is taking over, if there is one."""
    if not (name := next(filter(None, (found.handover.predecessor for found in nodes)), "")):
        return None
    theirs, _ = load_history(replace(context, policy=context.snapshot.policies[name]))
    return theirs.last_good


def _with_inherited(
    context: PlanContext, history: History, theirs: Record, wanted: Revision, nodes: list[FoundNode]
) -> History:
    """The history with another policy's last good revision as its own. What was untried there is untried here."""
    good, fate = theirs.revision, theirs.fate
    loader = (good.loader if good.is_beyond_kmm else wanted.loader) if good.spec and wanted.spec else good.loader
    driver = revision_of(context.names, good.spec, loader, good.driver_operands, manual=False)
    ours = driver.with_operands(good.operands.as_undelegated())

    def was_good(build: str) -> bool:
        return build not in fate.untried if fate.good_builds is None else build in fate.good_builds

    untried = (ours.build_key(*each) for each in _served(nodes) if not was_good(good.build_key(*each)))
    return history.with_good(ours, frozenset(untried))
