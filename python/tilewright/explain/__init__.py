"""What the compiler chose for a kernel, what it declined, and why."""

from __future__ import annotations

from pathlib import Path

from tilewright.explain import page, text
from tilewright.program import Program
from tilewright.runtime.variant import Variant

__all__ = ["Explanation"]


class Explanation:
    """`str` gives it as text. A notebook shows it as a page with pictures."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program = program
        self.variant = variant

    def __repr__(self) -> str:
        return text.render(self.program, self.variant)

    def html(self) -> str:
        """One page, which needs no other file and no network."""
        return page.render([(self.program, self.variant)])

    def save(self, path: str | Path) -> None:
        """Writes the page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def _repr_html_(self) -> str:
        return page.framed(self.html())
