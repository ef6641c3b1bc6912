"""Exports a product and paged decoding, and calls them where Tilewright cannot be imported."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIDE, MOST_ROWS = 4096, 8192
HEADS, KV_HEADS, SIZE, PAGE_SIZE = 32, 8, 128, 16
MOST_SEQUENCES, MOST_PAGES = 64, 256


def export(folder: Path) -> None:
    import tilewright as tw
    import tilewright.language as T

    tw.disable_cache()
    rows, batch, pages, width = T.dynamic("M, batch, pages, width")
    factors = T.Tensor((rows, SIDE), "bfloat16"), T.Tensor((SIDE, SIDE), "bfloat16")
    q = T.Tensor((batch, HEADS, SIZE), "bfloat16")
    cache = T.Tensor((pages, PAGE_SIZE, KV_HEADS, SIZE), "bfloat16")
    indices = T.Tensor((batch, width), "int32"), T.Tensor((batch,), "int32")
    tables = {"batch": range(1, MOST_SEQUENCES + 1), "width": range(1, MOST_PAGES + 1)}
    for operator, args, keywords in (
        (tw.ops.matmul, factors, {"transpose_b": True, "ranges": {"M": range(1, MOST_ROWS + 1)}}),
        (tw.ops.paged_attention, (q, cache, cache, *indices), {"ranges": tables}),
    ):
        path, start = folder / f"{operator.__name__}.so", time.perf_counter()
        print(tw.export(path, operator, *args, **keywords))
        seconds, cores = time.perf_counter() - start, len(os.sched_getaffinity(0))
        print(f"  {path.stat().st_size / 2**20:.1f} MiB in {seconds:.1f} s on {cores} cores")


def use(folder: Path) -> None:
    ours = "tilewright", "tilewright_ir", "tilewright_passes", "mlir"
    sys.modules.update(dict.fromkeys(ours))
    import torch
    import tvm_ffi

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    def error(got: torch.Tensor, expected: torch.Tensor) -> float:
        return ((got - expected).norm() / expected.norm()).item()

    start = time.perf_counter()
    matmul = tvm_ffi.load_module(folder / "matmul.so").main
    print(f"{torch.cuda.get_device_name()}; loaded in {1e3 * (time.perf_counter() - start):.0f} ms")
    a, weight = normal(MOST_ROWS, SIDE), normal(SIDE, SIDE)
    expected = a.float() @ weight.float().T
    worst = max(error(matmul(a[:m], weight), expected[:m]) for m in range(1, MOST_ROWS + 1))
    assert worst < 3e-3, worst
    x, times = a[:1], []
    for _ in range(25):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            matmul(x, weight)
        times.append((time.perf_counter() - start) / 200)
    print(f"matmul: within {worst:.1e} at every M; {1e6 * statistics.median(times):.1f} µs a call")

    decode, worst = tvm_ffi.load_module(folder / "paged_attention.so").main, 0.0
    k, v = (normal(3000, PAGE_SIZE, KV_HEADS, SIZE) for _ in range(2))
    for batch in range(1, MOST_SEQUENCES + 1):
        for width in (1, 2, 7, 33, MOST_PAGES):
            q = normal(batch, HEADS, SIZE)
            table = torch.randint(len(k), (batch, width), device="cuda", dtype=torch.int32)
            lengths = torch.randint(width * PAGE_SIZE, (batch,), device="cuda").int() + 1
            keys, values = (x[table].flatten(1, 2).transpose(1, 2).float() for x in (k, v))
            scores = q.float().unflatten(1, (KV_HEADS, -1)) @ keys.mT * SIZE**-0.5
            is_beyond = torch.arange(width * PAGE_SIZE, device="cuda") >= lengths[:, None]
            weights = scores.masked_fill(is_beyond[:, None, None], -torch.inf).softmax(-1)
            expected = (weights @ values).flatten(1, 2)
            worst = max(worst, error(decode(q, k, v, table, lengths), expected))
    assert worst < 5e-3, worst
    print(f"paged_attention: within {worst:.1e} at every batch size")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        use(Path(sys.argv[1]))
    else:
        with tempfile.TemporaryDirectory() as name:
            export(Path(name))
            sys.exit(subprocess.run([sys.executable, __file__, name]).returncode)
