"""What is read from a pod's status."""

import pytest

from controller.view.clock import format_time
from controller.view.pod import trim_pod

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
