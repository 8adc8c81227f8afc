"""The CustomResourceDefinition, generated from the models."""

from api import SERIES, Json, kinds, labels
from api.v1alpha1.base import Model
from api.v1alpha1.spec import Spec
from api.v1alpha1.status import Status

NAME = f"{kinds.POLICY.plural}.{kinds.POLICY.group}"
SHORT_NAME = "kmodpolicy"
DESCRIPTION = "Puts a kernel driver, GPU plugins and virtualization support on a set of nodes."
# Which release an installed object is from. OLM v1 compares schemas, so the CRD has it in a column's description.
STAMP = f"{labels.OPERATOR}.v{SERIES}"

_READY = '.status.conditions[?(@.type=="Ready")]'
_COLUMNS = (
    ("DP", "string", ".status.devicePluginStatus", 0),
    ("DRA", "string", ".status.draStatus", 0),
    ("XPU", "string", ".status.xpuManagerStatus", 0),
    ("KMM", "string", ".status.kmmStatus", 0),
    ("Loader", "string", ".status.kernelModule.loader", 0),
    ("Ready", "string", f"{_READY}.status", 0),
    ("Age", "date", ".metadata.creationTimestamp", 0),
    ("Updated", "integer", ".status.kernelModule.updated", 1),
    ("KVM", "string", ".status.kvmStatus", 1),
    ("Reason", "string", f"{_READY}.reason", 1),
    # Last, for scripts that read the others by their place.
    ("Operands", "string", ".status.operandsStatus", 0),
)


def _structural(node: Json, definitions: Json) -> Json:
    """Rewrites pydantic's JSON Schema as Kubernetes requires: no references, unions, constants or titles."""
    node = dict(node)
    if "anyOf" in node:
        (present,) = (option for option in node.pop("anyOf") if option != {"type": "null"})
        node = present | node
    if "$ref" in node:
        node.pop("default", None)
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    if "const" in node:
        node["enum"] = [node.pop("const")]
    node.pop("title", None)
    if not node.get("default"):
        node.pop("default", None)
    if node.get("additionalProperties") is False:
        del node["additionalProperties"]
    if node.get("exclusiveMaximum") in (2**31, 2**63):
        node["format"] = "int32" if node.pop("exclusiveMaximum") == 2**31 else "int64"
        del node["minimum"]
    for key in ("items", "additionalProperties"):
        if key in node:
            node[key] = _structural(node[key], definitions)
    if "properties" in node:
        node["properties"] = {name: _structural(field, definitions) for name, field in node["properties"].items()}
    return node


def schema(model: type[Model]) -> Json:
    generated = model.model_json_schema()
    return _structural(generated, generated.pop("$defs"))


def definition() -> Json:
    root = {
        "type": "object",
        "description": DESCRIPTION,
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
            "spec": {"description": "What the nodes should run.", **schema(Spec)},
            "status": {"description": "What the nodes do run.", **schema(Status)},
        },
    }
    return {
        "apiVersion": kinds.CRD.api_version,
        "kind": kinds.CRD.name,
        "metadata": {"name": NAME},
        "spec": {
            "group": kinds.POLICY.group,
            "scope": "Cluster",
            "names": {
                "kind": kinds.POLICY.name,
                "listKind": f"{kinds.POLICY.name}List",
                "plural": kinds.POLICY.plural,
                "singular": kinds.POLICY.name.lower(),
                "shortNames": [SHORT_NAME],
            },
            "versions": [
                {
                    "name": "v1alpha1",
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [
                        {"name": name, "type": kind, "jsonPath": path}
                        | ({"priority": wide} if wide else {})
                        | ({"description": f"As judged by {STAMP}"} if name == "Ready" else {})
                        for name, kind, path, wide in _COLUMNS
                    ],
                    "schema": {"openAPIV3Schema": root},
                }
            ],
        },
    }
