"""The admin's own pod, which tests a changed node."""

from api import Json
from api.v1alpha1.upgrade import Verify
from controller.objects import one_shot_pods
from controller.objects.context import PlanContext
from controller.objects.effects import CreatePod, Effect, KeepPod
from controller.objects.manifests import EVERY_TAINT
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.pod import Pod
from controller.stored.digests import content_hash
from controller.stored.state import NodeState

_CLAIM = "device"
_RETRY_SECONDS = 10


def _name(context: PlanContext, verify: Verify, node: Node, state: NodeState) -> str:
    return context.names.child(f"{pods.VERIFY}-{content_hash([node.uid, node.boot, state.since, verify.dump()])}")


def find(context: PlanContext, verify: Verify, node: Node, state: NodeState) -> Pod | None:
    pod = context.snapshot.pods.get(_name(context, verify, node, state))
    return None if pod is None or pod.terminating else pod


def run(context: PlanContext, verify: Verify, node: Node, state: NodeState) -> list[Effect]:
    name = _name(context, verify, node, state)
    if not (pod := context.snapshot.pods.get(name)):
        return [CreatePod(one_shot_pods.bare_pod(context, name, pods.VERIFY, _spec(context, verify, node)))]
    # A kubelet refuses a pod whose device its plugin has yet to register. One that is not kept goes, and is made again.
    is_spent = pod.refused and context.clock.passed(pod.created + _RETRY_SECONDS)
    return [] if is_spent else [KeepPod(name)]


def _spec(context: PlanContext, verify: Verify, node: Node) -> Json:
    """It has no privilege and no token."""
    container: Json = {
        "name": pods.VERIFY,
        "image": verify.image,
        **{field: value for field, value in verify.dump().items() if field in ("command", "args", "env")},
        "resources": verify.resources.dump(),
        "securityContext": {"allowPrivilegeEscalation": False},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    placement: Json = {"nodeName": node.name}
    if verify.resource_claim_template_name:
        # Only the scheduler allocates a claim.
        term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
        placement = {
            "affinity": {
                "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            },
            "resourceClaims": [{"name": _CLAIM, "resourceClaimTemplateName": verify.resource_claim_template_name}],
        }
        container["resources"] = verify.resources.dump() | {"claims": [{"name": _CLAIM}]}
    return {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 10,
        "tolerations": EVERY_TAINT,
        **context.pull_secrets,
        **placement,
        **({"runtimeClassName": verify.runtime_class_name} if verify.runtime_class_name else {}),
        "containers": [container],
    }
