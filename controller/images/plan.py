"""What one policy's drivers need made or checked, for the kernels that its nodes run and for those to come."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

from api import labels
from controller.drivers.desired_revision import DesiredRevision, Target
from controller.drivers.resolve import Driver, unmapped
from controller.drivers.revision import Revision
from controller.images.builds import Builds, Order
from controller.images.compiles import Compiles, compile_on
from controller.loaders import agent
from controller.loaders.daemonset.loader import DAEMON_SET
from controller.loaders.interface import Loader
from controller.loaders.kmm.own_builds import ignored_by_kmm
from controller.node.facts import BUILD_PENDING
from controller.objects import build_limits
from controller.objects.context import PlanContext
from controller.objects.effects import Child, Effect
from controller.rollout.image_checks import ImageCheck
from controller.rollout.managed_node import ManagedNode, every_node
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem

_CHECKING = "Checking"
# Some kernels end in their architecture, under either of its names.
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", **{n: n for n in ("amd64", "arm64", "ppc64le", "s390x")}}


class Images:
    def __init__(self, context: PlanContext, revision: DesiredRevision, nodes: list[ManagedNode]) -> None:
        self._context, self._revision, spec = context, revision, context.policy.spec.kernel_module
        self._coming = list(dict.fromkeys(spec.upcoming_kernels)) if spec and not revision.deleting else []
        good = revision.last_good.revision if revision.last_good else None
        makes_drivers = _makes_drivers(revision.revision) or _makes_drivers(good)
        has_work = self._coming or makes_drivers
        managed = [each for each in nodes if each.selected and each.node.kernel] if has_work else []
        managed.sort(key=lambda each: _live_ones_first(each.node))
        self._nodes = sorted(every_node(managed, context.snapshot.nodes), key=_live_ones_first)
        self._known_to_load = revision.fate.ledger.proven | _loaded_keys(managed)
        orders = self._orders()
        ordered = {each.driver.image for each in orders}
        stopgaps = [each for each in self._stopgap_orders(managed) if each.driver.image not in ordered]
        self._builds = Builds(context, revision, stopgaps + orders, self._nodes)
        self._compiles = self._compile_for(managed)
        self.effects: list[Effect] = [Child(build_limits.priority_class(context))] if makes_drivers else []
        self.effects += [*self._builds.effects, *ignored_by_kmm(context, revision.revision)]
        self.effects += (effect for each in self._compiles.values() for effect in each.effects)
        # By node, why it may not yet be given its new driver.
        self.unready = {name: why for each in self._compiles.values() for name, why in each.unready.items()}
        self.unready |= self._awaiting_builds(managed)
        # By kernel. None for one that is ready.
        self.upcoming = {kernel: self._check_ahead(kernel) for kernel in self._coming}

    def check(self, target: Target, waiting: list[ManagedNode], opinion: int, loader: Loader) -> ImageCheck:
        """The loader's own check, once whatever we make of the image has been made."""
        driver = target.driver
        if driver.dkms:
            compiles = self._compiles.get(target.key)
            return compiles.verdict if compiles else ImageCheck(passed=True)
        if not driver.built or target.loader != DAEMON_SET:
            return self._builds.checked(driver, lambda _: loader.check_image(target, waiting, opinion))
        nodes = [each.node for each in waiting]
        return self._builds.checked(driver, partial(self._check_on, nodes, driver, opinion, {}))

    def _check_on(
        self, nodes: list[Node], driver: Driver, opinion: int, extra: dict[str, object], edition: str
    ) -> ImageCheck:
        if edition and labels.REBUILD in self._context.policy.annotations:
            # The node may have the image that the tag named before.
            driver = replace(driver, pull_policy="Always")
        return agent.check_image(self._context, driver, nodes, self._revision, [opinion, edition], **extra)

    def _orders(self) -> list[Order]:
        """With no pushSecret KMM builds for the kernels that its nodes run, and for no others."""
        revision = self._revision.revision
        running = {(node.kernel, node.architecture): node for node in reversed(self._nodes)}
        platforms: dict[tuple[str, str], Node | None] = dict(sorted(running.items()))
        platforms = platforms if revision.loader == DAEMON_SET or self._context.push_secret else {}
        for kernel in self._coming:
            if not any(kernel == each for each, _ in running):
                platforms |= {(kernel, node.architecture): None for node in self._examples(kernel)}
        drivers = ((revision.driver(kernel), arch, node) for (kernel, arch), node in platforms.items())
        return [
            Order(
                revision.spec, driver, arch, node, 0 if self._is_the_way_back(driver) else self._context.policy.rebuild
            )
            for driver, arch, node in drivers
            if revision.spec and driver and driver.built
        ]

    def _is_the_way_back(self, driver: Driver) -> bool:
        """Such an image must stay as it was tried. The Dockerfile may have changed for the revision after it."""
        good = self._revision.last_good
        way_back = good.revision.driver(driver.kernel) if good and not self._revision.fate.good else None
        return way_back is not None and way_back.image == driver.image

    def _stopgap_orders(self, nodes: list[ManagedNode]) -> list[Order]:
        """For the nodes that are to have the last good driver while another is on trial."""
        good = self._revision.last_good
        if not good or not (spec := good.revision.spec):
            return []
        examples: dict[Target, Node] = {}
        for managed in nodes:
            if (target := managed.desired.new_driver) and target != self._revision.target(managed.node):
                examples.setdefault(target, managed.node)
        ours = ((each, node) for each, node in examples.items() if each.driver.built and each.loader == DAEMON_SET)
        its_own = ((each, node) for each, node in ours if each.driver == good.revision.driver(each.driver.kernel))
        return [Order(spec, each.driver, each.architecture, node) for each, node in its_own]

    def _awaiting_builds(self, nodes: list[ManagedNode]) -> dict[str, Problem]:
        """A driver that some node runs has an image, whatever a Job has yet to say."""
        wanted = ((each.node.name, each.desired.new_driver) for each in nodes if not each.state.is_disrupted)
        new = ((name, target) for name, target in wanted if target and target.key not in self._known_to_load)
        return {name: why for name, target in new if (why := self._builds.why_absent(target.driver.image))}

    def _compile_for(self, nodes: list[ManagedNode]) -> dict[str, Compiles]:
        """A node that is out already compiles as it loads."""
        waiting: dict[Target, list[Node]] = defaultdict(list)
        for managed in () if self._revision.halted else nodes:
            target = managed.desired.new_driver
            if target and target.driver.dkms and managed.node.up and not managed.state.is_disrupted:
                waiting[target].append(managed.node)
        drained = (each.desired.target for each in nodes if each.state.is_disrupted)
        compiled = self._known_to_load | {target.key for target in drained if target}
        compile_driver = partial(compile_on, self._context, self._revision)
        return {
            target.key: compile_driver(target.driver, on, runs_elsewhere=target.key in compiled)
            for target, on in waiting.items()
        }

    def _candidates(self, kernel: str) -> list[Node]:
        """The nodes that are up, and could come to run that kernel."""
        named = next((name for word, name in _ARCHITECTURES.items() if re.search(rf"[-.]{word}\b", kernel)), None)
        return [node for node in self._nodes if node.up and named in (None, node.architecture)]

    def _examples(self, kernel: str) -> list[Node]:
        """One for each architecture."""
        return list({node.architecture: node for node in reversed(self._candidates(kernel))}.values())

    def _check_ahead(self, kernel: str) -> Problem | None:
        if not (driver := self._revision.revision.driver(kernel)):
            return unmapped(kernel)
        if not (nodes := self._candidates(kernel)):
            return Problem("NoNodesSelected", "No node that could run it is up, so it cannot be checked.")
        if driver.dkms:
            compiles = compile_on(self._context, self._revision, driver, nodes, upcoming=True)
            self.effects += compiles.effects
            problems = [Problem(why.reason, f"On {name}: {why.message}") for name, why in compiles.unready.items()]
        else:
            checks = [
                self._builds.checked(driver, partial(self._check_on, [node], driver, 0, {"upcoming": True}))
                for node in self._examples(kernel)
            ]
            self.effects += (effect for each in checks for effect in each.effects)
            checking = Problem(_CHECKING, f"{driver.origin} is being checked.")
            problems = [each.failure or each.waiting or checking for each in checks if not each.passed]
        return min(problems, key=is_under_way, default=None)


def _live_ones_first(node: Node) -> tuple[bool, str]:
    return not node.up, node.name


def _makes_drivers(revision: Revision | None) -> bool:
    mappings = revision.spec.mappings if revision and revision.spec else ()
    return any(each.build or each.sign or each.dkms for each in mappings)


def _loaded_keys(nodes: list[ManagedNode]) -> frozenset[str]:
    settled = (each.desired for each in nodes if each.state.driver.loaded and not each.desired.driver_differs)
    return frozenset(each.target.key for each in settled if each.target)


def is_under_way(problem: Problem) -> bool:
    return problem.reason in (_CHECKING, BUILD_PENDING)
