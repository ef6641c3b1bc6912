"""Records what a launch did, in order: its accesses, its synchronisation and its jumps."""

import collections
import dataclasses
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from unittest import mock

from tilewright.sim import program
from tilewright.sim.check import races
from tilewright.sim.check.events import Access, Completion
from tilewright.sim.machine.mbarrier import Mbarrier
from tilewright.sim.machine.op import Op
from tilewright.sim.saved import Replay

# A wait on an mbarrier is recorded when it passes, and not each time that it is tried.
_RECORDED = re.compile(
    r"(bar|barrier|fence|membar|griddepcontrol|wgmma|tcgen05|cp|tensormap|bra|brx|call|ret)\b"
    r"|mbarrier\.(?!try_wait|test_wait)"
)


@dataclass(eq=False)
class Event:
    """One execution of an instruction, by the threads in `bits`."""

    time: int
    op: Op
    bits: int
    accesses: list[tuple[object, Access]] = field(default_factory=list)
    # The accesses of the asynchronous operations that it waits for.
    awaited: list[tuple[object, Access]] = field(default_factory=list)
    awaits_any: bool = False
    # For a wait on an mbarrier: the barrier, and how many phases it has completed.
    phase: tuple[Hashable, int] | None = None


@dataclass
class Trace:
    """`blocks` has each block's events."""

    ops: list[Op] = field(default_factory=list)
    blocks: dict[int, list[Event]] = field(default_factory=lambda: collections.defaultdict(list))


def record(run: Callable[[], Replay]) -> Trace:
    trace, events, in_flight = Trace(), [], collections.defaultdict(list)
    load, check, wait, observe = program.load, races.check, Completion.wait, Mbarrier.observe

    def note(block, bits: int) -> Event:
        events.append(Event(len(events), block.op, bits))
        trace.blocks[block.identity.serial].append(events[-1])
        return events[-1]

    def noting(op: Op) -> Op:
        def step(block, threads):
            note(block, threads.bits)
            return op.step(block, threads)

        return dataclasses.replace(op, step=step) if _RECORDED.match(op.opcode) else op

    def loading(*args):
        altered = load(*args).altered(noting)
        trace.ops = altered.ops
        return altered

    def checking(block, region, access, *rest):
        actor = access.actor
        if region.shadow is not None:
            is_noted = _RECORDED.match(actor.op.opcode) and events[-1].op is actor.op
            event = events[-1] if is_noted else note(block, actor.threads.bits)
            event.accesses.append((region, access))
            if actor.completion is not None:
                in_flight[actor.completion].append((region, access))
        check(block, region, access, *rest)

    def waiting(completion, *args):
        events[-1].awaited += in_flight[completion]
        events[-1].awaits_any = True
        wait(completion, *args)

    def observing(barrier, threads, *args, **options):
        note(barrier.owner, threads.bits).phase = barrier.key, barrier.phase
        observe(barrier, threads, *args, **options)

    with (
        mock.patch.object(program, "load", loading),
        mock.patch.object(races, "check", checking),
        mock.patch.object(Completion, "wait", waiting),
        mock.patch.object(Mbarrier, "observe", observing),
    ):
        run()
    return trace
