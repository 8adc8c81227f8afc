"""Judges what happens to the world, as it happens. It reads no state, phase or rule of the planner's.

The safety of one host, and the truth of Ready, are here. `budget.py` counts the hosts that are out, `trials.py` the
hosts that a build reaches, `harm.py` what was done for nothing, `stacks.py` the order of dependsOn, `order.py` that of
a driver's parts, and `terms.py` has the admin's terms.
What it excuses is marked, with the number of the limit in docs/upgrades.md.
"""

import math

from api import labels
from controller.operands.intel.gpus import DRA_PLUGIN, MONITOR
from controller.snapshot.pod import DRIVER_OPERAND
from tests.simulation.budget import Budget
from tests.simulation.harm import Harm
from tests.simulation.host import DEVICE_OF, PLUGINS, fate
from tests.simulation.order import Order
from tests.simulation.records import Record, Soak, is_tainted
from tests.simulation.stacks import Stacks
from tests.simulation.terms import Terms
from tests.simulation.trials import Trials
from tests.simulation.wishes import DRIVER, GPUS, Wish, is_yes

_JOINER_SECONDS = 3600
# From the loss of a module until its probe has failed for long enough, also after an outage.
_PROBE_SECONDS = 30
_LONGEST_BLIP_SECONDS = 15


class Oracle:
    def __init__(self, world):
        self.world, self.wishes, self.records = world, {}, {}
        self.budget, self.terms = Budget(world, self.wishes, self.records), Terms(world, self.wishes, self.records)
        self.trials, self.harm, self.stacks = Trials(world, self.wishes), Harm(world, self.wishes), Stacks(self.wishes)
        self.order = Order(world, self.wishes, self.records)
        # Policies whose deletion is to leave their drivers loaded, and those that are to leave their operands too.
        self.keeping, self.orphaning = set(), set()

    # What the admin and the world do

    def edited(self, before, after):
        name = (after or before).name
        old = self.wishes.get(name)
        if old and after and old.policy.finalizers != after.finalizers and not after.deleting:
            old.policy = after
            return
        if after is None:
            del self.wishes[name]
        else:
            self.wishes[name] = Wish(after, old)
        if before is None:
            self.keeping.discard(name)
            self.orphaning.discard(name)
        new = self.wishes.get(name)
        self.stacks.edited(name, old, new)
        self.trials.edited(old, new)
        self.terms.edited(name, old, new)
        self.something_else_happens()
        self.harm.admin_acts()
        for host, record in self.records.items():
            if soak := record.soaks.get(name):
                soak.seconds = min(soak.seconds, new.soak_owed) if new else 0
            if not old or not new or old.operand_settings() != new.operand_settings():
                record.had_gpus = False
            self.look_at(host)

    def something_else_happens(self):
        """Such as may begin another rollout."""
        self.budget.changed = {}

    def deleting(self, name, *, orphan):
        if orphan:
            self.orphaning.add(name)
        if orphan or is_yes(self.world.policies[name], labels.KEEP_DRIVERS):
            self.keeping.add(name)
            self.stacks.left_behind(name)

    def joined(self, host):
        wanted = (service for wish in self.wishes.values() for service in wish.ever_wanted)
        self.records[host] = Record(starting_up={device: math.inf for kind, device in wanted if kind == DRIVER})

    def deleted(self, host):
        self.trials.leaving(host)
        self._lose(host)
        del self.records[host]

    def withdrawn(self, host):
        """It is marked for removal, or taken out of its pool."""
        self.trials.excuse(host)
        self.relabelled(host)

    def relabelled(self, host):
        self.terms.relabelled(host)
        self.budget.note(host)
        self.harm.admin_acts()

    def labelled_by_admin(self, host):
        record = self.records[host]
        record.moved_by_admin, record.moved_in_at = True, 0.0
        self.budget.note(host)

    def troubled(self, host):
        """It has met a fault that the operator can see."""
        record = self.records[host]
        record.is_troubled, record.faulted_at = True, self.world.now
        if not is_tainted(host):
            record.soaks = {}
        self.harm.fault()

    def blips(self, host, seconds):
        """One of its pods is away for that long, which in a soak can be a fault."""
        self.records[host].is_troubled = True
        if seconds > _LONGEST_BLIP_SECONDS:
            self.troubled(host)

    def _lose(self, host):
        self.look_at(host)
        self.records[host].is_troubled = True
        self.harm.lost(host)

    def falling_silent(self, host):
        self._lose(host)

    def rebooting(self, host, kernel):
        record = self.records[host]
        self.trials.leaving(host)
        if not host.boots_at:
            self._lose(host)
        record.soaks = {}
        devices = {*record.given, *self._devices_being_loaded(host)}
        record.starting_up |= {device: math.inf for device in devices if device in DEVICE_OF.values()}
        self.terms.booted(host)
        self.order.booting(host)

    def _devices_being_loaded(self, host):
        """Those whose loader has been told to load on it, also for the first time."""
        for name, wish in self.wishes.items():
            names = self.world.names(name)
            if not host.node.labels.keys().isdisjoint((names.load, names.kmm_version, names.driver_operands)):
                yield from (device for kind, device in wish.ever_wanted if kind == DRIVER)

    def disowned(self, host):
        """Its loader has dropped it unasked, so that it has no more to lose than after a boot."""
        self.rebooting(host, host.node.kernel)

    def module_lost(self, host, build):
        record = self.records[host]
        self.troubled(host)
        record.soaks, record.lost_module_at = {}, self.world.now
        record.starting_up[DEVICE_OF[build.module]] = math.inf

    def brought_down(self, host, build):
        self.trials.brought_down(host, build)

    def look_at(self, host):
        record = self.records[host]
        record.catch_up(host, self.world)
        if host.busy:
            record.is_troubled = True
            record.abandoned_by.update(self.keeping & self.wishes.keys())
        if not host.node.up:
            down_for = self.world.now - host.node.down_since
            record.abandoned_by.update(n for n, w in self.wishes.items() if w.policy.deleting and down_for >= w.grace)

    # What follows from the operator's writes

    def node_written(self, host, before):
        record = self.records[host]
        self.budget.written(host, before)
        if is_tainted(host) and not before.has_taint(labels.UPGRADING_TAINT):
            writers = [name for name in self.wishes if self._wrote(name, host.node, before)]
            self.budget.take(host, writers, had_a_place=bool(before.pins))
            self.terms.tainted(host, writers)
            self.harm.tainted(host)
            record.taken_at, record.had_gpus = self.world.now, record.had_gpus and self._has_offered_gpus(host)
        elif before.has_taint(labels.UPGRADING_TAINT) and not is_tainted(host):
            self.trials.untainted(host)
        self.budget.check_pins(host)
        self.order.node_written(host, before)
        assert not host.node.paused or host.node.has_taint(labels.UPGRADING_TAINT), f"{host.name} is open and paused"
        self.terms.unseen_boots.discard(host)
        if before.states.keys() - host.node.states.keys() and not is_tainted(host):
            # It has left a policy. Operands that it gets later replace nothing, and are its first.
            for role in (*PLUGINS, MONITOR):
                if not host.operands(role):
                    record.given.pop(role, None)
        self.look_at(host)
        for name in self.wishes:
            if self._is_ready(host.node, name) and not self._is_ready(before, name):
                self._check_ready_label(host, name)

    def _has_offered_gpus(self, host):
        return bool(host.offers_gpus()) and not self.records[host].is_troubled

    def _wrote(self, policy, node, before):
        annotation = self.world.names(policy).state
        return node.states.get(annotation) != before.states.get(annotation)

    def shutting_down(self, host, policy):
        self.terms.rebooting(host, policy)

    def testing(self, host, *, passes):
        if not passes:
            self.troubled(host)

    def evicting(self, host, job, policy):
        self.terms.evicting(host, job, policy)
        self.harm.evicting(host, job, policy)
        assert is_tainted(host) or not host.node.up, f"an eviction from {host.name}, which is not tainted"

    def claiming(self, host, build):
        """A loader is about to put its build in the place of whatever is there."""
        there = host.modules.get(build.module)
        if there and there.image and there.policy not in self.keeping:
            is_own = (there.loader, there.policy) == (build.loader, build.policy)
            is_abandoned = there.policy not in self.wishes or there.policy in self.records[host].abandoned_by
            assert is_own or is_abandoned or not self._is_claimed(host, there), f"two loaders on {host.name}"

    @staticmethod
    def _is_claimed(host, build):
        """One agent can take over from another policy's, once that one's pod is gone. KMM keeps what it loaded."""
        pods = (each for each in host.processes.values() if each.pod.role == "loader")
        return build.loader == "KMM" or any(each.policy == build.policy for each in pods)

    def unloading(self, host, build, policy):
        device, record = DEVICE_OF[build.module], self.records[host]
        self.look_at(host)
        self.trials.leaving(host)
        if build.policy in record.abandoned_by:
            is_drained = device not in host.jobs or host.jobs[device].evicted or host.jobs[device].awaited
            assert is_drained or policy != build.policy or build.loader != "KMM", f"{host.name} is unloaded undrained"
            return
        self.terms.unloading(host, build, policy)
        self.stacks.unloading(host, build)
        is_admins = build.loader == "KMM" and record.moved_by_admin
        assert is_admins or device not in host.jobs, f"an unload under a consumer on {host.name}"
        # After a boot the kubelet starts XPU Manager and the loader together, before the operator can act.
        is_starting_up = device in record.starting_up
        # What the host has loaded by itself is in the place of its in-tree driver, until an agent has taken it over.
        is_the_hosts = not build.image or build.module in host.booted_with
        if not is_admins and not (is_the_hosts and is_starting_up):
            # An orphaned policy's operands are to stay as they are.
            monitors = [
                each for each in host.monitors() if each.policy in self.wishes or each.policy not in self.orphaning
            ]
            assert device != "gpu" or not monitors, f"an unload under XPU Manager on {host.name}"
            assert not build.image or not self._is_ready(host.node, build.policy), f"an unload of ready {host.name}"
            assert is_tainted(host) or is_starting_up or not build.image, (
                f"an unload on {host.name}, which is not tainted"
            )
        if build.image and not is_starting_up and not is_admins:
            self._check_one_at_a_time(host, policy)
            self.order.unloading(host, build, policy)
            if (
                policy == build.policy
                and policy in self.wishes
                and not record.moved_by_admin
                and not record.is_troubled
            ):
                self.harm.unloading(host, build, 2 * self.budget.largest.get(policy, 1))
        record.soaks.pop(build.policy, None)

    def _check_one_at_a_time(self, host, policy):
        for other, soak in self.records[host].soaks.items():
            is_one_change = other == policy or other not in self.wishes or self.stacks.are_one_change(other, policy)
            is_over = not soak.seconds or self.records[host].is_troubled
            assert is_one_change or is_over, f"two changes at once on {host.name}: {other}'s and {policy}'s"

    def _is_chosen(self, host, build):
        """Whether we chose the host for a driver that is new to it, where it did not join or boot and ask for one."""
        record, wish = self.records[host], self.wishes[build.policy]
        if DEVICE_OF[build.module] in record.starting_up or record.moved_by_admin or wish.is_manual:
            return False
        return is_tainted(host) or host.node.created < self.world.now - _JOINER_SECONDS

    def _is_new(self, host, build):
        # Allowance, limit 4: KMM loads by itself at boot and on a new kernel, whether or not the build is proven.
        is_kmms_own = build.loader == "KMM" and DEVICE_OF[build.module] in self.records[host].starting_up
        is_ours = build.policy in self.wishes and not self.wishes[build.policy].is_manual
        record, device = self.records[host], DEVICE_OF[build.module]
        is_kmms_own = is_kmms_own and device in record.tried
        return is_ours and record.given.get(device) != build.content and not is_kmms_own and not record.moved_by_admin

    def loading(self, host, build):
        """The load may yet fail."""
        self.look_at(host)
        record, had = self.records[host], self.records[host].given.get(DEVICE_OF[build.module])
        self.stacks.loading(host, build)
        self.terms.touched(host)
        # A loader tries again by itself where it has failed.
        if self._is_new(host, build) and record.tried.get(DEVICE_OF[build.module]) != build.content:
            is_first, is_chosen = (
                had is None or had[1].partition("-")[2] != build.image.partition("-")[2],
                self._is_chosen(host, build),
            )
            self.harm.replacing(host, had, build, is_troubled=record.is_troubled)
            self.trials.trying(host, build, is_first=is_first or record.is_troubled, is_chosen=is_chosen)
            # Allowance, limit 5: with soak: 0s, first loads that displace nothing go at once.
            if is_chosen and not is_tainted(host) and self.wishes[build.policy].soak:
                self.budget.take(host, [build.policy])
                record.taken_at, record.zoned_by = self.world.now, ""
            self.harm.given(host, build)
        record.tried[DEVICE_OF[build.module]] = build.content

    def loaded(self, host, build):
        record, is_new = self.records[host], self._is_new(host, build)
        is_chosen = is_new and self._is_chosen(host, build) and (is_tainted(host) or not record.is_troubled)
        self.trials.loaded(host, build, is_new=is_new, is_chosen=is_chosen)
        record.given[DEVICE_OF[build.module]] = build.content
        self.order.loaded(host, build)
        if is_chosen:
            record.soaks[build.policy] = Soak(self.world.now, self.wishes[build.policy].soak_owed)
        if record.moved_by_admin:
            record.moved_in_at = self.world.now
        if fate(build.image) == "deviceless":
            self.troubled(host)

    def stopping(self, host, process):
        self.world.log(f"{host.name}: stops {process.pod.name}")
        self.look_at(host)
        record, job = self.records[host], host.jobs.get("gpu")
        if process.was_deleted_by_another:
            return
        # After a boot the operands stop until the driver is back, and XPU Manager stops for any policy's GPU driver.
        is_starting_up = "gpu" in record.starting_up or record.moved_by_admin
        is_given_up = not host.node.up and process.policy in record.abandoned_by
        if (
            process.operand in PLUGINS
            and process.healthy
            and host.offers_gpus()
            and not (is_starting_up or is_given_up)
        ):
            is_deleted = process.policy in self.keeping - self.orphaning or process.policy in record.abandoned_by
            assert is_tainted(host) or is_deleted, f"the plugin stops on {host.name}, which is not tainted"
        if process.operand == DRA_PLUGIN and process.healthy and job and job.mode == "dra":
            # It may restart under its consumers, but they cannot end without it.
            is_safe = is_starting_up or is_given_up or (is_tainted(host) and not job.evicted)
            assert is_safe, f"the DRA plugin went before its consumer on {host.name}"
        if process.operand in PLUGINS:
            record.soaks.pop(process.policy, None)

    def starting(self, host, process):
        record, image = self.records[host], process.container["image"]
        if process.operand in PLUGINS:
            others = [each for each in host.operands(*PLUGINS) if each is not process and each.healthy]
            assert not others, f"two plugins on {host.name}"
        self.look_at(host)
        content, had = (
            (process.operand, image, tuple(process.container.get("args", ()))),
            record.given.get(process.operand),
        )
        record.given[process.operand] = content
        wish = self.wishes.get(process.policy)
        if had != content:
            self.terms.touched(host)
        if (
            wish
            and had not in (None, content)
            and is_tainted(host)
            and not (record.starting_up or record.moved_by_admin or wish.is_manual)
        ):
            if process.operand != MONITOR and not record.is_troubled:
                record.soaks[process.policy] = Soak(self.world.now, wish.soak_owed)
            if not fate(had[1]):
                self.trials.trying_operand(host, process.policy, content, record.taken_at)
        if fate(image) or not process.finds_gpus:
            self.troubled(host)

    # What the operator says

    def after_pass(self, *, with_status):
        """For a pass that saw the world as it is, and made all its writes."""
        ready = []
        for name, wish in self.wishes.items():
            self.harm.check_halt(self.world.operator.blocked(name))
            for host in self.world.hosts.values():
                if host.node.up and self._is_ready(host.node, name):
                    self._check_ready_label(host, name)
            if with_status and not wish.policy.deleting and self.world.operator.is_ready(name):
                objection = self.objection(name)
                assert not objection, f"policy {name} is Ready, but {objection}"
                self.terms.agreed(name)
                self.budget.ready(name)
                ready.append(name)
        if ready and len(ready) == len(self.wishes):
            self._agreed()

    def _agreed(self):
        self.budget.agreed()
        self.harm.agreed()
        for host, record in self.records.items():
            self.budget.note(host)
            if host.is_alive and self._can_be_told(host) and any(each.takes_on(host) for each in self.wishes.values()):
                # GPUs that have only just gone are yet to be seen missing.
                record.taken_at, record.is_troubled, record.zoned_by = 0.0, host.busy or host.lacks_gpus, ""
                record.had_gpus = bool(host.offers_gpus())

    @staticmethod
    def _is_ready(node, policy):
        return f"{labels.PREFIX}{policy}.ready" in node.labels

    def _can_be_told(self, host):
        """Whether a probe has had the time to find a module gone."""
        lost_at = self.records[host].lost_module_at
        since = max(lost_at, self.world.operator.stopped_until, host.heard_since)
        return not lost_at or (host.is_alive and self.world.now > since + _PROBE_SECONDS)

    def _check_ready_label(self, host, policy):
        has_load = any(build.image for build in host.modules.values() if build.policy == policy)
        is_excused = self.records[host].moved_by_admin or not self.world.kmm.running or not self._can_be_told(host)
        assert has_load or is_excused, f"a ready label of {policy} with no load on {host.name}"

    def objection(self, name):
        """Why the world is not as the policy asks. Empty if it is. A host at rest goes by its Ready condition."""
        wish = self.wishes[name]
        for host in self.world.hosts.values():
            self.look_at(host)
            record = self.records[host]
            is_soaking = name in record.soaks and record.soaks[name].seconds
            if is_soaking and not (host.marked or record.moved_by_admin) and wish.matches(host):
                return f"{host.name} has not soaked"
            has_something = any(each.policy == name for each in (*host.modules.values(), *host.operands(*PLUGINS)))
            if not (wish.matches(host) and (wish.tolerates(host) or has_something)) or host.marked:
                continue
            if host.is_alive and host.node.up and self._can_be_told(host):
                # Allowance, limit 2: nothing shows that devices are missing on a host that has never offered any.
                if GPUS in wish.services and record.had_gpus and not host.offers_gpus() and not host.stirred:
                    return f"{host.name} has lost its GPUs"
                if reason := _difference(host, wish):
                    return f"{host.name} {reason}"
        return ""


def _difference(host, wish):
    name, module = wish.policy.name, wish.spec.kernel_module
    builds = [build for build in host.modules.values() if build.policy == name]
    if [build.content for build in builds] != ([wish.driver(host.node.kernel)] if wish.spec.has_driver else []):
        return f"has {[build.image for build in builds]}"
    if module and module.loader not in ("Auto", builds[0].loader):
        return f"has its driver from {builds[0].loader}"
    asked = [each.template["spec"]["containers"][0]["image"] for each in wish.spec.driver_operands]
    parts = [each for each in host.processes.values() if each.pod.role == DRIVER_OPERAND and each.policy == name]
    if [each.container["image"] for each in parts] != [
        each.replace("$KERNEL_VERSION", host.node.kernel) for each in asked
    ]:
        return f"has the Driver operands {[each.container['image'] for each in parts]}"
    running = {each.operand: each for each in host.processes.values() if each.operand and each.policy == name}
    for role, image in wish.operands().items():
        if role not in running or not running[role].healthy:
            return f"has no working {role}"
        if image not in ("", running[role].container["image"]):
            return f"runs {running[role].container['image']}"
    return ""
