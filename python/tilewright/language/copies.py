"""Moving and filling whole tiles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .allocation import allocate
from .arithmetic import all_of, minimum, select
from .buffers import Buffer, Cell, Size, buffer_of, is_same_size, place_of, spell
from .casts import cast
from .hints import only_hints
from .layouts import Fragment
from .packing import in_carrier
from .parallel import Parallel, each
from .places import refusal
from .reducers import Reducer
from .regions import when
from .scalars import static
from .tiles import Tile, are_tiles, is_per_thread, simplest, squeeze
from .trace import current

_MAX_TILE_SHARE = 512
"""The elements that each thread holds of a tile that the author did not ask for."""
_INSTRUCTIONS = {None: None, "tma": None, "cp_async": "threads", "sync": "threads"}
_EVICTIONS = {None: None, "evict_normal": "normal", "evict_first": "first", "evict_last": "last"}


def eviction(policy: Any) -> str | None:
    """The `evict` attribute for an `eviction_policy`."""
    if not isinstance(policy, str | None) or policy not in _EVICTIONS:
        raise refusal(
            f"the eviction policy is evict_normal, evict_first or evict_last, not {policy!r}"
        )
    return _EVICTIONS[policy]


def paired(src: Any, dst: Any, what: str = "copy") -> tuple[Buffer, Buffer]:
    """Two windows of matching extents. An element stands for the window that starts there."""
    source, target = place_of(src, "the source"), place_of(dst, "the destination")
    if isinstance(source, Cell):
        source = source.opposite(target) if isinstance(target, Buffer) else buffer_of(source, "")
    if isinstance(target, Cell):
        target = target.opposite(source)
    have, want = source.squeezed().shape or (1,), target.squeezed().shape or (1,)
    pairs = [(static(a), static(b)) for a, b in zip(have, want, strict=False)]
    if len(have) != len(want) or any(a != b and None not in (a, b) for a, b in pairs):
        raise refusal(
            f"this {what} takes {spell(source.shape)} of `{source.name}` "
            f"to {spell(target.shape)} of `{target.name}`",
            source.describe(),
            target.describe(),
            help="slice both to the same extents; those of size one do not count",
        )
    return source, target


def as_stored(source: Buffer, target: Buffer) -> tuple[Buffer, Buffer]:
    """The windows of their carriers, where copying those does the same."""
    while source.dtype is target.dtype:
        have, want = in_carrier(source), in_carrier(target)
        if have is None or want is None:
            break
        source, target = have, want
    return source, target


@contextmanager
def elements(*buffers: Buffer, layout: Fragment | None = None) -> Iterator[list[Cell]]:
    """Loops over matching elements, as far as the shortest run-time extent."""
    windows = [buffer.squeezed() for buffer in buffers]
    if not all(window.shape for window in windows):
        with when(all_of(*(size > 0 for window in windows for size in window.shape))):
            yield [Cell(window.storage, window.start) for window in windows]
        return
    shape = [_shortest(sizes) for sizes in zip(*(w.shape for w in windows), strict=True)]
    is_own = is_per_thread(*buffers)
    loop = Parallel(*shape, loop_layout=layout).indices() if layout else each(shape, is_own)
    with loop as position:
        yield [window.at(position) for window in windows]


def _shortest(sizes: Sequence[Size]) -> Size:
    return sizes[0] if all(is_same_size(sizes[0], n) for n in sizes) else minimum(*sizes)


def copy(
    src: Any,
    dst: Any,
    *,
    coalesced_width: int | None = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    prefer_instruction: str | None = None,
    annotations: Any = None,
    loop_layout: Fragment | None = None,
) -> None:
    """Copies a buffer or window to another, with a cast if their types differ."""
    if prefer_instruction not in _INSTRUCTIONS:
        raise refusal(f"the instruction is tma, cp_async or sync, not {prefer_instruction!r}")
    only_hints(annotations)
    evict = eviction(eviction_policy)
    places = place_of(src, "the source"), place_of(dst, "the destination")
    if isinstance(places[0], Cell) and isinstance(places[1], Cell):
        places[1].write(places[0].read())
        return
    source, target = map(simplest, paired(src, dst))
    if loop_layout is None:
        source, target = as_stored(source, target)
    if loop_layout is not None or not are_tiles(source, target):
        _copy_elements(source, target, loop_layout)
    elif (
        source.dtype.stored is target.dtype.stored
        and source.shape == target.shape
        and source.storage.root is not target.storage.root
    ):
        disable_tma = disable_tma or (annotations or {}).get("disable_tma", False)
        via = "threads" if disable_tma else _INSTRUCTIONS[prefer_instruction]
        attributes = {"via": via, "evict": evict}
        current().effect("tile.copy", [source.value, target.value], attributes=attributes)
    elif outgrows_registers(source, target):
        _copy_elements(source, target, None)
    else:
        Tile.read(source).write(target)


def outgrows_registers(*buffers: Buffer) -> bool:
    """Whether static windows are better gone over by a loop than held as one tile."""
    most = len(current().inner.threads) * _MAX_TILE_SHARE
    return all(b.space in ("global", "shared") and math.prod(b.shape) > most for b in buffers)


def _copy_elements(source: Buffer, target: Buffer, layout: Fragment | None) -> None:
    if source.storage.root is target.storage.root:
        source = _snapshot(source)
    with elements(source, target, layout=layout) as (read, written):
        written.write(read.read())


def _snapshot(source: Buffer) -> Buffer:
    """A copy, so that writing an overlapping window cannot change what is still to be read."""
    shape = source.static_shape("a copy within one buffer")
    held = Buffer(allocate("local" if is_per_thread(source) else "fragment", shape, source.dtype))
    copy(source, held)
    return held


def read_tile(source: Buffer) -> Tile:
    """Its contents, wherever a `T.Layout` has moved them."""
    return Tile.read(
        _snapshot(source) if source.storage.remap or source.storage.carrier else source
    )


def write_tile(tile: Tile, target: Buffer) -> None:
    """Writes each element where a `T.Layout` puts it."""
    if not (target.storage.remap or target.storage.carrier):
        tile.write(target)
        return
    held = Buffer(allocate("fragment", target.shape, target.dtype))
    tile.write(held)
    copy(held, target)


def fill(buffer: Any, value: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or window."""
    place = place_of(buffer, "what is filled")
    number = cast(value, place.dtype)
    if isinstance(place, Cell):
        place.write(number)
    elif isinstance(place, Reducer):
        place.start_from(number)
    elif are_tiles(target := simplest(place)) and not outgrows_registers(target):
        Tile.splat(number, target.static_shape("a fill"), target.dtype).write(target)
    else:
        with elements(target) as (cell,):
            cell.write(number)


def clear(buffer: Any, annotations: Any = None) -> None:
    """Sets every element of a buffer or window to zero."""
    fill(buffer, 0)


def transpose(src: Any, dst: Any, annotations: Any = None) -> None:
    """Copies a buffer or window with its last two axes swapped."""
    source = buffer_of(src, "the source").unsqueezed()
    target = buffer_of(dst, "the destination").unsqueezed()
    have, want = source.static_shape("the source"), target.static_shape("the destination")
    is_batch = len(squeeze(have[:-2])) > 0 and _swapped(have) == want
    if not is_batch:
        source, target = matrix(src, "the source"), matrix(dst, "the destination")
    if _swapped(source.shape) != target.shape:
        raise refusal(
            f"the transpose of {spell(source.shape)} is not {spell(target.shape)}",
            source.describe(),
            target.describe(),
        )
    if source.storage.root is target.storage.root:
        source = _snapshot(source)
    with each(target.shape, is_per_thread(source, target)) as position:
        target.at(position).write(source.at(_swapped(position)).read())


def _swapped(items: Sequence[Size]) -> tuple[Size, ...]:
    return (*items[:-2], items[-1], items[-2])


def matrix(value: Any, what: str) -> Buffer:
    """A static two-dimensional window, after dropping dimensions of size one, first to last."""
    buffer = buffer_of(value, what)
    shape, dims = list(buffer.static_shape(what)), list(buffer.dims)
    while len(shape) > 2 and 1 in shape:
        del dims[shape.index(1)], shape[shape.index(1)]
    if len(shape) != 2:
        raise refusal(
            f"{what} must have two dimensions, but is {spell(buffer.shape)}",
            buffer.describe(),
            help="slice it, as in `tiles[stage, :, :]`",
        )
    return Buffer(buffer.storage, buffer.start, dims, shape)


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: int,
    stride: int,
    dilation: int,
    pad: int,
    eviction_policy: str | None = None,
    annotations: Any = None,
) -> None:
    """Loads tile (`nhw_step`, `c_step`) of the patch matrix of a convolution over NHWC images."""
    images, target = buffer_of(img, "the images"), matrix(col, "the tile of patches")
    if images.ndim != 4:
        raise refusal("the images must be N x H x W x C", images.describe())
    _, height, width, channels = images.shape
    reach = dilation * (kernel - 1) + 1 - 2 * pad
    rows, columns = (height - reach) // stride + 1, (width - reach) // stride + 1
    with each(target.shape) as (i, j):
        image, pixel = divmod(nhw_step * target.shape[0] + i, rows * columns)
        tap, channel = divmod(c_step * target.shape[1] + j, channels)
        y = pixel // columns * stride + tap // kernel * dilation - pad
        x = pixel % columns * stride + tap % kernel * dilation - pad
        if kernel * kernel * channels % target.shape[1]:
            y = select(tap < kernel * kernel, y, -1)
        target.at([i, j]).write(images.at([image, y, x, channel]).read())
