import argparse
import itertools
import queue
import random
import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from api import kinds, labels
from controller.kube.cache import Cache
from hack.bench import baselines
from hack.bench.baselines import Floors, Install, Ratios, by_the_operator
from hack.bench.builds import builds, built_policy
from hack.bench.fleet import (
    BUDGET,
    NAMES,
    OPERATOR_USER,
    POLICY,
    Row,
    add_nodes,
    apply_and_wait,
    apply_and_watch,
    fleet,
    policy,
    start_operator,
    wait_ready,
)
from hack.bench.histories import histories
from hack.bench.large_fleets import changes, policies
from hack.bench.real_node import node
from hack.bench.scripts import LabelsAlone, SafeInstall
from hack.bench.waves import soaks, waves
from hack.lab.lab import KMM_MANAGER, NAMESPACE, Lab, Operator
from hack.lab.process import wait_for

# A kubelet writes its node's status every five minutes; its Lease, which the operator does not watch, more often.
_HEARTBEAT_SECONDS = 300
# Below about this, the part `changes` runs out of nodes before it has seen its waves.
_FEWEST_NODES = 200
# One turn's ratio varies by more than the install's distance from its target.
_INSTALL_TURNS = 11


def _upgrade(size: int) -> Install:
    return by_the_operator(size, policy(), policy("v2", maxUnavailable=BUDGET))


def _control_plane(ours: Install, floors: Floors) -> Row:
    named = zip(("the rolling update", "four writes alone", "floor"), floors, strict=True)
    theirs = "; ".join(f"{name} {each.control_plane_cpu:.0f} s" for name, each in named)
    return "The control plane's CPU for that", f"{ours.control_plane_cpu:.0f} s", theirs, ""


def install(size: int) -> Iterator[Row]:
    scripted = partial(baselines.scripted_install, size)
    operated = partial(by_the_operator, size, policy(), timed_by=apply_and_watch)
    turns = [(scripted(SafeInstall), scripted(LabelsAlone), operated()) for _ in range(_INSTALL_TURNS)]
    times = Ratios((ours.seconds, alone.seconds) for _, alone, ours in turns)
    floor = Ratios((safe.seconds, alone.seconds) for safe, alone, _ in turns)
    baseline = f"labels alone {times.baseline:.1f} s; floor {floor}"
    yield f"Policy applied to {size} nodes ready", f"{times.figure:.1f} s, {times}", baseline, "1.1 x"
    ours = next(ours for *_, ours in turns if ours.seconds == times.figure)
    kmm = baselines.kmm_install(size) if KMM_MANAGER else None
    yield (
        "The operator's CPU for that",
        f"{ours.cpu:.1f} s, in {ours.seconds:.0f} s",
        f"KMM {kmm.cpu:.0f} s, in {kmm.seconds:.0f} s" if kmm else "",
        "a twentieth of KMM's",
    )
    yield "Writes for that, per node", f"{ours.writes:.2f}", f"KMM {kmm.writes:.1f}" if kmm else "", "2.5"


def rollout(size: int) -> Iterator[Row]:
    *others, upgrade = baselines.medians(3, lambda: (*baselines.floors(size), _upgrade(size)))
    floors = Floors(*others)
    rolling = floors.rolling_update
    baseline = f"a DaemonSet's rolling update {rolling.seconds:.1f} s; {floors.of_a_rollout(rolling)}"
    yield f"Rollout to {size} nodes", upgrade.beside(rolling), baseline, "2 x"
    yield _control_plane(upgrade, floors)
    yield "Writes for that, per node", f"{upgrade.writes:.1f}", f"floor {floors.safe_rollout.writes:.1f}", "5"
    small = _upgrade(size // 10)
    yield (
        f"CPU for a rollout to {size} nodes",
        f"{upgrade.cpu:.1f} s, {upgrade.cpu / small.cpu:.1f} x",
        f"{size // 10} nodes {small.cpu:.1f} s",
        "12 x",
    )


def edit(size: int) -> Iterator[Row]:
    """With KMM's API but no controller, the nodes stay on the DaemonSets and the Module follows each edit."""
    with fleet(size, kmm_api=True) as lab:
        start_operator(lab)
        apply_and_wait(lab, policy(loader="Auto"))
        path, images = kinds.MODULE.path(NAMESPACE, NAMES.module), queue.SimpleQueue[str]()
        watch = Cache(lab.client, kinds.MODULE, lambda module: images.put(str(module["spec"])), namespace=NAMESPACE)
        threading.Thread(target=watch.run, args=(60,), daemon=True).start()
        edits, patches = [], []
        for number in range(15):
            started = time.monotonic()
            lab.client.patch(POLICY, {"spec": policy(f"e{number}", "Auto", paused=True)["spec"]})
            while f"xe:e{number}-" not in images.get(timeout=60):
                pass
            edits.append(time.monotonic() - started)
            _rest(1.5)
            started = time.monotonic()
            lab.client.patch(path, {"metadata": {"annotations": {"bench": str(number)}}})
            patches.append(time.monotonic() - started)
            _rest(0.5)
        ours, bare = statistics.median(edits), statistics.median(patches)
        measured = f"{ours * 1000:.0f} ms, {ours / bare:.1f} x"
        yield f"Edit to Module written, {size} nodes, median", measured, f"one PATCH {bare * 1000:.1f} ms", "10 x"


def _rest(seconds: float) -> None:
    time.sleep(max(seconds, 0))


def _settled(lab: Lab, operator: Operator, window: int = 60) -> Row:
    size, started = len(lab.kubelet.machines), time.monotonic()
    cpu, since = operator.cpu_seconds(), time.time()
    for count, name in enumerate(itertools.islice(lab.kubelet.machines, size * window // _HEARTBEAT_SECONDS), 1):
        lab.kubelet.heartbeat(name)
        _rest(started + count * _HEARTBEAT_SECONDS / size - time.monotonic())
    share = (operator.cpu_seconds() - cpu) / (time.monotonic() - started)
    writes = sum(write["objectRef"]["resource"] != "leases" for write in lab.writes(OPERATOR_USER, since))
    return f"Settled, {size} nodes sending heartbeats", f"{writes} writes, {share:.1%} of a core", "", "0 writes, 5%"


def memory(size: int) -> Iterator[Row]:
    size *= 5
    with fleet(size, kmm_api=bool(KMM_MANAGER)) as lab:
        kmm = f"KMM with no Module {baselines.kmm_idle_memory(lab) / 1024:.0f} MiB" if KMM_MANAGER else ""
        operator = start_operator(lab, "--leader-elect")
        apply_and_wait(lab, built_policy(lab))
        ready = operator.status("VmHWM")
        yield _settled(lab, operator)
        lab.processes["kube-apiserver"].stop()
        wait_for(lambda: not operator.is_ready(), "the operator to notice")
        lab.processes["kube-apiserver"].start()
        lab.wait_until_ready()
        wait_for(operator.is_ready, "the relist", 600)
        apply_and_wait(lab, built_policy(lab, loadTimeout="11m"))
        measured = f"{ready / 1024:.0f} MiB; {operator.status('VmHWM') / 1024:.0f} MiB"
        yield f"Peak memory, {size} nodes ready; through a relist", measured, kmm, "125 MiB"


def listing(size: int) -> Iterator[Row]:
    size *= 5
    with fleet(size) as lab:
        start_operator(lab)
        apply_and_wait(lab, policy())
        ours, kubectl = baselines.time_listings(lab.bin / "kubectl", lab.kubeconfig, size)
        measured = f"{ours:.1f} s, {ours / kubectl:.2f} x"
        yield f"`nodes` on {size} nodes, median", measured, f"`kubectl get nodes` {kubectl:.1f} s", "2 x"


def soak(size: int) -> Iterator[Row]:
    """In each round a fifth of the nodes are replaced, and a fifth reboot."""
    size //= 10
    with fleet(size) as lab:
        operator, samples = start_operator(lab, "--watch-seconds=5"), []
        apply_and_wait(lab, policy())
        for round_ in range(40):
            names, first = list(lab.kubelet.machines), size + round_ * size // 5
            for old, rebooting in zip(names[: size // 5], names[::-1], strict=False):
                lab.kubelet.remove(old)
                lab.kubelet.reboot(rebooting)
            add_nodes(lab, range(first, first + size // 5))
            apply_and_wait(lab, policy(loadTimeout=f"{round_ + 11}m"))
            wait_ready(lab, round_ + 2, size)
            sockets = sum("socket" in str(fd.resolve()) for fd in Path(f"/proc/{operator.child.pid}/fd").iterdir())
            samples.append(
                f"{operator.status('VmRSS') / 1024:.0f} MiB, {operator.status('Threads')} threads, {sockets} sockets"
            )
        yield f"Soak, {size} nodes, after 40 rounds of churn", samples[-1], f"after 10: {samples[9]}", "flat"


def failover(size: int) -> Iterator[Row]:
    with fleet(size // 10) as lab:
        path, takeovers = kinds.LEASE.path(NAMESPACE, labels.OPERATOR), list[float]()

        def transitions() -> int:
            return int(lab.client.request("GET", path)["spec"]["leaseTransitions"])

        leader = start_operator(lab, "--leader-elect")
        duration = wait_for(lambda: lab.client.get(path))["spec"]["leaseDurationSeconds"]
        for _ in range(5):
            standby = start_operator(lab, "--leader-elect")
            _rest(random.uniform(2, 5))
            leader.stop()
            started, leader = time.monotonic(), standby
            wait_for(lambda: transitions() > len(takeovers), "a takeover", every=0.02)
            takeovers.append(time.monotonic() - started)
        yield "Leader killed to Lease taken, slowest of 5", f"{max(takeovers):.1f} s", "", f"the Lease's {duration} s"


def main() -> None:
    of_time = install, rollout, waves, soaks, node, edit, listing, failover, histories
    parts = {part.__name__: part for part in (*of_time, builds, changes, memory, policies, soak)}
    parser = argparse.ArgumentParser(description="Prints each figure beside its baseline.")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument(
        "--nodes", type=int, default=1000, help="the size for install; the other parts take theirs in proportion"
    )
    arguments = parser.parse_args()
    if arguments.nodes < _FEWEST_NODES:
        parser.error(f"--nodes must be at least {_FEWEST_NODES}")
    print("| Part | Measure | kmod-operator | Baseline | Target |\n|---|---|---|---|---|")
    for name in arguments.only or parts:
        for row in parts[name](arguments.nodes):
            print(f"| `{name}` | {' | '.join(row)} |", flush=True)


main()
