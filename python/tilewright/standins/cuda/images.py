"""Finds the PTX in what a program loads: a fat binary, a cubin or text."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.standins.cuda.errors import Code, invalid, unsupported
from tilewright.standins.cuda.process import Process

_WRAPPER_MAGIC, _FATBIN_MAGIC, _ELF_MAGIC = b"\xb1\x43\x62\x46", b"\x50\xed\x55\xba", b"\x7fELF"
_LINKED_WRAPPER = 2
_HEADER = struct.Struct("<4sHHQ")
# The kind, the sizes of this header and of the payload, the compressed size, the architecture, the
# flags and the size when it is not compressed.
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")
_PTX, _CUBIN = 1, 2
_LZ4, _ZSTD, _SPECIFIC, _FAMILY = 0x2000, 0x8000, 0x100000, 0x200000
_MAX_PLAIN_BYTES = 1 << 30

_sources: dict[bytes, str] = {}


def register(cubin: bytes, ptx: str) -> None:
    """Tells what a cubin was made from, for a compiler that gives the driver no PTX."""
    _sources[hashlib.sha256(cubin[: _elf_size(cubin)]).digest()] = ptx


@dataclass(frozen=True)
class Entry:
    """Code for one architecture, such as 90 with the suffix "a"."""

    architecture: int
    suffix: str
    payload: bytes
    is_ptx: bool = True
    flags: int = 0
    plain_bytes: int = 0

    def __str__(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.architecture}{self.suffix}"

    def runs_on(self, capability: tuple[int, int]) -> bool:
        own = divmod(self.architecture, 10)
        if self.suffix == "a":
            return own == capability
        return own <= capability and (own[0] == capability[0] or (self.is_ptx and not self.suffix))

    @functools.cached_property
    def text(self) -> str:
        """The PTX, which a cubin has only if it was built with line information."""
        data = self.payload
        if self.flags & (_LZ4 | _ZSTD):
            data = _decompress(data, self.plain_bytes, bool(self.flags & _ZSTD))
        text = data.partition(b"\0")[0] if self.is_ptx else _ptx_in(data)
        return text.decode(errors="replace")


def read(process: Process, address: int) -> list[list[Entry]]:
    """The entries of each translation unit in the image at an address."""
    magic = process.read(address, 4).tobytes()
    if magic == _WRAPPER_MAGIC:
        _, version, binary, parts = process.get(address, "iiPP")
        if version != _LINKED_WRAPPER:
            return read(process, binary)
        # Linked device code is a cubin, and comes with a list of what was linked.
        units: list[list[Entry]] = []
        while part := process.get(parts + 8 * len(units), "P")[0]:
            units.append(read(process, part)[0])
        return units
    if magic == _FATBIN_MAGIC:
        _, _, header_bytes, size = process.get(address, _HEADER.format)
        return [entries(process.read(address, header_bytes + size).tobytes())]
    if magic == _ELF_MAGIC:
        size = _elf_size(process.read(address, 64).tobytes())
        return [entries(process.read(address, size).tobytes())]
    return [entries(process.string(address))]


def entries(image: bytes) -> list[Entry]:
    try:
        if image.startswith(_FATBIN_MAGIC):
            return list(_fatbin_entries(image))
        if image.startswith(_ELF_MAGIC):
            source = _sources.get(hashlib.sha256(image[: _elf_size(image)]).digest())
            text = source.encode() if source else _ptx_in(image)
            return entries(text) if text else []
    except struct.error:
        raise invalid("the image is cut short", Code.INVALID_IMAGE) from None
    if not (target := re.search(rb"\.target\s+(?:sm|compute)_(\d+)([af]?)", image)):
        raise invalid("the image is no PTX, cubin or fat binary", Code.INVALID_IMAGE)
    return [Entry(int(target[1]), target[2].decode(), image)]


def choose(unit: list[Entry], capability: tuple[int, int]) -> Entry:
    """The code with PTX that is nearest to what that card would run."""
    fitting = [entry for entry in unit if entry.runs_on(capability)]
    fitting.sort(key=lambda entry: (_rank(entry), entry.is_ptx), reverse=True)
    for entry in fitting:
        # Plain PTX lacks what a cubin with a suffix was built for, such as wgmma.
        if (entry.suffix or not fitting[0].suffix) and entry.text:
            return entry
    if unit and not fitting:
        has, card = ", ".join(dict.fromkeys(map(str, unit))), "sm_{}{}".format(*capability)
        help = f"simulate its card, with `--target sm_{max(unit, key=_rank).architecture}`"
        raise unsupported(f"the module is for {has}, not {card}", Code.NO_BINARY_FOR_GPU, help)
    virtual = str(fitting[0]).replace("sm", "compute") if fitting else "compute_XX"
    raise unsupported(
        "the module is machine code with no PTX",
        Code.NO_BINARY_FOR_GPU,
        f"add `-gencode arch={virtual},code={virtual}` to nvcc's options, or `-lineinfo`",
    )


def _rank(entry: Entry) -> tuple[int, int]:
    return entry.architecture, ("", "f", "a").index(entry.suffix)


def _fatbin_entries(image: bytes) -> Iterator[Entry]:
    _, _, at, size = _HEADER.unpack_from(image)
    end = at + size
    while at < end:
        kind, header, size, packed, architecture, flags, plain_bytes = _ENTRY.unpack_from(image, at)
        suffix = "a" if flags & _SPECIFIC else "f" if flags & _FAMILY else ""
        start = at + max(header, _ENTRY.size)
        if kind in (_PTX, _CUBIN):
            payload = image[start : start + (packed if flags & (_LZ4 | _ZSTD) else size)]
            yield Entry(architecture, suffix, payload, kind == _PTX, flags, plain_bytes)
        at = start + size


def _elf_size(header: bytes) -> int:
    """A cubin ends with its two tables of headers."""
    segments, sections, *sizes = struct.unpack_from("<32xQQ6x4H", header)
    return int(max(segments + sizes[0] * sizes[1], sections + sizes[2] * sizes[3]))


def _ptx_in(cubin: bytes) -> bytes:
    """What `ptxas` keeps for debuggers: each line but for comments and source positions."""
    table, step, count, names = struct.unpack_from("<40xQ10x3H", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + n * step) for n in range(count)]
    for name, start, size in sections if names < count else ():
        if cubin.startswith(b".nv_debug_ptx_txt\0", sections[names][1] + name):
            return cubin[start : start + size].replace(b"\0", b"\n")
    return b""


@functools.cache
def _system_library(name: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(name)
    except OSError:
        help = "install that library, or build with `nvcc --no-compress`"
        raise unsupported(f"the PTX is compressed, and {name} is missing", help=help) from None


def _decompress(data: bytes, size: int, is_zstd: bool) -> bytes:
    text = ctypes.create_string_buffer(min(size, _MAX_PLAIN_BYTES))
    if is_zstd:
        room, given = ctypes.c_size_t(len(text)), ctypes.c_size_t(len(data))
        done = _system_library("libzstd.so.1").ZSTD_decompress(text, room, data, given)
    else:
        done = _system_library("liblz4.so.1").LZ4_decompress_safe(data, text, len(data), len(text))
    if done != size:
        raise invalid("the fat binary's PTX does not decompress", Code.INVALID_IMAGE)
    return text.raw
