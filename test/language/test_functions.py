"""The ways to define a function: factories, functions that hold kernels, and the builder."""

import runpy
from dataclasses import dataclass

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


@tw.jit
def scale(x, factor: T.float32 = 2, block=32, bias=None):
    rows, columns = T.const("rows, columns")
    assert columns % 4 == 0
    x: T.Tensor[[rows, columns], x.dtype]
    if bias is not None:
        bias: T.Tensor[[columns], T.float32]
    y = T.empty(rows, columns, dtype=x.dtype)
    with T.Kernel(T.ceildiv(rows, block), threads=32) as bx:
        for i, j in T.Parallel(block, columns):
            y[bx * block + i, j] = x[bx * block + i, j] * factor + (0 if bias is None else bias[j])
    return y


def test_constants_and_types_come_from_the_arguments(launch, ints):
    for shape, dtype in [((5, 8), np.float32), ((5, 12), np.float32), ((5, 8), np.int16)]:
        got = launch(scale, x := ints(shape, dtype), block=2)
        assert got.dtype == dtype
        assert_array_equal(got, x * 2)
    assert_array_equal(launch(scale, x, 3, 2, bias := ints(8)), x * 3 + bias)


def test_only_compile_time_arguments_make_new_kernels(ints):
    x = ints((4, 4))
    first = scale.compile(x, 1.0)
    assert scale.compile(x.copy(), factor=5.0, block=32) is first
    assert scale.compile(x, block=16) is not first
    assert scale.compile(ints((8, 4))) is not first


def test_compile_without_arrays(launch, ints):
    @tw.jit
    def negate(x):
        n = T.const("n")
        x: T.Tensor((n,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(n):
                x[i] = -x[i]

    for kernel in (negate.compile(n=8), negate.compile(T.Tensor(8, "int32"))):
        launch(kernel, x := np.arange(8, dtype=np.int32))
        assert x.tolist() == [-n for n in range(8)]
    with pytest.raises(tw.CompileError, match="no argument gives `n`"):
        negate.compile()
    with pytest.raises(tw.LaunchError, match=r"no parameter or `T\.const` named `m`"):
        negate.compile(n=8, m=4)
    with pytest.raises(tw.CompileError, match="`x` has 2 dimensions, but is declared with 1"):
        negate(ints((2, 2), np.int32))


def test_dynamic_sizes_and_strides_share_one_kernel(launch, ints):
    @tw.jit
    def compact(x: T.ptr):
        m, n, dm, dn = T.dynamic("m, n, dm, dn")
        x = T.match_buffer(x, (m, n), "float32", strides=(dm, dn))
        y = T.empty((m, n * 2 - n), "float32")
        with T.Kernel(T.ceildiv(m, 8), T.ceildiv(n, 8), threads=32) as (i, j):
            T.copy(x[i * 8 : i * 8 + 8, j * 8 : (j + 1) * 8], y[i * 8, j * 8])
        return y

    views = [ints((9, 20)).T, ints((10, 30))[::2, 1::3]]
    assert compact.compile(views[0]) is compact.compile(views[1])
    for view in views:
        assert_array_equal(launch(compact, view), view)


def test_kernels_run_in_order_and_share_scratch(launch, ints):
    @T.macro
    def row_sums(source, target):
        with T.Kernel(source.shape[0], threads=32) as row:
            T.reduce_sum(source[row, :], target[row])

    @tw.jit
    def total(x: T.Tensor((4, 40), "float32")):
        rows, result = T.alloc_global(4, "float32"), T.empty(1, "float32")
        row_sums(x, rows)
        row_sums(T.reshape(rows, (1, 4)), result)
        return result, x

    result, same = launch(total, x := ints((4, 40)))
    assert result[0] == x.sum()
    assert same is x


@dataclass
class Settings:
    amount: float


def test_captured_values_are_part_of_the_key(launch):
    settings, extra = Settings(1), 0

    @T.macro
    def amount():
        return settings.amount + extra

    @tw.jit
    def add(x: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=1):
            x[0] += amount()

    launch(add, x := np.zeros(1, np.float32))
    settings.amount = 10
    launch(add, x)
    extra = 100
    launch(add, x)
    assert x[0] == 121


@pytest.mark.parametrize("style", ["holder", "factory"])
def test_a_notebook_never_gets_a_stale_kernel(launch, tmp_path, style):
    names = {"tw": tw, "T": T}

    def cell(text):
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.py").write_text(text)
        exec(compile(text, str(path), "exec"), names)

    def result():
        out = np.zeros(1, np.int32)
        if style == "holder":
            launch(names["holder"], out, names["passed"])
        else:
            launch(names["factory"](names["passed"]), out)
        return out[0]

    cell(
        "@tw.jit\ndef holder(x: T.Tensor(1, 'int32'), f):\n"
        "  with T.Kernel(1, threads=1): x[0] = LATE + helper() + f()\n"
        "@tw.jit\ndef factory(f):\n  @T.prim_func\n  def main(x: T.Tensor(1, 'int32')):\n"
        "    with T.Kernel(1, threads=1): x[0] = LATE + helper() + f()\n  return main\n"
        "def helper(): return 0\ndef passed(): return HUNDREDS\nHUNDREDS = 0"
    )
    with pytest.raises(tw.CompileError, match="`LATE` is not defined"):
        result()
    for text, expected in [
        ("LATE = 1", 1),
        ("LATE = 2", 2),
        ("TENS = 10\ndef helper(): return TENS", 12),
        ("TENS = 20", 22),
        ("HUNDREDS = 100", 122),
    ]:
        cell(text)
        assert result() == expected, text


def test_factory_arguments_differ_by_type(launch):
    @tw.jit(out_idx=0)
    def constant(value):
        @T.prim_func
        def main(out: T.Tensor(1, type(value))):
            with T.Kernel(1, threads=1):
                out[0] = value

        return main

    assert [launch(constant(v)).dtype for v in (1, 1.0, True)] == [np.int32, np.float32, bool]
    assert constant(1) is constant(value=1)


def test_gemm_from_the_builder_alone(launch, ints):
    with T.Builder("product") as builder:
        a = builder.tensor("a", (T.dynamic("m"), 96), "float16")
        b = builder.tensor("b", (96, 64), "float16")
        c = T.empty((a.shape[0], 64), "float32")
        with T.Kernel(T.ceildiv(a.shape[0], 64)) as block:
            x, y = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            with T.Pipelined(3, num_stages=2) as k:
                T.copy(a[block * 64, k * 32], x)
                T.copy(b[k * 32, 0], y)
                T.gemm(x, y, total)
            T.copy(total, c[block * 64, 0])
        builder.returns(c)

    a, b = ints((100, 96), np.float16), ints((96, 64), np.float16)
    assert_array_equal(launch(builder.finish(), a, b), a.astype(float) @ b)


def test_control_flow_and_macros_under_the_builder(launch):
    @T.macro
    def triangle(n):
        total = 0
        for k in range(100):
            if k > n:
                break
            total += k
        return total

    with T.Builder() as builder:
        out = builder.tensor("out", 8, "int32")
        with T.Kernel(1, threads=8):
            me, power = T.get_thread_binding(), T.alloc_var("int32", 1)
            with builder.while_(lambda: power < me):
                power.write(power * 2)
            branch = builder.if_(me % 2 == 0)
            with branch.then():
                out[me] = power
            with branch.otherwise():
                out[me] = triangle(me)

    assert launch(builder.finish(), out_idx=0).tolist() == [1, 1, 2, 6, 4, 15, 8, 28]


def test_ops_in_a_macro_carry_their_call_site():
    @T.macro
    def store(x):
        x[0] = 1

    @T.prim_func
    def main(x: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            store(x)

    line = store.__wrapped__.__code__.co_firstlineno
    for place in (f":{line + 2}:9 to :13)", f":{line + 7}:13 to :21)", "callsite("):
        assert place in main.program.ir


ODD = """\
import tilewright.language as T
@T.prim_func
def größe(é: T.Tensor((T.dynamic('<b>"$1'),), "float32"), s: T.float32):
    with T.Kernel(1, threads=1):  # naïve \x0c </script>
        assert s > 0, "ä $0 %s \\" \\\\ \\n */ \\udc80"
        é[0] += s
"""


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ('é "q" \\ <b>$ \n.py', ODD.encode()),
        ("\udc80.py", ODD.encode()),
        ("windows.py", ODD.replace("\n", "\r\n").replace("    ", "\t").encode("utf-8-sig")),
        ("latin.py", f"# coding: latin-1\n{ODD}".encode("latin-1")),
    ],
    ids=["odd name", "undecodable name", "windows", "latin-1"],
)
def test_odd_files_and_names(launch, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    kernel = tw.compile(runpy.run_path(str(tmp_path / name))["größe"])
    launch(kernel, x := np.ones(1, np.float32), 2)
    assert x[0] == 3
    page = kernel.explain().html()
    assert (page.count("</script>"), '<b>"' in page, "<b>$" in page) == (1, False, False)
