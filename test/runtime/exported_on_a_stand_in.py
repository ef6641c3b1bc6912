"""Calls exported libraries through tvm-ffi, on a GPU if there is one and else on the fake driver.

A library opens `libcuda.so.1` itself, so this runs in a process of its own, which loads one that
forwards to the fake. `test_export.py` starts it with a folder, and the name of a function here.
"""

import contextlib
import ctypes
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (It teaches NumPy the names of bfloat16 and the fp8 types.)
import numpy as np
import pytest
import tvm_ffi
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import dlpack, driver

FORWARDER = """
int (*resolve)(const char *, void **, int, unsigned long, void *);
int cuGetProcAddress_v2(const char *a, void **b, int c, unsigned long d, void *e) {
  return resolve(a, b, c, d, e);
}
"""
STORED = Path(__file__).with_name("exports")
rng = np.random.default_rng(0)


def ints(*shape, dtype="f4"):
    return rng.integers(-3, 4, shape).astype(dtype)


class OnFakeGpu:
    def __init__(self, host, device=0):
        self.host, self.device = host, device

    def __getitem__(self, index):
        return OnFakeGpu(self.host[index], self.device)

    def __dlpack__(self, **_):
        capsule = self.host.__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._pointer_of(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = 2, self.device
        return capsule

    def __dlpack_device__(self):
        return 2, self.device

    def get(self):
        return self.host


def refused(message, function, *args):
    with pytest.raises((ValueError, RuntimeError), match=message):
        function(*args)


def kernels(folder, moved, fake):
    n = T.dynamic("n")

    @T.prim_func
    def axpy(
        a: T.float32, by: T.int8, x: T.Tensor((n, 8), "float32"), y: T.Tensor((n, 8), "float32")
    ):
        with T.Kernel(n, threads=32) as row:
            for i in T.Parallel(8):
                y[row, i] += a * x[row, i] + by

    summary = tw.compile(axpy).export(folder / "axpy.so", targets=["sm_90a", "sm_80"])
    library = tvm_ffi.load_module(folder / "axpy.so")
    assert library.describe() == summary
    assert (
        summary
        == "axpy(a: float, by: int, x: float32[n, 8], y: float32[n, 8]), on sm_90a and sm_80"
    )
    for rows, scale in ((1, 2.0), (5, -3), (0, 1.0)):
        x, y = ints(rows, 8), ints(rows, 8)
        out = moved(y)
        assert library(scale, 4, moved(x), out) is None
        assert_array_equal(out.get(), y + scale * x + 4)
    library(2.0, 0, out := moved(x := ints(3, 8)), out)
    assert_array_equal(out.get(), 3 * x)

    x = moved(ints(4, 8))
    for message, args in [
        (r"axpy takes 4 arguments \(a, by, x, y\), and was given 2", (1.0, 1)),
        ("`a`: it must be a number", ("one", 1, x, x)),
        ("`by`: it must be an integer", (1.0, 1.5, x, x)),
        ("(?s)`by` must fit int8.*`by` is 300", (1.0, 300, x, x)),
        ("`x`: it must be a tensor", (1.0, 1, None, x)),
        ("`y`: it is not on a GPU", (1.0, 1, x, ints(4, 8))),
        (
            "`y`: its elements are int32, and must be float32",
            (1.0, 1, x, moved(ints(4, 8, dtype="i4"))),
        ),
        (r"`y`: its shape is \(8,\), and its rank must be 2", (1.0, 1, x, x[0])),
        (r"(?s)`y` must have the shape \(n, 8\).*`y` has the shape \(2, 8\)", (1.0, 1, x, x[:2])),
        ("`x` must be contiguous", (1.0, 1, x[::2], x[:2])),
    ]:
        refused(message, library, *args)
    if fake:
        library(1.0, 0, OnFakeGpu(x.host, 1), out := OnFakeGpu(moved(0 * x.host).host, 1))
        assert_array_equal(out.get(), x.host)
        refused("`y`: it is on GPU 1, and `x` on GPU 0", library, 1.0, 0, x, out)
    tw.export(folder / "other.so", axpy, targets="sm_103a")
    other = tvm_ffi.load_module(folder / "other.so")
    refused(r"cannot run on GPU 0 \(.*\): it was exported for sm_103a", other, 1.0, 0, x, x)


def operators(folder, moved, fake):
    m, weight = T.dynamic("M"), ints(64, 2048, dtype="f2")
    rows, options = T.Tensor((m, 2048), "float16"), {"transpose_b": True, "out_dtype": "float32"}
    tw.export(
        folder / "matmul.so", tw.ops.matmul, rows, weight, ranges={"M": range(1, 9)}, **options
    )
    matmul, b = tvm_ffi.load_module(folder / "matmul.so"), moved(weight)
    for count in (1, 2, 7):
        matmul(a := moved(ints(count, 2048, dtype="f2")), b, out := moved(ints(count, 64)))
        assert_array_equal(out.get(), a.get().astype("f4") @ weight.T)
    for message, args in [
        ("M, from dimension 0 of `a`, must be 1 to 8", (moved(ints(9, 2048, dtype="f2")), b, out)),
        ("dimension 0 of `b` must be 64", (a, b[:32], out)),
        (r"`output 0`: its shape is \(3, 64\), and must be \(7, 64\)", (a, b, out[:3])),
        ("`output 0`: it must be contiguous", (a, b, moved(ints(14, 64))[::2])),
        (
            "(?s)multiples of 16 bytes.*`a`.* lies 2 past",
            (moved(ints(7, 2056, dtype="f2"))[:, 1:2049], b, out),
        ),
        (r"pass its outputs too, of which the first is float32 of the shape \(7, 64\)", (a, b)),
    ]:
        refused(message, matmul, *args)

    batch, pages, width = T.dynamic("batch, pages, width")
    cache = T.Tensor((pages, 16, 1, 64), "float16")
    indices = T.Tensor((batch, width), "int32"), T.Tensor((batch,), "int32")
    q = T.Tensor((batch, 2, 64), "float16")
    ranges = {"batch": [2], "width": range(1, 4)}
    tw.export(
        folder / "decode.so", tw.ops.paged_attention, q, cache, cache, *indices, ranges=ranges
    )
    q, k, v = (rng.standard_normal(x).astype("f2") for x in ((2, 2, 64), *[(6, 16, 1, 64)] * 2))
    table, lengths = np.array([[4, 0, 2], [5, 1, 3]], "i4"), np.array([40, 9], "i4")
    decode = tvm_ffi.load_module(folder / "decode.so")
    decode(*map(moved, (q, k, v, table, lengths)), out := moved(0 * q))
    for row, length in enumerate(lengths):
        keys, values = (x[table[row]].reshape(-1, 64)[:length].astype("f8") for x in (k, v))
        weights = np.exp(q[row] @ keys.T / 8)
        assert_allclose(out.get()[row], weights @ values / weights.sum(1)[:, None], atol=3e-3)


def stored(folder, moved, fake):
    """Each stored file runs as it is, and so do its kernels under today's loader."""
    from tilewright.serving import library

    for path in sorted(STORED.glob("*.so")):
        data = path.read_bytes()
        contents = data[data.rindex(library.MAGIC) :]
        (folder / path.name).write_bytes(library.loader() + contents)
        if fake:
            cubin = contents[contents.index(b"\x7fELF") :][:256]
            fake.sources[cubin] = path.with_suffix(".ptx").read_text(), "sm_90a"
        for each in (path, folder / path.name):
            x, out = ints(70, 64), moved(ints(70, 64))
            tvm_ffi.load_module(each)(moved(x), 2.5, out)
            assert_array_equal(out.get(), 2.5 * x)


def main(folder, name):
    with contextlib.ExitStack() as stack:
        if driver.devices():
            import cupy

            return globals()[name](folder, cupy.asarray, None)
        stand_ins = runpy.run_path(str(Path(__file__).with_name("stand_ins.py")))
        fake = stack.enter_context(stand_ins["installed"](pytest.MonkeyPatch()))
        path, flags = folder / "libcuda.so.1", ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(
            ["cc", *flags, "-xc", "-", "-o", path], input=FORWARDER, text=True, check=True
        )
        resolve = ctypes.c_void_p.in_dll(ctypes.CDLL(path), "resolve")
        resolve.value = ctypes.cast(fake.resolve, ctypes.c_void_p).value

        def moved(values):
            host = fake.allocate(max(values.nbytes, 1))[: values.nbytes].view(values.dtype)
            host[...] = values.reshape(-1)
            return OnFakeGpu(host.reshape(values.shape))

        return globals()[name](folder, moved, fake)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
