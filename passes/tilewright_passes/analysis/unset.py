"""What a kernel may read before anything has set it."""

from __future__ import annotations

import itertools
import math

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.types import shape_of, space_of

from .affine import Bounds
from .buffers import root_of, views_of
from .fetches import counters_of
from .structure import (
    Op,
    ancestors,
    attribute,
    block_of,
    definer,
    identity,
    ops,
    origin,
    statement_in,
    static_range,
    users,
)

_MAX_ENUMERATED = 1 << 12
_RUN_TIME = (tile.ThreadIdOp, tile.BlockIdOp, tile.AtomicOp, tile.KernelOp)


def unset_name(value: ir.Value) -> str | None:
    """The buffer's name, if this is its first contents."""
    op = definer(value)
    return attribute(op, "label") if isinstance(op, tile.UndefOp) else None


def is_filled_first(array: ir.Value) -> bool:
    """Whether stores that are sure to run set all of a local array, before any other use."""
    uses = [use for view in views_of(array) for use in users(view) if not _is_view(use)]
    if not uses:
        return True
    block = block_of(uses[0])
    while not all(statement_in(block, use) is not None for use in uses):
        block = block_of(block.owner)
    by_statement: dict[int, list[Op]] = {}
    for use in uses:
        by_statement.setdefault(identity(statement_in(block, use)), []).append(use)
    filled: set[tuple[int, ...]] = set()
    for statement in ops(block):
        for use in by_statement.get(identity(statement), ()):
            if not isinstance(use, tile.StoreOp):
                return False
            if use.buffer == array:
                filled |= _surely_stored(use, statement)
        if len(filled) >= math.prod(shape_of(array)):
            break
    return True


def _surely_stored(store: tile.StoreOp, statement: Op) -> set[tuple[int, ...]]:
    steps: dict[ir.Value, range] = {}
    for loop in ancestors(store) if store != statement else ():
        if not isinstance(loop, scf.ForOp) or not (taken := static_range(loop)):
            return set()
        steps[loop.induction_variable] = taken
        if loop == statement:
            break
    forms = list(map(Bounds().exact, store.indices))
    used = list({value for form in forms for value in form.terms})
    if not steps.keys() >= set(used) or math.prod(len(steps[v]) for v in used) > _MAX_ENUMERATED:
        return set()
    trips = (
        dict(zip(used, row, strict=True)) for row in itertools.product(*(steps[v] for v in used))
    )
    return {
        tuple(f.const + sum(n * trip[v] for v, n in f.terms.items()) for f in forms)
        for trip in trips
    }


def stays_in_memory(array: ir.Value) -> bool:
    """Whether a local array has an index that no unrolling can make constant."""
    indexed = (use for view in views_of(array) for use in users(view))
    pending = [index for use in indexed for index in getattr(use, "indices", ())]
    seen = set(pending)
    for value in pending:
        source = origin(value)
        if isinstance(source, tile.LoadOp):
            if space_of(root_of(source.buffer)) != "local":
                return True
        elif isinstance(source, _RUN_TIME):
            return True
        elif isinstance(source, tile.ParallelOp) and value in counters_of(source):
            continue
        fresh = [v for v in source.operands if v not in seen and not space_of(v)]
        seen.update(fresh)
        pending += fresh
    return False


def _is_view(op: Op) -> bool:
    return isinstance(op, tile.SliceOp | tile.ReinterpretOp)
