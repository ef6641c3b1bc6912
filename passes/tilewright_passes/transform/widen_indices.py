"""Gives 64 bits to the indices of tensors that 32 bits cannot count."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import integer, sizes_of, space_of

from ..analysis.affine import Bounds
from ..analysis.buffers import root_of
from ..analysis.effects import ELEMENT_OPS
from ..analysis.structure import (
    Channel,
    Op,
    argument_attribute,
    body,
    channels,
    definer,
    identity,
    int_of,
    origin,
    walk,
)
from ..base import Pass, run_steps
from ..edit import before, replace
from ..limits import NARROW_ELEMENTS, WIDE

_WRAPPING = (arith.AddIOp, arith.SubIOp, arith.MulIOp, arith.ShLIOp)
_REMAINDERS = (tile.FloorModOp, arith.RemSIOp)
_SPLITTING = (*_REMAINDERS, arith.FloorDivSIOp, arith.DivSIOp, arith.ShRSIOp, arith.AndIOp)
"""These take a flat index apart."""
_OTHERS = (arith.CeilDivSIOp, arith.MinSIOp, arith.MaxSIOp, arith.OrIOp, arith.XOrIOp)
_INDEXING = (*ELEMENT_OPS, tile.SliceOp, tile.AddressOp)


@dataclass(frozen=True)
class WidenIndices(Pass):
    """Computes in 64 bits the indices of `tile.wide` tensors that may wrap in 32.

    Those are the sums and products that index a long dimension, and those of block indices, thread
    indices, loop indices and scalar arguments that a division splits into the indices of shorter
    ones. A `tile.wide` size, the tensor's number of elements, and whatever is computed from a
    widened value get 64 bits too. Other arithmetic wraps. It needs variables as SSA values, and
    must come before `canonicalize`, which folds the casts that keep unsigned arithmetic narrow.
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
    return [kernel for kernel in kernels if any(map(_is_wide, body(kernel).arguments))]


def _is_wide(argument: ir.Value) -> bool:
    return argument_attribute(argument, WIDE) is not None


class _Need(IntEnum):
    """Which arithmetic behind a value must not wrap."""

    SPLIT = 1
    """Only what a division then splits."""
    COUNTED = 2
    """That on indices, sizes and scalar arguments."""
    ALL = 3


@dataclass(frozen=True, eq=False)
class _Link:
    """Operands and results of an op that have one width."""

    op: Op
    channel: Channel


def _links(op: Op, bounds: Bounds) -> Iterator[_Link]:
    def link(count: int, *targets: ir.Value) -> _Link:
        return _Link(op, Channel(tuple((op, number) for number in range(count)), targets))

    yield from (_Link(op, channel) for channel in channels(op))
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
            if link.channel.source_values[0].type in (integer(32), integer(64)):
                self._makers.update(dict.fromkeys(link.channel.targets, link))
                for value in link.channel.source_values:
                    self._takers[value].append(link)
        self._counts = self._counted_values()
        self._needs: dict[ir.Value, int] = {}
        self._wide: dict[ir.Value, None] = {}
        self._widened: dict[_Link, None] = {}
        self._long_indices: list[tuple[Op, int]] = []

    def apply(self) -> None:
        for argument in body(self._kernel).arguments:
            if _is_wide(argument) and not space_of(argument):
                self._settle([], [argument])
        for op in walk(self._kernel):
            if isinstance(op, arith.MulIOp) and self._counts_elements(op.result):
                self._settle([(op.result, _Need.ALL)], [])
            elif isinstance(op, tile.ReinterpretOp) and _is_wide(root_of(op.source)):
                self._settle([(size, _Need.ALL) for size in op.sizes], [])
            elif isinstance(op, _INDEXING) and _is_wide(root_of(_buffer_of(op))):
                self._index(op)
        if self._wide:
            remark(self._kernel, "grid", "indices have 64 bits, since a tensor is too large for 32")
        self._rewrite()

    def _counted_values(self) -> set[ir.Value]:
        """Those computed from an index, a size or a scalar argument."""
        pending = [value for value in self._takers if _is_counter(value)]
        found = set(pending)
        for value in pending:
            targets = {t for link in self._takers.get(value, ()) for t in link.channel.targets}
            pending += targets - found
            found |= targets
        return found

    def _counts_elements(self, value: ir.Value) -> bool:
        """Whether it multiplies dimensions of a wide tensor."""
        arguments = list(body(self._kernel).arguments)
        pending, sizes, factor = [value], Counter[int](), 1
        for count, part in enumerate(pending):
            if count > 4 * len(arguments):
                return False
            if isinstance(op := definer(part), arith.MulIOp):
                pending += op.operands
            elif part in arguments:
                sizes[part.arg_number] += 1
            elif number := int_of(part):
                factor *= number
            else:
                return False
        return any(
            sizes <= Counter(argument_attribute(tensor, "tile.sizes") or ())
            and math.prod(filter(None, sizes_of(tensor))) % factor == 0
            for tensor in arguments
            if space_of(tensor) and _is_wide(tensor)
        )

    def _index(self, op: Op) -> None:
        long, first = self._long_dims(_buffer_of(op)), _first_index(op)
        for dim, index in enumerate(list(op.indices)):
            self._settle([(index, _Need.ALL if dim in long else _Need.SPLIT)], [])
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
            needs.extend((value, _Need.COUNTED) for value in link.channel.source_values)
            if not isinstance(link.op, _REMAINDERS) or link.op.operands[1] in self._wide:
                wide.extend(link.channel.targets)

        while needs or wide:
            if wide:
                if (value := wide.pop()) not in self._wide:
                    self._wide[value] = None
                    for link in self._takers.get(value, ()):
                        widen(link)
                continue
            value, need = needs.pop()
            if self._needs.get(value, 0) >= need or value not in self._makers:
                continue
            self._needs[value], link = need, self._makers[value]
            if self._must_not_wrap(link.op, need) and self._may_wrap(link.op):
                widen(link)
            needs += _needs_of(link, need)

    def _must_not_wrap(self, op: Op, need: _Need) -> bool:
        if not isinstance(op, _WRAPPING) or not _is_narrow(op.result) or need is _Need.SPLIT:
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
        targets = (value for link in links for value in link.channel.targets)
        retyped = [value for value in dict.fromkeys([*self._wide, *targets]) if _is_narrow(value)]
        places = [place for link in links for place in link.channel.sources] + self._long_indices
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


def _needs_of(link: _Link, need: _Need) -> list[tuple[ir.Value, _Need]]:
    """What follows for the operands from a need for the results."""
    sources = link.channel.source_values
    if not isinstance(link.op, _SPLITTING):
        return [(source, need) for source in sources]
    return [(sources[0], _Need.COUNTED), (sources[1], min(need, _Need.COUNTED))]


def _is_counter(value: ir.Value) -> bool:
    source = origin(value)
    if isinstance(source, arith.TruncIOp):  # A loop whose trips are counted in 64 bits.
        value, source = source.operands[0], origin(source.operands[0])
    if isinstance(source, scf.ForOp):
        return bool(value == source.induction_variable)
    return isinstance(source, tile.BlockIdOp | tile.ThreadIdOp | tile.ParallelOp | tile.KernelOp)


def _buffer_of(op: Op) -> ir.Value:
    return op.source if isinstance(op, tile.SliceOp) else op.buffer


def _first_index(op: Op) -> int:
    return list(op.operands).index(_buffer_of(op)) + 1


def _takes_any_width(op: Op, number: int) -> bool:
    if not isinstance(op, _INDEXING) or space_of(_buffer_of(op)) != "global":
        return isinstance(op, tile.ReinterpretOp)
    return 0 <= number - _first_index(op) < len(op.indices)
