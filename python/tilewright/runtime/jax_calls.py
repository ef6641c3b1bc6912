"""Makes a call of a kernel part of what JAX traces.

XLA allocates the outputs and scratch tensors, and calls back with all its buffers and its stream.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tilewright.program import TensorParam
from tilewright.runtime import dlpack
from tilewright.runtime.binding import as_result, named, refusal
from tilewright.runtime.frameworks import Framework
from tilewright.runtime.views import Geometry, View, row_major

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

_twins = weakref.WeakKeyDictionary["Kernel", "Kernel"]()
_stream: ContextVar[int] = ContextVar("stream")


def call(kernel: Kernel, args: Sequence[Any]) -> Any:
    program, given = kernel.program, named(kernel.program, args)
    for param in program.params:
        value = given.get(param.name)
        if isinstance(param, TensorParam) and isinstance(value, np.ndarray):
            given[param.name] = jax.numpy.asarray(value)
        elif not isinstance(param, TensorParam) and isinstance(value, jax.core.Tracer):
            reason = "it is traced, and a scalar must be a Python number; name it in "
            raise refusal(program, param.name, f"{reason}`static_argnames`, or declare a tensor")
    bound = kernel.bind(list(given.values())).bound
    if written := [name for name in given if name in kernel.written]:
        reason = "it is read-only, and the kernel writes it; have it returned by `out_idx`"
        raise refusal(program, written[0], reason)
    kernel.variant_for(*given.values())  # So that its errors come now.
    arrays = [name for name, value in given.items() if hasattr(value, "__dlpack__")]
    scalars = {name: value for name, value in given.items() if name not in arrays}
    twin = _twins.get(kernel) or _twins.setdefault(kernel, _taking_everything(kernel))
    geometries, made = bound.geometries, list(bound.allocators)

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        values = dict(scalars)
        for name, buffer in zip((*arrays, *made), (*inputs, *outputs), strict=True):
            values[name] = _taken(buffer, geometries[name], context)
        twin(*[values[param.name] for param in program.params])

    shapes = [jax.ShapeDtypeStruct(geometries[name].shape, geometries[name].dtype) for name in made]
    launch = buffer_callback(run, shapes, vmap_method="sequential")
    results = given | dict(zip(made, launch(*[given[name] for name in arrays]), strict=True))
    return as_result([results[name] for name in program.returns])


def _taking_everything(kernel: Kernel) -> Kernel:
    """The same code, with its outputs and scratch tensors as arguments."""
    params = tuple(
        dataclasses.replace(param, source="argument") if isinstance(param, TensorParam) else param
        for param in kernel.program.params
    )
    return kernel.with_signature(dataclasses.replace(kernel.program, params=params, returns=()))


def _taken(buffer: Any, geometry: Geometry, context: Any) -> Any:
    if (device := dlpack.device_of(buffer)) is None:
        return np.asarray(buffer)
    _stream.set(context.stream)
    dense = Geometry(geometry.dtype, geometry.shape, row_major(geometry.shape))
    return _Buffer(dlpack.view(buffer, context.stream).address, dense, device)


class _Xla(Framework):
    has_streams = True

    def device(self, array: View) -> int | None:
        return array.device

    def view(self, array: View, stream: int) -> View:
        return array

    def stream_reader(self) -> Callable[[int], int]:
        return lambda device: _stream.get()


class _Buffer(View):
    framework = _Xla()
    __dlpack__ = None
