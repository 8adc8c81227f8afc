"""The part of a spec that decides what the admin's own operands run, and whether it may be acted on."""

from collections.abc import Iterator
from dataclasses import replace

from api import Json
from api.v1alpha1.own_operands import Operand
from controller.drivers.resolve import Driver, for_kernel, resolve_whole
from controller.drivers.revision import NO_OPERANDS, OperandSettings, Revision
from controller.objects.context import PlanContext, memoized
from controller.operands.own import config_maps, driver
from controller.operands.own.operand import OwnOperand, from_format_2, may_run_on
from controller.rollout.managed_node import FoundNode
from controller.snapshot.clock import Clock
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.snapshot import Snapshot
from controller.stored.lineup import Entry, own_of

REFUSED, MATCHES_NOTHING, CONFIG_MAP_MISSING = "TemplateRefused", "OperandMatchesNothing", "ConfigMapMissing"
_ANY_KERNEL = "0.0.0"


def _config_maps(context: PlanContext, operands: list[Operand]) -> Json:
    """By operand, the hashes of the ConfigMaps that its template names."""
    found = {each.name: config_maps.hashes(context.snapshot, each.template or {}) for each in operands}
    return {name: hashes for name, hashes in found.items() if hashes}


@memoized
def _with_plain_operands(context: PlanContext, settings: OperandSettings, hashes: Json) -> OperandSettings:
    spec = context.policy.spec
    fields = {key: value for key, value in settings.fields.items() if key != "pullSecret"}
    fields |= {"pullSecret": spec.pull_secret.dump()} if spec.pull_secret else {}
    fields["operands"] = [each.dump() for each in spec.plain_operands]
    return replace(settings, fields=fields, config_maps=hashes)


@memoized
def _driver_operands(context: PlanContext, hashes: Json) -> OperandSettings:
    entries = [each.dump() for each in context.policy.spec.driver_operands]
    return OperandSettings({"operands": entries}, config_maps=hashes)


def with_own(context: PlanContext, settings: OperandSettings) -> OperandSettings:
    """Adds spec.operands to the settings. An entry with no template runs nothing, so it is no part of a revision."""
    if not (operands := context.policy.spec.plain_operands):
        return settings
    asked = _with_plain_operands(context, settings, _config_maps(context, operands))
    return _as_format_2_has_it(context, asked) or asked


def _as_format_2_has_it(context: PlanContext, asked: OperandSettings) -> OperandSettings | None:
    """Its revisions hold no ConfigMaps. One that runs stays the wanted one, until any of those is edited."""
    if not asked.config_maps:
        return None
    earlier = replace(asked, config_maps={})
    running = ((from_format_2(context, earlier.own, each), each) for each in asked.entries)
    return earlier if all(old and old.config_maps == new.config_maps for old, new in running) else None


def of_the_driver(context: PlanContext) -> OperandSettings:
    """Those with role: Driver."""
    operands = context.policy.spec.driver_operands
    return _driver_operands(context, _config_maps(context, operands)) if operands else NO_OPERANDS


def asked_driver(context: PlanContext, kernel: str) -> Driver | None:
    """What the spec gives that kernel."""
    return resolve_whole(context.policy.spec.kernel_module, of_the_driver(context).entries, kernel, context.names)


def without_own(settings: OperandSettings) -> OperandSettings:
    fields = {key: value for key, value in settings.fields.items() if key != "operands"}
    return replace(settings, fields=fields, config_maps={}) if settings.mode else NO_OPERANDS


def restored(spec: Json, revision: Revision) -> Json:
    """The spec that gives the revision's. Entries with no template stay, unless their name is needed."""
    present = spec.get("operands", [])
    entries = [*revision.driver_operands.fields.get("operands", ()), *revision.operands.fields.get("operands", ())]
    if sorted((each for each in present if "template" in each), key=lambda each: "role" not in each) == entries:
        return spec
    taken = {each["name"] for each in entries}
    entries = entries + [each for each in present if "template" not in each and each["name"] not in taken]
    return {key: value for key, value in spec.items() if key != "operands"} | ({"operands": entries} if entries else {})


def _stand_in(context: PlanContext, entry: Entry) -> Json:
    """A Driver operand's DaemonSet, for a kernel that no node need run."""
    return driver.daemon_set(context, for_kernel(entry, _ANY_KERNEL, context.names), entry.version)


def unwritten(policy: Policy, snapshot: Snapshot) -> Iterator[tuple[str, Json]]:
    """The version and the DaemonSet of each operand of the spec that has none yet."""
    if policy.deleting or not policy.spec.operands:
        return
    context = PlanContext(policy, snapshot, Clock(0))
    asked = with_own(context, NO_OPERANDS)
    for entry in asked.entries:
        if not (operand := OwnOperand(context, asked.own, entry, asked)).live.obj:
            yield entry.version, operand.daemon_set([asked.own])
    written = {entry.version for made in driver.DriverOperands(context).live.values() for _, entry in made}
    for entry in of_the_driver(context).entries:
        if entry.version not in written:
            yield entry.version, _stand_in(context, entry)


def objection(
    context: PlanContext, asked: OperandSettings, latest: OperandSettings, nodes: list[FoundNode]
) -> Problem | None:
    """Why the nodes must not go to those operands, in place of the `latest`."""
    for entry in asked.entries:
        name = entry.name
        if missing := config_maps.missing(entry.template, entry.config_maps):
            where = f"namespace {context.names.namespace} has none of that name"
            return Problem(CONFIG_MAP_MISSING, f"Operand {name} names ConfigMap {missing[0]}, and {where}.")
        if words := context.snapshot.refused_templates.get(entry.version):
            return Problem(REFUSED, f"The API server refuses the template of operand {name}: {words}")
        if asked.own != latest.own and _would_leave_every_node(context, entry, nodes):
            return Problem(MATCHES_NOTHING, f"{matches_nothing(name)} The pods that it would replace stay.")
    return None


def matches_nothing(name: str) -> str:
    return f"The nodeSelector or affinity of operand {name} matches none of the policy's nodes."


def _would_leave_every_node(context: PlanContext, entry: Entry, nodes: list[FoundNode]) -> bool:
    """A node serves without an operand that is kept off it, so no canary would catch that typo."""
    selected = [found for found in nodes if found.selected]
    if any(may_run_on(entry, context.names, found.node) for found in selected):
        return False
    live = driver.DriverOperands(context)
    return any(
        (running.name == entry.name or not set(running.offers).isdisjoint(entry.offers))
        and may_run_on(running, context.names, found.node)
        for found in selected
        for running in (
            *context.snapshot.own_operands.get(own_of(found.state.operands), {}).values(),
            *live.entries(found.state.driver.digest, None),
        )
    )
