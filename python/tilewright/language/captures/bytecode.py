"""Finds in a function's code the paths, such as `settings.tiles[0]`, by which it reads values."""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

Scope = Literal["global", "variable", "module", "unknown"]

_SILENT = frozenset(("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP", "NOT_TAKEN"))
_KINDS = {
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"), "attribute"),
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("CALL", "CALL_FUNCTION", "CALL_METHOD"), "call"),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), "variable"),
    **dict.fromkeys(("LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), "name"),
    **dict.fromkeys(("STORE_DEREF", "DELETE_DEREF"), "set_variable"),
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "set_global"),
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), "set_attribute"),
    "LOAD_GLOBAL": "global",
    "BINARY_SUBSCR": "item",
    "IMPORT_NAME": "module",
    "MATCH_CLASS": "match",
}


class Step(NamedTuple):
    kind: Literal["attribute", "item", "call"]
    key: Any
    """A name, a constant subscript, or a tuple of constant arguments."""


class Path(NamedTuple):
    scope: Scope
    root: str
    steps: tuple[Step, ...]


class _Token(NamedTuple):
    kind: str
    value: Any = None


@dataclass
class Summary:
    """What one function does, with all that is defined inside it."""

    paths: dict[Path, None] = field(default_factory=dict)
    set_variables: set[str] = field(default_factory=set)
    set_globals: set[str] = field(default_factory=set)
    set_attributes: set[str] = field(default_factory=set)
    formats: bool = False
    probes: bool = False
    matches_classes: bool = False


@lru_cache(maxsize=1024)
def summarize(code: types.CodeType) -> Summary:
    summary, tokens, at = Summary(), list(_tokens(code)), 0
    summary.probes = not {"getattr", "hasattr"}.isdisjoint(code.co_names)
    stores = {
        "set_variable": summary.set_variables,
        "set_global": summary.set_globals,
        "set_attribute": summary.set_attributes,
    }
    while at < len(tokens):
        kind, value = tokens[at]
        if kind in ("global", "variable", "name", "attribute"):
            paths, at = _paths(tokens, at)
            summary.paths.update(dict.fromkeys(paths))
            continue
        if kind == "module":
            level = tokens[at - 2].value or 0
            summary.paths[Path("module", "." * level + value, ())] = None
        elif kind in stores:
            stores[kind].add(value)
        summary.formats |= kind == "format"
        summary.matches_classes |= kind == "match"
        at += 1
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _add_nested(summary, inner)
    return summary


def _add_nested(summary: Summary, code: types.CodeType) -> None:
    inner = summarize(code)
    for path in inner.paths:
        is_own = path.scope == "variable" and path.root not in code.co_freevars
        if is_own or (path.scope == "variable" and path.root in inner.set_variables):
            summary.paths[Path("unknown", "", path.steps)] = None
        if not is_own:
            summary.paths[path] = None
    summary.set_variables |= inner.set_variables.intersection(code.co_freevars)
    summary.set_globals |= inner.set_globals
    summary.set_attributes |= inner.set_attributes
    summary.formats |= inner.formats
    summary.probes |= inner.probes
    summary.matches_classes |= inner.matches_classes


def _tokens(code: types.CodeType) -> Iterator[_Token]:
    """The instructions, in terms that every version of Python shares."""
    cells = {*code.co_cellvars, *code.co_freevars}
    for op in dis.get_instructions(code):
        name = op.opname
        if op.is_jump_target:
            yield _Token("other")
        if "_FAST" in name:
            # One instruction may do two things, as `STORE_FAST_LOAD_FAST` does.
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE", "DELETE")]
            names = op.argval if isinstance(op.argval, tuple) else [op.argval]
            for verb, variable in zip(verbs, names, strict=True):
                kind = "variable" if verb == "LOAD" else "set_variable"
                yield _Token("other" if variable in cells else kind, variable)
        elif name == "LOAD_SUPER_ATTR":
            yield from (_Token("other"), _Token("attribute", op.argval))
        elif name == "BINARY_OP" and op.argrepr == "[]":
            yield _Token("item")
        elif name.startswith("FORMAT_"):
            yield _Token("format")
        elif name not in _SILENT:
            yield _Token(_KINDS.get(name, "other"), op.argval)
    yield _Token("other")


def _paths(tokens: Sequence[_Token], start: int) -> tuple[list[Path], int]:
    """What the tokens from `start` on may stand for, and where they end."""
    steps: list[Step] = []
    if tokens[start] in (("global", "getattr"), ("global", "hasattr")):
        start, steps, at = _by_constant_name(tokens, start)
    else:
        at = start + (tokens[start].kind != "attribute")
    more, at = _steps(tokens, at)
    kind, root = tokens[start]
    scopes: dict[str, list[Scope]] = {
        "global": ["global"],
        "variable": ["variable"],
        "name": ["global", "variable"],
        "attribute": ["unknown"],
    }
    return [Path(scope, root, (*steps, *more)) for scope in scopes[kind]], at


def _by_constant_name(tokens: Sequence[_Token], start: int) -> tuple[int, list[Step], int]:
    """Reads `getattr(owner, "name")` as `owner.name`: the root, the steps, and their end."""
    if tokens[start + 1].kind in ("global", "variable"):
        steps, at = _steps(tokens, start + 2)
        arguments = _constants(tokens, at)
        end = at + len(arguments)
        if arguments and type(arguments[0]) is str and tokens[end] == ("call", len(arguments) + 1):
            return start + 1, [*steps, Step("attribute", arguments[0])], end + 1
    return start, [], start + 1


def _steps(tokens: Sequence[_Token], at: int) -> tuple[list[Step], int]:
    steps: list[Step] = []
    while True:
        constants = _constants(tokens, at)
        kind, value = tokens[at + len(constants)]
        if kind == "attribute" and not constants:
            steps.append(Step("attribute", value))
        elif kind == "item" and len(constants) == 1:
            steps.append(Step("item", constants[0]))
        elif kind == "call" and value == len(constants):
            steps.append(Step("call", constants))
        else:
            return steps, at
        at += len(constants) + 1


def _constants(tokens: Sequence[_Token], start: int) -> tuple[Any, ...]:
    end = start
    while tokens[end].kind == "constant":
        end += 1
    return tuple(token.value for token in tokens[start:end])
