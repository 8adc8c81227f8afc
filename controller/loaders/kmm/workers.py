"""KMM's worker pods, and what they show of a load or an unload that KMM has yet to finish."""

from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.loaders.kmm.images import SHORTEST_LIFE_SECONDS, Images
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import LOAD_POD, UNLOAD_POD
from controller.node.facts import LoaderObservation
from controller.objects.effects import DeletePod, Effect
from controller.snapshot.node import Node
from controller.snapshot.pod import CANNOT_START, Pod
from controller.snapshot.problem import Problem
from controller.stored.phases import AwaitingLoad
from controller.stored.state import NodeState


class Workers:
    def __init__(self, kmm: LiveKMM, images: Images) -> None:
        self._kmm, self._images = kmm, images
        self._loading, self._unloading = kmm.pods_by_node(LOAD_POD), kmm.pods_by_node(UNLOAD_POD)

    def on(self, node: Node) -> list[Pod]:
        return self._loading.get(node.name, []) + self._unloading.get(node.name, [])

    def observe_load(
        self, node: Node, state: NodeState, driver: Driver | None, *, is_assigned: bool
    ) -> LoaderObservation:
        """What KMM's workers show of a load. `is_assigned` says that KMM wants this very driver on the node."""
        wanted, loaded, boot = self._kmm.on(node.name)
        loading = self._loading.get(node.name, [])
        seen = LoaderObservation(
            lost=self._kmm.knows(node.name),
            empty=not (wanted or (loaded and boot == node.boot) or self.on(node)),
            failure=_crash("LoadFailed", loading) if is_assigned else None,
            waiting=_hindrance(self.on(node))
            or _crash("UnloadFailed", self._unloading.get(node.name, []))
            or (self._images.problem(driver) if driver else None),
            # KMM hands a new pull secret only to the nodes of the Module's present version.
            effects=self._renew(loading) if wanted and wanted.version == self._kmm.version else (),
        )
        return self._with_cause_of_no_pod(node, state, seen) if isinstance(state.phase, AwaitingLoad) else seen

    def observe_unload(self, node: Node, state: NodeState) -> LoaderObservation:
        wanted, loaded, _ = self._kmm.on(node.name)
        unloading = self._unloading.get(node.name, [])
        # While KMM's copy of the version label remains, a stale status could be taken for the next load's proof.
        has_no_version = state.driver.manual or self._kmm.context.names.kmm_worker_version not in node.labels
        if has_no_version and not (wanted or loaded or self.on(node)):
            return LoaderObservation(released=True)
        seen = LoaderObservation(failure=_crash("UnloadFailed", unloading), waiting=_hindrance(unloading))
        return self._with_cause_of_no_pod(node, state, seen)

    def _renew(self, loading: list[Pod]) -> tuple[Effect, ...]:
        """Deletes workers that wait with an old pull secret.

        KMM replaces a worker only once it has run, which those never do.
        """
        clock = self._kmm.context.clock
        stuck = (pod for pod in loading if self._kmm.lacks_its_pull_secret(pod) and not pod.terminating)
        return tuple(DeletePod(pod) for pod in stuck if clock.passed(pod.created + SHORTEST_LIFE_SECONDS))

    def _with_cause_of_no_pod(self, node: Node, state: NodeState, seen: LoaderObservation) -> LoaderObservation:
        """Adds why KMM has made no worker pod.

        KMM only logs a refusal, so we create a pod under the same account to get the API server's error.
        """
        if seen.waiting or self.on(node) or not self._images.has_made_no_pod(state.since):
            return seen
        ours = agent.do_nothing(self._kmm.context, node, state)
        if not ours.waiting or ours.waiting.reason != CANNOT_START:
            return seen._replace(effects=ours.effects)
        message = f"KMM has made no worker pod, and one of ours fails too. {ours.waiting.message}"
        return seen._replace(waiting=Problem(CANNOT_START, message), effects=ours.effects)


def _hindrance(workers: list[Pod]) -> Problem | None:
    return next((pod.waiting for pod in workers if pod.waiting), None)


def _crash(reason: str, workers: list[Pod]) -> Problem | None:
    crash = next((pod.crash for pod in workers if pod.crash and not pod.terminating), None)
    return Problem(reason, f"KMM's worker pod fails; its log has the cause. {crash}") if crash else None
