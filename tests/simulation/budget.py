"""Counts the hosts that cannot run a workload through the operator's doing, and holds that to maxUnavailable.

A host's change begins when a write of ours taints it, takes something from it or gives it something new. It ends when
the host is up and untainted, has again what it had and is still owed, and has run what is new to it through the soak.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from api import labels
from tests.simulation.host import DEVICE_OF
from tests.simulation.operator import LAG
from tests.simulation.wishes import DEVICE, DRIVER, MONITORING, services_of

# The operator may still be acting on a boot for this long after the driver is back.
_SETTLING_SECONDS = 3 * LAG
_LONGEST_SOAK = 120


class Gift(NamedTuple):
    policy: str
    content: tuple
    at: float
    soak: float


@dataclass
class Change:
    began: float
    # It has cost workloads something. Allowance: until then the host had nothing to lose, and needs no room.
    costly: bool = False
    # The other hosts that were out when it became costly, and the budget that left it the least room.
    others: int = 0
    budget: int = 0
    # By service: the policy that took it away, and what is new to the host and on trial.
    taken: dict = field(default_factory=dict)
    given: dict = field(default_factory=dict)
    # The policies that had something on the host.
    holders: set = field(default_factory=set)
    # The policy whose first driver this is, if any.
    first_of: str = ""
    # The policies whose selector looked like a typo when it began.
    guarded: set = field(default_factory=set)
    loaded: bool = False
    tainted_until: float = 0.0


@dataclass
class Record:
    """What the oracle knows of one host."""

    # The services that it is owed, each with the policy that gave it.
    had: dict = field(default_factory=dict)
    change: Change | None = None
    # As of the last look: what it gives, whether that is all that it is owed, and whether it has our taint.
    services: dict = field(default_factory=dict)
    looked_at: float = 0.0
    works: bool = True
    tainted: bool = False
    worked_until: float = 0.0
    left_at: float = 0.0
    # The policy under whose first driver it restarted or went down. Taking that off is part of the canary's allowance.
    crashed_under: str = ""
    # What it was last given, by service; when it was last given a new driver; all that it has served with.
    last_given: dict = field(default_factory=dict)
    driver_since: float = 0.0
    known: set = field(default_factory=set)
    # Allowance: after a boot, a device has nothing to lose until our driver is in. By device, when that was.
    starting_up: dict = field(default_factory=dict)
    # Allowance: the admin moved its version label, for which there is no budget.
    moved_by_admin: bool = False
    # Allowance: a policy that is being deleted gives up on a host that is down.
    abandoned_by: set = field(default_factory=set)


class Loss(NamedTuple):
    """A changed host that vanished, or went down after its soak."""

    host: object
    policy: str
    release: tuple
    at: float
    # The hosts that the rollout had still to reach, and so for which it lasts.
    waiting: set


def _release(content):
    """The same for one driver on every kernel."""
    module, image, *settings = content
    return module, image.partition("-")[0], *settings


class Budget:
    def __init__(self, world, wishes, trials):
        self.world, self.wishes, self.trials = world, wishes, trials
        self.records, self.losses, self.edited_at, self.last_taken = {}, [], 0.0, 0.0
        # By policy, its services when the world last agreed with it. A rollback may take back any that came since.
        self.established, self.deleted_at = {}, {}

    def joined(self, host):
        wanted = (service for wish in self.wishes.values() for service in wish.services)
        self.records[host] = Record(starting_up={device: math.inf for kind, device in wanted if kind == DRIVER})
        self.look_at(host)

    def deleted(self, host):
        self.look_at(host)
        change = self.records[host].change
        for (kind, _), gift in change.given.items() if change and change.costly else ():
            if kind == DRIVER and not change.first_of and gift.at > self.edited_at:
                self._lose(host, gift.policy, gift.content)
        del self.records[host]

    def brought_down(self, host, build):
        """Allowance: a driver that fails only after the soak may take many hosts, but each costs budget once seen."""
        self.look_at(host)
        record = self.records[host]
        if not record.change and record.driver_since > self.edited_at:
            self._lose(host, build.policy, build.content)

    def _lose(self, host, policy, content):
        if not host.marked and (wish := self.wishes.get(policy)):
            others = (other for other in self.records if other is not host and other.node.up and wish.matches(other))
            self.losses.append(Loss(host, policy, _release(content), self.world.now, set(others)))

    def rebooting(self, host, kernel):
        record = self.records[host]
        # Before the look, which may end a soak that for the operator has a moment to run.
        if record.change and record.change.first_of:
            record.crashed_under = record.change.first_of
        self.look_at(host)
        self.losses = [loss for loss in self.losses if loss.host is not host]
        record.starting_up |= {device: math.inf for kind, device in record.last_given if kind == DRIVER}
        changing = {device for _, device in record.change.taken} if record.change and kernel == host.node.kernel else ()
        record.had = {service: giver for service, giver in record.had.items() if service[1] in changing}

    def edited(self, name, old, new):
        if not old or not new or old.policy.generation != new.policy.generation or new.policy.annotations:
            self.losses, self.edited_at = [], self.world.now
        if not new:
            self.established.pop(name, None)
        elif new.policy.deleting and not (old and old.policy.deleting):
            self.deleted_at[name] = self.world.now
        for host, record in self.records.items():
            for service, gift in record.change.given.items() if record.change else ():
                if gift.policy == name:
                    is_gone = not new or new.policy.deleting
                    record.change.given[service] = gift._replace(soak=0 if is_gone else min(gift.soak, new.soak))
            self.look_at(host)

    def agreed(self, name):
        self.established[name] = self.wishes[name].services

    # What a host is owed

    def _is_owed(self, host, service, giver):
        if service[0] == DEVICE:
            return any(DEVICE_OF[module] == service[1] for module in host.in_tree)
        for name, wish in self.wishes.items():
            if service not in wish.services or wish.policy.deleting:
                continue
            if name != giver:
                if wish.takes_on(host) and (service[0] != DRIVER or wish.driver(host.node.kernel)):
                    return True
            elif service in self.established.get(name, wish.services) and (wish.matches(host) or self._is_typo(wish)):
                return True
        return False

    def _is_typo(self, wish):
        """Its selector matches no node at all, while two or more have something of its."""
        if wish.may_leave or any(map(wish.matches, self.records)):
            return False
        settled = (record for record in self.records.values() if not record.change)
        return sum(wish.policy.name in record.services.values() for record in settled) >= 2

    # The course of a change

    def look_at(self, host):
        """Called before and after anything that could alter the verdict, so nothing has happened since the last."""
        record, now = self.records[host], self.world.now
        if record.looked_at < now:
            self._pass_time(host, record)
        record.looked_at = now
        record.services = services = services_of(host)
        if not host.node.up:
            down_for = now - host.node.down_since
            record.abandoned_by.update(n for n, w in self.wishes.items() if w.policy.deleting and down_for >= w.grace)
            for service, gift in record.change.given.items() if record.change else ():
                if service[0] == DRIVER and service not in record.had:
                    record.crashed_under = gift.policy
        record.tainted = host.node.has_taint(labels.UPGRADING_TAINT)
        for device, since in list(record.starting_up.items()):
            if (DRIVER, device) in services:
                record.starting_up[device] = min(since, now)
            if now > since + _SETTLING_SECONDS:
                del record.starting_up[device]
        settled = {service: giver for service, giver in services.items() if service[1] not in record.starting_up}
        had = record.had if record.change else settled
        record.had = {service: giver for service, giver in had.items() if self._is_owed(host, service, giver)}
        # Workloads run without XPU Manager, so it matters only where the change has brought a new one.
        needed = (each for each in record.had if each != MONITORING or (record.change and each in record.change.given))
        record.works = host.node.up and all(service in services for service in needed)
        if record.change and record.tainted:
            record.change.tainted_until = now
        self._pass_time(host, record)

    def _pass_time(self, host, record):
        change, now = record.change, self.world.now
        if not change:
            return
        if record.works:
            record.worked_until = now
        if record.tainted:
            change.tainted_until = now
            return
        # Allowance: what went wrong within the last moments, the operator could not yet see.
        has_served = now - record.worked_until <= LAG and not self._soaking(record, record.worked_until + LAG)
        if (change.taken or change.given) and not has_served:
            return
        for service, gift in change.given.items():
            if service in record.services or not record.works:
                self.trials.proven.add(gift.content)
                record.known.add(gift.content)
        self.world.log(f"oracle: the change of {host.name} is over")
        record.left_at = now if change.costly else record.left_at
        record.change, record.moved_by_admin = None, record.moved_by_admin and not change.loaded

    @staticmethod
    def _soaking(record, at):
        """The policies whose gifts have not yet run untainted for their soak."""
        change = record.change
        return [
            gift.policy
            for service, gift in change.given.items()
            if at < max(gift.at, change.tainted_until) + gift.soak and (service in record.services or not record.works)
        ]

    def unfinished(self, host, policy):
        """Why the policy's change of this host is not over, if there is one."""
        record = self.records[host]
        change = record.change
        if not change or host.marked or not change.costly or record.moved_by_admin:
            return ""
        if any(taker == policy and service in record.had and service not in record.services and service != MONITORING
               for service, taker in change.taken.items()):  # fmt: skip
            return "has not got back what it had"
        if policy not in change.taken.values():
            return ""
        return "has not soaked" if not record.tainted and policy in self._soaking(record, self.world.now + LAG) else ""

    def _begin(self, host):
        record = self.records[host]
        if not record.change:
            record.change = Change(self.world.now, holders=set(record.services.values()))
        return record.change

    def tainted(self, host):
        self.records[host].tainted = True
        guarded = {name for name, wish in self.wishes.items() if not self.records[host].change and self._is_typo(wish)}
        change, held = self._begin(host), self.records[host].services
        change.guarded |= guarded
        for name, wish in self.wishes.items():
            if wish.takes_on(host) and any(
                kind == DRIVER and (kind, device) not in held for kind, device in wish.services
            ):
                change.first_of = change.first_of or name
        self._make_costly(host, change)

    def taking(self, host, policy, service):
        self.look_at(host)
        record = self.records[host]
        if service[0] == DRIVER:
            record.last_given.pop(service, None)
        if service not in record.had and (service[0] != DRIVER or service[1] in record.starting_up):
            if record.change:
                record.change.given.pop(service, None)
            return
        change = self._begin(host)
        self._make_costly(host, change)
        self._check_one_at_a_time(host, policy, service)
        self._check_typo(host, policy, service)
        change.taken[service] = policy
        change.given.pop(service, None)
        record.works, record.worked_until = False, 0.0

    def giving(self, host, policy, service, content):
        self.look_at(host)
        record, now = self.records[host], self.world.now
        if record.last_given.get(service) == content and not record.change:
            return
        is_new, record.last_given[service] = record.last_given.get(service) != content, content
        if service[0] != DRIVER and not record.change:
            # An operand that starts on a host which had none can harm nothing.
            return
        change = self._begin(host)
        # A policy that has handed the host over answers for it no longer.
        change.holders -= {taker for taken, taker in change.taken.items() if taken[1] == service[1]}
        change.holders.add(policy)
        change.given.pop(service, None)
        if service[0] == DRIVER:
            change.loaded = True
            if service not in record.had and service not in change.taken:
                change.first_of = policy
        if content in record.known or policy not in self.wishes:
            return
        # Allowance: what has proved itself need not soak where it displaces nothing.
        is_unproven = service[0] == DRIVER and content not in self.trials.proven
        soaks = is_new and (is_unproven or policy in change.taken.values())
        change.given[service] = Gift(policy, content, now, self.wishes[policy].soak if soaks else 0)
        if is_new and not record.moved_by_admin:
            is_first = service not in record.had
            self.trials.tried(host, policy, service[0], content, began=change.began, is_first=is_first)
            if service[0] == DRIVER:
                record.driver_since = now
                self._check_losses(host, change, content)

    # The rules

    def _make_costly(self, host, change):
        record = self.records[host]
        if change.costly or record.moved_by_admin:
            return
        change.costly, change.began = True, self.world.now
        # The operator may soak for longer than it must. Until another host has the place, this one has not lost it.
        has_place = record.left_at > max(self.last_taken, self.world.now - _LONGEST_SOAK)
        if record.crashed_under:
            change.first_of, change.loaded, record.crashed_under = record.crashed_under, True, ""
            return
        if has_place:
            return
        self.last_taken = self.world.now
        for other in self.records:
            if other is not host:
                self.look_at(other)
        rooms = []
        for wishes in self._claimants(host):
            # While one policy hands a node to another, the larger of their budgets holds.
            options = [self._room(host, wish) for wish in wishes]
            budget, out = max(options, key=lambda option: option[0] - len(option[1]))
            names = [wish.policy.name for wish in wishes]
            assert len(out) < budget, f"over budget: {host.name} is taken while {out} are out; {names} allow {budget}"
            rooms.append((budget - len(out), budget, len(out)))
        _, change.budget, change.others = min(rooms, default=(0, 0, 0))

    def _claimants(self, host):
        """For each device, the policies that have or want something of it on the host."""
        groups, held = {}, self.records[host].services
        for name, wish in self.wishes.items():
            services = {service for service, giver in held.items() if giver == name}
            for service in services | (wish.services if wish.takes_on(host) else set()):
                groups.setdefault(service, []).append(wish)
        return [wishes for service, wishes in sorted(groups.items()) if service != MONITORING]

    def _room(self, host, wish):
        """The policy's budget, and the names of its other hosts that are out."""
        served = [other for other in self.records if wish.takes_on(other) or self._holds(wish.policy.name, other)]
        out, spared = [], set()
        for other in served:
            record = self.records[other]
            change = record.change
            if other is host or not change or record.moved_by_admin or not (change.costly or other.hung):
                continue
            if other.marked and not other.node.up:
                # Allowance: a node that was marked for removal is expected to go down.
                continue
            name = wish.policy.name
            if name in record.abandoned_by and other.node.down_since <= self.deleted_at[name]:
                # Allowance: a deletion does not wait for ever for a host that an earlier rollout lost.
                continue
            first = change.first_of, other.node.kernel
            if change.first_of and first not in spared and self._has_failed(other, record):
                # Allowance: one odd node of each kernel must not keep the others from a first driver.
                spared.add(first)
                continue
            out.append(other.name)
        return wish.budget(len(served)), out

    def _holds(self, policy, host):
        record = self.records[host]
        has_pods = any(each.policy == policy for each in host.processes.values())
        return has_pods or policy in record.services.values() or (record.change and policy in record.change.holders)

    @staticmethod
    def _has_failed(host, record):
        serves = record.works and not record.tainted and record.change.given.keys() <= record.services.keys()
        was_tried = record.change.loaded or host.busy
        return not host.node.up or record.crashed_under or (was_tried and not serves)

    def _check_losses(self, host, change, content):
        lost = [
            loss.host.name
            for loss in self.losses
            if loss.release == _release(content) and loss.at + LAG < change.began and host in loss.waiting
        ]
        if lost and change.budget and not change.first_of:
            assert change.others + len(lost) < change.budget, (
                f"over budget: {host.name} is taken, though {lost} are lost"
            )

    def _check_typo(self, host, policy, service):
        wish = self.wishes.get(policy)
        if not wish or policy not in self.records[host].change.guarded or service == MONITORING:
            return
        is_meant = wish.policy.deleting or wish.may_leave or any(map(wish.matches, self.records))
        has_successor = any(service in other.services and other.takes_on(host) for other in self.wishes.values())
        assert is_meant or has_successor, f"{host.name} leaves policy {policy}, whose selector matches nothing"

    def _check_one_at_a_time(self, host, policy, service):
        record = self.records[host]
        if service == MONITORING or record.moved_by_admin:
            # XPU Manager stops for any policy's GPU driver.
            return
        change, soaking = record.change, self._soaking(record, self.world.now + LAG)
        for other, taker in change.taken.items():
            if taker == policy or other[1] == service[1] or taker not in self.wishes:
                continue
            # A taint that stayed on hides when the other policy's soak began, so that is counted from its gift.
            gift = change.given.get(other)
            in_soak = taker in soaking and gift and self.world.now + LAG < gift.at + gift.soak
            is_first_canary = taker == change.first_of and change.loaded
            is_missing = other in record.had and other not in record.services and not is_first_canary
            assert not in_soak and not is_missing, f"two changes at once on {host.name}: {taker}'s and {policy}'s"
