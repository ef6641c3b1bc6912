"""The arithmetic of the tensor cores, and how undefined values spread through it.

Products are summed in float32 in no particular order, so a result equals the hardware's when every
partial sum is exact, as with small integers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.sim import _core
from tilewright.sim.isa.formats import FORMATS
from tilewright.sim.machine.registers import Origin, Undefined
from tilewright.sim.ptx.types import STORAGE, Array

_INTEGERS = {name: STORAGE[name] for name in ("s8", "u8", "s32")}
ELEMENT_BYTES = {name: form.dtype.itemsize for name, form in FORMATS.items()} | {
    name: dtype.itemsize for name, dtype in _INTEGERS.items()
}
_PACKED_BITS = {"s4": 4, "u4": 4, "b1": 1}
ELEMENT_BITS = {name: 8 * size for name, size in ELEMENT_BYTES.items()} | _PACKED_BITS
# The formats in which 16 narrow elements have 16 bytes of shared memory to themselves.
PADDED_BITS = {"b4x16_p64": 4, "b6x16_p32": 6}
_TF32_BITS = np.uint32(0xFFFFE000)

Arrange = Callable[[Array], Array]


@dataclass(slots=True)
class Matrix:
    """Values, and a flag for each if any is undefined. Leading dimensions are a batch."""

    values: Array
    undefined: Array | None = None
    origin: Origin | None = None

    @staticmethod
    def of(data: Array, undefined: Undefined | None, type_name: str, arrange: Arrange) -> Matrix:
        """Decodes rows of bytes or registers, and lets `arrange` put the elements in place."""
        if bits := _PACKED_BITS.get(type_name):
            data = np.ascontiguousarray(data).view(np.uint8)
            data, undefined = unpack(data, undefined, bits, 8 * data.shape[1] // bits)
            data, type_name = (data ^ 8) - 8 if type_name == "s4" else data, "s8"
        size = ELEMENT_BYTES[type_name]
        if data.itemsize != size and (size > 2 or type_name in _INTEGERS):
            data = np.ascontiguousarray(data).view(f"u{size}")
        if type_name in _INTEGERS:
            # float64 holds every sum exactly, and NumPy multiplies it far faster than integers.
            values = data.view(_INTEGERS[type_name]).astype(np.float64)
        else:
            values = FORMATS[type_name].decode(data & _TF32_BITS if type_name == "tf32" else data)
        if undefined is None:
            return Matrix(arrange(values))
        flags = undefined.bytes.reshape(len(data), -1, size).max(axis=2)
        return Matrix(arrange(values), arrange(flags), undefined.origin)

    def arranged(self, arrange: Arrange) -> Matrix:
        flags = None if self.undefined is None else arrange(self.undefined)
        return Matrix(arrange(self.values), flags, self.origin)

    @staticmethod
    def stacked(matrices: Sequence[Matrix]) -> Matrix:
        if len(matrices) == 1:
            return matrices[0].arranged(lambda x: x[None])
        values = np.stack([matrix.values for matrix in matrices])
        origin = next((matrix.origin for matrix in matrices if matrix.origin), None)
        if origin is None:
            return Matrix(values)
        clear = np.zeros(values.shape[1:], np.bool_)
        flags = [clear if matrix.undefined is None else matrix.undefined for matrix in matrices]
        return Matrix(values, np.stack(flags), origin)

    def scaled(self, factor: float) -> Matrix:
        return self if factor == 1 else Matrix(self.values * factor, self.undefined, self.origin)

    def widened(self) -> Matrix:
        return Matrix(self.values.astype(np.float64), self.undefined, self.origin)

    def times(self, other: Matrix) -> Matrix:
        values, origin = self.values @ other.values, self.origin or other.origin
        if origin is None:
            return Matrix(values)
        flags = np.zeros(values.shape, np.bool_)
        if self.undefined is not None:
            flags |= self.undefined.any(axis=-1, keepdims=True)
        if other.undefined is not None:
            flags |= other.undefined.any(axis=-2, keepdims=True)
        return Matrix(values, flags, origin)

    def differences(self, other: Matrix) -> Matrix:
        """For matrices of bits, a product with xor in place of multiplication."""
        both = self.times(other)
        either = self.values.sum(axis=-1, keepdims=True) + other.values.sum(axis=-2, keepdims=True)
        return Matrix(either - 2 * both.values, both.undefined, both.origin)

    def combined(self, function: np.ufunc, other: Matrix) -> Matrix:
        """Applies a function to the elements of two matrices."""
        if self.undefined is None and other.undefined is None:
            return Matrix(function(self.values, other.values))
        flags = [matrix.undefined for matrix in (self, other) if matrix.undefined is not None]
        union = flags[0] | flags[-1] if flags else None
        values = function(self.values, other.values)
        union = None if union is None else np.broadcast_to(union, values.shape)
        return Matrix(values, union, self.origin or other.origin)

    def encode(self, type_name: str, saturates: bool = False) -> tuple[Array, Undefined | None]:
        """Rows of elements in an accumulator's type, and the flags of their bytes."""
        values = self.values
        if type_name == "s32":
            values = np.clip(values, -(2**31), 2**31 - 1) if saturates else values
            values = values.astype(np.int64).astype(np.int32)
        elif type_name == "f16":
            values = np.ascontiguousarray(values, np.float16).view(np.uint32)
        if self.undefined is None or self.origin is None:
            return values, None
        flags = np.repeat(self.undefined, ELEMENT_BYTES[type_name], axis=1)
        return values, Undefined(flags, self.origin)


def unpack(
    data: Array, undefined: Undefined | None, bits: int, count: int
) -> tuple[Array, Undefined | None]:
    """Gives a byte of its own to each of the first `count` narrow elements of every row."""

    def spread(rows: Array) -> Array:
        if bits == 4:
            used = rows[:, : count // 2]
            return np.stack([used & 15, used >> 4], axis=2).reshape(-1, count)
        fields = np.unpackbits(rows, axis=1, count=bits * count, bitorder="little")
        return np.packbits(fields.reshape(-1, count, bits), axis=2, bitorder="little")[:, :, 0]

    if undefined is None or not undefined.bytes[:, : bits * count // 8].any():
        return spread(data), None
    return spread(data), Undefined(spread(undefined.bytes * np.uint8(255)) != 0, undefined.origin)


def narrow_floats(
    data: Array, undefined: Undefined | None, type_name: str, is_packed: bool
) -> tuple[Array, Undefined | None]:
    """Elements of registers or tensor memory. An e2m1 with a byte to itself is in the middle."""
    if is_packed:
        return unpack(data, undefined, 4, 2 * data.shape[1])
    return data >> 2 if type_name == "e2m1" else data, undefined


def as_a_operand(elements: Array, per_register: int, rows: int = 16) -> Array:
    """From (threads, elements) to (warps, rows, k), as mma and wgmma lay out A."""
    return _core.as_a_operand(elements, per_register, rows)


def as_fragments(matrices: Array) -> Array:
    """From (warps, rows, n) to (threads, elements), as mma and wgmma lay out the accumulator."""
    return _core.as_fragments(matrices)


def has_native_product(d_type: str, a_type: str, b_type: str, c_type: str) -> bool:
    """Whether `_core.multiply_halves` takes these types."""
    return d_type == c_type == "f32" and a_type == b_type and a_type in ("f16", "bf16")
