"""Writes an exported library: the launcher's own, with kernels and routes after it.

docs/export.md gives the format, and `launcher/Exported.cpp` reads it.
"""

from __future__ import annotations

import secrets
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from tilewright.errors import Error, LaunchError
from tilewright.runtime import _launcher
from tilewright.runtime.description import Function, counted, describe, numbering, words
from tilewright.runtime.placeholders import Launching, Recording
from tilewright.runtime.views import Fresh

MAGIC = b"Tilewright export\n"
VERSION = 1
ANY_BYTE = -1

_KINDS = ("tensor", "integer", "real")
_HEADERS_AT, _HEADER_COUNTS_AT = 0x20, 0x36
"""Where an ELF file of 64 bits says where its program headers are, and their size and number."""


class Parameter(NamedTuple):
    name: str
    kind: Literal["tensor", "integer", "real"]
    type: int = 0
    rank: int = 0
    type_name: str = ""


def require_room(path: Path) -> None:
    """Refuses, before anything is compiled, a path that could not be written or loaded."""
    if path.suffix != ".so":
        raise Error(f"cannot export to {path}: tvm-ffi loads a library only if it is named *.so")
    if path.is_dir() or not path.parent.is_dir():
        fault = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise Error(f"cannot export to {path}: {fault}")


def write(
    path: Path,
    name: str,
    summary: str,
    parameters: Sequence[Parameter],
    routes: Mapping[str, Sequence[Recording]],
) -> None:
    """`routes` are by architecture. The file appears whole or not at all."""
    body = _contents(name, summary, parameters, routes)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        partial.write_bytes(loader() + MAGIC + words(VERSION, len(body), zlib.crc32(body)) + body)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def loader() -> bytes:
    """With its program headers at its end, since loading a cut library would otherwise crash."""
    image = bytearray(Path(_launcher.__file__).with_name("libexported.so").read_bytes())
    (start,) = struct.unpack_from("<Q", image, _HEADERS_AT)
    size_bytes, count = struct.unpack_from("<HH", image, _HEADER_COUNTS_AT)
    struct.pack_into("<Q", image, _HEADERS_AT, len(image))
    return bytes(image + image[start : start + size_bytes * count])


def _contents(
    name: str,
    summary: str,
    parameters: Sequence[Parameter],
    routes: Mapping[str, Sequence[Recording]],
) -> bytes:
    functions: dict[Function, int] = {}
    reasons: dict[str, int] = {}
    cubins: dict[bytes, int] = {}
    outputs = {
        len({x.address.number for x in recording.results if isinstance(x.address, Fresh)})
        for each in routes.values()
        for recording in each
    }
    if len(outputs) > 1:
        raise LaunchError(f"{name} cannot be exported: the number of its outputs varies")
    # A card takes the first that it can run, so the newest come first.
    targets = counted(
        _target(architecture, routes[architecture])
        + counted(
            describe(x, numbering(functions), numbering(reasons)) for x in routes[architecture]
        )
        for architecture in sorted(routes, key=_capability, reverse=True)
    )
    loadables = counted(
        words(numbering(cubins)(each.cubin)) + _sized(each.symbol) + words(*each[2:])
        for each in functions
    )
    return b"".join(
        (
            _sized(name),
            _sized(summary),
            counted(
                _sized(x.name) + words(_KINDS.index(x.kind), x.type, x.rank) + _sized(x.type_name)
                for x in parameters
            ),
            words(*outputs),
            counted(map(_sized, reasons)),
            counted(map(_sized, cubins)),
            loadables,
            targets,
        )
    )


def _target(architecture: str, routes: Sequence[Recording]) -> bytes:
    """A binary also runs on later minor versions, unless its architecture ends in `a`."""
    major, minor = _capability(architecture)
    steps = [step for each in routes for step in each.steps if isinstance(step, Launching)]
    shared_bytes = max(step.launch.info.shared_bytes for step in steps)
    return _sized(architecture) + words(
        major, minor, minor if "a" in architecture else 9, shared_bytes
    )


def _capability(architecture: str) -> tuple[int, int]:
    return divmod(int(architecture.removeprefix("sm_").rstrip("a")), 10)


def _sized(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return words(len(data)) + data
