"""Finds the short serial loops whose accesses can be merged."""

from __future__ import annotations

import itertools
import math

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS, VECTORIZED
from tilewright_ir.types import is_tile, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import contiguous_dim, is_at_address, window_of
from ...analysis.code_size import MAX_VECTOR_TRIPS, body_size, is_marked
from ...analysis.effects import ELEMENT_OPS, Access, accesses_by_root, is_effect_free, own_effects
from ...analysis.structure import Op, body, int_of, is_defined_in, trip_count, users, walk
from ...base import KernelPass
from ...edit import set_attribute

_MAX_INSTRUCTIONS = 512
"""For a loop that nothing else would unroll."""


class VectorizeLoops(KernelPass):
    """Marks a short loop whose trips are independent, and walk over neighbouring elements.

    It runs once barriers are in place, since only one thread's trips are compared.

    Before:

        tile.kernel @k(%y: !tile.global<4xi32>) threads(1) grid(1) {
          %c0 = arith.constant 0 : i32
          %c1 = arith.constant 1 : i32
          %c4 = arith.constant 4 : i32
          scf.for %k = %c0 to %c4 step %c1 : i32 { tile.store %k, %y[%k] : !tile.global<4xi32> }
        }

    After:

        } {tile.vectorized}
    """

    name = "tile-vectorize-loops"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds, may_alias = Bounds(), MAY_ALIAS in kernel.attributes
        for loop in walk(kernel, scf.ForOp):
            if VECTORIZED in loop.attributes or not _is_short_and_plain(loop):
                continue
            found = list(accesses_by_root(loop).values())
            if may_alias:
                tensors = [a for each in found for a in each if space_of(a.buffer) == "global"]
                found.append(tensors)
            strides = _Strides(loop, bounds)
            if any(_is_contiguous(access, strides) for each in found for access in each) and all(
                _keeps_trips_apart(each, strides) for each in found
            ):
                set_attribute(loop, VECTORIZED)


def _is_short_and_plain(loop: scf.ForOp) -> bool:
    trips = trip_count(loop) or 0
    if loop.results or not 1 < trips <= MAX_VECTOR_TRIPS:
        return False
    if not all(_is_plain(op) for each in body(loop).operations for op in walk(each)):
        return False
    return is_marked(loop) or trips * body_size(loop).instructions <= _MAX_INSTRUCTIONS


def _is_plain(op: Op) -> bool:
    if isinstance(op, ELEMENT_OPS):
        is_seen = isinstance(op, tile.AtomicOp) and (own_effects(op) or users(op.result))
        return not is_seen and not is_at_address(window_of(op.buffer).base)
    computes = not op.regions and is_effect_free(op)
    return (computes or isinstance(op, scf.IfOp)) and not any(map(is_tile, op.results))


class _Strides:
    """How integers change from one trip of a loop to the next."""

    def __init__(self, loop: scf.ForOp, bounds: Bounds) -> None:
        self._loop, self._bounds = loop, bounds
        self._known: dict[ir.Value, int | None] = {loop.induction_variable: int_of(loop.step)}
        for op in walk(loop)[1:]:
            self._known.update((value, self._of_result(op, value)) for value in op.results)

    def of(self, value: ir.Value) -> int | None:
        """None if it is no constant."""
        return self._known.get(value, None if is_defined_in(value, self._loop) else 0)

    def never_meet(self, first: ir.Value, second: ir.Value) -> bool:
        """Whether two indices differ, whichever trip each is taken in."""
        gap, stride = self._bounds.form(first) - self._bounds.form(second), self.of(first)
        if gap.terms or stride is None or stride != self.of(second):
            return False
        return abs(gap.const) > abs(stride) * ((trip_count(self._loop) or 0) - 1)

    def _of_result(self, op: Op, value: ir.Value) -> int | None:
        if not op.regions and all(self.of(operand) == 0 for operand in op.operands):
            return 0
        if not isinstance(value.type, ir.IntegerType):
            return None
        if isinstance(op, arith.FloorDivSIOp | tile.FloorModOp) and self._stays_in_row(op):
            return 0 if isinstance(op, arith.FloorDivSIOp) else self.of(op.operands[0])
        terms = self._bounds.form(value).terms
        strides = [self.of(term) for term in terms]
        if None in strides:
            return None
        return sum((each or 0) * by for each, by in zip(strides, terms.values(), strict=True))

    def _stays_in_row(self, division: Op) -> bool:
        """Whether its quotient is the same in all trips."""
        counter, by = self._loop.induction_variable, int_of(division.operands[1]) or 0
        moving, rest = self._bounds.form(division.operands[0]).split(lambda v: self.of(v) != 0)
        if by < 1 or list(moving.terms) != [counter]:
            return False
        grain = math.gcd(by, rest.sum.divisor)
        low, high = (rest.const + end for end in (moving.low, moving.high))
        return low // grain == high // grain


def _is_contiguous(access: Access, strides: _Strides) -> bool:
    if space_of(access.buffer) == "local" or not len(access.op.indices):
        return False
    return strides.of(access.op.indices[contiguous_dim(access.buffer)]) == 1


def _keeps_trips_apart(found: list[Access], strides: _Strides) -> bool:
    """Whether they only read, or each names an element that no other trip names."""
    if not any(access.writes for access in found):
        return True
    if len({access.buffer for access in found}) > 1 or strides.of(found[0].buffer) != 0:
        return False
    places = list(dict.fromkeys(tuple(access.op.indices) for access in found))
    return all(any(map(strides.of, place)) for place in places) and all(
        any(map(strides.never_meet, *pair)) for pair in itertools.combinations(places, 2)
    )
