"""A lab whose nodes die as real ones do, ten times as fast.

Kubernetes' own node lifecycle and taint eviction controllers run, and every time of theirs is divided by SPEED. A
policy whose soak is SOAK therefore meets the same races as one with the default soak does on a real cluster.
"""

from api import Json
from hack.lab.harsh_kubelet import HarshKubelet
from hack.lab.lab import Lab

SPEED = 10
# In seconds, each from its default.
SOAK, GRACE, RENEWAL = 60 // SPEED, 50 // SPEED, 10 / SPEED


class HarshLab(Lab):
    kubelet: HarshKubelet

    def __init__(self, definitions: list[Json] | None = None) -> None:
        super().__init__(
            definitions,
            api_flags=(
                "--feature-gates=DRADeviceTaints=true",
                f"--default-not-ready-toleration-seconds={300 // SPEED}",
                f"--default-unreachable-toleration-seconds={300 // SPEED}",
            ),
            controllers=",nodelifecycle,taint-eviction-controller",
            controller_flags=(
                f"--node-monitor-grace-period={GRACE}s",
                f"--node-monitor-period={5 / SPEED}s",
                f"--node-eviction-rate={0.1 * SPEED}",
            ),
        )

    def make_kubelet(self) -> HarshKubelet:
        return HarshKubelet(self.client, RENEWAL)
