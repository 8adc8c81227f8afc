import pytest

from api import kinds
from controller.snapshot.snapshot import Settings, Snapshot
from controller.virtualization import kubevirt

WANTED, IDS = {"8086:4940": "intel.com/qat"}, {"8086:4940": "8086:4941"}
OURS = {"pciVendorSelector": "8086:4941", "resourceName": "intel.com/qat"}
GATE = {"developerConfiguration": {"featureGates": ["HostDevices"]}}


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    result = {**(target or {}), **{key: merged((target or {}).get(key), value) for key, value in patch.items()}}
    return {key: value for key, value in result.items() if value is not None}


def edited(obj, wanted, ids, kind=kinds.KUBEVIRT):
    def patch():
        return kubevirt.patch(kubevirt.find(Snapshot(Settings("", ""), objects={kind: {"k": obj}})), wanted, ids)

    obj = merged(obj, patch() or {})
    assert patch() is None
    return obj


def installation(configuration):
    return {"metadata": {"resourceVersion": "1", "annotations": {}}, "spec": {"configuration": configuration}}


@pytest.mark.parametrize(
    "before",
    [
        {"developerConfiguration": {}},
        GATE,
        GATE | {"permittedHostDevices": {"usb": [{"resourceName": "a/b"}]}},
        GATE | {"permittedHostDevices": {"pciHostDevices": [OURS]}},
    ],
    ids=["empty", "their gate", "their usb", "their identical entry"],
)
def test_removal_takes_only_what_we_added(before):
    added = edited(installation(before), WANTED, IDS)
    assert added["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"] == [OURS]
    assert added["spec"]["configuration"].items() >= GATE.items()
    assert edited(added, {}, {}) == installation(before)


def test_an_entry_waits_for_bound_functions_and_survives_their_absence():
    assert edited(installation({}), WANTED, {}) == installation({})
    added = edited(installation({}), WANTED, IDS)
    assert edited(added, WANTED, {}) == added
    renamed = edited(added, {"8086:4940": "a.b/c"}, {})
    assert renamed["spec"]["configuration"]["permittedHostDevices"]["pciHostDevices"] == [
        OURS | {"resourceName": "a.b/c"}
    ]


def test_hyperconverged_v1_has_its_own_path():
    spec = edited({"metadata": {"resourceVersion": "1"}, "spec": {}}, WANTED, IDS, kinds.HYPERCONVERGED)["spec"]
    entry = {"pciDeviceSelector": "8086:4941", "resourceName": "intel.com/qat"}
    assert spec == {"virtualization": {"permittedHostDevices": {"pciHostDevices": [entry]}}}
