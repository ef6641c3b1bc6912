"""What all operators need to be registered and called."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.math import cdiv
from tilewright.runtime.torch_dispatch import argument_names, blaming_wrappers, define
from tilewright.runtime.torch_state import is_followed

from ..kernels.factors import SCALE_BLOCK

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_PLAIN_VALUES = frozenset((type(None), bool, int, float, str))


def operator(name: str, describe: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Its schema is that of the function's annotations."""
    return lambda run: define(f"tilewright::{name}", name, run, describe)


def operator_of_tuples(
    name: str,
    kinds: tuple[Any, Any],
    results: str,
    run: Callable[..., Any],
    describe: Callable[..., Any],
    written: Collection[str] = (),
) -> Any:
    """One that takes the fields of two named tuples, of arrays and of options.

    `run` and `describe` take the tuples.
    """
    arrays, options = kinds
    marks = {field: f"({chr(ord('a') + n)}!)" for n, field in enumerate(written)}
    parameters = [f"Tensor{marks.get(field, '')}? {field}" for field in arrays._fields]
    for field, annotation in options.__annotations__.items():
        parameters.append(f"{annotation.__forward_arg__.replace(' | None', '?')} {field}")
    return define(
        f"tilewright::{name}",
        name,
        lambda *args: run(*unpacked(kinds, args)),
        lambda *args: describe(*unpacked(kinds, args)),
        written,
        f"({', '.join(parameters)}) -> {results}",
    )


def unpacked(kinds: tuple[Any, Any], args: Sequence[Any]) -> tuple[Any, Any]:
    count = len(kinds[0]._fields)
    return kinds[0](*args[:count]), kinds[1](*args[count:])


def differentiate(
    op: Any, kinds: tuple[Any, Any], gradients: Callable[..., dict[str, Any]], keeps: int = 0
) -> None:
    """`gradients(arrays, options, needed, kept, *d_outs)` gives those of some arrays, by name.

    `needed` has the names that need one, and `kept` the first `keeps` results.
    """
    fields = kinds[0]._fields

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        arrays, ctx.options = unpacked(kinds, inputs)
        ctx.save_for_backward(*arrays, *(output[:keeps] if keeps else ()))

    def backward(ctx: Any, *d_outs: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        arrays, kept = kinds[0](*saved[: len(fields)]), saved[len(fields) :]
        needed = [name for name, needs in zip(fields, ctx.needs_input_grad, strict=False) if needs]
        with torch.autocast(arrays[0].device.type, enabled=False):
            found = gradients(arrays, ctx.options, needed, kept, *d_outs)
        given = [found[name] if name in needed else None for name in fields]
        return *given, *[None] * len(ctx.options)

    op.register_autograd(backward, setup_context=keep)


def by_recomputing(function: Callable[..., Any]) -> Callable[..., dict[str, Any]]:
    """The `gradients` of an operator that gives what this composition of others does."""

    def gradients(arrays: Any, options: Any, needed: list[str], _: Any, d_outs: Any) -> Any:
        d_outs = d_outs if isinstance(d_outs, list) else [d_outs]
        detached = type(arrays)(*(None if x is None else x.detach() for x in arrays))
        leaves = [getattr(detached, name).requires_grad_() for name in needed]
        with torch.enable_grad():
            pairs = zip(function(detached, options), d_outs, strict=False)
        outs, slopes = zip(*((x, d) for x, d in pairs if x.requires_grad), strict=True)
        found = torch.autograd.grad(outs, leaves, slopes, materialize_grads=True)
        return dict(zip(needed, found, strict=True))

    return gradients


def call(op: Any, *args: Any) -> Any:
    """Where only autograd or autocast has to see it, the call skips PyTorch's dispatcher."""
    if torch.compiler.is_compiling():
        return op(*args)
    tensors = [x for x in args if type(x) not in _PLAIN_VALUES]
    if all(type(x) in _PLAIN_TENSORS and not x.is_meta for x in tensors) and not is_followed():
        if not needs_gradient(tensors):
            return op.run(*args)
        if function := _as_function(op):
            return function.apply(*args)
    with blaming_wrappers(op._name, dict(zip(argument_names(op), args, strict=True))):
        return op(*args)


@functools.cache
def _as_function(op: Any) -> Any:
    """An `autograd.Function` with the operator's gradient, if it has one."""
    keep, differentiate = op._setup_context_fn, op._backward_fn

    def forward(ctx: Any, *args: Any) -> Any:
        results = op.run(*args)
        keep(ctx, args, results)
        ctx.gives_list = type(results) is list
        return tuple(results) if ctx.gives_list else results

    def backward(ctx: Any, *d_outs: Any) -> Any:
        return differentiate(ctx, list(d_outs)) if ctx.gives_list else differentiate(ctx, *d_outs)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return differentiate and type(f"tilewright_{op._name}", (torch.autograd.Function,), methods)


def needs_gradient(tensors: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in tensors)


def autocast_type(tensor: Tensor) -> torch.dtype | None:
    """None unless `torch.autocast` is on for its device."""
    device = tensor.device.type
    is_on = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def autocast(*tensors: Any) -> list[Any]:
    """Under `torch.autocast`, floats of 16 or 32 bits become its type."""
    if (dtype := autocast_type(tensors[0])) is None:
        return list(tensors)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in _CASTABLE else x for x in tensors]


def like_first(first: Tensor, *rest: Any) -> Tensor:
    return first.new_empty(first.shape)


def floats_like(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def unscaled(values: Tensor, scales: Tensor | None, blocked_dims: int = 0) -> Tensor:
    """In bfloat16, what fp8 values stand for. Along their last dimensions, scales serve blocks."""
    if values.element_size() > 1 or scales is None:
        return values if values.element_size() > 1 else values.bfloat16()
    for dim in range(-blocked_dims, 0):
        assert scales.shape[dim] == cdiv(values.shape[dim], SCALE_BLOCK)
        scales = scales.repeat_interleave(SCALE_BLOCK, dim).narrow(dim, 0, values.shape[dim])
    return (values.float() * scales).bfloat16()
