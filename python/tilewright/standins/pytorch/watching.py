"""Sees each of PyTorch's functions that the main thread calls."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilewright.sim import stream
from tilewright.standins.pytorch import placement
from tilewright.standins.pytorch.placement import DISGUISED, names_gpu, storage_of

_TOUCHES_DATA = re.compile(
    r"(?!requires_grad).*[^_]_|item|tolist|numpy|equal|allclose|backward"
    r"|__(setitem|bool|float|repr|i[a-z]+(?<!iter))__"
)
"""The functions that read or write a tensor, though they give no new one."""


def install() -> None:
    _Watch().__enter__()
    run_backward = torch.autograd._engine_run_backward

    def watched(*args: Any, **options: Any) -> Any:
        with _Watch():  # PyTorch suspends a mode during each call that it sees.
            return run_backward(*args, **options)

    torch.autograd._engine_run_backward = watched


class _Watch(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if torch.compiler.is_dynamo_compiling():  # As PyTorch's own `flex_attention` is.
            return function(*args, **options)
        if names_gpu(options.get("device")):
            result = placement.place(function(*args, **options | {"device": DISGUISED}), True)
        else:
            result = function(*args, **options)
        made, given = _tensors([result]), _tensors([*args, *options.values()])
        placement.follow(made, given)
        name = getattr(function, "__name__", "")
        if stream.running() and ("out" in options or _is_kernel(name, made, given)):
            stream.synchronize()
        return result


def _is_kernel(name: str, made: Sequence[Any], given: Sequence[Any]) -> bool:
    """Whether a GPU would run it, between the launches before and after it."""
    if "empty" in name or name == "__get__":
        return False
    storages = {id(storage_of(tensor)) for tensor in given}
    is_new = any(id(storage_of(tensor)) not in storages for tensor in made)
    return is_new or bool(_TOUCHES_DATA.fullmatch(name))


def _tensors(values: Iterable[Any]) -> list[Any]:
    listed = (value if isinstance(value, tuple | list) else [value] for value in values)
    return [each for part in listed for each in part if isinstance(each, torch.Tensor)]
