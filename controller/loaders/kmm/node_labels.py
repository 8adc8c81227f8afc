"""The two node labels that steer KMM: ours, on which the Module selects, and KMM's version label."""

from dataclasses import replace

from api import labels
from controller.drivers.desired_revision import DesiredRevision
from controller.loaders.kmm.reading import KMM
from controller.node.labels import NodeLabels, driver_is_assigned
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode
from controller.stored.phases import Restoring, Unloading
from controller.stored.state import NodeState


def node_labels(names: labels.Names, state: NodeState, before: NodeState) -> NodeLabels:
    driver = state.driver
    keeps_loaded = driver.loader == KMM and driver_is_assigned(state)
    wanted: NodeLabels = {names.kmm: "true" if keeps_loaded or state.staged else None}
    if driver.manual:
        return wanted
    if driver.loader == KMM or (before.driver.loader == KMM and not before.driver.manual):
        wanted[names.kmm_version] = driver.version if keeps_loaded else None
    if isinstance(state.phase, Restoring):
        wanted |= dict.fromkeys(_left_behind(names))
    return wanted


def _left_behind(names: labels.Names) -> list[str]:
    """KMM's own labels. Where it was uninstalled they linger, and would keep a later KMM from loading."""
    module = f"{names.namespace}.{names.module}"
    return [
        *(f"{labels.KMM_PREFIX}{module}.{suffix}" for suffix in ("ready", "version.ready")),
        *(f"beta.{labels.KMM_PREFIX}version-{role}.{module}" for role in ("schedule-pod", "device-plugin")),
        names.kmm_worker_version,
    ]


def checks_images(revision: DesiredRevision) -> bool:
    """Whether KMM can be shown the revision's images without loading them."""
    return revision.revision.loader == KMM and not revision.revision.manual and not revision.all_at_once


def stage(names: labels.Names, nodes: list[ManagedNode], revision: DesiredRevision) -> list[ManagedNode]:
    """KMM checks only the images of nodes that its Module selects, so a node is selected ahead of its turn."""
    checking = checks_images(revision)

    def staged(managed: ManagedNode) -> ManagedNode:
        state = managed.state
        is_next = checking and revision.loader_available and (state.holds_budget or managed.needs(Permit.START))
        if not is_next and not state.staged:
            return managed
        wanted = checking and managed.desired.new_driver is not None and _selecting_loads_nothing(names, managed)
        if wanted == state.staged:
            return managed
        # The check's time runs from here.
        since = managed.facts.now if wanted and state.at_rest else state.since
        return replace(managed, state=state._replace(staged=wanted, since=since))

    return [staged(managed) if checking or managed.state.staged else managed for managed in nodes]


def _selecting_loads_nothing(names: labels.Names, managed: ManagedNode) -> bool:
    state = managed.state
    if state.driver.loader != KMM:
        return names.kmm_version not in managed.node.labels
    # With an admin's version label, being selected would keep it loaded.
    return isinstance(state.phase, Unloading) and (not state.driver.manual or managed.facts.observation.released)
