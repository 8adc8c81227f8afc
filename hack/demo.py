"""make demo: the operator against a real control plane, with simulated nodes."""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import time

from api import Json, kinds
from controller.objects.manifests import manifest
from hack.lab import tools
from hack.lab.flaws import Flaw
from hack.lab.harsh import SOAK, SPEED, HarshLab
from hack.lab.lab import COMMAND, KMM_MANAGER, NAMESPACE
from hack.lab.process import clean_environment, wait_for

_POLICY = "driver"
_NODES = {
    "rhel-1": "5.14.0-570.92.1.el9_6.x86_64",
    "rhel-2": "5.14.0-570.92.1.el9_6.x86_64",
    "ubuntu-1": "6.8.0-59-generic",
    "ubuntu-2": "6.8.0-59-generic",
    "ubuntu-3": "6.8.0-59-generic",
    "flatcar-1": "6.12.58-flatcar",
}


class Demo:
    def __init__(self, lab: HarshLab) -> None:
        self._lab = lab

    def say(self, text: str) -> None:
        print(f"\n== {text}", flush=True)

    def kubectl(self, *arguments: str) -> None:
        print(f"$ kubectl {shlex.join(arguments)}")
        result = self._lab.kubectl(*arguments)
        print(result.stdout + result.stderr, end="", flush=True)
        result.check_returncode()

    def command(self, *arguments: str) -> None:
        print(f"$ kmod-operator {shlex.join(arguments)}", flush=True)
        subprocess.run([COMMAND, *arguments, f"--kubeconfig={self._lab.kubeconfig}"], env=clean_environment())

    def follow(self, loader: str, updated: int, *, stalled: bool = False) -> None:
        """Prints each step until the policy comes to rest."""
        shown = ""

        def at_rest() -> bool:
            nonlocal shown
            policy = self._lab.client.request("GET", kinds.POLICY.path(name=_POLICY))
            status, summary = policy["status"], policy["status"]["kernelModule"]
            if status["observedGeneration"] != policy["metadata"]["generation"]:
                return False
            conditions: Json = {condition["type"]: condition for condition in status["conditions"]}
            progress = conditions.get("Reconciling", {}).get("reason", "at rest")
            if (line := f"   loaded {status['kmmStatus']}, updated {summary['updated']}, {progress}") != shown:
                print(shown := line, flush=True)
            done = (summary["loader"], summary["updated"], summary["ready"]) == (loader, updated, len(_NODES) - 1)
            return done and "Reconciling" not in conditions and ("Stalled" in conditions) == stalled

        wait_for(at_rest, "the policy to settle", 90)

    def edit(self, **driver: object) -> None:
        self.kubectl(
            "patch", "clusterpolicy", _POLICY, "--type=merge", "-p", json.dumps({"spec": {"kernelModule": driver}})
        )

    def set_image(self, tag: str, **driver: object) -> None:
        self.edit(image=f"registry.example.com/xe:{tag}-${{KERNEL_FULL_VERSION}}", **driver)

    def catch_a_late_failure(self) -> None:
        kubelet, path = self._lab.kubelet, kinds.POLICY.path(name=_POLICY)
        self.set_image("4.0-freezes", upgradePolicy={"soak": "1m"})
        hung = wait_for(lambda: next((name for name in _NODES if not kubelet.machines[name].up), None), "a hang")
        wait_for(lambda: "NodeLost" in str(self._lab.client.request("GET", path)["status"]), "the operator to notice")
        self.kubectl("get", "nodes")
        self.command("status")
        print(f"   {hung} is power-cycled, and goes back to the last good driver", flush=True)
        self.edit(upgradePolicy={"soak": "0s"})
        kubelet.reboot(hung)
        self.follow("KMM", 2, stalled=True)

    def stop_a_first_install(self) -> None:
        """The canary hangs so late that it is still Ready when its soak ends. Only its Lease tells."""
        lab, name, image = self._lab, "nic", "registry.example.com/ice:1.0"
        machines = [lab.add_node(f"nic-{n}", _NODES["ubuntu-1"], {"pool": name}) for n in range(1, 5)]
        lab.kubelet.flaws.append(Flaw(image, "hang", after=25 / SPEED))
        driver = {"moduleName": "ice", "image": image, "upgradePolicy": {"soak": f"{SOAK}s"}}
        policy = manifest(kinds.POLICY, name, spec={"nodeSelector": {"pool": name}, "kernelModule": driver})
        print(f"   Policy {name} installs {image} on {len(machines)} new nodes, with a soak of {SOAK} s", flush=True)
        lab.client.create(policy)

        def loaded() -> list[str]:
            return [machine.name for machine in machines if machine.loaded]

        def is_stalled() -> bool:
            conditions = lab.client.request("GET", kinds.POLICY.path(name=name))["status"]["conditions"]
            return any(condition["type"] == "Stalled" for condition in conditions)

        wait_for(lambda: len(loaded()) > 1 or is_stalled(), "the operator to notice")
        self.kubectl("get", "nodes", "-l", f"pool={name}")
        self.command("status", name)
        if len(loaded()) != 1:
            sys.exit(f"The driver should have reached one node, and reached {loaded()}.")
        print(f"   The driver reached {loaded()[0]} and no other node", flush=True)

    def run(self) -> None:
        lab = self._lab
        for name, kernel in _NODES.items():
            lab.add_node(name, kernel, {"example.com/accelerator": "true"})
        lab.start_operator("--leader-elect")
        self.say("1/7 There is no KMM, so the operator's own DaemonSets load the driver")
        self.kubectl("apply", "-f", "config/samples/driver.yaml")
        print("   Each changed node soaks for a minute by default, which is too long for a demo", flush=True)
        self.edit(upgradePolicy={"soak": "0s"})
        self.follow("DaemonSet", 5)
        self.kubectl("get", "clusterpolicy")
        self.kubectl("get", "daemonsets", "-n", NAMESPACE, "-o", "name")
        self.say("2/7 One node's kernel has no mapping, and status says so")
        self.command("explain", "flatcar-1")
        self.say(
            "3/7 KMM is installed. With no restart the operator writes a Module, and hands over one node at a time"
        )
        lab.install_kmm()
        self.follow("KMM", 5)
        self.kubectl("get", "modules.kmm.sigs.x-k8s.io", "-n", NAMESPACE)
        self.kubectl("get", "clusterpolicy")
        self.say("4/7 A new image for one kernel: checked, tried on a canary, then rolled out to that kernel alone")
        self.set_image("2.0")
        self.follow("KMM", 5)
        self.say("5/7 An image that does not load: the canary fails and goes back, and no other node is touched")
        self.set_image("3.0-broken")
        self.follow("KMM", 2, stalled=True)
        self.kubectl("get", "clusterpolicy", "-o", "wide")
        self.say("6/7 A driver that loads and then hangs its node: the soak catches it, and no other node is touched")
        self.catch_a_late_failure()
        self.say(
            "7/7 A first install whose driver hangs each node: it is stopped at one, though that still looks Ready"
        )
        self.stop_a_first_install()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", action="store_true", help="keep the cluster up until Ctrl-C")
    keep = parser.parse_args().keep
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    tools.programs(tools.CONTROL_PLANE)
    print("Real: etcd, API server, controller manager, scheduler, kubectl, and the operator as its ServiceAccount.")
    print(f"Simulated: the nodes, their kubelets and kernels{'' if KMM_MANAGER else ', and KMM'}. No module is loaded.")
    print(f"Kubernetes notices a hung node {SPEED} times as fast as it does by default.")
    print("Starting the control plane on loopback ...", flush=True)
    started = time.monotonic()
    try:
        with HarshLab() as lab:
            Demo(lab).run()
            print(f"\nDone in {time.monotonic() - started:.0f} s.")
            if keep:
                print(f"The cluster stays up until Ctrl-C. In another shell:\n  export KUBECONFIG={lab.kubeconfig}")
                print(f"  export PATH={lab.bin}:{COMMAND.parent}:$PATH", flush=True)
                while True:
                    signal.pause()
    except KeyboardInterrupt:
        pass
    print("The cluster is stopped and its files are removed.")


if __name__ == "__main__":
    main()
