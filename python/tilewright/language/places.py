"""Where in the author's source the front end is, and errors that point there."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from tilewright_ir.diagnostics import Span

from ..errors import CompileError
from ..source_errors import render

Node = ast.expr | ast.stmt | ast.arg

_PACKAGE = Path(__file__).parent
_OURS = (str(_PACKAGE), *(str(_PACKAGE.parent / n) for n in ("layout.py", "compat")))
_WALKER = str(_PACKAGE / "walker")


@dataclass
class Cursor:
    """The node that the walker is at in one function, and the calls that led to the function."""

    file: str
    lines: Sequence[str]
    node: Node
    calls: tuple[Span, ...]

    def spans(self) -> tuple[Span, ...]:
        node = self.node
        end_line = node.end_lineno or node.lineno
        start = self._column(node.lineno, node.col_offset)
        end = self._column(end_line, node.end_col_offset or 0)
        return (Span(self.file, node.lineno, start, end_line, end), *self.calls)

    def _column(self, line: int, offset_bytes: int) -> int:
        return len(self.lines[line - 1].encode()[:offset_bytes].decode()) + 1


cursor: ContextVar[Cursor | None] = ContextVar("cursor", default=None)


def here() -> tuple[Span, ...]:
    """The walker's place, or with no walker the Python line that called the language."""
    walking = cursor.get()
    return walking.spans() if walking else _python_calls(limit=1)


def is_ours(file: str) -> bool:
    """Whether a file is part of the front end."""
    return file.startswith(_OURS)


def line_span(file: str, line: int) -> Span:
    text = linecache.getline(file, line).rstrip()
    return Span(file, line, len(text) - len(text.lstrip()) + 1, line, len(text) + 1)


def _python_calls(limit: int) -> tuple[Span, ...]:
    """The lines of the author's code that Python itself is running, innermost first."""
    found: list[Span] = []
    frame: FrameType | None = sys._getframe(1)
    walking = cursor.get() is not None
    while frame is not None and len(found) < limit:
        file = frame.f_code.co_filename
        if walking and file.startswith(_WALKER):
            break
        if not is_ours(file) and frame.f_globals.get("__name__") != "contextlib":
            found.append(line_span(file, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def describe_error(message: str, *notes: str, help: str = "") -> str:
    helpers = _python_calls(limit=4) if cursor.get() else ()
    return render(helpers + here(), message, notes, help)


def refusal(message: str, *notes: str, help: str = "") -> CompileError:
    """An error at the current place, to be raised."""
    return CompileError(describe_error(message, *notes, help=help))
