"""A cluster with nothing else installed, where other projects then come and go under a running operator."""

import pytest

from api import kinds
from hack.lab import crds
from hack.lab.lab import Lab
from tests.fleet import Fleet


@pytest.fixture(scope="module")
def bare_lab():
    with Lab() as lab:
        lab.start_operator()
        yield lab


@pytest.fixture
def bare(bare_lab, fleets):
    yield fleets(bare_lab)
    assert bare_lab.operators[0].child.poll() is None


def loaders(fleet):
    return [machine.loaded.get("xe", ("",))[0] for machine in fleet.machines]


def test_kmm_arrives_and_leaves_with_no_restart(bare, fleets):
    lab, insisting = bare.lab, fleets(bare.lab, "KMM")
    bare.start(2)
    assert bare.status()["kernelModule"]["loader"] == "DaemonSet"
    insisting.add()
    insisting.apply({})
    insisting.wait_status(errors=["KMM is not installed in the cluster."], kmmStatus="0/1")
    assert insisting.condition("Ready")["message"] == "KMM is not installed in the cluster."

    lab.install(crds.kmm())
    insisting.wait_reason("Ready", "KMMNotWorking")
    bare.wait(lambda: "has not taken up the Module" in bare.status()["errors"][0])
    assert bare.module() and (loaders(bare), bare.most_tainted) == (["agent"] * 2, 0)

    lab.start_kmm()
    bare.wait(lambda: loaders(bare) == ["KMM"] * 2 and bare.wait_ready())
    insisting.wait_ready()
    assert bare.most_tainted == 1

    lab.remove([crds.definition(kinds.MODULE)])
    lab.stop_kmm()
    lab.remove(crds.kmm())
    bare.wait(lambda: loaders(bare) == ["agent"] * 2 and bare.wait_ready())
    insisting.wait_status(errors=["KMM is not installed in the cluster."], kmmStatus="0/1")


def test_a_kmm_that_is_absent_or_too_old_leaves_the_plugin_to_us(bare):
    bare.add()
    bare.apply(resourceRegistration="dra", operandsManagedBy="KMM")
    assert "KMM is not installed" in bare.wait_ready()["errors"][0]
    bare.lab.install(crds.kmm(release=True))
    bare.wait(lambda: "too old" in bare.status()["errors"][0])
    assert bare.wait_ready()["draStatus"] == "1/1" and not bare.module()
    bare.lab.remove(crds.kmm(release=True))


def test_integrations_are_reported_while_absent_and_used_once_they_arrive(bare):
    kueue = {"equalResources": [{"name": "all", "localQueues": []}]}
    wanted = {"useNFDLabeling": True, "prometheusIntegration": True, "enableKueue": True, "kueue": kueue}
    virtualization = {
        "permitInKubeVirt": True,
        "passthrough": [{"resourceName": "a.b/c", "physicalFunction": "8086:4940"}],
    }
    bare.apply(resourceRegistration="dp", resourceMonitoring=True, virtualization=virtualization, **wanted)
    errors = bare.wait(lambda: bare.status()["errors"])
    assert [error.split()[0] for error in errors] == [
        "useNFDLabeling",
        "prometheusIntegration",
        "enableKueue",
        "permitInKubeVirt",
    ]
    bare.lab.install([crds.definition(kind) for kind in crds.INTEGRATIONS if kind != kinds.KUBEVIRT])
    bare.wait(lambda: bare.status()["errors"] == errors[3:])
    assert bare.get(kinds.NFD_RULE, "intel-gpu-devices") and bare.get(kinds.CLUSTER_QUEUE, "all")


def test_a_cluster_with_no_dra_says_so():
    with Lab(api_flags=("--runtime-config=resource.k8s.io/v1=false",)) as lab:
        lab.start_operator()
        fleet = Fleet(lab)
        fleet.apply(resourceRegistration="dra")
        assert "Dynamic Resource Allocation" in fleet.wait_status(draStatus="N/A")["errors"][0]
