"""Times the simulator and its checker, and how they scale. It needs Triton, and no GPU."""

import os
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.sim import Report, program

sys.path[:0] = [str(Path(__file__).parents[1] / folder) for folder in ("test", "examples")]

from quickstart import linear_relu  # noqa: E402
from sim import kernels, triton_kernels  # noqa: E402

_ROUNDS = 3
_MAX_GROWTH = 12
_MAX_BYTES = 1 << 30
# Every block comes after all that held the lock before it.
_LOCK = """@!first bra end;
again: atom.acquire.gpu.global.cas.b32 r0, [arg0], 0, 1; setp.ne.u32 p0, r0, 0; @p0 bra again;
ld.global.u32 r1, [arg0 + 4]; add.u32 r1, r1, 1; st.global.u32 [arg0 + 4], r1;
st.release.gpu.global.b32 [arg0], 0; end:"""

Run = Callable[[], Report]


def ours(m: int, n: int, k: int) -> Run:
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((m, k), (k, n)))
    run = partial(tw.check, linear_relu(m, n, k), a, b, np.zeros(n, np.float32))
    run()  # Compiles it.
    return run


def locked(blocks: int) -> Run:
    return partial(kernels.run, _LOCK, np.zeros(2, np.uint32), grid=blocks, block=32)


def seconds(run: Run, clock: Callable[[], float] = time.process_time) -> float:
    """The least time of a few runs, each of which parses the PTX anew."""
    times = []
    for _ in range(_ROUNDS):
        program.load.cache_clear()
        program.module.cache_clear()
        start = clock()
        report = run()
        times.append(clock() - start)
        if not report.ok:
            sys.exit(str(report))
    return min(times)


def on_one_core() -> bool:
    """Prints processor times, and says whether all are within their limits."""
    gemm, mma_sync = seconds(ours(256, 256, 512)), triton_kernels.mma_sync_gemm
    small, lock = seconds(mma_sync(128, 128, 128)[0].run), seconds(locked(300))
    rows = [
        ("GEMM 256x256x512 with TMA and wgmma", gemm, 3.0),
        ("  ten times the K", seconds(ours(256, 256, 5120)), _MAX_GROWTH * gemm),
        ("  ten times the grid", seconds(ours(2560, 256, 512)), _MAX_GROWTH * gemm),
        ("Triton's attention, length 256", seconds(triton_kernels.attention_of(256)[0].run), 10.0),
        ("Triton's GEMM 128x128x128 with mma.sync", small, 10.0),
        ("  ten times the K", seconds(mma_sync(128, 128, 1280)[0].run), _MAX_GROWTH * small),
        ("  ten times the grid", seconds(mma_sync(1280, 128, 128)[0].run), _MAX_GROWTH * small),
        ("A lock that 300 blocks take", lock, 10.0),
        ("  ten times the grid", seconds(locked(3000)), _MAX_GROWTH * lock),
    ]
    for name, taken, allowed in rows:
        print(f"{name:42}{taken:6.3f} s  (at most {allowed:.2f})")
    return all(taken <= allowed for _, taken, allowed in rows)


def main() -> int:
    os.environ.update(TILEWRIGHT_BACKEND="sim", TILEWRIGHT_TARGET="sm_90a")
    cores, long = os.sched_getaffinity(0), ours(4096, 512, 1024)
    shared = seconds(long, time.perf_counter)
    # From here on no launch has workers, whose time this process would not count.
    os.sched_setaffinity(0, {min(cores)})
    is_quick, alone = on_one_core(), seconds(long, time.perf_counter)
    print(f"GEMM 4096x512x1024, elapsed: {alone:.2f} s on 1 core, {shared:.2f} s on {len(cores)}")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"peak memory, with both compilers loaded: {peak_bytes >> 20} MiB")
    return int(peak_bytes > _MAX_BYTES or not is_quick)


if __name__ == "__main__":
    sys.exit(main())
