"""Creates virtual functions and binds them to vfio-pci. It records what it found, so as to undo only its own work."""

from pathlib import Path

from controller.agent.kernel import Failure, Json
from controller.agent.pci import VFIO, Bus
from controller.agent.storage import load_json, save_json

_DENYLIST = {f"8086:{device}" for device in ("0435", "37c8", "19e2", "0b25", "0cfe")}
_COUNT, _SERVICES, _STATE = "sriov_numvfs", "qat/cfg_services", "qat/state"


def _same_services(one: str, other: str) -> bool:
    """The kernel may read them back in another order."""
    return set(one.split(";")) == set(other.split(";"))


class Passthrough:
    def __init__(self, bus: Bus, record: Path) -> None:
        self._bus, self._path = bus, record
        stored = load_json(record)
        self._found: dict[str, Json] = stored.get("functions", {})
        self._lifted: bool = stored.get("lifted", False)

    def _save(self) -> None:
        save_json(self._path, {"functions": self._found, "lifted": self._lifted})

    def _remember(self, pf: str, name: str, value: object) -> None:
        self._found.setdefault(pf, {}).setdefault(name, value)
        self._save()

    def _refuse_if_held(self, functions: list[str]) -> None:
        if held := [function for function in functions if self._bus.is_held(function)]:
            raise Failure("DeviceBusy", f"A VM holds {', '.join(held[:4])}, so the change waits.")

    def _set_services(self, pf: str, services: str) -> None:
        """Going down destroys the virtual functions."""
        bus = self._bus
        self._refuse_if_held(bus.virtual_functions(pf))
        was_up = bus.read(pf, _STATE) == "up"
        if was_up:
            bus.write(pf, _STATE, "down")
        try:
            bus.write(pf, _SERVICES, services)
        except Failure:
            if was_up:
                bus.write(pf, _STATE, "up")
            raise

    def _set_count(self, pf: str, count: int, *, probe: bool) -> None:
        bus = self._bus
        if existing := bus.virtual_functions(pf):
            self._refuse_if_held(existing)
            bus.write(pf, _COUNT, 0)
        if count:
            autoprobe = bus.read(pf, "sriov_drivers_autoprobe")
            bus.write(pf, "sriov_drivers_autoprobe", autoprobe if probe else 0)
            try:
                bus.write(pf, _COUNT, count)
            finally:
                bus.write(pf, "sriov_drivers_autoprobe", autoprobe)

    def _release(self, pf: str, keep: list[str]) -> None:
        found = self._found.get(pf, {})
        extra = [vf for vf in self._bus.virtual_functions(pf) if vf in found and vf not in keep]
        self._refuse_if_held(extra)
        for vf in extra:
            self._bus.rebind(vf, found[vf])
            del found[vf]
            self._save()

    def _prepare(self, pf: str, entry: Json) -> list[str]:
        bus, services = self._bus, entry.get("services", "")
        total = int(bus.read(pf, "sriov_totalvfs") or 0)
        count, denylisted = entry.get("virtualFunctions", total), bus.pci_id(pf) in _DENYLIST
        if not bus.has_iommu(pf):
            raise Failure("NoIOMMU", "The device is behind no IOMMU; turn it on in firmware and at boot.", final=True)
        if denylisted and not entry.get("allowDenylisted"):
            raise Failure(
                "Denylisted",
                f"vfio-pci denylists {bus.pci_id(pf)}; set allowDenylisted to accept the risk.",
                final=True,
            )
        if not 0 < count <= total:
            raise Failure("TooFewFunctions", f"{bus.pci_id(pf)} has at most {total} virtual functions.", final=True)
        if not bus.driver(pf):
            raise Failure("NoDeviceDriver", f"{bus.pci_id(pf)} has no driver, which creating virtual functions needs.")
        if services and not bus.path(pf, _SERVICES).exists():
            raise Failure("DeviceRefused", f"The driver of {bus.pci_id(pf)} cannot set QAT services.", final=True)
        self._lifted |= bus.load_vfio(lift_denylist=denylisted)
        if services and not _same_services(services, bus.read(pf, _SERVICES)):
            for name in (_COUNT, _STATE, _SERVICES):
                self._remember(pf, name, bus.read(pf, name))
            self._set_services(pf, services)
        # QAT makes them all whatever it is asked for, so having more than enough changes nothing.
        if len(bus.virtual_functions(pf)) < count:
            self._remember(pf, _COUNT, bus.read(pf, _COUNT))
            self._set_count(pf, count, probe=False)
        wanted: list[str] = bus.virtual_functions(pf)[:count]
        self._release(pf, keep=wanted)
        for vf in wanted:
            if bus.driver(vf) != VFIO:
                self._refuse_if_held([vf])
                self._remember(pf, vf, bus.read(vf, "driver_override").replace("(null)", ""))
                bus.rebind(vf, VFIO)
            if bus.driver(vf) != VFIO:
                raise Failure("DeviceRefused", f"vfio-pci did not take {vf}; the kernel log says why.")
        return wanted

    def _undo(self, pf: str) -> None:
        bus, found = self._bus, self._found[pf]
        if _COUNT in found:
            self._refuse_if_held(bus.virtual_functions(pf))
        if _SERVICES in found and bus.path(pf, _SERVICES).exists():
            self._set_services(pf, found[_SERVICES])
        if _COUNT in found and bus.driver(pf):
            self._set_count(pf, int(found[_COUNT]), probe=True)
        else:
            self._release(pf, keep=[])
        if found.get(_STATE) == "up" and bus.read(pf, _STATE) == "down":
            bus.write(pf, _STATE, "up")
        del self._found[pf]
        self._save()

    def apply(self, entries: list[Json]) -> tuple[str, Json]:
        bus, failures = self._bus, []
        details: Json = {}
        wanted = {pf: entry for entry in entries for pf in bus.physical_functions(entry["physicalFunction"].lower())}
        for pf in sorted(self._found.keys() | wanted.keys()):
            try:
                if pf not in wanted:
                    self._undo(pf)
                elif functions := self._prepare(pf, wanted[pf]):
                    counted = details.setdefault(bus.pci_id(pf), {"bound": 0, "id": bus.pci_id(functions[0])})
                    counted["bound"] += len(functions)
            except Failure as failure:
                failures.append(failure)
        if not self._found and not wanted:
            if self._lifted and bus.vfio_is_idle():
                bus.unload_vfio()
            self._path.unlink(missing_ok=True)
        if entries and not wanted:
            ids = ", ".join(entry["physicalFunction"] for entry in entries)
            failures.append(Failure("NoDevice", f"The node has no device {ids}.", final=True))
        if failures:
            raise Failure(failures[0].reason, str(failures[0]), details=details, final=all(f.final for f in failures))
        return f"Virtual functions bound: {sum(counted['bound'] for counted in details.values())}.", details
