"""A decoded instruction."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.sim.machine.registers import Operand, Register
from tilewright.sim.machine.threads import Threads
from tilewright.sim.report import SourceLine

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block

# Runs an instruction for some threads. It returns those of them that do not simply go on to the
# next instruction, because they jumped, wait or exited.
Step = Callable[["Block", Threads], int | None]


@dataclass(eq=False, slots=True)
class Op:
    index: int
    opcode: str
    ptx_line: int
    source: tuple[SourceLine, ...]
    step: Step
    guard: Operand | None
    reads: tuple[Register, ...]
    writes: tuple[Register, ...]
    # The registers that the instruction keeps using after it has been issued.
    lent: tuple[Register, ...]
    # Whether it only moves registers, which ptxas does by renaming them.
    is_move: bool
    jumps: tuple[int, ...]
    falls_through: bool
    # The state space, the base and the offset of each address.
    pointers: tuple[tuple[str, Register, int], ...]

    @property
    def family(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.partition(".")[0]

    @property
    def successors(self) -> tuple[int, ...]:
        return (*self.jumps, self.index + 1) if self.falls_through else self.jumps

    @property
    def place(self) -> object:
        """What findings are folded by."""
        return (self.source, self.family) if self.source else self.ptx_line
