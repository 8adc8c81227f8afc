"""The label and annotation changes that carry a policy's planned states to its nodes."""

from api import labels
from controller.drivers.consumers import is_changing_gpu_driver
from controller.drivers.marks import label_changes, labels_for
from controller.drivers.member import Member
from controller.snapshot.node import Node, NodeEdit
from controller.snapshot.state import EMPTY, State


def _drifted(node: Node, stored: State, changes: dict[str, str | None], names: labels.Names) -> tuple[str, ...]:
    """Of the labels that are to change, those that the stored state already asked for."""
    ours = (names.ready, names.load, names.kmm, names.kmm_version, names.plugin)
    wrong = {} if stored == EMPTY else label_changes(node, labels_for(stored, stored, names))
    return tuple(key for key in ours if key in changes and key in wrong and changes[key] == wrong[key])


def node_edits(
    names: labels.Names,
    members: list[Member],
    passthrough: dict[str, str | None],
    rivals: set[str],
    *,
    keep_drivers: bool,
) -> dict[str, NodeEdit]:
    """`rivals` is the other policies' state annotations."""
    edits = {}
    # Most nodes differ only in fields that no label shows.
    by_state: dict[object, dict[str, str | None]] = {}
    for member in members:
        node, state = member.node, member.state
        stored = node.states.get(names.state, EMPTY)
        before = stored or EMPTY
        key = state[:6], state.ready, state.phase, state.detached, state.staged, state.plugin, before[:6]
        wanted = by_state.get(key) or by_state.setdefault(key, labels_for(state, before, names))
        if rivals and any(is_changing_gpu_driver(node.states.get(rival) or EMPTY) for rival in rivals):
            wanted = wanted | {names.monitor: None}
        if node.name in passthrough:
            wanted = wanted | {names.passthrough: passthrough[node.name]}
        changes = label_changes(node, wanted)
        if keep_drivers and state == EMPTY:
            changes = {label: value for label, value in changes.items() if label not in (names.kmm, names.kmm_version)}
        if changes or state != stored:
            edits[node.name] = edit = NodeEdit(changes, drifted=_drifted(node, before, changes, names))
            if state != stored:
                edit.annotations[names.state] = None if state == EMPTY else state.encode()
    return edits
