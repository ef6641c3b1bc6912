"""What the tcgen05 instructions share: CTA groups, descriptors and asynchronous issue."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.sim.check.clocks import Plane
from tilewright.sim.check.events import Actor, Completion, Unit
from tilewright.sim.isa.control import by_value
from tilewright.sim.isa.decoder import Decoder, Pointer
from tilewright.sim.isa.swizzle import MatrixDescriptor
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand
from tilewright.sim.machine.tensor_memory import TensorMemory
from tilewright.sim.machine.threads import Threads

# The span and the atom of each swizzle mode, in bytes.
_SWIZZLES = {0: (0, 16), 1: (128, 32), 2: (128, 16), 4: (64, 16), 6: (32, 16)}


def take_group(d: Decoder) -> int:
    return int(d.choice(("cta_group::1", "cta_group::2"))[-1])


def group_blocks(block: Block, threads: Threads, size: int) -> list[Block]:
    """The blocks that an instruction works on, the even one of a pair first."""
    memory = block.state(TensorMemory)
    if memory.cta_group not in (0, size):
        message = "a kernel's tcgen05 instructions must all have the same .cta_group"
        block.report("invalid-operand", message, threads)
    memory.cta_group = size
    first = block.rank // size * size
    if first + size > len(block.cluster.blocks):
        block.halt(
            "invalid-operand", ".cta_group::2 needs a cluster with a peer for this block", threads
        )
    return block.cluster.blocks[first : first + size]


def shared_matrix(block: Block, thread: Threads, operand: Operand) -> MatrixDescriptor:
    bits = block.uniform(operand, thread)
    if bits >> 46 & 7 != 1 or bits >> 52 & 0x1FF or bits >> 61 not in _SWIZZLES:
        message = f"{bits:#018x} is no shared-memory descriptor for tcgen05"
        help = "bits 46-48 are 1, bits 52-60 are 0, and bits 61-63 are 0, 1, 2, 4 or 6"
        block.halt("invalid-operand", message, thread, help)
    return MatrixDescriptor.of(bits, *_SWIZZLES[bits >> 61])


def check_column(block: Block, threads: Threads, what: str, address: int, grain: int = 4) -> None:
    """The ISA has no rule. Odd columns are known to fault, and other compilers keep to `grain`."""
    if (column := address & 0xFFFF) % grain:
        message = f"{what} is misaligned: it starts at column {column} of tensor memory"
        help = f"start it on a multiple of {grain} columns"
        rule = "misaligned" if column % 2 else "tensor-column"
        block.report(rule, message, threads, help=help)


class _LastIssued(dict[int, Actor]):
    """The latest product or copy of each thread."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def issue(block: Block, thread: Threads, unit: Unit, pipeline: object = None) -> Actor:
    actor = block.state(_LastIssued)[thread.bits] = _queued(block, thread, unit, pipeline)
    return actor


def commit(block: Block, thread: Threads) -> Actor:
    """The arrival that follows the thread's work so far."""
    return _queued(block, thread, Unit.TENSOR_MMA, block.state(_LastIssued).get(thread.bits))


def _queued(block: Block, thread: Threads, unit: Unit, pipeline: object) -> Actor:
    completion = Completion("tcgen05.commit and a wait on its mbarrier", Plane.TENSOR_DONE)
    return block.actor(thread, unit, completion, pipeline=pipeline)


def from_one_thread(target: Pointer, action: Callable[[Block, Threads, int], None]) -> Step:
    """The step of an instruction that a single thread issues. The action gets the target."""

    def step(block: Block, threads: Threads) -> None:
        for address, part in by_value(threads, target.each(block, threads)):
            if len(part.index) > 1:
                message = f"{len(part.index)} threads issue this, so it runs as many times"
                help = "let one thread of the block issue it, chosen with elect.sync in one warp"
                block.report("several-issuers", message, part, help=help)
            action(block, part.groups(1)[0], address & 0xFFFFFFFF)

    return step
