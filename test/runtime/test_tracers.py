"""Kernels, `tw.jit` functions and operators inside `torch.compile` and `jax.jit`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
import tilewright.language as T

offset = 0


def mapped(x, factor: T.float32, function=None, tile=32):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    out = T.empty((n,), "float32")
    with T.Kernel(T.ceildiv(n, tile), threads=32) as block:
        for i in T.Parallel(tile):
            value = x[block * tile + i] * factor + offset
            out[block * tile + i] = value if function is None else function(value)
    return out


def doubler(size, dtype="float32"):
    @T.prim_func
    def double(x: T.Tensor((size,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                x[i] *= 2

    return double


def square(x):
    return x * x


def negate(x):
    return -x


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.utils._triton.has_triton.cache_clear()  # It may have been asked under the fake driver.
    return torch


@pytest.fixture
def count_to(torch):
    return lambda n: torch.arange(float(n), device="cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def compiled(torch):
    def compiled(function, **options):
        backend = "inductor" if torch.cuda.is_available() else "aot_eager"
        return torch.compile(function, fullgraph=True, backend=backend, **options)

    return compiled


def test_calls_are_traced_whole_and_dynamo_sees_no_compiler(torch, compiled, count_to, axpy):
    function, factory, kernel = tw.jit(mapped), tw.jit(doubler), tw.compile(axpy, out_idx=-1)

    def model(x):
        y = function(x + 1, 2.0, tile=64)
        factory(y.shape[0], dtype=torch.float32)(y)
        return kernel(0.5, y, x) - 2

    counters = torch._dynamo.utils.counters
    counters.clear()
    for size in (8, 8, 12):
        assert torch.equal(compiled(model)(x := count_to(size)), 3 * x)
    assert counters["frames"]["total"] <= 2 and not counters["graph_break"]


def test_dynamic_sizes_share_one_graph(torch, compiled, count_to):
    function = tw.jit(mapped)
    model = compiled(lambda x: function(x, 3.0) + 1, dynamic=True)
    assert torch.equal(model(x := count_to(8)), 3 * x + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(model(x := count_to(70)), 3 * x + 1)


def test_a_graph_follows_what_its_function_reads(torch, compiled, count_to, monkeypatch):
    first, second, x = tw.jit(mapped), tw.jit(mapped), count_to(8)
    model = compiled(lambda x, callee, function: callee(x, 1.0, function))
    for value in (0, 5):
        monkeypatch.setitem(globals(), "offset", value)
        for callee, function in ((first, square), (first, negate), (second, square)):
            assert torch.equal(model(x, callee, function), function(x + value))


def test_a_graph_refuses_outputs_that_have_changed(torch, compiled, count_to):
    size = [4]

    @tw.jit
    def ones(x: T.Tensor((8,), "float32")):
        out = T.empty((size[0],), "float32")
        with T.Kernel(1, threads=32):
            T.fill(out, x[1])
        return out

    model = compiled(lambda x: ones(x) + 1)
    assert model(count_to(8)).tolist() == [2] * 4
    size[0] = 6
    with pytest.raises(tw.LaunchError, match="since its graph was compiled"):
        model(count_to(8))


def test_a_tuned_function_is_traced_whole(torch, compiled, count_to):
    function = tw.autotune(configs={"tile": [32]}, warmup=1, rep=1)(tw.jit(mapped))
    function(x := count_to(8), 1.0)
    assert torch.equal(compiled(lambda x: function(x, 2.0))(x), 2 * x)


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def test_kernels_run_under_jax(jax, axpy):
    function, kernel = tw.jit(mapped), tw.compile(axpy, out_idx=-1)
    model = jax.jit(lambda x: kernel(2.0, function(x + 1, 3.0), np.ones(40, "f4")) - 7)
    x = jax.numpy.arange(40.0)
    assert_array_equal([model(x), model(-x)], [6 * x, -6 * x])
    assert_array_equal(jax.vmap(model)(jax.numpy.stack([x, 2 * x])), [6 * x, 12 * x])


def test_operators_run_under_jax(jax):
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape).astype("f2") for shape in ((2, 3, 64), (32, 64)))

    def layer(x, weight):
        return tw.ops.softmax(tw.ops.matmul(x, weight, transpose_b=True, out_dtype="float32"))

    logits = x.astype("f8") @ weight.T.astype("f8")
    expected = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    assert_allclose(jax.jit(layer)(x, weight), expected, atol=1e-4)


def test_what_jax_cannot_do_is_refused(jax, axpy):
    x = jax.numpy.ones(8)
    with pytest.raises(tw.LaunchError, match="`out`: it is read-only"):
        jax.jit(lambda x: tw.compile(axpy)(1.0, x, x, x))(x)
    with pytest.raises(tw.LaunchError, match="`a`: it is traced, and a scalar must be"):
        jax.jit(tw.compile(axpy, out_idx=-1))(1.0, x, x)
    with pytest.raises(tw.LaunchError, match="`y`: its shape is"):
        jax.jit(lambda x: tw.compile(axpy, out_idx=-1)(1.0, x, x[:4]))(x)


def test_a_graph_does_not_depend_on_the_table_of_modules(torch, count_to, axpy):
    """It changes while Dynamo reads it."""
    kernel = tw.compile(axpy, out_idx=-1)
    found = torch._dynamo.explain(lambda x: tw.ops.softmax(kernel(1.0, x, x)))(count_to(8))
    assert found.graph_count == 1
    assert not [
        guard.name for guard in found.out_guards if "sys" in guard.name and "modules" in guard.name
    ]
