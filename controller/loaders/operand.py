"""The loader of a policy with no kernelModule, whose Driver operands load and unload by themselves.

It has nothing to do, so it says yes at once. `set_up.py` then runs the operands, as it does after any load.
"""

from controller.drivers.desired_revision import Target
from controller.drivers.resolve import Driver, name_of_container
from controller.loaders import agent
from controller.loaders.interface import Loader
from controller.node.facts import LOADED, NOTHING_KNOWN, LoaderObservation, LoaderTraits
from controller.objects.context import PlanContext
from controller.operands.own.driver import DriverOperands
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.stored.phases import Rebooting, Removing, Serving, Suspended
from controller.stored.state import BY_OPERAND, AssignedDriver, NodeState


class OperandLoader(Loader):
    name, traits = BY_OPERAND, LoaderTraits()

    def __init__(self, context: PlanContext) -> None:
        self._context = context

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        return None

    def recover(self, node: Node, operands_digest: str) -> NodeState | None:
        context, spec, digest = self._context, self._context.policy.spec, operands_digest
        if not digest or spec.kernel_module or context.policy.deleting:
            return None
        if not (entries := DriverOperands(context).entries(digest, None)):
            return None
        name = name_of_container(entries[0].template)
        driver = AssignedDriver(self.name, digest, name, node.kernel, boot=node.boot, loaded=True, ever_loaded=True)
        return NodeState(Serving(), context.clock.now, driver=driver)

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        if isinstance(state.phase, Rebooting):
            return agent.reboot(self._context, node, state)
        if isinstance(state.phase, Removing | Suspended):
            return LoaderObservation(idle=True, released=True)
        return LOADED if state.driver.kernel == node.kernel else NOTHING_KNOWN

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        """Passes, and says that the load displaces a module.

        Nothing tells what a vendor's container unloads, so a node that was there before the policy is drained for it.
        """
        return ImageCheck(passed=True, displaces=True)
