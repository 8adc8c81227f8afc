"""upgradePolicy."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from api.v1alpha1.base import Model, Rule, Text, is_set, not_defaulted_by_the_server
from api.v1alpha1.common import (
    Duration,
    LabelKey,
    Labels,
    LabelValue,
    ObjectName,
    PlainImage,
    ResourceName,
    Timeout,
    label_keys,
)

_PERCENT = "^(100|[1-9][0-9]?)%$"
_PERCENT_FROM_ZERO = "^(100|[1-9]?[0-9])%$"
_COUNT_OR_PERCENT = WithJsonSchema({"x-kubernetes-int-or-string": True})
_QUANTITY = r"^[0-9]+(\.[0-9]+)?(m|[kMGTPE]|[KMGTPE]i)?$"
_AMOUNT = WithJsonSchema({"x-kubernetes-int-or-string": True, "pattern": _QUANTITY})
Amounts = Annotated[
    dict[str, Annotated[int | Annotated[str, Text(32, ((_QUANTITY, "is not a quantity"),))], _AMOUNT]],
    Field(max_length=16),
]


class Requirement(Model):
    key: LabelKey
    """Label key."""
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    """How the label relates to the values."""
    values: Annotated[list[LabelValue], Field(max_length=64)] = []
    """Values for In and NotIn."""

    rules = (
        Rule(
            "values",
            "must be set for In and NotIn, and only for them",
            f"(self.operator in ['In', 'NotIn']) == {is_set('self.values')}",
            lambda r: (r.operator in ("In", "NotIn")) == bool(r.values),
        ),
    )

    def __str__(self) -> str:
        if self.values:
            return f"{self.key} {self.operator.lower()} ({','.join(self.values)})"
        return self.key if self.operator == "Exists" else f"!{self.key}"

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class PodSelector(Model):
    match_labels: Labels = {}
    """Labels that a pod must have."""
    match_expressions: Annotated[list[Requirement], Field(max_length=32)] = []
    """Requirements that a pod must meet."""

    rules = (
        label_keys("matchLabels", "match_labels"),
        Rule(
            "matchLabels",
            "an empty selector would evict every pod; set matchLabels or matchExpressions",
            f"{is_set('self.matchLabels')} || {is_set('self.matchExpressions')}",
            lambda s: s.match_labels or s.match_expressions,
        ),
    )

    def __str__(self) -> str:
        """As in a list request."""
        return ",".join([*map("=".join, self.match_labels.items()), *map(str, self.match_expressions)])

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.matches(labels) for r in self.match_expressions)


class Window(Model):
    schedule: Annotated[str, Text(256, ((r"^\S+( +\S+){4}$", "must have five fields, such as 0 1 * * sat"),))]
    """When it opens, as for cron: minute, hour, day of month, month and day of week."""
    duration: Timeout
    """How long it stays open."""
    time_zone: Annotated[str, Text(64, (("^[A-Za-z][-+A-Za-z0-9_]*(/[-+A-Za-z0-9_]+)*$", "is not a time zone"),))] = (
        "UTC"
    )
    """The schedule's time zone, such as Europe/Berlin."""


class Canary(Model):
    node_selector: Labels = {}
    """Nodes with these labels go first, and a failure of any of them fails the revision."""
    soak: Duration | None = None
    """The soak of those nodes, and of each kernel's first node. By default the same as for the others."""

    rules = (label_keys("nodeSelector", "node_selector"),)


class Resources(Model):
    limits: Amounts = {}
    """As in a container. A device is asked for here."""
    requests: Amounts = {}
    """As in a container."""


class Variable(Model):
    name: Annotated[str, Text(253, (("^[ -<>-~]+$", "must be printable ASCII, with no ="),), cel=False)]
    """Name of the environment variable."""
    value: Annotated[str, Text(4096)] = ""
    """Its value."""


class Verify(Model):
    image: PlainImage
    """Image of the pod, pulled with spec.pullSecret."""
    command: Annotated[list[Annotated[str, Text(4096)]], Field(max_length=64)] = []
    """Its command. By default the image's own."""
    args: Annotated[list[Annotated[str, Text(4096)]], Field(max_length=64)] = Field(
        default=[], json_schema_extra=not_defaulted_by_the_server
    )
    """The command's arguments. By default the image's own."""
    env: Annotated[list[Variable], Field(max_length=64)] = Field(
        default=[], json_schema_extra=not_defaulted_by_the_server
    )
    """Its environment."""
    runtime_class_name: ObjectName | None = None
    """The RuntimeClass that gives it its devices and libraries, such as nvidia."""
    resources: Resources = Resources()
    """What it asks for."""
    resource_claim_template_name: ObjectName | None = None
    """A ResourceClaimTemplate in the operator's namespace, by which it asks for a device under DRA."""
    timeout: Timeout | None = None
    """After this it has failed. By default loadTimeout."""

    rules = (Rule("image", "is required", is_set("self.image"), lambda verify: verify.image),)

    @property
    def asks_for_a_device(self) -> bool:
        names = (*self.resources.limits, *self.resources.requests)
        return bool(self.resource_claim_template_name) or any("/" in name for name in names)


class WaitFor(Model):
    pod_selector: PodSelector
    """A node's change waits until these pods, in any namespace, have ended there."""
    timeout: Timeout | None = None
    """After this they are evicted, unless they are protected. By default the wait is for ever."""


class UpgradePolicy(Model):
    max_unavailable: Annotated[int | str, _COUNT_OR_PERCENT] = "10%"
    """How many nodes may be out of service at once: a count, or a percentage rounded down but at least 1."""
    soak: Duration = Field(default="1m", json_schema_extra=not_defaulted_by_the_server)
    """How long a changed node must stay healthy before another takes its turn. Default 1m; 0s also turns off waves."""
    max_failures: Annotated[int | str, _COUNT_OR_PERCENT] = Field(
        default="1%", json_schema_extra=not_defaulted_by_the_server
    )
    """Nodes that may fail before a rollback, or go down (at least one) before a halt. Count or percent; default 1%."""
    drain_timeout: Timeout = "10m"
    """After this, a drain that has not finished makes the policy Stalled. No pod is ever forced out."""
    load_timeout: Timeout = "10m"
    """How long an image check, a pull, a load or the start of the operands may take before it counts as failed."""
    auto_rollback: bool = True
    """Return changed nodes to the last good revision when a rollout fails."""
    paused: bool = False
    """Start no further node, not even a first load, and call off any drain. A rollback goes on."""
    pod_selector: PodSelector | None = None
    """Also evict these pods, in any namespace, before a node's driver changes."""
    resources: Annotated[list[ResourceName], Field(max_length=32)] = []
    """Also evict pods that request these extended resources."""
    evict_unmanaged: bool = Field(default=False, json_schema_extra=not_defaulted_by_the_server)
    """Also evict pods that have no controller, or that ask not to be disrupted."""
    pause_labels: Annotated[list[LabelKey], Field(max_length=32)] = Field(
        default=[], json_schema_extra=not_defaulted_by_the_server
    )
    """Node labels that other DaemonSets select on. Their pods are taken off a node while its driver changes."""
    leave_grace_period: Duration = "2m"
    """How long a node that stops matching keeps its driver, and how long deletion waits for a node that is down."""
    windows: Annotated[list[Window], Field(max_length=16)] = Field(
        default=[], json_schema_extra=not_defaulted_by_the_server
    )
    """Maintenance windows. Changes start, and pods are evicted, only while one is open. With none, at any time."""
    topology_key: LabelKey | None = None
    """A node label, such as topology.kubernetes.io/zone. One zone is finished before the next begins."""
    canary: Canary | None = None
    """Which nodes go first, and their soak."""
    wait_for: WaitFor | None = None
    """Jobs to wait for. They finish before anything on their node is evicted."""
    verify: Verify | None = None
    """A test pod that must succeed on each changed node before workloads return."""
    strategy: Literal["Live", "Reboot", "OnNextBoot"] = Field(
        default="Live", json_schema_extra=not_defaulted_by_the_server
    )
    """How the old driver goes: Live, the default, unloads it; Reboot reboots the node; OnNextBoot awaits a reboot."""

    rules = (
        Rule(
            "maxUnavailable",
            "must be a count of at least 1, or a percentage from 1% to 100%",
            f"type(self.maxUnavailable) == int ? self.maxUnavailable >= 1 : self.maxUnavailable.matches('{_PERCENT}')",
            lambda u: (
                u.max_unavailable >= 1
                if isinstance(u.max_unavailable, int)
                else re.fullmatch(_PERCENT, u.max_unavailable)
            ),
        ),
        Rule(
            "maxFailures",
            "must be a count, or a percentage from 0% to 100%",
            "!has(self.maxFailures) || (type(self.maxFailures) == int ? self.maxFailures >= 0"
            f" : self.maxFailures.matches('{_PERCENT_FROM_ZERO}'))",
            lambda u: (
                u.max_failures >= 0
                if isinstance(u.max_failures, int)
                else re.fullmatch(_PERCENT_FROM_ZERO, u.max_failures)
            ),
        ),
    )

    def budget(self, nodes: int) -> int:
        return max(1, _share(self.max_unavailable, nodes))

    def tolerated_failures(self, nodes: int) -> int:
        return _share(self.max_failures, nodes)


def _share(count_or_percent: int | str, nodes: int) -> int:
    return count_or_percent if isinstance(count_or_percent, int) else nodes * int(count_or_percent[:-1]) // 100
