"""A kernel's arguments and outputs, as a PyTorch operator declares them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.errors import LaunchError
from tilewright.program import Program, ScalarParam, Size, TensorParam, implied_sizes
from tilewright.runtime.binding import passed_params
from tilewright.runtime.frameworks import TORCH

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

_SCALAR_TYPES = {"b": "bool", "i": "SymInt", "u": "SymInt"}


def made_names(program: Program) -> list[str]:
    """What the operator returns. It may return no argument, and no tensor twice."""
    passed = {param.name for param in passed_params(program)}
    return [name for name in dict.fromkeys(program.returns) if name not in passed]


def written_names(kernel: Kernel) -> list[str]:
    return [param.name for param in passed_params(kernel.program) if param.name in kernel.written]


def as_returned(tensors: Sequence[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def schema(kernel: Kernel, takes_device: bool = False, real: str = "float") -> str:
    """With `takes_device`, a last tensor says where to run. `real` is the type of float scalars."""

    def declared(index: int, param: TensorParam | ScalarParam) -> str:
        if isinstance(param, ScalarParam):
            return f"{_SCALAR_TYPES.get(param.dtype.kind, real)} {param.name}"
        if param.name in kernel.written:
            return f"Tensor(a{index}!) {param.name}"
        return f"Tensor{'' if param.name in kernel.used else '?'} {param.name}"

    arguments = [declared(*each) for each in enumerate(passed_params(kernel.program))]
    arguments += ["Tensor _device"] * takes_device
    results = ["Tensor"] * len(made_names(kernel.program))
    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    return f"({', '.join(arguments)}) -> {returns}"


def outputs(program: Program, *args: Any) -> Any:
    """Empty tensors like those that a call returns. Their shapes may be symbolic."""
    torch = sys.modules["torch"]
    device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    tensors = {param.name: param for param in program.params if isinstance(param, TensorParam)}
    values = _sizes(program, args)

    def empty(param: TensorParam) -> Any:
        try:
            shape = [n if isinstance(n, int) else n.evaluate(values) for n in param.shape]
        except KeyError as error:
            reason = f"no argument gives the size {error.args[0]} of `{param.name}`"
            raise LaunchError(f"{program.name} cannot be traced: {reason}") from None
        return torch.empty(
            shape, dtype=getattr(torch, TORCH.spelling(param.stored_type)), device=device
        )

    return as_returned([empty(tensors[name]) for name in made_names(program)])


def _sizes(program: Program, args: Sequence[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    equations: list[tuple[Size, Any]] = []
    for param, arg in zip(passed_params(program), args, strict=False):
        if isinstance(param, ScalarParam):
            values[param.name] = arg
        elif arg is not None:
            equations += zip(param.shape, arg.shape, strict=False)
            for size, actual in (
                *zip(param.shape, arg.shape, strict=False),
                *zip(param.strides or (), arg.stride(), strict=False),
            ):
                if not isinstance(size, int) and size.symbol:
                    values.setdefault(size.symbol, actual)
    return values | {name: size for _, name, size in implied_sizes(equations, values)}
