"""A simulated node's kernel and hardware, and what the agent and KMM's worker would do to it.

A word in a driver image's name decides its fate:
  missing       it cannot be pulled until it is pushed
  wrong-kernel  the agent's check refuses it, and it does not load
  amd64-only    the same, on a machine of another architecture
  broken        it passes the check and does not load
  unbound       it loads, and its probe of the device fails
  miscounts     it works, but for the admin's verify pod
  bare          it works, and declares firmware that is nowhere
  hangs         its load never ends
  freezes       it loads, and hangs the node a moment after workloads can reach it
  wedges        it works, and its unload hangs the node

And in an operand's:
  missing       it cannot be pulled until it is pushed
  crashes       it exits at once, every time
  fewer         it is ready, and offers one device too few

And in a hook's:
  missing       it cannot be pulled until it is pushed
  crashes       it fails, every time
  hangs         it never ends
"""

import time
import uuid
from dataclasses import dataclass, field

from api import Json
from api.v1alpha1.kernel_module import canonical

Outcome = tuple[str, str, Json]
# In place of an image, for the node's own modules.
FROM_HOST = "host"
_NOT_BOUND: Outcome = "DevicesNotBound", "No driver has 0000:03:00.0. Kernel log: probe failed with error -19", {}


def _details(image: str) -> Json:
    warnings = {"FirmwareNotFound": "The driver declares firmware that neither the image nor the node has: xe/guc.bin."}
    return {"warnings": warnings} if "bare" in image else {}


class Hung(Exception):
    """The kernel has stopped, so whatever was running never reports."""


@dataclass
class Machine:
    name: str
    kernel: str
    boot: str = field(default_factory=lambda: str(uuid.uuid4()))
    architecture: str = "amd64"
    hardware: str = ""
    up: bool = True
    # Its kubelet runs, and says that the node is not Ready.
    runtime_down: bool = False
    kvm: bool = True
    has_headers: bool = True
    can_compile: bool = True
    # A compile is killed there.
    is_short_of_memory: bool = False
    has_systemd: bool = True
    # Those in its modprobe.d.
    options: tuple[str, ...] = ()
    # The image whose build it is to load at boot.
    kept: str | None = None
    # As the real kubelet was seen to do: after a reboot it starts pods again without their agent.
    skips_init: bool = False
    # Virtual functions on offer, by the physical function's ID.
    devices: dict[str, int] = field(default_factory=dict)
    # Something that no drain removes holds the module, or a VM holds a function.
    busy: bool = False
    # Images that load elsewhere, and not on this machine.
    cannot_load: set[str] = field(default_factory=set)
    # Images that it cannot pull, and those whose download has not ended.
    cannot_pull: set[str] = field(default_factory=set)
    downloading: set[str] = field(default_factory=set)
    # The images that any container has run from.
    pulled: set[str] = field(default_factory=set)
    # In-tree modules that run whenever no driver has displaced them, as a NIC's does.
    in_tree: set[str] = field(default_factory=set)
    sealed: bool = False
    reboot_asked: bool = False
    # Something has taken the device from its driver.
    device_unbound: bool = False
    # Its GPUs have fallen off the bus, and their plugin runs on with none to offer.
    gpus_gone: bool = False
    # Its GPU plugin fails its readiness probe.
    plugin_unready: bool = False
    driver_operands_unready: bool = False
    # The hooks that fail on it, by the role of their pod.
    failing_hooks: set[str] = field(default_factory=set)
    stopped_services: list[str] = field(default_factory=list)
    hangs_on_unload: bool = False
    # Readiness probes have yet to answer.
    probe_is_late: bool = False
    # Seconds by which its clock is ahead.
    clock_skew: float = 0.0
    # Replaces the agent's next report, as a full disk or a crash might.
    garble: str | None = None
    # By module: who loaded it, from which image, and with which settings.
    loaded: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    # When the last load was, on the monotonic clock.
    loaded_at: float = 0.0
    bound: dict[str, int] = field(default_factory=dict)
    journal: list[str] = field(default_factory=list)
    # How long the journal was when the agent last noted its devices.
    noted_at: int | None = None
    noted_from: str = ""

    def image(self, module: str = "xe") -> str | None:
        return self.loaded[module][1] if module in self.loaded else None

    def readiness(self) -> str:
        """The status that its Node's Ready condition comes to have."""
        return str(not self.runtime_down) if self.up else "Unknown"

    def will_freeze(self) -> bool:
        return self.up and any("freezes" in image for _, image, _ in self.loaded.values())

    def has_device(self, request: Json) -> bool:
        is_bound = not self.device_unbound and "unbound" not in (self.image(request["module"]) or "")
        return is_bound or request.get("requireDevices") is False

    def holds(self, request: Json, image: str) -> bool:
        """What a readiness probe finds."""
        _, running, settings = self.loaded.get(request["module"], ("", "", ""))
        return running == image and settings in ("", request["digest"]) and self.has_device(request)

    def prove(self, request: Json, image: str) -> Outcome:
        module = request["module"]
        if module not in self.loaded:
            return "WrongModule", f"{module} is not loaded, or is the host's own.", {}
        if self.image(module) != image:
            return "UnknownBuild", f"The {module} that runs is neither the image's nor the host's.", {}
        return ("Succeeded", f"Proved {module}.", _details(image)) if self.has_device(request) else _NOT_BOUND

    def load_by_kmm(self, config: Json, image: str) -> Outcome:
        """An in-tree module stays unless it is listed as its file is named, and modprobe then has nothing to do."""
        module = config["modprobe"]["moduleName"]
        files = {file for file in self.in_tree if canonical(file) == canonical(module)}
        if files.difference(config.get("inTreeModulesToRemove") or ()):
            return "Succeeded", "", {}
        return self.load("KMM", module, image, "", config["kernelVersion"])

    def load_by_agent(self, request: Json, image: str) -> Outcome:
        module, before = request["module"], self.loaded.get(request["module"])
        outcome = self.load("agent", module, image, request["digest"], request["kernel"])
        if outcome[0] != "Succeeded" or self.has_device(request):
            return outcome
        if before != self.loaded[module]:
            self.unload(module)
            self._put_back(module, before)
        return _NOT_BOUND

    def _put_back(self, module: str, before: tuple[str, str, str] | None) -> None:
        if before:
            self.loaded[module], self.loaded_at = before, time.monotonic()
            self.journal.append(f"load {before[1]}")

    def verify(self) -> tuple[int, str]:
        """What an admin's own test would end with."""
        return (3, "matmul gave 41") if "miscounts" in (self.image() or "") else (0, "")

    def run_hook(self, role: str, image: str) -> tuple[int, str] | None:
        self.journal.append(f"{role} {image}")
        if "crashes" in image or role in self.failing_hooks:
            return 32, "umount: /mnt/lustre: target is busy."
        return None if "hangs" in image else (0, "")

    def _set_services(self, stopped: list[str]) -> Outcome:
        if stopped != self.stopped_services:
            self.journal.append(f"stop {' '.join(stopped)}" if stopped else "start services")
        self.stopped_services = stopped
        return "Succeeded", "It is done.", {}

    def check_unload(self, module: str) -> Outcome:
        if (self.busy or self.sealed) and module in self.loaded:
            return "ModuleInUse", f"{module} is in use.", {}
        return "Succeeded", f"Nothing holds {module}.", {}

    def unload(self, module: str) -> Outcome:
        if (outcome := self.check_unload(module))[0] != "Succeeded":
            return outcome
        if module in self.loaded:
            if self.hangs_on_unload or "wedges" in self.loaded[module][1]:
                raise Hung
            self.journal.append(f"unload {self.loaded.pop(module)[1]}")
        return "Succeeded", "Unloaded.", {}

    def check(self, image: str) -> Outcome:
        if "wrong-kernel" in image or ("amd64-only" in image and self.architecture != "amd64"):
            return "WrongKernel", f"The module was built for another kernel than {self.kernel}.", {}
        return "Succeeded", "The image can serve this kernel.", {}

    def load(self, loader: str, module: str, image: str, settings: str, kernel: str) -> Outcome:
        before = self.loaded.get(module)
        if kernel.removesuffix("+") != self.kernel.removesuffix("+"):
            return "KernelMismatch", f"This pod is for kernel {kernel}.", {}
        if before == (loader, image, settings) and loader == "agent":
            return "Succeeded", f"Adopted {module}.", {}
        if (outcome := self.check(image))[0] != "Succeeded" or (outcome := self.unload(module))[0] != "Succeeded":
            return outcome
        if "broken" in image or image in self.cannot_load:
            self._put_back(module, before if loader == "agent" else None)
            return "UnknownSymbol", f"{module} did not load. Kernel log: {module}: Unknown symbol drm_x (err -2)", {}
        self.loaded[module], self.loaded_at = (loader, image, settings), time.monotonic()
        self.journal.append(f"load {image}")
        return "Succeeded", f"Loaded {module}.", _details(image)

    def _before_the_drain(self, request: Json) -> Outcome:
        if request.get("atBoot") and not self.has_systemd:
            return "CannotLoadAtBoot", "The node does not run systemd, so it cannot load a driver at boot.", {}
        if dropped := set(self.options).difference(request.get("parametersByKMM", self.options)):
            return "HostOptionsDropped", f"The node's modprobe.d gives {' '.join(sorted(dropped))}.", {}
        return "Succeeded", "The images are on the node.", {}

    def agent(self, action: str, request: Json, image: str) -> Outcome:
        if "build" in request and not self.has_headers:
            return "HeadersMissing", "The node has no headers.", {}
        if "build" in request and not self.can_compile:
            return "CompileFailed", "No space left on device.", {}
        if action == "check" and "pull" in request:
            return self._before_the_drain(request)
        if action in ("services", "prove", "unload", "load"):
            outcome = self._set_services(request.get("stop", []))
            if action == "services":
                return outcome
        if action == "keep":
            running = self.image(request["module"]) if "digest" in request else None
            self.kept = image if request.get("once") else running
            return "Succeeded", "It is set.", {}
        if action == "check" and "unload" in request:
            return self.check_unload(request["unload"])
        if action == "check" and "note" in request:
            self.noted_at, self.noted_from = len(self.journal), image
            return "Succeeded", "Noted the devices.", {}
        if action == "seal":
            self.sealed = True
            return "Succeeded", "No module can be loaded or unloaded until the next boot.", {}
        if action == "reboot":
            self.reboot_asked |= request["boot"] == self.boot
            return "Succeeded", "Rebooting.", {}
        if action == "prove":
            return self.prove(request, image)
        if action == "check":
            reason, message, _ = self.check(image)
            live = set() if request["module"] in self.loaded else self.in_tree
            displaces = sorted(live & {request["module"], *request["remove"]})
            return reason, message, {"displaces": displaces} if displaces else {}
        if action == "load":
            return self.load_by_agent(request, image)
        if action == "unload":
            ours = self.loaded.get(request["module"], ("",))[0] == "agent" or "order" in request
            outcome = self.unload(request["module"]) if ours else ("Succeeded", "Unloaded nothing.", {})
            self.kept = None if outcome[0] == "Succeeded" else self.kept
            self.journal += [f"restore {module}" for module in request.get("restore", ())]
            return outcome
        if action == "kvm":
            details = {"/dev/kvm": self.kvm, "/dev/vhost-net": True, "/dev/net/tun": True, "IOMMU": bool(self.devices)}
            no = "NoCPUSupport", "The node is a virtual machine without nested virtualization."
            return (*(("Succeeded", "/dev/kvm opens.") if self.kvm else no), details)
        return self._passthrough(request["devices"])

    def _passthrough(self, entries: list[Json]) -> Outcome:
        wanted = {entry["physicalFunction"]: entry.get("virtualFunctions") for entry in entries}
        bound = {pf: count or self.devices[pf] for pf, count in wanted.items() if pf in self.devices}
        if self.busy and bound != self.bound:
            return "DeviceBusy", "A VM holds a function, so the change waits.", {}
        self.bound = bound
        details = {pf: {"bound": count, "id": f"{pf[:5]}{int(pf[5:], 16) + 1:04x}"} for pf, count in bound.items()}
        return (
            ("Succeeded", "Bound.", details)
            if bound or not entries
            else ("NoDevice", "The node has no such device.", {})
        )
