"""An explanation as one HTML page."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path

from tilewright.explain import facts, pictures
from tilewright.explain.facts import Line
from tilewright.explain.listings import Listing, walk_through
from tilewright.explain.schedule import Step
from tilewright.program import Program
from tilewright.runtime.variant import Variant
from tilewright_ir.diagnostics import Remark

_SHOWN_GAP_LINES = 8
_CONTEXT_LINES = 1


Linker = Callable[[Line | None], str]
"""Gives the attribute that ties an element to a source line."""


@dataclass(frozen=True)
class Addition:
    """A section that stands before the others."""

    title: str
    render: Callable[[Variant, Linker], Iterable[str]]
    style: str
    script: str


def render(explained: Sequence[tuple[Program, Variant]], *additions: Addition) -> str:
    style, script = (
        (resources.files("tilewright.explain") / name).read_text()
        for name in ("page.css", "page.js")
    )
    style += "".join(each.style for each in additions)
    script += "".join(each.script for each in additions)
    title = ", ".join(dict.fromkeys(program.name for program, _ in explained))
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · Tilewright</title><style>{style}</style></head><body>"
        f"{''.join(_Article(*each).render(additions) for each in explained)}"
        f"<script>{script}</script></body></html>\n"
    )


def framed(page: str) -> str:
    """For a notebook. In a frame, the page's styles and the notebook's leave each other alone."""
    frame = 'sandbox="allow-scripts" style="width:100%;height:80vh;border:0"'
    return f'<iframe {frame} srcdoc="{escape(page)}"></iframe>'


class _Article:
    """The part of the page that is about one program."""

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program = program
        self.variant = variant
        self.walkthrough = walk_through(variant)
        self.line_numbers: dict[Line, int] = {}

    def render(self, additions: Sequence[Addition]) -> str:
        sections = {
            **{each.title: each.render(self.variant, self._link) for each in additions},
            "Lost speed": self._costliest(),
            "Resources": self._resources(),
            "Decisions": self._decisions(),
            "Pipeline": self._pipeline(),
            "Layouts": self._layouts(),
            "Shared memory": self._memory(),
            "Code": self._code(),
        }
        bodies = {title: "".join(parts) for title, parts in sections.items()}
        body = "".join(
            f"<section><h2>{t}</h2>{html}</section>" for t, html in bodies.items() if html
        )
        heading = f"{escape(self.program.name)} <small>for {self.variant.machine.target}</small>"
        return f"<article><h1>{heading}</h1>{body}</article>"

    def _link(self, line: Line | None) -> str:
        """The attribute by which the script finds all that belongs to a source line."""
        if line is None:
            return ""
        return f' data-line="{self.line_numbers.setdefault(line, len(self.line_numbers))}"'

    def _subheading(self, symbol: str) -> str:
        return f"<h3>{escape(symbol)}</h3>" if len(self.program.calls) > 1 else ""

    def _resources(self) -> Iterator[str]:
        for symbol, rows in facts.summaries(self.program, self.variant):
            cells = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in rows)
            yield f"{self._subheading(symbol)}<dl>{cells}</dl>"

    def _costliest(self) -> Iterator[str]:
        if costliest := facts.costliest(self.variant.remarks):
            yield "<p>What was declined, by estimated share of speed lost.</p>"
        for line, remark in costliest:
            yield self._decision(line, [_item(f"{remark.cost:.0%}", remark)])

    def _decisions(self) -> Iterator[str]:
        for line, remarks in facts.by_line(self.variant.remarks):
            yield self._decision(line, (_item(remark.topic, remark) for remark in remarks))

    def _decision(self, line: Line | None, items: Iterable[str]) -> str:
        place = f"{Path(line.file).name}:{line.number}" if line else "the whole program"
        code = escape(line.text.strip()) if line else ""
        return (
            f'<div class="decision"><div{self._link(line)}><small>{escape(place)}</small>'
            f"<code>{code}</code></div><ul>{''.join(items)}</ul></div>"
        )

    def _pipeline(self) -> Iterator[str]:
        for symbol, steps in self.walkthrough.schedules.items():
            if steps:
                yield self._subheading(symbol)
                yield "<p>Roles run side by side. Steps with the same dot use the same barrier.</p>"
                yield f'<div class="pipeline">{self._steps(steps, {})}</div>'

    def _steps(self, steps: Iterable[Step], barriers: dict[str, int]) -> str:
        def one(step: Step) -> str:
            text = escape(step.text)
            if step.steps:
                inner = self._steps(step.steps, barriers)
                return f'<div class="group {step.kind}"><small>{text}</small>{inner}</div>'
            if step.barrier is not None:
                fill = pictures.colour(barriers.setdefault(step.barrier, len(barriers)), 50)
                text += f'<i title="{escape(step.barrier)}" style="background:{fill}"></i>'
            place = escape(f"{step.line}: {step.line.text.strip()}" if step.line else "")
            return (
                f'<div class="step {step.kind}" title="{place}"{self._link(step.line)}>{text}</div>'
            )

        runs = itertools.groupby(steps, key=lambda step: step.kind == "role")
        parts = ((are_roles, "".join(map(one, run))) for are_roles, run in runs)
        return "".join(
            f'<div class="lanes">{html}</div>' if lanes else html for lanes, html in parts
        )

    def _layouts(self) -> Iterator[str]:
        reasons = {r.layout: r.text for r in reversed(self.variant.remarks) if r.layout}
        for named, reason in reversed(reasons.items()):
            threads, registers = pictures.owners(named)
            copies = named.layout.replication
            held = f" Each element is held by {copies} threads; the first is shown." * (copies > 1)
            yield (
                f"<h3>{escape(named.name)} <small>{'x'.join(map(str, named.shape))}</small></h3>"
                f"<p>{prose(reason)}.{held}<br><code>{named.layout}</code></p>"
                f'<div class="figures"><figure>{pictures.warps_picture(threads)}'
                "<figcaption>By warp</figcaption></figure>"
                f"<figure>{pictures.threads_picture(threads, registers)}"
                "<figcaption>The first elements, as thread:register</figcaption></figure></div>"
            )

    def _memory(self) -> Iterator[str]:
        limit_bytes = self.variant.machine.card.shared_bytes
        for symbol, info in self.variant.kernels.items():
            if info.buffers:
                yield self._subheading(symbol) + pictures.memory_picture(info.buffers, limit_bytes)

    def _code(self) -> Iterator[str]:
        listings = self.walkthrough.listings
        tabs = "".join(f"<button>{name}</button>" for name in listings)
        yield "<p>Choose a line on either side to see all that belongs to it.</p>"
        yield '<div class="code"><div><header>Python</header>'
        yield f'<pre class="source">{self._source()}</pre></div><div><header>{tabs}</header>'
        yield from (
            f'<pre class="listing" hidden>{self._listing(x)}</pre>' for x in listings.values()
        )
        yield "</div></div>"

    def _source(self) -> str:
        rows, last = [], None
        lines = sorted(line for line in self.walkthrough.source if line.text)
        for line in lines:
            if last and last.file == line.file and line.number - last.number <= _SHOWN_GAP_LINES:
                first = last.number + 1
            else:
                first = max(line.number - _CONTEXT_LINES, 1)
                rows.append(f"<em>{escape(line.file)}</em>")
            for shown in (Line(line.file, number) for number in range(first, line.number + 1)):
                link = f'{self._link(line)} tabindex="0"' if shown == line else ""
                rows.append(
                    f"<span{link}><small>{shown.number:>4}</small> {escape(shown.text)}</span>"
                )
            last = line
        return "".join(rows)

    def _listing(self, listing: Listing) -> str:
        runs = itertools.groupby(listing, key=lambda row: row[1])
        texts = ((line, "\n".join(text for text, _ in run)) for line, run in runs)
        return "".join(
            f"<span{self._link(line)}>{escape(text, False)}</span>" for line, text in texts
        )


def _item(heading: str, remark: Remark) -> str:
    kind, text = "taken", prose(remark.text)
    if not remark.taken:
        kind, text = "declined", f"Declined: {text}<small>Help: {prose(remark.help)}</small>"
    return f'<li class="{kind}"><b>{escape(heading)}</b><span>{text}</span></li>'


def prose(text: str) -> str:
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", escape(text))
