"""Host time of one small three-tensor launch, beside Triton's and `torch.add`."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
import tilewright.language as T

SIZE = 64
ROUNDS, CALLS = 25, 200
"""So few calls that the GPU's queue never fills, and only the host is timed."""

Rows = T.Tensor((T.dynamic("rows"), SIZE), "float16")


@T.macro
def add_through_shared_memory(a, b, c):
    a_tile, b_tile, c_tile = (T.alloc_shared((SIZE, SIZE), "float16") for _ in range(3))
    ready = T.alloc_barrier(128)
    T.tma_copy(a[:SIZE, :], a_tile, barrier=ready)
    T.tma_copy(b[:SIZE, :], b_tile, barrier=ready)
    T.barrier_arrive(ready)
    T.barrier_wait(ready, 0)
    for i, j in T.Parallel(SIZE, SIZE):
        c_tile[i, j] = a_tile[i, j] + b_tile[i, j]
    T.copy(c_tile, c[:SIZE, :])


@T.prim_func
def add(a: Rows, b: Rows, c: Rows):
    with T.Kernel(1, threads=128):
        add_through_shared_memory(a, b, c)


@tw.jit
def jit_add(a, b, c):
    rows, columns = T.const("rows, columns")
    a: T.Tensor((rows, columns), "float16")
    b: T.Tensor((rows, columns), "float16")
    c: T.Tensor((rows, columns), "float16")
    with T.Kernel(1, threads=128):
        add_through_shared_memory(a, b, c)


@triton.jit
def triton_add(a, b, c, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(c + at, tl.load(a + at) + tl.load(b + at))


@triton.jit
def triton_tma_add(a, b, c):
    c.store([0, 0], a.load([0, 0]) + b.load([0, 0]))


def microseconds(rivals: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The median over interleaved rounds."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(ROUNDS):
        for name, call in rivals.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / CALLS)
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    a, b, c = (torch.randn(SIZE, SIZE, device="cuda", dtype=torch.float16) for _ in range(3))
    kernel, allocating = tw.compile(add), tw.compile(add, out_idx=-1)
    maps = [TensorDescriptor.from_tensor(tensor, [SIZE, SIZE]) for tensor in (a, b, c)]
    others = iter([torch.empty_like(c) for _ in range(CALLS * ROUNDS + 1)])
    counts = range(1, CALLS * ROUNDS + 2)
    tall = [tensor.repeat(2 * len(counts) // SIZE + 2, 1) for tensor in (a, b, c)]
    shapes = iter([[each[n - 1 :][: SIZE + n] for each in tall] for n in counts])
    rivals = {
        "torch.add(out=)": lambda: torch.add(a, b, out=c),
        "Triton, pointers": lambda: triton_add[(1,)](a, b, c, SIZE * SIZE),
        "Triton, tensor maps": lambda: triton_tma_add[(1,)](*maps),
        "Tilewright": lambda: kernel(a, b, c),
        "Tilewright, tw.jit": lambda: jit_add(a, b, c),
        "Tilewright, a new address": lambda: kernel(a, b, out := next(others)) or out,
        "Tilewright, new shapes too": lambda: kernel(*(args := next(shapes))) or args[2],
        "torch.add, allocating": lambda: torch.add(a, b),
        "Tilewright, allocating": lambda: allocating(a, b),
    }
    for name, call in rivals.items():
        c.zero_()
        result = call()
        assert torch.equal(result[:SIZE] if isinstance(result, torch.Tensor) else c, a + b), name
    (info,) = kernel.variants[0].kernels.values()
    tensor_maps = sum(param.kind == "tensor_map" for param in info.params)
    print(f"{torch.cuda.get_device_name()}; Tilewright's kernel has {tensor_maps} tensor maps")
    times = microseconds(rivals)
    for name, time_us in times.items():
        print(f"{name:<28}{time_us:6.1f} µs{time_us / times['Triton, pointers']:7.2f} of Triton's")


if __name__ == "__main__":
    main()
