"""Element types, and the type in which two of them meet."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal

import ml_dtypes
import numpy as np
from mlir import ir

from tilewright.fallback import compat
from tilewright_ir.types import scalar_type

from .places import refusal

if TYPE_CHECKING:
    from .scalars import Operand, Scalar

Kind = Literal["bool", "int", "uint", "float"]
Number = bool | int | float

_NAMED: dict[str, DType] = {}
_VECTOR = re.compile(r"(\w+?)_?x(2|4|8|16|32)")


class DType(str):
    """An element type. It equals its name, and calling it casts.

    `DType(x)` accepts a name, a Python type, or a NumPy or PyTorch type.
    """

    kind: Kind
    bits: int
    """Of one lane."""
    numpy: np.dtype[Any]
    lanes = 1
    is_coded = False
    """The IR has no such type. A value is a byte, which casts encode and decode."""
    _mlir_name: str

    def __new__(cls, spelling: object) -> DType:
        if isinstance(spelling, DType):
            return spelling
        name = spelling.__name__ if isinstance(spelling, type) else str(spelling)
        if (found := named(name.removeprefix("torch."))) is None:
            known = ", ".join(dict.fromkeys(t for t in _NAMED.values() if t.lanes == 1))
            note = f"the types are {known}, and vectors such as float16x2"
            raise refusal(f"`{name}` is not an element type", note)
        return found

    def __reduce__(self) -> tuple[type[DType], tuple[str]]:
        return DType, (str(self),)

    def __call__(self, value: Operand) -> Scalar:
        from .casts import cast

        return cast(value, self)

    @property
    def bytes(self) -> int:
        """Rounded up."""
        return -(-self.bits * self.lanes // 8)

    itemsize = bytes

    @property
    def element(self) -> DType:
        """The type of one lane."""
        return self if self.lanes == 1 else _NAMED[self.rpartition("x")[0]]

    def with_lanes(self, lanes: int) -> DType:
        return self.element if lanes == 1 else DType(f"{self.element}x{lanes}")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_signed(self) -> bool:
        return self.kind == "int"

    @property
    def is_fp8(self) -> bool:
        return self in (float8_e4m3fn, float8_e5m2)

    @property
    def saturates(self) -> bool:
        """Whether a cast of what is too large gives its largest finite float."""
        return self.is_float and self.bits <= 8

    @property
    def decoded(self) -> DType:
        """The type that stands for it in arithmetic."""
        if not self.is_coded:
            return self
        return float32 if self.is_float else int8 if self.is_signed else uint8

    @property
    def stored(self) -> DType:
        """The type of a value read from a buffer of this type."""
        return float32 if self.is_float and self.bits == 32 and self.lanes == 1 else self

    @property
    def limits(self) -> tuple[Number, Number]:
        """The least and the greatest finite value."""
        if self.is_float:
            info = ml_dtypes.finfo(self.numpy)
            return float(info.min), float(info.max)
        if self.is_signed:
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    def holds(self, number: int) -> bool:
        """Whether this type represents an integer exactly, as it does all smaller ones."""
        if self.is_float:
            return abs(number) <= 2 << int(ml_dtypes.finfo(self.numpy).nmant)
        least, greatest = self.limits
        return least <= number <= greatest

    def mlir(self) -> ir.Type:
        if self.lanes > 1:
            raise refusal(f"this takes single numbers, not {self}", help="pass each lane")
        return scalar_type(self._mlir_name)

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, _PACKED_IN_TORCH.get(self.element, self.element.stored))


def named(name: str) -> DType | None:
    if name not in _NAMED and (parts := _VECTOR.fullmatch(name)):
        if (lane := _NAMED.get(parts[1])) is None or lane.lanes > 1:
            return None
        vector = str.__new__(DType, f"{lane}x{parts[2]}")
        vars(vector).update(vars(lane), lanes=int(parts[2]))
        _NAMED[name] = _NAMED.setdefault(vector, vector)
    return _NAMED.get(name)


def _define(name: str, kind: Kind, bits: int, mlir_name: str, *aliases: str) -> DType:
    dtype = str.__new__(DType, name)
    dtype.kind, dtype.bits, dtype._mlir_name = kind, bits, mlir_name
    dtype.is_coded = mlir_name == "i8" and (bits < 8 or kind == "float")
    dtype.numpy = np.dtype(np.float32 if name == "tfloat32" else name)
    _NAMED.update(dict.fromkeys((name, *aliases), dtype))
    return dtype


boolean = _define("bool", "bool", 1, "i1")
int4 = _define("int4", "int", 4, "i8")
int8 = _define("int8", "int", 8, "i8")
int16 = _define("int16", "int", 16, "i16", "short")
int32 = _define("int32", "int", 32, "i32", "int")
int64 = _define("int64", "int", 64, "i64", "long", "handle")
uint4 = _define("uint4", "uint", 4, "i8")
uint8 = _define("uint8", "uint", 8, "i8")
uint16 = _define("uint16", "uint", 16, "i16")
uint32 = _define("uint32", "uint", 32, "i32", "uint")
uint64 = _define("uint64", "uint", 64, "i64", "ulong")
float4_e2m1fn = _define("float4_e2m1fn", "float", 4, "i8")
float8_e8m0fnu = _define("float8_e8m0fnu", "float", 8, "i8")
float8_e4m3fn = _define("float8_e4m3fn", "float", 8, "f8E4M3FN", "float8_e4m3", "e4m3_float8")
float8_e5m2 = _define("float8_e5m2", "float", 8, "f8E5M2", "e5m2_float8")
float16 = _define("float16", "float", 16, "f16", "half")
bfloat16 = _define("bfloat16", "float", 16, "bf16")
float32 = _define("float32", "float", 32, "f32", "float")
tfloat32 = _define("tfloat32", "float", 32, "f32")
float64 = _define("float64", "float", 64, "f64", "double")
loose_float = str.__new__(DType, "float")
"""The type of a variable that holds only Python's floats, and what integers make of them."""
vars(loose_float).update(vars(float32))
_PACKED_IN_TORCH: dict[DType, str] = {
    int4: "int8",
    uint4: "uint8",
    float4_e2m1fn: "float4_e2m1fn_x2",
}


def unsigned(bits: int) -> DType:
    return DType(f"uint{bits}")


def at_least_float32(dtype: DType) -> DType:
    """The float that keeps the digits of a type."""
    return float64 if dtype.bits == 64 else float32


def promote(left: DType, right: DType) -> DType:
    """The type in which values of two types meet. docs/language.md has the table."""
    left, right = left.stored, right.stored
    if left is right:
        return left
    if boolean in (left, right):
        return right if left is boolean else left
    if left.is_float or right.is_float:
        return float64 if float64 in (left, right) else float32
    if left.bits == right.bits:
        return unsigned(left.bits)
    return left if left.bits > right.bits else right


def literal_type(number: Number, beside: DType | None = None) -> DType:
    """The type of a Python number that stands alone, or beside a value of another type."""
    if isinstance(number, bool):
        return boolean
    if isinstance(number, float):
        return float32 if beside is None else at_least_float32(beside)
    if beside is not None and beside.is_float:
        return beside if beside.holds(number) else at_least_float32(beside)
    wide = [beside] if beside is not None and beside.bits >= 32 else []
    for dtype in (*wide, *([] if beside is uint32 else [int32]), int64, uint64):
        if dtype.holds(number):
            return dtype
    raise refusal(f"an integer of {number.bit_length()} bits fits no type")


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return compat("modules").attribute("language.dtypes", name)
