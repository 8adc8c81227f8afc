"""The node labels that steer KMM and our proof pod: the one that the Module selects on, the version, and the digest."""

from dataclasses import replace

from api import labels
from controller.drivers.desired_revision import DesiredRevision
from controller.loaders.kmm.proof import awaits_note
from controller.loaders.kmm.reading import KMM
from controller.node.labels import NodeLabels, driver_is_assigned
from controller.node.transitions import Permit
from controller.rollout.managed_node import ManagedNode
from controller.stored.phases import Restoring, Unloading
from controller.stored.state import NodeState


def node_labels(names: labels.Names, state: NodeState, before: NodeState) -> NodeLabels:
    driver = state.driver
    is_assigned = driver.loader == KMM and driver_is_assigned(state)
    keeps_loaded = is_assigned and not awaits_note(state)
    # With no version label, being selected only has KMM look for the image.
    is_selected = keeps_loaded or state.staged or (is_assigned and not driver.manual)
    wanted: NodeLabels = {
        names.kmm: "true" if is_selected else None,
        names.proof: driver.digest if keeps_loaded and driver.inserted and driver.digest else None,
    }
    if driver.manual:
        return wanted
    if driver.loader == KMM or (before.driver.loader == KMM and not before.driver.manual):
        wanted[names.kmm_version] = driver.version if keeps_loaded else None
    if isinstance(state.phase, Restoring):
        wanted |= dict.fromkeys(_left_behind(names))
    return wanted


def _left_behind(names: labels.Names) -> list[str]:
    """KMM's own labels for the Module. They linger if KMM is uninstalled, and would keep a later KMM from loading."""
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
    """Has the Module select one waiting node for each image check, ahead of its turn.

    KMM checks only the images of nodes that it selects.
    """
    checking = checks_images(revision)
    if not checking and not any(managed.state.staged for managed in nodes):
        return nodes
    waiting = [each for each in nodes if checking and each.desired.new_driver and _can_be_staged(names, each)]
    # Those that are staged stay so, and one more is where none that is up has been for its check.
    staged = {managed.node.name for managed in waiting if managed.state.staged}
    shown = {managed.key for managed in waiting if managed.state.staged and managed.node.up}
    for managed in sorted(waiting, key=lambda each: each.node.name) if revision.loader_available else ():
        if managed.key not in shown and managed.node.up and _is_next(managed):
            shown.add(managed.key)
            staged.add(managed.node.name)
    return [_with_staged(each) if each.state.staged != (each.node.name in staged) else each for each in nodes]


def _is_next(managed: ManagedNode) -> bool:
    return managed.state.change is not None or managed.wants is Permit.START or managed.wants is Permit.LOAD


def _with_staged(managed: ManagedNode) -> ManagedNode:
    """The node staged if it was not, and unstaged if it was. The check's time runs from when it is staged."""
    state = managed.state
    since = managed.facts.now if not state.staged and state.at_rest else state.since
    return replace(managed, state=state._replace(staged=not state.staged, since=since))


def _can_be_staged(names: labels.Names, managed: ManagedNode) -> bool:
    """Whether being selected would load nothing on the node."""
    state = managed.state
    if state.driver.loader != KMM:
        return names.kmm_version not in managed.node.labels
    if isinstance(state.phase, Restoring):
        return True
    if not isinstance(state.phase, Unloading):
        return False
    if state.driver.manual:
        # With an admin's version label, being selected would keep it loaded.
        return managed.facts.observation.released
    # KMM goes by its own copy of the version label, which outlasts ours and even a reboot.
    return names.kmm in managed.node.labels or names.kmm_worker_version not in managed.node.labels
