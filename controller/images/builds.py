"""The Jobs for each image that is to be built or signed. One asks the registry, and the next makes what is absent.

The last Job to have had an answer is the record of an image, so it stays until another has one.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from api import Json, kinds, labels
from api.v1alpha1.kernel_module import KernelModule
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import Driver, find_mapping
from controller.images import build_pod, placement
from controller.images.recipe import NO_PUSH_SECRET, recipe_for
from controller.loaders.build_jobs import IMAGE, LIMIT_SECONDS, Answer, BuildJob, Handoff, Task, jobs_named, pending
from controller.node.facts import BUILD_PENDING
from controller.objects import build_limits
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect, Warn
from controller.rollout.image_checks import ImageCheck
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash

AT_ONCE = 2
_FIRST_RETRY_SECONDS, _LOOK_AGAIN_SECONDS = 30, 3600
_UNPULLED = ("ImagePullFailed", BUILD_PENDING)
_NO_JOBS = Problem("APIUnavailable", "The cluster's API has no Jobs.")


class Order(NamedTuple):
    spec: KernelModule
    driver: Driver
    architecture: str
    # A node that runs the driver's kernel. None for an upcoming kernel.
    example: Node | None
    # The admin's request to replace the image, as in Policy.rebuild.
    rebuild: int = 0

    @property
    def is_upcoming(self) -> bool:
        return self.example is None

    @property
    def platform(self) -> str:
        return f"kernel {self.driver.kernel} on {self.architecture}"


class _Build(NamedTuple):
    """An order, and the Jobs that it has had."""

    order: Order
    # Has a hash of what the policy asks for, and not of the operator's own images, so that its upgrade stops no build.
    prefix: str
    pod: Callable[[Task], Json]
    # Why no Job may run.
    obstacle: Problem | None
    latest: BuildJob | None
    answered: BuildJob | None

    @property
    def running(self) -> BuildJob | None:
        return self.latest if self.latest and not self.latest.ended else None

    @property
    def is_stuck_with_an_old_pod(self) -> bool:
        """As when the admin has since named a buildah image that can be pulled, or its nodes have gone."""
        if not (job := self.running) or not job.is_stuck:
            return False
        made_with = job.obj["metadata"].get("annotations", {}).get(labels.CONFIG_HASH)
        return bool(made_with != content_hash(self.pod(job.handoff.task)))


class Builds:
    def __init__(self, context: PlanContext, revision: DesiredRevision, orders: list[Order], nodes: list[Node]) -> None:
        """The orders come most urgent first. `nodes` is the policy's."""
        self._context, self._nodes = context, nodes
        self._attempt = content_hash([revision.fate.attempt, context.policy.retry])
        first_orders: dict[str, Order] = {}
        for order in orders:
            first_orders.setdefault(order.driver.image, order)
        self._builds = {image: self._build(order) for image, order in first_orders.items()}
        self._fault = context.lacks(kinds.JOB, _NO_JOBS) if orders else None
        self.effects: list[Effect] = [*self._objects(), *self._warnings(orders)] if orders else []

    def checked(self, driver: Driver, check: Callable[[str], ImageCheck]) -> ImageCheck:
        """`check` has a node pull the image and look into it, and does so afresh for each new argument.

        A failed build is tried again by itself, so it holds a rollout up and does not fail it.
        """
        if (build := self._builds.get(driver.image)) is None:
            return check("")
        answer = self._answer(build)
        if answer.rules_out_a_pull:
            return ImageCheck(waiting=answer.problem)
        result = check(build.answered.edition if build.answered else "")
        is_unpulled = any(each and each.reason in _UNPULLED for each in (result.failure, result.waiting))
        if is_unpulled and (answer.problem or build.running or self._is_due(build)):
            return ImageCheck(waiting=answer.problem or pending(driver.image).problem, effects=result.effects)
        return result

    def why_absent(self, image: str) -> Problem | None:
        """None if the image may be in its registry."""
        answer = self._answer(self._builds[image]) if image in self._builds else Answer()
        return answer.problem if answer.rules_out_a_pull else None

    def _build(self, order: Order) -> _Build:
        context, driver = self._context, order.driver
        recipe = recipe_for(context, order.spec, driver.kernel, driver.image, order.example)
        mapping, pool = find_mapping(order.spec, driver.kernel), placement.pool(context, order.architecture)
        asked = driver.image, recipe.inputs, recipe.lacks, mapping and mapping.dump(), recipe.tls.dump()
        further = filter(None, (context.push_secret, build_limits.limits_of(context).dump()))
        key = content_hash([asked, context.pull_secrets, order.rebuild, pool, *further])
        prefix = f"{context.names.module}-build-{key[:8]}-"
        jobs = jobs_named(context, prefix, driver.image)
        affinity, obstacle = placement.within_the_pool(context, self._nodes, driver.kernel, order.architecture)
        return _Build(
            order,
            prefix,
            pod=lambda task: build_pod.BuildPod(context, recipe, task, order.rebuild).spec() | pool | affinity,
            obstacle=obstacle,
            latest=jobs[-1] if jobs else None,
            answered=next((job for job in reversed(jobs) if job.ended and not job.next_task), None),
        )

    def _answer(self, build: _Build) -> Answer:
        """A success stands until another Job ends. Otherwise a Job that cannot start is the newest news."""
        if self._fault:
            return Answer(self._fault)
        if build.answered and not build.answered.answer.problem:
            return build.answered.answer
        if build.obstacle:
            return Answer(build.obstacle)
        if build.running and build.running.is_stuck:
            return build.running.answer
        if job := build.answered or build.running:
            return job.answer
        return self._awaiting_its_turn(build.order.driver.image)

    def _awaiting_its_turn(self, image: str) -> Answer:
        """Behind Jobs that cannot start that takes hours, so nodes may meanwhile try to pull it."""
        ahead = [each.running for each in self._builds.values() if each.running]
        if not ahead or not all(job.is_stuck for job in ahead) or not (cause := ahead[0].answer.problem):
            return pending(image)
        return Answer(Problem(pods.CANNOT_START, f"{image} waits behind a Job that cannot start. {cause.message}"))

    def _objects(self) -> Iterable[Effect]:
        yield from map(Child, build_pod.account_of(self._context))
        for build in self._builds.values():
            kept = {job.number: job.obj for job in (build.answered, build.latest) if job}
            yield from (Child(obj, frozen=True) for obj in kept.values())
        if not self._fault:
            yield from (Child(self._next_job(build), frozen=True) for build in self._to_start())

    def _to_start(self) -> list[_Build]:
        # One whose pod cannot start counts too, or all would start together once it can.
        busy = [each for each in self._builds.values() if each.running and not each.is_stuck_with_an_old_pod]
        starting: list[_Build] = []
        due = filter(self._is_due, self._builds.values())
        # The place of a stuck Job goes to its own replacement, since it stays until that exists.
        for build in sorted(due, key=lambda each: not each.is_stuck_with_an_old_pod):
            if _has_room(build, busy + starting):
                starting.append(build)
        return starting

    def _is_due(self, build: _Build) -> bool:
        if build.obstacle:
            return False
        if (latest := build.latest) is None or latest.next_task or build.is_stuck_with_an_old_pod:
            return True
        if not latest.ended:
            return False
        backoff = min(_FIRST_RETRY_SECONDS * 2 ** min(latest.handoff.failures, 10), _LOOK_AGAIN_SECONDS)
        wait = backoff if latest.answer.problem else _LOOK_AGAIN_SECONDS
        return latest.handoff.attempt != self._attempt or self._context.clock.passed(latest.ended + wait)

    def _next_job(self, build: _Build) -> Json:
        context, latest = self._context, build.latest
        name = f"{build.prefix}{latest.number + 1 if latest else 1}"
        handoff = latest.handoff_for(self._attempt) if latest else Handoff(attempt=self._attempt)
        pod = build.pod(handoff.task)
        template = {"metadata": {"labels": context.pod_labels(pods.BUILD, name)}, "spec": pod}
        job = context.make(
            kinds.JOB, name, spec={"backoffLimit": 0, "activeDeadlineSeconds": LIMIT_SECONDS, "template": template}
        )
        job["metadata"]["labels"][labels.COMPONENT] = pods.BUILD
        job["metadata"]["annotations"] = {
            labels.RECORD: handoff.encode(),
            labels.CONFIG_HASH: content_hash(pod),
            IMAGE: build.order.driver.image,
        }
        return job

    def _warnings(self, orders: list[Order]) -> Iterable[Warn]:
        """Since there may be no node that waits for the image, and so none to have the problem."""
        pulls, pushes = self._context.policy.spec.pull_secret, self._context.push_secret
        if pulls and pushes in ("", pulls.name):
            message = (
                "pushSecret is the same Secret as pullSecret, so every node can push." if pushes else NO_PUSH_SECRET
            )
            yield Warn("NoPushSecret", message, "kernelModule.pushSecret")
        for image, build in self._builds.items():
            job = build.running if build.running and build.running.is_stuck else build.answered
            if build.obstacle:
                yield Warn(*build.obstacle, image)
            elif job and job.answer.problem:
                yield Warn(*job.answer.problem, image)
            elif job and job.answer.is_outdated:
                message = f"{image} was made from another Dockerfile, other arguments or other signing settings."
                yield Warn("ImageOutdated", message, image)
        for order in orders:
            image = order.driver.image
            if (first := self._builds[image].order).platform != order.platform:
                message = f"{image} would be built for {first.platform} alone, yet is also named for {order.platform}."
                yield Warn("ImageShared", message, image)


def _has_room(build: _Build, others: list[_Build]) -> bool:
    """Upcoming kernels leave one place free, since a node may boot another at any time."""
    upcoming = sum(each.order.is_upcoming for each in others)
    return len(others) < AT_ONCE and not (build.order.is_upcoming and upcoming >= AT_ONCE - 1)
