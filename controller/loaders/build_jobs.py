"""What a build Job says of its image, and what it passes on to the next Job for that image."""

from typing import NamedTuple

from api import Json, kinds, labels
from controller.node.facts import BUILD_PENDING
from controller.objects.context import PlanContext
from controller.snapshot import pod as pods
from controller.snapshot.clock import parse_time
from controller.snapshot.problem import Problem

LIMIT_SECONDS = 2 * 3600


class Answer(NamedTuple):
    """What a Job has found, or has to say so far."""

    problem: Problem | None = None
    # The registry has said 404, and the Job has failed to mend that.
    is_absent: bool = False
    is_outdated: bool = False
    has_pushed: bool = False

    @property
    def is_pending(self) -> bool:
        return self.problem is not None and self.problem.reason == BUILD_PENDING

    @property
    def rules_out_a_pull(self) -> bool:
        """After any other failure the image may be there all the same, and nodes may be able to pull it."""
        return self.is_pending or self.is_absent


class Handoff(NamedTuple):
    """What a Job is told of those before it, in an annotation."""

    # How many in a row have failed.
    failures: int = 0
    attempt: str = ""
    edition: str = ""

    def encode(self) -> str:
        return "/".join(map(str, self))

    @classmethod
    def decode(cls, text: str) -> "Handoff":
        failures, *rest = text.split("/")
        return cls(int(failures), *rest)


class BuildJob(NamedTuple):
    obj: Json
    # One more than that of the Job before it.
    number: int
    handoff: Handoff
    # 0 until it has.
    ended: float
    answer: Answer

    @property
    def is_stuck(self) -> bool:
        """Its pod cannot be made, placed or started."""
        return not self.ended and not self.answer.is_pending

    @property
    def edition(self) -> str:
        """Nodes check the image afresh for each edition: after a push or a recovery, and not after a routine look."""
        is_news = self.answer.has_pushed or self.handoff.failures or not self.handoff.edition
        return str(self.obj["metadata"]["name"]) if is_news and not self.answer.problem else self.handoff.edition

    def handoff_for(self, attempt: str) -> Handoff:
        if not self.answer.problem:
            return Handoff(0, attempt, self.edition)
        return Handoff(self.handoff.failures + 1 if attempt == self.handoff.attempt else 1, attempt, self.edition)


def pending(image: str) -> Answer:
    return Answer(Problem(BUILD_PENDING, f"{image} is being looked for, and built or signed if it is absent."))


def jobs_named(context: PlanContext, prefix: str, image: str) -> list[BuildJob]:
    """Oldest first."""
    live = context.snapshot.objects.get(kinds.JOB, {}).values()
    ours = (each for each in live if each["metadata"]["name"].startswith(prefix))
    jobs = (_read(context, image, each) for each in ours if "deletionTimestamp" not in each["metadata"])
    return sorted(jobs, key=lambda job: job.number)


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
    if report and report.reason != pods.SUCCEEDED:
        return Answer(Problem(report.reason, f"For {image}: {report.message}"), bool(details.get("absent")))
    if end.get("reason") == "DeadlineExceeded":
        return Answer(Problem("BuildFailed", f"The build of {image} was stopped after {LIMIT_SECONDS // 60} minutes."))
    cause = (pod and (pod.crash or (pod.waiting and pod.waiting.message))) or "Its pod was stopped."
    return Answer(Problem("BuildFailed", f"The build of {image} did not end. {cause}"))
