"""Buffers, views, and the accesses that are complete when the op ends."""

from __future__ import annotations

import math

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int
from tilewright_ir.targets import MAX_THREAD_REGISTERS, VECTOR_BYTES
from tilewright_ir.types import element_bytes, layout_from, layout_of, shape_of, sizes_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import global_facts, label_of, shared_layout
from ...analysis.code_size import is_packed_array
from ...analysis.fetches import counters_of
from ...analysis.structure import definer, parent
from ...analysis.unset import is_filled_first, stays_in_memory
from .. import accesses, notes, tensor_memory, transfer
from ..arguments import row_major_strides
from ..barrier_arrays import Barriers
from ..emitter import Condition
from ..engine import Lowering, alone, lockstep, pointwise
from ..nodes import Node
from ..points import offsets_of
from ..registers import Scalar, Tile, bits_of, held_as
from ..staging import write_through
from ..upstream import array_of, element_name, i64, pointer_to, type_attr, type_of
from ..views import GlobalMemory, LocalMemory, Memory, Place, SharedMemory, View, shared_address

_MAX_REGISTER_BYTES = 4 * MAX_THREAD_REGISTERS


@lockstep("tile.alloc")
def _allocate(cx: Lowering, node: Node) -> None:
    (buffer,) = node.results
    shape, element, space = shape_of(buffer), held_as(element_name(buffer)), space_of(buffer)
    memories: list[Memory]
    if space == "shared":
        start = Int(node.op.offset.value)
        memories = [SharedMemory(element, label_of(buffer), start, shared_layout(buffer))]
    elif space == "local":
        forwards = is_packed_array(buffer)
        memories = [
            LocalMemory(element, _stack(cx, shape, element), shape, forwards) for _ in cx.guards
        ]
        if shape and not is_filled_first(buffer):
            _start_unset(cx, node, memories)
    else:
        raise KernelError(
            node.op.location,
            f"a {space} buffer cannot be lowered to threads",
            help="run the earlier stages first",
        )
    cx.define(buffer, [View.whole(memory, len(shape)) for memory in memories])


def _stack(cx: Lowering, shape: tuple[int, ...], element: str) -> ir.Value:
    """LLVM turns only the allocas of the entry block into registers."""
    type = type_attr(array_of(math.prod(shape), accesses.stored_as(element)))
    with cx.emit.at_entry():
        one, alignment = cx.emit.constant(1), i64(VECTOR_BYTES)
        return cx.emit.op(
            "llvm.alloca", [one], [pointer_to()], elem_type=type, alignment=alignment
        ).result


def _start_unset(cx: Lowering, node: Node, memories: list[Memory]) -> None:
    """Lets the simulator see reads of unset elements, which LLVM would fold away."""
    (buffer,), first = node.results, memories[0]
    name, shape, size = label_of(buffer), shape_of(buffer), first.element_bytes
    if stays_in_memory(buffer) or math.prod(shape) * size > _MAX_REGISTER_BYTES:
        for memory in memories:
            notes.unset_array(cx, name, memory.base(cx), shape, size)
        return
    # A note that took the address would keep the array out of registers.
    type = accesses.stored_as(first.element)
    for number, group in enumerate(notes.unset_many(cx, name, type, math.prod(shape))):
        for memory in memories:
            offset = Int(number * len(group) * size)
            operands = cx.registers.pack(group, type), memory.pointer(cx, offset)
            cx.emit.op("llvm.store", operands, alignment=i64(size))


def _position(cx: Lowering, indices: tuple[Scalar, ...], types: list[str]) -> list[Int]:
    return [cx.registers.exact(index, type) for index, type in zip(indices, types, strict=True)]


@pointwise("tile.slice")
def _slice(cx: Lowering, node: Node, view: View, *indices: Scalar) -> View:
    types = node.operand_types[1:]
    start = view.index(_position(cx, indices, types))
    dims = tuple(view.dims[dim] for dim in node.op.dims)
    return View(view.memory, tuple(start), dims, view.widened(types).index_bits)


@pointwise("tile.reinterpret")
def _reinterpret(cx: Lowering, node: Node, view: View, *dynamic: Scalar) -> View:
    (buffer,), old = node.results, view.memory
    element, first = held_as(element_name(buffer)), view.locate(cx, [0] * len(view.dims)).offset
    memory: Memory
    if isinstance(old, SharedMemory):
        memory = SharedMemory(element, old.label, first, shared_layout(buffer))
    elif isinstance(old, GlobalMemory):
        given = zip(dynamic, node.operand_types[1:], strict=True)
        sizes = [_size(cx, *next(given)) if n is None else Int(n) for n in sizes_of(buffer)]
        pointer, is_aligned = (
            old.pointer(cx, first),
            old.is_aligned and first.divisor % VECTOR_BYTES == 0,
        )
        if node.op.address is not None:
            size_bytes = row_major_strides(cx, [Int(1), *sizes])[0] * element_bytes(buffer)
            address = notes.mapped(cx, cx.registers.value(dynamic[-1], "i64"), size_bytes)
            pointer = cx.emit.pure("llvm.inttoptr", pointer_to(old.address_space), address)
            is_aligned = global_facts(buffer).aligned
        memory = GlobalMemory(
            element,
            pointer,
            old.argument,
            sizes,
            row_major_strides(cx, sizes),
            is_aligned,
            old.is_constant,
            old.fill if element == old.element else None,
        )
    else:
        memory = LocalMemory(element, old.pointer(cx, first), shape_of(buffer))
    return View.whole(memory, len(sizes_of(buffer)))


def _size(cx: Lowering, scalar: Scalar, type: str) -> Int:
    size, bits = cx.registers.exact(scalar, type), bits_of(type)
    if size.low >= 0:
        return size
    return cx.ints.counter(cx.ints.binary("arith.maxsi", size, Int(), bits), bits, 0, size.divisor)


@pointwise("tile.address")
def _address(cx: Lowering, node: Node, buffer: View | Barriers, *indices: Scalar) -> Scalar:
    position = _position(cx, indices, node.operand_types[1:])
    if isinstance(buffer, Barriers):
        return shared_address(cx, buffer.offset(position[0]))
    if isinstance(buffer.memory, SharedMemory):
        return shared_address(cx, buffer.locate(cx, position).offset)
    if buffer.memory.space == "tmem":
        return buffer.locate(cx, position).offset
    return cx.emit.pure("llvm.ptrtoint", node.type, buffer.pointer(cx, position))


def element_places(
    cx: Lowering, buffer: ir.Value, indices: list[ir.Value], guard: Condition = True
) -> dict[Memory, dict[int, Place]]:
    """The place of an element at each point, by the memory that the point's buffer is part of."""
    types = [type_of(index) for index in indices]
    places: dict[Memory, dict[int, Place]] = {}
    rows = zip(cx.guards, cx.points(buffer), *map(cx.points, indices), strict=True)
    for point, (own, view, *index) in enumerate(rows):
        position, both = _position(cx, tuple(index), types), cx.emit.both(own, guard)
        places.setdefault(view.memory, {})[point] = view.widened(types).locate(cx, position, both)
    return places


def _as_window(cx: Lowering, node: Node) -> tuple[View, transfer.Elements] | None:
    """A load of all points of a parallel loop, if its last two indices are their coordinates."""
    buffer, *indices = node.operands
    if not cx.frame.offsets or space_of(buffer) != "shared" or element_bytes(buffer) > 2:
        return None
    loop = parent(node.op)
    if not isinstance(loop, tile.ParallelOp) or not len(loop.shape) == 2 <= len(indices):
        return None
    if any(guard is not True for guard in cx.guards):
        return None
    layout, bounds, counters = layout_from(loop.layout), Bounds(), counters_of(loop)
    moving = [
        bounds.form(index).split(lambda v: cx.uniformity.varies(v, cx.range.threads))[0].terms
        for index in indices
    ]
    orders = (dims for dims in ((0, 1), (1, 0)) if moving[-2:] == [{counters[d]: 1} for d in dims])
    if (
        (dims := next(orders, None)) is None
        or any(moving[:-2])
        or cx.uniformity.varies(buffer, cx.range.threads)
    ):
        return None
    first = _position(cx, tuple(map(cx.one, indices)), node.operand_types[1:])
    own = [Int()] * (len(indices) - 2) + [cx.index(counters[dim]) for dim in dims]
    view = cx.one(buffer)
    start = view.index([index - coordinate for index, coordinate in zip(first, own, strict=True)])
    offsets = [tuple(offset[dim] for dim in dims) for offset in cx.frame.offsets]
    shape = tuple(loop.shape[dim] for dim in dims)
    elements = transfer.Elements(layout.project(dims), offsets, shape, cx.range.thread)
    return View(view.memory, tuple(start), view.dims[-2:]), elements


@lockstep("tile.load")
def _load(cx: Lowering, node: Node) -> None:
    if (window := _as_window(cx, node)) is not None and transfer.takes_matrices(cx, *window):
        cx.define(node.results[0], transfer.read(cx, node, *window))
        return
    loaded: dict[int, Scalar] = {}
    for memory, places in element_places(cx, node.operands[0], node.operands[1:]).items():
        scalars = accesses.load(cx, node, memory, list(places.values()))
        loaded.update(zip(places, scalars, strict=True))
    cx.define(node.results[0], [loaded[point] for point in range(len(cx.guards))])


@lockstep("tile.store")
def _store(cx: Lowering, node: Node) -> None:
    value, buffer, *indices = node.operands
    guard = cx.range.is_first() if _is_same_in_all_threads(cx, node) else True
    scalars = cx.points(value)
    for memory, places in element_places(cx, buffer, indices, guard).items():
        accesses.store(cx, node, memory, list(places.values()), [scalars[n] for n in places])
    if _updates_register(node.op):
        # Else the sum would wait for the end of its loop, and all its terms with it.
        for scalar in scalars:
            cx.emit.compute_here(cx.registers.value(scalar, "f32"))


def _updates_register(store: tile.StoreOp) -> bool:
    step = definer(store.value)
    if step is None or space_of(store.buffer) != "local" or element_name(store.buffer) != "f32":
        return False
    loads = (op for op in map(definer, step.operands) if isinstance(op, tile.LoadOp))
    return any(load.buffer == store.buffer for load in loads)


def _is_same_in_all_threads(cx: Lowering, node: Node) -> bool:
    threads = cx.range.threads
    if space_of(node.operands[1]) == "local" or cx.uniformity.divergent_control(node.op, threads):
        return False
    return not any(cx.uniformity.varies(value, threads) for value in node.operands)


def _whole_tile(cx: Lowering, value: ir.Value) -> transfer.Elements:
    layout, shape = layout_of(value), shape_of(value)
    return transfer.Elements(layout, offsets_of(layout, len(shape)), shape, cx.range.thread)


@alone("tile.read")
def _read(cx: Lowering, node: Node) -> None:
    view, elements = cx.one(node.operands[0]), _whole_tile(cx, node.results[0])
    read = tensor_memory.read if view.memory.space == "tmem" else transfer.read
    cx.give(node, read(cx, node, view, elements))


@alone("tile.write")
def _write(cx: Lowering, node: Node) -> None:
    op = node.op
    scalars: Tile = cx.one(op.value)
    view, elements = cx.one(op.target), _whole_tile(cx, op.value)
    if op.staging is not None:
        write_through(cx, node, view, cx.one(op.staging), elements, scalars)
    elif view.memory.space == "tmem":
        tensor_memory.write(cx, node, view, elements, scalars)
    elif op.accumulate:
        transfer.add(cx, view, elements, scalars)
    else:
        transfer.write(cx, node, view, elements, scalars)
