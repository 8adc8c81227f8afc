"""How long events are gathered between two passes, so that each pass serves many nodes. A new spec does not wait."""

# Spacing passes by their cost lets a dear one, as with many pods to read, serve more nodes at once.
_SECONDS_FOR_EACH_CPU_SECOND = 2
# Each pass takes a few microseconds for every node, changed or not. This keeps that to a few percent of a core.
_SECONDS_FOR_EACH_NODE = 0.0001
# Nodes that load together report in a stream, and each pass steps them all and writes a status for the few that have.
_SECONDS_FOR_EACH_LOAD, _MOST_SECONDS_FOR_LOADS = 0.005, 2
_LEAST_REST, _LONGEST_REST = 0.02, 10


def rest_after(seconds: float, cpu_seconds: float, nodes: int, loading_freely: int) -> float:
    """The rest after a pass that took so long. The time that it spent waiting for its writes counts as rest."""
    spacing = max(
        cpu_seconds * _SECONDS_FOR_EACH_CPU_SECOND,
        nodes * _SECONDS_FOR_EACH_NODE,
        min(loading_freely * _SECONDS_FOR_EACH_LOAD, _MOST_SECONDS_FOR_LOADS),
    )
    return min(max(spacing - seconds, _LEAST_REST), _LONGEST_REST)
