"""The ways in which a tensor's address leaves PyTorch. Kernels can reach it from then on."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch.utils import dlpack

from tilewright.standins.memory import MEMORY
from tilewright.standins.pytorch.callers import is_program, replace_for_program
from tilewright.standins.pytorch.placement import is_on_gpu, place, storage_of

_DEVICE_OFFSET = {b"dltensor": 8, b"dltensor_versioned": 40}
"""Where DLPack's structs have the type of the device, by the name of their capsule."""
_CUDA = dlpack.DLDeviceType.kDLCUDA
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def lend(tensor: Any, is_blank: bool = False) -> None:
    """With `is_blank`, the tensor is new and nothing has written it."""
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if is_plain and (storage := storage_of(tensor)) is not None:
        with torch._C.DisableTorchFunction():
            name = f"a {str(tensor.dtype).removeprefix('torch.')} tensor of {tuple(tensor.shape)}"
            MEMORY.lend(storage, name, tensor.element_size() * is_blank)


def install() -> None:
    tensor = torch.Tensor
    data_ptr, export, device = tensor.data_ptr, tensor.__dlpack__, tensor.__dlpack_device__
    to_dlpack, from_dlpack = dlpack.to_dlpack, dlpack.from_dlpack

    def address(own: Any) -> int:
        found = data_ptr(own)
        lend(own)
        return found

    def exported(own: Any, **options: Any) -> Any:
        if not is_program():
            return export(own, **options)
        lend(own)
        if not is_on_gpu(own):
            return export(own, **options)
        kept = {name: options[name] for name in options.keys() - {"stream", "dl_device"}}
        return _as_on_gpu(export(own, **kept))

    def capsule(own: Any, **options: Any) -> Any:
        lend(own)
        made = to_dlpack(own, **options)
        return _as_on_gpu(made) if is_program() and is_on_gpu(own) else made

    def imported(source: Any, **options: Any) -> Any:
        if isinstance(source, torch.Tensor):
            return place(from_dlpack(source, **options), is_on_gpu(source))
        made = source.__dlpack__() if hasattr(source, "__dlpack__") else source
        device = _device_type(made)
        if on_gpu := device.value == _CUDA:
            device.value = dlpack.DLDeviceType.kDLCPU
        return place(from_dlpack(made, **options), on_gpu)

    def storage_address(own: Any) -> int:
        if own.device.type == "cpu":
            MEMORY.lend(own, "a tensor's storage")
        return own.data_ptr()

    replace_for_program(torch.UntypedStorage, "data_ptr", storage_address)
    torch.from_dlpack = dlpack.from_dlpack = imported
    tensor.data_ptr, tensor.__dlpack__ = address, exported
    tensor.__dlpack_device__ = lambda own: (
        (_CUDA, 0) if is_program() and is_on_gpu(own) else device(own)
    )
    torch.to_dlpack = dlpack.to_dlpack = capsule


def _as_on_gpu(capsule: Any) -> Any:
    _device_type(capsule).value = _CUDA
    return capsule


def _device_type(capsule: Any) -> ctypes.c_int:
    if (name := _capsule_name(capsule)) not in _DEVICE_OFFSET:
        raise BufferError("the capsule is not DLPack's, or has been used already")
    return ctypes.c_int.from_address(_capsule_pointer(capsule, name) + _DEVICE_OFFSET[name])
