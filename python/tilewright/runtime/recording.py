"""Runs a function on placeholders and symbolic numbers, in place of the values of a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.runtime.placeholders import Placeholder, Recording, outline_of
from tilewright.runtime.views import Geometry
from tilewright.symbolic import concrete, mapped

INTEGERS = frozenset((int, bool, *(np.dtype(code).type for code in np.typecodes["AllInteger"])))
REALS = frozenset((float, np.float16, np.float32, np.float64))

Place = int | str
"""The position or the keyword of an argument."""


class Values(NamedTuple):
    """Those of a call. Tuples among them count as their items."""

    args: tuple[Any, ...]
    keywords: Mapping[str, Any]

    def items(self) -> list[tuple[Place, Any]]:
        return [*enumerate(self.args), *self.keywords.items()]

    def leaves(self) -> Iterator[tuple[Place, Any]]:
        def within(value: Any) -> Iterator[Any]:
            if isinstance(value, tuple):
                yield from (leaf for item in value for leaf in within(item))
            else:
                yield value

        for place, value in self.items():
            yield from ((place, leaf) for leaf in within(value))

    def arrays(self) -> list[Any]:
        """The distinct ones."""
        return list({id(x): x for _, x in self.leaves() if hasattr(x, "__dlpack__")}.values())

    def mapped(self, function: Callable[[Place, Any], Any]) -> Values:
        def within(place: Place, value: Any) -> Any:
            if isinstance(value, tuple):
                return mapped(lambda item: within(place, item), value)
            return function(place, value)

        args = tuple(within(*each) for each in enumerate(self.args))
        return Values(args, {name: within(name, x) for name, x in self.keywords.items()})

    def with_arrays(self, function: Callable[[Any], Any]) -> Values:
        others = {id(array): function(array) for array in self.arrays()}
        return self.mapped(lambda _, value: others.get(id(value), value))

    def __str__(self) -> str:
        def spelled(value: Any) -> str:
            if hasattr(value, "__dlpack__") and hasattr(value, "shape"):
                return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            if isinstance(value, tuple):
                return f"({', '.join(map(spelled, value))})"
            return repr(value)

        named = (f"{name}={spelled(value)}" for name, value in self.keywords.items())
        return ", ".join([*map(spelled, self.args), *named])


def is_number(value: Any) -> bool:
    return type(value) in INTEGERS or type(value) in REALS


def symbolic(
    recording: Recording,
    values: Values,
    free: Collection[Place],
    varying: Collection[Place] | None = None,
) -> Values:
    """The values with variables for their numbers, and then for their arrays' numbers.

    Numbers in places that are not `free` are pinned. If `varying` is given, only those in its
    places are variables at all.
    """
    symbols = recording.symbols

    def number(place: Place, value: Any) -> Any:
        if not is_number(value) or (varying is not None and place not in varying):
            return value
        is_real = type(value) in REALS
        variable = symbols.real(float(value)) if is_real else symbols.variable(int(value))
        if place in free:
            return variable
        concrete(variable)
        return value

    def array(value: Any) -> Placeholder:
        outline = outline_of(value)
        address, geometry = symbols.variable(outline.address), outline.geometry
        shape, strides = (
            tuple(map(symbols.variable, each)) for each in (geometry.shape, geometry.strides)
        )
        geometry = Geometry(geometry.dtype, shape, strides)
        made = dataclasses.replace(outline, geometry=geometry, address=address, recording=recording)
        recording.arguments.append(made)
        return made

    return values.mapped(number).with_arrays(array)


def record(recording: Recording, function: Callable[..., Any], values: Values) -> None:
    """`values` are symbolic."""
    recording.result = function(*values.args, **values.keywords)
    recording.check_result()


def pin_geometries(recording: Recording) -> None:
    for array in recording.arguments:
        concrete((array.shape, array.stride()))
