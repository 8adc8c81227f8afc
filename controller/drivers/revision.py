"""One version of what a policy puts on nodes: its driver settings, its loader and its operands' settings."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.spec import Spec
from controller.drivers.resolve import Driver, resolve
from controller.stored import digests, revisions
from controller.stored.lineup import Entry, decode_entry, lineup


@dataclass(frozen=True)
class OperandSettings:
    """All that decides what a policy's operands run. False if it has none."""

    # Fields of a spec, with every default that the operator supplies filled in.
    fields: Json = field(default_factory=dict)
    # A hash of any configuration that lives outside the spec.
    outside: str = ""
    # The loader is to run the plugin.
    delegated: bool = False

    def __bool__(self) -> bool:
        return bool(self.fields)

    @cached_property
    def spec(self) -> Spec:
        return Spec.model_validate(self.fields)

    @property
    def mode(self) -> str:
        """Not read from `spec`, since validating that would be a twentieth of every pass."""
        return str(self.fields.get("resourceRegistration", ""))

    @cached_property
    def entries(self) -> list[Entry]:
        return list(map(decode_entry, self.fields.get("operands", ())))

    @cached_property
    def own(self) -> str:
        """Identifies the entries of spec.operands that have a template. Empty if there are none."""
        fields: Json = {key: self.fields[key] for key in ("operands", "pullSecret") if key in self.fields}
        return digests.settings_hash(fields) if "operands" in fields else ""

    @cached_property
    def lineup(self) -> str:
        return lineup(self.mode, self.own)

    @cached_property
    def data(self) -> Json:
        return revisions.encode_operands(self.fields, self.outside, self.delegated)

    @cached_property
    def config(self) -> str:
        """Marks the pods that run with these settings."""
        return digests.settings_hash(self.data) if self else ""

    def as_delegated(self) -> "OperandSettings":
        return replace(self, delegated=True)

    def as_undelegated(self) -> "OperandSettings":
        return replace(self, delegated=False)


NO_OPERANDS = OperandSettings()


@dataclass(frozen=True, eq=False)
class Revision:
    """With no driver settings it stands for the in-tree driver."""

    names: labels.Names
    spec: KernelModule | None = None
    loader: str = ""
    # The admin moves each node to it by a label.
    manual: bool = False
    operands: OperandSettings = field(default_factory=OperandSettings)
    _drivers: dict[str, Driver | None] = field(default_factory=dict)

    @cached_property
    def settings(self) -> Json:
        return revisions.settings(self.spec)

    @cached_property
    def data(self) -> Json:
        return revisions.encode_data(self.settings, self.loader, self.manual, self.operands.data)

    @cached_property
    def hash(self) -> str:
        """Of the driver settings alone."""
        return digests.settings_hash(self.settings)

    @cached_property
    def name(self) -> str:
        return revisions.name(self.names, self.hash, self.loader, self.manual, self.operands.config)

    @cached_property
    def version(self) -> str:
        """What a loader with versions is told. requireDevices is the agent's alone, and must not make a new one."""
        if self.spec and self.manual:
            return self.spec.version
        return digests.settings_hash({key: value for key, value in self.settings.items() if key != "requireDevices"})

    @cached_property
    def is_beyond_kmm(self) -> bool:
        return bool(Spec.model_construct(kernel_module=self.spec).settings_beyond_kmm)

    def driver(self, kernel: str) -> Driver | None:
        """None if the revision has no driver for that kernel."""
        if kernel not in self._drivers:
            self._drivers[kernel] = resolve(self.spec, kernel, self.names) if self.spec else None
        return self._drivers[kernel]

    def driver_key(self, kernel: str) -> str:
        """Empty if there is no driver for that kernel."""
        driver = self.driver(kernel)
        return digests.driver_key(self.loader, driver.digest) if driver else ""

    def with_operands(self, operands: OperandSettings) -> "Revision":
        return from_data(self.names, revisions.encode_data(self.settings, self.loader, self.manual, operands.data))

    def gives(self, culprit: str, image_access: str) -> bool:
        """Whether this revision has the thing that an earlier failure was blamed on."""
        if kernel := digests.kernel_of_culprit(culprit):
            return culprit == digests.driver_culprit(kernel, self.driver_key(kernel))
        return culprit in (
            digests.operands_culprit(self.operands.config),
            digests.settings_culprit(self.hash, self.loader),
            digests.settings_culprit(self.hash, self.loader, image_access),
        )


@lru_cache(maxsize=256)
def _parse(names: labels.Names, data: bytes) -> Revision:
    spec, loader, manual, operand_data = revisions.decode_data(orjson.loads(data))
    operands = OperandSettings(*revisions.decode_operands(operand_data))
    if operands and not operands.spec.runs_operands:
        raise ValueError("operand settings with no operand")
    return Revision(names, spec, loader, manual, operands)


def from_data(names: labels.Names, data: Json) -> Revision:
    """Equal data gives the same object on every pass, so that each kernel is resolved only once."""
    return _parse(names, orjson.dumps(data, option=orjson.OPT_SORT_KEYS))


def revision_of(names: labels.Names, spec: KernelModule | None, loader: str, *, manual: bool) -> Revision:
    return from_data(names, Revision(names, spec, loader, manual).data)
