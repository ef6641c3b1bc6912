"""A function's parameters and sizes, in the terms that a launch works with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from ..errors import CompileError
from ..program import ScalarParam, TensorParam
from ..source_errors import render
from . import sizes
from .buffers import Size, Storage
from .dtypes import int32
from .scalars import Scalar, Symbol


class Host:
    """Turns the scalars in shapes and grids into expressions that a launch can evaluate."""

    def __init__(self, params: list[Storage | Symbol]) -> None:
        self._params = params
        tensors = [p for p in params if isinstance(p, Storage)]
        extents = [n for tensor in tensors for n in (*tensor.shape, *(tensor.strides or ()))]
        self._known = {p.name for p in params if isinstance(p, Symbol) and not p.dtype.is_float}
        self._known |= {symbol.name for n in extents if (symbol := _alone(n)) is not None}
        # A launch passes by name, so only an int32 argument can also be a dynamic size.
        self._others = {
            p.name: "a tensor" if isinstance(p, Storage) else f"an argument of {p.dtype}"
            for p in params
            if isinstance(p, Storage) or p.dtype is not int32
        }
        given = [p for p in tensors if p.source == "argument"]
        shapes = [_expression(size, p) for p in given for size in p.shape]
        steps = [_expression(step, p) for p in given if p.packs for step in p.strides or ()]
        shapes += steps
        while found := {n.unknown(self._known) for n in shapes if not isinstance(n, int)} - {None}:
            self._known |= found

    def params(self) -> tuple[TensorParam | ScalarParam, ...]:
        return tuple(
            ScalarParam(p.name, p.dtype.numpy)
            if isinstance(p, Symbol)
            else TensorParam(
                p.name,
                p.dtype.numpy,
                self.sizes(p.shape, p),
                None if p.strides is None else self.sizes(p.strides, p),
                p.source,
                p.is_cleared,
                p.packs or "",
            )
            for p in self._params
        )

    def name(self, param: Storage | Symbol, user: Any) -> str:
        if isinstance(param, Symbol) and param.is_size:
            if param.name in self._others:
                message = f"`{param.name}` names both {self._others[param.name]} and a dynamic size"
                raise CompileError(render(user.spans, message))
            if param.name not in self._known:
                message = f"no argument gives the dynamic size `{param.name}`"
                advice = "make it a size or stride of a tensor, or part of a size by `+`, `-`, `*`"
                raise CompileError(render(user.spans, message, help=advice))
        return param.name

    def sizes(self, values: tuple[Size, ...], user: Any) -> tuple[Any, ...]:
        for symbol in _symbols(values):
            self.name(symbol, user)
        return tuple(_expression(value, user) for value in values)


def _symbols(values: Iterable[Size]) -> Iterator[Symbol]:
    for value in values:
        if isinstance(value, Symbol):
            yield value
        elif isinstance(value, Scalar) and value.is_expression:
            yield from _symbols(value.operands)


def size_of(value: Size) -> Any:
    """A size that stands outside any kernel, as the host computes it."""
    return _expression(value, SimpleNamespace(spans=()))


def _expression(value: Size, user: Any) -> Any:
    if isinstance(value, int) or value.number is not None:
        return value if isinstance(value, int) else value.number
    if (symbol := _alone(value)) is not None:
        return sizes.Named(symbol.name)
    if value.operator not in sizes.MEANINGS or not value.is_expression:
        message = f"a launch cannot compute the size {value!r}"
        advice = "use arithmetic, comparisons, `min` and `max` on sizes and scalar arguments"
        raise CompileError(render(user.spans, message, help=advice))
    return sizes.Computed(value.operator, tuple(_expression(x, user) for x in value.operands))


def _alone(value: Size) -> Symbol | None:
    """The symbol that a size is, but for integer casts."""
    while isinstance(value, Scalar) and value.operator == "int" and value.dtype.bits >= 32:
        if value.operands[0].dtype.is_float:
            return None
        value = value.operands[0]
    return value if isinstance(value, Symbol) else None
