"""Several wgmmas as one piece of inline PTX.

LLVM's time goes by the registers that each `asm` ties, and grows faster than their number. In one
piece a product's instructions name its accumulator once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from tilewright_ir.targets import WGMMA_ROWS

from ..records import record
from .emitter import Condition, constraint_of


class Step(NamedTuple):
    """One instruction."""

    block: int
    """Which part of the accumulator it adds to."""
    a: Sequence[ir.Value]
    """A descriptor, or four registers."""
    b: ir.Value
    keep: Condition


@record
class Form:
    """What the instructions of a product have in common. Types go by PTX's names."""

    n: int
    k: int
    d_type: str
    a_type: str
    b_type: str
    a_is_k_major: bool
    b_is_k_major: bool

    @property
    def registers(self) -> int:
        """Those of one block of the accumulator."""
        return self.n // 2

    def assembly(
        self, sums: Sequence[ir.Value], steps: Sequence[Step]
    ) -> tuple[str, list[str], list[ir.Value]]:
        """The text, constraints and operands of an `asm` that gives the new `sums`."""
        constraints = [f"={constraint_of(self.d_type)}"] * len(sums)
        constraints += map(str, range(len(sums)))
        names: dict[ir.Value, str] = {}

        def name(value: ir.Value, letter: str) -> str:
            if value not in names:
                names[value] = f"${len(constraints)}"
                constraints.append(letter)
            return names[value]

        opcode = (
            f"wgmma.mma_async.sync.aligned.m{WGMMA_ROWS}n{self.n}k{self.k}"
            f".{self.d_type}.{self.a_type}.{self.b_type}"
        )
        lines = []
        for block, a, b, keep in steps:
            first, in_memory = block * self.registers, len(a) == 1
            operands = [
                _vector([f"${first + number}" for number in range(self.registers)]),
                name(a[0], "l") if in_memory else _vector([name(word, "r") for word in a]),
                name(b, "l"),
                str(int(keep)) if isinstance(keep, bool) else name(keep, "b"),
            ]
            if self.d_type != "s32":
                operands += ["1", "1"]
            if self.a_type in ("f16", "bf16"):
                operands += [str(int(not self.a_is_k_major))] * in_memory
                operands.append(str(int(not self.b_is_k_major)))
            lines.append(f"{opcode} {', '.join(operands)};")
        return "\n\t".join(lines), constraints, [*sums, *names]


def _vector(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"
