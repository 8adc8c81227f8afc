"""spec.virtualization."""

from typing import Annotated

from pydantic import Field

from api.v1alpha1.base import Model, Rule, Text, distinct
from api.v1alpha1.common import ResourceName

_SERVICE = "(sym|asym|dc|dcc|decomp)"


class Passthrough(Model):
    resource_name: ResourceName
    """The name by which a VM asks KubeVirt for one of these functions."""
    physical_function: Annotated[
        str, Text(9, (("^[0-9a-fA-F]{4}:[0-9a-fA-F]{4}$", "must be a PCI ID such as 8086:4940"),))
    ]
    """PCI vendor:device ID of the physical functions."""
    virtual_functions: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Virtual functions to bind to vfio-pci on each physical function. All of them by default."""
    services: Annotated[
        str, Text(32, ((f"^({_SERVICE}(;{_SERVICE})*)?$", "must be QAT services such as sym;asym or dc"),))
    ] = ""
    """QAT services to configure, such as "sym;asym" or "dc". Left as they are by default."""
    allow_denylisted: bool = False
    """Lift vfio-pci's denylist for older QAT generations, whose errata make them unsafe for untrusted VMs."""


class Virtualization(Model):
    kvm: bool = False
    """Load KVM where the CPU has it, and label each node kmod.intel.com/kvm=true or false."""
    passthrough: Annotated[list[Passthrough], Field(max_length=16)] = []
    """SR-IOV devices whose virtual functions are bound to vfio-pci."""
    permit_in_kube_virt: bool = False
    """Add the bound functions to KubeVirt's permittedHostDevices."""

    rules = (
        Rule(
            "passthrough",
            "each physicalFunction may appear once",
            "!has(self.passthrough) || self.passthrough.all(a, self.passthrough.exists_one("
            "b, a.physicalFunction.lowerAscii() == b.physicalFunction.lowerAscii()))",
            lambda v: distinct([entry.physical_function.lower() for entry in v.passthrough]),
        ),
    )
