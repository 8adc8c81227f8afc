"""The status command. It reads only the policies."""

import threading

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from api import Json, kinds
from controller.cli import options
from controller.cli.files import BadInput
from controller.kube.cache import Cache
from controller.snapshot.policy import Policy, trim_policy

_BAR = 30
_COUNTS = {
    "kmmStatus": "driver",
    "devicePluginStatus": "device plugin",
    "draStatus": "DRA",
    "xpuManagerStatus": "XPU Manager",
    "kvmStatus": "KVM",
}


def condition(policy: Policy, kind: str) -> Json:
    """Empty if the operator has not yet seen the present spec."""
    found: Json = next((c for c in policy.status.get("conditions", ()) if c["type"] == kind), {})
    return found if found.get("observedGeneration") == policy.generation else {}


def _describe(policy: Policy) -> list[RenderableType]:
    status, ready = policy.status, condition(policy, "Ready")
    if not ready:
        return [Text(f"{policy.name}: the operator has not yet seen this spec. Is it running?", "yellow")]
    module, good = status.get("kernelModule", {}), ready["status"] == "True"
    verdict = "Ready" if good else f"{'Stalled' if condition(policy, 'Stalled') else 'Not ready'} ({ready['reason']})"
    counts = [f"{name} {status[key]}" for key, name in _COUNTS.items() if status.get(key, "N/A") != "N/A"]
    counts += [f"loader {module['loader']}, revision {module['revision'] or 'in-tree'}"] if module else []
    parts: list[RenderableType] = [
        Text(f"{policy.name}: {verdict}", "bold green" if good else "bold red"),
        "  " + ", ".join(counts),
    ]
    parts += [f"  {line}" for line in dict.fromkeys([*([] if good else [ready["message"]]), *status.get("errors", ())])]
    if (progress := condition(policy, "Reconciling")) and module.get("selected"):
        done = _BAR * module["updated"] // module["selected"]
        bar = f"[{'#' * done}{'.' * (_BAR - done)}]"
        parts.append(f"  {bar} {module['updated']}/{module['selected']} updated. {progress['message']}")
    if module.get("kernels"):
        table = Table(box=None, padding=(0, 0, 0, 2))
        for heading in ("KERNEL", "READY", "IMAGE"):
            table.add_column(heading, overflow="fold")
        for row in module["kernels"]:
            table.add_row(Text(row["kernel"]), f"{row['ready']}/{row['nodes']}", Text(row.get("image", "(no mapping)")))
        parts += ["", table]
    virtualization = status.get("virtualization", {})
    for resource in virtualization.get("passthrough", ()):
        parts.append(f"  {resource['resourceName']}: {resource['functions']} functions on {resource['nodes']} nodes")
    parts += [f"  KubeVirt: {virtualization['kubeVirt']}"] if "kubeVirt" in virtualization else []
    for problem in (*module.get("problems", ()), *virtualization.get("problems", ())):
        more = problem["count"] - len(problem["nodes"])
        nodes = ", ".join(problem["nodes"]) + (f" and {more} more" if more else "")
        parts += ["", Text(f"  {problem['reason']}: {nodes}", "yellow"), f"    {problem['message']}"]
    return parts


def _screen(policies: list[Policy]) -> Group:
    parts = [part for policy in policies for part in ("", *_describe(policy))]
    return Group(*(parts[1:] or ["There is no ClusterPolicy."]))


def _data(policies: list[Policy]) -> Json:
    return {"policies": [{"name": policy.name, "status": policy.status} for policy in policies]}


@click.command()
@click.argument("name", required=False, metavar="[POLICY]")
@click.option("-w", "--watch", is_flag=True, help="Show each change until interrupted.")
@click.option("-n", "--namespace", expose_value=False, hidden=True)
@options.kubeconfig
@options.context
@options.output
def status(name: str | None, watch: bool, kubeconfig: str | None, context: str | None, output: str | None) -> int:
    """Show the fleet by kernel, and its problems by cause. Exits 1 unless every policy is Ready."""
    cache, console = Cache(options.connect(kubeconfig, context), kinds.POLICY, trim_policy), options.console()
    cache.list()

    def current() -> list[Policy]:
        return [policy for key, policy in sorted(cache.snapshot().items()) if name in (None, key)]

    def show(policies: list[Policy]) -> None:
        options.print_data(_data(policies), output) if output else console.print(_screen(policies))

    if name and not current():
        raise BadInput(f"there is no ClusterPolicy {name}")
    if not watch:
        show(current())
        return int(any(condition(policy, "Ready").get("status") != "True" for policy in current()))
    changed, shown = threading.Event(), None
    cache.notify = changed.set
    threading.Thread(target=cache.run, args=(60,), daemon=True).start()
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:
        while changed.wait():
            changed.clear()
            if (policies := current()) != shown:
                live.update(_screen(policies), refresh=True) if console.is_terminal and not output else show(policies)
                shown = policies
    return 0
