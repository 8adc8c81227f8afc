"""Sets a policy's course: which loader, which revision, and whether the spec may be acted on at all."""

from dataclasses import dataclass, replace

from pydantic import ValidationError

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers import goal as goals
from controller.drivers.goal import Goal
from controller.drivers.history import History, Revision
from controller.drivers.member import Member
from controller.loaders.module import container_of, kernel_module_of
from controller.objects.manifests import Builder
from controller.planning import revisions
from controller.snapshot import kmm
from controller.snapshot.clock import Clock, parse_time
from controller.snapshot.problem import Problem
from controller.snapshot.state import DAEMON_SET, KMM

KMM_MISSING = Problem("KMMNotInstalled", "KMM is not installed in the cluster.")
_FINALIZER_SECONDS = 5
# A shorter refusal of the Module would put new nodes on the DaemonSets, only to reload them under KMM.
_REFUSAL_SECONDS = 30


@dataclass
class Course:
    goal: Goal
    history: History
    wanted: Revision  # what the spec says
    stalled: Problem | None = None
    unversioned: bool = False  # the live Module is one that Intel's operator made


def kmm_is_working(live: Json | None) -> bool:
    metadata = live["metadata"] if live else {}
    return kmm.FINALIZER in metadata.get("finalizers", ()) and "deletionTimestamp" not in metadata


def kmm_may_answer(builder: Builder, live: Json | None, clock: Clock) -> bool:
    """Whether the Module is too new for KMM's silence to mean anything."""
    if live is None:
        refusal = builder.snapshot.refusals.get(builder.policy.name, {}).get(f"Module {builder.names.module}")
        return not refusal or not clock.passed(refusal.since + _REFUSAL_SECONDS)
    return not clock.passed(parse_time(live["metadata"]["creationTimestamp"]) + _FINALIZER_SECONDS)


def _choose_loader(builder: Builder, spec: KernelModule, previous: str, members: list[Member], clock: Clock) -> str:
    """Empty while it is too early to tell."""
    served, live = builder.snapshot.kmm, builder.snapshot.get(kinds.MODULE, builder.names.module)
    if spec.loader == DAEMON_SET:
        return DAEMON_SET
    if served is False:
        if spec.loader == KMM:
            builder.errors.append(KMM_MISSING)
        return KMM if spec.loader == KMM else DAEMON_SET
    if served is None:
        error = next(filter(None, (builder.snapshot.read_errors.get(k) for k in kinds.KMM)), "")
        builder.errors.append(Problem("KMMUnavailable", f"KMM's API cannot be read, so nothing changes: {error}"))
        return KMM if spec.loader == KMM else previous
    if kmm_is_working(live):
        return KMM
    removed, expected = live and "deletionTimestamp" in live["metadata"], kmm_may_answer(builder, live, clock)
    if live and not removed and not expected:
        silent = Problem("KMMNotWorking", "KMM's API is served, but its controller has not taken up the Module.")
        (builder.errors if spec.loader == KMM else builder.notes).append(silent)
    if spec.loader == KMM or any(member.state.ready and member.state.loader == KMM for member in members):
        return KMM
    return previous if expected or removed or (previous == KMM and not live) else DAEMON_SET


def _anchor(builder: Builder, history: History, version: str, loader: str) -> Revision | None:
    """The settings that nodes on this version of a Module were given."""
    for record in reversed(history.records):
        if record.revision.manual and record.revision.version == version:
            return revisions.shared(Revision(builder.names, record.revision.spec, loader, manual=True))
    container = container_of(builder.snapshot.get(kinds.MODULE, builder.names.module))
    if not container or container.get("version", "") != version:
        return None
    try:
        return Revision(builder.names, KernelModule.model_validate(kernel_module_of(container)[0]), loader, manual=True)
    except ValidationError:
        return None


def _would_reload(anchor: Revision | None, wanted: Revision, holders: list[Member]) -> tuple[bool, bool]:
    """Whether KMM would reload a node if `wanted` were written, and whether it really asks for something else."""
    rewritten = changed = False
    for kernel, digest in {(member.state.kernel, member.state.driver) for member in holders}:
        old, new = anchor and anchor.driver(kernel), wanted.driver(kernel)
        if digest and (new is None or new.digest != digest):
            return True, True
        if old and new:
            rewritten |= old.remove != new.remove
            changed |= (old.digest, old.pull_policy, old.insecure) != (new.digest, new.pull_policy, new.insecure)
    return rewritten or changed, changed


def _hold_unversioned(builder: Builder, course: Course, holders: list[Member], attempt: str, now: float) -> Course:
    names, spec = builder.names, course.wanted.spec
    assert spec is not None
    as_is = revisions.shared(Revision(names, spec.model_copy(update={"version": ""}), KMM, manual=True))
    anchor = _anchor(builder, course.history, "", KMM)
    rewritten, changed = _would_reload(anchor, as_is, holders)
    down = [member.node.name for member in holders if not member.node.up and not member.state.slot]
    stalled = None
    if changed or course.wanted.manual:
        message = (
            "KMM cannot add a version to the Module in place, so this change drains and reloads every node at once."
        )
        stalled = Problem(
            "RecreateRequired", f"{message} Annotate the policy {labels.ALLOW_RECREATE}=true to go ahead."
        )
        if builder.policy.annotations.get(labels.ALLOW_RECREATE, "false") != "false":
            history = course.history.want(course.wanted, course.goal.upgrade, attempt, now)
            goal = goals.choose(history, course.goal.upgrade, attempt)
            if not down and not goal.failure:
                return Course(replace(goal, recreating=True, pinned=True), history, course.wanted, unversioned=True)
            stalled = goal.failure or Problem(
                "RecreateRequired", f"{message} It waits for node {down[0]}, which is down."
            )
            if goal.failure:
                held = Goal(anchor or as_is, goal.upgrade, available=anchor is not None)
                return Course(held, history, course.wanted, stalled, unversioned=True)
    revision = anchor if rewritten or stalled else as_is
    history = course.history.want(revision, course.goal.upgrade, attempt, now) if revision else course.history
    goal = Goal(revision or as_is, course.goal.upgrade, attempt=attempt, available=revision is not None)
    return Course(goal, history, course.wanted, stalled, unversioned=True)


def set_course(builder: Builder, members: list[Member], clock: Clock) -> Course:
    policy, names, history = builder.policy, builder.names, revisions.load(builder)
    spec, upgrade = policy.spec.kernel_module, policy.spec.upgrade
    if not spec and history.upgrade and any(member.state.loader for member in members):
        upgrade = history.upgrade.model_copy(update={"paused": False})
    attempt = f"{policy.generation}.{labels.short_hash(policy.annotations.get(labels.RETRY, ''), 6)}"
    live = builder.snapshot.get(kinds.MODULE, names.module)
    container = container_of(live)
    holders = [member for member in members if member.state.loader == KMM]
    unversioned = bool(container and holders) and not container.get("version")
    wanted = Revision(names)
    course = Course(Goal(wanted, upgrade), history, wanted, unversioned=unversioned)
    if policy.deleting:
        keep = policy.annotations.get(labels.KEEP_DRIVERS, "false") != "false"
        return replace(course, goal=Goal(wanted, upgrade, deleting=True, keep_drivers=keep))
    if spec:
        loader = _choose_loader(builder, spec, history.latest.revision.loader if history.latest else "", members, clock)
        course.wanted = wanted = revisions.shared(Revision(names, spec, loader or KMM, spec.manual))
        if not loader:
            return replace(course, goal=Goal(wanted, upgrade, available=False))
    if unversioned and wanted.loader == KMM:
        course = _hold_unversioned(builder, course, holders, attempt, clock.now)
    else:
        on_version = [m for m in members if wanted.manual and m.state.loader and m.state.version == wanted.version]
        anchor = _anchor(builder, history, wanted.version, wanted.loader) if on_version else None
        rewritten, changed = _would_reload(anchor, wanted, on_version)
        if changed:
            message = f"This edit would reload every node on version {wanted.version}. Give it a new version."
            course.stalled = Problem("VersionUnchanged", message)
        if revision := anchor if rewritten else wanted:
            course.history = history.want(revision, upgrade, attempt, clock.now)
            course.goal = goals.choose(course.history, upgrade, attempt)
        else:
            course.goal = Goal(wanted, upgrade, available=False)
    if course.goal.revision.loader == KMM:
        written = bool(container) and container.get("version", "") == course.goal.version
        serving = bool(builder.snapshot.kmm) and kmm_is_working(live) and written
        ours = live is not None and live["spec"].get("selector") == {names.kmm: "true"}
        course.goal = replace(course.goal, available=course.goal.available and serving and ours)
    return course
