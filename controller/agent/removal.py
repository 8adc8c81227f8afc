"""Takes modules out of the kernel, never by force.

A module can pin another with no entry in `holders`, as snd_hda_intel pins a GPU's driver. Such a reference looks like
an open device until that module has gone, so each is judged at its turn. `spare` modules may go early to free one.
"""

from collections.abc import Sequence

from controller.agent import kernel
from controller.agent.kernel import Failure


def _in_use(name: str) -> Failure:
    if holders := kernel.holders(name):
        return _held(name, holders)
    return _referenced(name)


def _held(name: str, holders: list[str]) -> Failure:
    return Failure(
        "ModuleInUse", f"{name} is held by {', '.join(holders)}; list those before it in inTreeModulesToRemove."
    )


def _referenced(name: str) -> Failure:
    return Failure("ModuleInUse", f"{name} is in use by {kernel.users(name)} open device(s) or other reference(s).")


def is_free(name: str) -> bool:
    return kernel.is_loaded(name) and not kernel.holders(name) and not kernel.users(name)


def refuse_if_busy(modules: Sequence[str], spare: Sequence[str] = ()) -> None:
    """Refuses what is sure to fail, before anything is removed."""
    for turn, name in enumerate(modules):
        holders = kernel.holders(name)
        if others := [holder for holder in holders if holder not in (*modules, *spare)]:
            raise _held(name, others)
        goes_first = [other for other in (*modules[:turn], *spare, *holders) if other != name]
        may_pin = [other for other in goes_first if kernel.is_loaded(other) and name not in kernel.holders(other)]
        if kernel.users(name) > 0 and not may_pin:
            raise _referenced(name)


def remove(modules: Sequence[str], spare: Sequence[str] = ()) -> None:
    """In the order given, except that a module waits for its holders."""
    while left := [name for name in modules if kernel.is_loaded(name)]:
        due = next((name for name in left if not kernel.holders(name)), left[0])
        name = next(filter(is_free, [due, *spare]), None)
        if name is None:
            raise _in_use(due)
        result = kernel.run("rmmod", "--", name)
        if kernel.is_loaded(name):
            raise Failure("ModuleInUse", f"{name} did not unload: {result.stderr.strip()}")


def give_back(borrowed: list[str]) -> None:
    for name in filter(is_free, reversed(borrowed)):
        kernel.run("rmmod", "--", name)


def with_holders(modules: Sequence[str]) -> list[str]:
    """These, and all that lie on top of them, directly or not."""
    found = list(modules)
    for name in found:
        found += [holder for holder in kernel.holders(name) if holder not in found]
    return found
