"""What the agent has done on this node in this boot, kept on the host so that undoing it needs no driver image."""

from dataclasses import asdict, dataclass, field
from pathlib import Path

from controller.agent import kernel
from controller.agent.kernel import STATE, Json
from controller.agent.storage import load_json, read_json, save_json

KEPT = STATE / "modules"


@dataclass
class Record:
    module: str
    digest: str = ""
    fingerprint: str = ""
    parameters: list[str] = field(default_factory=list)
    # The driver's other named modules, each with its parameters.
    further: dict[str, list[str]] = field(default_factory=dict)
    host_network: bool = False
    # The modules that the agent inserted, in loading order, each with its identity in the kernel.
    loaded: dict[str, str] = field(default_factory=dict)
    # Likewise the host's modules that only have to be there. One that is built in has no identity.
    shared: dict[str, str] = field(default_factory=dict)
    # The host's modules: those loaded as dependencies, and those unloaded to make room.
    borrowed: list[str] = field(default_factory=list)
    displaced: list[str] = field(default_factory=list)
    # What the host's settings added to each module. They are no part of the fingerprint, so they never cause a reload.
    host_options: dict[str, list[str]] = field(default_factory=dict)
    # The systemd units that stop before it is unloaded.
    host_services: list[str] = field(default_factory=list)
    # Set while this build is replacing another.
    swap: Json = field(default_factory=dict)

    @classmethod
    def of(cls, module: str) -> "Record":
        return cls.parse({"module": module} | load_json(KEPT / module / "record.json"))

    @classmethod
    def last_of(cls, module: str) -> "Record":
        """That of the last load that came to its end, in whichever boot."""
        record = cls.parse({"module": module} | read_json(KEPT / module / "record.json"))
        return cls.parse(record.swap["previous"]) if record.swap else record

    @classmethod
    def parse(cls, stored: Json) -> "Record":
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__})

    @classmethod
    def all(cls) -> list["Record"]:
        return [cls.of(folder.name) for folder in sorted(KEPT.glob("*"))]

    @property
    def files(self) -> Path:
        return KEPT / self.module / (self.fingerprint or "none")

    @property
    def modules(self) -> list[str]:
        return [*self.loaded, *self.shared]

    @property
    def named(self) -> dict[str, list[str]]:
        """Those that the policy gives parameters, or could."""
        return self.further | {self.module: self.parameters}

    @property
    def running(self) -> list[str]:
        return [name for name, identity in self.loaded.items() if kernel.identity(name).hex() == identity]

    @property
    def borrowed_on_top(self) -> list[str]:
        """Those that a softdep brought in after the driver, and that must go before it can."""
        return [name for name in self.borrowed if any(name in kernel.holders(ours) for ours in self.running)]

    @property
    def intact(self) -> bool:
        identities = self.loaded | self.shared
        is_whole = all(name in identities for name in (self.module, *self.further))
        return is_whole and all(kernel.identity(name).hex() == known for name, known in identities.items())

    def runs(self, digest: str) -> bool:
        return self.intact and self.digest == digest

    def save(self) -> None:
        save_json(KEPT / self.module / "record.json", asdict(self))
