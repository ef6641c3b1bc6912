"""What is ill-formed is refused at its line, with the cause."""

import runpy
import textwrap

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

KERNEL = """\
import tilewright.language as T
from tilewright import layout
@T.prim_func
def main(x: T.Tensor((64, 64), "float16"), n: T.int32):
    with T.Kernel(1, threads=128):
        a, c = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
"""

# Each is the body of KERNEL, in which the last line is at fault unless `# here` marks another.
BODIES = {
    # Python
    "try: pass  # here\nfinally: pass": "`try` is not supported",
    "import math": "`import` is not supported",
    "class Point: pass": "`class` is not supported",
    "global size": "`global` is not supported",
    "y = (z := 1)": "`:=` is not supported",
    "for k in range(n): pass  # here\nelse: pass": "a loop's `else` is not supported",
    "y = missing": "`missing` is not defined",
    "y = 1\ndel y\nz = y": "`y` was deleted",
    "y, z = 1, 2, 3": "this names 2 values, but gets 3",
    "y = [1, 2][5]": "IndexError: list index out of range",
    "y = 1 << 10**9": "more than 65536 bits",
    "y = [0] * 10**12": "sequence has more than 1048576 entries",
    "y = 'a'\nfor k in [0] * 60: y += y": "sequence has more than 1048576",
    "y = [1]\nfor k in [0] * 60: y += y": "sequence has more than 1048576",
    "y = (1,)\nfor k in [0] * 60: y += (y,)": "sequence has more than 1048576",
    "y = [1]\nfor k in [0] * 60: y = [*y, *y]": "sequence has more than",
    "y = 1\nfor k in [0] * 60: y = (y, y)": "more than 1048576 entries",
    "assert 64 % 5 == 0, 'uneven'": "assertion failed: uneven",
    "raise ValueError('no such mode')": "this raises ValueError: no such mode",
    "def again(): again()  # here\nagain()": "calls nest more than 48 deep",
    "T.copy(x)": "missing 1 required positional argument: 'dst'",
    "T.copy(x[0, 0], a, eviction_policy='first')": "evict_first or evict_last, not 'first'",
    "T.annotate_layout(a)": "`T.annotate_layout` cannot take these arguments",
    "T.use_swizzle(2**70)": "too large a number here",
    "T.serial(4)": "does nothing unless a `for` opens it",
    "T.cpy(x, a)": "no `T.cpy`; did you mean `T.copy`?",
    "T.make_tensor(0, (4, 4), strides=(8, 1))": "must be row-major",
    # Run-time values where Python needs them
    "y = [1, 2][n]": "the index of a Python list must be known at compile time",
    "y = {3: 5}.get(n)": "a key in Python must be known at compile time",
    "y = {n, 3}": "a key in Python must be known",
    "y = f'{n}'": "a number in an f-string must be known at compile time",
    "T.alloc_shared(n, 'int8')": "the shape of a shared buffer must be known at compile time",
    "y = a if n else c": "can choose only between numbers",
    "if n: y = 1\nz = y": "`y` is assigned on only one side of a run-time condition",
    "y = a\nif n: y = c\nT.clear(y)": "`y` depends on a run-time condition",
    "for k in range(n): y = k\nz = y": "`y` is assigned only in a loop that may not run",
    "y = []\nif n: y.append(1)": "a Python list cannot change under run-time control",
    "for k in range(n): a, c = c, a": "changes from one iteration to the next",
    "def half(v):  # here\n    if v: return 1\nhalf(n)": "returns a value on only some paths",
    "y = []\nwith T.ws(0): z = x[0, 0]\nx[0, 0] = z": "`z` was computed under a `with`",
    # Parallel loops
    "y = 0\nfor i in T.Parallel(4): y += i": "reads the `y` that another assigned",
    "for i in T.Parallel(4): y = i\nz = y": "belongs to one iteration of a `T.Parallel`",
    "for i in T.Parallel(4): break": "none can end the loop",
    "for i in T.Parallel(4): T.gemm(a, a, c)": "cannot stand inside `T.Parallel`",
    "for i in T.Parallel(4): T.shfl_xor(i, 1)": "a shuffle belongs to a thread",
    "for i in T.Parallel(4): T.alloc_shared(4, 'int8')": "`T.Parallel` cannot allocate one",
    "for k in T.serial(0, 4, 0): pass": "a loop's step cannot be zero",
    # Scalars
    "y = n // 0": "divides an integer by zero",
    "y = n << -1": "cannot shift by -1 places",
    "y = x[0, 0] & 1": "needs integers, not float16",
    "y = n + 2**70": "an integer of 71 bits fits no type",
    "y = T.cast(n, 'int3')": "`int3` is not an element type",
    "y = T.reinterpret(n, 'float16')": "cannot reinterpret the 32 bits",
    "y = a + 1": "`a` is a buffer, where one number is needed",
    "y = round(n / 3, 2)": "can be rounded only to an integer",
    "y = n[0]": "one number, which cannot be indexed",
    # Buffers
    "a = 0": "`a` is a buffer, and this would make it a number",
    "if a: pass": "neither true nor false",
    "y = a[0, 0, 0]": "`a` has rank 2, but gets 3 indices",
    "y = a[64, 0]": "index 64 is outside a dimension of 64",
    "y = a[n / 2, 0]": "an index must be an integer, not float32",
    "y = a[::2, :]": "a slice cannot have a step",
    "y = a[4:4, :]": "has 0 elements",
    "y = a[n : n + 65, :]": "a slice of 65 overruns a dimension of 64",
    "T.alloc_shared((0, 4), 'int8')": "cannot have a size of 0",
    "T.alloc_fragment((10**6, 10**6), 'int8')": "cannot fit on the chip",
    "T.empty(4)": "`T.empty` belongs before `T.Kernel`",
    "T.copy(x, a)": "this copy takes 64x64 of `x` to 64x32 of `a`",
    "T.copy(x[:, :32], a[1, 0])": "a window of 64x32 does not fit in `a` there",
    "T.copy(3, a)": "the source must be a buffer or a part of one, not a number",
    "T.reshape(a, (3, 3))": "3x3 float16 takes 18 bytes, but `a` has 4096",
    "T.reshape(x, T.int32(x[0, 0]))": "only on dynamic sizes and scalar arguments",
    "T.view(a[1:], dtype='int8')": "only a whole row-major buffer has other views",
    "T.annotate_safe_value({a: 1})": "only a tensor has a safe value",
    # Tile operations
    "T.gemm(a, a, c)": "contracts 32 columns of `a` with 64 rows of `a`",
    "T.gemm(a, a, c, transpose_A=True)": "gives 32x32, but `c` here is 64x64",
    "T.gemm(c, x, c)": "cannot multiply float32 by float16",
    "T.gemm(x, x, T.alloc_fragment((64, 64), 'int32'))": "cannot accumulate in int32",
    "T.gemm(a[0], a, c)": "must have two dimensions, but is 32",
    "T.reduce_sum(a, c)": "leaves 64, but `c` here is 64x64",
    "T.reduce_sum(a, c, dim=2)": "`a` has no axis 2",
    "T.reduce_bitor(a, x[0])": "`bitor` needs integers",
    "T.finalize_reducer(T.alloc_reducer(4, 'int32'))": "was not started",
    "T.atomic_or(x[0, 0], 1)": "no atomic `or` of float16",
    "T.atomic_add(x, c, return_prev=True)": "only an atomic on one element",
    "T.atomic_load(x[0, 0], 'release')": "a load cannot have the memory order release",
    # Layouts
    "T.annotate_layout({c: T.Fragment((8, 8), lambda i, j: (i, j))})": "the layout is for 8x8",
    "T.annotate_layout({c: T.Fragment(c.shape, lambda i, j: (i, 0))})": "in one register",
    "T.annotate_layout({c: T.Fragment(c.shape, lambda i, j: (i * 4, j))})": "threads 0 to 252",
    "T.annotate_layout({c: T.Fragment(c.shape, lambda i, j: (i ^ j, j))})": "is not regular",
    "T.annotate_layout({c: layout.make_linear_layout(c)})": "is a `T.Fragment`",
    "T.annotate_layout({a: layout.make_full_bank_swizzled_layout(a)})": "a swizzle of 128 bytes",
    "T.annotate_layout({x: T.Layout(x.shape, lambda i, j: i + j)})": "does not rearrange",
    "T.annotate_layout({x: T.Layout(x.shape, lambda i, j: [i, j | 1])})": "does not rearrange",
    "T.clear(x)\nT.annotate_layout({x: lambda i, j: [j, i]})": "before the kernel first uses it",
    # Threads and schedules
    "with T.Kernel(1): pass": "a kernel cannot start inside another",
    "with T.ws(1): pass": "asks for threads 128 to 255, but only 0 to 127 run here",
    "with T.ws(0, 2): pass": "neighbouring warpgroups",
    "T.tma_copy(x[0, 0], a)": "a TMA load needs a barrier",
    "T.tma_copy(x[0, 0], a, cluster_mask=3)": "takes no `cluster_mask`",
    "T.call_extern('int32', 'f', T.alloc_fragment(4, 'int32'))": "have no order that code can",
    "layout.make_gemm_fragment_8x8()": "has no `layout.make_gemm_fragment_8x8`: write it",
    "T.tma_copy(x, c)": "not from global to fragment",
    "T.ptx_cp_async(a[0, 0], x[0, 0], 3)": "copies 4, 8 or 16 bytes, not 6",
    "T.ptx_cp_async(x[0, 0], a[0, 0], 8)": "copies from global to shared memory",
    "T.barrier_arrive(T.alloc_barrier([1, 1]))": "holds 2 barriers",
    "T.annotate_layout({x: T.Layout((64, 64), lambda i, j: [j, i])})\n"
    "T.ptx.tensor_map(x, (8, 8))": "cannot follow the `T.Layout` of `x`",
    "T.alloc_barrier(0)": "must be at least 1, not 0",
    "T.sync_threads(16, 128)": "named barriers are numbered 0 to 15",
    "T.sync_threads(1, 100)": "a barrier takes whole warps",
    "T.set_max_nreg(100, 1)": "a multiple of 8 from 24 to 256, not 100",
    "T.shfl_xor(n, 1, width=3)": "a power of two up to 32",
}

# Each is a whole file after the import.
FILES = {
    "@T.prim_func\ndef main(x): pass": "`x` is declared as neither a tensor nor a scalar",
    "@T.prim_func\ndef main(): pass": "`main` has no finished kernel",
    "@T.prim_func\ndef main(x: T.Tensor(4)):\n  x[0] = 1": "stands outside any kernel",
    "@T.prim_func\ndef main():\n  with T.Kernel(1, threads=2000): pass": "at most 1024 threads",
    "@T.prim_func\ndef main():\n  with T.Kernel(1, 70000): pass": "0 to 65535 blocks, not 70000",
    "@T.prim_func\ndef main():\n  with T.Kernel(T.dynamic('n')): pass": "the dynamic size `n`",
    "@T.prim_func\ndef main():\n  while True: pass": "more than 250000 steps",
    "@T.prim_func\ndef main():\n  with T.Kernel(1): pass\n  return 3": "only whole tensors",
    "@T.prim_func\ndef main():\n  with T.Kernel(1): s = T.alloc_shared(4, 'int8')\n"
    "  with T.Kernel(1): T.clear(s)": "`s` was allocated in another kernel",
    "@T.prim_func\ndef main(x: T.Tensor(T.dynamic('n') // 2)):  # here\n"
    "  with T.Kernel(1): pass": "no argument gives the dynamic size `n`",
    "@T.prim_func\ndef main(n: T.float32, x: T.Tensor(T.dynamic('n'))):  # here\n"
    "  with T.Kernel(1): pass": "`n` names both an argument of float32 and a dynamic size",
    "T.prim_func(3)": "cannot find the source of `3`",
    "import functools\ndef main(x): pass\n"
    "@functools.wraps(main)\ndef timed(*args): main(*args)\n"
    "T.prim_func(timed)": "another decorator hides the source of `main`",
    "T.Fragment((2, 2), lambda i, j: i)": "must give a thread and a register",
    "T.Fragment((2, 2), lambda i, j: (i / 2, j))": "a layout must give integers",
    "T.Fragment((2, 2), lambda i, j: (i, j), replicate=2)": "needs a function of 3 numbers",
    "T.alloc_shared(4, 'int8')": "none is being built",
    "T.macro(eval('lambda: 0'))": "cannot find the source",
}


def refusal(tmp_path, text):
    (path := tmp_path / "kernel.py").write_text(text + "\n")
    with pytest.raises(tw.CompileError) as error:
        runpy.run_path(str(path))
    lines = text.splitlines()
    line = next((n for n, words in enumerate(lines, 1) if "# here" in words), len(lines))
    assert str(error.value).startswith(f"{path}:{line}:")
    return str(error.value).splitlines()[0]


@pytest.mark.parametrize(("body", "cause"), BODIES.items(), ids=list(BODIES.values()))
def test_in_a_kernel(tmp_path, body, cause):
    assert cause in refusal(tmp_path, KERNEL + textwrap.indent(body, " " * 8))


@pytest.mark.parametrize(("text", "cause"), FILES.items(), ids=list(FILES.values()))
def test_around_a_kernel(tmp_path, text, cause):
    assert cause in refusal(tmp_path, "import tilewright.language as T\n" + text)


def test_nesting_has_a_limit(tmp_path):
    body = "\n".join(f"{' ' * depth}if n > {depth}:" for depth in range(65)) + " pass"
    assert "nest more than 64 deep" in refusal(tmp_path, KERNEL + textwrap.indent(body, " " * 8))


def test_the_whole_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    macro = "@T.macro\ndef step(a, c):\n    T.gemm(a, a, c)\n@T.prim_func"
    (tmp_path / "k.py").write_text(KERNEL.replace("@T.prim_func", macro) + "        step(a, c)\n")
    with pytest.raises(tw.CompileError) as error:
        runpy.run_path("k.py")
    assert str(error.value) == textwrap.dedent("""\
        k.py:5:5: error: this gemm contracts 32 columns of `a` with 64 rows of `a`
            T.gemm(a, a, c)
            ^^^^^^^^^^^^^^^
          note: `a` is 64x32 float16, allocated at k.py:9
          help: pass transpose_B=True if it is stored as N x K
        k.py:10:9: note: called from here
            step(a, c)
            ^^^^^^^^^^""")


def test_plain_python_cannot_branch_on_a_run_time_value():
    def relu(value):
        return value if value > 0 else 0

    with pytest.raises(tw.CompileError, match=r"(?s)return value if.*T\.macro.*relu\(x\[0\]\)"):

        @T.prim_func
        def main(x: T.Tensor(1)):
            with T.Kernel(1):
                x[0] = relu(x[0])


def test_an_array_must_be_declared_before_use():
    @tw.jit
    def clear(x):
        with T.Kernel(1):
            T.clear(x)

    with pytest.raises(tw.CompileError, match="`x` is used before it is declared"):
        clear(np.zeros(4))


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        ((None,), {}, "needs the argument `size`"),
        ((None, 4, 4), {}, "takes 2 arguments, not 3"),
        ((None, 4), {"size": 4}, "two values for `size`"),
    ],
)
def test_wrong_arguments_of_a_jit_function(args, kwargs, cause):
    @tw.jit
    def clear(x, size):
        x: T.Tensor(size)
        with T.Kernel(1):
            T.clear(x)

    with pytest.raises(tw.LaunchError, match=cause):
        clear(*args, **kwargs)


def test_what_jit_cannot_take():
    @tw.jit
    def clear(x, value=0):
        size = T.const("size")
        x: T.Tensor(size)
        with T.Kernel(1):
            T.fill(x, value)

    with pytest.raises(tw.LaunchError, match="`x`: it must be an array, and is of type list"):
        clear([1.0])
    with pytest.raises(tw.CompileError, match="`value` is used before it is declared"):
        clear(np.zeros(1, np.float32), np.zeros(1))
    with pytest.raises(tw.CompileError, match=r"not on \[-1\]; its settings are keywords"):
        tw.jit([-1])
