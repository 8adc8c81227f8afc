"""One version of a policy's driver settings."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import orjson

from api import Json, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.resolve import Driver, resolve
from controller.stored import digests, revisions


@dataclass(frozen=True, eq=False)
class Revision:
    """Driver settings and a loader. With no settings it stands for the in-tree driver."""

    names: labels.Names
    spec: KernelModule | None = None
    loader: str = ""
    # The admin moves each node to it by a label.
    manual: bool = False
    _drivers: dict[str, Driver | None] = field(default_factory=dict)

    @cached_property
    def settings(self) -> Json:
        return revisions.settings(self.spec)

    @cached_property
    def data(self) -> Json:
        return revisions.encode_data(self.settings, self.loader, self.manual)

    @cached_property
    def hash(self) -> str:
        return digests.revision_hash(self.settings)

    @cached_property
    def name(self) -> str:
        return revisions.name(self.names, self.hash, self.loader, self.manual)

    @property
    def version(self) -> str:
        return self.spec.version if self.spec and self.manual else self.hash

    def driver(self, kernel: str) -> Driver | None:
        """None if the revision has no driver for that kernel."""
        if kernel not in self._drivers:
            self._drivers[kernel] = resolve(self.spec, kernel, self.names) if self.spec else None
        return self._drivers[kernel]


@lru_cache(maxsize=256)
def _parse(names: labels.Names, data: bytes) -> Revision:
    return Revision(names, *revisions.decode_data(orjson.loads(data)))


def from_data(names: labels.Names, data: Json) -> Revision:
    """Equal data gives the same object on every pass, so that each kernel is resolved only once."""
    return _parse(names, orjson.dumps(data, option=orjson.OPT_SORT_KEYS))


def revision_of(names: labels.Names, spec: KernelModule | None, loader: str, *, manual: bool) -> Revision:
    return from_data(names, Revision(names, spec, loader, manual).data)
