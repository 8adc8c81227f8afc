"""Needless harm: rollbacks, drains and removals that no edit and no fault called for."""

from collections import Counter

from tests.simulation.records import is_tainted

_HOUR = 3600
# To the new build and back, and once more for a plugin that passes to KMM.
_TAINTS_A_CAUSE = 3
_EXCUSES = 3


class Harm:
    def __init__(self, world, wishes):
        self.world, self.wishes = world, wishes
        # Since the fleet last agreed with its policies: a fault has shown, or a host was lost that may be a canary.
        self.may_roll_back = False
        # The hosts that have been given each driver since the last edit.
        self._given = {}
        self._taints, self._removed, self._losses, self._acted_at = Counter(), 0, 0, 0.0
        # By policy and host, when the host lost its driver for not being selected.
        self._left = {}

    def agreed(self):
        """A fault that has only just begun is yet to be seen."""
        self.may_roll_back = any(host.lacks_gpus for host in self.world.hosts.values())

    def admin_acts(self):
        self._given, self._removed, self._acted_at = {}, 0, self.world.now
        self._taints.clear()

    def fault(self):
        self.may_roll_back = True
        self._taints.clear()

    def check_halt(self, reason):
        assert reason != "RolloutHalted" or self._losses > 1, "one loss has halted the rollout"

    def lost(self, host):
        """Once two hosts of one architecture have been given a driver, its canary has passed."""
        self._taints.clear()
        # One that has yet to serve with a new driver may halt the rollout by itself.
        is_given = any(host in self._given.get(build.content, ()) for build in host.modules.values())
        self._losses += 1 if is_given and not is_tainted(host) and len(self.wishes) == 1 else 2
        has_group = any(wish.has_a_canary_group for wish in self.wishes.values())
        builds = [build for build in host.modules.values() if host in self._given.get(build.content, ())]
        is_past_its_canary = builds and all(self._was_given_to_another_like(host, build) for build in builds)
        self.may_roll_back |= has_group or len(self.wishes) > 1 or not is_past_its_canary

    def _was_given_to_another_like(self, host, build):
        others = self._given[build.content] - {host}
        return any(other.node.architecture == host.node.architecture for other in others)

    def given(self, host, build):
        self._given.setdefault(build.content, set()).add(host)

    def tainted(self, host):
        self._losses += 0 if host.is_alive else 1
        self._taints[host] += 1
        has_windows = any(each.windows for wish in self.wishes.values() for each in wish.upgrades)
        is_called_for = has_windows or self._taints[host] <= _TAINTS_A_CAUSE * len(self.wishes)
        assert is_called_for, f"{host.name} is drained over and over"

    def replacing(self, host, old, new, *, is_troubled):
        """A policy's driver is about to take the place of another of its own."""
        wish = self.wishes[new.policy]
        is_a_rollback = old == wish.driver(host.node.kernel) != new.content and host in self._given.get(old, ())
        is_called_for = self.may_roll_back or is_troubled
        assert not is_a_rollback or is_called_for, f"{host.name} is rolled back for no fault, and no canary's loss"

    def removed_once_emptied(self, host, limit):
        """A deletion ends with the hosts that it began with, so there only their replacements count."""
        is_deleted = all(wish.policy.deleting for wish in self.wishes.values())
        self._removed += not is_deleted or host.node.created > self._acted_at
        assert self._removed <= 2 * (_EXCUSES + limit) * len(self.wishes), (
            "hosts are emptied for the autoscaler without end"
        )

    def evicting(self, host, job, policy):
        assert not job.bare or self.wishes[policy].may_have("evict_unmanaged", True), (
            f"a bare job is evicted from {host.name}"
        )

    def unloading(self, host, build, limit):
        """A host that we began to change before it lost its label goes on."""
        wish, now = self.wishes[build.policy], self.world.now
        others = (each for each in self.wishes.values() if each is not wish)
        if (
            wish.matches(host)
            or wish.may_leave
            or wish.policy.deleting
            or any(each.services & wish.services for each in others)
        ):
            return
        # One that has its driver again had only stepped aside for the driver beneath.
        before = self._left.get(build.policy, {}).items()
        left = {each: at for each, at in before if all(has.policy != build.policy for has in each.modules.values())}
        self._left[build.policy] = left = left | {host: now}
        recent = [each.name for each, at in left.items() if at > now - _HOUR / 2 and not wish.matches(each)]
        assert len(recent) <= limit, f"{recent} have all left policy {build.policy}, which allows {limit}"
