"""The pod that stays on a node once the agent has loaded or proved its driver, and whose probe keeps watching it."""

from functools import cached_property
from typing import NamedTuple

from api import Json, kinds, labels
from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.node.facts import LOADED, NOTHING_KNOWN, LoaderObservation
from controller.node.stack import AWAITING_DEPENDENCY
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Child, DeletePod, Effect
from controller.objects.one_shot_pods import copy_failure
from controller.rollout import dependencies
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.policy import names_of
from controller.snapshot.problem import Problem
from controller.stored.digests import content_hash
from controller.stored.state import BY_OPERAND, NodeState

_PROBE_SECONDS = 5
# A kubelet that restarts calls every container unready until its first probe, which must not drop a label.
UNREADY_SECONDS = 2 * _PROBE_SECONDS + 2
_SHORTEST_LIFE_SECONDS = 10
# These say that the agent could not tell, as when a tag has moved since the load. They are no evidence against it.
_INCONCLUSIVE = (
    *("UnknownBuild", "AgentError", "KernelMismatch"),
    *("ImageUnusable", "NoModulesForKernel", "ModuleNotInImage", "WrongKernel"),
    *("HeadersMissing", "CompileFailed"),
)


class Duty(NamedTuple):
    """What tells one loader's resident pods from another's."""

    role: str
    # The agent's.
    action: str
    # Begins the name of each DaemonSet.
    prefix: str
    # The node label that holds the digest of the node's driver.
    label: str


def _name(context: PlanContext, duty: Duty, digest: str) -> str:
    return context.names.child(f"{duty.prefix}-{digest}")


def _modules_beneath(context: PlanContext) -> list[str]:
    """The main module of each policy that this one depends on, if it is the same on all nodes.

    The nodes' states say which that is, since after a rollback the spec names another.
    """
    snapshot, name = context.snapshot, context.policy.name
    if not context.policy.spec.depends_on or name not in snapshot.policies:
        return []
    found = list[str]()
    for lower in dependencies.beneath(name, snapshot.policies):
        names = names_of(lower, context.names.namespace)
        drivers = (node.state(names).driver for node in snapshot.nodes.values())
        modules = {driver.module for driver in drivers if driver and driver.loader != BY_OPERAND}
        found += modules if len(modules) == 1 else ()
    return found


def _terms(context: PlanContext, driver: Driver, beneath: list[str]) -> Json:
    """The keys of the agent's request that say when it may load."""
    spec = context.policy.spec
    is_ever_at_boot = driver.at_boot or (spec.kernel_module is not None and spec.kernel_module.load_at_boot)
    terms = {
        # Nobody would make an orphan's pod again after a boot.
        "inThisBootOnly": bool(spec.depends_on) and not context.policy.orphaning,
        "beneath": beneath,
        "atBoot": driver.at_boot,
        # The host may have booted with another build.
        "noLiveSwap": is_ever_at_boot and spec.upgrade.strategy == "Reboot",
    }
    return agent.retry_of(context) | {name: value for name, value in terms.items() if value}


@memoized
def _daemon_set(context: PlanContext, duty: Duty, driver: Driver, beneath: list[str]) -> Json:
    """The DaemonSet for one driver. It is OnDelete, so that nothing but a node's label ever replaces a running pod."""
    pod = agent.driver_pod(
        context, duty.action, driver, **(_terms(context, driver, beneath) if duty.role == pods.LOADER else {})
    )
    pod["nodeSelector"] = {duty.label: driver.digest}
    pod["containers"][0]["readinessProbe"] = {
        "exec": {"command": ["/bin/sh", "/work/ready"]},
        "periodSeconds": _PROBE_SECONDS,
        # A probe that is only slow must not count as one that failed.
        "timeoutSeconds": 30,
        "failureThreshold": 2,
    }
    return context.daemon_set(
        _name(context, duty, driver.digest),
        context.pod_labels(duty.role, driver.digest),
        pod,
        {"type": "OnDelete"},
        config=content_hash([pod, context.policy.retry or None]),
    )


class ResidentPods:
    """A loader's resident pods for one policy, with one DaemonSet for each driver."""

    def __init__(self, context: PlanContext, duty: Duty) -> None:
        self._context, self._clock, self._duty = context, context.clock, duty
        self.by_node = context.snapshot.pods_by_node(duty.role, context.names.id)

    def _name(self, digest: str) -> str:
        return _name(self._context, self._duty, digest)

    def live(self, digest: str) -> Json | None:
        return self._context.snapshot.get(kinds.DAEMON_SET, self._name(digest))

    def objects(self, digest: str, driver: Driver | None) -> list[Effect]:
        """The DaemonSet for that digest. If the driver's settings are lost, the live one is kept as it is."""
        if driver:
            return [Child(self.daemon_set(driver))]
        return [Child(live, frozen=True)] if (live := self.live(digest)) else []

    def daemon_set(self, driver: Driver) -> Json:
        return _daemon_set(self._context, self._duty, driver, self._beneath)

    @cached_property
    def _beneath(self) -> list[str]:
        """The modules that the agent waits for. A pod that only proves a driver waits for none."""
        return _modules_beneath(self._context) if self._duty.role == pods.LOADER else []

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        """What the node's resident pod shows of its driver. Only a report from the present boot counts."""
        present = self.by_node.get(node.name, ())
        if not present:
            return LoaderObservation(waiting=self._context.snapshot.why_no_pod(self._name(state.driver.digest)))
        pod = present[0]
        # While any other agent remains, it could still replace what this pod's agent saw.
        if len(present) > 1 or pod.driver != state.driver.digest or pod.terminating:
            return NOTHING_KNOWN
        report = pod.report
        if not report or report.boot != node.boot:
            return self._with_no_report(pod, node, state)
        if report.reason == pods.SUCCEEDED:
            seen = self._after_success(pod, node, state)
            return seen._replace(effects=seen.effects + agent.warnings_in(report.details)) if report.details else seen
        if report.reason in (pods.API_SERVER_AWAY, AWAITING_DEPENDENCY):
            # No verdict on the driver. The agent tries again, within loadTimeout.
            return LoaderObservation(
                lost=True, waiting=Problem(report.reason, report.message), effects=self._renew(pod)
            )
        if report.reason == pods.OUT_OF_TURN:
            # Its successor may load at once, so first the reboot is stored, and with it the wait for those beneath.
            is_stored = node.state(self._context.names).driver.boot == node.boot
            return LoaderObservation(effects=(DeletePod(pod),) if is_stored else ())
        # Lost as well, since a pod that only had to adopt, and failed, found another build in the kernel.
        return LoaderObservation(lost=True, failure=Problem(report.reason, report.message), effects=self._renew(pod))

    def _after_success(self, pod: Pod, node: Node, state: NodeState) -> LoaderObservation:
        """What a pod shows once its agent has succeeded.

        Its readiness probe says whether the same build is still in the kernel, and still has its devices.
        """
        since = pod.unready_since
        if since is None or not node.up or not self._clock.overdue(since, UNREADY_SECONDS):
            seen = LOADED if since is None else LOADED._replace(is_in_doubt=True)
            return seen._replace(waiting=pod.trouble, effects=self._renew(pod)) if pod.trouble else seen
        gone = Problem("WrongModule", f"{state.driver.module} has left the kernel, been replaced or lost a device.")
        # The pod is the only evidence, so it stays until the loss is stored.
        is_due = not state.driver.loaded and self._clock.passed(state.mending_due)
        return LoaderObservation(lost=True, waiting=gone, effects=(DeletePod(pod),) if is_due else ())

    def _with_no_report(self, pod: Pod, node: Node, state: NodeState) -> LoaderObservation:
        """What a pod shows while its agent has not reported in this boot. One that never will is replaced."""
        if pod.report and pod.report.reason == pods.UNREADABLE:
            # The kubelet runs an agent again only if it has failed.
            is_due = pod.agent_done and self._clock.has_backed_off(pod.created, state.since, _SHORTEST_LIFE_SECONDS)
            unreadable = Problem(pod.report.reason, pod.report.message)
            return LoaderObservation(waiting=unreadable, effects=(DeletePod(pod),) if is_due else self._renew(pod))
        effects = self._renew(pod) if pod.waiting or pod.crash else ()
        if pod.skipped_agent(node.boot):
            effects = (DeletePod(pod),)
        if pod.crash and not pod.report:
            failure = None if pod.starvation else copy_failure(pod.crash)
            return LoaderObservation(failure=failure, waiting=pod.starvation, effects=effects)
        return LoaderObservation(has_not_started=pod.being_set_up, waiting=pod.waiting, effects=effects)

    def _renew(self, stuck: Pod) -> tuple[Effect, ...]:
        """Deletes a stuck pod whose DaemonSet has changed since.

        With OnDelete it would otherwise never get a corrected pull secret, setting or agent image.
        """
        if not (live := self.live(stuck.driver)):
            return ()
        config = live["spec"]["template"]["metadata"].get("annotations", {}).get(labels.CONFIG_HASH)
        return (DeletePod(stuck),) if config != stuck.template else ()


def proof_pods(context: PlanContext) -> ResidentPods:
    """The resident pods whose agent only checks a driver, and never loads it."""
    return ResidentPods(context, Duty(pods.PROOF, "prove", "proof", context.names.proof))


def is_evidence_of_loss(proof: LoaderObservation) -> bool:
    """Whether a proof pod shows that the driver is gone, and not merely that it cannot tell."""
    return proof.lost and not (proof.failure and proof.failure.reason in _INCONCLUSIVE)
