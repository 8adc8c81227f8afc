"""A build earns its hosts: one canary, then waves, and none further once it has failed or has lost too many."""

from dataclasses import dataclass, field
from typing import NamedTuple

from api import labels
from tests.simulation.host import GRACE_SECONDS, fate
from tests.simulation.operator import LAG
from tests.simulation.records import shows_a_fault

# These fail on every host, with a fault that leaves it alive.
_FAULTY = ("missing", "misbuilt", "broken", "stuck")
_DOOMED_OPERANDS = ("missing", "crashes", "unready", "flaky")
_SOAKS_A_WATCH = 10
# After an outage the operator waits this long for kubelets, before it calls a node lost.
_CATCH_UP_SECONDS = 60


def _platform(host):
    """The node's own module has one name, and is another build on each kernel."""
    return host.node.architecture, host.node.kernel


class Load(NamedTuple):
    host: object
    at: float
    # Not by a host that has joined or booted, and loads it at once.
    is_chosen: bool


@dataclass
class Trial:
    """One driver on one kernel and architecture, since the admin last did anything about it."""

    # The hosts that were to load it, and whether each had no driver before.
    tries: list = field(default_factory=list)
    loads: list = field(default_factory=list)
    # When each host that it brought down in its watch could be seen to be lost, and whether that was a canary.
    deaths: dict = field(default_factory=dict)


class Suspect(NamedTuple):
    """It goes to no further host until a retry, unless another policy asks for it, or this one in another way."""

    wish: object
    dead: list


class Trials:
    def __init__(self, world, wishes):
        self.world, self.wishes = world, wishes
        # All by content and platform. The hosts that have soaked on each driver, and the drivers that may be good.
        self._proven, self._good = {}, set()
        self._trials, self._soaking = {}, {}
        # When each host's taint was last lifted, which is when its soak begins.
        self._opened = {}
        # By policy and content: each host that a doomed operand has replaced a working one on, and when.
        self._operand_tries = {}
        # By content and platform, the drivers that had cost too many hosts when an edit ended their trial.
        self._suspects = {}

    def _catch_up(self):
        for (host, key), (since, soak) in list(self._soaking.items()):
            has_it = any(build.content == key[0] for build in host.modules.values())
            alive_until = self.world.now if host.is_alive else host.silent_since
            heard_at = host.renewal(self.world.now) if soak else alive_until
            if has_it and heard_at >= max(since, self._opened.get(host, 0)) + soak:
                self._proven.setdefault(key, set()).add(host)
            if has_it and (alive_until >= since + _SOAKS_A_WATCH * soak or self._is_vouched_for(host, key[0])):
                self._good.add(key)
            if not has_it or key in self._good:
                del self._soaking[host, key]

    def _is_vouched_for(self, host, content):
        """Whether the admin has given that driver, by version labels, to every host of its policy that is up."""
        return any(
            all(wish.has_labelled(each) for each in self.world.hosts.values() if wish.takes_on(each) and each.node.up)
            for wish in self.wishes.values()
            if wish.is_manual and wish.driver(host.node.kernel) == content
        )

    def leaving(self, host):
        """It is about to reboot, be deleted, or have a driver unloaded or lose it."""
        self._catch_up()

    def untainted(self, host):
        """With several policies the taint may be another's, and outlast the start of this soak."""
        self._catch_up()
        if len(self.wishes) == 1:
            self._opened[host] = self.world.now

    def edited(self, old, new):
        """A driver that has served is the way back from whatever the admin asks for next."""
        if new:
            self._soaking = {key: (since, min(soak, new.soak)) for key, (since, soak) in self._soaking.items()}
        self._catch_up()
        retried = old and new and old.policy.annotations.get(labels.RETRY) != new.policy.annotations.get(labels.RETRY)
        if retried or not new or new.policy.deleting:
            self._suspects = {}
        elif old:
            found = ((key, self._too_many_dead(trial, old)) for key, trial in self._trials.items())
            ours = ((key, dead) for key, dead in found if dead and old.driver(key[1][1]) == key[0])
            self._suspects |= {key: Suspect(old, dead) for key, dead in ours if key not in self._good}
        is_other = not old or not new or retried or new.policy.deleting or old.upgrades[0] != new.upgrades[0]
        if is_other or old.driver_settings() != new.driver_settings() or old.spec.depends_on != new.spec.depends_on:
            self._good.update(self._proven)
            self._trials, self._operand_tries = {}, {}
        elif old.operand_settings() != new.operand_settings():
            self._good.update(self._proven)
            self._operand_tries = {}
            if "KMM" in (old.spec.operands_managed_by, new.spec.operands_managed_by):
                # KMM restarts its plugin by reloading the driver.
                self._trials = {}

    def is_proven(self, host, content):
        self._catch_up()
        return (content, _platform(host)) in self._proven

    def excuse(self, host):
        """It is marked for removal, or taken out of its pool, so its trial says nothing."""
        for trial in self._trials.values():
            trial.tries = [each for each in trial.tries if each[0] is not host]
            trial.loads = [each for each in trial.loads if each.host is not host]
        for tries in self._operand_tries.values():
            tries[:] = [each for each in tries if each[0] is not host]

    def _trial(self, host, content):
        return self._trials.setdefault((content, _platform(host)), Trial())

    def trying(self, host, build, *, is_first, is_chosen):
        """A driver that is new to the host is about to be loaded."""
        wish, trial, key = (
            self.wishes[build.policy],
            self._trial(host, build.content),
            (build.content, _platform(host)),
        )
        is_proven, image = self.is_proven(host, build.content), build.image
        if host.marked:
            return
        dead = self._dead_before_an_edit(key, wish)
        assert not dead, f"{image} goes to {host.name} after an edit, though it took {dead}"
        if key in self._good:
            return
        dead = self._too_many_dead(trial, wish)
        assert not dead, f"{image} goes to {host.name}, though it took {dead}"
        if fate(image) in _FAULTY:
            earlier = {each.name for each, _ in trial.tries if each is not host}
            allowed = 2 if is_first or any(first for _, first in trial.tries) else 1
            assert len(earlier) < allowed, f"a failed image is tried again: {image} on {host.name}, after {earlier}"
            trial.tries.append((host, is_first))
        others = [each for each in trial.loads if each.host is not host]
        on_trial = [each for each in others if self._is_on_trial(each, build, wish)]
        names = [each.host.name for each in on_trial]
        assert is_proven or not on_trial, f"{image} is unproven, and goes to {host.name} beside {names}"
        if is_chosen:
            chosen, passed = sum(each.is_chosen for each in on_trial), len(others) - len(on_trial)
            passed = max(passed, len(self._proven.get(key, ())))
            assert chosen <= passed, f"{image} goes to {host.name} beside {names}, and only {passed} have passed"

    def _too_many_dead(self, trial, wish):
        """The hosts that it has been seen to bring down, if those include a canary or are more than is tolerated."""
        tolerated = max(1, wish.largest("max_failures", self.world.joined))
        seen_by = self.world.now - LAG - _CATCH_UP_SECONDS
        is_watching = self.world.operator.stopped_until < seen_by
        dead = {name: is_canary for name, (at, is_canary) in trial.deaths.items() if at < seen_by and is_watching}
        return list(dead) if len(dead) > tolerated or any(dead.values()) else []

    def _dead_before_an_edit(self, key, wish):
        suspect, (content, (_, kernel)) = self._suspects.get(key), key
        if not suspect or suspect.wish.policy.name != wish.policy.name:
            return []
        is_asked_otherwise = wish.driver(kernel) == content and wish.driver_settings() != suspect.wish.driver_settings()
        return [] if is_asked_otherwise else suspect.dead

    def _is_on_trial(self, load, build, wish):
        host = load.host
        has_it = self.world.hosts.get(host.name) is host and any(
            each.content == build.content for each in host.modules.values()
        )
        alive_until = self.world.now if host.is_alive else host.silent_since
        has_failed = has_it and self.world.oracle.records[host].faulted_at >= load.at
        return (
            has_it and host.node.up and alive_until < load.at + wish.soak and not shows_a_fault(host) and not has_failed
        )

    def loaded(self, host, build, *, is_new, is_chosen):
        key = build.content, _platform(host)
        self._soaking[host, key] = self.world.now, self.wishes[build.policy].soak if build.policy in self.wishes else 0
        if is_new:
            self._trial(host, build.content).loads.append(Load(host, self.world.now, is_chosen))

    def brought_down(self, host, build):
        trial, wish, now = self._trial(host, build.content), self.wishes.get(build.policy), self.world.now
        load = next((each for each in trial.loads if each.host is host), None)
        # Allowance, limit 1: a fault that shows only after the watch is not noticed.
        if load and wish and now + GRACE_SECONDS < load.at + _SOAKS_A_WATCH * wish.soak and not host.node.cordoned:
            is_canary = not self.is_proven(host, build.content) and now < load.at + wish.soak
            trial.deaths[host.name] = now + GRACE_SECONDS, is_canary and load is trial.loads[0]

    def trying_operand(self, host, policy, content, began):
        """In place of one that worked. Its pod is made from the newest template, also on a host that had begun."""
        if (
            fate(content[1]) in _DOOMED_OPERANDS
            and not host.marked
            and (fate(content[1]) != "flaky" or self.wishes[policy].soak)
        ):
            tries = self._operand_tries.setdefault((policy, content), [])
            earlier = [each.name for each, at in tries if at < began and each is not host]
            assert not earlier, f"a failed image is tried again: {content[1]} on {host.name}, after {earlier}"
            tries.append((host, self.world.now))
