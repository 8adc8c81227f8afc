"""Other projects' CRDs: the real ones from the folder that UPSTREAM_CRDS names, or else small stand-ins."""

import os
from functools import cache
from pathlib import Path

import yaml

from api import Json, kinds
from api.kinds import Kind

UPSTREAM = Path(os.environ["UPSTREAM_CRDS"]) if os.environ.get("UPSTREAM_CRDS") else None
INTEGRATIONS = (
    *(kinds.NFD_RULE, kinds.SERVICE_MONITOR, kinds.PROMETHEUS_RULE, kinds.SCC, kinds.KUBEVIRT),
    *(kinds.FLAVOR, kinds.CLUSTER_QUEUE, kinds.LOCAL_QUEUE),
)
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def _with(**properties: Json) -> Json:
    return {**_ANYTHING, "properties": properties}


def stand_in(kind: Kind, *, dra: bool = True) -> Json:
    schema: Json = _ANYTHING
    if kind == kinds.MODULE:
        mappings = {
            "type": "array",
            "items": _with(containerImage={"type": "string"}) | {"required": ["containerImage"]},
        }
        loader = _with(container=_with(kernelMappings=mappings))
        schema = _with(spec=_with(moduleLoader=loader, **({"dra": _ANYTHING} if dra else {})))
    version = {"name": kind.api_version.partition("/")[2], "served": True, "storage": True}
    return {
        "apiVersion": kinds.CRD.api_version,
        "kind": kinds.CRD.name,
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.name, "plural": kind.plural},
            "versions": [version | {"schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}}],
        },
    }


@cache
def upstream(pattern: str) -> list[Json]:
    files = sorted(UPSTREAM.glob(pattern)) if UPSTREAM else []
    return [crd for file in files for crd in yaml.load_all(file.read_bytes(), yaml.CSafeLoader) if crd]


def definition(kind: Kind) -> Json:
    name = f"{kind.plural}.{kind.group}"
    real = upstream("nfd-api-crds.yaml" if kind == kinds.NFD_RULE else f"{kind.group}_{kind.plural}.yaml")
    return next((crd for crd in real if crd["metadata"]["name"] == name), None) or stand_in(kind)


def kmm(*, release: bool = False) -> list[Json]:
    """With `release`, those of KMM 2.6, which has no spec.dra."""
    real = upstream(f"{'kmm-v2.6.0/' * release}{kinds.MODULE.group}_*.yaml")
    return real or [stand_in(kind, dra=not release) for kind in kinds.KMM]
