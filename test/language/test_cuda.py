"""Calls of CUDA C++."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.language as T

SOURCE = r"""
#include <type_traits>
namespace own {
__device__ __forceinline__ void load16(void *to, const void *from) {
  *static_cast<uint4 *>(to) = __ldg(static_cast<const uint4 *>(from));
}
template <int Scale, class T> __device__ void scaled(const T *from, T *to, int count) {
  static_assert(std::is_same_v<T, half_t>, "halves only");
  for (int k = 0; k < count; ++k) to[k] = from[k] * T(Scale);
}
__device__ void bump(int &count, bool twice) { count += 1 + twice; }
__device__ unsigned shifted(unsigned x, int by) {
  asm("shl.b32 %0, %0, %1;" : "+r"(x) : "r"(by));
  return x;
}
__device__ void rotate(const int *from, int *to) {
  int me = threadIdx.y * blockDim.x + threadIdx.x;
  to[me] = from[(me + 33) % 64];
}
__constant__ int primes[] = {2, 3, 5, 7};
__device__ __noinline__ int prime(int n) { if (n > 3) return -1; return primes[n]; }
}  // Größe: $0 and %1 are only text.
"""


def test_builtins_in_a_parallel_loop(apply):
    x = np.arange(1, 65, dtype=np.uint32) * np.uint32(0x3456789)
    high, quotient, half, sine = apply(
        lambda x: (
            T.call_extern("uint32", "__umulhi", x, T.uint32(77)),
            T.call_pure_extern(T.float32, "__fdividef", T.float32(x), 4.0),
            T.call_extern("float16", "__hadd", T.float16(x % 8), T.float16(1)),
            T.call_extern("float32", "sinf", T.float32(x)),
        ),
        x,
    )
    assert_array_equal(high, x.astype(np.uint64) * 77 >> 32)
    assert_allclose(quotient, x / 4, rtol=1e-6)
    assert_array_equal(half, x % 8 + 1)
    assert_allclose(sine, np.sin(x.astype(np.float32)), atol=1e-6)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_local_buffers_stay_in_registers(launch, target):
    @T.prim_func
    def main(x: T.Tensor((32, 16), "float16"), y: T.Tensor((32, 16), "float16")):
        with T.Kernel(1, threads=32, prelude=SOURCE):
            me, row, out = T.get_thread_binding(), *(T.alloc_local(16, "float16") for _ in "ab")
            for k in range(2):
                T.call_extern(
                    "handle", "own::load16", T.address_of(row[k * 8]), T.address_of(x[me, k * 8])
                )
            T.call_extern("handle", "own::scaled<3>", row.data, T.access_ptr(out, "w"), 16)
            T.copy(out, y[me, :])

    kernel = tw.compile(main, out_idx=1, target=target)
    x = np.arange(512).astype(np.float16).reshape(32, 16)
    assert_array_equal(launch(kernel, x), x * 3)
    assert kernel.resources.local_bytes == 0 and kernel.written == {"y"}


def test_references_constants_and_functions_that_stay_apart(launch):
    @T.prim_func
    def main(out: T.Tensor((3, 32), "int32")):
        for row in (0, 1):
            with T.Kernel(1, threads=32):
                T.import_source(SOURCE)
                T.import_source(SOURCE)
                out[row, T.get_thread_binding()] = T.call_extern(
                    "int32", "own::prime", T.get_thread_binding() + row
                )
        with T.Kernel(1, threads=32, prelude=SOURCE):
            me, count = T.get_thread_binding(), T.alloc_var("int32", 5)
            for _ in range(me):
                T.call_extern("int32", "own::bump", count, me > 9)
            out[2, me] = T.call_extern("uint32", "own::shifted", count, 1)

    out, at = launch(main, out_idx=0), np.arange(32)
    assert out[:2, :5].tolist() == [[2, 3, 5, 7, -1], [3, 5, 7, -1, -1]]
    assert_array_equal(out[2], (5 + at * (1 + (at > 9))) * 2)


def test_shared_memory_is_ordered_and_threads_keep_their_axes(launch):
    @T.prim_func
    def main(x: T.Tensor(64, "int32"), y: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=(16, 4), prelude=SOURCE):
            first, second = T.alloc_shared(64, "int32"), T.alloc_shared(64, "int32")
            T.copy(x, first)
            T.call_extern("handle", "own::rotate", first, second)
            T.call_extern("handle", "own::rotate", second, first)
            T.copy(first, y)

    assert_array_equal(launch(main, x := np.arange(64, dtype=np.int32), out_idx=1), np.roll(x, -2))


def test_the_simulator_sees_inside():
    @T.prim_func
    def main(x: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64, prelude=SOURCE):
            T.call_extern("handle", "own::rotate", x, x)

    assert "race" in [each.kind for each in tw.check(main, np.arange(64, dtype=np.int32)).findings]


def test_headers_and_macros_of_the_flags(launch, tmp_path):
    @T.prim_func
    def main(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            out[0] = T.call_extern("int32", "answer")

    (folder := tmp_path / "my headers").mkdir()
    flags = ["-O3 -DBASE=40", "-include", str(folder / "own.h")]
    for more in (1, 2):
        (folder / "own.h").write_text(
            f"inline __device__ int answer() {{ return BASE + {more}; }}\r\n"
        )
        assert launch(main, out_idx=0, compile_flags=flags)[0] == 40 + more


def test_printing(launch, capfd):
    @T.prim_func
    def main(x: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            T.call_extern("int32", "printf", 'a "%d" \\ */\n', x[0])
            T.print(x[0])

    launch(main, np.int32([7]))
    assert capfd.readouterr().out == 'a "7" \\ */\n7\n'


@pytest.mark.parametrize(
    "source, name, blamed, message",
    [
        ("\n__device__ int f(int x) {\n return y; }", "f", "import_source",
         r'"y" is undefined(?s:.*)line 3 .*return y'),
        ("", "missing", "call_extern", '"missing" is undefined'),
        ("__device__ int f(int x) { __shared__ int s[9]; s[x] = x; return s[1]; }", "f",
         "call_extern", "__shared__"),
        ("__device__ int f(int x);", "f", "call_extern", "`f` is declared, but not defined"),
        ("", "f(1); g", "call_extern", "not the name of a C"),
    ],
)  # fmt: skip
def test_an_error_points_at_the_authors_line(source, name, blamed, message):
    with pytest.raises(tw.CompileError) as caught:

        @T.prim_func
        def main(x: T.Tensor(1, "int32")):
            with T.Kernel(1, threads=1):
                T.import_source(source)
                x[0] = T.call_extern("int32", name, x[0])

        tw.compile(main)
    assert re.search(message, str(caught.value)) and blamed in str(caught.value).splitlines()[1]


def test_a_name_or_a_macro_argument_holds_an_address():
    @T.macro
    def move(to, source):
        T.call_extern("handle", "own::load16", to, source)

    @T.prim_func
    def main(x: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=32, prelude=SOURCE):
            tile, me = T.alloc_shared(128, "int32"), T.get_thread_binding()
            to, source = T.address_of(tile[me * 4]), T.address_of(x[124 - me * 4])
            move(to, source)
            source = 0
            T.copy(tile, out)

    x = np.arange(1, 129, dtype=np.int32)
    assert_array_equal(tw.compile(main, out_idx=[1])(x), x.reshape(32, 4)[::-1].ravel())
    assert x.all()


def test_the_type_of_the_result_by_keyword(apply):
    x = np.arange(64, dtype=np.uint32)
    bits = apply(lambda x: T.call_extern("__popc", x, dtype="int32"), x)
    assert_array_equal(bits, [n.bit_count() for n in range(64)])
