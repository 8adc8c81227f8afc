"""How far a rollout has got in each zone, what it waits for, and how long it may still take."""

from collections import Counter
from statistics import median

from api import Json
from api.v1alpha1.common import seconds
from controller.cli import live
from controller.cli.table import duration, lines_of
from controller.cli.waves import Kind, Neighbours, Wave, waves
from controller.node.facts import HELD
from controller.node.handlers.draining import is_blocked
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.clock import format_time
from controller.status.nodes import reloads_with, why
from controller.status.result import PolicyResult
from controller.stored.phases import Failed, WaitingForJobs

_STANDINGS = ("done", "changing", "waiting", "blocked")
_MOST_WAITS, _NAMED_NODES = 8, 3
_UNFORESEEABLE = {
    Kind.ON_NEXT_BOOT: "nodes change when something else reboots them",
    Kind.WHEN_UP: "the nodes that are left are down",
}


def _standing(managed: ManagedNode) -> str:
    state = managed.state
    if isinstance(state.phase, Failed) or managed.desired.problem:
        return "blocked"
    if state.change or not state.at_rest:
        return "changing"
    if managed.wants is not Permit.NONE or reloads_with(managed):
        return "waiting"
    if managed.desired.differs:
        return "blocked" if managed.problem else "waiting"
    return "done"


def _zones(result: PolicyResult, nodes: list[ManagedNode]) -> list[Json]:
    if not result.revision.upgrade.topology_key:
        return []
    counts = Counter((result.revision.zone_of(managed.node), _standing(managed)) for managed in nodes)
    zones = sorted({zone for zone, _ in counts})
    return [{"zone": zone, **{standing: counts[zone, standing] for standing in _STANDINGS}} for zone in zones]


def _waits(result: PolicyResult, nodes: list[ManagedNode]) -> list[Json]:
    """Those of the nodes that are changing come first. Status lists the nodes' problems by itself."""
    by_reason: dict[str, list[str]] = {}
    pairs = sorted(
        zip(result.nodes, nodes, strict=True), key=lambda pair: (not pair[1].state.change, pair[1].node.name)
    )
    for planned, managed in pairs:
        is_held = managed.problem is not None and managed.problem.reason == HELD
        if is_held or (_standing(managed) in ("changing", "waiting") and not managed.problem):
            by_reason.setdefault(why(result, planned), []).append(managed.node.name)
    return [{"why": reason, "count": len(names), "nodes": names[:_NAMED_NODES]} for reason, names in by_reason.items()]


def _seconds_a_wave(result: PolicyResult, nodes: list[ManagedNode], neighbours: Neighbours) -> float | None:
    """From when the changed nodes came to rest: each began as the one a whole budget before it ended.

    The median leaves out the odd long gap, such as a pause or a closed window.
    """
    fate = result.revision.fate
    budget = neighbours.budget(result.rollout.account.limit, {each.node.name for each in nodes})
    changed = (each.state for each in nodes if each.node.uid in fate.ledger.changed and _standing(each) == "done")
    ends = sorted(state.since for state in changed if state.since >= fate.since)
    if not ends:
        return None
    took = [end - ends[max(index - budget, 0)] for index, end in enumerate(ends) if index]
    return max(median(took or [ends[0] - fate.since]), result.revision.soak)


def _why_unknown(result: PolicyResult, nodes: list[ManagedNode], ahead: list[Wave]) -> str:
    revision = result.revision
    if revision.is_paused:
        return "the rollout is paused"
    if result.rollout.progress.blocked or result.revision.window.fault or revision.halted:
        return "the rollout is stalled"
    if lower := next(filter(None, map(reloads_with, nodes)), ""):
        return f"its nodes are reloaded by the rollout of policy {lower}"
    if any(isinstance(managed.state.phase, WaitingForJobs) for managed in nodes):
        return "a node waits for its jobs to end"
    if any(is_blocked(managed.state, managed.facts) for managed in nodes):
        return "a node's drain is blocked"
    if any(wave.kind is Kind.ON_NEXT_BOOT for wave in ahead):
        return _UNFORESEEABLE[Kind.ON_NEXT_BOOT]
    if all(wave.kind is Kind.WHEN_UP for wave in ahead):
        return _UNFORESEEABLE[Kind.WHEN_UP] if ahead else "no node is on its way"
    return ""


def _estimate(result: PolicyResult, nodes: list[ManagedNode], neighbours: Neighbours) -> Json:
    revision = result.revision
    left = [managed for managed in nodes if _standing(managed) in ("changing", "waiting")]
    ahead = waves(revision, nodes, left, result.rollout.account.limit, neighbours)
    each = _seconds_a_wave(result, nodes, neighbours)
    if (cause := _why_unknown(result, nodes, ahead)) or each is None:
        return {"seconds": None, "note": cause or "no node has finished yet"}
    canary = revision.upgrade.canary
    longer = max(seconds(canary.soak) - revision.soak, 0) if canary and canary.soak else 0
    counts = Counter(wave.kind for wave in ahead)
    total = (len(ahead) - counts[Kind.WHEN_UP]) * each + (counts[Kind.CANARY] + counts[Kind.CANARY_GROUP]) * longer
    has_windows = bool(revision.upgrade.windows) and revision.waits_for_windows
    notes = ["of open windows"] * has_windows + ["if no node has a job to wait for"] * bool(revision.upgrade.wait_for)
    return {"seconds": round(total), "note": ", ".join(notes)}


def progress_of(result: PolicyResult, neighbours: Neighbours) -> Json:
    nodes, window = list(map(live.as_stored, result.nodes)), result.revision.window
    has_a_time = bool(result.revision.upgrade.windows) and not window.fault
    return {
        "zones": _zones(result, nodes),
        "waits": _waits(result, nodes),
        "windowCloses": format_time(window.until) if has_a_time and window.is_open else None,
        "timeLeft": _estimate(result, nodes, neighbours),
    }


def describe(progress: Json, *, but_for: str) -> list[str]:
    """The progress as lines of text. `but_for` is a node that the caller has told of, and that is not told of twice."""
    left, note = progress["timeLeft"]["seconds"], progress["timeLeft"]["note"]
    lines = [
        f"Time left: unknown, since {note}."
        if left is None
        else f"Time left: about {duration(left)} {note}".strip() + "."
    ]
    lines += [f"The window closes at {closes}."] if (closes := progress["windowCloses"]) else []
    for wait in progress["waits"][:_MOST_WAITS]:
        more = wait["count"] - len(wait["nodes"])
        if names := ", ".join(name for name in wait["nodes"] if name != but_for):
            lines.append(f"{names}{f' and {more} more' if more else ''}: {wait['why']}")
    if further := sum(wait["count"] for wait in progress["waits"][_MOST_WAITS:]):
        lines.append(f"Further nodes: {further}. kmod-operator nodes lists them all.")
    if zones := progress["zones"]:
        rows = [(zone["zone"] or "(none)", *(str(zone[standing]) for standing in _STANDINGS)) for zone in zones]
        lines += ["", *lines_of([("ZONE", *map(str.upper, _STANDINGS)), *rows])]
    return lines
