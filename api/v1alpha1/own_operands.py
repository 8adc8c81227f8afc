"""spec.operands: any vendor's plugin, exporter or driver container."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, WithJsonSchema

from api.v1alpha1.base import Model, Rule, Text, is_set
from api.v1alpha1.common import DNS_LABEL_PATTERN, NAME_PATTERN, RESOURCE_PATTERN

KUBELET_ROOT = "/var/lib/kubelet"

# The API server judges it as a DaemonSet's, by the rules of its own version.
PodTemplate = Annotated[
    dict[str, JsonValue], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]
_Name = Annotated[str, Text(63, ((DNS_LABEL_PATTERN, "must be lower-case letters, digits and dashes"),))]
_Resource = Annotated[str, Text(317, ((RESOURCE_PATTERN, "must be a resource name such as amd.com/gpu"),), cel=False)]
_Driver = Annotated[str, Text(63, ((f"^$|{NAME_PATTERN}", "must be a DRA driver's name such as gpu.amd.com"),))]
KubeletRoot = Annotated[
    str, Text(256, (("^((/[.]?[-a-zA-Z0-9_][-a-zA-Z0-9_.]*)+/?)?$", "must be an absolute path with no . or .. in it"),))
]


class Operand(Model):
    name: _Name
    """Names its DaemonSet, and its line in status."""
    role: Literal["Driver"] | None = None
    """Driver makes it part of the driver: it starts first, stops last, and restarts only after a drain."""
    resources: Annotated[list[_Resource], Field(max_length=32)] = []
    """The extended resources that it offers. Pods that use one are evicted before the driver changes."""
    dra_driver: _Driver = ""
    """The DRA driver that it is the kubelet plugin of. Pods with a claim on that are evicted likewise."""
    template: PodTemplate | None = None
    """A pod template, run on each node once the driver is loaded. Omit it if something else runs the plugin."""

    rules = (
        Rule(
            "template",
            "is needed unless resources or draDriver is set",
            f"has(self.template) || {is_set('self.resources')} || {is_set('self.draDriver')}",
            lambda o: o.template is not None or o.resources or o.dra_driver,
        ),
        Rule(
            "role",
            "Driver needs a template, and no resources or draDriver; name those in another entry",
            f"!has(self.role) || (has(self.template) && !{is_set('self.resources')} && !{is_set('self.draDriver')})",
            lambda o: not o.role or (o.template is not None and not o.resources and not o.dra_driver),
        ),
    )
