"""What any loader can have the agent do: load or prove a driver, check or pull its image, or unload it."""

from functools import partial

import orjson

from api import Json, labels
from controller.drivers.desired_revision import DesiredRevision
from controller.drivers.resolve import Command, Driver
from controller.loaders import dkms
from controller.node import at_boot
from controller.node.facts import MODULE_IN_USE, LoaderObservation
from controller.objects import build_limits, one_shot_pods
from controller.objects.agent_pod import INIT_RESOURCES, WORK_MOUNT, agent_pod
from controller.objects.context import PlanContext
from controller.objects.effects import Effect, Warn
from controller.objects.manifests import LOCKED_DOWN
from controller.objects.one_shot_pods import Result
from controller.operands.pulls import outcome as pull_outcome
from controller.rollout.image_checks import ImageCheck
from controller.rollout.pulls import Pull
from controller.snapshot import pod as pods
from controller.snapshot.node import Node
from controller.snapshot.problem import Problem
from controller.stored.phases import Stopping
from controller.stored.state import NodeState

# The kernel and the firmware path arrive as arguments, and are never part of the script.
_COPY = """set -e
for folder in /opt/lib/modules/*; do echo "${folder##*/}"; done > /work/kernels
for kernel in "$1" "${1%+}"; do
  if [ -d "/opt/lib/modules/$kernel" ]; then cp -Rf "/opt/lib/modules/$kernel/." /work/modules; break; fi
done
if [ -n "$2" ] && [ -d "$2" ]; then cp -RfL "$2/." /work/firmware; fi
"""
# What a node can say against a change, before it is drained for it.
_REFUSALS = (MODULE_IN_USE, "CannotLoadAtBoot", "HostOptionsDropped")
_WARNINGS = ("FirmwareNotFound", "NotLoadedAtBoot")


def _copy_container(driver: Driver) -> Json:
    return {
        "name": pods.COPY_CONTAINER,
        "image": driver.image,
        "imagePullPolicy": driver.pull_policy,
        "command": ["/bin/sh", "-c", _COPY, "copy", driver.kernel, driver.firmware],
        "resources": INIT_RESOURCES,
        "securityContext": {**LOCKED_DOWN, "runAsUser": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [WORK_MOUNT],
    }


def _network(driver: Driver | None) -> Json:
    return {"hostNetwork": True} if driver and driver.host_network else {}


def driver_pod(context: PlanContext, action: str, driver: Driver, **extra: object) -> Json:
    """The spec of a pod in which the driver's image, if any, copies its files out, and the agent then acts on them.

    `extra` is added to the agent's request.
    """
    request = {
        "digest": driver.digest,
        "kernel": driver.kernel,
        "module": driver.module,
        "order": driver.order,
        "remove": driver.remove,
        "parameters": driver.parameters,
        "firmware": driver.firmware,
        **({} if driver.require_devices is None else {"requireDevices": driver.require_devices}),
        **driver.further_settings,
        # For the head of the blacklist's file.
        **({"policy": context.policy.name} if driver.blacklist else {}),
        **({"build": dkms.build_key(driver)} if driver.dkms else {}),
        **extra,
    }
    pod = partial(agent_pod, context, action, request, stays=action in ("load", "prove"))
    if not driver.dkms:
        return pod(before=_copy_container(driver) if driver.image else None) | _network(driver)
    compiling = pod(before=dkms.container(driver, build_limits.limits_of(context))) | _network(driver)
    priority = {"priorityClassName": build_limits.PRIORITY_CLASS} if action == "check" else {}
    return compiling | priority | {"volumes": [*compiling["volumes"], dkms.HOST_USR.volume()]}


def retry_of(context: PlanContext) -> Json:
    """The policy's retry annotation, as part of a request to load.

    Each new value lifts the node's own bar on a build.
    """
    return {"retry": labels.short_hash(context.policy.retry)} if context.policy.retry else {}


def warnings_in(details: Json | None) -> tuple[Effect, ...]:
    """The warnings in the details of an agent's report."""
    found = (details or {}).get("warnings", {})
    return tuple(Warn(reason, str(found[reason]), "kernelModule") for reason in _WARNINGS if reason in found)


def _hook_in(request: Json, key: str) -> Command | None:
    return Command(request[key]["image"], tuple(request[key]["command"])) if key in request else None


def driver_in(pod: Json) -> Driver:
    """The driver that a pod's spec was made for. It is the inverse of `driver_pod`."""
    by_name = {container["name"]: container for container in pod["initContainers"]}
    request = orjson.loads(by_name[pods.AGENT_CONTAINER]["command"][-1])
    copy = {"image": ""} if request.get("source") == "Host" else by_name[pods.COPY_CONTAINER]
    remove, order, parameters = (tuple(request[key]) for key in ("remove", "order", "parameters"))
    return Driver(
        request["kernel"],
        copy["image"],
        request["module"],
        remove,
        order,
        parameters,
        request["firmware"],
        tuple((each["name"], tuple(each["parameters"])) for each in request.get("modules", ())),
        tuple(request.get("blacklist", ())),
        request.get("hostNetwork", False),
        copy.get("imagePullPolicy", Driver.pull_policy),
        dkms="build" in request,
        post_load=_hook_in(request, "postLoad"),
        pre_unload=_hook_in(request, "preUnload"),
        host_services=tuple(request.get("hostServices", ())),
    )


def check_pod(context: PlanContext, driver: Driver, **extra: object) -> Json:
    # What a dependent needs from beneath may come only with a driver that the node has yet to get.
    stacked = {"stacked": True} if context.policy.spec.depends_on else {}
    return driver_pod(context, "check", driver, **extra, **stacked)


def check_image(
    context: PlanContext, driver: Driver, nodes: list[Node], revision: DesiredRevision, opinion: object, **extra: object
) -> ImageCheck:
    """Has the agent check the image on the first of the nodes, or on the next if the pod does not start there.

    Each `opinion` is a separate check.
    """
    identity = [driver.digest, nodes[0].architecture, revision.fate.attempt, context.image_access, opinion, extra]
    spec, timeout = partial(check_pod, context, driver, **extra), revision.load_timeout
    result = one_shot_pods.run_on_any(context, pods.CHECK, identity, nodes, spec, revision.fate.since, timeout)
    failure, waiting = result.failure, result.waiting
    if waiting and waiting.reason == "ImagePullFailed":
        failure = waiting
    elif result.since and context.clock.overdue(result.since, timeout):
        failure = waiting or Problem("CheckTimeout", f"The check of {driver.origin} did not finish in time.")
    displaces, replaces = (bool(result.details.get(key)) for key in ("displaces", "replaces"))
    effects = (*result.effects, *warnings_in(result.details))
    return ImageCheck(result.done, failure, waiting, displaces, effects, result.node, replaces=replaces)


def readying_pod(context: PlanContext, driver: Driver, *, pulls: bool, **questions: object) -> Json:
    """The spec of a pod that has the node pull the images that the load needs, and asks the agent those questions."""
    unpack = _copy_container(driver) | {"command": ["/bin/sh", "-c", ":"]} if pulls else None
    request = {"pull": True, "module": driver.module, **questions}
    return agent_pod(context, "check", request, before=unpack, stays=False) | _network(driver)


def ready_node(
    context: PlanContext, driver: Driver, node: Node, revision: DesiredRevision, *, pulls: bool, **questions: object
) -> Pull:
    """Has a node pull the image before its drain, and say if it cannot take the change."""
    if driver.at_boot:
        questions["atBoot"] = True
    if not revision.changes_at_boot:
        questions["replacesLive"] = [*driver.remove, *driver.blacklist, *(name for name, _ in driver.modules if pulls)]
    identity = ["pull", driver.image, node.name, revision.fate.attempt, context.image_access, questions]
    spec = partial(readying_pod, context, driver, pulls=pulls, **questions)
    run = one_shot_pods.run(context, pods.CHECK, identity, node, spec, since=revision.fate.since)
    if run.effects and run.failure and run.failure.reason in _REFUSALS:
        return Pull(has_begun=True, failure=run.failure, effects=run.effects)
    return pull_outcome(context, run, driver.image, revision)


def _run(context: PlanContext, role: str, node: Node, state: NodeState, action: str, request: Json) -> Result:
    spec = partial(agent_pod, context, action, request, stays=False)
    return one_shot_pods.run(context, role, [node.name, state.since], node, spec, since=state.since)


def do_nothing(context: PlanContext, node: Node, state: NodeState) -> Result:
    """Runs a pod that does nothing, to learn whether one of ours can run on the node at all."""
    return _run(context, pods.CHECK, node, state, "check", {"pull": True})


def _services_of(driver: Driver | None) -> Json:
    return {"hostServices": driver.host_services} if driver and driver.host_services else {}


def stop_services(context: PlanContext, node: Node, state: NodeState, units: list[str], modules: list[str]) -> Result:
    """Stops the host's units ahead of an unload by KMM.

    The next agent that proves or unloads one of the modules starts them again.
    """
    return _run_apart(context, node, state, "services", {"stop": units, "for": modules})


def start_services(context: PlanContext, node: Node, state: NodeState) -> Result:
    return _run_apart(context, node, state, "services", {})


def _run_apart(context: PlanContext, node: Node, state: NodeState, action: str, request: Json) -> Result:
    """Runs the agent in a pod that is named for its request, so that it can run beside another in the same phase."""
    spec = partial(agent_pod, context, action, request, stays=False)
    return one_shot_pods.run(context, pods.CHECK, [node.name, state.since, request], node, spec, since=state.since)


def note(context: PlanContext, node: Node, state: NodeState, driver: Driver | None, *, with_image: bool) -> Result:
    """Has the agent record what KMM's load will displace: the devices, and firmware that the image overwrites."""
    request = {"note": state.driver.module, "remove": driver.remove if driver else ()} | _services_of(driver)
    copy = _copy_container(driver) if driver and with_image else None
    spec = partial(agent_pod, context, "check", request, before=copy, stays=False)
    return one_shot_pods.run(context, pods.CHECK, ["note", node.name, state.since], node, spec, since=state.since)


def keep(
    context: PlanContext, node: Node, state: NodeState, kept: str, driver: Driver | None, beneath: list[str]
) -> Result:
    """The agent sets what the host loads at boot: `driver`, or nothing."""

    def pod() -> Json:
        if driver and at_boot.is_for_one_boot(kept):
            extra = {"once": True, "beneath": beneath, "stacked": bool(beneath)} | retry_of(context)
            return driver_pod(context, "keep", driver, **extra)
        request: Json = {"module": state.driver.module, "beforeReboot": isinstance(state.phase, Stopping)}
        if driver:
            request |= {"digest": driver.digest, "remove": [*driver.remove, *driver.blacklist], "beneath": beneath}
        return agent_pod(context, "keep", request, stays=False)

    return one_shot_pods.run(context, pods.CHECK, ["keep", node.name, state.since, kept], node, pod, since=state.since)


def note_devices_for(context: PlanContext, node: Node, state: NodeState, successor: str) -> Result:
    """The agent records the devices of a node that still has its outgoing driver."""
    return _run_apart(context, node, state, "check", {"note": successor, "remove": [state.driver.module]})


def probe(context: PlanContext, node: Node, state: NodeState, driver: Driver | None) -> LoaderObservation:
    """The agent says whether the module could be unloaded now."""
    request = {"unload": state.driver.module, "with": driver.order if driver else ()}
    run = _run(context, pods.CHECK, node, state, "check", request)
    return LoaderObservation(idle=run.done, failure=run.failure, waiting=run.waiting, effects=run.effects)


def unload(
    context: PlanContext, node: Node, state: NodeState, driver: Driver | None = None, /, **extra: object
) -> LoaderObservation:
    """The agent unloads what it loaded, and brings back what that displaced. `extra` is added to its request."""

    def pod() -> Json:
        request = {"module": state.driver.module, **extra} | _services_of(driver)
        return agent_pod(context, "unload", request, stays=False) | _network(driver)

    run = one_shot_pods.run(context, pods.UNLOAD, [node.name, state.since], node, pod, since=state.since)
    return LoaderObservation(released=run.done, failure=run.failure, waiting=run.waiting, effects=run.effects)


def seal(context: PlanContext, node: Node, state: NodeState) -> LoaderObservation:
    """The agent forbids all loads and unloads until the next boot."""
    request = {"boot": node.boot}
    run = one_shot_pods.run(
        context,
        pods.REBOOT,
        [node.name, state.since, request],
        node,
        lambda: agent_pod(context, "seal", request, stays=False),
    )
    return LoaderObservation(sealed=run.done, failure=run.failure, waiting=run.waiting, effects=run.effects)


def reboot(context: PlanContext, node: Node, state: NodeState) -> LoaderObservation:
    """The agent has the host's init reboot it, unless it has done so since the change's boot."""
    if not state.change or node.boot != state.change.boot:
        return LoaderObservation()

    def pod() -> Json:
        request = {"boot": node.boot, "module": state.driver.module}
        return agent_pod(context, "reboot", request, stays=False) | {"hostPID": True}

    run = one_shot_pods.run(context, pods.REBOOT, [node.name, state.since, "reboot"], node, pod)
    return LoaderObservation(failure=run.failure, waiting=run.waiting, effects=run.effects)
