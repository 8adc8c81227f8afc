"""Sealing and Rebooting: a driver that cannot be unloaded leaves the kernel with a reboot."""

from dataclasses import replace

from controller.node import at_boot
from controller.node.desired import Desired
from controller.node.facts import Facts
from controller.node.handlers import change, failing
from controller.node.transitions import Move, Permit, Transition, move
from controller.snapshot.problem import Problem
from controller.stored.phases import Rebooting, Sealing, Stopping, Unloading
from controller.stored.state import NodeState


def begin(state: NodeState, facts: Facts) -> Transition:
    if facts.loader.unloads_when_released:
        return move(state, Move.SEAL, Sealing(), facts.now)
    return _reboot(state, facts)


def _reboot(state: NodeState, facts: Facts) -> Transition:
    return move(state.with_change(boot=facts.node.boot), Move.REBOOT, Rebooting(), facts.now)


def sealing(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Only a reboot undoes the seal, so from here the node goes on whatever is wanted of it."""
    seen = facts.observation
    if seen.sealed:
        return _reboot(state, facts)
    stuck = Problem("RebootStuck", f"The agent has not readied {facts.node.name} for its reboot.")
    return change.wait(
        state, facts, "it waits for the agent to seal its modules", seen.failure or seen.waiting or stuck
    )


def rebooting(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Also while the node is down. The agent reboots only out of the boot that is stored, so this never loops."""
    node, seen = facts.node, facts.observation
    if node.up and state.change and node.boot != state.change.boot:
        return _after_the_reboot(state, facts, desired, permit)
    if state.failure:
        return Transition(state, "it has not come back", problem=Problem(state.failure.reason, state.failure.message))
    if facts.clock.overdue(state.since, facts.revision.load_timeout):
        return failing.fail(state, facts, desired, _stuck(facts))
    return Transition(state, "it waits for its reboot", problem=seen.failure if node.up else None)


def _stuck(facts: Facts) -> Problem:
    what, cause = "rebooted" if facts.node.up else "come back", facts.observation.failure or facts.observation.waiting
    late = f"The node has not {what} within {facts.revision.upgrade.load_timeout}."
    return Problem("RebootStuck", f"{late} {cause.message}" if cause else late)


def _after_the_reboot(state: NodeState, facts: Facts, desired: Desired, permit: Permit) -> Transition:
    """Nothing is loaded but by the host. The loader has to forget the node, unless it can be given the next driver."""
    if at_boot.has_booted_with_another(state, desired):
        return move(change.disrupted(state, facts), Move.OVERTAKEN, Stopping(changes_driver=True), facts.now)
    target, old = desired.target, state.driver
    booted = change.disrupted(state.with_change(reboots=False), facts)
    if target and (target.loader, target.driver.module) == (old.loader, old.module) and facts.loader.swaps_in_place:
        loading = change.load_or_leave(booted, facts, replace(desired, driver_differs=True), permit, Move.BOOTED)
        if loading.move or loading.needs is Permit.LOAD:
            return loading if loading.move else replace(loading, state=state)
    return move(booted, Move.BOOTED_EMPTY, Unloading(), facts.now)
