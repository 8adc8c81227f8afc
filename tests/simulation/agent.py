"""The agent, in a pod of ours. A DaemonSet's pod that fails runs it again; a bare pod does not."""

import orjson

from controller.node.stack import AWAITING_DEPENDENCY
from controller.snapshot.pod import OUT_OF_TURN, SUCCEEDED, Report
from controller.snapshot.problem import Problem
from tests.simulation import kernel
from tests.simulation.host import FROM_HOST, Build, fate

LOADER = "DaemonSet"


def run(world, host, process):
    pod, boot = process.pod, host.node.boot
    # Of the failures, only these can pass by themselves.
    has_passed = {"ModuleInUse": not host.busy, AWAITING_DEPENDENCY: not any(map(host.awaits, process.awaited))}
    tries_again = process.daemon_set and pod.report and has_passed.get(pod.report.reason)
    has_run = process.boot == boot or (pod.report and not process.daemon_set)
    if (has_run and not tries_again) or world.dawdles(host):
        return
    process.boot = boot
    containers = process.spec["initContainers"]
    image, (_, action, request) = containers[0]["image"], containers[-1]["command"]
    request = orjson.loads(request) | {"onHostNetwork": process.spec.get("hostNetwork", False)}
    image = FROM_HOST if request.get("source") == "Host" else image
    if "pull" in request and host.name in world.cut_off:
        process.boot = ""
        return
    if fate(image) == "missing":
        world.oracle.troubled(host)
        world.edit_pod(host, process, waiting=Problem("ImagePullFailed", f"Image {image} cannot be pulled."))
        return
    action = "pull" if "pull" in request else action
    process.first_boot = process.first_boot or boot
    process.awaited = list(filter(host.awaits, request.get("beneath", ()))) if action == "load" else []
    if "inThisBootOnly" in request and process.first_boot != boot:
        reason, details = OUT_OF_TURN, None
    elif process.awaited:
        reason, details = AWAITING_DEPENDENCY, None
    else:
        reason, details = _ACTIONS[action](world, host, request, image, process.policy)
    world.log(f"{host.name}: agent {action} {image}: {reason or 'never ends'} {details or ''}")
    if reason not in (SUCCEEDED, "NoDevice"):
        world.oracle.troubled(host)
    if reason != kernel.NEVER:
        done = reason == SUCCEEDED
        process.healthy = done and bool(process.daemon_set)
        report = Report(boot, reason, "", details)
        world.edit_pod(host, process, report=report, agent_done=done, ready=process.healthy, unready_since=None)
        for other in world.hosts.values() if action in ("kvm", "passthrough") else ():
            other.stirred = True


def _refusal(host, request, image):
    if request["kernel"] != host.node.kernel and "upcoming" not in request:
        return "KernelMismatch"
    return "WrongKernel" if fate(image) == "misbuilt" else ""


def _check(world, host, request, image, policy):
    if "note" in request:
        return SUCCEEDED, None
    if "unload" in request:
        return "ModuleInUse" if host.busy and request["unload"] in host.modules else SUCCEEDED, None
    if refusal := _refusal(host, request, image):
        return refusal, None
    there = [host.modules[module] for module in request["remove"] if module in host.modules]
    found = {
        "displaces": [build.module for build in there if build.loader != LOADER],
        "replaces": [build.module for build in there if build.loader == LOADER and build.image != image],
    }
    return SUCCEEDED, {key: modules for key, modules in found.items() if modules} or None


def _build(request, image, policy):
    settings = tuple(request["parameters"]), tuple(request["order"]), request["firmware"]
    modules = tuple((each["name"], *each["parameters"]) for each in request.get("modules", ()))
    further = modules, tuple(request.get("blacklist", ())), request["onHostNetwork"]
    return Build(request["module"], image, *settings, LOADER, policy, further)


def _load(world, host, request, image, policy):
    module = request["module"]
    build, before = _build(request, image, policy), host.modules.get(module)
    host.kept_once.pop(module, None)
    if refusal := _refusal(host, request, image):
        return refusal, None
    world.oracle.claiming(host, build)
    if before and (before.content, before.loader) == (build.content, LOADER):
        host.modules[module] = build
        host.booted_with.discard(module)
        return SUCCEEDED, None
    if "noLiveSwap" in request and before and before.loader == LOADER:
        return "ModuleInUse", None
    if (outcome := kernel.unload(world, host, module, policy)) != SUCCEEDED:
        return outcome, None
    host.booted_with.discard(module)
    outcome = kernel.insert(world, host, build)
    if before and outcome not in (SUCCEEDED, kernel.NEVER):
        host.modules[module] = before
    return outcome, None


def _prove(world, host, request, image, policy):
    running = host.image(request["module"])
    return _refusal(host, request, image) or {image: SUCCEEDED, "": "WrongModule"}.get(running, "UnknownBuild"), None


def _unload(world, host, request, image, policy):
    """It unloads what an agent loaded, and with `order` what a KMM that is gone left loaded."""
    module = request["module"]
    build = host.modules.get(module)
    if build and (build.loader == LOADER or (build.image and "order" in request)):
        outcome = kernel.unload(world, host, module, policy)
        if outcome != SUCCEEDED:
            return outcome, None
    for name in (module, *request.get("restore", ())):
        kernel.restore(host, name)
    return _keep(world, host, {"module": module}, image, policy)


def _keep(world, host, request, image, policy):
    module = request["module"]
    host.kept_once.pop(module, None)
    if request.get("once"):
        host.kept_once[module] = _build(request, image, policy), host.node.kernel, request["beneath"]
    elif "digest" in request and not host.image(module):
        return "WrongModule", None
    elif "digest" in request:
        host.kept[module] = host.modules[module], host.node.kernel, request["beneath"]
    else:
        host.kept.pop(module, None)
        host.confirmed.pop(module, None)
    return SUCCEEDED, None


def _ready_for_a_drain(world, host, request, image, policy):
    is_refused = host.has_tunnel and "replacesLive" in request and request["module"] in host.modules
    return "ModuleInUse" if is_refused else SUCCEEDED, None


def _seal(world, host, request, image, policy):
    host.sealed |= request["boot"] == host.node.boot
    return SUCCEEDED, None


def _reboot(world, host, request, image, policy):
    if request["boot"] != host.node.boot:
        return SUCCEEDED, None
    for module, (_, _, beneath) in (host.kept | host.confirmed).items():
        if module != request["module"] and host.image(module):
            host.kept_once[module] = host.modules[module], host.node.kernel, beneath
    kernel.shut_down(world, host, policy)
    # The host can go before the kubelet has reported, and then the pod runs again after the boot.
    return kernel.NEVER if world.chance(0.5) else SUCCEEDED, None


def _succeed(world, host, request, image, policy):
    return SUCCEEDED, None


def _passthrough(world, host, request, image, policy):
    return "NoDevice" if request["devices"] else SUCCEEDED, None


_ACTIONS = {
    "check": _check,
    "load": _load,
    "prove": _prove,
    "unload": _unload,
    "seal": _seal,
    "reboot": _reboot,
    "pull": _ready_for_a_drain,
    "keep": _keep,
    "kvm": _succeed,
    "services": _succeed,
    "passthrough": _passthrough,
}
