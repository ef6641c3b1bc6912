"""A timeline in words, which its page shows too."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.explain.facts import Line
from tilewright.timeline.totals import KernelTimeline, Total

_SHOWN_WAITS, _SHOWN_OTHERS = 5, 3
_LEAST_WAIT, _LEAST_OTHER = 0.001, 0.1
"""Shares of a role's time."""
KINDS = {"wait": "waits", "copy": "copies", "product": "products", "compute": "other work"}

_SIMULATED = (
    "these times are steps of the simulator, which show the order of events and nothing of a "
    "GPU's speed"
)


def render(kernels: Sequence[KernelTimeline]) -> str:
    return "\n\n".join("\n".join(_lines(kernel)) for kernel in kernels)


def _lines(kernel: KernelTimeline) -> Iterator[str]:
    yield heading(kernel)
    yield from (f"  {name:<14}{value}" for name, value in figures(kernel))
    for role, split, shown in roles(kernel):
        yield f"{role}: {split}"
        for total in shown:
            yield f"  {total.share:>6.1%}  {title(total.kind, total.name)}, {spread(kernel, total)}"
            if line := total.line:
                yield f"{'':10}{place(line, len(total.lines))}: {line.text.strip()}".rstrip()


def heading(kernel: KernelTimeline) -> str:
    where = f"on {kernel.card.name}" if kernel.card else "in the simulator"
    if not kernel.tracks:
        return f"{kernel.symbol} {where}: no block that records was run"
    blocks = kernel.reading.blocks
    recorded = f"{kernel.recorded_blocks} of {blocks:,} block{'s' * (blocks != 1)} recorded"
    return f"{kernel.symbol} {where}: {time(kernel, kernel.duration)}, {recorded}"


def figures(kernel: KernelTimeline) -> list[tuple[str, str]]:
    if not kernel.tracks:
        return []
    cores, memory = f"{kernel.flops:,.0f} operations", f"{kernel.moved_bytes:,.0f} bytes"
    if kernel.card:
        cores = f"{kernel.flops / kernel.duration / 1e6:,.1f} TFLOP/s"
        memory = f"{kernel.moved_bytes / kernel.duration / 1e3:,.0f} GB/s"
    if (share := kernel.tensor_core_share) is not None:
        cores = f"{share:.0%} of peak at {kernel.reading.clock_mhz:,.0f} MHz, {cores}"
    if (share := kernel.bandwidth_share) is not None:
        memory = f"{share:.0%} of peak bandwidth, {memory}"
    notes = [_SIMULATED] * (kernel.card is None) + kernel.notes
    rows = [("tensor cores", cores)] * bool(kernel.flops) + [("memory", memory)]
    return rows + [("note", note) for note in notes]


def roles(kernel: KernelTimeline) -> Iterator[tuple[str, str, list[Total]]]:
    """Each role, how its time is split, and its longest waits, its longest work and its regions."""
    for role in dict.fromkeys(total.role for total in kernel.totals):
        own = {
            kind: [total for total in kernel.totals if (total.role, total.kind) == (role, kind)]
            for kind in (*KINDS, "region")
        }
        parts = (
            f"{sum(total.share for total in own[kind]):.0%} {word}"
            for kind, word in KINDS.items()
            if own[kind]
        )
        waits = [total for total in own["wait"] if total.share >= _LEAST_WAIT][:_SHOWN_WAITS]
        others = (*own["copy"], *own["product"], *own["compute"])
        work = sorted((t for t in others if t.share >= _LEAST_OTHER), key=lambda t: -t.share)
        yield role, ", ".join(parts), waits + work[:_SHOWN_OTHERS] + own["region"]


def title(kind: str, name: str) -> str:
    if kind == "compute":
        return f"other work, with loads of {name}" if name else "other work"
    return f"{'wait for' if kind == 'wait' else kind} {name}"


def spread(kernel: KernelTimeline, total: Total) -> str:
    times = "once" if total.count == 1 else f"{total.count:,} times"
    return f"{times}, at most {time(kernel, total.longest)}"


def time(kernel: KernelTimeline, length: float) -> str:
    return f"{length:,.{2 if length < 10 else 1}f} µs" if kernel.card else f"{length:,.0f} steps"


def place(first: Line, lines: int = 1) -> str:
    more = f" and {lines - 1} more line{'s' * (lines > 2)}" * (lines > 1)
    return f"{Path(first.file).name}:{first.number}{more}"
