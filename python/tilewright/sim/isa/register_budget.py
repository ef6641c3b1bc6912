"""setmaxnreg. The warps of a warpgroup must make the same requests, at any instructions."""

from __future__ import annotations

import collections
import functools
import math
from typing import TYPE_CHECKING

from tilewright.sim.isa.converge import whole_groups
from tilewright.sim.isa.decoder import Decoder, rule
from tilewright.sim.limits import SM_REGISTERS, WARP_THREADS, WARPGROUP_THREADS
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Number

if TYPE_CHECKING:
    from tilewright.sim.program import Program

_COUNTS = range(24, 257, 8)
_WARPS = WARPGROUP_THREADS // WARP_THREADS


def _registers_at_launch(block: Block) -> int:
    """ptxas gives what the kernel's bounds allow, up to its largest increase. 0 without bounds."""
    directives, limits = block.program.entry.directives, []
    if bound := directives.get("reqntid") or directives.get("maxntid"):
        threads = math.prod(bound) * math.prod(directives.get("minnctapersm", ()))
        limits.append(min(SM_REGISTERS // max(threads, 1), _COUNTS[-1]) // 8 * 8)
    limits += [-(-count // 8) * 8 for count in directives.get("maxnreg", ())]
    return min(min(limits, default=0), _largest_increase(block.program))


@functools.lru_cache(maxsize=8)
def _largest_increase(program: Program) -> int:
    increases = [
        int(term.value)
        for function in program.symbols.functions
        for instruction in function.body
        if instruction.opcode.startswith("setmaxnreg") and ".inc" in instruction.opcode
        for term in instruction.operands
        if isinstance(term, Number)
    ]
    return max(increases, default=_COUNTS[-1])


class _Pool:
    """The registers that each warp's threads hold."""

    def __init__(self, block: Block) -> None:
        self._block, self.at_launch = block, _registers_at_launch(block)
        self._held = [self.at_launch] * (block.width // WARP_THREADS)
        # How many requests each warp was granted, and what each warpgroup's n-th request was.
        self._turns: collections.Counter[int] = collections.Counter()
        self._requests: dict[tuple[int, int], int] = {}

    def request(self, warp: Threads, count: int, grows: bool) -> int:
        """Returns the threads that must wait."""
        block, (number,) = self._block, warp.warps
        held, spare = self._held[number], sum(self.at_launch - each for each in self._held)
        agreed = self._requests.setdefault((number // _WARPS, self._turns[number]), count)
        if agreed != count:
            message = f"the warps of one warpgroup ask for {agreed} and for {count} registers"
            block.report("uneven-setmaxnreg", message, warp)
        if count != held and grows != (count > held):
            verb = "inc cannot lower" if grows else "dec cannot raise"
            message = f"setmaxnreg.{verb} the registers from {held} to {count}"
            block.report("register-budget", message, warp)
        elif count - held > spare:
            return block.wait(
                "registers", warp.bits, lambda: self._why(count), rule="register-budget"
            )
        else:
            self._held[number] = count
        self._turns[number] += 1
        if not grows:
            block.wake("registers")
        return 0

    def _why(self, count: int) -> str:
        start = f"the block's warps began with {self.at_launch} a thread"
        return f"{count} registers, but {start} and now hold {self._held}"


@rule("setmaxnreg")
def _setmaxnreg(d: Decoder) -> Step:
    d.ignore("sync", "aligned", "u32")
    grows, count = d.choice(("inc", "dec")) == "inc", d.literal()
    if count not in _COUNTS:
        raise d.malformed("the count must be from 24 to 256, and a multiple of 8")

    def action(block: Block, threads: Threads) -> int:
        pool = block.state(_Pool)
        if not pool.at_launch:
            message = "ptxas ignores setmaxnreg in a kernel with neither .maxnreg nor .maxntid"
            block.report("ignored-setmaxnreg", message, threads)
            return 0
        return sum(pool.request(warp, count, grows) for warp in threads.groups(WARP_THREADS))

    return whole_groups(WARP_THREADS, action)
