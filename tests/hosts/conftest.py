from tests.kernel.conftest import pytest_runtest_makereport  # noqa: F401 (a skip is a failure here too)
