"""What a tensor map says, and the rules that it must keep."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.errors import LaunchError
from tilewright.sim.limits import SM_SHARED_BYTES
from tilewright.sim.tma.fields import ELEMENTS, MAX_RANK, Element, Fields

MAX_BOX = 256
MAX_PIXELS = 1024
MAX_ELEMENT_STRIDE = 8
_ADDRESS_BITS = 57
# Each in the order of its codes.
SWIZZLES = (0, 32, 64, 128)
INTERLEAVES = (0, 16, 32)
ATOMS = ((16, False), (32, False), (32, True), (64, False))


@dataclass(frozen=True)
class Descriptor:
    """A tensor map, with the innermost dimension first.

    `strides_bytes` starts at the second dimension. An im2col map has corners, and its box is the
    channels of a pixel and the pixels of a column.
    """

    element: Element
    address: int
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave_bytes: int = 0
    swizzle_bytes: int = 0
    atom_bytes: int = 16
    flips_halves: bool = False
    fills_nan: bool = False
    l2_promotion: int = 0
    corners: tuple[tuple[int, ...], tuple[int, ...]] | None = None

    def __hash__(self) -> int:
        return self.address

    @functools.cached_property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spatial_axes(self) -> range:
        """W, H and D, as far as there are any. Interleaving moves the channels after them."""
        return range(self.rank - 2) if self.interleave_bytes else range(1, self.rank - 1)

    @property
    def nominal_bytes(self) -> int:
        """The size of the box by the driver's count, which drops a stride's last partial step."""
        steps = (1, 1) if self.corners else self.element_strides
        count = math.prod(n // max(step, 1) for n, step in zip(self.box, steps, strict=True))
        return count * self.element.shared_bits // 8

    def encode(self) -> bytes:
        fields = Fields()
        for name, value in {
            "global_address": self.address,
            "rank": self.rank - 1,
            "format": self.element.format,
            "is_tf32": self.element.is_tf32,
            "interleave_layout": INTERLEAVES.index(self.interleave_bytes),
            "swizzle_mode": SWIZZLES.index(self.swizzle_bytes),
            "swizzle_atomicity": ATOMS.index((self.atom_bytes, self.flips_halves)),
            "fill_mode": self.fills_nan,
            "l2_promotion": self.l2_promotion,
            "box_bytes": self.nominal_bytes,
            "swizzle_period": 8 * self.swizzle_bytes or 16,
        }.items():
            fields.set(name, value)
        for name, values in {
            "global_dim": self.shape,
            "global_stride": self.strides_bytes,
            "element_stride": self.element_strides,
            "box_dim": self.box[:1] if self.corners else self.box,
        }.items():
            for index, value in enumerate(values):
                fields.set(name, value, index)
        if self.corners:
            width = corner_bits(self.rank)
            fields.set("is_im2col", 1)
            fields.set("pixels", self.box[1])
            for name, corner in zip(("lower_corner", "upper_corner"), self.corners, strict=True):
                fields.set(name, sum(x % 2**width << i * width for i, x in enumerate(corner)))
        return bytes(fields)


def corner_bits(rank: int) -> int:
    return 16 // (rank - 2)


def refuse(broken: list[str]) -> None:
    if broken:
        raise LaunchError("\n  ".join(["the driver would refuse this tensor map:", *broken]))


def broken_rules(map: Descriptor, outermost_first: bool = False) -> Iterator[str]:
    """The driver's rules. `outermost_first` numbers the dimensions as NumPy does."""
    least = 3 if map.corners or map.interleave_bytes else 1
    if not least <= map.rank <= MAX_RANK:
        yield f"the rank is {map.rank}, and must be {least} to {MAX_RANK}"
        return
    axes = [(n, map.rank - 1 - n if outermost_first else n) for n in range(map.rank)]
    align = 32 if map.interleave_bytes == 32 or map.element.padded_bytes else 16
    if map.address % align:
        yield f"the address is {map.address % align} past a multiple of {align} bytes"
    if not 0 <= map.address < 2**_ADDRESS_BITS:
        yield f"the address {map.address:#x} has more than {_ADDRESS_BITS} bits"
    for name, axis in axes:
        if not 1 <= map.shape[axis] <= 2**32:
            yield f"dimension {name} has size {map.shape[axis]}, and must have 1 to 2**32"
        if axis and ((stride := map.strides_bytes[axis - 1]) % align or not 0 <= stride < 2**40):
            yield (
                f"dimension {name} has a stride of {stride} bytes, "
                f"and must have a multiple of {align} from 0 up to 2**40"
            )
        if not 1 <= (step := map.element_strides[axis]) <= MAX_ELEMENT_STRIDE:
            yield f"element stride {name} is {step}, and must be 1 to {MAX_ELEMENT_STRIDE}"
        if not map.corners and not 1 <= map.box[axis] <= MAX_BOX:
            yield f"box dimension {name} is {map.box[axis]}, and must be 1 to {MAX_BOX}"
    if map.corners:
        yield from _broken_im2col_rules(map, *map.corners)
    yield from _broken_row_rules(map)
    if map.fills_nan and not map.element.is_float:
        yield f"elements of .{map.element.name} have no NaN to fill with"


def _broken_im2col_rules(
    map: Descriptor, lower: tuple[int, ...], upper: tuple[int, ...]
) -> Iterator[str]:
    for count, most, what in zip(
        map.box, (MAX_BOX, MAX_PIXELS), ("channels in a pixel", "pixels in a column"), strict=True
    ):
        if not 1 <= count <= most:
            yield f"there are {count} {what}, and must be 1 to {most}"
    limit = 2 ** (corner_bits(map.rank) - 1)
    if outside := [x for x in lower + upper if not -limit <= x < limit]:
        yield f"a corner is at {outside[0]}, and must be at {-limit} to {limit - 1}"
    ends = (map.shape[axis] + high for axis, high in zip(map.spatial_axes, upper, strict=True))
    # The driver adds in 32 bits, with a sign.
    if any((end + 2**31) % 2**32 - 2**31 <= low for low, end in zip(lower, ends, strict=True)):
        yield "the corners leave no pixel between them"


def _broken_row_rules(map: Descriptor) -> Iterator[str]:
    element, swizzle = map.element, map.swizzle_bytes
    row_bytes = map.box[0] * element.shared_bits / 8
    if row_bytes % 16:
        yield f"a row of the box has {row_bytes:g} bytes, and must have a multiple of 16"
    if not map.interleave_bytes and 0 < swizzle < row_bytes:
        yield f"a row of the box has {row_bytes:g} bytes, more than the swizzle of {swizzle}"
    if map.atom_bytes != 16 and swizzle != 128:
        yield f"atoms of {map.atom_bytes} bytes need a swizzle of 128, not {swizzle}"
    if (box_bytes := map.nominal_bytes) > SM_SHARED_BYTES:
        yield f"the box has {box_bytes:,} bytes, more than the {SM_SHARED_BYTES:,} of an SM"
    if element.bits >= 8:
        return
    if map.shape[0] % (multiple := 128 if element.padded_bytes else 2):
        yield f"a row has {map.shape[0]} of .{element.name}, and needs a multiple of {multiple}"
    if element.padded_bytes and map.box[0] != 128:
        yield f"a row of the box has {map.box[0]} of .{element.name}, and must have 128"
    if element.padded_bytes and (swizzle not in (0, 128) or map.flips_halves):
        yield f"elements of .{element.name} do not take this swizzle"


class UnusableMap(Exception):
    """Some bytes hold no valid map, or one of a kind that is not simulated."""

    def __init__(self, reason: str, is_valid: bool = False) -> None:
        super().__init__(reason)
        self.is_valid = is_valid


@functools.lru_cache(maxsize=64)
def decode(data: bytes) -> Descriptor:
    """A program may have built the map itself, so the driver's rules are checked again."""
    get = Fields(data).get
    rank, is_im2col, interleave = get("rank") + 1, get("is_im2col"), get("interleave_layout")
    elements = [element for element in ELEMENTS.values() if element.format == get("format")]
    is_ranked = 1 + 2 * is_im2col <= rank <= MAX_RANK
    if not any(data) or not elements or not is_ranked or interleave >= len(INTERLEAVES):
        raise UnusableMap("the copy's map address does not hold a tensor map")
    if get("is_swizzle_96"):
        raise UnusableMap("the simulator does not know the swizzle of 96 bytes", True)

    def each(name: str, count: int = rank) -> tuple[int, ...]:
        return tuple(get(name, index) for index in range(count))

    def corner(name: str) -> tuple[int, ...]:
        width = corner_bits(rank)
        half = 2 ** (width - 1)
        return tuple(((get(name) >> i * width) + half) % 2**width - half for i in range(rank - 2))

    found = Descriptor(
        elements[-1 if get("is_tf32") else 0],
        get("global_address"),
        each("global_dim"),
        each("global_stride", rank - 1),
        (get("box_dim"), get("pixels")) if is_im2col else each("box_dim"),
        each("element_stride"),
        INTERLEAVES[interleave],
        SWIZZLES[get("swizzle_mode")],
        *ATOMS[get("swizzle_atomicity")],
        bool(get("fill_mode")),
        get("l2_promotion"),
        (corner("lower_corner"), corner("upper_corner")) if is_im2col else None,
    )
    if broken := list(broken_rules(found)):
        raise UnusableMap(f"the tensor map is invalid: {'; '.join(broken)}")
    return found
