"""Any pod on a node, read only while that node's driver is changing and never cached for long."""

from collections.abc import Sequence
from typing import NamedTuple

from api import Json
from controller.snapshot.pod import Pod, Recogniser, trim_pod


class Workload(NamedTuple):
    namespace: str
    name: str
    uid: str
    labels: dict[str, str]
    resources: frozenset[str]
    claim_drivers: frozenset[str] = frozenset()
    terminating: bool = False
    # Set for a pod of the operator's own or of a loader's, which is never a consumer.
    own: Pod | None = None


class Unread(NamedTuple):
    """The nodes whose pods a policy's plan would like to see."""

    changing: frozenset[str] = frozenset()
    # Not yet taken on: those of which nothing is known, and those that had a consumer when last seen.
    new: frozenset[str] = frozenset()
    in_use: frozenset[str] = frozenset()


def finished(obj: Json) -> bool:
    return obj.get("status", {}).get("phase") in ("Succeeded", "Failed")


def claim_names(obj: Json) -> list[str]:
    status = obj.get("status", {})
    references = [
        *obj["spec"].get("resourceClaims", ()),
        *status.get("resourceClaimStatuses", ()),
        status.get("extendedResourceClaimStatus", {}),
    ]
    return [reference["resourceClaimName"] for reference in references if reference.get("resourceClaimName")]


def trim_workload(
    obj: Json, claims: list[Json], operator_namespace: str, recognisers: Sequence[Recogniser]
) -> Workload:
    metadata, spec = obj["metadata"], obj["spec"]
    own = trim_pod(obj, recognisers) if metadata["namespace"] == operator_namespace else None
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
        own=own if own and own.role else None,
    )
