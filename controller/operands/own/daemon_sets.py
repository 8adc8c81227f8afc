"""The DaemonSet of one of spec.operands, and what its pods need beside them."""

from collections.abc import Iterator

from api import Json, kinds, labels
from controller.objects.accounts import account_objects
from controller.objects.context import PlanContext, memoized
from controller.objects.effects import Child
from controller.operands.own import config_maps, template
from controller.stored.lineup import Entry, describe

# With the longest policy name, this leaves room for the hash in the names of the DaemonSet's revisions.
_NAME_LENGTH = 30


def name_of(names: labels.Names, operand: str, mark: str) -> str:
    """`mark` tells the operand's versions apart."""
    return names.child(f"{operand[:_NAME_LENGTH].rstrip('-')}-{labels.short_hash(f'{mark}/{operand}')}")


def default_account(names: labels.Names) -> str:
    return names.child("operands")


def names_an_account(pod_template: Json) -> bool:
    pod = pod_template.get("spec")
    return isinstance(pod, dict) and bool(pod.get("serviceAccountName") or pod.get("serviceAccount"))


@memoized
def build(
    context: PlanContext, entry: Entry, mark: str, run_label: Json, pull_secret: Json | None, lineups: list[str] | None
) -> Json:
    """With no `lineups` it is for a Driver operand, and `mark` is its driver's digest."""
    names, is_driver = context.names, lineups is None
    selector = context.pod_labels(template.COMPONENT, mark if is_driver else "")
    selector |= {labels.OPERAND: entry.name, labels.OPERANDS: mark}
    # Only what a node's devices depend on is worth ending other pods for.
    defaults: Json = {"priorityClassName": "system-node-critical"} if entry.offers or is_driver else {}
    if not names_an_account(entry.template):
        defaults |= {"serviceAccountName": default_account(names), "automountServiceAccountToken": False}
    pod = template.confined(
        config_maps.with_copies(names, entry.template, entry.config_maps),
        selector=selector,
        run_label=run_label,
        # These go before a drain has ended, or with another operand, and would take a DRA plugin from its consumers.
        not_on=(names.ready, names.own_plugins, names.own_others, names.driver_operands),
        defaults=defaults,
        pull_secret=pull_secret,
        own=mark,
    )
    spec = {"selector": {"matchLabels": selector}, "updateStrategy": {"type": "OnDelete"}, "template": pod}
    # A DRA plugin or a driver must outlast the policy's deletion, until its consumers have ended.
    is_owned = not (entry.dra_driver or is_driver)
    obj = context.make(kinds.DAEMON_SET, name_of(names, entry.name, mark), owned=is_owned, spec=spec)
    obj["metadata"]["annotations"] = describe(lineups or (), entry)
    return obj


def with_its_needs(context: PlanContext, daemon_set: Child, entry: Entry) -> Iterator[Child]:
    """After its account and its copies of ConfigMaps."""
    pod, account = daemon_set.obj["spec"]["template"].get("spec"), default_account(context.names)
    if isinstance(pod, dict) and pod.get("serviceAccountName") == account:
        objects = account_objects(context, "operands", account, privileged=True, host_network=True, host_pid=True)
        yield from map(Child, objects)
    yield from config_maps.copies(context, entry.config_maps)
    yield daemon_set
