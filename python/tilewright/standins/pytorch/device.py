"""Answers for `torch.cuda`: the card's properties, streams, events and random numbers."""

from __future__ import annotations

import contextlib
import math
import uuid
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from tilewright import sim
from tilewright.errors import Error
from tilewright.standins.card import card
from tilewright.standins.pytorch.callers import is_program, replace_for_program
from tilewright.standins.pytorch.placement import GPU

_NO_EFFECT = (
    "empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated "
    "reset_peak_memory_stats set_device set_device_index set_per_process_memory_fraction "
    "set_stream set_sync_debug_mode _lazy_init _sleep"
)
_ZERO = (
    "current_device current_device_index max_memory_allocated max_memory_reserved "
    "memory_allocated memory_reserved"
)
_CUDA_VERSION = "13.0"
"""For a build of PyTorch that has none."""


class _Marker(contextlib.nullcontext[None]):
    """A stream, an event or a choice of device. All work is done when its call returns."""

    cuda_stream = cuda_event = stream_id = device_index = priority = 0
    device = GPU

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def synchronize(self) -> None:
        sim.synchronize()

    def record(self, *args: Any, **options: Any) -> None:
        pass

    wait = wait_event = wait_stream = record

    def record_event(self, event: _Marker | None = None) -> _Marker:
        return event or _Marker()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Any) -> float:
        return math.nan


class _Graph:
    def __init__(self, *args: Any, **options: Any) -> None:
        raise Error("tilewright check has no CUDA graphs: leave out the tests that capture one")


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    """The host's. Kernels that draw random numbers take a seed and an offset from it."""

    _offset = 0

    def __new__(cls, device: Any = None) -> Any:
        return super().__new__(cls)

    def __init__(self, device: Any = None) -> None:
        pass

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> None:
        self._offset = offset


class _DefaultGenerator(_Generator):
    def initial_seed(self) -> int:
        return torch.initial_seed()


class _Version(ModuleType):
    @property
    def cuda(self) -> str | None:
        return vars(self)["cuda"] or (_CUDA_VERSION if is_program() else None)


def install() -> None:
    gpu = card()
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        uuid=uuid.UUID(int=0),
        gcnArchName=gpu.name,
        is_integrated=0,
        is_multi_gpu_board=0,
        total_memory=gpu.memory_bytes,
        multi_processor_count=gpu.sm_count,
        L2_cache_size=gpu.l2_bytes,
        warp_size=gpu.warp_threads,
        regs_per_multiprocessor=gpu.sm_registers,
        max_threads_per_block=gpu.block_threads,
        max_threads_per_multi_processor=gpu.sm_threads,
        shared_memory_per_block=gpu.default_shared_bytes,
        shared_memory_per_block_optin=gpu.block_shared_bytes,
        shared_memory_per_multiprocessor=gpu.sm_shared_bytes,
        clock_rate=gpu.clock_khz,
        memory_clock_rate=gpu.memory_clock_khz,
        memory_bus_width=gpu.memory_bus_bits,
    )
    answers = {
        **dict.fromkeys(_NO_EFFECT.split()),
        **dict.fromkeys(_ZERO.split(), 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), _Marker()),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        "is_tf32_supported": True,
        "is_current_stream_capturing": False,
        "current_accelerator": torch.device("cuda"),
        "device_count": 1,
        "get_arch_list": ["sm_{}{}".format(*gpu.capability)],
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "get_device_properties": properties,
        "mem_get_info": (gpu.memory_bytes, gpu.memory_bytes),
    }
    for module in (torch.cuda, torch.accelerator):
        for name in answers.keys() & vars(module):
            replace_for_program(module, name, lambda *_, answer=answers[name], **__: answer)
        replace_for_program(module, "synchronize", lambda *_, **__: sim.synchronize())
    # Random tensors on the GPU come from the host's generator.
    host = torch.default_generator
    for name, stand_in in {
        "manual_seed": host.manual_seed,
        "manual_seed_all": host.manual_seed,
        "initial_seed": host.initial_seed,
        "get_rng_state": lambda device=None: host.get_state(),
        "get_rng_state_all": lambda: [host.get_state()],
        "set_rng_state": lambda new_state, device=None: host.set_state(new_state),
        "set_rng_state_all": lambda new_states: host.set_state(new_states[0]),
    }.items():
        replace_for_program(torch.cuda, name, stand_in)
    fork_rng = torch.random.fork_rng
    replace_for_program(
        torch.random,
        "fork_rng",
        lambda devices=None, enabled=True, *_, **__: fork_rng([], enabled),
    )
    replace_for_program(torch, "get_device_module", _device_module(torch.get_device_module))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(torch.cuda.nvtx, name, lambda *_, **__: 0)
    torch.Generator, torch.cuda.default_generators = _Generator, (_DefaultGenerator(),)
    torch.cuda.device = torch.cuda.device_of = torch.accelerator.device_index = _Marker
    torch.cuda.Event = torch.cuda.Stream = torch.cuda.ExternalStream = _Marker
    torch.cuda.CUDAGraph = _Graph
    torch._C._cuda_getCurrentRawStream = lambda device: _Marker.cuda_stream
    torch.version.__class__ = _Version


def _device_module(real: Any) -> Any:
    return lambda device=None: torch.cuda if device is None else real(device)
