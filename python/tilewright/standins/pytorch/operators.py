"""Runs on the host what PyTorch would run only on a GPU."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tilewright.standins.pytorch import block_scales
from tilewright.standins.pytorch.callers import replace_for_program
from tilewright.standins.pytorch.placement import is_on_gpu

_OWN_NAMESPACES = ("aten", "prims")
_libraries: list[Any] = []
"""A library's kernels last as long as it does."""


def install() -> None:
    _autocast_on_host()
    _gpu_kernels_on_host()
    _wide_products()
    _wide_log_softmax()
    block_scales.install()
    # A program that asks for one of the GPU's kernels for attention gets the plain one.
    torch._C._set_sdp_use_math = lambda enabled: None
    # Compiled for the host, a function would not launch the kernels that it calls.
    replace_for_program(torch, "compile", _uncompiled)


def _uncompiled(model: Any = None, **options: Any) -> Any:
    return _uncompiled if model is None else model


def _host(device_type: str) -> str:
    return "cpu" if device_type == "cuda" else device_type


def _autocast_on_host() -> None:
    start = torch.autocast.__init__

    @functools.wraps(start)
    def init(own: Any, device_type: str, dtype: Any = None, *args: Any, **options: Any) -> None:
        if device_type == "cuda" and dtype is None:
            is_nested = torch.is_autocast_enabled("cpu")
            dtype = torch.get_autocast_dtype("cpu" if is_nested else "cuda")
        start(own, _host(device_type), dtype, *args, **options)

    torch.autocast.__init__ = init
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    answers: dict[str, Callable[..., Any]] = {
        "is_autocast_enabled": lambda device_type="cuda": is_enabled(_host(device_type)),
        "get_autocast_dtype": lambda device_type: get_dtype(_host(device_type)),
        "get_autocast_gpu_dtype": lambda: get_dtype("cpu"),
    }
    for name, stand_in in answers.items():
        replace_for_program(torch, name, stand_in)
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, _for_host(getattr(torch.amp, name)))


def _for_host(decorate: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decorate)
    def wrapper(*args: Any, device_type: str, **options: Any) -> Any:
        return decorate(*args, device_type=_host(device_type), **options)

    return wrapper


def _gpu_kernels_on_host() -> None:
    """An operator's Python kernels for CUDA and for the CPU share the CPU's place."""
    register = torch.library.Library.impl

    @functools.wraps(register)
    def impl(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or library.dispatch_key
        is_ours = key in ("CPU", "CUDA") and library.ns not in _OWN_NAMESPACES
        if not is_ours or fn is torch.library.fallthrough_kernel:
            return register(library, op_name, fn, dispatch_key, **options)
        kernels = vars(library).setdefault("tilewright_kernels", {}).setdefault(str(op_name), {})

        def chosen(*args: Any, **keywords: Any) -> Any:
            given = (each for each in tree_leaves((args, keywords)) if torch.is_tensor(each))
            wanted = "CUDA" if any(map(is_on_gpu, given)) else "CPU"
            return kernels.get(wanted, fn)(*args, **keywords)

        if not kernels:
            register(library, op_name, chosen, "CPU", **options)
        kernels[key] = fn
        return None

    torch.library.Library.impl = impl


def _wide_products() -> None:
    """Only CUDA has the products that take `out_dtype`."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        for overload in {"dtype", "dtype_out"} & set(getattr(torch.ops.aten, name).overloads()):
            full = f"{name}.{overload}"
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{full}", "CPU"):
                library.impl(full, functools.partial(_wide, getattr(torch, name)), "CPU")


def _wide(product: Callable[..., Any], *args: Any, out: Any = None, **options: Any) -> Any:
    *tensors, dtype = args
    result = product(*(tensor.float() for tensor in tensors), **options).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def _wide_log_softmax() -> None:
    """The CPU's kernel rounds a row's sum to the narrow type, which spoils tests' references."""

    def log_softmax(scores: Any, dim: int, half_to_float: bool) -> Any:
        wide = scores.to(torch.promote_types(scores.dtype, torch.float32))
        result = torch.ops.aten._log_softmax.out(wide, dim, False, out=wide.new_empty(0))
        return result if half_to_float else result.to(scores.dtype)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is replaced.
        _libraries[-1].impl("_log_softmax", log_softmax, "CPU")
