import random
import re
import string

import pytest
from pydantic import ValidationError

from api import crd, labels
from api.v1alpha1.common import LABEL_KEY_PATTERN, NAME_PATTERN, seconds
from api.v1alpha1.spec import Spec, describe_errors
from api.v1alpha1.upgrade import PodSelector, UpgradePolicy
from hack.lab import crds
from tests import policies


@pytest.mark.parametrize(("field", "spec"), policies.REFUSED, ids=[field for field, _ in policies.REFUSED])
def test_a_bad_spec_is_refused_with_its_field(field, spec):
    with pytest.raises(ValidationError) as raised:
        Spec.model_validate(spec)
    assert field in describe_errors(raised.value)[0]


def schema_of(definition):
    return definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]


def fields(schema, path=""):
    yield path, schema
    for name, child in schema.get("properties", {}).items():
        yield from fields(child, f"{path}.{name}")
    if "items" in schema:
        yield from fields(schema["items"], f"{path}[]")


@pytest.mark.skipif(not crds.UPSTREAM, reason="needs UPSTREAM_CRDS")
def test_the_crd_has_every_field_of_intels():
    ours = dict(fields(schema_of(crd.definition())))
    for path, theirs in fields(schema_of(crds.upstream("intel.com_clusterpolicies.yaml")[0])):
        assert ours[path]["type"] == theirs["type"], path
        assert set(theirs.get("enum", ())) <= set(ours[path].get("enum", ())), path
        assert not theirs.get("default") or ours[path]["default"] == theirs["default"], path
        # Intel's webhook refuses a reference with no name; here the schema does.
        assert set(ours[path].get("required", ())) - {"name"} <= set(theirs.get("required", ())), path


def test_every_field_has_a_description():
    described = {
        path: "description" in field for path, field in fields(schema_of(crd.definition())) if not path.endswith("[]")
    }
    assert [path for path, has in described.items() if not has] == [".apiVersion", ".kind", ".metadata"]


def test_any_policy_name_gives_valid_and_distinct_names():
    rng = random.Random(1)
    alphabet = string.ascii_lowercase[:2] * 4 + "-."
    names = {
        "a" * rng.choice([1, 17, 38, 56, 199]) + "".join(rng.choices(alphabet, k=rng.randrange(50))) + "b"
        for _ in range(3000)
    }
    legal = [name for name in names if re.match(NAME_PATTERN, name)]
    for namespace in ("n", "n" * labels.NAMESPACE_LIMIT):
        made = [labels.Names(name, namespace) for name in legal]
        for each in made:
            keys = (each.ready, each.state, each.load, each.passthrough, each.kmm_version, each.kmm_worker_version)
            assert all(re.match(LABEL_KEY_PATTERN, key) for key in keys)
            assert re.match(NAME_PATTERN, each.module) and "." not in each.module and len(each.module + namespace) <= 40
            assert re.match(NAME_PATTERN, child := each.child("undo-passthrough-0123456789ab")) and len(child) < 240
        for part in (lambda n: n.id, lambda n: n.module, lambda n: n.child("x")):
            assert len(set(map(part, made))) == len(legal) > 500


@pytest.mark.parametrize(
    ("setting", "nodes", "budget"), [("10%", 100, 10), ("10%", 19, 1), ("10%", 3, 1), ("100%", 7, 7), (4, 2, 4)]
)
def test_budget(setting, nodes, budget):
    assert UpgradePolicy.model_validate({"maxUnavailable": setting}).budget(nodes) == budget


def test_durations():
    assert [seconds(text) for text in ("0s", "90s", "10m", "1h30m")] == [0, 90, 600, 5400]


@pytest.mark.parametrize(
    ("operator", "values", "matches"),
    [("In", ["x"], [1, 0, 0]), ("NotIn", ["x"], [0, 1, 1]), ("Exists", [], [1, 1, 0]), ("DoesNotExist", [], [0, 0, 1])],
)
def test_pod_selector(operator, values, matches):
    selector = PodSelector.model_validate({"matchExpressions": [{"key": "k", "operator": operator, "values": values}]})
    assert [selector.matches(found) for found in ({"k": "x"}, {"k": "y"}, {})] == matches
