"""One history, which follows from its seed: a fleet, a few events, and then the admin puts everything right."""

from random import Random

from api import kinds, labels
from controller.operands.intel.gpus import DRA_PLUGIN
from tests.simulation import events, fleets, kernel
from tests.simulation.host import DEVICE_OF, fate
from tests.simulation.mutations import UNSET, container, driver_image, with_value
from tests.simulation.operator import NAMESPACE
from tests.simulation.terms import is_open, is_to_reload

_PAUSES = (1, 2, 3, 4, 6, 8, 12, 20, 40, 75, 75, 150, 300)
# Neighbouring seeds share a fleet, which then has to be installed only once.
_SEEDS_A_FLEET = 5
_A_CROWD = 12
# Chance would seldom bring these about, so every so many seeds open with one.
_SEEDS_A_TAKEOVER, _SEEDS_A_LATE_EDIT, _SEEDS_A_DEPENDENTS_EDIT = 20, 37, 4
_REPAIR_ROUNDS = 8
_SECONDS_A_ROUND, _SECONDS_A_REBOOT = 1500, 300
_ROUNDS_ON_TERMS = 4


def _draw(world, weighted):
    return world.random.choices(list(weighted), list(weighted.values()))[0]


def begin(seed, trace=None, *, crowded=False):
    """A `crowded` fleet has enough nodes for cohorts, and each of its plans is compared with one made afresh."""
    random = Random(seed)
    fleet = fleets.draw_fleet(Random(f"fleet {seed // _SEEDS_A_FLEET}"))
    fleet = fleet._replace(size=_A_CROWD, two_kernels=False) if crowded else fleet
    is_first_install = random.random() < 0.15
    world = fleets.bare_world(fleet) if is_first_install else fleets.settled_world(fleet)
    world.operator.is_thorough = crowded
    world.random, world.trace, world.first_specs = random, trace, fleets.specs_of(fleet)
    world.rough, world.has_users = random.random() < 0.6, True
    world.has_bare_jobs = random.random() < 0.1
    if random.random() < 0.1:
        world.on_emptied = random.choice([events.remove_if_unpinned, events.remove_even_if_pinned])
    world.has_terms, world.any_vendor = fleet.terms is not None, fleet.any_vendor
    world.has_whole_drivers = fleet.layout in ("whole", "container") or (fleet.any_vendor and fleet.layout == "gpu")
    world.log(f"{fleet}, {'rough' if world.rough else 'calm'}")
    for host in world.hosts.values():
        host.stirred = True
    world.step()
    if is_first_install:
        specs = dict(world.first_specs)
        if "kernelModule" in specs[name := random.choice(list(specs))]:
            specs[name] = with_value(specs[name], "kernelModule.image", driver_image(world, 0.7))
        elif fleet.layout == "container":
            specs[name] = with_value(specs[name], "operands", [container(driver_image(world, 0.7))])
        fleets.install(world, specs)
    elif fleet.layout == "gpu" and not world.has_terms and seed % _SEEDS_A_TAKEOVER == 0:
        events.take_over_a_strangers_module(world)
    elif fleet.layout == "gpu" and seed % _SEEDS_A_LATE_EDIT == 0:
        events.edit_while_a_host_reboots(world)
    elif fleet.layout == "stack" and seed % _SEEDS_A_DEPENDENTS_EDIT == 0:
        events.edit_a_dependent_as_it_returns(world)
    else:
        if random.random() < 0.1:
            events.hold_module(world)
        if world.has_terms and random.random() < 0.15:
            events.hold_node(world)
        _draw(world, events.OPENINGS_ON_TERMS if world.has_terms else events.OPENINGS)(world)
    return world


def play(seed, trace=None, *, crowded=False):
    """Raises AssertionError at the first violation."""
    world = begin(seed, trace, crowded=crowded)
    for _ in range(world.random.choice([0, 1, 1, 2, 2, 3, 4, 6])):
        world.run(world.random.choice(_PAUSES))
        world.oracle.something_else_happens()
        possible = events.EVENTS_ON_TERMS if world.has_terms else events.EVENTS
        _draw(world, events.EVENTS_IN_A_TAKEOVER if world.stranger else possible)(world)
    world.run(world.random.choice(_PAUSES[-4:]))
    put_right(world)
    return world


def _has_no_canary(world, spec):
    group = spec.upgrade.canary and spec.upgrade.canary.node_selector
    return group and not any(group.items() <= host.node.labels.items() for host in world.hosts.values())


def _has_a_window_that_never_opens(wish):
    return not all(is_open(window, 0) for upgrade in wish.upgrades for window in upgrade.windows)


def _has_a_broken_pre_unload(wish):
    module = wish.spec.kernel_module
    return module and module.pre_unload and fate(module.pre_unload.image)


def _without_term(spec, name):
    return with_value(spec, f"{'kernelModule.' * ('kernelModule' in spec)}upgradePolicy.{name}", UNSET)


def _is_good(world, wish):
    """Whether a policy with this spec can become Ready."""
    spec, hosts = wish.spec, world.hosts.values()
    images = [*wish.operands().values(), *wish.images_of_its_parts()]
    if spec.kernel_module:
        drivers = [wish.driver(host.node.kernel) for host in hosts]
        if not all(drivers) or spec.kernel_module.manual:
            return False
        images += [driver[1] for driver in drivers]
    elif "xe" not in world.in_tree and not spec.has_driver:
        return False
    if spec.upgrade.verify:
        images.append(spec.upgrade.verify.image)
    if _has_no_canary(world, spec):
        return False
    if _has_a_window_that_never_opens(wish):
        return False
    if spec.depends_on != _dependencies_that_exist(world, wish.policy.name, spec.depends_on):
        return False
    needs_more = spec.xpu.config_map_override or spec.virtualization or spec.upgrade.paused
    return not any(map(fate, images)) and not needs_more and all(map(wish.takes_on, hosts))


def _dependencies_that_exist(world, dependent, names):
    """Under the names that they have now."""
    living = (name for name, policy in world.policies.items() if not policy.deleting and name != dependent)
    return [name for name in living if name.partition("-")[0] in (each.partition("-")[0] for each in names)]


def _mend_specs(world):
    for name, wish in list(world.oracle.wishes.items()):
        if wish.policy.deleting and _has_a_window_that_never_opens(wish):
            world.set_spec(_without_term(world.manifests[name]["spec"], "windows"), name)
        if wish.policy.deleting and _has_a_broken_pre_unload(wish):
            world.set_spec(with_value(world.manifests[name]["spec"], "kernelModule.preUnload", UNSET), name)
        elif not wish.policy.deleting and not _is_good(world, wish):
            first = world.first_specs[name.partition("-")[0]]
            if "version" in first.get("kernelModule", ()):
                first = with_value(first, "kernelModule.version", f"v{world.next_serial()}")
            if "dependsOn" in first:
                first = first | {"dependsOn": _dependencies_that_exist(world, name, first["dependsOn"])}
            if first != world.manifests[name]["spec"]:
                world.set_spec(first, name)


def _drop_empty_canary_groups(world):
    for name, wish in list(world.oracle.wishes.items()):
        if _has_no_canary(world, wish.spec):
            world.set_spec(_without_term(world.manifests[name]["spec"], "canary"), name)


def _is_left_with_no_working_driver(world, host):
    """By a policy that was deleted while the host was down, or with keep-drivers in a load or on a bad driver."""
    has_none = "xe" in host.in_tree and not any(DEVICE_OF[module] == "gpu" for module in host.modules)
    is_bad = any(fate(build.image) and build.policy in world.oracle.keeping for build in host.modules.values())
    return bool(world.oracle.keeping or world.oracle.records[host].abandoned_by) and (has_none or is_bad)


def _mend_hosts(world, *, by_replacing):
    events.release_nodes(world)
    for host in list(world.hosts.values()):
        if host.hung and by_replacing:
            host = events.replace_host(world, host)
        elif host.hung or host.lacks_gpus:
            kernel.reboot(world, host)
        if not host.boots_at:
            world.set_up(host, True)
        world.relabel(host, {"pool": "a"})
        host.busy = False
        for job in host.jobs.values():
            job.protected = False
    fleets.label_versions(world, world.hosts.values())


def _force_stranded_jobs(world):
    """Allowance, limit 6: a pod cannot end without its DRA plugin, which may crash or be gone with its policy.

    The admin removes such a pod by force, once status names it. Returns whether there was one.
    """
    stalled = (name for name in world.policies if "Stalled" in world.operator.conditions(name))
    is_told = any("DrainBlocked" in str(world.operator.status(name)) for name in stalled)
    was_forced = False
    for host in world.hosts.values() if is_told else ():
        job, plugins = host.jobs.get("gpu"), host.operands(DRA_PLUGIN)
        has_cause = plugins or world.oracle.records[host].abandoned_by
        if job and job.evicted and has_cause and not any(plugin.healthy for plugin in plugins):
            world.log(f"admin: deletes the gpu job of {host.name} by force")
            del host.jobs["gpu"]
            world.changed = host.stirred = was_forced = True
    return was_forced


def _delete_modules_in_the_way(world):
    """One that keep-drivers has left behind, once status names it. KMM then unloads, so the hosts are cleared first."""
    told = "".join(str(world.operator.status(name)) for name in world.policies)
    for name, module in list(world.objects[kinds.MODULE].items()):
        if f"KMM's Module {NAMESPACE}/{name} has" in told:
            world.log(f"admin: deletes Module {name}")
            for host in world.hosts.values():
                host.jobs.clear()
                world.oracle.labelled_by_admin(host)
            world.delete(module)


def _reboot_those_that_wait(world):
    """Under OnNextBoot, one after another."""
    for host in list(world.hosts.values()):
        nodes = (managed for plan in world.operator.plans.values() for managed in plan.nodes)
        its_own = (each for each in nodes if host.name in (each.node.name, *each.represents))
        waits = (each.waits_for for each in its_own if each.waits_for)
        if not host.hung and any(wait.reason == "AwaitingReboot" for wait in waits):
            kernel.reboot(world, host)
            world.run(_SECONDS_A_REBOOT)


def _meet_the_terms(world):
    """Hosts are rebooted, and windows come round."""
    for _ in range(_ROUNDS_ON_TERMS):
        _reboot_those_that_wait(world)
        is_waiting = (plan.result.rollout.progress.waits_for for plan in world.operator.plans.values() if plan.result)
        if not any(is_waiting):
            return
        world.run(_SECONDS_A_ROUND // 2)


def _complaint(world):
    """What is not yet as the admin wants it."""
    for name, policy in world.policies.items():
        if policy.deleting:
            return f"policy {name} is not gone"
        if (conditions := world.operator.conditions(name)) != {"Ready": "Ready"}:
            return f"policy {name} has {conditions}"
        if objection := world.oracle.objection(name):
            return objection
    for host in world.hosts.values():
        if not host.node.up or host.node.has_taint(labels.UPGRADING_TAINT):
            return f"{host.name} is down or tainted"
        if any(is_to_reload(host, name) for name in world.policies):
            return f"{host.name} is not reloaded"
        for build in host.modules.values():
            may_stay = *world.policies, *world.oracle.keeping, *world.oracle.records[host].abandoned_by
            if build.image and build.policy not in may_stay:
                return f"{host.name} still has {build.image}"
    return ""


def put_right(world):
    """The admin puts back a good spec and repairs nodes. Status may then ask for a retry, but for nothing else."""
    world.log("admin: puts everything right")
    world.rough, world.mended, retries = False, True, 0
    world.has_terms = world.has_bare_jobs = False
    while world.timers:
        world.run(world.timers[-1][0] - world.now + 1)
    world.oracle.something_else_happens()
    events.finish_jobs(world)
    _mend_hosts(world, by_replacing=world.chance(0.5))
    _mend_specs(world)
    fleets.label_versions(world, world.hosts.values())
    for number in range(_REPAIR_ROUNDS):
        # Allowance, limit 1: a build whose fault shows only after its watch is good, and new hosts die on it.
        world.defused = number >= _REPAIR_ROUNDS // 2
        _drop_empty_canary_groups(world)
        world.run(_SECONDS_A_ROUND)
        _meet_the_terms(world)
        if not (complaint := _complaint(world)):
            return
        while _force_stranded_jobs(world):
            world.run(_SECONDS_A_ROUND)
        _delete_modules_in_the_way(world)
        for host in [each for each in world.hosts.values() if _is_left_with_no_working_driver(world, each)]:
            events.replace_host(world, host)
            fleets.label_versions(world, world.hosts.values())
        if any(host.hung for host in world.hosts.values()):
            # The bad driver was still on them, or hung them as it went.
            world.oracle.something_else_happens()
            _mend_hosts(world, by_replacing=True)
            retries = 0
            # The admin reads status before that can hang them again.
            world.run(5)
        elif retries == 2:
            break
        retries += 1
        for name in list(world.policies):
            status = world.operator.status(name)
            if "Stalled" in world.operator.conditions(name) or "ModuleInUse" in str(status):
                world.retry(name)
    for name in world.policies:
        world.log(f"status of {name}: {world.operator.status(name)}")
    raise AssertionError(f"no convergence: {complaint}")
