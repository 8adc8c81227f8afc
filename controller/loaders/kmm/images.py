"""What KMM shows of a driver's image: that it exists, is being built, or cannot be had."""

from api import kinds
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import Driver
from controller.loaders.build_jobs import last_word_on, pending
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import BUILD_POD, PULL_POD
from controller.node.facts import BUILD_PENDING
from controller.objects.effects import DeletePod, Effect
from controller.rollout.image_checks import ImageCheck
from controller.snapshot.pod import CANNOT_START, Pod
from controller.snapshot.problem import Problem

_BUILD_SECONDS = 3600
# KMM hands a new pull secret on in steps, and would meanwhile make the same pod again.
SHORTEST_LIFE_SECONDS = 10
# KMM makes a pod within moments, if it can.
_POD_SECONDS = 15


class Images:
    def __init__(self, kmm: LiveKMM) -> None:
        self._kmm, context = kmm, kmm.context
        self._states: dict[str, str] = context.snapshot.kept.get(kinds.MODULE_IMAGES, {}).get(context.names.module, {})
        self._pulls = {pod.driver: pod for pod in kmm.pods(PULL_POD)}
        self._builds = kmm.pods(BUILD_POD)

    def has_made_no_pod(self, since: float) -> bool:
        """Whether KMM is neither pulling nor building, though it has had the time to start."""
        return not (self._pulls or self._builds) and self._kmm.context.clock.overdue(since, _POD_SECONDS)

    def builds(self, driver: Driver) -> bool:
        """Whether KMM makes the image if it is absent. With pushSecret, our Job does."""
        return driver.built and not self._kmm.context.push_secret

    def problem(self, driver: Driver, attempt_began: float = 0.0) -> Problem | None:
        """Why the image cannot be pulled yet, as far as KMM or our build Job shows.

        None if nothing is known against it.
        """
        status, pull = self._states.get(driver.image), self._pulls.get(driver.image)
        if driver.built and not self.builds(driver) and status != "Exists":
            job = last_word_on(self._kmm.context, driver.image)
            if (answer := job.answer if job else pending(driver.image)).rules_out_a_pull:
                return answer.problem
        elif status == "DoesNotExist" and (not driver.built or self._build_has_failed(attempt_began)):
            return Problem("BuildFailed", f"KMM could not build or sign {driver.image}; see its build pod.")
        elif status in ("NeedsBuilding", "NeedsSigning", "DoesNotExist"):
            hindrance = next((pod.waiting for pod in self._builds if pod.waiting), None)
            if hindrance:
                return Problem(CANNOT_START, f"KMM cannot build or sign {driver.image}. {hindrance.message}")
            return Problem(BUILD_PENDING, f"KMM is building or signing {driver.image}.")
        # For an image that is to be built, a pull that fails is only how KMM finds out that it must.
        if pull is None or status == "Exists" or self.builds(driver) or self._is_outdated(pull, attempt_began):
            return None
        return pull.waiting

    def _build_has_failed(self, attempt_began: float) -> bool:
        """Whether KMM's build has failed in this attempt.

        Its status does not tell: it says that the image does not exist while it builds it again, and for a moment
        after.
        """
        if not self._builds:
            return not self._kmm.context.policy.retry
        return any(pod.crash and not pod.terminating and not _is_older(pod, attempt_began) for pod in self._builds)

    def _is_outdated(self, pod: Pod, attempt_began: float) -> bool:
        """Whether one of KMM's pods is stuck for a reason that has gone, so that a new pod would do better.

        KMM replaces neither a pod that has failed, nor one that waits with an earlier pull secret. And one that could
        not pull an image before our Job pushed it would back off for minutes.
        """
        job = last_word_on(self._kmm.context, pod.driver) if pod.role == PULL_POD and pod.waiting else None
        if job and not job.answer.problem and pod.created <= job.ended:
            return True
        if pod.role == PULL_POD and self._kmm.lacks_its_pull_secret(pod):
            return True
        return bool(pod.crash or pod.waiting) and _is_older(pod, attempt_began)

    def exists(self, driver: Driver) -> bool:
        return self._states.get(driver.image) == "Exists"

    def check(self, driver: Driver, revision: DesiredRevision, shown: float) -> ImageCheck:
        """KMM's part of the image check. `shown` is when KMM was first given a node that needs the image."""
        if self.exists(driver):
            return ImageCheck(passed=True)
        problem, pull = self.problem(driver, revision.fate.since), self._pulls.get(driver.image)
        if problem and problem.reason in ("ImagePullFailed", "BuildFailed"):
            return ImageCheck(failure=problem)
        allowed = revision.load_timeout + (_BUILD_SECONDS if self.builds(driver) else 0)
        job = last_word_on(self._kmm.context, driver.image) if driver.built else None
        began = max(revision.fate.since, shown, pull.created if pull else 0, job.ended if job else 0)
        if self._kmm.context.clock.overdue(began, allowed):
            return ImageCheck(failure=problem or Problem("CheckTimeout", f"KMM did not find {driver.image} in time."))
        return ImageCheck(waiting=problem)

    def free_stuck_pods(self, attempt_began: float) -> list[Effect]:
        """Deletes KMM's pull and build pods that are stuck, so that it makes them again.

        They tolerate every taint, so they can also be scheduled to a dead node and wait there.
        """
        kmm, context = self._kmm, self._kmm.context

        def is_stuck(pod: Pod) -> bool:
            if (node := context.snapshot.nodes.get(pod.node)) and not node.up:
                return True
            is_outdated = not pod.terminating and self._is_outdated(pod, attempt_began)
            return is_outdated and context.clock.passed(pod.created + SHORTEST_LIFE_SECONDS)

        return [DeletePod(pod) for pod in kmm.pods(PULL_POD) + self._builds if kmm.module and is_stuck(pod)]


def _is_older(pod: Pod, attempt_began: float) -> bool:
    """Whether the pod was made before the attempt began. A pod's time is in whole seconds."""
    return pod.created < int(attempt_began)
