"""The next step for a cause, as the commands print it."""

from api.reasons import CURES


def next_step(reason: str, policy: str, node: str = "NODE") -> str | None:
    """The reason's cure, with real names in its commands. None for a reason that only reports progress."""
    if not (cure := CURES.get(reason)):
        return None
    return cure.replace(" retry`", " retry POLICY`").replace(" POLICY`", f" {policy}`").replace(" NODE`", f" {node}`")
