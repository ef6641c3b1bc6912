"""What the threads of a kernel did when, and where its time went. `kernel.trace` records it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.explain import page
from tilewright.timeline import perfetto, section, text
from tilewright.timeline.totals import KernelTimeline, Total

__all__ = ["KernelTimeline", "Timeline", "Total"]


class Timeline:
    """`str` says where the time went. A notebook shows the page."""

    def __init__(self, kernels: Sequence[KernelTimeline], result: Any) -> None:
        self.kernels = tuple(kernels)
        """One for each launch of the call."""
        self.result = result
        """What the call returned."""

    def __repr__(self) -> str:
        return text.render(self.kernels)

    def html(self) -> str:
        """The page of `kernel.explain()`, with the timeline at its top."""
        explained = dict.fromkeys((each.program, each.variant) for each in self.kernels)
        return page.render(list(explained), section.addition(self.kernels))

    def save(self, path: str | Path) -> None:
        """Writes the page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def save_perfetto(self, path: str | Path) -> None:
        """Writes JSON for ui.perfetto.dev."""
        Path(path).write_text(perfetto.render(self.kernels), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.framed(self.html())
