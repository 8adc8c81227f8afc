"""The operands with role: Driver. Each has a DaemonSet for each driver that it is part of, and so for each kernel."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from api import Json, kinds, labels
from controller.drivers.resolve import Driver
from controller.objects.context import PlanContext
from controller.objects.effects import Child
from controller.operands.own import daemon_sets
from controller.operands.own.operand import may_run_on
from controller.snapshot.node import Node
from controller.snapshot.pod import DRIVER_OPERAND, Pod
from controller.snapshot.problem import Problem
from controller.stored.lineup import Entry, description


class Placed(NamedTuple):
    """A Driver operand that is to run on a node."""

    name: str
    # None if it has none there, or only one that is ending.
    pod: Pod | None
    # Why its DaemonSet makes none.
    refusal: Problem | None


def daemon_set(context: PlanContext, entry: Entry, digest: str) -> Json:
    """The pull secret is no part of a driver, so it is the policy's present one."""
    secret = context.policy.spec.pull_secret
    return daemon_sets.build(
        context, entry, digest, {context.names.driver_operands: digest}, secret.dump() if secret else None, None
    )


class DriverOperands:
    def __init__(self, context: PlanContext) -> None:
        self._context, self._names = context, context.names
        self.pods = context.snapshot.pods_by_node(DRIVER_OPERAND, context.names.id)

    @cached_property
    def live(self) -> dict[str, list[tuple[Json, Entry]]]:
        """Their DaemonSets, by the driver's digest. These outlast a revision that is lost."""
        found: dict[str, list[tuple[Json, Entry]]] = {}
        for obj in self._context.snapshot.objects.get(kinds.DAEMON_SET, {}).values():
            selector = obj["spec"].get("selector", {}).get("matchLabels", {})
            is_ours = selector.get(labels.POLICY) == self._names.id and labels.DRIVER in selector
            if is_ours and (described := description(obj)):
                found.setdefault(selector[labels.DRIVER], []).append((obj, described[1]))
        return found

    def entries(self, digest: str, driver: Driver | None) -> list[Entry]:
        """`driver` is None if its settings are lost."""
        return list(driver.operands) if driver else [entry for _, entry in self.live.get(digest, ())]

    def on(self, node: Node, digest: str, entries: Iterable[Entry]) -> list[Placed]:
        pods = {pod.daemon_set: pod for pod in self.pods.get(node.name, ()) if not pod.terminating}
        placed = (each.name for each in entries if may_run_on(each, self._names, node))
        names = {name: daemon_sets.name_of(self._names, name, digest) for name in placed}
        return [Placed(name, pods.get(made), self._context.snapshot.why_no_pod(made)) for name, made in names.items()]

    def lacks_its_pull_secret(self, pod: Pod) -> bool:
        """Whether it cannot pull its image, and its successor would have a secret that it has not."""
        live = self._context.snapshot.get(kinds.DAEMON_SET, pod.daemon_set)
        if not live or not pod.waiting or pod.waiting.reason != "ImagePullFailed":
            return False
        secrets = live["spec"]["template"]["spec"].get("imagePullSecrets", ())
        return any(each.get("name") not in pod.pull_secrets for each in secrets)

    def objects(self, drivers: Mapping[str, Driver | None], *, outlive_policy: bool = False) -> Iterator[Child]:
        """For those drivers, by digest."""
        for digest, driver in sorted(drivers.items()):
            made = [(daemon_set(self._context, each, digest), each) for each in driver.operands] if driver else []
            for obj, entry in made if driver else self.live.get(digest, ()):
                children = daemon_sets.with_its_needs(self._context, Child(obj, frozen=not driver), entry)
                yield from (replace(child, outlives_policy=outlive_policy) for child in children)
