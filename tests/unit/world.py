"""A cluster in memory for the real planner to act on: slow controllers, stale caches, reboots and lost writes."""

import re
from dataclasses import dataclass, field

from api import kinds, labels
from controller.loaders.kmm.reading import FINALIZER, LOAD_POD, Entry, NodeModule
from controller.objects.manifests import identity
from controller.operands.intel.gpus import DEVICE_PLUGIN, DRA_PLUGIN, MONITOR
from controller.planning.cluster import plan_cluster
from controller.snapshot import pod as roles
from controller.snapshot.clock import Clock, format_time
from controller.snapshot.node import UPGRADING, Node
from controller.snapshot.pod import Pod, Report
from controller.snapshot.policy import trim_policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Settings, Snapshot
from controller.snapshot.workload import Workload
from controller.status.policy import build_status
from controller.stored.state_format import decode

NAMES = labels.Names("p", "ns")
KERNELS = ("6.8.0-a", "6.9.0-b")


@dataclass
class Host:
    node: Node
    loaded: tuple[str, str] | None = None  # by whom, and which image
    consumer: bool = False
    evicted: bool = False
    protected: bool = False
    was_down: bool = False
    pods: dict = field(default_factory=dict)
    kmm: NodeModule = field(default_factory=NodeModule)
    unloads: int = 0


class World:
    def __init__(self, random, size):
        self.random, self.now, self.started, self.generation, self.serial = random, 1e9, 0.0, 0, 0
        self.hosts = {
            f"n{i}": Host(
                Node(f"n{i}", KERNELS[i % 2], "boot", {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"})
            )
            for i in range(size)
        }
        self.objects = {kind: {} for kind in kinds.CHILDREN}
        self.errand_images, self.images = {}, {}
        self.seen, self.moves = {}, set()
        self.calm = True
        self.unreadable, self.in_use = set(), {}
        self.other_policies, self.refusals = {}, {}
        self.served = dict.fromkeys((*kinds.KMM, kinds.DAEMON_SET, kinds.REVISION, kinds.DEVICE_CLASS), True)
        self.refresh("nodes", "pods", "kmm")

    def chance(self, probability):
        return self.random.random() < probability

    def acts(self):
        return self.calm or self.chance(0.75)

    def set_spec(self, spec):
        self.generation += 1
        self.policy = trim_policy({"metadata": {"name": "p", "generation": self.generation}, "spec": spec})
        assert not self.policy.faults

    def refresh(self, *caches):
        hosts = self.hosts.values()
        if "nodes" in caches:
            self.seen["nodes"] = {host.node.name: host.node for host in hosts}
        if "pods" in caches:
            self.seen["pods"] = {name: pod for host in hosts for name, pod in host.pods.items()}
        if "kmm" in caches:
            self.seen["kept"] = {
                kinds.NODE_MODULES: {host.node.name: {("ns", NAMES.module): host.kmm} for host in hosts},
                kinds.MODULE_IMAGES: {NAMES.module: dict(self.images)},
            }

    def step(self):
        self.now += 2
        self.refresh(*(cache for cache in ("nodes", "pods", "kmm") if self.calm or self.chance(0.7)))
        self.run_operator()
        for host in self.hosts.values():
            self.run_kmm(host)
            if host.node.up:
                self.run_kubelet(host)
            if not self.calm:
                self.disturb(host)
            state = host.node.states.get(NAMES.state)
            if NAMES.ready in host.node.labels and state.driver.boot == host.node.boot:
                assert host.loaded, "a ready label with no load"
                assert host.loaded[0] == state.driver.loader, "a ready label for another loader's driver"

    def run_operator(self):
        workloads = {name: self.workloads(host) for name, host in self.hosts.items() if name not in self.unreadable}
        cached = {name: dict(content) for name, content in self.seen.items()}
        snapshot = Snapshot(
            Settings("ns", "agent"),
            {"p": self.policy, **self.other_policies},
            objects=self.objects,
            served=self.served,
            workloads=workloads,
            in_use=self.in_use,
            refusals={"p": self.refusals},
            **cached,
        )
        plan = plan_cluster(snapshot, Clock(self.now, self.started))
        ours = plan.policies[0]
        assert ours.result, ours.effects.errors
        self.plan, self.in_use = ours, {"p": ours.unread.in_use}
        self.check_transitions(ours)
        writes = [lambda child=child: self.apply(child) for _, child in plan.children]
        writes += [lambda obj=obj: self.objects[identity(obj)[0]].pop(identity(obj)[1]) for obj in plan.prune]
        # As the writer does: a node is tainted only once those that give up a slot are written.
        edits = sorted(plan.edits.items(), key=lambda item: UPGRADING in (item[1].taints or ()))
        self.slots_freed = True
        writes += [lambda name=name, edit=edit: self.edit_node(snapshot.nodes[name], edit) for name, edit in edits]
        writes += [lambda pod=pod: self.delete_pod(pod) for pod in ours.effects.delete_pods]
        writes += [lambda obj=obj: self.create_pod(obj) for obj in ours.effects.create_pods]
        writes += [lambda pod=pod: setattr(self.hosts[pod.name], "evicted", True) for pod in ours.evictions]
        killed = not self.calm and self.chance(0.06)
        for write in writes[: self.random.randrange(len(writes) + 1) if killed else None]:
            write()
        if killed:
            self.started = self.now
            self.refresh("nodes", "pods", "kmm")

    def check_transitions(self, plan):
        """The table is the documentation, so every change of phase must be one of its rows."""
        for managed in plan.nodes:
            phase = managed.node.state(NAMES).phase
            for transition in managed.transitions:
                source, target = type(phase), type(phase := transition.state.phase)
                if transition.move:
                    self.moves.add(transition.move)
                    row = transition.move.value
                    assert source in row.sources and target in row.targets, (source, transition)
                else:
                    assert source is target and transition.reason, (source, transition)

    def status(self):
        return build_status(self.plan.context, self.plan.effects, self.plan.result)

    def workloads(self, host):
        own = [Workload("ns", pod.name, "", {}, frozenset(), own=pod) for pod in host.pods.values()]
        return own + [Workload("jobs", host.node.name, "", {}, frozenset({"gpu.intel.com/xe"}))] * host.consumer

    def apply(self, child):
        kind, name = identity(child.obj)
        live = self.objects[kind].get(name)
        if not (live and child.frozen) and f"{kind.name} {name}" not in self.refusals:
            server = (
                {"creationTimestamp": format_time(self.now), "finalizers": [FINALIZER]} if kind == kinds.MODULE else {}
            )
            self.objects[kind][name] = child.obj | {
                "metadata": child.obj["metadata"] | server,
                "status": {"numberReady": 99},
            }

    def edit_node(self, seen, edit):
        host = self.hosts[seen.name]
        taints = seen.taints if edit.taints is None else edit.taints
        takes = UPGRADING in taints and UPGRADING not in seen.taints
        if host.node is not seen or (takes and not self.slots_freed):
            self.slots_freed &= takes or edit.taints is None
            return
        states = seen.states | {key: decode(text) if text else None for key, text in edit.annotations.items()}
        self.relabel(host, edit.labels)
        host.node = host.node._replace(states={key: state for key, state in states.items() if state}, taints=taints)
        self.seen["nodes"][seen.name] = host.node
        if takes:
            host.was_down = not host.node.up
            out = sum(bool(other.node.taints) and not other.was_down for other in self.hosts.values())
            assert out <= self.policy.spec.upgrade.budget(len(self.hosts)), "over budget"

    def relabel(self, host, changes):
        host.node = host.node._replace(labels={k: v for k, v in (host.node.labels | changes).items() if v is not None})

    def add_pod(self, host, name, role, owner, driver=""):
        self.serial += 1
        name = name or f"{role}-{self.serial}"
        host.pods[name] = Pod(name, str(self.serial), host.node.name, role, owner, driver, self.now)
        return host.pods[name]

    def create_pod(self, obj):
        name, spec = obj["metadata"]["name"], obj["spec"]
        if not any(name in host.pods for host in self.hosts.values()):
            self.errand_images[name] = spec["initContainers"][0]["image"]
            role = obj["metadata"]["labels"][labels.COMPONENT]
            self.seen["pods"][name] = self.add_pod(self.hosts[spec["nodeName"]], name, role, NAMES.id)

    def delete_pod(self, pod):
        pods = self.hosts[pod.node].pods
        if pod.name in pods and pods[pod.name].uid == pod.uid:
            del pods[pod.name]
            self.seen["pods"][pod.name] = pod._replace(terminating=True)

    def unload(self, host):
        if host.loaded:
            assert not host.consumer, "an unload under a consumer"
            assert not any(pod.role == MONITOR for pod in host.pods.values()), "an unload under XPU Manager"
            host.loaded, host.unloads = None, host.unloads + 1

    def load(self, host, loader, image):
        assert not host.loaded or host.loaded[0] == loader, "two loaders on a node"
        before = host.loaded
        if before != (loader, image):
            self.unload(host)
            host.loaded = (loader, image) if "bad" not in image else before
        return "bad" not in image

    def run_kubelet(self, host):
        node = host.node
        wanted = {}
        for name, daemon_set in self.objects[kinds.DAEMON_SET].items():
            template = daemon_set["spec"]["template"]
            if template["spec"]["nodeSelector"].items() <= node.labels.items():
                digest = template["metadata"]["labels"].get(labels.DRIVER, "")
                wanted[(roles.LOADER, NAMES.id, digest) if digest else (name[2:], name, "")] = template
        for pod in list(host.pods.values()):
            key = pod[3:6]
            if pod.role in (roles.LOADER, DEVICE_PLUGIN, DRA_PLUGIN, MONITOR):
                if not (template := wanted.pop(key, None)) and self.acts():
                    assert pod.role != DRA_PLUGIN or not host.consumer, "the DRA plugin went before its consumer"
                    del host.pods[pod.name]
                    continue
                if pod.role == roles.LOADER and template:
                    config = template["metadata"]["annotations"][labels.CONFIG_HASH]
                    if pod.uid not in self.errand_images:
                        host.pods[pod.name] = pod = pod._replace(template=config)
                    self.errand_images[pod.uid] = template["spec"]["initContainers"][0]["image"]
            if not (pod.report and pod.report.boot == node.boot) and self.acts():
                self.run_agent(host, pod)
        for key in wanted:
            if self.acts():
                self.add_pod(host, "", *key)
        if host.evicted and not host.protected and (self.calm or self.chance(0.5)):
            host.consumer = host.evicted = False

    def run_agent(self, host, pod):
        image, reason = self.errand_images.get(pod.uid) or self.errand_images.get(pod.name), "Succeeded"
        if image is None or (pod.role == roles.LOADER and "hang" in image):
            return
        if "missing" in image:
            host.pods[pod.name] = pod._replace(waiting=Problem("ImagePullFailed", image))
            return
        if pod.role == roles.UNLOAD:
            if host.loaded and host.loaded[0] == "DaemonSet":
                self.unload(host)
        elif not image.endswith(host.node.kernel):
            reason = "KernelMismatch"
        elif pod.role == roles.LOADER and not self.load(host, "DaemonSet", image):
            reason = "UnknownSymbol"
        host.pods[pod.name] = pod._replace(report=Report(host.node.boot, reason, ""))

    def run_kmm(self, host):
        found, (wanted, loaded, boot) = host.node.labels, host.kmm
        version, worker = found.get(NAMES.kmm_version), found.get(NAMES.kmm_worker_version)
        if not self.acts():
            return
        if worker and worker != version:
            self.relabel(host, {NAMES.kmm_worker_version: None})
        elif version and not worker and not loaded:
            self.relabel(host, {NAMES.kmm_worker_version: version})
        module = self.objects[kinds.MODULE].get(NAMES.module)
        container = module["spec"]["moduleLoader"]["container"] if module and NAMES.kmm in found else {}
        kernel = host.node.kernel
        mappings = [
            m for m in container.get("kernelMappings", ()) if re.search(m.get("regexp") or m["literal"], kernel)
        ]
        image = mappings and mappings[0]["containerImage"].replace("$KERNEL_VERSION", kernel)
        if image and "missing" not in image:
            self.images[image] = "Exists"
        if not image or not worker:
            wanted = None
        elif worker == container["version"] and image in self.images:
            wanted = Entry(worker, kernel, image, "xe", (), (), (), "")
        for name in [name for name, pod in host.pods.items() if pod.role == LOAD_POD and pod.driver != repr(wanted)]:
            del host.pods[name]
        rebooted = boot != host.node.boot
        if host.node.up and self.acts():
            if loaded and loaded != wanted:
                if not rebooted:
                    self.unload(host)
                loaded = None
            elif wanted and (not loaded or rebooted):
                pod = host.pods.get(f"w{host.node.name}") or self.add_pod(
                    host, f"w{host.node.name}", LOAD_POD, NAMES.module, repr(wanted)
                )
                if "hang" not in wanted.image and self.acts():
                    if wanted.kernel == kernel and self.load(host, "KMM", wanted.image):
                        loaded, boot = wanted, host.node.boot
                        del host.pods[pod.name]
                    else:
                        host.pods[pod.name] = pod._replace(crash="exit 1")
        host.kmm = NodeModule(wanted, loaded, boot)

    def reboot(self, host):
        self.serial += 1
        kernel = self.random.choice(KERNELS) if self.chance(0.3) else host.node.kernel
        host.node = host.node._replace(boot=f"boot{self.serial}", kernel=kernel, up=True)
        host.loaded, host.consumer, host.evicted = None, False, False

    def disturb(self, host):
        node = host.node
        if self.chance(0.012):
            self.reboot(host)
        elif self.chance(0.01 if node.up else 0.2):
            host.node, host.was_down = node._replace(up=not node.up, down_since=self.now), True
        plugin = any(pod.role in (DEVICE_PLUGIN, DRA_PLUGIN) for pod in host.pods.values())
        state = host.node.states.get(NAMES.state)
        serving = NAMES.ready in node.labels and state.driver.boot == host.node.boot
        if serving and plugin and not node.taints and node.up and self.chance(0.3):
            host.consumer = True
