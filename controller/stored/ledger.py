"""What a rollout remembers of its nodes, since a Node can be deleted and take its state with it."""

from typing import NamedTuple

from api import Json


class Entry(NamedTuple):
    """A node whose change has disrupted it."""

    node: str
    # The key of the driver that it was to run.
    key: str
    # What a failure of it would be blamed on; empty for a node that is only leaving.
    culprits: tuple[str, ...]
    is_canary: bool
    # It had no driver before, and there is no revision to go back to for it.
    is_first_install: bool
    # Set once it has failed.
    reason: str = ""
    message: str = ""


class Ledger(NamedTuple):
    # Whether the nodes are going forward, back, or out of the policy.
    direction: str = ""
    # Each of these three is by the node's UID.
    changing: dict[str, Entry] = {}  # noqa: RUF012 (never changed)
    failed: dict[str, Entry] = {}  # noqa: RUF012 (never changed)
    changed: frozenset[str] = frozenset()
    # The keys of the drivers that have served through a soak.
    proven: frozenset[str] = frozenset()


def encode(ledger: Ledger) -> Json:
    values = {
        "direction": ledger.direction,
        "changing": {uid: list(entry) for uid, entry in sorted(ledger.changing.items())},
        "failed": {uid: list(entry) for uid, entry in ledger.failed.items()},
        "changed": " ".join(sorted(ledger.changed)),
        "proven": sorted(ledger.proven),
    }
    return {key: value for key, value in values.items() if value}


def _entries(stored: Json) -> dict[str, Entry]:
    return {uid: Entry(node, key, tuple(culprits), *rest) for uid, (node, key, culprits, *rest) in stored.items()}


def decode(stored: Json) -> Ledger:
    return Ledger(
        direction=stored.get("direction", ""),
        changing=_entries(stored.get("changing", {})),
        failed=_entries(stored.get("failed", {})),
        changed=frozenset(stored.get("changed", "").split()),
        proven=frozenset(stored.get("proven", ())),
    )
