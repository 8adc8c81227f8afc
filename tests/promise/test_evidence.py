"""Only good news counts: a node that is silent, or that offers no devices, does not serve."""

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.devices import DRA_DEVICES, RESOURCE
from tests.promise.harsh_fleet import UNTOUCHED

NIC = "example.com/nic"


def offered(fleet, resource):
    return [fleet.node(node)["status"]["allocatable"].get(resource, "0") for node in fleet.machines]


def assert_devices_missing(fleet, *nodes):
    ready = fleet.condition("Ready")
    assert (ready["status"], ready["reason"]) == ("False", "DevicesMissing")
    assert any(node.name in ready["message"] for node in nodes), ready["message"]


def test_a_first_driver_that_hangs_each_node_within_its_soak_takes_one(fleet):
    fleet.add(4)
    fleet.flaw("v1", "hang", 25)
    fleet.install("v1")
    fleet.play_out("NodeLost", harm=lambda: len(fleet.dead()) > 1)
    assert len(fleet.dead()) == 1 and fleet.reached("v1") == fleet.dead()
    fleet.assert_stalled("NodeLost", *fleet.dead())


def test_a_fleet_whose_devices_all_go_is_not_ready_until_they_return(fleet):
    nodes = fleet.start(2, resourceRegistration="dp")
    fleet.set_machines(nodes, gpus_gone=True)
    fleet.wait(lambda: offered(fleet, RESOURCE) == ["0", "0"], "the devices to go")
    fleet.play_out("DevicesMissing")
    assert (fleet.journals(), fleet.ever_tainted()) == ([UNTOUCHED] * 2, set())
    assert_devices_missing(fleet, *nodes)

    fleet.upgrade("v2")
    fleet.wait_images("v2", "v2")
    fleet.wait(lambda: not fleet.condition("Reconciling"), "the rollout to end")
    assert_devices_missing(fleet, *nodes)

    fleet.set_machines(nodes, gpus_gone=False)
    fleet.wait_ready()


def test_a_device_that_is_tainted_in_its_slice_is_not_on_offer(fleet):
    _, node = fleet.add_with_slices(2)
    fleet.apply({}, resourceRegistration="dra")
    fleet.wait_ready()
    path, taints = kinds.RESOURCE_SLICE.path(name=node.name), [{"key": "example.com/ecc", "effect": "NoSchedule"}]
    stored = fleet.client.patch(path, {"spec": {"devices": [each | {"taints": taints} for each in DRA_DEVICES]}})
    assert all(each.get("taints") for each in stored["spec"]["devices"])
    fleet.play_out("DevicesMissing")
    assert (fleet.journals(), fleet.ever_tainted()) == ([UNTOUCHED] * 2, set())
    assert_devices_missing(fleet, node)

    fleet.client.patch(path, {"spec": {"devices": DRA_DEVICES}})
    fleet.wait_ready()


def test_someone_elses_plugin_that_never_returns_stops_the_upgrade_at_its_canary(fleet):
    canary, other = fleet.start(2, operands=[{"name": "theirs", "resources": [NIC]}])
    container = {"name": "main", "image": "their-plugin", "env": [{"name": "OFFERS", "value": NIC}]}
    pod = {"nodeSelector": {fleet.names.ready: "true"}, "containers": [container]}
    selected = {"of": fleet.pool}
    spec = {"selector": {"matchLabels": selected}, "template": {"metadata": {"labels": selected}, "spec": pod}}
    fleet.create(manifest(kinds.DAEMON_SET, f"{fleet.pool}-theirs", "default", spec=spec))
    fleet.wait(lambda: "0" not in offered(fleet, NIC), "their plugin")
    fleet.set_machines(fleet.machines, cannot_pull={"their-plugin"})

    fleet.upgrade("v2", loadTimeout="15s")
    fleet.play_out("DevicesMissing", harm=lambda: other.name in fleet.reached("v2"))
    assert (fleet.reached("v2"), offered(fleet, NIC)) == ([canary.name], ["0", "1k"])
    fleet.assert_stalled("DevicesMissing", canary.name)
