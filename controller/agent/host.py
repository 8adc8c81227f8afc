"""The host's modprobe.d, as its own modprobe would read it."""

import os
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

# In modprobe's order: the first file of a name hides the others.
_MODPROBE_D = ("etc", "run", "usr/local/lib", "usr/lib", "lib")
_MOST_LINKS = 40
# Our own file there, which keeps the host from loading what a swap is about to. The first line for a module wins.
FENCE = "00-kmod-operator-fence.conf"


def resolve(root: Path, path: Path) -> Path:
    """Follows links as the host would, whose absolute ones would otherwise lead into this container."""
    found, left, links = root, list(path.relative_to(root).parts), 0
    while left and links < _MOST_LINKS:
        part = left.pop(0)
        if part == "/" or (part == ".." and found == root):
            found = root
        elif part == "..":
            found = found.parent
        elif (found / part).is_symlink():
            left, links = [*Path(os.readlink(found / part)).parts, *left], links + 1
        else:
            found /= part
    return found


def _without_commands(configuration: str) -> str:
    """The programs that `install` and `remove` lines run are not in this container."""
    return re.sub(r"^[ \t]*(install|remove)\s.*", "", configuration.replace("\\\n", ""), flags=re.MULTILINE)


@cache
def modprobe_d(root: Path) -> TemporaryDirectory[str]:
    """One folder with a copy of each file that the host's modprobe would read."""
    merged = TemporaryDirectory()
    for folder in _MODPROBE_D:
        for file in resolve(root, root / folder / "modprobe.d").glob("*.conf"):
            copy, source = Path(merged.name, file.name), resolve(root, file)
            if not copy.exists() and file.name != FENCE:
                copy.write_text(_without_commands(source.read_text(errors="replace")) if source.is_file() else "")
    return merged


def options_in(configuration: str) -> dict[str, list[str]]:
    """Each module's options, from what `modprobe --showconfig` prints."""
    options: dict[str, list[str]] = {}
    for module, text in re.findall(r"^options (\S+) (.*)", configuration, re.MULTILINE):
        options.setdefault(module, []).extend(re.findall(r'(?:"[^"]*"|\S)+', text))
    return options


def softdeps_in(configuration: str, module: str) -> list[str]:
    """Each as "pre: a b post: c"."""
    return re.findall(rf"^softdep {re.escape(module)} (.*)", configuration, re.MULTILINE)
