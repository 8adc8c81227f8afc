"""Where a build's secrets go, and that no build harms a workload. Containers are simulated."""

import json

import pytest

from api import kinds
from controller.objects.manifests import manifest
from hack.lab.lab import NAMESPACE
from tests.budget.test_builds import PUSH, SIGN, built, from_source, name, running_jobs
from tests.fleet import RHEL, cli

PULL = {"pullSecret": {"name": "pull"}}


def pod_of(job):
    return job["spec"]["template"]["spec"]


def secrets_by_container(pod):
    secrets = {each["name"]: each["secret"]["secretName"] for each in pod["volumes"] if "secret" in each}
    mounted = {each["name"]: {mount["name"] for mount in each["volumeMounts"]} for each in pod["initContainers"]}
    assert secrets.keys() <= set().union(*mounted.values())
    return {name: found for name, mounts in mounted.items() if (found := {secrets[m] for m in mounts if m in secrets})}


def building(fleet):
    def running():
        return [pod_of(job) for job in running_jobs(fleet) if len(pod_of(job)["initContainers"]) > 2]

    return fleet.wait(running, "a Job that builds")[0]


def test_with_a_push_secret_our_job_builds_and_no_other_pod_or_module_has_it(fleet):
    (node,) = fleet.start(1, **PULL)
    fleet.edit(built(fleet, "slow", sign=SIGN) | PUSH)
    pod = building(fleet)
    assert secrets_by_container(pod) == {"look": {"pull", "push"}, "sign": {"key", "cert"}}
    assert pod["imagePullSecrets"] == [{"name": "pull"}]
    assert [each["name"] for each in pod["initContainers"] if "push-auth" in json.dumps(each)] == ["look", "push"]
    assert fleet.problem("BuildPending") and not fleet.most_tainted

    fleet.kubelet.push(name(fleet, "slow"))
    fleet.wait(lambda: node.image() == name(fleet, "slow"))
    fleet.wait_ready()
    others = [*fleet.objects(kinds.DAEMON_SET), *fleet.pods(node, "driver"), fleet.module() or {}]
    assert not any(word in json.dumps(each.get("spec")) for each in others for word in ('"push"', "keySecret"))


def test_a_job_that_only_looks_has_no_key_and_a_routine_one_cannot_push(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.kubelet.push(name(fleet))
    fleet.start(1, built(fleet, sign=SIGN) | PUSH, **PULL)
    (first,) = fleet.objects(kinds.JOB)
    assert secrets_by_container(pod_of(first)) == {"look": {"pull", "push"}}
    fleet.retry()
    (again,) = fleet.wait(lambda: [job for job in fleet.objects(kinds.JOB) if job["metadata"]["name"].endswith("-2")])
    assert secrets_by_container(pod_of(again)) == {"look": {"pull"}}


def test_a_build_with_only_a_pull_secret_says_what_to_add_and_the_driver_stays(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1, **PULL)
    fleet.edit(built(fleet))
    assert "kernelModule.pushSecret" in fleet.problem("BuildInputMissing")["message"]
    assert "NoPushSecret" in [each["reason"] for each in fleet.status()["warnings"]]
    assert (fleet.journals(), fleet.most_tainted, fleet.kubelet.builds.built[name(fleet)]) == ([["load v1"]], 0, 0)
    fleet.edit(PUSH)
    fleet.wait(lambda: node.image() == name(fleet))


def test_the_settings_of_builds_reload_nothing(fleet):
    fleet.kubelet.push(name(fleet))
    (node,) = fleet.start(1, built(fleet), **PULL)
    revision = fleet.status()["kernelModule"]["revision"]
    fleet.edit(PUSH | {"buildNodeSelector": {"pool": fleet.pool}, "buildLimits": {"jobs": 1}})
    fleet.settle()
    assert (fleet.wait_ready()["kernelModule"]["revision"], len(node.journal)) == (revision, 1)


def test_a_node_that_reports_a_kernel_of_its_own_does_not_get_the_key(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.kubelet.push(name(fleet, "slow"))
    liar, honest = fleet.start(2, built(fleet, "slow", sign=SIGN) | PUSH)
    fleet.kubelet.reboot(liar.name, "6.8.0-1 two words")
    assert fleet.problem("NoKernelMapping")["nodes"] == [liar.name]
    assert "words" not in json.dumps(fleet.objects(kinds.JOB))

    fleet.kubelet.reboot(liar.name, RHEL)
    building(fleet)
    fleet.wait(lambda: fleet.kubelet.builds.built[name(fleet, "slow", RHEL)])
    assert [pod for pod in fleet.pods(honest, "-build-") if RHEL in json.dumps(pod["spec"])]
    assert not [pod for pod in fleet.pods(liar, "-build-") if RHEL in json.dumps(pod["spec"])]


def test_a_node_that_reports_an_architecture_of_its_own_gets_no_job_until_the_admin_vouches_for_it(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1, built(fleet, sign=SIGN) | PUSH)
    (odd,) = fleet.add(1, RHEL, {"kubernetes.io/arch": "s390x"})
    fleet.wait(lambda: "buildNodeSelector" in json.dumps(fleet.status().get("warnings")))
    fleet.settle()
    assert not fleet.kubelet.builds.asked[name(fleet, kernel=RHEL)]
    fleet.edit({"buildNodeSelector": {"pool": fleet.pool}})
    fleet.wait(lambda: odd.image() == name(fleet, kernel=RHEL))


def test_jobs_run_on_the_build_nodes_alone_though_the_policy_does_not_select_them(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,), (builder,) = fleet.add(), fleet.add(1, node_labels={"pool": f"{fleet.pool}-build"})
    fleet.apply(built(fleet) | PUSH | {"buildNodeSelector": {"pool": f"{fleet.pool}-build"}})
    fleet.wait_ready()
    assert fleet.pods(builder, "-build-") and not fleet.pods(node, "-build-") and not builder.journal


@pytest.mark.parametrize("kind", ["Job", "compile"])
def test_a_build_has_limits_and_a_lower_priority_than_any_workload(daemon_set_fleet, kind):
    fleet, limits = daemon_set_fleet, {"buildLimits": {"memory": "2048Mi", "jobs": 3}}
    (node,) = fleet.add()
    node.has_headers = False
    fleet.apply(limits | (built(fleet, "slow") if kind == "Job" else from_source("v1")))

    def compilers():
        found = ((pod["spec"], each) for pod in fleet.pods(node) for each in pod["spec"]["initContainers"])
        return [(pod, each) for pod, each in found if each["name"] in ("build", "driver")]

    (pod, container), *_ = fleet.wait(compilers)
    assert (pod["priority"], pod["preemptionPolicy"]) == (-10, "Never")
    assert container["resources"]["limits"] == {"cpu": "3", "memory": "2Gi", "ephemeral-storage": "50Gi"}
    assert {"3", "--env=OMP_NUM_THREADS=3"} & set(container["command"])


def test_a_job_that_is_killed_is_not_blamed_on_the_source(daemon_set_fleet):
    fleet = daemon_set_fleet
    (node,) = fleet.start(1)
    fleet.edit(built(fleet, "hungry"))
    assert "137" in fleet.problem("Starved")["message"]
    fleet.kubelet.push(name(fleet, "hungry"))
    fleet.edit({"buildLimits": {"memory": "8Gi"}})
    fleet.wait(lambda: node.image() == name(fleet, "hungry"))


def test_compiles_that_are_killed_fail_no_revision(daemon_set_fleet):
    fleet = daemon_set_fleet
    nodes = fleet.start(3, from_source("v1"))
    for node in nodes:
        node.is_short_of_memory = True
    fleet.edit(from_source("v2"))
    fleet.wait(lambda: fleet.problem("Starved")["count"] == 3)
    assert "Failed" not in cli("history", fleet.name, "--kubeconfig", fleet.lab.kubeconfig).stdout
    for node in nodes:
        node.is_short_of_memory = False
    fleet.retry()
    fleet.wait_images("v2", "v2", "v2")


def test_a_builds_log_is_in_status_and_in_no_event(daemon_set_fleet):
    fleet = daemon_set_fleet
    fleet.start(1)
    fleet.edit(built(fleet, "typo"))
    assert "a.c:1: error: typo" in fleet.problem("BuildFailed")["message"]
    assert "last words" in fleet.events("BuildFailed")[0]
    events = fleet.client.items(kinds.EVENT.path("default"))
    assert not [each["message"] for each in events if "a.c:1" in each["message"]]


def test_what_kmms_own_builds_ignore_is_named(lab, fleets):
    fleet = fleets(lab, "KMM")
    fleet.kubelet.push(name(fleet))
    fleet.create(manifest(kinds.CONFIG_MAP, "kmod-operator-ca", NAMESPACE))
    fleet.start(1, built(fleet) | {"buildLimits": {"jobs": 1}, "buildNodeSelector": {"pool": fleet.pool}})
    ignored = {each["subject"] for each in fleet.status()["warnings"] if each["reason"] == "IgnoredByKMM"}
    assert ignored == {"kernelModule.buildLimits", "ConfigMap kmod-operator-ca"}
    (mapping,) = fleet.module()["spec"]["moduleLoader"]["container"]["kernelMappings"]
    assert mapping["build"]["selector"] == {"pool": fleet.pool}


def test_a_push_secret_takes_over_an_image_that_kmm_has_set_out_to_build(lab, fleets):
    fleet = fleets(lab, "KMM")
    (node,) = fleet.start(1)
    fleet.edit(built(fleet))
    fleet.wait(lambda: "KMM is building" in fleet.problem("BuildPending")["message"])
    fleet.edit(PUSH)
    fleet.wait(lambda: node.image() == name(fleet))
    assert fleet.journals() == [["load v1", "unload v1", f"load {name(fleet).partition(':')[2]}"]]


def test_a_job_that_waits_for_a_node_which_has_gone_is_made_again(daemon_set_fleet):
    fleet = daemon_set_fleet
    (old,) = fleet.start(1, built(fleet) | PUSH)
    fleet.patch_node(old, taints=[{"key": "going", "effect": "NoSchedule"}])
    (new,) = fleet.add(1, RHEL)
    fleet.wait(lambda: "No node can take" in json.dumps(fleet.status()["warnings"]))
    fleet.kubelet.remove(old.name)
    fleet.wait(lambda: new.image() == name(fleet, kernel=RHEL))


def test_a_node_that_boots_a_new_kernel_gets_the_last_good_driver_while_the_next_does_not_build(daemon_set_fleet):
    fleet = daemon_set_fleet
    node, _ = fleet.start(2, built(fleet) | PUSH)
    fleet.edit(built(fleet, "typo"))
    fleet.problem("BuildFailed")
    fleet.kubelet.reboot(node.name, RHEL)
    fleet.wait(lambda: node.image() == name(fleet, kernel=RHEL) and fleet.is_ready(node))


def test_a_starved_compile_holds_up_no_other_kernel(daemon_set_fleet):
    fleet = daemon_set_fleet
    (short,) = fleet.add(1, RHEL)
    fleet.start(1, from_source("v1"))
    short.is_short_of_memory = True
    fleet.edit(from_source("v2"))
    fleet.wait_images("v1", "v2")
    short.is_short_of_memory = False
    fleet.edit({"buildLimits": {"memory": "8Gi"}})
    fleet.wait_images("v2", "v2")
