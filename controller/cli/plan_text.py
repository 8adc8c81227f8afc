"""The result of the plan command, as text."""

import click

from api import Json
from api.reasons import CURES
from controller.cli.table import duration
from controller.cli.waves import Kind
from controller.node.facts import HELD

_NAMED_NODES = 20
_WAVE_KINDS = {
    Kind.UNDER_WAY: "under way",
    Kind.CANARY: "canary",
    Kind.CANARY_GROUP: "canary group",
    Kind.ALL_AT_ONCE: "all at once",
    Kind.ON_NEXT_BOOT: "each at its next boot",
    Kind.WHEN_UP: "each once it is up",
}


def _named(names: list[str]) -> str:
    return ", ".join(names[:_NAMED_NODES]) + ", ..." * (len(names) > _NAMED_NODES)


def _print_nodes(what: str, rows: list[Json]) -> None:
    if names := sorted({row["node"] for row in rows}):
        click.echo(f"{what} ({len(names)}): {_named(names)}")


def _print_cause(cause: Json, lead: str = "") -> None:
    click.echo(f"{cause['policy']}: {lead}{cause['reason']}: {cause['message']}")
    if cause["next"]:
        click.echo(f"    Next: {cause['next']}")


def _print_order(start: Json, waves: list[Json]) -> None:
    click.echo(f"{start['policy']}: the order, idle nodes first and with a budget of {start['budget']}:")
    for other in start["limitedBy"]:
        click.echo(
            f"    Policy {other['policy']} is on these nodes too, and its budget of {other['budget']} also holds."
        )
    for number, wave in enumerate(waves, 1):
        zone = "" if wave["zone"] is None else f"zone {wave['zone'] or '(none)'}"
        about = ", ".join(filter(None, [_WAVE_KINDS.get(Kind(wave["kind"])), zone]))
        click.echo(f"    wave {number}{about and f' ({about})'}: {', '.join(wave['nodes'])}")
    if least := start["leastSeconds"]:
        click.echo(f"    Time: at least {duration(least)} for the soaks, plus the time to drain and load in each wave.")
    else:
        click.echo("    Time: only what it takes to drain and load, since no wave waits for a soak.")
    if start["noRoom"]:
        click.echo(f"    No wave would start yet. {start['noRoom']}")
    if start["paused"]:
        click.echo("    The rollout is paused, so no change would start.")
    if start["nextWindow"]:
        click.echo(f"    No window is open. The next opens at {start['nextWindow']}.")


def print_plan(result: Json) -> None:
    for row in result["kernels"]:
        nodes = f" ({row['nodes']} node{'s' * (row['nodes'] > 1)})" if row["nodes"] else ""
        is_in_tree = row["reason"] == "NoKernelModule"
        outcome = row["image"] or ("the in-tree driver" if is_in_tree else f"NOT COVERED: {row['reason']}")
        click.echo(f"{row['policy']}: kernel {row['kernel']}{nodes} -> {outcome}")
        if not row["image"] and not is_in_tree:
            click.echo(f"    Next: {CURES[row['reason']]}")
        if "registry" in row:
            click.echo(f"    {row['registry']}: {row['message']}")
    for row in result["loaders"]:
        click.echo(f"{row['policy']}: {row['message']}")
    if "objects" in result:
        _print_changes(result)
    for warning in result.get("warnings", ()):
        _print_cause(warning, "warning: ")


def _print_changes(result: Json) -> None:
    for change in result["objects"]:
        click.echo("\n    ".join([f"{change['action']} {change['kind']} {change['name']}", *change["diff"]]))
    for action, text in {
        "load": "load",
        "reload": "reload",
        "unload": "unload",
        "replug": "change or lose their plugin",
        "restart": "restart their operands",
    }.items():
        _print_nodes(f"Nodes that would {text}", [row for row in result["nodes"] if row["action"] == action])
    for policy, action in sorted({(row["policy"], row["action"]) for row in result["dependents"]}):
        rows = [row for row in result["dependents"] if (row["policy"], row["action"]) == (policy, action)]
        _print_nodes(f"Policy {policy} depends on that driver, and would {action} too", rows)
    _print_nodes("Nodes that would be drained of all their pods, and rebooted", result["reboots"])
    _print_nodes("Nodes that are held, and would keep what they have", result["held"])
    if not result["nodes"]:
        click.echo("No node would change.")
    told_below = {(problem["policy"], problem["reason"]) for problem in result["problems"]}
    for cause in (each for each in result["unchanged"] if each["reason"] != HELD):
        cause = cause | {"next": None} if (cause["policy"], cause["reason"]) in told_below else cause
        _print_cause(cause, f"no change on {_named(cause['nodes'])}: " if cause["nodes"] else "")
    for start in result["starts"]:
        _print_order(start, [wave for wave in result["waves"] if wave["policy"] == start["policy"]])
    for pod in result["awaited"]:
        limit = f"for up to {pod['timeout']}, and then evict it" if pod["timeout"] else "however long it runs"
        click.echo(f"wait for {pod['namespace']}/{pod['pod']} on {pod['node']}, {limit}")
    for pod in result["evictions"]:
        click.echo(f"evict {pod['namespace']}/{pod['pod']} from {pod['node']}")
    for problem in result["problems"]:
        _print_cause(problem)
