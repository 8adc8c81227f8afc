"""The nodes command."""

import threading
from collections.abc import Container

import click

from api import kinds
from controller.cli import live, liveness, options
from controller.cli.advice import next_step
from controller.cli.files import BadInput
from controller.cli.liveness import Liveness
from controller.cli.node_report import NodeReport, reports
from controller.cli.table import Row, duration, lines_of, widths_of
from controller.kube.cache import Cache
from controller.kube.client import ApiError, Client
from controller.snapshot.clock import now

_HEADINGS = ("NODE", "POLICY", "KERNEL", "RUNNING", "WANTED", "PHASE", "SINCE", "WHY")


def _row(report: NodeReport, at: float) -> Row:
    age = duration(round(at - report.since)) if report.since else ""
    cells = report.node, report.policy, report.kernel, report.running_image, report.wanted_image, report.phase, age
    return [*(cell or "-" for cell in cells), report.why]


def _selected(client: Client, selector: str) -> Cache[bool]:
    """The API server reads the selector, so it means what it does to kubectl. The plan still needs every node."""
    cache = Cache(client, kinds.NODE, bool, metadata_only=True, labelSelector=selector)
    try:
        cache.list()
    except ApiError as error:
        if error.status == 400:
            raise BadInput(f"--selector: {error}") from None
        raise
    return cache


class _Printer:
    """Each call goes on with the same table. Warnings and next steps go to standard error, each only once."""

    def __init__(self, output: str | None) -> None:
        self._output, self._widths, self._advised = output, list[int](), set[tuple[str, str]]()
        self._was_down = False

    def print(self, reports: list[NodeReport], operator: Liveness) -> None:
        if self._output:
            data = {"operator": operator.data(), "nodes": [report.data() for report in reports]}
            options.print_data(data, self._output)
            return
        at = now()
        rows = [*([] if self._widths else [_HEADINGS]), *(_row(report, at) for report in reports)]
        needed = widths_of(rows)
        self._widths = list(map(max, needed, self._widths or needed))
        click.echo("\n".join(lines_of(rows, self._widths)))
        causes = {(report.policy, report.problem.reason) for report in reports if report.problem}
        for policy, reason in sorted(causes - self._advised):
            if step := next_step(reason, policy):
                click.echo(f"Next, for {reason} in policy {policy}: {step}", err=True)
        self._advised |= causes

    def warn(self, operator: Liveness) -> None:
        if not self._was_down:
            operator.warn("These rows may be out of date, and no node will move on.")
        self._was_down = operator.is_down


@click.command()
@click.argument("policy", required=False, metavar="[POLICY]")
@click.option("--problems", is_flag=True, help="Only nodes with a problem. Exits 1 for any, or with no operator.")
@click.option("-l", "--selector", help="Only nodes that match this label selector, as for kubectl.")
@click.option("-w", "--watch", is_flag=True, help="Then print each row that changes, until interrupted.")
@options.namespace
@options.kubeconfig
@options.context
@options.output
def nodes(
    policy: str | None,
    problems: bool,
    selector: str | None,
    watch: bool,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> int:
    """List every node with its kernel, its running and wanted images, its phase, since when, and why."""
    client = options.connect(kubeconfig, context, live.BulkClient)
    matching = _selected(client, selector) if selector else None
    cluster = live.read_cluster(client, namespace)
    if policy and not cluster.policies.get(policy):
        raise BadInput(f"there is no ClusterPolicy {policy}")

    def listed(operator: Liveness, shown_before: Container[tuple[str, str]] = ()) -> dict[tuple[str, str], NodeReport]:
        """A node that has been shown is followed, so that the end of its problem is seen too."""
        snapshot, plans = live.plan(cluster, operator)
        found = (each for each in reports(snapshot.nodes, plans, policy) if not matching or matching.get(each.node))
        return {each[:2]: each for each in found if each.problem or not problems or each[:2] in shown_before}

    operator = liveness.check(client, cluster.settings.namespace)
    printer, shown = _Printer(output), listed(operator)
    printer.print(list(shown.values()), operator)
    printer.warn(operator)
    if not watch:
        return int(problems and (bool(shown) or operator.is_down))
    changes = live.Changes()
    changes.watch(cluster)
    if matching:
        matching.notify = changes.notify
        threading.Thread(target=matching.run, args=(60,), daemon=True).start()
    for _ in changes:
        if cluster.blindness:
            continue
        operator = liveness.check(client, cluster.settings.namespace)
        present = listed(operator, shown)
        left = sorted(shown.keys() - present.keys())
        gone = (NodeReport(*shown[key][:3], "Gone", "it is no longer listed") for key in left)
        if changed := [*(report for key, report in present.items() if shown.get(key) != report), *gone]:
            printer.print(changed, operator)
        printer.warn(operator)
        shown = present
    return 0
