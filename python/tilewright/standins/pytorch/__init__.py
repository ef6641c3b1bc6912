"""Lets a program that asks PyTorch for a GPU run with none, for `tilewright check`.

Its tensors stay in host memory. The program is told that they are on `cuda:0`, unless it made or
moved them on the host. PyTorch's own code and ours are told the truth.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilewright.runtime import machine
from tilewright_ir import targets

_ON_HOST = "tilewright_on_host"
"""Marks a storage. What is computed from one has no mark, and so counts as on the GPU."""
_NO_EFFECT = (
    "empty_cache init manual_seed manual_seed_all reset_peak_memory_stats set_device "
    "set_per_process_memory_fraction set_stream synchronize"
)
_ZERO = "current_device max_memory_allocated max_memory_reserved memory_allocated memory_reserved"


def install(torch: Any) -> None:
    _Tensors(torch).install()
    _answer_for_a_card(torch)


def _is_program(depth: int = 2) -> bool:
    """Whether the program called the caller."""
    module = sys._getframe(depth).f_globals.get("__name__", "")
    return module.partition(".")[0] not in ("torch", "tilewright")


class _Tensors:
    def __init__(self, torch: Any) -> None:
        self.torch, self.to, self.default_is_gpu = torch, torch.Tensor.to, False

    def names_gpu(self, device: Any) -> bool:
        return type(device) is int or str(device).startswith("cuda")

    def is_on_gpu(self, tensor: Any) -> bool:
        if not tensor.is_cpu or tensor.layout != self.torch.strided:
            return False
        return not getattr(tensor.untyped_storage(), _ON_HOST, False)

    def placed(self, tensor: Any, on_gpu: bool) -> Any:
        if not on_gpu and self.is_on_gpu(tensor):
            setattr(tensor.untyped_storage(), _ON_HOST, True)
        return tensor

    def factory(self, make: Callable[..., Any], follows_first: bool) -> Callable[..., Any]:
        @functools.wraps(make)
        def wrapper(*args: Any, **options: Any) -> Any:
            device = options.get("device")
            if not _is_program():
                on_gpu = True
            elif device is not None:
                on_gpu = self.names_gpu(device)
            elif follows_first and args and isinstance(args[0], self.torch.Tensor):
                on_gpu = self.is_on_gpu(args[0])
            else:
                on_gpu = self.default_is_gpu
            options.pop("pin_memory", None)
            made = make(*args, **options | ({"device": "cpu"} if self.names_gpu(device) else {}))
            return self.placed(made, on_gpu) if isinstance(made, self.torch.Tensor) else made

        return wrapper

    def moved(self, tensor: Any, *args: Any, **options: Any) -> Any:
        """`Tensor.to`. A move between the host and the GPU copies."""
        first = options.get("device", args[0] if args else None)
        if isinstance(first, self.torch.Tensor):
            return self.moved(tensor, "cuda" if self.is_on_gpu(first) else "cpu", first.dtype)
        on_gpu = was_on_gpu = self.is_on_gpu(tensor)
        if isinstance(first, str | int | self.torch.device) and (
            self.names_gpu(first) or (str(first) == "cpu" and _is_program(3))
        ):
            on_gpu = self.names_gpu(first)
            args = args if options.pop("device", None) is not None else args[1:]
            args = "cpu", *args
            options["copy"] = options.get("copy", False) or on_gpu != was_on_gpu
        return self.placed(self.to(tensor, *args, **options), on_gpu)

    def install(self) -> None:
        from torch.utils._device import _device_constructors

        torch, tensor = self.torch, self.torch.Tensor
        makers = {make.__name__ for make in _device_constructors()}
        for name in makers & set(dir(torch)) | {n for n in dir(torch) if n.endswith("_like")}:
            follows = name.endswith("_like") or name.startswith("as")
            setattr(torch, name, self.factory(getattr(torch, name), follows))
        for name in (
            "new_empty",
            "new_empty_strided",
            "new_full",
            "new_ones",
            "new_tensor",
            "new_zeros",
        ):
            setattr(tensor, name, self.factory(getattr(tensor, name), True))
        from_numpy, real_device, gpu = torch.from_numpy, tensor.device, torch.device("cuda", 0)
        torch.from_numpy = lambda array: self.placed(from_numpy(array), False)
        tensor.to = lambda own, *args, **options: self.moved(own, *args, **options)
        tensor.cuda = lambda own, *args, **options: self.moved(own, "cuda")
        tensor.cpu = lambda own, **options: self.moved(own, "cpu")
        tensor.pin_memory = tensor.record_stream = lambda own, *args: own
        tensor.is_cuda = property(lambda own: _is_program() and self.is_on_gpu(own))
        tensor.device = property(
            lambda own: gpu if _is_program() and self.is_on_gpu(own) else real_device.__get__(own)
        )
        tensor.get_device = lambda own: 0 if _is_program() and self.is_on_gpu(own) else -1
        torch.set_default_device = lambda device: setattr(
            self, "default_is_gpu", self.names_gpu(device)
        )

        class Generator(torch.Generator):  # type: ignore[name-defined]
            def __new__(cls, device: Any = None) -> Any:
                return super().__new__(cls)

            def __init__(self, device: Any = None) -> None:
                pass

        torch.Generator = Generator


class _Marker(contextlib.nullcontext[None]):
    """A stream, an event or a choice of device. All work is done when its call returns."""

    cuda_stream = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()

    def synchronize(self, *args: Any) -> None:
        pass

    record = wait = wait_event = wait_stream = synchronize

    def elapsed_time(self, end: Any) -> float:
        return math.nan


class _DeviceGenerator:
    """Kernels that draw random numbers take their seed and offset from it."""

    def __init__(self, torch: Any) -> None:
        self.initial_seed, self._offset = torch.initial_seed, 0

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset


def _answer_for_a_card(torch: Any) -> None:
    found = machine.choose("auto", None)
    card, (major, minor) = found.card, found.capability
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    properties = SimpleNamespace(
        name=found.simulated_name,
        major=major,
        minor=minor,
        total_memory=memory_bytes,
        multi_processor_count=found.sm_count,
        L2_cache_size=card.typical_l2_bytes,
        warp_size=targets.WARP_THREADS,
        regs_per_multiprocessor=targets.REGISTERS_PER_SM,
        max_threads_per_block=targets.MAX_BLOCK_THREADS,
        max_threads_per_multi_processor=card.sm_threads,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=card.shared_bytes,
        shared_memory_per_multiprocessor=card.shared_bytes + targets.RESERVED_SHARED_BYTES,
    )
    answers = {
        **dict.fromkeys(_NO_EFFECT.split()),
        **dict.fromkeys(_ZERO.split(), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Marker()),
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_capability": found.capability,
        "get_device_name": properties.name,
        "get_device_properties": properties,
        "mem_get_info": (memory_bytes, memory_bytes),
    }
    answers |= {"current_accelerator": torch.device("cuda"), "current_device_index": 0}
    for module in (torch.cuda, torch.accelerator):
        for name in answers.keys() & vars(module):
            setattr(module, name, _answering(getattr(module, name), answers[name]))
    torch.accelerator.device_index = _Marker
    torch.cuda.default_generators = (_DeviceGenerator(torch),)
    torch.cuda.device = torch.cuda.Event = torch.cuda.Stream = _Marker


def _answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @functools.wraps(real)
    def ask(*args: Any, **options: Any) -> Any:
        return answer if _is_program() else real(*args, **options)

    return ask
