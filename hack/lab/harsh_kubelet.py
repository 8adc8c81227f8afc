"""Kubelets that are as unhelpful as real ones: a dead one says nothing, and a full one turns pods away.

Each renews a Lease while its machine is up. One that hangs just stops, so its node stays Ready until Kubernetes'
node lifecycle controller notices.
"""

from datetime import UTC, datetime

from api import Json, kinds
from controller.kube.client import Client, path_of
from controller.objects.manifests import manifest
from hack.lab.admission import is_critical, lacking
from hack.lab.flaws import HARDWARE, Flaw
from hack.lab.kubelet import Kubelet
from hack.lab.loop import Ticker
from hack.lab.machine import Machine

LEASE_NAMESPACE = "kube-node-lease"
_ENDED = ("Succeeded", "Failed")


def readiness(obj: Json) -> str:
    """The status of a Node's or a pod's Ready condition."""
    return next((str(each["status"]) for each in obj["status"].get("conditions", ()) if each["type"] == "Ready"), "")


class HarshKubelet(Kubelet):
    def __init__(self, client: Client, renewal: float) -> None:
        super().__init__(client)
        self.flaws: list[Flaw] = []
        # By UID, every pod that was bound to a live node, whether or not it was let in.
        self.arrivals: dict[str, Json] = {}
        self._turned_out: set[str] = set()
        self._nodes = self.follow(kinds.NODE)
        # Leases have a thread to themselves, so that a kubelet which is only busy does not look dead.
        self._tickers = [Ticker(client, renewal, self._renew_leases), Ticker(client, renewal / 10, self._tend)]

    def start(self) -> None:
        super().start()
        for ticker in self._tickers:
            ticker.errors = self.errors
            ticker.start()

    def stop(self) -> None:
        for ticker in self._tickers:
            ticker.stop()
        super().stop()

    def add_node(self, machine: Machine, node_labels: dict[str, str], taints: list[Json], status: Json) -> None:
        machine.hardware = node_labels.get(HARDWARE, "")
        super().add_node(machine, node_labels, taints, status)
        self._renew_lease(self.client.request("GET", kinds.NODE.path(name=machine.name)))

    def _renew_leases(self) -> None:
        for name, node in self._nodes.snapshot().items():
            if (machine := self.machines.get(name)) and machine.up:
                self._renew_lease(node)

    def _renew_lease(self, node: Json) -> None:
        name, now = node["metadata"]["name"], datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": now}
        lease = manifest(kinds.LEASE, name, LEASE_NAMESPACE, spec=spec)
        owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]}
        lease["metadata"]["ownerReferences"] = [owner]
        self.client.apply(lease, "kubelet")

    def _tend(self) -> None:
        """Lets flaws strike, and has each live kubelet correct what its Node says of it."""
        with self.lock:
            for name, machine in list(self.machines.items()):
                flaw, node = next((each for each in self.flaws if each.strikes(machine)), None), self._nodes.get(name)
                if flaw and flaw.effect == "panic":
                    self.reboot(name)
                elif flaw:
                    self.set_up(name, False)
                elif node and readiness(node) != machine.readiness():
                    self._report(machine)

    def _report(self, machine: Machine) -> None:
        if machine.up:
            super()._report(machine)

    def _sync(self, pod: Json, machine: Machine, *, retry: bool) -> None:
        metadata, uid = pod["metadata"], pod["metadata"]["uid"]
        if "deletionTimestamp" not in metadata:
            if uid not in self.arrivals:
                self._admit(pod, machine)
                self.arrivals[uid] = pod
            if uid in self._turned_out:
                self._seen[self._pods.key(pod)] = pod
                return
        if (ran := self._ran.get(uid)) and ran[1]["ready"] and readiness(pod) == "False":
            # The node lifecycle controller has marked it unready, so its status is sent again.
            self._ran[uid] = ran[0], ran[1], None
        super()._sync(pod, machine, retry=retry)

    def _admit(self, pod: Json, machine: Machine) -> None:
        """Refuses a pod that does not fit, unless it is critical: then others are ended until it does."""
        node = self._nodes.get(machine.name) or self.client.request("GET", kinds.NODE.path(name=machine.name))
        running = list(filter(self._takes_room, self._by_node[machine.name]))
        while resource := lacking(pod, running, node["status"]["allocatable"]):
            victim = next((each for each in running if not is_critical(each)), None)
            if not victim or not is_critical(pod):
                self._turn_out(pod, f"OutOf{resource}", f"Pod was rejected: Node didn't have enough {resource}")
                return
            self._turn_out(victim, "Preempting", "Preempted in order to admit critical pod")
            running.remove(victim)

    def _takes_room(self, pod: Json) -> bool:
        ran = self._ran.get(pod["metadata"]["uid"])
        return ran is not None and ran[1]["phase"] not in _ENDED and "deletionTimestamp" not in pod["metadata"]

    def _turn_out(self, pod: Json, reason: str, message: str) -> None:
        if self.client.get(path_of(pod)):
            status = {"phase": "Failed", "reason": reason, "message": message, "conditions": None}
            self.client.patch(path_of(pod) + "/status", {"status": status})
        self._turned_out.add(pod["metadata"]["uid"])
        self._ran.pop(pod["metadata"]["uid"], None)
