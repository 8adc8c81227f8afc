"""Holds the operator to the admin's terms: windows, zones, jobs, reboots and holds."""

import math
from collections import Counter

from api import labels
from api.v1alpha1.common import seconds
from tests.simulation.host import PLUGINS

_JOINER_SECONDS = 3600
# One to the new driver, and one back. Another kernel has another build, which can fail and need a way back too.
_REBOOTS_AN_EDIT = 2


def is_open(window, now):
    """For the schedules that histories use. Any but one of every few minutes does not come."""
    minute, *rest = window.schedule.split()
    if set(rest) != {"*"} or not minute.startswith("*/") or window.time_zone != "UTC":
        return False
    return now % (60 * int(minute[2:])) < seconds(window.duration)


def is_held(host, policy):
    return f"{labels.PREFIX}{policy}.hold" in host.node.labels


def is_to_reload(host, policy):
    return f"{labels.PREFIX}{policy}.redo" in host.node.labels


class Terms:
    def __init__(self, world, wishes, records):
        self.world, self.wishes, self.records = world, wishes, records
        # By policy: the hosts that have been left alone since it was last Ready, and so have nothing to roll back.
        self.untouched = {}
        # The hosts that we have ever tainted.
        self._changed = set()
        # By policy, since when it has had its strategy.
        self.strategy_since = {}
        # By host: since when it has been tainted, or held by each policy; the policies that have waited long enough.
        self.tainted_since, self.held_since, self.waited_out = {}, {}, {}
        self.reboots = Counter()
        # By host: the policy whose windows its drain must keep to, and when it was first tainted since all was well.
        self._keeps_to, self.first_taken = {}, {}
        # The hosts that the operator has not written to since they booted.
        self.unseen_boots = set()

    # What the admin and the world do

    def edited(self, name, old, new):
        self.reboots.clear()
        self._keeps_to.clear()
        if not old or not new or old.term("strategy") != new.term("strategy"):
            self.strategy_since[name] = self.world.now
        if not old:
            self.untouched.pop(name, None)
        for host in self.records if old else ():
            if old.term("wait_for") and self._has_waited(host, old):
                self.waited_out.setdefault(host, set()).add(name)

    def agreed(self, name):
        hosts = (host for host, record in self.records.items() if not record.is_out(host))
        self.untouched[name] = {host for host in hosts if host.node.up and self.wishes[name].takes_on(host)}

    def touched(self, host):
        for hosts in self.untouched.values():
            hosts.discard(host)

    def booted(self, host):
        self.touched(host)
        self.unseen_boots.add(host)

    def relabelled(self, host):
        self.reboots.clear()
        before = self.held_since.get(host, {})
        self.held_since[host] = {name: before.get(name, self.world.now) for name in self.wishes if is_held(host, name)}

    # The start of a change

    def tainted(self, host, writers):
        record, wishes = self.records[host], [self.wishes[name] for name in writers]
        self.tainted_since[host], record.zoned_by = self.world.now, ""
        self.waited_out.pop(host, None)
        self._keeps_to.pop(host, None)
        self.first_taken[host] = self.first_taken.get(host, self.world.now) if record.taken_at else self.world.now
        if wishes and not record.is_troubled and self._has_something_to_lose(host, wishes):
            # A host that soaks may be tainted again within its change.
            objections = [not record.taken_at and self._objection(host, wish) for wish in wishes]
            # Several policies can write to a host at once, of which only one has taken it.
            assert not all(objections), objections[0]
            if len(wishes) == 1 and not record.taken_at:
                record.zoned_by = writers[0] if wishes[0].term("topology_key") else ""
                if not self._may_be_a_rollback(host, wishes[0]):
                    self._keeps_to[host] = writers[0]
        self.touched(host)
        self._changed.add(host)

    def _has_something_to_lose(self, host, wishes):
        """A host that has just booted or joined, or has lost its driver, waits for nothing."""
        record, names = self.records[host], {wish.policy.name for wish in wishes}
        if record.moved_by_admin or record.starting_up or host in self.unseen_boots:
            return False
        has_something = any(each.policy in names for each in (*host.modules.values(), *host.operands(*PLUGINS)))
        return has_something or host.node.created <= self.world.now - _JOINER_SECONDS

    def _objection(self, host, wish):
        name = wish.policy.name
        if is_held(host, name) and not self.world.oracle.keeping & {name}:
            return f"{host.name} is taken, though it is held"
        if self._is_closed(wish) and not self._may_be_a_rollback(host, wish):
            return f"{host.name} is taken outside the windows of {name}"
        for other, record in self.records.items() if wish.term("topology_key") else ():
            is_out = record.zoned_by == name and record.is_out(other) and not record.is_troubled
            if is_out and other.zone != host.zone and not is_held(other, name):
                return f"two zones at once: {host.name} is taken while {other.name} is out"
        return ""

    def _is_closed(self, wish):
        windows = wish.term("windows")
        return windows and not any(is_open(window, self.world.now) for window in windows)

    def _may_be_a_rollback(self, host, wish):
        """Ready does not wait for the watches, so a fault in one can still roll back the hosts that were changed."""
        name, world = wish.policy.name, self.world
        if wish.policy.deleting or not wish.matches(host):
            return False
        if host not in self.untouched.get(name, ()):
            return True
        is_called_for = host in self._changed and world.oracle.harm.may_roll_back
        return is_called_for and world.operator.conditions(name).get("Reconciling") == "RollingBack"

    # Its course

    def _has_waited(self, host, wish):
        if wish.policy.name in self.waited_out.get(host, ()):
            return True
        timeout = wish.term("wait_for").timeout
        return self.world.now >= self.tainted_since.get(host, math.inf) + (seconds(timeout) if timeout else math.inf)

    def evicting(self, host, job, policy):
        wish, record = self.wishes[policy], self.records[host]
        is_draining = self._keeps_to.get(host) == policy and not record.is_troubled
        assert not (is_draining and self._is_closed(wish)), f"an eviction from {host.name} outside the windows"
        if job.awaited and wish.term("wait_for"):
            assert self._has_waited(host, wish), f"a job that is waited for is evicted from {host.name}"

    def unloading(self, host, build, policy):
        record, wish = self.records[host], self.wishes.get(policy)
        if not build.image or not wish or record.moved_by_admin or build.policy != policy:
            return
        began = self.first_taken.get(host, self.world.now)
        if wish.term("strategy") == "Reboot" and self.strategy_since[policy] < began:
            raise AssertionError(f"{build.image} is unloaded live on {host.name}")
        if self.held_since.get(host, {}).get(policy, math.inf) < began:
            raise AssertionError(f"{build.image} is unloaded on {host.name}, which is held")

    def rebooting(self, host, policy):
        """At the agent's word."""
        assert host.node.has_taint(labels.UPGRADING_TAINT), f"{host.name} is rebooted with no taint"
        assert not host.jobs, f"{host.name} is rebooted under its jobs {sorted(host.jobs)}"
        self.reboots[cause := (host, policy, host.node.kernel)] += 1
        assert self.reboots[cause] <= _REBOOTS_AN_EDIT, f"{host.name} is rebooted over and over"
