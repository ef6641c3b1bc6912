"""Remembers what an operator decided, so that a call like an earlier one only launches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.runtime.jit import JitFunction
from tilewright.runtime.summaries import FAILURES, summary
from tilewright.runtime.torch_state import is_dispatched, needs_pytorch
from tilewright.runtime.views import Shape
from tilewright.tables import remember

from .operands import Operand


class Call:
    """A compiled kernel, and the way from an operator's arrays to its arguments and back."""

    def __init__(
        self,
        function: JitFunction,
        operands: Sequence[Operand | None],
        scalars: Sequence[float] = (),
        shapes: Sequence[Shape] = (),
        has_users_code: bool = False,
        **constants: Any,
    ) -> None:
        """`operands` has None for each array that is absent. `shapes` reshape the results.

        What a user's code reads may change, so each call of such a kernel looks it up again.
        """
        specs = [operand and operand.spec for operand in operands]
        self._compile = functools.partial(function.compile, *specs, **constants)
        self.kernel = self._compile()
        self._has_users_code = has_users_code
        self._steps = [(index, each.steps) for index, each in enumerate(operands) if each]
        self._scalars, self._shapes = scalars, shapes

    def taking(self, *positions: int | None) -> Call:
        """Says where among the operator's arrays each operand is, if not at its own position."""
        self._steps = [(positions[index] or 0, steps) for index, steps in self._steps]
        return self

    def __call__(self, arrays: Sequence[Any]) -> Any:
        arguments = []
        for index, steps in self._steps:
            array = arrays[index]
            for step in steps:
                array = step(array)
            arguments.append(array)
        kernel = self._compile() if self._has_users_code else self.kernel
        result = kernel(*arguments, *self._scalars)
        if type(result) is not list:
            return result.reshape(self._shapes[0]) if self._shapes else result
        if self._shapes:
            result = [
                each.reshape(shape) for each, shape in zip(result, self._shapes, strict=False)
            ]
        return tuple(result)


def planned(plan: Callable[..., Callable[..., Any]]) -> Callable[..., Any]:
    """Makes `run(arrays, *options)` of a function that checks them all and picks a kernel."""
    calls: dict[Hashable, Callable[..., Any]] = {}

    def run(arrays: Sequence[Any], *options: Any) -> Any:
        try:
            kinds = list(map(summary, arrays))
            call = calls.get(key := (*kinds, *options))
        except FAILURES:
            call, kinds = None, [None]
        if call is None:
            call = plan(*arrays, *options)
            if None not in kinds:
                remember(calls, key, call)
        return call(arrays)

    return run


def goes_through_pytorch(*arrays: Any) -> bool:
    """Whether PyTorch has to see this call: to trace it, differentiate it or cast its arrays."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(arrays[0], torch.Tensor):
        return False
    if torch.compiler.is_compiling():
        return True
    is_casting = torch._C._is_any_autocast_enabled() and not is_dispatched.get()
    return is_casting or needs_pytorch(arrays)


def pytorch() -> Any:
    """The package that registers the operators, which imports PyTorch."""
    from . import library

    return library
