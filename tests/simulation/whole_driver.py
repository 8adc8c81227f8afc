"""The pods that make a driver whole: hooks and Driver operands. Their images have an operand's fates, or a driver's."""

from controller.snapshot.pod import DRIVER_OPERAND, SUCCEEDED
from controller.snapshot.problem import Problem
from tests.simulation import kernel
from tests.simulation.host import SELF_LOADING, Build, fate

LOADER = "Operand"
_CRASH = "Container exited with code 1."


def _is_pulled(world, host, process):
    images = [each["image"] for each in process.spec["containers"] if fate(each["image"]) == "missing"]
    if images:
        world.oracle.troubled(host)
        world.edit_pod(host, process, waiting=Problem("ImagePullFailed", f"Image {images[0]} cannot be pulled."))
    return not images


def pull(world, host, process):
    if not process.boot and host.name not in world.cut_off and not world.dawdles(host):
        process.boot = host.node.boot
        world.edit_pod(host, process, succeeded=_is_pulled(world, host, process))


def run_hook(world, host, process):
    """A reboot ends it, and it is not run again. One that had not started starts then, but for its init container."""
    is_its_boot = all(each["command"][-1] == host.node.boot for each in process.spec.get("initContainers", ()))
    if (process.boot not in ("", host.node.boot) or not is_its_boot) and not process.pod.succeeded:
        world.edit_pod(host, process, crash="Container exited with code 255.")
    if process.boot or not is_its_boot or world.dawdles(host):
        return
    process.boot, word = host.node.boot, fate(image := process.container["image"])
    world.log(f"{host.name}: runs {process.pod.role} from {image}")
    world.oracle.order.running_hook(host, process, succeeds=not word)
    if word:
        world.oracle.troubled(host)
    if _is_pulled(world, host, process) and word != "unready":
        world.edit_pod(host, process, succeeded=not word, crash=word and _CRASH)


def loads_by_itself(process):
    return process.pod.role == DRIVER_OPERAND and process.container["image"].startswith(SELF_LOADING)


def _load(world, host, process):
    image = process.container["image"]
    build = Build("xe", image, loader=LOADER, policy=process.policy)
    if not image.endswith(host.node.kernel):
        return "KernelMismatch"
    world.oracle.claiming(host, build)
    outcome = kernel.unload(world, host, "xe", process.policy)
    return kernel.insert(world, host, build) if outcome == SUCCEEDED else outcome


def run_driver_operand(world, host, process):
    """A container that loads, and whose module has gone, fails its liveness probe and starts again."""
    tries_again = process.pod.crash == "ModuleInUse" and not host.busy
    has_lost_it = process.healthy and loads_by_itself(process) and not host.image("xe")
    if (process.boot == host.node.boot and not (tries_again or has_lost_it)) or world.dawdles(host):
        return
    process.boot, word = host.node.boot, fate(process.container["image"])
    world.log(f"{host.name}: starts {process.pod.name} from {process.container['image']}")
    if not _is_pulled(world, host, process):
        return
    outcomes = {"": SUCCEEDED, "unready": kernel.NEVER}
    outcome = _load(world, host, process) if loads_by_itself(process) else outcomes.get(word, _CRASH)
    process.healthy, host.stirred = outcome == SUCCEEDED, True
    crash = "" if process.healthy else outcome
    world.edit_pod(
        host, process, ready=process.healthy, crash=crash, crash_looping=bool(crash), run=str(world.next_serial())
    )
    if not process.healthy:
        world.oracle.troubled(host)


def stop_driver_operand(world, host, process):
    """Whether it has ended. One that has loaded a module does so only once that is out."""
    if process.boot != host.node.boot:
        return True
    world.oracle.order.stopping_driver_operand(host, process)
    if not loads_by_itself(process) or host.image("xe") != process.container["image"]:
        return True
    if has_ended := kernel.unload(world, host, "xe", process.policy) == SUCCEEDED:
        kernel.restore(host, "xe")
    return has_ended
