"""Changes the tables of C functions through which cuda-python's modules call CUDA."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from ctypes import c_char_p, c_int, c_void_p, py_object
from typing import Any

from tilewright.standins.cuda import images

_name_of = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_set = ctypes.PYFUNCTYPE(c_int, py_object, c_void_p)(("PyCapsule_SetPointer", ctypes.pythonapi))
_Getter = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)
_callbacks: list[object] = []


def redirect(table: Mapping[str, Any], library: ctypes.CDLL) -> None:
    for name, capsule in table.items():
        if name.startswith("_cuda") and (ours := getattr(library, name[1:], None)):
            _set(capsule, ours)
    if "_nvrtcGetCUBIN" in table:
        _remember_sources(table)


def _remember_sources(table: Mapping[str, Any]) -> None:
    """A program that compiles to a cubin gives the driver no PTX, but NVRTC still has it."""
    names = ("CUBIN", "CUBINSize", "PTX", "PTXSize")
    capsules = {name: table[f"_nvrtcGet{name}"] for name in names}
    real = {name: _Getter(_get(each, _name_of(each))) for name, each in capsules.items()}

    def size_of(kind: str, program: int) -> int:
        size = ctypes.c_size_t()
        real[f"{kind}Size"](program, ctypes.byref(size))
        return size.value

    def get_cubin(program: int, out: int) -> int:
        status: int = real["CUBIN"](program, out)
        if not status and (cubin := ctypes.string_at(out, size_of("CUBIN", program))):
            ptx = ctypes.create_string_buffer(size_of("PTX", program) + 1)
            real["PTX"](program, ptx)
            images.register(cubin, ptx.value.decode(errors="replace"))
        return status

    _callbacks.append(_Getter(get_cubin))
    _set(capsules["CUBIN"], _callbacks[-1])
