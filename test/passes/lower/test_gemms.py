"""Products of small integers are exact on either instruction, whichever way the operands lie."""

import collections
import re

import ml_dtypes
import numpy as np
import pytest
from mlir import ir

import tilewright as tw
import tilewright.language as T
from tilewright_ir import new_context, tile
from tilewright_ir.layout import blocked
from tilewright_passes.analysis.mma import plan_mma
from tilewright_passes.analysis.structure import walk

TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
    "i8": np.int8,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}


def kernel(shapes, type, threads, via, flags, in_registers, layouts=(None, None)):
    """The second product is added to the first only if `%keep`."""
    a, b, c = (
        f"{m}x{n}x{t}" for (m, n), t in zip(shapes, (type, type, sum_type(type)), strict=True)
    )
    held, result = (f", #tile.layout<{layout}>" if layout else "" for layout in layouts)
    lines = []
    for name, box, shape, offset in (("a", a, shapes[0], 0), ("b", b, shapes[1], 65536)):
        row = shape[1] * np.dtype(TYPES[type]).itemsize
        swizzle = next((span for span in (128, 64, 32) if row % span == 0), 0)
        spread = f"tensor<{box}, #tile.layout<{blocked(shape, threads, 8)}>>"
        placed = f"swizzle = {swizzle}, offset = {offset}"
        lines.append(f"""
        %s{name} = tile.alloc "{name}" {{{placed}}} : !tile.shared<{box}>
        %t{name} = tile.read %{name} : !tile.global<{box}> -> {spread}
        tile.write %t{name} to %s{name} : {spread}, !tile.shared<{box}>""")
    left, left_type = (
        ("%held", f"tensor<{a}{held}>") if in_registers else ("%sa", f"!tile.shared<{a}>")
    )
    types = f"{left_type}, !tile.shared<{b}> -> tensor<{c}{result}>"
    rest = f'via "{via}" {{{", ".join(["tf32", *flags])}}} : {types}'
    return f"""
    tile.kernel @k(%a: !tile.global<{a}> {{tile.aligned}}, %b: !tile.global<{b}> {{tile.aligned}},
                   %c: !tile.global<{c}> {{tile.aligned}}, %keep: i1) threads({threads}) grid(1) {{
      {"".join(lines)}
      {"tile.proxy_fence" if via == "wgmma" else ""}
      tile.sync
      {f"%held = tile.read %sa : !tile.shared<{a}> -> {left_type}" if in_registers else ""}
      %first = tile.gemm {left}, %sb {rest}
      %second = tile.gemm {left}, %sb into %first if %keep {rest}
      tile.write %second to %c : tensor<{c}{result}>, !tile.global<{c}>
    }}"""


def sum_type(type):
    return "i32" if type == "i8" else "f32"


@pytest.mark.parametrize(
    ("via", "type", "mnk", "threads", "transposes", "in_registers"),
    [
        *(("wgmma", "f16", (128, 96, 64), 128, t, False) for t in ("", "a", "b", "ab")),
        *(("wgmma", "bf16", (128, 128, 128), 256, t, True) for t in ("", "a", "b")),
        ("wgmma", "bf16", (64, 256, 48), 256, "a", False),
        ("wgmma", "f16", (64, 320, 32), 128, "b", False),
        *(("wgmma", t, (64, 32, 64), 128, "b", r) for t in list(TYPES)[2:] for r in (False, True)),
        *(("mma", "f16", (64, 64, 32), 128, t, False) for t in ("", "a", "b", "ab")),
        *(("mma", t, (32, 32, 64), 64, f, False) for t in list(TYPES)[1:] for f in ("", "b")),
        *(("mma", "f16", (21, 13, 19), 96, t, r) for t in ("", "ab") for r in (False, True)),
    ],
)
@pytest.mark.slow(after=12)
def test_products(run_ir, via, type, mnk, threads, transposes, in_registers):
    (m, n, k), rng = mnk, np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (m, k)), rng.integers(-3, 4, (k, n))
    stored = [
        np.ascontiguousarray(x.T if name in transposes else x).astype(TYPES[type])
        for name, x in (("a", a), ("b", b))
    ]
    c = np.zeros((m, n), np.int32 if type == "i8" else np.float32)
    flags = [f"transpose_{name}" for name in transposes]
    options = [x.shape for x in (*stored, c)], type, threads, via, flags, in_registers
    with new_context():
        module = ir.Module.parse(kernel(*options))
        plan = plan_mma(walk(module.body.operations[0], tile.GemmOp)[0])
    text, keep = kernel(*options, (plan.a_layout, plan.result_layout)), len(transposes) != 1
    run_ir(text, *stored, c, np.bool_(keep), target="sm_90a" if via == "wgmma" else "sm_80")
    np.testing.assert_array_equal(c, (1 + keep) * a @ b)


@pytest.mark.parametrize("reloads", [False, True])
def test_a_long_chain_of_products_moves_to_new_registers(launch, reloads):
    """With `reloads` each product has been awaited, and without it none has."""

    @T.prim_func
    def main(x: T.Tensor((20, 64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, sums = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for step in list(range(20)):
                if reloads or step == 0:
                    T.copy(x[step, :, :], a)
                T.gemm(a, a, sums)
            T.copy(sums, y)

    x = np.random.default_rng(0).integers(-3, 4, (20, 64, 64))
    y = np.zeros((64, 64), np.float32)
    launch(main, x.astype(np.float16), y)
    np.testing.assert_array_equal(y, (x @ x).sum(0) if reloads else 20 * x[0] @ x[0])
    ptx = tw.compile(main, target="sm_90a").get_kernel_source()
    written = collections.Counter(re.findall(r"wgmma.mma_async\S* \{(%\w+)", ptx))
    assert list(written.values()) == [32, 32, 16]
