"""One version of what a policy puts on nodes: its driver settings, its loader and its operands' settings."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from api.v1alpha1.spec import Spec
from controller.drivers.resolve import Driver, resolve_whole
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
    # By an entry of spec.operands, and then by name: the hash of each ConfigMap that its template names.
    config_maps: Json = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.fields)

    @cached_property
    def spec(self) -> Spec:
        return Spec.model_validate(self.fields)

    @property
    def mode(self) -> str:
        """The value of resourceRegistration. It is not read from `spec`, since validating that is slow."""
        return str(self.fields.get("resourceRegistration", ""))

    @cached_property
    def entries(self) -> list[Entry]:
        def entry(fields: Json) -> Entry:
            config_maps = self.config_maps.get(fields["name"], {})
            whole = fields | {"configMaps": config_maps, "pullSecret": self.fields.get("pullSecret")}
            return decode_entry(fields, config_maps, digests.settings_hash(whole))

        return list(map(entry, self.fields.get("operands", ())))

    @cached_property
    def own(self) -> str:
        """Identifies the entries of spec.operands that have a template. Empty if there are none."""
        fields: Json = {key: self.fields[key] for key in ("operands", "pullSecret") if key in self.fields}
        fields |= {"configMaps": self.config_maps} if self.config_maps else {}
        return digests.settings_hash(fields) if "operands" in fields else ""

    @cached_property
    def lineup(self) -> str:
        return lineup(self.mode, self.own)

    @cached_property
    def data(self) -> Json:
        return revisions.encode_operands(self.fields, self.outside, self.delegated, self.config_maps)

    @cached_property
    def config(self) -> str:
        """The hash of these settings, which marks the pods that run with them. Empty if there are no operands."""
        return digests.settings_hash(self.data) if self else ""

    def hash_without(self, *fields: str) -> str:
        """A hash of all the fields but those."""
        return digests.settings_hash({key: value for key, value in self.fields.items() if key not in fields})

    def as_delegated(self) -> "OperandSettings":
        return replace(self, delegated=True)

    def as_undelegated(self) -> "OperandSettings":
        return replace(self, delegated=False)


NO_OPERANDS = OperandSettings()


@dataclass(frozen=True, eq=False)
class Revision:
    """A driver's settings, its loader and its operands' settings.

    With neither driver settings nor Driver operands, it stands for the in-tree driver.
    """

    names: labels.Names
    spec: KernelModule | None = None
    loader: str = ""
    # The admin moves each node to it by a label.
    manual: bool = False
    operands: OperandSettings = field(default_factory=OperandSettings)
    # Those with role: Driver. They belong to the driver, so that no node ever has them with another's modules.
    driver_operands: OperandSettings = field(default_factory=OperandSettings)
    _drivers: dict[str, Driver | None] = field(default_factory=dict)

    @cached_property
    def settings(self) -> Json:
        return revisions.settings(self.spec)

    @cached_property
    def data(self) -> Json:
        return revisions.encode_data(
            self.settings, self.loader, self.manual, self.operands.data, self.driver_operands.data
        )

    @property
    def has_driver(self) -> bool:
        return self.spec is not None or bool(self.driver_operands)

    @property
    def config_maps(self) -> dict[str, str]:
        """The hash of each ConfigMap that the revision's templates name, by name."""
        entries = (*self.driver_operands.entries, *self.operands.entries)
        return {name: content for entry in entries for name, content in entry.config_maps.items()}

    @cached_property
    def _whole_driver(self) -> Json:
        return self.settings | ({"operands": self.driver_operands.config} if self.driver_operands else {})

    @cached_property
    def hash(self) -> str:
        """Identifies the driver's settings and its Driver operands, but not the loader or the other operands."""
        return digests.settings_hash(self._whole_driver)

    @cached_property
    def name(self) -> str:
        return revisions.name(self.names, self.hash, self.loader, self.manual, self.operands.config)

    @cached_property
    def version(self) -> str:
        """The version that a loader with versions is told.

        requireDevices concerns only the agent, and is left out so that an edit to it reloads nothing.
        """
        if self.spec and self.manual:
            return self.spec.version
        return digests.settings_hash(
            {key: value for key, value in self._whole_driver.items() if key != "requireDevices"}
        )

    @cached_property
    def is_beyond_kmm(self) -> bool:
        return bool(Spec.model_construct(kernel_module=self.spec).settings_beyond_kmm)

    def driver(self, kernel: str) -> Driver | None:
        """The revision's driver for that kernel. None if it has none."""
        if kernel not in self._drivers:
            self._drivers[kernel] = resolve_whole(self.spec, self.driver_operands.entries, kernel, self.names)
        return self._drivers[kernel]

    def driver_key(self, kernel: str) -> str:
        """Identifies the revision's driver for that kernel, and its loader. Empty if it has none."""
        driver = self.driver(kernel)
        return digests.driver_key(self.loader, driver.digest) if driver else ""

    def build_key(self, kernel: str, architecture: str) -> str:
        """The key of the revision's build for that kernel and architecture."""
        return digests.canary_key(self.driver_key(kernel), architecture)

    def with_operands(self, operands: OperandSettings) -> "Revision":
        data = revisions.encode_data(self.settings, self.loader, self.manual, operands.data, self.driver_operands.data)
        return from_data(self.names, data)

    def driver_on(self, loader: str, *, manual: bool) -> "Revision":
        """The revision with the same driver on that loader, and no other operands than its Driver operands."""
        return revision_of(self.names, self.spec, loader, self.driver_operands, manual=manual)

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
    spec, loader, manual, operand_data, driver_data = revisions.decode_data(orjson.loads(data))
    operands = OperandSettings(*revisions.decode_operands(operand_data))
    if operands and not operands.spec.runs_operands:
        raise ValueError("operand settings with no operand")
    return Revision(names, spec, loader, manual, operands, OperandSettings(*revisions.decode_operands(driver_data)))


def from_data(names: labels.Names, data: Json) -> Revision:
    """The revision that the data describes.

    Equal data gives the same object on every pass, so that each kernel is resolved only once.
    """
    return _parse(names, orjson.dumps(data, option=orjson.OPT_SORT_KEYS))


def revision_of(
    names: labels.Names,
    spec: KernelModule | None,
    loader: str,
    driver_operands: OperandSettings = NO_OPERANDS,
    *,
    manual: bool,
) -> Revision:
    return from_data(names, Revision(names, spec, loader, manual, NO_OPERANDS, driver_operands).data)
