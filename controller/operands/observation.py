"""Whether the operands of a node are ready, and run the settings that they should."""

from collections.abc import Mapping

from controller.drivers.revision import OperandSettings
from controller.node.facts import NO_OPERANDS_TO_SEE, OperandObservation
from controller.objects.effects import DeletePod, Effect
from controller.operands.interface import Operand
from controller.operands.plugin import Delegation, PluginOperand
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.problem import Problem
from controller.stored.phases import Proving
from controller.stored.state import NodeState


def _cannot_run(pod: Pod) -> bool:
    return pod.crash_looping or (pod.waiting is not None and pod.waiting.reason == "ImagePullFailed")


def _problem(role: str, pod: Pod | None, refusal: Problem | None = None) -> Problem:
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

    def observe(self, node: Node, state: NodeState) -> OperandObservation:
        if not state.operands:
            return NO_OPERANDS_TO_SEE
        outdated, config = False, ""
        failure = waiting = hindrance = None
        for operand, pods, is_ours in self.expected(state.operands, state.delegated):
            if not operand.may_run_on(node):
                continue
            pod = next((pod for pod in pods.get(node.name, ()) if not pod.terminating), None)
            is_outdated = is_ours and pod is not None and self._config(pod) != operand.mark(self._settings)
            outdated |= is_outdated
            if pod and is_ours and isinstance(operand, PluginOperand):
                config = self._config(pod)
            if pod is None or not pod.ready:
                refusal = operand.live.refusal if is_ours else self._delegation.refusal
                problem = _problem(operand.role, pod, refusal)
                waiting = waiting or problem
                hindrance = hindrance or (problem if (pod.waiting if pod else refusal) else None)
            # A pod from a template that has since been replaced says nothing against the present one.
            if pod and _cannot_run(pod) and not (is_ours and self._config(pod) != operand.live.config):
                failure = failure or _problem(operand.role, pod)
        is_ready = waiting is None
        return OperandObservation(state.operands, is_ready, outdated, failure, waiting, config, hindrance)

    def pods_to_replace(self, node: Node, state: NodeState) -> list[Effect]:
        """Pods that their DaemonSet would make differently now, where replacing them takes nothing from the node."""
        is_given = isinstance(state.phase, Proving) and not state.is_open_in_its_change
        given = state.change.operand_config if state.change and is_given else ""
        return [
            DeletePod(pod)
            for operand, pods, is_ours in self.expected(state.operands, state.delegated)
            for pod in pods.get(node.name, ())
            if is_ours and node.up and not pod.terminating and operand.live.config not in ("", self._config(pod))
            if _cannot_run(pod) or given == operand.live.config
        ]
