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
    **dict.fromkeys(("COPY", "SWAP", "DUP_TOP", "DUP_TOP_TWO", "ROT_TWO", "ROT_THREE"), "shuffle"),
    "STORE_SUBSCR": "set_item",
    "INPLACE_ADD": "increment",
    "IS_OP": "is",
    "LOAD_GLOBAL": "global",
    "BINARY_SUBSCR": "item",
    "IMPORT_NAME": "module",
    "MATCH_CLASS": "match",
}


class Step(NamedTuple):
    kind: Literal["attribute", "item", "call", "test", "count"]
    """A path may end in a `test` for None, or in a `count`, which adds a constant in place."""
    key: Any = None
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
    reflects: bool = False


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
        summary.reflects |= kind == "match"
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
    summary.reflects |= inner.reflects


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
        elif name == "BINARY_OP" and op.argrepr == "+=":
            yield _Token("increment")
        elif name.startswith("POP_JUMP") and name.endswith("_NONE"):
            yield from (_Token("constant"), _Token("is"))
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
    last, at = _ending(tokens, at, None if steps or more else root)
    scopes: dict[str, list[Scope]] = {
        "global": ["global"],
        "variable": ["variable"],
        "name": ["global", "variable"],
        "attribute": ["unknown"],
    }
    return [Path(scope, root, (*steps, *more, *last)) for scope in scopes[kind]], at


def _ending(tokens: Sequence[_Token], at: int, name: str | None) -> tuple[list[Step], int]:
    """Steps for a use that lets nothing of a value out. `name` is the root, if it stands alone."""
    if tokens[at] == ("constant", None) and tokens[at + 1].kind == "is":
        return [Step("test")], at + 2
    places = [n for n in range(at, min(at + 9, len(tokens))) if tokens[n].kind != "shuffle"]
    match [tokens[n] for n in places]:
        case [("constant", _), ("increment", _), ("set_global" | "set_variable", target), *_]:
            return ([Step("count")], places[2]) if target == name else ([], at)
        case [("attribute", key), ("constant", _), ("increment", _), ("set_attribute", _), *_]:
            return [Step("attribute", key), Step("count")], places[3]
        case [
            ("constant", key),
            ("item", _),
            ("constant", _),
            ("increment", _),
            ("set_item", _),
            *_,
        ] if tokens[at + 1].kind == "shuffle":
            return [Step("item", key), Step("count")], places[4]
    return [], at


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
