"""Fragment accesses whose indices are sums of loop variables and constants.

Splitting each dimension as digits gives such a fragment a shape in which every index is either one
variable of the parallel loop, or constant once some serial loops are unrolled.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.linear import Int
from tilewright_ir.types import shape_of

from ..records import record
from .affine import Bounds
from .effects import Access
from .structure import Op, enclosing, origin, static_range

_MAX_POSITIONS = 4096


class Axis(NamedTuple):
    """A digit of the index along dimension `dim` of a fragment."""

    dim: int
    size: int
    stride: int
    variable: ir.Value | None
    """None where the digit is fixed: the same at all points of the parallel loop."""


@record
class Parts:
    axes: tuple[Axis, ...]
    """In row-major order. None is of size one."""
    offsets: tuple[tuple[Int, ...], ...]
    """For each access, its indices without the variables."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def fixed(self) -> list[int]:
        return [number for number, axis in enumerate(self.axes) if axis.variable is None]

    @property
    def variables(self) -> list[ir.Value]:
        return [axis.variable for axis in self.axes if axis.variable is not None]

    @property
    def count(self) -> int:
        """There is a part for each value of the fixed digits."""
        return math.prod(self.shape[number] for number in self.fixed)

    @property
    def loops(self) -> list[scf.ForOp]:
        """Those whose counters are in the offsets."""
        counters = (value for offset in self.offsets for form in offset for value in form.terms)
        return [origin(counter) for counter in dict.fromkeys(counters)]

    def position(self, offset: Sequence[Int]) -> tuple[int, ...]:
        """The part that an access with constant offsets names."""
        axes = (self.axes[number] for number in self.fixed)
        return tuple(offset[axis.dim].const // axis.stride % axis.size for axis in axes)


def counted_range(value: ir.Value) -> range | None:
    """The values that it takes, if it is the counter of a plain loop with constant bounds."""
    loop = origin(value)
    if not isinstance(loop, scf.ForOp) or value != loop.induction_variable:
        return None
    return None if STAGES in loop.attributes else static_range(loop) or None


def parts_of(found: list[Access], extents: dict[ir.Value, int], bounds: Bounds) -> Parts | None:
    """Splits the fragment of these accesses for the variables in `extents`, if all agree."""
    fragment = found[0].root
    if any(a.buffer != fragment or not isinstance(a.op, tile.LoadOp | tile.StoreOp) for a in found):
        return None
    forms = [
        [bounds.form(index).split(extents.__contains__) for index in a.op.indices] for a in found
    ]
    axes: list[Axis] = []
    for dim, size in enumerate(shape_of(fragment)):
        moving = forms[0][dim][0]
        digits = _digits(dim, size, moving, extents)
        if digits is None or any(form[dim][0] != moving for form in forms):
            return None
        pairs = zip(found, forms, strict=True)
        if not all(_is_fixed(form[dim][1], digits, size, access.op) for access, form in pairs):
            return None
        axes += (axis for axis in reversed(digits) if axis.size > 1)
    parts = Parts(tuple(axes), tuple(tuple(rest for _, rest in form) for form in forms))
    return parts if len(set(parts.variables)) == len(parts.variables) else None


def _digits(dim: int, size: int, moving: Int, extents: dict[ir.Value, int]) -> list[Axis] | None:
    """Least significant first."""
    digits, place = [], 1
    for variable, stride in sorted(moving.terms.items(), key=lambda term: term[1]):
        if stride < place or stride % place:
            return None
        digits += [Axis(dim, stride // place, place, None)]
        digits += [Axis(dim, extents[variable], stride, variable)]
        place = stride * extents[variable]
    return None if size % place else [*digits, Axis(dim, size // place, place, None)]


def _is_fixed(offset: Int, digits: list[Axis], size: int, access: Op) -> bool:
    """Whether it only ever moves the fixed digits. Under a branch, it may leave the fragment."""
    ranges = [counted_range(value) for value in offset.terms]
    steps = [[f * n for n in r] for f, r in zip(offset.terms.values(), ranges, strict=True) if r]
    if None in ranges or math.prod(map(len, steps)) > _MAX_POSITIONS:
        return False
    values = {offset.const + sum(each) for each in itertools.product(*steps)}
    moving = [axis for axis in digits if axis.variable is not None]
    if any(value // axis.stride % axis.size for value in values for axis in moving):
        return False
    is_inside = min(values) >= 0 and max(values) < size
    return is_inside or isinstance(enclosing(access, (scf.IfOp, tile.ParallelOp)), scf.IfOp)
