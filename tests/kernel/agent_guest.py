"""Runs the agent in a guest as its pod would, with /work filled as the driver image's container fills it."""

import json
import shlex
import shutil

from hack.lab.tools import ROOT
from hack.vm.guest import Guest, Host


class AgentGuest(Guest):
    # What starts the agent, if anything.
    launcher = ""
    # Whether the next load is by the same pod, as after a reboot, whose emptyDir has what the last one left.
    same_pod = False

    def __init__(self, folder, kernel, **options):
        super().__init__(folder, kernel, **options)
        shutil.copytree(
            ROOT / "controller/agent", self.shared / "controller/agent", ignore=shutil.ignore_patterns("__pycache__")
        )
        self.run("ln -s / /host; mkdir -p /var/lib/kmod-operator /opt/agent; cp -r /shared/controller /opt/agent")
        self.run("python3 -m compileall -q /opt/agent; sync")
        self._images = 0

    def agent(self, action, request, prelude=""):
        program = f"{prelude}\nfrom controller.agent.main import main; main()"
        command = shlex.join(["python3", "-c", program, action, json.dumps(request)])
        code, output = self.attempt(f"cd /opt/agent; {self.launcher} {command}")
        assert output.startswith("{"), output
        return json.loads(output) | {"exit": code}

    def give_image(self, files, firmware=None):
        self._images += 1
        work = self.shared / f"work{self._images}"
        work.mkdir()
        (work / "kernels").write_text("5.0.0-other\n")
        for file in files:
            (work / "modules/extra").mkdir(parents=True, exist_ok=True)
            shutil.copy(file, work / "modules/extra")
        for name, content in (firmware or {}).items():
            (work / "firmware" / name).parent.mkdir(parents=True, exist_ok=True)
            (work / "firmware" / name).write_text(content)
        self.run(f"rm -rf /work{'/modules' * self.same_pod}; cp -rT /shared/{work.name} /work")

    def load(self, build, /, *, action="load", files=None, with_firmware=None, prelude="", then="", **request):
        """`then` is a script that runs once the image's files are in /work."""
        self.give_image(sorted(self.kernel.build(build).glob("*.ko")) if files is None else files, with_firmware)
        if then:
            self.run(then)
        defaults = {
            "kernel": self.kernel.release,
            "module": "kt_main",
            "order": [],
            "remove": ["kt_main"],
            "parameters": [],
        }
        request = defaults | {"firmware": "/firmware" if with_firmware else ""} | request
        self._last = action, {"digest": str(hash(repr([build, request, with_firmware]))), **request}
        return self.agent(*self._last, prelude)

    def rerun(self, prelude=""):
        """As the kubelet does after a failure: in the same pod, and so with the same /work."""
        return self.agent(*self._last, prelude)

    def is_ready(self):
        return self.attempt("setpriv --reuid=65532 --regid=65532 --clear-groups /bin/sh /work/ready")[0] == 0

    def unload(self, module="kt_main", **request):
        self.run("rm -rf /work")
        return self.agent("unload", {"module": module, **request})

    def history(self, prefix="kt: "):
        """What the test modules logged since the last call."""
        lines = self.run("dmesg --read-clear --notime").splitlines()
        return [line.removeprefix(prefix) for line in lines if line.startswith(prefix)]

    def hold(self, path):
        self.run(f"exec 3<>{path}; sleep 1000 & echo $! > /run/holder")

    def let_go(self):
        self.run(
            "[ -e /run/holder ] || exit 0; p=$(cat /run/holder); rm /run/holder; kill $p; while [ -e /proc/$p/fd/3 ]; "
            "do :; done"
        )


class AgentHost(AgentGuest, Host):
    """Under systemd and udev. As in a pod, the agent has a PID namespace of its own, and the host is at /host."""

    def __init__(self, folder, kernel, **options):
        super().__init__(folder, kernel, **options)
        self.run("rm /host; mkdir /host; sync")
        pod = 'mount --rbind / /host; mount -t proc proc /proc; exec "$@"'
        self.launcher = f"unshare --mount --pid --fork sh -c {shlex.quote(pod)} -"
