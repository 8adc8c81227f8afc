"""Modules that are no policy's, as one policy meets them: in its way, or to be taken over."""

from collections.abc import Iterator
from functools import cached_property

from api import kinds, labels
from api.v1alpha1.kernel_module import canonical
from controller.loaders.kmm.live import is_someone_elses
from controller.loaders.kmm.modules import ANY_MODULE, Module
from controller.loaders.kmm.reading import NodeModule, NodeModules
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Note
from controller.rollout.dependencies import beneath
from controller.snapshot.node import Node
from controller.snapshot.policy import names_of
from controller.snapshot.problem import Problem

Key = tuple[str, str]


class ForeignModules:
    def __init__(self, context: PlanContext) -> None:
        self.context, snapshot = context, context.snapshot
        self._configs: dict[str, NodeModules] = snapshot.kept.get(kinds.NODE_MODULES, {})
        self.is_readable = all(snapshot.served.get(kind, False) is not None for kind in (ANY_MODULE, *kinds.KMM))

    @cached_property
    def _of_policies(self) -> set[Key]:
        snapshot, namespace = self.context.snapshot, self.context.names.namespace
        policies = (each for each in snapshot.policies.values() if not is_someone_elses(each, snapshot))
        return {(namespace, names_of(each.name, namespace).module) for each in policies}

    @cached_property
    def all(self) -> dict[Key, Module]:
        modules: dict[str, Module] = self.context.snapshot.kept.get(ANY_MODULE, {})
        return {each.key: each for _, each in sorted(modules.items()) if each.key not in self._of_policies}

    @cached_property
    def _contested(self) -> set[str]:
        """The kernel modules that the policy loads or unloads."""
        if not (spec := self.context.policy.spec.kernel_module):
            return set()
        removed = (name for mapping in spec.mappings for name in spec.removal_order(mapping))
        return set(map(canonical, (*removed, *spec.modules_loading_order, *(each.name for each in spec.modules))))

    @cached_property
    def in_the_way(self) -> list[Module]:
        return [module for module in self.all.values() if module.loads & self._contested]

    @cached_property
    def to_take_over(self) -> list[Module]:
        policy = self.context.policy
        named = (module for module in self.in_the_way if policy.takes_over(*module.key))
        return [] if policy.deleting else [module for module in named if not module.controller]

    @cached_property
    def marked(self) -> list[Module]:
        """The Modules that the policy has begun to take over, whatever its annotation says now."""
        return [module for module in self.all.values() if self.context.names.old in module.marks]

    def _is_contested(self, key: Key, found: NodeModule) -> bool:
        """Whether a Module on a node has one of the policy's kernel modules.

        The node's own record counts too, since that survives an edit to the Module, or its deletion.
        """
        if key in self._of_policies:
            return False
        if (module := self.all.get(key)) and (module in self.in_the_way or module in self.marked):
            return True
        names = (name for entry in (found.wanted, found.loaded) if entry for name in (entry.module, *entry.order))
        return not self._contested.isdisjoint(map(canonical, names))

    def on(self, node: Node) -> NodeModules:
        """What the Modules in the policy's way have loaded on the node, or have been told to load."""
        config = self._configs.get(node.name)
        if not config or config.keys() <= self._of_policies:
            return {}
        return {key: found for key, found in config.items() if self._is_contested(key, found)}

    def knows(self, node: Node) -> bool:
        return node.name in self._configs

    def conflict(self, key: Key) -> Problem:
        module, name = self.all.get(key), "/".join(key)
        what = min(module.loads & self._contested, default="") if module else ""
        message = f"KMM's Module {name} has {f'module {what}' if what else 'the same module'} on these nodes."
        if module and module.controller:
            message += f" It cannot be taken over while it has {module.controller} as its controller."
        elif module:
            message += f" To take it over, annotate the policy {labels.TAKE_OVER}={name}."
        return Problem("Conflict", message)

    def why_not_from_beneath(self, node: Node) -> Problem | None:
        """Why a Module cannot be taken over on the node: another selects on its ready label.

        KMM would unload that one as soon as the label went, with no drain.
        """
        present = self._configs.get(node.name, {})
        for lower in (module for module in self.to_take_over if module.key in present):
            above = (self.all[key] for key in present if key in self.all and lower.is_selected_on_by(self.all[key]))
            if upper := next((module for module in above if not self._is_steered_by_a_dependent(module)), None):
                message = (
                    f"KMM's Module {'/'.join(upper.key)} selects on the ready label of {'/'.join(lower.key)}, and "
                    "would be unloaded with it. Take that one over too, by a policy that dependsOn this one."
                )
                return Problem("Conflict", message)
        return None

    def _is_steered_by_a_dependent(self, module: Module) -> bool:
        policies, namespace = self.context.snapshot.policies, self.context.names.namespace
        return any(
            policy.takes_over(*module.key)
            and names_of(name, namespace).old in module.selector
            and self.context.policy.name in beneath(name, policies)
            for name, policy in policies.items()
        )

    def notes(self, changing: list[Node]) -> Iterator[Effect]:
        """Warns of a take-over with no effect, and of Modules that our taint on the `changing` nodes unloads."""
        for key, module in self.all.items():
            if module not in self.in_the_way and self.context.policy.takes_over(*key):
                message = f"{labels.TAKE_OVER} names Module {'/'.join(key)}, which loads none of the policy's modules."
                yield Note(Problem("NoEffect", message))
            is_at_risk = not module.tolerates_our_taint and module not in self.to_take_over
            if is_at_risk and any(key in self._configs.get(node.name, ()) for node in changing):
                message = (
                    f"KMM's Module {'/'.join(key)} does not tolerate the taint {labels.UPGRADING_TAINT}, "
                    "so KMM unloads it from each node that this policy changes."
                )
                yield Note(Problem("ForeignModuleUnloads", message))
