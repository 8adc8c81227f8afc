"""The history command."""

from collections.abc import Iterator

import click
import orjson

from api import Json
from controller.cli import liveness, options
from controller.cli.revisions import Revisions, knows_its_operands, read_revisions
from controller.cli.table import lines_of
from controller.drivers.history import History, Record
from controller.snapshot.clock import format_time
from controller.status.conditions import condition


def _fields(record: Record, *, with_operands: bool) -> Json:
    """By their paths in a spec, but with the loader and the defaults that were in force."""
    revision, operands = record.revision, record.revision.operands
    fields = {"kernelModule": revision.settings | {"loader": revision.loader}} if revision.spec else {}
    further: Json = {"manualVersions": True} if revision.manual else {}
    if with_operands:
        further |= operands.fields
        entries = [*revision.driver_operands.fields.get("operands", ()), *operands.fields.get("operands", ())]
        further |= {"operands": entries} if entries else {}
        further |= {f"ConfigMap {name}": content or None for name, content in revision.config_maps.items()}
        further |= {"operandsManagedBy": "KMM"} if operands.delegated else {}
        further |= {"configMapContent": operands.outside} if operands.outside else {}
    return dict(_flattened(fields | further))


def _flattened(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    if isinstance(value, dict) and (value or not path):
        for key, inner in sorted(value.items()):
            yield from _flattened(inner, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for index, inner in enumerate(value):
            yield from _flattened(inner, f"{path}[{index}]")
    elif not (path.endswith(".logLevel") and value == 0):
        yield path, value


def changes(before: Record | None, record: Record) -> list[Json]:
    with_operands = knows_its_operands(record) and (before is None or knows_its_operands(before))
    old = _fields(before, with_operands=with_operands) if before else {}
    new = _fields(record, with_operands=with_operands)
    return [
        {"field": key, "from": old.get(key), "to": new.get(key)} for key in new | old if old.get(key) != new.get(key)
    ]


def describe_change(change: Json) -> str:
    def shown(value: object) -> str:
        return "(none)" if value is None else value if isinstance(value, str) else orjson.dumps(value).decode()

    return f"{change['field']}: {shown(change['from'])} -> {shown(change['to'])}"


def _fate(record: Record, history: History) -> str:
    if record.failure:
        return "Failed"
    if record.fate.good:
        return "Good"
    return "OnTrial" if record is history.latest else "Superseded"


def rows(revisions: Revisions) -> list[Json]:
    history, current = revisions.history, revisions.current
    stalled = condition(revisions.policy, "Stalled").get("reason")
    return [
        {
            "revision": record.number,
            "name": record.revision.name,
            "hash": record.revision.hash if record.revision.has_driver else "",
            "since": format_time(record.fate.since) if record.fate.since else None,
            "fate": _fate(record, history),
            "failure": record.failure and record.failure._asdict(),
            "heldBack": (held_back := history.why_held_back(record)) and held_back._asdict(),
            "current": record is current,
            "stalled": stalled if record is current and not record.is_judged else None,
            "lastGood": record is history.last_good,
            "against": before and before.number,
            "changes": changes(before, record),
        }
        for before, record in zip((None, *history.records), history.records, strict=False)
    ]


def _table(listed: list[Json]) -> Iterator[tuple[str, ...]]:
    yield "REVISION", "HASH", "SINCE", "RESULT", "CHANGES"
    for row in listed:
        said = [describe_change(change).replace(": (none) ->", ":") for change in row["changes"]]
        said += [f"{failure['reason']}: {failure['message']}"] if (failure := row["failure"]) else []
        said += [f"Held back. {held_back['message']}"] if (held_back := row["heldBack"]) else []
        said += [f"Stalled by {row['stalled']}; see kmod-operator status"] if row["stalled"] else []
        first, *rest = said or ["-"]
        fate = row["fate"] + ", in the spec" * row["current"]
        yield str(row["revision"]), row["hash"] or "in-tree", row["since"] or "-", fate, first
        yield from (("", "", "", "", line) for line in rest)


@click.command()
@click.argument("name", metavar="POLICY", callback=options.valid_name)
@options.namespace
@options.kubeconfig
@options.context
@options.output
def history(name: str, namespace: str | None, kubeconfig: str | None, context: str | None, output: str | None) -> None:
    """List a policy's revisions, oldest first: what each changed, when, and its result."""
    client = options.connect(kubeconfig, context)
    revisions, notes = read_revisions(client, name, namespace)
    operator = liveness.check(client, revisions.snapshot.settings.namespace)
    operator.warn("The results may be out of date, and later edits are not listed.")
    for note in (*notes, *[f"{name} is being deleted"] * revisions.policy.deleting):
        click.echo(f"note: {note}", err=True)
    listed = rows(revisions)
    if output:
        options.print_data({"policy": name, "operator": operator.data(), "revisions": listed}, output)
    else:
        click.echo("\n".join(lines_of(list(_table(listed)))) if listed else f"Policy {name} has no revision yet.")
