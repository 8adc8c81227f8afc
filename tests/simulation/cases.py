"""For tests that script the world by hand."""

from tests.simulation.host import KERNELS
from tests.simulation.world import World

NAMES = World.names("p")
SETTLING_SECONDS = 3000


def image(tag):
    return f"r/driver:{tag}-$KERNEL_VERSION"


def spec(tag, loader="DaemonSet", plugin="dp", **driver):
    return {"resourceRegistration": plugin, "kernelModule": {"loader": loader, "image": image(tag), **driver}}


def by_kernel(*tags):
    return [{"literal": kernel, "containerImage": image(tag)} for kernel, tag in zip(KERNELS, tags, strict=True)]


def fleet(size, kernels=KERNELS, **options):
    world = World([kernels[number % len(kernels)] for number in range(size)], **options)
    return world, list(world.hosts.values())


def settled(wanted, size=4, **options):
    """Once every node has soaked and its watch has ended."""
    world, hosts = fleet(size, **options)
    world.set_spec(wanted)
    run(world, SETTLING_SECONDS)
    return world, hosts


def run(world, seconds=500, policy="p"):
    """Returns the reason of each of the policy's conditions. The default is less than a default timeout."""
    world.run(seconds)
    return world.operator.conditions(policy) if policy in world.policies else {}


def run_until(world, condition):
    world.run(3600, until=condition)
    assert condition(), f"never came about: {[world.operator.status(name) for name in world.policies]}"


def phases(hosts):
    return [host.node.state(NAMES).phase.name for host in hosts]


def tags(hosts, module="xe"):
    return [host.image(module).partition(":")[2].partition("-")[0] for host in hosts]
