"""No node is given a new driver until its image has passed a check. An upgrade waits for all of its images."""

from collections.abc import Callable, Mapping, Set
from typing import NamedTuple

from controller.drivers.desired_revision import DesiredRevision, Target
from controller.node.facts import Occupancy
from controller.objects.effects import CreatePod, Effect
from controller.rollout.managed_node import ManagedNode
from controller.snapshot.problem import Problem


class ImageCheck(NamedTuple):
    """A loader's check of one image."""

    passed: bool = False
    failure: Problem | None = None
    waiting: Problem | None = None
    # Loading it would take a module of the node's own out of the kernel.
    displaces: bool = False
    effects: tuple[Effect, ...] = ()
    # Where it runs, once it has a pod.
    node: str = ""
    # Every node that waits for the image has a fault of its own, so the check holds up no other image.
    is_moot: bool = False
    # Its node runs another build that an agent has loaded.
    replaces: bool = False

    @property
    def finds_a_module(self) -> bool:
        return self.displaces or self.replaces


# A check on a node that has a driver, and the two on nodes that have none. No result stands in for another's.
_ON_ANY_NODE, _ON_THE_FIRST, _ON_THE_LAST = range(3)
_READ_FOR_A_CHECK = 3
# Given a driver, the nodes that wait for it, and which of those checks this is.
ImageChecker = Callable[[Target, list[ManagedNode], int], ImageCheck]


class Checked(NamedTuple):
    """The check of one build's image, with the nodes that wait for it."""

    target: Target
    nodes: list[ManagedNode]
    is_first_install: bool
    result: ImageCheck
    # A node on which the check failed, or found less to replace, than on another.
    doubtful_node: str = ""
    has_first_loads: bool = True
    # Its pod is made once the pods of these nodes have been read, to find one with room.
    to_read: tuple[str, ...] = ()

    @property
    def displaces(self) -> bool:
        """Whether a first load would take out a module of the host's, or a driver that a deleted policy has left."""
        result = self.result
        is_left_behind = result.replaces and any(each.is_bare and each.node.name == result.node for each in self.nodes)
        return self.has_first_loads and (result.displaces or is_left_behind)

    @property
    def failure(self) -> Problem | None:
        cause, kernel, architecture = self.result.failure, self.target.driver.kernel, self.target.architecture
        return cause and Problem("ImageCheckFailed", f"For kernel {kernel} on {architecture}: {cause.message}")


class ImageChecks:
    """The outcome of all of one pass's image checks."""

    def __init__(self, checked: list[Checked], unready: Mapping[str, Problem], *, closed: bool = False) -> None:
        """`unready` has the nodes that must first compile the driver. With `closed`, only a good driver passes."""
        self.checked, self._unready, self._closed = checked, unready, closed
        self._unpassed = {each.target.key for each in checked if not each.result.passed}
        self.failed_keys = {each.target.key for each in checked if each.result.failure}
        open_checks = [each for each in checked if not each.result.passed and not each.result.is_moot]
        self._upgrade_passed = all(each.is_first_install for each in open_checks)
        self.are_pending = bool(open_checks) and not self.failed_keys
        self.doubtful_nodes = {each.doubtful_node for each in checked}
        self.displaces = any(each.displaces for each in checked)
        self.to_read = {name for each in checked for name in each.to_read}
        self.effects = [effect for each in checked for effect in each.result.effects]

    def allow(self, managed: ManagedNode) -> bool:
        """Whether the checks let the node be given its new driver, if it has one coming."""
        if (target := managed.desired.new_driver) is None:
            return True
        if self._closed or managed.node.name in self._unready:
            return self._closed and managed.desired.is_safe and managed.facts.revision.can_start_changes
        if target.driver.dkms and managed.state.is_disrupted:
            # It compiled before its drain, and what is left of the check is about other nodes.
            return True
        return target.key not in self._unpassed and (self._upgrade_passed or managed.is_first)

    def problems(self) -> dict[str, Problem]:
        """By node, why the check of its image has failed or is waiting."""
        found = ((each.nodes, each.result.failure or each.result.waiting) for each in self.checked)
        shared = {managed.node.name: problem for nodes, problem in found if problem for managed in nodes}
        return {**self._unready, **shared}


def check_images(
    revision: DesiredRevision,
    waiting: list[ManagedNode],
    known_to_load: set[str],
    check: ImageChecker,
    unready: Mapping[str, Problem],
    unreadable: Set[str],
) -> ImageChecks:
    if revision.halted or not revision.can_start_changes:
        return ImageChecks([], {}, closed=True)
    by_key: dict[str, tuple[Target, list[ManagedNode]]] = {}
    # A node can be both changing and waiting, and must not be asked for a second opinion on itself.
    for managed in {each.node.name: each for each in waiting}.values():
        desired = managed.desired
        if (
            desired.driver_differs
            and (target := desired.target)
            and target.key not in known_to_load
            and managed.node.up
        ):
            by_key.setdefault(target.key, (target, []))[1].append(managed)
    return ImageChecks([_where_there_is_room(_check(*each, check), unreadable) for each in by_key.values()], unready)


def _unfitness(managed: ManagedNode) -> tuple[bool, bool]:
    return managed.node.cordoned, managed.facts.pods.is_full(managed.node)


def _where_there_is_room(checked: Checked, unreadable: Set[str]) -> Checked:
    """Puts off creating a check's pod until its node's pods have been read, so that a node with room can be chosen."""
    effects = checked.result.effects
    chosen = {each.obj["spec"]["nodeName"] for each in effects if isinstance(each, CreatePod)} - set(unreadable)
    unread = (
        [each.node.name for each in checked.nodes if each.facts.pods.occupancy(each.node) is Occupancy.UNKNOWN]
        if chosen
        else []
    )
    if chosen.isdisjoint(unread) or len(checked.nodes) == 1:
        return checked
    result = checked.result._replace(effects=tuple(each for each in effects if not isinstance(each, CreatePod)))
    return checked._replace(result=result, to_read=(*chosen, *unread[:_READ_FOR_A_CHECK]))


def _check(target: Target, nodes: list[ManagedNode], check: ImageChecker) -> Checked:
    """Checks one build's image. A first driver is checked on two nodes, where there are two."""
    by_name = sorted(nodes, key=lambda each: each.node.name)
    nodes, from_the_last = sorted(by_name, key=_unfitness), by_name[::-1]
    if not all(each.is_first for each in nodes):
        # Only a node with no driver of any policy's can tell what a first load would replace.
        bare = [each for each in nodes if each.is_bare]
        result = check(target, bare + nodes, _ON_THE_FIRST if bare else _ON_ANY_NODE)
        return Checked(target, nodes, False, result, has_first_loads=bool(bare))
    # One odd node must neither keep the others from a first driver, nor hide that it replaces one of theirs.
    first = check(target, nodes, _ON_THE_FIRST)
    if len(nodes) == 1 or first.is_moot:
        return Checked(target, nodes, True, first)
    second = check(target, sorted(from_the_last, key=_unfitness), _ON_THE_LAST)
    effects = first.effects + second.effects
    if not (first.passed or first.failure) or not (second.passed or second.failure):
        return Checked(target, nodes, True, ImageCheck(waiting=first.waiting or second.waiting, effects=effects))
    if second.passed and (first.failure or (second.finds_a_module and not first.finds_a_module)):
        return Checked(target, nodes, True, second._replace(effects=effects), doubtful_node=first.node)
    return Checked(target, nodes, True, first._replace(effects=effects))
