"""Names the bytes of a block's shared memory, for findings."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from tilewright.sim.limits import RESERVED_SHARED_BYTES
from tilewright.sim.report import Label
from tilewright.sim.symbols import Symbols


def _source_name(symbol: str) -> str:
    """`tile` for `_ZZ6kernelE4tile`, which is how C++ names a variable in a function."""
    found = re.fullmatch(r"_ZZ\w*E(\d{1,3})([A-Za-z_]\w{0,200})", symbol)
    return found[2] if found and int(found[1]) == len(found[2]) else symbol


def shared_namer(symbols: Symbols, labels: Sequence[Label]) -> Callable[[int], str]:
    """A function that names the byte at an offset in a block's shared memory."""
    statics = [s for s in symbols.placed.values() if s.space == "shared" and s.variable.count]

    def name(offset: int) -> str:
        at = offset - symbols.dynamic_offset
        names = [
            label.name + label.element(at - label.start)
            if label.element
            else f"byte {at - label.start:,} of {label.name}"
            for label in labels
            if label.space == "shared" and 0 <= at - label.start < label.size_bytes
        ]
        names += [
            f"byte {offset - symbol.address:,} of {_source_name(symbol.variable.name)}"
            for symbol in statics
            if 0 <= offset - symbol.address < symbol.variable.size_bytes
        ]
        return " or ".join(names) or f"byte {offset - RESERVED_SHARED_BYTES:,} of shared memory"

    return name
