"""How a block's warps and registers are shared out among its roles."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright_ir import tile
from tilewright_ir.targets import WARP_THREADS

from .channels import ROLE
from .fetches import by_threads
from .registers import launch_registers, plan_budget
from .structure import Threads, walk


@dataclass(frozen=True)
class Resources:
    blocks_per_sm: int
    registers: int
    """Of each of the author's threads."""
    helpers: Threads
    """Those that follow the author's. Some may be there only to give up their registers."""
    producer: Threads
    mma: Threads | None
    helper_registers: int | None
    """If set, `setmaxnreg` moves the others to the author's threads."""


def plan_resources(kernel: tile.KernelOp, needed: int, sharers: int, has_mma: bool) -> Resources:
    copies = any(ROLE in op.attributes and by_threads(op) for op in walk(kernel, tile.FetchOp))
    budget, first = plan_budget(kernel, needed, sharers, copies), kernel.threads.value
    last = first + max(budget.producer_threads, (1 + has_mma) * WARP_THREADS)
    producer = Threads(first, last - has_mma * WARP_THREADS if copies else first + WARP_THREADS)
    mma = Threads(producer.last, producer.last + WARP_THREADS) if has_mma else None
    registers = launch_registers(last, sharers) if budget.producer is None else budget.consumer
    return Resources(sharers, registers, Threads(first, last), producer, mma, budget.producer)
