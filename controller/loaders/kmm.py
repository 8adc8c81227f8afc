"""The KMM loader: what KMM's objects and pods show of a node. Its own .ready label and counts go stale."""

from api import kinds
from controller.drivers.member import LOADED, Check, Evidence
from controller.drivers.resolve import Driver, trimmed
from controller.drivers.steps import BUILD_PENDING
from controller.objects.manifests import Builder
from controller.snapshot import pod as pods
from controller.snapshot.clock import Clock
from controller.snapshot.kmm import EXISTS, NodeModule
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.snapshot.state import KMM, LOADING, UNLOADING, State

_BUILD_SECONDS = 3600
_NOTHING = NodeModule()


class KMMLoader:
    def __init__(self, builder: Builder, clock: Clock) -> None:
        self._builder, self._snapshot, self._names, self._clock = builder, builder.snapshot, builder.names, clock
        self._key = (self._names.namespace, self._names.module)
        self._images = self._snapshot.image_states.get(self._names.module, {})
        self._pulls = {pod.driver: pod for pod in self._snapshot.pods_of(pods.KMM_PULL, self._names.module)}

    def _entry(self, node: Node) -> NodeModule:
        return self._snapshot.node_modules.get(node.name, {}).get(self._key, _NOTHING)

    def _workers(self, role: str, node: Node) -> list[pods.Pod]:
        return self._snapshot.pods_by_node(role, self._names.module).get(node.name, [])

    def recover(self, node: Node, manual: bool) -> State | None:
        """The state of a node that KMM serves and we have no record of: Intel's operator set it up, or it was lost."""
        entry = self._entry(node).wanted
        if entry is None:
            return None
        kernel = node.kernel if trimmed(node.kernel) == entry.kernel else entry.kernel
        driver = Driver(kernel, entry.image, entry.module, entry.remove, entry.order, entry.parameters, entry.firmware)
        state = State(KMM, driver.digest, entry.module, kernel, entry.version, manual or not entry.version, node.boot)
        return state._replace(phase=LOADING, since=self._clock.now, proven=self._entry(node).loaded is not None)

    def evidence(self, node: Node, state: State, driver: Driver | None) -> Evidence:
        if not self._snapshot.kmm:
            gone = self._snapshot.kmm is False
            return Evidence(released=gone, empty=gone and state.vacant)
        wanted, loaded, boot = self._entry(node)
        assigned = (
            wanted is not None and wanted.version == state.version and (not driver or wanted.image == driver.image)
        )
        if state.phase != UNLOADING and assigned and loaded == wanted and boot == node.boot:
            return LOADED
        loaders, unloaders = self._workers(pods.KMM_LOAD, node), self._workers(pods.KMM_UNLOAD, node)
        empty = not (wanted or (loaded and boot == node.boot) or loaders or unloaders)
        if state.phase == UNLOADING:
            let_go = empty and not loaded and (state.manual or self._names.kmm_worker_version not in node.labels)
            return Evidence(released=let_go, failure=_crash("UnloadFailed", unloaders))
        return Evidence(
            lost=node.name in self._snapshot.node_modules,
            empty=empty,
            failure=_crash("LoadFailed", loaders) if assigned else None,
            waiting=next((pod.waiting for pod in loaders if pod.waiting), None)
            or _crash("UnloadFailed", unloaders)
            or (self._image_problem(driver) if driver else None),
        )

    def _image_problem(self, driver: Driver) -> Problem | None:
        status = self._images.get(driver.image)
        if status in ("NeedsBuilding", "NeedsSigning"):
            return Problem(BUILD_PENDING, f"KMM is building or signing {driver.image}.")
        if status == "DoesNotExist":
            return Problem("BuildFailed", f"KMM could not build or sign {driver.image}; see its build pod.")
        pull = self._pulls.get(driver.image)
        if pull and pull.waiting and status != EXISTS and not driver.built:
            return pull.waiting
        return None

    def check(self, driver: Driver, since: float, timeout: int) -> Check:
        if self._images.get(driver.image) == EXISTS:
            return Check(passed=True)
        problem, pull = self._image_problem(driver), self._pulls.get(driver.image)
        if problem and problem.reason in ("ImagePullFailed", "BuildFailed"):
            return Check(failure=problem)
        if self._clock.overdue(max(since, pull.created if pull else 0), timeout + _BUILD_SECONDS * driver.built):
            return Check(failure=problem or Problem("CheckTimeout", f"KMM did not find {driver.image} in time."))
        return Check(waiting=problem)

    def free_stuck_pods(self) -> None:
        """KMM's pull and build pods tolerate every taint, so they can be placed on a dead node and wait there."""
        if self._snapshot.get(kinds.MODULE, self._names.module):
            for role in (pods.KMM_PULL, pods.KMM_BUILD):
                for pod in self._snapshot.pods_of(role, self._names.module):
                    if (node := self._snapshot.nodes.get(pod.node)) and not node.up:
                        self._builder.delete_pods.append(pod)


def _crash(reason: str, workers: list[pods.Pod]) -> Problem | None:
    crash = next((pod.crash for pod in workers if pod.crash and not pod.terminating), None)
    return Problem(reason, f"KMM's worker pod fails; its log has the cause. {crash}") if crash else None
