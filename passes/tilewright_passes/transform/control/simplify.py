"""Clean-ups that upstream's canonicalizer cannot make."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import SCRATCH
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import is_tile

from ...analysis.affine import Bounds
from ...analysis.buffers import root_of
from ...analysis.effects import is_removable
from ...analysis.structure import (
    Op,
    blocks,
    body,
    carries,
    constant_of,
    definer,
    is_defined_in,
    origin,
    parent,
    terminator,
    walk,
)
from ...base import KernelPass
from ...edit import before, erase_dead, is_unused, rebuilt, replace, set_yield

_CARRIERS = (scf.ForOp, scf.IfOp, tile.RoleOp)


class Simplify(KernelPass):
    """Folds comparisons that affine bounds decide, and tidies tile ops.

    A `tile.parallel` loses unused inputs and results, and a result that is constant or a plain
    copy becomes a splat or the input. A `tile.gemm` into zeros loses its accumulator. Writes of
    undefined tiles go, and so do tiles that loops and branches only hand on to each other.

    Before:

        tile.kernel @k(%first: i32, %last: i32) threads(32) grid(1) {
          %c1 = arith.constant 1 : i32
          scf.for %k = %first to %last step %c1 : i32 {
            %inside = arith.cmpi slt, %k, %last : i32
            tile.assert %inside, "outside"
          }
        }

    After:

        %inside = arith.constant true
        tile.assert %inside, "outside"
    """

    name = "tile-simplify"

    def apply(self, kernel: tile.KernelOp) -> None:
        _fold_comparisons(kernel)
        for op in walk(kernel, tile.ParallelOp):
            _forward_values(op)
        for op in walk(kernel, tile.GemmOp):
            _fold_clear(op)
        for op in walk(kernel, tile.ReshapeOp):
            _fold_reshape(op)
        for op in walk(kernel, tile.WriteOp):
            if _writes_nothing(op):
                op.erase()
        for op in reversed(walk(kernel, tile.ParallelOp | tile.RoleOp)):
            _drop_unused(op)
        _drop_dead_carries(kernel)
        erase_dead(kernel)


def unnamed(value: ir.Value) -> ir.Value:
    """The tile behind any `tile.name` ops that pin no layout."""
    while isinstance(op := definer(value), tile.NameOp) and op.layout is None:
        value = op.value
    return value


def _writes_nothing(op: tile.WriteOp) -> bool:
    """The author's own copy of an unset fragment stays, for `tw.check` to report."""
    source = definer(op.value)
    is_staging = SCRATCH in origin(root_of(op.target)).attributes
    return isinstance(source, tile.UndefOp) and (is_staging or "label" not in source.attributes)


def _fold_comparisons(kernel: tile.KernelOp) -> None:
    bounds, decided = Bounds(), []
    for op in walk(kernel, arith.CmpIOp):
        if (margin := bounds.at_least_zero(op)) is None:
            continue
        if bounds.minimum(margin) >= 0:
            decided.append((op, True))
        elif bounds.maximum(margin) < 0:
            decided.append((op, False))
    for op, truth in decided:
        with before(op):
            answer = constant(truth, op.result.type)
        replace(op, [answer])
    for op in walk(kernel, arith.SelectOp):
        if (chosen := constant_of(op.condition)) is not None:
            replace(op, [op.operands[1 if chosen else 2]])


def _forward_values(loop: tile.ParallelOp) -> None:
    elements = list(body(loop).arguments)[len(loop.shape) :]
    maps, count = list(loop.maps), len(loop.inputs)
    for element, value in zip(elements, loop.inputs, strict=True):
        if isinstance(source := definer(unnamed(value)), tile.SplatOp):
            element.replace_all_uses_with(source.value)
    for number, (result, value) in enumerate(
        zip(loop.results, terminator(body(loop)).operands, strict=True)
    ):
        if value in elements:
            source = loop.inputs[elements.index(value)]
            if source.type == result.type and maps[elements.index(value)] == maps[count + number]:
                result.replace_all_uses_with(source)
        elif constant_of(value) is not None and not is_unused(result):
            with before(loop):
                scalar = origin(value).clone().result if is_defined_in(value, loop) else value
                result.replace_all_uses_with(tile.splat(result.type, scalar))


def _fold_clear(gemm: tile.GemmOp) -> None:
    keep = None if gemm.keep is None else constant_of(gemm.keep)
    source = None if gemm.acc is None else definer(unnamed(gemm.acc))
    cleared = isinstance(source, tile.SplatOp) and constant_of(source.value) == 0
    if cleared:
        remark(gemm, "schedule", "the clear of the accumulator is folded into this product")
    if cleared or keep is not None:
        operands = [gemm.a, gemm.b, *([gemm.acc] if keep and not cleared else [])]
        sizes = ir.DenseI32ArrayAttr.get([1, 1, len(operands) - 2, 0])
        new = rebuilt(gemm, operands, [gemm.result.type])
        new.attributes["operandSegmentSizes"] = sizes
        replace(gemm, [new.result])


def _fold_reshape(op: tile.ReshapeOp) -> None:
    source = definer(unnamed(op.value))
    if isinstance(source, tile.ReshapeOp) and source.value.type == op.result.type:
        replace(op, [source.value])
    elif isinstance(source, tile.SplatOp | tile.UndefOp):
        with before(op):
            same = source.clone().result
        same.set_type(op.result.type)
        replace(op, [same])


def _drop_dead_carries(kernel: tile.KernelOp) -> None:
    """Upstream sees a carried value as used if an inner loop carries it too."""
    needs: dict[ir.Value, list[ir.Value]] = {}
    live: list[ir.Value] = []
    carriers = []
    for op in walk(kernel):
        if isinstance(op, _CARRIERS):
            if tiles := [carry for carry in carries(op) if is_tile(carry.targets[0])]:
                carriers.append(op)
                needs.update((t, carry.source_values) for carry in tiles for t in carry.targets)
        elif operands := list(filter(is_tile, op.operands)):
            if isinstance(op, scf.YieldOp | tile.YieldOp) and isinstance(parent(op), _CARRIERS):
                continue
            if op.results and all(map(is_tile, op.results)) and is_removable(op):
                needs.update(dict.fromkeys(op.results, operands))
            else:
                live += operands
    reached = set(live)
    for value in live:
        live += [other for other in needs.get(value, ()) if other not in reached]
        reached.update(needs.get(value, ()))
    plans = [
        (
            op,
            [
                n
                for n, c in enumerate(carries(op))
                if is_tile(c.targets[0]) and reached.isdisjoint(c.targets)
            ],
        )
        for op in carriers
    ]
    for op, dead in plans:
        if dead:
            _without_carries(op, dead)


def _without_carries(op: Op, dead: list[int]) -> None:
    all_carries = carries(op)
    kept = [number for number in range(len(op.results)) if number not in dead]
    with before(op):
        for target in (target for number in dead for target in all_carries[number].targets):
            target.replace_all_uses_with(tile.undef(target.type))
    for block in blocks(op):
        set_yield(block, [terminator(block).operands[number] for number in kept])
    operands = list(op.operands)
    for number in reversed(dead) if isinstance(op, scf.ForOp) else ():
        body(op).erase_argument(number + 1)
        del operands[number + 3]
    new = rebuilt(op, operands, [op.results[number].type for number in kept])
    for number, result in zip(kept, new.results, strict=True):
        op.results[number].replace_all_uses_with(result)
    op.erase()


def _drop_unused(op: Op) -> None:
    block = body(op)
    results = [number for number, result in enumerate(op.results) if not is_unused(result)]
    if len(results) < len(op.results):
        set_yield(block, [terminator(block).operands[number] for number in results])
        erase_dead(op)
    first = len(block.arguments) - len(op.operands)
    inputs = [i for i in range(len(op.operands)) if not is_unused(block.arguments[first + i])]
    if len(results) == len(op.results) and len(inputs) == len(op.operands):
        return
    for number in reversed(range(len(op.operands))):
        if number not in inputs:
            block.erase_argument(first + number)
    new = rebuilt(op, [op.operands[i] for i in inputs], [op.results[i].type for i in results])
    if isinstance(op, tile.ParallelOp):
        kept = inputs + [len(op.operands) + number for number in results]
        new.attributes["maps"] = ir.ArrayAttr.get([op.maps[number] for number in kept])
    for number, result in zip(results, new.results, strict=True):
        op.results[number].replace_all_uses_with(result)
    op.erase()
