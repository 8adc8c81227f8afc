"""One upgrade of the operator from a release, which every scenario of that release shares."""

import json
import signal
from typing import NamedTuple

from api import labels
from hack.lab.lab import COMMAND
from hack.lab.process import wait_for
from hack.lab.released import FORMAT_1, read_manifests
from tests.conftest import describe
from tests.fleet import FLATCAR, cli, image, metric, metrics
from tests.upgrade import scenarios

NEW_AGENT_IMAGE = "localhost/kmod-operator:next"
# Merged into the kernelModule of format 1's policies, once the new CRD is installed and before the new operator starts.
NEW_SETTINGS = {"upgradePolicy": {"soak": "0s"}}
# For a step that every fleet takes at once, on a busy machine.
PATIENCE = 240


class Picture(NamedTuple):
    """A fleet at one moment."""

    journals: list
    taints: list
    states: list
    ready: list
    pods: dict
    # For each node, the UIDs of the pods that load or prove its driver.
    loaders: list
    module: dict | None
    stalled: dict
    # So far: each set of nodes that was tainted, and each node that lost its ready label.
    tainted_sets: list
    dropped: list


def is_resident(metadata):
    return metadata["labels"].get(labels.COMPONENT) in ("loader", "proof")


def picture(scenario):
    fleet = scenario.fleet
    on_nodes = [[pod["metadata"] for pod in fleet.pods(node, fleet.name + "-")] for node in scenario.nodes]
    on_nodes = [[pod for pod in pods if "deletionTimestamp" not in pod] for pods in on_nodes]
    # A Job that has ended serves nothing, and the release's is replaced by one with no key.
    on_nodes = [[pod for pod in pods if pod.get("labels", {}).get(labels.COMPONENT) != "build"] for pods in on_nodes]
    return Picture(
        journals=fleet.journals()[: len(scenario.nodes)],
        taints=[fleet.taints(node) for node in scenario.nodes],
        states=[scenario.stored(node) for node in scenario.nodes],
        ready=[fleet.is_ready(node) for node in scenario.nodes],
        pods={pod["name"]: pod["uid"] for pods in on_nodes for pod in pods},
        loaders=[{pod["uid"] for pod in pods if is_resident(pod)} for pods in on_nodes],
        module=fleet.module(),
        stalled=fleet.condition("Stalled") if fleet.client.get(fleet.path) else {},
        tainted_sets=list(fleet.tainted_sets),
        dropped=list(fleet.dropped),
    )


class Swap:
    """Runs the upgrade, and keeps what the tests compare from either side of it."""

    def __init__(self, lab, proxy):
        self.lab, self._proxy, self.scenarios, self.is_done = lab, proxy, {}, False
        self.old = lab.start_released_operator(server=proxy.url)
        # These take a minute to install, which can pass before `run`.
        self._early = self._make(scenarios.DEFAULTS)

    def _make(self, table):
        return {name: kind(self.lab, *arguments, **options) for name, (kind, arguments, options) in table.items()}

    def run(self):
        lab = self.lab
        self._stage()
        self.old_output, self.old_metrics = self._output(lab.release.cli), metrics(self.old)
        assert self.old.stop(signal.SIGTERM) == 0
        self.before = {name: picture(scenario) for name, scenario in self.scenarios.items()}

        lab.install(read_manifests([COMMAND], NEW_AGENT_IMAGE))
        if lab.release.commit == FORMAT_1:
            self._give_new_settings()
        self.new = lab.start_operator(f"--agent-image={NEW_AGENT_IMAGE}")
        wait_for(lambda: metric(self.new, "kmod_operator_nodes"), "its first pass over every fleet", PATIENCE)
        # Not through KMM yet, whose pull pod could land on a rebooted node that starts no pods.
        self.scenarios["dp-DaemonSet"].fleet.settle(scenarios.SHORT_SOAK)
        self.while_blocked = {
            name: picture(each) for name, each in self.scenarios.items() if isinstance(each, scenarios.STANDING)
        }
        self.jobs_while_blocked = {
            name: list(map(lab.client.get, getattr(self.scenarios[name], "jobs", ()))) for name in self.while_blocked
        }
        self.new_metrics = metrics(self.new)

        for scenario in self.scenarios.values():
            scenario.unblock()
        self.scenarios["dp-KMM"].fleet.settle()
        self.new_output = self._output(cli)
        self.is_done = True

    def _stage(self):
        table = scenarios.OF_RELEASE[self.lab.release.commit]
        self.scenarios |= self._early
        self.scenarios |= self._make({name: each for name, each in table.items() if name not in self._early})
        self._proxy.rule = scenarios.hold(self.scenarios.values())
        self._wait(self.scenarios, lambda each: each.is_installed(), "to be installed")
        # Nodes go deaf last, once KMM has no more pull pods to place.
        deaf = [name for name, each in self.scenarios.items() if isinstance(each, scenarios.DEAF)]
        for names in ([name for name in self.scenarios if name not in deaf], deaf):
            for name in names:
                self.scenarios[name].begin()
            self._wait(names, lambda each: each.reached(), "to reach its state")

    def _wait(self, names, condition, what):
        for name in names:
            scenario = self.scenarios[name]
            try:
                wait_for(lambda scenario=scenario: condition(scenario), f"{name} {what}", PATIENCE, every=0.3)
            except TimeoutError:
                describe(scenario.fleet)
                raise

    def _give_new_settings(self):
        patch = {"spec": {"kernelModule": NEW_SETTINGS}}
        # Strict, so that it is refused until the server knows the new fields, and they are not silently dropped.
        self._wait(
            [name for name in self.scenarios if name not in scenarios.DEFAULTS],
            lambda each: self.lab.client.patch(f"{each.fleet.path}?fieldValidation=Strict", patch),
            "to take the new settings",
        )

    def _output(self, run):
        """The JSON of each command that reads a cluster, for fleets that the upgrade should not change."""
        settled, unmapped = self.scenarios["dp-KMM"], self.scenarios["unmapped"]
        failed = self.scenarios["rolled-back-DaemonSet"]
        policies = [self.lab.client.get(scenario.fleet.path) for scenario in (settled, failed)]
        policies[0]["spec"]["kernelModule"]["image"] = image("v2")
        edited = json.dumps({"apiVersion": "v1", "kind": "List", "items": policies})
        commands = {
            "status": ("status", unmapped.fleet.name),
            "explain": ("explain", unmapped.unmapped.name),
            "plan": ("plan", "-f", "-", "--kernel", FLATCAR),
        }
        common = ("-o", "json", "--kubeconfig", self.lab.kubeconfig)
        return {name: run(*arguments, *common, stdin=edited) for name, arguments in commands.items()}
