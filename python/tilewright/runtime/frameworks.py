"""What differs between NumPy, PyTorch, CuPy, JAX and other DLPack producers.

No framework is imported here: one whose arrays arrive has been imported already.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, cast

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np

from tilewright.program import TensorParam
from tilewright.runtime import dlpack, machine
from tilewright.runtime.torch_state import is_wrapper
from tilewright.runtime.views import (
    DType,
    Geometry,
    Shape,
    View,
    host_bytes,
    row_major,
    spare_address,
)

Allocator = Callable[[], Any]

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

    def type_name(self, array: Any, geometry: Geometry) -> str:
        """That of its elements, where the framework has more types than NumPy."""
        return geometry.dtype.name

    def holds(self, array: Any, reach_bytes: int) -> bool:
        """Quickly, whether that many bytes from the array's address are still allocated."""
        return True

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        """Makes row-major arrays on the device of `like`, without keeping `like` alive."""
        space = _namespace(like)
        element = getattr(space, param.dtype.name)
        return functools.partial(
            space.empty, shape, dtype=element, device=getattr(like, "device", None)
        )

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]:
        """A new array on a GPU, and its address. Only a framework with streams needs it."""
        raise NotImplementedError

    def vector(self, like: Any, numbers: Sequence[int]) -> Any:
        """An int32 array on the device of another."""
        space = _namespace(like)
        return space.asarray(numbers, dtype=space.int32, device=getattr(like, "device", None))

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
        dtype = numpy_dtype(array.dtype)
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

    def type_name(self, array: Any, geometry: Geometry) -> str:
        return str(array.dtype).removeprefix("torch.")

    def spelling(self, dtype: str) -> str:
        return "int8" if dtype == "int4_x2" else dtype

    def has_gpus(self) -> bool:
        return sys.modules["torch"].version.cuda is not None

    def holds(self, array: Any, reach_bytes: int) -> bool:
        try:
            offset_bytes = array.storage_offset() * array.itemsize
            return bool(len(array.untyped_storage()) >= offset_bytes + reach_bytes)
        except RuntimeError:
            return False

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        torch = sys.modules["torch"]
        element = getattr(torch, self.spelling(param.stored_type))
        return functools.partial(torch.empty, shape, dtype=element, device=like.device)

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]:
        torch = sys.modules["torch"]
        element = getattr(torch, self.spelling(dtype))
        array = torch.empty(shape, dtype=element, device=torch.device("cuda", device))
        return array, array.data_ptr()

    def vector(self, like: Any, numbers: Sequence[int]) -> Any:
        return like.new_tensor(numbers, dtype=sys.modules["torch"].int32)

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

    def allocator(self, like: Any, shape: Shape, param: TensorParam) -> Allocator:
        ordinal = like.device.id
        return lambda: self.empty(shape, param.dtype.name, ordinal)[0]

    def empty(self, shape: Shape, dtype: str, device: int) -> tuple[Any, int]:
        with sys.modules["cupy"].cuda.Device(device):
            array = sys.modules["cupy"].empty(shape, numpy_dtype(dtype))
        return array, array.data.ptr

    def vector(self, like: Any, numbers: Sequence[int]) -> Any:
        with sys.modules["cupy"].cuda.Device(like.device.id):
            return sys.modules["cupy"].asarray(np.array(numbers, np.int32))


class _Jax(Framework):
    """An array that is being traced will be row-major, and on the default device."""

    def device(self, array: Any) -> int | None:
        if not is_jax_tracer(array):
            return super().device(array)
        gpu = sys.modules["jax"].default_backend() == "gpu" and machine.default_device()
        return gpu.ordinal if gpu else None

    def view(self, array: Any, stream: int) -> View:
        if not is_jax_tracer(array):
            return dataclasses.replace(dlpack.view(array, stream), writable=False)
        geometry = Geometry(array.dtype, array.shape, row_major(array.shape))
        return View(spare_address(), geometry, self.device(array), writable=False)


def is_jax_tracer(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer)


@functools.cache
def numpy_dtype(dtype: Any) -> DType:
    """Of a name, or of PyTorch's type. A pair of 4-bit elements is a byte."""
    name = str(dtype).removeprefix("torch.")
    return np.dtype("uint8" if name.endswith("_x2") else name)


def _namespace(like: Any) -> Any:
    if not hasattr(like, "__array_namespace__"):
        raise TypeError(f"{type(like).__name__} offers no way to make new arrays")
    return like.__array_namespace__()


def _geometry(array: Any) -> Geometry:
    size = array.dtype.itemsize
    if not size or any(step % size for step in array.strides):
        raise TypeError(f"its strides of {array.strides} bytes are not whole elements")
    return Geometry(array.dtype, array.shape, tuple(step // size for step in array.strides))


NUMPY, TORCH, _JAX, _OTHER = _NumPy(), _Torch(), _Jax(), Framework()
_BY_PACKAGE = {"torch": TORCH, "cupy": _CuPy(), "jax": _JAX, "jaxlib": _JAX}


def framework_of(array: object) -> Framework:
    return framework_of_type(cast(Hashable, type(array)))


@functools.lru_cache
def framework_of_type(kind: Any) -> Framework:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(f"it must be an array, and is of type {kind.__name__}")
    if isinstance(own := getattr(kind, "framework", None), Framework):
        return own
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
        return TORCH.stream_reader()(device)
    return _BY_PACKAGE["cupy"].stream_reader()(device) if "cupy" in sys.modules else 0
