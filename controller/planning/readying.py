"""What is done about a change's images before any node is touched: one check of each, and a pull on each node."""

from controller.drivers.desired_revision import DesiredRevision, Target
from controller.images.plan import Images
from controller.loaders.registry import Loaders
from controller.objects.context import PlanContext
from controller.operands import pulls
from controller.operands.observation import OperandObserver
from controller.operands.own.operand import may_run_on
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode
from controller.rollout.pulls import Pull, together


class Readying:
    def __init__(
        self,
        context: PlanContext,
        revision: DesiredRevision,
        loaders: Loaders,
        operands: OperandObserver,
        images: Images,
    ) -> None:
        self._context, self._revision, self._loaders = context, revision, loaders
        self._operands, self._images = operands, images

    def check(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        """Checks the driver's image, and then those of its Driver operands. A missing one of either fails the check."""
        checked = self._images.check(target, waiting, opinion, self._loaders.by_name[target.loader])
        for entry in target.driver.operands:
            nodes = [each.node for each in waiting if may_run_on(entry, self._context.names, each.node)]
            if nodes and checked.passed:
                own = pulls.check(self._context, entry.template.get("spec") or {}, nodes, self._revision)
                checked = checked._replace(
                    passed=own.passed, failure=own.failure, effects=checked.effects + own.effects
                )
        return checked

    def pull(self, managed: ManagedNode) -> Pull:
        """Has the node pull the images of its new driver and of its new operands."""
        node, state, desired, revision = managed.node, managed.state, managed.desired, self._revision
        # A plugin that the loader runs changes with the driver.
        is_the_same = state.operands and not (desired.operands_differ or state.delegated)
        pods = [] if is_the_same else self._operands.to_pull(node, desired.operands, delegated=state.delegated)
        of_the_loader = []
        if target := desired.new_driver:
            placed = (each for each in target.driver.operands if may_run_on(each, self._context.names, node))
            pods += (each.template.get("spec") or {} for each in placed)
            of_the_loader.append(self._loaders.by_name[target.loader].ready_node(target, node, revision))
        return together([*of_the_loader, *(pulls.pull(self._context, pod, node, revision) for pod in pods)])
