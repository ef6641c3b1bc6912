"""Makes up arguments for a kernel."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.program import Program, ScalarParam, Size, TensorParam
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import torch_device
from tilewright.runtime.views import Shape


class TensorSupplyType(Enum):
    """What fills made-up tensors of floats. Integers are small, unless zero or one is asked for."""

    Integer = 1
    """-2 to 2."""
    Uniform = 2
    """-1 to 1."""
    Normal = 3
    """Mean -1 and deviation 1, as in TileLang."""
    Randn = 4
    """Mean 0 and deviation 1."""
    Zero = 5
    One = 6
    Auto = 7
    """The same as `Uniform`."""


def supply(program: Program, kind: TensorSupplyType, sizes: Mapping[str, int]) -> list[Any]:
    """PyTorch's tensors if that has been imported, else NumPy's. `sizes` gives scalars too."""

    def value(size: Size, param: TensorParam) -> int:
        try:
            return size if isinstance(size, int) else size.evaluate(sizes)
        except KeyError:
            raise _unknown(program, f"`{param.name}`, which has the dynamic size {size}") from None

    def made(param: TensorParam | ScalarParam) -> Any:
        if isinstance(param, ScalarParam):
            if param.name not in sizes:
                raise _unknown(program, f"the scalar `{param.name}`")
            return sizes[param.name]
        return _laid_out(param, tuple(value(size, param) for size in param.shape), kind)

    return list(map(made, passed_params(program)))


def get_tensor_supply(kind: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function that makes up a tensor for a parameter of a static shape."""
    return lambda param: _laid_out(param, param.shape, kind)


def _unknown(program: Program, what: str) -> LaunchError:
    return LaunchError(
        f"cannot make up the arguments of {program.name}: nothing gives {what}; pass "
        "`input_tensors` to a profiler, or use `set_autotune_inputs` when tuning"
    )


def _laid_out(param: TensorParam, shape: Shape, kind: TensorSupplyType) -> Any:
    """With the static strides that the parameter declares, and no padding in the others."""
    if param.strides is None or 0 in shape:
        return _tensor(shape, param.dtype, kind)
    strides, reach = list[int](), 1
    for size, declared in zip(reversed(shape), reversed(param.strides), strict=True):
        strides.insert(0, declared if isinstance(declared, int) else reach)
        reach += (size - 1) * strides[0]
    flat = _tensor((reach,), param.dtype, kind)
    if isinstance(flat, np.ndarray):
        return np.ndarray(shape, flat.dtype, flat, 0, [step * flat.itemsize for step in strides])
    return flat.as_strided(shape, strides)


def _tensor(shape: Shape, dtype: np.dtype[Any], kind: TensorSupplyType) -> Any:
    torch = sys.modules.get("torch")

    def draw(normal: bool) -> Any:
        if torch:
            return (torch.randn if normal else torch.rand)(shape, device=torch_device())
        return np.random.standard_normal(shape) if normal else np.random.random(shape)

    if kind in (TensorSupplyType.Zero, TensorSupplyType.One):
        values = draw(normal=False) * 0 + (kind is TensorSupplyType.One)
    elif dtype.kind in "biu" or kind is TensorSupplyType.Integer:
        low, high = {"b": (0, 1), "u": (0, 2)}.get(dtype.kind, (-2, 2))
        values = draw(normal=False) * (high - low + 1) // 1 + low
    elif kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
        values = draw(normal=True) - int(kind is TensorSupplyType.Normal)
    else:
        values = draw(normal=False) * 2 - 1
    return values.to(getattr(torch, dtype.name)) if torch else np.asarray(values).astype(dtype)
