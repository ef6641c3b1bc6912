"""Memory as the author sees it: buffers, windows on them, their elements, and variables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from mlir import ir

from tilewright_ir.diagnostics import Span
from tilewright_ir.linear import Int
from tilewright_ir.types import Space, buffer_type

from .casts import cast
from .dtypes import DType, int32, int64
from .linear import opaque
from .places import here, refusal
from .scalars import Place, Scalar, difference, integer, operand, scalar, static
from .trace import Scope, current, segments
from .vectors import Ramp, Vector

if TYPE_CHECKING:
    from .packing import Lanes

Size = int | Scalar
Shape = tuple[int, ...]
Remap = Callable[[Sequence[Size]], tuple["Storage", Sequence[Size]]]


@dataclass(eq=False)
class Storage:
    """A parameter, an allocation, or the bytes of `parent` under another shape or type."""

    space: Space
    shape: tuple[Size, ...]
    dtype: DType
    name: str
    is_named: bool = False
    strides: tuple[Size, ...] | None = None
    source: Literal["argument", "output", "scratch"] = "argument"
    parent: Storage | None = None
    fits: Scalar | None = None
    """For a view of run-time size, whether its parent is large enough."""
    address: Scalar | None = None
    """For a tensor that the kernel made, where it lies. Its parent stands for all such."""
    alloc: ir.Operation | None = None
    scope: Scope | None = None
    spans: tuple[Span, ...] = field(default_factory=here)
    is_cleared: bool = False
    """Whether each call fills it with zeros before its first kernel."""
    carrier: Storage | None = None
    """What holds its elements in the IR, if they are vectors or share bytes. See `packing.py`."""
    packs: DType | None = None
    """For a carrier, the type of which each byte holds two."""
    layout: object = None
    """What `T.annotate_layout` gave it."""
    takes_wgmma: bool = False
    is_multiplied: bool = False
    is_exposed: bool = False
    """Whether C++ or a descriptor gets a pointer into it. See `exposure.py`."""
    cpp_type: str | None = None
    """What C++ calls its elements, where that does not follow from their type."""

    @property
    def plain(self) -> Storage:
        """Itself, or its last carrier."""
        return self if self.carrier is None else self.carrier.plain

    @property
    def root(self) -> Storage:
        return self.plain.parent or self.plain

    @property
    def type(self) -> ir.Type:
        return buffer_type(self.space, [static(size) for size in self.shape], self.dtype.mlir())

    @property
    def value(self) -> ir.Value:
        trace = current()
        if self.carrier is not None:
            raise refusal(
                f"this operation cannot take `{self.name}`, a buffer of {self.dtype}",
                help="copy it to a buffer of another type, or take a `T.view` of its bytes",
            )
        if self.parent is not None:
            return trace.once(self, self._reinterpreted)
        if self.alloc is None or self.scope is None:
            return trace.launch.argument(self)
        if not self.scope.is_visible:
            self.scope = trace.launch.adopt(self.alloc, self.scope, self.name)
        return self.alloc.result

    def _reinterpreted(self) -> ir.Value:
        if self.fits is not None:
            with current().launch.at_top():
                message = f"a view of `{self.root.name}` is larger than it"
                current().effect("tile.assert", [self.fits.value], attributes={"message": message})
        sizes = [index_value(size) for size in self.shape if isinstance(size, Scalar)]
        groups = [self.root.value], sizes, [] if self.address is None else [self.address.value]
        operands = [value for group in groups for value in group]
        return current().value("tile.reinterpret", operands, self.type, segments(*groups))

    @property
    def remap(self) -> Remap | None:
        """Where its elements really lie, if a `T.Layout` moved them in this kernel."""
        return current().launch.remaps.get(self)

    def name_as(self, name: str) -> None:
        """Takes the name of the first Python variable that holds it."""
        if self.is_named:
            return
        if self.carrier is not None:
            self.carrier.name_as(name)
            self.name, self.is_named = self.carrier.name, True
            return
        is_param = self.space == "global" and self.parent is None
        self.name, self.is_named = current().unique(name) if is_param else name, True
        if self.alloc is not None:
            self.alloc.attributes["label"] = ir.StringAttr.get(name)


def index_value(index: Size) -> ir.Value:
    """An index as the dialect takes it: an i32, or an i64 if it may not fit."""
    number = scalar(index)
    return cast(number, int32 if int32.holds(int(number.dtype.limits[1])) else int64).value


def spell(shape: Sequence[Size]) -> str:
    return "x".join(map(str, shape)) or "a single element"


class Buffer:
    """All of a storage, or a window that starts at `start` and runs along `dims` of it.

    `axes` are the dimensions that its subscript spans: `x[i, :]` runs along one, but spans two.
    """

    def __init__(
        self,
        storage: Storage,
        start: Sequence[Size] | None = None,
        dims: Sequence[int] | None = None,
        shape: Sequence[Size] | None = None,
        axes: Sequence[int] | None = None,
    ) -> None:
        rank = len(storage.shape)
        self.storage = storage
        self.start = (0,) * rank if start is None else tuple(start)
        self.dims = tuple(range(rank) if dims is None else dims)
        self.shape = storage.shape if shape is None else tuple(shape)
        self.axes = self.dims if axes is None else tuple(axes)

    @property
    def name(self) -> str:
        return self.storage.name

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def space(self) -> Space:
        return self.storage.space

    @property
    def data(self) -> Buffer:
        """What `T.Tensor` takes to make a view."""
        return self

    def access_ptr(self, access_mask: Any = "r", offset: Any = 0, extent: Any = None) -> Any:
        """`T.access_ptr` of it."""
        from .gathers import access_ptr

        return access_ptr(self, offset=offset)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def strides(self) -> tuple[Size, ...]:
        """In elements."""
        sizes = self.storage.shape
        dense = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
        return tuple((self.storage.strides or dense)[dim] for dim in self.dims)

    @property
    def is_whole(self) -> bool:
        sizes = self.storage.shape
        return (
            len(self.dims) == len(sizes)
            and all(static(first) == 0 for first in self.start)
            and all(is_same_size(a, b) for a, b in zip(self.shape, sizes, strict=True))
        )

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def static_shape(self, what: str) -> Shape:
        need = f"the shape of `{self.name}` in {what}"
        return tuple(int(scalar(size).known(need)) for size in self.shape)

    @property
    def value(self) -> ir.Value:
        """The SSA buffer, or a slice of it."""
        if self.storage.remap is not None:
            raise refusal(
                f"this operation cannot follow the `T.Layout` of `{self.name}`",
                help="use `T.copy` to move it through a buffer",
            )
        if self.is_whole:
            return self.storage.value
        operands = [self.storage.value, *map(index_value, self.start)]
        result = buffer_type(self.space, self.static_shape("this operation"), self.dtype.mlir())
        return current().value("tile.slice", operands, result, {"dims": list(self.dims)})

    def squeezed(self) -> Buffer:
        """The same elements without dimensions of size one, except that one dimension stays."""
        kept = [n for n, size in enumerate(self.shape) if static(size) != 1]
        if not kept:
            last = range(len(self.start))[-1:]
            return Buffer(self.storage, self.start, last, [1] * len(last))
        dims, shape = [self.dims[n] for n in kept], [self.shape[n] for n in kept]
        return Buffer(self.storage, self.start, dims, shape)

    def unsqueezed(self) -> Buffer:
        """The same elements, with a dimension of size one for each integer in its subscript."""
        sizes = dict(zip(self.dims, self.shape, strict=True))
        return Buffer(self.storage, self.start, self.axes, [sizes.get(n, 1) for n in self.axes])

    def describe(self) -> str:
        """A note for an error."""
        verb = "declared" if self.space == "global" else "allocated"
        where = f", {verb} at {self.storage.spans[0]}" if self.storage.spans else ""
        return f"`{self.name}` is {spell(self.storage.shape)} {self.dtype}{where}"

    def __repr__(self) -> str:
        return f"<{self.space} {self.name}: {spell(self.shape)} {self.dtype}>"

    def __len__(self) -> int:
        return int(self.shape[0])

    def __bool__(self) -> bool:
        raise refusal(
            f"`{self.name}` is a buffer, which is neither true nor false", help="index it"
        )

    def __iter__(self) -> Iterator[Any]:
        raise refusal(f"cannot iterate over the buffer `{self.name}`", help="loop over its indices")

    def __getitem__(self, key: Any) -> Any:
        part = self._lanes(key) or self.part(key)
        return part if isinstance(part, Buffer) else part.read()

    def __setitem__(self, key: Any, value: Any) -> None:
        from .copies import copy, fill

        part = self._lanes(key) or self.part(key)
        if not isinstance(part, Buffer):
            part.write(value)
        elif isinstance(value, Buffer):
            copy(value, part)
        else:
            fill(part, value)

    def _lanes(self, key: Any) -> Lanes | None:
        """What a subscript that ends in a `T.Ramp` names."""
        *rest, ramp = key if isinstance(key, tuple | list) and key else [key]
        if not isinstance(ramp, Ramp):
            return None
        from .packing import Lanes

        first = self.part((*rest, ramp.base))
        if not isinstance(first, Cell) or self.dims[-1] != len(self.start) - 1:
            raise refusal("a ramp must be the index of the last dimension", self.describe())
        return Lanes(first, ramp)

    def at(self, offsets: Sequence[Size]) -> Cell:
        """The element at these offsets, which may lie outside."""
        indices = list(self.start)
        for dim, offset in zip(self.dims, offsets, strict=True):
            indices[dim] = indices[dim] + offset
        return Cell(self.storage, tuple(indices), axes=self.dims)

    def part(self, key: Any) -> Buffer | Cell:
        """What a subscript names."""
        keys = list(key) if isinstance(key, tuple | list) else [key]
        axes = self.dims if any(isinstance(item, slice) for item in keys) else None
        gap = next((n for n, item in enumerate(keys) if item is Ellipsis), None)
        if gap is not None:
            keys[gap : gap + 1] = [slice(None)] * (self.ndim - len(keys) + 1)
        if len(keys) > self.ndim:
            raise refusal(
                f"`{self.name}` has rank {self.ndim}, but gets {len(keys)} indices", self.describe()
            )
        keys += [slice(None)] * (self.ndim - len(keys))
        offsets, dims, shape = [], [], []
        for item, dim, size in zip(keys, self.dims, self.shape, strict=True):
            if not isinstance(item, slice):
                offsets.append(self._offset(item, size, size - 1))
                continue
            if item.step is not None and static(item.step) != 1:
                raise refusal("a slice cannot have a step", help="index the elements in a loop")
            low = 0 if item.start is None else self._offset(item.start, size, size)
            high = size if item.stop is None else self._offset(item.stop, size, size)
            extent = difference(high, low)
            if isinstance(extent, int) and extent < 1:
                raise refusal(f"this slice of `{self.name}` has {extent} elements")
            if self.space != "global" and (static(extent) or 0) > (static(size) or math.inf):
                raise refusal(
                    f"a slice of {extent} overruns a dimension of {size}", self.describe()
                )
            offsets.append(low)
            dims.append(dim)
            shape.append(extent)
        first = self.at(offsets)
        return Buffer(self.storage, first.indices, dims, shape, axes) if dims else first

    def _offset(self, index: Any, size: Size, most: Size) -> Size:
        """A negative Python integer counts from the end. A run-time one is out of range."""
        number = integer(index, "an index")
        if not isinstance(operand(index), int):
            return number
        offset = number + size if number < 0 else number
        if self.space != "global" and isinstance(offset, int) and isinstance(most, int):  # noqa: SIM102
            if not 0 <= offset <= most:
                raise refusal(f"index {number} is outside a dimension of {size}", self.describe())
        return offset


def is_same_size(a: Size, b: Size) -> bool:
    return static(difference(a, b)) == 0


@dataclass(frozen=True, eq=False)
class Cell(Place):
    """One element of a storage."""

    storage: Storage
    indices: tuple[Size, ...]
    axes: tuple[int, ...] | None = field(default=None, kw_only=True)
    """The dimensions of the window that it was taken from."""

    @property
    def dtype(self) -> DType:
        return self.storage.dtype.stored

    def operands(self, writes: bool = True) -> list[ir.Value]:
        """The buffer and the indices, as ops on one element take them."""
        if self.storage.carrier is not None:
            from .packing import first_in_carrier

            return first_in_carrier(self).operands(writes)
        current().accesses.append((self, writes))
        remap = self.storage.remap
        storage, indices = remap(self.indices) if remap else (self.storage, self.indices)
        return [storage.value, *map(index_value, indices)]

    def _is_free_to_read(self) -> bool:
        """Whether it is in registers and inside its buffer, so that a read needs no guard."""
        nest = current().inner.nest
        extents = (
            {} if nest is None else dict(zip(map(id, nest.variables), nest.shape, strict=True))
        )
        return self.storage.space in ("local", "fragment") and all(
            0 <= (index if isinstance(index, int) else extents.get(id(index), 0) - 1) < size
            for index, size in zip(self.indices, self.storage.shape, strict=True)
        )

    def read(self) -> Scalar:
        if self.storage.carrier is not None:
            from . import packing

            return packing.read(self)
        trace = current()
        value = trace.value(
            "tile.load", self.operands(False), self.dtype.mlir(), None, self._is_free_to_read()
        )
        forms = [scalar(index).linear for index in self.indices]
        return Element(self, value, opaque(id(self.storage), trace.epoch, *forms))

    def write(self, value: Any) -> None:
        if self.storage.carrier is not None:
            from . import packing

            return packing.write(self, value)
        current().effect("tile.store", [cast(value, self.dtype).value, *self.operands()])

    @property
    def _dims(self) -> Sequence[int]:
        return range(len(self.indices)) if self.axes is None else self.axes

    def opposite(self, other: Buffer) -> Buffer:
        """The window that it stands for beside `other`, whose extents it takes axis by axis."""
        spanned = other.unsqueezed().shape
        return self.window(spanned if len(spanned) <= len(self._dims) else other.shape)

    def window(self, shape: Sequence[Size]) -> Buffer:
        """The window of this shape that starts here and runs along the last dimensions."""
        rank, shape = len(self._dims), list(shape)
        if len(shape) > rank:
            shape = [size for size in shape if static(size) != 1]
        whole = Buffer(self.storage)
        if len(shape) > rank:
            raise refusal(f"`{whole.name}` has no window of {spell(shape)}", whole.describe())
        dims = self._dims[rank - len(shape) :]
        for dim, size in zip(dims, shape, strict=True):
            first, extent, limit = static(self.indices[dim]) or 0, static(size), whole.shape[dim]
            if whole.space != "global" and extent is not None and first + extent > limit:
                raise refusal(
                    f"a window of {spell(shape)} does not fit in `{whole.name}` there",
                    whole.describe(),
                    help="an element takes the other side's extents axis by axis; "
                    "write a slice for any other window",
                )
        return Buffer(self.storage, self.indices, dims, shape)


class Element(Scalar):
    """A loaded value that remembers its cell, since `A[i, j]` also names a place."""

    def __init__(self, cell: Cell, value: ir.Value, linear: Int) -> None:
        super().__init__(cell.dtype, value, linear=linear)
        self.cell = cell


class Variable(Cell):
    """A number of which each thread has its own. Assigning to its name stores to it."""

    def __getitem__(self, key: Any) -> Scalar:
        self._check(key)
        return self.read()

    def __setitem__(self, key: Any, value: Any) -> None:
        self._check(key)
        self.write(value)

    def _check(self, key: Any) -> None:
        if static(key) != 0:
            raise refusal(f"`{self.storage.name}` is a variable, whose only index is 0")


def place_of(value: Any, what: str) -> Buffer | Cell:
    """The memory that an argument names."""
    value = value.cell if isinstance(value, Element | Vector) and value.cell is not None else value
    if hasattr(value, "undeclared"):
        raise value.undeclared()
    if not isinstance(value, Buffer | Cell):
        kind = "number" if isinstance(value, Scalar | int | float) else type(value).__name__
        raise refusal(f"{what} must be a buffer or a part of one, not a {kind}")
    return value


def buffer_of(value: Any, what: str) -> Buffer:
    """A buffer or window, where one element counts as a window."""
    place = place_of(value, what)
    return place if isinstance(place, Buffer) else place.window([1][: len(place.indices)])


def cell_of(value: Any, what: str) -> Cell:
    """One element, where a buffer stands for its first."""
    place = place_of(value, what)
    return place if isinstance(place, Cell) else Cell(place.storage, place.start)
