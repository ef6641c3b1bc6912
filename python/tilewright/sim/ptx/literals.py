"""The bits of a literal, as an operand of some type."""

from __future__ import annotations

import numpy as np

from tilewright.sim.ptx.syntax import Number
from tilewright.sim.ptx.types import TYPE_BYTES


def literal_bits(number: Number, type_name: str) -> int:
    value, size = number.value, TYPE_BYTES[type_name]
    is_float_type = type_name in ("f32", "f64")
    if type_name == "pred":
        return int(value != 0)
    if number.float_bytes:
        if number.float_bytes == size or not is_float_type:
            return int(value)
        value = float(np.array(value, f"u{number.float_bytes}").view(f"f{number.float_bytes}"))
    if is_float_type or (isinstance(value, float) and size in (2, 4, 8)):
        with np.errstate(over="ignore"):
            return int(np.array(value, f"f{size}").view(f"u{size}"))
    return int(np.nan_to_num(value)) if isinstance(value, float) else value
