"""The floor of a rollout: a script that makes only the requests that the manual's steps need, and decides nothing.

It taints a node, stops its loader's pod, starts the new one once that has gone, and lifts the taint once that is ready.
Each node gets a pod that pulls, and two Events. Each wave's pods are read twice, as after the taint and before the
load. Nothing waits for a pull or a reading, and there is no image check, canary, ledger or status.
"""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor

from api import Json, kinds
from controller.drivers.resolve import Driver
from controller.loaders.agent import readying_pod
from controller.objects.context import PlanContext
from controller.objects.one_shot_pods import bare_pod
from controller.reconcile.events import record_on_node
from controller.reconcile.node_events import NodeEvent
from controller.snapshot.node import UPGRADING
from controller.snapshot.pod import CHECK, LOADER, trim_pod
from controller.snapshot.workload_reader import WorkloadReader
from hack.bench.fleet import NAMES
from hack.lab.lab import NAMESPACE, Lab

_PATIENCE, _WRITERS = 3600, 8


class SafeOrder:
    """Gives every node the driver that `drivers` has for its kernel, `budget` nodes at a time."""

    def __init__(self, lab: Lab, context: PlanContext, drivers: dict[str, Driver], budget: int) -> None:
        self._client, self._context, self._budget = lab.client, context, budget
        self._drivers = {name: drivers[machine.kernel] for name, machine in lab.kubelet.machines.items()}
        self._queue, self._turns = list(self._drivers), itertools.count()
        self._reader, self._pool = WorkloadReader(lab.client, NAMESPACE), ThreadPoolExecutor(_WRITERS)

    def _write(self, node: str, patch: Json) -> None:
        self._client.patch(kinds.NODE.path(name=node), patch)

    def _give(self, node: str, digest: str | None) -> None:
        self._write(node, {"metadata": {"labels": {NAMES.load: digest}}})

    def _pull(self, node: str) -> None:
        spec = readying_pod(self._context, self._drivers[node], pulls=True)
        self._client.create(bare_pod(self._context, f"pull-{node}", CHECK, spec, nodeName=node))

    def _start_the_next(self) -> None:
        if (turn := next(self._turns)) >= len(self._queue):
            return
        node = self._queue[turn]
        self._write(node, {"spec": {"taints": [UPGRADING.dump()]}})
        self._give(node, None)
        record_on_node(self._client, NodeEvent(node, "ChangeStarted", "It is tainted."))
        self._client.delete(kinds.POD.path(NAMESPACE, f"pull-{node}"))
        for later in self._queue[turn + self._budget :][:1]:
            self._pull(later)
        for _ in range(2 if turn % self._budget == 0 else 0):
            self._reader.read(set(self._queue[turn : turn + self._budget]))

    def _finish(self, node: str) -> None:
        self._write(node, {"spec": {"taints": []}})
        self._start_the_next()
        record_on_node(self._client, NodeEvent(node, "ChangeFinished", "It is back in service."))

    def roll_out(self) -> None:
        pods, unfinished = kinds.POD.path(NAMESPACE), set(self._queue)
        version = self._client.request("GET", pods, query={"limit": 1})["metadata"]["resourceVersion"]
        with self._pool as pool:
            list(pool.map(self._pull, self._queue[: self._budget]))
            writes: list[Future[None]] = [pool.submit(self._start_the_next) for _ in range(self._budget)]
            for event in self._client.watch(pods, version, _PATIENCE):
                if event["type"] == "BOOKMARK":
                    continue
                if (pod := trim_pod(event["object"])).node not in unfinished or pod.role != LOADER:
                    continue
                wanted = self._drivers[pod.node].digest
                if event["type"] == "DELETED":
                    writes.append(pool.submit(self._give, pod.node, wanted))
                elif pod.ready and pod.driver == wanted:
                    unfinished.remove(pod.node)
                    writes.append(pool.submit(self._finish, pod.node))
                if not unfinished:
                    break
            for each in writes:
                each.result()
        assert not unfinished, "the watch has ended early"
