"""The instructions of the tensor memory accelerator, for the one thread that issues them."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.builders import enum_attr
from tilewright_ir.layout import Shape
from tilewright_ir.linear import Int

from ..analysis.structure import Op, attribute
from ..launch import Param
from ..records import record
from .accesses import stored_as
from .barrier_arrays import Barriers
from .emitter import Condition
from .engine import Lowering
from .integers import compare
from .upstream import (
    NVGPU_SWIZZLES,
    array_of,
    i32,
    i64,
    memref_of,
    pointer_to,
    segments,
    tensor_map_of,
    type_attr,
    unit_attr,
)
from .views import GlobalMemory, as_index, shared_address, shared_memref, shared_pointer

_TENSOR_MAP_BYTES = 128


@record
class TensorMap:
    """A kernel parameter that describes a whole tensor. Indices are ordered like its shape."""

    pointer: ir.Value
    box_type: ir.Type
    descriptor: ir.Value | None
    """The parameter as `nvgpu` takes it, if it can."""
    unit: int

    @staticmethod
    def of(
        cx: Lowering,
        memory: GlobalMemory,
        box: Shape,
        swizzle_bytes: int,
        unit: int = 1,
        dims: Shape = (),
    ) -> TensorMap:
        box = (*box[:-1], box[-1] // unit)
        param = Param("tensor_map", memory.argument, 0, box, swizzle_bytes, unit=unit, dims=dims)
        element = f"i{8 * unit * memory.element_bytes}" if unit > 1 else stored_as(memory.element)
        with cx.emit.at_entry():
            return cx.emit.memo(param, lambda: _declare(cx, param, element))

    def _position(self, cx: Lowering, index: Sequence[Int]) -> list[Int]:
        """As instructions take it: in units, and from the innermost dimension outwards."""
        along = index[-1] if self.unit == 1 else cx.ints.quotient(index[-1], self.unit)
        return [along, *reversed(index[:-1])]

    def _coordinates(self, cx: Lowering, index: Sequence[Int]) -> list[ir.Value]:
        return [cx.ints.value(number) for number in self._position(cx, index)]

    def load(
        self,
        cx: Lowering,
        index: Sequence[Int],
        offset: Int,
        barriers: Barriers,
        slot: Int,
        blocks: Sequence[ir.Value],
        policy: Sequence[ir.Value],
        is_one_of_many: bool = False,
    ) -> None:
        """`blocks` holds the mask of a multicast, or nothing.

        `nvgpu` takes no `policy`, and its addresses cost too much for many loads in a row.
        """
        if self.descriptor is not None and not policy and not is_one_of_many:
            target = shared_memref(cx, offset, self.box_type)
            numbers = [as_index(cx, number) for number in (*self._position(cx, index), slot)]
            cx.emit.op(
                "nvgpu.tma.async.load",
                [target, barriers.group(cx), self.descriptor, *numbers, *blocks],
                operandSegmentSizes=segments(1, 1, 1, len(index), 1, len(blocks), 0),
            )
            return
        target, barrier = in_cluster(cx, offset), barriers.pointer(cx, slot)
        self.load_by_pointers(cx, index, target, barrier, blocks, policy)

    def load_by_pointers(
        self,
        cx: Lowering,
        index: Sequence[Int],
        target: ir.Value,
        barrier: ir.Value,
        blocks: Sequence[ir.Value],
        policy: Sequence[ir.Value],
        **attributes: str,
    ) -> None:
        cx.emit.op(
            "nvvm.cp.async.bulk.tensor.shared.cluster.global",
            [target, self.pointer, *self._coordinates(cx, index), barrier, *blocks, *policy],
            operandSegmentSizes=segments(1, 1, len(index), 1, 0, len(blocks), len(policy), 0),
            **attributes,
        )

    def prefetch(self, cx: Lowering, index: Sequence[Int]) -> None:
        cx.emit.op(
            "nvvm.cp.async.bulk.tensor.prefetch",
            [self.pointer, *self._coordinates(cx, index)],
            operandSegmentSizes=segments(1, len(index), 0, 0),
        )

    def store(
        self, cx: Lowering, index: Sequence[Int], offset: Int, policy: Sequence[ir.Value] = ()
    ) -> None:
        with cx.emit.when(_does_not_wrap(cx, index)):
            self._store(cx, index, offset, policy)

    def _store(
        self, cx: Lowering, index: Sequence[Int], offset: Int, policy: Sequence[ir.Value]
    ) -> None:
        if self.descriptor is not None and not policy:
            source = shared_memref(cx, offset, self.box_type)
            cx.emit.op(
                "nvgpu.tma.async.store",
                [
                    source,
                    self.descriptor,
                    *(as_index(cx, number) for number in self._position(cx, index)),
                ],
                operandSegmentSizes=segments(1, 1, len(index), 0),
            )
            return
        cx.emit.op(
            "nvvm.cp.async.bulk.tensor.global.shared.cta",
            [self.pointer, shared_pointer(cx, offset), *self._coordinates(cx, index), *policy],
            operandSegmentSizes=segments(1, 1, len(index), len(policy), 0),
        )

    def add(self, cx: Lowering, index: Sequence[Int], offset: Int) -> None:
        with cx.emit.when(_does_not_wrap(cx, index)):
            cx.emit.op(
                "nvvm.cp.async.bulk.tensor.reduce",
                [self.pointer, shared_pointer(cx, offset), *self._coordinates(cx, index)],
                redKind=enum_attr("TMAReduxKindAttr", "add"),
                operandSegmentSizes=segments(1, 1, len(index), 0),
            )


def _does_not_wrap(cx: Lowering, index: Sequence[Int]) -> Condition:
    """A box from 2**31 on lies outside its tensor, but would fault as a negative position."""
    fits: Condition = True
    for number in index:
        if number.high >= 1 << 31:
            fits = cx.emit.both(fits, cx.ints.compare(CmpIPredicate.sge, number, Int(), 32))
    return fits


def _declare(cx: Lowering, param: Param, element: str) -> TensorMap:
    by_value = {
        "llvm.byval": type_attr(array_of(_TENSOR_MAP_BYTES, "i8")),
        "llvm.align": i64(_TENSOR_MAP_BYTES),
        "nvvm.grid_constant": unit_attr(),
    }
    emit, pointer = cx.emit, cx.signature.get(param, pointer_to(), by_value)
    box_type = memref_of(param.box, element)
    is_first = compare(emit, CmpIPredicate.eq, cx.ids.special("tid.x"), emit.constant(0))
    emit.op("nvvm.prefetch", [pointer, is_first], tensormap=unit_attr())
    if param.swizzle_bytes not in NVGPU_SWIZZLES:
        return TensorMap(pointer, box_type, None, param.unit)
    type = tensor_map_of(box_type, param.swizzle_bytes)
    descriptor = emit.pure("builtin.unrealized_conversion_cast", type, pointer)
    return TensorMap(pointer, box_type, descriptor, param.unit)


def cache_policy(cx: Lowering, op: Op) -> list[ir.Value]:
    """The operand that carries a copy's `evict` to L2, or nothing."""
    if (evict := attribute(op, "evict", "normal")) == "normal":
        return []
    text = f"createpolicy.fractional.L2::evict_{evict}.b64 $0, 1.0;"
    with cx.emit.at_entry():
        return [cx.emit.memo(text, lambda: cx.emit.assembly(text, ["=l"], [], "i64").result)]


def in_cluster(cx: Lowering, offset: Int) -> ir.Value:
    """An offset in this block's pool, as an address in the cluster's shared memory."""
    # A cast would go through a generic address, at five instructions a copy.
    return cx.emit.pure("llvm.inttoptr", pointer_to(7), cx.ints.value(shared_address(cx, offset)))


def commit_stores(cx: Lowering) -> None:
    cx.emit.op("nvvm.cp.async.bulk.commit.group")


def wait_for_stores(cx: Lowering, pending: int, source_only: bool) -> None:
    read = {"read": unit_attr()} if source_only else {}
    cx.emit.op("nvvm.cp.async.bulk.wait_group", group=i32(pending), **read)


def fence_proxy(cx: Lowering, with_global: bool = False) -> None:
    if with_global:
        cx.emit.op("nvvm.fence.proxy", kind=enum_attr("ProxyKindAttr", "async"))
    else:
        kind, space = (
            enum_attr("ProxyKindAttr", "async.shared"),
            enum_attr("SharedSpaceAttr", "cta"),
        )
        cx.emit.op("nvvm.fence.proxy", kind=kind, space=space)
