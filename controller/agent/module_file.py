"""A module's file. One can be hundreds of megabytes, so it is mapped where it lies, and never read whole."""

import gzip
import hashlib
import lzma
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import IO

from controller.agent import elf, host, kernel
from controller.agent.kernel import WORK, Failure, canonical

_SIGNED = b"~Module signature appended~\n"


def decompress(path: Path, into: IO[bytes]) -> None:
    if path.suffix == ".zst":
        subprocess.run(["zstd", "-dc", "--", path], stdout=into, check=True)
        return
    with {".xz": lzma.LZMAFile, ".gz": gzip.GzipFile}.get(path.suffix, open)(path, "rb") as packed:
        shutil.copyfileobj(packed, into)


@dataclass
class ModuleFile:
    # The module's, in the kernel.
    name: str
    path: Path

    @cached_property
    def plain(self) -> Path:
        """Uncompressed, since not every build of kmod reads every format."""
        if self.path.suffix == ".ko":
            return self.path
        plain = WORK / f"{hashlib.sha256(bytes(self.path)).hexdigest()[:16]}.ko"
        plain.unlink(missing_ok=True)
        with plain.open("wb") as into:
            decompress(self.path, into)
        return plain

    @cached_property
    def content(self) -> mmap:
        with self.plain.open("rb") as file:
            return mmap(file.fileno(), 0, access=ACCESS_READ)

    @cached_property
    def elf(self) -> elf.Elf:
        try:
            return elf.Elf(self.content)
        except (*elf.DAMAGED, EOFError, lzma.LZMAError, gzip.BadGzipFile, subprocess.CalledProcessError) as error:
            raise Failure("ImageUnusable", f"{self.path.name} is not a kernel module: {error}.") from None

    @cached_property
    def info(self) -> dict[str, list[str]]:
        """The fields that modinfo prints."""
        fields = defaultdict(list)
        for entry in self.elf.section(".modinfo").decode(errors="replace").split("\0"):
            name, _, value = entry.partition("=")
            fields[name].append(value)
        if not fields["vermagic"]:
            raise Failure("ImageUnusable", f"{self.path.name} is not a kernel module: it has no vermagic.")
        return fields

    @property
    def dependencies(self) -> list[str]:
        return [canonical(name) for name in "".join(self.info["depends"]).split(",") if name]

    def soft_dependencies(self, when: str) -> list[str]:
        """Those that it, or the host's modprobe.d, would like loaded with it. `when` is pre or post."""
        lines = [*self.info["softdep"], *host.softdeps_in(kernel.host_configuration(), self.name)]
        hints = re.findall(rf"{when}:(.*?)(?=pre:|post:|$)", "\n".join(lines), re.MULTILINE)
        return [canonical(name) for hint in hints for name in hint.split()]

    @property
    def is_signed(self) -> bool:
        return self.content[-len(_SIGNED) :] == _SIGNED

    @property
    def is_running(self) -> bool:
        running = kernel.identity(self.name)
        return len(running) > 16 and self.plain.stat().st_size > 0 and self.content.find(running.strip(b"\n"), 0) >= 0
