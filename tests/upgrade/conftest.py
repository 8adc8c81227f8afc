from contextlib import closing

import pytest

from hack.lab import crds
from hack.lab.proxy import Proxy
from hack.lab.released import Release, ReleasedLab
from tests.conftest import describe
from tests.upgrade.swap import Swap


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def swap(release):
    with ReleasedLab(release, crds.kmm()) as lab, closing(Proxy(lab)) as proxy:
        lab.start_kmm()
        try:
            yield Swap(lab, proxy)
        finally:
            # Shown only if the upgrade itself fails.
            for operator in lab.operators:
                print(*operator.log.read_text().splitlines()[-10:], sep="\n")


@pytest.fixture
def scenario(request, swap, name):
    failures = request.session.testsfailed
    yield swap.scenarios[name]
    if request.session.testsfailed > failures:
        describe(swap.scenarios[name].fleet)
