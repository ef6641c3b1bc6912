"""What differs between NumPy, PyTorch, CuPy, JAX and other DLPack producers.

No framework is imported here: one whose arrays arrive has been imported already.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, cast

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np

from tilewright.program import TensorParam
from tilewright.runtime import dlpack, machine
from tilewright.runtime.torch_state import is_wrapper
from tilewright.runtime.views import DType, Geometry, Shape, View, host_bytes

Allocator = Callable[[], Any]
Holder = Callable[[object], str]
"""Gives a name by which generated source can refer to a value."""

_NOT_PLAIN = "its values do not lie in memory as those of a plain tensor do"


class Framework:
    """Any DLPack producer. Its methods raise `TypeError` for an array that no kernel can take."""

    has_streams: ClassVar[bool] = False
    """If not, a launch on its arrays waits for the kernel to end."""

    def device(self, array: Any) -> int | None:
        return dlpack.device_of(array)

    def stream_reader(self) -> Callable[[int], int]:
        """A function that gives the current stream of a GPU."""
        return lambda device: 0

    def view(self, array: Any, stream: int) -> View:
        view = dlpack.view(array, stream)
        if view.is_copy or not view.writable or not view.geometry.size:
            return view
        # Not every producer says that it copied, but two copies cannot share an address.
        return dataclasses.replace(view, is_copy=dlpack.view(array, stream).address != view.address)

    def exported(self, array: Any, stream: int) -> View:
        """The view for a launch on another framework's stream."""
        return self.view(array, stream)

    def write_recorder(self) -> Callable[[Sequence[Any]], object] | None:
        """A function that tells the framework which arrays a launch writes, if it keeps track."""
        return None

    def summary(self, array: Any) -> Hashable:
        """Quickly, something equal only for equal geometries and devices."""
        return None

    def holds(self, array: Any, reach_bytes: int) -> bool:
        """Quickly, whether that many bytes from the array's address are still allocated."""
        return True

    def conditions(self, arrays: Mapping[str, Any], held: Holder) -> list[str]:
        """Source that tests whether the variables named can be launched as these arrays were."""
        return [
            f"type({name}) is {held(type(array))} and "
            f"{held(self.summary)}({name}) == {held(self.summary(array))}"
            for name, array in arrays.items()
        ]

    def memory_source(self, name: str) -> tuple[str, str] | None:
        """Source for the bytes of a variable's memory, if that can shrink, and for its offset."""
        return None

    def address_source(self, name: str) -> str:
        """Source that reads a variable's address. Only a framework with streams needs it."""
        raise NotImplementedError

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        """Makes row-major arrays on the device of `like`, without keeping `like` alive."""
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"{type(like).__name__} offers no way to make new arrays")
        space = like.__array_namespace__()
        element = getattr(space, param.dtype.name)
        return functools.partial(space.empty, shape, dtype=element, device=like.device)

    def scratch(self, device: int, size_bytes: int) -> tuple[Any, int]:
        """New memory and its address. Only a framework with streams needs it."""
        raise NotImplementedError

    def copy(self, array: Any) -> Any:
        """A copy with the same strides, where the framework can make one."""
        return array.copy()


class _NumPy(Framework):
    def device(self, array: Any) -> None:
        return None

    def view(self, array: Any, stream: int) -> View:
        return View(array.ctypes.data, _geometry(array), None, array.flags.writeable, array)

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        return functools.partial(np.empty, shape, param.dtype)

    def copy(self, array: Any) -> Any:
        low, high = _geometry(array).reach_bytes
        memory = host_bytes(array.ctypes.data + low, array.ctypes.data + high).copy()
        return np.ndarray(array.shape, array.dtype, memory, -low, array.strides)


class _Torch(Framework):
    has_streams = True

    def device(self, array: Any) -> int | None:
        if array.device.type not in ("cpu", "cuda"):
            raise TypeError(f"it is on the device {array.device}")
        return int(array.device.index) if array.is_cuda else None

    def stream_reader(self) -> Callable[[int], int]:
        # The public `current_stream` takes longer than the rest of a launch.
        return sys.modules["torch"]._C._cuda_getCurrentRawStream

    def view(self, array: Any, stream: int) -> View:
        if is_wrapper(array):
            kind = type(array).__name__
            raise TypeError(f"it is a {kind}, which has no memory of its own; pass a plain tensor")
        if array.layout != sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise TypeError(_NOT_PLAIN)
        dtype = _numpy_dtype(array.dtype)
        geometry = Geometry(dtype, tuple(array.shape), array.stride())
        try:
            address, size_bytes = array.data_ptr(), len(array.untyped_storage())
        except RuntimeError:
            raise TypeError(_NOT_PLAIN) from None
        offset_bytes = array.storage_offset() * dtype.itemsize
        if (reach_bytes := geometry.reach_bytes[1]) and size_bytes < offset_bytes + reach_bytes:
            raise TypeError(
                f"its storage was freed or shrunk to {size_bytes} bytes, and its elements need "
                f"{offset_bytes + reach_bytes}"
            )
        if reach_bytes and address == offset_bytes:
            raise TypeError(_NOT_PLAIN)
        return View(address, geometry, self.device(array), True, array)

    def exported(self, array: Any, stream: int) -> View:
        self.view(array, stream)  # The export checks nothing.
        return dlpack.view(array.detach(), stream)

    def write_recorder(self) -> Callable[[Sequence[Any]], object]:
        return sys.modules["torch"]._C._increment_version

    def summary(self, array: Any) -> Hashable:
        return array.shape, array.stride(), array.dtype, array.device, array.is_neg()

    def holds(self, array: Any, reach_bytes: int) -> bool:
        try:
            offset_bytes = array.storage_offset() * array.itemsize
            return bool(len(array.untyped_storage()) >= offset_bytes + reach_bytes)
        except RuntimeError:
            return False

    def conditions(self, arrays: Mapping[str, Any], held: Holder) -> list[str]:
        torch = sys.modules["torch"]
        # The guard of `torch.compile` takes a tenth of the time that reading the attributes does.
        # It also compares the dispatch keys, which show every tracer and transform but a mode.
        guard = torch._C._dynamo.guards.TensorGuards(
            *arrays.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        found = [
            f"not {held(torch._C._len_torch_dispatch_stack)}()",
            f"{held(torch.autograd.forward_ad)}._current_level < 0",
            f"{held(guard.check)}({', '.join(arrays)})",
        ]
        if any(array.requires_grad for array in arrays.values()):
            found.append(f"not {held(torch.is_grad_enabled)}()")
        return found

    def memory_source(self, name: str) -> tuple[str, str]:
        return f"len({name}.untyped_storage())", f"{name}.storage_offset()"

    def address_source(self, name: str) -> str:
        return f"{name}.data_ptr()"

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        torch = sys.modules["torch"]
        element = getattr(torch, param.torch_type)
        return functools.partial(torch.empty, shape, dtype=element, device=like.device)

    def scratch(self, device: int, size_bytes: int) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        array = torch.empty(size_bytes, dtype=torch.uint8, device=torch.device("cuda", device))
        return array, array.data_ptr()

    def copy(self, array: Any) -> Any:
        # PyTorch's own copy would read freed storage, and refuses strides of zero.
        span = self.view(array, 0).geometry.reach_bytes[1] // array.itemsize
        memory = array.detach().as_strided((span,), (1,)).clone()
        return memory.as_strided(array.shape, array.stride())


class _CuPy(Framework):
    has_streams = True

    def device(self, array: Any) -> int:
        return int(array.device.id)

    def stream_reader(self) -> Callable[[int], int]:
        return lambda device: sys.modules["cupy"].cuda.get_current_stream(device).ptr

    def view(self, array: Any, stream: int) -> View:
        return View(array.data.ptr, _geometry(array), array.device.id, True, array)

    def exported(self, array: Any, stream: int) -> View:
        return dlpack.view(array, stream)

    def summary(self, array: Any) -> Hashable:
        return array.shape, array.strides, array.dtype, array.data.device_id

    def address_source(self, name: str) -> str:
        return f"{name}.data.ptr"

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        cupy, ordinal = sys.modules["cupy"], like.device.id

        def allocate() -> Any:
            with cupy.cuda.Device(ordinal):
                return cupy.empty(shape, param.dtype)

        return allocate

    def scratch(self, device: int, size_bytes: int) -> tuple[Any, int]:
        with sys.modules["cupy"].cuda.Device(device):
            memory = sys.modules["cupy"].cuda.alloc(size_bytes)
        return memory, memory.ptr


class _Jax(Framework):
    def device(self, array: Any) -> int | None:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise TypeError("it is being traced; call the kernel outside `jax.jit`")
        return super().device(array)

    def view(self, array: Any, stream: int) -> View:
        return dataclasses.replace(dlpack.view(array, stream), writable=False)


@functools.cache
def _numpy_dtype(dtype: Any) -> DType:
    return np.dtype(str(dtype).removeprefix("torch.").replace("float4_e2m1fn_x2", "uint8"))


def _geometry(array: Any) -> Geometry:
    size = array.dtype.itemsize
    if not size or any(step % size for step in array.strides):
        raise TypeError(f"its strides of {array.strides} bytes are not whole elements")
    return Geometry(array.dtype, array.shape, tuple(step // size for step in array.strides))


NUMPY, _JAX, _OTHER = _NumPy(), _Jax(), Framework()
_BY_PACKAGE = {"torch": _Torch(), "cupy": _CuPy(), "jax": _JAX, "jaxlib": _JAX}


def framework_of(array: object) -> Framework:
    return _framework_of_type(cast(Hashable, type(array)))


@functools.lru_cache
def _framework_of_type(kind: Any) -> Framework:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(f"it must be an array, and is of type {kind.__name__}")
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_BY_PACKAGE[name] for name in packages if name in _BY_PACKAGE), _OTHER)


def torch_device() -> str:
    """Where to make tensors, once PyTorch has been imported."""
    return (
        "cuda" if machine.default_device() and sys.modules["torch"].cuda.is_available() else "cpu"
    )


def current_stream(device: int) -> int:
    """That of the first framework in use that has streams, else the default stream."""
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        return _BY_PACKAGE["torch"].stream_reader()(device)
    return _BY_PACKAGE["cupy"].stream_reader()(device) if "cupy" in sys.modules else 0
