"""Element accesses to fragments become operations on whole tiles."""

from __future__ import annotations

from functools import reduce

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant, empty_parallel
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.layout import missing_element
from tilewright_ir.types import element_of, layout_from, shape_of, space_of, tile_type

from ...analysis.buffers import label_of
from ...analysis.effects import accesses
from ...analysis.fragments import Use, constant_position, loop_dims, widened_shape
from ...analysis.structure import Op, body, ops, origin, threads_of, walk
from ...base import KernelPass
from ...edit import before, move_to_end, read, replace, variable, when


class LiftFragments(KernelPass):
    """Leaves `tile.read` and `tile.write` as the only ops on fragments.

    It needs `tile-stage-fragments` first. A `tile.parallel` gets the fragments that it indexes
    as inputs and results, and a loop shorter than its fragments is widened and guarded. A loop
    layout that contradicts the pinned layout of a fragment that it writes is an error here, before
    any dead code is removed.

    Before:

        tile.kernel @k() threads(32) grid(1) {
          %f = tile.alloc "f" : !tile.fragment<64xi32>
          tile.parallel (%i) in [64] { tile.store %i, %f[%i] : !tile.fragment<64xi32> }
        }

    After:

        %old = tile.read %f
        %new = tile.parallel (%i) in [64] ins(%element = %old[%i] ...) outs([%i] ...) {
        tile.write %new to %f
    """

    name = "tile-lift-fragments"

    def apply(self, kernel: tile.KernelOp) -> None:
        for loop in walk(kernel, tile.ParallelOp):
            if accesses(loop, "fragment"):
                _lift_loop(loop)
        for op in walk(kernel, tile.CopyOp | tile.LoadOp | tile.StoreOp):
            if "fragment" in map(space_of, op.operands):
                with before(op):
                    results = _on_whole_tiles(op)
                replace(op, results)


def _on_whole_tiles(op: Op) -> list[ir.Value]:
    if isinstance(op, tile.CopyOp):
        write = tile.write(read(op.source), op.target)
        if op.via is not None:
            write.via = op.via
        return []
    position = constant_position(op)
    if position is None:
        raise _unstaged(op)
    if isinstance(op, tile.LoadOp):
        return [tile.extract(read(op.buffer), position)]
    tile.write(tile.insert(op.value, read(op.buffer), position), op.buffer)
    return []


def _unstaged(op: Op) -> KernelError:
    message = f"registers cannot serve this access to `{label_of(op.buffer)}`"
    return KernelError(op.location, message, help="run tile-stage-fragments first")


def _lift_loop(loop: tile.ParallelOp) -> None:
    uses: dict[Use, list[Op]] = {}
    for access in accesses(loop, "fragment"):
        op = access.op
        if (dims := loop_dims(op, loop)) is not None:
            uses.setdefault((op.buffer, dims), []).append(op)
        elif access.writes:
            raise _unstaged(op)
        else:
            with before(loop):
                element = _on_whole_tiles(op)
            replace(op, element)
    if not uses:
        return
    written = [
        use for use, found in uses.items() if any(isinstance(o, tile.StoreOp) for o in found)
    ]
    for use in written:
        _check_ownership(loop, use, uses[use][0])

    extents, shape = list(loop.shape), widened_shape(loop, list(uses))
    pinned = layout_from(loop.layout) if loop.layout is not None and shape == extents else None
    with before(loop):
        inputs = [(read(fragment), dims) for fragment, dims in uses]
        outputs = [(tile_type(shape_of(f), element_of(f)), dims) for f, dims in written]
        new = empty_parallel(shape, inputs, outputs, pinned)
        for (fragment, _), result in zip(written, new.results, strict=True):
            tile.write(result, fragment)

    arguments = list(body(new).arguments)
    indices, elements = arguments[: len(shape)], arguments[len(shape) :]
    for old, index in zip(body(loop).arguments, indices, strict=True):
        old.replace_all_uses_with(index)
    statements = ops(body(loop))[:-1]
    with ir.InsertionPoint(body(new)), loop.location:
        cells = {
            use: variable(label_of(use[0]), element.type, element)
            for use, element in zip(uses, elements, strict=True)
        }
        inside = [
            arith.cmpi(arith.CmpIPredicate.slt, index, constant(extent))
            for index, extent, size in zip(indices, extents, shape, strict=True)
            if extent < size
        ]
        with when(reduce(arith.andi, inside, constant(1, ir.IntegerType.get_signless(1)))) as guard:
            move_to_end(statements, guard)
        tile.yield_([tile.load(cells[use], []) for use in written])
    for use, found in uses.items():
        for op in found:
            with before(op):
                if isinstance(op, tile.LoadOp):
                    op.result.replace_all_uses_with(tile.load(cells[use], []))
                else:
                    tile.store(op.value, cells[use], [])
            op.erase()
    loop.erase()


def _check_ownership(loop: tile.ParallelOp, use: Use, store: Op) -> None:
    fragment, dims = use
    pinned = origin(fragment).layout
    if loop.layout is None or pinned is None:
        return
    owners, writers = layout_from(pinned), layout_from(loop.layout).project(dims)
    if owners.threads != writers.threads:
        return
    if found := missing_element(owners, writers, shape_of(fragment)):
        thread, element = found
        name = label_of(fragment)
        raise KernelError(
            store.location,
            f"Layout infer conflict: thread {threads_of(loop).first + thread} of this loop writes "
            f"`{name}[{', '.join(map(str, element))}]`, which it does not own",
            [f"the loop's layout is {layout_from(loop.layout)}", f"`{name}` has {owners}"],
            "make the two layouts agree, or leave one of them to inference",
        )
