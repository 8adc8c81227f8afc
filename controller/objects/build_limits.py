"""What keeps a build or a compile from harming the work on its node.

It has limits and requests next to nothing, so under pressure the kubelet takes it for one that is over its share.
Among those it has the lowest priority, and it asks the kernel to kill it first.
"""

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import BuildLimits
from controller.objects.context import PlanContext

PRIORITY_CLASS = f"{labels.OPERATOR}-build"
# Below it, Cluster Autoscaler adds no node for a pod.
_PRIORITY = -10
# For the head of a script.
GIVE_WAY = "echo 1000 2>/dev/null > /proc/self/oom_score_adj"


def limits_of(context: PlanContext) -> BuildLimits:
    module = context.policy.spec.kernel_module
    return (module and module.build_limits) or BuildLimits.model_construct()


def resources(limits: BuildLimits, requests: Json) -> Json:
    """A request that is left out would be taken to be the limit."""
    return {
        "requests": requests | {"ephemeral-storage": "0"},
        "limits": {"cpu": str(limits.jobs), "memory": limits.memory, "ephemeral-storage": limits.storage},
    }


def priority_class(context: PlanContext) -> Json:
    return context.make(kinds.PRIORITY_CLASS, PRIORITY_CLASS, shared=True, value=_PRIORITY, preemptionPolicy="Never")
