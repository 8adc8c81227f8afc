"""Hooks and Driver operands where a policy is deleted, made again, or lies on another. The world is in memory."""

import subprocess
from pathlib import Path

import pytest

from api import labels
from tests.simulation import kernel, kubelet
from tests.simulation.cases import NAMES, fleet, image, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, PLUGINS, Job
from tests.simulation.mutations import container

READY, LONG = {"Ready": "Ready"}, 3000


def whole(tag, loader="DaemonSet", pre_unload="1", post_load="1"):
    container = {"name": "c", "image": f"r/libraries:{tag}", "readinessProbe": {"exec": {"command": ["true"]}}}
    libraries = {"name": "libraries", "role": "Driver", "template": {"spec": {"containers": [container]}}}
    hooks = {"postLoad": {"image": f"r/hook:{post_load}"}, "preUnload": {"image": f"r/hook:{pre_unload}"}}
    return spec(tag, loader, **hooks) | {"operands": [libraries]}


def libraries_on(host):
    return [each.container["image"] for each in host.processes.values() if each.pod.role == "driver-operand"]


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
@pytest.mark.parametrize(("tag", "post_load"), [("1", "1"), ("1", "2"), ("2", "1")])
def test_a_driver_operand_that_keep_drivers_left_stops_only_behind_a_drain(loader, tag, post_load):
    """The oracle objects if one stops under a job, or with no taint."""
    world, hosts = settled(whole("1", loader), 3, kernels=KERNELS[:1])
    for host in hosts:
        host.jobs["gpu"], host.stirred = Job(mode="dp"), True
    world.annotate("p", labels.KEEP_DRIVERS, "true")
    world.delete_policy()
    run(world, LONG)
    remove_pod = world.remove_pod

    def remove_behind_a_drain(host, process):
        assert process.pod.role != "driver-operand" or (host.node.taints and not host.jobs)
        remove_pod(host, process)

    world.remove_pod = remove_behind_a_drain
    world.set_spec(whole(tag, loader, post_load=post_load))
    assert run(world, LONG) == READY
    assert list(map(libraries_on, hosts)) == [[f"r/libraries:{tag}"]] * 3


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
def test_a_driver_operand_outlasts_a_plugin_that_is_slow_to_stop(loader, monkeypatch):
    world, (host,) = settled(whole("1", loader), 1, kernels=KERNELS[:1])
    end = kubelet._end
    monkeypatch.setattr(kubelet, "_end", lambda *arguments: arguments[-1].operand in PLUGINS or end(*arguments))
    world.set_spec(whole("2", loader))
    assert run(world, LONG)["Stalled"] == "OperandStuck"
    assert libraries_on(host) == ["r/libraries:1"]


def test_a_deletion_that_a_broken_hook_holds_up_ends_once_the_hook_is_mended():
    world, (host,) = settled(whole("1", pre_unload="crashes"), 1, kernels=KERNELS[:1])
    world.delete_policy()
    run(world, LONG)
    assert "p" in world.policies and host.image()
    world.set_spec(whole("1"))
    run(world, LONG)
    assert "p" not in world.policies and not host.image() and not host.node.taints


def test_a_node_keeps_both_drivers_if_the_dependents_pre_unload_fails():
    world, (host,) = fleet(1, KERNELS[:1])
    world.set_spec(spec("1", plugin=None, moduleName="ice"), "nic")
    world.set_spec(whole("1", pre_unload="crashes") | {"dependsOn": ["nic"]})
    assert run(world, LONG) == READY
    world.set_spec(spec("2", plugin=None, moduleName="ice"), "nic")
    assert run(world, LONG, policy="nic")["Stalled"] == "PreUnloadFailed"
    assert NAMES.ready in host.node.labels and not host.node.taints
    assert host.image("ice").startswith(image("1").partition("$")[0])


def test_a_node_is_not_drained_for_a_stopgap_that_its_change_would_then_drop():
    """Its Driver operand has come up by itself on the new kernel, so it may have work. The oracle counts its taints."""
    world, hosts = settled(whole("1"), 2)
    world.set_spec(whole("stuck"))
    world.operator.restart(after=60)
    kernel.reboot(world, hosts[0], KERNELS[1])
    run(world, LONG)
    assert tags(hosts) == ["1", "1"]


@pytest.mark.parametrize("loader", ["DaemonSet", "KMM", "Operand"])
def test_keep_drivers_sets_up_again_what_a_change_has_taken_down(loader):
    def driver(tag):
        return {"operands": [container(image(tag))]} if loader == "Operand" else whole(tag, loader)

    world, (host,) = settled(driver("1"), 1, kernels=KERNELS[:1])
    before = libraries_on(host), host.image()
    world.set_spec(driver("2"))
    run_until(world, lambda: not libraries_on(host))
    world.annotate("p", labels.KEEP_DRIVERS, "true")
    world.delete_policy()
    run(world, LONG)
    assert "p" not in world.policies and (libraries_on(host), host.image()) == before and not host.node.taints


@pytest.mark.parametrize("successor", ["another module", "another policy"])
def test_a_broken_hook_holds_up_no_successor_that_has_dropped_it(successor):
    world, (host,) = settled(whole("1", pre_unload="crashes"), 1, kernels=KERNELS[:1])
    name = "q" if successor == "another policy" else "p"
    if name == "p":
        world.set_spec({"operands": [container(image("2"))]})
    else:
        world.set_spec(whole("2"), name)
        world.delete_policy()
    assert run(world, LONG, name) == READY and tags([host]) == ["2"]


def test_a_driver_operand_that_has_come_up_on_a_new_kernel_while_the_operator_was_away_stops_behind_a_drain():
    wanted = whole("1", "KMM")
    world, (host,) = settled(wanted, 1, kernels=KERNELS[:1])
    world.operator.restart(after=60)
    kernel.reboot(world, host, KERNELS[1])
    world.run(30)
    job = host.jobs["gpu"] = Job()
    assert run(world, LONG) == READY and job.evicted


def pending_hook(world, host):
    world.set_spec(whole("2"))
    run_until(world, lambda: phases([host]) == ["Stopping"] and not libraries_on(host))
    host.stalled = True
    run(world, 5)
    return next(each for each in host.processes.values() if each.pod.role == "pre-unload")


def test_a_hook_that_has_not_started_does_not_run_on_a_new_machine_with_its_nodes_name():
    world, (host,) = settled(whole("1"), 1)
    hook = pending_hook(world, host)
    world.operator.restart(after=60)
    world.delete_host(host)
    world.trace, successor = [], world.add_host(KERNELS[0], host.name)
    successor.processes[hook.pod.name] = hook
    run(world, LONG)
    assert hook.pod.crash and not any("runs pre-unload" in line for line in world.trace)


def test_a_hooks_init_container_passes_only_in_the_boot_that_it_names():
    world, (host,) = settled(whole("1"), 1)
    (check,) = pending_hook(world, host).spec["initContainers"]
    *command, boot = check["command"]
    ours = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert boot == host.node.boot and [subprocess.call([*command, each]) for each in (ours, boot, "*")] == [0, 1, 1]


def test_a_driver_operand_that_has_come_up_after_a_boot_stays_though_the_caches_trail(monkeypatch):
    world, (host,) = settled(whole("1", "KMM"), 1)
    pods, kept = world.operator._pods(), world.operator._kept()
    world.operator.restart(after=10)
    kernel.reboot(world, host)
    world.run(5)
    host.jobs["gpu"] = Job()
    with monkeypatch.context() as trailing:
        trailing.setattr(world.operator, "_pods", lambda: dict(pods))
        trailing.setattr(world.operator, "_kept", lambda: kept)
        world.run(7)
    assert run(world, LONG) == READY and not host.jobs["gpu"].asked


def test_a_driver_operand_that_is_slow_to_come_up_after_a_boot_stays_under_a_job_that_was_quicker(monkeypatch):
    world, (host,) = settled(whole("1"), 1)
    world.operator.restart(after=10)
    kernel.reboot(world, host)
    with monkeypatch.context() as slow:
        slow.setitem(kubelet._BY_ROLE, "driver-operand", lambda *_: None)
        world.run(5)
        job = host.jobs["gpu"] = Job()
        run_until(world, lambda: NAMES.ready not in host.node.labels)
        assert NAMES.driver_operands in host.node.labels
    assert run(world, LONG) == READY and not job.asked


def test_a_driver_container_that_restarts_too_quickly_to_be_seen_unready_begins_its_soak_again():
    world, (host,) = fleet(1)
    world.set_spec({"operands": [container(image("1"))]})
    run_until(world, lambda: phases([host]) == ["Soaking"])
    run(world, 50)
    (process,) = (each for each in host.processes.values() if each.pod.role == "driver-operand")
    world.edit_pod(host, process, run="another")
    run(world, 50)
    assert phases([host]) == ["Soaking"]
    assert run(world) == READY


def test_a_job_that_has_outlived_the_policys_plugin_is_evicted_before_the_driver_container_stops():
    world, (host,) = settled({"resourceRegistration": "dp", "operands": [container(image("1"))]}, 1)
    job = host.jobs["gpu"] = Job(mode="dp")
    world.set_spec({"operands": [container(image("1"))]})
    assert run(world, LONG) == READY and not job.asked
    world.set_spec({"operands": [container(image("2"))]})
    assert run(world, LONG) == READY and job.asked


def test_the_time_for_which_a_node_was_down_does_not_count_against_its_hook():
    world, (_, _, host, _) = settled(whole("1"), 4, kernels=KERNELS[:1])
    world.set_spec(whole("2"))
    run_until(world, lambda: host.node.taints and not libraries_on(host))
    world.edit_node(host, cordoned=True)
    world.silence(host)
    run(world, LONG)
    assert any(each.pod.role == "pre-unload" for each in host.processes.values())
    world.set_up(host, True)
    world.edit_node(host, cordoned=False)
    assert run(world, LONG) == READY and tags([host]) == ["2"]
