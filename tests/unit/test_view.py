"""Time, and what is read from a pod's status."""

import pytest

from controller.snapshot.clock import Clock, format_time
from controller.snapshot.pod import trim_pod

START = 1_000_000


@pytest.mark.parametrize(
    ("ready", "changed", "expected"),
    [(True, START + 5, None), (False, START + 90, START + 90), (False, START - 20, START + 60)],
    ids=["passes its probe", "has stopped passing", "has not been probed yet"],
)
def test_a_container_is_unready_only_once_a_probe_could_have_answered(ready, changed, expected):
    status = {
        "conditions": [{"type": "ContainersReady", "status": str(ready), "lastTransitionTime": format_time(changed)}],
        "containerStatuses": [
            {"name": "sleep", "ready": ready, "state": {"running": {"startedAt": format_time(START)}}}
        ],
    }
    metadata = {"name": "p", "uid": "u", "creationTimestamp": format_time(START - 20)}
    assert trim_pod({"metadata": metadata, "spec": {"nodeName": "n"}, "status": status}).unready_since == expected


@pytest.mark.parametrize(
    ("watching_since", "last_break", "seconds", "deadline"),
    [(0, 0, 600, 1600), (1500, 1500, 600, 2100), (0, 1300, 600, 1600), (0, 1590, 600, 1650), (0, 1010, 12, 1022)],
    ids=["no break", "a long break", "a short one", "a short one near the end", "a short timeout"],
)
def test_only_a_long_break_starts_a_timeout_again(watching_since, last_break, seconds, deadline):
    verdicts = [Clock(now, watching_since, last_break).overdue(1000, seconds) for now in (deadline - 1, deadline)]
    assert verdicts == [False, True]
