"""An admin's edits: for each field of the spec, the values that it may be given."""

from copy import deepcopy

from pydantic import ValidationError

from api.v1alpha1.spec import Spec
from tests.simulation.host import AWAITED, DRIVER_FATES, GPU_ID, KERNELS, OPERAND_FATES, SELF_LOADING, THEIRS

DEDICATED = {"key": "dedicated", "operator": "Equal", "value": "gpu", "effect": "NoSchedule"}
# Removes the field.
UNSET = None


def _tag(world, fates, share_bad):
    word = world.random.choice(list(fates)) if world.chance(share_bad) else "good"
    return f"{word}.{world.next_serial()}"


def driver_image(world, share_bad=0.5):
    return f"r/driver:{_tag(world, DRIVER_FATES, share_bad)}-$KERNEL_VERSION"


def operand_image(world):
    return f"r/operand:{_tag(world, OPERAND_FATES, 0.5)}"


def _part_image(world, name):
    """A part of a driver offers no devices, and has no fuse."""
    return f"r/{name}:{_tag(world, ('missing', 'crashes', 'unready'), 0.4)}"


def container(image):
    return {"name": "driver", "role": "Driver", "template": {"spec": {"containers": [{"name": "c", "image": image}]}}}


def _hook(world):
    return {"image": _part_image(world, "hook"), "command": ["true"]}


def _by_kernel(world):
    kernels = KERNELS if world.chance(0.8) else [world.random.choice(KERNELS)]
    return [{"literal": kernel, "containerImage": driver_image(world, 0.3)} for kernel in kernels]


def _built(world):
    tls, secret = {"insecure": True, "insecureSkipTLSVerify": True}, {"name": "secret"}
    build = {
        "dockerfileConfigMap": {"name": "dockerfile"},
        "buildArgs": [{"name": "A", "value": "1"}],
        "secrets": [secret],
        "baseImageRegistryTLS": tls,
    }
    sign = {"keySecret": secret, "certSecret": secret, "filesToSign": ["/opt/a.ko"], "unsignedImage": "r/unsigned:1"}
    mapping = {"regexp": "^6", "containerImage": driver_image(world, 0.3), "inTreeModulesToRemove": ["helper"]}
    return [mapping | {"registryTLS": tls, "build": build, "sign": sign}]


def _kernel_module(world):
    return {"image": driver_image(world), "loader": world.random.choice(["KMM", "DaemonSet"])}


_POD_SELECTOR = {"matchLabels": {"a": "b"}, "matchExpressions": [{"key": "c", "operator": "In", "values": ["d"]}]}
_UPGRADE = {
    "maxUnavailable": [1, 2, "50%", "100%"],
    "maxFailures": [0, 1, "50%"],
    "soak": ["0s", "20s", "2m"],
    "drainTimeout": ["30s", UNSET],
    "loadTimeout": ["40s", UNSET],
    "autoRollback": [False, True],
    "paused": [True, False],
    "podSelector": [_POD_SELECTOR, UNSET],
    "resources": [["example.com/nic", "example.com/qat"]],
    "evictUnmanaged": [True, UNSET],
    "leaveGracePeriod": ["0s", "20s"],
}
# Terms under which a rollout still ends.
MILD_TERMS = {
    "windows": [[{"schedule": "*/4 * * * *", "duration": "1m", "timeZone": "UTC"}]],
    "topologyKey": ["zone"],
    "canary": [{"nodeSelector": {"zone": "b"}}, {"nodeSelector": {"zone": "a"}, "soak": "2m"}, {"soak": "90s"}],
    "waitFor": [
        {"podSelector": {"matchLabels": AWAITED}, "timeout": "100s"},
        {"podSelector": {"matchExpressions": [{"key": "train", "operator": "In", "values": ["yes"]}]}},
        {"podSelector": {"matchLabels": AWAITED}},
    ],
    "verify": [
        {"image": "r/test:good", "command": ["test"], "resources": {"requests": {"cpu": 1}}},
        {"image": "r/test:good", "resources": {"limits": {"gpu.intel.com/xe": 1}}},
        {"image": "r/test:good", "resourceClaimTemplateName": "gpu"},
        {"image": "r/test:good", "args": ["-q"], "env": [{"name": "A", "value": "b"}], "runtimeClassName": "gpu"},
    ],
    "strategy": ["Reboot", "OnNextBoot"],
    "pauseLabels": [["zone", THEIRS], ["zone", "pool"]],
}
_HARSH_TERMS = {
    "windows": [[{"schedule": "0 0 1 1 *", "duration": "1h"}], [{"schedule": "61 * * * *", "duration": "1h"}]],
    "verify": [{"image": f"r/test:{word}", "timeout": "30s"} for word in ("missing", "crashes", "unready")],
}
_TERMS = {name: [*values, *values, *_HARSH_TERMS.get(name, ()), UNSET] for name, values in MILD_TERMS.items()}
_PASSTHROUGH = {
    "resourceName": "intel.com/qat",
    "physicalFunction": "8086:4940",
    "virtualFunctions": 2,
    "services": "dc",
    "allowDenylisted": True,
}
_HEALTH = {"checkIntervalSeconds": 9, "coreTemperatureThreshold": 90, "memoryTemperatureThreshold": 90}
_KUEUE = {"equalResources": [{"name": "all", "localQueues": [{"name": "jobs", "namespace": "jobs"}]}]}
_BRIEFLY = {"key": "other", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}

# By path. A function makes a fresh value.
VALUES = {
    "resourceRegistration": ["dp", "dra", UNSET],
    "operandsManagedBy": ["KMM", "KMM", "Operator"],
    "nodeSelector": [{"pool": "a"}, {"pool": "b"}, {"pool": "typo"}, UNSET],
    "tolerations": [[DEDICATED], [DEDICATED | {"key": "typo"}], [DEDICATED, _BRIEFLY], UNSET],
    "pullSecret": [{"name": "secret"}, UNSET],
    "logLevel": [1, 2],
    "kernelModule": [_kernel_module, UNSET],
    "kernelModule.moduleName": ["i915", "xe"],
    "kernelModule.loader": ["KMM", "DaemonSet", "Auto"],
    "kernelModule.image": [driver_image],
    "kernelModule.imagePullPolicy": ["Always", "IfNotPresent"],
    "kernelModule.kernelMappings": [_by_kernel, _by_kernel, _built, UNSET],
    "kernelModule.inTreeModulesToRemove": [["helper"], UNSET],
    "kernelModule.modulesLoadingOrder": [["xe", "helper"], UNSET],
    "kernelModule.parameters": [["a=1"], ["a=2"], UNSET],
    "kernelModule.firmwarePath": ["/firmware", UNSET],
    "kernelModule.requireDevices": [True, False, UNSET],
    "kernelModule.skipTLSVerify": [True],
    "kernelModule.registryTLS": [{"insecure": True, "insecureSkipTLSVerify": True}],
    "kernelModule.pushSecret": [{"name": "push"}, UNSET],
    "kernelModule.buildNodeSelector": [{"pool": "a"}, UNSET],
    "kernelModule.buildLimits": [{"memory": "1Gi", "storage": "9Gi", "jobs": 2}],
    "kernelModule.serviceAccountName": ["own", UNSET],
    "kernelModule.version": [lambda world: f"v{world.next_serial()}"],
    **{f"kernelModule.upgradePolicy.{name}": values for name, values in _UPGRADE.items()},
    **{f"upgradePolicy.{name}": values for name, values in _UPGRADE.items()},
    "dp.plugin": [operand_image],
    "dp.levelzero": ["r/levelzero:1"],
    "dp.allowIDs": [[GPU_ID], UNSET],
    "dp.denyIDs": [["0x1234"], UNSET],
    "dp.byPathMode": ["all", "none"],
    "dp.logLevel": [3],
    "dra.image": [operand_image],
    "dra.logLevel": [3],
    "dra.manageBinding": [True],
    "dra.podHealthCheck": [False],
    "resourceMonitoring": [True, False],
    "xpu.image": [operand_image],
    "xpu.logLevel": [3],
    "xpu.configMapOverride": ["absent", UNSET],
    "xpu.monitoringResource": ["xe_monitoring"],
    "health": [_HEALTH, UNSET],
    "useNFDLabeling": [True],
    "prometheusIntegration": [True],
    "enableKueue": [True],
    "kueue": [_KUEUE],
    "virtualization.kvm": [True, False],
    "virtualization.passthrough": [[_PASSTHROUGH], UNSET],
    "virtualization.permitInKubeVirt": [True],
}
# Edits that move nodes are drawn more often than those that should not.
_WEIGHTS = {
    "kernelModule.image": 30,
    "kernelModule.kernelMappings": 8,
    "dp.plugin": 8,
    "dra.image": 8,
    **dict.fromkeys(("kernelModule", "kernelModule.loader", "resourceRegistration", "nodeSelector"), 5),
    **dict.fromkeys(("tolerations", "operandsManagedBy", "logLevel", "xpu.image", "resourceMonitoring"), 4),
    "kernelModule.upgradePolicy.paused": 3,
}
_EXPORTER = {"name": "exporter", "template": {"spec": {"containers": [{"name": "main", "image": "r/exporter:1"}]}}}
_OFFERS = {"name": "offers", "resources": ["example.com/other"], "draDriver": "other.example.com"}
# What other vendors' drivers need.
_ANY_VENDOR = {
    "kernelModule.parameters": [["a=$(b) c"]],
    "kernelModule.modules": [[{"name": "further", "parameters": [f"a={n}"]}] for n in (1, 2)] + [UNSET],
    "kernelModule.source": ["Host"],
    "kernelModule.blacklist": [["rival"], UNSET],
    "kernelModule.hostNetwork": [True, UNSET],
    "kernelModule.loadAtBoot": [True, True, UNSET],
    "kernelModule.kernelMappings": [lambda world: [{"regexp": "^6", "dkms": {"image": driver_image(world, 0.3)}}]],
    "kernelModule.upcomingKernels": [[KERNELS[1]], UNSET],
    "dependsOn": [["nic"], UNSET],
    "operands": [[_EXPORTER], [_EXPORTER, _OFFERS], UNSET],
    "kubeletRootDir": ["/data/kubelet", UNSET],
}
# What a driver has besides its modules.
_WHOLE_DRIVER = [
    ("kernelModule.postLoad", [_hook, _hook, _hook, UNSET]),
    ("kernelModule.preUnload", [_hook, _hook, _hook, UNSET]),
    ("kernelModule.hostServices", [["a.service"], ["a.service", "b.service"], UNSET]),
    ("operands", [lambda world: [container(_part_image(world, "userspace"))]]),
    ("operands", [lambda world: [container(driver_image(world))]]),
    ("operands", [lambda world: [container(driver_image(world)), _EXPORTER]]),
]
_PATHS = list(VALUES)
_PATH_WEIGHTS = [_WEIGHTS.get(path, 1) for path in _PATHS]
# A policy for another device stays one, and keeps naming its consumers.
_ONLY_FOR_GPUS = ("resourceRegistration", "kernelModule", "kernelModule.moduleName")
# Fields that cannot stand beside the edited one.
_REPLACES = {"kernelModule.source": ("image", "kernelMappings", "firmwarePath"), "kernelModule.image": ("source",)}


def with_value(spec, path, value):
    spec = parent = deepcopy(spec)
    *folders, name = path.split(".")
    for folder in folders:
        parent = parent.setdefault(folder, {})
    for replaced in (name, *_REPLACES.get(path, ())):
        parent.pop(replaced, None)
    if value is not UNSET:
        parent[name] = value
    return spec


def _is_valid(spec):
    try:
        valid = Spec.model_validate(spec)
    except ValidationError:
        return False
    # Exactly one thing loads the driver.
    images = (each.template["spec"]["containers"][0]["image"] for each in valid.driver_operands)
    return all(image.startswith(SELF_LOADING) == (valid.kernel_module is None) for image in images)


def upgrade_path(spec):
    return "kernelModule.upgradePolicy" if "kernelModule" in spec else "upgradePolicy"


def _draw_edit(world, spec):
    """A path, and the values that it may be given."""
    if world.has_terms and world.chance(0.25):
        name = world.random.choice(list(_TERMS))
        return f"{upgrade_path(spec)}.{name}", _TERMS[name]
    if world.has_whole_drivers and world.chance(0.35):
        return world.random.choice(_WHOLE_DRIVER)
    if world.any_vendor and world.chance(0.25):
        return world.random.choice(list(_ANY_VENDOR.items()))
    (path,) = world.random.choices(_PATHS, _PATH_WEIGHTS)
    return path, VALUES[path]


def mutate(world, spec, *, keep_role=False):
    """A valid spec that differs in one field. With `keep_role` it goes on wanting the same things of a node."""
    while True:
        path, values = _draw_edit(world, spec)
        if keep_role and path in _ONLY_FOR_GPUS:
            continue
        if keep_role and path.startswith("kernelModule") and "kernelModule" not in spec:
            continue
        value = world.random.choice(values)
        edited = with_value(spec, path, value(world) if callable(value) else value)
        if path == "kernelModule" and value is not UNSET:
            edited.pop("upgradePolicy", None)
        if path == "kernelModule" and any("role" in each for each in edited.get("operands", ())):
            del edited["operands"]
        if edited != spec and _is_valid(edited):
            return edited
