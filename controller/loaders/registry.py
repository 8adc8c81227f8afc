"""The loaders that there are, and the questions that concern more than one of them."""

from collections.abc import Iterator
from dataclasses import replace

from controller.drivers.desired_revision import DesiredRevision, Proposal, RevisionDecision
from controller.loaders.daemonset.loader import DaemonSetLoader
from controller.loaders.interface import Loader
from controller.loaders.kmm import manual_versions, plugin, reading, takeover
from controller.loaders.kmm.choice import Choice, choose_loader
from controller.loaders.kmm.loader import KMMLoader
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.operands.plugin import Delegation
from controller.rollout.managed_node import FoundNode, ManagedNode

SOURCES = reading.SOURCES
# What a policy is shown as having while it is too early to tell.
PREFERRED = KMMLoader.name


class Loaders:
    def __init__(self, context: PlanContext) -> None:
        self._names, kmm = context.names, KMMLoader(context)
        self._kmm = kmm.live
        loaders: list[Loader] = [kmm, DaemonSetLoader(context)]
        self.by_name = {loader.name: loader for loader in loaders}

    def __iter__(self) -> Iterator[Loader]:
        return iter(self.by_name.values())

    def choose(self, asked: str, previous: str, nodes: list[FoundNode]) -> Choice:
        return choose_loader(self._kmm, asked, previous, DaemonSetLoader.name, nodes)

    def decide(self, proposal: Proposal, nodes: list[FoundNode]) -> RevisionDecision:
        """The proposal goes ahead, unless a loader would then reload nodes behind the rollout's back."""
        if takeover.applies(self._kmm, proposal, nodes):
            return takeover.decide(self._kmm, proposal, nodes)
        if proposal.wanted.manual:
            return manual_versions.decide(self._kmm, proposal, nodes)
        return proposal.roll_out(proposal.wanted)

    def complete(self, desired: DesiredRevision) -> DesiredRevision:
        """Adds what the revision's loader makes of it."""
        revision = desired.revision
        loader = self.by_name.get(revision.loader)
        has_versions = revision.manual or (loader is not None and loader.traits.loads_by_version)
        version = revision.version if has_versions else ""
        return replace(
            desired,
            loader_available=desired.loader_available and (loader is None or loader.is_available(revision)),
            version=version,
            version_label=self._names.kmm_version if revision.manual and version else "",
            # A loader that runs the plugin updates it only on its present version.
            version_pinned=desired.version_pinned or plugin.is_asked_for(self._kmm, desired.operands),
        )

    def delegation(self, revision: DesiredRevision, nodes: list[ManagedNode]) -> Delegation:
        return plugin.delegation(self._kmm, revision, nodes)

    def delegation_notes(self, revision: DesiredRevision) -> list[Effect]:
        return plugin.fallback_notes(self._kmm, revision.operands)
