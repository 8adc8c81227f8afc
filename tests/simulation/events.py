"""What can befall the cluster in a history, by the admin's hand or by chance."""

from api import labels
from controller.snapshot.node import Taint
from tests.simulation import kernel, records, stranger
from tests.simulation.fleets import label_versions
from tests.simulation.host import KERNELS, Job
from tests.simulation.mutations import DEDICATED, container, driver_image, mutate, with_value
from tests.simulation.operator import LAG
from tests.simulation.whole_driver import loads_by_itself

_MOST_HOSTS = 14
_REMOVAL = Taint("ToBeDeletedByClusterAutoscaler", "1", "NoSchedule")


def _some_host(world):
    """More often than not one that is changing, since that is where trouble matters."""
    hosts = list(world.hosts.values())
    changing = [host for host in hosts if world.oracle.records[host].is_out(host)]
    return world.random.choice(changing if changing and world.chance(0.6) else hosts)


def _some_policy(world):
    names = [name for name, policy in world.policies.items() if not policy.deleting]
    return world.random.choice(names) if names else None


def edit(world):
    if name := _some_policy(world):
        spec = world.manifests[name]["spec"]
        for _ in range(world.random.choice([1, 1, 1, 2, 3])):
            spec = mutate(world, spec, keep_role=not name.startswith("p") or name.startswith("plugin"))
        world.set_spec(spec, name)


def new_drivers(world):
    """Every policy at once, as one merge in a repository does."""
    for name, policy in list(world.policies.items()):
        if policy.spec.kernel_module and not policy.deleting:
            spec = with_value(world.manifests[name]["spec"], "kernelModule.image", driver_image(world))
            if policy.spec.kernel_module.manual:
                spec["kernelModule"]["version"] = f"v{world.next_serial()}"
            world.set_spec(spec, name)
        elif policy.spec.driver_operands and not policy.deleting:
            world.set_spec(
                with_value(world.manifests[name]["spec"], "operands", [container(driver_image(world))]), name
            )


def mistype(world):
    if name := _some_policy(world):
        typos = {"nodeSelector": {"pool": "typo"}, "tolerations": [DEDICATED | {"key": "typo"}]}
        path = world.random.choice(["nodeSelector", "nodeSelector", "tolerations"])
        world.set_spec(with_value(world.manifests[name]["spec"], path, typos[path]), name)


def new_drivers_and_a_later_edit(world):
    """The later one has nothing to do with the drivers, which may have failed by then."""
    new_drivers(world)
    world.run(world.random.choice([20, 120]))
    for name, manifest in list(world.manifests.items()):
        world.set_spec(with_value(manifest["spec"], "logLevel", world.next_serial()), name)


def _edit_driver(world, name, fields):
    spec = world.manifests[name]["spec"]
    for path, value in fields.items():
        spec = with_value(spec, f"kernelModule.{path}", value)
    world.set_spec(spec, name)


def edit_while_a_host_reboots(world):
    """The host has been told to boot with a driver that is no longer wanted once it is back."""
    at_boot = {"loader": "DaemonSet", "loadAtBoot": True, "upgradePolicy.strategy": "Reboot"}
    _edit_driver(world, "p", at_boot | {"image": driver_image(world, 0)})
    world.run(300, until=lambda: any(host.boots_at for host in world.hosts.values()))
    _edit_driver(world, "p", {"image": driver_image(world)})


def edit_a_dependent_as_it_returns(world):
    """Its host has just been opened to work again, after a change of the driver beneath."""
    _edit_driver(world, "nic", {"image": driver_image(world, 0)})
    for is_tainted in (True, False):
        world.run(300, until=lambda wanted=is_tainted: any(map(records.is_tainted, world.hosts.values())) == wanted)
    _edit_driver(world, "p", {"image": driver_image(world)})


def revert(world):
    if name := _some_policy(world):
        world.set_spec(world.first_specs[name.partition("-")[0]], name)


def retry(world):
    if name := _some_policy(world):
        world.retry(name)


def annotate(world):
    if name := _some_policy(world):
        key = world.random.choice([labels.PREFIX + "allow-leave", labels.ALLOW_RECREATE, labels.KEEP_DRIVERS])
        world.annotate(name, key, world.random.choice(["true", "False", "no", ""]))


def rename(world):
    if name := _some_policy(world):
        spec = world.manifests[name]["spec"]
        if "kernelModule" in spec and world.chance(0.6):
            spec = with_value(spec, "kernelModule.image", driver_image(world))
        world.set_spec(spec, f"{name.partition('-')[0]}-{world.next_serial()}")
        world.run(world.random.choice([0, 0, 3]))
        world.delete_policy(name)


def delete_policy(world):
    if name := _some_policy(world):
        world.delete_policy(name, world.random.choice(["background", "background", "foreground", "orphan"]))


def delete_policy_and_keep_drivers(world):
    if name := _some_policy(world):
        world.annotate(name, labels.KEEP_DRIVERS, "true")
        world.delete_policy(name)


def move_version_label(world):
    label_versions(world, [_some_host(world)])


def reboot(world):
    kernel.reboot(world, _some_host(world), world.random.choice(KERNELS) if world.chance(0.25) else None)


def go_down(world):
    host = _some_host(world)
    world.log(f"{host.name}: is cut off")
    world.silence(host)


def drop_out_briefly(world):
    host = _some_host(world)
    if host.is_alive:
        world.set_up(host, False)
        _later(world, 3, host, lambda: host.hung or world.set_up(host, True))


def lose_spot_node(world):
    host = _some_host(world)
    world.log(f"{host.name}: is taken back by its cloud")
    kernel.hang(world, host)
    _later(world, world.random.choice([5, 40, 90]), host, lambda: replace_host(world, host))


def _later(world, seconds, host, action):
    world.after(seconds, lambda: world.hosts.get(host.name) is host and action())


def blip_plugins(world):
    """On every host at once, as when a sidecar is injected or a shared socket is remade."""
    seconds = world.random.choice([3, 8, 30])
    world.log(f"every plugin is unready for {seconds}s")
    for host in world.hosts.values():
        host.blips_until, host.stirred = world.now + seconds, True
        world.oracle.blips(host, seconds)
        world.after(seconds, lambda host=host: setattr(host, "stirred", True))


def delete_pod(world):
    host = _some_host(world)
    # One that deletes a vendor's driver container unloads the driver by hand.
    if pods := [each for each in host.processes.values() if not loads_by_itself(each)]:
        process, record = world.random.choice(pods), world.oracle.records[host]
        world.log(f"someone deletes pod {process.pod.name} on {host.name}")
        process.was_deleted_by_another = record.lost_a_pod = True
        world.after(LAG + 1, lambda: setattr(record, "lost_a_pod", False))
        world.oracle.blips(host, 0)
        world.edit_pod(host, process, terminating=True)


def lose_module(world):
    host = _some_host(world)
    modules = [module for module, build in host.modules.items() if build.image]
    # The kernel would not let go of one that another lies on.
    if modules and host.is_alive and not host.busy and not host.sealed:
        kernel.lose(world, host, max(modules))


def lose_gpus(world):
    host = _some_host(world)
    if host.is_alive:
        world.log(f"{host.name}: its GPUs fall off the bus")
        host.lacks_gpus = host.stirred = world.changed = True
        world.oracle.troubled(host)


def lose_control_plane(world):
    """When it is back, every Node is NotReady until its kubelet has been heard again."""
    away = world.random.choice([20, 120])
    world.operator.restart(after=away)
    for host in world.hosts.values():
        _later(world, away, host, lambda host=host: world.show_up(host, False))
        _later(world, away + world.random.choice([2, 10]), host, lambda host=host: world.show_up(host, host.is_alive))


def come_back(world):
    for host in world.hosts.values():
        if host.hung:
            kernel.reboot(world, host)
        elif not host.is_alive and not host.boots_at:
            world.log(f"{host.name}: comes back")
            world.set_up(host, True)


def replace_host(world, host):
    world.log(f"{host.name}: is deleted and replaced")
    world.delete_host(host)
    return world.add_host(host.node.kernel, host.name if world.chance(0.3) else "")


def repair_nodes(world):
    for host in [host for host in world.hosts.values() if not host.node.up]:
        replace_host(world, host)


def delete_node(world):
    if len(world.hosts) > 2:
        host = _some_host(world)
        world.log(f"{host.name}: is deleted")
        world.delete_host(host)


def add_node(world):
    if len(world.hosts) < _MOST_HOSTS:
        taints = (Taint(labels.STARTUP_TAINT, "", "NoSchedule"),) if world.chance(0.3) else ()
        world.log(f"{world.add_host(world.random.choice(KERNELS), taints=taints).name}: joins")


def _remove(world, host):
    def shut_down():
        kernel.hang(world, host)
        _later(world, world.random.choice([5, 30, 60]), host, lambda: replace_host(world, host))

    world.log(f"{host.name}: is marked for removal")
    host.marked = True
    world.oracle.trials.excuse(host)
    world.edit_node(host, taints=(*host.node.taints, _REMOVAL))
    _later(world, world.random.choice([5, 10, 30]), host, shut_down)


def scale_down(world):
    host = _some_host(world)
    if not host.marked and host.is_alive:
        _remove(world, host)


def remove_if_unpinned(world, host):
    if not host.node.pins:
        remove_even_if_pinned(world, host)


def remove_even_if_pinned(world, host):
    if not host.marked and not host.jobs and not world.mended:
        world.oracle.harm.removed_once_emptied(host, max(world.oracle.budget.largest.values(), default=1))
        _remove(world, host)


def move_to_other_pool(world):
    host = _some_host(world)
    pool = "b" if host.node.labels["pool"] == "a" else "a"
    world.log(f"{host.name}: moves to pool {pool}")
    world.oracle.look_at(host)
    world.oracle.withdrawn(host)
    world.relabel(host, {"pool": pool})
    for each in world.hosts.values():
        world.oracle.look_at(each)


def hold_module(world):
    host = _some_host(world)
    world.log(f"{host.name}: its modules become busy")
    host.busy = True


def protect_job(world):
    host = _some_host(world)
    if (mode := host.offers_gpus()) and not host.node.has_taint(labels.UPGRADING_TAINT) and "gpu" in host.jobs:
        world.log(f"{host.name}: its job gets a disruption budget")
        host.jobs["gpu"] = Job(mode, protected=True)


def ask_not_to_be_disrupted(world):
    """The owners of the jobs on a tainted host see what is coming."""
    for host in world.hosts.values():
        for job in host.jobs.values() if host.node.has_taint(labels.UPGRADING_TAINT) else ():
            world.log(f"{host.name}: a job asks not to be disrupted")
            job.bare = world.changed = True


def _label_for_policy(world, host, label, value):
    world.log(f"admin: labels {host.name} {label}={value}")
    world.oracle.look_at(host)
    world.relabel(host, {label: value})
    world.oracle.relabelled(host)


def hold_node(world):
    if name := _some_policy(world):
        _label_for_policy(world, _some_host(world), world.names(name).hold, "true")


def release_nodes(world):
    for host in world.hosts.values():
        for label in [label for label in host.node.labels if label.endswith(".hold")]:
            _label_for_policy(world, host, label, None)


def reload_node(world):
    if name := _some_policy(world):
        _label_for_policy(world, _some_host(world), world.names(name).reload, "true")


def finish_jobs(world):
    for host in world.hosts.values():
        for device in [device for device, job in host.jobs.items() if (job.awaited or job.bare) and not job.evicted]:
            world.log(f"{host.name}: the {device} job finishes")
            del host.jobs[device]
            world.changed = True


def reboot_in_turn(world):
    """As kured does, with no regard for the operator. On patch day that is into another kernel."""
    pause, cordons = world.random.choice([0, 10, 100]), world.chance(0.6)
    version = world.random.choice(KERNELS) if world.chance(0.5) else None
    for host in list(world.hosts.values()):
        if world.hosts.get(host.name) is host:
            world.edit_node(host, cordoned=cordons)
            kernel.reboot(world, host, version)
            _later(world, 10, host, lambda host=host: world.edit_node(host, cordoned=False))
            world.run(pause)


def take_over_a_strangers_module(world):
    world.log("someone makes a Module for the same driver")
    for host in world.random.sample(list(world.hosts.values()), 2):
        world.relabel(host, stranger.SELECTOR)
    world.stranger = stranger.Stranger(world, "p")
    world.run(world.random.choice([3, 40]))
    world.annotate("p", labels.TAKE_OVER, "/".join(stranger.NAME))


def restart_operator(world):
    world.operator.restart(after=world.random.choice([0, 15, 200]))


# Each with its weight. A history opens with one of the first kind, since otherwise there is nothing to disturb.
OPENINGS = {edit: 12, new_drivers: 6, new_drivers_and_a_later_edit: 2, mistype: 1, rename: 2, delete_policy: 1}
EVENTS = {
    edit: 10,
    new_drivers: 1,
    revert: 3,
    retry: 2,
    annotate: 1,
    rename: 1,
    delete_policy: 1,
    delete_policy_and_keep_drivers: 0.5,
    move_version_label: 2,
    reboot: 4,
    reboot_in_turn: 2,
    go_down: 3,
    drop_out_briefly: 2,
    come_back: 3,
    repair_nodes: 4,
    delete_node: 2,
    lose_spot_node: 2,
    add_node: 3,
    scale_down: 2,
    move_to_other_pool: 2,
    hold_module: 2,
    protect_job: 1,
    ask_not_to_be_disrupted: 2,
    blip_plugins: 3,
    delete_pod: 3,
    lose_module: 2,
    lose_gpus: 1,
    lose_control_plane: 2,
    restart_operator: 2,
}
# Where the admin sets terms.
OPENINGS_ON_TERMS = OPENINGS | {new_drivers: 14, reload_node: 1}
EVENTS_ON_TERMS = EVENTS | {hold_node: 6, release_nodes: 2, reload_node: 4, finish_jobs: 4, reboot_in_turn: 4}
# The stranger's Module loads nothing by itself, so no host may reboot or join.
EVENTS_IN_A_TAKEOVER = dict.fromkeys((blip_plugins, delete_pod, lose_control_plane, restart_operator, retry), 1)
