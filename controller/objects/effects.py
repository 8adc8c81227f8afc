"""What planning asks to have done or said. Planning only returns these; `reconcile/` carries them out."""

from collections.abc import Iterable
from dataclasses import dataclass

from api import Json
from api.kinds import Kind
from controller.snapshot.pod import Pod
from controller.snapshot.problem import Problem


@dataclass(frozen=True)
class Child:
    """An object of the policy's. Any that no pass asks for is deleted."""

    obj: Json
    # Created if it is missing, but never changed.
    frozen: bool = False
    # Stays when the policy is deleted.
    outlives_policy: bool = False


@dataclass(frozen=True)
class Patch:
    """A merge patch to someone else's object. It is asked for until a watch shows it, so it must bear repeating."""

    kind: Kind
    namespace: str
    name: str
    body: Json


@dataclass(frozen=True)
class CreatePod:
    obj: Json


@dataclass(frozen=True)
class KeepPod:
    """A one-shot pod that is still wanted. Any that no pass asks for is deleted."""

    name: str


@dataclass(frozen=True)
class DeletePod:
    pod: Pod


@dataclass(frozen=True)
class Error:
    """Keeps the policy from being Ready."""

    problem: Problem


@dataclass(frozen=True)
class Note:
    """Not wrong, but worth a line in status, and an Event after an edit."""

    problem: Problem


@dataclass(frozen=True)
class Warn:
    """May be a mistake. It goes into status.warnings."""

    reason: str
    message: str
    subject: str


Effect = Child | Patch | CreatePod | KeepPod | DeletePod | Error | Note | Warn


@dataclass(frozen=True)
class Effects:
    """One policy's effects, sorted by kind, each in the order in which it was asked for."""

    children: list[Child]
    patches: list[Patch]
    create_pods: list[Json]
    delete_pods: list[Pod]
    errors: list[Problem]
    notes: list[Problem]
    warnings: list[Warn]

    @property
    def nodes_of_pods(self) -> set[str]:
        """The nodes on which a pod is to be made or deleted."""
        return {pod.node for pod in self.delete_pods} | {pod["spec"].get("nodeName", "") for pod in self.create_pods}

    @classmethod
    def of(cls, asked: Iterable[Effect]) -> "Effects":
        effects = list(asked)
        return cls(
            children=[effect for effect in effects if isinstance(effect, Child)],
            patches=[effect for effect in effects if isinstance(effect, Patch)],
            create_pods=list({e.obj["metadata"]["name"]: e.obj for e in effects if isinstance(e, CreatePod)}.values()),
            delete_pods=list({e.pod.uid: e.pod for e in effects if isinstance(e, DeletePod)}.values()),
            errors=list(dict.fromkeys(effect.problem for effect in effects if isinstance(effect, Error))),
            notes=[effect.problem for effect in effects if isinstance(effect, Note)],
            warnings=[effect for effect in effects if isinstance(effect, Warn)],
        )
