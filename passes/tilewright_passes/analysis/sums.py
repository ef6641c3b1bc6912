"""Whether a block's work is one loop of sums, whose trips several blocks could share."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from mlir import ir
from mlir.dialects import arith, math, scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import place
from tilewright_ir.types import is_tile, shape_of, space_of

from .buffers import is_ring, label_of, views_of
from .coverage import written_elements
from .effects import accesses, is_effect_free, is_seen_outside, own_effects
from .fetches import inputs_of
from .instructions import FENCE, Effect
from .slices import backward_slice
from .structure import (
    Op,
    attribute,
    block_of,
    body,
    carries,
    identity,
    int_of,
    is_within,
    ops,
    origin,
    parent,
    statement_in,
    terminator,
    users,
    walk,
)

_Use = tuple[Op, int]
"""An op, and the number of an operand."""
_HARMLESS_TWICE = FENCE | Effect.VOLATILE | Effect.LAUNCH


def why_not_shared(loop: scf.ForOp) -> str | None:
    """Why blocks cannot each run some trips of this statement of the kernel, and add the results.

    Each of them would run all that comes before it, and one of them all that comes after.
    """
    statements = ops(block_of(loop))
    after = statements.index(loop) + 1
    return (
        _why_trips_differ(loop)
        or _why_not_sums(loop)
        or _why_not_twice(op for statement in statements[:after] for op in walk(statement))
        or _why_too_early(statements, after)
        or _why_buffers_carry(loop)
        or _why_not_skipped(statements[after:])
    )


def leading_to_fetches(epilogue: list[Op]) -> list[Op]:
    """Its fetches and what they need. The producer runs these whether or not the rest runs."""
    fetches = [op for op in epilogue if isinstance(op, tile.FetchOp)]
    needed = backward_slice(inputs_of(*fetches))
    return [op for op in epilogue if isinstance(op, tile.FetchOp) or op in needed]


def _why_trips_differ(loop: scf.ForOp) -> str | None:
    if int_of(loop.step) != 1 or loop.step.type.width != 32:
        return "its loop does not count in steps of one, in 32 bits"
    for op in backward_slice([loop.lowerBound, loop.upperBound]).ops.values():
        if op.regions or isinstance(op, tile.BlockIdOp) or not is_effect_free(op):
            return f"the bounds of its loop depend on the value at {place(op)}"
    return None


def _why_not_sums(loop: scf.ForOp) -> str | None:
    for flow in carries(loop):
        end = flow.sources[1]
        if not is_tile(flow.targets[0]) or not _only_adds(flow.targets[0], end):
            carried = origin(end[0].operands[end[1]])
            return f"the value that its loop carries from {place(carried)} is more than a sum"
    if any(attribute(op, "via") == "tcgen05" for op in walk(loop, tile.GemmOp)):
        return "its sums are in tensor memory"
    return None if loop.results else "its loop sums nothing"


def _only_adds(start: ir.Value, end: _Use) -> bool:
    """Whether `end` gets `start` plus terms, and nothing else sees a partial sum."""
    uses, sums = [end], {start}
    for op, number in uses:
        if (value := op.operands[number]) not in sums:
            sums.add(value)
            if not (earlier := _addends(value, parent(end[0]))):
                return False
            uses += earlier
    allowed = {(identity(op), number) for op, number in uses}
    found = [(identity(use.owner), use.operand_number) for value in sums for use in value.uses]
    return bool(users(start)) and allowed.issuperset(found)


def _addends(value: ir.Value, loop: Op) -> list[_Use]:
    """The earlier sums of which it is one plus a term. Empty if it is anything else."""
    op = origin(value)
    # The results of a role are held by only some of the threads.
    if op == loop or not is_within(op, loop) or isinstance(op, tile.RoleOp):
        return []
    if isinstance(op, tile.GemmOp):
        return [(op, 2)] if op.acc is not None and op.keep is None else []
    if not isinstance(op, tile.ParallelOp):
        return [use for flow in carries(op) if value in flow.targets for use in flow.sources]
    maps, total = list(op.maps), terminator(body(op)).operands[value.result_number]
    return [
        (op, number)
        for number, element in enumerate(list(body(op).arguments)[len(op.shape) :])
        if maps[number] == maps[len(op.inputs) + value.result_number]
        and op.inputs[number].type == value.type
        and _is_term_of(element, total)
        and _follows(op.inputs[number], loop)
    ][:1]


def _follows(value: ir.Value, loop: Op) -> bool:
    """Whether it is computed from what `loop` carries, and so is the sum rather than the term."""
    carried = list(body(loop).arguments)[1:]
    inside = (op for op in backward_slice([value]).ops.values() if is_within(op, loop))
    return value in carried or any(v in carried for op in inside for v in op.operands)


def _is_term_of(scalar: ir.Value, total: ir.Value) -> bool:
    while len(uses := list(scalar.uses)) == 1:
        if scalar == total:
            return True
        op, number = uses[0].owner, uses[0].operand_number
        adds = isinstance(op, arith.AddFOp | arith.AddIOp) or (
            isinstance(op, arith.SubFOp | arith.SubIOp) and number == 0
        )
        if not adds and not (isinstance(op, math.FmaOp) and number == 2):
            return False
        scalar = op.result
    return False


def _why_not_twice(repeated: Iterable[Op]) -> str | None:
    for op in repeated:
        if is_seen_outside(op) or own_effects(op) & ~_HARMLESS_TWICE:
            return f"each of them would repeat what the statement at {place(op)} does"
    return None


def _why_too_early(statements: list[Op], after: int) -> str | None:
    """The kernel before may be using the memory through which sums pass."""
    for op in (inner for statement in statements for inner in walk(statement)):
        if Effect.LAUNCH in own_effects(op) and op not in statements[:after]:
            return f"not all threads wait for the kernel before ahead of the loop, at {place(op)}"
    return None


def _why_buffers_carry(loop: scf.ForOp) -> str | None:
    """A buffer that the loop writes must be its own, and written whole at the start of a trip."""
    found = accesses(loop)
    for root in dict.fromkeys(a.root for a in found if a.writes and not is_ring(a.root)):
        if space_of(root) == "local" and is_within(origin(root), loop):
            continue
        own = [(statement_in(body(loop), a.op), a.writes) for a in found if a.root == root]
        first = own[0][0]
        is_private = all(is_within(op, loop) for view in views_of(root) for op in users(view))
        if not is_private or (first, False) in own or not _fills(first, root):
            return f"`{label_of(root)}` may carry values from one trip of its loop to the next"
    return None


def _fills(statement: Op, buffer: ir.Value) -> bool:
    if isinstance(statement, tile.WriteOp):
        return statement.target == buffer and not statement.accumulate
    elements = written_elements(statement, buffer)
    return elements is not None and len(set(elements.tolist())) == prod(shape_of(buffer))


def _why_not_skipped(epilogue: list[Op]) -> str | None:
    """Those who skip it must still take and give back the slots that the producer fills for it."""
    released, kinds = set(), tile.FetchOp | tile.ReleaseOp
    for op in (inner for statement in epilogue for inner in walk(statement, kinds)):
        if op not in epilogue or op.ring in released:
            return f"it goes on to load `{label_of(op.ring)}` ahead, at {place(op)}"
        if isinstance(op, tile.ReleaseOp):
            released.add(op.ring)
    for op in leading_to_fetches(epilogue):
        if op.regions and not isinstance(op, tile.FetchOp):
            return f"what it loads after its loop depends on the loop or branch at {place(op)}"
    return None
