"""What nodes offer to pods, by the name of the resource or DRA driver, whoever's plugin it is."""

from collections.abc import Mapping
from functools import cached_property, lru_cache

from kubernetes.utils.quantity import parse_quantity

from controller.drivers.proposal import RevisionDecision
from controller.objects.context import PlanContext
from controller.operands.intel import gpus
from controller.operands.node_pods import named_by
from controller.operands.own.operand import may_run_on
from controller.operands.registry import Operands
from controller.operands.slices import devices_in_slices
from controller.snapshot.node import Node
from controller.stored.lineup import Entry, mode_of, own_of
from controller.stored.state import Offered


@lru_cache(maxsize=256)
def _extended_resources(allocatable: tuple[tuple[str, str], ...], left_out: frozenset[str]) -> Mapping[str, int]:
    """The kubelet leaves unhealthy devices out of allocatable, and writes a thousand as 1k."""
    counts: dict[str, int] = {}
    for resource, amount in allocatable:
        name = gpus.counted_as(resource) if "/" in resource and resource not in left_out else ""
        if name and (count := int(parse_quantity(amount))):
            counts[name] = counts.get(name, 0) + count
    return counts


class Offers:
    def __init__(self, context: PlanContext, operands: Operands, decision: RevisionDecision) -> None:
        self._context, self._plugins, self._entries = context, operands.plugins, operands.entries
        self._decision, spec = decision, context.policy.spec
        # Those are virt-handler's to offer, and follow the virtualization settings.
        entries = (each.spec.virtualization for each in context.snapshot.policies.values())
        self._left_out = frozenset(entry.resource_name for each in entries if each for entry in each.passthrough)
        named = (name for each in spec.operands if not each.template for name in (*each.resources, each.dra_driver))
        self._gpus = frozenset(gpus.NAMES if gpus.is_for_gpus(spec) else ())
        self._named = {gpus.counted_as(name) for name in (*decision.desired.upgrade.resources, *named) if name}

    @cached_property
    def _sliced(self) -> dict[str, dict[str, int]]:
        return devices_in_slices(self._context.snapshot)

    def on_offer(self, node: Node) -> Mapping[str, int]:
        resources = _extended_resources(node.allocatable, self._left_out)
        return {**resources, **sliced} if (sliced := self._sliced.get(node.name)) else resources

    def _entries_of(self, operands: str) -> list[Entry]:
        return list(self._entries.get(own_of(operands), {}).values())

    def names(self, node: Node, operands: str) -> frozenset[str]:
        plugin = self._plugins.get(mode_of(operands))
        placed = (each for each in self._entries_of(operands) if may_run_on(each, self._context.names, node))
        names = (*(plugin.offers if plugin else ()), *(name for entry in placed for name in entry.offers))
        return frozenset(gpus.counted_as(name) or name for name in names)

    def of_anyone(self, node: Node, operands: str) -> Offered:
        """What the plugin of the other mode has left behind is no offer."""
        stale = set(gpus.NAMES) - self.names(node, operands) if mode_of(operands) else ()
        return tuple((name, count) for name, count in self.on_offer(node).items() if name not in stale)

    def of_the_policy(self, node: Node, operands: str) -> Offered:
        names = self._named.union(
            self.names(node, operands) if operands else (), () if mode_of(operands) else self._gpus
        )
        on_offer = self.on_offer(node) if names else {}
        return tuple((name, on_offer.get(name, 0)) for name in sorted(names))

    def is_named(self, name: str) -> bool:
        offered = (entry.offers for entries in self._entries.values() for entry in entries.values())
        named = (named_by(policy.spec) for policy in self._context.snapshot.policies.values())
        return any(name in names for names in (gpus.NAMES, *offered, *named))

    def expected_of(self, names: frozenset[str], since_config: str) -> frozenset[str]:
        revision, records = self._decision.desired, self._decision.history.records
        kept = (each.revision.operands for each in records if each.revision.operands.config == since_config)
        earlier = next(filter(None, kept), None) or (revision.last_good and revision.last_good.revision.operands)
        settings = revision.revision.operands
        plugin = self._plugins.get(settings.mode)
        if not plugin or not earlier or plugin.device_filter(settings) == plugin.device_filter(earlier):
            return names
        return names.difference(plugin.offers)

    def leaves_one_out(self, node: Node, operands: str) -> bool:
        return not all(may_run_on(each, self._context.names, node) for each in self._entries_of(operands))
