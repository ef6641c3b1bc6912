"""Comparisons and pytest markers for kernel tests, under TileLang's names."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import operator
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.comparison import Tolerance, compare
from tilewright.runtime import driver, machine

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

_TILELANG_OPTIONS = (
    "base_name",
    "check_device",
    "check_dtype",
    "check_layout",
    "check_stride",
    "ref_name",
)


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_mismatched_ratio: float | None = None,
    equal_nan: bool = True,
) -> None:
    """Demands that two arrays differ by no more than `atol + rtol * abs(expected)`, or rounding.

    Args:
        rtol: By default 0.01, and 0 for integers.
        atol: By default 0.001, less for results of a small scale, and 0 for integers.
        max_mismatched_ratio: The share of the elements that may be anything at all. By default
            none may, and 0.1% may be rounding outliers: scattered, finite, and off by little
            beside the result's scale or by one step of its quantisation.
        equal_nan: Whether NaN matches NaN.
    """
    compare(actual, expected, Tolerance(rtol, atol, max_mismatched_ratio, equal_nan, 1e-3, 1e-3))


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float | None = None,
    atol: float | None = None,
    max_mismatched_ratio: float | None = None,
    verbose: bool = False,
    equal_nan: bool = True,
    **tilelang_options: Any,
) -> None:
    """`assert_close`. TileLang's other keywords name the tensors or compare their attributes."""
    if unknown := tilelang_options.keys() - _TILELANG_OPTIONS:
        raise TypeError(f"torch_assert_close has no option `{min(unknown)}`")
    assert_close(tensor_a, tensor_b, rtol, atol, max_mismatched_ratio, equal_nan)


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
    return _skip_unless(machine.is_checking() or bool(driver.devices()), "a GPU")(test)


def requires_package(*names: str) -> Any:
    return _skip_unless(all(map(importlib.util.find_spec, names)), ", ".join(names))


def requires_cuda_compute_version(major: int, minor: int = 0, mode: str = "ge") -> Any:
    """`mode` is `ge`, `gt`, `eq`, `le` or `lt`."""
    gpu = machine.choose("auto", None) if machine.is_checking() else driver.default_device()
    fits = gpu is not None and getattr(operator, mode)(gpu.capability, (major, minor))
    return _skip_unless(fits, f"a GPU whose compute capability is {mode} {major}.{minor}")


requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
