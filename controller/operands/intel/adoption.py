"""What Intel's own operator leaves behind for a policy."""

from api import Json, labels

FINALIZERS = (labels.INTEL_FINALIZER,)


def policy_of(obj: Json) -> str:
    """The name of the policy that it made this object for, if it did. Its DaemonSets have no owner reference."""
    return str(obj["metadata"].get("labels", {}).get("owner", "")) if obj["kind"] == "DaemonSet" else ""
