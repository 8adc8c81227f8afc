import pytest

from tests.kernel.real_node import start_cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One real node for every test that needs one, since it is slow to start."""
    with start_cluster(tmp_path_factory.mktemp("node")) as cluster:
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report
