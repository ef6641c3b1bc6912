"""Reads the declarations of variables, with their initializers."""

from __future__ import annotations

import math

from tilewright.sim.ptx.constants import (
    read_count,
    read_expression,
    read_integer,
    read_number,
    read_offset,
)
from tilewright.sim.ptx.syntax import Initial, Name, PtxError, Scope, Variable
from tilewright.sim.ptx.tokens import MAX_NESTING, Tokens, is_name, is_number
from tilewright.sim.ptx.types import TYPE_BYTES

MAX_VARIABLE_BYTES = 1 << 30
MAX_ALIGN_BYTES = 1 << 23
SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
_HANDLES = (".texref", ".samplerref", ".surfref")


def read_declaration(tokens: Tokens, scope: Scope) -> None:
    attributes = read_attributes(tokens)
    tokens.separated(lambda: read_variable(tokens, scope, *attributes))
    tokens.expect(";")


def read_attributes(tokens: Tokens) -> tuple[str, str, int, int]:
    space, type_name, length, align = tokens.take()[1:], "", 1, 0
    while (word := tokens.peek()).startswith("."):
        if word[1:] in TYPE_BYTES:
            type_name = tokens.take()[1:]
        elif word in _HANDLES:
            tokens.take()
            type_name = "u64"
        elif word in (".v2", ".v4"):
            length = int(tokens.take()[2])
        elif tokens.accept(".align"):
            align = _read_alignment(tokens)
        elif tokens.accept(".ptr"):  # What follows describes the pointee.
            if tokens.peek() in SPACES:
                tokens.take()
            if tokens.accept(".align"):
                read_count(tokens)
        elif not read_placement(tokens):
            raise tokens.expected("a type")
    if not type_name:
        raise tokens.expected("a type")
    return space, type_name, length, align or TYPE_BYTES[type_name] * length


def read_placement(tokens: Tokens) -> bool:
    """Skips an `.attribute`, which says only whether the host sees something too."""

    def attribute() -> None:
        if not (tokens.accept(".managed") or tokens.accept(".unified")):
            raise tokens.expected("`.managed` or `.unified`")
        if tokens.accept("("):
            tokens.enclosed(")", lambda: read_number(tokens))

    if found := tokens.accept(".attribute"):
        tokens.expect("(")
        tokens.enclosed(")", attribute)
    return found


def read_variable(
    tokens: Tokens, scope: Scope, space: str, type_name: str, length: int, align: int
) -> Variable:
    position, name, size = tokens.position(), tokens.name(), TYPE_BYTES[type_name]
    if tokens.accept("<"):
        scope.register_ranges[name] = Variable(name, space, type_name, size, read_count(tokens), 1)
        tokens.expect(">")
        return scope.register_ranges[name]
    extents = []
    while tokens.accept("["):
        extents.append(0 if tokens.peek() == "]" else read_count(tokens))
        if len(extents) > MAX_NESTING:
            raise tokens.too_deep()
        tokens.expect("]")
    extents += [length] * (length > 1)
    initial = dict(_read_initializer(tokens, extents, 0)) if tokens.accept("=") else {}
    if initial and extents[:1] == [0]:
        extents[0] = max(initial) // (math.prod(extents[1:]) or 1) + 1
    count = math.prod(extents) or None
    if size * (count or 0) > MAX_VARIABLE_BYTES:
        raise PtxError(f"`{name}` is larger than {MAX_VARIABLE_BYTES} bytes", *position)
    if (given := max(initial, default=-1) + 1) > (count or 0):
        raise PtxError(f"`{name}` has {count or 0} elements and {given} values", *position)
    values = tuple(initial.items())
    scope.variables[name] = Variable(name, space, type_name, size, count, align, values)
    return scope.variables[name]


def _read_initializer(tokens: Tokens, extents: list[int], first: int) -> list[tuple[int, Initial]]:
    """Values with their element numbers. As in C, a row in braces may be incomplete."""
    values: list[tuple[int, Initial]] = []
    if not tokens.accept("{"):
        return [(first, _read_initial(tokens))]
    row, at = math.prod(extents[1:]), first

    def item() -> None:
        nonlocal at
        room = first + extents[0] * row - at if extents and extents[0] else MAX_VARIABLE_BYTES
        if table := tokens.plain_integers(room):
            values.append((at, Initial(tuple(table))))
            at += len(table)
        step = row if tokens.peek() == "{" else 1
        if extents and extents[0] and at >= first + extents[0] * row:
            raise tokens.error(f"there are more than {extents[0] * row} values")
        values.extend(_read_initializer(tokens, extents[1:], at))
        at += step

    tokens.nested(lambda: tokens.enclosed("}", item))
    return values


def _read_initial(tokens: Tokens) -> Initial:
    if is_number(tokens.peek()) and tokens.peek(1) == "(":
        position, mask = tokens.position(), read_integer(tokens) % (1 << 64)
        shift = mask.bit_length() - 8
        if shift % 8 or not mask or mask != 0xFF << shift:
            raise PtxError("a mask must select one byte", *position)
        tokens.expect("(")
        inner = tokens.nested(lambda: _read_initial(tokens))
        tokens.expect(")")
        return Initial(inner.value, shift)
    if tokens.accept("generic"):
        tokens.expect("(")
        name = tokens.name()
        tokens.expect(")")
        return Initial(Name(name, offset=read_offset(tokens)))
    if is_name(tokens.peek()):
        return Initial(Name(tokens.name(), offset=read_offset(tokens)))
    return Initial(read_expression(tokens))


def _read_alignment(tokens: Tokens) -> int:
    position, align = tokens.position(), read_count(tokens)
    if align.bit_count() != 1 or align > MAX_ALIGN_BYTES:
        raise PtxError(f"an alignment is a power of two up to {MAX_ALIGN_BYTES}", *position)
    return align
