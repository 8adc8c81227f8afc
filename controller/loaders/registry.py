"""The loaders that there are, and the questions that concern more than one of them.

Which loader a policy gets, an admin's versions and delegated plugins all have their rules from KMM, so those questions
are passed to its folder. A further loader needs an entry here, and a say in `choose`.
"""

from collections.abc import Iterator
from dataclasses import replace

from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.history import History
from controller.drivers.proposal import Proposal, RevisionDecision
from controller.drivers.revision import NO_OPERANDS, Revision
from controller.loaders.daemonset.loader import DaemonSetLoader
from controller.loaders.interface import Loader
from controller.loaders.kmm import manual_versions, plugin, reading, unversioned
from controller.loaders.kmm.choice import Choice, choose_loader
from controller.loaders.kmm.loader import KMMLoader
from controller.loaders.kmm.takeover import ForeignLoader
from controller.loaders.operand import OperandLoader
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.rollout.managed_node import FoundNode
from controller.stored.state import BY_OPERAND, FOREIGN

SOURCES = reading.SOURCES
# What a policy is shown as having while it is too early to tell.
PREFERRED = KMMLoader.name


class Loaders:
    """All the loaders, as one policy sees them in one pass."""

    def __init__(self, context: PlanContext) -> None:
        self._names, kmm = context.names, KMMLoader(context)
        self._kmm = kmm.live
        self.foreign = ForeignLoader(context)
        loaders: list[Loader] = [kmm, DaemonSetLoader(context), OperandLoader(context), self.foreign]
        self.by_name = {loader.name: loader for loader in loaders}
        self.delegation = plugin.delegation(self._kmm)

    def __iter__(self) -> Iterator[Loader]:
        return iter(self.by_name.values())

    def choose(self, asked: str, latest: Revision, nodes: list[FoundNode]) -> Choice:
        """Chooses the policy's loader. `asked` is the spec's, and `latest` is the policy's latest revision."""
        # A loader that nobody chose says nothing of whether KMM works.
        previous = "" if latest.loader in (FOREIGN, BY_OPERAND) or latest.is_beyond_kmm else latest.loader
        return choose_loader(self._kmm, asked, previous, DaemonSetLoader.name, nodes)

    def with_a_detour(self, wanted: Revision, history: History, nodes: list[FoundNode]) -> Revision:
        """The revision to roll out first.

        That is the wanted one on the DaemonSet loader, if KMM could take it up only by reloading every node at once.
        """
        if not unversioned.is_to_be_emptied(self._kmm, wanted, history, nodes):
            return wanted
        return wanted.driver_on(DaemonSetLoader.name, manual=wanted.manual)

    def is_to_run_plugin(self, wanted: Revision, history: History, nodes: list[FoundNode]) -> bool:
        return plugin.is_to_run_it(self._kmm, wanted, history, nodes)

    def delegation_notes(self, mode: str) -> list[Effect]:
        return plugin.fallback_notes(self._kmm, mode)

    def decide(self, proposal: Proposal, nodes: list[FoundNode]) -> RevisionDecision:
        """Decides which revision nodes go to.

        It is the proposed one, unless KMM would then change nodes outside the rollout.
        """
        if plugin.keeps_driver_out(self._kmm, proposal.wanted, nodes):
            return proposal.roll_out(Revision(self._names))
        if unversioned.applies(self._kmm, proposal, nodes):
            return unversioned.decide(self._kmm, proposal, nodes)
        if proposal.wanted.manual:
            return manual_versions.decide(self._kmm, proposal, nodes)
        return proposal.roll_out(proposal.wanted)

    def complete(self, desired: DesiredRevision, nodes: list[FoundNode]) -> DesiredRevision:
        """Fills in what depends on the revision's loader: whether it is available, the version, and any takeover."""
        desired = unversioned.as_way_back(self._kmm, desired, nodes)
        desired = plugin.as_way_back(self._kmm, desired, nodes, DaemonSetLoader.name)
        if desired.revision.loader == FOREIGN:
            # The old Module brings its own.
            desired = replace(desired, revision=desired.revision.with_operands(NO_OPERANDS))
        revision, good = desired.revision, desired.last_good
        is_unsteered = unversioned.is_unfinished(self._kmm, nodes) or self.foreign.narrowing.pending
        if is_unsteered and not desired.keep_drivers:
            desired = replace(desired, awaits_takeover=True)
        if (loader := self.by_name.get(revision.loader)) is None:
            return desired
        version = revision.version if revision.manual else ""
        if loader.traits.loads_by_version:
            version = plugin.version_of(desired, nodes)
        good_loader = self.by_name.get(good.revision.loader) if good and good.was_rolled_out else None
        return replace(
            desired,
            loader_available=desired.loader_available and loader.is_available(version),
            version=version,
            version_label=self._names.kmm_version if revision.manual and version else "",
            has_stopgap=good_loader is not None and not good_loader.traits.loads_by_version,
        )
