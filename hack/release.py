"""Pushes a release. Each part is made once those that it names are pushed, so that it can name them by digest."""

import argparse
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from api import VERSION
from controller.install.manifests import NAME, PLACEHOLDER_IMAGE
from hack.lab import tools
from hack.lab.tools import ROOT

SBOM_TYPE = "application/vnd.cyclonedx+json"
_SYFT_SETTINGS = {"SYFT_CHECK_FOR_APP_UPDATE": "false", "SYFT_FILE_METADATA_SELECTION": "none"}


def _run(*command: str | Path, cwd: Path = ROOT) -> None:
    """Standard output is kept for the command that installs the release."""
    subprocess.run(command, cwd=cwd, check=True, stdout=sys.stderr, env=os.environ | _SYFT_SETTINGS)


@dataclass(frozen=True)
class Publisher:
    registry: str
    builder: list[str]
    build_flags: list[str]
    platforms: list[str]
    folder: Path

    def image(self, name: str, containerfile: Path) -> str:
        """Builds and pushes it, and returns its name with a digest and no tag, since OLM v1 refuses to have both."""
        # A build adds to a list that exists, such as one that a failed release has left.
        local, repository = f"localhost/{name}:{secrets.token_hex(8)}", f"{self.registry}/{name}"
        options = (f"--platform={','.join(self.platforms)}", f"--manifest={local}", f"--file={containerfile}")
        _run(*self.builder, "build", *self.build_flags, *options, containerfile.parent)
        with tempfile.TemporaryDirectory() as scratch:
            digest, pushed = Path(scratch, "digest"), f"docker://{repository}:{VERSION}"
            _run(*self.builder, "manifest", "push", "--all", "--rm", f"--digestfile={digest}", local, pushed)
            return f"{repository}@{digest.read_text().strip()}"

    def sboms(self, image: str) -> None:
        """One for each platform, read from what the registry serves and attached to it there."""
        programs = tools.programs(tools.PUBLISHING)
        for platform in self.platforms:
            file = f"sbom-{platform.replace('/', '-')}.cdx.json"
            scan = (f"registry:{image}", f"--platform={platform}", f"--output=cyclonedx-json={file}")
            _run(programs / "syft", "scan", *scan, cwd=self.folder)
            attached = (f"--artifact-type={SBOM_TYPE}", image, f"{file}:{SBOM_TYPE}")
            _run(programs / "oras", "attach", *attached, cwd=self.folder)

    def generate(self, images: dict[str, str]) -> None:
        options = (f"--{option}={image}" for option, image in images.items())
        _run(sys.executable, "-m", "hack.generate", f"--into={self.folder}", *options)

    def chart(self) -> str:
        helm, repository = tools.programs(tools.PACKAGING) / "helm", f"oci://{self.registry}/charts"
        _run(helm, "package", "config/helm", cwd=self.folder)
        push: list[str | Path] = [helm, "push", self.folder / f"{NAME}-{VERSION}.tgz", repository]
        said = subprocess.run(push, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
        if not (digest := re.search(r"^Digest: (sha256:\w+)$", said, re.MULTILINE)):
            sys.exit(f"The chart was not pushed: {said}")
        return f"{repository}/{NAME}@{digest[1]}"

    def release(self) -> dict[str, str]:
        """Returns the name of each part."""
        olm = self.folder / "config/olm"
        self.folder.mkdir(parents=True, exist_ok=True)
        images = {"image": self.image(NAME, ROOT / "Containerfile")}
        self.sboms(images["image"])
        for part in ("bundle", "catalog"):
            self.generate(images)
            images[f"{part}-image"] = self.image(f"{NAME}-{part}", olm / f"{part}.Dockerfile")
        self.generate(images)
        return images | {"chart": self.chart()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("registry", "builder", "platforms", "build-flags", "into"):
        parser.add_argument(f"--{name}", required=True)
    given = parser.parse_args()
    registry, builder = given.registry.rstrip("/"), shlex.split(given.builder)
    if registry in ("", PLACEHOLDER_IMAGE.partition("/")[0]) or "://" in registry:
        sys.exit("Name your registry, as in: make release REGISTRY=quay.io/you")
    if not builder or Path(builder[0]).name == "docker":
        sys.exit("make release needs BUILDER=podman or BUILDER=buildah.")
    folder = Path(given.into).resolve()
    try:
        parts = Publisher(
            registry, builder, shlex.split(given.build_flags), given.platforms.split(","), folder
        ).release()
    except (subprocess.CalledProcessError, FileNotFoundError) as error:
        sys.exit(f"The release is not complete: {error}")
    listing = "".join(f"{part} {name}\n" for part, name in parts.items())
    (folder / "digests.txt").write_text(listing)
    print(f"\n{listing}\nInstall it with:", file=sys.stderr)
    # In default, the chart makes and labels the operator's namespace itself.
    print(f"helm install {NAME} {parts['chart']} --namespace default")


if __name__ == "__main__":
    main()
