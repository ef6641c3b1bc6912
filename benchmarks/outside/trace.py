"""Records what a launch did, in order: its accesses, its synchronisation and its jumps."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np

from tilewright.sim import program
from tilewright.sim.check import races
from tilewright.sim.check.events import Access, Completion, Effect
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
    global_regions: set[object] = field(default_factory=set)

    @functools.cached_property
    def blocks_share_data(self) -> bool:
        """Whether two blocks touch a global byte that is written, and not by atomics alone."""
        by_region = collections.defaultdict(list)
        for event in itertools.chain.from_iterable(self.blocks.values()):
            for region, access in event.accesses:
                if region in self.global_regions:
                    by_region[region].append(access)
        return any(map(_is_shared, by_region.values()))


def _is_shared(accesses: list[Access]) -> bool:
    size = max(int(each.starts.max()) + each.width for each in accesses)
    last, (is_common, is_written, is_plain) = np.full(size, -1), np.zeros((3, size), np.bool_)
    for each in accesses:
        at, block = (each.starts[:, None] + np.arange(each.width)).ravel(), each.actor.block.serial
        is_common[at] |= (last[at] != -1) & (last[at] != block)
        is_written[at] |= each.effect is not Effect.READ
        is_plain[at] |= each.actor.scope is None
        last[at] = block
    return bool(np.any(is_common & is_written & is_plain))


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
            if region.space == "global":
                trace.global_regions.add(region)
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
