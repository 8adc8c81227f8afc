"""Loading and Reloading: the node waits for proof that its driver is in the kernel."""

from dataclasses import replace

from controller.node import disruption, lineups
from controller.node.desired import Desired, Run, StepAside
from controller.node.facts import BUILD_PENDING, Facts, Stops
from controller.node.handlers import change, failing, next_boot
from controller.node.stack import AWAITING_DEPENDENCY
from controller.node.transitions import Action, Move, Permit, Transition, move
from controller.snapshot.pod import CANNOT_START
from controller.snapshot.problem import Problem
from controller.stored.phases import Reloading, Unloading
from controller.stored.state import NodeState, SetUp

_REBOOT_LIMIT = 3


def loading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for a driver that the node has never run. The load is dropped as soon as another driver is wanted."""
    if by_boot := _turn_to_a_boot(state, facts, desired):
        return by_boot
    if (busy := _refusal(facts, desired)) and failing.may_set_aside(state, facts):
        return _keep_old_driver(state, facts, desired, busy)
    return _await_load(state, facts, desired, worth_finishing=False)


def reloading(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Waits for a driver that the node has run. It is loaded even if outdated, and the node then waits for its turn."""
    if next_boot.has_come(state, facts, desired):
        turn = next_boot.take_turn(state, facts, permit)
        # The turn can be slow to come, and the plugin must not offer a driver that is not there or not set up.
        is_up = facts.observation.loaded and state.driver.is_set_up
        return turn if is_up else stop_plugin(turn, facts, desired)
    if by_boot := _turn_to_a_boot(state, facts, desired):
        return by_boot
    if facts.observation.empty and not state.change and not state.operands:
        state = state._replace(no_consumers=True)
    elif _may_be_serving_unseen(state, facts):
        state = state._replace(no_consumers=False)
    return _await_load(state, facts, desired, worth_finishing=not _reload_is_stuck(state, facts, desired))


def _refusal(facts: Facts, desired: Desired) -> Problem | None:
    """Why the module that is in the way of the wanted driver cannot be unloaded."""
    return None if desired.driver_differs else facts.observation.in_use


def _turn_to_a_boot(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Marks a driver that cannot replace a busy module as one that goes in at boot, if the policy allows that.

    The node then queues for a reboot, unless it has just had one.
    """
    may_boot = desired.target and facts.revision.changes_at_boot and state.last_move != Move.BOOTED.name
    if not may_boot or not _refusal(facts, desired):
        return None
    return Transition(state.with_driver(awaits_boot=True), "its driver can go in only as it boots")


def _may_be_serving_unseen(state: NodeState, facts: Facts) -> bool:
    """Whether pods may be using a driver that we have not seen loaded.

    A loader with versions loads for a new kernel by itself, and another policy's plugin then offers the devices.
    """
    has_new_kernel = state.driver.kernel != facts.node.kernel
    return has_new_kernel and facts.loader.loads_by_version and not state.operands and bool(facts.plugin_of_any_policy)


def _keep_old_driver(state: NodeState, facts: Facts, desired: Desired, busy: Problem) -> Transition:
    """Sets the node aside with its old driver, which the loader found in use and did not touch."""
    state = failing.set_aside(state, facts, desired, busy)
    old = state.change.previous if state.change else None
    if not old or (old.loader, old.kernel) != (state.driver.loader, facts.node.kernel):
        return Transition(state, "the module that is in its way is in use", problem=busy)
    state = state._replace(driver=old._replace(loaded=False, boot=facts.node.boot))
    return replace(move(state, Move.SET_ASIDE, Reloading(), facts.now), problem=busy)


def _reload_is_stuck(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the reload is not worth waiting for: it fails, is for another kernel, or is slow and unwanted."""
    seen = facts.observation
    if seen.failure or state.driver.kernel != facts.node.kernel:
        return True
    return desired.target is None and (seen.waiting is not None or _is_overdue(state, facts))


def _await_load(state: NodeState, facts: Facts, desired: Desired, *, worth_finishing: bool) -> Transition:
    """Goes on once the driver is loaded, turns to another if one is wanted, and fails a load that does not come.

    With `worth_finishing`, a node that has no change lets this load end before it turns to another driver.
    """
    if isinstance(desired, StepAside) and not state.change:
        return Transition(state, "it is to unload its driver for one that it depends on", needs=Permit.START)
    if facts.observation.loaded:
        if stopping := _stop_operands_of_the_last_boot(state, facts, desired):
            return stopping
        is_overtaken = desired.driver_differs and state.is_disrupted and state.is_tainted
        if not is_overtaken or _comes_back_as_it_was(state, facts, desired):
            return change.verify(as_loaded(state), facts, desired, Move.LOADED)
        # A node that is out already goes straight on to the wanted driver, and does not serve in between.
        state = state._replace(no_consumers=False)
    is_in_doubt = desired.driver_differs and _may_have_loaded_unseen(state, facts)
    if is_in_doubt and state.holds_a_place and not facts.loader.loads_by_version:
        state = state._replace(no_consumers=False)
    if state.change and desired.driver_differs and may_have_reloaded_unseen(state, facts):
        state = state._replace(no_consumers=False)
    if state.change and desired.new_driver and needs_a_place_first(state, facts, desired):
        return Transition(state, "it waits for its turn to be given another driver", needs=Permit.START)
    if is_in_doubt and _must_know_the_outcome(state, facts):
        return stop_plugin(wait_for_load(state, facts, desired), facts, desired)
    if redirected := redirect(state, facts, desired, worth_finishing=worth_finishing):
        return redirected
    failure = _failure(state, facts)
    if failure and state.change:
        return (failing.fail if facts.observation.failure else failing.time_out)(state, facts, desired, failure)
    waiting = stop_plugin(wait_for_load(state, facts, desired), facts, desired)
    # Until its proof it lacks its driver, and so would be taken outside the admin's terms.
    is_coming_back = worth_finishing and not failure and state.last_move == Move.REBOOTED.name
    needs_drain = disruption.strands_consumers(state, facts, desired) or (
        desired.driver_differs and not is_coming_back and _needs_a_drain(state, facts, desired)
    )
    needs_turn = needs_drain or _is_to_be_loaded_afresh(state, facts, desired)
    return replace(waiting, needs=Permit.START) if needs_turn and not state.holds_a_place else waiting


def _stop_operands_of_the_last_boot(state: NodeState, facts: Facts, desired: Desired) -> Transition | None:
    """Stops the operands that the kubelet restarted after a reboot.

    They must start after postLoad and the Driver operands.
    """
    if state.driver.set_up is not SetUp.UNLOADED or not state.operands or _is_overdue(state, facts):
        return None
    stopping = stop_plugin(Transition(state, "its operands stop until its driver is set up"), facts, desired)
    is_under_way = (
        stopping.state != state or stopping.actions or facts.pods.running(facts.node, Stops.BEFORE_THE_PLUGIN)
    )
    return stopping if is_under_way else None


def _comes_back_as_it_was(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether a dependent that stepped aside gets its old driver back, and leaves its new one for a turn of its own."""
    if not state.change or not state.change.stepped_aside or not isinstance(desired, Run):
        return False
    return isinstance(state.phase, Reloading) or change.is_held_up(facts, desired)


def needs_a_place_first(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether an untainted node must be admitted and drained before it can lose the driver that it was given.

    A first load has no taint, and may have gained consumers as soon as the loader loaded.
    """
    return not state.is_tainted and _needs_a_drain(state, facts, desired)


def _needs_a_drain(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether taking the node's driver off needs a drain: it may have consumers, or goes with a reboot."""
    may_reboot = state.change is not None or state.driver.awaits_boot
    return not state.no_consumers or (may_reboot and disruption.needs_a_reboot(state, facts, desired))


def _may_have_loaded_unseen(state: NodeState, facts: Facts) -> bool:
    """Whether a first load is under way. It can be in the kernel before any cache shows that."""
    seen = facts.observation
    if state.driver.ever_loaded or seen.loaded or seen.empty or seen.waiting or _failure(state, facts):
        return False
    return facts.revision.loader_available and state.driver.kernel == facts.node.kernel


def may_have_reloaded_unseen(state: NodeState, facts: Facts) -> bool:
    """Whether a rebooted node may have its driver and its jobs back, though no cache shows that yet.

    The kubelet restarts the loader and the plugin by itself, and the ready label outlasts the boot until we see it.
    """
    driver, seen = state.driver, facts.observation
    if driver.standby or seen.empty or seen.waiting or seen.failure:
        return False
    return driver.ever_loaded and driver.kernel == facts.node.kernel


def _must_know_the_outcome(state: NodeState, facts: Facts) -> bool:
    """Whether a load that is no longer wanted must be seen to end before the node turns to anything else.

    It must if only a reboot could undo it, or if the loader would go on with it while the node has no taint.
    """
    return facts.revision.upgrade.strategy == "Reboot" or (facts.loader.loads_by_version and not state.is_tainted)


def _is_to_be_loaded_afresh(state: NodeState, facts: Facts, desired: Desired) -> bool:
    """Whether the node is due an unload and a load, since its loader believes in a driver that is gone.

    The unload takes out whatever now has the module's name, which may be in use, so it needs a drain.
    """
    if not facts.observation.needs_unload or desired.target is None or not facts.revision.loader_available:
        return False
    return facts.clock.passed(state.mending_due)


def as_loaded(state: NodeState) -> NodeState:
    """The state of a node whose driver has just been shown loaded. Pods may use it from now on."""
    loaded = state.with_driver(loaded=True, ever_loaded=True, reboots=0, awaits_boot=False)
    return loaded.with_set_up(SetUp.POST_LOAD)._replace(no_consumers=False)


def redirect(state: NodeState, facts: Facts, desired: Desired, *, worth_finishing: bool) -> Transition | None:
    """Turns the node to what is now wanted, if that needs no new place in the budget. None if it carries on."""
    if _comes_back_as_it_was(state, facts, desired):
        return None
    if disruption.strands_consumers(state, facts, desired):
        may_stop = state.holds_a_place
    elif not desired.driver_differs or not change.loader_can_follow(facts, desired):
        return None
    elif facts.observation.empty and not (state.operands or state.driver.runs_operands):
        return move(change.disrupted(state, facts), Move.NOTHING_LOADED, Unloading(), facts.now)
    else:
        is_free = not _needs_a_drain(state, facts, desired) and (state.change is not None or not worth_finishing)
        may_stop = state.holds_a_place or is_free
    return change.start_stopping(state, facts, desired, Move.REDIRECTED) if may_stop else None


def stop_plugin(waiting: Transition, facts: Facts, desired: Desired) -> Transition:
    """Adds to a wait for the driver that the node's plugin stops meanwhile.

    The pods that need the plugin go first, unless a reboot has ended them.
    """
    state = waiting.state
    if not state.operands or facts.pods.running(facts.node, Stops.BEFORE_THE_PLUGIN):
        return waiting
    comes_back_for_them = state.no_consumers and not disruption.strands_consumers(state, facts, desired)
    if disruption.loses_a_dra_plugin(facts, state.operands, "") and not comes_back_for_them:
        usage = facts.pods.usage(facts.node)
        if usage is None:
            return replace(waiting, actions=(Action.READ_PODS,))
        if usage.consumers:
            return waiting
    return replace(waiting, state=lineups.without_operands(state))


def wait_for_load(state: NodeState, facts: Facts, desired: Desired) -> Transition:
    """Waits for the load, and reports why it does not come.

    A load outside the budget has cost the node nothing, so it keeps trying, unless it crashes the node.
    """
    module, failure = state.driver.module, _failure(state, facts)
    if state.driver.standby and (awaited := facts.stack.awaited):
        beneath = Problem(AWAITING_DEPENDENCY, f"It waits for the driver of policy {awaited}.")
        return Transition(state, f"it waits for the driver of policy {awaited}", problem=desired.problem or beneath)
    if not failure:
        problem = desired.problem or facts.observation.waiting
        return Transition(state, f"it waits for {module} to be loaded", problem=problem)
    if _is_in_reboot_loop(state) and desired.target and not desired.driver_differs:
        state = failing.quarantine(state, facts)
    return Transition(state, f"{module} does not load", problem=failure)


def _is_in_reboot_loop(state: NodeState) -> bool:
    return state.driver.reboots >= _REBOOT_LIMIT and not state.driver.ever_loaded


def _failure(state: NodeState, facts: Facts) -> Problem | None:
    """Why the load has failed: the loader says so, the node keeps rebooting, or it is overdue. None if it has not."""
    module, seen = state.driver.module, facts.observation
    if _is_in_reboot_loop(state):
        return Problem("RebootLoop", f"The node rebooted {_REBOOT_LIMIT} times while loading {module}.")
    if seen.failure or not _is_overdue(state, facts):
        return seen.failure
    timeout = facts.revision.upgrade.load_timeout
    if seen.has_not_started and not seen.waiting:
        return Problem(CANNOT_START, f"The pod that is to load {module} has not started within {timeout}.")
    return seen.waiting or Problem("LoadTimeout", f"{module} was not loaded within {timeout}.")


def _is_overdue(state: NodeState, facts: Facts) -> bool:
    """Whether loadTimeout has passed. It never has during an image build, with no loader, or on standby in a stack."""
    waiting = facts.observation.waiting
    if state.driver.standby and facts.stack.beneath:
        return False
    if (waiting and waiting.reason == BUILD_PENDING) or not facts.revision.loader_available:
        return False
    return facts.clock.overdue(state.since, facts.revision.load_timeout)
