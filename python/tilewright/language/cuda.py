"""Calls of CUDA C++, and the addresses that they take."""

from __future__ import annotations

import json
import math
import re
from typing import Any

from mlir import ir

from .buffers import Buffer, Cell, Element, Variable, cell_of
from .dtypes import DType, uint32, uint64
from .exposure import exposed
from .held import in_registers
from .places import refusal
from .ptx.tma import TensorMap
from .scalars import Scalar, scalar
from .schedules import Barrier, Barriers, barrier_operands
from .trace import current

_NAME = re.compile(r"(::)?[A-Za-z_][\w:]*(<[\w:<>, *&+\-()]*>(::\w+)?)?", re.ASCII)
_NO_RESULT = ("", "void", "handle")
_SPELLINGS = {
    "bool": "bool",
    "float16": "half_t",
    "bfloat16": "bfloat16_t",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "fp8_e4_t",
    "float8_e5m2": "fp8_e5_t",
    "float8_e8m0fnu": "fp8_e8_t",
}


class Address(Cell):
    """An element where it stands for its address. As a number it is that, in global memory."""

    def read(self) -> Scalar:
        if self.storage.space != "global":
            raise refusal(
                f"this is an address in {self.storage.space} memory, where a number is needed",
                help="use `T.ptx.address` for the 32 bits of one in shared memory",
            )
        return _address(self.operands(), uint64)


def address_of(place: Any) -> Address | Barrier | Barriers:
    """That of an element, of a buffer's first, or of a barrier."""
    if isinstance(place, Barrier | Barriers):
        return place
    cell = cell_of(place, "what has an address")
    return Address(cell.storage, cell.indices, axes=cell.axes)


def import_source(source: str | None = None) -> None:
    """Adds CUDA C++ for this kernel's calls."""
    if not isinstance(source, str | None):
        raise refusal(f"the source must be a string, not a {type(source).__name__}")
    if source:
        with current().launch.at_top():
            current().effect("tile.cuda_source", attributes={"text": source})


def call_extern(*operands: Any, dtype: object = ...) -> Scalar | None:
    """Calls a function of the kernel's C++ or of CUDA in each thread. It is inlined.

    It takes the result's type, unless that is given by keyword, then the name and the arguments.
    """
    if len(operands := operands if dtype is ... else (dtype, *operands)) < 2:
        raise refusal("this needs the type of the result and the name of a C++ function")
    dtype, func_name, *args = operands
    if not isinstance(func_name, str) or not _NAME.fullmatch(func_name):
        raise refusal(f"{func_name!r} is not the name of a C++ function")
    is_void = dtype is None or getattr(dtype, "__name__", dtype) in (*_NO_RESULT, "ptr")
    results = [] if is_void else [DType(dtype).stored]
    with in_registers(*args) as held:
        pairs = zip(args, held, strict=True)
        return _call(func_name, [a if a is own else address_of(own) for a, own in pairs], results)


def _call(func_name: str, args: list[Any], results: list[DType]) -> Scalar | None:
    passed, trace = list(map(_argument, args)), current()
    trace.launch.has_instructions = True
    types = [type for type, _ in passed] + list(map(_spelled, results))
    attributes = {
        "callee": func_name,
        "types": ir.ArrayAttr.get(list(map(ir.StringAttr.get, types))),
        "block": [*trace.launch.threads, 1][:3] if len(trace.launch.threads) > 1 else None,
    }
    values = [value.value for _, value in passed if value is not None]
    op = trace.effect("tile.call", values, [each.mlir() for each in results], 0, attributes)
    return Scalar(results[0], op.result) if results else None


def _spelled(dtype: DType) -> str:
    element = dtype.element.stored
    return "uint8_t" if element.bits == 4 else _SPELLINGS.get(element, f"{element}_t")


def _address(operands: list[ir.Value], dtype: DType) -> Scalar:
    return Scalar(dtype, current().value("tile.address", operands, dtype.mlir()))


def _argument(value: Any) -> tuple[str, Scalar | None]:
    """Its type in C++, and its operand."""
    if isinstance(value, str):
        return json.dumps(value), None
    if isinstance(value, TensorMap):
        return "tilewright::Map", value.address
    if isinstance(value, Barrier | Barriers):
        return "uint64_t*", _address(barrier_operands(value), uint32)
    if isinstance(value, Buffer | Address):
        cell = cell_of(value, "an argument")
        space = cell.storage.space
        if space == "tmem" or (space == "local" and cell.dtype.bits == 4):
            raise refusal(
                f"C++ cannot address `{cell.storage.name}`, a {space} buffer of {cell.dtype}",
                help="pass a local buffer, of bytes if its elements are narrower",
            )
        pointer = _address(cell.operands(), uint64 if space == "global" else uint32)
        element = cell.storage.cpp_type or _spelled(cell.dtype)
        if isinstance(value, Buffer) and space == "local" and value.is_whole:
            return f"{element}[{math.prod(value.shape) * cell.dtype.lanes}]", pointer
        exposed(cell)
        return f"{element}*", pointer
    number = scalar(value)
    if number.dtype.bits == 4:
        number = number.dtype.decoded(number)
    elif (own := _variable(value)) is not None:
        element = own.storage.cpp_type or _spelled(number.dtype)
        return f"{element}&", _address(own.operands(), uint32)
    return _spelled(number.dtype), number


def _variable(value: Any) -> Cell | None:
    """The local element that an argument names, which the function may take by reference."""
    if isinstance(value, Element) and value.cell.storage.space == "local":
        return value.cell if value.cell.read().linear == value.linear else None
    return value if isinstance(value, Variable) else None
