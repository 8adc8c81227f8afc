"""What a request asks for, by the kernel's names. One from an earlier release lacks the later keys."""

from controller.agent.kernel import Json, canonical


def from_host(request: Json) -> bool:
    return request.get("source") == "Host"


def further(request: Json) -> dict[str, list[str]]:
    """The entries of `modules`, each with its parameters."""
    return {canonical(each["name"]): each["parameters"] for each in request.get("modules", ())}


def modules(request: Json) -> dict[str, list[str]]:
    """All that it names, in loading order, each with its parameters."""
    chain: dict[str, list[str]] = {canonical(name): [] for name in reversed(request["order"][1:])}
    return chain | further(request) | {canonical(request["module"]): request["parameters"]}


def blacklist(request: Json) -> list[str]:
    return [canonical(name) for name in request.get("blacklist", ())]


def out_of_the_way(request: Json) -> list[str]:
    """The host's modules that are to be unloaded first."""
    return list(dict.fromkeys([*map(canonical, request["remove"]), *blacklist(request)]))


def beneath(request: Json) -> list[str]:
    """The main modules of the drivers that this one depends on."""
    return [canonical(name) for name in request.get("beneath", ())]
