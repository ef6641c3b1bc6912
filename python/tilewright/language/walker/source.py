"""Finding the syntax tree of a Python function."""

from __future__ import annotations

import ast
import builtins
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ... import collector
from ..places import refusal
from .texts import text_of

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")
"""The fields of a statement that lead to other statements."""


@dataclass(frozen=True)
class Source:
    file: str
    lines: tuple[str, ...]
    node: ast.FunctionDef | ast.Lambda


@lru_cache(maxsize=32)
@collector.paused()
def _definitions(lines: tuple[str, ...]) -> dict[tuple[str, int], ast.FunctionDef]:
    nodes: list[ast.AST] = [ast.parse("".join(lines))]
    for node in nodes:
        nodes += (inner for field in _BLOCKS for inner in getattr(node, field, ()))
    return {
        (node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])): node
        for node in nodes
        if isinstance(node, ast.FunctionDef)
    }


def find_source(function: Callable[..., Any]) -> Source | None:
    code = getattr(function, "__code__", None)
    if code is None or (text := text_of(code, function.__globals__)) is None:
        return None
    with suppress(SyntaxError):
        if node := _definitions(text.lines).get((code.co_name, text.first_line)):
            return Source(code.co_filename, text.lines, node)
    return None


def source_of(function: Callable[..., Any]) -> Source:
    if (source := find_source(function)) is not None:
        return source
    name, code = getattr(function, "__name__", function), getattr(function, "__code__", None)
    if code is not None and text_of(code, function.__globals__) is None:
        raise refusal(
            f"the source of `{name}` is lost: {code.co_filename} was edited after it was imported",
            help="reload that module, or restart Python",
        )
    raise refusal(
        f"cannot find the source of `{name}`",
        help="define it with `def` in a file or notebook, or build it with `T.Builder`",
    )


def surroundings(function: Callable[..., Any]) -> Mapping[str, Any]:
    """The names that a function sees besides its own."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            captured[name] = cell.cell_contents
    return ChainMap(captured, function.__globals__, vars(builtins))


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all below them, short of the insides of functions and comprehensions."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES + _COMPREHENSIONS):
            pending += ast.iter_child_nodes(node)


@lru_cache(maxsize=4096)
def assigned_names(statement: ast.AST) -> frozenset[str]:
    return frozenset(
        node.name if isinstance(node, ast.FunctionDef) else node.id
        for node in own_nodes([statement])
        if isinstance(node, ast.FunctionDef)
        or (isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load))
    )
