"""Tells whether PyTorch has to see a call. Nothing here imports it."""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

is_dispatched: ContextVar[bool] = ContextVar("is_dispatched", default=False)
"""Whether PyTorch has already seen the running call, and has left only the launch to do."""

callees = weakref.WeakValueDictionary[str, Any]()
_numbers = itertools.count()


def token_for(callee: Any) -> str:
    """A name by which a graph can find a kernel or function. Graphs are guarded on text."""
    callees[token := f"#{next(_numbers)}"] = callee
    return token


def needs_pytorch(values: Iterable[Any]) -> bool:
    """Whether a bare launch on these would escape a tracer, a tensor subclass or autograd."""
    torch = sys.modules.get("torch")
    if torch is None or is_dispatched.get():
        return False
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        if (tensor.requires_grad and torch.is_grad_enabled()) or is_wrapper(tensor):
            return True
    return bool(tensors) and is_followed()


def is_followed() -> bool:
    """Whether PyTorch follows all of this thread's tensors, by a tracer or by their tangents."""
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0 or is_tracing()


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


# This is `torch.compiler.assume_constant_result`. Dynamo must not read `sys.modules`, which changes
# while it does.
_has_torch._dynamo_marked_constant = True  # type: ignore[attr-defined]


def imported_torch() -> Any:
    """PyTorch if it is in use, for code that Dynamo may read."""
    if not _has_torch():
        return None
    import torch

    return torch


def is_in_dynamo() -> bool:
    """Whether `torch.compile` is reading the caller's code, instead of running it."""
    torch = imported_torch()
    return torch is not None and torch.compiler.is_dynamo_compiling()


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `torch.compile` from tracing the compiler and the checks, which it cannot do."""
    disabled = None

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        nonlocal disabled
        if disabled is None and "torch._dynamo.decorators" in sys.modules:
            disabled = sys.modules["torch"].compiler.disable(function)
        return (disabled or function)(*args, **keywords)

    return call


def is_tracing() -> bool:
    """Whether something intercepts this thread's operators: a mode, a tracer or a transform."""
    native = sys.modules["torch"]._C
    return bool(
        native._len_torch_dispatch_stack()
        or native._is_tracing()
        or native._are_functorch_transforms_active()
        or native._dispatch_tls_is_dispatch_key_included(native.DispatchKey.PreDispatch)
    )


def is_wrapper(tensor: Any) -> bool:
    """Whether its class gives operators a meaning of its own, as those of fake tensors do."""
    return is_wrapper_type(type(tensor))


def is_wrapper_type(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__
