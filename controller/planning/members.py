"""The nodes that a policy concerns, each with its state."""

from controller.drivers.member import Member
from controller.drivers.selection import Rivals, untolerated
from controller.loaders.kmm import KMMLoader
from controller.objects.manifests import Builder
from controller.operands.plan import ROLES
from controller.snapshot.clock import Clock
from controller.snapshot.node import Node
from controller.snapshot.policy import Policy
from controller.snapshot.state import DAEMON_SET, EMPTY, LOADING, STEADY, State


def _recover(builder: Builder, kmm: KMMLoader, node: Node, now: float) -> State:
    """For a node with no annotation: Intel's operator set it up, or someone removed ours."""
    names, spec = builder.names, builder.policy.spec.kernel_module
    state = kmm.recover(node, manual=bool(spec and spec.manual)) or EMPTY
    if not state.loader and (digest := node.labels.get(names.load)):
        state = State(DAEMON_SET, digest, spec.module_name if spec else "", node.kernel, boot=node.boot)
        ready = names.ready in node.labels
        state = state._replace(ready=ready, proven=ready, phase=STEADY if ready else LOADING, since=now)
    for mode, role in ROLES.items():
        running = builder.snapshot.pods_by_node(role, names.child(role)).get(node.name, ())
        if node.labels.get(names.plugin) == mode or any(pod.adoptable for pod in running):
            return state._replace(plugin=mode)
    return state


def find_members(builder: Builder, oldest_first: list[Policy], clock: Clock) -> list[Member]:
    policy, names = builder.policy, builder.names
    rivals, kmm = Rivals(policy, oldest_first, names.namespace), KMMLoader(builder, clock)
    selector, annotation, members = policy.spec.selector.items(), names.state, []
    ours = {names.ready, names.load, names.kmm, names.plugin, names.monitor, names.passthrough}
    for node in builder.snapshot.nodes.values():
        state = node.states.get(annotation) or _recover(builder, kmm, node, clock.now)
        selected = selector <= node.labels.items()
        if selected or state != EMPTY or annotation in node.states or not ours.isdisjoint(node.labels):
            member = Member(node, state, selected)
            if selected and node.taints and not (state.loader or state.plugin or state.slot):
                member.obstacle = untolerated(policy.spec, node)
            if selected and len(oldest_first) > 1:
                member.obstacle = member.obstacle or rivals.conflict(node, state)
            members.append(member)
    return members
