"""Moves the accumulators of tcgen05 products from tile values to tensor memory."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.tensor_layout import COLUMNS
from tilewright_ir.types import integer, is_tile

from ...analysis.accumulators import Web, fits_one_buffer, webs_of
from ...analysis.buffers import root_of
from ...analysis.structure import (
    Op,
    block_of,
    following,
    identity,
    origin,
    statement_in,
    threads_of,
    walk,
)
from ...analysis.tcgen05 import is_tcgen05
from ...analysis.tensor_memory import (
    Claim,
    Lifetime,
    Timeline,
    pack_columns,
    tensor_allocs,
    tensor_layout,
    touches,
)
from ...analysis.unset import unset_name
from ...base import KernelPass
from ...edit import before, scratch_like

_FLAGS = ("transpose_a", "transpose_b", "unsigned_a", "unsigned_b", "pair")


class UseTensorMemory(KernelPass):
    """Turns each `tile.gemm` via tcgen05 into a blocking `tile.tensor_mma`.

    It needs layouts. An accumulator stays in its buffer from product to product, also through
    loops and branches, and is read just before something else needs it. Where the tile was carried,
    a flag now says whether the buffer holds anything, so zeros are written only if an MMA warp
    could not compute that flag. An A in registers gets a buffer too. If all that needs too many
    columns, some are read at once.

    Before, on sm_100a:

        !s = !tile.shared<64x64xf16>
        tile.kernel @k(%out: !tile.global<64x64xf32>) threads(128) grid(1) {
          %a = tile.alloc "a" : !s
          %d = tile.gemm %a, %a via "tcgen05" : !s, !s -> tensor<64x64xf32>
          tile.write %d to %out : tensor<64x64xf32>, !tile.global<64x64xf32>
        }

    After:

        tile.tensor_mma %a, %a into %accumulator if %false {blocking}
        %d = tile.read %accumulator
        tile.write %d to %out
    """

    name = "tile-use-tensor-memory"

    def apply(self, kernel: tile.KernelOp) -> None:
        gemms = [op for op in walk(kernel, tile.GemmOp) if is_tcgen05(op)]
        if not gemms:
            return
        timeline = Timeline(kernel)
        webs = _fitting(kernel, _merged(webs_of(gemms), timeline), timeline)
        # Everything is planned on the IR as it is, and the gemms go last, as plans refer to them.
        rewrites = [_Rewrite(web) for web in webs]
        for step in (_Rewrite.read, _Rewrite.issue):
            for rewrite in rewrites:
                step(rewrite)
        for gemm in reversed(gemms):
            gemm.erase()
        for rewrite in rewrites:
            _shorten_lifetime(origin(rewrite.buffer))


def _lifetime(web: Web, timeline: Timeline) -> Lifetime:
    return timeline.lifetime(web.statements, threads_of(web.gemms[0]))


def _merged(webs: list[Web], timeline: Timeline) -> list[Web]:
    """Products with one B, as peeling makes them, share a buffer even if one is inside another."""
    merged: list[Web] = []
    for web in webs:
        for number, other in enumerate(merged):
            ours, theirs = web.gemms[0], other.gemms[0]
            if root_of(ours.b) != root_of(theirs.b) or ours.result.type != theirs.result.type:
                continue
            both = Web(other.values + web.values)
            if _lifetime(web, timeline).meets(_lifetime(other, timeline)) and fits_one_buffer(both):
                merged[number] = both
                break
        else:
            merged.append(web)
    return merged


def _fitting(kernel: tile.KernelOp, webs: list[Web], timeline: Timeline) -> list[Web]:
    """Gives up as many webs as it must, and last of all those that loops carry."""
    for web in sorted(webs, key=lambda web: bool(web.carriers)):
        if (needed := _columns(kernel, webs, timeline)) <= COLUMNS:
            break
        text = f"the result goes to registers at once, as keeping it would take {needed} columns"
        remark(web.gemms[0], "memory", text, taken=False, help="use narrower tiles", cost=0.2)
        webs = [other for other in webs if other is not web]
        webs += [Web((gemm.result,), eager=True) for gemm in web.gemms]
    return webs


def _columns(kernel: tile.KernelOp, webs: list[Web], timeline: Timeline) -> int:
    claims = [(op.result, Lifetime()) for op in tensor_allocs(kernel)]
    for web in webs:
        claims.append((web.gemms[0].result, _lifetime(web, timeline)))
        operands = (gemm for gemm in web.gemms if is_tile(gemm.a))
        claims += [(op.a, timeline.lifetime([op], threads_of(op))) for op in operands]
    return pack_columns(Claim(None, tensor_layout(v).columns, life) for v, life in claims)[1]


def _shorten_lifetime(alloc: Op) -> None:
    """It stays outside the loops that carry its contents."""
    using = {identity(statement_in(block_of(alloc), op)) for op in touches(alloc.result)}
    alloc.move_before(next(op for op in following(alloc) if identity(op) in using))


def _truth(value: bool) -> ir.Value:
    return constant(value, integer(1))


class _Rewrite:
    def __init__(self, web: Web) -> None:
        self._web, self._type = web, web.gemms[0].result.type
        self._sure = {value for value in web.values if web.surely_holds(value)}
        self._reads = [(v, op, web.plain_uses(v)) for v, op in web.read_points.items()]
        self._first = web.statements[0]

    def _holds(self, value: ir.Value) -> ir.Value:
        """Emits whether the buffer has the elements of `value`, and first writes a foreign one."""
        if value in self._web:
            return _truth(True) if value in self._sure else value
        is_held = self._web.surely_holds(value)
        if is_held and unset_name(value) is None:
            tile.write(value, self.buffer)
        return _truth(is_held)

    def _name(self) -> str:
        """That of a fragment which starts unset, for the simulator's report."""
        web = self._web
        starts = [value for _, channel in web.carriers for value in channel.source_values]
        starts += [gemm.acc for gemm in web.gemms if gemm.acc is not None]
        return next(filter(None, map(unset_name, starts)), "accumulator")

    def read(self) -> None:
        web = self._web
        with before(self._first), web.gemms[0].location:
            self.buffer = scratch_like(web.gemms[0].result, self._name(), "tmem")
        for _, channel in web.carriers:
            for value in channel.targets:
                value.set_type(integer(1))
        for value, point, uses in self._reads:
            with before(point):
                held = self._in_registers(value)
            for user, number in uses:
                user.operands[number] = held

    def _in_registers(self, value: ir.Value) -> ir.Value:
        if value in self._sure:
            return tile.read(self._type, self.buffer)
        choice = scf.IfOp(value, [self._type], has_else=True)
        with ir.InsertionPoint(choice.then_block):
            scf.YieldOp([tile.read(self._type, self.buffer)])
        with ir.InsertionPoint(choice.else_block):
            scf.YieldOp([tile.splat(self._type, constant(0, self._type.element_type))])
        return choice.result

    def issue(self) -> None:
        for _, channel in self._web.carriers:
            for op, number in channel.sources:
                with before(op):
                    op.operands[number] = self._holds(op.operands[number])
        for gemm in self._web.gemms:
            with before(gemm):
                self._multiply(gemm)
        if self._web.carriers:
            remark(self._web.gemms[0], "memory", "the accumulator stays in tensor memory")

    def _multiply(self, gemm: Op) -> None:
        keep, a = _truth(False) if gemm.acc is None else self._holds(gemm.acc), gemm.a
        if gemm.keep is not None:
            keep = arith.andi(keep, gemm.keep)
        if is_tile(a):
            a = scratch_like(gemm.a, "operand", "tmem")
            tile.write(gemm.a, a)
        flags = {name: name in gemm.attributes for name in _FLAGS}
        mma = tile.TensorMmaOp(a, gemm.b, self.buffer, keep, [], blocking=True, **flags)
        if ROLE in gemm.attributes:
            mma.attributes[ROLE] = gemm.attributes[ROLE]
