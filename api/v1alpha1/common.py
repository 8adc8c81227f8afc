"""Field types that several parts of the spec use."""

import re
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import Field

from api.v1alpha1.base import Model, Rule, Text, is_set

_DNS = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LABEL = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY = rf"({_DNS}(\.{_DNS})*/)?{_LABEL}"
LABEL_KEY_PATTERN = f"^{_KEY}$"
NAME_PATTERN = rf"^{_DNS}(\.{_DNS})*$"
DNS_LABEL_PATTERN = f"^{_DNS}$"
RESOURCE_PATTERN = rf"^{_DNS}(\.{_DNS})*/{_LABEL}$"

ObjectName = Annotated[str, Text(253, ((NAME_PATTERN, "is not a Kubernetes object name"),), cel=False)]
OptionalName = Annotated[str, Text(253, ((f"^$|{NAME_PATTERN}", "is not a Kubernetes object name"),), cel=False)]
NamespaceName = Annotated[str, Text(63, ((DNS_LABEL_PATTERN, "is not a namespace name"),), cel=False)]
LabelValue = Annotated[str, Text(63, ((f"^({_LABEL})?$", "is not a label value"),), cel=False)]
LabelKey = Annotated[str, Text(317, ((LABEL_KEY_PATTERN, "is not a label key"),), cel=False)]
ResourceName = Annotated[str, Text(317, ((RESOURCE_PATTERN, "must be a resource name such as intel.com/qat"),))]
Duration = Annotated[str, Text(18, (("^([0-9]{1,5}[hms])+$", "must be a duration such as 90s, 10m or 1h30m"),))]
Timeout = Annotated[
    str, Text(18, (("^([0-9]{1,5}[hms])+$", "must be a duration such as 90s or 10m"), ("[1-9]", "must not be zero")))
]
PlainImage = Annotated[str, Text(512, (("^([a-zA-Z0-9][-a-zA-Z0-9._:/@]*)?$", "is not an image reference"),))]
LogLevel = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Labels = Annotated[dict[str, LabelValue], Field(max_length=64)]


@lru_cache(maxsize=256)
def seconds(duration: str) -> int:
    return sum(int(n) * {"h": 3600, "m": 60, "s": 1}[unit] for n, unit in re.findall(r"(\d+)(.)", duration))


def label_keys(field: str, attribute: str) -> Rule:
    return Rule(
        field,
        "every key must be a label key",
        f"!has(self.{field}) || self.{field}.all(key, !format.qualifiedName().validate(key).hasValue())",
        lambda model: all(re.fullmatch(_KEY, key) and key.find("/") <= 253 for key in getattr(model, attribute)),
    )


class Reference(Model):
    name: ObjectName
    """Name of an object in the operator's namespace."""


class Toleration(Model):
    key: Annotated[str, Text(317, ((f"^({_KEY})?$", "is not a taint key"),), cel=False)] = ""
    """Taint key. Empty matches every key."""
    operator: Literal["", "Equal", "Exists"] = ""
    """Equal, the default, compares the value. Exists matches any value."""
    value: LabelValue = ""
    """Taint value."""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    """Taint effect. Empty matches every effect."""
    toleration_seconds: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """How long the KVM pod stays on a node with this NoExecute taint. Drivers and GPU operands always stay."""

    rules = (
        Rule(
            "operator",
            "must be Exists when key is empty",
            f"{is_set('self.key')} || (has(self.operator) && self.operator == 'Exists')",
            lambda t: t.key or t.operator == "Exists",
        ),
        Rule(
            "value",
            "must be empty when operator is Exists",
            f"!{is_set('self.value')} || !has(self.operator) || self.operator != 'Exists'",
            lambda t: not t.value or t.operator != "Exists",
        ),
        Rule(
            "effect",
            "must be NoExecute when tolerationSeconds is set",
            "!has(self.tolerationSeconds) || (has(self.effect) && self.effect == 'NoExecute')",
            lambda t: t.toleration_seconds is None or t.effect == "NoExecute",
        ),
    )

    def tolerates(self, key: str, value: str, effect: str) -> bool:
        return (
            self.effect in ("", effect) and self.key in ("", key) and (self.operator == "Exists" or self.value == value)
        )
