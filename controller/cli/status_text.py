"""A policy's status as text: the verdict, the fleet by kernel, and each cause once with its next step."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from api import Json
from controller.cli.advice import next_step
from controller.cli.progress import describe
from controller.snapshot.policy import Policy
from controller.status.conditions import LEAVING, condition

_BAR = 30
# The node that a progress message tells of, after its counts.
_NODE_IN_PROGRESS = re.compile(r"Nodes waiting: \d+\. (\S+): ")
_LEAVING = re.compile(f"{LEAVING}.*")
_COUNTS = {
    "kmmStatus": "driver",
    "devicePluginStatus": "device plugin",
    "draStatus": "DRA",
    "xpuManagerStatus": "XPU Manager",
    "kvmStatus": "KVM",
}


class Cause(NamedTuple):
    # Empty if it is not known.
    reason: str
    message: str
    # What it is about, such as some nodes. Empty for the whole policy.
    about: str = ""


class Shown(NamedTuple):
    """A policy, with what the command has learnt beyond its status."""

    policy: Policy
    rollout: Json | None = None
    # Why its status cannot be trusted. Empty if it can.
    stale: str = ""
    # By message, the reasons for `status.errors`, which holds only the messages.
    error_reasons: dict[str, str] = {}  # noqa: RUF012 (never changed)

    @property
    def is_ready(self) -> bool:
        return not self.stale and condition(self.policy, "Ready").get("status") == "True"

    @property
    def causes(self) -> list[Cause]:
        """All that is wrong, the policy's own first. Status tells one cause in several fields, and here it is once."""
        status, ready = self.policy.status, condition(self.policy, "Ready")
        if not ready:
            return []
        parts = (status.get(part, {}) for part in ("kernelModule", "virtualization"))
        problems = [problem for part in parts for problem in part.get("problems", ())]
        found: list[Cause] = []
        if ready["status"] != "True" and not any(_only_repeats(ready, each) for each in problems):
            found.append(Cause(ready["reason"], ready["message"]))
        of_nodes = [Cause(each["reason"], each["message"], _named_nodes(each)) for each in problems]
        for error in status.get("errors", ()):
            if not any(error in each.message for each in (*found, *of_nodes)):
                found.append(Cause(self.error_reasons.get(error, ""), error))
        found += of_nodes
        if (upcoming := condition(self.policy, "UpcomingKernelsReady")).get("status") == "False":
            found.append(Cause(upcoming["reason"], upcoming["message"], "upcoming kernels"))
        return found + [Cause(each["reason"], each["message"], "a warning") for each in status.get("warnings", ())]

    @property
    def next_steps(self) -> dict[str, str]:
        """By reason."""
        steps = ((cause.reason, next_step(cause.reason, self.policy.name)) for cause in self.causes)
        return {reason: step for reason, step in steps if step}


def _only_repeats(ready: Json, problem: Json) -> bool:
    """Whether the Ready condition says no more than one of the nodes' problems does."""
    bare = ready["message"].partition(" Nodes: ")[0]
    forms = (problem["message"], *(f"On {node}: {problem['message']}" for node in problem["nodes"]))
    return ready["reason"] == problem["reason"] and bare in forms


def _named_nodes(problem: Json) -> str:
    more = problem["count"] - len(problem["nodes"])
    return ", ".join(problem["nodes"]) + (f" and {more} more" if more else "")


def _operand_count(operand: Json) -> str:
    excluded = f" (kept off {count} more)" if (count := operand.get("excluded")) else ""
    return f"{operand['name']} {operand['ready']}/{operand['desired']}{excluded}"


def _heading(shown: Shown, ready: Json) -> Iterator[RenderableType]:
    policy = shown.policy
    trouble = "Stalled" if condition(policy, "Stalled") else "Not ready"
    verdict = "Ready" if ready["status"] == "True" else f"{trouble} ({ready['reason']})"
    if policy.deleting:
        verdict = "Being deleted" if ready["reason"] == "Deleting" else f"Being deleted, {verdict}"
    if shown.stale:
        yield Text(f"{policy.name}: Stale (it was last {verdict})", "bold yellow")
        yield f"  {shown.stale}"
    else:
        yield Text(f"{policy.name}: {verdict}", "bold green" if shown.is_ready else "bold red")
    status, module = policy.status, policy.status.get("kernelModule", {})
    counts = [f"{name} {status[key]}" for key, name in _COUNTS.items() if status.get(key, "N/A") != "N/A"]
    counts += map(_operand_count, status.get("operands", ()))
    if module and not policy.deleting:
        counts.append(f"loader {module['loader']}, revision {module['revision'] or 'in-tree'}")
    yield from ["  " + ", ".join(counts)] if counts else ()
    yield from [f"  {module['loaderReason']}"] if "loaderReason" in module else ()


def _progress(shown: Shown) -> Iterator[str]:
    policy, module = shown.policy, shown.policy.status.get("kernelModule", {})
    if (upcoming := condition(policy, "UpcomingKernelsReady")).get("status") == "True":
        yield f"Upcoming kernels: Ready. {upcoming['message']}"
    progress = condition(policy, "Reconciling")
    is_told = any(cause.message == progress.get("message") for cause in _explained(shown))
    said = progress["message"] if progress and not is_told else ""
    if shown.is_ready and (leaving := _LEAVING.search(condition(policy, "Ready")["message"])):
        yield leaving[0]
    if progress and module.get("selected") and not policy.deleting:
        done = _BAR * module["updated"] // module["selected"]
        yield f"[{'#' * done}{'.' * (_BAR - done)}] {module['updated']}/{module['selected']} updated. {said}"
    elif said:
        yield said
    if opens := policy.status.get("nextWindow"):
        yield f"The next window opens at {opens}."
    named = _NODE_IN_PROGRESS.search(said)
    yield from describe(shown.rollout, but_for=named[1] if named else "") if shown.rollout else ()


def _kernels(rows: list[Json], with_no_image: str) -> Table:
    table = Table(box=None, padding=(0, 0, 0, 2))
    for heading in ("KERNEL", "READY", "WANTED", "RUNNING"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        running = "\n".join(f"{each['image']} ({each['nodes']})" for each in row.get("running", ())) or "-"
        wanted = row.get("image", with_no_image)
        table.add_row(Text(row["kernel"]), f"{row['ready']}/{row['nodes']}", Text(wanted), Text(running))
    return table


def _explained(shown: Shown) -> list[Cause]:
    """The causes that get a paragraph. Mere progress is told beside the bar."""
    progress, steps = condition(shown.policy, "Reconciling"), shown.next_steps
    return [each for each in shown.causes if each.reason in steps or each.message != progress.get("message")]


def _causes(shown: Shown) -> Iterator[RenderableType]:
    """A paragraph for each reason, which ends with its next step."""
    causes, steps = _explained(shown), shown.next_steps
    for reason in dict.fromkeys(cause.reason for cause in causes):
        yield ""
        for cause in (cause for cause in causes if cause.reason == reason):
            yield Text(f"  {reason or 'Error'}: {cause.about or 'the whole policy'}", "yellow")
            yield f"    {cause.message}"
        yield from [f"    Next: {steps[reason]}"] if reason in steps else ()


def text_of(shown: Shown) -> Iterator[RenderableType]:
    policy, status = shown.policy, shown.policy.status
    if not (ready := condition(policy, "Ready")):
        yield Text(f"{policy.name}: the operator has not yet seen this spec. Is it running?", "yellow")
        yield from [f"  {shown.stale}"] if shown.stale else ()
        return
    yield from _heading(shown, ready)
    yield from (f"  {line}".rstrip() for line in _progress(shown))
    if rows := status.get("kernelModule", {}).get("kernels"):
        wants_a_driver = policy.spec.has_driver and not policy.deleting
        yield from ("", _kernels(rows, "(no mapping)" if wants_a_driver else "-"))
    virtualization = status.get("virtualization", {})
    for resource in virtualization.get("passthrough", ()):
        yield f"  {resource['resourceName']}: {resource['functions']} functions on {resource['nodes']} nodes"
    yield from [f"  KubeVirt: {virtualization['kubeVirt']}"] if "kubeVirt" in virtualization else ()
    yield from _causes(shown)
