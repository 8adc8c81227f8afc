"""The part of the KMM stand-in that runs a Module's device plugin or DRA driver."""

from api import Json, kinds, labels
from controller.kube.client import path_of
from controller.objects.manifests import manifest
from hack.lab.loop import Loop

_KMM = labels.KMM_PREFIX
_ROLES = {"devicePlugin": "device-plugin", "dra": "dra"}


def _daemon_set(module: Json, section: str) -> Json:
    name, namespace, spec = module["metadata"]["name"], module["metadata"]["namespace"], module["spec"]
    version = spec.get("moduleLoader", {}).get("container", {}).get("version", "")
    nodes = {f"{_KMM}{namespace}.{name}.ready": ""} if "moduleLoader" in spec else spec["selector"]
    nodes = nodes | ({f"beta.{_KMM}version-schedule-pod.{namespace}.{name}": version} if version else {})
    selector = {_KMM + "module.name": name, _KMM + "role": _ROLES[section], "version": version}
    container = {"name": "plugin", **spec[section]["container"]}
    pod = {"nodeSelector": nodes, "tolerations": spec.get("tolerations", []), "volumes": spec[section]["volumes"]}
    pod |= {"serviceAccountName": spec[section]["serviceAccountName"], "containers": [container]}
    template = {"metadata": {"labels": selector}, "spec": pod}
    obj = manifest(
        kinds.DAEMON_SET,
        f"{name}-kmm{version}",
        namespace,
        spec={"selector": {"matchLabels": selector}, "template": template},
    )
    obj["metadata"]["labels"] = selector
    return obj


class Plugins:
    def __init__(self, loop: Loop) -> None:
        self._client, self._sets, self._classes = (
            loop.client,
            loop.follow(kinds.DAEMON_SET),
            loop.follow(kinds.DEVICE_CLASS),
        )

    def sync(self, modules: list[Json], nodes: dict[str, Json]) -> None:
        live = [m for m in modules if "deletionTimestamp" not in m["metadata"]]
        running = {(m["metadata"]["name"], _ROLES[s]): (m, s) for m in live for s in _ROLES if s in m["spec"]}
        available = dict.fromkeys(running, 0)
        for obj in self._sets.snapshot().values():
            found = obj["metadata"].get("labels", {})
            if (key := (found.get(_KMM + "module.name"), found.get(_KMM + "role"))) in running:
                available[key] += obj["status"].get("numberAvailable", 0)
            elif key[1]:
                self._client.delete(path_of(obj))
        classes = {c["name"]: c for m in live for c in m["spec"].get("dra", {}).get("deviceClasses", ())}
        for name, obj in self._classes.snapshot().items():
            if _KMM + "module.name" in obj["metadata"].get("labels", {}) and name not in classes:
                self._client.delete(path_of(obj))
        for name in classes.keys() - self._classes.snapshot().keys():
            obj = manifest(kinds.DEVICE_CLASS, name, spec={"selectors": classes[name]["selectors"]})
            obj["metadata"]["labels"] = {_KMM + "module.name": "any"}
            self._classes.absorb(self._client.create(obj))
        for key, (module, section) in running.items():
            if not self._sets.get(self._sets.key(obj := _daemon_set(module, section))):
                self._sets.absorb(self._client.create(obj))
            desired = sum(
                module["spec"]["selector"].items() <= node["metadata"]["labels"].items() for node in nodes.values()
            )
            counts = {"desiredNumber": desired, "availableNumber": available[key]}
            if counts != module.get("status", {}).get(section):
                self._client.patch(path_of(module) + "/status", {"status": {section: counts}})
