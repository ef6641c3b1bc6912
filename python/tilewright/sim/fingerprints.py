"""Names a finding by what its code says, and not by where that stands.

Baselines store fingerprints, so a change to how they are made needs a new version of that format.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import linecache
import re
from pathlib import PurePath
from typing import NamedTuple

from tilewright.sim.program import Program
from tilewright.sim.report import Finding, Site, SourceLine, plain_name

_DEFINITION = re.compile(r"\s*(?:async\s+)?(?:def|class)\s+(\w+)")


class _Line(NamedTuple):
    file_name: str
    functions: list[str]
    text: str
    # How many of the function's lines above have the same text.
    twins: int
    column: int


def fingerprint(program: Program | None, finding: Finding) -> str:
    sites = sorted({json.dumps(_site(program, site)) for site in finding.sites}) if program else []
    # With no line to go by, the message tells an output from another. Its numbers are sizes.
    rest = sites or [plain_name(finding.kernel), re.sub(r"\b\d[\d,]*\s*", "", finding.message)]
    return hashlib.sha256(json.dumps([finding.rule, rest]).encode()).hexdigest()[:20]


def _site(program: Program, site: Site) -> list[object]:
    kernel = plain_name(program.entry.name)
    if site.source and all(place.text() for place in site.source):
        # Compilers of Python make up the names of kernels, from types and sizes.
        lines = [_line(program, each) for each in site.source]
        return ["" if lines[-1].functions else kernel, *lines]
    family = site.instruction.partition(".")[0]
    # A dependent launch races with instructions of another kernel.
    return [kernel, family, _ordinals(program)[family].get(site.source or site.ptx_line)]


@functools.lru_cache(maxsize=1024)
def _line(program: Program, place: SourceLine) -> _Line:
    """`program` only keeps a file that was edited and compiled again out of the cache."""
    *above, own = linecache.getlines(place.file)[: place.line]
    names, first = _functions(above, _indent(own), place.file.endswith(".py"))
    twins = list(map(_squeezed, above[first:])).count(_squeezed(own))
    column = len(_squeezed(own[: max(place.column - 1, 0)]))
    return _Line(PurePath(place.file).name, names, _squeezed(own), twins, column)


def _squeezed(text: str) -> str:
    return "".join(re.split(r"\s#\s|//", text)[0].split())


def _functions(above: list[str], depth: int, is_python: bool) -> tuple[list[str], int]:
    """The Python functions and classes around a line, and where its own function starts."""
    names, first = list[str](), 0
    for index, text in reversed(list(enumerate(above))):
        if not is_python and text.startswith("}"):
            return [], index
        if is_python and (found := _DEFINITION.match(text)) and _indent(text) < depth:
            names.append(found[1])
            first, depth = first or index, _indent(text)
    return names, first


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


@functools.lru_cache(maxsize=8)
def _ordinals(program: Program) -> dict[str, dict[object, int]]:
    """Where the source cannot be read, an instruction is the kernel's n-th of its family."""
    families: dict[str, dict[object, int]] = collections.defaultdict(dict)
    for op in program.ops:
        seen = families[op.family]
        seen.setdefault(op.source or op.ptx_line, len(seen))
    return families
