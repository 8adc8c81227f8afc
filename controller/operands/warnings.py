"""What a policy has probably left unsaid. None of it stops a change, or keeps the policy from being Ready."""

from collections.abc import Iterable, Iterator

from controller.objects.context import PlanContext
from controller.objects.effects import Warn
from controller.operands.intel import gpus
from controller.operands.node_pods import PolicyPods, named_by
from controller.snapshot.mirror import at
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.stored.lineup import is_dra_driver

UNDRAINED = "UndrainedConsumers"


def default_module(policy: Policy) -> list[Warn]:
    spec = policy.spec
    has_gpu_operands = spec.resource_registration or any(map(gpus.is_a_gpu, named_by(spec)))
    if not policy.module_is_defaulted or has_gpu_operands or policy.deleting:
        return []
    message = (
        "kernelModule.moduleName is xe, Intel's GPU driver, which is its default, and the policy has no GPU operands. "
        "Name the module that the image holds."
    )
    return [Warn("DefaultModuleName", message, "kernelModule.moduleName")]


def unproved(policy: Policy) -> Iterator[Warn]:
    """With no kernelModule, a Driver operand's readiness is all that shows a load."""
    operands = () if policy.spec.kernel_module else policy.spec.driver_operands
    containers = [container for each in operands for container in at(each.template, "spec", "containers")]
    if operands and not any(each.get("readinessProbe") or each.get("startupProbe") for each in containers):
        message = (
            f"Operand {operands[0].name} has no readiness or startup probe, so it counts as loaded once it starts."
        )
        yield Warn("NoReadinessProbe", message, operands[0].name)


def unpaused(context: PlanContext, nodes: Iterable[Node]) -> Iterator[Warn]:
    asked = context.policy.spec.upgrade.pause_labels
    pausable = context.pausable(asked)
    causes = dict.fromkeys(set(asked) - pausable, "a policy's own pods or driver select on it")
    nodes = list(nodes) if pausable else ()
    for key in pausable:
        too_long = (node.name for node in nodes if key in node.labels and not node.as_paused([key]))
        if name := min(too_long, default=""):
            causes[key] = f"its value on {name} has no room for a suffix"
    for key, cause in sorted(causes.items()):
        yield Warn("LabelNotPaused", f"The label {key} is not paused, since {cause}.", key)


def undrained(context: PlanContext, pods: PolicyPods, changing: Iterable[Node]) -> Iterator[Warn]:
    """`changing` is nodes whose driver changes, and whose pods have been read."""
    seen = set[str]()
    for node in changing:
        for workload in pods.bystanders(node):
            for name in sorted((workload.resources | workload.claim_drivers) - seen):
                seen.add(name)
                if not _is_of_another_driver(context, name):
                    yield Warn(UNDRAINED, _in_words(workload.key, node.name, name), name)


def _is_of_another_driver(context: PlanContext, name: str) -> bool:
    others = (context.snapshot.policies[names.policy].spec for names in context.other_policies)
    with_drivers = (spec for spec in others if spec.has_driver)
    return any(name in named_by(spec) or (gpus.is_a_gpu(name) and gpus.is_for_gpus(spec)) for spec in with_drivers)


def _in_words(pod: str, node: str, name: str) -> str:
    what, field = (f"a claim on {name}", "draDriver") if is_dra_driver(name) else (name, "resources")
    return (
        f"Pod {pod} on {node} uses {what}, and is not evicted when the driver changes. "
        f"If it needs this driver, name that in the {field} of an entry in spec.operands."
    )
