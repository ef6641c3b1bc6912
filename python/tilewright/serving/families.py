"""A family of calls: one call's arguments, with sizes that take each of several values."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.language.host import size_of
from tilewright.language.scalars import Scalar
from tilewright.language.sizes import symbols_in
from tilewright.language.specs import TensorSpec
from tilewright.program import Size
from tilewright.runtime.binding import Grid, passed_params
from tilewright.runtime.frameworks import numpy_dtype
from tilewright.runtime.jit import JitFunction
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.placeholders import Placeholder, Recording, outline_of
from tilewright.runtime.recording import REALS, Place, Values, is_number
from tilewright.runtime.views import Geometry, row_major, spare_address
from tilewright.symbolic import bits_of

Point = Mapping[str, Any]
"""A value for each size, or a vector of them."""

MAX_CALLS = 2**22
SAMPLES = 256, 64, 16, 4096, 2**16
"""The first that makes a usual call stands for the sizes that have no range."""
_USUAL_ELEMENTS = 2**26
_CALLS_AT_ONCE = 2**15


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    dtype: str
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    """Empty if it is row-major."""
    address: int
    is_example: bool = False
    """Whether it was given as a real array."""

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Count:
    """A scalar argument that is computed from the sizes."""

    size: Size


class Family:
    def __init__(self, function: Any, values: Values, ranges: Mapping[Any, Any] | None) -> None:
        if not callable(function):
            raise LaunchError(f"{function!r} is no kernel, operator or function")
        self.function, self._examples = function, dict[int, Array]()
        is_kernel = isinstance(function, Kernel)
        self.name = (
            function.program.name if is_kernel else getattr(function, "__name__", "the function")
        )
        self.values = values.mapped(self._member)
        leaves = [leaf for _, leaf in self.values.leaves()]
        sizes = [x.size for x in leaves if isinstance(x, Count)]
        sizes += [n for x in leaves if isinstance(x, Array) for n in (*x.shape, *x.strides)]
        self.sizes = list(dict.fromkeys(symbols_in(sizes)))
        self.ranges = self._checked({} if ranges is None else ranges)
        least = {name: int(each.min()) for name, each in self.ranges.items()}
        self._samples = dict.fromkeys(self.sizes, SAMPLES[0]) | least
        for sample in SAMPLES:
            point = dict.fromkeys(self.sizes, sample) | least
            with contextlib.suppress(LaunchError):
                if is_usual(function, self.at(point, None)):
                    self._samples = point
                    break

    @property
    def free(self) -> list[Place]:
        """The places of the numbers that are only handed to kernels."""
        places = [place for place, leaf in self.values.leaves() if not isinstance(leaf, Array)]
        if isinstance(self.function, JitFunction):
            return [at for at in places if self.function.staged.is_passed(self.name_of(at), 0)]
        return places if isinstance(self.function, Kernel) else []

    def name_of(self, place: Place) -> str:
        if isinstance(place, str):
            return place
        if isinstance(self.function, Kernel):
            names = [param.name for param in passed_params(self.function.program)]
        else:
            parameters = inspect.signature(self.function).parameters.values()
            names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return names[place] if place < len(names) else f"argument {place}"

    def at(self, point: Point, device: int | None) -> Values:
        """One of its calls, on placeholders."""
        point, made = self._samples | dict(point), dict[Array, Placeholder]()

        def value(size: Size) -> Any:
            return size if isinstance(size, int) else size.evaluate(point)

        def instance(_: Place, member: Any) -> Any:
            if not isinstance(member, Array):
                return value(member.size) if isinstance(member, Count) else member
            shape = tuple(map(value, member.shape))
            if any(np.any(size < 0) for size in shape):
                raise LaunchError(f"in these ranges, {member} would have a negative size")
            strides = tuple(map(value, member.strides)) if member.strides else row_major(shape)
            geometry = Geometry(numpy_dtype(member.dtype), shape, strides)
            array = Placeholder(geometry, member.dtype, member.address, Recording(device))
            return made.setdefault(member, array)

        return self.values.mapped(instance)

    def tables(self, varying: Sequence[Place] | None) -> Iterator[tuple[Point, np.ndarray]]:
        """Vectors of sizes that together make all its calls, each with a row of their variables."""
        lengths = [len(each) for each in self.ranges.values()]
        for start in range(0, total := math.prod(lengths), _CALLS_AT_ONCE):
            calls = np.arange(start, min(start + _CALLS_AT_ONCE, total))
            indices = np.unravel_index(calls, lengths) if lengths else ()
            points = {n: x[at] for (n, x), at in zip(self.ranges.items(), indices, strict=True)}
            values = self.at(points, None)
            columns = [
                bits_of(leaf) if type(leaf) in REALS else leaf
                for (place, leaf), (_, own) in zip(
                    values.leaves(), self.values.leaves(), strict=True
                )
                if (is_number(own) or isinstance(own, Count))
                and (varying is None or place in varying)
            ]
            for array in (x for x in values.arrays() if isinstance(x, Placeholder)):
                columns += [array.address, *array.shape, *array.stride()]
            table = np.empty((len(calls), len(columns)), np.int64)
            for number, column in enumerate(columns):
                table[:, number] = column
            yield points, table

    def _member(self, place: Place, value: Any) -> Any:
        if isinstance(value, Scalar):
            return Count(size_of(value))
        if isinstance(value, TensorSpec):
            if (value.dtype.bits % 8 and value.dtype != "bool") or value.dtype.lanes > 1:
                reason = f"no array has elements of {value.dtype}; describe it as it is stored"
                raise LaunchError(f"{self.name} cannot take `{self.name_of(place)}`: {reason}")
            shape, strides = (tuple(map(size_of, x or ())) for x in (value.shape, value.strides))
            return Array(value.dtype.numpy.name, shape, strides, spare_address())
        if not hasattr(value, "__dlpack__"):
            return value
        try:
            own = outline_of(value)
        except (TypeError, BufferError) as error:
            raise LaunchError(f"{self.name} cannot take `{self.name_of(place)}`: {error}") from None
        example = Array(own.dtype, own.shape, own.stride(), own.address, is_example=True)
        return self._examples.setdefault(id(value), example)

    def _checked(self, given: Mapping[Any, Any]) -> dict[str, np.ndarray]:
        if not isinstance(given, Mapping):
            raise LaunchError(f"`ranges` must be a dictionary from names to sizes, not {given!r}")
        for name, each in given.items():
            if not isinstance(name, str) or name not in self.sizes:
                known = ", ".join(self.sizes)
                advice = f"their sizes are {known}" if known else "give them `T.dynamic` sizes"
                raise LaunchError(f"`ranges` has {name!r}, which no argument has; {advice}")
            # A pair could mean its two ends.
            is_pair = isinstance(each, tuple) and len(each) == 2
            if is_pair or not isinstance(each, range | list | tuple | set) or not each:
                reason = f"it is {each!r}, and must be a `range` or a list that is not empty"
                raise LaunchError(f"`ranges` cannot take {name}: {reason}")
            for size in (each[0], each[-1]) if isinstance(each, range) else each:
                if not isinstance(size, numbers.Integral) or not 0 <= int(size) < 2**40:
                    reason = f"it has {size!r}, and a size is an integer from 0 to 2**40"
                    raise LaunchError(f"`ranges` cannot take {name}: {reason}")
        if (count := math.prod(map(len, given.values()))) > MAX_CALLS:
            raise LaunchError(
                f"`ranges` makes {count:,} combinations, and the most is {MAX_CALLS:,}; give "
                "ranges steps, or lists of the sizes that occur"
            )
        return {name: np.fromiter(each, np.int64) for name, each in given.items()}


def is_usual(function: Any, values: Values) -> bool:
    """Whether no array or grid is so small or so large that it would get kernels of its own."""
    geometries, grids = [array.geometry for array in values.arrays()], list[Grid]()
    if isinstance(function, Kernel):
        bound = function.bind(values.args).bound
        geometries = [x for name, x in bound.geometries.items() if name not in bound.absent]
        grids = list(bound.grids)
    return all(0 < x.size <= _USUAL_ELEMENTS for x in geometries) and all(map(all, grids))
