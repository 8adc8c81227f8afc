"""dependsOn on a real API server, with the lower driver on either loader. tests/unit/test_dependencies.py has more."""

import json

from tests.fleet import cli, image


def test_a_dependent_loads_after_steps_aside_and_goes_first(fleet, fleets):
    nodes, upper = fleet.add(2), fleets(fleet.lab, "Auto")
    lustre = {"moduleName": "lustre", "image": image("fs")}
    upper.apply(lustre, nodeSelector={"pool": fleet.pool}, dependsOn=[fleet.name])
    assert fleet.name in upper.wait_reason("Stalled", "DependencyMissing")["message"]
    policy = fleet.apply({"moduleName": "ofed"})
    assert upper.wait_ready()["kernelModule"]["loader"] == "DaemonSet"
    fleet.wait_ready()
    selector = {"matchLabels": {"uses": "gpu"}}
    upper.set_upgrade(podSelector=selector)
    job = fleet.workload(nodes[0], resource=None)

    policy["spec"]["kernelModule"]["image"] = image("v2")
    result = cli("plan", "-f", "-", "-o", "json", "--kubeconfig", fleet.lab.kubeconfig, stdin=json.dumps(policy))
    forecast = json.loads(result.stdout)
    assert {(row["policy"], row["action"]) for row in forecast["nodes"]} == {
        (fleet.name, "reload"),
        (upper.name, "reload"),
    }
    assert [row["node"] for row in forecast["evictions"]] == [nodes[0].name]

    fleet.edit({"image": image("v2")})
    fleet.wait_ready()
    upper.wait_ready()
    assert fleet.most_tainted == 1 and not fleet.client.get(job)
    fleet.kubelet.reboot(nodes[1].name)
    fleet.wait(lambda: nodes[1].image("lustre"))
    upper.wait_ready()
    fleet.delete()
    assert upper.name in fleet.wait_reason("Stalled", "DependentsRemain")["message"]
    fleet.settle()
    assert all(node.image("ofed") and node.image("lustre") for node in nodes)
    upper.delete()
    fleet.wait_gone()
    changed, gone = ["load v1", "load fs", "unload fs", "unload v1", "load v2", "load fs"], ["unload fs", "unload v2"]
    journals = [[entry for entry in journal if not entry.startswith("restore")] for journal in fleet.journals()]
    assert journals == [changed + gone, [*changed, "reboot", "load v2", "load fs", *gone]]
    fleet.wait(lambda: not any(map(fleet.taints, nodes)))
