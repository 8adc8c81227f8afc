"""What a GPU policy asks of other projects: NFD, Prometheus and Kueue."""

from collections.abc import Iterable, Iterator

from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Note
from controller.operands.intel import kueue, nfd, xpu_manager
from controller.rollout.managed_node import ManagedNode, every_node
from controller.snapshot.problem import Problem


def objects(context: PlanContext, mode: str, nodes: Iterable[ManagedNode]) -> Iterator[Effect]:
    spec = context.policy.spec
    if spec.use_nfd_labeling and not context.policy.deleting:
        yield nfd.rule(context)
    if mode and spec.resource_monitoring and spec.prometheus_integration:
        yield from xpu_manager.prometheus_objects(context)
    if mode and spec.enable_kueue:
        selected = (managed for managed in nodes if managed.selected)
        yield from kueue.queues(context, mode, list(every_node(selected, context.snapshot.nodes)))
    yield from (Note(Problem("NoEffect", message)) for message in _idle_fields(context, mode))


def _idle_fields(context: PlanContext, mode: str) -> Iterator[str]:
    spec = context.policy.spec
    if spec.dp.levelzero:
        yield "dp.levelzero is deprecated: the device plugin no longer has that container."
    if spec.prometheus_integration and not spec.resource_monitoring:
        yield "prometheusIntegration needs resourceMonitoring."
    if spec.health and not spec.resource_monitoring:
        yield "The limits in health need resourceMonitoring."
    if spec.moved_kubelet_root and spec.resource_registration != "dra":
        yield "kubeletRootDir is used only by resourceRegistration: dra. Device plugins' sockets do not move with it."
    if spec.enable_kueue and not (spec.kueue and mode):
        yield "enableKueue needs kueue and resourceRegistration."
