"""A stand-in for KMM's controller, with the behaviour and the faults that were observed in the real one."""

import json
from collections.abc import Callable

from api import Json, kinds, labels
from api.v1alpha1.base import compile_re2
from controller.kube.cache import Cache
from controller.kube.client import Client, path_of
from controller.loaders.kmm.reading import FINALIZER
from controller.objects.manifests import manifest
from hack.lab.kmm_plugins import Plugins
from hack.lab.loop import Loop

_KMM = labels.KMM_PREFIX
_MAY_LOAD_MODULES = {"capabilities": {"add": ["SYS_MODULE"]}}
_TRIGGER = "imageRebuildTriggerGeneration"


def _tolerated(node: Json, tolerations: list[Json]) -> bool:
    return all(
        any(
            t.get("key", "") in ("", taint["key"]) and t.get("effect", "") in ("", taint["effect"]) for t in tolerations
        )
        for taint in node["spec"].get("taints", ())
    )


def _mapping(container: Json, kernel: str) -> Json | None:
    matching = (
        m
        for m in container["kernelMappings"]
        if m.get("literal") == kernel or (m.get("regexp") and compile_re2(m["regexp"]).search(kernel))
    )
    return next(matching, None)


def _config(container: Json, node: Json) -> Json | None:
    kernel = node["status"]["nodeInfo"]["kernelVersion"].removesuffix("+")
    if not (mapping := _mapping(container, kernel)):
        return None
    image = mapping["containerImage"] or container["containerImage"]
    listed = mapping.get("inTreeModulesToRemove", container.get("inTreeModulesToRemove", []))
    single = mapping.get("inTreeModuleToRemove") or container.get("inTreeModuleToRemove")
    return {
        "kernelVersion": kernel,
        "containerImage": image.replace("${KERNEL_FULL_VERSION}", kernel.replace("+", "_")),
        "imagePullPolicy": container.get("imagePullPolicy", ""),
        "insecurePull": any((mapping.get("registryTLS") or container.get("registryTLS", {})).values()),
        "inTreeModulesToRemove": [single] if single else listed,
        "modprobe": {"dirName": "/opt", **container["modprobe"]},
    }


class StandInKMM(Loop):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._modules, self._configs, self._images = map(self.follow, kinds.KMM)
        self._nodes, self._pods = self.follow(kinds.NODE), self.follow(kinds.POD)
        self._plugins = Plugins(self)

    def _patch(self, cache: Cache[Json], obj: Json, body: Json, subresource: str = "") -> Json:
        metadata = {"resourceVersion": obj["metadata"]["resourceVersion"], **body.pop("metadata", {})}
        cache.absorb(written := self.client.patch(path_of(obj) + subresource, {"metadata": metadata, **body}))
        return written

    def _create(self, cache: Cache[Json], obj: Json, owner: Json) -> Json:
        metadata = owner["metadata"]
        reference = {
            "apiVersion": owner["apiVersion"],
            "kind": owner["kind"],
            "name": metadata["name"],
            "uid": metadata["uid"],
        }
        obj["metadata"]["ownerReferences"] = [reference]
        cache.absorb(written := self.client.create(obj))
        return written

    def _pod(self, name: str, namespace: str, pod_labels: Json, **spec: object) -> Json:
        pod = manifest(kinds.POD, name, namespace, spec=spec)
        pod["metadata"]["labels"] = {_KMM + key: value for key, value in pod_labels.items()}
        return pod

    def _delete(self, pod: Json) -> None:
        if "deletionTimestamp" not in pod["metadata"] and (
            gone := self.client.delete(path_of(pod), pod["metadata"]["uid"])
        ):
            self._pods.absorb(gone)

    def step(self) -> None:
        modules = self._modules.snapshot()
        known = {key for config in self._configs.snapshot().values() for key in self._keys(config)}
        for node in self._nodes.snapshot().values():
            for label in node["metadata"]["labels"]:
                if "version-module." in label or "version-worker-pod." in label:
                    known.add("/".join(label.split(".")[-2:]))
        # A worker pod is cleared away even if its Module has gone.
        for pod in self._pods.snapshot().values():
            if _KMM + "worker-action" in (found := pod["metadata"].get("labels", {})):
                known.add(f"{pod['metadata']['namespace']}/{found[_KMM + 'module.name']}")
        for key in known | modules.keys():
            self._sync(*key.split("/"), module=modules.get(key))
        self._plugins.sync(list(modules.values()), self._nodes.snapshot())

    def _keys(self, config: Json) -> list[str]:
        entries = (*config.get("spec", {}).get("modules", ()), *config.get("status", {}).get("modules", ()))
        return [f"{entry['namespace']}/{entry['name']}" for entry in entries]

    def _sync(self, namespace: str, name: str, *, module: Json | None) -> None:
        deleting = module is None or "deletionTimestamp" in module["metadata"]
        if module and not deleting and FINALIZER not in module["metadata"].get("finalizers", ()):
            module = self._patch(self._modules, module, {"metadata": {"finalizers": [FINALIZER]}})
        spec = module["spec"] if module and not deleting else {}
        container, nodes = spec.get("moduleLoader", {}).get("container"), self._nodes.snapshot()
        targeted = {
            key: _config(container, node)
            for key, node in nodes.items()
            if container
            and spec["selector"].items() <= node["metadata"]["labels"].items()
            and _tolerated(node, spec.get("tolerations", []))
        }
        existing = self._find_images(module, [c for c in targeted.values() if c]) if module and container else set()
        entries = []
        for key, node in nodes.items():
            config, version = targeted.get(key), (container or {}).get("version", "")
            label = node["metadata"]["labels"].get(f"beta.{_KMM}version-worker-pod.{namespace}.{name}")

            def choose(
                old: Json | None, config: Json | None = config, label: str | None = label, version: str = version
            ) -> Json | None:
                if config is None or (version and label is None):
                    return None
                if (version and label != version) or config["containerImage"] not in existing:
                    return old
                account = spec["moduleLoader"].get("serviceAccountName", "default")
                entry = {"name": name, "namespace": namespace, "serviceAccountName": account, "config": config}
                return entry | ({"version": version} if version else {})

            entries.append(self._sync_node(namespace, name, node, choose))
        if module and deleting and not any(map(any, entries)) and FINALIZER in module["metadata"].get("finalizers", ()):
            others = [finalizer for finalizer in module["metadata"]["finalizers"] if finalizer != FINALIZER]
            self._patch(self._modules, module, {"metadata": {"finalizers": others}})
        elif module and container:
            counts = {
                "nodesMatchingSelectorNumber": len(targeted),
                "desiredNumber": sum(bool(wanted) for wanted, _ in entries),
                "availableNumber": sum(bool(w and loaded and w["config"] == loaded["config"]) for w, loaded in entries),
            }
            if {key: n for key, n in counts.items() if n} != module.get("status", {}).get("moduleLoader", {}):
                self._patch(
                    self._modules,
                    module,
                    {"status": {"moduleLoader": {k: n or None for k, n in counts.items()}}},
                    "/status",
                )

    def _find_images(self, module: Json, configs: list[Json]) -> set[str]:
        name, namespace = module["metadata"]["name"], module["metadata"]["namespace"]
        found = self._images.get(f"{namespace}/{name}")
        found = found or self._create(
            self._images, manifest(kinds.MODULE_IMAGES, name, namespace, spec={"pushBuiltImage": True}), module
        )
        before = {state["image"]: state["status"] for state in found.get("status", {}).get("imagesStates") or ()}
        trigger = module["spec"].get(_TRIGGER)
        is_triggered = trigger != found.get("status", {}).get(_TRIGGER)
        states, wanted = {} if is_triggered else dict(before), set()
        for config in configs:
            image, container = config["containerImage"], module["spec"]["moduleLoader"]["container"]
            if states.get(image) == "Exists":
                continue
            building = states.get(image) == "NeedsBuilding"
            pod_name = f"{name}-{'build' if building else 'pull-pod'}-{labels.short_hash(image)}"
            if not (pod := self._pods.get(f"{namespace}/{pod_name}")) and pod_name not in wanted:
                role = (
                    {"resource-type": "BuildImage", "module.name": name}
                    if building
                    else {"pull-pod-type": "until-success"}
                )
                containers = [{"name": "job", "image": "builder" if building else image, "args": [image]}]
                fields = {"restartPolicy": "Never", "tolerations": module["spec"].get("tolerations", [])}
                self._create(
                    self._pods,
                    self._pod(pod_name, namespace, role | {"image-owner": name}, containers=containers, **fields),
                    found,
                )
            wanted.add(pod_name)
            builds = "build" in (_mapping(container, config["kernelVersion"]) or {})
            if pod and pod["status"]["phase"] == "Succeeded":
                states[image] = "Exists"
            elif pod and builds and "ImagePullBackOff" in json.dumps(pod["status"]):
                states[image] = "NeedsBuilding"
        if states != before or is_triggered:
            listed = [{"image": image, "status": status} for image, status in states.items()]
            self._patch(self._images, found, {"status": {"imagesStates": listed, _TRIGGER: trigger}}, "/status")
        for pod in self._pods.snapshot().values():
            if (
                pod["metadata"].get("labels", {}).get(_KMM + "image-owner") == name
                and pod["metadata"]["name"] not in wanted
            ):
                self._delete(pod)
        return {image for image, status in states.items() if status == "Exists"}

    def _sync_node(
        self, namespace: str, name: str, node: Json, choose: Callable[[Json | None], Json | None]
    ) -> tuple[Json | None, Json | None]:
        node_name, boot = node["metadata"]["name"], node["status"]["nodeInfo"]["bootID"]
        config = self._configs.get(node_name)

        def entry(part: str) -> tuple[Json | None, list[Json]]:
            listed = (config or {}).get(part, {}).get("modules") or []
            ours = next((e for e in listed if (e["namespace"], e["name"]) == (namespace, name)), None)
            return ours, [e for e in listed if e is not ours]

        old, others = entry("spec")
        if (wanted := choose(old)) != old:
            config = config or self._create(self._configs, manifest(kinds.NODE_MODULES, node_name, spec={}), node)
            config = self._patch(self._configs, config, {"spec": {"modules": others + [wanted] * bool(wanted)}})
        loaded, others = entry("status")
        now_loaded = (
            self._work(f"{namespace}/kmm-worker-{node_name}-{name}", config, wanted, loaded, boot) if config else None
        )
        if config and now_loaded != loaded:
            self._patch(
                self._configs, config, {"status": {"modules": others + [now_loaded] * bool(now_loaded)}}, "/status"
            )
        self._label(node, f"{namespace}.{name}", wanted, now_loaded)
        return wanted, now_loaded

    def _work(self, key: str, config: Json, wanted: Json | None, loaded: Json | None, boot: str) -> Json | None:
        """Returns the entry that status should now hold."""
        if pod := self._pods.get(key):
            annotations, loads = (
                pod["metadata"]["annotations"],
                pod["metadata"]["labels"][_KMM + "worker-action"] == "Load",
            )
            entry = json.loads(annotations["entry"])
            if pod["status"]["phase"] == "Succeeded" and "deletionTimestamp" not in pod["metadata"]:
                result = entry | {"bootId": boot} if loads else None
                if result == loaded:
                    self._delete(pod)
                return result
            if (loads and entry != wanted) or (not loads and loaded is None):
                self._delete(pod)
            return None if loaded and not wanted and loaded["bootId"] != boot else loaded
        stale = loaded is not None and loaded["bootId"] != boot
        changed = loaded is not None and (wanted is None or wanted["config"] != loaded["config"])
        if loaded and not wanted and stale:
            return None
        unloads = (
            loaded
            and changed
            and (not wanted or wanted["config"]["kernelVersion"] == loaded["config"]["kernelVersion"])
        )
        if (entry := loaded if unloads else wanted) and (changed or stale or not loaded):
            namespace, pod_name = key.split("/")
            pod = self._pod(
                pod_name,
                namespace,
                {"module.name": entry["name"], "worker-action": "Unload" if unloads else "Load"},
                nodeName=config["metadata"]["name"],
                restartPolicy="OnFailure",
                serviceAccountName=entry["serviceAccountName"],
                initContainers=[{"name": "image-extractor", "image": entry["config"]["containerImage"]}],
                containers=[{"name": "worker", "image": "kmm-worker", "securityContext": _MAY_LOAD_MODULES}],
            )
            pod["metadata"]["annotations"] = {
                _KMM + "worker-config": json.dumps(entry["config"]),
                "entry": json.dumps(entry),
            }
            self._create(self._pods, pod, config)
        return loaded

    def _label(self, node: Json, module: str, wanted: Json | None, loaded: Json | None) -> None:
        found, ready = node["metadata"]["labels"], f"{_KMM}{module}.ready"
        worker, schedule = (f"beta.{_KMM}version-{role}-pod.{module}" for role in ("worker", "schedule"))
        version = found.get(f"{_KMM}version-module.{module}")
        changes: dict[str, str | None] = {}
        if not wanted and not loaded and ready in found:
            changes = {ready: None, f"{_KMM}{module}.version.ready": None}
        elif wanted and loaded and wanted["config"] == loaded["config"] and ready not in found:
            changes = {ready: "", f"{_KMM}{module}.version.ready": loaded.get("version", "")}
        elif found.get(schedule, version) != version:
            changes = {schedule: None}
        elif found.get(worker, version) != version:
            plugin = any(
                pod["spec"].get("nodeName") == node["metadata"]["name"]
                and _KMM + "role" in pod["metadata"].get("labels", {})
                and pod["metadata"]["labels"].get(_KMM + "module.name") == module.partition(".")[2]
                for pod in self._pods.snapshot().values()
            )
            changes = {} if plugin else {worker: None}
        elif version and worker not in found and ready not in found:
            changes = {worker: version, schedule: version}
        if changes:
            self._patch(self._nodes, node, {"metadata": {"labels": changes}})
