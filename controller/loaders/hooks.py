"""What runs once, after a load or before an unload: postLoad, preUnload, and the stopping of hostServices."""

from functools import partial

from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import Command, Driver
from controller.loaders import agent
from controller.node.facts import NOTHING_TO_SET_UP, PRE_UNLOAD_FAILED, LoaderTraits, SetUpObservation
from controller.objects import one_shot_pods
from controller.objects.context import PlanContext
from controller.objects.effects import CreatePod, Warn
from controller.objects.hook_pod import hook_pod
from controller.objects.one_shot_pods import Result
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.state import NodeState, SetUp

# By the role of its pod: the hook's field, and the reason for its failure.
_HOOKS = {pods.POST_LOAD: ("postLoad", "PostLoadFailed"), pods.PRE_UNLOAD: ("preUnload", PRE_UNLOAD_FAILED)}


class Hooks:
    """Runs one policy's hooks, each in a one-shot pod, and reads how they went."""

    def __init__(self, context: PlanContext, revision: DesiredRevision) -> None:
        self._context, self._revision = context, revision

    def _observed(self, run: Result, node: Node, what: str, reason: str) -> SetUpObservation:
        """What the pod's run shows of the step called `what`.

        A pod that cannot start says nothing against the hook, and keeps its own reason. Nor does the time for which
        its node was down.
        """
        if run.done:
            return SetUpObservation(effects=run.effects)
        late = Problem(reason, f"{what} did not end within {self._revision.upgrade.load_timeout}.")
        failure = None
        if cause := run.failure or (run.waiting if run.waiting and run.waiting.reason == "ImagePullFailed" else None):
            failure = Problem(reason, f"{what} failed. {cause.message}")
        elif run.since and node.up and self._is_overdue(max(run.since, node.up_since)):
            failure = run.waiting or late
        return SetUpObservation(late, failure, run.waiting, run.effects)

    def _is_overdue(self, since: float) -> bool:
        return self._context.clock.overdue(since, self._revision.load_timeout)

    def _run(self, role: str, hook: Command, node: Node, state: NodeState) -> SetUpObservation:
        context, (field, reason) = self._context, _HOOKS[role]
        spec = partial(hook_pod, context, hook.image, [*hook.command], self._revision.load_timeout, node.boot)
        identity = [node.name, node.boot, state.since, hook.dump()]
        run = one_shot_pods.run(context, role, identity, node, spec, since=state.since)
        return self._observed(run, node, field, reason)

    def after_load(self, node: Node, state: NodeState, driver: Driver | None) -> SetUpObservation:
        """Runs postLoad. A preUnload that was called off must have ended first, or it would undo that."""
        if not driver or not driver.post_load:
            return NOTHING_TO_SET_UP
        if node.name in self._context.snapshot.pods_by_node(pods.PRE_UNLOAD, self._context.names.id):
            return SetUpObservation(Problem(pods.CANNOT_START, "postLoad waits for the preUnload pod to end."))
        return self._run(pods.POST_LOAD, driver.post_load, node, state)

    def before_unload(
        self, node: Node, state: NodeState, loader: LoaderTraits, old: Driver | None, new: Driver | None
    ) -> SetUpObservation:
        """Runs preUnload and stops hostServices, for a change from the `old` driver to the `new`, or to none."""
        hook = self._pre_unload(node, state, old, new)
        units = sorted({unit for driver in (old, new) if driver for unit in driver.host_services})
        needs_help = loader.unloads_when_released and not (state.change and state.change.reboots)
        if hook.awaited or not units or not needs_help:
            return hook
        modules = sorted({state.driver.module, *([new.module] if new else [])})
        run = agent.stop_services(self._context, node, state, units, modules)
        services = self._observed(run, node, "Stopping hostServices", "HostServiceFailed")
        return services._replace(effects=hook.effects + services.effects)

    def _pre_unload(self, node: Node, state: NodeState, old: Driver | None, new: Driver | None) -> SetUpObservation:
        """Runs the old driver's preUnload. If that has none, or it fails, the new driver's decides.

        Otherwise no edit could ever fix a broken hook. A hook that fails never keeps on a driver that was not set up.
        """
        given = state.driver
        if not given.ever_loaded or state.no_consumers or given.set_up is SetUp.UNLOADED:
            return NOTHING_TO_SET_UP
        hooks = [old.pre_unload] if old else []
        if new:
            # One that was written for another module is not run on this one.
            hooks.append(new.pre_unload if new.module == given.module or new.pre_unload in hooks else None)
        seen, effects, failure = NOTHING_TO_SET_UP, NOTHING_TO_SET_UP.effects, None
        for hook in dict.fromkeys(hooks):
            # One that has been overruled is not tried again.
            effects = tuple(each for each in effects if not isinstance(each, CreatePod))
            seen = self._run(pods.PRE_UNLOAD, hook, node, state) if hook else NOTHING_TO_SET_UP
            effects, failure = effects + seen.effects, failure or seen.failure
            if hook and not seen.failure:
                break
        seen = NOTHING_TO_SET_UP if seen.failure and not given.is_set_up else seen
        if failure and not seen.awaited:
            effects += (
                Warn("PreUnloadOverruled", f"The unload on {node.name} goes ahead. {failure.message}", node.name),
            )
        return seen._replace(effects=effects)
