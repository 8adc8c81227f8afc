"""Whether a policy has a Module, and what may safely be written to it."""

from collections.abc import Iterator
from functools import partial

from api import Json, kinds
from controller.loaders.interface import Fleet
from controller.loaders.kmm import module, plugin
from controller.loaders.kmm.as_running import worded_as_running
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.reading import KMM
from controller.loaders.kmm.spelling import lacks_a_spelling
from controller.objects.accounts import loader_account_objects
from controller.objects.effects import Child, Effect, Error
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem
from controller.stored.phases import Restoring, Unloading

# KMM watches Nodes and Modules apart, and would unload a node whose label it saw later than our selector.
KMM_CACHE_SECONDS = 3


def plan_module(kmm: LiveKMM, fleet: Fleet) -> Iterator[Effect]:
    context, names = kmm.context, kmm.context.names
    if kmm.name_is_taken:
        return
    if fleet.decision.desired.keep_drivers and "moduleLoader" in kmm.spec:
        yield from _leave_behind(kmm, fleet.nodes)
        return
    holders = [managed for managed in fleet.nodes if managed.state.driver.loader == KMM and _may_be_loaded(managed)]
    if _was_deleted_under_nodes(kmm, fleet.nodes, holders) and not context.policy.deleting:
        message = f"Module {names.module} was deleted, so KMM unloads every node. It is made again once it is gone."
        yield Error(Problem("ModuleRemoved", message))
    if kmm.is_being_deleted or not kmm.served or (context.policy.deleting and not kmm.module):
        return

    loader = _loader_section(kmm, fleet, holders)
    sections = {**({"moduleLoader": loader} if loader else {}), **plugin.sections(kmm, fleet, loader)}
    # Even an empty Module shows whether KMM works.
    if not sections and not plugin.is_asked_for(kmm, fleet.decision.desired.revision.operands.mode):
        return
    if loader and kmm.container and bool(kmm.version) != bool(loader["container"].get("version")):
        # KMM's webhook refuses that edit, so the Module is deleted once it is empty, and made again.
        if holders:
            yield Child(kmm.module, frozen=True)
    elif kmm.module and _awaits_labels(kmm, fleet, holders):
        yield Child(kmm.module, frozen=True)
    else:
        yield Child(module.module(context, sections))


def _awaits_labels(kmm: LiveKMM, fleet: Fleet, holders: list[ManagedNode]) -> bool:
    """Whether the Module must keep its selector for now.

    Ours would take the driver, or the plugin, from nodes on which KMM has not seen our label yet.
    """
    names, selector = kmm.context.names, kmm.spec.get("selector", {})
    selects_by_run_label_alone = names.plugin in selector and names.delegated not in selector
    if selects_by_run_label_alone and fleet.operands.awaits_delegated_labels:
        return True
    if any(names.state not in managed.node.states for managed in holders):
        return True
    if not holders or selector == {names.kmm: "true"}:
        return False
    return not kmm.context.clock.passed(max(managed.found.since for managed in holders) + KMM_CACHE_SECONDS)


def _may_be_loaded(managed: ManagedNode) -> bool:
    """Whether KMM may still have the driver on the node, so that the Module must stay."""
    phase = managed.state.phase
    if isinstance(phase, Restoring):
        return False
    # What was observed speaks of the phase in which the pass found the node.
    is_unloading = isinstance(phase, Unloading) and isinstance(managed.found.phase, Unloading)
    return not (is_unloading and managed.facts.observation.released)


def _was_deleted_under_nodes(kmm: LiveKMM, nodes: list[ManagedNode], holders: list[ManagedNode]) -> bool:
    if kmm.module:
        return kmm.is_being_deleted and bool(holders)
    # KMM can finish a deletion between two passes, and then only the nodes' stored states tell of it.
    return kmm.served and any(each.found.driver.loader == KMM and each.found.driver.loaded for each in nodes)


def _loader_section(kmm: LiveKMM, fleet: Fleet, holders: list[ManagedNode]) -> Json:
    """The Module's moduleLoader. Empty if it is to have none."""
    decision, policy = fleet.decision, kmm.context.policy
    as_it_is: Json = kmm.spec.get("moduleLoader", {})
    revision, version = decision.desired.revision, decision.desired.version
    if revision.loader != KMM:
        if holders or any(managed.state.delegated for managed in fleet.nodes):
            return as_it_is
        if policy.deleting or not policy.spec.kernel_module or policy.spec.kernel_module.loader not in ("Auto", KMM):
            return {}
        if policy.spec.settings_beyond_kmm:
            return {}
        # With no node on it, the Module only shows whether KMM works.
        revision = revision if revision.spec and not revision.is_beyond_kmm else decision.wanted
        version = revision.version
    if kmm.is_unversioned and holders and (decision.desired.all_at_once or decision.stalled):
        return as_it_is
    if decision.stalled and not decision.desired.loader_available and as_it_is:
        return as_it_is
    assert revision.spec is not None
    uncovered = {}
    for managed in holders:
        assigned, kernel = managed.state.driver, managed.node.kernel
        if not revision.driver(kernel) and kernel == assigned.kernel:
            held = decision.history.driver_of(assigned)
            uncovered[kernel] = held.image if held else revision.spec.image or revision.spec.mappings[0].container_image
    section = module.module_loader(kmm.context, revision.spec, version, list(uncovered.items()))
    spelled = kmm.context.snapshot.memo.get("spelled", (section,), partial(module.with_every_spelling, section))
    section = section if spelled != section and _runs_with_one_spelling(kmm, version) else spelled
    inputs = section, revision, frozenset(kmm.running(version))
    return kmm.context.snapshot.memo.get("worded", inputs, partial(worded_as_running, *inputs))


def _runs_with_one_spelling(kmm: LiveKMM, version: str) -> bool:
    """Whether the version lists a module to remove in only one spelling.

    An earlier release or another operator wrote it so, and KMM would reload that version's nodes for a correction.
    """
    lists = {entry.remove for entry in kmm.entries() if entry.version == version}
    in_module = module.removal_lists(kmm.container) if kmm.version == version else []
    return any(map(lacks_a_spelling, (*lists, *in_module)))


def _leave_behind(kmm: LiveKMM, nodes: list[ManagedNode]) -> list[Effect]:
    """Keeps the Module, with no owner, and the account that its worker pods run as.

    Its plugin goes from every node at once, and so only when the last has been drained of the pods that need it.
    """
    context, names = kmm.context, kmm.context.names
    if not any(names.kmm in managed.node.labels for managed in nodes):
        return []
    is_needed = any(managed.found.delegated and managed.found.operands for managed in nodes)
    spec = {key: value for key, value in kmm.spec.items() if is_needed or key not in plugin.SECTION_OF_MODE.values()}
    kept = [context.make(kinds.MODULE, names.module, spec=spec), *loader_account_objects(context)]
    return [Child(obj, outlives_policy=True) for obj in kept]
