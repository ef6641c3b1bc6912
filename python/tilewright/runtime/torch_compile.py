"""Puts the call of a kernel or `tw.jit` function into the graph of `torch.compile`.

Dynamo reads this code, and cannot read the compiler's. So it notes the call as a whole, which
PyTorch then makes on fake tensors, and that leaves the kernel's operator in the graph.
"""

# mypy: allow-untyped-decorators

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch

from tilewright.errors import LaunchError
from tilewright.runtime import torch_calls, torch_signatures
from tilewright.runtime.jit import JitFunction
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.torch_state import callees

_PLAIN = (torch.Tensor, bool, int, float, torch.dtype, torch.device, type(None))
_held: dict[str, Any] = {}
"""What graphs refer to. They may run at any later time."""
_HELD = "\0held"


class Made(NamedTuple):
    """The kernel that a factory gives for these arguments."""

    token: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any) -> Any:
        recipe = _for_graph(self.args), _keywords_for_graph(self.keywords)
        return _launch_made(_hold_callee(self.token), *recipe, _for_graph(args))


def call(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return _launch(_hold_callee(token), _for_graph(args), _keywords_for_graph(keywords))


def _keywords_for_graph(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: _for_graph(value) for name, value in keywords.items()}


def _for_graph(value: Any) -> Any:
    """With text in place of each object that a graph cannot hold."""
    if isinstance(value, _PLAIN) or type(value) is str:
        return value
    if type(value) in (tuple, list, torch.Size):
        return type(value)([_for_graph(item) for item in value])
    return _hold(value, id(value))


@torch.compiler.assume_constant_result
def _hold(value: Any, identity: int) -> str:
    """It takes the identity so that the graph depends on that."""
    _held[key := f"{_HELD}{identity}"] = value
    return key


@torch.compiler.assume_constant_result
def _hold_callee(token: str) -> str:
    _held[token] = callees[token]
    return token


def _restored(value: Any, is_constant: bool = False) -> Any:
    if type(value) is str:
        return _held[value] if value.startswith(_HELD) else value
    if isinstance(value, dict):
        return {name: _restored(item, is_constant) for name, item in value.items()}
    if isinstance(value, tuple | list):
        kind = tuple if isinstance(value, tuple) else list
        return kind(_restored(item, is_constant) for item in value)
    if is_constant and isinstance(value, torch.SymInt | torch.SymFloat):
        return operator.index(value) if isinstance(value, torch.SymInt) else float(value)
    return value


@torch.compiler.allow_in_graph
def _launch(token: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if not isinstance(callee := _held[token], JitFunction):
        return callee(*_restored(args))
    given = dict(zip(callee.signature.parameters, args, strict=False)) | keywords
    if len(given) < len(args) + len(keywords):  # It will say what is wrong.
        return callee(*args, **keywords)
    passed = {name for name, value in given.items() if callee.staged.is_passed(name, value)}
    constants = {name: _restored(x, True) for name, x in given.items() if name not in passed}
    with torch_calls.coming_from(_Origin(callee, (), constants)):
        return callee(**(given | constants))


@torch.compiler.allow_in_graph
def _launch_made(
    token: str, recipe: tuple[Any, ...], keywords: dict[str, Any], args: tuple[Any, ...]
) -> Any:
    origin = _Origin(_held[token], _restored(recipe, True), _restored(keywords, True))
    with torch_calls.coming_from(origin):
        return origin.function(*origin.args, **origin.constants)(*_restored(args))


class _Origin:
    """The call that gave a graph its kernel. Dynamo does not guard what the function reads."""

    def __init__(
        self, function: JitFunction, args: tuple[Any, ...], constants: dict[str, Any]
    ) -> None:
        self.function, self.args, self.constants = function, args, constants
        given = zip(function.signature.parameters, args, strict=False)
        self._objects = function.staged.objects((*given, *constants.items()))
        self._state = function.staged.watch.key(self._objects)
        self._kernel: Kernel | None = None

    def __repr__(self) -> str:
        return repr((self.function.token, self.args, self.constants))

    def __call__(self, traced: Kernel, given: dict[str, Any]) -> Kernel:
        """The kernel that the call gives now."""
        function = self.function
        if (state := function.staged.watch.key(self._objects)) is None or state != self._state:
            tensors = {} if function.staged.is_factory else given
            kernel = function.resolve(*self.args, **(tensors | self.constants))[0]
            if _outside(kernel) != _outside(traced):
                raise LaunchError(
                    f"{function.name} takes, writes or returns other tensors since its graph was "
                    "compiled, as a value that it reads has changed; pass that value as an "
                    "argument, or call `torch.compiler.reset()`"
                )
            self._kernel, self._state = kernel, state
        return self._kernel or traced


def _outside(kernel: Kernel) -> object:
    """What a graph has assumed of it."""
    program = kernel.program
    seen = [param for param in program.params if getattr(param, "source", "") != "scratch"]
    return seen, program.returns, torch_signatures.schema(kernel)
