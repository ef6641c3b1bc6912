"""Buffers and windows, and where their elements lie."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from mlir import ir

from tilewright_ir.linear import Int, Sum, lowest_bit
from tilewright_ir.shared_layout import CHUNK_BYTES, PATTERN_ROWS, SharedLayout
from tilewright_ir.targets import VECTOR_BYTES

from ..records import record
from .emitter import Condition
from .engine import Lowering
from .registers import Scalar, bits_of
from .upstream import (
    SHARED_SPACE,
    array_of,
    i32s,
    i64s,
    memref_of,
    pointer_to,
    struct_of,
    type_attr,
)

_DYNAMIC_INDEX = -(2**31)
_MAX_OPEN_OFFSETS = 128
"""LLVM's strength reduction compares each address in a tensor with every other. It sees this many
that differ by more than a constant; the rest are computed in inline PTX."""
_MAX_STEP_BACK_BYTES = 1 << 24
"""The parts of a 32-bit offset are extended one by one, so each must fit even beside this."""
_MAX_SHARED_ADDRESS = 1 << 30


class Place(NamedTuple):
    offset: Int
    """In bytes."""
    guard: Condition


@dataclass(eq=False)
class Memory:
    element: str
    """The type of the register that holds an element."""

    space: ClassVar[str]
    address_space: ClassVar[int]

    @property
    def element_bytes(self) -> int:
        return -(-bits_of(self.element) // 8)

    @property
    def vector_bytes(self) -> int:
        """The widest access that the alignment of offset zero allows."""
        return self.element_bytes

    @property
    def offset_bits(self) -> int:
        return 32

    def base(self, cx: Lowering) -> ir.Value:
        raise NotImplementedError

    def locate(self, cx: Lowering, index: Sequence[Int], bits: int) -> Place:
        """`bits` is the width of the indices."""
        raise NotImplementedError

    def pointer(self, cx: Lowering, offset: Int) -> ir.Value:
        """The constant is added last, so that it becomes the instruction's immediate."""
        return self._advanced(cx, self.base(cx), offset)

    def _advanced(self, cx: Lowering, pointer: ir.Value, offset: Int) -> ir.Value:
        number = cx.ints.offset if self.space == "global" else cx.ints.value
        splits = self.offset_bits == 64 or -_MAX_STEP_BACK_BYTES <= offset.const < 1 << 31
        for part in (offset.variable, Int(offset.const)) if splits else (offset,):
            if part != Int():
                pointer = cx.emit.pure(
                    "llvm.getelementptr",
                    pointer_to(self.address_space),
                    pointer,
                    number(part, self.offset_bits),
                    rawConstantIndices=i32s(_DYNAMIC_INDEX),
                    elem_type=type_attr("i8"),
                )
        return pointer


@dataclass(eq=False)
class GlobalMemory(Memory):
    address: ir.Value
    argument: int
    sizes: Sequence[Int]
    strides: Sequence[Int]
    is_aligned: bool
    is_constant: bool
    """Nothing writes it while the kernel runs."""
    fill: ir.Value | None
    inside: Mapping[int, Int] = field(default_factory=dict)
    """For some dimensions, an index that is known to be in range."""

    space = "global"
    address_space = 1

    def __post_init__(self) -> None:
        pairs = zip(self.sizes, self.strides, strict=True)
        span = sum(size.high * stride.high for size, stride in pairs)
        self._bits = 32 if span * self.element_bytes + _MAX_STEP_BACK_BYTES < 1 << 31 else 64
        self._open_offsets: set[Sum] = set()

    @property
    def vector_bytes(self) -> int:
        return VECTOR_BYTES if self.is_aligned else self.element_bytes

    @property
    def offset_bits(self) -> int:
        return self._bits

    def base(self, cx: Lowering) -> ir.Value:
        return self.address

    def pointer(self, cx: Lowering, offset: Int) -> ir.Value:
        if len(self._open_offsets) < _MAX_OPEN_OFFSETS:
            self._open_offsets.add(offset.sum)
        if offset.sum in self._open_offsets:
            return super().pointer(cx, offset)
        pointer = self.address
        for atom, factor in offset.sum.terms:
            term = cx.ints.value(Int(0, Sum.of([(atom, 1)])), 64)
            pointer = cx.emit.pure(
                "llvm.inline_asm",
                pointer_to(self.address_space),
                term,
                cx.emit.constant(factor, "i64"),
                pointer,
                asm_string=ir.StringAttr.get("mad.lo.s64 $0, $1, $2, $3;"),
                constraints=ir.StringAttr.get("=l,l,n,l"),
            )
        return self._advanced(cx, pointer, Int(offset.const))

    def locate(self, cx: Lowering, index: Sequence[Int], bits: int) -> Place:
        offset = Int()
        inside: Condition = True
        for dim, position in enumerate(index):
            step, within = cx.emit.memo(
                (self, dim, position, bits),
                lambda: self._step(cx, dim, position, bits),  # noqa: B023
            )
            offset, inside = offset + step, cx.emit.both(inside, within)
        return Place(offset, inside)

    def _step(self, cx: Lowering, dim: int, position: Int, bits: int) -> tuple[Int, Condition]:
        size = self.sizes[dim]
        within: Condition = True
        if position != self.inside.get(dim) and not _is_below(position, size):
            within = cx.ints.within(position, size if bits == 64 else _narrowed(cx, size), bits)
        if size == Int(1):
            return Int(), within
        step = cx.ints.multiply(position, self.strides[dim], self._bits)
        return step * self.element_bytes, within


def _is_below(index: Int, size: Int) -> bool:
    """Whether loops and minimums keep it in the range of a dynamic size."""
    return not size.is_constant and index.low >= 0 and (index - size).maximum() < 0


def _narrowed(cx: Lowering, size: Int) -> Int:
    """A size as the limit for indices of 32 bits."""
    most = Int((1 << 31) - min(lowest_bit(size.divisor) or 1, VECTOR_BYTES))
    if size.is_constant:
        return size if size.const <= most.const else most
    if all(atom.bits == 32 for atom, _ in size.sum.terms):
        return size
    least = cx.emit.pure("arith.trunci", "i32", cx.ints.binary("arith.minui", size, most, 64))
    return cx.ints.counter(least, 32, 0, math.gcd(size.divisor, most.const))


@dataclass(eq=False)
class SharedMemory(Memory):
    """Its offsets count from the start of the block's pool."""

    label: str
    start: Int
    layout: SharedLayout

    space = "shared"
    address_space = 3

    def __post_init__(self) -> None:
        self._strides = self.layout.strides_bytes

    @property
    def vector_bytes(self) -> int:
        return VECTOR_BYTES

    def base(self, cx: Lowering) -> ir.Value:
        return pool(cx)

    def unswizzled(self, cx: Lowering, index: Sequence[Int]) -> Int:
        """The offset to which the hardware applies its pattern."""
        offset, layout = self.start, self.layout
        if layout.swizzle_bytes and layout.shape[-1] > layout.panel_width:
            panel, column = cx.emit.memo(
                ("panel", index[-1], layout.panel_width),
                lambda: (
                    cx.ints.quotient(index[-1], layout.panel_width),
                    cx.ints.remainder(index[-1], layout.panel_width),
                ),
            )
            offset, index = offset + panel * layout.panel_bytes, [*index[:-1], column]
        for position, stride in zip(index, self._strides, strict=True):
            offset += position * stride
        return offset

    def locate(self, cx: Lowering, index: Sequence[Int], bits: int) -> Place:
        offset = self.unswizzled(cx, index)
        if not self.layout.swizzle_bytes:
            return Place(offset, True)
        # Whole patterns, and bytes within a chunk, pass through the swizzle unchanged.
        rest = offset.const % (PATTERN_ROWS * self.layout.swizzle_bytes)
        rest -= rest % (math.gcd(CHUNK_BYTES, offset.sum.divisor))
        swizzled = cx.emit.memo(
            ("swizzle", offset.sum, rest, self.layout.swizzle_bytes),
            lambda: self._swizzled(cx, Int(rest, offset.sum)),
        )
        return Place(swizzled + (offset.const - rest), True)

    def _swizzled(self, cx: Lowering, offset: Int) -> Int:
        ints, mask = cx.ints, self.layout.swizzle_mask
        period = PATTERN_ROWS * self.layout.swizzle_bytes
        varying = Int(0, Sum.of(t for t in offset.sum.terms if t[1] * t[0].divisor % period))
        const = offset.const
        if varying.possible_bits & const:
            varying, const = varying + const, 0
        whole = offset - varying - const
        row = ints.remainder(ints.quotient(varying, 128), mask // CHUNK_BYTES + 1)
        moved = const ^ (const >> 3 & mask)
        mixed = ints.xor(ints.xor(varying, row * CHUNK_BYTES), Int(moved & mask))
        return whole + mixed + (moved & ~mask)


@dataclass(eq=False)
class LocalMemory(Memory):
    address: ir.Value
    shape: Sequence[int]
    forwards: bool = False
    """Whether loads may take what `held` has, since nothing else can change the array."""
    held: dict[int, tuple[Scalar, Condition]] = field(default_factory=dict)
    """By offset, what was stored in the emitter's `stretch`, and under which guard."""
    stretch: int = -1

    space = "local"
    address_space = 0

    def base(self, cx: Lowering) -> ir.Value:
        return self.address

    def locate(self, cx: Lowering, index: Sequence[Int], bits: int) -> Place:
        offset = Int()
        for position, size in zip(index, self.shape, strict=True):
            offset = offset * size + position
        return Place(offset * self.element_bytes, True)


@record
class View:
    """A window whose dimensions run along `dims` of its memory."""

    memory: Memory
    start: tuple[Int, ...]
    dims: tuple[int, ...]
    index_bits: int = 32

    @staticmethod
    def whole(memory: Memory, rank: int) -> View:
        return View(memory, (Int(),) * rank, tuple(range(rank)))

    @property
    def is_innermost(self) -> bool:
        return self.dims[-1:] == (len(self.start) - 1,)

    def index(self, position: Sequence[Int | int]) -> list[Int]:
        """The index in the memory of a position in the window."""
        index = list(self.start)
        for dim, step in zip(self.dims, position, strict=True):
            index[dim] += step
        return index

    def locate(self, cx: Lowering, position: Sequence[Int | int], guard: Condition = True) -> Place:
        offset, inside = self.memory.locate(cx, self.index(position), self.index_bits)
        return Place(offset, cx.emit.both(guard, inside))

    def pointer(self, cx: Lowering, position: Sequence[Int | int]) -> ir.Value:
        return self.memory.pointer(cx, self.locate(cx, position).offset)

    def widened(self, index_types: Sequence[str]) -> View:
        return replace(self, index_bits=64) if "i64" in index_types else self


def pool(cx: Lowering) -> ir.Value:
    with cx.emit.at_entry():
        return cx.emit.pure("llvm.mlir.addressof", pointer_to(3), global_name=cx.symbols.pool())


POOL_BYTES = SharedMemory("i8", "pool", Int(), SharedLayout((1,), 1))


def shared_pointer(cx: Lowering, offset: Int) -> ir.Value:
    return POOL_BYTES.pointer(cx, offset)


def shared_address(cx: Lowering, offset: Int) -> Int:
    """The 32-bit address of an offset in the pool."""
    with cx.emit.at_entry():
        address = cx.emit.pure("llvm.ptrtoint", "i32", pool(cx))
    return cx.ints.counter(address, divisor=PATTERN_ROWS * 128, most=_MAX_SHARED_ADDRESS) + offset


def shared_memref(cx: Lowering, offset: Int, type: ir.Type) -> ir.Value:
    """Part of the pool as a `memref` of this type, which is how `nvgpu` takes it."""
    emit = cx.emit
    with emit.at_entry():
        whole = emit.memo("pool memref", lambda: _pool_memref(cx))
    return emit.pure("memref.view", type, whole, as_index(cx, offset))


def _pool_memref(cx: Lowering) -> ir.Value:
    emit = cx.emit
    pointer, sizes = pointer_to(SHARED_SPACE), array_of(1, "i64")
    type = struct_of([pointer, pointer, "i64", sizes, sizes])
    fields = emit.zero(type)
    for position in (i64s(0), i64s(1)):
        fields = emit.pure("llvm.insertvalue", type, fields, pool(cx), position=position)
    return emit.pure("builtin.unrealized_conversion_cast", memref_of([None], "i8"), fields)


def as_index(cx: Lowering, number: Int) -> ir.Value:
    if number.is_constant:
        return cx.emit.constant(number.const, ir.IndexType.get())
    return cx.emit.pure("arith.index_cast", ir.IndexType.get(), cx.ints.value(number))
