"""Whether a policy has a Module, and what may safely be written to it."""

from api import Json, kinds
from controller.drivers.member import Member
from controller.loaders import module
from controller.loaders.observer import ClusterObserver
from controller.objects.manifests import Builder, identity
from controller.operands.access import add_loader_account
from controller.operands.plan import kmm_has_plugin
from controller.planning.course import Course, kmm_is_working, kmm_may_answer
from controller.snapshot.clock import Clock
from controller.snapshot.problem import Problem
from controller.snapshot.state import DAEMON_SET, EMPTY, KMM, RESTORING, UNLOADING


def asks_for_kmm_plugin(builder: Builder, mode: str) -> bool:
    snapshot = builder.snapshot
    if not mode or builder.policy.spec.operands_managed_by != KMM or snapshot.kmm is None:
        return False
    if snapshot.kmm and (mode == "dp" or snapshot.kmm_supports_dra):
        return True
    cause = "this KMM is too old to run DRA drivers" if snapshot.kmm else "KMM is not installed"
    builder.notes.append(
        Problem("OperandFallback", f"operandsManagedBy is KMM, but {cause}; the operator runs the plugin.")
    )
    return False


def plugin_for_kmm(builder: Builder, course: Course, members: list[Member], clock: Clock, *, asked: bool) -> str:
    """The plugin that KMM is to run, if any. It reaches only nodes that KMM serves, so until that is all, ours runs."""
    live, goal = builder.snapshot.get(kinds.MODULE, builder.names.module), course.goal
    running, mode = kmm_has_plugin(live), builder.policy.spec.resource_registration or ""
    served = [member for member in members if member.state.plugin]
    # While KMM cannot be read, and while the policy is on its way out, the plugin stays where it is.
    if running and (builder.snapshot.kmm is None or (goal.deleting and not goal.keep_drivers)):
        return mode if any(member.state.plugin == mode for member in served) else ""
    loader, removed = goal.revision.loader, live and "deletionTimestamp" in live["metadata"]
    awaited = (running or not served) and not removed and kmm_may_answer(builder, live, clock)
    if not asked or loader == DAEMON_SET or not (kmm_is_working(live) or awaited):
        return ""
    if running and bool(module.container_of(live)) != (loader == KMM):
        return ""
    states = (member.state for member in served if member.node.up)
    reached = (s.plugin == mode and s.loader == loader and (running or s.version == goal.version) for s in states)
    return mode if all(reached) else ""


def leave_drivers(builder: Builder, members: list[Member]) -> set[tuple[kinds.Kind, str]]:
    """Keeps the Module, with no owner, and the account that its worker pods run as. Returns what is kept."""
    names, live = builder.names, builder.snapshot.get(kinds.MODULE, builder.names.module)
    if not live or "moduleLoader" not in live["spec"] or not any(names.kmm in member.node.labels for member in members):
        return set()
    kept = Builder(builder.policy, builder.snapshot, names)
    spec = {key: value for key, value in live["spec"].items() if key not in ("devicePlugin", "dra")}
    kept.add(kept.make(kinds.MODULE, names.module, spec=spec))
    add_loader_account(kept)
    builder.children += kept.children
    return {identity(child.obj) for child in kept.children}


def _holds(member: Member) -> bool:
    state = member.state
    let_go = state.phase == RESTORING or (state.phase == UNLOADING and member.evidence.released)
    return state.loader == KMM and not let_go


def _loader_section(builder: Builder, course: Course, holders: list[Member], observer: ClusterObserver) -> Json | None:
    live, spec = builder.snapshot.get(kinds.MODULE, builder.names.module), builder.policy.spec.kernel_module
    as_it_is: Json | None = live and live["spec"].get("moduleLoader")
    revision = course.goal.revision
    if revision.loader != KMM:
        if holders or builder.policy.deleting or not spec or spec.loader == DAEMON_SET:
            return as_it_is if holders else None
        # With no node on it, the Module only shows whether KMM works.
        revision = revision if revision.spec else course.wanted
    if course.unversioned and holders and (course.goal.recreating or course.stalled):
        return as_it_is
    if course.stalled and not course.goal.available and as_it_is:
        return as_it_is
    assert revision.spec is not None
    uncovered = {}
    for member in holders:
        if not revision.driver(kernel := member.node.kernel) and kernel == member.state.kernel:
            held = observer.driver(member.state)
            uncovered[kernel] = held.image if held else revision.spec.image or revision.spec.mappings[0].container_image
    return module.module_loader(builder, revision.spec, revision.version, uncovered.items())


def add_module(
    builder: Builder, course: Course, members: list[Member], observer: ClusterObserver, plugin: Json, *, probe: bool
) -> None:
    """With `probe`, there is a Module even if it is empty, to see whether KMM takes it up."""
    names, live = builder.names, builder.snapshot.get(kinds.MODULE, builder.names.module)
    holders = [member for member in members if _holds(member)]
    going = live and "deletionTimestamp" in live["metadata"]
    # KMM can finish a deletion between two passes, and then only the nodes' stored state tells of it.
    stored = (member.node.states.get(names.state) or EMPTY for member in members)
    gone = builder.snapshot.kmm and not live and any(state.ready and state.loader == KMM for state in stored)
    if (gone or (going and holders)) and not builder.policy.deleting:
        message = f"Module {names.module} was deleted, so KMM unloads every node. It is made again once it is gone."
        builder.errors.append(Problem("ModuleRemoved", message))
    if going or not builder.snapshot.kmm or (builder.policy.deleting and not live):
        return
    loader = _loader_section(builder, course, holders, observer)
    if not (loader or plugin or probe):
        return
    old = module.container_of(live)
    if loader and old and bool(old.get("version")) != bool(loader["container"].get("version")):
        # KMM's webhook refuses that edit, so an empty Module is deleted and made again.
        if holders and live:
            builder.add(live, frozen=True)
        return
    if live and any(names.state not in member.node.states for member in holders):
        # Our selector would unload the nodes that do not have our label yet.
        builder.add(live, frozen=True)
    else:
        builder.add(module.module(builder, {**({"moduleLoader": loader} if loader else {}), **plugin}))
