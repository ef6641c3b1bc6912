"""What is known of PyTorch's tensors, layers and settings. It is imported only by the author."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# fmt: off
LISTINGS = frozenset((
    "parameters", "named_parameters", "buffers", "named_buffers", "children", "named_children",
    "modules", "named_modules",
))
"""The methods of a layer that give only its `members`, and theirs."""
_LAYOUT_QUERIES = frozenset((
    "__get__", "__len__", "size", "stride", "dim", "ndimension", "numel", "nelement",
    "element_size", "is_contiguous", "is_floating_point", "is_complex", "is_signed", "get_device",
    "device", "result_type", "promote_types",
))
"""What tells no more of a tensor than its `layout`. `__get__` reads any attribute."""
# fmt: on
VIEWS = frozenset(("data", "T", "mT", "H", "mH", "real", "imag"))
"""The attributes of a tensor that make a new one, of which they could be read without end."""
_MAX_COPIED_BYTES = 2**16


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].Tensor)


def is_layer(value: Any) -> bool:
    return "torch" in sys.modules and issubclass(type(value), sys.modules["torch"].nn.Module)


def members(layer: Any) -> list[Any]:
    """The names, and then the values, of its layers, parameters and buffers."""
    space = vars(layer)
    found = {**space["_modules"], **space["_parameters"], **space["_buffers"]}
    return [(*found, *space.get("_keys", ())), *found.values()]


def settings(layer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(layer).items() if not name.startswith("_")}


def layout(tensor: Any) -> tuple[Any, ...]:
    """All but the elements. Assigning to `.data` changes it, and leaves the version as it was."""
    strides = tensor.stride() if tensor.layout is sys.modules["torch"].strided else None
    return tensor.shape, strides, tensor.dtype, tensor.device


def default_dtype(_: object) -> Any:
    return sys.modules["torch"].get_default_dtype()


def memory(tensor: Any) -> Any:
    """The storage, if it is the host's and quick to copy."""
    torch = sys.modules["torch"]
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    with torch._C.DisableTorchFunction():
        if not (is_plain and tensor.is_cpu and torch._C._has_storage(tensor)):
            return None
        storage = tensor.untyped_storage()
        is_real = not torch._is_functional_tensor(tensor) and storage.data_ptr()
    return storage if is_real and storage.nbytes() <= _MAX_COPIED_BYTES else None


def version(tensor: Any) -> int | None:
    """How often a tensor has been written in place, if PyTorch counts."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return None if tensor.is_inference() else int(tensor._version)


@contextmanager
def on_element_use(notify: Callable[[], None]) -> Iterator[None]:
    """Calls `notify` if the block may read or write the elements of any tensor."""
    with _observer()(notify):
        if not sys.modules["torch"]._C._is_torch_function_mode_enabled():
            notify()
        yield


@functools.cache
def _observer() -> Any:
    def init(self: Any, notify: Callable[[], None]) -> None:
        self.notify = notify

    def call(self: Any, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) not in _LAYOUT_QUERIES:
            self.notify()
        return function(*args, **(kwargs or {}))

    base = sys.modules["torch"].overrides.TorchFunctionMode
    return type("Observer", (base,), {"__init__": init, "__torch_function__": call})
