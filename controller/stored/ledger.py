"""What a rollout remembers of its nodes, since a Node can be deleted and take its state with it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from api import Json

LOSSES = NODE_LOST, NODE_REBOOTED, NODE_VANISHED = "NodeLost", "NodeRebooted", "NodeVanished"
IN_A_ROW = 3
_DETAILED_ENTRIES = 40
_FIELDS_OF_FORMAT_2 = 7


class Entry(NamedTuple):
    """What the ledger keeps of a node that is in a change, or has failed in one."""

    # The node's name. In a large rollout only the first few entries keep that, and their message.
    node: str
    # The key of the build that it was to run.
    key: str
    # What a failure of it would be blamed on; empty for a node that is leaving or going back.
    culprits: tuple[str, ...]
    is_canary: bool
    # It had no driver before, and there is no revision to go back to for it.
    is_first_install: bool
    # Set once it has failed.
    reason: str = ""
    message: str = ""
    # It had been given the build, and was not still on its way to it.
    was_given: bool = True
    # That build was good already.
    is_good: bool = False
    # Someone else has cordoned the node or marked it for removal, so its loss would be excused.
    is_excused: bool = False
    # It had failed on this build before, in this rollout.
    is_repeat: bool = False

    @property
    def is_loss(self) -> bool:
        """Whether the node's failure is no evidence against the build: it was lost, or was never given the build."""
        return self.reason in LOSSES or not self.was_given

    @property
    def told(self) -> str:
        """The failure as a message, with its node's name if that was kept."""
        return f"On {self.node}: {self.message}" if self.node else "A node failed during its change, or soon after it."


class Ledger(NamedTuple):
    """One rollout's record of its nodes. They are known by their UIDs, unless a field says otherwise."""

    # Whether the nodes are going forward, back, or out of the policy.
    direction: str = ""
    changing: dict[str, Entry] = {}  # noqa: RUF012 (never changed)
    # By UID and the key of the build, since a node that has crashed on one kernel may come back on another.
    failed: dict[tuple[str, str], Entry] = {}  # noqa: RUF012 (never changed)
    # Those whose change has ended, in the order in which it did.
    changed: tuple[str, ...] = ()
    # The keys of the builds that have served through a soak.
    proven: frozenset[str] = frozenset()
    # Of the changed nodes: those whose watch has not ended, and those whose loss was excused.
    watched: frozenset[str] = frozenset()
    excused: frozenset[str] = frozenset()
    # For messages: the name of the last excused node, and by UID the names of the last few that are watched.
    last_excused: str = ""
    last_names: dict[str, str] = {}  # noqa: RUF012 (never changed)
    # How many nodes the policy served when the rollout began.
    fleet: int = 0
    # The nodes of canary.nodeSelector have passed.
    group_has_passed: bool = False
    # By name, the end of the watch of each node in a row that joined or booted a new kernel, and was soon lost.
    lost_joiners: dict[str, float] = {}  # noqa: RUF012 (never changed)

    @property
    def failed_nodes(self) -> list[str]:
        return [uid for uid, _ in self.failed]

    @property
    def has_begun(self) -> bool:
        return bool(self.changing or self.changed or self.failed)

    @property
    def has_a_row_of_excuses(self) -> bool:
        """Whether three nodes that were changed one after another have each had a loss that was excused."""
        changed = self.changed if len(self.excused) >= IN_A_ROW else ()
        return any(
            is_excused and len(list(row)) >= IN_A_ROW for is_excused, row in groupby(changed, self.excused.__contains__)
        )


def _encode_entry(entry: Entry) -> list[object]:
    """The entry as a list. To save room, the last fields are left out while they have their defaults."""
    fields = list(zip(Entry._fields, entry, strict=True))
    while len(fields) > _FIELDS_OF_FORMAT_2 and fields[-1][1] == Entry._field_defaults[fields[-1][0]]:
        fields.pop()
    return [value for _, value in fields]


def _encode_entries(entries: Iterable[tuple[str, Entry]]) -> list[list[object]]:
    """Each distinct entry, with the UIDs that share it.

    An annotation holds 256 KiB, so only the first few keep their node's name and their message.
    """
    uids: dict[Entry, list[str]] = {}
    for uid, entry in entries:
        if len(uids) >= _DETAILED_ENTRIES or not entry.node:
            entry = entry._replace(node="", message="")
        uids.setdefault(entry, []).append(uid)
    return [[" ".join(sharing), *_encode_entry(entry)] for entry, sharing in uids.items()]


def _decode_entries(stored: list[list[Any]]) -> list[tuple[str, Entry]]:
    return [
        (uid, Entry(node, key, tuple(culprits), *rest))
        for uids, node, key, culprits, *rest in stored
        for uid in uids.split()
    ]


def encode(ledger: Ledger) -> Json:
    values = {
        "direction": ledger.direction,
        "changing": _encode_entries(sorted(ledger.changing.items())),
        "failed": _encode_entries((uid, entry) for (uid, _), entry in ledger.failed.items()),
        "changed": " ".join(ledger.changed),
        "proven": sorted(ledger.proven),
        "watched": " ".join(sorted(ledger.watched)),
        "excused": " ".join(sorted(ledger.excused)),
        "lastExcused": ledger.last_excused,
        "lastNames": ledger.last_names,
        "fleet": ledger.fleet,
        "groupHasPassed": ledger.group_has_passed,
        "lostJoiners": ledger.lost_joiners,
    }
    return {key: value for key, value in values.items() if value}


def decode(stored: Json) -> Ledger:
    return Ledger(
        direction=stored.get("direction", ""),
        changing=dict(_decode_entries(stored.get("changing", []))),
        failed={(uid, entry.key): entry for uid, entry in _decode_entries(stored.get("failed", []))},
        changed=tuple(stored.get("changed", "").split()),
        proven=frozenset(stored.get("proven", ())),
        watched=frozenset(stored.get("watched", "").split()),
        excused=frozenset(stored.get("excused", "").split()),
        last_excused=stored.get("lastExcused", ""),
        last_names=stored.get("lastNames", {}),
        fleet=stored.get("fleet", 0),
        group_has_passed=stored.get("groupHasPassed", False),
        lost_joiners=stored.get("lostJoiners", {}),
    )
