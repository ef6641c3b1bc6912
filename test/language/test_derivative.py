"""`T.derivative`, against derivatives in closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
import tilewright.language as T

X = np.linspace(-2, 2, 32, dtype=np.float32)
CASES = [
    (lambda x: x * x * x - 2 * x, 3 * X**2 - 2),
    (lambda x: T.sin(x * x), 2 * X * np.cos(X**2)),
    (lambda x: x / (1 + x * x), (1 - X**2) / (1 + X**2) ** 2),
    (lambda x: T.log1p(T.exp(x)), 1 / (1 + np.exp(-X))),
    (lambda x: 3 * T.tanh(x / 3), np.cosh(X / 3) ** -2),
    (lambda x: T.if_then_else(x > 0, x * x, -x), np.where(X > 0, 2 * X, -1)),
    (lambda x: T.max(x, 0.5), X > 0.5),
    (lambda x: x * T.floor(x), np.floor(X)),
]


def test_known_derivatives(apply):
    slopes = apply(lambda x: tuple(T.derivative(function(x), x) for function, _ in CASES), X)
    for slope, (_, expected) in zip(slopes, CASES, strict=True):
        assert_allclose(slope, expected, rtol=1e-5, atol=1e-6)


def test_another_loaded_number_is_a_constant(apply):
    y = X[::-1] + 3
    by_x, by_y = apply(lambda x, y: tuple(T.derivative(x * x * y, each) for each in (x, y)), X, y)
    assert_allclose(by_x, 2 * X * y, rtol=1e-6)
    assert_allclose(by_y, X * X, rtol=1e-6)


def test_an_integer_is_refused(apply):
    with pytest.raises(tw.CompileError, match="with respect to a float"):
        apply(lambda n: T.derivative(n * 0.5, n), np.arange(32, dtype=np.int32))


def test_a_variable_is_refused(apply):
    def through_a_variable(x):
        square = T.alloc_var("float32", x * x)
        return T.derivative(square + x, x)

    with pytest.raises(tw.CompileError, match="through a variable"):
        apply(through_a_variable, X)
