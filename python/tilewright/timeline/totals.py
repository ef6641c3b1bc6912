"""Where the time of one kernel went."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.explain.facts import Line
from tilewright.program import Program
from tilewright.runtime.variant import Variant
from tilewright.timeline.cards import Card
from tilewright.timeline.tracks import Reading, Track
from tilewright_passes.analysis.marks import Site


@dataclass(frozen=True)
class Total:
    """All the time that a role's recording threads spent at one thing."""

    role: str
    kind: str
    """`wait`, `copy`, `product`, `compute` or `region`."""
    name: str
    """What it waits for, works on or loads, or a region's names joined by `/`."""
    lines: tuple[Line, ...]
    """Those of its statements. A region has none."""
    share: float
    """Of the role's recorded time."""
    count: int
    longest: float

    @property
    def line(self) -> Line | None:
        return next(iter(self.lines), None)


@dataclass(frozen=True, eq=False)
class KernelTimeline:
    """One launch. Times are microseconds, or steps in the simulator."""

    symbol: str
    program: Program
    variant: Variant
    """The one that runs without tracing."""
    card: Card | None
    """None for the simulator."""
    sites: tuple[Site, ...]
    reading: Reading
    tensors: Mapping[int | None, tuple[str, int | None]]
    """The name and the bytes of each, by its number among the kernel's arguments."""
    cautions: tuple[str, ...] = ()
    """What was known of the record before it was read."""

    @property
    def tracks(self) -> tuple[Track, ...]:
        return self.reading.tracks

    @property
    def duration(self) -> float:
        return self.reading.duration

    @property
    def recorded_blocks(self) -> int:
        return len({track.block for track in self.tracks})

    @property
    def is_whole(self) -> bool:
        """Whether each thread that recorded had room for all its marks."""
        return all(track.is_whole for track in self.tracks)

    @cached_property
    def totals(self) -> list[Total]:
        """By role, and then with the most time first. Regions overlap the others."""
        roles: dict[str, list[Track]] = {}
        for track in self.tracks:
            roles.setdefault(role_of(track), []).append(track)
        return [
            total
            for role, tracks in roles.items()
            for total in sorted(self._totals_of(role, tracks), key=lambda total: -total.share)
        ]

    @property
    def waits(self) -> list[Total]:
        return [total for total in self.totals if total.kind == "wait"]

    @property
    def regions(self) -> list[Total]:
        return [total for total in self.totals if total.kind == "region"]

    def _totals_of(self, role: str, tracks: Sequence[Track]) -> Iterator[Total]:
        sites = np.concatenate([track.sites for track in tracks])
        durations = np.concatenate([track.durations for track in tracks])
        found: dict[tuple[str, str, tuple[Line, ...]], list[np.ndarray]] = {}
        for number in np.unique(sites):
            site = self.sites[number]
            key = site.kind, site.label, tuple(Line(span.file, span.line) for span in site.places)
            found.setdefault(key, []).append(durations[sites == number])
        for track in tracks:
            for names, starts, ends in self.region_spans(track):
                found.setdefault(("region", "/".join(names), ()), []).append(ends - starts)
        whole = float(durations.sum()) or 1.0
        for key, parts in found.items():
            own = np.concatenate(parts)
            yield Total(role, *key, float(own.sum()) / whole, len(own), float(own.max()))

    def region_spans(
        self, track: Track
    ) -> Iterator[tuple[tuple[str, ...], np.ndarray, np.ndarray]]:
        """Each region, outer ones first, with the times at which a thread entered and left it."""
        paths = {s.regions[: depth + 1] for s in self.sites for depth in range(len(s.regions))}
        for path in sorted(paths):
            is_inside = np.array([site.regions[: len(path)] == path for site in self.sites])
            edges = np.flatnonzero(np.diff(is_inside[track.sites], prepend=False, append=False))
            if len(edges):
                yield path, track.times[edges[::2]], track.times[edges[1::2]]

    @cached_property
    def _runs(self) -> list[tuple[Site, float]]:
        """How often the whole grid ran each site, if the rest was like what has marks."""
        counts = np.zeros(len(self.sites))
        leaders = np.array([site.threads.first for site in self.sites])
        for track in self.tracks:
            own = np.bincount(track.sites, minlength=len(self.sites))
            counts += own * (leaders == track.lane.thread) / (track.coverage or 1)
        counts *= self.reading.blocks / max(self.recorded_blocks, 1)
        return [(site, float(n)) for site, n in zip(self.sites, counts, strict=True) if n]

    @property
    def flops(self) -> float:
        """The operations of the tensor cores, with a multiply and an add as two."""
        return sum(site.work.flops * count for site, count in self._runs)

    @cached_property
    def _asked(self) -> dict[tuple[int | None, bool], float]:
        """The bytes by argument and direction. Infinite if they are not known."""
        asked: dict[tuple[int | None, bool], float] = defaultdict(float)
        for site, count in self._runs:
            for each in site.work.traffic:
                size = np.inf if each.size_bytes is None else each.size_bytes
                asked[each.argument, each.writes] += size * count
        return asked

    @property
    def moved_bytes(self) -> float:
        """What the blocks read and write of each tensor, up to its size: L2 may serve the rest."""
        sizes = (
            min(n, self.tensors[argument][1] or np.inf) for (argument, _), n in self._asked.items()
        )
        return float(sum(size for size in sizes if size < np.inf))

    @property
    def tensor_core_share(self) -> float | None:
        """Of their peak at the clock rate of this launch. None where that is not known."""
        card, mhz = self.card, self.reading.clock_mhz
        if not (card and card.mma_bytes_per_cycle and mhz and self.duration):
            return None
        if any(site.work.has_other_products for site, _ in self._runs):
            return None
        cycles = sum(site.work.mma_bytes * n for site, n in self._runs) / card.mma_bytes_per_cycle
        return cycles / (card.sm_count * mhz * self.duration)

    @property
    def bandwidth_share(self) -> float | None:
        """That of the peak of the GPU's memory which `moved_bytes` take."""
        if not (self.card and self.card.bytes_per_second and self.duration):
            return None
        return self.moved_bytes / (self.duration * 1e-6 * self.card.bytes_per_second)

    @property
    def notes(self) -> list[str]:
        """All that makes a figure less than exact."""
        notes = []
        if not self.is_whole:
            least = min(track.coverage for track in self.tracks)
            notes.append(
                "partial: the records are full, or a thread left early. They cover as little as "
                f"the first {least:.0%} of a thread's time. Shares are of what they cover, and "
                "rates assume that the rest was alike; raise `marks`"
            )
        if any(site.work.has_other_products for site, _ in self._runs):
            notes.append("some products are of a kind whose cost to the tensor cores is not known")
        for argument in dict.fromkeys(a for (a, _), size in self._asked.items() if size == np.inf):
            name, size = self.tensors[argument]
            outcome = "all of it counts" if size else "they do not count"
            notes.append(f"the accesses to `{name}` cannot be measured, so {outcome}")
        return [*notes, *self.cautions]


def role_of(track: Track) -> str:
    return f"{track.lane.role}{f' ({track.lane.role_name})' * bool(track.lane.role_name)}"
