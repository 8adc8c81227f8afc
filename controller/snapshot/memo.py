"""Results that one pass leaves for the next, so that what has not changed is not worked out again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")


class Memo:
    """Holds what this pass and the one before it have asked for, and so never more than two passes need.

    Inputs are compared and not hashed, since most are dicts or models. That is quick while they are the same objects.
    """

    def __init__(self, earlier: "Memo | None" = None) -> None:
        self._found: dict[Hashable, list[tuple[object, Any]]] = {}
        self._earlier: dict[Hashable, list[tuple[object, Any]]] = earlier._found if earlier else {}
        self._left: dict[Hashable, Any] = {}
        self._left_earlier: dict[Hashable, Any] = earlier._left if earlier else {}

    def leave(self, topic: Hashable, value: object) -> None:
        """Leaves a value for the next plan to take, in this pass or the one after it."""
        self._left[topic] = value

    def take(self, topic: Hashable) -> Any:
        """What was last left under that topic, or None. It is then the caller's own, to change as it likes."""
        return self._left.pop(topic, None) or self._left_earlier.pop(topic, None)

    def get(self, topic: Hashable, inputs: tuple[object, ...], work_out: Callable[[], _Result]) -> _Result:
        """The result for these inputs. It is shared, so the caller must not change it."""
        found = self._found.setdefault(topic, [])
        for known, result in found:
            if known == inputs:
                return cast(_Result, result)
        for known, result in self._earlier.get(topic, ()):
            if known == inputs:
                found.append((inputs, result))
                return cast(_Result, result)
        found.append((inputs, result := work_out()))
        return result
