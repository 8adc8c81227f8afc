"""What a build Job says of its image, and what it passes on to the next Job for that image."""

from enum import StrEnum
from typing import NamedTuple

from api import Json, kinds, labels
from controller.node.facts import BUILD_PENDING
from controller.objects.context import PlanContext
from controller.snapshot import pod as pods
from controller.snapshot.clock import parse_time
from controller.snapshot.problem import Problem

LIMIT_SECONDS = 2 * 3600
# What a Job reaches its registry by: the operator's variables, and a ConfigMap that need not exist.
PROXY_VARIABLES, AUTHORITIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"), "kmod-operator-ca"
# A Job's annotation.
IMAGE = f"{labels.PREFIX}image"


class Task(StrEnum):
    """What a Job is for. Each holds no more secrets than that takes."""

    # The hourly look at an image that was there. It has pullSecret.
    LOOK_AGAIN = "again"
    # It has pushSecret too, with which a registry tells an absent image from a forbidden one.
    LOOK = "look"
    # It has the signing key and the Dockerfile's secrets too.
    BUILD = "build"


class Answer(NamedTuple):
    """What a Job has found, or has to say so far."""

    problem: Problem | None = None
    # The registry has said 404, and the Job has failed to build the image.
    is_absent: bool = False
    is_outdated: bool = False
    has_pushed: bool = False

    @property
    def is_pending(self) -> bool:
        return self.problem is not None and self.problem.reason == BUILD_PENDING

    @property
    def has_failed_to_make_it(self) -> bool:
        return self.problem is not None and (self.is_absent or not self.problem.reason.startswith("Registry"))

    @property
    def rules_out_a_pull(self) -> bool:
        """Whether the image is known not to be in the registry yet.

        After any other failure it may be there all the same, and nodes may be able to pull it.
        """
        return self.is_pending or self.is_absent


class Handoff(NamedTuple):
    """What a Job is told of those before it, in an annotation."""

    # How many in a row have failed.
    failures: int = 0
    attempt: str = ""
    edition: str = ""
    task: Task = Task.LOOK

    def encode(self) -> str:
        return "/".join(map(str, self))

    @classmethod
    def decode(cls, text: str) -> "Handoff":
        """Reads a Job's annotation. Format 2 stored no task, and each of its Jobs could build."""
        failures, attempt, edition, task = [*text.split("/"), "", "", ""][:4]
        return cls(int(failures), attempt, edition, Task(task or Task.BUILD))


class BuildJob(NamedTuple):
    """A build Job, and what it has found."""

    obj: Json
    # One more than that of the Job before it.
    number: int
    handoff: Handoff
    # When it ended; 0 while it runs.
    ended: float
    answer: Answer

    @property
    def is_stuck(self) -> bool:
        """Whether the Job's pod cannot be created, scheduled or started."""
        return not self.ended and not self.answer.is_pending

    @property
    def next_task(self) -> Task | None:
        """The task of a Job that must follow this one, which ended with no answer for lack of secrets. Else None."""
        if not self.ended or not self.answer.problem:
            return None
        if self.answer.is_pending:
            return Task.BUILD
        is_denied = self.handoff.task is Task.LOOK_AGAIN and self.answer.problem.reason == "RegistryDenied"
        return Task.LOOK if is_denied else None

    @property
    def edition(self) -> str:
        """Identifies what the registry has under the image's name.

        Nodes check the image again for each edition. A push or a recovery begins one, and a routine look does not.
        """
        is_news = self.answer.has_pushed or self.handoff.failures or not self.handoff.edition
        return str(self.obj["metadata"]["name"]) if is_news and not self.answer.problem else self.handoff.edition

    def handoff_for(self, attempt: str) -> Handoff:
        """What the Job after this one is told, in that attempt."""
        if self.next_task:
            return self.handoff._replace(attempt=attempt, task=self.next_task)
        if not self.answer.problem:
            return Handoff(0, attempt, self.edition, Task.LOOK_AGAIN)
        return Handoff(self.handoff.failures + 1 if attempt == self.handoff.attempt else 1, attempt, self.edition)


def pending(image: str) -> Answer:
    return Answer(Problem(BUILD_PENDING, f"{image} is being looked for, and built or signed if it is absent."))


def _live(context: PlanContext, prefix: str) -> list[Json]:
    jobs = context.snapshot.objects.get(kinds.JOB, {})
    return [job for name, job in jobs.items() if name.startswith(prefix) and "deletionTimestamp" not in job["metadata"]]


def jobs_named(context: PlanContext, prefix: str, image: str) -> list[BuildJob]:
    """The Jobs for the image whose names have that prefix, oldest first."""
    return sorted((_read(context, image, each) for each in _live(context, prefix)), key=lambda job: job.number)


def last_word_on(context: PlanContext, image: str) -> BuildJob | None:
    """The policy's last Job to have said whether the registry has the image."""
    live = _live(context, f"{context.names.module}-build-")
    jobs = (_read(context, image, each) for each in live if each["metadata"].get("annotations", {}).get(IMAGE) == image)
    return max((job for job in jobs if job.ended and not job.next_task), key=lambda job: job.ended, default=None)


def unbuilt_images(context: PlanContext) -> frozenset[str]:
    """The images whose last Job failed to build them. A Job that could not ask the registry does not count."""
    jobs = _live(context, f"{context.names.module}-build-")
    images = {image for each in jobs if (image := each["metadata"].get("annotations", {}).get(IMAGE))}
    answers = {image: job.answer for image in images if (job := last_word_on(context, image))}
    return frozenset(image for image, answer in answers.items() if answer.has_failed_to_make_it)


def _read(context: PlanContext, image: str, obj: Json) -> BuildJob:
    metadata, conditions = obj["metadata"], obj.get("status", {}).get("conditions") or ()
    end = next((c for c in conditions if c["type"] in ("Complete", "Failed") and c["status"] == "True"), None)
    return BuildJob(
        obj,
        number=int(metadata["name"].rpartition("-")[2]),
        handoff=Handoff.decode(metadata.get("annotations", {}).get(labels.RECORD, "0")),
        ended=parse_time(end.get("lastTransitionTime") or metadata["creationTimestamp"]) if end else 0.0,
        answer=_answer(context, image, metadata["name"], end),
    )


def _answer(context: PlanContext, image: str, job: str, end: Json | None) -> Answer:
    snapshot = context.snapshot
    pod = next((each for each in snapshot.pods_of(pods.BUILD, context.names.id) if each.driver == job), None)
    report = pod.report if pod else None
    details = (report and report.details) or {}
    if end is None:
        obstacle = pod.waiting if pod else snapshot.why_no_pod(job)
        return Answer(obstacle) if obstacle else pending(image)
    if end["type"] == "Complete":
        return Answer(is_outdated=bool(details.get("outdated")), has_pushed=bool(details.get("pushed")))
    if report and report.reason not in (pods.SUCCEEDED, pods.UNREADABLE):
        return Answer(Problem(report.reason, f"For {image}: {report.message}"), bool(details.get("absent")))
    if end.get("reason") == "DeadlineExceeded":
        return Answer(Problem("BuildFailed", f"The build of {image} was stopped after {LIMIT_SECONDS // 60} minutes."))
    if pod is None or pod.starvation:
        cause = pod.starvation.message if pod and pod.starvation else "Its pod was removed."
        return Answer(Problem(pods.STARVED, f"The build of {image} did not end. {cause}"))
    cause = pod.crash or (report and report.message) or (pod.waiting and pod.waiting.message) or "Its pod was stopped."
    return Answer(Problem("BuildFailed", f"The build of {image} did not end. {cause}"))
