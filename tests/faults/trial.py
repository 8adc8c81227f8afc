"""No fault may unload a driver, drop a ready label or switch the loader."""

from hack.lab.process import wait_for
from tests.fleet import image


class Trial:
    """One fleet on each loader, and for each one that stays still and one that is in mid-rollout."""

    def __init__(self, lab, fleets):
        self.still = [fleets(lab, loader) for loader in ("DaemonSet", "Auto")]
        self.moving = [fleets(lab, loader) for loader in ("DaemonSet", "Auto")]
        for fleet in self.still + self.moving:
            fleet.add(2 if fleet in self.moving else 1)
            fleet.apply({})
        for fleet in self.still + self.moving:
            fleet.wait_ready()
        self.version = 1

    def begin(self):
        """Returns with the first node of each moving fleet done, and the second in its slot."""
        self.version, budgets = self.version + 1, []
        for fleet in self.moving:
            fleet.workload(fleet.machines[1], f"job{self.version}")
            budgets.append(fleet.protect_workloads())
            fleet.edit({"image": image(f"v{self.version}")})
        wait_for(lambda: all(fleet.taints(fleet.machines[1]) for fleet in self.moving), "the second drain")
        for budget in budgets:
            self.moving[0].client.delete(budget)

    def finish(self):
        for fleet in self.moving + self.still:
            assert fleet.wait_ready()["kernelModule"]["loader"] == fleet.loader.replace("Auto", "KMM")
        history = ["load v1", *(step for v in range(1, self.version) for step in (f"unload v{v}", f"load v{v + 1}"))]
        for fleet in self.moving:
            assert (fleet.journals(), fleet.most_tainted, len(fleet.dropped)) == (
                [history] * 2,
                1,
                2 * (self.version - 1),
            )
        for fleet in self.still:
            assert (fleet.journals(), fleet.dropped) == ([["load v1"]], [])
