"""The default comparison lets rounding pass, and nothing else."""

import functools

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.comparison import Tolerance, compare
from tilewright.testing import assert_close, torch_assert_close

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
AS_IN_EXAMPLES = {"rtol": 1e-2, "atol": 1e-2}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f4")


def rounded(values, dtype):
    return values.astype(dtype).astype("f4")


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def convert(request):
    if request.param == "numpy":
        return np.asarray
    torch = pytest.importorskip("torch")

    def convert(array):
        data = torch.from_numpy(np.ascontiguousarray(array).view("u1"))
        tensor = data.view(getattr(torch, array.dtype.name))
        return tensor.cuda() if request.param == "cuda" else tensor

    return convert


@pytest.fixture
def verdict(convert):
    """The complaint with the defaults of the profiler and the autotuner, or None."""

    def verdict(actual, expected, **options):
        try:
            compare(convert(actual), convert(expected), Tolerance(**options))
        except AssertionError as error:
            return str(error)
        return None

    return verdict


def altered(values, index, new):
    values = values.copy()
    values[index] = new
    return values


@pytest.mark.parametrize("options", [{}, AS_IN_EXAMPLES])
def test_a_few_wrong_elements_are_too_many(verdict, options):
    want = normal(512, 64)
    want[3, 5] = 1
    for value in (np.nan, np.inf, -np.inf):
        assert "no rounding error" in verdict(altered(want, (3, 5), value), want, **options)
        assert "no rounding error" in verdict(want, altered(want, (3, 5), value), **options)
        assert not verdict(*[altered(want, (3, 5), value)] * 2, **options)
    for value in (0, 1.25, -1, 1e6):
        assert "at [3, 5]" in verdict(altered(want, (3, 5), value), want, **options)
    assert verdict(altered(want, 511, 0), want, **options)
    assert "most of a row" in verdict(altered(want, 7, want[7] * 1.12), want, **options)
    assert not verdict(altered(want, (3, 5), 1.05), want, **options)


@pytest.mark.parametrize("scale", [1e-30, 1e-6, 1e-3, 1, 1e6])
def test_the_verdict_is_the_same_at_every_scale(verdict, scale):
    for want in (normal(256, 32) * scale, np.full(8, scale, "f4"), np.full(1, scale, "f4")):
        assert not verdict(want * 1.002, want)
        for factor in (0, -1, 1.05, 0.95, 2):
            assert verdict(want * factor, want), factor
    want = normal(256, 32) * scale
    assert verdict(normal(256, 32, seed=1) * scale, want)
    assert verdict(altered(want, 9, 0), want)


def test_large_values_hide_no_errors_in_the_others(verdict):
    masked = np.where(np.tri(256, k=-64), normal(256, 256), np.float32(-1e30))
    masked[200, 3] = 1
    assert verdict(altered(masked, (200, 3), 0.5), masked)
    uneven = normal(256, 64) * np.logspace(-2, 2, 256, dtype="f4")[:, None]
    assert "most of a row" in verdict(altered(uneven, 64, 0), uneven)
    assert "most of a row" in verdict(altered(uneven, 64, 0).T, uneven.T)
    assert verdict(np.full(8, 1e-3, "f4"), np.zeros(8, "f4"))
    assert not verdict(np.full(8, 1e-7, "f4"), np.zeros(8, "f4"))


@pytest.mark.parametrize("large", [np.s_[0, 0], np.s_[0], np.s_[:, 0]])
def test_small_values_beside_large_ones_count(verdict, large):
    small = 1e-5 * normal(128, 128)
    want = altered(small, large, 100)
    assert not verdict(want * 1.002, want)
    assert not verdict(want.astype(BF16), want)
    for wrong in (0 * small, -small, altered(small, 99, 0), altered(small, 99, -small[99])):
        assert verdict(altered(wrong, large, 100), want)
        assert verdict(altered(wrong, large, 100).T, want.T)


def test_only_underflow_makes_a_row_zero(verdict):
    want = altered(normal(256, 64), 9, 1e-4)
    assert "whole row" in verdict(altered(want, 9, 0), want)
    assert "whole row" in verdict(altered(want, 9, 0).T, want.T)
    assert not verdict(altered(want, 9, 0), want, atol=1e-3)
    want[9] = 1e-8
    assert not verdict(rounded(want, "f2"), want)


def attention(causal, scores_dtype, weights_dtype, size=512):
    q, k, v = (rounded(normal(size, 64, seed=seed), BF16) for seed in range(3))
    scores = rounded(q @ k.T / 8, scores_dtype)
    scores = np.where(np.tri(size), scores, -np.inf) if causal else scores
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return (rounded(weights, weights_dtype) @ v / weights.sum(1, keepdims=True)).astype("f4")


@functools.cache
def honest_results():
    a, b = (rounded(normal(256, 1024, seed=seed), BF16) for seed in range(2))
    b[::50] *= 30
    exact = a @ b.T
    halves = (a[:, part] @ b[:, part].T for part in (slice(512), slice(512, None)))
    split = sum(half.astype("f2") for half in halves)
    logits = np.exp(8 * normal(64, 1024))
    softmax = logits / logits.sum(1, keepdims=True)
    results = {
        "bf16 product": (exact.astype(BF16), exact),
        "small bf16 product": ((exact * 1e-6).astype(BF16), exact * 1e-6),
        "fp16 product summed in fp16": (split, exact.astype("f2")),
        "peaked softmax": (rounded(softmax, "f2"), softmax),
        "peaked softmax in e5m2": (rounded(softmax, E5M2), softmax),
        "subnormal": ((a * 2e-7).astype("f2"), a * 2e-7),
        "attention": (attention(True, "f4", BF16).astype(BF16), attention(True, BF16, BF16)),
        "fp8 attention": (attention(False, "f4", E4M3), attention(False, "f4", "f4")),
    }
    x = normal(512, 512)
    nudged = x * (1 + 1e-4 * normal(512, 512, seed=1))
    quantisers = {
        "e4m3": lambda x: (x * 90).astype(E4M3),
        "e4m3, widened": lambda x: rounded(x * 90, E4M3),
        "e4m3, scaled back": lambda x: rounded(x * 90, E4M3) / 90,
        "e5m2": lambda x: x.astype(E5M2),
        "e5m2, widened": lambda x: rounded(x, E5M2),
        "fp4, widened": lambda x: rounded(x * 2, ml_dtypes.float4_e2m1fn),
        "int8": lambda x: np.rint(x * 25).astype("i1"),
        "int4, widened": lambda x: np.rint(x * 3).clip(-8, 7),
    }
    return results | {name: (each(nudged), each(x)) for name, each in quantisers.items()}


@pytest.mark.parametrize("options", [{}, AS_IN_EXAMPLES])
def test_honest_rounding_passes(verdict, options):
    found = {name: verdict(*pair, **options) for name, pair in honest_results().items()}
    assert {name: complaint for name, complaint in found.items() if complaint} == {}


@pytest.mark.parametrize(
    ("dtype", "value"), [("i2", 1000), ("i4", 2**30), ("i8", -(2**62)), ("u8", 2**64 - 2)]
)
def test_integers_are_exact(verdict, dtype, value):
    want = np.full(4096, value, dtype)
    assert not verdict(want, want)
    got = altered(want, 7, value + 1)
    assert f"at [7], which is {value + 1} where {value} was" in verdict(got, want)
    assert not verdict(got, want, atol=1)


def test_bytes_and_booleans(verdict):
    want = np.ones(4096, "i1")
    assert verdict(altered(want, 7, 3), want)
    assert verdict(want + 1, want)
    assert verdict(altered(want, 7, 0).view(bool), want.view(bool))
    assert verdict(altered(want, 7, -91).view(bool), want.view(bool))
    assert verdict(np.full(4096, 1001, "i4"), np.full(4096, 1000, "f4"))
    assert not verdict(np.full(4096, 2**26 + 1, "i4"), np.full(4096, 2**26, "f4"))
    assert verdict(np.array([-1], "i8"), np.array([2**64 - 1], "u8"))


def test_tolerances_that_are_given_are_kept(verdict):
    want = normal(64, 64)
    assert not verdict(altered(want, 0, 9), want, max_mismatched_ratio=0.02)
    assert not verdict(0 * want, 1e-4 * want, atol=1e-2)
    assert verdict(altered(want, (0, 1), want[0, 1] + 0.03), want, max_mismatched_ratio=0)
    assert verdict(altered(want, (0, 1), want[0, 1] + 0.03), want, rtol=1e-5, atol=1e-5)
    assert verdict(altered(want, (0, 1), want[0, 1] + 1e-6), want, rtol=0, atol=0)


@pytest.mark.parametrize("check", [assert_close, torch_assert_close])
def test_the_public_comparisons(check):
    want = altered(normal(4096, 4), 5, np.nan)
    check(want, want)
    check(np.float32(1), np.array(1.001))
    check(np.zeros((0, 3)), np.zeros((0, 3)))
    for got, expected, options in [
        (want, want, {"equal_nan": False}),
        (altered(want, 9, 0), want, AS_IN_EXAMPLES),
        (0 * want, 1e-5 * want, {}),
        (np.array([1 + 1j]), np.array([1 - 1j]), {}),
    ]:
        with pytest.raises(AssertionError, match="elements differ"):
            check(got, expected, **options)
    with pytest.raises(TypeError, match="max_mismatch"):
        check(want, want, max_mismatch=0)


def copier(rows, dtype="float32", out_idx=1):
    @T.prim_func
    def copy(x: T.Tensor((256, 4), dtype), y: T.Tensor((256, 4), dtype)):
        with T.Kernel(1):
            T.copy(x[:rows, :], y[:rows, :])

    return tw.compile(copy, out_idx=out_idx).get_profiler()


@pytest.mark.parametrize(("dtype", "value"), [("float32", 1), ("int32", -1), ("bool", True)])
@pytest.mark.parametrize("backend", ["default", "fake_driver"])
def test_a_profiler_notices_an_unwritten_row(request, backend, dtype, value):
    if backend == "fake_driver":
        request.getfixturevalue(backend)
    inputs = [np.full((256, 4), value, dtype)]
    whole, partial = copier(256, dtype), copier(255, dtype)
    whole.assert_allclose(lambda x: x, inputs)
    whole.assert_consistent(1)
    with pytest.raises(AssertionError, match=r"at \[255, 0\]"):
        partial.assert_allclose(lambda x: x, inputs, **AS_IN_EXAMPLES)
    with pytest.raises(AssertionError, match=r"nothing wrote .* \[255, 0\]"):
        partial.assert_consistent(1)


@pytest.mark.gpu
def test_freed_memory_of_a_gpu_does_not_pass_for_a_result():
    inputs = [pytest.importorskip("torch").ones(256, 4, device="cuda")]
    whole, partial = copier(256), copier(255)
    for _ in range(3):
        whole.assert_allclose(lambda x: x, inputs)
        with pytest.raises(AssertionError, match=r"at \[255, 0\]"):
            partial.assert_allclose(lambda x: x, inputs)


@pytest.mark.parametrize("reference", [lambda x, y: x, lambda x, y: np.copyto(y, x)])
def test_an_argument_that_holds_the_result_already_proves_nothing(reference):
    inputs = [normal(256, 4), normal(256, 4)]
    copier(256, out_idx=None).assert_allclose(reference, inputs)
    with pytest.raises(AssertionError, match=r"at \[255, 0\]"):
        copier(255, out_idx=None).assert_allclose(reference, inputs)
    assert np.array_equal(*inputs)


def test_a_manual_check_may_return_its_verdict(convert):
    def check(result):
        profiler.manual_assert_close(lambda x: x, manual_check_prog=lambda got, want: result)

    profiler = copier(256)
    for result in (None, True, 0.0, convert(np.ones(2, bool)), [True, None]):
        check(result)
    for result in (False, np.False_, convert(np.array([True, False])), [True, False]):
        with pytest.raises(AssertionError, match="returned false"):
            check(result)
