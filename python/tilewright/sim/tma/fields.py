"""Where the hardware keeps each field in a tensor map's 128 bytes.

NVIDIA calls the layout opaque, but programs write it without the driver. It was read off what the
driver encodes, and off the code that ptxas makes for tensormap.replace.
"""

from __future__ import annotations

from dataclasses import dataclass

MAP_BYTES = 128
MAX_RANK = 5
# This is a NaN in f16 and bf16, and copies of it are one in f32 and f64.
FILL_NAN = 0x7FF7


@dataclass(frozen=True)
class Element:
    """A type of element. Sixteen packed elements take `padded_bytes` in shared memory."""

    name: str
    bits: int
    format: int
    padded_bytes: int = 0

    @property
    def is_tf32(self) -> bool:
        return self.name.startswith("tf32")

    @property
    def is_float(self) -> bool:
        return "f" in self.name

    @property
    def shared_bits(self) -> int:
        return self.padded_bytes // 2 or self.bits


# In the order of the codes of tensormap.replace. A tf32 is an f32 with a flag that rounds it.
ELEMENTS = {
    element.name: element
    for element in (
        Element("u8", 8, 0),
        Element("u16", 16, 1),
        Element("u32", 32, 2),
        Element("s32", 32, 3),
        Element("u64", 64, 4),
        Element("s64", 64, 5),
        Element("f16", 16, 6),
        Element("f32", 32, 7),
        Element("f32.ftz", 32, 8),
        Element("f64", 64, 9),
        Element("bf16", 16, 10),
        Element("tf32", 32, 7),
        Element("tf32.ftz", 32, 8),
        Element("b4x16", 4, 11),
        Element("b4x16_p64", 4, 12, padded_bytes=16),
        Element("b6x16_p32", 6, 13, padded_bytes=16),
    )
}

# The first bit of a field and its width. The items of a list follow each other.
_PLACES = {
    "global_address": (0, 64),
    "is_im2col": (64, 1),
    "rank": (68, 3),
    "format": (71, 4),
    "interleave_layout": (75, 2),
    "swizzle_mode": (77, 2),
    "fill_mode": (79, 1),
    "is_tf32": (80, 1),
    "l2_promotion": (81, 2),
    "swizzle_atomicity": (83, 2),
    "is_swizzle_96": (86, 1),
    "stride_low": (96, 32),
    "stride_high": (224, 4),
    "global_dim": (256, 32),
    "element_stride": (416, 3),
    "box_dim": (440, 8),
    # An im2col map has these in place of the outer dimensions of its box.
    "lower_corner": (448, 16),
    "upper_corner": (464, 16),
    "pixels": (480, 10),
    # The driver's own notes, which the hardware does not read.
    "box_bytes": (512, 32),
    "swizzle_period": (576, 32),
}
_LESS_ONE = ("global_dim", "element_stride", "box_dim", "pixels")
# What tensormap.replace can name, with the length of each list.
REPLACEABLE = {
    "global_address": 0,
    "rank": 0,
    "box_dim": MAX_RANK,
    "global_dim": MAX_RANK,
    "global_stride": MAX_RANK - 1,
    "element_stride": MAX_RANK,
    "elemtype": 0,
    "interleave_layout": 0,
    "swizzle_mode": 0,
    "swizzle_atomicity": 0,
    "fill_mode": 0,
}


class Fields:
    """The bytes of a map, by field. A value that is too wide loses its upper bits."""

    def __init__(self, data: bytes = bytes(MAP_BYTES)) -> None:
        self._bits = int.from_bytes(data, "little")

    def __bytes__(self) -> bytes:
        return self._bits.to_bytes(MAP_BYTES, "little")

    def get(self, name: str, index: int = 0) -> int:
        if name == "global_stride":
            return self.get("stride_high", index) << 36 | self.get("stride_low", index) << 4
        first, width = _PLACES[name]
        return (self._bits >> first + index * width) % 2**width + (name in _LESS_ONE)

    def set(self, name: str, value: int, index: int = 0) -> None:
        if name == "global_stride":
            self.set("stride_low", value >> 4, index)
            self.set("stride_high", value >> 36, index)
            return
        first, width = _PLACES[name]
        change = (value - (name in _LESS_ONE) ^ self._bits >> first + index * width) % 2**width
        self._bits ^= change << first + index * width

    def loss(self, name: str, value: int, index: int) -> str:
        """Describes a value that tensormap.replace would silently change, where that matters."""
        if name == "global_stride":
            is_used = index < self.get("rank") and self.get("global_dim", index + 1) > 1
            if is_used and (value % 16 or value >> 40):
                return f"a stride of {value:,} bytes: it must be a multiple of 16 below 2**40"
        elif name in ("box_dim", "element_stride") and value > (most := 2 ** _PLACES[name][1]):
            return f"a .{name} of {value}: it must be at most {most}"
        return ""

    def replace(self, name: str, value: int, index: int = 0) -> None:
        """Does what tensormap.replace does."""
        if name == "elemtype":
            element = list(ELEMENTS.values())[value]
            self.set("format", element.format)
            # No other type clears the flag.
            if element.is_tf32:
                self.set("is_tf32", 1)
            return
        self.set(name, value, index)
        if name == "swizzle_mode":
            self.set("is_swizzle_96", value >> 2)
