from contextlib import ExitStack, closing, contextmanager

import pytest

from hack.lab import crds
from hack.lab.proxy import Proxy
from hack.lab.released import COMMITS, Release, ReleasedLab
from tests.conftest import describe
from tests.upgrade.swap import Swap


@pytest.fixture(scope="session")
def releases(tmp_path_factory):
    return {commit: Release(commit, tmp_path_factory.mktemp(commit)) for commit in COMMITS}


@pytest.fixture
def release(releases, commit):
    return releases[commit]


@contextmanager
def prepared(release):
    with ReleasedLab(release, crds.kmm()) as lab, closing(Proxy(lab)) as proxy:
        lab.start_kmm()
        yield Swap(lab, proxy)


@pytest.fixture(scope="session")
def swaps(request, releases):
    """A lab for each release that a selected test needs. All start now, so that one soaks while the other is tested."""
    wanted = {item.callspec.params["commit"] for item in request.session.items if "swaps" in item.fixturenames}
    with ExitStack() as stack:
        yield {commit: stack.enter_context(prepared(releases[commit])) for commit in sorted(wanted, reverse=True)}


@pytest.fixture
def swap(swaps, commit):
    swap = swaps[commit]
    if not swap.scenarios:
        try:
            swap.run()
        except Exception:
            for operator in swap.lab.operators:
                print(*operator.log.read_text().splitlines()[-10:], sep="\n")
            raise
    assert swap.is_done, "the upgrade itself has failed, in an earlier test"
    return swap


@pytest.fixture
def scenario(request, swap, name):
    failures = request.session.testsfailed
    yield swap.scenarios[name]
    if request.session.testsfailed > failures:
        describe(swap.scenarios[name].fleet)
