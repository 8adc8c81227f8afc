"""Mishaps that people who run such operators have reported."""

import json
import re
import subprocess

from api import kinds, labels
from hack.lab import crds
from hack.lab.lab import NAMESPACE, Lab
from hack.lab.tools import ROOT
from tests.fleet import Fleet, cli, image


def test_an_image_that_disappears_costs_only_the_nodes_that_need_it_again(fleet):
    tag = f"missing-{fleet.pool}"
    fleet.kubelet.push(image(tag))
    running, rebooting = fleet.start(2, {"image": image(tag)})
    fleet.kubelet.pushed.remove(image(tag))
    for pod in fleet.pods(running):
        fleet.client.delete(kinds.POD.path(NAMESPACE, pod["metadata"]["name"]))
    fleet.kubelet.reboot(rebooting.name)
    (joining,) = fleet.add()
    fleet.wait(lambda: {rebooting.name, joining.name} <= set(fleet.problem("ImagePullFailed")["nodes"]))
    assert image(tag) in fleet.problem("ImagePullFailed")["message"]
    fleet.settle()
    assert fleet.status()["kmmStatus"] == "1/3" and running.name not in fleet.dropped

    fleet.kubelet.push(image(tag))
    fleet.wait_images(tag, tag, tag)
    fleet.wait_ready()
    assert fleet.journals()[0] == [f"load {tag}"] and fleet.most_tainted == 0


def is_loading(fleet, node):
    state = fleet.node(node)["metadata"].get("annotations", {}).get(fleet.names.state, "")
    return '"phase":"Loading"' in state and node.boot in state


def test_a_first_driver_that_reboots_its_canary_goes_no_further(fleet):
    canary, *rest = fleet.add(3)
    fleet.apply({"image": image("hangs")})
    fleet.wait(lambda: is_loading(fleet, canary))
    fleet.kubelet.reboot(canary.name)
    fleet.wait_reason("Stalled", "NodeRebooted")
    fleet.wait(lambda: not any(is_loading(fleet, node) for node in fleet.machines))
    fleet.settle()
    assert [node.journal for node in rest] == [[], []]
    fleet.edit({"image": image("v2")})
    fleet.wait_images("v2", "v2", "v2")
    fleet.wait_ready()


def test_a_node_that_reboots_in_every_load_is_spared_the_driver_until_a_retry(fleet):
    fleet.start(1)
    # With the kubelet held, so that it cannot load first.
    with fleet.kubelet.lock:
        (node,) = fleet.add()
        node.cannot_load.add(image("v1"))
    for _ in range(3):
        fleet.wait(lambda: is_loading(fleet, node))
        fleet.kubelet.reboot(node.name)
    assert any(f"rebooted 3 times while loading xe. Nodes: {node.name}" in each for each in fleet.events("RebootLoop"))
    assert fleet.problem("Quarantined")["nodes"] == [node.name]
    # Until the loader has let go, its last pod could still load.
    fleet.wait(lambda: "loader" not in json.loads(fleet.node(node)["metadata"]["annotations"][fleet.names.state]))
    node.cannot_load.clear()
    fleet.kubelet.reboot(node.name)
    fleet.settle()
    assert node.image() is None and fleet.status()["kmmStatus"] == "1/2"
    fleet.retry()
    fleet.wait_images("v1", "v1")
    fleet.wait_ready()


def test_a_deletion_does_not_wait_for_pods_on_a_dead_node(fleet):
    upgrade = {"upgradePolicy": {"leaveGracePeriod": "1s"}}
    _, dead = fleet.start(2, upgrade, resourceRegistration="dp", resourceMonitoring=True, virtualization={"kvm": True})
    fleet.kubelet.set_up(dead.name, False)
    fleet.delete()
    fleet.wait_gone()
    # KMM's own worker stays, and unloads the driver if the node returns.
    assert [pod for pod in fleet.pods(dead) if not pod["metadata"]["name"].startswith("kmm-worker")] == []
    assert not any(key.startswith(labels.PREFIX) for key in fleet.labels(dead))


def run_as_documented(fleet, heading):
    """The first commands under that heading of docs/uninstall.md."""
    script = (ROOT / "docs/uninstall.md").read_text().split(f"## {heading}")[1].split("```sh")[1].split("```")[0]
    for placeholder, value in {"NAME": fleet.name, "ID": fleet.names.id, "MODULE": fleet.names.module}.items():
        script = re.sub(rf"\b{placeholder}\b", value, script)
    lab = fleet.lab
    environment = {"PATH": str(lab.bin), "KUBECONFIG": str(lab.kubeconfig), "HOME": str(lab.folder)}
    subprocess.run(["/bin/bash", "-c", script], env=environment, capture_output=True)


def test_policies_can_be_deleted_while_the_operators_namespace_is_terminating():
    with Lab(crds.kmm()) as lab:
        lab.start_kmm()
        # With a login from outside the namespace, since its own account goes with that.
        operator = lab.start_operator(f"--kubeconfig={lab.kubeconfig}")
        everyone = [Fleet(lab, loader) for loader in ("DaemonSet", "KMM") * 2]
        for fleet in everyone:
            fleet.start(1, resourceRegistration="dp")
        namespace = kinds.NAMESPACE.path(name=NAMESPACE)
        lab.client.delete(namespace)
        everyone[0].wait(lambda: not everyone[0].objects(kinds.SERVICE_ACCOUNT))

        for fleet in everyone[:2]:
            fleet.delete()
            assert labels.KEEP_DRIVERS in fleet.wait_reason("Stalled", "NamespaceTerminating")["message"]
            fleet.annotate(labels.KEEP_DRIVERS)
            fleet.wait_gone()
        operator.stop()
        for fleet in everyone[2:]:
            fleet.delete()
            assert "Is it running?" in cli("status", fleet.name, "--kubeconfig", lab.kubeconfig).stdout
            run_as_documented(fleet, "A policy is stuck deleting")
            fleet.wait_gone()
        for fleet in everyone[1::2]:
            run_as_documented(fleet, "The namespace was deleted first")
        for fleet in everyone:
            fleet.wait(lambda: not lab.client.get(namespace), "the namespace to go")
            fleet.assert_no_trace()
            assert fleet.journals() == [["load v1"]]
