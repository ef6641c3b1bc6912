"""Values of several lanes, such as a `float16x2`. In the IR each lane is a number of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .casts import cast, reinterpret
from .dtypes import DType, boolean, uint8, uint32, uint64, unsigned
from .places import refusal
from .scalars import Operators, Scalar, common_type, integer, plain, scalar, static_int


class Vector(Operators):
    def __init__(self, lanes: Sequence[Any], cell: Any = None) -> None:
        element = scalar(lanes[0]).dtype
        if any(scalar(lane).dtype is not element for lane in lanes):
            element = common_type(*lanes)
        self.lanes = tuple(cast(lane, element) for lane in lanes)
        self.dtype, self.cell = element.with_lanes(len(lanes)), cell
        """`cell` is where it was read, since `x[i]` also names a place."""

    def __getitem__(self, lane: Any) -> Scalar:
        if (number := static_int(lane, "a lane", 0)) >= len(self.lanes):
            raise refusal(f"a {self.dtype} has no lane {number}")
        return self.lanes[number]

    def __bool__(self) -> bool:
        raise refusal(f"a {self.dtype} is neither true nor false", help="take a lane: `x[0]`")

    def astype(self, dtype: object) -> Any:
        return cast(self, dtype)

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}>"


@dataclass(frozen=True, eq=False)
class Ramp:
    """As the last index of a buffer, it names a vector of `lanes` elements."""

    base: Any
    stride: Any
    lanes: int

    def __post_init__(self) -> None:
        integer(self.base, "the start of a ramp"), integer(self.stride, "the stride of a ramp")
        uint8.with_lanes(static_int(self.lanes, "the number of lanes", 2))


def Broadcast(value: Any, lanes: int) -> Vector:
    return Vector([scalar(value)] * static_int(lanes, "the number of lanes", 2))


def spread(value: Any, count: int) -> Vector:
    """A vector of that many lanes, where a number stands for all of them."""
    if not isinstance(value := plain(value), Vector):
        return Broadcast(value, count)
    if len(value.lanes) != count:
        raise refusal(f"this needs {count} lanes, but gets a {value.dtype}")
    return value


def lanewise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Applies a function of numbers to each lane."""

    def on_lanes(*given: Any) -> Any:
        values = list(map(plain, given))
        count = next((len(x.lanes) for x in values if isinstance(x, Vector)), 0)
        if not count:
            return function(*values)
        columns = [spread(x, count).lanes if isinstance(x, Vector) else [x] * count for x in values]
        return Vector([function(*row) for row in zip(*columns, strict=True)])

    return on_lanes


def regrouped(value: Any, dtype: DType) -> Any:
    """The bits of a number or vector as another type. The first lane has the lowest."""
    parts = value.lanes if isinstance(value, Vector) else (scalar(value),)
    have, want = parts[0].dtype.bits, dtype.bits
    if have * len(parts) != want * dtype.lanes or boolean in (parts[0].dtype, dtype.element):
        raise refusal(f"cannot reinterpret a {parts[0].dtype.with_lanes(len(parts))} as a {dtype}")
    word = uint64 if 64 in (have, want) else uint32
    fields = [cast(reinterpret(part, unsigned(max(have, 8))), word) for part in parts]
    if (group := want // have) > 1:
        runs = (fields[first : first + group] for first in range(0, len(fields), group))
        fields = [sum(field << have * n for n, field in enumerate(run)) for run in runs]  # type: ignore[misc]
    else:
        fields = [field >> shift for field in fields for shift in range(0, have, want)]
    lanes = [reinterpret(cast(field, unsigned(max(want, 8))), dtype.element) for field in fields]
    return Vector(lanes) if dtype.lanes > 1 else lanes[0]
