"""Modules that select on each other's ready labels, as policies that depend on each other."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from api import labels
from controller.loaders.kmm.conversion.source import Source

# KMM 1's has no namespace. A Module's name may have dots, and a namespace may not.
_READY_LABEL = re.compile(
    re.escape(labels.KMM_PREFIX)
    + r"(?:(?P<namespace>[^.]+)\.)?(?P<name>.+?)\.(?P<state>ready|version\.ready|device-plugin-ready|dra-ready)"
)


class Link(NamedTuple):
    """A ready label in a selector."""

    label: str
    state: str
    # None if its Module is not in the file.
    lower: Source | None


class Placement(NamedTuple):
    selector: dict[str, str]
    depends_on: list[str]


def _links(source: Source, by_name: dict[str, list[Source]]) -> list[Link]:
    links = []
    for found in filter(None, map(_READY_LABEL.fullmatch, source.spec.get("selector") or {})):
        namespace, named = found["namespace"] or source.namespace, by_name.get(found["name"], [])
        candidates = [each for each in named if each.namespace == namespace]
        candidates += [each for each in named if not each.namespace]
        links.append(Link(found[0], found["state"], next(iter(candidates), None)))
    return links


def _narrow(source: Source, selector: dict[str, str], lower: Source, lower_selector: dict[str, str]) -> None:
    """Puts the lower Module's selector in place of its ready label, which only its own nodes ever had."""
    for key, value in lower_selector.items():
        if selector.setdefault(key, value) != value:
            raise source.refusal(f"it selects no node: {lower.name}, which it waits for, has another value for {key}")


def _place(source: Source, links: list[Link], placed: dict[Source, Placement]) -> Placement:
    selector, depends_on = {**(source.spec.get("selector") or {})}, []
    for label, state, lower in links:
        if lower is None:
            source.say(
                f"{label} stays in nodeSelector, since its Module is not in the file; nodes leave this policy when "
                "that Module goes, so import the two together to get dependsOn"
            )
            continue
        del selector[label]
        _narrow(source, selector, lower, placed[lower].selector)
        policy = lower.names.policy
        if not lower.container:
            source.lose(f"{label} in spec.selector", f"it has the nodes of {policy}, and does not wait for its plugin")
        elif not source.container:
            selector[lower.names.ready] = "true"
            source.lose(
                f"{label} in spec.selector",
                f"dependsOn needs a driver, so it selects on {lower.names.ready}; "
                f"move its operands into policy {policy}, to have them stopped before that driver changes",
            )
        else:
            depends_on.append(policy)
            source.say(f"{label} became dependsOn: [{policy}], with that policy's nodeSelector")
            if state != "ready":
                source.lose(f"{label} in spec.selector", "dependsOn waits for the driver alone, of any version")
    return Placement(selector, list(dict.fromkeys(depends_on)))


def place(sources: list[Source]) -> dict[Source, Placement]:
    by_name, links = defaultdict(list), {}
    for source in sources:
        by_name[source.name].append(source)
    for source in sources:
        with source.reading():
            links[source] = _links(source, by_name)
    beneath = {source: [link.lower for link in links[source] if link.lower] for source in sources}
    try:
        lowest_first = list(TopologicalSorter(beneath).static_order())
    except CycleError as error:
        cycle: list[Source] = error.args[1]
        raise cycle[0].refusal(f"ready labels form a cycle: {', '.join(each.name for each in cycle)}") from None
    placed: dict[Source, Placement] = {}
    for source in lowest_first:
        with source.reading():
            placed[source] = _place(source, links[source], placed)
    return placed
