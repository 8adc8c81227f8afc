"""The ways in which nodes' pods are read, each of which must show the pod that was bound just before."""

import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from api import kinds, labels
from controller.kube.client import Client
from controller.snapshot import workload_reader
from controller.snapshot.workload_reader import WorkloadReader
from hack.lab.control_plane import ETCD
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.loop import Ticker
from hack.lab.proxy import Fault

NODES = [f"node-{number}" for number in range(20)]
MANY_PODS = 70


def way_of(request):
    query = parse_qs(urlsplit(request.path).query)
    if "resourceVersion" in query:
        return "from the cache"
    return "alone" if "fieldSelector" in query else "version" if query["limit"] == ["1"] else "all"


class Pods:
    """Pods on nodes that have no kubelet, so that nothing but the test writes to them."""

    def __init__(self, lab, proxy):
        self.client, self.proxy, self.paths = lab.client, proxy, []
        kubeconfig = lab.write_kubeconfig("reader", lab.token(NAMESPACE, labels.OPERATOR), proxy.url)
        self.reader = WorkloadReader(Client.from_kubeconfig(str(kubeconfig)), NAMESPACE)

    def add(self, *nodes):
        for node in nodes:
            name, spec = f"read-{len(self.paths)}", {"nodeName": node, "containers": [{"name": "c", "image": "job"}]}
            made = self.client.request("POST", kinds.POD.path("default"), {"metadata": {"name": name}, "spec": spec})
            self.paths.append(kinds.POD.path("default", name))
        return int(made["metadata"]["resourceVersion"])

    def stir(self, path=""):
        self.client.patch(path or self.paths[0], {"metadata": {"annotations": {"stirred": str(time.time_ns())}}})

    def read(self, nodes=NODES):
        """How many pods each node has, of those that have any; the errors; and the ways that were taken."""
        self.proxy.requests.clear()
        workloads, errors = self.reader.read(set(nodes))
        assert sorted([*workloads, *errors]) == sorted(nodes)
        counts = {node: len(found) for node, found in workloads.items() if found}
        return counts, errors, set(map(way_of, self.proxy.requests))


@pytest.fixture(scope="module")
def idle_lab():
    """One of its own, since the way depends on how many pods there are, and on whether they change."""
    with Lab() as lab:
        yield lab


@pytest.fixture
def pods(idle_lab, proxy):
    yield (pods := Pods(idle_lab, proxy))
    for path in pods.paths:
        idle_lab.client.delete(path, gracePeriodSeconds=0)


@pytest.fixture
def busy_cluster(pods):
    """Its pods keep changing, by which the API server's cache catches up on any etcd."""
    pods.add(*["elsewhere"] * MANY_PODS)
    ticker = Ticker(pods.client, 0.05, pods.stir)
    ticker.start()
    yield
    ticker.stop()


def test_a_few_nodes_are_read_one_by_one(pods):
    pods.add(NODES[0], NODES[0], NODES[5])
    assert pods.read(NODES[:4]) == ({NODES[0]: 2}, {}, {"alone"})


def test_a_node_with_many_pods_takes_one_request(pods, proxy):
    pods.add(*NODES[:1] * MANY_PODS)
    assert pods.read(NODES[:1]) == ({NODES[0]: MANY_PODS}, {}, {"alone"})
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(("fault", "further"), [(None, set()), (Fault(500), {"alone"})], ids=["served", "refused"])
def test_a_cluster_with_few_pods_is_listed_at_once(pods, proxy, fault, further):
    pods.add(NODES[0], NODES[-1], "elsewhere")
    proxy.rule = lambda request: fault if way_of(request) == "all" else None
    assert pods.read() == ({NODES[0]: 1, NODES[-1]: 1}, {}, {"version", "all", *further})


def test_a_reading_costs_nothing_for_the_pods_of_other_nodes(pods, proxy, busy_cluster):
    bound = pods.add(NODES[3])
    assert pods.read() == ({NODES[3]: 1}, {}, {"version", "from the cache"})
    for request in proxy.requests[1:]:
        query = parse_qs(urlsplit(request.path).query)
        assert int(query["resourceVersion"][0]) >= bound
        assert query["resourceVersionMatch"] == ["NotOlderThan"]


def test_a_node_that_cannot_be_read_holds_up_no_other(pods, proxy, busy_cluster):
    pods.add(NODES[3], NODES[7])
    proxy.rule = lambda request: Fault(500) if f"nodeName%3D{NODES[7]}" in request.path else None
    assert pods.read() == ({NODES[3]: 1}, {NODES[7]: "injected 500"}, {"version", "from the cache", "alone"})


@pytest.mark.skipif(bool(ETCD), reason="the cache lags only on conda-forge's etcd")
def test_a_cache_that_cannot_catch_up_is_not_believed_and_is_tried_ever_more_rarely(pods, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0)
    monkeypatch.setattr(workload_reader, "time", clock)
    pods.add(*["elsewhere"] * MANY_PODS, NODES[3])
    pods.stir(kinds.SERVICE_ACCOUNT.path("default", "default"))
    assert pods.read() == ({NODES[3]: 1}, {}, {"version", "from the cache", "all"})
    pods.add(NODES[4])
    assert pods.read() == ({NODES[3]: 1, NODES[4]: 1}, {}, {"version", "all"})
    assert pods.read(NODES[:10]) == ({NODES[3]: 1, NODES[4]: 1}, {}, {"version", "alone"})
    pods.stir(kinds.SERVICE_ACCOUNT.path("default", "default"))
    for clock.now, is_tried in ((11, False), (19, True), (41, False), (57, True)):
        assert ("from the cache" in pods.read()[2]) is is_tried
