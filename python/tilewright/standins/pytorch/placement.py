"""Which tensors count as on the GPU.

A storage that the program made on the host has a mark, and so has what is computed from such
storages alone. All others are on the GPU, once the program has put anything there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

GPU = torch.device("cuda", 0)
DISGUISED = torch.device("cpu")
"""What PyTorch's own code gets as the device of a tensor on the GPU. It is known by identity."""

_ON_HOST = "tilewright_on_host"
_is_cpu = torch.Tensor.is_cpu.__get__
_is_gpu_used = False


def names_gpu(device: Any) -> bool:
    if isinstance(device, torch.device):
        return device is DISGUISED or device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def storage_of(tensor: Any) -> Any:
    """None unless the tensor has plain host memory."""
    with torch._C.DisableTorchFunction():
        if not _is_cpu(tensor) or not torch._C._has_storage(tensor):
            return None
        try:
            return tensor.untyped_storage()
        except NotImplementedError:  # A wrapper of torch.func.
            return None


def is_on_host(tensor: Any) -> bool:
    return getattr(storage_of(tensor), _ON_HOST, False)


def is_on_gpu(tensor: Any) -> bool:
    if not _is_gpu_used:
        return False
    with torch._C.DisableTorchFunction():
        return _is_cpu(tensor) and not is_on_host(tensor)


def place(tensor: Any, on_gpu: bool) -> Any:
    global _is_gpu_used
    _is_gpu_used |= on_gpu
    if isinstance(tensor, torch.Tensor) and (storage := storage_of(tensor)) is not None:
        setattr(storage, _ON_HOST, not on_gpu)
    return tensor


def follow(made: Sequence[Any], given: Sequence[Any]) -> None:
    """Leaves the results of host tensors on the host, so that moving them to the GPU copies."""
    if made and given and all(map(is_on_host, given)):
        for storage in map(storage_of, made):
            if storage is not None:
                vars(storage).setdefault(_ON_HOST, True)
