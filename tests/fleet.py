"""One test's policy and nodes, in a lab that other tests share."""

import itertools
import json
import subprocess
import threading
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from api import kinds, labels
from api.v1alpha1.status import Status
from controller.kube.cache import Cache
from controller.objects.manifests import manifest
from controller.snapshot.node import trim_node
from hack.lab.devices import GPUS, RESOURCE, gpu_slice, is_plugin
from hack.lab.lab import COMMAND, NAMESPACE
from hack.lab.process import clean_environment, wait_for

UBUNTU, RHEL = "6.8.0-59-generic", "5.14.0-570.92.1.el9_6.x86_64"
FLATCAR, TALOS = "6.12.58-flatcar", "6.18.34-talos"
# Longer than any test, which ends it with `set_upgrade(soak="0s")`.
LONG_SOAK = {"soak": "1h"}
_numbers = itertools.count()


def image(tag):
    return f"r.example.com/xe:{tag}"


def cli(*arguments, stdin=None):
    return subprocess.run(
        [COMMAND, *map(str, arguments)], input=stdin, capture_output=True, text=True, env=clean_environment()
    )


def run(fleet, *arguments, **options):
    return cli(*arguments, f"--kubeconfig={fleet.lab.kubeconfig}", **options)


def data(fleet, *arguments, **options):
    result = run(fleet, *arguments, "-o", "json", **options)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def metric_families(operator):
    with urllib.request.urlopen(f"http://127.0.0.1:{operator.metrics_port}/metrics", timeout=60) as response:
        return list(text_string_to_metric_families(response.read().decode()))


def metrics(operator):
    return [sample for family in metric_families(operator) for sample in family.samples]


def metric(operator, name, **wanted):
    return sum(s.value for s in metrics(operator) if s.name == name and wanted.items() <= s.labels.items())


def check_conventions(status):
    Status.model_validate(status)
    conditions = {condition["type"]: condition for condition in status["conditions"]}
    assert all(condition["observedGeneration"] == status["observedGeneration"] for condition in conditions.values())
    conditions.pop("UpcomingKernelsReady", None)
    assert all(conditions[kind]["status"] == "True" for kind in conditions.keys() - {"Ready"})
    if conditions["Ready"]["status"] == "True":
        assert conditions.keys() == {"Ready"}
        if summary := status.get("kernelModule"):
            assert summary["selected"] == summary["ready"] == summary["updated"]
    assert len(json.dumps(status)) < 64_000


class Fleet:
    def __init__(self, lab, loader="Auto", name=None, soak="0s"):
        self.lab, self.client, self.kubelet, self.loader = lab, lab.client, lab.kubelet, loader
        # What `apply` gives a policy that names no soak. None leaves the field out.
        self.soak = soak
        self.pool = f"f{next(_numbers)}"
        self.name = name or self.pool
        self.names = labels.Names(self.name, NAMESPACE)
        self.path = kinds.POLICY.path(name=self.name)
        self.machines, self.cleanup = [], []
        self.most_tainted, self.tainted_sets, self.dropped, self._ready = 0, [], [], set()
        # Nodes that were seen to have lost their driver with no taint to keep workloads off.
        self.exposed = set()
        # The most nodes at once that were tainted, down or short of the device plugin's devices.
        self.most_out = 0
        self._stop = threading.Event()
        self._nodes = Cache(self.client, kinds.NODE, trim_node, labelSelector=f"fleet={self.pool}")
        self._nodes.notify = self._record
        threading.Thread(target=self._nodes.run, args=(20, self._stop), daemon=True).start()

    def _record(self):
        nodes = self._nodes.snapshot()
        tainted = {name for name, node in nodes.items() if node.has_taint(labels.UPGRADING_TAINT)}
        if tainted and tainted not in self.tainted_sets[-1:]:
            self.tainted_sets.append(tainted)
        self.most_tainted = max(self.most_tainted, len(tainted))
        short = {name for name, node in nodes.items() if (RESOURCE, str(GPUS)) not in node.allocatable}
        down = {name for name, node in nodes.items() if not node.up}
        self.most_out = max(self.most_out, len(tainted | short | down))
        ready = {name for name, node in nodes.items() if self.names.ready in node.labels}
        self.dropped += sorted((self._ready - ready) & nodes.keys())
        self.exposed |= (nodes.keys() & self.dropped) - ready - tainted
        self._ready = ready

    def add(self, count=1, kernel=UBUNTU, node_labels=None, **fields):
        node_labels = {"pool": self.pool, "fleet": self.pool, **(node_labels or {})}
        names = [f"{self.pool}-{len(self.machines) + i:03}" for i in range(count)]
        added = [self.lab.add_node(name, kernel, node_labels, **fields) for name in names]
        self.machines += added
        return added

    def join(self, count=1):
        """Adds nodes that are newer than the last edit. A Node's age is in whole seconds, and a tie counts as older."""
        second = int(time.time())
        wait_for(lambda: time.time() >= second + 1, "the next second")
        return self.add(count)

    def gpu_slice(self, node):
        return gpu_slice(node.name)

    def add_with_slices(self, *arguments):
        nodes = self.add(*arguments)
        for node in nodes:
            self.create(self.gpu_slice(node))
        return nodes

    def apply(self, driver=None, **spec):
        if driver is not None:
            spec["kernelModule"] = {"loader": self.loader, "image": image("v1"), **driver}
        holder = spec.get("kernelModule", spec)
        # A version with no upgradePolicy leaves the nodes to the admin, and must stay so.
        if self.soak and ("upgradePolicy" in holder or "version" not in holder):
            holder["upgradePolicy"] = {"soak": self.soak, **holder.get("upgradePolicy", {})}
        return self.client.apply(
            manifest(kinds.POLICY, self.name, spec={"nodeSelector": {"pool": self.pool}, **spec}), "test"
        )

    def start(self, count, driver=None, **spec):
        added = self.add(count)
        self.apply(driver or {}, **spec)
        self.wait_ready()
        return added

    def edit(self, driver=None, **spec):
        self.client.patch(self.path, {"spec": spec | ({"kernelModule": driver} if driver else {})})

    def set_upgrade(self, **fields):
        change = {"upgradePolicy": fields}
        self.edit(**({"driver": change} if "kernelModule" in self.client.get(self.path)["spec"] else change))

    def retry(self):
        assert cli("retry", self.name, "--kubeconfig", self.lab.kubeconfig).returncode == 0

    def annotate(self, key, value="true"):
        self.client.patch(self.path, {"metadata": {"annotations": {key: value}}})

    def delete(self, **options):
        self.client.delete(self.path, **options)

    def status(self):
        """Raises KeyError until the operator has seen the present spec."""
        policy = self.client.request("GET", self.path)
        check_conventions(policy["status"])
        return {policy["status"]["observedGeneration"]: policy["status"]}[policy["metadata"]["generation"]]

    def condition(self, kind):
        return next((condition for condition in self.status()["conditions"] if condition["type"] == kind), {})

    def problem(self, reason, part="kernelModule"):
        return wait_for(
            lambda: next((p for p in self.status()[part]["problems"] if p["reason"] == reason), None), reason
        )

    def wait(self, condition, what=""):
        return wait_for(condition, what)

    def wait_status(self, **fields):
        return wait_for(lambda: (status := self.status()).items() >= fields.items() and status, str(fields))

    def wait_ready(self):
        return wait_for(lambda: (status := self.status())["conditions"][0]["status"] == "True" and status, "Ready")

    def wait_reason(self, kind, reason):
        return wait_for(lambda: (found := self.condition(kind)).get("reason") == reason and found, f"{kind}={reason}")

    def wait_stalled(self):
        """And at rest."""
        return wait_for(lambda: not self.condition("Reconciling") and self.condition("Stalled"), "Stalled")

    def wait_gone(self):
        wait_for(lambda: not self.client.get(self.path), "the policy to go")

    def wait_images(self, *tags):
        wanted = [tag and image(tag) for tag in tags]
        wait_for(lambda: [machine.image() for machine in self.machines] == wanted, f"images {tags}")

    def wait_in_service(self, machine, tag):
        """It runs that driver and is open to workloads, whether or not it still soaks."""
        wait_for(
            lambda: machine.image() == image(tag) and self.is_ready(machine) and not self.taints(machine),
            f"{machine.name} to serve with {tag}",
        )

    def settle(self, soak="0s", loader=None):
        """Returns once whatever was about to happen has had the time to. Call it before asserting that nothing did.

        Another policy installs and changes a driver meanwhile, through the same operator, loader and kubelet, so the
        wait grows with the machine's load. With a `soak`, at least that long passes on the operator's clock.
        """
        witness = Fleet(self.lab, loader or self.loader, soak=soak)
        try:
            witness.start(1)
            witness.edit({"image": image("v2")})
            witness.wait_images("v2")
        finally:
            witness.close()
        witness.wait_gone()

    def node(self, machine):
        return self.client.request("GET", kinds.NODE.path(name=machine.name))

    def labels(self, machine):
        return self.node(machine)["metadata"]["labels"]

    def taints(self, machine):
        return [taint["key"] for taint in self.node(machine)["spec"].get("taints", ())]

    def is_ready(self, machine):
        return self.labels(machine).get(self.names.ready) == "true"

    def patch_node(self, machine, node_labels=None, annotations=None, **spec):
        patch = {"metadata": {"labels": node_labels or {}, "annotations": annotations or {}}, "spec": spec}
        self.client.patch(kinds.NODE.path(name=machine.name), patch)

    def get(self, kind, name, namespace=NAMESPACE):
        return self.client.get(kind.path(namespace, name))

    def module(self):
        return self.get(kinds.MODULE, self.names.module)

    def objects(self, kind, namespace=NAMESPACE):
        return list(
            self.client.items(
                kind.path(namespace), labelSelector=f"{labels.POLICY}={self.names.id},{labels.MANAGED_BY}"
            )
        )

    def daemon_set_roles(self):
        return {each["spec"]["selector"]["matchLabels"][labels.COMPONENT] for each in self.objects(kinds.DAEMON_SET)}

    def pods(self, machine, containing=""):
        found = self.client.items(kinds.POD.path(NAMESPACE), fieldSelector=f"spec.nodeName={machine.name}")
        return [pod for pod in found if containing in pod["metadata"]["name"]]

    def plugin(self, machine):
        """The plugin pod that is ready on the node, ours or KMM's; or nothing."""
        running = (p for p in self.pods(machine) if is_plugin(p) and "deletionTimestamp" not in p["metadata"])
        ready = {"type": "Ready", "status": "True"}.items()
        return next((p for p in running if any(ready <= c.items() for c in p["status"].get("conditions", ()))), None)

    def plugin_uids(self):
        return [pod and pod["metadata"]["uid"] for pod in map(self.plugin, self.machines)]

    def events(self, reason):
        selector = f"involvedObject.name={self.name},reason={reason}"
        return wait_for(
            lambda: [e["message"] for e in self.client.items(kinds.EVENT.path("default"), fieldSelector=selector)],
            reason,
        )

    def create(self, obj, path=None):
        collection = path or kinds.BY_NAME[obj["apiVersion"], obj["kind"]].path(obj["metadata"].get("namespace", ""))
        self.cleanup.append(f"{collection}/{obj['metadata']['name']}")
        return self.client.request("POST", collection, obj)

    def controller(self):
        """An ownerReference to something that makes no successor. It exists, so its pods are not collected."""
        owner = self.client.apply(manifest(kinds.CONFIG_MAP, "workloads", "default"), "test")["metadata"]
        return {"apiVersion": "v1", "kind": "ConfigMap", "name": owner["name"], "uid": owner["uid"], "controller": True}

    def workload(self, machine, name="job", resource=RESOURCE, pod_labels=None, *, bare=False, metadata=None, **spec):
        """Returns its path, once it runs. The simulated kubelet objects if a driver is unloaded under `uses: gpu`.

        It has a controller unless it is `bare`. It is bound as a scheduler would do it, since the operator takes a
        controller's pod that was made with a nodeName for one that comes back. With `nodeName=None` the real scheduler
        places it.
        """
        container = {"name": "job", "image": "job", "resources": {"limits": {resource: "1"} if resource else {}}}
        placement = {} if "nodeName" in spec else {"schedulerName": "test"}
        spec = {"containers": [container], **placement, **spec}
        pod = manifest(kinds.POD, f"{machine.name}-{name}", "default", spec=spec)
        pod["metadata"]["labels"] = {"fleet": self.pool, **({"uses": "gpu"} if pod_labels is None else pod_labels)}
        pod["metadata"] |= {"ownerReferences": [] if bare else [self.controller()], **(metadata or {})}
        self.create(pod)
        path = self.cleanup[-1]
        if placement:
            binding = {"metadata": {"name": pod["metadata"]["name"]}, "target": {"kind": "Node", "name": machine.name}}
            self.client.request("POST", f"{path}/binding", binding)
        wait_for(lambda: self.client.get(path)["status"]["phase"] == "Running", "the workload")
        return path

    def protect_workloads(self):
        selector = {"matchLabels": {"fleet": self.pool}}
        budget = {"metadata": {"name": self.pool}, "spec": {"minAvailable": 100, "selector": selector}}
        self.create(budget, "/apis/policy/v1/namespaces/default/poddisruptionbudgets")
        return self.cleanup[-1]

    def journals(self):
        return [[entry.replace(image(""), "") for entry in machine.journal] for machine in self.machines]

    def assert_no_trace(self):
        for machine in self.machines:
            node = self.node(machine)
            marks = [*node["metadata"]["labels"], *node["metadata"].get("annotations", {}), *self.taints(machine)]
            assert [mark for mark in marks if mark.startswith(labels.PREFIX) or mark == self.names.kmm_version] == []
        served = [kind for kind in kinds.CHILDREN if self.client.get(kind.path(NAMESPACE))]
        assert [(kind.name, obj["metadata"]["name"]) for kind in served for obj in self.objects(kind)] == []
        wait_for(lambda: not any(map(self.pods, self.machines)), "every pod to go")

    def close(self):
        self._stop.set()
        for machine in self.machines:
            self.kubelet.remove(machine.name)
        for path in self.cleanup:
            self.client.delete(path, gracePeriodSeconds=0)
        self.delete()
