"""A running Module that has no version. KMM cannot add one in place, so any change to it reloads every node at once."""

from dataclasses import replace

from api import labels
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import History
from controller.drivers.proposal import Proposal, RevisionDecision
from controller.drivers.revision import Revision, revision_of
from controller.loaders.kmm.live import LiveKMM
from controller.loaders.kmm.manual_versions import Difference, difference, settings_of_version
from controller.loaders.kmm.reading import KMM
from controller.rollout.managed_node import FoundNode
from controller.snapshot.problem import Problem

_WHY = "KMM cannot add a version to the Module in place, so this change drains and reloads every node at once."


def applies(kmm: LiveKMM, proposal: Proposal, nodes: list[FoundNode]) -> bool:
    return proposal.wanted.loader == KMM and kmm.is_unversioned and bool(_on_kmm(nodes))


def is_to_be_emptied(kmm: LiveKMM, wanted: Revision, history: History, nodes: list[FoundNode]) -> bool:
    """Whether the Module's nodes go to the DaemonSet loader one by one, so that it can be made again with a version."""
    is_asked = kmm.context.policy.takes_over(kmm.context.names.namespace, kmm.context.names.module)
    if not is_asked or _is_allowed(kmm) or wanted.loader != KMM or not kmm.is_unversioned or not _on_kmm(nodes):
        return False
    given = settings_of_version(kmm, history, "", KMM)
    return wanted.manual or difference(given, wanted, _on_kmm(nodes)) is Difference.DRIVERS


def as_way_back(kmm: LiveKMM, desired: DesiredRevision, nodes: list[FoundNode]) -> DesiredRevision:
    """The revision with no version, if it is a rollback to a Module that other nodes keep from getting one."""
    revision = desired.revision
    if desired.direction != "back" or revision.loader != KMM or not kmm.is_unversioned or not _on_kmm(nodes):
        return desired
    unversioned = revision.driver_on(KMM, manual=True)
    return replace(desired, revision=unversioned.with_operands(revision.operands))


def is_unfinished(kmm: LiveKMM, nodes: list[FoundNode]) -> bool:
    """Whether the Module has yet to get our selector, and with it our tolerations."""
    is_anothers = bool(kmm.container) and kmm.spec.get("selector") != {kmm.context.names.kmm: "true"}
    return is_anothers and not kmm.is_being_deleted and bool(_on_kmm(nodes))


def _on_kmm(nodes: list[FoundNode]) -> list[FoundNode]:
    return [found for found in nodes if found.state.driver.loader == KMM]


def decide(kmm: LiveKMM, proposal: Proposal, nodes: list[FoundNode]) -> RevisionDecision:
    """Decides the revision.

    The Module stays as it is, unless the spec changes it and the admin has set allow-recreate.
    """
    wanted, nodes = proposal.wanted, _on_kmm(nodes)
    assert wanted.spec is not None
    spec = wanted.spec.model_copy(update={"version": ""})
    unversioned = revision_of(kmm.context.names, spec, KMM, wanted.driver_operands, manual=True)
    given = settings_of_version(kmm, proposal.history, "", KMM)
    differs = difference(given, unversioned, nodes)

    stalled = None
    if differs is Difference.DRIVERS or wanted.manual:
        stalled = _why_not_recreate(kmm, nodes)
        if _is_allowed(kmm):
            recreation = proposal.roll_out(wanted)
            if failure := recreation.desired.failure:
                held = DesiredRevision(
                    (given or unversioned).with_operands(wanted.operands),
                    proposal.request.upgrade,
                    loader_available=given is not None,
                )
                return RevisionDecision(held, recreation.history, wanted, failure)
            if not stalled:
                return recreation._replace(desired=replace(recreation.desired, all_at_once=True))

    kept = given if stalled or differs is not Difference.NONE else unversioned
    return (proposal.roll_out(kept) if kept else proposal.wait())._replace(stalled=stalled)


def _is_allowed(kmm: LiveKMM) -> bool:
    return kmm.context.policy.is_on(labels.ALLOW_RECREATE)


def _why_not_recreate(kmm: LiveKMM, nodes: list[FoundNode]) -> Problem | None:
    if not _is_allowed(kmm):
        ways = (
            f"{labels.TAKE_OVER}={kmm.context.names.module} to go node by node instead, or {labels.ALLOW_RECREATE}=true"
        )
        return Problem("RecreateRequired", f"{_WHY} Annotate the policy {ways} to go ahead.")
    for found in nodes:
        if found.node.is_held(kmm.context.names) and not found.state.is_disrupted:
            return Problem("RecreateRequired", f"{_WHY} It waits for node {found.node.name}, which is held.")
        if not found.node.up and not found.state.change:
            return Problem("RecreateRequired", f"{_WHY} It waits for node {found.node.name}, which is down.")
    return None
