"""Constants of the source as scalars."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from mlir import ir

from tilewright_ir.linear import Int

from .engine import Lowering
from .registers import FORM_TYPES, Scalar, is_fp8
from .upstream import type_of

_FP8 = {"f8E4M3FN": ml_dtypes.float8_e4m3fn, "f8E5M2": ml_dtypes.float8_e5m2}


def literal(cx: Lowering, attribute: ir.Attribute) -> Scalar:
    type = type_of(attribute)
    if type == "i1":
        return bool(attribute.value)
    if type in FORM_TYPES:
        return Int(attribute.value)
    if is_fp8(type):
        return cx.emit.constant(int(np.array(attribute.value, _FP8[type]).view(np.uint8)), "i8")
    with cx.emit.at_entry():
        return cx.emit.pure("arith.constant", type, value=attribute)
