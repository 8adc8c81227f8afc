"""The first policy and the runbooks, with the files and commands that their pages have.

Bash runs each command as it is written. The test supplies only what a reader would: the names of its own nodes and
pods, and what happens outside kubectl, such as a reboot. It also shortens the soak and the timeouts.
"""

import re
import shlex
import subprocess
import tarfile

import pytest

from api import kinds
from hack.lab.lab import COMMAND
from hack.lab.process import clean_environment
from hack.lab.tools import ROOT
from tests.fleet import UBUNTU

SELECTED = {"example.com/gpu": "true"}
USES_THE_DRIVER = {"example.com/uses-gpu": "true", "uses": "gpu"}
NEXT_KERNEL = "6.8.0-60-generic"


def driver(version, kernel=UBUNTU):
    return f"registry.example.com/xe:{version}-{kernel}"


class Reader:
    """Follows one page, a section at a time."""

    def __init__(self, page, lab, folder, **names):
        _, *sections = re.split(r"^## (?:\d\. )?", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
        self._sections = {text.partition("\n")[0]: text for text in sections}
        # By heading, the blocks of commands that have not been run.
        self.left = {title: re.findall(r"```sh\n(.*?)```", text, re.DOTALL) for title, text in self._sections.items()}
        self._folder, self._names, self.variables = folder, names, {}
        environment = clean_environment()
        path = f"{lab.bin}:{COMMAND.parent}:{environment['PATH']}"
        self._environment = environment | {"PATH": path, "KUBECONFIG": str(lab.kubeconfig), "HOME": str(lab.folder)}

    def save_files(self, title):
        for text, name in re.findall(r"```yaml\n(# (\S+)\n.*?)```", self._sections[title], re.DOTALL):
            (self._folder / name).write_text(re.sub(r"soak: \w+", "soak: 0s", text))

    def follow(self, title, *, finds_problems=False):
        """Runs the section's next block of commands, and returns what they printed."""
        self.save_files(title)
        return "".join(self._run(line, finds_problems) for line in self.left[title].pop(0).splitlines())

    def _run(self, line, finds_problems):
        if re.match(r"[A-Z]+=", line):
            written = dict(word.split("=") for word in shlex.split(line, comments=True))
            self.variables |= {name: self._names.get(name, value) for name, value in written.items()}
            return ""
        result = subprocess.run(
            ["/bin/bash", "-uo", "pipefail", "-c", re.sub(r"--timeout=\w+", "--timeout=120s", line)],
            cwd=self._folder,
            env=self._environment | self.variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        print(f"$ {line}\n{result.stdout}{result.stderr}")
        reports_a_problem = finds_problems and line.startswith("kmod-operator") and result.stdout
        assert result.returncode in ((0, 1) if reports_a_problem else (0,)), line + result.stdout + result.stderr
        return result.stdout

    def not_run(self):
        return [title for title, blocks in self.left.items() if blocks]


@pytest.fixture
def gpu(lab, fleets):
    return fleets(lab, name="gpu")


@pytest.fixture
def read(lab, tmp_path):
    return lambda page, **names: Reader(page, lab, tmp_path, **names)


@pytest.fixture
def install(gpu, read, tmp_path):
    """Leaves nodes as the first policy does, but for the loader, which is the quicker one."""

    def install(count, **upgrade):
        nodes = gpu.add(count, node_labels=SELECTED)
        read("first-policy.md").save_files("Load it")
        file = tmp_path / "policy.yaml"
        file.write_text(file.read_text().replace("  kernelModule:\n", "  kernelModule:\n    loader: DaemonSet\n"))
        gpu.lab.kubectl("apply", "-f", str(file)).check_returncode()
        gpu.set_upgrade(**upgrade)
        gpu.wait_ready()
        return nodes

    return install


def images(nodes):
    return [node.image() for node in nodes]


def test_the_first_policy(lab, fleets, gpu, read):
    fleets(lab, name="nvme")
    *nodes, other = gpu.add(3)
    page = read("first-policy.md", NODES=" ".join(node.name for node in nodes), NODE=nodes[0].name)

    page.follow("Choose the nodes")
    page.follow("Load a module that the nodes already have")
    assert [list(node.loaded) for node in nodes] == [["nvme-tcp"]] * 2
    assert "gpu: Ready\n  driver 2/2" in page.follow("Load it")
    assert page.follow("If it does not become Ready").count("Serving") >= 3
    page.follow("Clean up")

    assert [list(node.loaded) for node in nodes] == [["xe"]] * 2 and images(nodes) == [driver("1.0")] * 2
    assert other.journal == []
    # These need a registry and a compiler. tests/release and tests/kernel build from the same files.
    assert page.not_run() == ["Install the operator", "Pack your own driver"]


def test_upgrade_a_driver_and_get_back(gpu, install, read):
    nodes = install(2)
    workload = gpu.workload(nodes[0], resource=None, pod_labels=USES_THE_DRIVER)
    page = read("runbooks/upgrade.md")

    page.follow("Check that all is well")
    assert f"evict default/{nodes[0].name}-job" in page.follow("Edit the policy, and preview the change")
    # A download that does not end keeps the rollout under way until it has been paused.
    for node in nodes:
        node.downloading.add(driver("1.1"))
    page.follow("Apply it")
    page.follow("Pause, if you need to")
    assert "paused" in gpu.wait_reason("Reconciling", "Paused")["message"]
    for node in nodes:
        node.downloading.clear()
    gpu.kubelet.touch()
    page.follow("Pause, if you need to")
    page.follow("Confirm")
    assert images(nodes) == [driver("1.1")] * 2 and gpu.most_tainted == 1 and not gpu.client.get(workload)
    assert page.not_run() == []

    gpu.set_upgrade(paused=True, windows=[{"schedule": "0 0 29 2 *", "duration": "1s"}])
    page = read("runbooks/roll-back.md")
    page.follow("Go back")
    page.follow("Speed it up")
    page.follow("Confirm")
    assert images(nodes) == [driver("1.0")] * 2
    assert "No node would change" in page.follow("Put your file right")
    assert gpu.client.get(gpu.path)["spec"]["kernelModule"]["upgradePolicy"]["maxUnavailable"] == 1
    assert page.not_run() == []


def test_patch_day(gpu, install, read):
    first, second = install(2)
    page = read("runbooks/patch-day.md", NODE=first.name)
    wanted = driver("1.0", NEXT_KERNEL)

    assert wanted in page.follow("Check that the policy covers the new kernel")
    page.follow("Have the driver ready")
    assert images([first, second]) == [driver("1.0")] * 2
    page.follow("Reboot one node")
    gpu.kubelet.reboot(first.name, NEXT_KERNEL)
    gpu.wait(first.image)
    assert wanted in page.follow("Check that node")
    gpu.kubelet.reboot(second.name, NEXT_KERNEL)
    gpu.wait(second.image)
    page.follow("Reboot the rest")

    assert images([first, second]) == [wanted] * 2 and not gpu.node(first)["spec"].get("unschedulable")
    gpu.wait(lambda: not gpu.condition("UpcomingKernelsReady"))
    assert page.not_run() == []


def test_a_rollout_has_stalled(gpu, install, read, tmp_path):
    first, second = nodes = install(2, drainTimeout="1s")
    page = read("runbooks/stalled.md", NODE=first.name, POD=f"{first.name}-job")

    def upgrade(version, **settings):
        gpu.edit({"image": driver(version, "${KERNEL_FULL_VERSION}"), "upgradePolicy": settings})

    first.cannot_load.add(driver("1.1"))
    upgrade("1.1")
    reason = gpu.wait_stalled()["reason"]
    assert reason in page.follow("Find the cause", finds_problems=True)
    assert reason in page.follow("The new driver failed")
    first.cannot_load.clear()
    page.follow("The new driver failed")
    assert images(nodes) == [driver("1.1")] * 2

    gpu.workload(first, resource=None, pod_labels=USES_THE_DRIVER, bare=True)
    upgrade("1.2")
    gpu.wait_reason("Stalled", "ConsumerProtected")
    assert f"{first.name}-job" in page.follow("A pod does not leave")
    page.follow("A pod does not leave")
    assert images(nodes) == [driver("1.2")] * 2

    # With a longer soak, an operator that has just started would take longer to call a node lost.
    upgrade("1.3", soak="20s")
    # A node on which a revision has failed goes last, so the other is the canary.
    gpu.wait(lambda: second.image() == driver("1.3") and gpu.is_ready(second) and not gpu.taints(second))
    gpu.kubelet.set_up(second.name, False)
    page.variables["NODE"] = second.name
    gpu.wait_reason("Stalled", "NodeLost")
    gpu.set_upgrade(soak="0s")
    assert "NotReady" in page.follow("Nodes went down")
    page.follow("Nodes went down")
    assert first.image() == driver("1.3") and not gpu.client.get(kinds.NODE.path(name=second.name))

    page.follow("Still stuck")
    (archive,) = tmp_path.glob("*.tar.gz")
    assert tarfile.is_tarfile(archive)
    assert page.not_run() == []


def test_remove_a_driver(gpu, install, read, tmp_path):
    one, *many, last = nodes = install(4, leaveGracePeriod="0s")
    page = read("runbooks/remove.md", NODE=one.name, NODES=" ".join(node.name for node in many))

    page.follow("From one node")
    gpu.wait(lambda: images(nodes) == [None, *[driver("1.0")] * 3])
    page.follow("From many nodes")
    gpu.wait(lambda: images(nodes) == [None, None, None, driver("1.0")])
    page.follow("From many nodes")

    page.follow("Delete the policy, but leave the driver loaded")
    assert not gpu.client.get(gpu.path)
    gpu.lab.kubectl("apply", "-f", str(tmp_path / "policy.yaml")).check_returncode()
    gpu.wait_ready()
    assert last.journal == [f"load {driver('1.0')}"]

    page.follow("From all nodes")
    assert images(nodes) == [None] * 4
    gpu.assert_no_trace()
    assert page.not_run() == []
