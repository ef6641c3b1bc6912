"""Splits loops so that most iterations need no mask."""

from __future__ import annotations

from functools import reduce

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.linear import Int

from ...analysis.affine import Bounds, build, margin_of
from ...analysis.effects import is_effect_free
from ...analysis.resources import moved_ops
from ...analysis.slices import backward_slice, can_repeat
from ...analysis.structure import (
    Op,
    body,
    definer,
    enclosing,
    identity,
    int_of,
    is_defined_in,
    is_within,
    kernel_of,
    ops,
    origin,
    threads_of,
    walk,
)
from ...analysis.uniformity import Uniformity
from ...analysis.work import body_cost, cost_of
from ...base import KernelPass
from ...edit import before, clone, clone_body, loop_like, replace
from ...records import record

_ROOM = 1 << 29
"""Each part of a side of a mask stays within this, so that neither they nor their sums wrap."""


@record
class _Mask:
    """A comparison that is `truth` at every point once `factor * index + rest` is at least zero."""

    comparison: Op
    truth: bool
    factor: int
    rest: Int
    limits: list[tuple[ir.Value, int]]
    """This holds if each of these values is at most that far from zero."""


class SplitMasks(KernelPass):
    """Splits a loop of products into iterations that evaluate a mask and iterations that need not.

    A mask is a comparison inside a `tile.parallel` that is linear in its coordinates and in the
    loop's index. Along the loop it is constant, then mixed, then the other constant. The constant
    stretch that can be the longer gets a loop of its own, where `tile-simplify` folds the rest.
    That stretch is left empty where values turn out so large that the comparison might wrap.
    Where the author has put a mask or other light work under such comparisons of scalars, the
    stretch is the one that skips the branch.

    ```mlir
    scf.for %k = 0 to %n {                      scf.for %k = 0 to %edge { tile.gemm, true }
      tile.gemm                                 scf.for %k = %edge to %n {
      tile.parallel { %k * 64 + %j <= %i }        tile.gemm
    }                                             tile.parallel { %k * 64 + %j <= %i } }
    ```
    """

    name = "tile-split-masks"

    def apply(self, kernel: tile.KernelOp) -> None:
        for loop in walk(kernel, scf.ForOp):
            gemms = walk(loop, tile.GemmOp)
            if not gemms or int_of(loop.step) != 1 or loop.step.type.width != 32:
                continue
            if any(enclosing(gemm, scf.ForOp) != loop for gemm in gemms):
                continue
            _hoist_invariants(loop)
            facts = Bounds(), Uniformity(kernel)
            masks = [m for op in walk(loop, arith.CmpIOp) if (m := _mask(op, loop, *facts))]
            if not masks:
                continue
            where = place(masks[0].comparison)
            for branch in ops(body(loop)):
                if tests := _guarding(branch, loop, *facts):
                    masks = [m for m in masks if not is_within(m.comparison, branch)] + tests
            remark(loop, "schedule", f"iterations that the mask at {where} cannot affect skip it")
            _split(loop, list({identity(m.comparison): m for m in masks}.values()))


def _hoist_invariants(loop: scf.ForOp) -> None:
    """Moves out the integer arithmetic that is the same in every iteration and cannot trap."""
    for op in walk(loop)[1:]:
        integers = op.results and all(isinstance(r.type, ir.IntegerType) for r in op.results)
        if op.regions or not integers or any(is_defined_in(v, loop) for v in op.operands):
            continue
        divides = any(word in op.operation.name for word in ("div", "rem", "mod"))
        portable = op.operation.name.startswith(("arith.", "tile."))
        if portable and is_effect_free(op) and not (divides and not int_of(op.operands[1])):
            op.move_before(loop)


def _outcomes(
    op: arith.CmpIOp, loop: scf.ForOp, bounds: Bounds, uniformity: Uniformity
) -> tuple[_Mask, _Mask] | None:
    """Where it holds at every point, and where at none."""
    margin, index = margin_of(op, bounds.form), loop.induction_variable
    if margin is None or index not in margin.terms:
        return None
    factor = int(margin.terms[index])
    inside, rest = (margin - bounds.form(index) * factor).split(lambda v: is_defined_in(v, loop))
    is_of_points = any(isinstance(origin(value), tile.ParallelOp) for value in inside.terms)
    if not is_of_points and (inside.terms or enclosing(op, tile.ParallelOp)):
        return None
    if op.lhs.type != loop.step.type or (limits := _limits(op, loop, bounds)) is None:
        return None
    if not all(_can_bound(v, loop, uniformity) for v in (*rest.terms, *(v for v, _ in limits))):
        return None
    return (
        _Mask(op, True, factor, rest + bounds.minimum(inside), limits),
        _Mask(op, False, -factor, -(rest + bounds.maximum(inside)) - 1, limits),
    )


def _guarding(branch: Op, loop: scf.ForOp, bounds: Bounds, uniformity: Uniformity) -> list[_Mask]:
    """Where a branch with a small share of the work is not taken, if comparisons tell that."""
    if not isinstance(branch, scf.IfOp) or walk(branch, tile.GemmOp):
        return []
    if not walk(branch, tile.ParallelOp) or 2 * cost_of(branch) > body_cost(loop):
        return []
    tests, index, conditions = [], bounds.form(loop.induction_variable), [branch.condition]
    for op in map(definer, conditions):
        if isinstance(op, arith.OrIOp):
            conditions += op.operands
            continue
        outcomes = isinstance(op, arith.CmpIOp) and _outcomes(op, loop, bounds, uniformity)
        if not outcomes:
            return []
        fails = outcomes[1]
        if bounds.minimum(index * fails.factor + fails.rest) < 0:  # Or else it folds anyway.
            tests.append(fails)
    return tests


def _mask(
    op: arith.CmpIOp, loop: scf.ForOp, bounds: Bounds, uniformity: Uniformity
) -> _Mask | None:
    if not enclosing(op, tile.ParallelOp):
        return None
    if (outcomes := _outcomes(op, loop, bounds, uniformity)) is None:
        return None
    (holds, fails), index = outcomes, loop.induction_variable
    early, late = (holds, fails) if holds.factor < 0 else (fails, holds)

    def is_reached(mask: _Mask) -> bool:
        return bounds.maximum(bounds.form(index) * mask.factor + mask.rest) >= 0

    # A loop that may run above zero is unlikely to start below it, whatever its bounds allow.
    counts_up = bounds.maximum(bounds.form(index)) >= 0
    if is_reached(early) and not (counts_up and bounds.maximum(early.rest) < 0):
        return early
    return late if is_reached(late) else None


def _limits(op: arith.CmpIOp, loop: scf.ForOp, bounds: Bounds) -> list[tuple[ir.Value, int]] | None:
    """What to check before the loop for a mask not to wrap, or None if that is not enough."""
    index, limits = loop.induction_variable, []
    for side in map(bounds.form, op.operands):
        outer, inner = side.split(lambda v: v == index or not is_defined_in(v, loop))
        if max(-bounds.minimum(inner), bounds.maximum(inner)) > _ROOM // 4:
            return None
        for term, factor in outer.terms.items():
            limits += [
                (value, _ROOM // len(outer.terms) // abs(int(factor)))
                for value in ((loop.lowerBound, loop.upperBound) if term == index else (term,))
            ]
    margin = bounds.form(op.lhs) - bounds.form(op.rhs)
    fixed = margin.split(lambda value: value == index)[1]
    if all(bounds.fits(bounds.form(side), 32) for side in op.operands) and bounds.fits(fixed, 31):
        return []
    ends = ((value, most, bounds.exact(value)) for value, most in limits)
    return [(v, most) for v, most, f in ends if max(-bounds.minimum(f), bounds.maximum(f)) > most]


def _is_near_zero(value: ir.Value, most: int) -> ir.Value:
    shifted = arith.addi(value, constant(most))
    return arith.cmpi(arith.CmpIPredicate.ule, shifted, constant(2 * most))


def _can_bound(value: ir.Value, loop: scf.ForOp, uniformity: Uniformity) -> bool:
    """Whether it is of the loop's type, and the same in all threads that run it, in any role."""
    if value.type != loop.step.type or uniformity.varies(value, threads_of(loop)):
        return False
    return not moved_ops(loop) or can_repeat(backward_slice([value]), kernel_of(loop))


def _split(loop: scf.ForOp, masks: list[_Mask]) -> None:
    first, last, scalar = loop.lowerBound, loop.upperBound, loop.step.type
    with before(loop):
        starts, ends = [], []
        for mask in masks:
            edge = arith.floordivsi(build(mask.rest, scalar), constant(abs(mask.factor)))
            if mask.factor > 0:
                starts.append(arith.subi(constant(0), edge))
            else:
                ends.append(arith.addi(edge, constant(1)))
        if checks := [_is_near_zero(*limit) for mask in masks for limit in mask.limits]:
            is_safe = reduce(arith.andi, checks)
            unsafe = (last, first) if ends else (first, last)
            (ends or starts).append(arith.select(is_safe, *unsafe))
        start = (
            arith.maxsi(first, arith.minsi(last, reduce(arith.maxsi, starts))) if starts else first
        )
        end = arith.maxsi(start, reduce(arith.minsi, ends, last)) if ends else last
        values = list(loop.initArgs)
        if starts:
            values = _copy(loop, first, start, values)
        # The last stretch is cloned while the comparisons are intact, and moves behind the middle.
        masked = clone(loop, {}) if ends else None
    for mask in masks:
        with before(mask.comparison):
            replace(mask.comparison, [constant(mask.truth, mask.comparison.result.type)])
    for number, value in enumerate([start, end, loop.step, *values]):
        loop.operands[number] = value
    if masked is not None:
        masked.move_after(loop)
        for old, new in zip(loop.results, masked.results, strict=True):
            old.replace_all_uses_with(new)
        for number, value in enumerate([end, last, loop.step, *loop.results]):
            masked.operands[number] = value


def _copy(
    loop: scf.ForOp, first: ir.Value, last: ir.Value, start: list[ir.Value]
) -> list[ir.Value]:
    new = loop_like(loop, first, last, start)
    with ir.InsertionPoint(new.body):
        values = dict(zip(body(loop).arguments, new.body.arguments, strict=True))
        scf.YieldOp(clone_body(body(loop), values))
    return list(new.results)
