"""Takes apart users' score and mask functions into code and arrays."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

from .kernels.scoring import Function, Slot
from .operands import refusal

MAX_ARRAYS = 4


def bound(operator: str, name: str, given: Any, held: list[Any]) -> tuple[Function, list[Any]]:
    """The function, and `held` with the arrays that `functools.partial` gave it."""
    if not callable(given):
        raise refusal(
            operator, name, f"it is of type {type(given).__name__}, and must be a function"
        )
    if not isinstance(given, functools.partial):
        return Function(given, (), ()), held
    held = list(held)

    def slotted(value: Any) -> Any:
        if not hasattr(value, "__dlpack__"):
            return value
        if getattr(value, "requires_grad", False) and value.is_floating_point():
            reason = "one of its arrays needs a gradient, which only `bias` and `sinks` get"
            raise refusal(operator, name, f"{reason}; detach it")
        held.append(value)
        return Slot(len(held) - 1)

    arguments = tuple([slotted(value) for value in given.args])
    keywords = tuple([(key, slotted(value)) for key, value in given.keywords.items()])
    if len(held) > MAX_ARRAYS:
        reason = f"the functions have {len(held)} arrays, and can have {MAX_ARRAYS}"
        raise refusal(operator, name, reason)
    return Function(given.func, arguments, keywords), held


def by_field(held: list[Any]) -> dict[str, Any]:
    return {f"array_{number}": array for number, array in enumerate(held)}


def check_signature(operator: str, name: str, function: Function, wanted: str) -> None:
    try:
        signature = inspect.signature(function.function)
        signature.bind(*function.arguments, *wanted.split(", "), **dict(function.keywords))
    except TypeError as error:
        raise refusal(operator, name, f"it must take ({wanted}): {error}") from None


def ignores(function: Function, position: int) -> bool:
    """Whether it is certain not to read the argument at that position of a call."""
    inner, position = inspect.unwrap(function.function), position + len(function.arguments)
    if not inspect.isfunction(inner) or position >= inner.__code__.co_argcount:
        return False
    name = inner.__code__.co_varnames[position]
    operands = (each.argval for each in dis.get_instructions(inner))
    return not any(name in x if isinstance(x, tuple) else name == x for x in operands)
