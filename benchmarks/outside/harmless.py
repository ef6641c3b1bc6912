"""Reasons why a run does not need one of its waits, fences or barriers.

They are read from a trace of the unchanged kernel, and use neither the checker's clocks nor its
verdict. A mutant that has no such reason counts as one that matters.
"""

import collections
import functools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tilewright.sim import SavedLaunch
from tilewright.sim.check.events import Access, Effect, Unit, overlaps
from tilewright.sim.limits import WARP_THREADS
from tilewright.sim.machine.op import Op

from .trace import Event, Trace

Touch = tuple[object, Access]

_BARRIER = re.compile(r"bar(rier)?(\.cta)?\.(sync|red)")
_GROUP_WAIT = re.compile(r"(cp\.async|cp\.async\.bulk|wgmma|tcgen05)\.wait")
# What may tell other threads something, or learn something from them.
_SIGNAL = re.compile(
    r"(bar|barrier|membar|mbarrier|griddepcontrol)\b|fence\.(?!proxy\.async)|cp\.async\.mbarrier"
    r"|tcgen05\.commit|.*\.(acquire|release|acq_rel|relaxed|volatile)\b|atom|red\b"
)
_ONLY_TELLS = re.compile(r"mbarrier\.arrive(?!.*expect_tx)|tcgen05\.commit|bar(rier)?\.arrive")
# If every thread does this, none speaks for another.
_FOR_ITSELF = re.compile(r"(barrier\.cluster|mbarrier\.arrive)(?!.*(relaxed|expect_tx))")
_REPEATED = "the same fence stands beside it, with no access or signal between"


def why_harmless(op: Op, trace: Trace, launch: SavedLaunch) -> str | None:
    run = _Run(op, trace, launch)
    if op.opcode == "griddepcontrol.wait" and not launch.options.get("dependent"):
        return "the launch is not a dependent one"
    for pattern, reason in (
        (r"mbarrier", _idle_mbarrier_wait),
        (r"bar(rier)?(\.cta|\.warp)?\.sync", _idle_barrier),
        (r"tcgen05\.wait::ld", _idle_load_wait),
        (_GROUP_WAIT, _idle_group_wait),
        (r"fence\.proxy\.async", _idle_proxy_fence),
        (r"fence\.mbarrier_init", _idle_init_fence),
        (r"wgmma\.fence", _idle_wgmma_fence),
        (r"tcgen05\.fence", _idle_tensor_fence),
    ):
        if re.match(pattern, op.opcode):
            return reason(run)
    return None


@dataclass(frozen=True)
class _Run:
    op: Op
    trace: Trace
    launch: SavedLaunch

    @property
    def has_clusters(self) -> bool:
        return list(self.launch.options["cluster"]) != [1, 1, 1]

    def executions(self) -> Iterator[tuple[list[Event], Event, list[Event]]]:
        """Each one, with the events of its block before it, latest first, and after it."""
        for events in self.trace.blocks.values():
            for at, event in enumerate(events):
                if event.op is self.op:
                    yield events[:at][::-1], event, events[at + 1 :]

    def accesses_after(self, time: int) -> list[Touch]:
        events = (event for block in self.trace.blocks.values() for event in block)
        return [touch for event in events if event.time > time for touch in event.accesses]

    def holds_block(self, barrier: Op) -> bool:
        threads, count = math.prod(self.launch.options["block"]), self.text(barrier).split(",")[1:]
        return ".warp." not in barrier.opcode and "".join(count).strip() in ("", str(threads))

    def text(self, op: Op) -> str:
        return self._lines[op.ptx_line - 1].partition(op.opcode)[2].partition(";")[0].strip()

    @functools.cached_property
    def _lines(self) -> list[str]:
        return self.launch.ptx.split("\n")


def _own(events: Iterable[Event], event: Event) -> Iterator[Event]:
    """What the threads of `event` did, but for jumps."""
    return (e for e in events if e.bits & event.bits and (e.accesses or not _is_jump(e.op)))


def _is_jump(op: Op) -> bool:
    return bool(re.match(r"(bra|brx|call|ret)\b", op.opcode))


def _conflict(first: Sequence[Touch], second: Sequence[Touch], group: int | None = None) -> bool:
    """Whether two accesses share a byte that one writes.

    With `group`, it takes different threads of one group of that many, or an asynchronous access.
    """
    for region, a in first:
        low, high = a.starts.min(), a.starts.max() + a.width
        for other, b in second:
            if other is not region or a.effect is b.effect is Effect.READ:
                continue
            if b.starts.min() >= high or b.starts.max() + b.width <= low:
                continue
            rows, others = overlaps(a, b)
            if group is None or not a.actor.unit is b.actor.unit is Unit.THREAD:
                if len(rows):
                    return True
            elif not (a.actor.scope and b.actor.scope):
                ours, theirs = a.lanes[rows][:, :, None], b.lanes[others][:, None, :]
                if np.any((ours != theirs) & (ours // group == theirs // group)):
                    return True
    return False


def _joined(reasons: Iterable[str | None]) -> str | None:
    """Every execution needs a reason."""
    found = set()
    for reason in reasons:
        if reason is None:
            return None
        found.add(reason)
    return "; or ".join(sorted(found)) or None


def _idle_mbarrier_wait(run: _Run) -> str | None:
    def reason(before: list[Event], wait: Event, after: list[Event]) -> str | None:
        if wait.phase[1] == 0:
            return "it passes at once, on a barrier that has completed no phase"
        same = [e for e in _own(before, wait) if e.phase == wait.phase and e.op is not wait.op]
        if any(wait.bits & ~each.bits == 0 for each in same):
            return "its threads have already waited for that phase"
        rest = list(_own(after, wait))
        if any(each.accesses or not each.phase for each in rest):
            return None
        if any(each.op is not wait.op for each in rest):
            return "it drains a pipeline, and only other waits follow it"
        return None if run.has_clusters else "it drains a pipeline, and the block has no peers"

    return _joined(reason(*each) for each in run.executions())


@dataclass
class _Stretch:
    """What some threads did between two barriers."""

    touches: list[Touch] = field(default_factory=list)
    awaited: list[Touch] = field(default_factory=list)
    signals: bool = False
    learns: bool = False
    initializes: bool = False
    uses_barrier: bool = False
    fences: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.touches or self.awaited or self.signals or self.uses_barrier)

    @property
    def has_news(self) -> bool:
        """A signal says nothing of a bulk copy that has not been awaited."""
        done = (each.actor.unit is not Unit.BULK_COPY for _, each in self.touches)
        return bool(self.awaited or self.signals or any(done))

    def leads_to(self, later: "_Stretch", group: int) -> bool:
        """Whether `later` may rely on a barrier between them."""
        if (self.learns or self.initializes) and not later.is_empty:
            return True
        if (later.signals and self.has_news) or (later.initializes and not self.is_empty):
            return True
        if self.fences and any(each.actor.unit.uses_async_proxy for _, each in later.touches):
            return True
        return _conflict(self.touches + self.awaited, later.touches, group)


def _idle_barrier(run: _Run) -> str | None:
    is_warp = ".warp." in run.op.opcode

    @functools.cache
    def covers(op: Op) -> bool:
        """Whether it holds up at least the same threads."""
        if op.opcode == "bar.warp.sync" or _BARRIER.match(op.opcode):
            return is_warp or run.holds_block(op) or run.text(op) == run.text(run.op)
        return False

    for events in run.trace.blocks.values():
        members = everyone = 0
        for event in events:
            members, everyone = members | event.bits * (event.op is run.op), everyone | event.bits
        count = run.text(run.op).partition(",")[2].strip()
        is_closed = (
            members.bit_count() % int(count) == 0 if count.isdigit() else members == everyone
        )
        if members and not (is_warp or is_closed):
            return None  # Other threads meet them there from another instruction.
        size = WARP_THREADS if is_warp else max(members.bit_length(), 1)
        for first in range(0, members.bit_length(), size):
            team = members & ((1 << size) - 1 << first)
            for stretches in _stretches(run, events, team, covers):
                for at, later in enumerate(stretches):
                    if any(earlier.leads_to(later, size) for earlier in stretches[:at]):
                        return None
    return "between the barriers around it, no two threads touch one byte across it or signal"


def _stretches(run: _Run, events: list[Event], team: int, covers) -> Iterator[list[_Stretch]]:
    """For each span between two covering barriers, its parts between the executions of `op`."""
    op, places = run.op, {team: (0, 0)} if team else {}
    is_block = run.holds_block(op)
    spans = collections.defaultdict(lambda: collections.defaultdict(_Stretch))
    events = [event for event in events if event.bits & team]
    waiters = collections.defaultdict(int)
    for event in events:
        waiters[event.phase] |= event.bits
    for event in events:
        opcode = event.op.opcode
        for bits, (span, part) in list(places.items()):
            if not bits & event.bits:
                continue
            if event.op is op or covers(event.op):
                del places[bits]
                onward = (span, part + 1) if event.op is op else (span + 1, 0)
                joined = [others for others, place in places.items() if place == onward]
                for others in joined:
                    del places[others]
                places[bits & event.bits | sum(joined)] = onward
                if bits & ~event.bits:
                    places[bits & ~event.bits] = span, part
                continue
            stretch = spans[span][part]
            stretch.touches += event.accesses
            stretch.awaited += event.awaited
            stretch.fences |= opcode.startswith("fence.proxy.async")
            if event.phase:  # A wait that they all make tells none more than the others.
                signals = bool(team & ~waiters[event.phase])
            elif is_block and re.match(r"(atom|red)\..*global", opcode):
                signals = run.trace.blocks_share_data
            elif opcode.startswith(("mbarrier.init", "fence.mbarrier_init")):
                signals, stretch.initializes = False, True
            elif _FOR_ITSELF.match(opcode) and not team & ~event.bits:
                signals, stretch.uses_barrier = False, True
            else:
                signals = bool(_SIGNAL.match(opcode) and opcode != "bar.warp.sync")
            stretch.uses_barrier |= bool(event.phase)
            stretch.signals |= signals
            stretch.learns |= signals and not _ONLY_TELLS.match(opcode)
    for parts in spans.values():
        yield [parts[number] for number in sorted(parts)]


def _idle_group_wait(run: _Run) -> str | None:
    family = _GROUP_WAIT.match(run.op.opcode)[1]

    def is_other_wait(event: Event) -> bool:
        return event.op is not run.op and event.op.opcode.startswith(f"{family}.wait")

    def waits_for_all(event: Event) -> bool:
        is_weaker = ".read" in event.op.opcode and ".read" not in run.op.opcode
        is_weaker |= "::ld" in event.op.opcode
        return is_other_wait(event) and run.text(event.op) in ("", "0") and not is_weaker

    def reason(before: list[Event], wait: Event, after: list[Event]) -> str | None:
        if not wait.awaits_any:
            return "nothing that it would wait for is pending"
        if family == "wgmma":
            return None  # It holds registers too.
        for event in _own(after, wait):
            if waits_for_all(event):
                return "another wait for everything follows, before any access or signal"
            if event.accesses or _SIGNAL.match(event.op.opcode):
                break
        is_settled = family == "cp.async" or any(map(waits_for_all, _own(after, wait)))
        if is_settled and not _conflict(wait.awaited, run.accesses_after(wait.time)):
            return "nothing conflicts later with what it awaits"
        return None

    return _joined(reason(*each) for each in run.executions())


def _is_repeated(events: list[Event], fence: Event) -> bool:
    for event in _own(events, fence):
        if event.op is not fence.op and event.op.opcode == fence.op.opcode:
            return fence.bits & ~event.bits == 0
        if event.accesses or _SIGNAL.match(event.op.opcode):
            break
    return False


def _idle_proxy_fence(run: _Run) -> str | None:
    def is_async(touch: Touch) -> bool:
        return touch[1].actor.unit.uses_async_proxy

    # The accesses whose own threads run another such fence before they signal.
    fenced = set()
    for events in run.trace.blocks.values():
        will_fence = 0
        for event in reversed(events):
            if event.op is not run.op and event.op.opcode == run.op.opcode:
                will_fence |= event.bits
            elif _SIGNAL.match(event.op.opcode) or event.op.opcode.startswith("cp."):
                will_fence &= ~event.bits
            elif not event.bits & ~will_fence:
                fenced.add(event)

    def reason(before: list[Event], fence: Event, after: list[Event]) -> str | None:
        if _is_repeated(before, fence) or _is_repeated(after, fence):
            return _REPEATED
        earlier = (event for event in before if event not in fenced)
        generic = [touch for event in earlier for touch in event.accesses if not is_async(touch)]
        if not _conflict(generic, list(filter(is_async, run.accesses_after(fence.time)))):
            return "no later asynchronous access conflicts with an unfenced one before it"
        return None

    return _joined(reason(*each) for each in run.executions())


def _idle_init_fence(run: _Run) -> str | None:
    def reason(before: list[Event], fence: Event, after: list[Event]) -> str | None:
        later = [event for event in after if not event.op.opcode.startswith("mbarrier.init")]
        if _is_repeated(before, fence) or _is_repeated(later, fence):
            return _REPEATED
        if not run.has_clusters:
            return "it releases to the cluster, and the block has no peers"
        arrivals = (e.op.opcode for e in _own(after, fence) if "cluster.arrive" in e.op.opcode)
        if ".relaxed" not in next(arrivals, ".relaxed"):
            return "the cluster's barrier after it releases by itself"
        return None

    return _joined(reason(*each) for each in run.executions())


def _idle_tensor_fence(run: _Run) -> str | None:
    def reason(before: list[Event], fence: Event, after: list[Event]) -> str | None:
        for event in _own(after if "after" in run.op.opcode else before, fence):
            if event.op is not run.op and event.op.opcode == run.op.opcode:
                break
            if re.match(r"tcgen05\.(mma|cp|ld|st|shift)", event.op.opcode):
                return None
        return "no tcgen05 operation lies on its side of it, up to another such fence"

    return _joined(reason(*each) for each in run.executions())


def _idle_wgmma_fence(run: _Run) -> str | None:
    """Follows one thread of each block and warpgroup, with the registers written since a fence."""
    for events in run.trace.blocks.values():
        for thread in {event.bits & -event.bits for event in events if event.op is run.op}:
            touched, shapes, has_fence, relies = set(), {}, False, False
            for op in _path(run.trace.ops, [event for event in events if event.bits & thread]):
                if op is run.op:
                    relies = True
                elif op.opcode.startswith("wgmma.fence"):
                    touched, shapes, has_fence, relies = set(), {}, True, False
                elif op.opcode.startswith("wgmma.mma_async"):
                    chained = all(shapes.get(each, op.opcode) == op.opcode for each in op.lent)
                    if relies and not (has_fence and chained and touched.isdisjoint(op.lent)):
                        return None
                    shapes |= dict.fromkeys(op.writes, op.opcode)
                elif op.is_move and touched.isdisjoint(op.reads) and shapes.keys() & op.reads:
                    shapes |= dict.fromkeys(op.writes, shapes.get(op.reads[0]))  # A renaming.
                else:
                    touched.update(op.writes, shapes.keys() & op.reads)
    return "since the fence before it, only wgmmas of one shape have used those registers"


def _idle_load_wait(run: _Run) -> str | None:
    """An instruction that reads a load's result waits for that load."""
    for events in run.trace.blocks.values():
        for thread in {event.bits & -event.bits for event in events if event.op is run.op}:
            pending: list[set[object]] = []
            for op in _path(run.trace.ops, [event for event in events if event.bits & thread]):
                if op is run.op and pending:
                    return None
                if op.opcode == run.op.opcode:
                    pending = []
                elif op.opcode.startswith("tcgen05.ld"):
                    pending.append(set(op.writes))
                elif op.is_move:
                    for each in pending:
                        each.update(() if each.isdisjoint(op.reads) else op.writes)
                else:
                    pending = [each for each in pending if each.isdisjoint(op.reads)]
    return "every load that it would wait for has been awaited or used"


def _path(ops: list[Op], events: list[Event]) -> Iterator[Op]:
    """Every instruction of one thread. Between two of its events it has not jumped."""
    start = None
    for event in events:
        yield from ops[event.op.index if start is None else start : event.op.index + 1]
        is_taken = _is_jump(event.op) and event.op.jumps
        start = event.op.jumps[0] if is_taken else event.op.index + 1
