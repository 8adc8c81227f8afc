"""A lineup names the set of operands that may run on a node: "dp", "dp+1a2b3c4d" or "+1a2b3c4d".

Before the plus is the mode, which says which of Intel's operands run. After it is the hash of the admin's own: the
entries of spec.operands that have a template, and no role.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import orjson

from api import Json, labels


def lineup(mode: str, own: str) -> str:
    return f"{mode}+{own}" if own else mode


def mode_of(operands: str) -> str:
    return operands.partition("+")[0]


def own_of(operands: str) -> str:
    return operands.partition("+")[2]


class Entry(NamedTuple):
    """An entry of spec.operands that has a template."""

    name: str
    resources: tuple[str, ...]
    dra_driver: str
    template: Json
    # By name, the hash of each ConfigMap that the template names. That is empty for one that does not exist.
    config_maps: Mapping[str, str] = {}
    # Changes with all of that, and with nothing of another operand's. Format 2 had none.
    version: str = ""

    @property
    def offers(self) -> tuple[str, ...]:
        """The resources and the DRA driver that the operand offers devices under."""
        return (*self.resources, self.dra_driver) if self.dra_driver else self.resources


def is_dra_driver(offer: str) -> bool:
    """Whether the name is a DRA driver's. Only a resource's has a slash."""
    return "/" not in offer


def decode_entry(fields: Json, config_maps: Mapping[str, str], version: str) -> Entry:
    """The entry that those fields of a spec describe."""
    offers = tuple(fields.get("resources", ())), fields.get("draDriver", "")
    return Entry(fields["name"], *offers, fields["template"], config_maps, version)


def describe(lineups: Iterable[str], entry: Entry) -> dict[str, str]:
    """Annotations that describe the entry on its DaemonSet. Nodes may run that for longer than its revision is kept."""
    fields = {"own": " ".join(lineups), "name": entry.name, "resources": entry.resources, "draDriver": entry.dra_driver}
    later = {"configMaps": entry.config_maps, "version": entry.version}
    return {labels.OPERAND: orjson.dumps(fields | {key: value for key, value in later.items() if value}).decode()}


def description(daemon_set: Json) -> tuple[list[str], Entry] | None:
    """The inverse of `describe`. None for a DaemonSet that runs none of spec.operands."""
    try:
        fields = orjson.loads(daemon_set["metadata"]["annotations"][labels.OPERAND])
        fields["template"] = daemon_set["spec"]["template"]
        return fields["own"].split(), decode_entry(fields, fields.get("configMaps", {}), fields.get("version", ""))
    except (LookupError, ValueError, TypeError, AttributeError):
        return None


def described(daemon_sets: Iterable[Json]) -> dict[str, dict[str, Entry]]:
    """The entries that those DaemonSets run, by the hash in their lineup and then by name."""
    found: dict[str, dict[str, Entry]] = {}
    for lineups, entry in filter(None, map(description, daemon_sets)):
        for own in lineups:
            found.setdefault(own, {})[entry.name] = entry
    return found
