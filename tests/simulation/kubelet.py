"""The DaemonSet controller, the kubelet and the scheduler, for one host."""

from api import kinds, labels
from controller.operands.intel.gpus import DRA_PLUGIN, MONITOR
from controller.snapshot.pod import DRIVER_OPERAND, POST_LOAD, PRE_UNLOAD, PULL, VERIFY
from controller.snapshot.problem import Problem
from tests.simulation import agent, whole_driver
from tests.simulation.host import BYSTANDER, DEVICE_OF, FUSES, PLUGINS, THEIRS, Job, fate
from tests.simulation.operator import AGENT_IMAGE

GPUS_A_HOST = 2
_OFFERED = (("gpu.intel.com/xe", str(GPUS_A_HOST)),)
_BY_ROLE = {
    PULL: whole_driver.pull,
    POST_LOAD: whole_driver.run_hook,
    PRE_UNLOAD: whole_driver.run_hook,
    DRIVER_OPERAND: whole_driver.run_driver_operand,
}


def sync_host(world, host):
    _sync_daemon_sets(world, host)
    if not host.is_alive or host.stalled:
        return
    for process in list(host.processes.values()):
        if process.pod.terminating:
            _end(world, host, process)
        elif run := _BY_ROLE.get(process.pod.role):
            run(world, host, process)
        elif process.operand:
            _run_operand(world, host, process)
        elif "initContainers" in process.spec:
            agent.run(world, host, process)
        elif process.pod.role == VERIFY:
            _run_test(world, host, process)
        elif process.daemon_set:
            # It only holds a plugin's place, or is an admin's operand that offers nothing.
            process.healthy = True
            world.edit_pod(host, process, ready=host.node.up)
        if not host.is_alive:
            return
    if host.has_their_pod == (THEIRS in host.node.paused) and not world.dawdles(host):
        host.has_their_pod, world.changed = not host.has_their_pod, True
    offered = _OFFERED if host.offers_gpus() == "dp" else ()
    if host.node.allocatable != offered:
        world.edit_node(host, allocatable=offered)
    _run_jobs(world, host)


def _end(world, host, process):
    if world.dawdles(host):
        return
    if process.pod.role != DRIVER_OPERAND or whole_driver.stop_driver_operand(world, host, process):
        world.remove_pod(host, process)


def tolerates(tolerations, taint):
    return any(
        each.get("key", "") in ("", taint.key)
        and each.get("effect", "") in ("", taint.effect)
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.value)
        for each in tolerations
    )


def _selects(spec, node):
    if not spec.get("nodeSelector", {}).items() <= node.labels.items():
        return False
    if "affinity" not in spec:
        return True
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    present = {"Exists": True, "DoesNotExist": False}
    return all((each["key"] in node.labels) == present[each["operator"]] for each in term["matchExpressions"])


def _sync_daemon_sets(world, host):
    node = host.node
    running = {each.daemon_set: each for each in host.processes.values() if each.daemon_set}
    for name, daemon_set in world.objects[kinds.DAEMON_SET].items():
        template = daemon_set["spec"]["template"]
        spec = template["spec"]
        if not _selects(spec, node):
            continue
        effects = [taint.effect for taint in node.taints if not tolerates(spec.get("tolerations", ()), taint)]
        if "NoExecute" in effects:
            continue
        process = running.pop(name, None)
        if process is None:
            if not effects and not world.dawdles(host):
                _create_pod(world, host, daemon_set)
        elif daemon_set["spec"]["updateStrategy"]["type"] != "OnDelete" and process.template != template:
            _roll(world, host, process)
    for process in running.values():
        if not process.pod.terminating and not world.dawdles(host):
            world.edit_pod(host, process, terminating=True)


def _roll(world, host, process):
    """A rolling update: one ready pod at a time, and those that are not ready at once."""
    fellows = [
        each.pod for other in world.hosts.values() for each in other.processes.values()
        if each.daemon_set == process.daemon_set and other.node.up
    ]  # fmt: skip
    if not process.pod.ready or all(pod.ready and not pod.terminating for pod in fellows):
        world.edit_pod(host, process, terminating=True)


def _create_pod(world, host, daemon_set):
    name, template = daemon_set["metadata"]["name"], daemon_set["spec"]["template"]
    metadata = template["metadata"] | {
        "name": f"{name}-{world.next_serial()}",
        "ownerReferences": [{"kind": "DaemonSet", "name": name}],
    }
    policy = daemon_set.get("policy") or daemon_set["metadata"]["labels"][labels.POLICY]
    process = world.create_pod(host, metadata, template["spec"], policy, daemon_set=name, template=template)
    role = daemon_set.get("operand") or process.pod.role
    if role in (*PLUGINS, MONITOR) and process.container["image"] != AGENT_IMAGE:
        process.operand = role


def stir_fellows(world, process):
    """A rolling update elsewhere may have been waiting for this pod."""
    for host in world.hosts.values():
        for other in host.processes.values():
            if other.daemon_set == process.daemon_set and other.template != process.template:
                host.stirred = True


def _run_operand(world, host, process):
    image = process.container["image"]
    word, crash = fate(image), {"crash": "Container exited with code 1.", "crash_looping": True, "ready": False}
    if process.boot == host.node.boot:
        if process.operand in PLUGINS and process.healthy:
            world.edit_pod(host, process, ready=world.now >= host.blips_until)
        if process.healthy and process.fails_at and process.fails_at <= world.now:
            world.log(f"{host.name}: {process.operand} crashes")
            process.healthy = False
            world.edit_pod(host, process, **crash)
        return
    if world.dawdles(host):
        return
    world.log(f"{host.name}: starts {process.pod.name} from {image}")
    world.oracle.starting(host, process)
    process.boot, host.stirred = host.node.boot, True
    if word == "missing":
        world.edit_pod(host, process, waiting=Problem("ImagePullFailed", f"Image {image} cannot be pulled."))
    elif word == "crashes":
        world.edit_pod(host, process, **crash)
    elif word == "unready":
        world.edit_pod(host, process, unready_since=world.now)
    else:
        process.healthy, process.fails_at = True, world.now + FUSES[word] if word in FUSES else None
        world.edit_pod(host, process, ready=True, crash="", crash_looping=False)
        stir_fellows(world, process)


def _run_test(world, host, process):
    """The admin's verify pod, whose image has an operand's fates."""
    if process.boot or world.dawdles(host):
        return
    process.boot, word = host.node.boot, fate(image := process.container["image"])
    world.log(f"{host.name}: is tested by {image}")
    world.oracle.testing(host, passes=not word)
    if word == "missing":
        world.edit_pod(host, process, waiting=Problem("ImagePullFailed", f"Image {image} cannot be pulled."))
    elif word != "unready":
        world.edit_pod(host, process, succeeded=not word, crash=word and "Container exited with code 1.")


def _run_jobs(world, host):
    for device, job in list(host.jobs.items()):
        # The kubelet cannot end a pod that holds a claim until the plugin has released it.
        can_end = job.mode != "dra" or any(plugin.healthy for plugin in host.operands(DRA_PLUGIN))
        if job.evicted and can_end and not world.dawdles(host):
            world.log(f"{host.name}: the {device} job ends")
            del host.jobs[device]
            world.changed = True
            world.on_emptied(world, host)
    if not world.has_users or host.node.has_taint(labels.UPGRADING_TAINT):
        return
    for build in host.modules.values():
        device = DEVICE_OF[build.module]
        if device in host.jobs or not _is_open_to_jobs(host, build):
            continue
        if (mode := host.offers_gpus() if device == "gpu" else "dp") and world.chance(0.3):
            world.log(f"{host.name}: a {device} job starts")
            host.jobs[device] = Job(
                mode, awaited=world.has_terms and world.chance(0.3), bare=world.has_bare_jobs and world.chance(0.3)
            )
    if world.has_terms and BYSTANDER not in host.jobs and world.chance(0.2):
        host.jobs[BYSTANDER] = Job(awaited=world.chance(0.1), bare=world.has_bare_jobs and world.chance(0.2))


def _is_open_to_jobs(host, build):
    """Jobs select on the ready label, as the docs advise, once a policy has given the node a driver."""
    if build.image:
        return f"{labels.PREFIX}{build.policy}.ready" in host.node.labels
    is_awaited = any(DEVICE_OF[module] == DEVICE_OF[build.module] for module in host.replaced)
    return not is_awaited and not any(key.endswith((".load", ".kmm")) for key in host.node.labels)
