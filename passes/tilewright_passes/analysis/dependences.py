"""Which statements must keep their order."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import MAY_ALIAS, WORK_LOOP
from tilewright_ir.types import space_of

from ..records import record
from .effects import changing_arguments, is_collective, own_accesses, own_effects, pointer_accesses
from .instructions import FENCE, GROUPS, Effect
from .structure import (
    LOOPS,
    Op,
    ancestors,
    block_of,
    body,
    identity,
    is_defined_in,
    is_within,
    parent,
    statement_in,
    walk,
)


@record
class Summary:
    """All that a statement does, with the ops inside it. Buffers are allocations and arguments."""

    reads: frozenset[ir.Value]
    writes: frozenset[ir.Value]
    effects: Effect
    is_tile_statement: bool
    is_visible: bool
    """It touches memory that another thread may write, or writes what another may read."""
    reads_tensors: bool


class Dependences:
    """Judges the statements of one kernel. Each is summarised once, and must then not change."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self.changing = changing_arguments(kernel)
        tensors = {value for value in body(kernel).arguments if space_of(value)}
        self._aliases = tensors if MAY_ALIAS in kernel.attributes else set()
        self._summaries: dict[int, Summary] = {}

    def of(self, statement: Op) -> Summary:
        if (key := identity(statement)) not in self._summaries:
            self._summaries[key] = self._summarise(statement)
        return self._summaries[key]

    def must_order(self, first: Op, second: Op) -> bool:
        """Whether `second` must stay after `first` for another reason than the values it takes."""
        return conflicts(self.of(first), self.of(second))

    def forget(self) -> None:
        """For when statements have changed, but not what the kernel writes."""
        self._summaries.clear()

    def _summarise(self, statement: Op) -> Summary:
        inside, effects = walk(statement), Effect.NONE
        reads: set[ir.Value] = set()
        writes: set[ir.Value] = set()
        for op in inside:
            effects |= own_effects(op)
            for access in own_accesses(op) or pointer_accesses(op):
                if not is_defined_in(root := access.root, statement):
                    (writes if access.writes else reads).add(root)
        if writes & self._aliases:
            writes |= self._aliases
        touched = reads | writes
        return Summary(
            frozenset(reads),
            frozenset(writes),
            effects,
            any(map(is_collective, inside)),
            any(space_of(root) in ("shared", "tmem") or root in self.changing for root in touched),
            any(space_of(root) == "global" for root in touched),
        )


def conflicts(early: Summary, late: Summary) -> bool:
    if early.writes & (late.reads | late.writes) or early.reads & late.writes:
        return True
    from_outside = Effect.ACQUIRE | Effect.DEVICE in early.effects
    if (from_outside or Effect.LAUNCH in early.effects) and late.reads_tensors:
        return True
    return _holds_back(early, late) or _holds_back(late, early)


def _holds_back(one: Summary, other: Summary) -> bool:
    """The rules that hold in either order."""
    if one.effects and other.effects:
        return True
    if Effect.VOLATILE in one.effects and other.is_tile_statement:
        return True
    # A wait for groups ends the accesses of an op that stands elsewhere.
    return bool(one.effects & (FENCE | GROUPS)) and other.is_visible


def may_precede(first: Op, second: Op) -> bool:
    """Whether one logical block may run `first`, and later `second`."""
    return precedes(first, second) or any(
        isinstance(loop, LOOPS) and WORK_LOOP not in loop.attributes and is_within(second, loop)
        for loop in ancestors(first)
    )


def precedes(first: Op, second: Op) -> bool:
    """The same within one iteration of the loops around both."""
    for outer in (first, *ancestors(first)):
        if (other := statement_in(block_of(outer), second)) is not None:
            return outer != other and bool(outer.operation.is_before_in_block(other.operation))
        if isinstance(common := parent(outer), scf.IfOp) and is_within(second, common):
            return False
    return False
