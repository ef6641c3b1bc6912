"""Lets a masked load set the elements that it skips, where their value is known."""

from __future__ import annotations

import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.types import element_of, shape_of

from ...analysis.buffers import views_of
from ...analysis.coverage import written_elements
from ...analysis.dependences import precedes
from ...analysis.effects import accesses, accesses_by_root, own_accesses
from ...analysis.loads import Loads, filled_by
from ...analysis.sources import is_speculable, sources_within
from ...analysis.structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    definer,
    is_defined_in,
    is_within,
    origin,
    parent,
    preceding,
    users,
    walk,
)
from ...edit import before
from ...rewrites import recomputed


def complete_mask(loop: Op, loads: Loads) -> None:
    """Gives `if mask: buffer[i, j] = ...` an `else`, so that the loop replaces the buffer."""
    buffer, stores = filled_by(loop), walk(loop, tile.StoreOp)
    if buffer is None or len(stores) != 1 or loads.by_hand.manager_of(buffer) is not None:
        return
    store, branch = stores[0], parent(stores[0])
    if not isinstance(branch, scf.IfOp) or parent(branch) != loop or branch.regions[1].blocks:
        return
    elements = written_elements(loop, buffer, {branch.condition: True})
    size = math.prod(shape_of(buffer))
    if elements is None or len(elements) != size or len(set(elements.tolist())) != size:
        return
    if not all(map(is_speculable, sources_within(list(store.operands)[1:], branch)[0])):
        return
    clear = _clear_just_before(loop, buffer)
    setter = _lasting_setter(store, branch, buffer, loads) if clear is None else clear
    if setter is None:
        return
    with ir.InsertionPoint(branch.regions[1].blocks.append()), store.location:
        end = scf.YieldOp([])
    with before(end):
        place = recomputed(
            list(store.operands)[1:], lambda v: None if is_defined_in(v, branch) else v
        )
        assert place is not None
        is_unset = isinstance(setter, tile.AllocOp)
        value = constant(0, element_of(buffer)) if is_unset else origin(setter.value).value
        tile.store(value, place[0], place[1:])
    if clear is not None:
        clear.erase()


def _is_clear(op: Op, buffer: ir.Value) -> bool:
    if not isinstance(op, tile.WriteOp) or op.target != buffer or op.accumulate:
        return False
    return isinstance(definer(op.value), tile.SplatOp)


def _clear_just_before(loop: Op, buffer: ir.Value) -> Op | None:
    last = next((op for op in preceding(loop) if buffer in accesses_by_root(op)), None)
    return last if last is not None and _is_clear(last, buffer) else None


def _lasting_setter(store: Op, branch: Op, buffer: ir.Value, loads: Loads) -> Op | None:
    """The clear or allocation whose value the skipped elements keep, as the mask never changes."""
    uses = (op for view in views_of(buffer) for op in users(view) if op != store)
    writers = [op for op in uses if any(a.writes and a.root == buffer for a in own_accesses(op))]
    setter = writers[0] if writers else origin(buffer)
    if len(writers) > 1 or (writers and not _is_clear(setter, buffer)):
        return None
    if not precedes(setter, store) or block_of(setter) not in map(block_of, ancestors(store)):
        return None
    repeats = [op for op in ancestors(store) if isinstance(op, LOOPS) and not is_within(setter, op)]
    if not repeats:
        return None
    steps, arguments = sources_within([branch.condition], repeats[-1])
    reads = (access for step in steps for access in accesses(step))
    is_steady = all(map(is_speculable, steps)) and all(
        origin(a) == parent(branch) for a in arguments
    )
    return (
        setter if is_steady and not any(loads.why_unsteady(a.op, a.root) for a in reads) else None
    )
