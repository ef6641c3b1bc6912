"""A block's registers, and which of their bytes hold no defined value.

Literals and special registers are rows of the register file too, so every operand is read alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.machine.threads import Threads, span, to_bits, to_bytes
from tilewright.sim.ptx.types import STORAGE, Array, DType, unsigned

if TYPE_CHECKING:
    from tilewright.sim.check.findings import Witness
    from tilewright.sim.machine.block import Block

_SIZES = (1, 2, 4, 8)
_DTYPES = tuple(dict.fromkeys(STORAGE.values()))
_VIEWS = [(size, dtype) for size in _SIZES for dtype in _DTYPES if dtype.itemsize <= size]
_VIEW_INDEX = {view: index for index, view in enumerate(_VIEWS)}


@dataclass(frozen=True, eq=False)
class Register:
    name: str
    id: int
    size_bytes: int
    row: int
    # The bits of a literal.
    constant: int | None = None


@dataclass(frozen=True, eq=False)
class Operand:
    """A register read or written as some type, which may be narrower than the register."""

    register: Register
    dtype: DType
    id: int
    view: int
    row: int
    negated: bool = False

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(register: Register, dtype: DType, negated: bool = False) -> Operand:
        view = _VIEW_INDEX[register.size_bytes, dtype]
        return Operand(register, dtype, register.id, view, register.row, negated)


@dataclass(frozen=True, eq=False)
class Vector:
    """Operands of one size and type that are moved together."""

    operands: tuple[Operand, ...]
    ids: tuple[int, ...]
    view: int
    rows: Array

    @staticmethod
    def of(operands: Sequence[Operand]) -> Vector:
        rows = np.array([operand.row for operand in operands])
        return Vector(tuple(operands), tuple(o.id for o in operands), operands[0].view, rows)

    def __len__(self) -> int:
        return len(self.ids)

    def cells(self, threads: Threads) -> tuple[Array, slice | Array]:
        """An index into the register file that picks (elements, threads)."""
        select = threads.select
        return (self.rows if isinstance(select, slice) else self.rows[:, None]), select


@dataclass
class RegisterPlan:
    """The rows that a program needs, and what each starts with."""

    registers: list[Register] = field(default_factory=list)
    rows: dict[int, int] = field(default_factory=lambda: dict.fromkeys(_SIZES, 0))
    constants: dict[tuple[int, int], Register] = field(default_factory=dict)
    specials: dict[Register, Callable[[Block], Array | int]] = field(default_factory=dict)

    def add(self, name: str, size_bytes: int, constant: int | None = None) -> Register:
        register = Register(name, len(self.registers), size_bytes, self.rows[size_bytes], constant)
        self.registers.append(register)
        self.rows[size_bytes] += 1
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


class Registers:
    def __init__(self, plan: RegisterPlan, width: int) -> None:
        self._plan, self.width = plan, width
        banks = {size: np.zeros((plan.rows[size], width), unsigned(size)) for size in _SIZES}
        self.views = [banks[size].view(dt)[:, :: size // dt.itemsize] for size, dt in _VIEWS]
        self._banks = banks
        # For each register, one byte a thread, with one bit for each undefined byte.
        self.undefined = [span(0, width) * 255] * len(plan.registers)
        self.origins: dict[int, Origin] = {}
        for (value, size), register in plan.constants.items():
            banks[size][register.row] = value
            self.undefined[register.id] = 0

    def load_specials(self, block: Block) -> None:
        for register, value in self._plan.specials.items():
            self._banks[register.size_bytes][register.row] = value(block)
            self.undefined[register.id] = 0

    def digest(self) -> int:
        return hash(tuple(bank.tobytes() for bank in self._banks.values()))

    def read(self, operand: Operand) -> Array:
        """The operand in every thread of the block. The result may alias the register."""
        values: Array = self.views[operand.view][operand.row]
        return ~values if operand.negated else values

    def write(self, operand: Operand, values: Array | int | bool, threads: Threads) -> None:
        """Gives defined values to some threads, one for each."""
        self.views[operand.view][operand.row, threads.select] = values
        self.undefined[operand.id] &= threads.others

    def gather(self, vector: Vector, threads: Threads) -> Array:
        """The vector's values, shaped (threads, elements)."""
        values: Array = self.views[vector.view][vector.cells(threads)]
        return values.T

    def gather_bytes(self, vector: Vector, threads: Threads) -> Array:
        return np.ascontiguousarray(self.gather(vector, threads)).view(np.uint8)

    def scatter(
        self, vector: Vector, values: Array, threads: Threads, undefined: Undefined | None = None
    ) -> None:
        """Writes values shaped (threads, elements)."""
        self.views[vector.view][vector.cells(threads)] = values.T
        marks, others = self.undefined, threads.others
        for register in vector.ids:
            marks[register] &= others
        if undefined is not None:
            flags = undefined.bytes.reshape(len(threads.index), len(vector), -1)
            codes = np.zeros((len(vector), self.width), np.uint8)
            codes[:, threads.index] = np.packbits(flags, axis=2, bitorder="little")[:, :, 0].T
            for register, code in zip(vector.ids, codes, strict=True):
                self.mark(register, to_bits(code), undefined.origin)

    def mark(self, register: int, marks: int, origin: Origin) -> None:
        if marks:
            self.undefined[register] |= marks
            self.origins[register] = origin

    def undefined_codes(self, operand: Operand) -> Array:
        """For each thread of the block, a bit for each undefined byte of the operand."""
        codes = to_bytes(self.undefined[operand.id], self.width)
        return codes & np.uint8((1 << operand.dtype.itemsize) - 1)

    def undefined_threads(self, operand: Operand, threads: Threads) -> int:
        """Those of the threads in which some byte of the operand is undefined."""
        marks = self.undefined[operand.id] & threads.bits * ((1 << operand.dtype.itemsize) - 1)
        marks |= marks >> 4 & threads.bits * 15
        marks |= marks >> 2 & threads.bits * 3
        return (marks | marks >> 1) & threads.bits

    def undefined_in(self, vector: Vector, threads: Threads) -> Undefined | None:
        """Flags shaped (threads, bytes of the vector), or None if every byte is defined."""
        marks, union = self.undefined, 0
        for register in vector.ids:
            union |= marks[register]
        if not union & threads.wide:
            return None
        codes = np.stack([self.undefined_codes(o)[threads.index] for o in vector.operands], axis=1)
        if not codes.any():
            return None
        size = vector.operands[0].dtype.itemsize
        flags = np.unpackbits(codes[:, :, None], axis=2, count=size, bitorder="little")
        culprit = vector.operands[int(codes.any(axis=0).argmax())]
        return Undefined(flags.reshape(len(codes), -1).view(np.bool_), self.origin(culprit))

    def origin(self, operand: Operand) -> Origin:
        never = Origin(f"register {operand.register.name}, which was never written")
        return self.origins.get(operand.id, never)
