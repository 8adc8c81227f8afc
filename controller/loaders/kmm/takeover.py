"""Taking over someone else's Module is a change of loader, from this one.

So it has a rollout's check, canary, budget and terms, and a failure goes back to the old Module. That Module is steered
by one node label, which `narrowing.py` puts into its selector.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from api.v1alpha1.common import seconds
from controller.drivers.desired_revision import Target
from controller.drivers.proposal import RevisionDecision
from controller.drivers.recovery import settings_for
from controller.drivers.resolve import Driver
from controller.drivers.revision import Revision, revision_of
from controller.loaders import agent
from controller.loaders.interface import Fleet, Loader
from controller.loaders.kmm.foreign import ForeignModules
from controller.loaders.kmm.narrowing import AWAITS_NARROWING, Narrowing
from controller.loaders.kmm.reading import NodeModule
from controller.node.facts import LOADED, NOTHING_KNOWN, LoaderObservation, LoaderTraits
from controller.node.transitions import Transition
from controller.objects.context import PlanContext
from controller.objects.effects import Effect
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import FoundNode, ManagedNode
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.phases import Probing, Rebooting, Sealing, Unloading
from controller.stored.state import FOREIGN, AssignedDriver, NodeState


class ForeignLoader(Loader):
    name = FOREIGN
    # The in-tree driver is not restored, since another driver always comes next.
    traits = LoaderTraits(unloads_when_released=True, is_foreign=True)

    def __init__(self, context: PlanContext) -> None:
        self._context, self._modules = context, ForeignModules(context)
        self.narrowing = Narrowing(self._modules)

    def is_readable(self) -> bool:
        return self._modules.is_readable

    def is_available(self, version: str) -> bool:
        return self.is_readable() and bool(self._modules.to_take_over)

    # Which nodes are its

    @property
    def may_have_nodes(self) -> bool:
        """Whether anyone's Module is in the policy's way, or is being taken over."""
        return bool(self._modules.in_the_way or self._modules.marked)

    def find(self, found: FoundNode) -> FoundNode:
        """Notes the foreign driver of a node that is to be taken over, and the conflict on any other."""
        if found.selected and not found.obstacle and not found.state.change and self._modules.to_take_over:
            found = replace(found, obstacle=self._modules.why_not_from_beneath(found.node))
        if found.state.driver.loader == FOREIGN:
            if self._stays_noted(found):
                return found
            state = NodeState(operands=found.state.operands, stopped_operands=found.state.stopped_operands)
            found = replace(found, state=state._replace(phase=state.resting_phase))
        is_open = found.selected and not found.obstacle and not self._context.policy.deleting
        return self._with_what_is_there(found) if is_open else found

    def _with_what_is_there(self, found: FoundNode) -> FoundNode:
        node, state, modules = found.node, found.state, self._modules
        loaded = modules.on(node)
        if not loaded and not modules.in_the_way:
            return found
        coming = [module.key for module in modules.in_the_way if module.would_load_on(node)]
        allowed = {module.key for module in modules.to_take_over}
        if refused := [key for key in (*loaded, *coming) if key not in allowed]:
            return replace(found, obstacle=modules.conflict(refused[0]))
        if not loaded:
            return replace(found, obstacle=AWAITS_NARROWING) if coming and not state.is_taken_on else found
        theirs = self._assigned(node, next(iter(loaded.values())))
        if state.driver or state.change or found.handover.predecessor:
            return replace(found, handover=found.handover._replace(foreign=theirs))
        state = state._replace(driver=theirs, since=self._context.clock.now, no_consumers=False)
        return replace(found, state=state._replace(phase=state.resting_phase if theirs.loaded else state.loading_phase))

    def _stays_noted(self, found: FoundNode) -> bool:
        """Whether the node's state keeps its foreign driver.

        That is forgotten once the takeover is called off, unless the Module has already been told to let go.
        """
        state = found.state
        if state.phase.is_irreversible or not state.phase.keeps_driver or not self.is_readable():
            return True
        has_new_kernel = state.driver.kernel != found.node.kernel and not state.change
        return found.selected and bool(self._modules.to_take_over) and not has_new_kernel

    def _driver(self, node: Node, found: NodeModule) -> Driver:
        """Just enough of the foreign driver to name it. Its Module has the rest, and is never written from this."""
        entry, spec = found.loaded or found.wanted, self._context.policy.spec.kernel_module
        assert entry
        module = entry.module or (spec.module_name if spec else "")
        return Driver(node.kernel, entry.image, module, remove=(module,))

    def _assigned(self, node: Node, found: NodeModule) -> AssignedDriver:
        driver, loaded = self._driver(node, found), _is_loaded(node, found)
        return AssignedDriver(
            FOREIGN, driver.digest, driver.module, node.kernel, boot=node.boot, loaded=loaded, ever_loaded=True
        )

    def way_back(self, nodes: list[FoundNode]) -> Revision | None:
        """The revision that stands for the old Module."""
        theirs = (found for found in nodes if found.state.driver.loader == FOREIGN)
        running = Counter(filter(None, (self.running_driver(each.node, each.state.driver) for each in theirs)))
        settings = settings_for(running) if running else None
        return revision_of(self._context.names, settings, FOREIGN, manual=False) if settings else None

    def running_driver(self, node: Node, assigned: AssignedDriver) -> Driver | None:
        return next((self._driver(node, found) for found in self._modules.on(node).values()), None)

    def recover(self, node: Node, operands_digest: str) -> NodeState | None:
        return None

    def catch_up(self, node: Node, state: NodeState, decision: RevisionDecision) -> list[Transition]:
        """Counts whatever the old Module runs as the way back, so that a rollback changes no node that still has it."""
        target = decision.desired.target(node)
        if not target or target.loader != FOREIGN or target.driver.digest == state.driver.digest:
            return []
        return [Transition(state.with_driver(digest=target.driver.digest), "it stays with its old Module")]

    # What it shows

    def observe(self, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
        if isinstance(state.phase, Probing):
            return self._probe(node, state)
        if isinstance(state.phase, Sealing):
            return agent.seal(self._context, node, state)
        if not self.is_readable():
            return NOTHING_KNOWN
        present = self._modules.on(node)
        if isinstance(state.phase, Rebooting):
            is_wanted = any(found.wanted for found in present.values())
            return NOTHING_KNOWN if is_wanted else agent.reboot(self._context, node, state)
        if isinstance(state.phase, Unloading):
            if present or self._context.names.old in node.labels:
                return LoaderObservation(waiting=self._if_overdue(state, "UnloadStuck", "has not released the node"))
            return LoaderObservation(released=True)
        if any(_is_loaded(node, found) for found in present.values()):
            return LOADED
        will_load = bool(present) or any(module.would_load_on(node) for module in self._modules.to_take_over)
        late = self._if_overdue(state, "LoadTimeout", "has not loaded its driver")
        return LoaderObservation(lost=self._modules.knows(node), empty=not will_load, waiting=late)

    def _probe(self, node: Node, state: NodeState) -> LoaderObservation:
        """Notes the node's devices while the old driver has them, so that ours must bind them too, and then probes."""
        spec = self._context.policy.spec.kernel_module
        note = agent.note_devices_for(self._context, node, state, spec.module_name if spec else state.driver.module)
        if not note.done:
            return LoaderObservation(failure=note.failure, waiting=note.waiting, effects=note.effects)
        if any(module.runs_a_plugin for module in self._modules.to_take_over):
            # That may hold the module, and stops only as the Module lets go.
            return LoaderObservation(idle=True)
        seen = agent.probe(self._context, node, state, None)
        return seen._replace(effects=(*note.effects, *seen.effects))

    def _if_overdue(self, state: NodeState, reason: str, what: str) -> Problem | None:
        """The problem to report once loadTimeout has passed.

        It gives no cause, since the Module's pods can be in any namespace and are not watched.
        """
        if not self._context.clock.overdue(state.since, seconds(self._context.policy.spec.upgrade.load_timeout)):
            return None
        return Problem(reason, f"The Module that is being taken over {what}. Look at KMM's worker pod beside it.")

    def check_image(self, target: Target, waiting: list[ManagedNode], opinion: int) -> ImageCheck:
        """Passes with no check, since the old Module's pull secret is in someone else's namespace."""
        return ImageCheck(passed=True)

    def objects(self, fleet: Fleet) -> Iterable[Effect]:
        if not self._modules.all or not self.is_readable():
            return ()
        changing = [each.node for each in fleet.nodes if each.state.change or each.desired.differs]
        return *self.narrowing.patches(fleet.nodes), *self._modules.notes(changing)


def _is_loaded(node: Node, found: NodeModule) -> bool:
    return found.loaded is not None and found.loaded == found.wanted and found.boot == node.boot
