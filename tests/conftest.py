import json

import pytest

from api import kinds
from hack.lab import crds
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.process import wait_for
from hack.lab.proxy import Proxy
from hack.lab.released import ReleasedOperator
from tests.fleet import Fleet, metric_families

REFUSALS = "kmod_operator_guard_refusals"
# By process, the refusals that have failed a test already, and so fail no later one.
_blamed = {}


@pytest.fixture(scope="session")
def shared_lab():
    with Lab([*crds.kmm(), *map(crds.definition, crds.INTEGRATIONS)]) as lab:
        lab.start_kmm()
        yield lab


def running(lab):
    return [operator for operator in lab.operators if operator.child.poll() is None]


def check_guard(lab):
    """The guard refuses only what the planner should never have asked for, so a refusal fails the test."""
    for operator in running(lab):
        families = wait_for(lambda operator=operator: metric_families(operator), "the operator's metrics")
        counter = next((family for family in families if family.name == REFUSALS), None)
        if counter is None:
            assert isinstance(operator, ReleasedOperator), f"the operator has no metric {REFUSALS}_total"
            continue
        before = _blamed.get(operator.child, 0)
        _blamed[operator.child] = count = sum(each.value for each in counter.samples if each.name.endswith("_total"))
        assert count == before, [line for line in operator.log.read_text().splitlines() if "guard" in line.lower()]


@pytest.fixture(autouse=True)
def no_guard_refusals():
    yield
    for lab in Lab.live:
        check_guard(lab)


def stop_operators(lab):
    try:
        check_guard(lab)
    finally:
        while lab.operators:
            lab.operators.pop().stop()


@pytest.fixture
def lab(shared_lab):
    """With KMM, every integration's CRDs, and the operator."""
    if not running(shared_lab):
        stop_operators(shared_lab)
        shared_lab.start_operator()
    return shared_lab


@pytest.fixture
def idle_lab(shared_lab):
    """The same with no operator, for a test that starts its own."""
    stop_operators(shared_lab)
    yield shared_lab
    stop_operators(shared_lab)


@pytest.fixture
def proxy(idle_lab):
    proxy = Proxy(idle_lab)
    yield proxy
    stop_operators(idle_lab)
    proxy.close()


def describe(fleet):
    print("STATUS", json.dumps((fleet.client.get(fleet.path) or {}).get("status")))
    for machine in fleet.machines[:8]:
        metadata = (fleet.client.get(kinds.NODE.path(name=machine.name)) or {}).get("metadata", {})
        marks = {key: value for key, value in metadata.get("labels", {}).items() if "kmm" in key or "kmod" in key}
        print(machine.name, machine.journal, metadata.get("annotations"), marks)
    print(fleet.lab.kubectl("get", "pods", "-n", NAMESPACE, "-o", "wide").stdout)
    for operator in fleet.lab.operators:
        print(*operator.log.read_text().splitlines()[-6:], sep="\n")


def drain(findings):
    """So that one test's fault fails no later test."""
    return [findings.pop() for _ in findings.copy()]


@pytest.fixture
def fleets(request):
    """Makes fleets. Afterwards it checks what must hold in every test, and that each policy can be deleted."""
    made, failures = [], request.session.testsfailed

    def make(lab, *arguments, kind=Fleet, **options):
        made.append(kind(lab, *arguments, **options))
        return made[-1]

    yield make
    if not made:
        return
    lab = made[0].lab
    violations = drain(lab.kubelet.violations)
    for fleet in made:
        if request.session.testsfailed > failures:
            describe(fleet)
        fleet.close()
    if not running(lab):
        lab.start_operator()
    for fleet in made:
        fleet.wait_gone()
    assert violations == []
    assert drain(lab.kubelet.errors) + drain(getattr(lab.kmm, "errors", [])) == []
    assert [
        line for operator in lab.operators for line in operator.log.read_text().splitlines() if '"trace"' in line
    ] == []


@pytest.fixture(params=["DaemonSet", "KMM"])
def loader(request):
    return request.param


@pytest.fixture
def fleet(lab, fleets, loader):
    return fleets(lab, loader)


@pytest.fixture
def daemon_set_fleet(lab, fleets):
    return fleets(lab, "DaemonSet")
