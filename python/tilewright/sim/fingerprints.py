"""Names a finding by what its code says, and not by where that stands.

Baselines store fingerprints, so a change to how they are made needs a new version of that format.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import re
from pathlib import PurePath

from tilewright.sim.program import Program
from tilewright.sim.report import Finding, Site, SourceLine, plain_name

_DEFINITION = re.compile(r"\s*(?:async\s+)?(?:def|class)\s+(\w+)")


def fingerprint(program: Program | None, finding: Finding) -> str:
    sites = sorted({json.dumps(_site(program, site)) for site in finding.sites}) if program else []
    # With no line to go by, the message tells an output from another. Its numbers are sizes.
    rest = sites or [plain_name(finding.kernel), re.sub(r"\b\d[\d,]*\s*", "", finding.message)]
    return hashlib.sha256(json.dumps([finding.rule, rest]).encode()).hexdigest()[:20]


def _site(program: Program, site: Site) -> list[object]:
    kernel = plain_name(program.entry.name)
    if site.source and all(place.text() for place in site.source):
        # Compilers of Python make up the names of kernels, from types and sizes.
        is_named = site.source[-1].file.endswith(".py") and _functions(site.source[-1])[0]
        return ["" if is_named else kernel, *map(_line, site.source)]
    family = site.instruction.partition(".")[0]
    return [kernel, family, _ordinals(program)[family][site.source or site.ptx_line]]


def _line(place: SourceLine) -> list[object]:
    """The text, and which of the function's lines with that text it is."""
    text, (names, first) = _squeezed(place.text()), _functions(place)
    above = (SourceLine(place.file, line, 0).text() for line in range(first, place.line))
    twins = sum(_squeezed(each) == text for each in above)
    column = len(_squeezed(place.text()[: max(place.column - 1, 0)]))
    return [PurePath(place.file).name, names, text, twins, column]


def _squeezed(text: str) -> str:
    return "".join(re.split(r"\s#\s|//", text)[0].split())


def _functions(place: SourceLine) -> tuple[list[str], int]:
    """The Python functions and classes around a line, and where the innermost function starts."""
    names, first, depth = list[str](), 0, _indent(place.text())
    for line in range(place.line - 1, 0, -1):
        text = SourceLine(place.file, line, 0).text()
        if not place.file.endswith(".py"):
            if text.startswith("}"):
                return [], line
        elif (found := _DEFINITION.match(text)) and _indent(text) < depth:
            names.append(found[1])
            first, depth = first or line, _indent(text)
    return names, first or 1


def _indent(text: str) -> int:
    return len(text) - len(text.lstrip())


@functools.lru_cache(maxsize=8)
def _ordinals(program: Program) -> dict[str, dict[object, int]]:
    """Where the source cannot be read, an instruction is the kernel's n-th of its family."""
    families: dict[str, dict[object, int]] = collections.defaultdict(dict)
    for op in program.ops:
        seen = families[op.opcode.partition(".")[0]]
        seen.setdefault(op.source or op.ptx_line, len(seen))
    return families
