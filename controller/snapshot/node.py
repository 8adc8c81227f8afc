"""What is kept of a Node, and the one write that a pass makes to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from sys import intern
from typing import NamedTuple

from api import Json, labels
from api.labels import Names
from controller.snapshot.clock import first_seen, parse_time
from controller.stored import state_format
from controller.stored.phases import Unknown
from controller.stored.state import EMPTY, NodeState


class Taint(NamedTuple):
    key: str
    value: str
    effect: str
    added: str = ""

    def dump(self) -> Json:
        fields = {"key": self.key, "value": self.value, "effect": self.effect, "timeAdded": self.added}
        return {name: value for name, value in fields.items() if value}


_LONGEST_LABEL_VALUE = 63
# One for the whole fleet, since even an empty set takes 200 bytes.
_NONE_PAUSED = frozenset[str]()
UPGRADING = Taint(labels.UPGRADING_TAINT, "", "NoSchedule")
PIN_ANNOTATIONS = (*labels.DO_NOT_REMOVE, labels.PINNED)
# What autoscalers and handlers of spot interruptions put on a node that is about to go.
_REMOVAL_TAINTS = (
    "ToBeDeletedByClusterAutoscaler",
    "karpenter.sh/disrupt",
    "aws-node-termination-handler/",
    "cloud.google.com/impending-node-termination",
)


class Node(NamedTuple):
    name: str
    kernel: str
    boot: str
    labels: dict[str, str]
    up: bool = True
    down_since: float = 0.0
    up_since: float = 0.0
    taints: tuple[Taint, ...] = ()
    # By annotation. None is for one that is damaged.
    states: dict[str, NodeState | None] = {}  # noqa: RUF012 (never changed)
    kvm_boot: str = ""
    allocatable: tuple[tuple[str, str], ...] = ()
    # The start of its UID, which tells it from an earlier node of the same name.
    uid: str = ""
    created: float = 0.0
    deleting: bool = False
    os_image: str = ""
    cordoned: bool = False
    # The autoscalers' do-not-remove annotations, and our record of them.
    pins: tuple[tuple[str, str], ...] = ()
    # The labels that pauseLabels has changed. `labels` has the values that they will get back.
    paused: frozenset[str] = frozenset()

    @property
    def architecture(self) -> str:
        return self.labels.get("kubernetes.io/arch", "")

    @property
    def is_marked_for_removal(self) -> bool:
        return self.deleting or (
            bool(self.taints) and any(each.key.startswith(_REMOVAL_TAINTS) for each in self.taints)
        )

    @property
    def is_starting(self) -> bool:
        """Whether it has a startup taint, which we lift once its drivers are ready."""
        return any(taint.key in labels.STARTUP_TAINTS for taint in self.taints)

    @property
    def has_an_unknown_phase(self) -> bool:
        """Whether another release has left it in a change, so that what its policies share must stay as it is."""
        return any(state and isinstance(state.phase, Unknown) for state in self.states.values())

    def as_paused(self, keys: Iterable[str]) -> dict[str, str]:
        """Of these labels, each that the node has and whose value has room for the suffix, with that."""
        values = ((key, f"{self.labels[key]}{labels.PAUSED}".lstrip("_")) for key in keys if key in self.labels)
        return {key: value for key, value in values if len(value) <= _LONGEST_LABEL_VALUE}

    def has_taint(self, key: str) -> bool:
        return any(taint.key == key for taint in self.taints)

    def is_held(self, names: Names) -> bool:
        """Any value but a plain no holds it, since that is the meaning that unloads nothing."""
        return self.labels.get(names.hold, "no").lower() not in ("false", "no", "off", "0")

    def state(self, names: Names) -> NodeState:
        """What is stored for one policy; empty if that is nothing, or is damaged."""
        return self.states.get(names.state) or EMPTY


def unpaused(found: dict[str, str]) -> dict[str, str]:
    """Of those that are paused, the values that they had."""
    return {key: value[: -len(labels.PAUSED)] for key, value in found.items() if f"_{value}".endswith(labels.PAUSED)}


@lru_cache(maxsize=256)
def _allocatable(amounts: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
    """The amounts that matter to us. Nodes of one make share the result."""
    kept = (each for each in amounts if "/" in each[0] or each[0] in ("cpu", "memory", "pods"))
    return tuple((intern(name), intern(amount)) for name, amount in kept)


def trim_node(obj: Json) -> Node:
    metadata, status = obj["metadata"], obj.get("status", {})
    info, annotations = status.get("nodeInfo", {}), metadata.get("annotations", {})
    ready: Json = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), {})
    up = ready.get("status") == "True" and bool(info.get("kernelVersion"))
    # By a hash, since one is remembered for each node.
    seen_at = first_seen(hash((metadata.get("uid"), ready.get("lastTransitionTime"))))
    originals = unpaused(found := metadata.get("labels", {}))
    return Node(
        name=intern(metadata["name"]),
        kernel=intern(info.get("kernelVersion", "")),
        boot=intern(info.get("bootID", "")),
        labels={intern(key): intern(value) for key, value in (found | originals).items()},
        up=up,
        down_since=0.0 if up else seen_at,
        # The kubelet's own time is all that a process which has just started has, but its clock may be ahead.
        up_since=min(seen_at, parse_time(ready.get("lastTransitionTime"))) if up else 0.0,
        taints=tuple(
            Taint(t["key"], t.get("value", ""), t["effect"], t.get("timeAdded") or "")
            for t in obj.get("spec", {}).get("taints", ())
        ),
        states={
            intern(key): state_format.decode(value)
            for key, value in annotations.items()
            if key.endswith(labels.STATE_SUFFIX) and key.startswith(labels.PREFIX)
        },
        kvm_boot=annotations.get(labels.KVM_BOOT, ""),
        allocatable=_allocatable(tuple(status.get("allocatable", {}).items())),
        uid=metadata.get("uid", "")[:8],
        created=parse_time(metadata.get("creationTimestamp")),
        deleting="deletionTimestamp" in metadata,
        os_image=intern(info.get("osImage", "")),
        cordoned=obj.get("spec", {}).get("unschedulable", False),
        pins=tuple((key, annotations[key]) for key in PIN_ANNOTATIONS if key in annotations),
        paused=frozenset(originals) or _NONE_PAUSED,
    )


@dataclass
class NodeEdit:
    """All that one pass changes on one node. None removes a key."""

    labels: dict[str, str | None] = field(default_factory=dict)
    annotations: dict[str, str | None] = field(default_factory=dict)
    taints: tuple[Taint, ...] | None = None
    drifted: tuple[str, ...] = ()  # labels of ours that someone else changed
    takes_budget: bool = False
    frees_budget: bool = False

    def patch(self, resource_version: str) -> Json:
        # The version makes the write fail, and not act on a node that has changed since it was planned.
        metadata = {"resourceVersion": resource_version, "labels": self.labels, "annotations": self.annotations}
        if self.taints is None:
            return {"metadata": metadata}
        return {"metadata": metadata, "spec": {"taints": [taint.dump() for taint in self.taints]}}
