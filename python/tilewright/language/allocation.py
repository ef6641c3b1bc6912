"""New buffers and variables, and other views of a buffer's bytes."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from tilewright_ir.attributes import SCRATCH
from tilewright_ir.types import Space

from .buffers import Buffer, Storage, Variable, buffer_of, spell
from .dtypes import DType, float32, int64
from .packing import carried
from .places import refusal
from .scalars import Scalar, scalar, static_int
from .specs import TensorSpec, sizes_from
from .trace import attribute, current, in_kernel

MAX_ON_CHIP_ELEMENTS = 2**20

_SCOPES: dict[str, Space] = {
    "shared": "shared",
    "shared.dyn": "shared",
    "local": "local",
    "local.fragment": "fragment",
}


def allocate(space: Space, shape: Any, dtype: object, name: str = "") -> Storage:
    """Memory on the chip. What all threads share is allocated at the top level of the kernel."""
    trace, what = current(), f"the shape of a {space} buffer"
    sizes = tuple(static_int(size, what) for size in sizes_from(shape, what, least=1))
    if math.prod(sizes) > MAX_ON_CHIP_ELEMENTS:
        raise refusal(
            f"a {space} buffer of {spell(sizes)} elements cannot fit on the chip",
            help="work on smaller tiles, or use `T.alloc_global`",
        )
    if space != "local" and trace.inner.nest is not None:
        raise refusal(
            f"a {space} buffer belongs to all threads, so `T.Parallel` cannot allocate one",
            help="allocate it before the loop, or use `T.alloc_local`",
        )

    def make(spec: TensorSpec) -> Storage:
        storage = Storage(space, spec.shape, spec.dtype, name or space, is_named=bool(name))
        with trace.launch.at_top(when=space not in ("local", "fragment")):
            label = {"label": storage.name}
            storage.alloc = trace.effect("tile.alloc", [], [storage.type], 0, label)
            storage.scope = trace.inner
        return storage

    return carried(space, TensorSpec(sizes, DType(dtype)), make)


def scratch(space: Space, shape: Any, dtype: object, name: str) -> Buffer:
    """A buffer of the language's own. The author cannot order its uses, so the compiler must."""
    storage = allocate(space, shape, dtype, name)
    if space == "shared" and (alloc := storage.plain.alloc) is not None:
        alloc.attributes[SCRATCH] = attribute(True)
    return Buffer(storage)


def alloc_shared(shape: Any, dtype: object, scope: str = "shared.dyn") -> Buffer:
    """An uninitialised buffer in the block's shared memory."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: object, scope: str = "local.fragment") -> Buffer:
    """An uninitialised tile that the threads hold together in registers."""
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: object, scope: str = "local") -> Buffer:
    """An uninitialised buffer of which each thread has its own."""
    return alloc_buffer(shape, dtype, scope)


def alloc_buffer(shape: Any, dtype: object = float32, scope: str = "global") -> Buffer:
    """An uninitialised buffer in the memory that `scope` names."""
    if scope == "global":
        return alloc_global(shape, dtype)
    if scope not in _SCOPES:
        raise refusal(f"the scope is one of global, {', '.join(_SCOPES)}, not {scope!r}")
    return Buffer(allocate(_SCOPES[scope], shape, dtype))


def alloc_var(dtype: object, init: Any = None, scope: str = "local.var") -> Variable:
    """A variable of a fixed type in each thread. It starts at `init`, or else at zero."""
    variable = Variable(allocate("local", (), dtype), ())
    variable.write(0 if init is None or isinstance(init, str) else init)
    return variable


def _launch_tensor(shape: Any, dtype: object, source: Any) -> Buffer:
    trace = current()
    sizes = sizes_from(shape, "a tensor's shape")
    if not all(isinstance(size, int) or size.is_expression for size in sizes):
        raise refusal("a tensor's shape may depend only on dynamic sizes and scalar arguments")

    def make(spec: TensorSpec) -> Storage:
        storage = Storage("global", spec.shape, spec.dtype, trace.unique(source), source=source)
        trace.params.append(storage)
        return storage

    return Buffer(carried("global", TensorSpec(sizes, DType(dtype)), make))


def alloc_global(shape: Any, dtype: object, scope: str = "global") -> Buffer:
    """Uninitialised device memory that lasts for one call, shared by all its blocks and kernels."""
    return _launch_tensor(shape, dtype, "scratch")


def empty(*shape: Any, dtype: object = float32) -> Buffer:
    """An uninitialised tensor that each call allocates, for the function to return."""
    return _output("T.empty", shape, dtype)


def zeros(*shape: Any, dtype: object = float32) -> Buffer:
    """A tensor that each call allocates and clears, to add to or to write only in part."""
    tensor = _output("T.zeros", shape, dtype)
    tensor.storage.plain.is_cleared = True
    return tensor


def _output(what: str, shape: tuple[Any, ...], dtype: object) -> Buffer:
    if in_kernel():
        raise refusal(f"`{what}` belongs before `T.Kernel`, since the host allocates it")
    if shape and not isinstance(shape[-1], int | Scalar | tuple | list):
        dtype, shape = shape[-1], shape[:-1]
    return _launch_tensor(shape[0] if len(shape) == 1 else shape, dtype, "output")


def view(src: Any, shape: Any = None, dtype: object = None) -> Buffer:
    """The bytes of a whole row-major buffer, under another shape or element type."""
    source = buffer_of(src, "what is viewed")
    if not source.is_whole or source.storage.strides is not None:
        raise refusal(
            f"only a whole row-major buffer has other views, and `{source.name}` here is not one",
            help="take the view first, then slice it",
        )
    target = source.dtype if dtype is None else DType(dtype)
    sizes = source.shape if shape is None else sizes_from(shape, "the shape of a view", least=1)
    old, new = (
        each.bytes * 8 if each.bits != 4 else 4 * each.lanes for each in (source.dtype, target)
    )
    if shape is None and sizes and old != new:
        common = math.gcd(old, new)
        sizes = (*sizes[:-1], sizes[-1] * (old // common) // (new // common))
    are_apart = source.space in ("local", "fragment") and 4 in (source.dtype.bits, target.bits)
    if are_apart and source.dtype.element is not target.element:
        raise refusal(
            "registers hold values of four bits one to a byte, so no view packs or unpacks them",
            help="use `T.reinterpret` with a vector type, such as float4_e2m1fnx8",
        )
    if source.space != "global":
        sizes = tuple(static_int(size, "the shape of a view on the chip") for size in sizes)
    if not all(isinstance(size, int) or size.is_expression for size in sizes):
        raise refusal("a view's shape may depend only on dynamic sizes and scalar arguments")
    root, made = source.storage.root, source.storage.plain
    if made.address is not None:
        raise refusal(f"`{source.name}` has no views", help="make another tensor at its address")
    seen = carried(
        source.space,
        TensorSpec(sizes, target),
        lambda spec: Storage(source.space, spec.shape, spec.dtype, source.name, parent=root),
    )
    view = seen.plain
    (have, have_sizes), (want, want_sizes) = _size_bytes(root), _size_bytes(view)
    if not have_sizes and not want_sizes and have != want:
        raise refusal(
            f"{spell(sizes)} {target} takes {want} bytes, but `{source.name}` has {have}",
            source.describe(),
        )
    forms = [Counter(size.linear for size in side) for side in (have_sizes, want_sizes)]
    if have != want or forms[0] != forms[1]:
        room = math.prod(have_sizes, start=int64(have))
        view.fits = math.prod(want_sizes, start=int64(want)) <= room
    return Buffer(seen)


def _size_bytes(storage: Storage) -> tuple[int, list[Any]]:
    """As a constant and the run-time sizes that multiply it."""
    known, unknown, pending = storage.dtype.bytes, [], list(map(scalar, storage.shape))
    while pending:
        size = pending.pop()
        if size.number is not None:
            known *= int(size.number)
        elif size.operator == "*":
            pending += size.operands
        else:
            unknown.append(size)
    return known, unknown


def reshape(src: Any, shape: Any) -> Buffer:
    """The elements of a whole row-major buffer, under another shape."""
    return view(src, shape)
