"""Whether TMA can make a copy, and in which boxes."""

from __future__ import annotations

import itertools
import math

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import BULK, CLUSTER
from tilewright_ir.layout import Shape
from tilewright_ir.shared_layout import PATTERN_ROWS, SharedLayout
from tilewright_ir.targets import (
    TMA_MAX_BOX,
    TMA_MAX_RANK,
    TMA_SHARED_ALIGNMENT_BYTES,
    VECTOR_BYTES,
)

from ..records import record
from .affine import Bounds
from .buffers import Window, global_facts, label_of, root_of, shared_layout, window_of
from .structure import Op, attribute, kernel_of

MAX_BOXES = 64
"""One thread issues the boxes of a copy. With more, all threads copy faster."""
_WIDEST_UNIT_BYTES = 8
_MAX_COORDINATE = 2**31 - 1


@record
class TmaPlan:
    """Positions are relative to the two windows, which have one shape."""

    bulk: bool
    size_bytes: int
    """What the whole copy brings to one block."""
    box: Shape
    """Ordered like the shape of the global tensor."""
    swizzle_bytes: int
    origins: tuple[Shape, ...]
    """Where each box starts."""
    share_step: Shape
    """With multicast, the block of rank `r` adds this `r` times to each origin."""
    unit: int = 1
    """How many elements of a row the map takes as one, so that a box can be longer."""


def plan_tma(op: Op) -> TmaPlan:
    """The plan of a `tile.tma_load` or `tile.tma_store` that `tile-select-copies` accepted."""
    loads = isinstance(op, tile.TmaLoadOp)
    far, near = (op.source, op.target) if loads else (op.target, op.source)
    shares = attribute(kernel_of(op), CLUSTER, 1) if loads and op.multicast else 1
    window = window_of(near)
    plan = plan_boxes(window_of(far), window, shared_layout(window.base), shares)
    if BULK in op.attributes:
        size = math.prod(window.shape) * shared_layout(window.base).element_bytes
        zeros = (0,) * len(window.shape)
        return TmaPlan(True, size, window_of(far).extents, 0, (zeros,), zeros)
    assert plan is not None
    return plan


def plan_boxes(far: Window, near: Window, layout: SharedLayout, shares: int = 1) -> TmaPlan | None:
    """Cuts a copy into boxes that are dense and aligned in shared memory, if that can be done."""
    if not near.is_innermost:
        return None
    shape, step = list(near.shape), [0] * len(near.shape)
    has_rows = near.dims[-2:] == (len(layout.shape) - 2, len(layout.shape) - 1)
    if shares > 1:
        by_panels = layout.swizzle_bytes and shape[-1] % (layout.panel_width * shares) == 0
        dim = -1 if by_panels or not has_rows else -2
        if shape[dim] % shares:
            return None
        shape[dim] = step[dim] = shape[dim] // shares

    box, unit = [1] * len(shape), 1
    if layout.swizzle_bytes:
        box[-1] = layout.panel_width
    else:
        unit = _widest_unit(far, shape[-1]) if shape[-1] > TMA_MAX_BOX else 1
        grain = TMA_SHARED_ALIGNMENT_BYTES // (layout.element_bytes * unit)
        box[-1] = unit * _largest_part(shape[-1] // unit, grain)
    if has_rows and box[-1] == layout.panel_width:
        box[-2] = _largest_part(shape[-2], PATTERN_ROWS)
    if not all(box) or shape[-1] % box[-1] or box[-1] * layout.element_bytes % VECTOR_BYTES:
        return None
    if math.prod(shape) > MAX_BOXES * math.prod(box):
        return None
    origins = tuple(itertools.product(*(range(0, n, b) for n, b in zip(shape, box, strict=True))))
    for origin in (*origins, tuple(step)):
        index = dict(zip(near.dims, origin, strict=True))
        position = tuple(index.get(dim, 0) for dim in range(len(layout.shape)))
        if layout.offset_bytes(position) % _alignment_bytes(layout):
            return None
    size = math.prod(near.shape) * layout.element_bytes
    return TmaPlan(False, size, box_on(far, box), layout.swizzle_bytes, origins, tuple(step), unit)


def _widest_unit(far: Window, length: int) -> int:
    """Rows of the tensor must be whole units, since those are also what TMA clips."""
    facts = global_facts(far.base)
    unit, row = _WIDEST_UNIT_BYTES // facts.element_bytes, facts.sizes[-1]
    return math.gcd(unit, length, row or 0)


def box_on(far: Window, box: list[int]) -> Shape:
    """A box on the last dimensions of a window, as a box of the tensor."""
    sizes = dict(zip(reversed(far.dims), reversed(box), strict=False))
    return tuple(sizes.get(dim, 1) for dim in range(len(far.start)))


def _largest_part(size: int, grain: int) -> int:
    if size <= TMA_MAX_BOX:
        return size
    return next((part for part in range(TMA_MAX_BOX, 0, -grain) if size % part == 0), 0)


def _alignment_bytes(layout: SharedLayout) -> int:
    return max(TMA_SHARED_ALIGNMENT_BYTES, PATTERN_ROWS * layout.swizzle_bytes)


def broken_shared_rules(
    far: Window, near: Window, layout: SharedLayout, bounds: Bounds
) -> list[str]:
    """Why the shared side of a copy does not suit a tensor map."""
    name, broken = label_of(near.base), []
    if plan_boxes(far, near, layout) is None:
        broken.append(
            f"the {'x'.join(map(str, near.shape))} part of `{name}` cannot be cut into at most "
            f"{MAX_BOXES} dense boxes that start on {_alignment_bytes(layout)}-byte boundaries, "
            f"with sides of at most {TMA_MAX_BOX} and rows that are a multiple of 16 bytes"
        )
    if not _starts_aligned(near, layout, bounds, _alignment_bytes(layout)):
        broken.append(f"its start in `{name}` may not be {_alignment_bytes(layout)}-byte aligned")
    return broken


def _starts_aligned(near: Window, layout: SharedLayout, bounds: Bounds, alignment: int) -> bool:
    divisors = [bounds.divisor(bounds.form(index)) for index in near.start]
    steps = [d * stride for d, stride in zip(divisors, layout.strides_bytes, strict=True)]
    if layout.swizzle_bytes and steps.pop() % layout.swizzle_bytes:
        return False
    return all(step % alignment == 0 for step in steps)


def broken_global_rules(far: Window, bounds: Bounds, stores: bool) -> list[str]:
    """Why the global side of a copy does not suit a tensor map."""
    facts, name = global_facts(far.base), label_of(far.base)
    size, broken = facts.element_bytes, []
    if far.base != root_of(far.base):
        broken.append(f"it goes through a reshaped view of `{name}`")
    if not 1 <= len(facts.sizes) <= TMA_MAX_RANK:
        return [*broken, f"`{name}` has {len(facts.sizes)} dimensions, not 1 to {TMA_MAX_RANK}"]
    if not facts.aligned:
        broken.append(f"the address or a run-time stride of `{name}` is not a multiple of 16 bytes")
    if facts.strides[-1] != 1 or not far.is_innermost:
        broken.append(f"it does not run along a contiguous last dimension of `{name}`")
    for dim, stride in enumerate(facts.strides[:-1]):
        if stride is not None and (stride * size % VECTOR_BYTES or not stride):
            broken.append(
                f"dimension {dim} of `{name}` has a stride of {stride * size} bytes, "
                "not a positive multiple of 16"
            )
    if any(n is not None and not 0 < n <= _MAX_COORDINATE for n in facts.sizes):
        broken.append(f"a size of `{name}` is not between 1 and 2**31 - 1")
    if bounds.divisor(bounds.form(far.start[-1])) * size % VECTOR_BYTES:
        broken.append(f"its start along a row of `{name}` may not be a multiple of 16 bytes")
    if any(index is not None and not _fits_32_bits(index, bounds) for index in far.start):
        broken.append(f"its position in `{name}` may not fit 32 bits")
    if not stores and facts.fill is not None and not is_inside(far, bounds):
        broken.append(f"TMA fills with zeros, but `{name}` has another padding value")
    row = facts.sizes[-1]
    if stores and row is not None and row * size % VECTOR_BYTES:
        end = bounds.maximum(bounds.exact(far.start[-1])) + far.extents[-1]
        if end > row:
            broken.append(
                f"rows of `{name}` have {row * size} bytes, and a store is clipped only at "
                "multiples of 16"
            )
    return broken


def _fits_32_bits(index: ir.Value, bounds: Bounds) -> bool:
    return bounds.fits(bounds.exact(index), 32)


def starts_inside(far: Window, bounds: Bounds) -> bool:
    """Whether no coordinate is negative, as a store needs."""
    return all(bounds.minimum(bounds.exact(index)) >= 0 for index in far.start)


def is_inside(far: Window, bounds: Bounds) -> bool:
    sizes = global_facts(far.base).sizes
    return starts_inside(far, bounds) and all(
        size is not None and bounds.maximum(bounds.exact(index)) + extent <= size
        for index, extent, size in zip(far.start, far.extents, sizes, strict=True)
    )


def fits_bulk(far: Window, near: Window, layout: SharedLayout, bounds: Bounds) -> bool:
    """Whether it is one aligned run of bytes on both sides that never needs clipping."""
    facts = global_facts(far.base)
    if layout.swizzle_bytes or not (far.is_innermost and near.is_innermost):
        return False
    if math.prod(far.shape) != far.shape[-1] or not facts.aligned or facts.strides[-1] != 1:
        return False
    steps = [
        bounds.divisor(bounds.form(index)) * stride
        for index, stride in zip(far.start, facts.strides, strict=True)
        if stride is not None
    ]
    whole = all(n * facts.element_bytes % VECTOR_BYTES == 0 for n in (*steps, far.shape[-1]))
    return whole and _starts_aligned(near, layout, bounds, VECTOR_BYTES) and is_inside(far, bounds)
