"""Operators in PyTorch's dispatcher that lose no gradient or tangent without a word."""

# mypy: allow-untyped-decorators

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad

from tilewright.errors import Error, LaunchError
from tilewright.runtime.torch_state import is_dispatched, is_wrapper


def define(
    name: str,
    label: str,
    run: Callable[..., Any],
    describe: Callable[..., Any],
    written: Collection[str] = (),
    schema: str | None = None,
) -> Any:
    """A `torch.library.custom_op`, in whose `run` kernels launch without coming back here.

    `label` is its name in errors, and `describe` gives empty tensors like those that `run` would.
    The result's own `run` is for calls that need no dispatcher.
    """

    @functools.wraps(run)
    def backend(*args: Any) -> Any:
        token = is_dispatched.set(True)
        try:
            return run(*args)
        finally:
            is_dispatched.reset(token)

    op = torch.library.custom_op(name, backend, mutates_args=written, schema=schema)
    op.run, names = backend, argument_names(op)
    differentiate = make_autograd_impl(op._opoverload, op)

    # PyTorch's own kernel for autograd drops tangents, and gives written arguments no history.
    def autograd(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(label, dict(zip(names, args, strict=False)))
        if not (written and torch.is_grad_enabled()):
            return differentiate(keys, *args)
        given = dict(zip(names, args, strict=False))
        destinations = {each: given[each] for each in written}
        refuse_unbarrable(label, given, destinations)
        result = differentiate(keys, *args)
        bar_gradients(label, given, destinations)
        return result

    # One meta tensor among real ones leads here too, and the output would hold nothing.
    def fake(*args: Any) -> Any:
        (first, lead), *others = _tensors(dict(zip(names, args, strict=False))).items()
        for other, tensor in others:
            if tensor.device != lead.device:
                reason = f"it is on the device {tensor.device}, and `{first}` on {lead.device}"
                raise _refusal(label, other, reason)
        return describe(*args)

    op.register_fake(fake)
    for key in ("AutogradCPU", "AutogradCUDA"):
        op._lib.impl(op._name, autograd, key, with_keyset=True)
    return op


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._opoverload._schema.arguments]


@contextmanager
def blaming_wrappers(label: str, given: Mapping[str, Any]) -> Iterator[None]:
    """Names the tensor whose subclass or transform cannot run an operator."""
    try:
        yield
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        for name, tensor in _tensors(given).items():
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                kind, advice = "transformed by `torch.func`", "make the call outside the transform"
            elif is_wrapper(tensor):
                kind = f"a {type(tensor).__name__}"
                advice = "pass `to_local()`" if hasattr(tensor, "to_local") else "pass a plain one"
            else:
                continue
            reason = f"it is {kind}, and PyTorch cannot run the call on it ({cause}); {advice}"
            raise _refusal(label, name, reason) from error
        raise


def refuse_tangents(label: str, given: Mapping[str, Any]) -> None:
    for name, tensor in _tensors(given).items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise _refusal(
                label,
                name,
                "it has a forward-mode tangent, which would be lost; detach it, or make the call "
                "in a `torch.autograd.Function` that has a `jvp`",
            )


def refuse_unbarrable(
    label: str, given: Mapping[str, Any], destinations: Mapping[str, Any]
) -> None:
    """Refuses results that would depend on an argument's gradient, and can carry no history."""
    leaves = {id(_whole(each)) for each in destinations.values() if _is_parameter(each)}
    sources = [
        name
        for name, each in _tensors(given).items()
        if each.requires_grad and id(_whole(each)) not in leaves
    ]
    for name, each in destinations.items() if sources else ():
        if _is_parameter(each):
            cause = "it is a leaf that needs a gradient and is written"
        elif not isinstance(each, Tensor):
            cause = f"it is of type {type(each).__name__}, so the result is no tensor"
        else:
            continue
        reason = (
            f"{cause}, and the gradient of `{sources[0]}` would be lost; detach `{sources[0]}`, "
            "or make the call under `torch.no_grad()`"
        )
        raise _refusal(label, name, reason)


def bar_gradients(label: str, given: Mapping[str, Any], results: Mapping[str, Any]) -> None:
    """Makes a backward pass through what a kernel wrote raise, if an argument needs a gradient."""
    sources = {name: each for name, each in _tensors(given).items() if each.requires_grad}
    if not sources:
        return
    for name, tensor in _tensors(results).items():
        # A parameter that is updated in place stays a leaf, as under an optimizer.
        if not tensor.is_floating_point() or _is_parameter(tensor):
            continue
        try:
            others = (source for source in sources.values() if source is not tensor)
            _Barred.apply(tensor, _no_gradient_message(label, next(iter(sources))), *others)
        except RuntimeError as error:
            reason = (
                f"autograd cannot record that it is written, and `{next(iter(sources))}` needs a "
                "gradient; make the call under `torch.no_grad()`"
            )
            raise _refusal(label, name, reason) from error


def bar_gradients_of(op: Any, label: str) -> None:
    """Gives an operator a backward pass that raises when it runs, and not when it is traced."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        given = _tensors(dict(zip(argument_names(op), inputs, strict=True)))
        needing = next(name for name, tensor in given.items() if tensor.requires_grad)
        _keep(ctx, _no_gradient_message(label, needing), inputs)

    op.register_autograd(_raise_later, setup_context=keep)


class _Barred(torch.autograd.Function):
    @staticmethod
    def forward(written: Tensor, message: str, *sources: Tensor) -> Tensor:
        return written

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.mark_dirty(inputs[0])
        _keep(ctx, inputs[1], inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _raise_later(ctx, *gradients)


def _keep(ctx: Any, message: str, inputs: tuple[Any, ...]) -> None:
    ctx.message = message
    ctx.shapes = [each.shape if isinstance(each, Tensor) else None for each in inputs]


def _raise_later(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    never = _no_gradient(next(each for each in gradients if each is not None), ctx.message)
    needs = zip(ctx.shapes, ctx.needs_input_grad, strict=True)
    return tuple(never.expand(shape) if is_needed else None for shape, is_needed in needs)


class NoGradient(Error, RuntimeError):
    """A backward pass reached a kernel. PyTorch's own such errors are `RuntimeError`s."""


@torch.library.custom_op("tilewright::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, message: str) -> Tensor:
    raise NoGradient(message)


_no_gradient.register_fake(lambda gradient, _: gradient.new_empty((), dtype=torch.float32))


def _no_gradient_message(label: str, name: str) -> str:
    return (
        f"{label} has no gradient, and its argument `{name}` needs one; detach that, or make the "
        "call in a `torch.autograd.Function`, or through a `tw.torch_op` with `register_autograd`"
    )


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(value: Any) -> bool:
    return isinstance(value, Tensor) and _whole(value).requires_grad and _whole(value).is_leaf


def _tensors(values: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in values.items() if isinstance(value, Tensor)}


def _refusal(label: str, name: str, reason: str) -> LaunchError:
    return LaunchError(f"{label} cannot take `{name}`: {reason}")
