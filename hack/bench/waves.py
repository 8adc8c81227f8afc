"""How long a wave takes: with no soak beside a DaemonSet's, and by default beside the waits that a wave must have."""

import math
import random
import time
from collections.abc import Iterator

from api import Json
from api.v1alpha1.common import seconds
from api.v1alpha1.upgrade import UpgradePolicy
from controller.kube.client import Client
from hack.bench import baselines
from hack.bench.fleet import KERNELS, Row, add_nodes, apply_and_wait, policy, start_operator
from hack.lab.harsh_kubelet import HarshKubelet
from hack.lab.lab import Lab

_DEFAULTS = UpgradePolicy()
# A kubelet's default.
_RENEWAL_SECONDS = 10


class _KubeletsOutOfStep(HarshKubelet):
    """Each renews its Lease at a moment of its own, and on time however many there are."""

    def __init__(self, client: Client) -> None:
        super().__init__(client, renewal=0.5)
        self._due: dict[str, float] = {}

    def _renew_lease(self, node: Json) -> None:
        name, now = node["metadata"]["name"], time.monotonic()
        if name not in self._due:
            self._due[name] = now + random.uniform(0, _RENEWAL_SECONDS)
        elif self._due[name] <= now:
            self._due[name] += _RENEWAL_SECONDS
        else:
            return
        super()._renew_lease(node)


class _LabWithLeases(Lab):
    def make_kubelet(self) -> HarshKubelet:
        return _KubeletsOutOfStep(self.client)


def waves(size: int) -> Iterator[Row]:
    size = size * 3 // 10
    trivial, ours = baselines.medians(
        7, lambda: (baselines.trivial_rolling_update(size), baselines.by_the_operator(size, policy(), policy("v2")))
    )
    floors = baselines.floors(size)
    baseline = f"a DaemonSet of trivial pods {trivial.seconds:.1f} s; {floors.of_a_rollout(trivial)}"
    yield f"Rollout to {size} nodes, `soak: 0s`", ours.beside(trivial), baseline, "4 x"


def _count_waves(size: int) -> int:
    """The fewest that the rules allow: a canary for each kernel in turn, then one more for each than have passed."""
    count = passed = len(KERNELS)
    while passed < size:
        passed += min(passed + len(KERNELS), _DEFAULTS.budget(size))
        count += 1
    return count


def soaks(size: int) -> Iterator[Row]:
    size = size * 6 // 10
    pod_start = baselines.trivial_rolling_update(size).seconds / math.ceil(size / _DEFAULTS.budget(size))
    with _LabWithLeases() as lab:
        add_nodes(lab, range(size))
        start_operator(lab)
        apply_and_wait(lab, policy())
        ours = apply_and_wait(lab, policy("v2", soak=_DEFAULTS.soak))
    count = _count_waves(size)
    least = count * (seconds(_DEFAULTS.soak) + _RENEWAL_SECONDS + pod_start)
    baseline = f"{count} waves of a soak, a Lease renewal and a pod's start: {least:.0f} s"
    yield f"A default rollout to {size} nodes", f"{ours:.0f} s, {ours / least:.2f} x", baseline, "1.2 x"
