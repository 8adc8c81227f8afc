"""Pods in the operator's namespace: the agent's, the loaders' and the operands'."""

import re
from collections.abc import Callable, Sequence
from sys import intern
from typing import NamedTuple

import orjson

from api import Json, labels
from controller.snapshot.clock import parse_time
from controller.snapshot.containers import Containers, last_exit
from controller.snapshot.mirror import at
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash

# The roles of the pods that run the agent, which are also their component labels.
LOADER, PROOF, CHECK, UNLOAD, REBOOT = "loader", "proof", "check", "unload", "reboot"
KVM, PASSTHROUGH, UNDO_PASSTHROUGH = "kvm", "passthrough", "undo-passthrough"
# The admin's own pod, and its one container.
VERIFY = "verify"
# The pods of the admin's hooks, and their one container; and the pod that pulls an operand's images.
POST_LOAD, PRE_UNLOAD, HOOK_CONTAINER, PULL = "post-load", "pre-unload", "hook", "pull"
BOOT_CONTAINER = "same-boot"
# The role of every operand that has role: Driver.
DRIVER_OPERAND = "driver-operand"
# The containers of the agent's pods, in the order in which they run.
COPY_CONTAINER, AGENT_CONTAINER, MAIN_CONTAINER = "driver", "agent", "sleep"
# A build Job's pod, and the containers that it has before its agent.
BUILD = "build"
LOOK_CONTAINER, BUILD_CONTAINER, SIGN_CONTAINER, PUSH_CONTAINER = "look", "build", "sign", "push"
_BUILD_CONTAINERS = LOOK_CONTAINER, BUILD_CONTAINER, SIGN_CONTAINER, PUSH_CONTAINER

SUCCEEDED = "Succeeded"
UNREADABLE, CANNOT_START, OUT_OF_TURN = "UnreadableReport", "PodCannotStart", "OutOfTurn"
API_SERVER_AWAY, STARVED = "APIServerAway", "Starved"
# The scheduler counts the nodes that a DaemonSet's pod was never meant for, and what it could not preempt on them.
_OTHER_NODES = re.compile(
    r"^0/\d+ nodes are available: |,? ?\d+ node\(s\) didn't \w+ [^,.]*[aA]ffinity[^,.]*| preemption:.*"
)


class Report(NamedTuple):
    """The agent's termination message."""

    boot: str
    reason: str
    message: str
    details: Json | None = None


class Identity(NamedTuple):
    """What a pod is for. All empty for a pod that is none of the operator's business."""

    role: str = ""
    # A policy's id, or the name of the object that the pod belongs to.
    owner: str = ""
    # The digest or image of the driver that it is about; an operand's hash of its settings; or a build's Job.
    driver: str = ""
    # The names of the containers that it was written with.
    containers: tuple[str, ...] = ()


# From a pod's metadata and spec. None for a pod that the recogniser does not know.
Recogniser = Callable[[Json, Json], Identity | None]


class Pod(NamedTuple):
    name: str
    uid: str
    node: str
    # As in Identity.
    role: str
    owner: str
    driver: str
    created: float
    daemon_set: str = ""
    template: str = ""
    adoptable: bool = False  # it runs without a label of ours letting it
    terminating: bool = False
    ready: bool = False
    report: Report | None = None
    agent_done: bool = False
    succeeded: bool = False  # its main containers have ended well
    refused: bool = False  # the kubelet would not run it, or keep it
    out_of_time: bool = False  # the kubelet has stopped it at its activeDeadlineSeconds
    being_set_up: bool = False  # none of its containers has started
    waiting: Problem | None = None
    crash: str = ""
    was_killed: bool = False  # the kernel or the kubelet has ended one of its containers
    crash_looping: bool = False
    unready_since: float | None = None
    restarted: bool = False  # its main container runs, and not for the first time
    pull_secrets: tuple[str, ...] = ()  # kept only while it waits
    run: str = ""  # tells one start of its containers from the next; kept only for a Driver operand
    images: str = ""  # with spaces between, so that the pods of a DaemonSet share one string

    @property
    def trouble(self) -> Problem | None:
        """Why it cannot be started or kept running, whatever its agent has said."""
        if self.crash_looping and self.crash and not self.waiting:
            return Problem(CANNOT_START, f"The {self.role} pod keeps crashing. {self.crash}")
        return self.waiting

    @property
    def starvation(self) -> Problem | None:
        """Such an end says nothing of what it ran."""
        cause = self.crash or "It was evicted."
        return Problem(STARVED, f"The {self.role} pod was stopped by its node. {cause}") if self.was_killed else None

    def skipped_agent(self, boot: str) -> bool:
        """After a reboot the kubelet can start a pod again without running its later init containers."""
        return self.restarted and not self.terminating and self.report is not None and self.report.boot != boot


def _identify(metadata: Json, spec: Json, recognisers: Sequence[Recogniser]) -> Identity:
    for recognise in recognisers:
        if identity := recognise(metadata, spec):
            return identity
    found = metadata.get("labels", {})
    if labels.COMPONENT not in found:
        return Identity()
    others = COPY_CONTAINER, VERIFY, BOOT_CONTAINER, HOOK_CONTAINER
    first = _BUILD_CONTAINERS if found[labels.COMPONENT] == BUILD else others
    pullers = (each["name"] for each in spec["containers"] if each["name"].startswith(f"{PULL}-"))
    containers = *first, *pullers, AGENT_CONTAINER, MAIN_CONTAINER
    return Identity(found[labels.COMPONENT], found.get(labels.POLICY, ""), found.get(labels.DRIVER, ""), containers)


def _node(spec: Json) -> str:
    """A DaemonSet's pod names its node in its affinity until it is scheduled."""
    try:
        if "nodeName" in spec:
            return str(spec["nodeName"])
        required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        return str(required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0])
    except LookupError:
        return ""


def _report(message: str) -> Report:
    try:
        sent = orjson.loads(message)
        boot, reason, text = sent["bootID"], sent["reason"], sent.get("message", "")
        if isinstance(boot, str) and isinstance(text, str) and reason.isalnum() and len(reason) <= 64:
            details = sent.get("details")
            return Report(
                intern(boot), intern(reason), intern(text[:1000]), details if isinstance(details, dict) else None
            )
    except (orjson.JSONDecodeError, LookupError, TypeError, AttributeError):
        pass
    return Report("", UNREADABLE, f"The agent's report is not readable: {message[-200:]!r}")


def _waiting(role: str, status: Json, containers: Containers) -> Problem | None:
    if image := containers.unpulled_image:
        return Problem("ImagePullFailed", f"Image {image} cannot be pulled.")
    if error := containers.start_error:
        return Problem(CANNOT_START, f"The {role} pod cannot start. {error}")
    for condition in status.get("conditions", ()):
        if condition["type"] == "PodScheduled" and condition.get("status") == "False":
            if role == BUILD:
                return Problem(CANNOT_START, f"No node can take the build pod: {condition.get('message', '')[:300]}")
            words = _OTHER_NODES.sub("", condition.get("message", ""))[:300] or condition.get("reason", "")
            return Problem(CANNOT_START, f"The scheduler cannot place the {role} pod on its node: {words}")
    if status.get("phase") == "Failed" and status.get("reason"):
        return Problem(CANNOT_START, f"The kubelet refused the {role} pod: {status['reason']}.")
    return None


def containers_of(spec: Json) -> list[Json]:
    return [*at(spec, "initContainers"), *at(spec, "containers")]


def images_of(spec: Json) -> list[str]:
    return [str(each.get("image")) for each in containers_of(spec)]


def trim_pod(obj: Json, recognisers: Sequence[Recogniser] = ()) -> Pod:
    metadata, spec, status = obj["metadata"], obj["spec"], obj.get("status", {})
    identity = _identify(metadata, spec, recognisers)
    containers = Containers(spec, status, identity.containers)
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    readiness = conditions.get("ContainersReady") or conditions.get("Ready", {})
    agent = containers.named(AGENT_CONTAINER) if AGENT_CONTAINER in identity.containers else {}
    ended, waiting = last_exit(agent), _waiting(identity.role, status, containers)
    owners = (owner["name"] for owner in metadata.get("ownerReferences", ()) if owner["kind"] == "DaemonSet")
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        node=intern(_node(spec)),
        role=intern(identity.role),
        owner=intern(identity.owner),
        driver=intern(identity.driver),
        created=parse_time(metadata["creationTimestamp"]),
        daemon_set=intern(next(owners, "")),
        template=intern(metadata.get("annotations", {}).get(labels.CONFIG_HASH, "")),
        adoptable="deletionTimestamp" not in metadata
        and not any(key.startswith(labels.PREFIX) for key in spec.get("nodeSelector", ())),
        terminating="deletionTimestamp" in metadata,
        ready=conditions.get("Ready", {}).get("status") == "True"
        or (containers.has_additions and containers.are_ready),
        report=_report(ended.get("message", "")) if ended else None,
        agent_done=agent.get("state", {}).get("terminated", {}).get("exitCode") == 0,
        succeeded=status.get("phase") == "Succeeded" or containers.have_succeeded,
        refused=status.get("phase") == "Failed" and bool(status.get("reason")),
        out_of_time=status.get("reason") == "DeadlineExceeded",
        being_set_up=status.get("phase") == "Pending" and containers.none_has_started,
        waiting=waiting,
        crash=containers.crash(but_for=AGENT_CONTAINER),
        was_killed=containers.one_was_killed or status.get("reason") == "Evicted",
        crash_looping=containers.crash_looping,
        unready_since=containers.unready_since(metadata["uid"], readiness.get("lastTransitionTime")),
        restarted=containers.restarted,
        pull_secrets=tuple(each.get("name", "") for each in spec.get("imagePullSecrets", ())) if waiting else (),
        run=content_hash([metadata["uid"], containers.starts]) if identity.role == DRIVER_OPERAND else "",
        images=intern(" ".join(images_of(spec))),
    )
