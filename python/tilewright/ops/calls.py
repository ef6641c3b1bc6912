"""Remembers what an operator decided, so that a call like an earlier one only launches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tilewright.language.keys import is_constant
from tilewright.runtime.jit import JitFunction
from tilewright.runtime.placeholders import recording_of
from tilewright.runtime.routes import Router
from tilewright.runtime.torch_state import (
    imported_torch,
    is_dispatched,
    is_in_dynamo,
    needs_pytorch,
)
from tilewright.runtime.views import Shape
from tilewright.symbolic import concrete

from .operands import Operand

_Operator = TypeVar("_Operator", bound=Callable[..., Any])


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
        constants = {name: concrete(value) for name, value in constants.items()}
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
        if self._has_users_code and (recording := recording_of(arguments)):
            recording.hinder("it takes a function, which may read other values at each call")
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
    router = Router(plan.__name__)

    def perform(arrays: Sequence[Any], *options: Any) -> Any:
        return plan(*arrays, *options)(arrays)

    def prepare(arrays: Sequence[Any], *options: Any) -> Callable[..., Any]:
        call = plan(*arrays, *options)
        return lambda arrays, *options: call(arrays)

    def run(*args: Any) -> Any:
        if (result := router.take(args, None, None)) is not NotImplemented:
            return result
        return router.run(perform, args, {}, prepare=prepare)

    return run


def routed(operator: _Operator, with_gradient: Callable[..., Any] | None = None) -> _Operator:
    """Lets a call that would take the same decisions as an earlier one skip the operator's code.

    Of a call that needs a gradient, `with_gradient` may give a quicker function than the operator.
    """
    router = Router(operator.__name__, _is_plain, with_gradient or (lambda *_, **__: None))

    @functools.wraps(operator)
    def call(*args: Any, **keywords: Any) -> Any:
        if is_in_dynamo():
            return operator(*args, **keywords)
        if (result := router.take(args, keywords, None)) is not NotImplemented:
            return result
        return router.run(operator, args, keywords)

    return cast(_Operator, call)


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | type) or is_constant(value)


def goes_through_pytorch(*arrays: Any) -> bool:
    """Whether PyTorch has to see this call: to trace it, differentiate it or cast its arrays."""
    torch = imported_torch()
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
