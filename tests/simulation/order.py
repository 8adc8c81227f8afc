"""The order of a whole driver's parts.

    load -> postLoad -> Driver operands -> other operands, and the ready label
    drain -> other operands, and paused pods -> Driver operands -> preUnload -> unload

What a kubelet starts again at boot is not the operator's doing, so a start is judged when the operator opens its gate.
"""

from controller.operands.intel.gpus import MONITOR
from controller.snapshot.pod import DRIVER_OPERAND, POST_LOAD, PRE_UNLOAD
from tests.simulation.host import PLUGINS, THEIRS
from tests.simulation.records import is_tainted

# What a policy may have had in each of its generations, and so in whichever revision a host runs.
USERSPACE, PAUSES = "userspace", "pauses"


def parts_of(spec):
    module = spec.kernel_module
    found = {
        POST_LOAD: module and module.post_load,
        PRE_UNLOAD: module and module.pre_unload,
        USERSPACE: spec.driver_operands,
        PAUSES: THEIRS in spec.upgrade.pause_labels,
    }
    return {part for part, is_there in found.items() if is_there}


def _driver_operands(host, policy):
    return [each for each in host.processes.values() if each.pod.role == DRIVER_OPERAND and each.policy == policy]


class Order:
    def __init__(self, world, wishes, records):
        self.world, self.wishes, self.records = world, wishes, records
        # By host and policy, since its driver was last loaded: the hooks that have run, and whether each succeeded.
        self._hooks = {}

    def _has(self, policy, part):
        """Not a policy that has been renamed, whose way back is another's revision."""
        return policy in self.wishes and part in self.wishes[policy].constant_parts and "-" not in policy

    def loaded(self, host, build):
        self._hooks[host, build.policy] = {}

    def booting(self, host):
        self._hooks = {key: hooks for key, hooks in self._hooks.items() if key[0] is not host}

    def _is_in_use(self, host, policy):
        """By what must have stopped before the Driver operands do. Empty if by nothing."""
        operands = (each for each in host.operands(*PLUGINS, MONITOR) if each.policy == policy and each.healthy)
        users = [each.operand for each in operands] + (["a job"] if "gpu" in host.jobs else [])
        return users + ([THEIRS] if host.has_their_pod and self._has(policy, PAUSES) and is_tainted(host) else [])

    def running_hook(self, host, process, *, succeeds):
        role, policy, record = process.pod.role, process.policy, self.records[host]
        hooks = self._hooks.setdefault((host, policy), {})
        if role == PRE_UNLOAD and not record.moved_by_admin and policy.startswith("p"):
            users = self._is_in_use(host, policy) + [each.pod.name for each in _driver_operands(host, policy)]
            assert is_tainted(host) and not users, f"preUnload runs on {host.name}, untainted or under {users}"
            hooks.pop(POST_LOAD, None)
        hooks[role] = succeeds

    def node_written(self, host, before):
        for policy in self.wishes:
            names = self.world.names(policy)
            opened = {key for key in (names.driver_operands, names.plugin, names.ready) if key not in before.labels}
            opened &= host.node.labels.keys()
            if opened and any(build.policy == policy for build in host.modules.values()):
                self._check_opening(host, policy, opened, is_more_than_the_driver=opened != {names.driver_operands})

    def _check_opening(self, host, policy, opened, *, is_more_than_the_driver):
        if self.records[host].moved_by_admin:
            return
        has_run = self._hooks.get((host, policy), {}).get(POST_LOAD)
        assert has_run or not self._has(policy, POST_LOAD), f"{opened} opens on {host.name} before postLoad"
        has_come_up = any(each.healthy and each.boot == host.node.boot for each in _driver_operands(host, policy))
        is_due = is_more_than_the_driver and self._has(policy, USERSPACE) and not self.records[host].lost_a_pod
        assert has_come_up or not is_due, f"{opened} opens on {host.name} before its Driver operands are ready"

    def stopping_driver_operand(self, host, process):
        record = self.records[host]
        is_of_the_last_boot = process.made_in != host.node.boot and "gpu" in record.starting_up
        if process.was_deleted_by_another or record.moved_by_admin or not process.healthy:
            return
        if process.policy not in record.abandoned_by and process.policy.startswith("p"):
            users = ["a job"] * ("gpu" in host.jobs) if is_of_the_last_boot else self._is_in_use(host, process.policy)
            assert not users, f"a Driver operand stops on {host.name} under {users}"
            assert is_tainted(host) or is_of_the_last_boot, f"a Driver operand stops on {host.name}, with no taint"

    def unloading(self, host, build, policy):
        """For a driver of ours, on a host that has not just booted."""
        if build.policy != policy or build.loader == "Operand":
            return
        running = [each.pod.name for each in _driver_operands(host, policy) if each.healthy]
        assert not running, f"an unload on {host.name} under {running}"
        is_paused = self._has(policy, PAUSES) and is_tainted(host)
        assert not (is_paused and host.has_their_pod), f"an unload on {host.name} under a pod that was to be paused"
        hooks = self._hooks.get((host, policy), {})
        is_due = self._has(policy, PRE_UNLOAD) and POST_LOAD in hooks
        assert not is_due or PRE_UNLOAD in hooks, f"an unload on {host.name} with no preUnload"
