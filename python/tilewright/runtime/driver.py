"""The CUDA driver: checked calls, devices and their primary contexts."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.errors import LaunchError


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, which is too slow to import where there is no GPU to use it on."""
    from cuda.bindings import driver

    return driver


def call(name: str, *args: object) -> Any:
    """Calls a function of the driver and gives its result, if it has one."""
    status, *results = getattr(api(), name)(*args)
    if status:
        raise failure(name, status)
    return results[0] if results else None


def failure(name: str, status: Any) -> LaunchError:
    _, text = api().cuGetErrorString(status)
    return LaunchError(f"{name} failed with {status.name}: {(text or b'').decode()}")


@functools.cache
def absence() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        ctypes.CDLL("libcuda.so.1")
        call("cuInit", 0)
    except OSError:
        return "there is no NVIDIA driver"
    except LaunchError as error:
        return str(error)
    return None


@dataclass(frozen=True)
class Device:
    """A GPU. Asking about one makes no context on it; only `current` does."""

    ordinal: int
    name: str
    capability: tuple[int, int]
    sm_count: int
    shared_bytes: int
    """The most that one block can have."""

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name}, {self.architecture})"

    @property
    def architecture(self) -> str:
        return f"sm_{self.capability[0]}{self.capability[1]}"

    @functools.cached_property
    def context(self) -> int:
        """The primary context, which PyTorch, CuPy and JAX use too."""
        return int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", self.ordinal)))

    @contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent")


@functools.cache
def devices() -> tuple[Device, ...]:
    return () if absence() else tuple(map(_describe, range(call("cuDeviceGetCount"))))


def device(ordinal: int) -> Device:
    if ordinal >= len(devices()):
        raise LaunchError(f"GPU {ordinal} cannot be used: {absence() or 'the driver has no such'}")
    return devices()[ordinal]


def default_device() -> Device | None:
    """The GPU that this thread last selected, else the first, if there is one."""
    if not devices():
        return None
    return device(int(call("cuCtxGetDevice")) if int(call("cuCtxGetCurrent")) else 0)


def attribute(ordinal: int, name: str) -> int:
    """`name` is what follows `CU_DEVICE_ATTRIBUTE_`."""
    key = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", key, call("cuDeviceGet", ordinal)))


def _describe(ordinal: int) -> Device:
    handle, own = call("cuDeviceGet", ordinal), functools.partial(attribute, ordinal)
    return Device(
        ordinal,
        call("cuDeviceGetName", 256, handle).partition(b"\0")[0].decode(),
        (own("COMPUTE_CAPABILITY_MAJOR"), own("COMPUTE_CAPABILITY_MINOR")),
        own("MULTIPROCESSOR_COUNT"),
        own("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    )
