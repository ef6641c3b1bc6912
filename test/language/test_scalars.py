"""Arithmetic, promotion and the maths library."""

import itertools
import math
import operator

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]


def edges(dtype):
    least, greatest = dtype.limits
    numbers = {least, least + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 64, greatest - 1, greatest}
    return sorted(n for n in numbers if dtype.holds(n))


def columns(left, right, keep=lambda a, b: True):
    pairs = [pair for pair in itertools.product(edges(left), edges(right)) if keep(*pair)]
    xs, ys = zip(*pairs, strict=True)
    return pairs, np.array(xs, left.numpy), np.array(ys, right.numpy)


def wrapped(number, dtype):
    return (number - dtype.limits[0]) % (1 << dtype.bits) + dtype.limits[0]


@pytest.mark.parametrize("dtype", [T.int8, T.uint8, T.int16, T.int32, T.uint32, T.int64, T.uint64])
def test_integers_are_pythons_wrapped_to_their_type(apply, dtype):
    rules = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    rules += [operator.and_, operator.or_, operator.xor, lambda a, b: -a, lambda a, b: ~a]
    rules += [lambda a, b: abs(a), lambda a, b: a << (b & 127), lambda a, b: a >> (b & 127)]
    rules += [T.min, T.max]
    pairs, xs, ys = columns(dtype, dtype, lambda a, b: b != 0 and (a, b) != (dtype.limits[0], -1))

    def run(a, b):
        return tuple(dtype(rule(a, b)) for rule in rules)

    for number, (got, rule) in enumerate(zip(apply(run, xs, ys), rules, strict=True)):
        assert got.tolist() == [wrapped(rule(a, b), dtype) for a, b in pairs], number


@pytest.mark.parametrize(
    ("left", "right"),
    [(T.int8, T.uint8), (T.int32, T.uint32), (T.uint64, T.int64), (T.int8, T.uint64)],
)
def test_signed_and_unsigned_compare_by_value(apply, left, right):
    pairs, xs, ys = columns(left, right)
    results = apply(lambda a, b: tuple(rule(a, b) for rule in COMPARISONS), xs, ys)
    for got, rule in zip(results, COMPARISONS, strict=True):
        assert got.tolist() == [rule(a, b) for a, b in pairs]


def test_division_toward_zero_and_upward(apply):
    pairs, xs, ys = columns(T.int16, T.int16, lambda a, b: b not in (0, -1))
    rules = T.truncdiv, T.truncmod, T.ceildiv
    quotients, rests, ceilings = apply(lambda a, b: tuple(f(a, b) for f in rules), xs, ys)
    assert ceilings.tolist() == [math.ceil(a / b) for a, b in pairs]
    assert quotients.tolist() == [int(a / b) for a, b in pairs]
    assert rests.tolist() == [int(math.fmod(a, b)) for a, b in pairs]


def test_float_operators_are_pythons(apply):
    numbers = [-7.5, -2.0, -0.25, 0.75, 2.0, 3.0, 1e9]
    pairs = list(itertools.product(numbers, numbers))
    rules = [operator.truediv, operator.floordiv, operator.mod, *COMPARISONS]
    xs, ys = np.array(pairs).T.copy()
    results = apply(lambda a, b: tuple(rule(a, b) for rule in rules), xs, ys)
    for got, rule in zip(results, rules, strict=True):
        assert got.tolist() == [rule(a, b) for a, b in pairs]


def test_nan_compares_unequal_and_loses_to_numbers(apply):
    xs, ys = np.array([[np.nan, 1, np.nan, np.inf], [1, np.nan, np.nan, 2]], np.float32)

    def run(a, b):
        return a != b, a <= b, T.max(a, b), T.min(a, b), T.isnan(a), T.isinf(a), T.isfinite(a)

    want = [xs != ys, xs <= ys, np.fmax(xs, ys), np.fmin(xs, ys)]
    np.testing.assert_equal(
        list(apply(run, xs, ys)), [*want, np.isnan(xs), np.isinf(xs), np.isfinite(xs)]
    )


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (T.bool, T.bool, T.int32),
        (T.bool, T.float16, T.float16),
        (T.int8, T.int8, T.int8),
        (T.int8, T.uint8, T.uint8),
        (T.uint8, T.int16, T.int16),
        (T.uint32, T.int64, T.int64),
        (T.int32, T.float16, T.float32),
        (T.float16, T.float16, T.float16),
        (T.float16, T.bfloat16, T.float32),
        (T.float8_e4m3fn, T.float8_e4m3fn, T.float32),
        (T.int64, T.float64, T.float64),
        (T.int8, 1, T.int32),
        (T.uint32, 1, T.uint32),
        (T.uint32, -1, T.int64),
        (T.int32, 2**40, T.int64),
        (T.float16, 2, T.float16),
        (T.float16, 4097, T.float32),
        (T.float16, 0.1, T.float32),
        (T.float64, 0.1, T.float64),
    ],
)
def test_promotion(left, right, result):
    with T.Builder() as builder:
        a = builder.scalar("a", left)
        b = builder.scalar("b", right) if isinstance(right, str) else right
        assert (a * b).dtype == (b + a).dtype == result


IN_PYTHON_TOO = """exp expm1 log log2 log10 log1p sqrt erf erfc
    sin cos tan asin acos atan sinh cosh tanh asinh atanh"""
FUNCTIONS = {
    **{name: getattr(math, name) for name in IN_PYTHON_TOO.split()},
    "exp2": lambda x: 2**x,
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: x**-0.5,
    "cbrt": lambda x: x ** (1 / 3),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}


@pytest.mark.parametrize("dtype", [T.float16, T.float32, T.float64])
def test_maths_library(apply, dtype):
    xs = np.linspace(0.05, 0.95, 64).astype(dtype.numpy)
    results = apply(lambda x: tuple(getattr(T, name)(x) for name in FUNCTIONS), xs)
    for got, (name, rule) in zip(results, FUNCTIONS.items(), strict=True):
        assert got.dtype == dtype.numpy
        want = [rule(x) for x in xs.tolist()]
        np.testing.assert_allclose(got, want, 4 * np.finfo(dtype.numpy).eps, err_msg=name)


def test_functions_of_several_arguments(apply):
    xs, ys = np.array([[3, -1.5, 1e30, 0], [4, 2, 1e30, -2]], np.float32)

    def run(x, y):
        return T.hypot(x, y), T.atan2(x, y), T.copysign(x, y), T.clamp(x, -1, 2), T.pow(2, -abs(y))

    want = np.hypot(xs, ys), np.arctan2(xs, ys), np.copysign(xs, ys), xs.clip(-1, 2), 2 ** -abs(ys)
    np.testing.assert_allclose(apply(run, xs, ys), want, 1e-6)


def test_rounding(apply):
    xs = np.arange(-3, 3, 0.25, np.float32)

    def run(x):
        return T.floor(x), T.ceil(x), T.trunc(x), T.round(x), T.round(x, "ties-away-from-zero")

    away = np.copysign(np.floor(abs(xs) + 0.5), xs)
    want = np.floor(xs), np.ceil(xs), np.trunc(xs), np.round(xs), away
    np.testing.assert_array_equal(apply(run, xs), want)


def test_directed_rounding(apply):
    def run(x):
        return tuple(T.ieee_fdiv(x, 3, mode) for mode in ("rd", "rz", "ru"))

    down, toward_zero, up = apply(run, np.array([1, -1], np.float32))
    assert (down < np.array([1, -1]) / 3).all()
    np.testing.assert_array_equal(np.nextafter(down, np.inf), up)
    assert toward_zero.tolist() == [down[0], up[1]]


@pytest.mark.parametrize("dtype", [T.int8, T.uint32, T.int64])
def test_bit_counts(apply, dtype):
    values = np.array(edges(dtype), dtype.numpy)
    ones, zeros, lowest = apply(lambda x: (T.popcount(x), T.clz(x), T.__ffs(x)), values)
    patterns = [n % (1 << dtype.bits) for n in edges(dtype)]
    assert lowest.tolist() == [(n & -n).bit_length() for n in patterns]
    assert ones.tolist() == [n.bit_count() for n in patterns]
    assert zeros.tolist() == [dtype.bits - n.bit_length() for n in patterns]


def test_fast_maths_is_opt_in(launch):
    def kernel(function, **configs):
        @T.prim_func
        def main(x: T.Tensor(32, "float32")):
            with T.Kernel(1, threads=32):
                for i in T.Parallel(32):
                    x[i] = function(x[i])

        return tw.compile(main, pass_configs=configs)

    kernels = [kernel(T.log), kernel(T.__log), kernel(T.log, **{"tl.enable_fast_math": True})]
    assert ["lg2.approx" in k.get_kernel_source() for k in kernels] == [False, True, True]
    for each in kernels:
        launch(each, x := np.arange(2, 34, dtype=np.float32))
        np.testing.assert_allclose(x, np.log(np.arange(2, 34)), 1e-5)


def test_directed_rounding_brackets_the_exact_result(apply):
    xs, ys = np.array([0.1, 7.3, 1e-9], np.float32), np.array([3, 7, 11], np.uint32)

    def run(x, y):
        forms = [
            (T.ieee_sub, x, y),
            (T.ieee_mul, x, y),
            (T.ieee_fmaf, x, y, x * 1024),
            (T.ieee_frcp, y),
            (T.ieee_fsqrt, y),
        ]
        return tuple(f(*args, mode) for f, *args in forms for mode in ("rd", "ru"))

    results, x, y = apply(run, xs, ys), xs.astype(float), ys.astype(float)
    exact = [x - y, x * y, x * y + x * 1024, 1 / y, np.sqrt(y)]
    for low, high, want in zip(results[::2], results[1::2], exact, strict=True):
        assert ((low <= want) & (want <= high) & (high <= np.nextafter(low, np.inf))).all()


def test_a_negative_run_time_count_shifts_everything_out(launch):
    @T.prim_func
    def main(counts: T.Tensor(4, "int32"), out: T.Tensor((4, 4), "int32")):
        with T.Kernel(1, threads=1):
            for i in T.unroll(4):
                out[0, i], out[1, i] = 2 ** counts[i], 2 ** (i - 2)
                out[2, i], out[3, i] = 8 >> (i - 2), -8 >> (i - 2)

    out = np.full((4, 4), 77, np.int32)
    launch(main, np.arange(-2, 2, dtype=np.int32), out)
    assert out.tolist() == [[0, 0, 1, 2], [0, 0, 1, 2], [0, 0, 8, 4], [-1, -1, -8, -4]]


def test_a_literal_and_an_equal_typed_number_merge_to_that_type(launch):
    @T.prim_func
    def main(x: T.Tensor(1, "int32"), out: T.Tensor(1, "int64")):
        with T.Kernel(1, threads=1):
            one = 1 if x[0] > 0 else T.int64(1)
            out[0] = one * x[0] * x[0]

    assert launch(main, np.array([1 << 20], np.int32), out_idx=1).tolist() == [1 << 40]
