"""Whether a pod fits on its node. A real kubelet asks this too, since a pod can be bound with no scheduler."""

from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from api import Json

_CRITICAL_PRIORITY = 2_000_000_000


def is_critical(pod: Json) -> bool:
    """A kubelet ends other pods to make room for such a one."""
    return bool(pod["spec"].get("priority", 0) >= _CRITICAL_PRIORITY)


def demand(pod: Json, resource: str) -> Decimal:
    """What the pod takes of its node. Init containers run one at a time, and before the others."""
    if resource == "pods":
        return Decimal(1)

    def requests(part: str) -> list[Decimal]:
        containers = pod["spec"].get(part, ())
        return [parse_quantity(each["resources"].get("requests", {}).get(resource, 0)) for each in containers]

    return max([sum(requests("containers"), Decimal()), *requests("initContainers")])


def lacking(pod: Json, running: list[Json], allocatable: Json) -> str:
    """The resource of which the node has too little for the pod, or nothing."""
    for resource in ("pods", "cpu", "memory"):
        free = parse_quantity(allocatable[resource]) - sum(demand(each, resource) for each in running)
        if demand(pod, resource) > max(free, 0):
            return resource
    return ""
