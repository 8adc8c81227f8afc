"""One simulated kubelet for every simulated node. No container runs: it writes the statuses that a real one would."""

import json
import threading
import time
import uuid

import yaml

from api import Json, kinds, labels
from controller.kube.client import STRATEGIC_MERGE, ApiError, Client, path_of
from controller.snapshot.clock import format_time
from controller.snapshot.pod import BOOT_CONTAINER, POST_LOAD, PRE_UNLOAD, PULL
from hack.lab.builds import Builds
from hack.lab.devices import GPUS, RESOURCE, Devices, is_dra_plugin, is_plugin
from hack.lab.loop import Loop
from hack.lab.machine import FROM_HOST, Hung, Machine
from hack.lab.other_vendors import OtherVendors, is_other_dra_plugin, offer_of

# Failures after which the real agent exits 0, since trying again cannot help.
_FINAL = ("Succeeded", "NoCPUSupport", "NoDevice")
_FREEZE_SECONDS = 1


def _now(machine: Machine) -> str:
    return format_time(time.time() + machine.clock_skew)


def _label(pod: Json, name: str) -> str:
    return str(pod["metadata"].get("labels", {}).get(name, ""))


def _init_container(pod: Json, *names: str) -> Json:
    return next((each for each in pod["spec"].get("initContainers", ()) if each["name"] in names), {})


def _driver_image(pod: Json) -> str:
    if '"source":"Host"' in _init_container(pod, "agent").get("command", [""])[-1]:
        return FROM_HOST
    return str(_init_container(pod, "driver", "image-extractor").get("image", ""))


def _is_a_driver_operand(pod: Json) -> bool:
    return bool(_label(pod, labels.OPERAND) and _label(pod, labels.DRIVER))


def _needs_the_driver(pod: Json) -> bool:
    return _label(pod, "uses") == "gpu" or pod["spec"]["containers"][0]["name"] == "xpumd"


class Kubelet(Loop):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self.machines: dict[str, Machine] = {}
        self.pushed: set[str] = set()
        self.builds = Builds(self.pushed)
        # Things that must never happen, whatever the test.
        self.violations: list[str] = []
        self._pods = self.follow(kinds.POD)
        self._seen: dict[str, Json] = {}
        self._ran: dict[str, tuple[str, Json, Json | None]] = {}
        self._touched: set[str] = set()
        self._removed: set[str] = set()
        self._by_node: dict[str, list[Json]] = {}
        self._devices = Devices(client)
        self._other_vendors = OtherVendors(client)
        # When each node that has a driver which freezes is next looked at.
        self._freezing: dict[str, float] = {}

    def add_node(self, machine: Machine, node_labels: dict[str, str], taints: list[Json], status: Json) -> None:
        self.machines[machine.name] = machine
        standard = {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64", "kubernetes.io/hostname": machine.name}
        room = {"cpu": "64", "memory": "256Gi", "pods": "110", RESOURCE: str(GPUS), "gpu.intel.com/monitoring": "1"}
        metadata = {"name": machine.name, "labels": standard | node_labels}
        machine.architecture = (standard | node_labels)["kubernetes.io/arch"]
        status = {**self._node_status(machine), "capacity": room, "allocatable": room, **status}
        self.client.request(
            "POST", kinds.NODE.path(), {"metadata": metadata, "spec": {"taints": taints}, "status": status}
        )

    def _node_status(self, machine: Machine) -> Json:
        ready = {"type": "Ready", "status": machine.readiness(), "lastTransitionTime": _now(machine)}
        return {"conditions": [ready], "nodeInfo": {"kernelVersion": machine.kernel, "bootID": machine.boot}}

    def touch(self, *names: str) -> None:
        """Has the pods of these nodes, or of all, looked at again; whatever had failed runs again."""
        with self.lock:
            self._touched |= set(names or self.machines)
        self.wake.set()

    def _report(self, machine: Machine) -> None:
        self.client.patch(kinds.NODE.path(name=machine.name) + "/status", {"status": self._node_status(machine)})
        self.touch(machine.name)

    def set_up(self, name: str, up: bool) -> None:
        with self.lock:
            self.machines[name].up = up
            self._report(self.machines[name])

    def reboot(self, name: str, kernel: str = "", *, start_pods: bool = True) -> None:
        """As on a real node, it never shows NotReady, and its pods' statuses stay stale until they start again."""
        with self.lock:
            machine = self.machines[name]
            machine.boot, machine.kernel, machine.up = str(uuid.uuid4()), kernel or machine.kernel, True
            machine.loaded, machine.bound = {}, {}
            machine.sealed = machine.reboot_asked = False
            machine.journal.append("reboot")
            self._report(machine)
            machine.up = start_pods

    def heartbeat(self, name: str) -> None:
        beat = {"type": "Ready", "lastHeartbeatTime": format_time(time.time() + uuid.uuid4().int % 10**6)}
        self.client.patch(kinds.NODE.path(name=name) + "/status", {"status": {"conditions": [beat]}}, STRATEGIC_MERGE)

    def remove(self, name: str) -> None:
        """As a cloud and the pod garbage collector would."""
        self.client.delete(kinds.NODE.path(name=name))
        with self.lock:
            self._removed.add(name)
            self.machines.pop(name, None)
        self.touch(name)

    def push(self, image: str) -> None:
        self.pushed.add(image)
        self.touch()

    def step(self) -> None:
        pods, changed = self._pods.snapshot(), set[str]()
        for key in self._seen.keys() - pods.keys():
            gone = self._seen.pop(key)
            self._ran.pop(gone["metadata"]["uid"], None)
            if is_plugin(gone) or (offer_of(gone) and "nodeName" in gone["spec"]):
                changed.add(gone["spec"]["nodeName"])
        changed |= {pod["spec"].get("nodeName", "") for key, pod in pods.items() if self._seen.get(key) is not pod}
        self._by_node = {name: [] for name in changed | self._touched}
        for pod in pods.values():
            self._by_node.get(pod["spec"].get("nodeName", ""), []).append(pod)
        for name, on_node in self._by_node.items():
            if (machine := self.machines.get(name)) and machine.up:
                self._sync_node(machine, on_node)
            elif name in self._removed:
                for pod in on_node:
                    if pod["metadata"].get("deletionGracePeriodSeconds") != 0:
                        self.client.delete(path_of(pod), pod["metadata"]["uid"], gracePeriodSeconds=0)
            self._touched.discard(name)
        for name in [name for name, due in self._freezing.items() if due <= time.monotonic()]:
            self._freeze(name)

    def _sync_node(self, machine: Machine, pods: list[Json]) -> None:
        try:
            for pod in pods:
                self._sync(pod, machine, retry=machine.name in self._touched)
        except Hung:
            self.set_up(machine.name, False)
            return
        if machine.reboot_asked:
            self.reboot(machine.name)
            return
        plugins = [pod for pod in pods if is_plugin(pod) and self._is_running(pod)]
        if len(plugins) > 1:
            self.violations.append(f"{machine.name}: two plugins ran at once")
        self._devices.publish(machine.name, plugins, gone=machine.gpus_gone)
        others = [pod for pod in pods if offer_of(pod) and self._is_running(pod)]
        if len(others) > len(set(map(offer_of, others))):
            self.violations.append(f"{machine.name}: two plugins offered the same at once")
        self._other_vendors.publish(machine.name, others)
        if machine.will_freeze() and machine.name not in self._freezing:
            self._freeze_soon(machine.name)

    def _is_running(self, pod: Json) -> bool:
        ran = self._ran.get(pod["metadata"]["uid"])
        return "deletionTimestamp" not in pod["metadata"] and ran is not None and ran[1]["started"]

    def _freeze_soon(self, name: str) -> None:
        self._freezing[name] = time.monotonic() + _FREEZE_SECONDS
        timer = threading.Timer(_FREEZE_SECONDS, self.wake.set)
        timer.daemon = True
        timer.start()

    def _freeze(self, name: str) -> None:
        """Only an untainted node freezes, so that the failure comes after the load however busy the lab is."""
        machine, node = self.machines.get(name), self.client.get(kinds.NODE.path(name=name))
        del self._freezing[name]
        if machine and node and machine.will_freeze():
            if any(taint["key"] == labels.UPGRADING_TAINT for taint in node["spec"].get("taints", ())):
                self._freeze_soon(name)
            else:
                self.set_up(name, False)

    def _sync(self, pod: Json, machine: Machine, *, retry: bool) -> None:
        metadata, neighbours = pod["metadata"], self._by_node[machine.name]
        if "deletionTimestamp" in metadata:
            running = [p for p in neighbours if "deletionTimestamp" not in p["metadata"]]
            # A real kubelet cannot end a pod that holds a claim unless the DRA plugin is there to release it.
            stuck = pod["spec"].get("resourceClaims") and pod["status"].get("phase") == "Running"
            can_release = any(is_dra_plugin(each) or is_other_dra_plugin(each) for each in running)
            if metadata["deletionGracePeriodSeconds"] and not (stuck and not can_release):
                if stuck and metadata.get("finalizers"):
                    self.client.patch(path_of(pod) + "/status", {"status": {"phase": "Succeeded"}})
                self.client.delete(path_of(pod), metadata["uid"], gracePeriodSeconds=0)
        elif pod["status"].get("phase") not in ("Succeeded", "Failed"):
            boot, status, sent = self._ran.get(metadata["uid"], ("", {}, None))
            if boot and boot != machine.boot and machine.skips_init and status["started"]:
                status = status | {"containerStatuses": [c | {"restartCount": 1} for c in status["containerStatuses"]]}
            elif boot != machine.boot or (retry and not status["started"]):
                before = len(machine.journal)
                status = self._run_pod(pod, machine)
                if any(entry.startswith("unload") for entry in machine.journal[before:]):
                    self._note_unload(machine)
            status = self._probe(pod, machine, status)
            self._ran[metadata["uid"]] = machine.boot, status, sent
            if status != sent:
                self._send(pod, machine, status)
                self._ran[metadata["uid"]] = machine.boot, status, status
        self._seen[self._pods.key(pod)] = pod

    def _send(self, pod: Json, machine: Machine, status: Json) -> None:
        ready = "True" if status["ready"] else "False"
        conditions = [
            {"type": t, "status": ready, "lastTransitionTime": _now(machine)} for t in ("Ready", "ContainersReady")
        ]
        fields = {key: status[key] for key in ("phase", "initContainerStatuses", "containerStatuses")}
        try:
            body = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": fields | {"conditions": conditions}}
            self.client.patch(path_of(pod) + "/status", body)
        except ApiError as error:
            if error.status not in (404, 409, 422):
                raise

    def _note_unload(self, machine: Machine) -> None:
        # The cache may still show a pod that has gone, so the server has the last word.
        if any(map(_needs_the_driver, self._by_node[machine.name])):
            on_node = self.client.items(kinds.POD.path(), fieldSelector=f"spec.nodeName={machine.name}")
            for pod in filter(_needs_the_driver, on_node):
                self.violations.append(f"{machine.name}: unloaded under pod {pod['metadata']['name']}")

    def _probe(self, pod: Json, machine: Machine, status: Json) -> Json:
        if (is_plugin(pod) or _is_a_driver_operand(pod)) and status["started"]:
            is_unready = machine.plugin_unready if is_plugin(pod) else machine.driver_operands_unready
            mains = [c | {"ready": "running" in c["state"] and not is_unready} for c in status["containerStatuses"]]
            return status | {"ready": all(c["ready"] for c in mains), "containerStatuses": mains}
        if _label(pod, labels.COMPONENT) not in ("loader", "proof") or not status["started"]:
            return status
        ready = not machine.probe_is_late and machine.holds(
            json.loads(_init_container(pod, "agent")["command"][2]), _driver_image(pod)
        )
        mains = [c | {"ready": ready} if c["name"] == "sleep" else c for c in status["containerStatuses"]]
        return status | {"ready": all(c["ready"] for c in mains), "containerStatuses": mains}

    def _run_container(self, pod: Json, container: Json, machine: Machine) -> tuple[int, str] | None:
        """Its exit code and termination message, or None if it runs on."""
        image = _driver_image(pod) or container["image"]
        command, arguments = container.get("command", []), container.get("args", [])
        if _label(pod, labels.COMPONENT) == "build":
            return self.builds.run(pod, container, machine)
        if machine.is_short_of_memory and "dkms" in command:
            return 137, ""
        if command[:1] == ["kmod-agent"]:
            if command[1] == "load" and "hangs" in image:
                return None
            request = json.loads(command[2])
            if command[1] == "load" and machine.loaded.get(request["module"], ("",))[0] == "KMM":
                self.violations.append(f"{machine.name}: the agent loaded over KMM's module")
            reason, message, details = machine.agent(command[1], request, image)
            report = {"bootID": machine.boot, "kernel": machine.kernel, "reason": reason, "message": message}
            text, machine.garble = (
                machine.garble or json.dumps(report | ({"details": details} if details else {})),
                None,
            )
            return int(reason not in _FINAL), text
        if (action := _label(pod, labels.KMM_PREFIX + "worker-action")) and container["name"] == "worker":
            config = yaml.safe_load(pod["metadata"]["annotations"][labels.KMM_PREFIX + "worker-config"])
            module = config["modprobe"]["moduleName"]
            if action == "Unload":
                return int(machine.unload(module)[0] != "Succeeded"), ""
            if machine.loaded.get(module, ("",))[0] == "agent":
                self.violations.append(f"{machine.name}: KMM loaded over the agent's module")
            if "hangs" in image:
                return None
            return int(machine.load_by_kmm(config, image)[0] != "Succeeded"), ""
        if _label(pod, labels.KMM_PREFIX + "resource-type"):
            return (0, "") if self.pushed.intersection(arguments) else None
        if container["name"] == BOOT_CONTAINER:
            return int(container["command"][-1] != machine.boot), ""
        if (role := _label(pod, labels.COMPONENT)) in (POST_LOAD, PRE_UNLOAD):
            return machine.run_hook(role, container["image"])
        if "crashes" in container["image"] and role != PULL:
            return 1, ""
        if _label(pod, labels.COMPONENT) == "verify":
            return None if "hangs" in container["image"] else machine.verify()
        ends = container in pod["spec"].get("initContainers", ()) or pod["spec"]["restartPolicy"] != "Always"
        return (0, "") if ends else None

    def _run_pod(self, pod: Json, machine: Machine) -> Json:
        spec, statuses, blocked, phase = pod["spec"], [], False, "Pending"
        inits = spec.get("initContainers", [])
        for container in (*inits, *spec["containers"]):
            is_init = container in inits
            status = {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "restartCount": 0,
                "ready": False,
            }
            statuses.append(status)
            is_absent = "missing" in container["image"] and container["image"] not in self.pushed
            is_refused = container["image"] in machine.cannot_pull or self.builds.cannot_pull(pod, container)
            blocked |= container["image"] in machine.downloading
            if blocked or is_absent or is_refused:
                status["state"] = {"waiting": {"reason": "PodInitializing" if blocked else "ImagePullBackOff"}}
                blocked |= is_init
                continue
            machine.pulled.add(container["image"])
            ended = self._run_container(pod, container, machine)
            if ended is None:
                status |= {"state": {"running": {"startedAt": _now(machine)}}, "ready": not is_init}
                blocked, phase = is_init, "Pending" if is_init else "Running"
                continue
            terminated = {"terminated": {"exitCode": ended[0], "message": ended[1]}}
            status["state"], blocked = terminated, is_init and bool(ended[0])
            if not ended[0]:
                phase = "Pending" if is_init else "Succeeded"
            elif spec["restartPolicy"] == "Never":
                phase = "Failed"
            else:
                status |= {
                    "state": {"waiting": {"reason": "CrashLoopBackOff"}},
                    "lastState": terminated,
                    "restartCount": 1,
                }
                phase = "Pending" if is_init else "Running"
        running = [each["ready"] for each in statuses[len(inits) :]]
        ready, started = all(running), any(running) and spec["restartPolicy"] == "Always"
        split = {"initContainerStatuses": statuses[: len(inits)], "containerStatuses": statuses[len(inits) :]}
        return {"phase": phase, "ready": ready, "started": started, **split}
