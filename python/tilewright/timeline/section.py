"""A timeline as a section of the explain page. `section.js` draws it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from html import escape
from importlib import resources
from typing import Any

import numpy as np

from tilewright.explain.facts import Line
from tilewright.explain.page import Addition, Linker, prose
from tilewright.runtime.variant import Variant
from tilewright.timeline import text
from tilewright.timeline.totals import KernelTimeline, Total, role_of
from tilewright.timeline.tracks import Track


def addition(kernels: Sequence[KernelTimeline]) -> Addition:
    def render(variant: Variant, link: Linker) -> Iterator[str]:
        for kernel in kernels:
            yield from _parts(kernel, link) if kernel.variant is variant else ()

    files = resources.files("tilewright.timeline")
    style, script = ((files / f"section.{end}").read_text("utf-8") for end in ("css", "js"))
    return Addition("Timeline", render, style, script)


def _parts(kernel: KernelTimeline, link: Linker) -> Iterator[str]:
    yield f"<h3>{escape(text.heading(kernel))}</h3><dl>"
    yield from (f"<dt>{name}</dt><dd>{prose(value)}</dd>" for name, value in text.figures(kernel))
    yield "</dl>"
    if not kernel.tracks:
        return
    blocks = {track.block: track.sm for track in kernel.tracks}
    options = "".join(
        f'<option value="{n}">block {n}, on SM {sm}</option>' for n, sm in blocks.items()
    )
    kinds = {**text.KINDS, "region": "regions"}
    keys = "".join(f'<span><i class="{kind}"></i>{word}</span>' for kind, word in kinds.items())
    # With no `<` in it, no name can end the script.
    data = json.dumps(_data(kernel), separators=(",", ":")).replace("<", "\\u003c")
    links = "".join(f"<a{link(Line.of(site.places))}></a>" for site in kernel.sites)
    yield (
        f'<div class="timeline"><header><select aria-label="Block">{options}</select>'
        '<button class="in">Zoom in</button><button class="out">Zoom out</button>'
        f'<button class="all">Show all</button>{keys}</header>'
        '<canvas role="img" tabindex="0" aria-label="What each thread did when"></canvas>'
        '<p class="detail">Point at a bar to see what it is, and choose it to mark its line. '
        "Drag to move, and scroll with Ctrl to zoom.</p>"
        f'<div hidden>{links}</div><script type="application/json">{data}</script></div>'
    )
    for role, split, shown in text.roles(kernel):
        yield f"<h3>{escape(role)} <small>{split}</small></h3>"
        yield from (_row(kernel, total, link) for total in shown)


def _row(kernel: KernelTimeline, total: Total, link: Linker) -> str:
    name, code = text.title(total.kind, total.name), ""
    name = escape(name) if total.kind == "region" else prose(name)
    if line := total.line:
        place = escape(text.place(line, len(total.lines)))
        code = f"<small>{place}</small> <code>{escape(line.text.strip())}</code>"
    return (
        f'<div class="total"{link(line)}><b>{total.share:.1%}</b>'
        f'<span class="meter"><i class="{total.kind}" style="width:{total.share:.1%}"></i></span>'
        f"<span>{name} <small>{text.spread(kernel, total)}</small></span>"
        f"<span>{code}</span></div>"
    )


def _data(kernel: KernelTimeline) -> dict[str, Any]:
    """Times are whole nanoseconds, or steps, each given as its distance from the one before."""
    scale = 1000 if kernel.card else 1

    def describe(track: Track) -> dict[str, Any]:
        times = np.rint(track.times * scale).astype(np.int64)
        return {
            "block": track.block,
            "name": f"thread {track.lane.thread}, of {role_of(track)}",
            "sites": track.sites.tolist(),
            "steps": np.diff(times, prepend=0).tolist(),
            "end": round(track.end * scale),
        }

    sites = [
        {
            "kind": site.kind,
            "title": text.title(site.kind, site.label.replace("`", "")),
            "regions": site.regions,
            "code": f"{text.place(line, len(site.places))}: {line.text.strip()}"
            if (line := Line.of(site.places))
            else "",
        }
        for site in kernel.sites
    ]
    return {
        "simulated": not kernel.card,
        "sites": sites,
        "tracks": list(map(describe, kernel.tracks)),
    }
