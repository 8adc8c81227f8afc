"""What a module's file says of itself. modinfo leaves out a parameter that has neither a type nor a description."""

import struct
from mmap import mmap
from typing import NamedTuple

_MAGIC, _MODULE_PARAMETER_BYTES, _SYMBOL_BYTES = b"\x7fELF\2", 40, 24
_MACHINES = {62: "x86_64", 183: "aarch64", 21: "ppc64le", 22: "s390x", 243: "riscv64"}
ARCHITECTURES = tuple(_MACHINES.values())
# What reading a file that is damaged, or is no 64-bit ELF file, raises.
DAMAGED = (ValueError, LookupError, struct.error)


class _Section(NamedTuple):
    name: int
    offset: int
    size: int
    # For relocations, the number of their symbols' section.
    link: int


class Elf:
    def __init__(self, content: mmap) -> None:
        if content[:5] != _MAGIC:
            raise ValueError("it is no 64-bit ELF file")
        self._content, self._order = content, ">" if content[5] == 2 else "<"
        machine, table, size, count, names = self._unpack("H20xQ10xHHH", 18)
        self.architecture = _MACHINES.get(machine, "another architecture")
        self._sections = [_Section(*self._unpack("I20xQQI", table + number * size)) for number in range(count)]
        self._by_name = {self._text(self._sections[names].offset + each.name): each for each in self._sections}

    def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack_from(self._order + layout, self._content, offset)

    def _text(self, offset: int) -> str:
        return self._content[offset : self._content.find(b"\0", offset)].decode(errors="replace")

    def section(self, name: str) -> bytes:
        found = self._by_name.get(name)
        return self._content[found.offset : found.offset + found.size] if found else b""

    def parameters(self) -> set[str]:
        """Each entry of the __param section begins with a pointer to its name, which a relocation fills in."""
        names, relocations = set[str](), self._by_name.get(".rela__param")
        for place, info, addend in struct.iter_unpack(f"{self._order}QQq", self.section(".rela__param")):
            if relocations and place % _MODULE_PARAMETER_BYTES == 0:
                symbols = self._sections[relocations.link]
                section, value = self._unpack("6xHQ", symbols.offset + (info >> 32) * _SYMBOL_BYTES)
                names.add(self._text(self._sections[section].offset + value + addend))
        return names
