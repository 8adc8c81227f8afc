"""A driver is more than its modules. This takes each load, on any loader, to where the node can serve with it.

    load -> postLoad -> Driver operands -> the ready label, and the other operands

Say a node loads NVIDIA's modules. Its postLoad pod makes the device nodes and ends. Then it gets the run label of the
pod with the libraries. Once that is ready the node gets its ready label, and its device plugin starts. If the
libraries' pod later fails its probe the label goes, and nothing is stopped, since jobs may still run.
"""

from collections.abc import Iterator
from functools import cached_property

from controller.drivers.proposal import RevisionDecision
from controller.drivers.resolve import Driver
from controller.loaders import agent
from controller.loaders.hooks import Hooks
from controller.loaders.interface import Fleet
from controller.loaders.resident import UNREADY_SECONDS
from controller.node.facts import (
    NOTHING_TO_SET_UP,
    REPORT_SECONDS,
    LoaderObservation,
    LoaderTraits,
    NodePods,
    SetUpObservation,
)
from controller.node.transitions import Action, Move, Transition
from controller.objects.context import PlanContext
from controller.objects.effects import DeletePod, Effect
from controller.operands.observation import cannot_run, why_not_ready
from controller.operands.own import config_maps
from controller.operands.own.driver import DriverOperands, Placed
from controller.operands.own.template import role_of
from controller.snapshot.node import Node
from controller.snapshot.pod import DRIVER_OPERAND, Pod
from controller.snapshot.problem import Problem
from controller.stored.phases import Failed, Reloading, Serving, Soaking, Unknown, Verifying
from controller.stored.state import BY_OPERAND, NodeState, SetUp

_FAILED = "DriverOperandFailed"
_NONE_PLACED = Problem(_FAILED, "The nodeSelector or affinity of each Driver operand keeps it off the node.")
_OLD_PODS = Problem(_FAILED, "A Driver operand's pod from before the load has not stopped.")


def _is_stale(pod: Pod, state: NodeState) -> bool:
    """Whether the pod's status is still that of the last boot, as it is until the kubelet gets round to the pod."""
    return pod.run in state.driver.ended_runs.split()


def _problem(placed: Placed) -> Problem:
    return Problem(_FAILED, why_not_ready(role_of(placed.name), placed.pod, placed.refusal).message)


class SetUps:
    """Sets up the drivers of one policy's nodes."""

    def __init__(self, context: PlanContext, decision: RevisionDecision, pods: NodePods) -> None:
        self._context, self._decision, self._clock, self._pods = context, decision, context.clock, pods
        self.hooks, self.operands = Hooks(context, decision.desired), DriverOperands(context)

    def advance(
        self, node: Node, state: NodeState, driver: Driver | None
    ) -> tuple[Transition | None, SetUpObservation]:
        """Takes the node's next step in setting up. Returns that step, if there is one, and what the node waits for.

        `driver` is None if no revision has the node's driver any more.
        """
        given = state.driver
        if isinstance(state.phase, Unknown) or not (given.set_up or self._has_steps(given.digest, driver)):
            return None, NOTHING_TO_SET_UP
        if not given.set_up:
            # One that is loaded already has been pieced together from the node's labels.
            noted = state.with_driver(set_up=SetUp.DONE if given.loaded else SetUp.UNLOADED)
            return Transition(noted, "its driver is more than its modules"), NOTHING_TO_SET_UP
        if node.up and given.set_up is SetUp.UNLOADED and given.runs_operands:
            return self._after_a_boot(node, state), NOTHING_TO_SET_UP
        if not given.loaded or not node.up:
            return None, NOTHING_TO_SET_UP
        if given.set_up is SetUp.POST_LOAD:
            seen = self.hooks.after_load(node, state, driver)
            if seen.awaited:
                return None, seen
            return self._step(state, SetUp.OPERANDS, "its driver is loaded, and postLoad has succeeded"), seen
        return self._follow_operands(node, state, driver)

    def _has_steps(self, digest: str, driver: Driver | None) -> bool:
        if driver is None:
            return digest in self.operands.live
        return bool(driver.post_load or driver.pre_unload or driver.operands)

    def _after_a_boot(self, node: Node, state: NodeState) -> Transition | None:
        """Stops the Driver operands that the kubelet restarted after a reboot, until the driver is loaded.

        They stay if they make the load themselves, if one is ready, or if a job runs: the ready label outlasts a boot
        until we see it, so jobs may have come. The cache can trail the server, so only a fresh reading rules that out.
        """
        read = self._context.snapshot.workloads.get(node.name, ())
        ours = DRIVER_OPERAND, self._context.names.id
        fresh = (each.own for each in read if each.own and (each.own.role, each.own.owner) == ours)
        if any(pod.ready and not _is_stale(pod, state) for pod in (*self.operands.pods.get(node.name, ()), *fresh)):
            in_use = state._replace(no_consumers=False)
            return Transition(in_use, "a Driver operand has come up by itself") if state.no_consumers else None
        if state.driver.loader == BY_OPERAND or not state.no_consumers:
            return None
        if (usage := self._pods.usage(node)) is None:
            return Transition(state, "its pods have not been read yet", actions=(Action.READ_PODS,))
        if any(each.running and each.key in usage.consumers for each in read):
            return None
        return Transition(state.with_driver(runs_operands=False), "its Driver operands stop until its driver is loaded")

    def _step(self, state: NodeState, to: SetUp, reason: str) -> Transition:
        """Moves the driver to that stage. Each stage of a load has the whole of loadTimeout."""
        is_timed = isinstance(state.phase, Verifying | Serving) and not state.driver.is_set_up
        return Transition(state.with_set_up(to)._replace(since=self._clock.now if is_timed else state.since), reason)

    def _follow_operands(
        self, node: Node, state: NodeState, driver: Driver | None
    ) -> tuple[Transition | None, SetUpObservation]:
        """Starts the node's Driver operands, and then follows whether they are ready."""
        given = state.driver
        entries = self.operands.entries(given.digest, driver)
        if entries and not given.runs_operands:
            if node.name in self.operands.pods:
                return None, self._awaiting(state, _OLD_PODS)
            opened = state.with_driver(runs_operands=True, set_up=SetUp.OPERANDS)
            return Transition(opened, "its Driver operands are starting"), NOTHING_TO_SET_UP
        placed = self.operands.on(node, given.digest, entries)
        if not placed and given.loader == BY_OPERAND:
            seen = SetUpObservation(_NONE_PLACED, _NONE_PLACED)
        elif unready := [each for each in placed if not self._counts_as_ready(each, state)]:
            seen = self._why_unready(state, unready)
        else:
            runs = " ".join(each.pod.run for each in placed if each.pod)
            noted = self._with_runs(state, runs)
            done = self._step(noted, SetUp.DONE, "its driver is set up")
            return None if done.state == state else done, NOTHING_TO_SET_UP
        is_news = given.set_up is SetUp.DONE
        return self._step(state, SetUp.UNREADY, "a Driver operand is not ready") if is_news else None, seen

    def _with_runs(self, state: NodeState, runs: str) -> NodeState:
        """Notes the runs of the node's ready Driver operands.

        One that has restarted has lapsed, even if it was never seen unready, so a soak begins again.
        """
        has_lapsed = isinstance(state.phase, Soaking) and runs != state.driver.runs
        return state.with_driver(runs=runs, ended_runs="")._replace(
            since=self._clock.now if has_lapsed else state.since
        )

    def _counts_as_ready(self, placed: Placed, state: NodeState) -> bool:
        """Whether a Driver operand is ready, or has only just ceased to be.

        A kubelet that restarts calls every container unready until its first probe, which must not drop the ready
        label.
        """
        if (pod := placed.pod) is None or _is_stale(pod, state):
            return False
        if pod.ready or pod.unready_since is None or state.driver.set_up is not SetUp.DONE:
            return pod.ready
        return not self._clock.overdue(pod.unready_since, UNREADY_SECONDS)

    def _awaiting(self, state: NodeState, why: Problem) -> SetUpObservation:
        """Waits for a Driver operand.

        Outside a change, that is a failure after loadTimeout, or at once if the operand was ready before. A change has
        a time limit of its own, and waits for a sign of life before it fails.
        """
        has_been_ready = state.driver.is_set_up
        is_told = not state.change and (
            has_been_ready or self._clock.overdue(state.since, self._decision.desired.load_timeout)
        )
        return SetUpObservation(why, why if is_told else None)

    def _is_to_be_made_again(self, pod: Pod, state: NodeState) -> bool:
        stays_stale = _is_stale(pod, state) and self._clock.overdue(state.since, REPORT_SECONDS)
        return stays_stale or self.operands.lacks_its_pull_secret(pod)

    def _why_unready(self, state: NodeState, unready: list[Placed]) -> SetUpObservation:
        seen = self._awaiting(state, _problem(unready[0]))
        broken = (_problem(each) for each in unready if each.pod and cannot_run(each.pod))
        hindered = (_problem(each) for each in unready if (each.pod.waiting if each.pod else each.refusal))
        stuck = (each.pod for each in unready if each.pod and self._is_to_be_made_again(each.pod, state))
        return SetUpObservation(
            seen.awaited, next(broken, seen.failure), next(hindered, None), tuple(map(DeletePod, stuck))
        )

    @cached_property
    def _stops_services(self) -> bool:
        specs = (record.revision.spec for record in self._decision.history.records)
        return any(spec and spec.host_services for spec in specs)

    def with_services_started(
        self, node: Node, state: NodeState, loader: LoaderTraits, seen: LoaderObservation
    ) -> LoaderObservation:
        """Starts hostServices again after a swap by KMM has failed or was called off.

        No agent would come by itself to do so, and the node does not count as loaded until one has.
        """
        was_put_back = isinstance(state.phase, Reloading) and state.last_move == Move.PUT_BACK.name
        has_failed = isinstance(state.phase, Failed) and not state.driver.loaded
        if not loader.unloads_when_released or not (was_put_back or has_failed) or not self._stops_services:
            return seen
        run = agent.start_services(self._context, node, state)
        is_over = bool(run.done or run.failure or run.waiting)
        return seen._replace(loaded=seen.loaded and is_over, effects=seen.effects + run.effects)

    def objects(self, fleet: Fleet) -> Iterator[Effect]:
        """The Driver operands of each driver that a node has or is to get, or that keep-drivers has left on one."""
        history, revision, label = self._decision.history, self._decision.desired, self._context.names.driver_operands
        if not self.operands.live and not any(each.driver_operands for each in self._decision.revisions):
            return
        drivers = {each.digest: history.driver_of(each) for each in fleet.drivers_in_use}
        targets = (each.desired.target for each in fleet.nodes)
        drivers |= {target.driver.digest: target.driver for target in targets if target}
        left = {digest: None for each in fleet.nodes if (digest := each.node.labels.get(label))}
        yield from self.operands.objects(drivers)
        staying = left if revision.keep_drivers else {digest: None for digest in left if digest not in drivers}
        yield from self.operands.objects(staying, outlive_policy=revision.deleting)
        for record in () if revision.deleting else history.records:
            for entry in record.revision.driver_operands.entries:
                yield from config_maps.copies(self._context, entry.config_maps)
