"""Build Jobs, DKMS and upcoming kernels, with simulated containers. tests/build runs the real ones."""

import json

import pytest

from api import kinds, labels
from controller.images import builds
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from tests.fleet import FLATCAR, LONG_SOAK, RHEL, UBUNTU, cli, image

NEXT = "6.8.0-60-generic"
SIGN = {"keySecret": {"name": "key"}, "certSecret": {"name": "cert"}, "filesToSign": ["/opt/*.ko"]}
PUSH = {"pushSecret": {"name": "push"}}


@pytest.fixture
def own(lab, fleets):
    return fleets(lab, "DaemonSet")


def built(fleet, word="", **more):
    """A driver whose images are absent, and whose builds have that fate."""
    fleet.client.apply(manifest(kinds.CONFIG_MAP, fleet.pool, NAMESPACE, data={"dockerfile": "FROM x"}), "test")
    mapping = {"regexp": ".", "build": {"dockerfileConfigMap": {"name": fleet.pool}}, **more}
    return {"image": name(fleet, word, "${KERNEL_FULL_VERSION}"), "kernelMappings": [mapping]}


def name(fleet, word="", kernel=UBUNTU):
    return image(f"missing{word}-{fleet.pool}-{kernel}")


def running_jobs(fleet):
    return [job for job in fleet.objects(kinds.JOB) if not job["status"].get("conditions")]


def upcoming(fleet, reason):
    return fleet.wait_reason("UpcomingKernelsReady", reason)


def test_each_kernel_is_built_once_a_few_at_a_time_and_all_before_any_drain(own):
    kernels = (RHEL, FLATCAR, UBUNTU)
    for kernel in kernels:
        own.add(2, kernel)
    own.apply({})
    own.wait_ready()
    own.edit(built(own, "slow"))
    # The Jobs that only ask the registry come and go, so their number proves nothing. A slow build stays.
    own.wait(lambda: sum(own.kubelet.builds.built[name(own, "slow", each)] for each in kernels) >= builds.AT_ONCE)
    assert own.problem("BuildPending")
    own.settle()
    assert len(running_jobs(own)) == builds.AT_ONCE
    for kernel in kernels[:2]:
        own.kubelet.push(name(own, "slow", kernel))
    own.wait(lambda: own.kubelet.builds.built[name(own, "slow")])
    own.settle()
    assert own.most_tainted == 0
    own.kubelet.push(name(own, "slow"))
    own.wait_ready()
    assert [own.kubelet.builds.asked[name(own, "slow", kernel)] for kernel in kernels] == [1, 1, 1]
    own.delete()
    own.wait_gone()
    own.assert_no_trace()


def test_a_failed_build_is_told_costs_no_driver_and_is_tried_again(own):
    (node,) = own.start(1)
    own.edit(built(own, "typo"))
    assert "a.c:1: error: typo" in own.problem("BuildFailed")["message"]
    assert "a.c:1: error: typo" in cli("explain", node.name, "--kubeconfig", own.lab.kubeconfig).stdout
    own.retry()
    own.wait(lambda: own.kubelet.builds.built[name(own, "typo")] > 1)
    assert (own.journals(), own.most_tainted) == ([["load v1"]], 0)
    own.kubelet.push(name(own, "typo"))
    own.retry()
    own.wait_ready()
    own.wait(lambda: len(own.objects(kinds.JOB)) == 1)


def test_a_build_that_hangs_is_stopped_and_costs_no_driver(own):
    own.start(1)
    own.edit(built(own, "slow"))
    own.wait(lambda: own.kubelet.builds.built[name(own, "slow")])
    (job,) = running_jobs(own)
    assert job["spec"]["activeDeadlineSeconds"] == 2 * 3600
    # In place of waiting for that long.
    own.client.patch(kinds.JOB.path(NAMESPACE, job["metadata"]["name"]), {"spec": {"activeDeadlineSeconds": 1}})
    assert "was stopped after 120 minutes" in own.problem("BuildFailed")["message"]
    assert (own.journals(), own.most_tainted) == ([["load v1"]], 0)


def test_an_image_that_nodes_can_pull_is_used_though_the_registry_cannot_be_asked(own):
    own.add(1)
    own.apply(built(own, "locked"))
    assert "401" in own.problem("RegistryDenied")["message"]
    own.kubelet.push(name(own, "locked"))
    assert "RegistryDenied" in [warning["reason"] for warning in own.wait_ready()["warnings"]]


def test_a_new_dockerfile_or_a_rebuild_makes_a_new_job_and_reloads_nothing(own):
    own.start(1, built(own, sign=SIGN) | PUSH, pullSecret={"name": "pull"})
    (job,) = own.wait(lambda: len(jobs := own.objects(kinds.JOB)) == 1 and jobs)
    pod = job["spec"]["template"]["spec"]
    with_key = [each["name"] for each in pod["initContainers"] if "key" in [m["name"] for m in each["volumeMounts"]]]
    assert (with_key, pod["automountServiceAccountToken"]) == (["sign"], False)
    assert own.get(kinds.SERVICE_ACCOUNT, pod["serviceAccountName"]) and "privileged" not in json.dumps(pod)
    own.client.patch(kinds.CONFIG_MAP.path(NAMESPACE, own.pool), {"data": {"dockerfile": "FROM y"}})
    own.wait(lambda: own.kubelet.builds.asked[name(own)] == 2)
    assert cli("rebuild", own.name, "--kubeconfig", own.lab.kubeconfig).returncode == 0
    own.wait(lambda: own.kubelet.builds.asked[name(own)] == 3)
    own.settle()
    assert len(own.machines[0].journal) == 1


def test_a_rebuild_replaces_neither_the_way_back_nor_the_images_of_a_later_edit(own):
    own.start(1, built(own))
    own.edit(built(own, "-broken"))
    own.wait_stalled()
    own.wait(lambda: own.kubelet.builds.asked[name(own)] == 2)
    assert cli("rebuild", own.name, "--kubeconfig", own.lab.kubeconfig).returncode == 0
    own.wait(lambda: own.kubelet.builds.to_replace[name(own, "-broken")])
    own.wait(lambda: own.kubelet.builds.asked[name(own)] == 3)
    own.edit(built(own))
    own.wait_ready()
    own.settle()
    assert not own.kubelet.builds.to_replace[name(own)]


def test_a_rebuild_leaves_a_tag_that_the_revision_on_trial_shares_with_the_way_back(own):
    own.start(1, built(own))
    own.edit({"parameters": ["a=1"], "upgradePolicy": LONG_SOAK})
    own.wait(lambda: len(own.machines[0].journal) > 1)
    assert cli("rebuild", own.name, "--kubeconfig", own.lab.kubeconfig).returncode == 0
    own.settle()
    assert not own.kubelet.builds.to_replace[name(own)]


def test_jobs_that_cannot_start_are_named_and_keep_no_node_from_an_image_that_exists(own):
    for kernel in (RHEL, FLATCAR, UBUNTU):
        own.add(1, kernel)
        own.kubelet.push(name(own, kernel=kernel))
    own.kubelet.builds.unpullable.add(own.names.id)
    own.apply(built(own))
    warnings = own.wait_ready()["warnings"]
    assert "cannot be pulled" in next(each["message"] for each in warnings if each["reason"] == "ImagePullFailed")
    assert len(own.objects(kinds.JOB)) == builds.AT_ONCE


def test_a_node_that_boots_an_unbuilt_kernel_waits_for_its_build_which_upcoming_kernels_leave_room_for(own):
    own.kubelet.push(name(own, "slow"))
    node, _ = own.start(2, built(own, "slow"))
    own.edit({"upcomingKernels": [NEXT, FLATCAR]})
    own.wait(lambda: running_jobs(own))
    own.kubelet.reboot(node.name, RHEL)
    own.wait(lambda: own.kubelet.builds.built[name(own, "slow", RHEL)])
    own.settle()
    assert own.problem("BuildPending")["nodes"] == [node.name]
    own.kubelet.push(name(own, "slow", RHEL))
    own.wait_ready()


def test_a_new_node_gets_the_last_good_build_and_one_whose_kernel_has_none_is_a_canary(own):
    (first,) = own.start(1, built(own))
    own.edit(built(own, "2") | {"upgradePolicy": LONG_SOAK | {"maxUnavailable": 2}})
    own.wait(lambda: first.image() == name(own, "2"))
    (alike,), (other,) = own.join(), own.add(1, RHEL)
    own.wait(lambda: alike.journal and other.journal, "both to load")
    assert (alike.journal, other.journal) == ([f"load {name(own)}"], [f"load {name(own, '2', RHEL)}"])


def test_one_name_for_two_kernels_gets_a_warning(own):
    own.add(1)
    own.add(1, RHEL)
    own.apply(built(own) | {"image": name(own)})
    (message,) = [each["message"] for each in own.wait_ready()["warnings"] if each["reason"] == "ImageShared"]
    assert RHEL in message and UBUNTU in message


def test_upcoming_kernels_are_built_and_checked_and_touch_no_node(fleet):
    fleet.start(1)
    generic = {"regexp": "generic", "containerImage": image("v1")}
    fleet.edit({"kernelMappings": [generic]})
    revision = fleet.wait_ready()["kernelModule"]["revision"]
    fleet.edit({"upcomingKernels": [NEXT, RHEL]})
    assert upcoming(fleet, "NoKernelMapping")["status"] == "False"
    assert fleet.wait_ready()["kernelModule"]["revision"] == revision

    for tag, reason in ((f"missing-{fleet.pool}", "ImagePullFailed"), ("wrong-kernel", "WrongKernel")):
        fleet.edit({"kernelMappings": [generic, {"literal": RHEL, "containerImage": image(tag)}]})
        assert RHEL in upcoming(fleet, reason)["message"]
    (mapping,) = built(fleet)["kernelMappings"]
    fleet.edit({"kernelMappings": [generic, mapping | {"containerImage": name(fleet, kernel=RHEL)}]})
    assert upcoming(fleet, "Ready")["status"] == "True" and fleet.kubelet.builds.built[name(fleet, kernel=RHEL)] == 1
    fleet.wait_ready()
    assert (fleet.journals(), fleet.most_tainted) == ([["load v1"]], 0)
    fleet.edit({"upcomingKernels": []})
    fleet.wait(lambda: not fleet.condition("UpcomingKernelsReady") and not fleet.objects(kinds.JOB))


def from_source(tag):
    return {"kernelMappings": [{"regexp": ".", "dkms": {"image": image(tag)}}]}


def test_dkms_compiles_on_each_node_before_its_drain_and_passes_over_one_with_no_headers(lab, fleets):
    fleet = fleets(lab, "Auto")
    nodes = fleet.add(3)
    fleet.apply(from_source("v1"))
    assert fleet.wait_ready()["kernelModule"]["loader"] == "DaemonSet"
    nodes[0].has_headers = False
    fleet.edit(from_source("v2"))
    fleet.wait_images("v1", "v2", "v2")
    assert fleet.problem("HeadersMissing")["nodes"] == [nodes[0].name]
    fleet.settle()
    assert all(nodes[0].name not in tainted for tainted in fleet.tainted_sets)
    nodes[0].has_headers = True
    fleet.retry()
    fleet.wait_ready()

    fleet.edit(from_source("wrong-kernel"))
    fleet.wait_reason("Stalled", "ImageCheckFailed")
    fleet.edit(from_source("v2") | {"upcomingKernels": [NEXT]})
    upcoming(fleet, "Ready")
    assert len(fleet.objects(kinds.POD)) == 3 and labels.UPGRADING_TAINT not in map(fleet.taints, nodes)
    assert [journal[-1] for journal in fleet.journals()] == ["load v2"] * 3


def test_a_kernel_whose_nodes_all_lack_headers_holds_up_no_other(own):
    own.add(1, RHEL)
    own.start(1, from_source("v1"))
    own.machines[0].has_headers = False
    own.edit(from_source("v2"))
    own.wait_images("v1", "v2")


def test_nodes_that_cannot_compile_a_running_driver_keep_no_new_node_from_it(own):
    own.start(1, from_source("v1"))
    with own.kubelet.lock:
        for node in own.add(2):
            node.can_compile = False
    own.wait(lambda: own.problem("CompileFailed")["count"] == 2)
    own.add(1)
    own.wait_images("v1", None, None, "v1")


@pytest.mark.parametrize("lack", ["has_headers", "can_compile"])
def test_a_canary_goes_on_though_it_alone_can_compile(own, lack):
    _, other = own.start(2, from_source("v1"), resourceRegistration="dp")
    setattr(other, lack, False)
    own.edit(from_source("v2"))
    own.wait_in_service(own.machines[0], "v2")
    assert (other.image(), own.condition("Stalled")) == (image("v1"), {})
