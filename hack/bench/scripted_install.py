"""The floors of an install: scripts that write a label, wait for the DaemonSet's pod, and write a ready label."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from api import Json, kinds
from controller.drivers.resolve import Driver
from controller.loaders.agent import check_pod
from controller.objects.context import PlanContext
from controller.objects.one_shot_pods import bare_pod
from controller.reconcile.writer import NODE_WRITES_A_PASS
from controller.snapshot.pod import CHECK, trim_pod
from controller.snapshot.workload_reader import WorkloadReader
from hack.bench.fleet import NAMES
from hack.lab.lab import NAMESPACE, Lab

_PATIENCE, _WRITERS = 3600, 8


class ScriptedInstall:
    """Gives every node the driver that `drivers` has for its kernel."""

    def __init__(self, lab: Lab, context: PlanContext, drivers: dict[str, Driver]) -> None:
        self._client, self._context, self._pool = lab.client, context, ThreadPoolExecutor(_WRITERS)
        self._drivers = {name: drivers[machine.kernel] for name, machine in lab.kubelet.machines.items()}
        pods = kinds.POD.path(NAMESPACE)
        version = self._client.request("GET", pods, query={"limit": 1})["metadata"]["resourceVersion"]
        events = self._client.watch(pods, version, _PATIENCE)
        self._pods = (trim_pod(event["object"]) for event in events if event["type"] != "BOOKMARK")

    def _label(self, node: str, node_labels: Json) -> None:
        self._client.patch(kinds.NODE.path(name=node), {"metadata": {"labels": node_labels}})

    def _give(self, nodes: Iterable[str]) -> None:
        list(self._pool.map(lambda node: self._label(node, {NAMES.load: self._drivers[node].digest}), nodes))

    def _load(self, nodes: list[str], *, reads_their_pods: bool) -> None:
        def give_all() -> None:
            reader, size = (
                WorkloadReader(self._client, NAMESPACE),
                NODE_WRITES_A_PASS if reads_their_pods else len(nodes),
            )
            for batch in (nodes[at : at + size] for at in range(0, len(nodes), size)):
                if reads_their_pods:
                    reader.read(set(batch))
                self._give(batch)

        with ThreadPoolExecutor(1) as giver:
            writes: list[Future[None]] = [giver.submit(give_all)]
            waiting = set(nodes)
            while waiting:
                if (pod := next(self._pods)).ready and pod.node in waiting:
                    waiting.remove(pod.node)
                    writes.append(self._pool.submit(self._label, pod.node, {NAMES.ready: "true"}))
            for write in writes:
                write.result()

    def at_once(self) -> None:
        self._load(list(self._drivers), reads_their_pods=False)

    def in_a_safe_order(self) -> None:
        """Each kernel's image check, then its canary, and then the rest. A node's pods are read before its load."""
        canaries = list({driver.kernel: node for node, driver in self._drivers.items()}.values())
        for node in canaries:
            spec = check_pod(self._context, self._drivers[node])
            self._client.create(bare_pod(self._context, f"check-{node}", CHECK, spec, nodeName=node))
        unchecked = set(canaries)
        while unchecked:
            unchecked -= {pod.node} if (pod := next(self._pods)).report else set()
        self._load(canaries, reads_their_pods=True)
        self._load([node for node in self._drivers if node not in canaries], reads_their_pods=True)
