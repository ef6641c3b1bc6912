"""Numbers for the named barriers of thread ranges."""

from __future__ import annotations

from tilewright_ir.diagnostics import KernelError
from tilewright_ir.targets import NAMED_BARRIERS

from ..analysis.structure import Op, Threads
from .forms import Int


class NamedBarriers:
    """Ranges count down from the last barrier, as explicit ids count up. Zero is the block's."""

    def __init__(self) -> None:
        self._ranges: dict[Threads, int] = {}
        self._explicit: set[int] = set()

    def of_range(self, op: Op, threads: Threads) -> int:
        number = self._ranges.setdefault(threads, NAMED_BARRIERS - 1 - len(self._ranges))
        if number < 1:
            raise KernelError(
                op.location,
                f"more than {NAMED_BARRIERS - 1} different ranges of threads need a barrier",
                help="let fewer ranges synchronise, or make each lie within one warp",
            )
        self._refuse_clash(op)
        return number

    def reserve(self, op: Op, number: Int) -> None:
        """Notes an explicit id. One that is not bounded by its arithmetic goes unchecked."""
        if number.high < 0 or number.low >= NAMED_BARRIERS:
            raise KernelError(
                op.location, f"a named barrier's id is from 0 to {NAMED_BARRIERS - 1}"
            )
        if number.low >= 0 and number.high < NAMED_BARRIERS:
            self._explicit.update(range(int(number.low), int(number.high) + 1))
            self._refuse_clash(op)

    def _refuse_clash(self, op: Op) -> None:
        for threads, number in self._ranges.items():
            if number in self._explicit:
                raise KernelError(
                    op.location,
                    f"named barrier {number} is used by id, and is also needed for {threads}",
                    help="use lower ids; the compiler takes its own from 15 downwards",
                )
