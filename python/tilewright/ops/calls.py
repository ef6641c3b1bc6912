"""Remembers what an operator decided, so that a call like an earlier one only launches."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.runtime.jit import JitFunction
from tilewright.runtime.summaries import FAILURES, summary
from tilewright.runtime.torch_state import needs_pytorch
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
        **constants: Any,
    ) -> None:
        """`operands` has None for each array that is absent. `shapes` reshape the results."""
        specs = (operand and operand.spec for operand in operands)
        self.kernel = function.compile(*specs, **constants)
        self._steps = [(index, each.steps) for index, each in enumerate(operands) if each]
        self._scalars, self._shapes = scalars, shapes

    def __call__(self, arrays: Sequence[Any]) -> Any:
        arguments = []
        for index, steps in self._steps:
            array = arrays[index]
            for step in steps:
                array = step(array)
            arguments.append(array)
        result = self.kernel(*arguments, *self._scalars)
        if type(result) is not list:
            return result.reshape(self._shapes[0]) if self._shapes else result
        if self._shapes:
            result = [each.reshape(shape) for each, shape in zip(result, self._shapes, strict=True)]
        return tuple(result)


def planned(plan: Callable[..., Call]) -> Callable[..., Any]:
    """Makes `run(arrays, *options)` of a function that checks them all and picks a kernel."""
    calls: dict[Hashable, Call] = {}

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
    """Whether PyTorch has to see this call, to trace it or to differentiate it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(arrays[0], torch.Tensor):
        return False
    return torch.compiler.is_compiling() or needs_pytorch(arrays)


def pytorch() -> Any:
    """The module that registers the operators, which imports PyTorch."""
    from . import library

    return library
