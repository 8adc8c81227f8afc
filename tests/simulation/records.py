"""What the oracle knows of each host. It follows from what befell the host, and from nothing that the planner says."""

import math
from dataclasses import dataclass, field

from api import labels
from tests.simulation.host import DEVICE_OF, PLUGINS, fate
from tests.simulation.operator import LAG

# The operator may still be acting on a boot for this long after it, the Node and the driver are back.
_SETTLING_SECONDS = 3 * LAG


@dataclass
class Soak:
    """Something new that we chose to give a host, and that it has yet to run, alive and untainted, for `seconds`."""

    since: float
    seconds: float


@dataclass
class Record:
    # By policy.
    soaks: dict = field(default_factory=dict)
    # By device, or by an operand's role: what it was last given.
    given: dict = field(default_factory=dict)
    # By device: after a boot it has nothing to lose until our driver is seen to be in, and when that was.
    starting_up: dict = field(default_factory=dict)
    # When we last took it. 0 once every policy has been Ready since.
    taken_at: float = 0.0
    # Since then it has gone down, rebooted unasked, lost its driver or met something bad.
    is_troubled: bool = False
    # When it last showed a fault.
    faulted_at: float = 0.0
    # By device, the driver that was last to be loaded on it, whether or not that worked.
    tried: dict = field(default_factory=dict)
    # The policy that took it, working, under a topologyKey.
    zoned_by: str = ""
    # When something on it last unloaded a driver of ours.
    lost_module_at: float = 0.0
    # Someone else has deleted one of its pods, which the operator may have yet to see.
    lost_a_pod: bool = False
    # It offered GPUs when a policy was last Ready, and when we last took it.
    had_gpus: bool = False
    # The admin has moved its version label. That ends once it has had its driver for a moment.
    moved_by_admin: bool = False
    moved_in_at: float = 0.0
    # Allowance, limits 6 and 7: the deleted policies that may have given it up, as down or, by keep-drivers, as busy.
    abandoned_by: set = field(default_factory=set)

    def catch_up(self, host, world):
        """Called before and after anything that could alter a verdict."""
        now = world.now
        if self.soaks:
            self._end_soaks(host, now)
        for device, since in list(self.starting_up.items()):
            if host.node.up and now > max(since, world.operator.stopped_until, host.ready_since) + _SETTLING_SECONDS:
                del self.starting_up[device]
            else:
                self.starting_up[device] = min(since, now) if _is_open_to_work(host, device) else math.inf
        if self.moved_in_at and (is_tainted(host) or not any(map(_is_a_ready_label, host.node.labels))):
            self.moved_in_at = now
        elif self.moved_in_at and now > self.moved_in_at + _SETTLING_SECONDS:
            self.moved_by_admin, self.moved_in_at = False, 0.0

    def _end_soaks(self, host, now):
        for policy, soak in list(self.soaks.items()):
            if is_tainted(host):
                soak.since = now
            elif not soak.seconds or (now if host.is_alive else host.silent_since) >= soak.since + soak.seconds:
                del self.soaks[policy]

    def is_in_the_admins_hands(self, host):
        """Allowance, limit 5: a host that the admin moves by its version label, or holds, is not ours to answer for."""
        return self.moved_by_admin or any(key.endswith(".hold") for key in host.node.labels)

    def is_out(self, host):
        """Through our doing. A host with a fault that we can see is either tainted for it, or was not harmed by us."""
        return is_tainted(host) or (bool(self.soaks) and not shows_a_fault(host))


def is_tainted(host):
    return host.node.has_taint(labels.UPGRADING_TAINT)


def shows_a_fault(host):
    is_deviceless = host.lacks_gpus or any(fate(build.image) == "deviceless" for build in host.modules.values())
    return is_deviceless or any(each.operand and fate(each.container["image"]) for each in host.processes.values())


def _is_a_ready_label(key):
    return key.startswith(labels.PREFIX) and key.endswith(".ready")


def _is_open_to_work(host, device):
    """Our driver is in, and either the ready label or a plugin says so."""
    for build in host.modules.values():
        if build.image and DEVICE_OF[build.module] == device:
            is_offered = device == "gpu" and any(each.healthy for each in host.operands(*PLUGINS))
            return host.is_alive and (is_offered or f"{labels.PREFIX}{build.policy}.ready" in host.node.labels)
    return False
