"""The part of the KMM stand-in that runs a Module's device plugin or DRA driver.

As in KMM, each version of a Module has a DaemonSet. The present version's follows the Module, and so restarts its pods.
An older one stays as it is until no node wants it. Removing the section deletes them all at once.
"""

from api import Json, kinds, labels
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from hack.lab.loop import Loop

_KMM = labels.KMM_PREFIX
_MODULE_NAME, _ROLE = _KMM + "module.name", _KMM + "role"
_ROLES = {"devicePlugin": "device-plugin", "dra": "dra"}


def _daemon_set(module: Json, section: str) -> Json:
    name, namespace, spec = module["metadata"]["name"], module["metadata"]["namespace"], module["spec"]
    version, role = spec.get("moduleLoader", {}).get("container", {}).get("version", ""), _ROLES[section]
    versioned = {f"beta.{_KMM}version-schedule-pod.{namespace}.{name}": version} if version else {}
    nodes = {f"{_KMM}{namespace}.{name}.ready": "", **versioned} if "moduleLoader" in spec else spec["selector"]
    selector = {_MODULE_NAME: name, _ROLE: role, **versioned}
    pod = {
        "nodeSelector": nodes,
        "tolerations": spec.get("tolerations", []),
        "volumes": spec[section].get("volumes", []),
        "serviceAccountName": spec[section].get("serviceAccountName", "default"),
        "containers": [{"name": role, **spec[section]["container"]}],
    }
    obj = manifest(
        kinds.DAEMON_SET,
        f"{name}-{role}-{labels.short_hash(version, 5)}",
        namespace,
        spec={"selector": {"matchLabels": selector}, "template": {"metadata": {"labels": selector}, "spec": pod}},
    )
    owner = {"apiVersion": module["apiVersion"], "kind": module["kind"], "name": name, "uid": module["metadata"]["uid"]}
    obj["metadata"] |= {"labels": selector, "ownerReferences": [owner | {"controller": True}]}
    return obj


class Plugins:
    def __init__(self, loop: Loop) -> None:
        self._client = loop.client
        self._sets, self._classes = loop.follow(kinds.DAEMON_SET), loop.follow(kinds.DEVICE_CLASS)
        self._applied: dict[str, Json] = {}

    def sync(self, modules: list[Json], nodes: dict[str, Json]) -> None:
        for module in modules:
            spec = {} if "deletionTimestamp" in module["metadata"] else module["spec"]
            self._sync_classes(module["metadata"]["name"], spec.get("dra", {}).get("deviceClasses", []))
            for section in _ROLES:
                if section in spec:
                    self._run(module, section, nodes)
                else:
                    self._stop(module, section)

    def _existing(self, module: Json, section: str) -> list[Json]:
        wanted = {_MODULE_NAME: module["metadata"]["name"], _ROLE: _ROLES[section]}
        return [o for o in self._sets.snapshot().values() if wanted.items() <= o["metadata"].get("labels", {}).items()]

    def _run(self, module: Json, section: str, nodes: dict[str, Json]) -> None:
        key = self._sets.key(present := _daemon_set(module, section))
        if not self._sets.get(key) or self._applied.get(key) != present:
            self._sets.absorb(self._client.apply(present, "kmm"))
            self._applied[key] = present
        existing, selector = self._existing(module, section), module["spec"]["selector"]
        for obj in existing:
            is_old = "moduleLoader" in module["spec"] and self._sets.key(obj) != key
            if is_old and not obj["status"]["desiredNumberScheduled"]:
                self._client.delete(path_of(obj))
        counts = {
            "desiredNumber": sum(selector.items() <= node["metadata"]["labels"].items() for node in nodes.values()),
            "availableNumber": sum(obj["status"].get("numberAvailable", 0) for obj in existing),
        }
        if counts != module.get("status", {}).get(section):
            self._client.patch(path_of(module) + "/status", {"status": {section: counts}})

    def _stop(self, module: Json, section: str) -> None:
        for obj in self._existing(module, section):
            self._client.delete(path_of(obj))
        if module.get("status", {}).get(section) and "deletionTimestamp" not in module["metadata"]:
            self._client.patch(path_of(module) + "/status", {"status": {section: None}})

    def _sync_classes(self, module: str, classes: list[Json]) -> None:
        """KMM takes over a class that is already there, and so deletes that too when the section goes."""
        wanted, existing = {each["name"]: each for each in classes}, self._classes.snapshot()
        for name, obj in existing.items():
            if obj["metadata"].get("labels", {}).get(_MODULE_NAME) == module and name not in wanted:
                self._client.delete(path_of(obj))
        for name, each in wanted.items():
            if name not in existing or _MODULE_NAME not in existing[name]["metadata"].get("labels", {}):
                obj = manifest(kinds.DEVICE_CLASS, name, spec={"selectors": each["selectors"]})
                obj["metadata"]["labels"] = {_MODULE_NAME: module}
                self._classes.absorb(self._client.apply(obj, "kmm"))
