"""One policy's progress on one node. It is stored on the Node, so that the operator may be killed at any line."""

from enum import StrEnum
from typing import NamedTuple

from controller.stored.phases import AtRest, Failed, Loading, Phase, Reloading, Serving, Soaking, Stopping, Unmanaged

# One object for a whole fleet.
_SERVING, _UNMANAGED = Serving(), Unmanaged()
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 10, 300
# The loader of a driver that someone else's Module has loaded, and that the policy is taking over.
FOREIGN = "ForeignModule"
# The loader of a driver that the policy's Driver operands load by themselves.
BY_OPERAND = "Operand"


class SetUp(StrEnum):
    """How far a driver has got since its load: through its postLoad hook, and then the start of its Driver operands."""

    # It has no hook and no Driver operand.
    NONE = ""
    # It has not been loaded in this boot.
    UNLOADED = "Unloaded"
    POST_LOAD = "PostLoad"
    OPERANDS = "Operands"
    DONE = "Done"
    # It was done, and a Driver operand has ceased to be ready.
    UNREADY = "Unready"


class AssignedDriver(NamedTuple):
    """The driver that a node has been given, and what is known of its load. False if there is none."""

    loader: str = ""
    digest: str = ""
    module: str = ""
    kernel: str = ""
    # What the node's version label says, on a loader that has versions.
    version: str = ""
    # The admin writes the node's version label, so we must not.
    manual: bool = False
    # The boot in which `loaded` holds.
    boot: str = ""
    loaded: bool = False
    ever_loaded: bool = False
    # Reboots since it was last loaded, or was given.
    reboots: int = 0
    # Times in a row that it has gone from the kernel soon after it was loaded.
    losses: int = 0
    # For KMM, whose loads our agent only checks: the agent has noted the devices that the node had before.
    noted: bool = False
    # For KMM too: it says that it has loaded the driver.
    inserted: bool = False
    # It is only watched, and is not to be loaded again after a reboot.
    standby: bool = False
    # The policies that it depends on, with spaces between. They stand in for dependsOn while the spec has a fault.
    lies_on: str = ""
    # Those of them whose drivers it waits for, while it is not loaded itself.
    waits_for: str = ""
    # What plugins that have been removed with no drain offered, with spaces between. Pods may still use those devices.
    once_offered: str = ""
    # What the host was last told to load at boot, as `node/at_boot.py` names it. Empty if that is nothing.
    kept: str = ""
    # It cannot replace the host's module while the node runs, and is to go in with a boot.
    awaits_boot: bool = False
    # It comes with firmware, which a loader may write over the host's.
    has_firmware: bool = False
    set_up: SetUp = SetUp.NONE
    # Its Driver operands may run.
    runs_operands: bool = False
    # The IDs of their pods' runs when last seen ready, and of those that a reboot has ended since, with spaces between.
    runs: str = ""
    ended_runs: str = ""

    def __bool__(self) -> bool:
        return self.loader != ""

    @property
    def is_set_up(self) -> bool:
        """Whether postLoad has succeeded and the Driver operands have been ready, or the driver has neither."""
        return self.set_up in (SetUp.NONE, SetUp.DONE, SetUp.UNREADY)

    @property
    def is_up(self) -> bool:
        """Whether the driver is loaded and set up, so that the pods which need it may start."""
        return self.loaded and self.is_set_up

    @property
    def is_ready(self) -> bool:
        """Whether the node gets its ready label: the driver is up, and its Driver operands are still ready."""
        return self.loaded and self.set_up in (SetUp.NONE, SetUp.DONE)


NO_DRIVER = AssignedDriver()


class RolloutId(NamedTuple):
    """Tells one rollout from the next, so that a node's failure counts only in the one in which it happened."""

    attempt: str
    direction: str = ""
    # The hash of the operands' settings.
    operands: str = ""

    def tries_the_same_driver_as(self, other: "RolloutId") -> bool:
        return (self.attempt, self.direction) == (other.attempt, other.direction)


class Failure(NamedTuple):
    """Why a node's change has failed."""

    reason: str
    message: str
    # The rollout in which it happened, and whether it counts against that.
    rollout: RolloutId
    counts: bool
    # The node had failed on that build before, in that rollout.
    is_repeat: bool = False
    # The key of the build that the node was trying, which is empty for none. Format 2 did not say.
    build: str | None = None


class Exemption(StrEnum):
    """Why a change was not granted a place in the budget. There is no other way round it."""

    NONE = ""
    # The admin moved the node by its version label, or agreed with allow-recreate to reload all nodes at once.
    VERSION_LABEL = "VersionLabel"
    RECREATE = "Recreate"
    # Under OnNextBoot something else has rebooted the node, which cannot wait for room.
    NEXT_BOOT = "NextBoot"
    # The node was lost in its watch, or had a fault in it, and has to soak again.
    LOST = "Lost"
    # The node gave its place up: a first load failed and took nothing from it, or the fault is the node's own.
    FREED = "Freed"


# How many devices a node offers, by resource or DRA driver.
Offered = tuple[tuple[str, int], ...]


class Change(NamedTuple):
    """What is being done to a node, from our first touch until it has served through the soak."""

    exemption: Exemption = Exemption.NONE
    # False where the node needs no taint, as for a first load that displaces nothing.
    takes_node_out: bool = True
    # False while the node keeps its consumers: only its operands restart, or its drain has been called off.
    evicts: bool = True
    # The old driver goes with a reboot, so every pod is evicted that was there when the change began.
    reboots: bool = False
    began: float = 0.0
    # The wait for its jobs has timed out, so they are evicted too.
    waited_out: bool = False
    # Something on the node has been stopped or loaded, so it cannot just be given back.
    disrupted: bool = False
    # The boot in which the node was last touched. Any other means that it has rebooted, which is a loss.
    boot: str = ""
    # The working driver of this policy's that the node had before.
    previous: AssignedDriver = NO_DRIVER
    # The node comes from another policy, and so had that one's driver.
    inherited: bool = False
    # It is part of the change of a driver that this one depends on.
    stepped_aside: bool = False
    # What it offered when the change began, with the lineup and the operand settings that it had then.
    offered: Offered = ()
    offered_by: str = ""
    offered_under: str = ""
    # Its operands have never run without our driver, so they do not come back if that is taken off.
    operands_need_driver: bool = False
    # The settings that its operands were started with.
    operand_config: str = ""
    # Identifies the verify pod that it was last given.
    test: str = ""
    failure: Failure | None = None
    # A fault has counted against a build in this change.
    had_fault: bool = False
    # The fault has survived the rollback, so it is the node's own.
    has_own_fault: bool = False
    # The node went down or rebooted after someone else had cordoned it, or marked it for removal.
    was_excused: bool = False
    # It has not been up since, so that loss stays excused if the cordon is lifted first.
    is_away: bool = False
    # Times that it has ceased to be healthy since its soak first began.
    lapses: int = 0
    # The digest of the build that the rollout has let its host load in the coming reboot.
    boots_with: str = ""


class Watch(NamedTuple):
    """The time after a load in which a fault, going down, or a reboot from this boot counts against the build."""

    until: float
    boot: str
    # False for a node that got its driver as it joined or booted, and so had no change.
    was_changed: bool
    # The node had no driver to go back to.
    is_first: bool
    # Since when it has not served; 0 while it does.
    faltering_since: float = 0.0
    # Someone else has taken it down, which has cut the watch short.
    is_excused: bool = False
    # It had no devices before its change and has none since, which is no fault of the build.
    lacks_devices: bool = False


class SetAside(NamedTuple):
    """A change that was called off, since the old module was in use or its preUnload failed."""

    key: str
    reason: str
    message: str


class RefusedEviction(NamedTuple):
    """An eviction that the API server has refused."""

    pod: str
    # The API server's error message.
    message: str
    # Waiting can cure it, as with a disruption budget.
    may_pass: bool


class Returning(NamedTuple):
    """A consumer that keeps the node from being drained: it would come straight back, or it is protected."""

    message: str
    # When the node was first seen without it; 0 while it is there.
    absent_since: float = 0.0
    # When a protected one was first seen; 0 for one that would come back.
    protected_since: float = 0.0


class NodeState(NamedTuple):
    """All that one policy remembers of one node. Its labels and its taint follow from this."""

    phase: Phase = _UNMANAGED
    # When the phase began. Its timeouts run from here.
    since: float = 0.0
    # The name of the move that led to the phase.
    last_move: str = ""
    driver: AssignedDriver = NO_DRIVER
    # The lineup that may run here.
    operands: str = ""
    # The lineup that is stopped for now, as during a change or after a reboot.
    stopped_operands: str = ""
    # The loader runs the plugin here.
    delegated: bool = False
    # None for a node that is not in the budget.
    change: Change | None = None
    watch: Watch | None = None
    # The most devices of the policy's kinds that it has offered since the last change that ended with any.
    offered: Offered = ()
    # Another policy's plugin offers them, or one that has just been taken away. They are not missed once it is gone.
    offered_by_another: bool = False
    # For the watch of a driver whose policy names no devices: those that it soaked with, and that no policy names.
    offered_unnamed: Offered = ()
    # No pod can be using a driver: the node has never had one, or has rebooted since.
    no_consumers: bool = False
    # A driver and attempt that failed here, and that the node must not be given again.
    quarantined: str = ""
    # The rollout and the build that its last failure counted against, and whether it has been lost on those.
    failed_in: str = ""
    set_aside: SetAside | None = None
    # Shown to the next loader ahead of its turn, so that the loader checks its image.
    staged: bool = False
    # When the policy stopped selecting the node.
    unselected_since: float = 0.0
    # What keeps the node from being drained.
    refused_eviction: RefusedEviction | None = None
    returning: Returning | None = None

    @property
    def is_tainted(self) -> bool:
        return self.change is not None and self.change.takes_node_out and self.phase.keeps_taint

    @property
    def is_open_in_its_change(self) -> bool:
        """Whether the node is untainted though its change has not ended.

        Work may have landed on it again, so nothing is stopped on it without another taint.
        """
        return isinstance(self.phase, Soaking | Failed) and not self.is_tainted

    @property
    def holds_a_place(self) -> bool:
        """Whether its change counts against maxUnavailable. One with an exemption does so while it is tainted."""
        return self.change is not None and (not self.change.exemption or self.is_tainted)

    @property
    def is_changing(self) -> bool:
        """Whether the node's change keeps other policies from starting on it. A failed one with no place does not."""
        if self.change is None:
            return False
        return self.change.exemption is not Exemption.FREED or not isinstance(self.phase, Failed)

    def has_started_operands(self, config: str) -> bool:
        """Whether the node is in a change whose operands have those settings. They are "" until it starts any."""
        return self.change is not None and self.change.operand_config == config

    def is_quarantined_from(self, digest: str) -> bool:
        """Whether its last quarantine was from that driver, in whichever attempt."""
        return self.quarantined.startswith(f"{digest}/")

    @property
    def is_disrupted(self) -> bool:
        return self.change is not None and self.change.disrupted

    @property
    def failure(self) -> Failure | None:
        return self.change.failure if self.change else None

    @property
    def is_taken_on(self) -> bool:
        """Whether the policy has a driver, an operand or a change on the node."""
        return bool(self.driver.loader or self.operands or self.change)

    @property
    def lacks_its_driver(self) -> bool:
        """Whether the node has been given a driver that is not known to be loaded."""
        return bool(self.driver) and not self.driver.loaded

    @property
    def at_rest(self) -> bool:
        return isinstance(self.phase, AtRest)

    @property
    def mending_due(self) -> float:
        """When a driver that was lost is loaded again: at once the first time, and then ever later."""
        losses = self.driver.losses
        return self.since + (min(_FIRST_PAUSE_SECONDS << (losses - 2), _LONGEST_PAUSE_SECONDS) if losses > 1 else 0)

    @property
    def resting_phase(self) -> Phase:
        return _SERVING if self.driver or self.operands else _UNMANAGED

    @property
    def loading_phase(self) -> Phase:
        return Reloading() if self.driver.ever_loaded else Loading()

    @property
    def staying(self) -> tuple[str, ...]:
        """The roles of the operands that run on while the rest of its lineup is stopped."""
        return self.phase.staying if isinstance(self.phase, Stopping) else ()

    def with_set_up(self, set_up: SetUp) -> "NodeState":
        """The state with its driver at that stage. A driver that needs no setting up stays as it is."""
        return self.with_driver(set_up=set_up) if self.driver.set_up else self

    def no_better_than(self, planned: "NodeState") -> "NodeState":
        """This state with the bad news of a planned one that is not stored yet, and none of its good news."""
        set_up = self.driver.set_up if planned.driver.is_ready else planned.driver.set_up
        return self.with_driver(loaded=self.driver.loaded and planned.driver.loaded, set_up=set_up)

    def with_driver(self, **changes: object) -> "NodeState":
        return self._replace(driver=self.driver._replace(**changes))  # type: ignore[arg-type]

    def with_change(self, **changes: object) -> "NodeState":
        """The state with those fields of its change replaced. A node that has no change stays as it is."""
        return self._replace(change=self.change._replace(**changes)) if self.change else self  # type: ignore[arg-type]


# Stored as no annotation at all.
EMPTY = NodeState()
