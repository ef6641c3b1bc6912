"""Where registers are short, the statements on tiles run element by element and not in turn.

`ptxas` keeps near to the order that it is given, and would spill the tiles between them.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import is_tile, space_of

from ..analysis.effects import accesses, has_side_effects, is_effect_free
from ..analysis.structure import Op, identity, operands_within, users
from .upstream import element_name, pointer_to

_ON_TILES = tile.ParallelOp | tile.ReadOp | tile.ReduceOp


def length_of_run(statements: Sequence[Op]) -> int:
    """How many of the first may be interleaved. None writes what another reads."""
    read: set[ir.Value] = set()
    for number, op in enumerate(statements):
        if isinstance(op, tile.WriteOp):
            (access, *others) = accesses(op)
            return number + (not others and access.root not in read)
        if has_side_effects(op) or not (isinstance(op, _ON_TILES) or is_effect_free(op)):
            return number
        read.update(access.root for access in accesses(op) if space_of(access.root) == "shared")
    return len(statements)


def left_at_wait(run: Sequence[Op], rest: Sequence[Op]) -> list[ir.Value]:
    """Its `f32` tiles that are used only after a wait.

    LLVM would compute them there, and hold all that they are made from until then.
    """
    waits = (n for n, op in enumerate(rest) if isinstance(op, tile.WaitOp))
    if (first := next(waits, None)) is None:
        return []
    early = {value for op in rest[:first] for value in operands_within(op)}
    inside = set(map(identity, run))
    return [
        value
        for op in run
        for value in op.results
        if is_tile(value) and element_name(value) == "f32" and value not in early
        if not isinstance(op, tile.SplatOp | tile.UndefOp)
        if any(identity(user) not in inside for user in users(value))
    ]


def interleave(emitted: list[Op], fixed: set[int]) -> None:
    """Moves arithmetic and loads of shared memory down to their first use among these ops.

    Those at the `fixed` places stay, and so set the order.
    """
    inputs = [operands_within(op) if op.regions else list(op.operands) for op in emitted]
    used = {value for values in inputs for value in values}
    waiting = {
        op.results[0]: (op, values)
        for place, (op, values) in enumerate(zip(emitted, inputs, strict=True))
        if place not in fixed and len(op.results) == 1 and op.results[0] in used and _can_sink(op)
    }
    sinking = {identity(op) for op, _ in waiting.values()}
    for op, values in zip(emitted, inputs, strict=True):
        pending = [] if identity(op) in sinking else [(op, iter(values))]
        while pending:
            if (value := next((v for v in pending[-1][1] if v in waiting), None)) is not None:
                source, its_inputs = waiting.pop(value)
                pending.append((source, iter(its_inputs)))
            elif (ready := pending.pop()[0]) is not op:
                ready.move_before(op)


def _can_sink(op: Op) -> bool:
    if op.name in ("llvm.load", "nvvm.ldmatrix"):
        return bool(op.operands[0].type == pointer_to(3))
    is_volatile = "has_side_effects" in op.attributes
    return not op.regions and not is_volatile and is_effect_free(op)
