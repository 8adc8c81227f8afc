"""Any pod on a node, read only while that node's driver is changing and never cached for long."""

from collections.abc import Collection
from enum import Enum, auto
from typing import NamedTuple

from kubernetes.utils.quantity import parse_quantity

from api import Json, labels
from controller.snapshot.clock import parse_time
from controller.snapshot.pod import Pod, trim_pod
from controller.snapshot.sources import Sources

_MIRROR = "kubernetes.io/config.mirror"
_DO_NOT_DISRUPT = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}


class Way(Enum):
    """How a pod's successor gets past our taint."""

    STATIC = auto()
    TOLERATION = auto()
    NODE_NAME = auto()


class Comeback(NamedTuple):
    way: Way
    # What would make the successor.
    kind: str
    name: str


class Workload(NamedTuple):
    namespace: str
    name: str
    uid: str
    labels: dict[str, str]
    resources: frozenset[str]
    claim_drivers: frozenset[str] = frozenset()
    terminating: bool = False
    # One of its containers runs. Those of a pod that a reboot has left behind do not.
    running: bool = False
    # Set for a pod of the operator's own or of a loader's, which is never a consumer.
    own: Pod | None = None
    # The operator itself, or a loader's controller, without which no change could end.
    drives_changes: bool = False
    # Set if evicting it would not keep it away.
    comeback: Comeback | None = None
    # A DaemonSet's or a static pod, which kubectl drain leaves.
    belongs_to_node: bool = False
    # For a DaemonSet's pod, the keys of its nodeSelector. It goes when one of those labels changes.
    selects_on: frozenset[str] = frozenset()
    created: float = 0.0
    node: str = ""
    # Why only evictUnmanaged lets it be evicted, as words to follow its name. Empty for any other pod.
    protection: str = ""
    # What its containers request, in cores and bytes.
    cpu: float = 0.0
    memory: float = 0.0

    @property
    def key(self) -> str:
        return f"{self.namespace}/{self.name}"

    def uses_any(self, names: Collection[str]) -> bool:
        """`names` are those of resources and of DRA drivers."""
        return not self.resources.isdisjoint(names) or not self.claim_drivers.isdisjoint(names)


class Unread(NamedTuple):
    """The nodes whose pods a policy's plan would like to see."""

    changing: frozenset[str] = frozenset()
    # Not yet taken on: those of which nothing is known, and those that had a consumer when last seen.
    new: frozenset[str] = frozenset()
    in_use: frozenset[str] = frozenset()
    # Their turn is near, and depends on whether they are idle.
    queued: frozenset[str] = frozenset()


class Busy(NamedTuple):
    """A queued node that was not idle, or had no room for another pod, when it was read."""

    read_at: float
    has_jobs: bool
    has_work: bool = True
    is_full: bool = False


def finished(obj: Json) -> bool:
    """A DaemonSet's pod that has failed stands for its successor, which can be minutes away."""
    if obj.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
        return False
    comeback = _comeback(obj["metadata"], obj["spec"])
    return comeback is None or comeback.kind != "DaemonSet"


def _tolerates_our_taint(spec: Json) -> bool:
    return any(
        each.get("key", "") in ("", labels.UPGRADING_TAINT)
        and each.get("effect", "") in ("", "NoSchedule")
        and not each.get("value")
        for each in spec.get("tolerations", ())
    )


def _was_created_on_its_node(metadata: Json) -> bool:
    """A scheduler's binding leaves no manager on nodeName, so one that it has is the pod's creator."""
    return any("f:nodeName" in each.get("fieldsV1", {}).get("f:spec", {}) for each in metadata.get("managedFields", ()))


def _comeback(metadata: Json, spec: Json) -> Comeback | None:
    if _MIRROR in metadata.get("annotations", {}):
        return Comeback(Way.STATIC, "Static pod", metadata["name"])
    owner = next((each for each in metadata.get("ownerReferences", ()) if each.get("controller")), None)
    if owner and _tolerates_our_taint(spec):
        return Comeback(Way.TOLERATION, owner["kind"], owner["name"])
    # A DaemonSet looks at taints itself, whatever its template says.
    if owner and owner["kind"] != "DaemonSet" and _was_created_on_its_node(metadata):
        return Comeback(Way.NODE_NAME, owner["kind"], owner["name"])
    return None


def _protection(metadata: Json) -> str:
    for key, value in _DO_NOT_DISRUPT.items():
        if metadata.get("annotations", {}).get(key) == value:
            return f"has the annotation {key}={value}"
    has_controller = any(each.get("controller") for each in metadata.get("ownerReferences", ()))
    return "" if has_controller else "has no controller to make it again"


def _requested(spec: Json, resource: str) -> float:
    requests = (each.get("resources", {}).get("requests", {}) for each in spec["containers"])
    return float(sum(parse_quantity(each[resource]) for each in requests if resource in each))


def _drives_changes(metadata: Json, spec: Json, operator_namespace: str, sources: Sources) -> bool:
    found = metadata.get("labels", {})
    names = found.get("app.kubernetes.io/name"), spec.get("serviceAccountName")
    is_the_operator = metadata["namespace"] == operator_namespace and labels.OPERATOR in names
    return is_the_operator or any(each.items() <= found.items() for each in sources.controllers)


def claim_names(obj: Json) -> list[str]:
    status = obj.get("status", {})
    references = [
        *obj["spec"].get("resourceClaims", ()),
        *status.get("resourceClaimStatuses", ()),
        status.get("extendedResourceClaimStatus", {}),
    ]
    return [reference["resourceClaimName"] for reference in references if reference.get("resourceClaimName")]


def trim_workload(obj: Json, claims: list[Json], operator_namespace: str, sources: Sources) -> Workload:
    metadata, spec = obj["metadata"], obj["spec"]
    own = trim_pod(obj, sources.recognisers) if metadata["namespace"] == operator_namespace else None
    has_daemon_set = any(owner["kind"] == "DaemonSet" for owner in metadata.get("ownerReferences", ()))
    return Workload(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        labels=metadata.get("labels", {}),
        resources=frozenset(
            name
            for container in (*spec.get("initContainers", ()), *spec["containers"])
            for name, amount in container.get("resources", {}).get("limits", {}).items()
            if "/" in name and amount != "0"
        ),
        claim_drivers=frozenset(
            result["driver"]
            for claim in claims
            for result in claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", ())
        ),
        terminating="deletionTimestamp" in metadata,
        running=any("running" in each.get("state", ()) for each in obj.get("status", {}).get("containerStatuses", ())),
        own=own if own and own.role else None,
        drives_changes=_drives_changes(metadata, spec, operator_namespace, sources),
        comeback=_comeback(metadata, spec),
        belongs_to_node=_MIRROR in metadata.get("annotations", {}) or has_daemon_set,
        selects_on=frozenset(spec.get("nodeSelector", ()) if has_daemon_set else ()),
        created=parse_time(metadata.get("creationTimestamp")),
        node=spec.get("nodeName", ""),
        protection=_protection(metadata),
        cpu=_requested(spec, "cpu"),
        memory=_requested(spec, "memory"),
    )
