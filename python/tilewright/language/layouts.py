"""Hand-written layouts, as functions of an element's position."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright_ir import layout as digits
from tilewright_ir.shared_layout import SWIZZLE_SPANS_BYTES
from tilewright_ir.types import layout_attr

from ..errors import CompileError
from .allocation import MAX_ON_CHIP_ELEMENTS
from .arithmetic import all_of, select
from .buffers import Buffer, Shape, Size, Storage, buffer_of, spell
from .places import refusal
from .scalars import static_int
from .specs import sizes_from
from .tiles import squeeze
from .trace import attribute, current

Table = NDArray[np.int64]


def _as_list(indices: Any) -> list[Any]:
    return list(indices) if isinstance(indices, list | tuple) else [indices]


def _positions(shape: Sequence[int]) -> list[Table]:
    return list(np.indices(shape, np.int64, sparse=True))


class Layout:
    """Where each element of a buffer lies: `forward_fn` maps its indices to those in memory."""

    def __init__(self, shape: Any, forward_fn: Callable[..., Any]) -> None:
        what = "the shape of a layout"
        self.shape: Shape = tuple(static_int(n, what) for n in sizes_from(shape, what, least=1))
        self._forward = forward_fn

    def __call__(self, *indices: Any) -> list[Any]:
        return _as_list(self._forward(*indices))

    def get_input_shape(self) -> list[int]:
        return list(self.shape)

    def get_output_shape(self) -> list[int]:
        return [int(np.max(index)) + 1 for index in self(*_positions(self.shape))]


class Swizzled(Layout):
    """A shared buffer in the hardware's swizzle of this span, or row-major if the span is 0."""

    def __init__(self, shape: Any, span_bytes: int) -> None:
        super().__init__(shape, lambda *indices: indices)
        self.span_bytes = span_bytes


class Fragment(Layout):
    """Which thread holds each element, and in which register.

    `forward_fn` gives both. With `replicate` above one, the functions that give a thread take the
    number of the copy as one more argument.
    """

    def __init__(
        self,
        shape: Any,
        forward_fn: Callable[..., Any] | None = None,
        forward_thread_fn: Callable[..., Any] | None = None,
        replicate: int = 1,
        forward_index_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(shape, forward_index_fn or (lambda *indices: indices))
        copies = static_int(replicate, "the number of copies", 1)
        if math.prod(self.shape) * copies > 4 * MAX_ON_CHIP_ELEMENTS:
            raise refusal(
                f"{copies} copies of {spell(self.shape)} elements cannot fit in registers"
            )
        *position, copy = _positions((*self.shape, copies))
        arguments = [*position, copy] if copies > 1 else position
        if (function := forward_fn or forward_thread_fn) is not None:
            _check_takes(function, len(arguments))
        if forward_fn is not None:
            thread, index = _tabulate(forward_fn, arguments, parts=2)
        elif forward_thread_fn is not None:
            (thread,), (index,) = _tabulate(forward_thread_fn, arguments), _tabulate(self, position)
        else:
            raise refusal("`T.Fragment` needs `forward_fn` or `forward_thread_fn`")
        number = np.arange(math.prod(self.shape)).reshape(*self.shape, 1)
        tables = np.broadcast_arrays(thread, index, number, copy)
        self._thread, self._index, self._number = (table.ravel() for table in tables[:3])
        self._tables = tables[:2]
        """The thread and the register, by position and copy."""

    def get_thread_size(self) -> int:
        return int(np.ptp(self._thread)) + 1

    def repeat(
        self, repeats: Sequence[int], repeat_on_thread: bool = False, lower_dim_first: bool = True
    ) -> Fragment:
        """Tiles a larger shape with it, in further registers or on further threads."""
        if len(repeats := [static_int(n, "a count", 1) for n in repeats]) != len(self.shape):
            raise refusal(f"a layout for {spell(self.shape)} cannot repeat {spell(repeats)} times")
        steps = [self.get_thread_size(), 0] if repeat_on_thread else [0, self._index.max() + 1]

        def place(*position: Any) -> list[Any]:
            tiles, within = zip(*map(divmod, position, self.shape), strict=False)
            number = np.ravel_multi_index(tiles, repeats, order="C" if lower_dim_first else "F")
            at = (*within, *(position[len(within) :] or [0]))
            return [own[at] + step * number for own, step in zip(self._tables, steps, strict=True)]

        shape = [size * count for size, count in zip(self.shape, repeats, strict=True)]
        return Fragment(shape, place, replicate=self._tables[0].shape[-1])

    def replicate(self, replicate: int) -> Fragment:
        """Puts that many copies of it on groups of threads side by side."""
        threads, registers = self._tables
        own, rank = threads.shape[-1], len(self.shape)

        def place(*position: Any) -> list[Any]:
            group, copy = divmod((*position, 0)[rank], own)
            at = (*position[:rank], copy)
            return [threads[at] + group * self.get_thread_size(), registers[at]]

        return Fragment(self.shape, place, replicate=own * static_int(replicate, "a count", 1))

    def map_forward_thread(self, indices: Sequence[Any]) -> list[Any]:
        """The thread of the first copy, for the functions of another layout to use."""
        return [self._tables[0][(*indices, 0)]]

    def map_forward_index(self, indices: Sequence[Any]) -> list[Any]:
        return [self._tables[1][(*indices, 0)]]

    def is_equal(self, other: Fragment) -> bool:
        return all(map(np.array_equal, self._tables, other._tables))

    def for_tile(self, shape: Sequence[Size], what: str) -> digits.Layout:
        """In the dialect's digits. Only ownership matters, so registers may be renumbered."""
        table, sizes = self._elements(shape, what), tuple(map(int, shape))
        if found := digits.fit(table, sizes) or digits.fit(np.sort(table), sizes):
            return found
        raise _irregular(what)

    def in_register_order(self, shape: Sequence[Size], what: str) -> digits.Layout:
        if found := digits.fit(self._elements(shape, what), tuple(map(int, shape))):
            return found
        raise _irregular(what)

    def _elements(self, shape: Sequence[Size], what: str) -> Table:
        """Their row-major numbers, as threads x registers."""
        if squeeze(shape) != squeeze(self.shape):
            raise refusal(f"the layout is for {spell(self.shape)}, but {what} is {spell(shape)}")
        thread = self._thread - self._thread.min()
        most = len(current().launch.scope.threads)
        if self._thread.min() < 0 or self._thread.max() >= most:
            used = f"{self._thread.min()} to {self._thread.max()}"
            raise refusal(f"the layout of {what} uses threads {used}, but the block has {most}")
        order = np.lexsort((self._number, self._index, thread))
        clashes = (np.diff(thread[order]) == 0) & (np.diff(self._index[order]) == 0)
        if clashes.any():
            first, second = order[clashes.argmax() :][:2]
            a, b = (
                list(map(int, np.unravel_index(self._number[n], shape))) for n in (first, second)
            )
            raise refusal(
                f"the layout of {what} puts elements {a} and {b} in one register "
                f"of thread {self._thread[first]}"
            )
        counts = np.bincount(thread)
        if (counts != counts[0]).any():
            raise _irregular(what)
        return self._number[order].reshape(len(counts), -1)


def _irregular(what: str) -> CompileError:
    return refusal(
        f"the layout of {what} is not regular",
        "each digit of the thread number must move a fixed stride along one dimension",
        help="build it from `//`, `%`, `*` and `+`, or leave it to inference",
    )


def _check_takes(function: Any, count: int) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError as error:
        raise refusal(
            f"this layout needs a function of {count} numbers: {error}",
            help="it takes an index for each dimension, and the copy if `replicate` is above one",
        ) from None


def _nested(result: Any, parts: int) -> list[list[Any]]:
    if parts > 1 and not (isinstance(result, tuple | list) and len(result) == parts):
        raise refusal("the `forward_fn` of a `T.Fragment` must give a thread and a register")
    nested = [_as_list(part) for part in (result if parts > 1 else [result])]
    numbers = (index for part in nested for index in part if isinstance(index, float | np.ndarray))
    if any(np.asarray(index).dtype.kind == "f" for index in numbers):
        raise refusal("a layout must give integers", help="divide with `//`")
    return nested


def _evaluate(function: Callable[..., Any], arguments: list[Table], parts: int) -> list[list[Any]]:
    """Each index of each part of the function's result, as an array over the arguments."""
    try:
        return _nested(function(*arguments), parts)
    except (CompileError, TypeError, ValueError):
        # It branches, or calls what takes only numbers, so it needs one call for each element.
        grid = np.broadcast(*arguments)
        results = [_nested(function(*map(int, point)), parts) for point in grid]
    return [
        [np.reshape(list(map(int, index)), grid.shape) for index in zip(*part, strict=True)]
        for part in zip(*results, strict=True)
    ]


def _tabulate(function: Callable[..., Any], arguments: list[Table], parts: int = 1) -> list[Table]:
    """A table for each part of the result. A list of indices is flattened row-major."""
    tables = []
    for part in _evaluate(function, arguments, parts):
        flat = np.zeros((), np.int64)
        for index in part:
            flat = flat * (np.max(index) + 1) + np.asarray(index, np.int64)
        tables.append(flat)
    return tables


def annotate_layout(layout_map: dict[Any, Any]) -> None:
    """Pins the layout of each buffer, throughout this kernel."""
    for key, layout in layout_map.items():
        buffer = buffer_of(key, "what has a layout")
        if callable(layout) and not isinstance(layout, Layout):
            layout = Layout(buffer.shape, layout)
        is_indirect = buffer.storage.parent is not None or buffer.storage.carrier is not None
        if buffer.space == "shared" and is_indirect:
            continue  # The compiler's choice changes no result.
        if buffer.storage.carrier is not None:
            raise refusal(f"a {buffer.space} buffer of {buffer.dtype} takes no layout")
        if buffer.space == "local" and isinstance(layout, Fragment):
            continue  # Each thread has all of it, whatever the layout says.
        if not buffer.is_whole or buffer.storage.parent is not None:
            raise refusal(f"a layout belongs to all of `{buffer.name}`, not to a view or slice")
        if not isinstance(layout, Layout) or isinstance(layout, Fragment) != (
            buffer.space == "fragment"
        ):
            wanted = "T.Fragment" if buffer.space == "fragment" else "T.Layout"
            raise refusal(
                f"the layout of a {buffer.space} buffer is a `{wanted}`", buffer.describe()
            )
        if layout.shape != buffer.static_shape("a layout"):
            raise refusal(f"the layout is for {spell(layout.shape)}", buffer.describe())
        _pin(buffer, layout)


def _pin(buffer: Buffer, layout: Layout) -> None:
    alloc, buffer.storage.layout = buffer.storage.alloc, layout
    if alloc is None:
        if not isinstance(layout, Swizzled):
            _move_elements(buffer.storage, layout)
    elif isinstance(layout, Fragment):
        alloc.attributes["layout"] = layout_attr(layout.for_tile(buffer.shape, f"`{buffer.name}`"))
    elif isinstance(layout, Swizzled) and buffer.space == "shared":
        if layout.span_bytes and layout.span_bytes not in spans_of(buffer):
            raise refusal(
                f"a swizzle of {layout.span_bytes} bytes needs rows that are a multiple of that",
                buffer.describe(),
            )
        alloc.attributes["swizzle"] = attribute(layout.span_bytes)


def spans_of(buffer: Buffer) -> list[int]:
    """The swizzle spans that its rows allow, widest first."""
    shape = buffer.static_shape("a layout")
    row_bytes = shape[-1] * buffer.dtype.bytes if len(shape) > 1 else 1
    return [span for span in SWIZZLE_SPANS_BYTES if row_bytes % span == 0]


def _is_permutation(layout: Layout, shape: Shape) -> bool:
    """Checks apart each group of dimensions that the layout's results tie together."""
    groups: list[tuple[set[int], list[int]]] = []
    results = [np.asarray(index) for index in layout(*_positions(layout.shape))]
    for number, result in enumerate(results):
        dims, members = {dim for dim, size in enumerate(result.shape) if size > 1}, [number]
        for other in [group for group in groups if group[0] & dims]:
            groups.remove(other)
            dims, members = dims | other[0], members + other[1]
        groups.append((dims, members))
    for _, members in groups:
        sizes = [shape[number] for number in members]
        if min(results[number].min() for number in members) < 0:
            return False
        places = np.ravel(np.ravel_multi_index([results[number] for number in members], sizes))
        if not len(places) == math.prod(sizes) == len(np.unique(places)):
            return False
    return math.prod(shape) == math.prod(layout.shape)


def _move_elements(tensor: Storage, layout: Layout) -> None:
    """A tensor's layout is part of its meaning, since the host and other kernels see the bytes."""
    launch, shape = current().launch, tuple(layout.get_output_shape())
    if tensor.strides is not None or not _is_permutation(layout, shape):
        raise refusal(
            f"this layout does not rearrange the elements of a row-major `{tensor.name}`",
            f"it maps {spell(layout.shape)} to {spell(shape)}",
        )
    if next(iter(launch.argument(tensor).uses), None) is not None:
        raise refusal(f"the layout of `{tensor.name}` must come before the kernel first uses it")
    moved = Storage("global", shape, tensor.dtype, tensor.name, parent=tensor)

    def remap(indices: Sequence[Size]) -> tuple[Storage, Sequence[Size]]:
        pairs = zip(indices, layout.shape, strict=True)
        inside = all_of(*(test for index, size in pairs for test in (index >= 0, index < size)))
        first, *others = layout(*indices)
        return moved, [select(inside, first, -1), *others]

    launch.remaps[tensor] = remap
