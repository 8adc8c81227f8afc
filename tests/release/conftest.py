"""One `make release`, into Debian's registry on loopback.

No public registry is reached, so the image is built on the guests' Debian, and the catalog on a stand-in for opm.
"""

import json
import os
import subprocess
from base64 import b64encode
from types import SimpleNamespace

import pytest

from hack.lab import tools
from hack.lab.tools import ROOT
from hack.vm import images
from hack.vm.registry import PASSWORD, USER
from tests.build.conftest import registry  # noqa: F401 (a fixture)
from tests.kernel.conftest import pytest_runtest_makereport  # noqa: F401 (a skip is a failure here too)


def login(host):
    return json.dumps({"auths": {host: {"auth": b64encode(f"{USER}:{PASSWORD}".encode()).decode()}}})


@pytest.fixture(scope="session")
def pushed(tmp_path_factory, registry):  # noqa: F811
    # The commands below trust only the test's registry, and so could not download these.
    for programs in (tools.PUBLISHING, tools.PACKAGING):
        tools.programs(programs)
    folder = tmp_path_factory.mktemp("release")
    (folder / ".docker").mkdir()
    (folder / ".docker/config.json").write_text(login(registry.host))
    trusted = {"SSL_CERT_FILE": str(registry.certificate), "BUILDAH_ISOLATION": "chroot"}
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "HOME": str(folder), **trusted}

    def run(*command):
        result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
        return result.stdout

    base, opm = (f"{registry.host}/{name}:1" for name in ("debian", "opm"))
    images.push_base(base, f"{USER}:{PASSWORD}")
    builder = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]
    container = run(*builder, "from", f"docker-archive:{images.bases()}").strip()
    (folder / "opm").write_text("#!/bin/sh\n")
    run(*builder, "copy", "--chmod=755", container, folder / "opm", "/bin/opm")
    run(*builder, "commit", "--rm", container, f"docker://{opm}")

    settings = {
        "REGISTRY": f"{registry.host}/team",
        "BUILDER": " ".join(builder),
        "PLATFORMS": "linux/amd64",
        "DIST": folder / "dist",
        # pip, inside, must trust what this machine trusts.
        "BUILD_FLAGS": f"--build-arg=BASE={base} --build-arg=OPM={opm} --volume=/etc/ssl/certs:/etc/ssl/certs:ro",
    }
    printed = run("make", "--silent", "-C", ROOT, "release", *(f"{key}={value}" for key, value in settings.items()))
    parts = dict(line.split() for line in (folder / "dist/digests.txt").read_text().splitlines())
    yield SimpleNamespace(command=printed, parts=parts, run=run, builder=builder, folder=folder)
    run("rm", "-rf", folder / "root")
