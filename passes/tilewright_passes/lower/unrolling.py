"""How far LLVM is to unroll a loop. Unrolled, the loads of several trips wait together."""

from __future__ import annotations

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.types import is_tile

from ..analysis.code_size import body_size, is_marked
from ..analysis.effects import accesses, own_effects
from ..analysis.instructions import Effect
from ..analysis.structure import LOOPS, Op, attribute, trip_count, walk
from ..analysis.uniformity import WARP_OPS

_MAX_SMALL_BODY = 96
_MAX_SHORT = 2048
_MAX_PARTLY_UNROLLED = 1024
"""In instructions."""
_MAX_SHORT_TRIPS = 64
"""With more, `ptxas` may share what the trips compute with another loop, and hold it all."""
_MOST_COPIES, _FEW_COPIES = 16, 4


def copies_of(loop: Op) -> int | None:
    """How many copies of its body to make. None leaves that to LLVM."""
    trips, inner = trip_count(loop), walk(loop)[1:]
    if trips is not None and is_marked(loop):
        return trips
    size, is_staged = body_size(loop).instructions, attribute(loop, STAGES, 0) > 1
    holds_tiles = any(is_tile(value) for op in (loop, *inner) for value in op.results)
    # Tile ops are unrolled already, and a second copy of them costs registers and cache.
    is_large = holds_tiles and (size > _MAX_SMALL_BODY or not is_plain_work(inner))
    usual = 1 if is_large else None
    if not _waits_for_loads(loop, inner):
        return usual
    if trips is None:
        is_small = not holds_tiles and size * _FEW_COPIES <= _MAX_SMALL_BODY
        # LLVM gives a loop with a warp operation no remainder, and warns if it is asked to.
        can_split = not any(isinstance(op, WARP_OPS) for op in inner)
        return _FEW_COPIES if is_small and can_split and loads_tensors(loop) else usual
    most = _FEW_COPIES if is_staged else _MOST_COPIES
    if trips <= (2 * most if is_staged else _MAX_SHORT_TRIPS) and trips * size <= _MAX_SHORT:
        return trips
    return most if most < trips and most * size <= _MAX_PARTLY_UNROLLED else usual


def loads_tensors(loop: Op) -> bool:
    return any(not access.writes for access in accesses(loop, "global"))


def is_plain_work(inner: list[Op]) -> bool:
    """Whether these ops only compute and access memory."""
    effects = (own_effects(op) & ~Effect.VOLATILE for op in inner)
    return not any(effects) and not any(isinstance(op, tile.GemmOp) for op in inner)


def _waits_for_loads(loop: Op, inner: list[Op]) -> bool:
    """Whether it would spend each trip on the latency of a few loads."""
    if not is_plain_work(inner) or any(isinstance(op, LOOPS) and not is_marked(op) for op in inner):
        return False
    return any(not access.writes for access in accesses(loop, "global", "shared"))
