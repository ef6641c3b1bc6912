"""Renders an error with its source line, carets, notes and a way out."""

from __future__ import annotations

import linecache
from collections.abc import Sequence

from tilewright_ir.diagnostics import KernelError, Span

from .errors import CompileError

__all__ = ["compile_error", "render"]

_SHOWN_CALLS = 6


def compile_error(error: KernelError) -> CompileError:
    """What the user sees of an error that a pass raised."""
    return CompileError(render(error.spans, error.message, error.notes, error.help))


def render(spans: Sequence[Span], message: str, notes: Sequence[str] = (), help: str = "") -> str:
    """`spans` is the place of the error, then the calls that led there."""
    lines = _quote(spans[0], f"error: {message}") if spans else [f"error: {message}"]
    lines += [f"  note: {note}" for note in notes]
    if help:
        lines.append(f"  help: {help}")
    calls = list(dict.fromkeys(spans[1:]))
    for call in calls[-_SHOWN_CALLS:]:
        lines += _quote(call, "note: called from here")
    return "\n".join(lines)


def _quote(span: Span, text: str) -> list[str]:
    heading = f"{span.file}:{span.line}:{span.column}: {text}"
    line = linecache.getline(span.file, span.line).rstrip()
    if not line:
        return [heading]
    indent = len(line) - len(line.lstrip())
    start = max(span.column - 1, indent)
    end = min(span.end_column - 1, len(line)) if span.end_line == span.line else len(line)
    carets = " " * (start - indent) + "^" * max(end - start, 1)
    return [heading, "    " + line[indent:].replace("\t", " "), "    " + carets]
