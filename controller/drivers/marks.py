"""The node labels that follow from a state. The loaders and the operands are steered by these alone."""

from api import labels
from controller.snapshot.node import Node
from controller.snapshot.state import DAEMON_SET, DRAINING, KMM, RESTORING, STEADY, UNLOADING, State


def labels_for(state: State, before: State, names: labels.Names) -> dict[str, str | None]:
    """None for a label that must be absent."""
    on_kmm = state.loader == KMM and state.phase not in (UNLOADING, RESTORING)
    attached = state.loader == DAEMON_SET and not state.detached and state.phase != UNLOADING
    wanted = {
        names.ready: "true" if state.ready else None,
        names.load: state.driver if attached else None,
        names.kmm: "true" if on_kmm or state.staged else None,
        names.plugin: state.plugin or None,
        names.monitor: (state.plugin or None) if state.phase in (STEADY, DRAINING) else None,
    }
    if not state.manual and (state.loader == KMM or (before.loader == KMM and not before.manual)):
        wanted[names.kmm_version] = state.version if on_kmm else None
    if state.phase == RESTORING:
        # Where KMM was uninstalled these linger, and would keep a later KMM from loading.
        module = f"{names.namespace}.{names.module}"
        stale = [f"{labels.KMM_PREFIX}{module}.{suffix}" for suffix in ("ready", "version.ready")]
        stale += [f"beta.{labels.KMM_PREFIX}version-{role}.{module}" for role in ("schedule-pod", "device-plugin")]
        wanted |= dict.fromkeys([] if state.manual else [*stale, names.kmm_worker_version])
    return wanted


def label_changes(node: Node, wanted: dict[str, str | None]) -> dict[str, str | None]:
    return {key: value for key, value in wanted.items() if node.labels.get(key) != value}
