"""The KMM loader. What KMM has done is read from NodeModulesConfigs, since its labels and counts go stale."""

import math
from collections.abc import Iterator

from api import kinds
from api.kinds import Kind
from api.v1alpha1.kernel_module import canonical
from controller.drivers.desired_revision import DesiredRevision, Target
from controller.drivers.proposal import RevisionDecision
from controller.drivers.resolve import Driver, trimmed
from controller.loaders import agent
from controller.loaders.interface import Fleet, Loader
from controller.loaders.kmm import module_plan, node_labels
from controller.loaders.kmm.images import Images
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.proof import Proof, awaits_note
from controller.loaders.kmm.reading import KMM, Entry
from controller.loaders.kmm.spelling import as_written
from controller.loaders.kmm.workers import Workers
from controller.node.facts import LOADED, NOTHING_KNOWN, LoaderObservation, LoaderTraits
from controller.node.handlers import change
from controller.node.handlers.failing import is_being_rebooted
from controller.node.labels import NodeLabels
from controller.node.transitions import Move, Transition, move
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.objects.one_shot_pods import Result
from controller.operands.own.settings import asked_driver
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.rollout.pulls import Pull
from controller.snapshot.node import Node
from controller.snapshot.pod import CANNOT_START, Pod
from controller.stored.phases import (
    AwaitingLoad,
    Failed,
    Loading,
    Probing,
    Rebooting,
    Restoring,
    Sealing,
    Stopping,
    Unknown,
    Unloading,
)
from controller.stored.state import AssignedDriver, NodeState


class KMMLoader(Loader):
    name = KMM
    traits = LoaderTraits(restores_in_tree_driver=False, loads_by_version=True, unloads_when_released=True)

    def __init__(self, context: PlanContext) -> None:
        self._context, self._names, self._clock = context, context.names, context.clock
        self.own_kinds: tuple[Kind, ...] = (kinds.MODULE,)
        self.holding_labels: tuple[str, ...] = (self._names.kmm, self._names.kmm_version)
        self.own_labels: tuple[str, ...] = (*self.holding_labels, self._names.proof)
        self.live = LiveKMM(context)
        self._images, self._proof = Images(self.live), Proof(context)
        self._workers = Workers(self.live, self._images)

    def is_readable(self) -> bool:
        return not self.live.unreadable

    def is_available(self, version: str) -> bool:
        live = self.live
        is_written = bool(live.container) and live.version == version
        return live.served and live.is_working and is_written and live.spec.get("selector") == {self._names.kmm: "true"}

    def recover(self, node: Node, operands_digest: str) -> NodeState | None:
        entry, loaded, boot = self.live.on(node.name)
        # KMM wants no version on a node without the label, so that entry is of an earlier node of the same name.
        if entry is None or (entry.version and self._names.kmm_version not in node.labels):
            return None
        spec = self._context.policy.spec.kernel_module
        asked, readings = asked_driver(self._context, node.kernel), _drivers(entry, node)
        if asked and self._names.kmm in node.labels:
            readings += [each.with_the_set_up_of(asked) for each in readings]
        given = next((each for each in readings if asked and each.digest == asked.digest), readings[0])
        manual = bool(spec and spec.manual) or not entry.version
        # By our own word, or under another operator. It stays so until our proof gives evidence against it.
        by_our_word = self._names.ready in node.labels or bool(operands_digest)
        was_in_service = by_our_word or self._names.kmm not in node.labels
        driver = AssignedDriver(
            KMM,
            given.digest,
            entry.module,
            given.kernel,
            entry.version,
            manual,
            node.boot,
            loaded=was_in_service and loaded == entry and boot == node.boot,
            ever_loaded=loaded is not None,
        )
        state = NodeState(since=self._clock.now, driver=driver)
        return state._replace(phase=state.resting_phase if driver.loaded else state.loading_phase)

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        wanted, loaded, _ = self.live.on(node.name)
        drivers = (driver for entry in (loaded, wanted) if entry for driver in _drivers(entry, node))
        return next((driver for driver in drivers if driver.digest == assigned.digest), None)

    def catch_up(self, node: Node, state: NodeState, decision: RevisionDecision) -> list[Transition]:
        is_followed = state.phase.keeps_driver or _is_relabelled_in_its_unload(node, state, decision.desired)
        if not is_followed or isinstance(state.phase, Unknown):
            return []
        taken = self._follow(node, state, decision)
        if step := self._advance_proof(node, taken[-1].state if taken else state):
            taken.append(step)
        return taken

    def _follow(self, node: Node, state: NodeState, decision: RevisionDecision) -> list[Transition]:
        """Records what KMM does without asking us: it follows an admin's version label, and loads for a new kernel."""
        taken, old, revision = [], state.driver, decision.desired
        if revision.version_label and (version := node.labels.get(revision.version_label, "")) != old.version:
            unknown = AssignedDriver(KMM, "", old.module, old.kernel, version, manual=True, boot=old.boot)
            delegated = revision.revision.operands.delegated if version == revision.version else state.delegated
            relabelled = NodeState(driver=unknown, operands=state.operands, delegated=delegated)
            taken.append(move(relabelled, Move.RELABELLED, Loading(), self._clock.now))
            state = taken[-1].state
        may_follow = _may_follow_a_load(node, state) and not self._has_left_its_kernel_untold(node, state)
        new = self._driver_of_its_version(node, state, decision) if may_follow else None
        if new and new.digest != state.driver.digest:
            followed = state.with_driver(digest=new.digest, module=new.module, kernel=new.kernel)
            followed = followed.with_driver(ever_loaded=False, inserted=False)
            if not state.change and not (state.watch and self._clock.now < state.watch.until):
                followed = followed._replace(watch=change.watch(revision, node, self._clock.now))
            moved = move(followed, Move.FOLLOWED, Loading(), state.since)
            taken.append(Transition(followed, moved.reason) if isinstance(state.phase, Failed) else moved)
        return taken

    def _driver_of_its_version(self, node: Node, state: NodeState, decision: RevisionDecision) -> Driver | None:
        """The driver that the Module gives the node for its version and kernel, or None.

        The Module stays as it was while the policy is deleted, or moves to another loader.
        """
        target, assigned = decision.desired.target(node), state.driver
        if target and target.loader == KMM:
            return target.driver if target.version == assigned.version else None
        if assigned.kernel == node.kernel or not self.live.container or self.live.version != assigned.version:
            return None
        given_by = (each.revision for each in reversed(decision.history.records) if each.driver_of(assigned))
        return next((revision.driver(node.kernel) for revision in given_by if revision.loader == KMM), None)

    def _advance_proof(self, node: Node, state: NodeState) -> Transition | None:
        """Takes the next step of a load: the agent notes the devices, KMM loads, and then the agent's pod checks."""
        if self._has_left_its_kernel_untold(node, state):
            return None
        if awaits_note(state):
            is_over = self._has_been_told(node, state) or self._note(node, state, None).done
            return Transition(state.with_driver(noted=True), "its devices are noted") if is_over else None
        if not self.live.served:
            return None
        if self._has_inserted(node, state.driver):
            return self._proof.start(node, state)
        if state.driver.inserted and self.live.knows(node.name):
            return Transition(state.with_driver(inserted=False), "KMM no longer says that it has loaded the driver")
        return None

    def _has_been_told(self, node: Node, state: NodeState) -> bool:
        """Whether KMM has already been told to load on the node, so that it is too late to note its devices.

        An earlier release, an admin's label or a new kernel can do that.
        """
        has_version = node.labels.get(self._names.kmm_version, "") == state.driver.version
        return (self._names.kmm in node.labels and has_version) or self.live.on(node.name).wanted is not None

    def _has_left_its_kernel_untold(self, node: Node, state: NodeState) -> bool:
        """Whether the node has booted another kernel before KMM was told to load on it.

        Its turn was for the old kernel's build. KMM would load the new kernel's, which may still lack its canary.
        """
        return state.driver.kernel != node.kernel and awaits_note(state) and not self._has_been_told(node, state)

    def _has_inserted(self, node: Node, assigned: AssignedDriver) -> bool:
        wanted, loaded, boot = self.live.on(node.name)
        return wanted is not None and wanted.version == assigned.version and loaded == wanted and boot == node.boot

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        if isinstance(state.phase, Restoring):
            return self._restore(node, state, driver)
        if isinstance(state.phase, Probing):
            return agent.probe(self._context, node, state, driver)
        if isinstance(state.phase, Sealing):
            return agent.seal(self._context, node, state)
        if self.live.unreadable:
            return NOTHING_KNOWN
        if isinstance(state.phase, Rebooting):
            # For as long as KMM wants the old driver, it would load it again after the reboot.
            return NOTHING_KNOWN if self.live.on(node.name).wanted else agent.reboot(self._context, node, state)
        if self.live.absent:
            return LoaderObservation(released=True, empty=state.no_consumers)
        if isinstance(state.phase, Unloading):
            return self._workers.observe_unload(node, state)
        if awaits_note(state):
            note = self._note(node, state, driver)
            return LoaderObservation(empty=True, failure=note.failure, waiting=note.waiting, effects=note.effects)
        wanted = self.live.on(node.name).wanted
        is_assigned = bool(
            wanted and wanted.version == state.driver.version and (not driver or wanted.image == driver.image)
        )
        if is_assigned and self._has_inserted(node, state.driver):
            # With no digest, it is on a version of the admin's whose settings were never ours to know.
            return self._proof.observe(node, state, driver) if state.driver.digest else LOADED
        return self._workers.observe_load(node, state, driver, is_assigned=is_assigned)

    def _restore(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        """Has the agent put back what KMM displaced. If KMM is uninstalled, the agent first makes the unload too."""
        module = [state.driver.module]
        left_loaded = {"order": (driver and driver.order) or module} if self.live.absent else {}
        return agent.unload(
            self._context, node, state, driver, restore=driver.remove if driver else module, **left_loaded
        )

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        """Has KMM find or build the image, and the agent look into it."""
        driver, first = target.driver, waiting[0]
        by_kmm = self._find_image(driver, waiting)
        if by_kmm.failure and by_kmm.failure.reason != "CheckTimeout":
            return by_kmm
        is_unbuilt = driver.built and not self._images.exists(driver)
        # One that KMM cannot be shown passes, since it need not exist until KMM is asked to load it.
        if is_unbuilt and (by_kmm.passed or not self._images.has_made_no_pod(first.facts.revision.fate.since)):
            return by_kmm
        by_agent = agent.check_image(
            self._context, driver, [each.node for each in waiting], first.facts.revision, opinion, modprobe=True
        )
        if by_agent.waiting and by_agent.waiting.reason == CANNOT_START:
            # That explains KMM's silence too, and is no fault of the image.
            return by_agent
        # While our pod has yet to answer, KMM may be about to as well.
        if is_unbuilt or (by_kmm.failure and (by_agent.passed or by_agent.failure)):
            return by_kmm._replace(effects=by_agent.effects)
        return by_agent._replace(passed=by_agent.passed and by_kmm.passed, waiting=by_agent.waiting or by_kmm.waiting)

    def _find_image(self, driver: Driver, waiting: list[ManagedNode]) -> ImageCheck:
        revision, states = waiting[0].facts.revision, [managed.state for managed in waiting]
        # KMM looks only at the images of nodes that it selects, and would load at once on one with a version label.
        can_be_shown = any(state.driver.loader == KMM for state in states) or any(
            self._names.kmm_version not in managed.node.labels for managed in waiting
        )
        if not can_be_shown or not node_labels.checks_images(revision):
            return ImageCheck(passed=True)
        shown = min((state.since for state in states if state.staged or state.driver.loader == KMM), default=math.inf)
        return self._images.check(driver, revision, shown)

    def _can_be_pulled(self, driver: Driver) -> bool:
        """Whether the image exists by now. KMM may build one only when it is asked to load it."""
        return not driver.built or self._images.exists(driver)

    def ready_node(self, target: Target, node: Node, revision: DesiredRevision) -> Pull:
        driver = target.driver
        pulls = self._can_be_pulled(driver)
        return agent.ready_node(self._context, driver, node, revision, pulls=pulls, parametersByKMM=driver.parameters)

    def _note(self, node: Node, state: NodeState, driver: Driver | None) -> Result:
        """Has the agent note the node's devices.

        If the image can be pulled, it also saves the host's files that the image's firmware would overwrite.
        """
        has_firmware = driver is not None and bool(driver.firmware) and self._can_be_pulled(driver)
        return agent.note(self._context, node, state, driver, with_image=has_firmware)

    def prepare(self, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
        return node_labels.stage(self._names, nodes, revision)

    def node_labels(self, state: NodeState, before: NodeState) -> NodeLabels:
        return node_labels.node_labels(self._names, state, before)

    def objects(self, fleet: Fleet) -> Iterator[Effect]:
        yield from module_plan.plan_module(self.live, fleet)
        yield from self._images.free_stuck_pods(fleet.decision.desired.fate.since)
        holders = {each.state.driver.digest: each for each in fleet.nodes if each.state.driver.loader == KMM}
        for digest, holder in sorted(holders.items()):
            assigned = holder.state.driver
            driver = fleet.decision.history.driver_of(assigned) or self.running_driver(holder.node, assigned)
            yield from self._proof.pods.objects(digest, driver)

    def pods_on(self, node: Node) -> list[Pod]:
        return self._workers.on(node) + self._proof.pods.by_node.get(node.name, [])


def _may_follow_a_load(node: Node, state: NodeState) -> bool:
    """Whether the node's state is to name the driver that KMM loads by itself, as it does for a new kernel.

    Driver operands stop first, behind a drain if need be, since another digest would replace them at once. And a loss
    is first held against the driver that the node had.
    """
    has_rebooted_unasked = state.change and state.change.boot not in ("", node.boot) and not is_being_rebooted(node)
    if state.driver.runs_operands or (has_rebooted_unasked and state.is_disrupted and not state.failure):
        return False
    # With no change, a node that is stopping is open to work, and its version label is still there for KMM to act on.
    is_left_to_kmm = isinstance(state.phase, Failed) or (isinstance(state.phase, Stopping) and not state.change)
    return isinstance(state.phase, AwaitingLoad) or (is_left_to_kmm and state.driver.kernel != node.kernel)


def _is_relabelled_in_its_unload(node: Node, state: NodeState, revision: DesiredRevision) -> bool:
    """Whether the admin has given a version to a node that we were unloading, and whose label we would remove."""
    is_ours = isinstance(state.phase, Unloading) and not state.driver.manual
    return is_ours and node.labels.get(revision.version_label) == revision.version != state.driver.version


def _drivers(entry: Entry, node: Node) -> list[Driver]:
    """The drivers that a policy may have described to get this entry.

    They differ in how the modules to remove are listed.
    """
    kernel = node.kernel if trimmed(node.kernel) == entry.kernel else entry.kernel
    # A policy always removes the in-tree module of its own name, and someone else's Module may not.
    itself = () if canonical(entry.module) in map(canonical, entry.remove) else (entry.module,)
    return [
        Driver(kernel, entry.image, entry.module, remove, entry.order, entry.parameters, entry.absolute_firmware)
        for remove in ((*itself, *as_written(entry.remove)), (*itself, *entry.remove), entry.remove)
    ]
