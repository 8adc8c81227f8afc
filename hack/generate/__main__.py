import argparse
import json
import sys
from pathlib import Path

from api import VERSION
from controller.install.manifests import PLACEHOLDER_IMAGE
from hack.generate import dashboard, helm, packaging, phases, reference
from hack.lab.tools import ROOT

_FOLDERS = ("config/default", "config/helm", "config/olm", "config/monitoring")


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the generated files.")
    parser.add_argument("--check", action="store_true", help="only say whether they are current")
    parser.add_argument("--into", type=Path, default=ROOT)
    parser.add_argument("--image", default=PLACEHOLDER_IMAGE)
    for name in ("bundle", "catalog"):
        parser.add_argument(f"--{name}-image", default=f"registry.example.com/kmod-operator-{name}:{VERSION}")
    arguments = parser.parse_args()
    files = {
        **packaging.kustomize(arguments.image),
        **helm.chart(arguments.image),
        **packaging.olm(arguments.image, arguments.bundle_image, arguments.catalog_image),
        **packaging.alerts(),
        "config/monitoring/dashboard.json": json.dumps(dashboard.dashboard(), indent=2) + "\n",
        "docs/architecture.md": phases.with_diagram((ROOT / "docs/architecture.md").read_text()),
        "docs/internals.md": phases.with_tables((ROOT / "docs/internals.md").read_text()),
        "docs/fields.md": reference.fields(),
        "docs/reasons.md": reference.reasons(),
    }
    root: Path = arguments.into
    present = {
        str(path.relative_to(root)) for folder in _FOLDERS for path in (root / folder).rglob("*") if path.is_file()
    }
    stale = [
        name
        for name in sorted(present | files.keys())
        if not (root / name).exists() or (root / name).read_text() != files.get(name)
    ]
    if arguments.check:
        sys.exit(f"Not current, so run make generate: {', '.join(stale)}" if stale else 0)
    for name in stale:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(files[name]) if name in files else (root / name).unlink()


main()
