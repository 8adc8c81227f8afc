"""Our agent's proof of a load that KMM made.

KMM's status says only that its worker exited 0. That is also so when the in-tree driver stayed, when no device was
bound, and after something else has unloaded the module.
"""

from controller.drivers.resolve import Driver
from controller.loaders.kmm.reading import KMM
from controller.loaders.resident import is_evidence_of_loss, proof_pods
from controller.node.facts import LoaderObservation
from controller.node.transitions import Transition
from controller.objects.context import PlanContext
from controller.snapshot.node import Node
from controller.stored.state import NO_DRIVER, NodeState


def awaits_note(state: NodeState) -> bool:
    """Whether the agent must note the node's devices, and save the host's firmware, before KMM is told to load.

    It has the devices already if it has proved an earlier load.
    """
    driver = state.driver
    if driver.noted or driver.ever_loaded or not state.phase.allows_a_load:
        return False
    previous = state.change.previous if state.change else NO_DRIVER
    return previous.loader != KMM or driver.has_firmware or previous.has_firmware


class Proof:
    def __init__(self, context: PlanContext) -> None:
        self.pods = proof_pods(context)

    def start(self, node: Node, state: NodeState) -> Transition | None:
        """Lets the proof pod run, once KMM says that it has loaded the driver.

        From then on pods can use the driver, proved or not.
        """
        # A pod from before the load, as after a reboot, has looked too early and must go first.
        inserted = state.driver.inserted or node.name not in self.pods.by_node
        if inserted == state.driver.inserted and not state.no_consumers:
            return None
        started = state.with_driver(inserted=inserted)._replace(no_consumers=False)
        return Transition(started, "KMM says that it has loaded the driver")

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        """What the proof pod shows of a driver that KMM says it has loaded.

        One that was proved stays loaded until there is evidence against it.
        """
        seen = self.pods.observe(node, state, driver) if state.driver.inserted else LoaderObservation()
        if seen.loaded:
            return seen
        if is_evidence_of_loss(seen):
            is_gone = seen.failure is not None and seen.failure.reason == "WrongModule"
            return seen._replace(needs_unload=is_gone)
        if state.driver.loaded or _is_leaving_a_proven_load(state):
            return LoaderObservation(loaded=True, waiting=seen.failure or seen.waiting, effects=seen.effects)
        return seen


def _is_leaving_a_proven_load(state: NodeState) -> bool:
    """Whether the driver is still in the kernel though the state no longer says so.

    A change clears `loaded`, and so the ready label, before anything is unloaded.
    """
    return state.driver.ever_loaded and state.driver.inserted and not state.phase.allows_a_load
