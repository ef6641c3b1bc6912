"""Where a traced kernel reads the clock, and which of its threads do.

A mark says that its thread is at a site from then until its next mark. So every cycle belongs to
exactly one site, and a wait with a product after it costs three marks and not four.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE, VECTORIZED
from tilewright_ir.diagnostics import Span, region_names, spans
from tilewright_ir.targets import WARPGROUP_THREADS

from ..lower.interleaving import length_of_run
from ..lower.unrolling import copies_of, is_plain_work
from .activities import Activity, Kind, Work, activity_of, loads_of, work_of
from .effects import accesses, is_collective
from .registers import crowded_statements
from .structure import (
    Op,
    Threads,
    attribute,
    blocks,
    body,
    identity,
    ops,
    threads_inside,
    threads_of,
    walk,
)

_CONTROL = (scf.ForOp, scf.WhileOp, scf.IfOp, tile.RoleOp)


@dataclass(frozen=True)
class Site:
    """Neighbouring statements that are timed together."""

    kind: Kind
    label: str
    places: tuple[Span, ...]
    """That of each statement, once for each line."""
    regions: tuple[str, ...]
    """The names of the author's regions around it, outermost first."""
    threads: Threads
    work: Work


@dataclass(frozen=True)
class Mark:
    site: Site
    anchor: Op
    is_after: bool
    """Whether it follows its anchor. Otherwise it precedes it."""


@dataclass(frozen=True)
class Lane:
    """A thread that records."""

    thread: int
    role: Threads
    """The range in which it has the most sites."""
    role_name: str
    """`producer` or `mma`, if the compiler made that role."""


def marks_of(kernel: tile.KernelOp) -> list[Mark]:
    """None stands where it would change how the kernel is lowered."""
    crowded = set(map(identity, crowded_statements(kernel)))
    return list(_marks_in(body(kernel), crowded))


def lanes_of(kernel: tile.KernelOp, marks: Sequence[Mark]) -> list[Lane]:
    """The first thread of each range that has sites, and of each further warpgroup in it."""
    counts = Counter(mark.site.threads for mark in marks) or Counter([threads_inside(kernel)])
    names = {threads_inside(op): attribute(op, ROLE, "") for op in walk(kernel, tile.RoleOp)}
    leaders = {
        max(thread, threads.first)
        for threads in counts
        for thread in range(
            threads.first - threads.first % WARPGROUP_THREADS, threads.last, WARPGROUP_THREADS
        )
    }
    lanes = []
    for thread in sorted(leaders):
        role = next(t for t, _ in counts.most_common() if t.first <= thread < t.last)
        name = next((name for t, name in reversed(names.items()) if name and t.holds(role)), "")
        lanes.append(Lane(thread, role, name))
    return lanes


def _marks_in(block: ir.Block, crowded: set[int]) -> Iterator[Mark]:
    wait = None
    for activity, group in _groups(ops(block), crowded):
        if activity is None:
            yield from _end_of(wait)
            for inner in blocks(group[0]):
                yield from _marks_in(inner, crowded)
        else:
            # The addresses that follow a wait count for the statement that needs them.
            yield Mark(
                _site(activity, group), *((group[0], False) if wait is None else (wait, True))
            )
        wait = group[-1] if activity and activity.kind == "wait" else None
    yield from _end_of(wait)


def _end_of(wait: Op | None) -> Iterator[Mark]:
    if wait is not None:
        regions, places = region_names(wait.location), spans(wait.location)[:1]
        yield Mark(Site("compute", "", places, regions, threads_of(wait), Work()), wait, True)


def _groups(statements: list[Op], crowded: set[int]) -> list[tuple[Activity | None, list[Op]]]:
    """The statements of each site. One that has marks inside stands alone, with no activity."""
    groups: list[tuple[Activity | None, list[Op]]] = []
    run_end, last = 0, None
    for number, op in enumerate(statements):
        is_in_run = number < run_end
        if not is_in_run and identity(op) in crowded:
            run_end = number + length_of_run(statements[number:])
        if not is_in_run and _is_entered(op):
            groups.append((None, [op]))
        elif (activity := activity_of(op)) is not None:
            before, group = groups[-1] if groups else (None, [])
            if before is not None and is_in_run:
                # Their elements are interleaved, to save registers.
                groups[-1] = (before if before == activity else Activity("compute"), [*group, op])
            elif before is not None and last == number - 1 and _share_a_barrier(group[-1], op):
                groups[-1] = (Activity("copy", f"{before.label}, {activity.label}"), [*group, op])
            elif before == activity and _continues(activity, group[-1], op):
                group.append(op)
            else:
                groups.append((activity, [op]))
            last = number
    return groups


def _share_a_barrier(first: Op, second: Op) -> bool:
    """Such loads are started as one."""
    are_loads = isinstance(first, tile.TmaLoadOp) and isinstance(second, tile.TmaLoadOp)
    return are_loads and not first.arrive and list(first.operands)[2:] == list(second.operands)[2:]


def _continues(activity: Activity, first: Op, second: Op) -> bool:
    if region_names(first.location) != region_names(second.location):
        return False
    return activity.kind == "compute" or spans(first.location) == spans(second.location)


def _is_entered(op: Op) -> bool:
    """Whether it is control flow with marks inside. A loop unrolled for its loads is not."""
    if not isinstance(op, _CONTROL) or VECTORIZED in op.attributes:
        return False
    if isinstance(op, tile.RoleOp):
        return True
    if (whole := activity_of(op)) is not None and whole.kind == "wait":
        return False
    if isinstance(op, scf.ForOp) and is_plain_work(walk(op)[1:]) and (copies_of(op) or 1) > 1:
        return False
    inner = (statement for block in blocks(op) for statement in ops(block))
    return any(_needs_a_site(statement, region_names(op.location)) for statement in inner)


def _needs_a_site(op: Op, regions: tuple[str, ...]) -> bool:
    if _is_entered(op):
        return True
    if (activity := activity_of(op)) is None:
        return False
    moves_tiles = is_collective(op) and bool(accesses(op, "global"))
    return activity.kind != "compute" or moves_tiles or region_names(op.location) != regions


def _site(activity: Activity, group: list[Op]) -> Site:
    places = {(s.file, s.line): s for op in group for s in spans(op.location)[:1]}
    levels = zip(*(region_names(op.location) for op in group), strict=False)
    regions = tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))
    threads = threads_of(group[0])
    label = loads_of(group) if activity.kind == "compute" else activity.label
    return Site(activity.kind, label, tuple(places.values()), regions, threads, work_of(group))
