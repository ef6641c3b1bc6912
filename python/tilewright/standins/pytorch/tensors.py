"""Makes and moves tensors, and says where they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit import _builtins
from torch.utils import _device

from tilewright.standins.pytorch import exchange
from tilewright.standins.pytorch.callers import (
    calling_package,
    is_program,
    publish,
    replace_for_program,
)
from tilewright.standins.pytorch.placement import (
    DISGUISED,
    GPU,
    is_on_gpu,
    names_gpu,
    place,
)

_NEW = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
_CONVERTERS = ("as_tensor", "asarray")
_real_to = torch.Tensor.to


def install() -> None:
    tensor = torch.Tensor
    makers = {make.__name__ for make in _device._device_constructors()} | {"empty_permuted"}
    for name in makers & set(dir(torch)) | {n for n in dir(torch) if n.endswith("_like")}:
        real = getattr(torch, name)
        wrap = _converter if name in _CONVERTERS else _factory
        publish(name, wrap(real))
        if operator := _builtins._find_builtin(real):  # TorchScript knows functions by identity.
            _builtins._register_builtin(getattr(torch, name), operator)
    for name in _NEW:
        setattr(tensor, name, _factory(getattr(tensor, name)))
    from_numpy = torch.from_numpy
    publish("from_numpy", lambda array: place(from_numpy(array), False))
    replace_for_program(torch, "get_default_device", _default_device)
    torch.serialization.register_package(0, lambda storage: None, _restore)

    tensor.to = _to
    tensor.cuda = lambda own, device=None, non_blocking=False, **options: _to(own, GPU, **options)
    tensor.cpu = lambda own, **options: _to(own, "cpu", **options)
    tensor.type_as = lambda own, other: _to(own, other)
    tensor.pin_memory = lambda own, device=None: own
    tensor.record_stream = lambda own, stream: None
    tensor.get_device = lambda own: 0 if is_program() and is_on_gpu(own) else -1
    _disguise("is_cuda", True, False)
    _disguise("is_cpu", False, True)
    _disguise("device", GPU, DISGUISED)


def _disguise(name: str, for_program: object, for_others: object) -> None:
    real = getattr(torch.Tensor, name)

    def get(own: Any) -> object:
        if is_on_gpu(own) and type(own).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            return for_program if is_program() else for_others
        with torch._C.DisableTorchFunction():
            return real.__get__(own)

    setattr(torch.Tensor, name, property(get))


def _default_device() -> Any:
    modes = torch.overrides._get_current_function_mode_stack()
    chosen = [mode.device for mode in modes if isinstance(mode, _device.DeviceContext)]
    default = chosen[-1] if chosen else torch.device("cpu")
    return GPU if names_gpu(default) else default


def _restore(storage: Any, location: str) -> Any:
    """For `torch.load`."""
    return storage if location.startswith("cuda") else None


def _factory(make: Callable[..., Any]) -> Callable[..., Any]:
    follows_first = make.__name__.endswith("_like") or make.__name__ in (*_NEW, "tensor")
    is_blank = "empty" in make.__name__

    @functools.wraps(make)
    def wrapper(*args: Any, **options: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return make(*args, **options)
        caller, device = calling_package(), options.get("device")
        first = args[0] if args else options.get("input")
        if device is None and follows_first and isinstance(first, torch.Tensor):
            on_gpu = is_on_gpu(first)
        else:
            on_gpu = names_gpu(_default_device() if device is None else device)
        options.pop("pin_memory", None)
        made = make(*args, **options | ({"device": DISGUISED} if on_gpu else {}))
        if options.get("out") is not None:
            return made
        if is_blank and caller not in ("torch", "tilewright"):
            exchange.lend(made, is_blank=True)
        # We make a kernel's inputs and outputs on the host, wherever the program wants them.
        return made if caller == "tilewright" and not on_gpu else place(made, on_gpu)

    return wrapper


def _converter(convert: Callable[..., Any]) -> Callable[..., Any]:
    """These may give the memory of their argument, which must stay where it is."""

    @functools.wraps(convert)
    def wrapper(data: Any, *args: Any, device: Any = None, **options: Any) -> Any:
        if not isinstance(data, torch.Tensor):
            device = _default_device() if device is None else device
            return _to(place(convert(data, *args, device="cpu", **options), False), device)
        made = convert(data, *args, device=data.device, **options)
        return made if device is None else _to(made, device)

    return wrapper


def _to(tensor: Any, *args: Any, **options: Any) -> Any:
    """`Tensor.to`. A move between the host and the GPU copies."""
    device = options.pop("device", None)
    if device is None and args and isinstance(args[0], torch.Tensor):
        device, args = args[0].device, (args[0].dtype, *args[1:])
    elif device is None and args and isinstance(args[0], str | int | torch.device):
        device, args = args[0], args[1:]
    if device is None:
        return _real_to(tensor, *args, **options)
    on_gpu = names_gpu(device)
    if on_gpu != is_on_gpu(tensor):
        args, options = args[:2], options | {"copy": True}
    # A mode or a subclass calls this function again, with these arguments.
    return place(_real_to(tensor, DISGUISED if on_gpu else device, *args, **options), on_gpu)
