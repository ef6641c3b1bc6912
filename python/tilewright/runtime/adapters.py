"""Tells the native launcher what Python's types are, and how to read and make arrays."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from tilewright.runtime import _launcher, dlpack
from tilewright.runtime.frameworks import TORCH, Framework, framework_of_type
from tilewright.runtime.placeholders import Placeholder
from tilewright.runtime.recording import INTEGERS, REALS
from tilewright.runtime.torch_state import is_followed, is_wrapper_type
from tilewright.runtime.views import Shape
from tilewright.symbolic import SymFloat, SymInt

_OPAQUE, _CONSTANT, _INTEGER, _REAL, _SEQUENCE = range(5)
_MOST_FIELDS = 64


class Readable:
    """A placeholder that the launcher reads as if it were an array. It never gets to a launch."""

    def __init__(self, array: Placeholder) -> None:
        self.array = array


class Adapter:
    """For a framework that has streams."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework
        self.stream = framework.stream_reader()

    def read(self, array: Any) -> tuple[int, ...] | None:
        array = array.array if isinstance(array, Readable) else array
        try:
            view = self._framework.view(array, 0)
        except TypeError:
            return None
        number = dlpack.TYPES.get(self._framework.type_name(array, view.geometry))
        if number is None or view.device is None:
            return None
        return number, view.device, view.address, *view.geometry.shape, *view.geometry.strides

    def make(self, shape: Shape, number: int, device: int) -> tuple[Any, int]:
        return self._framework.empty(shape, dlpack.TYPE_NAMES[number], device)


class TorchAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__(TORCH)
        torch = sys.modules["torch"]
        self._library = ctypes.CDLL(torch._C.__file__)
        self.gpu_type = self._library.aoti_torch_device_type_cuda()
        self.forward_state = vars(torch.autograd.forward_ad)
        sample, key = self._sample(torch.float32), torch._C.DispatchKey.ADInplaceOrView
        keys = torch._C._dispatch_keys(sample).raw_repr()
        fields = (ctypes.c_uint64 * _MOST_FIELDS).from_address(sample._cdata)
        self.keys_offset = 8 * next(at for at in range(_MOST_FIELDS) if fields[at] == keys)
        """Where a `TensorImpl` has its dispatch keys, which no exported function gives."""
        self.version_keys = torch._C.DispatchKeySet(key).raw_repr()
        self.current_device, self.empty_strided = self.allocation()
        self.dtypes = {
            number: getattr(torch, element)
            for name, number in dlpack.TYPES.items()
            if hasattr(torch, element := TORCH.spelling(name))
        }
        self.types = {
            self._number_of(dtype): dlpack.TYPES[str(dtype).removeprefix("torch.")]
            for dtype in self.dtypes.values()
        }

    def allocation(self) -> tuple[Any, Any]:
        """A quick way to allocate, which uses the current GPU, after a function that names that."""
        native = sys.modules["torch"]._C
        return native._cuda_getDevice, native._dynamo.guards._empty_strided_cuda

    def symbol(self, name: str) -> int | None:
        """For a thread-local variable, the address of this thread's."""
        return ctypes.cast(self._library[name], ctypes.c_void_p).value

    def is_plain_state(self, is_operator: bool) -> bool:
        is_casting = is_operator and sys.modules["torch"]._C._is_any_autocast_enabled()
        return not (is_followed() or is_casting)

    def _sample(self, dtype: Any) -> Any:
        return sys.modules["torch"]._C._dynamo.guards._empty_strided_cpu((), (), dtype)

    def _number_of(self, dtype: Any) -> int:
        sample = self._sample(dtype)
        tensor, number = ctypes.c_void_p(sample._cdata), ctypes.c_int32()
        self._library.aoti_torch_get_dtype(ctypes.byref(tensor), ctypes.byref(number))
        return number.value


@functools.cache
def _adapted(framework: Framework) -> _launcher.Framework:
    if framework is TORCH:
        return _launcher.Torch(TorchAdapter())
    return _launcher.Framework(Adapter(framework))


def _kind_of(kind: Any) -> int | _launcher.Framework:
    if kind is Readable:
        return _adapted(Placeholder.framework)
    if kind in INTEGERS or kind in REALS:
        return _INTEGER if kind in INTEGERS else _REAL
    if issubclass(kind, tuple):
        return _SEQUENCE
    if not hasattr(kind, "__dlpack__"):
        return _OPAQUE if kind in (SymInt, SymFloat) else _CONSTANT
    framework = framework_of_type(kind)
    is_plain = framework is not TORCH or (TORCH.has_gpus() and not is_wrapper_type(kind))
    return _adapted(framework) if framework.has_streams and is_plain else _OPAQUE


def reset() -> None:
    """Forgets what the launcher was told of types and frameworks."""
    _adapted.cache_clear()
    _launcher.classify_by(_kind_of)


reset()
