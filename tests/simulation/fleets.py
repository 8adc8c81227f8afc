"""Where a history starts: a few hosts, and the policies that are on them or are about to be applied."""

import pickle
from functools import cache
from typing import NamedTuple

from controller.snapshot.node import Taint
from tests.simulation.host import KERNELS, THEIRS
from tests.simulation.mutations import DEDICATED, MILD_TERMS, container, with_value
from tests.simulation.world import POOL, World


class Fleet(NamedTuple):
    size: int
    two_kernels: bool
    # The hosts have a GPU driver of their own, which ours displaces.
    in_tree_gpu: bool
    tainted: bool
    layout: str
    loader: str
    mode: str
    monitored: bool
    # maxUnavailable and soak. None for the default settings.
    pace: tuple | None
    architectures: tuple
    # The admin's terms at the start, each with the number of its value. None if the admin never sets any.
    terms: tuple | None = None
    # The admin's edits include what other vendors' drivers need.
    any_vendor: bool = False


_LAYOUTS = {"gpu": 10, "gpu+nic": 3, "gpu+nic+qat": 1, "split": 2, "operands": 2, "nic": 1, "delegated": 2, "manual": 1}
_LAYOUTS |= {"whole": 4, "container": 2}
_GOOD_DRIVER = "r/driver:good.0-$KERNEL_VERSION"
_PACES = [None, None, (1, "1m"), (1, "0s"), (2, "1m"), ("50%", "20s")]


def draw_fleet(random):
    (layout,) = random.choices(list(_LAYOUTS), list(_LAYOUTS.values()))
    pace = random.choice(_PACES)
    fleet = Fleet(
        size=12 if random.random() < 0.02 else random.choice([2, 3, 3]) if not pace or pace[0] == 1 else 4,
        two_kernels=random.random() < 0.3,
        in_tree_gpu=layout in ("operands", "split") or random.random() < 0.5,
        tainted=random.random() < 0.2,
        layout=layout,
        loader="KMM" if layout == "delegated" else random.choice(["KMM", "DaemonSet"]),
        mode=random.choice(["dp", "dra"]),
        monitored=random.random() < 0.25,
        pace=pace,
        # The GPU operands run only on amd64.
        architectures=("amd64", "arm64") if layout == "nic" and random.random() < 0.7 else ("amd64",),
        terms=_draw_terms(random) if pace and random.random() < 0.5 else None,
        any_vendor=random.random() < 0.15,
    )
    return fleet._replace(layout="stack") if fleet.any_vendor and layout == "gpu" and random.random() < 0.6 else fleet


def _draw_terms(random):
    names = [name for name in MILD_TERMS if random.random() < (0.6 if name == "strategy" else 0.35)]
    return tuple((name, random.randrange(len(MILD_TERMS[name]))) for name in names)


def specs_of(fleet):
    """By the policy's name."""
    upgrade = {"maxUnavailable": fleet.pace[0], "soak": fleet.pace[1], "loadTimeout": "90s"} if fleet.pace else {}
    upgrade |= {name: MILD_TERMS[name][number] for name, number in fleet.terms or ()}
    if fleet.layout == "container":
        # The API server would refuse it.
        upgrade.pop("strategy", None)
    common = {"nodeSelector": POOL, **({"tolerations": [DEDICATED]} if fleet.tainted else {})}
    operands = {"resourceRegistration": fleet.mode, "resourceMonitoring": fleet.monitored}

    def driver(module, **fields):
        settings = {"moduleName": module, "loader": fleet.loader, "image": _GOOD_DRIVER}
        return {"kernelModule": settings | (fields or {"upgradePolicy": upgrade})}

    def other_driver(module, device):
        return driver(module, upgradePolicy=upgrade | {"resources": [f"example.com/{device}"]})

    gpu, nic, qat = driver("xe") | operands, other_driver("ice", "nic"), other_driver("qat", "qat")
    hook, pausing = {"image": "r/hook:good"}, upgrade | {"pauseLabels": [THEIRS]}
    whole = driver("xe", upgradePolicy=pausing, postLoad=hook, preUnload=hook, hostServices=["a.service"]) | operands
    specs = {
        "whole": {"p": whole | {"operands": [container("r/userspace:good-$KERNEL_VERSION")]}},
        "container": {"p": operands | {"upgradePolicy": pausing, "operands": [container(_GOOD_DRIVER)]}},
        "gpu": {"p": gpu},
        "gpu+nic": {"p": gpu, "nic": nic},
        "gpu+nic+qat": {"p": gpu, "nic": nic, "qat": qat},
        "stack": {"p": with_value(gpu, "kernelModule.loader", "Auto") | {"dependsOn": ["nic"]}, "nic": nic},
        "split": {"xe": driver("xe"), "plugin": operands | {"upgradePolicy": upgrade}},
        "operands": {"p": operands | {"upgradePolicy": upgrade}},
        "nic": {"nic": nic},
        "delegated": {"p": gpu | {"operandsManagedBy": "KMM"}},
        "manual": {"p": driver("xe", version="v0") | operands},
    }
    return {name: common | spec for name, spec in specs[fleet.layout].items()}


def bare_world(fleet):
    kernels = [KERNELS[fleet.two_kernels and number % 2] for number in range(fleet.size)]
    taints = (Taint("dedicated", "gpu", "NoSchedule"),) if fleet.tainted else ()
    return World(kernels, ("ice", "xe") if fleet.in_tree_gpu else ("ice",), taints, fleet.architectures)


def label_versions(world, hosts):
    """As the docs say: the admin clears a node's workloads, and then sets its version label."""
    for name, policy in world.policies.items():
        module, label = policy.spec.kernel_module, world.names(name).kmm_version
        for host in hosts if module and module.manual and not policy.deleting else ():
            if host.node.labels.get(label) != module.version:
                world.log(f"admin: labels {host.name} with version {module.version}")
                host.jobs.clear()
                world.oracle.labelled_by_admin(host)
                world.relabel(host, {label: module.version})


def install(world, specs):
    for name, spec in specs.items():
        world.set_spec(spec, name)
    label_versions(world, world.hosts.values())


@cache
def _settled(fleet):
    world = bare_world(fleet)
    world.trace = []
    try:
        install(world, specs_of(fleet))
        world.run(7200)
    except AssertionError as error:
        error.add_note("\n".join([f"While installing {fleet}:", *world.trace]))
        raise
    for name in world.policies:
        assert world.operator.conditions(name) == {"Ready": "Ready"}, f"no calm install: {world.operator.status(name)}"
    world.trace = None
    return pickle.dumps(world)


def settled_world(fleet):
    """A calm install is always the same, so each is made once."""
    return pickle.loads(_settled(fleet))
