"""Faults that an admin can mend outside the policy, laid over the simulated world.

What tries again by itself follows the real thing. The kubelet restarts a failed container and pulls again, with the
pod's own pull secret. KMM keeps a pull pod for as long as its image is wanted, and a failed build pod for ever.
"""

from api import kinds, labels
from controller.loaders.kmm.reading import BUILD_POD, LOAD_POD, PULL_POD, UNLOAD_POD
from controller.snapshot import pod as pods
from controller.snapshot.pod_events import PodEvent
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Refusal
from tests.simulation import agent, kernel, kubelet
from tests.simulation.cases import NAMES

FORBIDDEN = "violates PodSecurity"
# KMM's worker exits 0 on these, and only the agent's proof finds them.
_UNSEEN_BY_KMM = ("DevicesNotBound", "KernelOops", "UnknownBuild")


class Troubles:
    """Each is about the images whose tag begins with `tag`."""

    def __init__(self, world, monkeypatch, tag):
        self.world, self._tag = world, f":{tag}-"
        self.clear()
        # By host: what is wrong with the build that KMM has left in its kernel.
        self._flaws = {}
        for owner, name in (
            *((agent, name) for name in ("run", "_refusal")),
            *((kernel, name) for name in ("insert", "unload")),
            *((world.kmm, name) for name in ("_find_image", "_work", "_run_worker")),
            *((world.operator, name) for name in ("_create_pod", "_kept")),
        ):
            self._wrap(monkeypatch, owner, name, getattr(self, f"_{name.strip('_')}"))
        self._wrap(monkeypatch, kubelet, "_create_pod", self._create_daemon_pod)
        for action in ("load", "prove", "kvm", "passthrough"):
            monkeypatch.setitem(agent._ACTIONS, action, self._acting(action, agent._ACTIONS[action]))

    @staticmethod
    def _wrap(monkeypatch, owner, name, wrapper):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: wrapper(plain, *arguments))

    def clear(self):
        # The agent's reason: in its check and its load; in the load alone; in the unload; for KVM and passthrough.
        self.check = self.load = self.unload = self.kvm = self.passthrough = None
        # The Secret that pulls the image. None if it needs none; one that no pod has, if it was never pushed.
        self.secret = None
        self.pods_are_refused = self.build_fails = False
        self._events, self.world.operator.refusals = {}, {}

    def mend(self):
        """The cause is gone, and the kubelet tries its failed containers again."""
        self.clear()
        for host in self.world.hosts.values():
            host.stirred = self.world.changed = True
            for process in host.processes.values():
                restarts = process.daemon_set or process.pod.role in (LOAD_POD, UNLOAD_POD)
                has_ended_well = process.pod.agent_done and process.pod.report.boot == host.node.boot
                if restarts and not (process.healthy or has_ended_well):
                    process.boot = ""

    def _pulls(self, host, process, image):
        """Whether the pod gets its image. Its status says so too."""
        secrets = tuple(each["name"] for each in process.spec.get("imagePullSecrets", ()))
        can_pull = self._tag not in image or self.secret in (None, *secrets)
        waiting = None if can_pull else Problem("ImagePullFailed", f"Image {image} cannot be pulled.")
        self.world.edit_pod(host, process, waiting=waiting, pull_secrets=secrets)
        return can_pull

    # The agent and the kernel

    def _run(self, plain, world, host, process):
        image = process.spec["initContainers"][0]["image"]
        if process.boot == host.node.boot or self._pulls(host, process, image):
            plain(world, host, process)

    def _refusal(self, plain, host, request, image):
        return (self._tag in image and self.check) or plain(host, request, image)

    def _insert(self, plain, world, host, build):
        fault = (self.load if self.check is None else self.check) if self._tag in build.image else None
        is_unseen = build.loader == "KMM" and fault in _UNSEEN_BY_KMM
        self._flaws[host] = fault if is_unseen else None
        if fault is None or is_unseen:
            return plain(world, host, build)
        world.oracle.loading(host, build)
        return fault

    def _unload(self, plain, world, host, module, policy):
        return self.unload if self.unload is not None and host.image(module) else plain(world, host, module, policy)

    def _acting(self, action, plain):
        def act(world, host, request, image, policy):
            if action in ("kvm", "passthrough"):
                return getattr(self, action) or pods.SUCCEEDED, None
            if request.get("requireDevices") is False and self.load == "DevicesNotBound":
                self.load, self._flaws = None, {}
            if action == "prove" and (flaw := self._flaws.get(host)):
                return flaw, None
            return plain(world, host, request, image, policy)

        return act

    # Admission

    def _create_pod(self, plain, obj):
        if not self.pods_are_refused:
            plain(obj)
        elif not self.world.operator.refusals:
            self.world.operator.refusals = {"p": {"Pod": Refusal(FORBIDDEN, self.world.now)}}
            self.world.changed = True

    def _create_daemon_pod(self, plain, world, host, daemon_set):
        if not self.pods_are_refused:
            plain(world, host, daemon_set)
        elif (name := daemon_set["metadata"]["name"]) not in self._events:
            self._events[name], world.changed = PodEvent(world.now, "FailedCreate", name, "", FORBIDDEN), True

    def _kept(self, plain):
        return plain() | {kinds.EVENT: dict(self._events)}

    # KMM

    def _work(self, plain, host, name, entry):
        has_worker = any(each.pod.role in (LOAD_POD, UNLOAD_POD) for each in host.processes.values())
        if self.pods_are_refused and not has_worker:
            return entry
        entry = plain(host, name, entry)
        if not has_worker and (worker := host.processes.get(f"kmm-worker-{host.name}-{name}")):
            worker.spec |= self._pull_secrets()
        return entry

    def _run_worker(self, plain, host, name, worker, entry):
        return plain(host, name, worker, entry) if self._pulls(host, worker, worker.spec["task"][1].image) else entry

    def _pull_secrets(self):
        secret = self.world.objects[kinds.MODULE][NAMES.module]["spec"].get("imageRepoSecret")
        return {"imagePullSecrets": [secret] if secret else []}

    def _find_image(self, plain, host, name, image, built):
        states = self.world.kmm.images.get(name, {})
        if not image or self._tag not in image or states.get(image) == "Exists":
            return plain(host, name, image, built)
        if self.pods_are_refused or not (self._build(host, image) if built else self._pull(host, image)):
            return False
        self._set_state(image, "Exists")
        return True

    def _set_state(self, image, state):
        images = self.world.kmm.images
        if images.get(NAMES.module, {}).get(image) != state:
            images[NAMES.module] = images.get(NAMES.module, {}) | {image: state}
            for host in self.world.hosts.values():
                host.stirred = self.world.changed = True

    def _pod_of_kmm(self, role, host, found, spec):
        """The one that there is, on whichever host; or a new one."""
        for each in self.world.hosts.values():
            if role in each.processes:
                return each, each.processes[role]
        found = {labels.KMM_PREFIX + key: value for key, value in found.items()}
        return host, self.world.create_pod(host, {"name": role, "labels": found}, spec, "")

    def _pull(self, host, image):
        spec = {"containers": [{"name": "puller", "image": image}], **self._pull_secrets()}
        found = {"pull-pod-type": "until-success", "image-owner": NAMES.module}
        host, pull = self._pod_of_kmm(PULL_POD, host, found, spec)
        if can_pull := self._pulls(host, pull, image):
            self.world.remove_pod(host, pull)
        return can_pull

    def _build(self, host, image):
        found = {"resource-type": "BuildImage", "module.name": NAMES.module}
        host, build = self._pod_of_kmm(BUILD_POD, host, found, {"containers": []})
        if self.build_fails or build.pod.crash:
            self.world.edit_pod(host, build, crash="Container kaniko exited with code 1.")
            self._set_state(image, "DoesNotExist")
            return False
        if self.world.now < build.pod.created + 5:
            if image not in self.world.kmm.images.get(NAMES.module, {}):
                self._set_state(image, "NeedsBuilding")
            self.world._put_off.append(host)
            return False
        self.world.remove_pod(host, build)
        return True
