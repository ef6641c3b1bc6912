"""Facts about the card, in the forms in which TileLang's programs ask for them.

With no GPU they are those of the card that the simulator stands for.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

from tilewright.compat.lacking import lacking
from tilewright.errors import CompileError
from tilewright.language.dtypes import DType
from tilewright.runtime import driver, machine
from tilewright_ir.targets import MAX_BLOCK_THREADS, REGISTERS_PER_SM, WARP_THREADS

_UNITS = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}


def _gpu(device: Any) -> driver.Device | None:
    """`device` is a number, a `torch.device`, or None for the current one."""
    ordinal = device if isinstance(device, int | None) else device.index
    current = machine.default_device()
    return current if current is None or ordinal is None else driver.device(ordinal)


class Target:
    """As much of TVM's as programs read. It can be passed wherever a target is taken."""

    kind = SimpleNamespace(name="cuda")

    def __init__(self, target: Any = "auto", device: Any = None) -> None:
        self.machine = machine.choose(machine.target_named(target), _gpu(device))
        self.attrs: Mapping[str, Any] = {
            "arch": self.machine.architecture,
            "max_num_threads": MAX_BLOCK_THREADS,
            "thread_warp_size": WARP_THREADS,
        }

    def __repr__(self) -> str:
        return f"cuda -arch={self.machine.architecture}"


def determine_target(target: Any = "auto", return_object: bool = False) -> Target | str:
    found = Target(target)
    return found if return_object else "cuda" if target == "auto" else target


def get_target_compute_version(target: Any = None) -> str:
    return "{}.{}".format(*Target(target).machine.capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")
    return int(major), int(minor)


def get_target_arch(compute_version: str | tuple[int, int]) -> str:
    if isinstance(compute_version, str):
        compute_version = parse_compute_version(compute_version)
    major, minor = compute_version
    return f"{major}{minor}{'a' * (major >= 9)}"


def have_fp8(compute_version: str) -> bool:
    return parse_compute_version(compute_version) >= (8, 9)


def have_tma(target: Any) -> bool:
    """Whether the code that Tilewright makes for it may use TMA."""
    return Target(target).machine.card.has_tma


def target_is_hopper(target: Any) -> bool:
    return Target(target).machine.card.has_wgmma


def target_is_cuda(target: Any) -> bool:
    return Target(target).kind.name == "cuda"


def target_is_hip(target: Any) -> bool:
    return not target_is_cuda(target)


is_hopper, target_is_gfx950 = target_is_hopper, target_is_hip


def get_num_sms(device_id: Any = None) -> int:
    return Target(device=device_id).machine.sm_count


def get_device_name(device_id: Any = None) -> str:
    gpu = _gpu(device_id)
    return Target().machine.simulated_name if gpu is None else gpu.name


def get_max_dynamic_shared_memory(device: Any = None) -> int:
    return Target(device=device).machine.card.shared_bytes


def get_max_dynamic_shared_size_bytes(device_id: Any = None, format: str = "bytes") -> int:
    return get_max_dynamic_shared_memory(device_id) // _UNITS[format]


def get_registers_per_block(device_id: Any = None) -> int:
    return REGISTERS_PER_SM


def get_current_device() -> int | str:
    """What PyTorch takes as `device=`."""
    gpu = _gpu(None)
    return "cpu" if gpu is None else gpu.ordinal


def device_synchronize(device: Any = None) -> None:
    if (gpu := _gpu(device)) is not None:
        with gpu.current():
            driver.call("cuCtxSynchronize")


def determine_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> DType:
    """In TileLang it depends on the GPU's maker."""
    return DType(f"float8_{fp8_format}")


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: Any = None) -> Any:
    return determine_fp8_type(fp8_format).as_torch()


class CUDA:
    """A card, as the carver's templates take it."""

    platform, warp_size, reg_cap = "CUDA", WARP_THREADS, REGISTERS_PER_SM

    def __init__(self, target: Any = "cuda") -> None:
        self.target = Target(target)
        found = self.target.machine
        self.smem_cap, self.compute_max_core = found.card.shared_bytes, found.sm_count
        self.sm_version = found.capability[0] * 10 + found.capability[1]


get_arch = auto_infer_current_arch = CUDA


def CDNA(target: Any) -> NoReturn:
    """Programs import it beside `CUDA`, and call it only on AMD's cards."""
    raise CompileError(lacking("rocm"))
