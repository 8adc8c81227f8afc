"""The floor of a rollout: a script that makes only the writes to each Node that a safe order needs.

It taints the node, stops its loader's pod, starts the new one once that has gone, and lifts the taint once that is
ready. It checks nothing, pulls nothing ahead, reads nobody's pods and records no Event.
"""

import queue
from concurrent.futures import Future, ThreadPoolExecutor

from api import Json, kinds
from controller.snapshot.node import UPGRADING
from controller.snapshot.pod import trim_pod
from hack.bench.fleet import NAMES
from hack.lab.lab import NAMESPACE, Lab

_PATIENCE, _WRITERS = 3600, 8


def roll_out(lab: Lab, digests: dict[str, str], budget: int) -> None:
    """Gives every node the driver that `digests` names for its kernel, `budget` nodes at a time."""
    machines, queued = lab.kubelet.machines, queue.SimpleQueue[str]()
    for name in machines:
        queued.put(name)

    def write(node: str, patch: Json) -> None:
        lab.client.patch(kinds.NODE.path(name=node), patch)

    def give(node: str, digest: str | None) -> None:
        write(node, {"metadata": {"labels": {NAMES.load: digest}}})

    def start_the_next() -> None:
        try:
            node = queued.get_nowait()
        except queue.Empty:
            return
        write(node, {"spec": {"taints": [UPGRADING.dump()]}})
        give(node, None)

    def finish(node: str) -> None:
        write(node, {"spec": {"taints": []}})
        start_the_next()

    pods, unfinished = kinds.POD.path(NAMESPACE), set(machines)
    version = lab.client.request("GET", pods, query={"limit": 1})["metadata"]["resourceVersion"]
    with ThreadPoolExecutor(_WRITERS) as pool:
        writes: list[Future[None]] = [pool.submit(start_the_next) for _ in range(budget)]
        for event in lab.client.watch(pods, version, _PATIENCE):
            if event["type"] == "BOOKMARK" or (pod := trim_pod(event["object"])).node not in unfinished:
                continue
            wanted = digests[machines[pod.node].kernel]
            if event["type"] == "DELETED":
                writes.append(pool.submit(give, pod.node, wanted))
            elif pod.ready and pod.driver == wanted:
                unfinished.remove(pod.node)
                writes.append(pool.submit(finish, pod.node))
            if not unfinished:
                break
        for each in writes:
            each.result()
    assert not unfinished, "the watch has ended early"
