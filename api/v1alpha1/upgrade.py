"""spec.kernelModule.upgradePolicy."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, WithJsonSchema

from api.v1alpha1.base import Model, Rule, is_set
from api.v1alpha1.common import Duration, LabelKey, Labels, LabelValue, ResourceName, Timeout, label_keys

_PERCENT = "^(100|[1-9][0-9]?)%$"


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

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(r.matches(labels) for r in self.match_expressions)


class UpgradePolicy(Model):
    max_unavailable: Annotated[int | str, WithJsonSchema({"x-kubernetes-int-or-string": True})] = "10%"
    """Nodes that may change at once: a count, or a percentage of the nodes, rounded down but at least 1."""
    drain_timeout: Timeout = "10m"
    """After this, a drain that has not finished makes the policy Stalled. No pod is ever forced out."""
    load_timeout: Timeout = "10m"
    """How long an image check or a load may take before it counts as failed."""
    auto_rollback: bool = True
    """Return changed nodes to the last good revision when a rollout fails."""
    paused: bool = False
    """Start no further node. Nodes with no driver still get one."""
    pod_selector: PodSelector | None = None
    """Also evict these pods, in any namespace, before a node's driver changes."""
    resources: Annotated[list[ResourceName], Field(max_length=32)] = []
    """Also evict pods that request these extended resources."""
    leave_grace_period: Duration = "2m"
    """How long a node that stops matching keeps its driver, and how long deletion waits for a node that is down."""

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
    )

    def budget(self, nodes: int) -> int:
        if isinstance(self.max_unavailable, int):
            return self.max_unavailable
        return max(1, nodes * int(self.max_unavailable[:-1]) // 100)
