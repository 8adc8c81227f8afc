"""The API server, the hosts and the clock. Time jumps ahead whenever nothing is moving."""

import math
from random import Random

from api import kinds, labels
from controller.loaders.kmm.reading import FINALIZER as KMM_FINALIZER
from controller.objects.manifests import identity
from controller.planning.sources import SOURCES
from controller.snapshot.clock import format_time
from controller.snapshot.node import Node, unpaused
from controller.snapshot.pod import trim_pod
from controller.snapshot.policy import trim_policy
from tests.simulation import kernel, kubelet
from tests.simulation.host import KERNELS, THEIRS, Host, Process
from tests.simulation.kmm import KMM
from tests.simulation.operator import NAMESPACE, Operator
from tests.simulation.oracle import Oracle

POOL = {"pool": "a"}
_NODE_LABELS = {"kubernetes.io/os": "linux", labels.NFD_GPU: "true", THEIRS: "true", **POOL}
_DAY = 86400


def _leave_alone(world, host):
    pass


class World:
    def __init__(self, kernels=KERNELS, in_tree=("ice",), taints=(), architectures=("amd64",)):
        """One host for each entry of `kernels`. Hosts take the architectures in turn."""
        self.random, self.now, self.serial = Random(0), 1e9, 0
        # In a rough world controllers dawdle, caches lag, writes are lost and the operator is killed.
        self.rough = False
        # Whether jobs arrive by themselves.
        self.has_users = False
        # The hosts on which a pull ahead of the load never ends.
        self.cut_off = set()
        # Whether the admin sets terms, such as windows, and some jobs are of the kind to wait for.
        self.has_terms = False
        # Whether the admin's edits include what other vendors' drivers need.
        self.any_vendor = False
        # Likewise hooks and Driver operands.
        self.has_whole_drivers = False
        # The admin has put things right, and unloads no longer hang.
        self.mended = False
        # No driver brings a host down any more.
        self.defused = False
        # Some jobs have no controller.
        self.has_bare_jobs = False
        # What an autoscaler does with a host whose job we have evicted.
        self.on_emptied = _leave_alone
        # What is to happen later, as times and functions.
        self.timers = []
        # Someone else's Module, if there is one.
        self.stranger = None
        self.trace = None
        self.in_tree, self.pool_taints, self.architectures = in_tree, taints, architectures
        self.hosts, self.joined = {}, 0
        # Policies as they are written, and as the operator keeps them.
        self.manifests, self.policies = {}, {}
        self.objects = {kind: {} for kind in kinds.CHILDREN}
        self.served = dict.fromkeys((*kinds.KMM, *kinds.CHILDREN), True) | {kinds.SCC: False}
        # Something has changed that the operator watches.
        self.changed = True
        self.oracle, self.operator, self.kmm = Oracle(self), Operator(self), KMM(self)
        for version in kernels:
            self.add_host(version, age=_DAY)

    def log(self, text):
        if self.trace is not None:
            self.trace.append(f"{self.now - 1e9:6.0f}s  {text}")

    def chance(self, probability):
        return self.random.random() < probability

    def next_serial(self):
        self.serial += 1
        return self.serial

    def dawdles(self, host):
        """Whether a controller puts off what it has to do on this host."""
        if self.rough and self.random.random() < 0.2:
            self._put_off.append(host)
            return True
        return False

    # Time

    def after(self, seconds, action):
        self.timers.append((self.now + seconds, action))
        self.timers.sort(key=lambda timer: timer[0])

    def step(self):
        """One second. Returns whether anything is still moving."""
        self.now += 1
        self._put_off = []
        while self.timers and self.timers[0][0] <= self.now:
            self.timers.pop(0)[1]()
        for host in self.hosts.values():
            kernel.burn_fuses(self, host)
        self.operator.step()
        self.kmm.sync_modules()
        for host in self.hosts.values():
            while host.stirred:
                host.stirred = False
                self.kmm.sync_host(host)
                if self.stranger:
                    self.stranger.sync_host(host)
                kubelet.sync_host(self, host)
                self.oracle.look_at(host)
                if host in self._put_off:
                    break
        for host in self._put_off:
            host.stirred = True
        return self.kmm.stirred or self.operator.has_work or any(host.stirred for host in self.hosts.values())

    def run(self, seconds, until=None):
        """Stops early when `until` holds, or when nothing more will ever happen."""
        end = self.now + seconds
        while self.now < end:
            moving = self.step()
            if until and until():
                return
            if not moving:
                timer = self.timers[0][0] if self.timers else math.inf
                wake = min(self.operator.next_pass, *map(kernel.next_fuse, self.hosts.values()), timer)
                if wake == math.inf and until:
                    return
                self.now = max(self.now, math.ceil(min(wake, end + 1)) - 1.0)

    # Nodes

    def add_host(self, version, name="", age=0, taints=()):
        number, self.joined = self.joined, self.joined + 1
        name, taints = name or f"n{number}", self.pool_taints + taints
        architecture = self.architectures[number % len(self.architectures)]
        node = Node(
            name,
            version,
            f"first{number}",
            _NODE_LABELS | {"kubernetes.io/arch": architecture, "zone": "ab"[number % 2]},
            taints=taints,
            uid=f"{number:08}",
            created=self.now - age,
        )
        self.hosts[name] = host = Host(node, number, self.in_tree)
        kernel.boot(host)
        self.oracle.joined(host)
        self.changed = True
        return host

    def delete_host(self, host):
        self.oracle.deleted(host)
        del self.hosts[host.name]
        self.changed = self.kmm.stirred = True

    def edit_node(self, host, **fields):
        host.node = host.node._replace(**fields)
        self.changed = host.stirred = True

    def relabel(self, host, changes):
        originals = unpaused({key: value for key, value in changes.items() if value})
        found = {key: value for key, value in (host.node.labels | changes | originals).items() if value is not None}
        self.edit_node(host, labels=found, paused=host.node.paused.difference(changes).union(originals))

    def silence(self, host):
        """Its kubelet stops answering, and its Node stays Ready for a while. What is in its kernel stays."""
        if host.is_alive:
            self.oracle.falling_silent(host)
            host.silent_since = self.now

    def set_up(self, host, up):
        """Its kubelet answers again; or it has stopped, and Kubernetes has noticed."""
        if not up:
            self.silence(host)
        elif not host.is_alive:
            host.silent_since, host.heard_since, host.stirred = None, self.now, True
        self.show_up(host, up)

    def show_up(self, host, up):
        """Sets the Ready condition, as the node lifecycle controller does."""
        if host.node.up != up:
            self.log(f"{host.name}: is {'Ready' if up else 'NotReady'}")
            self.edit_node(host, up=up, down_since=0.0 if up else self.now, up_since=self.now if up else 0.0)
            host.ready_since = self.now if up else host.ready_since
            for process in host.processes.values():
                process.healthy &= not process.pod.terminating
                self.edit_pod(host, process, ready=up and process.healthy)
            self.oracle.look_at(host)

    # Pods

    def create_pod(self, host, metadata, spec, policy, **fields):
        uid = str(self.next_serial())
        stamp = {"uid": uid, "creationTimestamp": format_time(self.now)}
        pod = trim_pod({"metadata": metadata | stamp, "spec": spec | {"nodeName": host.name}}, SOURCES.recognisers)
        host.processes[pod.name] = process = Process(pod, spec, policy, made_in=host.node.boot, **fields)
        self.changed = host.stirred = True
        return process

    def edit_pod(self, host, process, **fields):
        if (pod := process.pod._replace(**fields)) != process.pod:
            process.pod = pod
            self.changed = host.stirred = True

    def remove_pod(self, host, process):
        if process.operand:
            self.oracle.stopping(host, process)
        del host.processes[process.pod.name]
        self.changed = host.stirred = True

    # Other objects

    def apply(self, obj):
        kind, name = identity(obj)
        live = self.objects[kind].get(name)
        kept = ("uid", "creationTimestamp", "finalizers")
        if live:
            server = {key: live["metadata"][key] for key in kept if key in live["metadata"]}
        else:
            server = {"uid": str(self.next_serial()), "creationTimestamp": format_time(self.now)}
        self.objects[kind][name] = obj | {"metadata": obj["metadata"] | server}
        if kind == kinds.JOB:
            # It finds its image, whose name then decides whether nodes can pull it.
            self.objects[kind][name]["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}
        self._object_changed(kind)

    def edit_metadata(self, obj, **fields):
        kind, name = identity(obj)
        self.objects[kind][name] = obj | {"metadata": obj["metadata"] | fields}
        self._object_changed(kind)

    def delete(self, obj):
        kind, name = identity(obj)
        if not (live := self.objects[kind].get(name)):
            return
        if KMM_FINALIZER in live["metadata"].get("finalizers", ()):
            self.edit_metadata(live, deletionTimestamp=format_time(self.now))
        else:
            del self.objects[kind][name]
            self._object_changed(kind)

    def _object_changed(self, kind):
        self.changed = True
        self.kmm.stirred |= kind == kinds.MODULE
        if kind in (kinds.DAEMON_SET, kinds.MODULE):
            for host in self.hosts.values():
                host.stirred = True

    # Policies

    def set_spec(self, spec, name="p"):
        self.log(f"admin: policy {name} = {spec}")
        new = {"name": name, "uid": f"uid{self.next_serial()}", "creationTimestamp": format_time(self.now)}
        metadata = self.manifests[name]["metadata"] if name in self.manifests else new
        self._store(name, spec, metadata | {"generation": metadata.get("generation", 0) + 1})

    def edit_policy(self, name, **metadata):
        manifest = self.manifests[name]
        self._store(name, manifest["spec"], manifest["metadata"] | metadata)

    def annotate(self, name, key, value):
        self.log(f"admin: annotate {name} {key}={value}")
        self.edit_policy(name, annotations=self.policies[name].annotations | {key: value})

    def retry(self, name="p"):
        self.annotate(name, labels.RETRY, str(self.next_serial()))

    def delete_policy(self, name="p", cascade="background"):
        self.log(f"admin: delete policy {name} --cascade={cascade}")
        policy = self.policies[name]
        self.oracle.deleting(name, orphan=cascade == "orphan")
        self.edit_policy(name, deletionTimestamp=format_time(self.now))
        if cascade != "background" and name in self.policies:
            self._collect_garbage(policy, orphan=cascade == "orphan")

    def _store(self, name, spec, metadata):
        before = self.policies.get(name)
        if "deletionTimestamp" in metadata and not metadata.get("finalizers"):
            self.log(f"policy {name} is gone")
            del self.manifests[name], self.policies[name]
            self._collect_garbage(before, orphan=False)
        else:
            self.manifests[name] = {"metadata": metadata, "spec": spec}
            self.policies[name] = trim_policy(self.manifests[name])
        self.oracle.edited(before, self.policies.get(name))
        self.changed = True

    def _collect_garbage(self, policy, *, orphan):
        """An object that has another owner only loses this one."""
        for obj in [obj for objects in self.objects.values() for obj in objects.values()]:
            owners = obj["metadata"].get("ownerReferences", [])
            others = [owner for owner in owners if owner["uid"] != policy.uid]
            if others != owners and (others or orphan):
                self.edit_metadata(obj, ownerReferences=others)
            elif others != owners:
                self.delete(obj)

    @staticmethod
    def names(policy="p"):
        return labels.Names(policy, NAMESPACE)
