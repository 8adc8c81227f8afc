"""A Module that is being imported, and what the admin is told about it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from api import Json, labels
from controller.loaders.kmm.module import container_of


class Refusal(Exception):
    """No policy can be made of a Module."""


@dataclass(eq=False)
class Source:
    module: Json
    # Of the policy that it becomes.
    names: labels.Names
    notes: list[str] = field(default_factory=list)
    # Whether the policy will do less than the Module did.
    has_loss: bool = False

    @property
    def name(self) -> str:
        name: str = self.module["metadata"]["name"]
        return name

    @property
    def namespace(self) -> str:
        """The Module's namespace. Empty where the file leaves it to kubectl."""
        return self.module["metadata"].get("namespace") or ""

    @property
    def spec(self) -> Json:
        spec: Json = self.module["spec"]
        return spec

    @property
    def container(self) -> Json:
        return container_of(self.module) if self.spec.get("moduleLoader") else {}

    @property
    def has_plugin(self) -> bool:
        return bool(self.spec.get("devicePlugin") or self.spec.get("dra"))

    def say(self, note: str) -> None:
        self.notes.append(note)

    def lose(self, what: str, consequence: str = "") -> None:
        self.has_loss = True
        self.say(f"not carried: {what}; {consequence}" if consequence else f"not carried: {what}")

    def lose_all_but(self, carried: tuple[str, ...], section: Json, path: str) -> None:
        for name, value in section.items():
            if value and name not in carried:
                self.lose(f"{path}.{name}")

    def refusal(self, cause: str) -> Refusal:
        return Refusal(f"{self.name}: {cause}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turns any error in reading the Module into a Refusal.

        No schema has checked the file, so a field may be missing or of the wrong type.
        """
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise self.refusal(f"its spec does not have the shape of a Module's ({error})") from None
