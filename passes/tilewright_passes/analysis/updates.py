"""Updates of one element, such as `total[k] += x`, that may happen in any order."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import arith

from tilewright_ir import tile
from tilewright_ir.builders import constant

from ..records import record
from .collisions import Site
from .structure import Op, block_of, users


@record
class Combiner:
    op: type[ir.OpView]
    identity: float | str
    """A number, or which end of the signed integers it is."""
    atomic: str | None

    @property
    def rounds(self) -> bool:
        """Whether the order of its operations shows in the result."""
        return self.op in (arith.AddFOp, arith.MulFOp)

    def start(self, scalar: ir.Type) -> ir.Value:
        """Emits the identity."""
        if isinstance(self.identity, str):
            return constant((1 << scalar.width - 1) - (self.identity == "greatest"), scalar)
        return constant(self.identity, scalar)

    def __call__(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return self.op(left, right).result


_COMBINERS = {
    combiner.op: combiner
    for combiner in (
        Combiner(arith.AddFOp, -0.0, "add"),
        Combiner(arith.MulFOp, 1.0, None),
        Combiner(arith.MaxNumFOp, math.nan, "max"),
        Combiner(arith.MinNumFOp, math.nan, "min"),
        Combiner(arith.AddIOp, 0, "add"),
        Combiner(arith.MulIOp, 1, None),
        Combiner(arith.AndIOp, -1, "and"),
        Combiner(arith.OrIOp, 0, "or"),
        Combiner(arith.XOrIOp, 0, "xor"),
        Combiner(arith.MaxSIOp, "least", "max"),
        Combiner(arith.MinSIOp, "greatest", "min"),
        Combiner(arith.MaxUIOp, 0, "umax"),
        Combiner(arith.MinUIOp, -1, "umin"),
    )
}
EITHER = _COMBINERS[arith.OrIOp]
_SUBTRACTIONS = {arith.SubFOp: arith.AddFOp, arith.SubIOp: arith.AddIOp}
_WIDENINGS = (arith.ExtFOp, arith.ExtSIOp, arith.ExtUIOp)
_NARROWINGS = (arith.TruncFOp, arith.TruncIOp)
_ON_WHOLE_INTEGERS = (arith.MaxSIOp, arith.MinSIOp, arith.MaxUIOp, arith.MinUIOp)
"""Their order shows if the result is cut to its low bits."""


def combiner_of(op: Op) -> Combiner | None:
    return _COMBINERS.get(type(op))


@record
class Update:
    """`store` writes `new`, which combines other values into `old`, which `load` read.

    Both are of the type in which that is computed, which may be wider than the element.
    """

    load: tile.LoadOp
    old: ir.Value
    combiner: Combiner
    new: ir.Value
    store: tile.StoreOp


def commuting_updates(site: Site) -> list[Update] | None:
    """The updates that are all that the site does, if they are of one kind."""
    ops = site.ops
    pairs = [_update(load, store) for load, store in zip(ops[::2], ops[1::2], strict=False)]
    updates = [update for update in pairs if update is not None]
    kinds = {(update.combiner.op, update.old.type) for update in updates}
    return updates if 2 * len(updates) == len(ops) and len(kinds) == 1 else None


def _update(load: Op, store: Op) -> Update | None:
    if not (isinstance(load, tile.LoadOp) and isinstance(store, tile.StoreOp)):
        return None
    chain, values = [], [load.result]
    while len(found := users(values[-1])) == 1 and len(found[0].results) == 1:
        chain.append(found[0])
        values.append(found[0].results[0])
    if found != [store] or values[-1] != store.value or block_of(load) != block_of(store):
        return None
    is_widened = len(chain) > 2 and isinstance(chain[0], _WIDENINGS)
    if is_widened:
        if not isinstance(chain[-1], _NARROWINGS):
            return None
        chain, values = chain[1:-1], values[1:-1]
    kinds = {
        _SUBTRACTIONS.get(type(op), type(op)) if op.operands[0] == value else type(op)
        for op, value in zip(chain, values, strict=False)
    }
    if len(kinds) != 1 or (kind := kinds.pop()) not in _COMBINERS:
        return None
    if is_widened and kind in _ON_WHOLE_INTEGERS:
        return None
    return Update(load, values[0], _COMBINERS[kind], values[-1], store)
