"""What reaches beyond one block and its arguments: tensors at any address, and grid barriers."""

from __future__ import annotations

import math
from typing import Any

from tilewright_ir.attributes import MAY_ALIAS

from .allocation import alloc_global
from .atomics import atomic_add, atomic_load
from .buffers import Buffer, Storage, is_same_size
from .casts import cast
from .dtypes import float32, int64, uint8, uint64
from .entry import Argument, match_buffer
from .kernels import get_block_extents, thread_id
from .loops import While
from .packing import carried
from .places import refusal
from .regions import when
from .scalars import integer
from .schedules import sync_threads
from .specs import TensorSpec
from .trace import attribute, collective, current


def make_tensor(ptr: Any, shape: Any, dtype: object = float32, strides: Any = None) -> Any:
    """The row-major tensor at an address in global memory, or that a `T.ptr` parameter is."""
    if isinstance(ptr, Argument):
        return match_buffer(ptr, shape, dtype, strides)
    launch, spec = current().launch, TensorSpec.of(shape, dtype, strides)
    dense = [math.prod(spec.shape[dim + 1 :]) for dim in range(len(spec.shape))]
    if not all(map(is_same_size, spec.strides or (), dense)):
        advice = "give it the whole row in its shape, and take a window"
        raise refusal("a tensor at an address must be row-major", help=advice)
    address = cast(integer(ptr, "an address"), int64)
    parent = _own_tensor("memory at addresses", uint8).storage
    launch.op.attributes[MAY_ALIAS] = attribute(True)

    def make(own: TensorSpec) -> Storage:
        return Storage("global", own.shape, own.dtype, "tensor", parent=parent, address=address)

    return Buffer(carried("global", TensorSpec(spec.shape, spec.dtype), make))


def _own_tensor(name: str, dtype: object) -> Buffer:
    """One element of scratch for this kernel."""
    tensors = current().launch.own_tensors
    if name not in tensors:
        tensors[name] = alloc_global(1, dtype)
        tensors[name].storage.name_as(name)
    return tensors[name]


def sync_grid() -> None:
    """A barrier for all threads of all blocks, which must fit on the GPU at once."""
    trace = collective("`T.sync_grid`")
    if trace.inner.threads != trace.launch.scope.threads:
        raise refusal("all threads of the block must reach `T.sync_grid`")
    arrivals = _own_tensor("arrivals at the grid barrier", uint64)
    arrivals.storage.is_cleared = trace.launch.is_cooperative = True
    blocks = math.prod(cast(extent, uint64) for extent in get_block_extents())
    sync_threads()
    with when(thread_id() == 0):
        goal = (atomic_add(arrivals[0], 1, "release") // blocks + 1) * blocks
        with While(lambda: atomic_load(arrivals[0], "acquire") < goal):
            pass
    sync_threads()
