"""Registers a kernel as a PyTorch operator."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from tilewright.errors import CompileError
from tilewright.program import ScalarParam, Size, TensorParam
from tilewright.runtime import torch_signatures
from tilewright.runtime.binding import passed_params
from tilewright.runtime.jit import JitFunction
from tilewright.runtime.kernel import Kernel


def torch_op(name: str, kernel: Kernel | JitFunction, /, *example: Any, **constants: Any) -> Any:
    """Makes a `torch.library` operator that `torch.compile` can trace.

    The operator takes the kernel's arguments and returns its outputs. It declares which tensors
    the kernel writes. Give it a gradient with its `register_autograd`.

    Args:
        name: Such as `"mylib::matmul"`. If an operator has that name, this one gets a number.
        kernel: A kernel, or a `tw.jit` function that holds `T.Kernel`.
        example: For a function, the arguments of one call, to learn its signature from.
            The operator then takes every shape that the function does.
        constants: For a function, its compile-time arguments.
    """
    from tilewright.runtime.torch_dispatch import define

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
    if isinstance(kernel, JitFunction):
        positional = zip(kernel.staged.signature.parameters, example, strict=False)
        constants = {k: v for k, v in (*positional, *constants.items()) if k not in names}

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
        return torch_signatures.outputs(program, *args)

    if not any(isinstance(param, TensorParam) for param in params):
        raise CompileError(f"{sample.program.name} takes no tensor, so PyTorch cannot dispatch it")
    if returned := [each for each in sample.program.returns if each in names]:
        raise CompileError(f"an operator cannot return its argument `{returned[0]}`; drop that")
    if len({*sample.program.returns}) < len(sample.program.returns):
        raise CompileError("an operator cannot return one tensor twice")
    written, schema = torch_signatures.written_names(sample), torch_signatures.schema(sample)
    return define(_unused(name), name, run, trace, written, schema)


def _unused(name: str) -> str:
    """PyTorch would replace an operator of the same name, under all its callers and graphs."""
    import torch

    choices = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    free = next(each for each in choices if not torch._C._dispatch_has_kernel(each))
    if free != name:
        logging.getLogger("tilewright").warning(
            "tilewright: the operator %s exists and stays as it is; the new one is %s", name, free
        )
    return free


def _stand_in(param: TensorParam | ScalarParam, arg: Any) -> Any:
    """A traced tensor, specialised on just those sizes that the kernel is compiled for."""
    if isinstance(param, ScalarParam) or arg is None:
        return arg

    def fixed(declared: Sequence[Size] | None, actual: Sequence[Any]) -> tuple[Any, ...]:
        is_fixed = (declared and isinstance(declared[dim], int) for dim in range(len(actual)))
        return tuple(int(n) if fix else n for n, fix in zip(actual, is_fixed, strict=True))

    shape, strides = fixed(param.shape, arg.shape), fixed(param.strides, arg.stride())
    return SimpleNamespace(shape=shape, dtype=arg.dtype, stride=lambda: strides)
