"""The operator meets what a later release has stored. It is simulated by editing the CRD and the revisions."""

import threading
from contextlib import contextmanager

from api import crd, kinds
from controller.kube.cache import Cache
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from tests.fleet import image


def assert_held(fleet, unknown):
    assert unknown in fleet.wait_reason("Stalled", "NewerRelease")["message"]
    (machine,) = fleet.machines
    before = fleet.node(machine)["metadata"], fleet.objects(kinds.REVISION), fleet.objects(kinds.DAEMON_SET)
    fleet.edit({"image": image("v2")})
    fleet.delete()
    fleet.settle()
    assert (fleet.node(machine)["metadata"], fleet.objects(kinds.REVISION), fleet.objects(kinds.DAEMON_SET)) == before
    assert fleet.journals() == [["load v1"]] and fleet.condition("Stalled")["reason"] == "NewerRelease"


@contextmanager
def a_newer_field(fleet):
    newer = crd.definition()
    spec = newer["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    spec["properties"]["kernelModule"]["properties"]["novelty"] = {"type": "string"}
    fleet.lab.install([newer])
    try:
        patch = {"spec": {"kernelModule": {"novelty": "a"}}}
        fleet.wait(lambda: fleet.client.patch(f"{fleet.path}?fieldValidation=Strict", patch))
        yield
        fleet.edit({"novelty": None})
    finally:
        fleet.lab.install([crd.definition()])


def test_a_policy_with_a_newer_field_keeps_its_nodes_even_when_deleted(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    with a_newer_field(fleet):
        assert_held(fleet, "kernelModule.novelty")
    fleet.wait_gone()
    fleet.wait_images(None)


def test_a_watch_that_is_open_when_the_crd_changes_loses_no_new_field(idle_lab, fleets):
    fleet, seen, stop = fleets(idle_lab), [], threading.Event()
    cache = Cache(fleet.client, kinds.POLICY, lambda obj: seen.append(obj["spec"].get("kernelModule")))
    cache.rereads = True
    threading.Thread(target=cache.run, args=(60, stop), daemon=True).start()
    fleet.wait(cache.answered.is_set)
    fleet.apply({})
    fleet.wait(lambda: seen)
    try:
        with a_newer_field(fleet):
            fleet.wait(lambda: "novelty" in seen[-1])
            assert all("novelty" in each for each in seen[1:])
    finally:
        stop.set()


def test_a_newer_revision_is_kept_and_so_are_the_policys_nodes(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    (ours,) = fleet.objects(kinds.REVISION)
    metadata = {key: ours["metadata"][key] for key in ("namespace", "labels", "annotations")}
    newer = manifest(kinds.REVISION, f"{fleet.name}-newer", revision=2, data=ours["data"] | {"format": 2})
    newer["metadata"] |= metadata
    fleet.create(newer)
    assert_held(fleet, "format 2")
    fleet.client.delete(path_of(newer))
    fleet.wait_gone()
    fleet.wait_images(None)
