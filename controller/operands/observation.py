"""Whether the operands of a node are ready, and run the settings that they should."""

from collections.abc import Mapping

from api import Json
from controller.drivers.revision import OperandSettings
from controller.node.facts import NO_OPERANDS_TO_SEE, OperandObservation
from controller.objects.effects import DeletePod, Effect
from controller.operands.interface import Operand
from controller.operands.plugin import Delegation, PluginOperand
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod, images_of
from controller.snapshot.problem import Problem
from controller.stored.phases import Proving
from controller.stored.state import NodeState


def cannot_run(pod: Pod) -> bool:
    return pod.crash_looping or (pod.waiting is not None and pod.waiting.reason == "ImagePullFailed")


def _live_pod(pods: Mapping[str, list[Pod]], node: Node) -> Pod | None:
    return next((pod for pod in pods.get(node.name, ()) if not pod.terminating), None)


def why_not_ready(role: str, pod: Pod | None, refusal: Problem | None = None) -> Problem:
    if pod is None:
        return Problem("OperandFailed", f"There is no {role} pod. {refusal.message if refusal else ''}".strip())
    cause = pod.waiting.message if pod.waiting else pod.crash
    return Problem("OperandFailed", f"The {role} pod is not ready. {cause}".strip())


class OperandObserver:
    def __init__(
        self, operands: list[Operand], settings: OperandSettings, adopted: str, delegation: Delegation
    ) -> None:
        """`adopted` is the settings that a pod with no mark is taken to have."""
        self._operands, self._settings, self._adopted, self._delegation = operands, settings, adopted, delegation
        self._expected: dict[tuple[str, bool], list[tuple[Operand, Mapping[str, list[Pod]], bool]]] = {}
        # By role, what `part_of` gives for the settings.
        self._parts: dict[str, str] = {}

    def expected(self, operands: str, delegated: bool) -> list[tuple[Operand, Mapping[str, list[Pod]], bool]]:
        """Each operand that such a node needs, with its pods by node, and whether those are ours."""
        if (operands, delegated) not in self._expected:
            self._expected[operands, delegated] = [
                (operand, self._delegation.pods, False)
                if delegated and isinstance(operand, PluginOperand)
                else (operand, operand.live.pods, True)
                for operand in self._operands
                if operand.runs_in(operands, self._settings)
            ]
        return self._expected[operands, delegated]

    def _config(self, pod: Pod) -> str:
        return pod.driver or self._adopted

    def _is_outdated(self, operand: Operand, pod: Pod) -> bool:
        if self._config(pod) == operand.mark(self._settings):
            return False
        if operand.role not in self._parts:
            self._parts[operand.role] = operand.part_of(self._settings)
        return not pod.template or pod.template != self._parts[operand.role]

    def _would_be_made_otherwise(self, operand: Operand, pod: Pod) -> bool:
        """Whether its DaemonSet's template has changed for it."""
        has_its_part = bool(pod.template) and pod.template == operand.live.part
        return self._config(pod) != operand.live.config and not has_its_part

    def observe(self, node: Node, state: NodeState) -> OperandObservation:
        if not state.operands:
            return OperandObservation(unchanged=self._unchanged(node, state)) if state.staying else NO_OPERANDS_TO_SEE
        outdated, config = False, ""
        failure = waiting = hindrance = None
        for operand, pods, is_ours in self.expected(state.operands, state.delegated):
            if not operand.may_run_on(node):
                continue
            pod = _live_pod(pods, node)
            outdated |= is_ours and pod is not None and self._is_outdated(operand, pod)
            if pod and is_ours and isinstance(operand, PluginOperand):
                config = self._config(pod)
            if pod is None or not pod.ready:
                refusal = operand.live.refusal if is_ours else self._delegation.refusal
                problem = why_not_ready(operand.role, pod, refusal)
                waiting = waiting or problem
                hindrance = hindrance or (problem if (pod.waiting if pod else refusal) else None)
            # A pod from a template that has since been replaced says nothing against the present one.
            if pod and cannot_run(pod) and not (is_ours and self._would_be_made_otherwise(operand, pod)):
                failure = failure or why_not_ready(operand.role, pod)
        may_change = state.change or outdated or state.operands != self._settings.lineup
        unchanged = self._unchanged(node, state) if may_change else frozenset()
        return OperandObservation(
            state.operands, waiting is None, outdated, failure, waiting, config, hindrance, unchanged
        )

    def _unchanged(self, node: Node, state: NodeState) -> frozenset[str]:
        """On a node that has failed, one that is not ready gets a fresh start."""
        found, wanted = set[str](), self._settings.lineup
        for operand, pods, is_ours in self.expected(state.operands or state.stopped_operands, state.delegated):
            pod = _live_pod(pods, node) if is_ours and operand.has_its_own_run_label else None
            is_current = pod and operand.runs_in(wanted, self._settings) and not self._is_outdated(operand, pod)
            if pod and is_current and (pod.ready or not state.failure):
                found.add(operand.role)
        return frozenset(found)

    def to_pull(self, node: Node, lineup: str, *, delegated: bool) -> list[Json]:
        """The pods of the revision's operands with an image that would be new to the node, given that lineup."""
        is_the_revisions = lineup == self._settings.lineup
        wanted = (
            (operand.pod_spec(self._settings), _live_pod(pods, node))
            for operand, pods, _ in (self.expected(lineup, delegated) if is_the_revisions else ())
            if operand.may_run_on(node)
        )
        return [spec for spec, pod in wanted if not pod or set(images_of(spec)) - set(pod.images.split())]

    def pods_to_replace(self, node: Node, state: NodeState) -> list[Effect]:
        """Pods that their DaemonSet would make differently now, where replacing them takes nothing from the node."""
        is_given = isinstance(state.phase, Proving) and not state.is_open_in_its_change
        given = state.change.operand_config if state.change and is_given else ""
        return [
            DeletePod(pod)
            for operand, pods, is_ours in self.expected(state.operands, state.delegated)
            for pod in pods.get(node.name, ())
            if is_ours and node.up and not pod.terminating and operand.live.config
            if self._would_be_made_otherwise(operand, pod) and (cannot_run(pod) or given == operand.live.config)
        ]
