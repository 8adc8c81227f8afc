"""The DaemonSet loader. Its proof of a load is the agent's report, from the node's present boot."""

from collections.abc import Iterator

from api import kinds, labels
from api.kinds import Kind
from controller.drivers.desired_revision import DesiredRevision, Target
from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.loaders.daemonset.objects import PROBE_SECONDS, daemon_set, daemon_set_name
from controller.loaders.interface import Fleet
from controller.node.facts import LOADED, NOTHING_KNOWN, LoaderObservation, LoaderTraits
from controller.node.labels import NodeLabels, driver_is_changing
from controller.node.transitions import Transition
from controller.objects.context import PlanContext
from controller.objects.effects import Child, DeletePod, Effect
from controller.objects.one_shot_pods import copy_failure
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.problem import Problem
from controller.stored.phases import Loading, Serving, Unloading
from controller.stored.state import AssignedDriver, NodeState

DAEMON_SET = "DaemonSet"
# A kubelet that restarts calls every container unready until its first probe, which must not drop a label.
_UNREADY_SECONDS = 2 * PROBE_SECONDS + 2
_UNREADABLE_SECONDS = 10
_ROLES = (pods.LOADER, pods.CHECK, pods.UNLOAD)


class DaemonSetLoader:
    name = DAEMON_SET
    traits = LoaderTraits(swaps_in_place=True, cancels_unloads=True)
    own_kinds: tuple[Kind, ...] = (kinds.DAEMON_SET,)
    holding_labels: tuple[str, ...] = ()

    def __init__(self, context: PlanContext) -> None:
        self._context, self._names, self._clock = context, context.names, context.clock
        self.own_labels: tuple[str, ...] = (context.names.load,)
        self._pods = context.snapshot.pods_by_node(pods.LOADER, context.names.id)
        self._unloading = context.snapshot.pods_by_node(pods.UNLOAD, context.names.id)

    def is_readable(self) -> bool:
        return True

    def is_available(self, version: str) -> bool:
        return True

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        live = self._context.snapshot.get(kinds.DAEMON_SET, daemon_set_name(self._context, assigned.digest))
        try:
            return agent.driver_in(live["spec"]["template"]["spec"]) if live else None
        except (LookupError, ValueError):
            # Someone has edited it beyond recognition.
            return None

    def recover(self, node: Node) -> NodeState | None:
        if not (digest := node.labels.get(self._names.load)):
            return None
        spec, loaded = self._context.policy.spec.kernel_module, self._names.ready in node.labels
        module = spec.module_name if spec else ""
        driver = AssignedDriver(
            self.name, digest, module, node.kernel, boot=node.boot, loaded=loaded, ever_loaded=loaded
        )
        return NodeState(Serving() if loaded else Loading(), self._clock.now, driver=driver)

    def catch_up(self, node: Node, state: NodeState, revision: DesiredRevision) -> list[Transition]:
        return []

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        if isinstance(state.phase, Unloading):
            return agent.unload(self._context, node, state)
        present = self._pods.get(node.name, ())
        # While any other agent remains, it could still replace what this pod's agent loaded.
        if len(present) != 1 or node.name in self._unloading:
            return NOTHING_KNOWN
        pod = present[0]
        if pod.driver != state.driver.digest or pod.terminating:
            return NOTHING_KNOWN
        report = pod.report
        if not report or report.boot != node.boot:
            return self._with_no_report(pod, node, driver)
        if report.reason == pods.SUCCEEDED:
            return self._after_load(pod, node, state.driver)
        # Lost as well, since a pod that only had to adopt, and failed, found another build in the kernel.
        failure = Problem(report.reason, report.message)
        return LoaderObservation(lost=True, failure=failure, effects=_replace_if(self._is_outdated(pod), pod))

    def _after_load(self, pod: Pod, node: Node, driver: AssignedDriver) -> LoaderObservation:
        """The pod's readiness probe says whether the same build is still in the kernel."""
        since = pod.unready_since
        if since is None or not node.up or not self._clock.overdue(since, _UNREADY_SECONDS):
            return LOADED
        gone = Problem("WrongModule", f"{driver.module} was unloaded or replaced on the host; loading it again.")
        # The pod is the only evidence, so it stays until the loss is stored.
        return LoaderObservation(lost=True, waiting=gone, effects=_replace_if(not driver.loaded, pod))

    def _with_no_report(self, pod: Pod, node: Node, driver: Driver | None) -> LoaderObservation:
        """No agent has reported in this boot."""
        is_stuck = bool(pod.waiting or pod.crash)
        replace = pod.skipped_agent(node.boot) or (is_stuck and self._is_outdated(pod))
        if pod.report and pod.report.reason == pods.UNREADABLE:
            run_again = pod.agent_done and self._clock.passed(pod.created + _UNREADABLE_SECONDS)
            unreadable = Problem(pod.report.reason, pod.report.message)
            return LoaderObservation(waiting=unreadable, effects=_replace_if(replace or run_again, pod))
        if pod.crash and not pod.report:
            return LoaderObservation(failure=copy_failure(pod.crash), effects=_replace_if(replace, pod))
        waiting = agent.explained(pod.waiting, driver) if pod.waiting and driver else pod.waiting
        return LoaderObservation(waiting=waiting, effects=_replace_if(replace, pod))

    def _is_outdated(self, pod: Pod) -> bool:
        """With OnDelete, a stuck pod would never get a mended pull secret or agent image."""
        live = self._context.snapshot.get(kinds.DAEMON_SET, daemon_set_name(self._context, pod.driver))
        if not live:
            return False
        return bool(live["spec"]["template"]["metadata"].get("annotations", {}).get(labels.CONFIG_HASH) != pod.template)

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        return agent.check_image(self._context, target.driver, waiting[0], opinion)

    def prepare(self, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
        return nodes

    def node_labels(self, state: NodeState, before: NodeState) -> NodeLabels:
        """A pod that stops unloads nothing, so it goes with the operands, ahead of the unload."""
        has_pod = state.driver.loader == self.name and not driver_is_changing(state)
        return {self._names.load: state.driver.digest if has_pod else None}

    def objects(self, fleet: Fleet) -> Iterator[Effect]:
        in_use = {assigned.digest: assigned for assigned in fleet.drivers_in_use if assigned.loader == self.name}
        for digest, assigned in sorted(in_use.items()):
            if driver := fleet.decision.history.driver_of(assigned):
                yield Child(daemon_set(self._context, driver))
            elif live := self._context.snapshot.get(kinds.DAEMON_SET, daemon_set_name(self._context, digest)):
                yield Child(live, frozen=True)

    def pods_on(self, node: Node) -> list[Pod]:
        by_node = (self._context.snapshot.pods_by_node(role, self._names.id) for role in _ROLES)
        return [pod for each in by_node for pod in each.get(node.name, ())]


def _replace_if(condition: bool, pod: Pod) -> tuple[Effect, ...]:
    """Its DaemonSet makes another, whose agent runs afresh."""
    return (DeletePod(pod),) if condition else ()
