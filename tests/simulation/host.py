"""A machine: its kernel, pods and jobs. The word that begins an image's tag decides what the image does to it."""

from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from controller.operands.intel.gpus import DEVICE_PLUGIN, DRA_PLUGIN, MONITOR
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod

KERNELS = ("6.8.0-a", "6.9.0-b")
DEVICE_OF = {"xe": "gpu", "i915": "gpu", "ice": "nic", "qat": "qat"}
# In place of a device, for a job that uses none.
BYSTANDER = "cpu"
AWAITED = {"train": "yes"}
GPU_ID = "0xe20b"
# In place of an image, for the node's own module as a policy has loaded it.
FROM_HOST = "host:own"
# A Driver operand with an image from here loads the GPU driver by itself. Any other is only its userspace.
SELF_LOADING = "r/driver:"
# The node label on which someone else's DaemonSet selects, whose pod holds the GPU.
THEIRS = "theirs"
PLUGINS = (DEVICE_PLUGIN, DRA_PLUGIN)

DRIVER_FATES = {
    "missing": "cannot be pulled",
    "misbuilt": "is refused by the agent's check, and does not load",
    "broken": "passes the check and does not load",
    "stuck": "never finishes loading",
    "deviceless": "loads, and leaves the plugin nothing to offer",
    "panics": "hangs the host soon after loading",
    "reboots": "restarts the host soon after loading",
    "smoulders": "hangs the host late in a default soak",
    "late": "hangs the host after a default soak",
    "relapses": "restarts the host well after a default soak, each time that it is loaded",
    "picky": "hangs the hardware of every other host",
    "fussy": "hangs the hosts of one kernel",
    "clings": "works, and hangs the host when it is unloaded",
}
OPERAND_FATES = {
    "missing": "cannot be pulled",
    "crashes": "never starts",
    "unready": "runs, and is never ready",
    "deviceless": "is ready, and offers nothing",
    "flaky": "starts to crash soon after it is ready",
}
# Seconds from a load or a start until it goes wrong.
FUSES = {
    "panics": 10,
    "reboots": 10,
    "picky": 25,
    "fussy": 25,
    "flaky": 10,
    "smoulders": 45,
    "late": 100,
    "relapses": 130,
}
# How often a kubelet renews its Lease, and how long a Node stays Ready after it has stopped.
LEASE_SECONDS, GRACE_SECONDS = 10, 50


@cache
def fate(image):
    """Empty for an image that works."""
    word = image.rpartition(":")[2].partition("-")[0].partition(".")[0]
    return word if word in DRIVER_FATES or word in OPERAND_FATES else ""


class Build(NamedTuple):
    """A module in a kernel."""

    module: str
    image: str = ""  # empty for the in-tree one
    parameters: tuple = ()
    order: tuple = ()
    firmware: str = ""
    loader: str = ""
    policy: str = ""
    # Its further modules, its blacklist, and whether it was loaded on the host's network.
    further: tuple = ((), (), False)

    @property
    def content(self):
        """What it is, whoever loaded it."""
        return *self[:5], self.further


@dataclass(eq=False)
class Process:
    """A pod: what the API shows of it, and what is really so."""

    pod: Pod
    spec: dict
    policy: str
    daemon_set: str = ""
    # The DaemonSet's template that it was made from.
    template: dict | None = None
    # As a pod's role, but the same whether KMM or the operator runs it.
    operand: str = ""
    # The boots in which it last started, and in which its agent first ran.
    boot: str = ""
    first_boot: str = ""
    healthy: bool = False
    fails_at: float | None = None
    was_deleted_by_another: bool = False
    # The boot in which it was made.
    made_in: str = ""
    # The modules beneath its driver that its agent last found missing.
    awaited: list = field(default_factory=list)

    @property
    def container(self):
        return self.spec["containers"][0]

    @property
    def finds_gpus(self):
        arguments = self.container.get("args", ())
        return fate(self.container["image"]) != "deviceless" and f"-deny-ids={GPU_ID}" not in arguments


@dataclass
class Job:
    """Someone's pod."""

    mode: str = "dp"
    # Its eviction has been asked for, and granted.
    asked: bool = False
    evicted: bool = False
    # By a disruption budget.
    protected: bool = False
    # It has the label that waitFor selects.
    awaited: bool = False
    # It has no controller.
    bare: bool = False


@dataclass(eq=False)
class Host:
    node: Node
    number: int
    # The modules that its distribution ships, and loads at each boot.
    in_tree: tuple
    modules: dict = field(default_factory=dict)
    processes: dict = field(default_factory=dict)
    jobs: dict = field(default_factory=dict)  # by device
    kmm: dict = field(default_factory=dict)  # its NodeModulesConfig
    # When a loaded module will bring the host down, by module.
    fuses: dict = field(default_factory=dict)
    # Something that no drain removes holds its modules.
    busy: bool = False
    # When its kubelet fell silent, and when it last spoke again. A host that is hung stays silent until it reboots.
    silent_since: float | None = None
    heard_since: float = 0.0
    # When its Node last turned Ready.
    ready_since: float = 0.0
    hung: bool = False
    # Until then its plugin is not ready.
    blips_until: float = 0.0
    # Its GPUs have fallen off the bus, until the next boot.
    lacks_gpus: bool = False
    # No module can be loaded or unloaded until the next boot.
    sealed: bool = False
    # When the reboot that the agent asked for will be over.
    boots_at: float | None = None
    # Every load fails on it.
    loads_nothing_new: bool = False
    # An autoscaler has marked it for removal.
    marked: bool = False
    # Its kubelet does nothing, though the Node is Ready.
    stalled: bool = False
    # The modules of which a policy has loaded its own, and not yet put the in-tree one back.
    replaced: set = field(default_factory=set)
    # By module, the builds that it loads by itself: at every boot, and at the next alone.
    # Each comes with its kernel, and the modules beneath it.
    kept: dict = field(default_factory=dict)
    kept_once: dict = field(default_factory=dict)
    # Those that were for this boot alone.
    confirmed: dict = field(default_factory=dict)
    # The modules that it has loaded so in this boot, and that no agent has taken over yet.
    booted_with: set = field(default_factory=set)
    # A link lies on top of its NIC, so that the agent will not unload its driver.
    has_tunnel: bool = False
    # Someone else's pod, which selects on THEIRS, runs on it.
    has_their_pod: bool = False
    crashes: int = 0
    unloads: int = 0
    # Its controllers have something to look at.
    stirred: bool = True

    @property
    def name(self):
        return self.node.name

    @property
    def is_alive(self):
        """Whatever its Node says."""
        return self.silent_since is None

    def renewal(self, now):
        """When its kubelet last renewed its Lease."""
        last = now if self.is_alive else self.silent_since
        return last - (last - self.number) % LEASE_SECONDS

    @property
    def zone(self):
        return self.node.labels["zone"]

    def image(self, module="xe"):
        return self.modules[module].image if module in self.modules else ""

    def awaits(self, module):
        """Whether a policy's build of the module has been here, and is not in the kernel now."""
        return module in self.replaced and not self.image(module)

    def operands(self, *roles):
        return [each for each in self.processes.values() if each.operand in roles]

    def monitors(self):
        return [each for each in self.operands(MONITOR) if each.healthy]

    def offers_gpus(self):
        """The mode in which a pod could get a GPU here, if any."""
        drivers = [build for build in self.modules.values() if DEVICE_OF[build.module] == "gpu"]
        if drivers and not self.lacks_gpus and not any(fate(build.image) == "deviceless" for build in drivers):
            for plugin in self.operands(*PLUGINS):
                if plugin.healthy and plugin.finds_gpus:
                    return "dp" if plugin.operand == DEVICE_PLUGIN else "dra"
        return ""
