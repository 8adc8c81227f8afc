"""KMM's controllers and workers, with the habits of the real ones: it unloads whatever it is not told to keep."""

import re

from api import kinds, labels
from controller.loaders.kmm.reading import FINALIZER, Entry, NodeModule
from controller.objects.manifests import manifest
from controller.operands.intel.gpus import DEVICE_PLUGIN, DRA_PLUGIN
from controller.snapshot.pod import SUCCEEDED
from controller.snapshot.problem import Problem
from tests.simulation import kernel
from tests.simulation.host import Build, fate
from tests.simulation.kubelet import tolerates
from tests.simulation.operator import NAMESPACE

LOADER = "KMM"
_PREFIX = labels.KMM_PREFIX
_SECTIONS = {"devicePlugin": ("device-plugin", DEVICE_PLUGIN), "dra": ("dra", DRA_PLUGIN)}
_NOTHING = NodeModule()


def _labels(module):
    """The version that is asked for; KMM's copies of it, for its worker and its plugin; and its ready label."""
    suffix = f"{NAMESPACE}.{module}"
    copies = (f"beta.{_PREFIX}version-{role}-pod.{suffix}" for role in ("worker", "schedule"))
    return f"{_PREFIX}version-module.{suffix}", *copies, f"{_PREFIX}{suffix}.ready"


def _container(spec):
    return spec.get("moduleLoader", {}).get("container", {})


def _entry(container, version):
    """What the Module gives a node of this kernel, and whether KMM would build that."""
    for mapping in container["kernelMappings"]:
        if mapping.get("literal") == version or ("regexp" in mapping and re.search(mapping["regexp"], version)):
            image = (mapping["containerImage"] or container["containerImage"]).replace("$KERNEL_VERSION", version)
            modprobe, remove = container["modprobe"], container.get("inTreeModulesToRemove", ())
            entry = Entry(
                container.get("version", ""),
                version,
                image,
                modprobe["moduleName"],
                tuple(mapping.get("inTreeModulesToRemove", remove)),
                tuple(modprobe.get("modulesLoadingOrder", ())),
                tuple(modprobe.get("parameters", ())),
                modprobe.get("firmwarePath", ""),
            )
            return entry, "build" in mapping or "sign" in mapping
    return None, False


class KMM:
    def __init__(self, world):
        self.world, self.running, self.stirred = world, True, False
        # By Module, for every one that there has been: its policy, its labels, and the states of its images.
        self.policies, self.labels, self.images = {}, {}, {}

    def _spec(self, name):
        module = self.world.objects[kinds.MODULE].get(name)
        return module["spec"] if module and "deletionTimestamp" not in module["metadata"] else {}

    def sync_modules(self):
        world, stirred, self.stirred = self.world, self.stirred, False
        if not self.running or not stirred:
            return
        for name, module in list(world.objects[kinds.MODULE].items()):
            metadata = module["metadata"]
            self.policies[name], self.labels[name] = metadata["labels"][labels.POLICY], _labels(name)
            if "deletionTimestamp" not in metadata:
                self.images.setdefault(name, {})
                if "finalizers" not in metadata:
                    world.edit_metadata(module, finalizers=[FINALIZER])
            elif not any((NAMESPACE, name) in host.kmm for host in world.hosts.values()):
                world.edit_metadata(module, finalizers=[])
                world.delete(module)
                self.images.pop(name, None)
        for name in self.policies:
            self._sync_plugins(name, self._spec(name))

    def _sync_plugins(self, name, spec):
        """One DaemonSet for each version. Only that of the Module's present version is kept up to date."""
        world, version = self.world, _container(spec).get("version", "")
        _, _, schedule, ready = self.labels[name]
        for section, (role, operand) in _SECTIONS.items():
            prefix = f"{name}-kmm-{section}-"
            if section not in spec:
                for key in [key for key in world.objects[kinds.DAEMON_SET] if key.startswith(prefix)]:
                    world.delete(world.objects[kinds.DAEMON_SET][key])
                continue
            selector = {ready: "", **({schedule: version} if version else {})} if _container(spec) else spec["selector"]
            pod = {"nodeSelector": selector, "tolerations": spec["tolerations"]}
            template = {
                "metadata": {"labels": {_PREFIX + "module.name": name, _PREFIX + "role": role}},
                "spec": pod | {"containers": [{"name": role} | spec[section]["container"]]},
            }
            live = world.objects[kinds.DAEMON_SET].get(prefix + version)
            if not live or live["spec"]["template"] != template:
                fields = {"updateStrategy": {"type": "RollingUpdate"}, "template": template}
                notes = {"policy": self.policies[name], "operand": operand}
                world.apply(manifest(kinds.DAEMON_SET, prefix + version, NAMESPACE, spec=fields, **notes))
            if _container(spec):
                self._delete_unused_plugins(prefix, but=version)

    def _delete_unused_plugins(self, prefix, but):
        world = self.world
        for key, daemon_set in list(world.objects[kinds.DAEMON_SET].items()):
            if key.startswith(prefix) and key != prefix + but:
                selector = daemon_set["spec"]["template"]["spec"]["nodeSelector"].items()
                if not any(selector <= host.node.labels.items() for host in world.hosts.values()):
                    world.delete(daemon_set)

    def sync_host(self, host):
        for name in self.policies if self.running else ():
            key = NAMESPACE, name
            before = host.kmm.get(key, _NOTHING)
            if self._has_work(host, name, before) and not self.world.dawdles(host):
                after = self._work(host, name, before._replace(wanted=self._choose(host, name, before.wanted)))
                if after != before:
                    others = {other: value for other, value in host.kmm.items() if other != key}
                    host.kmm = others | ({key: after} if after.wanted or after.loaded else {})
                    self.world.changed = host.stirred = True
                    self.stirred |= key not in host.kmm
                self._label(host, name, after)

    def _has_work(self, host, name, entry):
        found = host.node.labels
        return entry != _NOTHING or _container(self._spec(name)) or any(key in found for key in self.labels[name])

    def _choose(self, host, name, old):
        spec, node = self._spec(name), host.node
        container = _container(spec)
        is_targeted = container and spec["selector"].items() <= node.labels.items()
        is_targeted = is_targeted and all(tolerates(spec["tolerations"], taint) for taint in node.taints)
        entry, built = _entry(container, node.kernel) if is_targeted else (None, False)
        exists = self._find_image(host, name, entry and entry.image, built)
        label = node.labels.get(self.labels[name][1])
        if not entry or (entry.version and label is None):
            return None
        return entry if exists and (not entry.version or label == entry.version) else old

    def _find_image(self, host, name, image, built):
        """An image that is missing, and is not to be built, leaves a pod that tries for ever to pull it."""
        world, pull = self.world, host.processes.get(pod_name := f"{name}-pull-{host.name}")
        if pull and pull.container["image"] != image:
            world.remove_pod(host, pull)
            pull = None
        if not image:
            return False
        exists = fate(image) != "missing"
        if (exists or built) and image not in self.images.get(name, {}):
            self.images[name] = self.images.get(name, {}) | {image: "Exists" if exists else "DoesNotExist"}
            world.changed = True
        elif not exists and not built and not pull and host.node.up:
            found = {_PREFIX + "pull-pod-type": "until-success", _PREFIX + "image-owner": name}
            spec = {"containers": [{"name": "puller", "image": image}]}
            world.oracle.troubled(host)
            pull = world.create_pod(host, {"name": pod_name, "labels": found}, spec, "")
            world.edit_pod(host, pull, waiting=Problem("ImagePullFailed", f"Image {image} cannot be pulled."))
        return exists

    def _work(self, host, name, entry):
        """One worker pod at a time. One that unloads is never called off."""
        world, boot, (wanted, loaded, loaded_in) = self.world, host.node.boot, entry
        worker = host.processes.get(pod_name := f"kmm-worker-{host.name}-{name}")
        if loaded and loaded_in != boot and (not wanted or wanted[1:] != loaded[1:]):
            entry, loaded = NodeModule(wanted), None
        if worker:
            action, subject = worker.spec["task"]
            if (action == "Load" and subject != wanted) or (action == "Unload" and not loaded):
                world.edit_pod(host, worker, terminating=True)
            if worker.pod.terminating or not host.is_alive or host.stalled:
                return entry
            return self._run_worker(host, name, worker, entry)
        if loaded and (not wanted or wanted[1:] != loaded[1:]):
            task = "Unload", loaded
        elif wanted and (not loaded or loaded_in != boot):
            task = "Load", wanted
        else:
            return entry._replace(loaded=wanted) if loaded else entry
        found = {_PREFIX + "module.name": name, _PREFIX + "worker-action": task[0]}
        world.create_pod(host, {"name": pod_name, "labels": found}, {"containers": [], "task": task}, "")
        return entry

    def _run_worker(self, host, name, worker, entry):
        world, policy, (action, subject) = self.world, self.policies[name], worker.spec["task"]
        if worker.boot == host.node.boot and (host.busy or host.sealed or "ModuleInUse" not in worker.pod.crash):
            return entry
        worker.boot = host.node.boot
        if action == "Unload":
            outcome = kernel.unload(world, host, subject.module, policy)
        elif subject.kernel != host.node.kernel:
            outcome = "KernelMismatch"
        else:
            settings = subject.parameters, subject.order, subject.firmware
            build = Build(subject.module, subject.image, *settings, LOADER, policy)
            world.oracle.claiming(host, build)
            outcome = kernel.unload(world, host, subject.module, policy)
            outcome = kernel.insert(world, host, build) if outcome == SUCCEEDED else outcome
        if outcome != SUCCEEDED:
            world.oracle.troubled(host)
            world.log(f"{host.name}: KMM's {action} of {subject.image}: {outcome or 'never ends'}")
            world.edit_pod(host, worker, crash=outcome, crash_looping=bool(outcome))
            return entry
        world.remove_pod(host, worker)
        return NodeModule(entry.wanted, subject, host.node.boot) if action == "Load" else NodeModule(entry.wanted)

    def _label(self, host, name, entry):
        found, (asked, worker, schedule, ready) = host.node.labels, self.labels[name]
        version, changes = found.get(asked), {}
        if not entry.wanted and not entry.loaded and ready in found:
            changes = {ready: None}
        elif entry.wanted and entry.wanted == entry.loaded and ready not in found:
            changes = {ready: ""}
        elif found.get(schedule, version) != version:
            changes = {schedule: None}
        elif found.get(worker, version) != version:
            has_plugin = any(each.daemon_set.startswith(f"{name}-kmm-") for each in host.processes.values())
            changes = {} if has_plugin else {worker: None}
        elif version and worker not in found and ready not in found:
            changes = {worker: version, schedule: version}
        elif version and worker in found and schedule not in found:
            changes = {schedule: version}
        if changes:
            self.world.relabel(host, changes)
