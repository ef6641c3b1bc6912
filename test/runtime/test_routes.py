"""A route that was recorded from one call launches, for any other, what Python would."""

import copy
import math
import pickle
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
import tilewright.language as T
from tilewright import symbolic
from tilewright.runtime import _launcher, description, routes
from tilewright.runtime.kernel import intercepting
from tilewright.runtime.placeholders import Recording, outline_of

STEPS = {
    "+": lambda a, b: a + b,
    "-": lambda a, b: 3 - a - b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // (b | 1),
    "%": lambda a, b: a % (b | 1) + a % 8 + a // 4,
    "shifts": lambda a, b: (a << (b & 7)) ^ (a >> (b & 3)),
    "extremes": lambda a, b: symbolic.minimum(a, b, 5) + symbolic.maximum(a, b) + abs(a),
    "select": lambda a, b: symbolic.select((a < b) | (a == 2) & (b != 0), a, b),
    "branch": lambda a, b: a + 1 if a >= b and b else max(a, 0),
    "pin": lambda a, b: (4, 9, 2)[a % 3] + b,
    "power": lambda a, b: tw.next_power_of_2(a) + b.bit_length(),
    "ratio": lambda a, b: math.ceil(a / (b | 1)) + symbolic.integer(b / 3) + math.floor(a / 2 + 1),
}
numbers = st.tuples(st.integers(-9, 9), st.integers(-9, 9))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(list(STEPS)), max_size=4), numbers, st.lists(numbers, max_size=20))
def test_the_launcher_computes_what_python_does_wherever_the_guards_hold(steps, hints, others):
    def run(a, b):
        for step in steps:
            a, b = b, STEPS[step](a, b)
        return b

    def table(recording):
        found = _launcher.Routes(False)
        found.add([], description.guards_of(recording), [], run, 0)
        return lambda *row: bool(found.first_without([], np.array([row]), 0))

    recording = Recording()
    a, b, answer = map(recording.symbols.variable, (*hints, run(*hints)))
    result = run(a, b)
    is_on_route = table(recording)
    assert result == answer
    agrees = table(recording)
    assert agrees(*hints, run(*hints))
    for pair in others:
        assert agrees(*pair, run(*pair)) == is_on_route(*pair, 0)
        assert not agrees(*pair, run(*pair) + 1)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 2)), max_size=4), st.randoms())
def test_a_placeholder_is_reshaped_as_numpy_would(dims, generator):
    array = np.zeros([n * step for n, step in dims])[(*(slice(0, None, x) for _, x in dims), ...)]
    array = array.transpose(generator.sample(range(len(dims)), len(dims)))
    shape, left = [], array.size
    for _ in range(generator.randrange(4)):
        shape.append(generator.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= shape[-1]
    theirs, ours = array.reshape(*shape, -1), outline_of(array).reshape(*shape, -1)
    assert (ours.shape, not ours.recording.obstacle) == (
        theirs.shape,
        np.shares_memory(array, theirs),
    )
    for size, stride, expected in zip(ours.shape, ours.stride(), theirs.strides, strict=True):
        assert size == 1 or 8 * stride == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_scalars_are_rounded_as_numpy_rounds_them(fake_driver, fake_cupy, monkeypatch, dtype):
    @T.prim_func
    def store(value: getattr(T, dtype), out: T.Tensor((1,), dtype)):
        with T.Kernel(1, threads=1):
            out[0] = value

    kernel, out, generator = tw.compile(store), fake_cupy.empty((1,), dtype), random.Random(0)
    values = [0.0, -0.0, math.inf, 65519.9, 65520.0, 1e39, 2**-25, 3 * 2**-25, 1 + 2**-11, 7, True]
    values += [generator.uniform(-2, 2) * 2.0 ** generator.randint(-140, 20) for _ in range(300)]
    seen = fake_driver.logging(monkeypatch)
    for value in values:
        kernel(value, out)
        with np.errstate(over="ignore"):
            assert np.array(value, dtype).tobytes() in seen.pop()[-1], value
    kernel(math.nan, out)
    assert any(
        np.isnan(np.frombuffer(x, dtype)[0])
        for x in seen.pop()[-1]
        if isinstance(x, bytes) and len(x) == out.dtype.itemsize
    )


def products(make, pick):
    m, leading = pick([1, 2, 7, 8, 9, 15]), pick([(), (), (1,)])
    a = make(*leading, m, 64 + 8 * pick([0, 1]))[..., :64]
    out = make(*leading, m, 64) if m > 8 else None
    return tw.ops.matmul, (a, make(64, 64)), {"transpose_b": True, "out": out, "residual": out}


def caches(make, pick):
    batch, width, pages = pick([1, 2, 3, 5]), pick([1, 4, 30, 100]), pick([2, 9])
    q, cache = make(batch, 6, 64)[:, :2], (pages, 16, 1, 64)
    indices = make(batch, width, dtype="i4"), make(batch, dtype="i4")
    return tw.ops.paged_attention, (q, make(*cache), make(*cache), *indices), {}


def rows(make, pick):
    x = make(pick([1, 2, 3]), pick([0, 1, 5]), 2 * pick([40, 48, 64]))
    x = x[..., :: pick([1, 1, 2])]
    return tw.ops.rms_norm, (x, make(x.shape[-1])), {"eps": pick([1e-6, 0.5])}


@pytest.mark.parametrize("case", [products, caches, rows])
@pytest.mark.slow("caches")
def test_operators_launch_the_same_by_routes_and_by_python(
    fake_driver, fake_cupy, monkeypatch, case
):
    def make(*shape, dtype="f2"):
        return fake_cupy.empty(shape, dtype)

    def launches(operator, args, keywords):
        seen.clear()
        result = operator(*args, **keywords)
        arrays = [x for x in (*args, *keywords.values(), result) if hasattr(x, "host")]
        places = {x.data.ptr: number for number, x in reversed(list(enumerate(arrays)))}
        return result.shape, [
            (*launch, [places.get(x, "scratch") if type(x) is int else x for x in parameters])
            for *launch, parameters in seen
        ]

    seen, generator, recorded = fake_driver.logging(monkeypatch), random.Random(0), []
    usual = routes.record
    monkeypatch.setattr(routes, "record", lambda *args: recorded.append(usual(*args)))
    for _ in range(60):
        call = case(make, generator.choice)
        routed = launches(*call)
        _launcher.bypass(True)
        try:
            assert launches(*call) == routed
        finally:
            _launcher.bypass(False)
    assert 0 < len(recorded) < 50


def test_a_trace_sees_a_call_that_has_a_route(cupy, axpy, ints):
    kernel, x = tw.compile(axpy, out_idx=-1), cupy.asarray(ints(8))
    kernel(1.0, x, x)
    seen = []
    with intercepting(lambda *call: seen.append(call)):
        kernel(2.0, x, x)
    assert seen == [(kernel, (2.0, x, x))]
    np.testing.assert_array_equal(kernel(2.0, x, x).get(), 3 * x.get())


def test_a_new_seed_is_no_new_route(fake_driver, fake_cupy, monkeypatch):
    seen, q = fake_driver.logging(monkeypatch), fake_cupy.empty((1, 1, 32, 16), "f2")
    tw.ops.attention(q, q, q, dropout=0.5, seed=1)
    monkeypatch.setattr(routes, "record", None)
    tw.ops.attention(q, q, q, dropout=0.5, seed=2)
    assert len(seen) == 2


def test_a_kernel_that_has_routes_can_be_copied(cupy, axpy, ints):
    kernel, x = tw.compile(axpy, out_idx=-1), cupy.asarray(ints(8))
    kernel(1.0, x, x)
    for twin in (copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(twin(2.0, x, x).get(), 3 * x.get())
        assert twin.token != kernel.token
