"""How long a real node is out of service in an upgrade, and after a boot. The operator runs beside the guest."""

import os
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from api import Json, kinds, labels
from controller.agent import attempts
from controller.kube.cache import Cache
from controller.objects.manifests import manifest
from controller.snapshot.node import Node, trim_node
from controller.stored.phases import Loading
from hack.bench.bare_pods import PATIENCE, POLL_SECONDS, BarePods, delete_and_wait
from hack.bench.fleet import NAMES, POLICY, Row, apply_and_wait, policy, start_operator
from hack.lab.lab import KMM_MANAGER, NAMESPACE, Lab
from hack.lab.process import wait_for
from hack.vm import debian, images
from hack.vm.kernels import kernel
from hack.vm.node import NAME, RealNode
from hack.vm.prepare import image_store

_MODULE = "kt_edu"
_BOOTS, _UPGRADES = 2, ("v2", "v1", "v2")


def _image(build: str) -> str:
    return f"localhost/kt:{build}-${{KERNEL_FULL_VERSION}}"


def _policy(build: str, loader: str, **settings: object) -> Json:
    wanted = policy(build, loader)
    wanted["spec"]["kernelModule"] |= {"image": _image(build), "moduleName": _MODULE, **settings}
    return wanted


def _bare_module(build: str) -> Json:
    container = {
        "modprobe": {"moduleName": _MODULE},
        "inTreeModulesToRemove": [_MODULE],
        "kernelMappings": [{"regexp": ".", "containerImage": _image(build)}],
    }
    spec = {"selector": {"kubernetes.io/os": "linux"}, "moduleLoader": {"container": container}}
    return manifest(kinds.MODULE, "bare", NAMESPACE, spec=spec)


def _step(node: Node) -> str:
    """Its phase, but for the part of Loading that follows KMM's own load."""
    state = node.state(NAMES)
    return "our proof" if isinstance(state.phase, Loading) and state.driver.inserted else state.phase.name


class _Bench:
    def __init__(self, lab: Lab, guest: RealNode) -> None:
        self.lab, self._guest = lab, guest
        self.pods = BarePods(lab)
        self._nodes = Cache(lab.client, kinds.NODE, trim_node)
        # When the node changed, and to what.
        self._history: list[tuple[float, Node]] = []
        self._nodes.notify = lambda: self._history.extend(
            (time.monotonic(), n) for n in self._nodes.snapshot().values()
        )
        threading.Thread(target=self._nodes.run, args=(60,), daemon=True).start()
        wait_for(lambda: self.node.up, "the node", PATIENCE)

    @property
    def node(self) -> Node:
        return self._nodes.snapshot()[NAME]

    def upgrade(self, build: str, loader: str) -> dict[str, float]:
        """The seconds for which the node was tainted, by phase."""
        self._history.clear()
        apply_and_wait(self.lab, _policy(build, loader))
        wait_for(lambda: not self.node.has_taint(labels.UPGRADING_TAINT), "the taint to go")
        tainted = defaultdict[str, float](float)
        for (began, node), (ended, _) in pairwise(self._history):
            if node.has_taint(labels.UPGRADING_TAINT):
                tainted[_step(node)] += ended - began
        return tainted

    def _reboot(self) -> None:
        """Resets the guest, whose shutdown would take minutes. Like one, it first strikes off the build's attempt."""
        self._guest.run(f"systemctl stop '{attempts.UNIT_NAME.replace('@', '@*')}'")
        self._guest.reboot()

    def boot(self, ready_in: Callable[[], str], then: Callable[[], float] = float) -> float:
        """From the kubelet's start until `ready_in` names the new boot, and the seconds of `then`. The median."""

        def once() -> float:
            self._reboot()
            started, boot = time.monotonic(), self._guest.run("cat /proc/sys/kernel/random/boot_id")
            wait_for(lambda: ready_in() == boot, "the driver after a boot", PATIENCE, POLL_SECONDS)
            return time.monotonic() - started + then()

        return statistics.median(once() for _ in range(_BOOTS))

    def boot_with_policy(self) -> float:
        return self.boot(lambda: self.node.state(NAMES).driver.boot if NAMES.ready in self.node.labels else "")

    def delete_policy(self) -> None:
        delete_and_wait(self.lab, POLICY)

    def lead_on_the_kubelet(self, build: str) -> float:
        """With loadAtBoot, by how many seconds the host's own load has ended before its kubelet starts."""
        apply_and_wait(self.lab, _policy(build, "DaemonSet", loadAtBoot=True))
        wait_for(
            lambda: (driver := self.node.state(NAMES).driver).kept == driver.digest, "the build to be kept", PATIENCE
        )
        self._reboot()
        boot = self._guest.run("cat /proc/sys/kernel/random/boot_id")
        wait_for(lambda: self.node.state(NAMES).driver.boot == boot, "the new boot", PATIENCE)
        assert f"{_MODULE}: loaded" in self._guest.run("journalctl --boot --unit kmod-operator-boot")
        loaded, kubelet = (
            int(self._guest.run(f"systemctl show --value --property ExecMain{moment}TimestampMonotonic {unit}"))
            for moment, unit in (("Exit", "kmod-operator-boot"), ("Start", "kubelet"))
        )
        return (kubelet - loaded) / 1e6

    def _loaded_by_kmm(self) -> Json:
        config = self.lab.client.request("GET", kinds.NODE_MODULES.path(name=NAME))
        return dict(config["status"]["modules"][0])

    def load_with_bare_kmm(self, build: str) -> float:
        """From the writing of a Module that is not ours until KMM says that it has loaded that build."""
        started = time.monotonic()
        self.lab.client.apply(_bare_module(build), "bench")
        wait_for(
            lambda: f":{build}-" in self._loaded_by_kmm()["config"]["containerImage"], "KMM", PATIENCE, POLL_SECONDS
        )
        return time.monotonic() - started

    def boot_with_bare_kmm(self, then: Callable[[], float] = float) -> float:
        return self.boot(lambda: str(self._loaded_by_kmm()["bootId"]), then)

    def least_on_kmm(self, build: str) -> float:
        """Bare KMM's change between two pods that do nothing, in the places of our look and our proof."""
        seconds = self.pods.look() + self.load_with_bare_kmm(build)
        return seconds + self.pods.replace_the_resident(once_gone=False)


@contextmanager
def _start() -> Iterator[_Bench]:
    debian.install_host_packages()
    store = image_store()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lab = stack.enter_context(Lab(controllers=",root-ca-cert-publisher"))
        if KMM_MANAGER:
            lab.install_kmm()
        guest = RealNode(folder, lab, kernel("6.12"), store, {})
        stack.callback(guest.stop)
        start_operator(lab, f"--agent-image={images.OPERATOR}")
        yield _Bench(lab, guest)


def _floor(seconds: float, baseline: float) -> str:
    return f"floor {seconds:.1f} s, {seconds / baseline:.2f} x"


def _tainted(upgrades: Sequence[dict[str, float]], baseline: float) -> str:
    """The median upgrade's seconds, as a multiple of the baseline too, and then by phase."""
    middle = sorted(upgrades, key=lambda phases: sum(phases.values()))[len(upgrades) // 2]
    total, phases = sum(middle.values()), ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in middle.items())
    return f"{total:.1f} s, {total / baseline:.2f} x ({phases})"


def _on_our_daemon_sets(bench: _Bench) -> Iterator[Row]:
    """Bare pods and upgrades take turns, so that both meet the same load."""
    apply_and_wait(bench.lab, _policy("v1", "DaemonSet"))
    starts, upgrades = zip(*((bench.pods.start(), bench.upgrade(each, "DaemonSet")) for each in _UPGRADES), strict=True)
    bench.pods.replace_the_resident(once_gone=True)
    least = statistics.median(bench.pods.replace_the_resident(once_gone=True) for _ in _UPGRADES)
    bench.pods.remove_the_resident()
    bare = statistics.median(starts)
    baseline = f"a bare pod's start {bare:.1f} s; {_floor(least, bare)}"
    yield "Tainted in an upgrade, DaemonSet loader", _tainted(upgrades, bare), baseline, "2 x"
    yield "Boot to ready, DaemonSet loader", f"{bench.boot_with_policy():.1f} s", "", "no slower than bare KMM"
    lead = bench.lead_on_the_kubelet(_UPGRADES[-1])
    yield "Driver loaded at boot, with `loadAtBoot`", f"{lead:.1f} s before the kubelet starts", "", "before it"
    bench.delete_policy()


def _on_kmm(bench: _Bench) -> Iterator[Row]:
    apply_and_wait(bench.lab, _policy("v1", "KMM"))
    upgrades, boot = [bench.upgrade(build, "KMM") for build in _UPGRADES], bench.boot_with_policy()
    bench.delete_policy()
    bench.load_with_bare_kmm("v1")
    bare, bare_boot = statistics.median(map(bench.load_with_bare_kmm, _UPGRADES)), bench.boot_with_bare_kmm()
    least = statistics.median(map(bench.least_on_kmm, ("v1", "v2", "v1")))
    least_boot = bench.boot_with_bare_kmm(partial(bench.pods.replace_the_resident, once_gone=False))
    baseline = f"bare KMM's unload and load {bare:.1f} s; {_floor(least, bare)}"
    yield "Tainted in an upgrade, on KMM", _tainted(upgrades, bare), baseline, "1.15 x"
    baseline = f"bare KMM {bare_boot:.1f} s; {_floor(least_boot, bare_boot)}"
    yield "Boot to ready, on KMM", f"{boot:.1f} s, {boot / bare_boot:.2f} x", baseline, "1.3 x"


def node(_size: int) -> Iterator[Row]:
    if os.geteuid():
        yield "The real node", "not run: it needs root on Debian 12", "", ""
        return
    with _start() as bench:
        yield from _on_our_daemon_sets(bench)
        if KMM_MANAGER:
            yield from _on_kmm(bench)
