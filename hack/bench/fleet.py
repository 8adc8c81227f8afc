"""A lab full of realistic nodes."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from api import Json, kinds, labels
from api.v1alpha1.upgrade import UpgradePolicy
from controller.objects.context import PlanContext
from controller.objects.manifests import manifest
from controller.snapshot.clock import Clock
from controller.snapshot.policy import trim_policy
from controller.snapshot.snapshot import Settings, Snapshot
from hack.lab import crds
from hack.lab.lab import AGENT_IMAGE, NAMESPACE, Lab, Operator
from hack.lab.process import wait_for

# The measure, our figure, the baseline and the target.
Row = tuple[str, str, str, str]
KERNELS = ("6.8.0-59-generic", "5.14.0-570.92.1.el9_6.x86_64", "6.12.55+")
NAMES = labels.Names("bench", NAMESPACE)
POLICY = kinds.POLICY.path(name=NAMES.policy)
SETTINGS = Settings(NAMESPACE, AGENT_IMAGE)
BUDGET = "10%"
_PATIENCE = 3600
# The end of its name in the audit log.
OPERATOR_USER = f":{labels.OPERATOR}"
_LABELS = {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{number}": "true" for number in range(57)}
_IMAGES = [
    {
        "names": [
            f"registry.example.com/team/service-{n}@sha256:{n:064}",
            f"registry.example.com/team/service-{n}:1.{n}",
        ],
        "sizeBytes": 10**8,
    }
    for n in range(50)
]


def budget_for(size: int) -> int:
    return UpgradePolicy.model_validate({"maxUnavailable": BUDGET}).budget(size)


def add_nodes(lab: Lab, numbers: range) -> list[str]:
    """About 16 KB each, with 60 labels and 50 images."""
    with ThreadPoolExecutor(4) as pool:
        added = pool.map(lambda n: lab.add_node(f"node-{n:05}", KERNELS[n % 3], _LABELS, images=_IMAGES), numbers)
        return [machine.name for machine in added]


@contextmanager
def fleet(size: int, *, kmm_api: bool = False) -> Iterator[Lab]:
    with Lab(crds.kmm() if kmm_api else []) as lab:
        lab.kubelet.pause = 0.05
        add_nodes(lab, range(size))
        yield lab


def policy(tag: str = "v1", loader: str = "DaemonSet", **upgrade: object) -> Json:
    upgrade = {"soak": "0s", **upgrade}
    driver = {"loader": loader, "image": f"r.example.com/xe:{tag}-${{KERNEL_FULL_VERSION}}", "upgradePolicy": upgrade}
    return manifest(kinds.POLICY, NAMES.policy, spec={"kernelModule": driver})


def lone_context(wanted: Json, settings: Settings = SETTINGS) -> PlanContext:
    """Of a policy in an empty cluster, for building the operator's own manifests."""
    return PlanContext(trim_policy(wanted), Snapshot(settings), Clock(0))


def start_operator(lab: Lab, *flags: str) -> Operator:
    operator = lab.start_operator(*flags)
    wait_for(operator.is_ready, "the operator", 300)
    return operator


def _is_ready(live: Json, generation: int) -> bool:
    status = live.get("status", {})
    return bool(status.get("observedGeneration") == generation and status["conditions"][0]["status"] == "True")


def apply_and_wait(lab: Lab, wanted: Json) -> float:
    """The seconds until a poll finds the policy Ready, for comparing with a rolling update, which is polled too."""
    started, generation = time.monotonic(), lab.client.apply(wanted, "bench")["metadata"]["generation"]
    wait_ready(lab, generation, name=wanted["metadata"]["name"])
    return time.monotonic() - started


def apply_and_watch(lab: Lab, wanted: Json) -> float:
    """The seconds until a watch shows the fleet's only policy Ready, for comparing with a script, which watches too."""
    started, applied = time.monotonic(), lab.client.apply(wanted, "bench")["metadata"]
    for event in lab.client.watch(kinds.POLICY.path(), applied["resourceVersion"], _PATIENCE):
        if event["type"] == "MODIFIED" and _is_ready(event["object"], applied["generation"]):
            return time.monotonic() - started
    raise TimeoutError("the watch ended before the policy was Ready")


def wait_ready(lab: Lab, generation: int, nodes: int = 0, name: str = NAMES.policy) -> None:
    def ready() -> bool:
        live = lab.client.request("GET", kinds.POLICY.path(name=name))
        return _is_ready(live, generation) and nodes in (0, live["status"]["kernelModule"]["ready"])

    wait_for(ready, "every node", _PATIENCE, every=0.2)
