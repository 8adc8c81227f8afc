"""Each time that we take a host, the others that are out through our doing must be fewer than maxUnavailable."""

from api import labels
from tests.simulation.operator import LAG
from tests.simulation.records import is_tainted


class Budget:
    def __init__(self, world, wishes, records):
        self.world, self.wishes, self.records = world, wishes, records
        # By policy, the largest budget that it has had since it was last Ready. A host that has a place goes on.
        self.largest = {}
        # The hosts that we have changed while nothing else happened, so in one and the same rollout, and who did.
        self.changed = {}
        # The hosts that have been taken with no need for room.
        self.exempt = set()
        # By host and policy, the budget when the host got its place. A first load comes some seconds after that.
        self._when_placed = {}
        # By host, the unloads and all that it had been given when it was first taken.
        self._as_taken = {}

    def agreed(self):
        self.largest, self.exempt = {}, set()

    def ready(self, name):
        """With no soak there is no watch, so its rollout is over."""
        if not self.wishes[name].soak:
            self.changed = {host: by for host, by in self.changed.items() if name not in by}

    def _serves(self, name, host):
        return self.world.names(name).state in host.node.states

    def _limit(self, name):
        wish = self.wishes[name]
        return wish.budget(sum(wish.matches(host) or self._serves(name, host) for host in self.records))

    def _as_it_is(self, host):
        return host.unloads, dict(self.records[host].given), dict(self.records[host].tried)

    def written(self, host, before):
        is_given_back = before.has_taint(labels.UPGRADING_TAINT) and not is_tainted(host)
        if is_given_back and self._as_taken.pop(host, None) == self._as_it_is(host):
            # Its change was called off in its drain, so it has not been changed.
            self.changed.pop(host, None)
        if not host.node.pins:
            self._when_placed.pop(host, None)
        elif not before.pins:
            self._when_placed[host] = {name: self._limit(name) for name in self.wishes}

    def note(self, host):
        if self.records[host].is_in_the_admins_hands(host):
            self.exempt.add(host)

    def take(self, host, writers, *, had_a_place=False):
        record, serving = self.records[host], [name for name in self.wishes if self._serves(name, host)]
        self.largest |= {name: max(self._limit(name), self.largest.get(name, 0)) for name in self.wishes}
        # Allowance, limit 3: under OnNextBoot, a host that someone else has rebooted is not ours to meter.
        is_rebooted = record.starting_up and any(
            self.wishes[name].may_have("strategy", "OnNextBoot") for name in serving
        )
        if is_rebooted or record.is_in_the_admins_hands(host):
            self.exempt.add(host)
        if host in self.exempt and (record.taken_at or is_rebooted or record.moved_by_admin):
            return
        is_healthy = not (record.taken_at or record.is_troubled or record.starting_up)
        for name in serving:
            out = [each.name for each in self._others(host, name) if self._is_out(each, counts_the_ailing=is_healthy)]
            limit = self.largest[name] if record.taken_at or had_a_place else self._limit(name)
            limit = max(limit, self._when_placed.get(host, {}).get(name, 0))
            assert len(out) < limit, f"over budget: {host.name} is taken while {out} are out; {name} allows {limit}"
        if host not in self.changed:
            self._as_taken[host] = self._as_it_is(host)
        self.changed[host] = writers

    def _others(self, host, policy):
        for other, record in self.records.items():
            if other is not host and other not in self.exempt and self._serves(policy, other):
                record.catch_up(other, self.world)
                yield other

    def _is_out(self, host, *, counts_the_ailing):
        record = self.records[host]
        if record.abandoned_by and not is_tainted(host):
            return False
        # Allowance, limit 1: a fault that shows after the soak costs budget only once Kubernetes has noticed it.
        is_ailing = (
            host in self.changed and host.hung and not host.node.up and host.node.down_since < self.world.now - LAG
        )
        return record.is_out(host) or (counts_the_ailing and is_ailing and record.given)

    @staticmethod
    def check_pins(host):
        """The autoscalers are asked to leave a live host that we have taken, and no other."""
        is_pinned = labels.DO_NOT_REMOVE.items() <= dict(host.node.pins).items()
        assert is_pinned or not (is_tainted(host) and host.node.up), f"{host.name} is tainted, and not pinned"
