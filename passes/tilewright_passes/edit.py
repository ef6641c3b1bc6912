"""Changing the IR in ways that the bindings do not offer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright_ir import _native, tile
from tilewright_ir.attributes import BULK, SCRATCH
from tilewright_ir.builders import constant
from tilewright_ir.types import (
    Space,
    barriers_type,
    buffer_type,
    element_of,
    integer,
    shape_of,
    space_of,
    tile_type,
)

from .analysis.buffers import label_of, root_of
from .analysis.structure import (
    Op,
    attribute,
    blocks,
    body,
    ops,
    origin,
    terminator,
    users,
    walk,
)

ValueMap = dict[ir.Value, ir.Value]
_Side = Callable[[], Sequence[ir.Value]]


@contextmanager
def before(op: Op) -> Iterator[None]:
    """New ops go just before `op` and take its location."""
    with ir.InsertionPoint(op), op.location:
        yield


@contextmanager
def after(op: Op) -> Iterator[None]:
    with ir.InsertionPoint.after(op.operation), op.location:
        yield


@contextmanager
def at_start(op: Op, region: int = 0) -> Iterator[None]:
    with ir.InsertionPoint.at_block_begin(body(op, region)), op.location:
        yield


@contextmanager
def at_end(op: Op) -> Iterator[None]:
    """New ops go last in the body of `op`, but for its terminator."""
    point = body(op) if isinstance(op, tile.KernelOp) else terminator(body(op))
    with ir.InsertionPoint(point), op.location:
        yield


def set_attribute(op: Op, name: str, value: int | str | None = None) -> None:
    """Sets an integer, a string or, with no value, a unit attribute."""
    if value is None:
        op.attributes[name] = ir.UnitAttr.get()
    elif isinstance(value, str):
        op.attributes[name] = ir.StringAttr.get(value)
    else:
        op.attributes[name] = ir.IntegerAttr.get(integer(64), value)


def inherit_choices(transfer: Op, copy: Op) -> None:
    """Gives a TMA load or store the form and the eviction hint of the copy that it replaces."""
    if attribute(copy, "via") == "bulk":
        set_attribute(transfer, BULK)
    if evict := attribute(copy, "evict"):
        set_attribute(transfer, "evict", evict)


def replace(op: Op, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def is_unused(value: ir.Value) -> bool:
    return next(iter(value.uses), None) is None


def drop(op: Op) -> None:
    """Erases it and the windows on its results. Other uses of those become undefined."""
    for result in op.results:
        while space_of(result) and not is_unused(result):
            drop(users(result)[0])
        if not is_unused(result):
            with before(op):
                result.replace_all_uses_with(tile.undef(result.type))
    op.erase()


def erase_dead(root: Op) -> None:
    """Erases the ops inside `root` that have no effect and no use."""
    for block in blocks(root):
        for op in reversed(ops(block)):
            if op.regions:
                erase_dead(op)
            if _native.is_removable(op) and all(map(is_unused, op.results)):
                op.erase()


def rebuilt(op: Op, operands: Sequence[ir.Value], results: Sequence[ir.Type]) -> Op:
    """A like op just before `op`, which takes over its regions. The caller erases `op`."""
    with before(op):
        new = ir.Operation.create(
            op.operation.name,
            results=list(results),
            operands=list(operands),
            attributes=dict(op.attributes.items()),
            regions=len(op.regions),
        )
    for old_region, new_region in zip(op.regions, new.regions, strict=True):
        for block in list(old_region.blocks):
            block.append_to(new_region)
    return new.opview


def set_yield(block: ir.Block, values: Sequence[ir.Value]) -> None:
    """Replaces the operands of a block's terminator."""
    end = terminator(block)
    rebuilt(end, values, [])
    end.erase()


def remap(op: Op, mapping: Mapping[ir.Value, ir.Value]) -> None:
    for inner in walk(op):
        for number, operand in enumerate(inner.operands):
            if operand in mapping:
                inner.operands[number] = mapping[operand]


def clone(op: Op, mapping: ValueMap) -> Op:
    """Copies `op` to the insertion point, reading and extending `mapping`."""
    new = op.clone()
    remap(new, mapping)
    mapping.update(zip(op.results, new.results, strict=True))
    return new


def clone_body(block: ir.Block, mapping: ValueMap) -> list[ir.Value]:
    """Copies all but the terminator to the insertion point, and returns what is yielded."""
    *statements, end = ops(block)
    for op in statements:
        clone(op, mapping)
    return [mapping.get(value, value) for value in end.operands]


def move_to_end(statements: Sequence[Op], block: ir.Block) -> None:
    """Moves ops to just before the terminator of `block`."""
    end = terminator(block)
    for op in statements:
        op.move_before(end)


@contextmanager
def when(condition: ir.Value) -> Iterator[ir.Block]:
    """Builds the body of an `scf.if` that has no results."""
    block = scf.IfOp(condition).then_block
    with ir.InsertionPoint(block):
        end = scf.YieldOp([])
    with ir.InsertionPoint(end):
        yield block


def either(condition: ir.Value, like: Sequence[ir.Value], yes: _Side, no: _Side) -> scf.IfOp:
    """Emits an `scf.if` with results `like` those. Each function emits a side and gives its own."""
    branch = scf.IfOp(condition, [value.type for value in like], has_else=True)
    for block, side in zip(blocks(branch), (yes, no), strict=True):
        with ir.InsertionPoint(block):
            scf.YieldOp(list(side()))
    return branch


def only_if(condition: ir.Value, op: Op) -> None:
    """Puts `op` under a branch. Where it is skipped, its results are zero."""
    types = list(op.results.types)
    with before(op):
        branch = scf.IfOp(condition, types, has_else=bool(types))
        for old, new in zip(op.results, branch.results, strict=True):
            old.replace_all_uses_with(new)
        with ir.InsertionPoint(branch.then_block):
            op.move_before(scf.YieldOp(list(op.results)))
        for block in branch.regions[1].blocks:
            with ir.InsertionPoint(block):
                scf.YieldOp([constant(0, each) for each in types])


@contextmanager
def in_role(first: int, last: int) -> Iterator[ir.Block]:
    """Builds the body of a `tile.role` that has no results."""
    block = tile.RoleOp([], first, last).region.blocks.append()
    with ir.InsertionPoint(block):
        end = tile.YieldOp([])
    with ir.InsertionPoint(end):
        yield block


def read(buffer: ir.Value) -> ir.Value:
    return tile.read(tile_type(shape_of(buffer), element_of(buffer)), buffer)


def scratch(kind: ir.Type, label: str, swizzle: int | None = None) -> ir.Value:
    """A buffer of the compiler's own."""
    alloc = tile.AllocOp(kind, label, swizzle=swizzle)
    set_attribute(alloc, SCRATCH)
    return alloc.result


def scratch_like(value: ir.Value, label: str, space: Space = "shared") -> ir.Value:
    return scratch(buffer_type(space, shape_of(value), element_of(value)), label)


def variable(label: str, scalar: ir.Type, initial: ir.Value | None = None) -> ir.Value:
    """A scalar that each thread can change."""
    cell = tile.alloc(buffer_type("local", (), scalar), label)
    tile.store(constant(0, scalar) if initial is None else initial, cell, [])
    return cell


def show_index(fragment: ir.Value, indices: Sequence[ir.Value]) -> None:
    """Lets the simulator check an index of a fragment that no memory access will use.

    It is a store to a local buffer of that name and shape, which nothing reads and LLVM drops.
    """
    stand_in = scratch(buffer_type("local", shape_of(fragment), integer(8)), label_of(fragment))
    tile.store(constant(0, integer(8)), stand_in, list(indices))


def new_barriers(label: str, count: int, arrivals: int) -> ir.Value:
    kind = barriers_type(count)
    alloc = tile.AllocBarriersOp(kind, label, [arrivals] * count)
    set_attribute(alloc, SCRATCH)
    return alloc.result


def same_view(view: ir.Value, root: ir.Value) -> ir.Value:
    """Emits the window on `root` that `view` is of its own root."""
    if view == root_of(view):
        return root
    op, space = origin(view), space_of(root)
    assert space is not None
    source = same_view(op.source, root)
    copy = op.clone()
    copy.operands[0] = source
    copy.result.set_type(buffer_type(space, shape_of(view), element_of(view)))
    return copy.result


def loop_like(loop: scf.ForOp, first: ir.Value, last: ir.Value, start: Sequence[ir.Value]) -> Op:
    """An `scf.for` with the step and attributes of `loop`, and an empty body."""
    new = scf.ForOp(first, last, loop.step, list(start))
    for name, value in loop.attributes.items():
        new.attributes[name] = value
    return new


def scheduling_fence() -> None:
    """`ptxas` moves waits and barriers past any arithmetic, but moves nothing past this."""
    nvvm.pmevent(event_id=0)


def set_slots(ring: ir.Value, slots: int) -> None:
    ring.set_type(buffer_type("shared", (slots, *shape_of(ring)[1:]), element_of(ring)))


def slot_of(ring: ir.Value, number: ir.Value) -> ir.Value:
    shape = shape_of(ring)[1:]
    start = [number, *(constant(0) for _ in shape)]
    kind = buffer_type(space_of(ring) or "shared", shape, element_of(ring))
    return tile.slice(kind, ring, start, list(range(1, len(start))))


def flatten_slices(slot: ir.Value) -> None:
    """Makes each window on a ring's slot a window on the ring."""
    whole = origin(slot)
    for part in users(slot, tile.SliceOp):
        with before(part):
            start, dims = [whole.indices[0], *part.indices], [dim + 1 for dim in part.dims]
            replace(part, [tile.slice(part.result.type, whole.source, start, dims)])
