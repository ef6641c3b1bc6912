"""The paths that the walker may read in a function, and that its bytecode does not show.

Python compiles no annotation of a local name. And where Python would fail to read a local name
that is not yet assigned, the walker reads the global.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ..walker.source import assigned_names
from .bytecode import Path, summarize

_FIRST = ("value", "iter")
"""The fields that run before those that stand ahead of them in a node."""


@lru_cache(maxsize=1024)
def hidden_paths(definition: ast.FunctionDef) -> dict[Path, bool]:
    """With each comes whether what it leads to may be called."""
    free = set(_free_names(definition, set()))
    found: dict[Path, bool] = {}
    for node in ast.walk(definition):
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            calls = any(isinstance(part, ast.Call) for part in ast.walk(node.annotation))
            code = compile(f"[{ast.unparse(node.annotation)}]", "<annotation>", "eval")
            for path in summarize(code).paths:
                if path.scope != "global" or path.root in free:
                    found[path] = calls or found.get(path, False)
        elif isinstance(node, ast.FunctionDef):
            own = frozenset().union(*map(assigned_names, node.body))
            found.update((Path("global", name, ()), True) for name in sorted(own & free))
    return found


def _free_names(node: ast.AST, bound: set[str]) -> Iterator[str]:
    """The names that may be read before they are assigned. It adds to `bound`."""
    if isinstance(node, ast.expr):
        parts = list(ast.walk(node))
        names = [part for part in parts if isinstance(part, ast.Name)]
        own = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        own |= {part.arg for part in parts if isinstance(part, ast.arg)}
        yield from {name.id for name in names} - own - bound
        if isinstance(getattr(node, "ctx", None), ast.Store):
            bound |= own
    elif isinstance(node, ast.If):
        blocks: list[list[ast.AST]] = []
        rest: list[Any] = [node]
        while len(rest) == 1 and isinstance(rest[0], ast.If):
            blocks.append([rest[0].test, *rest[0].body])
            rest = rest[0].orelse
        sides = [(block, set(bound)) for block in (*blocks, rest)]
        for block, side in sides:
            for statement in block:
                yield from _free_names(statement, side)
        bound |= set.intersection(*(side for _, side in sides))
    else:
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield from {node.target.id} - bound
        elif isinstance(node, ast.FunctionDef):
            bound.add(node.name)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        inner = set(bound) if isinstance(node, ast.FunctionDef | ast.For | ast.While) else bound
        for name, value in sorted(ast.iter_fields(node), key=lambda item: item[0] not in _FIRST):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and name != "decorator_list":
                    yield from _free_names(child, inner)
