"""Whether a policy's driver goes to KMM or to the loader that needs nothing installed."""

from typing import NamedTuple

from api.v1alpha1.spec import Spec
from controller.loaders.kmm.live import NOT_INSTALLED, LiveKMM
from controller.loaders.kmm.reading import KMM
from controller.objects.effects import Effect, Error, Note
from controller.rollout.managed_node import FoundNode
from controller.snapshot.problem import Problem

_SILENT = Problem("KMMNotWorking", "KMM's API is served, but its controller has not taken up the Module.")


class Choice(NamedTuple):
    """The loader that a policy gets, and what the admin is told about that."""

    # Empty while it is too early to tell.
    loader: str
    effects: tuple[Effect, ...] = ()
    stalled: Problem | None = None


def why_not_kmm(spec: Spec) -> Problem | None:
    """Why KMM cannot load the spec's driver. None if it can."""
    causes = [f"{each.field}, as KMM {each.why}" for each in spec.settings_beyond_kmm]
    message = f"The operator's DaemonSets load the driver because of {'; and of '.join(causes)}."
    return Problem("BeyondKMM", message) if causes else None


def choose_loader(kmm: LiveKMM, asked: str, previous: str, fallback: str, nodes: list[FoundNode]) -> Choice:
    """Chooses KMM if it works and can load the driver, and otherwise the fallback, unless the spec insists.

    `asked` is the spec's loader, and `previous` that of the latest revision.
    """
    if asked == fallback:
        return Choice(fallback)
    if reason := why_not_kmm(kmm.context.policy.spec):
        return Choice(fallback, (Note(reason),))
    if kmm.absent:
        return Choice(KMM, (Error(NOT_INSTALLED),), NOT_INSTALLED) if asked == KMM else Choice(fallback)
    if kmm.unreadable:
        error = Problem("KMMUnavailable", f"KMM's API cannot be read, so nothing changes: {kmm.read_error}")
        return Choice(KMM if asked == KMM else previous, (Error(error),))
    if kmm.name_is_taken:
        taken = Problem(
            "ModuleNameTaken",
            f"Module {kmm.context.names.module} is someone else's, and has the name that this policy's needs.",
        )
        return Choice(KMM, (Error(taken),), taken) if asked == KMM else Choice(fallback, (Note(taken),))
    if kmm.is_working:
        return Choice(KMM)

    in_doubt = kmm.may_yet_answer() or kmm.is_being_deleted
    is_silent = bool(kmm.module) and not in_doubt
    if asked == KMM:
        return Choice(KMM, (Error(_SILENT),) if is_silent else ())
    notes = (Note(_SILENT),) if is_silent else ()
    if any(found.state.driver.loaded and found.state.driver.loader == KMM for found in nodes):
        # A KMM that is only down must not cost every node a reload.
        return Choice(KMM, notes)
    if in_doubt or (previous == KMM and not kmm.module):
        return Choice(previous)
    return Choice(fallback, notes)
