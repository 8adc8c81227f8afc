"""Each vendor's recipe is installed, and its driver upgraded. The kubelet is simulated, so no vendor's image runs."""

import pytest
import yaml

from api import kinds
from hack.lab.tools import ROOT
from tests.fleet import Fleet

# By recipe: a kernel that it maps, and an older and a newer version of its driver.
RECIPES = {
    "nvidia": ("6.1.0-50-amd64", "535.261.03", "535.274.02"),
    "nvidia-container": ("6.8.0-50-generic", "driver:580-", "driver:590-"),
    "nvidia-gpu-operator": ("6.1.0-50-amd64", "535.261.03", "535.274.02"),
    "amd-gpu": ("6.8.0-50-generic", "30.20.1", "30.30.1"),
    "lustre": ("6.8.0-50-generic", "doca3.3.0", "doca3.4.0"),
}


def apply(fleets, documents):
    """On the nodes of the first of the fleets, with plugins that offer what they are to."""
    pool = next(iter(fleets.values())).pool
    for document in documents:
        if document["kind"] != kinds.POLICY.name:
            continue
        spec = document["spec"] | {"nodeSelector": {"pool": pool}}
        if beneath := spec.get("dependsOn"):
            spec["dependsOn"] = [fleets[name].name for name in beneath]
        for each in spec.get("operands", ()):
            if "template" in each and "resources" in each:
                variables = each["template"]["spec"]["containers"][0].setdefault("env", [])
                variables.append({"name": "OFFERS", "value": each["resources"][0]})
        fleets[document["metadata"]["name"]].apply(**spec)
    for fleet in fleets.values():
        fleet.wait_ready()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_installs_upgrades_and_leaves_no_trace(daemon_set_fleet, request, recipe):
    fleet, (kernel, old, new) = daemon_set_fleet, RECIPES[recipe]
    text = (ROOT / f"config/samples/{recipe}.yaml").read_text()
    documents, fleets = list(yaml.safe_load_all(text)), {}
    for each in documents:
        if each["kind"] != kinds.POLICY.name:
            fleet.create(each)
        elif fleets:
            fleets[each["metadata"]["name"]] = further = Fleet(fleet.lab, fleet.loader)
            request.addfinalizer(further.close)
        else:
            fleets[each["metadata"]["name"]] = fleet
    (node,) = fleet.add(1, kernel)
    (toleration, *_) = documents[-1]["spec"]["tolerations"]
    fleet.patch_node(node, taints=[{"key": toleration["key"], "effect": "NoSchedule"}])

    def images():
        return " ".join(c["image"] for pod in fleet.pods(node) for c in pod["spec"]["containers"]) + str(node.loaded)

    apply(fleets, documents)
    assert old in images()
    apply(fleets, yaml.safe_load_all(text.replace(old, new)))
    fleet.wait(lambda: new in images() and old not in images())
    assert fleet.most_tainted == 1
    for each in reversed(fleets.values()):
        each.delete()
        each.wait_gone()
    fleet.assert_no_trace()
