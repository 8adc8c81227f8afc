"""What is brought up to date from one pass to the next is what a look at every node would give."""

from random import Random

import pytest

from controller.snapshot.changes import replaced
from controller.snapshot.memo import Memo
from controller.snapshot.node import Node
from controller.snapshot.snapshot import Settings, Snapshot

A, B = object(), object()


@pytest.mark.parametrize(
    ("after", "keys"),
    [
        ({"a": A, "b": B}, ""),
        ({"b": B, "a": A}, ""),
        ({"a": B, "b": B}, "a"),
        ({"a": A}, "b"),
        ({"a": A, "b": B, "c": A}, "c"),
        ({"a": A, "c": B}, "bc"),
        ({}, "ab"),
    ],
)
def test_keys_that_come_go_or_have_another_object(after, keys):
    assert replaced({"a": A, "b": B}, after) == set(keys)


def snapshot_of(nodes, earlier=None):
    return Snapshot(Settings("ns", "agent"), nodes=dict(nodes), memo=Memo(earlier and earlier.memo))


def has_label(node, key):
    return key in node.labels


@pytest.mark.parametrize("seed", range(20))
def test_a_selection_follows_the_nodes_also_through_passes_that_do_not_ask_for_it(seed):
    random, nodes, snapshot = Random(seed), {}, None
    for _ in range(60):
        for name in random.sample("abcdefgh", random.randrange(3)):
            nodes[name] = Node(name, "6.1", "boot", dict.fromkeys(random.sample("xy", random.randrange(3)), ""))
        nodes.pop(random.choice("abcdefghijklmnop"), None)
        snapshot = snapshot_of(nodes, snapshot)
        for key in random.sample("xy", random.randrange(3)):
            expected = [node for _, node in sorted(nodes.items()) if key in node.labels]
            assert snapshot.nodes_where(has_label, key) == expected


def test_a_node_that_is_the_same_and_did_not_pass_is_not_tested_again():
    nodes, tested = {name: Node(name, "6.1", "boot", {}) for name in "abc"}, []
    first = snapshot_of(nodes)
    first.nodes_where(tested.append)
    changed = nodes["b"]._replace(cordoned=True)
    tested.clear()
    assert snapshot_of(nodes | {"b": changed}, first).nodes_where(tested.append, also="c") == [nodes["c"]]
    assert tested == [changed]
