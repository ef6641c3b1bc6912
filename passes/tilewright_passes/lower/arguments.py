"""What a kernel's arguments become."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.attributes import GRID_AXES, SIZE, SIZES
from tilewright_ir.linear import Int
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import innermost_dim, space_of

from ..analysis.affine import largest_size
from ..analysis.buffers import global_facts
from ..analysis.structure import argument_attribute, body, is_persistent
from ..launch import Param
from .engine import Lowering
from .integers import compare
from .literals import literal
from .registers import Scalar, bits_of, held_as
from .upstream import element_name, i64, pointer_to, type_of, unit_attr
from .views import GlobalMemory, View


def bind_arguments(cx: Lowering, changing: set[ir.Value]) -> None:
    """Defines the arguments that are used. The buffers in `changing` may be written meanwhile."""
    arguments = list(body(cx.kernel).arguments)
    grains = _size_grains(arguments)
    for number, value in enumerate(arguments):
        if next(iter(value.uses), None) is None:
            continue
        if space_of(value):
            cx.define(value, [_buffer(cx, value, value not in changing, grains)])
        elif number in grains or argument_attribute(value, SIZE) is not None:
            cx.define(value, [_size(cx, number, grains)])
        else:
            cx.define(value, [_scalar(cx, number, held_as(type_of(value)))])


def row_major_strides(cx: Lowering, sizes: Sequence[Int]) -> list[Int]:
    strides = [Int(1)]
    for size in reversed(sizes[1:]):
        strides.insert(0, cx.ints.multiply(size, strides[0], 64))
    return strides[: len(sizes)]


def _size_grains(arguments: Sequence[ir.Value]) -> dict[int, int]:
    """A divisor of each scalar argument that is the size of a buffer."""
    grains: dict[int, int] = {}
    for value in arguments:
        for dim, number in enumerate(argument_attribute(value, SIZES) or ()):
            if number >= 0:
                grains[number] = math.lcm(grains.get(number, 1), _grain(value, dim))
    return grains


def _grain(buffer: ir.Value, dim: int) -> int:
    """A divisor of a dynamic size."""
    facts = global_facts(buffer)
    is_row = facts.aligned and dim == innermost_dim(facts.strides)
    return VECTOR_BYTES // facts.element_bytes if is_row else 1


def _size(cx: Lowering, number: int, grains: dict[int, int]) -> Int:
    argument = body(cx.kernel).arguments[number]
    type = type_of(argument)
    value = cx.signature.get(Param("scalar", number), type)
    return cx.ints.counter(value, bits_of(type), 0, grains.get(number, 1), largest_size(argument))


def _scalar(cx: Lowering, number: int, type: str) -> Scalar:
    if type != "i1":
        return cx.signature.get(Param("scalar", number), type)
    byte = cx.signature.get(Param("scalar", number), "i8")
    return compare(cx.emit, CmpIPredicate.ne, byte, cx.emit.zero("i8"))


def _buffer(cx: Lowering, value: ir.Value, is_constant: bool, grains: dict[int, int]) -> View:
    number, facts = value.arg_number, global_facts(value)
    alignment = VECTOR_BYTES if facts.aligned else facts.element_bytes
    known = {"llvm.align": i64(alignment)}
    if is_constant:
        # LLVM forgets that a load is invariant when it splits or moves it.
        known |= dict.fromkeys(("llvm.noalias", "llvm.readonly"), unit_attr())
    address = cx.signature.get(
        Param("pointer", number), pointer_to(GlobalMemory.address_space), known
    )
    equals = list(argument_attribute(value, SIZES) or [-1] * len(facts.sizes))
    sizes = []
    for dim, size in enumerate(facts.sizes):
        if size is not None or equals[dim] >= 0:
            sizes.append(_size(cx, equals[dim], grains) if size is None else Int(size))
        else:
            param = cx.signature.get(Param("size", number, dim), "i64")
            sizes.append(cx.ints.counter(param, 64, 0, _grain(value, dim)))

    def stride(dim: int) -> Int:
        if (known := facts.strides[dim]) is not None:
            return Int(known)
        param = cx.signature.get(Param("stride", number, dim), "i64")
        return cx.ints.counter(param, 64, 0, alignment // facts.element_bytes)

    strides = [stride(dim) for dim in range(len(sizes))]
    element = held_as(element_name(value))
    fill = None if facts.fill is None else cx.registers.value(literal(cx, facts.fill), element)
    axes = [] if is_persistent(cx.kernel) else argument_attribute(value, GRID_AXES) or []
    inside = {dim: cx.ids.block(cx.kernel, axis) for dim, axis in enumerate(axes) if axis >= 0}
    memory = GlobalMemory(
        element, address, number, sizes, strides, facts.aligned, is_constant, fill, inside
    )
    return View.whole(memory, len(sizes))
