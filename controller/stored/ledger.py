"""What a rollout remembers of its nodes, since a Node can be deleted and take its state with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from api import Json

_DETAILED_ENTRIES = 40


class Entry(NamedTuple):
    """A node whose change has disrupted it."""

    # Its name, which like the message is not kept for every node of a large rollout.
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


def _encode_entries(entries: Iterable[tuple[str, Entry]]) -> list[list[object]]:
    """Each entry with the UIDs that share it. An annotation holds 256 KiB, so only the first few keep their details."""
    uids: dict[Entry, list[str]] = {}
    for uid, entry in entries:
        if len(uids) >= _DETAILED_ENTRIES or not entry.node:
            entry = entry._replace(node="", message="")
        uids.setdefault(entry, []).append(uid)
    return [[" ".join(sharing), *entry] for entry, sharing in uids.items()]


def _decode_entries(stored: list[list[Any]]) -> dict[str, Entry]:
    return {
        uid: Entry(node, key, tuple(culprits), *rest)
        for uids, node, key, culprits, *rest in stored
        for uid in uids.split()
    }


def encode(ledger: Ledger) -> Json:
    values = {
        "direction": ledger.direction,
        "changing": _encode_entries(sorted(ledger.changing.items())),
        "failed": _encode_entries(ledger.failed.items()),
        "changed": " ".join(sorted(ledger.changed)),
        "proven": sorted(ledger.proven),
    }
    return {key: value for key, value in values.items() if value}


def decode(stored: Json) -> Ledger:
    return Ledger(
        direction=stored.get("direction", ""),
        changing=_decode_entries(stored.get("changing", [])),
        failed=_decode_entries(stored.get("failed", [])),
        changed=frozenset(stored.get("changed", "").split()),
        proven=frozenset(stored.get("proven", ())),
    )
