"""The text that a function was compiled from, whatever has happened to its file since."""

from __future__ import annotations
import __future__

import dis
import inspect
import linecache
import os
import time
import traceback
import weakref
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from types import CodeType
from typing import Any, NamedTuple

_STARTED = time.time()
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


class Text(NamedTuple):
    lines: tuple[str, ...]
    first_line: int


_texts: dict[int, tuple[weakref.ref[CodeType], Text]] = {}
"""By the identity of the code, since equal code may come from other annotations."""


def text_of(code: CodeType, space: dict[str, Any]) -> Text | None:
    """The file is read once, for the code and all around it that is running.

    Gives None if by then the file no longer held the code.
    """
    if id(code) not in _texts:
        linecache.checkcache(code.co_filename)
        lines = tuple(linecache.getlines(code.co_filename, space))
        running = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
        around = [
            outer
            for outer in running
            if outer.co_filename == code.co_filename and id(code) in map(id, _nested(outer))
        ]
        # Import hooks change code too, so only a file that may have been edited is compared.
        is_recent = _is_recent(code.co_filename)
        for outer in (*reversed(around), code):
            if twin := _twin(outer, lines) if is_recent else outer:
                _keep(outer, twin, lines)
            if twin or outer.co_name != "<module>":
                break
    return _texts[id(code)][1] if id(code) in _texts else None


def _keep(code: CodeType, twin: CodeType, lines: tuple[str, ...]) -> None:
    for own, other in zip(_nested(code), _nested(twin), strict=True):
        reference = weakref.ref(own, partial(_texts.pop, id(own)))
        _texts.setdefault(id(own), (reference, Text(lines, other.co_firstlineno)))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)


def _is_recent(file: str) -> bool:
    try:
        return os.stat(file).st_ctime >= _STARTED
    except (OSError, ValueError):
        return False


def _twin(code: CodeType, lines: tuple[str, ...]) -> CodeType | None:
    """The nearest code in a text that does the same, wherever it has moved."""
    try:
        compiled = _compiled(lines, code.co_flags & __future__.annotations.compiler_flag)
    except (SyntaxError, ValueError):
        return None
    named = [other for other in _nested(compiled) if other.co_name == code.co_name]
    named.sort(key=lambda other: abs(other.co_firstlineno - code.co_firstlineno))
    outline = _outline(code)
    return next((other for other in named if _outline(other) == outline), None)


@lru_cache(maxsize=8)
def _compiled(lines: tuple[str, ...], flags: int) -> CodeType:
    return compile("".join(lines), "<source>", "exec", flags, dont_inherit=True)


def _outline(code: CodeType) -> list[Hashable]:
    """The instructions, less what depends on the rest of the file: how a method is called."""
    found: list[Any] = [sum(isinstance(inner, CodeType) for inner in code.co_consts)]
    for op in dis.get_instructions(code):
        if isinstance(op.argval, CodeType):
            found.append(_outline(op.argval))
        elif op.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            operand = None if op.opcode in _JUMPS else op.argval
            found.append((op.opname.replace("METHOD", "ATTR"), type(operand), operand))
    return found
