"""What the compiler chose for a kernel, what it declined, and why."""

from __future__ import annotations

import html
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
        # In a frame, the page's styles and the notebook's leave each other alone.
        frame = 'sandbox="allow-scripts" style="width:100%;height:80vh;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'
