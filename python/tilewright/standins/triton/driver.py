"""What Triton asks of a driver: a target, the card's properties, loading and tensor maps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.nvidia import driver as nvidia
from triton.backends.nvidia.compiler import CUDABackend

from tilewright.sim.tma import driver as tma
from tilewright.standins.card import card
from tilewright.standins.triton.launcher import Launcher
from tilewright_ir import targets


def install() -> None:
    # The binary is the PTX itself: `ptxas` takes much of the time, and nothing here runs its work.
    CUDABackend.make_cubin = lambda backend, ptx, *_: ptx.encode()
    # So these kernels need entries of their own in Triton's cache.
    CUDABackend.hash = lambda backend, real=CUDABackend.hash: f"{real(backend)}-tilewright"
    libtriton.nvidia.cublas.CublasLt = Blas
    nvidia.CudaDriver.is_active = staticmethod(lambda: True)
    nvidia.CudaDriver.__new__ = lambda cls: object.__new__(Driver)
    triton.runtime.driver._default = triton.runtime.driver._active = Driver()


class Driver(nvidia.CudaDriver):
    def __init__(self) -> None:
        self.utils, self.launcher_cls = Utils(), Launcher

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        pass

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return card().capability


class Utils:
    def load_binary(
        self, name: str, binary: bytes, shared_bytes: int, device: int
    ) -> tuple[str, str, int, int, int]:
        """The module, the function, its registers, its spills and the most threads it may have.

        Only `ptxas` knows the registers. This is what a block of the most threads may have.
        """
        ptx, threads = binary.decode(), targets.MAX_BLOCK_THREADS
        return name, ptx, targets.REGISTERS_PER_SM // threads, 0, threads

    def unload_module(self, module: str) -> None:
        pass

    def set_printf_fifo_size(self, size_bytes: int) -> None:
        pass

    def get_device_properties(self, device: int) -> dict[str, int]:
        gpu = card()
        return {
            "max_shared_mem": gpu.block_shared_bytes,
            "max_num_regs": gpu.sm_registers,
            "multiprocessor_count": gpu.sm_count,
            "warpSize": gpu.warp_threads,
            "sm_clock_rate": gpu.clock_khz,
            "mem_clock_rate": gpu.memory_clock_khz,
            "mem_bus_width": gpu.memory_bus_bits,
        }

    def cuOccupancyMaxActiveClusters(self, function: str, shared_bytes: int, *cluster: int) -> int:
        return card().sm_count // math.prod(cluster)

    def fill_tma_descriptor_tiled(
        self,
        address: int,
        swizzle: int,
        item_bytes: int,
        data_type: int,
        box: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
        fill: int,
    ) -> bytes:
        tensor = data_type, address, *_innermost_first(shape, strides, item_bytes)
        return tma.encode_tiled(*tensor, box[::-1], [1] * len(box), swizzle=swizzle, fill=fill)

    fill_tma_descriptor = fill_tma_descriptor_tiled  # Its name in Triton 3.6.

    def fill_tma_descriptor_im2col(
        self,
        address: int,
        swizzle: int,
        item_bytes: int,
        data_type: int,
        box: Sequence[int],
        shape: Sequence[int],
        strides: Sequence[int],
        fill: int,
        lower: Sequence[int],
        upper: Sequence[int],
        steps: Sequence[int],
    ) -> bytes:
        dims, strides_bytes = _innermost_first(shape, strides, item_bytes)
        window = lower[::-1], upper[::-1], box[1], box[0], steps[::-1]
        return tma.encode_im2col(
            data_type, address, dims, strides_bytes, *window, swizzle=swizzle, fill=fill
        )


class Blas:
    """Triton's binding of cuBLAS, which gives its tests their expected results."""

    def __init__(self, workspace: Any) -> None:
        pass

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        out.copy_(a.float() @ b.float().T)

    def gemm(self, a: Any, b: Any, c: Any, out: Any, alpha: float, beta: float) -> None:
        out.copy_(c.float().addmm(a.float(), b.float().T, alpha=alpha, beta=beta))


def _innermost_first(
    shape: Sequence[int], strides: Sequence[int], item_bytes: int
) -> tuple[Sequence[int], Sequence[int]]:
    return shape[::-1], [stride * item_bytes for stride in strides[-2::-1]]
