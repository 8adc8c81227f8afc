"""The DaemonSet loader. Its proof of a load is the agent's report, from the node's present boot."""

from collections.abc import Iterator

from api import kinds
from api.kinds import Kind
from controller.drivers.desired_revision import DesiredRevision, Target
from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.loaders.daemonset import keeping
from controller.loaders.interface import Fleet, Loader
from controller.loaders.resident import Duty, ResidentPods, is_evidence_of_loss, proof_pods
from controller.node.facts import NOTHING_KNOWN, LoaderObservation, LoaderTraits
from controller.node.labels import NodeLabels
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.rollout.pulls import Pull
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.stored.phases import Loading, Rebooting, Serving, Unloading
from controller.stored.state import AssignedDriver, NodeState

DAEMON_SET = "DaemonSet"
_ROLES = (pods.LOADER, pods.PROOF, pods.CHECK, pods.UNLOAD, pods.REBOOT, pods.VERIFY)


def loader_pods(context: PlanContext) -> ResidentPods:
    return ResidentPods(context, Duty(pods.LOADER, "load", "driver", context.names.load))


class DaemonSetLoader(Loader):
    name = DAEMON_SET
    traits = LoaderTraits(swaps_in_place=True, cancels_unloads=True, can_stand_by=True, keeps_for_boot=True)
    own_kinds: tuple[Kind, ...] = (kinds.DAEMON_SET,)

    def __init__(self, context: PlanContext) -> None:
        self._context, self._names, self._clock = context, context.names, context.clock
        self.own_labels: tuple[str, ...] = (context.names.load,)
        self._resident, self._watching = loader_pods(context), proof_pods(context)
        self._unloading = context.snapshot.pods_by_node(pods.UNLOAD, context.names.id)

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        live = self._resident.live(assigned.digest)
        try:
            return agent.driver_in(live["spec"]["template"]["spec"]) if live else None
        except (LookupError, ValueError):
            # Someone has edited it beyond recognition.
            return None

    def recover(self, node: Node, operands_digest: str) -> NodeState | None:
        """The node's state, from its labels.

        keep-drivers leaves only the label of the Driver operands, if there are any.
        """
        policy, names = self._context.policy, self._names
        spec, digest, loaded = policy.spec.kernel_module, node.labels.get(names.load), names.ready in node.labels
        if not digest and spec and not policy.deleting and names.kmm not in node.labels:
            digest, loaded = operands_digest, True
        if not digest:
            return None
        module = spec.module_name if spec else ""
        driver = AssignedDriver(
            self.name, digest, module, node.kernel, boot=node.boot, loaded=loaded, ever_loaded=loaded
        )
        return NodeState(Serving() if loaded else Loading(), self._clock.now, driver=driver)

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        if isinstance(state.phase, Unloading):
            return agent.unload(self._context, node, state, driver, **self._what_to_forget(node, driver))
        if isinstance(state.phase, Rebooting):
            return agent.reboot(self._context, node, state)
        if state.driver.standby:
            return self._watch(node, state, driver)
        # While an agent that unloads remains, it could still take out what this pod's agent loaded.
        return NOTHING_KNOWN if node.name in self._unloading else self._resident.observe(node, state, driver)

    def _what_to_forget(self, node: Node, driver: Driver | None) -> dict[str, bool]:
        """Tells the agent to delete its DKMS builds, if the node is leaving the policy. Any other unload keeps them."""
        policy = self._context.policy
        stays = (
            not policy.deleting and policy.spec.kernel_module and policy.spec.selector.items() <= node.labels.items()
        )
        return {"forgetBuilds": True} if not stays and driver and driver.dkms else {}

    def _watch(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        """What a proof pod shows of a driver on standby.

        It can show that the driver is gone, but never that it has loaded.
        """
        if not state.driver.loaded:
            return NOTHING_KNOWN
        seen = self._watching.observe(node, state, driver)
        return seen if is_evidence_of_loss(seen) else LoaderObservation(is_in_doubt=seen.is_in_doubt)

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        nodes = [each.node for each in waiting]
        return agent.check_image(self._context, target.driver, nodes, waiting[0].facts.revision, opinion)

    def ready_node(self, target: Target, node: Node, revision: DesiredRevision) -> Pull:
        """Has the node pull the image, unless it is DKMS source, which the node has from compiling it."""
        driver = target.driver
        return agent.ready_node(self._context, driver, node, revision, pulls=bool(driver.image) and not driver.dkms)

    def prepare(self, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
        return keeping.with_outcomes(self._context, nodes, revision)

    def node_labels(self, state: NodeState, before: NodeState) -> NodeLabels:
        """The label that puts the loader's pod on the node, or on standby a proof pod.

        A pod that stops unloads nothing, so it goes with the operands, ahead of the unload.
        """
        has_pod = state.driver.loader == self.name and not state.phase.removes_driver
        if has_pod and state.driver.standby:
            return {self._names.load: None, self._names.proof: state.driver.digest if state.driver.loaded else None}
        return {self._names.load: state.driver.digest if has_pod else None}

    def objects(self, fleet: Fleet) -> Iterator[Effect]:
        yield from keeping.effects(self._context, fleet.nodes, fleet.decision.desired)
        in_use = {assigned.digest: assigned for assigned in fleet.drivers_in_use if assigned.loader == self.name}
        for digest, assigned in sorted(in_use.items()):
            yield from self._resident.objects(digest, fleet.decision.history.driver_of(assigned))
        watched = {each.state.driver.digest: each.state.driver for each in fleet.nodes if each.state.driver.standby}
        for digest, assigned in sorted(watched.items()):
            yield from self._watching.objects(digest, fleet.decision.history.driver_of(assigned))

    def pods_on(self, node: Node) -> list[Pod]:
        by_node = (self._context.snapshot.pods_by_node(role, self._names.id) for role in _ROLES)
        return [pod for each in by_node for pod in each.get(node.name, ())]
