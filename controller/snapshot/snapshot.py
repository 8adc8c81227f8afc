"""Everything that one pass plans from."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from api import Json
from api.kinds import DAEMON_SET, EVENT, Kind
from controller.snapshot import pod_events
from controller.snapshot.changes import NodeTest, Selections
from controller.snapshot.heartbeats import Heartbeat
from controller.snapshot.memo import Memo
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.snapshot.policy import Policy
from controller.snapshot.problem import Problem
from controller.snapshot.workload import Busy, Workload
from controller.stored.lineup import Entry, described
from controller.stored.state import RefusedEviction


class Settings(NamedTuple):
    namespace: str
    agent_image: str
    operand_images: Mapping[str, str] = {}
    # Those of the operator's environment that name buildah's image, and proxies.
    build_variables: Mapping[str, str] = {}
    # The registry, perhaps with a folder, that every image is pulled from.
    mirror: str = ""
    # The kinds of monitoring object that the install has made, and the operator therefore does not.
    installed_monitoring: frozenset[str] = frozenset()


class Refusal(NamedTuple):
    message: str
    since: float


@dataclass
class Snapshot:
    settings: Settings
    policies: dict[str, Policy] = field(default_factory=dict)
    nodes: dict[str, Node] = field(default_factory=dict)
    pods: dict[str, Pod] = field(default_factory=dict)
    # What loaders and operands keep of the kinds that they watch, each in a form of its own.
    kept: dict[Kind, dict[str, Any]] = field(default_factory=dict)
    # Whole: the kinds that the operator writes.
    objects: dict[Kind, dict[str, Json]] = field(default_factory=dict)
    # True: served. False: absent. None: cannot be read, which must change nothing.
    served: dict[Kind, bool | None] = field(default_factory=dict)
    read_errors: dict[Kind, str] = field(default_factory=dict)
    # The fields that the cluster's version of a kind has in its spec, where a policy needs to know.
    spec_fields: dict[Kind, frozenset[str]] = field(default_factory=dict)
    # Of the kinds whose scope differs between distributions, those that are namespaced in this cluster.
    namespaced: frozenset[Kind] = frozenset()
    # The UID of the ClusterPolicy CRD.
    definition_uid: str = ""
    # Only for the nodes that a plan asked about.
    workloads: dict[str, list[Workload]] = field(default_factory=dict)
    workload_errors: dict[str, str] = field(default_factory=dict)
    heartbeats: dict[str, Heartbeat] = field(default_factory=dict)
    # Nodes whose taint the guard has refused in this pass.
    guarded_nodes: frozenset[str] = frozenset()
    # Nodes whose last write, or the last reading of whose pods, the API server refused.
    refused_nodes: frozenset[str] = frozenset()
    # By the label selector of a waitFor, and then by node: the pods that a watch shows.
    watched_jobs: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    # By policy and node, as the last plan left it.
    busy: dict[str, dict[str, Busy]] = field(default_factory=dict)
    # By policy, what the last plan left in Unread.in_use.
    in_use: dict[str, frozenset[str]] = field(default_factory=dict)
    # The API server's words on each write that it last refused, by policy and then by what was written.
    refusals: dict[str, dict[str, Refusal]] = field(default_factory=dict)
    # Its words in a dry run of a DaemonSet that does not exist yet, by its operand's version.
    refused_templates: dict[str, str] = field(default_factory=dict)
    # One of those refusals said so of the operator's namespace.
    namespace_is_terminating: bool = False
    # By the pod's UID.
    refused_evictions: dict[str, RefusedEviction] = field(default_factory=dict)
    # By UID, when this process first saw each node with a startup taint. The node's own times are another clock's.
    starting_since: dict[str, float] = field(default_factory=dict)
    # What the last pass worked out. A plan is the same with or without it.
    memo: Memo = field(default_factory=Memo)

    def get(self, kind: Kind, name: str) -> Json | None:
        return self.objects.get(kind, {}).get(name)

    @cached_property
    def _refused_pods(self) -> dict[str, Problem]:
        return pod_events.refusals(self.pods, self.kept.get(EVENT, {}).values())

    def why_no_pod(self, daemon_set: str) -> Problem | None:
        """What keeps a DaemonSet or Job of the operator's namespace from making its pods, if anything does."""
        return self._refused_pods.get(daemon_set)

    @cached_property
    def own_operands(self) -> dict[str, dict[str, Entry]]:
        """Those of every policy that have a DaemonSet: by the hash in their lineup, and then by name."""
        return described(self.objects.get(DAEMON_SET, {}).values())

    @cached_property
    def nodes_by_uid(self) -> dict[str, Node]:
        return dict(zip(map(attrgetter("uid"), self.nodes.values()), self.nodes.values(), strict=True))

    @cached_property
    def _selections(self) -> Selections:
        self.memo.leave(Selections, selections := Selections(self.nodes, self.memo.take(Selections)))
        return selections

    def nodes_where(self, test: NodeTest, *arguments: Hashable, also: Iterable[str] = ()) -> list[Node]:
        """The nodes for which `test(node, *arguments)` holds, and those named in `also`, by name.

        It takes no walk through the fleet if the test is the same function in every pass, and reads nothing else.
        """
        return [self.nodes[name] for name in sorted({*self._selections.where(test, *arguments), *also})]

    @cached_property
    def _pods_by_owner(self) -> dict[tuple[str, str], dict[str, list[Pod]]]:
        index: dict[tuple[str, str], dict[str, list[Pod]]] = defaultdict(dict)
        for pod in self.pods.values():
            by_node = index[pod.role, pod.owner]
            # Most nodes have one, and a list that is appended to takes room for four.
            by_node[pod.node] = [*by_node[pod.node], pod] if pod.node in by_node else [pod]
        return index

    def pods_by_node(self, role: str, owner: str) -> dict[str, list[Pod]]:
        return self._pods_by_owner.get((role, owner), {})

    def pods_of(self, role: str, owner: str) -> list[Pod]:
        return [pod for pods in self.pods_by_node(role, owner).values() for pod in pods]
