"""Only good news counts: signs of life, and devices on offer. Default settings, unless a test names one."""

import pytest

from controller.kube.client import ApiError
from controller.snapshot.heartbeats import Heartbeat, after_failing, after_reading
from tests.simulation import events, kernel, operator
from tests.simulation.cases import NAMES, fleet, phases, run, run_until, settled, spec, tags
from tests.simulation.host import KERNELS, LEASE_SECONDS

READY = {"Ready": "Ready"}
both_loaders = pytest.mark.parametrize("loader", ["KMM", "DaemonSet"])


def soaking_canary(loader="DaemonSet"):
    world, hosts = settled(spec("1", loader), 3, kernels=KERNELS[:1])
    world.set_spec(spec("2", loader))
    run_until(world, lambda: "Soaking" in phases(hosts))
    return world, hosts, hosts[phases(hosts).index("Soaking")]


def stalled_by(world):
    (stalled,) = [each for each in world.operator.status()["conditions"] if each["type"] == "Stalled"]
    return stalled["reason"], stalled["message"]


def keep_passing(world, seconds):
    """This world has a pass when a live node's Lease changes, and these never seem to."""
    for _ in range(seconds // 30):
        world.changed = True
        run(world, 30)


def offer(world, host, count, resource="gpu.intel.com/xe"):
    world.edit_node(host, allocatable=tuple((dict(host.node.allocatable) | {resource: str(count)}).items()))
    # Or its kubelet would put that right.
    host.stirred = False


@pytest.mark.parametrize(
    ("readings", "alive_after"),
    [([], 0), ([(10, 100)], 0), ([(10, 110)], 5), ([(10, 100), (20, 110)], 10), ([(10, 110), (20, 110)], 5)],
)
def test_a_renewal_shows_life_only_after_the_last_reading_that_lacked_it(readings, alive_after):
    beat = after_reading(None, 100, 5)
    for at, renewal in readings:
        beat = after_reading(beat, renewal, at)
    assert beat.alive_after == alive_after


@pytest.mark.parametrize(
    ("renewals", "counted"),
    [([130, 140], [False, True]), ([110, 150, 160], [True, False, True]), ([130, 160, 190], [False, True, True])],
)
def test_the_first_renewal_after_a_missed_one_shows_nothing_since_it_may_follow_a_reboot(renewals, counted):
    beat, seen = after_reading(None, 100, 100), []
    for renewal in renewals:
        beat = after_reading(beat, renewal, renewal)
        seen.append(beat.seen_at == renewal)
    assert seen == counted


@both_loaders
def test_a_canary_that_hangs_in_the_last_second_of_its_soak_lets_no_other_node_start(loader):
    world, hosts, canary = soaking_canary(loader)
    world.run(canary.node.state(NAMES).since + 59 - world.now)
    kernel.hang(world, canary)
    assert "Stalled" in run(world) and sum(host.unloads for host in hosts) == 1


def test_a_node_that_is_ready_and_silent_is_named_and_holds_its_place(monkeypatch):
    world, hosts, canary = soaking_canary()
    monkeypatch.setattr(operator, "after_reading", lambda before, renewal, at: after_reading(before, 1.0, at))
    keep_passing(world, 300)
    reason, message = stalled_by(world)
    assert reason == "NodeSilent" and canary.name in message and sorted(tags(hosts)) == ["1", "1", "2"]
    monkeypatch.undo()
    assert run(world) == READY


def test_a_lease_that_cannot_be_read_is_named_and_starts_no_node(monkeypatch):
    world, hosts = settled(spec("1"), 3, kernels=KERNELS[:1])
    monkeypatch.setattr(
        operator, "after_reading", lambda before, renewal, at: Heartbeat(at, at, 0.0, error="Forbidden")
    )
    world.set_spec(spec("2"))
    keep_passing(world, 300)
    reason, message = stalled_by(world)
    assert reason == "LeaseUnreadable" and "Forbidden" in message and tags(hosts) == ["1"] * 3


def test_a_reading_that_fails_for_a_passing_cause_is_named_only_after_a_minute(monkeypatch):
    world, _, canary = soaking_canary()
    run_until(world, lambda: canary.name in world.operator.heartbeats)
    away = ApiError(503, "etcd has no leader")
    monkeypatch.setattr(operator, "after_reading", lambda before, renewal, at: after_failing(before, away, at))
    keep_passing(world, 40)
    assert "Stalled" not in run(world, 1)
    keep_passing(world, 40)
    assert stalled_by(world)[0] == "LeaseUnreadable"


def test_at_rest_a_shortfall_is_named_and_only_the_loss_of_all_devices_ends_ready():
    world, hosts = settled(spec("1"), 2)
    offer(world, hosts[0], 1)
    assert run(world) == READY
    (problem,) = world.operator.status()["kernelModule"]["problems"]
    assert (problem["reason"], problem["nodes"]) == ("FewerDevices", [hosts[0].name])
    hosts[0].lacks_gpus = hosts[0].stirred = True
    world.oracle.troubled(hosts[0])
    assert run(world)["Ready"] == "DevicesMissing"


def test_devices_are_not_missed_once_the_policy_of_their_plugin_is_deleted():
    world, hosts = settled({"kernelModule": spec("1")["kernelModule"]}, 2, in_tree=("xe",))
    world.set_spec({"resourceRegistration": "dp"}, "plugin")
    assert run(world) == READY and all(host.offers_gpus() for host in hosts)
    world.delete_policy("plugin")
    assert run(world) == READY and not any(host.offers_gpus() for host in hosts)


@both_loaders
def test_nothing_is_lost_while_the_control_plane_is_away(loader):
    world, hosts, _ = soaking_canary(loader)
    events.lose_control_plane(world)
    assert run(world, 1000) == READY and [host.unloads for host in hosts] == [1] * 3


@both_loaders
def test_a_module_that_goes_in_the_last_second_of_a_soak_lets_no_other_node_start(loader):
    world, hosts, canary = soaking_canary(loader)
    run_until(world, lambda: canary.name in world.operator.heartbeats)
    run(world, canary.renewal(world.now) + LEASE_SECONDS - world.now - 1)
    assert phases([canary]) == ["Soaking"]
    build = canary.modules["xe"]
    kernel.lose(world, canary, "xe")
    assert not world.oracle.trials.is_proven(canary, build.content)
    assert run(world)["Stalled"] == "WrongModule"
    assert [host.unloads for host in hosts if host is not canary] == [0, 0]


def test_a_policy_with_no_driver_is_not_ready_while_a_node_is_down_in_its_change():
    world, hosts = settled({"resourceRegistration": "dp"}, 2, in_tree=("xe",))
    world.set_spec({"resourceRegistration": "dp", "logLevel": 3})
    run_until(world, lambda: phases(hosts) == ["Serving", "Soaking"])
    world.operator.restart()
    world.set_up(hosts[1], False)
    assert run(world, 5)["Ready"] == "NodeDown"


def test_a_first_canary_that_hangs_with_its_plugin_unready_is_lost_and_earns_no_second():
    world, hosts = fleet(3, KERNELS[:1])
    world.set_spec(spec("1"))
    run_until(world, lambda: "Soaking" in phases(hosts))
    events.blip_plugins(world)
    run(world, 1)
    kernel.hang(world, hosts[phases(hosts).index("Soaking")])
    assert run(world)["Stalled"] == "NodeLost"
    assert sorted(tags(hosts)) == ["", "", "1"]


def test_devices_that_are_still_listed_after_their_plugin_was_taken_away_are_not_missed(monkeypatch):
    world, (host,) = settled(spec("1", plugin="dra", upgradePolicy={"soak": "0s"}), 1)
    with monkeypatch.context() as lingering:
        lingering.setattr(host, "offers_gpus", lambda: "dra")
        lingering.setattr(world.oracle, "stopping", lambda *_: None)
        world.set_spec(spec("1", plugin=None, upgradePolicy={"soak": "0s"}))
        run(world, 30)
    world.changed = True
    assert run(world) == READY


def test_devices_are_missed_on_a_node_that_gives_up_its_driver_as_it_boots():
    world, hosts = settled(spec("1"), 2, kernels=KERNELS[:1])
    world.set_spec({"resourceRegistration": "dp"})
    for host in hosts:
        kernel.reboot(world, host, KERNELS[1])
    assert run(world)["Ready"] == "DevicesMissing"


def without_gpus(world, hosts):
    for host in hosts:
        host.lacks_gpus = host.stirred = True
        world.oracle.troubled(host)
    assert run(world) == {"Ready": "DevicesMissing"}


@pytest.mark.parametrize("edited", [spec("2"), spec("1") | {"logLevel": 3}, spec("1", plugin="dra")])
def test_an_edit_does_not_make_a_node_that_has_lost_its_devices_healthy(edited):
    world, hosts = settled(spec("1"), 2, kernels=KERNELS[:1])
    without_gpus(world, hosts)
    world.set_spec(edited)
    assert run(world, 3000) == {"Ready": "DevicesMissing"}
    assert world.operator.plans["p"].result.revision.on_trial
    for host in hosts:
        world.relabel(host, {NAMES.reload: "true"})
    assert run(world, 3000) == READY


def test_a_node_that_had_lost_its_devices_neither_fails_nor_holds_up_a_rollout():
    world, hosts = settled(spec("1"), 4, kernels=KERNELS[:1])
    without_gpus(world, hosts[:2])
    world.set_spec(spec("2"))
    assert run(world, 3000) == {"Ready": "DevicesMissing"} and tags(hosts) == ["2"] * 4
    assert not world.operator.plans["p"].result.revision.on_trial


def test_the_devices_of_a_plugin_that_an_edit_removes_are_not_missed_though_another_operand_stays():
    exporter = {"name": "exporter", "template": {"spec": {"containers": [{"name": "c", "image": "r/exporter:1"}]}}}
    world, _ = settled(spec("1") | {"operands": [exporter]}, 2, kernels=KERNELS[:1])
    world.set_spec(spec("1", plugin=None) | {"operands": [exporter]})
    assert run(world, 3000) == READY and not world.operator.plans["p"].result.revision.on_trial


def test_a_driver_is_not_blamed_for_devices_at_rest_that_its_policy_does_not_name():
    world, (host,) = settled(spec("1", plugin=None, moduleName="ice"), 1)
    host.stalled = True
    for count in (2, 0):
        offer(world, host, count, "example.com/other")
        assert run(world, 60) == READY
