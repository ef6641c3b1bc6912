"""What a buffer operand refers to, and what is known of that memory."""

from __future__ import annotations

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ALIGNED, FILL, NAME, RING, STRIDES
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.shared_layout import SharedLayout
from tilewright_ir.targets import TMA_SHARED_ALIGNMENT_BYTES, VECTOR_BYTES
from tilewright_ir.types import element_bytes, innermost_dim, shape_of, sizes_of, space_of

from ..records import record
from .affine import Bounds
from .structure import argument_attribute, attribute, body, definer, origin, users


@record
class Window:
    """Part of `base`, which is an allocation, an argument, a reinterpretation or a ring's slot."""

    base: ir.Value
    start: tuple[ir.Value | None, ...]
    """None is zero."""
    dims: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """Its size along each dimension of the base."""
        sizes = dict(zip(self.dims, self.shape, strict=True))
        return tuple(sizes.get(dim, 1) for dim in range(len(self.start)))

    @property
    def is_innermost(self) -> bool:
        """Whether its last dimension is the base's last."""
        return self.dims[-1:] == (len(self.start) - 1,)


def window_of(buffer: ir.Value) -> Window:
    op = definer(buffer)
    if isinstance(op, tile.SliceOp):
        return Window(op.source, tuple(op.indices), tuple(op.dims), shape_of(buffer))
    shape = shape_of(buffer)
    return Window(buffer, (None,) * len(shape), tuple(range(len(shape))), shape)


def root_of(buffer: ir.Value) -> ir.Value:
    """The allocation or kernel argument that a buffer is part of."""
    while isinstance(op := origin(buffer), tile.SliceOp | tile.ReinterpretOp | tile.FetchOp):
        buffer = op.ring if isinstance(op, tile.FetchOp) else op.source
    return buffer


def is_at_address(base: ir.Value) -> bool:
    """Whether it is a tensor at an address that the kernel computed."""
    return isinstance(op := definer(base), tile.ReinterpretOp) and op.address is not None


def views_of(root: ir.Value) -> list[ir.Value]:
    """`root` and every window, reinterpretation and slot made from it."""
    views = [root]
    for view in views:
        for user in users(view):
            if isinstance(user, tile.SliceOp | tile.ReinterpretOp):
                views.append(user.result)
            elif isinstance(user, tile.FetchOp):
                views += [user.result, *body(user).arguments]
    return views


def label_of(buffer: ir.Value) -> str:
    root = root_of(buffer)
    if (op := definer(root)) is not None:
        return str(attribute(op, "label", "buffer"))
    name = argument_attribute(root, NAME)
    return f"argument {root.arg_number}" if name is None else str(name.value)


def is_ring(root: ir.Value) -> bool:
    return (op := definer(root)) is not None and RING in op.attributes


def swizzle_of(buffer: ir.Value) -> int | None:
    """The swizzle span in bytes, or None while none has been chosen."""
    span: int | None = attribute(definer(root_of(buffer)), "swizzle")
    return span


def shared_layout(base: ir.Value) -> SharedLayout:
    """The layout of the base of a shared window."""
    slot = TMA_SHARED_ALIGNMENT_BYTES if is_ring(base) else 1
    return SharedLayout(shape_of(base), element_bytes(base), swizzle_of(base) or 0, slot)


def placement(root: ir.Value) -> range:
    """The bytes of the block's pool that a shared allocation has."""
    alloc = origin(root)
    if (start := attribute(alloc, "offset")) is None:
        message = f"`{label_of(root)}` has no place in shared memory yet"
        raise KernelError(alloc.location, message, help="run tile-place-memory first")
    return range(start, start + shared_layout(root).size_bytes)


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


@record
class GlobalFacts:
    """What is known, when compiling, of the base of a global window. None is dynamic."""

    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    element_bytes: int
    aligned: bool
    """The address and whatever is dynamic are multiples of 16 bytes."""
    fill: ir.Attribute | None


def global_facts(base: ir.Value) -> GlobalFacts:
    sizes, root = sizes_of(base), root_of(base)
    strides: list[int | None] = [1]
    for size in reversed(sizes[1:]):
        strides.insert(0, None if size is None or strides[0] is None else size * strides[0])
    if (given := argument_attribute(base, STRIDES)) is not None:
        strides = [None if stride < 0 else stride for stride in given]
    aligned = argument_attribute(root, ALIGNED) is not None
    if is_at_address(base):
        # Rows of whole vectors are taken to start on one.
        if (grain := sizes[-1] if sizes else 1) is None:
            bounds = Bounds()
            grain = bounds.divisor(bounds.form(origin(base).sizes[-1]))
        aligned = grain * element_bytes(base) % VECTOR_BYTES == 0
        return GlobalFacts(sizes, tuple(strides[: len(sizes)]), element_bytes(base), aligned, None)
    return GlobalFacts(
        sizes,
        tuple(strides[: len(sizes)]),
        element_bytes(base),
        aligned and (base == root or None not in sizes),
        argument_attribute(base, FILL),
    )


def contiguous_dim(buffer: ir.Value) -> int:
    """The dimension along which its elements are neighbours, or else the last."""
    if space_of(buffer) == "global":
        window = window_of(buffer)
        if (dim := innermost_dim(global_facts(window.base).strides)) in window.dims:
            return window.dims.index(dim)
    return len(sizes_of(buffer)) - 1
