"""Makes a call of a kernel visible to PyTorch: to tracers, tensor subclasses and autograd."""

from __future__ import annotations

import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from tilewright.program import Program, ScalarParam, TensorParam
from tilewright.runtime import torch_dispatch, torch_signatures
from tilewright.runtime.binding import (
    as_result,
    named,
    passed_params,
    refusal,
    require_given,
    scalar_bytes,
)
from tilewright.runtime.torch_state import is_dispatched, is_tracing, is_wrapper

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

Origin = Callable[["Kernel", dict[str, Any]], "Kernel"]
"""Gives what is to run in place of a traced kernel, on these arguments."""

_operators: dict[str, Any] = {}
_kernels: dict[str, tuple[Kernel, Origin | None]] = {}
"""The last of the equal kernels that share an operator. A traced graph may need it at any time."""
_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_defining = threading.Lock()


@contextmanager
def coming_from(origin: Origin) -> Iterator[None]:
    """It is for the operator that a tracer records meanwhile."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def call(kernel: Kernel, args: Sequence[Any], like: Any) -> Any:
    """`like` is the tensor that gives the device to a call that has no other."""
    given = named(kernel.program, args)
    if is_tracing() or any(isinstance(arg, torch.Tensor) and is_wrapper(arg) for arg in args):
        return _dispatch(kernel, given, like)
    program, used = kernel.program, {name: given[name] for name in given if name in kernel.used}
    torch_dispatch.refuse_tangents(program.name, used)
    if torch.is_grad_enabled():
        torch_dispatch.refuse_unbarrable(program.name, used, _destinations(kernel, given))
    token = is_dispatched.set(True)
    try:
        with torch.no_grad():
            result = kernel(*args)
    finally:
        is_dispatched.reset(token)
    if torch.is_grad_enabled():
        values = given | dict(zip(program.returns, _as_list(result), strict=True))
        written = {name: value for name, value in values.items() if name in kernel.written}
        torch_dispatch.bar_gradients(program.name, used, written)
    return result


def _destinations(kernel: Kernel, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that a call writes floats to, and the first array if new ones are like it."""
    program = kernel.program
    tensors = [param for param in program.params if isinstance(param, TensorParam)]
    floats = [p.name for p in tensors if p.name in kernel.written and p.dtype.kind not in "biu"]
    found = {name: given[name] for name in floats if given.get(name) is not None}
    first = next((p.name for p in tensors if given.get(p.name) is not None), None)
    makes_floats = any(name in floats for name in torch_signatures.made_names(program))
    if makes_floats and first and not isinstance(given[first], torch.Tensor):
        found[first] = given[first]
    return found


def _dispatch(kernel: Kernel, given: dict[str, Any], like: Any) -> Any:
    program = kernel.program
    require_given(program, [name for name, arg in given.items() if arg is None], kernel.used)
    for param in passed_params(program):
        arg = given[param.name]
        if not isinstance(param, TensorParam):
            given[param.name] = _scalar(program, param, arg)
        elif not isinstance(arg, torch.Tensor | None):
            reason = f"it is of type {type(arg).__name__}, in a call that PyTorch has to follow"
            reason += "; pass a tensor"
            raise refusal(program, param.name, reason)
    with torch_dispatch.blaming_wrappers(program.name, given):
        made = _operator(kernel, like is not None)(*given.values(), *[like] * (like is not None))
    values = given | dict(zip(torch_signatures.made_names(program), _as_list(made), strict=True))
    return as_result([values[name] for name in program.returns])


def _scalar(program: Program, param: ScalarParam, arg: Any) -> Any:
    """As an operator takes it. What a graph would keep only today's value of is refused."""
    kind = param.dtype.kind
    symbolic = (
        () if kind == "b" else torch.SymInt if kind in "iu" else torch.SymInt | torch.SymFloat
    )
    if isinstance(arg, symbolic):
        return arg
    if isinstance(arg, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        reason = (
            f"it is a {type(arg).__name__}, and the graph would keep only its present value for "
            f"this {param.dtype} scalar; pass a Python number, or declare a tensor or a "
            "`T.dynamic` size in its place"
        )
        raise refusal(program, param.name, reason)
    try:
        scalar_bytes(param, arg)
    except TypeError as error:
        raise refusal(program, param.name, str(error)) from None
    return bool(arg) if kind == "b" else int(arg) if kind in "iu" else float(arg)


def _operator(kernel: Kernel, takes_device: bool) -> Any:
    program, count = kernel.program, len(passed_params(kernel.program))

    def run(*args: Any) -> Any:
        own, origin = _kernels[name]
        own = origin(own, named(program, args[:count])) if origin else own
        values = dict(zip(program.returns, _as_list(own(*args[:count])), strict=True))
        return torch_signatures.as_returned([values[name] for name in made])

    # PyTorch's caches outlive the process and know an operator by its name alone.
    options = kernel.variants[0].job.options
    identity = repr((program, kernel.target, options, takes_device, _origin.get()))
    word = re.sub(r"\W", "_", program.name, flags=re.ASCII)
    name = f"tilewright::{word}_{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
    _kernels[name] = kernel, _origin.get()
    with _defining:
        if name not in _operators:
            made = torch_signatures.made_names(program)
            written = torch_signatures.written_names(kernel)
            # A tracer would make a constant of a `float`.
            schema = torch_signatures.schema(kernel, takes_device, real="Scalar")
            describe = functools.partial(torch_signatures.outputs, program)
            op = torch_dispatch.define(name, program.name, run, describe, written, schema)
            _operators[name] = op
            if not written:
                torch_dispatch.bar_gradients_of(op, program.name)
    return _operators[name]


def _as_list(result: Any) -> list[Any]:
    return [] if result is None else list(result) if isinstance(result, list | tuple) else [result]
