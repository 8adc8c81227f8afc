"""What KMM shows of a driver's image: that it exists, is being built, or cannot be had."""

from api import kinds
from controller.drivers.resolve import Driver
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import BUILD_POD, PULL_POD
from controller.node.facts import BUILD_PENDING
from controller.objects.effects import DeletePod, Effect
from controller.rollout.image_checks import ImageCheck
from controller.snapshot.problem import Problem

_BUILD_SECONDS = 3600


class Images:
    def __init__(self, kmm: LiveKMM) -> None:
        self._kmm, context = kmm, kmm.context
        self._states: dict[str, str] = context.snapshot.kept.get(kinds.MODULE_IMAGES, {}).get(context.names.module, {})
        self._pulls = {pod.driver: pod for pod in kmm.pods(PULL_POD)}

    def problem(self, driver: Driver) -> Problem | None:
        status, pull = self._states.get(driver.image), self._pulls.get(driver.image)
        if status in ("NeedsBuilding", "NeedsSigning"):
            return Problem(BUILD_PENDING, f"KMM is building or signing {driver.image}.")
        if status == "DoesNotExist":
            return Problem("BuildFailed", f"KMM could not build or sign {driver.image}; see its build pod.")
        # For an image that is to be built, a pull that fails is only how KMM finds out that it must.
        return pull.waiting if pull and status != "Exists" and not driver.built else None

    def exists(self, driver: Driver) -> bool:
        return self._states.get(driver.image) == "Exists"

    def check(self, driver: Driver, since: float, timeout: int) -> ImageCheck:
        if self.exists(driver):
            return ImageCheck(passed=True)
        problem, pull = self.problem(driver), self._pulls.get(driver.image)
        if problem and problem.reason in ("ImagePullFailed", "BuildFailed"):
            return ImageCheck(failure=problem)
        allowed = timeout + (_BUILD_SECONDS if driver.built else 0)
        if self._kmm.context.clock.overdue(max(since, pull.created if pull else 0), allowed):
            return ImageCheck(failure=problem or Problem("CheckTimeout", f"KMM did not find {driver.image} in time."))
        return ImageCheck(waiting=problem)

    def free_stuck_pods(self) -> list[Effect]:
        """KMM's pull and build pods tolerate every taint, so they can be placed on a dead node and wait there."""
        kmm, nodes = self._kmm, self._kmm.context.snapshot.nodes
        pods = kmm.pods(PULL_POD) + kmm.pods(BUILD_POD) if kmm.module else []
        return [DeletePod(pod) for pod in pods if pod.node in nodes and not nodes[pod.node].up]
