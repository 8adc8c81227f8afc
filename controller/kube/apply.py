"""Server-side apply that writes only when something differs, and can say what."""

from typing import Any

import orjson
from kubernetes.utils.quantity import parse_quantity

from api import Json, labels
from controller.kube.client import JSON_PATCH, Client, path_of


def _is_same_quantity(live: Any, desired: Any) -> bool:
    try:
        return bool(parse_quantity(live) == parse_quantity(str(desired)))
    except (ValueError, TypeError):
        return False


def _project(live: Any, desired: Any, field: str = "") -> Any:
    """The part of `live` that `desired` speaks of. The server drops empty values and adds defaults."""
    if isinstance(desired, dict) and isinstance(live, dict):
        if field in ("requests", "limits"):
            # It also respells quantities: 1 as "1", and 0.5 as "500m".
            live = live | {key: value for key, value in desired.items() if _is_same_quantity(live.get(key), value)}
        return {key: _project(live.get(key), value, key) for key, value in desired.items()}
    if isinstance(desired, list) and isinstance(live, list):
        return [*map(_project, live, desired), *live[len(desired) :]]
    return desired if not live and not desired else live


def differences(live: Json, desired: Json) -> list[str]:
    projected = _project(live, desired)
    if projected == desired:
        return []
    # Drift is rare, and this takes over a megabyte.
    from deepdiff import DeepDiff

    lines = []
    for kind, changes in DeepDiff(projected, desired, view="tree", zip_ordered_iterables=True).items():
        for change in changes:
            path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in change.path(output_format="list"))
            before = None if kind.endswith("added") else change.t1
            after = None if kind.endswith("removed") else change.t2
            lines.append(f"{path[1:]}: {_brief(before)} -> {_brief(after)}")
    return sorted(lines)


def _brief(value: object) -> str:
    text = "(none)" if value is None else orjson.dumps(value).decode()
    return text if len(text) <= 200 else text[:197] + "..."


def _foreign(live: Json) -> list[Json]:
    return [
        entry
        for entry in live["metadata"].get("managedFields", ())
        if "f:spec" in entry.get("fieldsV1", {})
        and (entry["manager"], entry["operation"]) != (labels.OPERATOR, "Apply")
    ]


def _merge(into: Json, fields: Json) -> None:
    for key, value in fields.items():
        _merge(into.setdefault(key, {}), value)


class Applier:
    def __init__(self, client: Client) -> None:
        self._client = client
        # The version that the last write gave, so that a field which the server rewrites causes no loop.
        self._settled: dict[str, tuple[str, str]] = {}

    def forget(self, path: str) -> None:
        self._settled.pop(path, None)

    def sync(self, desired: Json, live: Json | None, *, exclusive: bool) -> tuple[Json | None, list[str]]:
        """Returns the object if it was written, and the drift that this repaired.

        With `exclusive`, a field that someone else added to the spec is drift too.
        """
        path, digest = path_of(desired), labels.short_hash(orjson.dumps(desired).decode(), 16)
        drift: list[str] = []
        if live and live["metadata"].get("annotations", {}).get(labels.APPLIED) == digest:
            version = live["metadata"]["resourceVersion"]
            if self._settled.get(path) == (digest, version):
                return None, []
            drift = differences(live, desired)
            if exclusive and not drift:
                drift = [f"spec: fields added by {entry['manager']}" for entry in _foreign(live)]
            if not drift:
                self._settled[path] = digest, version
                return None, []
        if live := live or self._client.get(path):
            live = self._take_over(path, live)
        annotations = {**desired["metadata"].get("annotations", {}), labels.APPLIED: digest}
        written = self._client.apply(desired | {"metadata": desired["metadata"] | {"annotations": annotations}})
        self._settled[path] = digest, written["metadata"]["resourceVersion"]
        repaired = live and live["metadata"]["resourceVersion"] != written["metadata"]["resourceVersion"]
        return written, drift if repaired else []

    def _take_over(self, path: str, live: Json) -> Json:
        """Makes every field of the spec ours, since an apply removes only fields that the applier owns."""
        if not _foreign(live):
            return live
        live = orjson.loads(orjson.dumps(live))
        entries = live["metadata"]["managedFields"]
        ours = next((e for e in entries if (e["manager"], e["operation"]) == (labels.OPERATOR, "Apply")), None)
        if ours is None:
            ours = {"manager": labels.OPERATOR, "operation": "Apply", "apiVersion": live["apiVersion"]}
            entries.append(ours)
            ours |= {"fieldsType": "FieldsV1", "fieldsV1": {}}
        for entry in _foreign(live):
            _merge(ours["fieldsV1"], {"f:spec": entry["fieldsV1"].pop("f:spec")})
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": live["metadata"]["resourceVersion"]},
            {"op": "replace", "path": "/metadata/managedFields", "value": [e for e in entries if e["fieldsV1"]]},
        ]
        return self._client.patch(path, patch, JSON_PATCH)
