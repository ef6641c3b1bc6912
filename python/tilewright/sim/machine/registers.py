"""A block's registers, and which of their bytes hold no defined value.

Literals and special registers are rows of the register file too, so every operand is read alike.
What is made for each operand is not frozen, since that would take three times as long.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim import _core
from tilewright.sim.machine.threads import Threads, span, threads_of
from tilewright.sim.ptx.types import Array, DType, unsigned

if TYPE_CHECKING:
    from tilewright.sim.check.findings import Witness
    from tilewright.sim.machine.block import Block


@dataclass(eq=False, slots=True)
class Register:
    name: str
    id: int
    size_bytes: int
    # The bits of a literal.
    constant: int | None = None


@dataclass(eq=False, slots=True)
class Operand:
    """A register read or written as some type, which may be narrower than the register."""

    register: Register
    dtype: DType
    id: int
    negated: bool = False

    @staticmethod
    def of(register: Register, dtype: DType, negated: bool = False) -> Operand:
        return Operand(register, dtype, register.id, negated)


@dataclass(eq=False, slots=True)
class Vector:
    """Operands of one size and type that are moved together."""

    operands: tuple[Operand, ...]
    ids: Array
    dtype: DType

    @staticmethod
    def of(operands: Sequence[Operand]) -> Vector:
        ids = np.array([operand.id for operand in operands])
        return Vector(tuple(operands), ids, operands[0].dtype)

    def __len__(self) -> int:
        return len(self.operands)


@dataclass
class RegisterPlan:
    """The registers that a program needs, and what each starts with."""

    registers: list[Register] = field(default_factory=list)
    sizes: bytearray = field(default_factory=bytearray)
    constants: dict[tuple[int, int], Register] = field(default_factory=dict)
    specials: dict[Register, Callable[[Block], Array | int]] = field(default_factory=dict)

    def add(self, name: str, size_bytes: int, constant: int | None = None) -> Register:
        register = Register(name, len(self.registers), size_bytes, constant)
        self.registers.append(register)
        self.sizes.append(size_bytes)
        return register

    def constant(self, value: int, size_bytes: int) -> Register:
        key = (value % (1 << 8 * size_bytes), size_bytes)
        if key not in self.constants:
            self.constants[key] = self.add(str(value), size_bytes, key[0])
        return self.constants[key]


@dataclass(frozen=True)
class Origin:
    """Where an undefined value came from."""

    what: str
    witness: Witness | None = None
    # The fresh array that it was read from, if any.
    tensor: str | None = None


@dataclass(frozen=True)
class Undefined:
    """Marks the undefined bytes of some data. `bytes` is shaped like the data's own bytes."""

    bytes: Array
    origin: Origin

    def rows(self, chosen: Array | slice | tuple[Array, slice]) -> Undefined:
        return Undefined(self.bytes[chosen], self.origin)


class Registers(_core.Registers):
    def __init__(self, plan: RegisterPlan, width: int) -> None:
        ids = [register.id for register in plan.constants.values()]
        super().__init__(plan.sizes, ids, [bits for bits, _ in plan.constants], width)
        self._plan = plan

    def load_specials(self, block: Block) -> None:
        everyone = threads_of(span(0, self.width), self.width)
        for register, value in self._plan.specials.items():
            self.write(Operand.of(register, unsigned(register.size_bytes)), value(block), everyone)

    def digest(self) -> int:
        return hash(self.data.tobytes())

    def undefined_in(self, vector: Vector, threads: Threads) -> Undefined | None:
        """Flags shaped (threads, bytes of the vector), or None if every byte is defined."""
        found = self.undefined_bytes(vector, threads)
        return found and Undefined(found[0], self.origin(vector.operands[found[1]]))

    def origin(self, operand: Operand) -> Origin:
        return self.as_origin(self.origin_of(operand.id))

    def as_origin(self, found: Origin | int) -> Origin:
        if isinstance(found, Origin):
            return found
        return Origin(f"register {self._plan.registers[found].name}, which was never written")
