"""What an author schedules by hand. All else in the kernel is the compiler's to schedule."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.diagnostics import place
from tilewright_ir.types import space_of

from .buffers import root_of, views_of
from .dependences import may_precede, precedes
from .effects import own_effects
from .instructions import Effect
from .structure import Op, block_of, is_within, statement_in, threads_of, users, walk

_BY_ADDRESS = tile.AddressOp | tile.TensorMapOp
_STARTS = tile.TmaLoadOp | tile.TmaStoreOp | tile.AsyncCopyOp
_VIEWS = tile.SliceOp | tile.ReinterpretOp


class ByHand:
    """Judges one kernel. Barriers and waits that earlier passes made count as the author's."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._ops = walk(kernel)
        self._effects = [(op, effects) for op in self._ops if (effects := own_effects(op))]

    def first_with(self, wanted: Effect) -> Op | None:
        """An op with any of these effects."""
        return next((op for op, effects in self._effects if effects & wanted), None)

    def manager_of(self, buffer: ir.Value) -> Op | None:
        """An op showing that the author decides when the contents of this buffer are valid."""
        if (found := asynchronous_use(buffer)) is not None:
            return found
        wait = self.first_with(Effect.WAITS)
        ranges = set() if wait is None else set(map(threads_of, _uses(buffer)))
        return wait if any(not a.overlaps(b) for a in ranges for b in ranges) else None

    def mma_in_flight(self, statement: Op) -> Op | None:
        """An MMA or wait of the author's, if theirs may be in flight during `statement`."""
        own = [op for op, effects in self._effects if Effect.MMA_GROUP in effects]
        drains = [op for op in own if isinstance(op, tile.MmaWaitOp) and not op.pending.value]
        for op in own:
            if is_within(op, statement):
                return op
            if op in drains or isinstance(op, tile.SettleOp) or not may_precede(op, statement):
                continue
            if not any(_is_between(drain, op, statement) for drain in drains):
                return op
        return None

    def why_no_more_threads(self) -> str | None:
        """Why no warps of the compiler's may join the block."""
        if (op := self.first_with(Effect.REGISTERS)) is not None:
            return f"the registers are shared out by hand at {place(op)}"
        if (op := self.first_with(Effect.ALL_THREADS)) is not None:
            return f"the instruction at {place(op)} counts on the block's number of threads"
        return None

    def why_no_other_grid(self) -> str | None:
        """Why each block must have the index in the launch that it has in the source."""
        if (op := self.first_with(Effect.BLOCK_INDEX)) is not None:
            return f"the PTX at {place(op)} reads the block's index in the launch"
        return None

    def why_runs_once(self) -> str | None:
        """Why a block cannot go on to another block's work when it has done its own."""
        if (op := self.first_with(Effect.ONCE | Effect.ARRIVES)) is not None:
            return f"what the instruction at {place(op)} does may last until the block ends"
        if addresses := self._addresses("tmem"):
            return f"the tensor memory at {place(addresses[0])} is ordered by hand"
        return self.why_no_other_grid()

    def unseen_ordering(self) -> Op | None:
        """An op showing that the author orders accesses to shared memory that no pass orders."""
        if (op := self.first_with(Effect.MBARRIER)) is not None:
            return op
        if any(isinstance(op, tile.RoleOp) for op in self._ops):
            for op, effects in self._effects:
                is_flag = isinstance(op, tile.AtomicOp) and space_of(op.buffer) == "shared"
                if (is_flag and op.kind.value != "nibble") or Effect.WAITS in effects:
                    return op
        return next(iter(self._addresses("shared")), None)

    def _addresses(self, space: str) -> list[Op]:
        taken = (op for op in self._ops if isinstance(op, tile.AddressOp))
        return [op for op in taken if space_of(op.buffer) == space]


def asynchronous_use(buffer: ir.Value) -> Op | None:
    """An op through which the buffer may be accessed after that op has ended."""
    return next(filter(_outlasts_itself, _uses(buffer)), None)


def _uses(buffer: ir.Value) -> list[Op]:
    uses = (op for view in views_of(root_of(buffer)) for op in users(view))
    return [op for op in uses if not isinstance(op, _VIEWS)]


def _outlasts_itself(use: Op) -> bool:
    if isinstance(use, tile.TensorMmaOp | tile.TensorCopyOp):
        return "blocking" not in use.attributes
    return isinstance(use, _BY_ADDRESS | _STARTS) or Effect.MMA_GROUP in own_effects(use)


def _is_between(middle: Op, first: Op, last: Op) -> bool:
    """Whether every way from `first` to `last` passes `middle`."""
    start, end = (statement_in(block_of(middle), op) for op in (first, last))
    if start is None or not precedes(start, middle):
        return False
    return end is None or not (end == start or (precedes(start, end) and precedes(end, middle)))
