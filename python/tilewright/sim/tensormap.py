"""Tensor maps: the driver's rules for them, and the 128 bytes that a kernel is given."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim.limits import SM_SHARED_BYTES
from tilewright.sim.ptx.types import STORAGE, Array

MAP_BYTES = 128
MAX_RANK = 5
MAX_BOX = 256
SWIZZLES = (0, 32, 64, 128)

# The real layout is opaque. This one has the fields and codes of tensormap.replace.
MAGIC = b"TMAP"
LAYOUT = np.dtype(
    [
        ("global_address", "u8"),
        ("global_dim", "u8", MAX_RANK),
        ("global_stride", "i8", MAX_RANK - 1),
        ("box_dim", "u4", MAX_RANK),
        ("element_stride", "u1", MAX_RANK),
        ("rank", "u1"),
        ("elemtype", "u1"),
        ("swizzle_mode", "u1"),
        ("swizzle_atomicity", "u1"),
        ("interleave_layout", "u1"),
        ("fill_mode", "u1"),
        ("magic", "S17"),
    ]
)
_ELEMENTS = ("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16")
# The types that a reducing copy must know. All others move as unsigned integers.
_ARITHMETIC_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int32": "s32",
    "int64": "s64",
}


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tiled tensor map over an array, as an argument of `run`.

    `box` is ordered like the array's shape, and `swizzle` is 0, 32, 64 or 128 bytes.
    """

    array: Array
    box: Sequence[int]
    swizzle: int = 0

    def __post_init__(self) -> None:
        array = self.array
        if not isinstance(array, np.ndarray):
            raise LaunchError(f"a tensor map needs a NumPy array, not {type(array).__name__}")
        box = np.array(self.box, object)
        if box.ndim != 1 or not all(isinstance(n, numbers.Integral) for n in box):
            raise LaunchError(f"a tensor map's box must be a list of integers, not {self.box!r}")
        object.__setattr__(self, "box", tuple(map(int, self.box)))
        geometry = array.ctypes.data, array.itemsize, array.shape, array.strides
        if broken := list(_broken_rules(*geometry, self.box, self.swizzle)):
            raise LaunchError("\n  ".join(["the driver would refuse this tensor map:", *broken]))

    def encode(self, address: int) -> bytes:
        """The map's bytes, given the simulated address of the array."""
        array, rank, fields = self.array, self.array.ndim, np.zeros((), LAYOUT)
        element = _ARITHMETIC_TYPES.get(array.dtype.name, f"u{8 * array.itemsize}")
        fields["magic"], fields["global_address"], fields["rank"] = MAGIC, address, rank - 1
        fields["elemtype"] = _ELEMENTS.index(element)
        fields["swizzle_mode"], fields["element_stride"] = SWIZZLES.index(self.swizzle), 1
        fields["box_dim"][:rank], fields["global_dim"][:rank] = self.box[::-1], array.shape[::-1]
        fields["global_stride"][: rank - 1] = array.strides[-2::-1]
        return fields.tobytes()


def _broken_rules(
    address: int,
    size: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
) -> Iterator[str]:
    """Dimensions are in NumPy's order, and `size` is that of an element."""
    if not 1 <= len(shape) <= MAX_RANK:
        yield f"the rank is {len(shape)}, and must be 1 to {MAX_RANK}"
    if len(box) != len(shape):
        yield f"the box {box} does not have the array's rank of {len(shape)}"
    if size not in (1, 2, 4, 8):
        yield f"an element has {size} bytes, and must have 1, 2, 4 or 8"
    if address % 16:
        yield f"the address is {address % 16} past a multiple of 16 bytes"
    for axis, (extent, stride) in enumerate(zip(shape, strides, strict=True)):
        if not 1 <= extent <= 2**32:
            yield f"dimension {axis} has size {extent}, and must have 1 to 2**32"
        if extent <= 1:
            continue  # Its stride is never used, and NumPy's may be anything.
        if axis == len(shape) - 1:
            if stride != size:
                yield f"the last stride is {stride} bytes, and must be one element of {size}"
        elif stride % 16 or not 0 <= stride < 2**40:
            yield (
                f"dimension {axis} has a stride of {stride} bytes, "
                "and must have a multiple of 16 from 0 up to 2**40"
            )
    for axis, extent in enumerate(box):
        if not 1 <= extent <= MAX_BOX:
            yield f"box dimension {axis} is {extent}, and must be 1 to {MAX_BOX}"
    row_bytes = box[-1] * size if box else 0
    if row_bytes % 16:
        yield f"a row of the box has {row_bytes} bytes, and must have a multiple of 16"
    if not isinstance(swizzle, numbers.Integral) or swizzle not in SWIZZLES:
        yield f"the swizzle is {swizzle!r}, and must be 0, 32, 64 or 128"
    elif 0 < swizzle < row_bytes:
        yield f"a row of the box has {row_bytes} bytes, more than the swizzle of {swizzle}"
    if (box_bytes := size * math.prod(box)) > SM_SHARED_BYTES:
        yield f"the box has {box_bytes:,} bytes, more than the {SM_SHARED_BYTES:,} of an SM"


@dataclass(frozen=True)
class Descriptor:
    """A tensor map as the kernel's copies see it, with the innermost dimension first."""

    address: int
    element: str
    swizzle_bytes: int
    box: tuple[int, ...]
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]


class UnusableMap(Exception):
    """Some bytes hold no valid map, or one of a kind that is not simulated."""

    def __init__(self, reason: str, is_valid: bool = False) -> None:
        super().__init__(reason)
        self.is_valid = is_valid


@functools.lru_cache(maxsize=64)
def decode(data: bytes) -> Descriptor:
    """A kernel may have built the map itself, so the driver's rules are checked again."""
    fields = np.frombuffer(data, LAYOUT)[0]
    if fields["magic"] != MAGIC or fields["rank"] >= MAX_RANK:
        raise UnusableMap("the copy's map address does not hold a tensor map")
    rank = int(fields["rank"]) + 1
    if (
        fields["elemtype"] >= len(_ELEMENTS)
        or fields["swizzle_mode"] >= len(SWIZZLES)
        or (fields["element_stride"][1:rank] > 1).any()
        or any(fields[name] for name in ("swizzle_atomicity", "interleave_layout", "fill_mode"))
    ):
        raise UnusableMap("the simulator does not know the type, layout or fill of this map", True)
    element, swizzle = _ELEMENTS[fields["elemtype"]], SWIZZLES[fields["swizzle_mode"]]
    address, size = int(fields["global_address"]) % 2**62, STORAGE[element].itemsize
    box, shape = (tuple(fields[name][:rank].tolist()) for name in ("box_dim", "global_dim"))
    strides = (size, *fields["global_stride"][: rank - 1].tolist())
    if broken := list(_broken_rules(address, size, shape[::-1], strides[::-1], box[::-1], swizzle)):
        raise UnusableMap(f"the tensor map is invalid: {'; '.join(broken)}")
    return Descriptor(address, element, swizzle, box, shape, strides)
