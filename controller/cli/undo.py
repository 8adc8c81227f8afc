"""The undo command."""

from collections.abc import Collection, Iterator

import click
from pydantic import ValidationError

from api import Json, kinds, labels
from api.v1alpha1.spec import Spec, describe_errors
from controller.cli import liveness, options
from controller.cli.files import BadInput
from controller.cli.history import changes, describe_change
from controller.cli.revisions import Revisions, is_restorable, knows_its_operands, merge_patch, read_revisions
from controller.drivers.history import Record
from controller.drivers.windows import opening
from controller.kube.client import Client
from controller.objects.manifests import manifest
from controller.operands.own.config_maps import content_of, names_in
from controller.rollout.terms import AWAITING_WINDOW
from controller.snapshot.clock import format_time, now
from controller.snapshot.policy import trim_policy
from controller.status.conditions import condition


def choose(revisions: Revisions, asked: str | None) -> Record:
    records = revisions.history.records
    kept = ", ".join(str(record.number) for record in records) or "none"
    if asked is None:
        if previous := revisions.previous:
            return previous
        raise BadInput(f"there is no earlier revision to go back to that has not failed; those kept are: {kept}")
    found = [each for each in records if asked in (str(each.number), each.revision.hash, each.revision.name)]
    if not found:
        raise BadInput(f"there is no revision {asked}; those kept are: {kept}")
    if len(found) > 1:
        raise BadInput(f"several revisions have that hash; name one of {', '.join(str(each.number) for each in found)}")
    if not is_restorable(found[0]):
        raise BadInput(
            f"revision {asked} stands for the Module that was taken over; delete the policy to go back to it"
        )
    return found[0]


def _caveats(revisions: Revisions, record: Record, restored: Spec) -> Iterator[str]:
    revision, latest, module = record.revision, revisions.history.records[-1].revision, restored.kernel_module
    if failure := record.failure:
        yield f"revision {record.number} has failed before: {failure.reason}: {failure.message}"
    if held_back := revisions.history.why_held_back(record):
        yield f"revision {record.number} has lost nodes: {held_back.message}"
    if not knows_its_operands(record) and restored.resource_registration:
        yield f"revision {record.number} does not record its operands, so they stay as they are"
    if revision.operands.outside not in ("", latest.operands.outside):
        yield f"ConfigMap {restored.xpu.config_map_override} is not put back, and may have had other content"
    for name in (name for name, copy in revisions.edited_config_maps(record).items() if not copy):
        yield f"ConfigMap {name} is not put back, since revision {record.number} has no copy of it"
    if latest.has_driver and not restored.has_driver:
        yield f"revision {record.number} has no kernelModule, so the nodes go back to the in-tree driver"
    if module and module.manual:
        yield f"with no upgradePolicy, a node moves only once its version label is {module.version}"
    elif restored.upgrade.paused:
        yield "the rollout is paused, and stays so"


def _others_that_follow(client: Client, name: str, config_maps: Collection[str]) -> Iterator[str]:
    for other in map(trim_policy, client.items(kinds.POLICY.path()) if config_maps else ()):
        named = {each for operand in other.spec.operands for each in names_in(operand.template or {})}
        for shared in sorted(named.intersection(config_maps)) if other.name != name else ():
            yield f"policy {other.name} also names ConfigMap {shared}, so its nodes change too"


def _the_wait(name: str, revision: object, restored: Spec) -> Iterator[str]:
    window = opening(restored.upgrade.windows, now())
    if not window.is_open:
        when = window.fault.message if window.fault else f"the next opens at {format_time(window.until)}."
        yield f"any node that is to change waits for a window: {when}"
        yield f"to start now: kmod-operator undo {name} --to-revision {revision} --now"


def _refuse_to_undo_an_undo(revisions: Revisions, record: Record) -> None:
    """One who repeats the command with --now means to hurry the way back, and not to reverse it."""
    policy, current = revisions.policy, revisions.current
    if current and current.fate.good and condition(policy, "Reconciling").get("reason") == AWAITING_WINDOW:
        raise BadInput(
            f"the nodes are on their way back to revision {current.number}; add --to-revision {current.number} to "
            f"hurry that, or --to-revision {record.number} to reverse it"
        )


def _put_back(client: Client, revisions: Revisions, name: str, copy: Json) -> None:
    """Gives the admin's ConfigMap the data of that copy, and leaves its metadata."""
    namespace, content = revisions.snapshot.settings.namespace, content_of(copy)
    if present := revisions.snapshot.get(kinds.CONFIG_MAP, name):
        client.patch(kinds.CONFIG_MAP.path(namespace, name), merge_patch(content_of(present), content))
    else:
        client.request("POST", kinds.CONFIG_MAP.path(namespace), manifest(kinds.CONFIG_MAP, name, namespace, **content))


def _validated(spec: Json, record: Record) -> Spec:
    try:
        return Spec.model_validate(spec)
    except ValidationError as error:
        faults = "; ".join(describe_errors(error))
        raise BadInput(f"the policy would not be valid with revision {record.number}: {faults}") from None


@click.command()
@click.argument("name", metavar="POLICY", callback=options.valid_name)
@click.option("--to-revision", "asked", metavar="R", help="A number or a hash, as history lists them.")
@click.option("--dry-run", is_flag=True, help="Only print the patch, for kubectl patch --type merge.")
@click.option("--now", "is_urgent", is_flag=True, help="Wait for no maintenance window. The budget still holds.")
@options.namespace
@options.kubeconfig
@options.context
@options.output
def undo(
    name: str,
    asked: str | None,
    dry_run: bool,
    is_urgent: bool,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
    output: str | None,
) -> None:
    """Put an earlier revision's driver, loader and operand settings back in the spec, and their data in its ConfigMaps.

    By default that is the last good one after a failure, and otherwise the newest earlier one that has not failed.
    """
    client = options.connect(kubeconfig, context)
    revisions, _ = read_revisions(client, name, namespace)
    options.refuse_if_deleting(revisions.policy)
    record = choose(revisions, asked)
    if is_urgent and asked is None:
        _refuse_to_undo_an_undo(revisions, record)
    spec = revisions.spec_with(record)
    restored, number = _validated(spec, record), revisions.history.number_as_latest(record.revision)
    copies = {each: copy for each, copy in revisions.edited_config_maps(record).items() if copy}
    # The operator may make a revision after each ConfigMap that is written, so then only the name is certain.
    by_name = record.revision.name if copies else ""
    wait = () if is_urgent or dry_run else _the_wait(name, by_name or number, restored)
    for caveat in (*_caveats(revisions, record, restored), *_others_that_follow(client, name, copies), *wait):
        click.echo(f"note: {caveat}", err=True)
    urgency = {labels.URGENT: revisions.policy.urgency(number + len(copies), by_name)}
    patch: Json = {"spec": merge_patch(revisions.spec, spec)}
    patch |= {"metadata": {"annotations": urgency}} if is_urgent else {}
    for each, copy in copies.items():
        if dry_run:
            click.echo(f"note: ConfigMap {each} would get the data of {copy['metadata']['name']}", err=True)
        else:
            _put_back(client, revisions, each, copy)
    if any(patch.values()) and not dry_run:
        client.patch(kinds.POLICY.path(name=name), patch)
    if dry_run or output:
        options.print_data(patch, output or "json")
    elif patch["spec"] or copies:
        undone = changes(revisions.current, record) if revisions.current else []
        click.echo(
            "\n  ".join([f"{name}: revision {record.number} is back in the spec", *map(describe_change, undone)])
        )
    else:
        click.echo(
            f"{name}: the spec already has revision {record.number}" + ", which now waits for no window" * is_urgent
        )
    if not dry_run:
        liveness.warn_of_a_request(client, revisions.snapshot.settings.namespace)
