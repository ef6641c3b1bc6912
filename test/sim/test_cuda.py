"""PTX from nvcc."""

import functools
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tilewright import sim
from tilewright.runtime import ptxas

from .kernels import kinds


@functools.cache
def compiled(name, arch):
    nvcc, source = ptxas.executable().with_name("nvcc"), Path(__file__).with_name(name)
    command = [nvcc, "-ptx", "-lineinfo", f"-arch={arch}", source, "-o", "-"]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def launch(entry, *args, block=64):
    return sim.run(compiled("programs.cu", "sm_90"), args, grid=1, block=block, entry=entry)


def test_divergent_calls_with_local_constant_and_global_variables():
    def value(n):
        path = [n if n % 3 else 2 * n]
        while path[-1] != 1:
            path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
        steps = len(path) - 1
        return steps + max(path) + steps % 16 * n * (3, 5, 7, 11)[n % 4]

    out = np.zeros(65, np.int32)
    assert kinds(launch("diverge", out)) == []
    assert out.tolist() == [*(value(t + 1) + value((t ^ 1) + 1) for t in range(64)), 82]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_maths_library(dtype):
    values = np.append(np.linspace(-30.1, 30.3, 60), [1e-20, 123456.7, -3e20, 1e30]).astype(dtype)
    out = np.zeros((12, 64), dtype)
    assert kinds(launch(f"maths_{dtype}", values, out)) == []
    x = values.astype(np.float64)
    with np.errstate(over="ignore"):
        expected = [np.exp(x), np.log(abs(x)), np.sin(x), np.cos(x), np.tanh(x)]
    expected += [list(map(math.erf, x)), abs(x) ** float(np.array(0.3, dtype)), np.arctan2(x, 2)]
    expected += [np.fmod(x, 3), np.cbrt(x), np.log1p(abs(x)), np.round(x)]
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(dtype).eps)


def test_the_nth_set_bit():
    out = np.zeros(8, np.int32)
    assert launch("nth_bit", out, block=8).ok
    assert out.tolist() == [-1, 2, 4, 4, 4, 5, 7, -1]


def test_printf_and_assert(capsys):
    assert launch("greet", 2, block=2).ok
    lines = [f"thread  {thread} 0xff -1099511627776 0.50% z" for thread in range(2)]
    assert capsys.readouterr().out.splitlines() == lines
    (finding,) = launch("greet", 1, block=2).findings
    assert finding.message.endswith("threadIdx.x < limit")
    assert finding.sites[0].threads.startswith("thread 1 ")


def test_calls_through_pointers():
    out, n = np.zeros(64, np.int32), np.arange(64)
    assert kinds(launch("pointers", out, 2)) == []
    areas = np.where(n % 3, n, n * n)
    assert (out == np.where(n % 2, areas - 100, 2 * areas)).all()
    assert "goes to 0x0, where there is no function" in str(launch("pointers", out, 3))


def test_alloca_is_freed_by_a_return_and_starts_unwritten():
    out = np.zeros(2, np.int32)
    assert kinds(launch("scratch", out, 600, 0, block=2)) == []
    assert out.tolist() == [sum((n - t) ** 2 for n in (597, 598, 599)) for t in range(2)]
    assert kinds(launch("scratch", out, 9, 1, block=2)) == ["uninitialized"]
    assert "only 4,096 bytes a thread" in str(launch("scratch", out, 2000, 0, block=2))


def test_recursion_is_refused():
    (finding,) = launch("recurse", np.zeros(1, np.int32), 5).findings
    assert finding.kind == "incomplete"
    assert "recursive" in finding.message


def two_products(faults=0, shared_bytes=8832):
    out = np.zeros((2, 128), np.float32)
    ptx = compiled("two_products.cu", "sm_100a")
    return sim.run(ptx, [*out, faults], grid=1, block=128, shared_bytes=shared_bytes), out


def test_products_from_tensor_and_shared_memory():
    report, out = two_products()
    assert kinds(report) == []
    assert (out == [[32], [16]]).all()


@pytest.mark.parametrize(
    ("fault", "kind", "line"),
    [
        (0, "out-of-bounds", "kind::f16 [%0], %1"),
        (1, "protocol", "kind::f16 [%0], %1"),
        (2, "race", "tcgen05.ld"),
        (3, "uninitialized", "second[tid]"),
        (4, "missing-fence", "shared.v[i] = kTwo"),
        (5, "missing-fence?", "tcgen05.alloc"),
        (6, "missing-fence?", "tcgen05.st"),
        (7, "missing-fence?", "tcgen05.ld"),
        (8, "uninitialized", "first[tid]"),
        (10, "race", "tcgen05.dealloc"),
        (11, "protocol", "tcgen05.alloc"),
    ],
)
def test_each_defect_is_reported_at_its_line(fault, kind, line):
    report, _ = two_products(1 << fault)
    found = sim.Report(tuple(f for f in report.findings if f.kind == kind.rstrip("?")))
    assert kinds(found) == [kind]
    assert line in str(found)


def test_too_little_shared_memory():
    assert "out-of-bounds" in kinds(two_products(shared_bytes=896)[0])


def test_float32_ones_read_as_bfloat16_give_half_the_sum():
    report, out = two_products(1 << 9)
    assert report.ok
    assert (out[0] == 16).all()
