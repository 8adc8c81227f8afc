"""When a new node may lose its startup taint: once every policy that wants it, or may yet, has served it."""

from api.v1alpha1.common import seconds
from controller.planning.policy import PolicyPlan
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.node import Node
from controller.stored.phases import Soaking
from controller.virtualization.passthrough import NO_DEVICE
from controller.virtualization.plan import VirtualizationPlan

_NFD_DOMAIN = "feature.node.kubernetes.io/"


def has_started_up(node: Node, plans: list[PolicyPlan]) -> bool:
    live = [plan for plan in plans if plan.result and not plan.policy.deleting]
    taking_on = [plan for plan in live if node.name in plan.taken_on]
    if not all(_has_served(plan.taken_on[node.name], plan) for plan in taking_on):
        return False
    others = [plan for plan in live if node.name not in plan.taken_on]
    if taking_on:
        return all(_has_had_its_time(node, plan) for plan in others if _may_yet_take_on(node, plan))
    if not others or any(_selects(node, plan) for plan in others):
        return False
    # Its own policy may be the next to be applied, unless NFD has shown that it lacks the hardware.
    lacks_hardware = any(_is_ruled_out_by_nfd(node, plan) and not _is_of_another_pool(node, plan) for plan in others)
    awaited = (plan for plan in others if not lacks_hardware or _may_yet_take_on(node, plan))
    return all(_has_had_its_time(node, plan) for plan in awaited)


def _has_served(managed: ManagedNode, plan: PolicyPlan) -> bool:
    state, spec = managed.node.state(plan.context.names), plan.policy.spec
    if not (state.at_rest or isinstance(state.phase, Soaking)) or (spec.has_driver and not state.driver.is_ready):
        return False
    if managed.why_not_serving or (spec.runs_operands and not state.operands):
        return False
    return plan.result is not None and _is_prepared_for_vms(managed.node.name, plan.result.virtualization)


def _is_prepared_for_vms(node: str, virtualization: VirtualizationPlan) -> bool:
    """Whether virtualization is done with the node. Finding that it has no KVM, or no such device, counts as done."""
    kvm, passthrough = (virtualization.kvm or {}).get(node), virtualization.passthrough
    if kvm and kvm.label is None:
        return False
    problem = passthrough.problems.get(node)
    has_no_device = problem is not None and problem.reason == NO_DEVICE
    return node not in passthrough.labels or node in passthrough.bound or has_no_device


def _selects(node: Node, plan: PolicyPlan) -> bool:
    return plan.policy.spec.selector.items() <= node.labels.items()


def _is_of_another_pool(node: Node, plan: PolicyPlan) -> bool:
    return any(node.labels.get(key, value) != value for key, value in plan.policy.spec.selector.items())


def _is_ruled_out_by_nfd(node: Node, plan: PolicyPlan) -> bool:
    """Whether NFD has labelled the node, and not with a feature that the policy selects on.

    NFD writes all of a node's labels at once, and some of its own on every node.
    """
    lacks_a_feature = any(_NFD_DOMAIN in key and key not in node.labels for key in plan.policy.spec.selector)
    return lacks_a_feature and any(key.startswith(_NFD_DOMAIN) for key in node.labels)


def _may_yet_take_on(node: Node, plan: PolicyPlan) -> bool:
    """Whether the policy may still take the node on.

    A label can still arrive, and another controller's startup taint can go.
    """
    spec = plan.policy.spec
    if not (spec.has_driver or spec.runs_operands or spec.virtualization):
        return False
    if _selects(node, plan):
        obstacle = next((each.obstacle for each in plan.nodes if each.node is node), None)
        return obstacle is None or obstacle.reason != "Conflict"
    return not _is_of_another_pool(node, plan) and not _is_ruled_out_by_nfd(node, plan)


def _has_had_its_time(node: Node, plan: PolicyPlan) -> bool:
    since = plan.context.snapshot.starting_since.get(node.uid)
    return since is not None and plan.context.clock.passed(since + seconds(plan.policy.spec.upgrade.load_timeout))
