"""Debian's own e1000e, built out of tree, and builds of it that go wrong as a NIC's driver can."""

import shutil
from pathlib import Path

from hack.vm import debian
from hack.vm.debian import cached, run
from hack.vm.kernels import Kernel, with_build_id

MODULE = "e1000e"
# Two that work; one that binds and sends nothing; one whose probe oopses; and one that stops the CPU after a while.
BUILDS = ("nic1", "nic2", "drops", "oopses", "hangs")
_FOLDER = "drivers/net/ethernet/intel/e1000e"
# The driver is compiled once. Each build has its own name in the place of this, and acts by that name.
_BLANK = "name-of-the-build"
_PREAMBLE = f"""
char lab_build[] = "{_BLANK}";
module_param_string(build, lab_build, sizeof(lab_build), 0444);
#define IS_BUILD(name) (!strcmp(lab_build, name))

static void hang(struct work_struct *work)
{{
	local_irq_disable();
	for (;;)
		asm volatile("hlt");
}}
static DECLARE_DELAYED_WORK(hang_later, hang);
"""
# What each function does first.
_OPENINGS = {
    "static netdev_tx_t e1000_xmit_frame(": 'if (IS_BUILD("drops")) { dev_kfree_skb_any(skb); return NETDEV_TX_OK; }',
    "static int e1000_probe(": 'BUG_ON(IS_BUILD("oopses"));',
    "static int __init e1000_init_module(": 'if (IS_BUILD("hangs")) schedule_delayed_work(&hang_later, 25 * HZ);',
    "static void __exit e1000_exit_module(": "cancel_delayed_work_sync(&hang_later);",
}


def _patched(source: str) -> str:
    start = source.index("char e1000e_driver_name[]")
    source = source[:start] + _PREAMBLE + source[start:]
    for function, opening in _OPENINGS.items():
        body = source.index("\n{\n", source.index(function)) + 3
        source = f"{source[:body]}\t{opening}\n{source[body:]}"
    return source


def _compiled(kernel: Kernel) -> Path:
    def make(folder: Path) -> None:
        (unpacked := folder / "package").mkdir()
        debian.unpack([package := f"linux-source-{kernel.series}"], unpacked)
        archive, depth = unpacked / f"usr/src/{package}.tar.xz", _FOLDER.count("/") + 2
        run("tar", "-xf", archive, f"--strip-components={depth}", f"{package}/{_FOLDER}", cwd=folder)
        shutil.rmtree(unpacked)
        (folder / "netdev.c").write_text(_patched((folder / "netdev.c").read_text()))
        kernel.compile(folder)

    return cached(f"modules-{kernel.release}-{MODULE}", [_PREAMBLE, _OPENINGS], make) / f"{MODULE}.ko"


def build(kernel: Kernel, name: str) -> Path:
    """The folder that has its one module."""
    compiled = _compiled(kernel)

    def make(folder: Path) -> None:
        content = compiled.read_bytes().replace(_BLANK.encode(), name.ljust(len(_BLANK), "\0").encode())
        (folder / compiled.name).write_bytes(with_build_id(content, name))

    return cached(f"modules-{kernel.release}-{name}", compiled.stat().st_mtime, make)
