"""Gives 64 bits to the indices of tensors that 32 bits cannot count."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from enum import Enum, auto

from mlir import ir
from mlir.dialects import arith, nvvm, scf

from tilewright_ir import tile
from tilewright_ir.attributes import EXACT, LARGE, WIDE
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import integer, sizes_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import root_of
from ...analysis.contents import scalars_in
from ...analysis.effects import ELEMENT_OPS
from ...analysis.structure import (
    Carry,
    Op,
    argument_attribute,
    body,
    carries,
    definer,
    identity,
    origin,
    walk,
)
from ...base import Pass, run_steps
from ...edit import before, replace
from ...limits import NARROW_ELEMENTS
from ...records import entity

_WRAPPING = (arith.AddIOp, arith.SubIOp, arith.MulIOp, arith.ShLIOp)
_REMAINDERS = (tile.FloorModOp, arith.RemSIOp)
_DIVISIONS = (arith.FloorDivSIOp, arith.DivSIOp)
_QUOTIENTS = (*_DIVISIONS, arith.ShRSIOp)
_SPLITTING = (*_REMAINDERS, *_QUOTIENTS, arith.AndIOp)
"""These take a flat index apart."""
_OTHERS = (arith.CeilDivSIOp, arith.MinSIOp, arith.MaxSIOp, arith.OrIOp, arith.XOrIOp)
_INDEXING = (*ELEMENT_OPS, tile.SliceOp, tile.AddressOp)


class WidenIndices(Pass):
    """Computes in 64 bits the indices of `tile.wide` tensors that may wrap in 32.

    Those are the sums and products that index a long dimension, and those that a division splits
    into the indices of shorter ones, also by way of buffers and shuffles. Where only a remainder is
    taken, as of a hash, they are those of block indices, thread indices, loop indices and scalar
    arguments. In a `tile.wide` kernel, these do not wrap in any index. Along a `tile.large`
    dimension of any other tensor, the dividends of quotients do not wrap.

    A `tile.wide` size, what may wrap of the arithmetic on a `tile.exact` argument, and whatever is
    computed from a widened value get 64 bits too. Other arithmetic wraps. It needs variables as SSA
    values, and must come before `canonicalize`, which folds the casts that keep unsigned arithmetic
    narrow.

    Before:

        !long = !tile.global<?xi32>
        tile.kernel @k(%y: !long {tile.wide = array<i64: 0>}, %step: i32) threads(1) grid(?) {
          %b = tile.block_id 0
          %at = arith.muli %b, %step : i32
          tile.store %b, %y[%at] : !long
        }

    After:

        %at = arith.muli %wide_b, %wide_step : i64
        tile.store %b, %y[%at : i64]
    """

    name = "tile-widen-indices"

    def run(self, module: ir.Module) -> None:
        if _wide_kernels(module):
            run_steps(module, ["cse"])
        for kernel in _wide_kernels(module):
            with kernel.location:
                _Widening(kernel).apply()


def _wide_kernels(module: ir.Module) -> list[tile.KernelOp]:
    kernels = (op for op in module.body.operations if isinstance(op, tile.KernelOp))
    return [kernel for kernel in kernels if any(map(_is_marked, body(kernel).arguments))]


def _is_marked(argument: ir.Value) -> bool:
    return _is_wide(argument) or _is_exact(argument) or bool(_large_dims(argument))


def _large_dims(buffer: ir.Value) -> list[int]:
    return list(argument_attribute(buffer, LARGE) or ()) if space_of(buffer) else []


def _is_wide(argument: ir.Value) -> bool:
    return argument_attribute(argument, WIDE) is not None


def _is_exact(argument: ir.Value) -> bool:
    return argument_attribute(argument, EXACT) is not None


class _Need(Enum):
    """Which arithmetic behind a value must not wrap."""

    DIVIDED = auto()
    """Only what a quotient is then taken of."""
    SPLIT = auto()
    """Only what a division then splits."""
    COUNTED = auto()
    """That on indices, sizes and scalar arguments."""
    ALL = auto()


_BEFORE_DIVISION = (_Need.DIVIDED, _Need.SPLIT)


@entity
class _Link:
    """Operands and results of an op that have one width."""

    op: Op
    carry: Carry


def _links(op: Op, bounds: Bounds) -> Iterator[_Link]:
    def link(count: int, *targets: ir.Value) -> _Link:
        return _Link(op, Carry(tuple((op, number) for number in range(count)), targets))

    yield from (_Link(op, carry) for carry in carries(op))
    if isinstance(op, _WRAPPING + _SPLITTING + _OTHERS):
        yield link(2, op.result)
    elif isinstance(op, scf.ForOp):
        yield link(3, op.induction_variable)
    elif isinstance(op, arith.CmpIOp) and arith.CmpIPredicate(op.predicate.value).name[0] != "u":
        yield link(2)
    elif isinstance(op, arith.ExtSIOp) or _is_lossless(op, bounds):
        yield link(1, op.result)
    elif isinstance(op, arith.SIToFPOp):
        yield link(1)
    elif isinstance(op, nvvm.ShflOp):
        yield _Link(op, Carry(((op, 1),), (op.result,)))


def _is_lossless(op: Op, bounds: Bounds) -> bool:
    """Whether it narrows a number that fits while sizes do, such as a count of trips."""
    if not isinstance(op, arith.TruncIOp) or not _is_narrow(op.result):
        return False
    is_cast = isinstance(definer(op.operands[0]), arith.ExtSIOp)
    return not is_cast and bounds.fits(bounds.form(op.operands[0]), 32)


def _is_narrow(value: ir.Value) -> bool:
    return bool(value.type == integer(32))


class _Widening:
    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel, self._bounds = kernel, Bounds()
        self._makers: dict[ir.Value, _Link] = {}
        self._takers: dict[ir.Value, list[_Link]] = defaultdict(list)
        for link in (link for op in walk(kernel) for link in _links(op, self._bounds)):
            if link.carry.source_values[0].type in (integer(32), integer(64)):
                self._makers.update(dict.fromkeys(link.carry.targets, link))
                for value in link.carry.source_values:
                    self._takers[value].append(link)
        self._counts = self._computed_from(_is_counter)
        self._needs: set[tuple[ir.Value, _Need]] = set()
        self._wide: dict[ir.Value, None] = {}
        self._widened: dict[_Link, None] = {}
        self._long_indices: list[tuple[Op, int]] = []

    def apply(self) -> None:
        for argument in body(self._kernel).arguments:
            if _is_wide(argument) and not space_of(argument):
                self._settle([], [argument])
        exact = self._computed_from(_is_exact, into_loops=False)
        for op in walk(self._kernel):
            if isinstance(op, _WRAPPING) and op.result in exact and self._may_wrap(op):
                self._settle([(op.result, _Need.COUNTED)], [])
            elif isinstance(op, arith.CmpIOp) and not exact.isdisjoint(op.operands):
                self._settle([(x, _Need.COUNTED) for x in op.operands if x not in exact], [])
            elif isinstance(op, tile.ReinterpretOp) and _is_wide(root_of(op.source)):
                self._settle([(size, _Need.ALL) for size in op.sizes], [])
            elif isinstance(op, _INDEXING) and _is_wide(root_of(_buffer_of(op))):
                self._index(op)
            elif isinstance(op, _INDEXING):
                large = _large_dims(_buffer_of(op))
                self._settle([(op.indices[dim], _Need.DIVIDED) for dim in large], [])
        if self._wide:
            remark(self._kernel, "grid", "indices have 64 bits, since a tensor is too large for 32")
        self._rewrite()

    def _computed_from(
        self, is_source: Callable[[ir.Value], bool], into_loops: bool = True
    ) -> set[ir.Value]:
        """With `into_loops`, a loop's index counts as computed from its bounds."""
        pending = list(filter(is_source, self._takers))
        found = set(pending)
        for value in pending:
            targets = {t for link in self._takers.get(value, ()) for t in link.carry.targets}
            targets = {t for t in targets - found if into_loops or not _is_loop_index(t)}
            pending += targets
            found |= targets
        return found

    def _index(self, op: Op) -> None:
        long, first = self._long_dims(_buffer_of(op)), _first_index(op)
        for dim, index in enumerate(list(op.indices)):
            self._settle([(index, _Need.ALL if dim in long else _Need.SPLIT)], [])
            if WIDE in self._kernel.attributes:
                self._settle([(index, _Need.COUNTED)], [])
            if dim in long:
                self._long_indices.append((op, first + dim))

    def _long_dims(self, buffer: ir.Value) -> list[int]:
        view = definer(buffer)
        if view is None:
            return list(argument_attribute(buffer, WIDE) or ())
        given = iter(view.operands[1:])
        most = (self._most(next(given)) if n is None else n for n in sizes_of(buffer))
        return [dim for dim, size in enumerate(most) if size > NARROW_ELEMENTS]

    def _most(self, size: ir.Value) -> float:
        return math.inf if size in self._wide else self._bounds.maximum(self._bounds.exact(size))

    def _settle(self, needs: list[tuple[ir.Value, _Need]], wide: list[ir.Value]) -> None:
        """Follows needs back to the ops that may wrap, and wide values on to their users."""

        def widen(link: _Link) -> None:
            self._widened[link] = None
            needs.extend((value, _Need.COUNTED) for value in link.carry.source_values)
            if not isinstance(link.op, _REMAINDERS) or link.op.operands[1] in self._wide:
                wide.extend(link.carry.targets)

        while needs or wide:
            if wide:
                if (value := wide.pop()) not in self._wide:
                    self._wide[value] = None
                    for link in self._takers.get(value, ()):
                        widen(link)
                continue
            value, need = needs.pop()
            if (value, need) in self._needs:
                continue
            self._needs.add((value, need))
            if isinstance(load := definer(value), tile.LoadOp | tile.AtomicOp):
                needs += ((stored, need) for stored in scalars_in(load.buffer))
            if value not in self._makers:
                continue
            link = self._makers[value]
            if self._must_not_wrap(link.op, need) and self._may_wrap(link.op):
                widen(link)
            needs += self._needs_of(link, need)

    def _needs_of(self, link: _Link, need: _Need) -> list[tuple[ir.Value, _Need]]:
        """What follows for the operands from a need for the results."""
        sources = link.carry.source_values
        if not isinstance(link.op, _SPLITTING):
            return [(source, need) for source in sources]
        whole, divisor = sources
        if need is _Need.COUNTED:
            return [(whole, need), (divisor, need)]
        own = [(divisor, _Need.COUNTED if need is _Need.ALL else need)]
        if isinstance(link.op, _QUOTIENTS) or divisor in self._wide:
            return [(whole, _Need.ALL), *own]
        if need is _Need.DIVIDED:
            return []
        if isinstance(definer(whole), _DIVISIONS):
            own.append((whole, _Need.SPLIT))
        return [(whole, _Need.COUNTED), *own]

    def _must_not_wrap(self, op: Op, need: _Need) -> bool:
        if not isinstance(op, _WRAPPING) or not _is_narrow(op.result) or need in _BEFORE_DIVISION:
            return False
        advances = isinstance(op, arith.AddIOp | arith.SubIOp) and any(
            isinstance(origin(value), scf.ForOp | scf.WhileOp) for value in op.operands
        )
        return need is _Need.ALL or op.result in self._counts or advances

    def _may_wrap(self, op: Op) -> bool:
        bounds = self._bounds
        left, right = map(bounds.exact, op.operands)
        if isinstance(op, arith.AddIOp | arith.SubIOp):
            return not bounds.fits(left + right * (1 if isinstance(op, arith.AddIOp) else -1), 32)
        factors = bounds.minimum(right), bounds.maximum(right)
        if isinstance(op, arith.ShLIOp):
            factors = 1, 1 << min(max(factors[1], 0), 32)
        return not all(bounds.fits(left * factor, 32) for factor in factors)

    def _rewrite(self) -> None:
        links = [link for link in self._widened if not isinstance(link.op, arith.ExtSIOp)]
        targets = (value for link in links for value in link.carry.targets)
        retyped = [value for value in dict.fromkeys([*self._wide, *targets]) if _is_narrow(value)]
        places = [place for link in links for place in link.carry.sources] + self._long_indices
        taken = {(identity(op), number) for op, number in places}
        uses = [(use.owner, use.operand_number) for value in retyped for use in value.uses]
        for value in retyped:
            value.set_type(integer(64))
        for op, number in places:
            if _is_narrow(op.operands[number]):
                with before(op):
                    op.operands[number] = arith.extsi(integer(64), op.operands[number])
        for op, number in uses:
            if isinstance(op, arith.ExtSIOp):
                replace(op, [op.operands[0]])
            elif (identity(op), number) not in taken and not _takes_any_width(op, number):
                with before(op):
                    op.operands[number] = arith.trunci(integer(32), op.operands[number])
        for link in links:
            if isinstance(link.op, arith.TruncIOp):
                replace(link.op, [link.op.operands[0]])
            elif isinstance(link.op, nvvm.ShflOp):
                _shuffle_halves(link.op)


def _shuffle_halves(shuffle: nvvm.ShflOp) -> None:
    narrow, wide = integer(32), integer(64)

    def moved(value: ir.Value) -> ir.Value:
        word, half = arith.trunci(narrow, value), shuffle.clone()
        half.operands[1] = word
        half.result.set_type(narrow)
        return arith.extui(wide, half.result)

    with before(shuffle):
        value, bits = shuffle.operands[1], constant(32, wide)
        high = arith.shli(moved(arith.shrui(value, bits)), bits)
        replace(shuffle, [arith.ori(high, moved(value))])


def _is_counter(value: ir.Value) -> bool:
    source = origin(value)
    if isinstance(source, arith.TruncIOp):  # A loop whose trips are counted in 64 bits.
        value, source = source.operands[0], origin(source.operands[0])
    kinds = (tile.BlockIdOp, tile.ThreadIdOp, tile.ParallelOp, tile.KernelOp)
    return isinstance(source, kinds) or _is_loop_index(value)


def _is_loop_index(value: ir.Value) -> bool:
    return isinstance(loop := origin(value), scf.ForOp) and bool(value == loop.induction_variable)


def _buffer_of(op: Op) -> ir.Value:
    return op.source if isinstance(op, tile.SliceOp) else op.buffer


def _first_index(op: Op) -> int:
    return list(op.operands).index(_buffer_of(op)) + 1


def _takes_any_width(op: Op, number: int) -> bool:
    if not isinstance(op, _INDEXING) or space_of(_buffer_of(op)) != "global":
        return isinstance(op, tile.ReinterpretOp)
    return 0 <= number - _first_index(op) < len(op.indices)
