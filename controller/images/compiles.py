"""A DKMS driver is compiled and checked on each node by a pod of its own, before anything there is stopped."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.node.facts import BUILD_PENDING
from controller.objects import build_limits, one_shot_pods
from controller.objects.context import PlanContext
from controller.objects.effects import CreatePod, Effect
from controller.objects.one_shot_pods import Result
from controller.rollout.image_checks import ImageCheck
from controller.snapshot.node import Node
from controller.snapshot.pod import CHECK, STARVED
from controller.snapshot.problem import Problem

# Until it has compiled on one node, and afterwards.
_ON_TRIAL, _NODES_AT_ONCE = 2, 50
_FAULTS_OF_THE_NODE = (
    *("HeadersMissing", "ModulesDisabled", "KernelMismatch", "BlacklistFailed", "AgentError"),
    *("KeyRejected", "BadSigningKey", STARVED),
)


class Compiles(NamedTuple):
    """Of one driver, on the nodes that wait for it. A node leaves these once it has been drained."""

    driver: Driver
    nodes: list[Node]
    # By node. One whose turn has not come has none.
    results: dict[str, Result]
    # Some other node has it loaded, has had, or has been drained for it.
    runs_elsewhere: bool

    @property
    def effects(self) -> list[Effect]:
        return [effect for each in self.results.values() for effect in each.effects]

    @property
    def unready(self) -> dict[str, Problem]:
        """By node."""
        pending = Problem(BUILD_PENDING, f"{self.driver.image} is being compiled for kernel {self.driver.kernel}.")
        results = ((node.name, self.results.get(node.name, Result())) for node in self.nodes)
        return {name: _cause(result) or pending for name, result in results if not result.done}

    @property
    def verdict(self) -> ImageCheck:
        """One node's failure, or any node's lack of headers, keeps only that node from the driver."""
        results = self.results.values()
        if any(each.done for each in results):
            return ImageCheck(passed=True, displaces=any(each.details.get("displaces") for each in results))
        against = self._against_the_source
        undecided = len(self.nodes) - sum(_has_failed(each) or each in against for each in results)
        if len(against) >= _ON_TRIAL or (against and not undecided):
            return ImageCheck(failure=_cause(against[0]))
        return ImageCheck(is_moot=not undecided)

    @property
    def room(self) -> int:
        """For more nodes to start."""
        results = self.results.values()
        busy = sum(not each.done and not _cause(each) for each in results)
        if self.runs_elsewhere or any(each.done for each in results):
            return max(_NODES_AT_ONCE - busy, 0)
        return max(_ON_TRIAL - busy - len(self._against_the_source), 0)

    @property
    def _against_the_source(self) -> list[Result]:
        return [] if self.runs_elsewhere else list(filter(_blames_the_source, self.results.values()))


def compile_on(
    context: PlanContext,
    revision: DesiredRevision,
    driver: Driver,
    nodes: Iterable[Node],
    *,
    runs_elsewhere: bool = False,
    **extra: object,
) -> Compiles:
    """`extra` is added to the agent's request."""
    spec = partial(agent.check_pod, context, driver, **extra)
    limits = build_limits.limits_of(context).dump()

    def run(node: Node) -> Result:
        identity = [driver.digest, node.name, revision.fate.attempt, context.image_access, extra, limits]
        return one_shot_pods.run(context, CHECK, identity, node, spec, since=revision.fate.since)

    nodes = sorted(nodes, key=lambda node: node.name)
    with_pods = context.snapshot.pods_by_node(CHECK, context.names.id)
    found = {node.name: run(node) for node in nodes if node.name in with_pods}
    started = {name: each for name, each in found.items() if not _is_unstarted(each)}
    so_far = Compiles(driver, nodes, started, runs_elsewhere)
    next_up = [node for node in nodes if node.name not in started][: so_far.room]
    return so_far._replace(results=started | {node.name: run(node) for node in next_up})


def _cause(result: Result) -> Problem | None:
    return result.failure or result.waiting


def _has_failed(result: Result) -> bool:
    return result.failure is not None or (result.waiting is not None and result.waiting.reason == STARVED)


def _blames_the_source(result: Result) -> bool:
    if result.failure:
        return result.failure.reason not in _FAULTS_OF_THE_NODE
    return result.waiting is not None and result.waiting.reason == "ImagePullFailed"


def _is_unstarted(result: Result) -> bool:
    return bool(result.effects) and all(isinstance(effect, CreatePod) for effect in result.effects)
