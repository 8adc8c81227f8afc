"""The pods that load and prove, through edits, upgrades, reboots and their own failures. On the simulated world."""

from itertools import pairwise

import pytest

from api import kinds, labels
from controller.snapshot.pod import UNREADABLE, Report
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings
from tests.simulation import agent, kernel, operator
from tests.simulation.cases import NAMES, SETTLING_SECONDS, fleet, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS

READY = {"Ready": "Ready"}
on_both_loaders = pytest.mark.parametrize("loader", ["DaemonSet", "KMM"])
MANUAL = {"version": "a"}


def upgrade_the_operator(world, monkeypatch):
    monkeypatch.setattr(operator, "_SETTINGS", Settings(operator.NAMESPACE, "agent:next"))
    world.operator.restart()


def with_the_first_agent_image(monkeypatch, **fields):
    """Every pod that has it comes to this."""

    def run_agent(world, host, process):
        if process.spec["initContainers"][-1]["image"] == operator.AGENT_IMAGE:
            world.edit_pod(host, process, **fields)
        else:
            plain(world, host, process)

    plain = agent.run
    monkeypatch.setattr(agent, "run", run_agent)


def started(loader, driver=None, **fields):
    world, hosts = fleet(2, KERNELS[:1])
    for host in hosts if driver else ():
        world.relabel(host, {NAMES.kmm_version: "a"})
    world.set_spec(wanted := spec("1", loader, **driver or {}) | fields)
    assert run(world, SETTLING_SECONDS) == READY
    return world, hosts, wanted


def assert_undisturbed(world, hosts):
    world.run(900, until=lambda: any(NAMES.ready not in host.node.labels or host.node.taints for host in hosts))
    assert [(host.unloads, NAMES.ready in host.node.labels, host.node.taints) for host in hosts] == [(0, True, ())] * 2
    assert run(world) == READY


WAYS = pytest.mark.parametrize(
    ("loader", "driver", "fields"),
    [
        ("DaemonSet", None, {}),
        ("KMM", None, {}),
        ("KMM", MANUAL, {}),
        ("KMM", None, {"operandsManagedBy": "KMM"}),
        ("KMM", MANUAL, {"operandsManagedBy": "KMM"}),
    ],
)


@WAYS
def test_an_edit_to_require_devices_reloads_nothing(loader, driver, fields):
    world, hosts, wanted = started(loader, driver, **fields)
    world.set_spec(wanted | {"kernelModule": wanted["kernelModule"] | {"requireDevices": False}})
    assert_undisturbed(world, hosts)


@WAYS
def test_an_upgrade_of_the_operator_reloads_nothing(loader, driver, fields, monkeypatch):
    world, hosts, _ = started(loader, driver, **fields)
    upgrade_the_operator(world, monkeypatch)
    assert_undisturbed(world, hosts)


@WAYS
@pytest.mark.parametrize("next_kernel", KERNELS)
def test_a_node_is_proved_again_after_a_reboot(loader, driver, fields, next_kernel):
    world, hosts, _ = started(loader, driver, **fields)
    kernel.reboot(world, hosts[0], next_kernel)
    assert run(world) == READY and hosts[0].image().endswith(next_kernel)
    reports = [each.pod.report for each in hosts[0].processes.values() if each.pod.role in ("loader", "proof")]
    assert [(report.boot, report.reason) for report in reports] == [(hosts[0].node.boot, "Succeeded")]


@WAYS
def test_keep_drivers_leaves_no_pod_and_no_label_of_the_proof(loader, driver, fields):
    world, hosts, _ = started(loader, driver, **fields)
    world.annotate("p", labels.KEEP_DRIVERS, "true")
    world.delete_policy()
    run(world)
    assert not world.policies and tags(hosts) == ["1", "1"] and not world.objects[kinds.DAEMON_SET]
    assert not any(host.processes or NAMES.proof in host.node.labels for host in hosts)


@on_both_loaders
def test_a_check_that_cannot_pull_the_agent_gets_the_mended_image(loader, monkeypatch):
    with_the_first_agent_image(monkeypatch, waiting=Problem("ImagePullFailed", "Image agent cannot be pulled."))
    world, _ = fleet(2, KERNELS[:1])
    world.set_spec(spec("1", loader))
    assert run(world)["Stalled"] == "ImageCheckFailed"
    upgrade_the_operator(world, monkeypatch)
    assert run(world) == READY


@on_both_loaders
def test_an_agent_that_crashes_with_no_report_gets_the_mended_image(loader, monkeypatch):
    world, hosts = settled(spec("1", loader), size=1)
    with_the_first_agent_image(monkeypatch, report=Report("", UNREADABLE, "exec format error"), agent_done=False)
    kernel.reboot(world, hosts[0])
    run_until(world, lambda: world.operator.conditions()["Ready"] == UNREADABLE)
    upgrade_the_operator(world, monkeypatch)
    assert run(world) == READY


def test_a_check_that_keeps_failing_is_run_ever_less_often():
    world, (host,) = fleet(1)
    world.set_spec(spec("misbuilt"))
    born = set()
    world.run(1800, until=lambda: born.update(each.pod.created for each in host.processes.values()))
    pauses = [later - earlier for earlier, later in pairwise(sorted(born))]
    assert pauses == sorted(pauses) and pauses[0] < 40 and 300 <= pauses[-1] < 310


def test_an_unload_by_kmm_that_cannot_pull_its_image_is_named_at_once(monkeypatch):
    world, _ = settled(spec("1", "KMM"), size=1)
    gone = Problem("ImagePullFailed", "Image r/driver:1 cannot be pulled.")
    monkeypatch.setattr(
        world.kmm, "_run_worker", lambda host, name, worker, entry: world.edit_pod(host, worker, waiting=gone) or entry
    )
    world.set_spec(spec("2", "KMM"))
    assert run(world, 60)["Stalled"] == "ImagePullFailed"


def test_first_loads_by_kmm_that_await_their_proof_take_turns_for_an_edit(monkeypatch):
    """KMM has loaded on each kernel's canary, so each may be in use, and must be drained."""
    world, hosts = fleet(2)
    with monkeypatch.context() as slow:
        slow.setitem(agent._ACTIONS, "prove", lambda *request: (kernel.NEVER, None))
        world.set_spec(spec("1", "KMM", upgradePolicy={"maxUnavailable": 2}))
        run(world, 60)
    assert tags(hosts) == ["1", "1"]
    world.set_spec(spec("2", "KMM"))
    assert run(world, 900) == READY and tags(hosts) == ["2", "2"]
