"""A timeline in the JSON format of trace events, which Perfetto and Chrome open."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.explain.facts import Line
from tilewright.timeline import text
from tilewright.timeline.totals import KernelTimeline, role_of
from tilewright.timeline.tracks import Track

Event = dict[str, Any]


def render(kernels: Sequence[KernelTimeline]) -> str:
    """A block is a process, and a thread that recorded is one of its threads."""
    events: list[Event] = []
    processes: dict[tuple[int, int], int] = {}
    for number, (kernel, start) in enumerate(zip(kernels, _starts(kernels), strict=True)):
        unit = "" if kernel.card else ", with a step of the simulator as a microsecond"
        for track in kernel.tracks:
            pid = processes.setdefault((number, track.block), len(processes) + 1)
            # Thread numbers are shared by all processes, and 0 is special.
            ids = {"pid": pid, "tid": (pid << 11) + track.lane.thread}
            names = {
                "process_name": f"{kernel.symbol}, block {track.block} on SM {track.sm}{unit}",
                "thread_name": f"thread {track.lane.thread}, of {role_of(track)}",
            }
            events += [{"ph": "M", "name": k, "args": {"name": v}, **ids} for k, v in names.items()]
            events += [{"ph": "X", **ids, **event} for event in _slices(kernel, track, start)]
    about = {"summary": text.render(kernels)}
    return json.dumps(
        {"displayTimeUnit": "ns", "otherData": about, "traceEvents": events}, separators=(",", ":")
    )


def _starts(kernels: Sequence[KernelTimeline]) -> Iterator[float]:
    """The simulator starts each launch at zero, so those are put end to end."""
    first, end = min((k.reading.start_ns for k in kernels if k.tracks), default=0), 0.0
    for kernel in kernels:
        yield (kernel.reading.start_ns - first) / 1000 if kernel.card else end
        end += kernel.duration


def _slices(kernel: KernelTimeline, track: Track, offset: float) -> Iterator[Event]:
    """Those that start together must come with the longest first, to be shown within each other."""

    def span(start: float, end: float) -> Event:
        first, last = round(offset + start, 3), round(offset + end, 3)
        return {"ts": first, "dur": round(last - first, 3)}

    for names, starts, ends in kernel.region_spans(track):
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            yield {"name": names[-1], "cat": "region", **span(start, end)}
    about = [
        {
            "name": text.title(site.kind, site.label.replace("`", "")),
            "cat": site.kind,
            "args": {"line": text.place(line, len(site.places))}
            if (line := Line.of(site.places))
            else {},
        }
        for site in kernel.sites
    ]
    times = track.times.tolist()
    for site, start, end in zip(track.sites.tolist(), times, times[1:], strict=False):
        yield {**about[site], **span(start, end)}
    if not track.is_whole:
        yield {"name": "not recorded", "cat": "gap", **span(times[-1], track.end)}
