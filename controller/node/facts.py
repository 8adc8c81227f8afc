"""What a step may know of a node. Reading any of it changes nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

from api import labels
from controller.drivers.desired_revision import DesiredRevision
from controller.node.stack import NO_STACK, Stack
from controller.objects.effects import Effect
from controller.snapshot.clock import Clock
from controller.snapshot.heartbeats import Heartbeat
from controller.snapshot.node import Node
from controller.snapshot.policy import names_of
from controller.snapshot.problem import Problem
from controller.stored.lineup import mode_of
from controller.stored.state import EMPTY, NO_DRIVER, AssignedDriver, NodeState, Offered, RefusedEviction

BUILD_PENDING, MODULE_IN_USE = "BuildPending", "ModuleInUse"
CONSUMER_RETURNS, CONSUMER_PROTECTED, AWAITING_CONSUMER = "ConsumerReturns", "ConsumerProtected", "AwaitingConsumer"
VERIFY_FAILED, HELD, PRE_UNLOAD_FAILED = "VerifyFailed", "Held", "PreUnloadFailed"
# A kubelet reports its devices every ten seconds, and may still report a moment when the plugin was away.
REPORT_SECONDS = 20
# For this long after it joins, a node is taken to carry no work that a first load could disturb.
_JOINER_SECONDS = 3600


class LoaderObservation(NamedTuple):
    """What a loader shows of the driver that a node was given. All false means that nothing is known."""

    # The agent has confirmed the load, in this boot.
    loaded: bool = False
    # Its probe is failing, though not yet for long enough to call the driver gone.
    is_in_doubt: bool = False
    # There is positive evidence that the driver is gone, or going.
    lost: bool = False
    # The loader believes that it has loaded what is gone, and will load again only after an unload.
    needs_unload: bool = False
    # The loader holds nothing here, and will load nothing by itself.
    empty: bool = False
    # The unload or restore that was asked for is done.
    released: bool = False
    # In Probing: the agent found that nothing uses the driver.
    idle: bool = False
    # Nothing can be unloaded before the next boot.
    sealed: bool = False
    # None of the containers of the pod that is to load it has started.
    has_not_started: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    # Pods that the loader needs made, kept or replaced to get on with this node.
    effects: tuple[Effect, ...] = ()

    @property
    def in_use(self) -> Problem | None:
        """The failure, if it is that the module in the kernel is in use and so cannot be unloaded."""
        return self.failure if self.failure and self.failure.reason == MODULE_IN_USE else None


NOTHING_KNOWN = LoaderObservation()
LOADED = LoaderObservation(loaded=True)


class OperandObservation(NamedTuple):
    """What a node's operands show. A node that should have none counts as ready."""

    # The lineup that the node was open to when they were looked at.
    mode: str = ""
    ready: bool = True
    # One of their pods has other settings than the revision's.
    outdated: bool = False
    # One cannot be pulled, or keeps crashing.
    failure: Problem | None = None
    # Why one is not ready.
    waiting: Problem | None = None
    # The settings that the plugin's pod has, where it says.
    plugin_config: str = ""
    # Why one cannot be created, scheduled or started. Status shows that at once, but it may pass and fails nothing yet.
    hindrance: Problem | None = None
    # The roles of those that need not restart for the revision's lineup.
    unchanged: frozenset[str] = frozenset()


NO_OPERANDS_TO_SEE = OperandObservation()


class TestObservation(NamedTuple):
    """What the admin's verify pod shows."""

    has_begun: bool = False
    passed: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None


NO_TEST = TestObservation()


class SetUpObservation(NamedTuple):
    """What a driver's hooks, host services and Driver operands show: after its load, or before its unload."""

    # The step that has not ended yet, as the problem to report if it never does. None if there is none.
    awaited: Problem | None = None
    failure: Problem | None = None
    # Why its pod cannot be created, scheduled or started. That may pass.
    hindrance: Problem | None = None
    effects: tuple[Effect, ...] = ()


NOTHING_TO_SET_UP = SetUpObservation()


class Occupancy(IntEnum):
    """How much work a drain of a node would disturb. Nodes take their turns in this order."""

    IDLE = 0
    UNKNOWN = 1
    # It is idle, but has no room for another pod.
    FULL = 2
    IN_USE = 3
    HAS_JOBS = 4


class Handover(NamedTuple):
    """A node that is passing from one policy to another, as one of the two sees it."""

    # For the policy that is to have it: the other one's name and state there.
    predecessor: str = ""
    predecessor_state: NodeState = EMPTY
    # For the policy that has it: the other one's name, and whether that has made a place for it in its budget.
    successor: str = ""
    claimed: bool = False
    # Someone else's driver, which has been loaded beside the policy's own and is to be taken over.
    foreign: AssignedDriver = NO_DRIVER


NO_HANDOVER = Handover()


class LoaderTraits(NamedTuple):
    """The ways in which loaders differ that decide a node's path through the phases."""

    # It replaces one build of a module with another itself, and can put the first back.
    swaps_in_place: bool = False
    # Its unload ends with the in-tree driver back.
    restores_in_tree_driver: bool = True
    # An unload that is failing can be called off.
    cancels_unloads: bool = False
    # A node loads whichever version its label names, and only the latest version can be loaded afresh.
    loads_by_version: bool = False
    # It unloads as soon as the node is no longer given its driver.
    unloads_when_released: bool = False
    # It can leave a driver loaded, and yet not load it again after a reboot.
    can_stand_by: bool = False
    # It can have the host load a driver by itself, at boot.
    keeps_for_boot: bool = False
    # It is someone else's. Its driver is replaced but never just removed, and gets no operands of ours.
    is_foreign: bool = False


class Stops(IntEnum):
    """The stages in which a policy's own pods stop on a node. Each stage waits for the ones before it."""

    # It uses the device, and may need the plugin in order to end.
    BEFORE_THE_PLUGIN = 1
    WITH_THE_PLUGIN = 2
    # Only if the driver changes.
    WITH_THE_DRIVER = 3
    # A Driver operand, once all else that uses the driver has gone.
    LAST = 4


class ReturningConsumer(NamedTuple):
    """A consumer that would come straight back if it were evicted, since our taint does not keep it away."""

    pod: str
    # What brings it back, and the cure. It is the same for the pod's successors.
    message: str
    # Its DaemonSet takes it away when the node loses the policy's ready label, or one of pauseLabels changes.
    goes_by_a_label: bool


class Usage(NamedTuple):
    """A fresh reading of one node's pods."""

    # As namespace/name.
    consumers: tuple[str, ...]
    # The stages of the policy's own pods that are still there.
    own_pods: frozenset[Stops]
    # The consumers that are not ending yet and would not come back, and the API server's refusals to evict them.
    to_evict: tuple[str, ...] = ()
    refusals: tuple[RefusedEviction, ...] = ()
    returning: tuple[ReturningConsumer, ...] = ()
    # Those whose DaemonSets select on one of pauseLabels.
    to_pause: tuple[str, ...] = ()
    # The pods of waitFor, unless the node has waited for them long enough.
    jobs: tuple[str, ...] = ()
    # Why a pod must not be evicted: of the first such consumer, of the first that a reboot would end, and of a job.
    protected: str = ""
    protected_from_a_reboot: str = ""
    protected_job: str = ""


class Devices(Protocol):
    """What nodes offer to pods, by resource or DRA driver. A device that is unhealthy or tainted is not on offer."""

    def on_offer(self, node: Node) -> Mapping[str, int]:
        """How many devices the node offers under each name, from anyone's plugin."""

    def names(self, node: Node, operands: str) -> frozenset[str]:
        """The resources and DRA drivers for which the lineup has a plugin on the node."""

    def of_anyone(self, node: Node, operands: str) -> Offered:
        """All the devices that a node with that lineup offers, from our plugins and from other people's."""

    def of_the_policy(self, node: Node, operands: str) -> Offered:
        """How many devices, even if none, the node offers under the lineup's names and those of the policy's driver."""

    def is_named(self, name: str) -> bool:
        """Whether any policy names that resource or DRA driver, or has a plugin for it."""

    def expected_of(self, names: frozenset[str], since_config: str) -> frozenset[str]:
        """The names whose plugin should offer as many devices as it did under those operand settings."""

    def leaves_one_out(self, node: Node, operands: str) -> bool:
        """Whether the template of one of the lineup's operands keeps it off the node."""


class NodePods(Protocol):
    """The pods on a policy's nodes: its own, and its consumers."""

    def running(self, node: Node, up_to: Stops) -> list[str]:
        """The roles of the policy's own pods that stop at that stage or before, as the cache has them."""

    def usage(self, node: Node) -> Usage | None:
        """What this pass's reading of the node's pods found. None if they were not read."""

    def watched_jobs(self, node: Node) -> tuple[str, ...]:
        """The pods of waitFor, as far as a watch shows them."""

    def occupancy(self, node: Node) -> Occupancy:
        """How busy the node is. Only a fresh reading can show it idle, but that it was busy is remembered."""

    def was_busy_lately(self, node: Node) -> bool:
        """Whether a reading showed that, and is new enough not to be made again at the node's turn."""

    def is_full(self, node: Node) -> bool:
        """Whether the node had no room for another pod when it was last read."""

    def was_in_use(self, node: Node) -> bool:
        """Whether the node had a consumer when it was last read."""


def _has_a_plugin(lineup: str) -> tuple[bool, bool]:
    """Ranks a lineup by how surely it has a plugin. One with a mode does, and one with only templates may."""
    return bool(mode_of(lineup)), bool(lineup)


@dataclass(slots=True)
class Facts:
    """All that a step may know of one node, for one policy, besides its stored state."""

    node: Node
    selected: bool
    # Both are of the loader that the node's driver was given to.
    observation: LoaderObservation
    loader: LoaderTraits
    operands: OperandObservation
    handover: Handover
    revision: DesiredRevision
    pods: NodePods
    devices: Devices
    clock: Clock
    # None unless a decision has been waiting on the node's Lease.
    heartbeat: Heartbeat | None = None
    stack: Stack = NO_STACK
    test: TestObservation = NO_TEST
    set_up: SetUpObservation = NOTHING_TO_SET_UP

    @property
    def is_claimed(self) -> bool:
        """Whether another policy has a place for the node in its own budget, and waits for this one to make way."""
        return self.handover.claimed or bool(self.stack.beneath and self.stack.needs_room)

    @property
    def is_held(self) -> bool:
        return bool(self.hold_label)

    @property
    def hold_label(self) -> str:
        """The hold label that keeps the node as it is, or empty.

        It is this policy's, or that of another whose driver the change would have to remove.
        """
        names, predecessor = self.revision.revision.names, self.handover.predecessor
        if self.node.is_held(names):
            return names.hold
        if predecessor and self.node.is_held(theirs := names_of(predecessor, names.namespace)):
            return theirs.hold
        return next((each.hold_label for each in self.stack.above if each.hold_label), "")

    @property
    def reload_is_asked(self) -> bool:
        return self.revision.revision.names.reload in self.node.labels

    @property
    def now(self) -> float:
        return self.clock.now

    @property
    def awaits_a_driver(self) -> bool:
        """Whether the policy has a driver that this node should get, now or once it can."""
        return self.selected and self.revision.has_driver

    @property
    def is_joiner(self) -> bool:
        """Whether the node joined after the revision was made, and so recently that it is taken to run no work."""
        return self.node.created >= max(self.revision.fate.since, self.now - _JOINER_SECONDS)

    @property
    def would_lose_a_module(self) -> bool:
        """Whether a first load would take one of the host's own modules away from work that may be using it."""
        return self.revision.fate.displaces and not self.is_joiner

    @property
    def is_in_use(self) -> bool:
        """Whether the node has consumers, by this pass's reading of its pods or else by the last one.

        An old True is safe to act on. An old False is not, so a caller that needs a free node also asks for a fresh
        reading.
        """
        usage = self.pods.usage(self.node)
        return bool(usage.consumers) if usage else self.pods.was_in_use(self.node)

    @property
    def plugin_of_any_policy(self) -> str:
        """The lineup that any policy runs on the node, or empty. One policy's driver may serve another's plugin."""
        return next((state.operands for state in self.node.states.values() if state and state.operands), "")

    @property
    def plugin_of_another_policy(self) -> str:
        """The lineup that another policy runs on the node, or empty. Of several, the likeliest to have a plugin."""
        return max((state.operands for state in self._states_of_others), default="", key=_has_a_plugin)

    @property
    def is_tainted_by_another(self) -> bool:
        """Whether another policy's change taints the node. An orphaned policy leaves its state, but not its taint."""
        return self.node.has_taint(labels.UPGRADING_TAINT) and any(each.is_tainted for each in self._states_of_others)

    @property
    def _states_of_others(self) -> list[NodeState]:
        own = self.revision.revision.names.state
        return [state for key, state in self.node.states.items() if state and key != own]
