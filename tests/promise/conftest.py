import pytest

from hack.lab import crds
from hack.lab.harsh import HarshLab
from tests.promise.harsh_fleet import HarshFleet


@pytest.fixture(scope="session")
def shared_lab():
    with HarshLab(crds.kmm()) as lab:
        lab.start_kmm()
        yield lab


@pytest.fixture
def fleet(lab, fleets, loader):
    return fleets(lab, loader, kind=HarshFleet)


@pytest.fixture
def daemon_set_fleet(lab, fleets):
    return fleets(lab, "DaemonSet", kind=HarshFleet)
