"""Since when a Node counts as up, which is when the time of its hooks starts to run again."""

from controller.snapshot.node import trim_node


def node(uid, ready, changed):
    condition = {"type": "Ready", "status": ready, "lastTransitionTime": changed}
    status = {"conditions": [condition], "nodeInfo": {"kernelVersion": "6.8.0"}}
    return trim_node({"metadata": {"name": "n", "uid": uid, "resourceVersion": "1"}, "status": status})


def test_a_node_that_was_up_before_the_operator_started_is_up_since_its_kubelet_said_so():
    assert node("early", "True", "2020-01-01T00:00:00Z").up_since == 1577836800


def test_a_kubelets_clock_that_is_ahead_gives_way_to_when_the_node_was_first_seen_up():
    before = node("before", "False", "2020-01-01T00:00:00Z").down_since
    ahead = node("ahead", "True", "2999-01-01T00:00:00Z").up_since
    after = node("after", "False", "2020-01-01T00:00:00Z").down_since
    assert before <= ahead <= after
    assert node("ahead", "True", "2999-01-01T00:00:00Z").up_since == ahead


def test_a_node_that_is_down_is_not_up_since_any_time():
    assert node("down", "Unknown", "2020-01-01T00:00:00Z").up_since == 0
