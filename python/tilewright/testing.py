"""Comparisons and pytest markers for kernel tests, under TileLang's names."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import math
import operator
import random
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright.runtime import driver
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import framework_of

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

__all__ = [
    "assert_close",
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_package",
    "set_random_seed",
    "torch_assert_close",
]

_TOLERANCES = {"rtol", "atol", "max_mismatched_ratio"}


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
) -> None:
    """Compares two arrays of one framework in float64. NaN matches NaN.

    The given share of the elements may differ by more than `atol + rtol * abs(expected)`.
    """
    for value in (actual, expected):
        if not hasattr(value, "shape"):
            raise AssertionError(f"only arrays are compared, and one is a {type(value).__name__}")
    shape = tuple(expected.shape)
    if tuple(actual.shape) != shape:
        raise AssertionError(f"the shape is {tuple(actual.shape)}, and {shape} was expected")
    got, want = _flat_float64(actual), _flat_float64(expected)
    with np.errstate(invalid="ignore"):
        near = (abs(got - want) <= atol + rtol * abs(want)) & (abs(want) < math.inf)
    wrong = ~(near | (got == want) | ((got != got) & (want != want)))
    if (count := int(wrong.sum())) > max_mismatched_ratio * len(wrong):
        first = int((wrong * 1).argmax())
        raise AssertionError(
            f"{count} of {len(wrong)} elements differ beyond rtol={rtol} and atol={atol}; the "
            f"first is at {list(map(int, np.unravel_index(first, shape)))}, which is "
            f"{float(got[first]):g} where {float(want[first]):g} was expected"
        )


def torch_assert_close(tensor_a: Any, tensor_b: Any, *tolerances: float, **options: Any) -> None:
    """`assert_close`. Of TileLang's keywords it heeds only the tolerances."""
    kept = {name: options[name] for name in options.keys() & _TOLERANCES}
    assert_close(tensor_a, tensor_b, *tolerances, **kept)


def assert_outputs_close(
    actual: Sequence[Any],
    expected: Sequence[Any],
    rtol: float = 1e-2,
    atol: float = 1e-2,
    max_mismatched_ratio: float = 0.01,
) -> None:
    """An expected output of None is not compared."""
    if len(actual) != len(expected):
        raise AssertionError(f"the kernel has {len(actual)} outputs, the reference {len(expected)}")
    for got, want in zip(actual, expected, strict=True):
        if want is not None:
            assert_close(got, want, rtol, atol, max_mismatched_ratio)


def outputs_of(
    kernel: Kernel, args: Sequence[Any], reference: Callable[..., Any] | None = None
) -> list[Any]:
    """What the kernel, or a reference in its place, returns; failing that, what it writes.

    The arguments that the kernel writes are copied first.
    """
    copies = spare_copies(kernel, args)
    result = (reference or kernel)(*copies)
    if result is None:
        return [copy for copy, arg in zip(copies, args, strict=True) if copy is not arg]
    return list(result) if isinstance(result, list | tuple) else [result]


def spare_copies(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """The arguments, with copies in place of those that the kernel writes."""
    names = [param.name for param in passed_params(kernel.program)]
    written = {index for index, name in enumerate(names) if name in kernel.written}
    return [
        framework_of(arg).copy(arg) if index in written else arg for index, arg in enumerate(args)
    ]


def _flat_float64(array: Any) -> Any:
    wide = array.detach().double() if hasattr(array, "detach") else array.astype(float)
    return wide.reshape(-1)


def set_random_seed(seed: int = 42) -> None:
    """Seeds Python, NumPy and, if it has been imported, PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def main() -> None:
    """Runs pytest on the file that calls it."""
    import pytest

    sys.exit(pytest.main([inspect.stack()[1].filename, *sys.argv[1:]]))


def _skip_unless(condition: bool, needed: str) -> Any:
    import pytest

    return pytest.mark.skipif(not condition, reason=f"needs {needed}")


def requires_cuda(test: Callable[..., Any]) -> Any:
    return _skip_unless(bool(driver.devices()), "a GPU")(test)


def requires_package(*names: str) -> Any:
    return _skip_unless(all(map(importlib.util.find_spec, names)), ", ".join(names))


def requires_cuda_compute_version(major: int, minor: int = 0, mode: str = "ge") -> Any:
    """`mode` is `ge`, `gt`, `eq`, `le` or `lt`."""
    gpu = driver.default_device()
    fits = gpu is not None and getattr(operator, mode)(gpu.capability, (major, minor))
    return _skip_unless(fits, f"a GPU whose compute capability is {mode} {major}.{minor}")


requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
