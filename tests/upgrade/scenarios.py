"""The states in which a released operator leaves a fleet for its successor."""

import json

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from hack.lab.proxy import Fault
from hack.lab.released import FORMAT_1, FORMAT_2
from tests.fleet import FLATCAR, LONG_SOAK, Fleet, image
from tests.policies import SIGN
from tests.whole_drivers import operand, plugin

LOADERS = ("DaemonSet", "KMM")
DP = {"resourceRegistration": "dp", "resourceMonitoring": True}
DRA = {"resourceRegistration": "dra", "resourceMonitoring": True}
QAT = {"resourceName": "intel.com/qat", "physicalFunction": "8086:4940"}
# An unset field cannot show that a later operator writes it differently.
DRIVER = {
    "parameters": ["force_probe=e20b"],
    "firmwarePath": "/firmware",
    "modulesLoadingOrder": ["xe", "drm_gpuvm"],
    "inTreeModulesToRemove": ["xe", "drm_gpuvm"],
    "kernelMappings": [{"regexp": "generic"}],
}
# Not 0s, which would turn off the proof that the new operator has to take over.
SHORT_SOAK = "1s"


def phase_of(stored):
    """None for a node at rest. Loading and Reloading are stored alike."""
    return stored.get("step") or stored.get("phase")


def is_ready(fleet):
    return fleet.condition("Ready")["status"] == "True"


class Scenario:
    """A fleet that runs v1. A subclass takes it further, under the released operator."""

    size, driver = 2, DRIVER

    def __init__(self, lab, loader, spec=DP):
        # The CRD of format 1 has no soak.
        self.fleet = fleet = Fleet(lab, loader, soak=None if lab.release.commit == FORMAT_1 else SHORT_SOAK)
        self.nodes = fleet.add_with_slices(self.size)
        self.install(spec)

    def install(self, spec):
        self.fleet.apply(self.driver, **spec)

    def is_installed(self):
        return is_ready(self.fleet)

    def begin(self):
        """Called once it is installed."""

    def reached(self):
        return True

    def refuses(self, request):
        """Whether to keep this request of the released operator from the API server."""
        return False

    def unblock(self):
        """Called once the new operator has had the time to act on the fleet as it found it."""

    def stored(self, node, policy=None):
        """The node's state, as the release stored it or the new operator has since."""
        annotations = self.fleet.node(node)["metadata"].get("annotations", {})
        return json.loads(annotations.get((policy or self.fleet).names.state, "{}"))


class Settled(Scenario):
    def begin(self):
        self.job = self.fleet.workload(self.nodes[0])


class OwnOperands(Settled):
    """A plugin that mounts a ConfigMap, and an exporter."""

    def install(self, spec):
        name = self.fleet.name
        self.fleet.create(manifest(kinds.CONFIG_MAP, name, NAMESPACE, data={"slices": "1"}))
        mounting = plugin(volumes=[{"name": "c", "configMap": {"name": name}}])
        self.fleet.apply(self.driver, operands=[mounting, operand("exporter")])


class Built(Settled):
    """A Job, which had the key and pushed with pullSecret, has made its image."""

    def install(self, spec):
        name = self.fleet.name
        self.fleet.create(manifest(kinds.CONFIG_MAP, name, NAMESPACE, data={"dockerfile": "FROM x"}))
        mappings = [{"regexp": ".", "build": {"dockerfileConfigMap": {"name": name}}, "sign": SIGN}]
        self.fleet.apply({"kernelMappings": mappings}, pullSecret={"name": "pull"})


class Defaults(Settled):
    """The policy names an image and a loader and nothing else, so its install takes a whole default soak."""

    def install(self, spec):
        self.fleet.soak = None
        self.fleet.apply({})

    def is_installed(self):
        """It is waited for last."""
        return True

    def begin(self):
        pass

    def reached(self):
        if not is_ready(self.fleet):
            return False
        super().begin()
        return True


class Unmapped(Scenario):
    """With a problem and with virtualization, so that status and metrics have every part."""

    size = 1

    def __init__(self, lab):
        super().__init__(lab, "DaemonSet", {})

    def begin(self):
        self.nodes[0].devices = {QAT["physicalFunction"]: 16}
        (self.unmapped,) = self.fleet.add(1, FLATCAR)
        self.unmapped.kvm = False
        self.fleet.edit(virtualization={"kvm": True, "passthrough": [QAT]})

    def reached(self):
        status = self.fleet.status()
        bound = status["virtualization"]["passthrough"][0]["functions"]
        return bound and status["kvmStatus"] == "1/2" and status["virtualization"]["problems"]


class Held(Scenario):
    """One node is held in a phase: once that is stored, the released operator can write the node no more."""

    begun = False

    def __init__(self, lab, loader, phase, spec=DP, *, held=1):
        super().__init__(lab, loader, spec)
        self.phase, self.held = phase, self.nodes[held]

    def begin(self):
        self.begun = True
        self.change()

    def change(self):
        raise NotImplementedError

    def reached(self):
        return phase_of(self.stored(self.held)) == self.phase

    def refuses(self, request):
        # A first install passes through Loading too, and must not be held.
        writes_node = request.method != "GET" and request.path.partition("?")[0].endswith(f"/nodes/{self.held.name}")
        return self.begun and writes_node and self.reached()


class Rollout(Held):
    """On the way to v2, with one node held in a phase. Those before it are done, and those after it wait."""

    size = 3

    def __init__(self, lab, loader, phase, spec=DP, *, to=None, held=1, upgrade=None):
        super().__init__(lab, loader, phase, spec, held=held)
        self.to, self.upgrade = to or loader, upgrade or {}

    def begin(self):
        # On the later nodes too, since idle ones would go first.
        self.jobs = [self.fleet.workload(node) for node in self.nodes[self.nodes.index(self.held) :]]
        super().begin()

    def change(self):
        terms = {"upgradePolicy": self.upgrade} if self.upgrade else {}
        self.fleet.edit({"image": image("v2"), "loader": self.to, **terms})


class Canary(Rollout):
    """The cheapest rollout to stage: its first node is held, and the only other one waits."""

    size = 2

    def __init__(self, lab, loader, phase, spec=None, **options):
        super().__init__(lab, loader, phase, spec or {}, held=0, **options)


class BlockedDrain(Rollout):
    """A disruption budget holds the node, under the new operator too."""

    def __init__(self, lab, loader, spec=DRA):
        super().__init__(lab, loader, "Draining", spec)

    def change(self):
        self.budget = self.fleet.protect_workloads()
        super().change()

    def unblock(self):
        self.fleet.client.delete(self.budget)


class AwaitedJob(Canary):
    """A job that is waited for holds the node, under the new operator too."""

    def __init__(self, lab, loader):
        super().__init__(lab, loader, "WaitingForJobs")
        self.upgrade = {"waitFor": {"podSelector": {"matchLabels": {"fleet": self.fleet.pool}}}}

    def unblock(self):
        for job in self.jobs:
            self.fleet.client.delete(job, gracePeriodSeconds=0)


class SoakingCanary(Canary):
    """Its soak holds the canary, under the new operator too."""

    def __init__(self, lab, loader):
        super().__init__(lab, loader, "Soaking", upgrade=LONG_SOAK)

    def unblock(self):
        self.fleet.set_upgrade(soak=SHORT_SOAK)


class FirstInstall(Scenario):
    """The first node ever to get the driver soaks, and the other waits for it."""

    def install(self, spec):
        self.fleet.apply(DRIVER | {"upgradePolicy": LONG_SOAK})

    def is_installed(self):
        return any(phase_of(self.stored(node)) == "Soaking" for node in self.nodes)

    def unblock(self):
        self.fleet.set_upgrade(soak=SHORT_SOAK)


class Stack(Held):
    """Another policy's driver has stepped aside for this one's change."""

    size, driver = 1, {"moduleName": "ofed"}

    def __init__(self, lab, loader):
        super().__init__(lab, loader, "Unstacking", {}, held=0)
        self.upper = Fleet(lab, "DaemonSet", soak=SHORT_SOAK)
        lustre = {"moduleName": "lustre", "image": image("fs")}
        self.upper.apply(lustre, nodeSelector={"pool": self.fleet.pool}, dependsOn=[self.fleet.name])

    def is_installed(self):
        return is_ready(self.fleet) and is_ready(self.upper)

    def change(self):
        self.fleet.edit({"image": image("v2")})

    def reached(self):
        return phase_of(self.stored(self.held, self.upper)) == "Suspended"


class Handover(Held):
    """The policy is replaced by one with another name, and with v2."""

    size = 1

    def __init__(self, lab, loader):
        super().__init__(lab, loader, "Inheriting", {}, held=0)
        self.successor = Fleet(lab, loader, soak=SHORT_SOAK)

    def change(self):
        self.successor.apply(DRIVER | {"image": image("v2")}, nodeSelector={"pool": self.fleet.pool})
        self.successor.wait(self.successor.status, "the successor to be seen")
        self.fleet.delete()

    def reached(self):
        return phase_of(self.stored(self.held, self.successor)) == self.phase


class FailedCanary(Held):
    """The canary has failed to load, and its rollback has yet to begin."""

    def __init__(self, lab, loader):
        super().__init__(lab, loader, "Failed", {}, held=0)

    def change(self):
        self.fleet.edit({"image": image("broken")})


class Stopped(Scenario):
    """The canary has failed to load, and stays so for want of autoRollback, until the image is mended."""

    def begin(self):
        self.fleet.edit({"image": image("broken"), "upgradePolicy": {"autoRollback": False}})

    def reached(self):
        return (
            phase_of(self.stored(self.nodes[0])) == "Failed" and "stopped" in self.fleet.condition("Stalled")["message"]
        )

    def unblock(self):
        self.fleet.edit({"image": image("v2")})


class LostCanary(Scenario):
    """The canary has hung in its soak, and is rebooted only under the new operator."""

    def begin(self):
        self.fleet.edit({"image": image("freezes"), "upgradePolicy": LONG_SOAK})

    def reached(self):
        return self.fleet.condition("Stalled")["reason"] == "NodeLost"

    def unblock(self):
        self.fleet.kubelet.reboot(self.nodes[0].name)


class Deletion(Rollout):
    def __init__(self, lab, loader, spec=DRA):
        super().__init__(lab, loader, "Unloading", spec)

    def change(self):
        self.fleet.delete()


class Reboot(Scenario):
    """A node has rebooted, and its kubelet starts no pod until the new operator runs."""

    def begin(self):
        self.fleet.kubelet.reboot(self.nodes[0].name, start_pods=False)

    def reached(self):
        stored = self.stored(self.nodes[0])
        return (stored.get("phase"), stored["boot"]) == ("Loading", self.nodes[0].boot)

    def unblock(self):
        self.fleet.kubelet.set_up(self.nodes[0].name, True)


class RolledBack(Scenario):
    def begin(self):
        self.fleet.edit({"image": image("broken")})

    def reached(self):
        fleet = self.fleet
        at_rest = fleet.condition("Stalled") and not fleet.condition("Reconciling")
        return at_rest and fleet.status()["kmmStatus"] == "2/2" and not any(map(fleet.taints, self.nodes))


def hold(scenarios):
    """A rule for the proxy. To the operator a conflict is no fault, so its status stays as in any rollout."""
    return lambda request: Fault(409) if any(scenario.refuses(request) for scenario in scenarios) else None


def on_both_loaders(name, kind, *arguments, **options):
    return {f"{name}-{loader}": (kind, (loader, *arguments), options) for loader in LOADERS}


# By name: the class, and what it is given after the lab.
DEFAULTS = on_both_loaders("defaults", Defaults)
_OF_BOTH = {
    **DEFAULTS,
    **on_both_loaders("dp", Settled, DP),
    "dra-run-by-KMM": (Settled, ("KMM", DRA | {"operandsManagedBy": "KMM"}), {}),
    "unmapped": (Unmapped, (), {}),
}
_OF_FORMAT_1 = {
    **on_both_loaders("driver-alone", Settled, {}),
    **on_both_loaders("dra", Settled, DRA),
    "dp-run-by-KMM": (Settled, ("KMM", DP | {"operandsManagedBy": "KMM"}), {}),
    **on_both_loaders("Draining", BlockedDrain),
    **on_both_loaders("Stopping", Rollout, "Stopping", DRA),
    # The agent swaps one build for another in Loading, so it unloads only on the way to something else.
    "Unloading-DaemonSet": (Rollout, ("DaemonSet", "Unloading"), {"to": "KMM"}),
    "Unloading-KMM": (Rollout, ("KMM", "Unloading"), {}),
    "Restoring-KMM": (Rollout, ("KMM", "Restoring"), {"to": "DaemonSet"}),
    **on_both_loaders("Loading", Rollout, "Loading"),
    **on_both_loaders("Loading-canary", Rollout, "Loading", {}, held=0),
    **on_both_loaders("deletion", Deletion),
    **on_both_loaders("reboot", Reboot),
    **on_both_loaders("rolled-back", RolledBack),
}
# Each node and pod costs time, so these have a third node, or operands, only where the phase is about them.
_PLUGIN = {"resourceRegistration": "dp"}
_REBOOT, _VERIFY = {"strategy": "Reboot"}, {"verify": {"image": "r.example.com/test:1"}}
_OF_FORMAT_2 = {
    "own-operands": (OwnOperands, ("DaemonSet", {}), {}),
    **on_both_loaders("built", Built, {}),
    **on_both_loaders("first-install", FirstInstall),
    **on_both_loaders("Inheriting", Handover),
    **on_both_loaders("WaitingForJobs", AwaitedJob),
    **on_both_loaders("Draining", BlockedDrain, {}),
    **on_both_loaders("Unstacking", Stack),
    **on_both_loaders("Stopping", Canary, "Stopping", {"resourceRegistration": "dra"}),
    # Only KMM needs a node to be probed, sealed or restored.
    "Probing-KMM": (Canary, ("KMM", "Probing"), {}),
    "Sealing-KMM": (Canary, ("KMM", "Sealing"), {"upgrade": _REBOOT}),
    **on_both_loaders("Rebooting", Canary, "Rebooting", upgrade=_REBOOT),
    "Unloading-DaemonSet": (Deletion, ("DaemonSet", {}), {}),
    "Unloading-KMM": (Canary, ("KMM", "Unloading"), {}),
    "Restoring-KMM": (Canary, ("KMM", "Restoring"), {"to": "DaemonSet"}),
    **on_both_loaders("Loading", Canary, "Loading"),
    **on_both_loaders("Reloading", Reboot, {}),
    **on_both_loaders("Verifying", Canary, "Verifying", _PLUGIN),
    **on_both_loaders("Testing", Canary, "Testing", upgrade=_VERIFY),
    **on_both_loaders("Soaking", SoakingCanary),
    **on_both_loaders("Failed", FailedCanary),
    "stopped-KMM": (Stopped, ("KMM", {}), {}),
    "rolled-back-DaemonSet": (RolledBack, ("DaemonSet", {}), {}),
    # KMM would load the build that hangs again by itself, at boot.
    "lost-DaemonSet": (LostCanary, ("DaemonSet", {}), {}),
}
OF_RELEASE = {FORMAT_1: _OF_BOTH | _OF_FORMAT_1, FORMAT_2: _OF_BOTH | _OF_FORMAT_2}

# These stay as the release left them, until they are unblocked.
STANDING = (BlockedDrain, AwaitedJob, SoakingCanary, FirstInstall, Stopped, LostCanary, Reboot)
# These have a node that starts no pods.
DEAF = (Reboot, LostCanary)


def cases(classes, but=()):
    """The commit and the name of each scenario of these classes."""
    return [
        (commit, name)
        for commit, table in OF_RELEASE.items()
        for name, (kind, *_) in table.items()
        if issubclass(kind, classes) and not issubclass(kind, but)
    ]
