"""IR and PTX as lines that each know the source line that they came from."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field

from mlir import ir

from tilewright.explain import schedule
from tilewright.explain.facts import Line
from tilewright.runtime import compiler
from tilewright.runtime.variant import Variant
from tilewright_ir.diagnostics import spans

Listing = list[tuple[str, Line | None]]

_SCHEDULED = "scheduled"
_MARK = re.compile(r'loc\("@":(\d+):0\)$')
_PTX_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"', re.MULTILINE)
_PTX_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")


@dataclass
class Walkthrough:
    listings: dict[str, Listing] = field(default_factory=dict)
    """By stage, and then the PTX."""
    schedules: dict[str, tuple[schedule.Step, ...]] = field(default_factory=dict)
    """By kernel."""
    source: set[Line] = field(default_factory=set)
    """The lines that made an op, or a call that did."""


def walk_through(variant: Variant) -> Walkthrough:
    """Compiles once more, since the cache keeps no IR."""
    found = Walkthrough()
    for stage, module in compiler.stages(variant.job):
        found.listings[stage] = _ir_listing(module, found.source)
        if stage == _SCHEDULED:
            kernels = module.body.operations
            found.schedules = {op.sym_name.value: schedule.steps_of(op) for op in kernels}
    found.listings["PTX"] = _ptx_listing(variant.ptx)
    return found


def _ir_listing(module: ir.Module, source: set[Line]) -> Listing:
    """The printer keeps no map from ops to lines, so a copy is printed with ops numbered."""
    origins: list[Line | None] = []

    def number(op: ir.Operation) -> ir.WalkResult:
        places = spans(op.location)
        source.update(Line(span.file, span.line) for span in places)
        op.location = ir.Location.file("@", len(origins), 0)
        origins.append(Line.of(places))
        return ir.WalkResult.ADVANCE

    copy = module.operation.clone(ip=False)
    copy.operation.walk(number)
    numbered = copy.operation.get_asm(enable_debug_info=True, use_local_scope=True).splitlines()
    lines: list[Line | None] = []
    openings = []
    for text in numbered:
        mark = _MARK.search(text)
        lines.append(origins[int(mark[1])] if mark else None)
        # An op with regions has its location after its last brace.
        closes, opens = text.lstrip().startswith("}"), text.endswith("{")
        if opens and not closes:
            openings.append(len(lines) - 1)
        elif closes and not opens and openings:
            lines[openings.pop()] = lines[-1]
    plain = module.operation.get_asm().rstrip().splitlines()
    aliases = len(plain) - len(lines)
    return list(zip(plain, [None] * aliases + lines, strict=True))


def _ptx_listing(ptx: str) -> Listing:
    files = {
        number: codecs.escape_decode(name.encode())[0].decode(errors="replace")
        for number, name in _PTX_FILE.findall(ptx)
    }
    listing: Listing = []
    line = None
    for text in ptx.splitlines():
        if found := _PTX_LOC.match(text):
            line = Line(files[found[1]], int(found[2])) if int(found[2]) else None
        elif text.strip():
            line = None if ".entry" in text or ".section" in text else line
            listing.append((text.expandtabs(4), line))
    return listing
