"""The lines that say what was run, short however many launches there were."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

from tilewright.sim.report import Coverage, Launch, Place, listed, plural

_MAX_LAUNCHES_SHOWN = 8
_MAX_KERNELS_SHOWN = 12


def launch_lines(launches: Sequence[Launch]) -> Iterator[str]:
    if len(launches) <= _MAX_LAUNCHES_SHOWN:
        yield from map(str, launches)
        return
    # What was left undone must not fall off the end.
    groups = sorted(_by_kernel(launches).values(), key=lambda g: all(x.is_computed for x in g))
    for group in groups[:_MAX_KERNELS_SHOWN]:
        sampled = [each for each in group if each.sample]
        example = f"; {len(sampled):,} sampled, such as {sampled[0].sample}" if sampled else ""
        yield f"{group[0].kernel}: {_totals(group)}{example}" if group[1:] else str(group[0])
    if rest := groups[_MAX_KERNELS_SHOWN:]:
        yield f"{plural(len(rest), 'more kernel')}: {_totals([x for g in rest for x in g])}"


def coverage_by_kernel(launches: Sequence[Launch]) -> dict[str, Coverage]:
    return {
        kernel: Coverage.merge(each.coverage for each in group)
        for kernel, group in _by_kernel(launches).items()
    }


def coverage_lines(launches: Sequence[Launch]) -> Iterator[str]:
    merged = coverage_by_kernel(launches)
    wanting = {kernel: each for kernel, each in merged.items() if each.missed or each.unwrapped}
    for kernel, each in list(wanting.items())[:_MAX_KERNELS_SHOWN]:
        gaps = []
        if each.missed:
            total = plural(len(each.ran) + len(each.missed), "synchronisation instruction")
            gaps.append(f"{len(each.missed):,} of {total} never ran: {_places(each.missed)}")
        if each.unwrapped:
            gaps.append(f"pipelines never wrapped at {_places(each.unwrapped)}")
        yield f"coverage: {kernel}: {'; '.join(gaps)}"
    if (more := len(wanting) - _MAX_KERNELS_SHOWN) > 0:
        yield f"coverage: --json names the gaps of {plural(more, 'more kernel')}"
    if not wanting and any(each.ran for each in merged.values()):
        wraps = ", and every pipeline wrapped" * any(each.wrapped for each in merged.values())
        yield f"coverage: every synchronisation instruction ran{wraps}"


def _places(places: Iterable[Place]) -> str:
    return listed(dict.fromkeys(map(str, sorted(places, key=lambda place: place.ptx_line))))


def _by_kernel(launches: Sequence[Launch]) -> dict[str, list[Launch]]:
    groups = collections.defaultdict(list)
    for launch in launches:
        groups[launch.kernel].append(launch)
    return groups


def _totals(launches: Sequence[Launch]) -> str:
    ran, total, steps = (
        sum(getattr(each, name) for each in launches)
        for name in ("blocks_finished", "grid_blocks", "steps")
    )
    counts = f"{ran:,} of {plural(total, 'block')} in {plural(steps, 'step')}"
    return f"{plural(len(launches), 'launch', 'launches')} ran {counts}"
