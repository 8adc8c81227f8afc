"""The pods that pull an operand's images to a node, ahead of its change."""

from functools import partial

from api import Json
from controller.drivers.desired_revision import DesiredRevision
from controller.objects import one_shot_pods
from controller.objects.agent_pod import INIT_RESOURCES, WORK_MOUNT
from controller.objects.context import PlanContext
from controller.objects.effects import KeepPod
from controller.objects.manifests import EVERY_TAINT, LOCKED_DOWN
from controller.objects.one_shot_pods import Result
from controller.rollout.image_checks import ImageCheck
from controller.rollout.pulls import Pull
from controller.snapshot.mirror import at
from controller.snapshot.node import Node
from controller.snapshot.pod import PULL, containers_of
from controller.snapshot.problem import Problem

# An image may have no program but its own, which must not run. So it is lent a static one, that does nothing here.
_LEND, _IDLE = ["cp", "/sbin/ldconfig", "/work/idle"], ["/work/idle", "--version"]


def _container(name: str, image: str, command: list[str], pull_policy: str = "IfNotPresent") -> Json:
    fields = {"resources": INIT_RESOURCES, "securityContext": LOCKED_DOWN, "volumeMounts": [WORK_MOUNT]}
    return {"name": name, "image": image, "imagePullPolicy": pull_policy, "command": command, **fields}


def pull_pod(context: PlanContext, pod: Json) -> Json:
    """For an operand with that pod. Its account and its own secrets may be what lets it pull."""
    images = {str(each.get("image")): each.get("imagePullPolicy") == "Never" for each in containers_of(pod)}
    secrets = [*at(pod, "imagePullSecrets"), *context.pull_secrets.get("imagePullSecrets", ())]
    account = pod.get("serviceAccountName") or pod.get("serviceAccount")
    return {
        **({"serviceAccountName": account} if account else {}),
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "tolerations": EVERY_TAINT,
        "imagePullSecrets": list({each.get("name"): each for each in secrets}.values()),
        "initContainers": [_container("lend", context.snapshot.settings.agent_image, _LEND)],
        "containers": [
            _container(f"{PULL}-{number}", image, _IDLE, "Never" if is_local else "IfNotPresent")
            for number, (image, is_local) in enumerate(images.items())
        ],
        "volumes": [{"name": WORK_MOUNT["name"], "emptyDir": {}}],
    }


def pull(context: PlanContext, pod: Json, node: Node, revision: DesiredRevision) -> Pull:
    spec = pull_pod(context, pod)
    identity = [node.name, revision.fate.attempt, spec]
    run = one_shot_pods.run(context, PULL, identity, node, partial(dict, spec), since=revision.fate.since)
    return outcome(context, run, _images_in(spec), revision)


def check(context: PlanContext, pod: Json, nodes: list[Node], revision: DesiredRevision) -> ImageCheck:
    """Whether the images can be pulled, on the first of the nodes or the next where the pod does not start."""
    spec, since = pull_pod(context, pod), revision.fate.since
    identity = [nodes[0].architecture, revision.fate.attempt, spec]
    run = one_shot_pods.run_on_any(context, PULL, identity, nodes, partial(dict, spec), since, revision.load_timeout)
    pulled = outcome(context, run, _images_in(spec), revision) if run.effects else Pull()
    return ImageCheck(pulled.is_over, pulled.failure, effects=run.effects, node=run.node)


def _images_in(spec: Json) -> str:
    return ", ".join(each["image"] for each in spec["containers"])


def outcome(context: PlanContext, run: Result, image: str, revision: DesiredRevision) -> Pull:
    """Whatever else than the pull keeps a pod from running says nothing, so the change then goes ahead without it."""
    if not run.effects:
        in_the_way = Problem("ImagePullFailed", f"An earlier pod that was to pull {image} has not ended yet.")
        return Pull(has_begun=True, failure=in_the_way)
    has_begun = any(isinstance(effect, KeepPod) for effect in run.effects)
    if run.waiting and run.waiting.reason == "ImagePullFailed":
        return Pull(has_begun, failure=run.waiting, effects=run.effects)
    if run.done or run.failure or run.waiting:
        return Pull(has_begun, is_over=True, effects=run.effects, cannot_start=run.waiting is not None)
    if run.since and context.clock.overdue(run.since, revision.load_timeout):
        slow = Problem("ImagePullFailed", f"Image {image} was not pulled within {revision.upgrade.load_timeout}.")
        return Pull(has_begun, failure=slow, effects=run.effects)
    return Pull(has_begun, effects=run.effects)
