"""The author's names for what a block holds, for findings."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilewright.sim.limits import RESERVED_SHARED_BYTES
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Register
from tilewright.sim.report import Label
from tilewright.sim.symbols import Symbols


def source_name(symbol: str) -> str:
    """`tile` for `_ZZ6kernelE4tile`, which is how C++ names a variable in a function."""
    found = re.fullmatch(r"_ZZ\w*E(\d{1,3})([A-Za-z_]\w{0,200})", symbol)
    return found[2] if found and int(found[1]) == len(found[2]) else symbol


class Names:
    def __init__(self, symbols: Symbols, labels: Sequence[Label]) -> None:
        self._symbols, self.labels = symbols, labels

    def shared(self, offset: int, reader: Op | None = None) -> str:
        """The byte at an offset in a block's shared memory, as `reader` means it."""
        at, lines = offset - self._symbols.dynamic_offset, reader.source[:1] if reader else ()
        holders = self._holding("shared", at)
        meant = [label for label in holders if any(line in label.read_at for line in lines)]
        names = [
            label.name + label.element(at - label.start)
            if label.element
            else f"byte {at - label.start:,} of {label.name}"
            for label in meant or holders
        ]
        names += [
            f"byte {offset - symbol.address:,} of {source_name(symbol.variable.name)}"
            for symbol in self._symbols.placed.values()
            if symbol.space == "shared"
            and 0 <= offset - symbol.address < symbol.variable.size_bytes
        ]
        if offset < RESERVED_SHARED_BYTES:
            return f"byte {offset:,} of the driver's reserve of shared memory"
        return " or ".join(names) or f"byte {offset - RESERVED_SHARED_BYTES:,} of shared memory"

    def tensor(self, offset: int) -> str:
        """The buffers at an offset in a lane of the block's tensor memory, or nothing."""
        return " or ".join(dict.fromkeys(label.name for label in self._holding("tensor", offset)))

    def register(self, register: Register, *writers: Op) -> str:
        """By the tile that one of these instructions computes, if that is known."""
        tiles = (label for label in self.labels if label.space == "registers")
        by_line = {line: label.name for label in tiles for line in label.written_at}
        named = (by_line.get(op.source[0]) for op in writers if op.source)
        return next(filter(None, named), f"register {register.name}")

    def _holding(self, space: str, offset: int) -> list[Label]:
        labels = (label for label in self.labels if label.space == space)
        return [label for label in labels if 0 <= offset - label.start < label.size_bytes]
