"""A fleet in the harsh lab, and what a test of the promise asks about it."""

from contextlib import suppress

from hack.lab.flaws import Flaw
from hack.lab.harsh import SOAK, SPEED
from hack.lab.harsh_kubelet import readiness
from tests.fleet import Fleet, image

# The default upgradePolicy, at the lab's speed.
DEFAULTS = {"soak": f"{SOAK}s"}
UNTOUCHED, UPGRADED = ["load v1"], ["load v1", "unload v1", "load v2"]
DO_NOT_REMOVE = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}


class HarshFleet(Fleet):
    """`start` has no soak, so that the fleet which a test begins with is quickly had, and its driver is good."""

    def install(self, tag, **upgrade):
        self.apply({"image": image(tag), "upgradePolicy": DEFAULTS | upgrade})

    def upgrade(self, tag, **upgrade):
        self.edit({"image": image(tag), "upgradePolicy": DEFAULTS | upgrade})

    def flaw(self, tag, effect, real_seconds, **only_on):
        self.kubelet.flaws.append(Flaw(image(tag), effect, real_seconds / SPEED, **only_on))

    def set_machines(self, machines, **fields):
        with self.kubelet.lock:
            for machine in machines:
                vars(machine).update(fields)
        self.kubelet.touch(*(machine.name for machine in machines))

    def dead(self):
        return [machine.name for machine in self.machines if not machine.up]

    def reached(self, tag):
        """The machines that have ever loaded that driver."""
        return [machine.name for machine in self.machines if f"load {image(tag)}" in machine.journal]

    def ever_tainted(self):
        return set().union(*self.tainted_sets)

    def evicted(self, *pods):
        """Those of the paths whose pod has gone, is going, or was ended by its kubelet."""
        found = {path: self.client.get(path) for path in pods}
        return [
            path
            for path, pod in found.items()
            if not pod or "deletionTimestamp" in pod["metadata"] or pod["status"]["phase"] != "Running"
        ]

    def do_not_remove(self, machine):
        """The annotations on its Node that keep autoscalers away."""
        annotations = self.node(machine)["metadata"].get("annotations", {})
        return {key: value for key, value in annotations.items() if key in DO_NOT_REMOVE}

    def wait_noticed(self, machine):
        self.wait(lambda: readiness(self.node(machine)) == "Unknown", f"Kubernetes to notice {machine.name}")

    def says(self, reason):
        return next((each for each in self.status()["conditions"] if each["reason"] == reason), {})

    def play_out(self, reason, harm=lambda: False):
        """Returns when status has given that reason and the operator has had time to go on, or once `harm` is done.

        It also returns if neither comes, so that a test always gets to judge the world before it judges status.
        """
        with suppress(TimeoutError):
            self.wait(lambda: harm() or self.says(reason))
        self.settle()

    def settle(self, soak="0s"):
        """The witness does without KMM, whose pull pod could be scheduled to a node that has hung."""
        super().settle(soak, "DaemonSet")

    def assert_stalled(self, reason, *named):
        stalled = self.condition("Stalled")
        assert (stalled.get("reason"), self.condition("Ready")["status"]) == (reason, "False")
        assert [name for name in named if name not in stalled["message"]] == [], stalled["message"]

    def close(self):
        self.kubelet.flaws.clear()
        super().close()
