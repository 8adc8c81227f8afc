"""The floors of an install and a rollout: scripts that make the requests that those need, and decide nothing.

Like the operator, each runs in a process of its own. None keeps a ledger or a status.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from api import Json, kinds
from controller.drivers.revision import revision_of
from controller.kube.client import STRATEGIC_MERGE, Client
from controller.loaders.agent import check_pod, readying_pod
from controller.objects.one_shot_pods import bare_pod
from controller.reconcile.events import record_on_node
from controller.reconcile.node_events import NodeEvent
from controller.snapshot.node import UPGRADING
from controller.snapshot.pod import CHECK, LOADER, trim_pod
from controller.snapshot.workload_reader import WorkloadReader
from hack.bench.fleet import NAMES, budget_for, lone_context, policy
from hack.lab.lab import NAMESPACE

_PATIENCE, _WRITERS = 3600, 8


class Script:
    """Gives each node the build with that tag, whose DaemonSets exist. `kernels` is by node."""

    def __init__(self, kubeconfig: str, kernels: dict[str, str], tag: str) -> None:
        self._client = Client.from_kubeconfig(kubeconfig)
        self._context = lone_context(policy(tag))
        revision = revision_of(NAMES, self._context.policy.spec.kernel_module, "DaemonSet", manual=False)
        self._drivers = {name: driver for name, kernel in kernels.items() if (driver := revision.driver(kernel))}
        self._nodes, self._reader = list(kernels), WorkloadReader(self._client, NAMESPACE)
        self._writers, self._requests = ThreadPoolExecutor(_WRITERS), list[Future[object]]()
        self._pods = ((each["type"], trim_pod(each["object"])) for each in self._watch(kinds.POD.path(NAMESPACE)))

    def _watch(self, path: str) -> Iterator[Json]:
        """All changes from now on. The API server ends a watch that falls behind, so it is taken up again."""

        def since(version: str) -> Iterator[Json]:
            while True:
                for event in self._client.watch(path, version, _PATIENCE):
                    version = event["object"]["metadata"]["resourceVersion"]
                    yield from [event] if event["type"] != "BOOKMARK" else []

        return since(self._client.request("GET", path, query={"limit": 1})["metadata"]["resourceVersion"])

    def _watch_the_nodes(self) -> None:
        """As anything must that is to notice a node's failure. The API server then sends it every write."""
        threading.Thread(target=deque, args=(self._watch(kinds.NODE.path()), 0), daemon=True).start()

    def _soon(self, request: Callable[..., object], *arguments: object) -> None:
        self._requests.append(self._writers.submit(request, *arguments))

    def _write(self, node: str, patch: Json) -> None:
        self._client.patch(kinds.NODE.path(name=node), patch, STRATEGIC_MERGE)

    def _label(self, node: str, label: str, value: str | None) -> None:
        self._write(node, {"metadata": {"labels": {label: value}}})

    def _check_pod(self, node: str) -> str:
        return f"check-{self._drivers[node].digest}-{node}"

    def _create(self, node: str, spec: Json) -> None:
        self._client.create(bare_pod(self._context, self._check_pod(node), CHECK, spec, nodeName=node))

    def _run(self) -> None:
        raise NotImplementedError

    @classmethod
    def measure(cls, kubeconfig: str, kernels: dict[str, str], tag: str) -> tuple[float, float]:
        """Its seconds, and its writes for each node."""
        script, methods, started = cls(kubeconfig, kernels, tag), list[str](), time.monotonic()
        script._client.on_response = lambda method, _status, _seconds: methods.append(method)
        script._run()
        for request in script._requests:
            request.result()
        return time.monotonic() - started, sum(method not in ("GET", "WATCH") for method in methods) / len(kernels)


class LabelsAlone(Script):
    """An install: it writes a label, waits for the DaemonSet's pod, and writes a ready label."""

    def _load(self, nodes: list[str]) -> None:
        for node in nodes:
            self._soon(self._label, node, NAMES.load, self._drivers[node].digest)
        waiting = set(nodes)
        while waiting:
            if (pod := next(self._pods)[1]).ready and pod.node in waiting:
                waiting.remove(pod.node)
                self._soon(self._label, pod.node, NAMES.ready, "true")

    def _run(self) -> None:
        self._load(self._nodes)


class SafeInstall(LabelsAlone):
    """The same after each kernel's image check and canary, and one reading of all pods. It watches the Nodes."""

    def _run(self) -> None:
        self._watch_the_nodes()
        canaries = list({driver.kernel: node for node, driver in self._drivers.items()}.values())
        for node in canaries:
            self._create(node, check_pod(self._context, self._drivers[node]))
        unchecked = set(canaries)
        while unchecked:
            if (pod := next(self._pods)[1]).report:
                unchecked.discard(pod.node)
        self._load(canaries)
        self._reader.read(set(self._nodes))
        self._load([node for node in self._nodes if node not in canaries])


class FourWrites(Script):
    """A rollout: it taints a node, stops its loader's pod, starts the new one, and then lifts the taint."""

    def _start(self, turn: int, node: str) -> None:
        self._write(node, {"spec": {"taints": [UPGRADING.dump()]}})
        self._label(node, NAMES.load, None)

    def _start_the_next(self) -> None:
        if (turn := next(self._turns)) < len(self._nodes):
            self._start(turn, self._nodes[turn])

    def _finish(self, node: str) -> None:
        self._write(node, {"spec": {"taints": []}})
        self._start_the_next()

    def _run(self) -> None:
        self._turns, unfinished = itertools.count(), set(self._nodes)
        for _ in range(budget_for(len(self._nodes))):
            self._soon(self._start_the_next)
        while unfinished:
            event, pod = next(self._pods)
            if pod.node not in unfinished or pod.role != LOADER:
                continue
            if event == "DELETED":
                self._soon(self._label, pod.node, NAMES.load, self._drivers[pod.node].digest)
            elif pod.ready and pod.driver == self._drivers[pod.node].digest:
                unfinished.remove(pod.node)
                self._soon(self._finish, pod.node)


class SafeRollout(FourWrites):
    """The same with the other requests that the manual promises, though no node waits for those.

    Each node gets a pod that pulls, and two Events. Each wave's pods are read twice, as after the taint and before the
    load. It watches the Nodes, and has no image check or canary.
    """

    def _meanwhile(self, request: Callable[..., object], *arguments: object) -> None:
        self._requests.append(self._others.submit(request, *arguments))

    def _pull(self, node: str) -> None:
        self._create(node, readying_pod(self._context, self._drivers[node], pulls=True))

    def _end_the_pull(self, node: str) -> None:
        self._pulls[node].result()
        self._client.delete(kinds.POD.path(NAMESPACE, self._check_pod(node)))

    def _start(self, turn: int, node: str) -> None:
        super()._start(turn, node)
        wave = budget_for(len(self._nodes))
        self._meanwhile(record_on_node, self._client, NodeEvent(node, "ChangeStarted", "It is tainted."))
        for later in self._nodes[turn + wave : turn + wave + 1]:
            self._pulls[later] = self._others.submit(self._pull, later)
        for _ in range(2 if turn % wave == 0 else 0):
            self._meanwhile(self._reader.read, set(self._nodes[turn : turn + wave]))

    def _finish(self, node: str) -> None:
        super()._finish(node)
        self._meanwhile(self._end_the_pull, node)
        self._meanwhile(record_on_node, self._client, NodeEvent(node, "ChangeFinished", "It is back in service."))

    def _run(self) -> None:
        self._watch_the_nodes()
        self._others, first_wave = ThreadPoolExecutor(_WRITERS), self._nodes[: budget_for(len(self._nodes))]
        self._pulls = {node: self._others.submit(self._pull, node) for node in first_wave}
        super()._run()
