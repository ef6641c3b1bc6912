"""Registers a kernel as a PyTorch operator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tilewright.errors import CompileError
from tilewright.program import Program, ScalarParam, Size, TensorParam, implied_sizes
from tilewright.runtime.binding import passed_params
from tilewright.runtime.jit import JitFunction
from tilewright.runtime.kernel import Kernel

_SCALAR_TYPES = {"b": "bool", "i": "SymInt", "u": "SymInt"}


def torch_op(name: str, kernel: Kernel | JitFunction, /, *example: Any, **constants: Any) -> Any:
    """Makes a `torch.library` operator that `torch.compile` can trace.

    The operator takes the kernel's arguments and returns its outputs. It declares which tensors
    the kernel writes. Give it a gradient with its `register_autograd`.

    Args:
        name: Such as `"mylib::matmul"`.
        kernel: A kernel, or a `tw.jit` function that holds `T.Kernel`.
        example: For a function, the tensors and scalars of one call, to learn its signature from.
            The operator then takes every shape that the function does.
        constants: For a function, its compile-time arguments.
    """
    import torch

    if not re.fullmatch(r"\w+::[\w.]+", str(name), re.ASCII):
        raise CompileError(f'an operator has a name such as "mylib::matmul", not {name!r}')
    is_fixed = isinstance(kernel, Kernel)
    if not is_fixed and (not isinstance(kernel, JitFunction) or kernel.staged.is_factory):
        raise CompileError(
            "an operator needs a compiled kernel, or a `tw.jit` function that holds `T.Kernel`"
        )
    if is_fixed and (example or constants):
        raise CompileError("a compiled kernel needs no example arguments to become an operator")
    sample = kernel if isinstance(kernel, Kernel) else kernel.compile(*example, **constants)
    params = passed_params(sample.program)
    names = [param.name for param in params]

    def run(*args: Any) -> Any:
        result = (
            kernel(*args)
            if is_fixed
            else kernel(**dict(zip(names, args, strict=True)), **constants)
        )
        return tuple(result) if isinstance(result, list) else result

    def trace(*args: Any) -> Any:
        program = sample.program
        if not isinstance(kernel, Kernel):
            stand_ins = dict(zip(names, map(_stand_in, params, args), strict=True))
            program = kernel.settings.apply(kernel.get_tir(**stand_ins, **constants))[0]
        device = next(arg.device for arg in args if isinstance(arg, torch.Tensor))
        outputs = tuple(
            torch.empty(shape, dtype=getattr(torch, dtype), device=device)
            for shape, dtype in _outputs(program, args)
        )
        return outputs[0] if len(outputs) == 1 else outputs or None

    if not any(isinstance(param, TensorParam) for param in params):
        raise CompileError(f"{sample.program.name} takes no tensor, so PyTorch cannot dispatch it")
    if returned := [each for each in sample.program.returns if each in names]:
        raise CompileError(f"an operator cannot return its argument `{returned[0]}`; drop that")
    written = [each for each in names if each in sample.written]
    op = torch.library.custom_op(name, run, mutates_args=written, schema=_schema(sample))
    op.register_fake(trace)
    return op


def _schema(kernel: Kernel) -> str:
    def declared(index: int, param: TensorParam | ScalarParam) -> str:
        if isinstance(param, ScalarParam):
            return f"{_SCALAR_TYPES.get(param.dtype.kind, 'float')} {param.name}"
        return (
            f"Tensor(a{index}!) {param.name}"
            if param.name in kernel.written
            else f"Tensor {param.name}"
        )

    arguments = (declared(*each) for each in enumerate(passed_params(kernel.program)))
    results = ["Tensor"] * len(kernel.program.returns)
    returns = results[0] if len(results) == 1 else f"({', '.join(results)})"
    return f"({', '.join(arguments)}) -> {returns}"


def _stand_in(param: TensorParam | ScalarParam, arg: Any) -> Any:
    """A traced tensor, specialised on just those sizes that the kernel is compiled for."""
    if isinstance(param, ScalarParam):
        return arg

    def fixed(declared: Sequence[Size] | None, actual: Sequence[Any]) -> tuple[Any, ...]:
        is_fixed = (declared and isinstance(declared[dim], int) for dim in range(len(actual)))
        return tuple(int(n) if fix else n for n, fix in zip(actual, is_fixed, strict=True))

    shape, strides = fixed(param.shape, arg.shape), fixed(param.strides, arg.stride())
    return SimpleNamespace(shape=shape, dtype=arg.dtype, stride=lambda: strides)


def _outputs(program: Program, args: Sequence[Any]) -> list[tuple[list[Any], str]]:
    """Their shapes, which may be symbolic, and the names of their types."""
    values: dict[str, Any] = {}
    equations: list[tuple[Size, Any]] = []
    for param, arg in zip(passed_params(program), args, strict=True):
        if isinstance(param, ScalarParam):
            values[param.name] = arg
            continue
        equations += zip(param.shape, arg.shape, strict=False)
        for size, actual in (
            *zip(param.shape, arg.shape, strict=False),
            *zip(param.strides or (), arg.stride(), strict=False),
        ):
            if not isinstance(size, int) and size.symbol:
                values.setdefault(size.symbol, actual)
    values |= {name: size for _, name, size in implied_sizes(equations, values)}
    tensors = {param.name: param for param in program.params if isinstance(param, TensorParam)}
    return [
        (
            [n if isinstance(n, int) else n.evaluate(values) for n in tensors[name].shape],
            tensors[name].dtype.name,
        )
        for name in program.returns
    ]
