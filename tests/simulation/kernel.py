"""What loading, unloading and booting do to a host. Loads and unloads return the agent's word for the outcome."""

import math

from controller.snapshot.pod import SUCCEEDED
from tests.simulation.host import DEVICE_OF, FUSES, GRACE_SECONDS, KERNELS, Build, fate

# The outcome of what never ends.
NEVER = ""
# After so many crashes a host stays down, or a boot loop would use up the history.
_MOST_CRASHES = 3


def boot(host):
    host.modules = {module: Build(module) for module in host.in_tree}
    host.jobs, host.fuses, host.busy, host.hung = {}, {}, False, False
    host.sealed, host.boots_at, host.silent_since, host.lacks_gpus = False, None, None, False
    for process in host.processes.values():
        process.healthy, process.fails_at = False, None


def reboot(world, host, version=None):
    version = version or host.node.kernel
    world.log(f"{host.name}: boots {version}")
    world.oracle.rebooting(host, version)
    boot(host)
    host.heard_since = world.now
    up_since = host.node.up_since if host.node.up else world.now
    world.edit_node(host, boot=f"boot{world.next_serial()}", kernel=version, up=True, down_since=0.0, up_since=up_since)
    for process in host.processes.values():
        world.edit_pod(host, process, ready=False)
    _load_kept_builds(world, host)
    world.oracle.look_at(host)


def _load_kept_builds(world, host):
    kept, host.booted_with = host.kept | host.kept_once, set()
    host.confirmed, host.kept_once = host.kept_once, {}
    for build, built_for, beneath in sorted(kept.values(), key=lambda entry: len(entry[2])):
        if built_for == host.node.kernel and all(map(host.image, beneath)):
            host.booted_with.add(build.module)
            insert(world, host, build)


def shut_down(world, host, policy):
    """For a clean reboot, which may be over before Kubernetes notices."""
    world.oracle.shutting_down(host, policy)
    host.boots_at, host.fuses = world.now + (world.random.choice([2, 25, 70]) if world.rough else 2), {}
    host.silent_since = world.now


def hang(world, host):
    world.log(f"{host.name}: HANGS")
    world.silence(host)
    host.hung, host.fuses = True, {}


def lose(world, host, module):
    """Something on the host unloads a module, and the probes of our resident pods fail."""
    world.log(f"{host.name}: loses {module}")
    world.oracle.trials.leaving(host)
    build = host.modules.pop(module)
    world.oracle.module_lost(host, build)
    host.fuses.pop(module, None)
    host.jobs.pop(DEVICE_OF[module], None)
    host.stirred = True
    for process in host.processes.values():
        if process.policy == build.policy and process.pod.role in ("loader", "proof") and process.healthy:
            process.healthy = False
            world.edit_pod(host, process, ready=False, unready_since=world.now)


def unload(world, host, module, policy):
    if not (build := host.modules.get(module)):
        return SUCCEEDED
    if host.busy or host.sealed or host.has_tunnel:
        return "ModuleInUse"
    world.log(f"{host.name}: {policy} unloads {build.image or 'in-tree ' + module}")
    world.oracle.unloading(host, build, policy)
    if fate(build.image) == "clings" and not world.mended:
        hang(world, host)
        return NEVER
    del host.modules[module]
    host.fuses.pop(module, None)
    host.unloads += bool(build.image)
    host.stirred = True
    return SUCCEEDED


def insert(world, host, build):
    if host.sealed:
        return "LoadFailed"
    world.oracle.loading(host, build)
    word = "broken" if host.loads_nothing_new else fate(build.image)
    if word in ("misbuilt", "broken", "stuck"):
        return {"misbuilt": "WrongKernel", "broken": "UnknownSymbol", "stuck": NEVER}[word]
    world.log(f"{host.name}: {build.policy} loads {build.image} by {build.loader}")
    host.modules[build.module], host.stirred = build, True
    host.replaced.add(build.module)
    world.oracle.loaded(host, build)
    is_spared = (word == "picky" and not host.number % 2) or (word == "fussy" and host.node.kernel == KERNELS[0])
    if word in FUSES and not world.defused and not is_spared:
        host.fuses[build.module] = world.now + FUSES[word]
    return SUCCEEDED


def restore(host, module):
    host.replaced.discard(module)
    if module in host.in_tree and module not in host.modules:
        host.modules[module], host.stirred = Build(module), True


def next_fuse(host):
    """When something will next happen to the host by itself."""
    pods = [each.fails_at for each in host.processes.values() if each.fails_at and each.healthy and host.is_alive]
    noticed = host.silent_since + GRACE_SECONDS if host.node.up and not host.is_alive else math.inf
    return min([*host.fuses.values(), *pods, host.boots_at or math.inf, noticed])


def burn_fuses(world, host):
    if next_fuse(host) > world.now:
        return
    host.stirred = True
    if host.boots_at and host.boots_at <= world.now:
        reboot(world, host)
    elif due := [host.modules[module] for module, at in host.fuses.items() if at <= world.now]:
        host.crashes += 1
        world.oracle.brought_down(host, due[0])
        if fate(due[0].image) in ("reboots", "relapses") and host.crashes < _MOST_CRASHES:
            reboot(world, host)
        else:
            hang(world, host)
    elif not host.is_alive and host.silent_since + GRACE_SECONDS <= world.now:
        world.show_up(host, False)
