"""Global memory that a launch provides for the compiler's own use."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import ALIGNED, NAME, WORKSPACE
from tilewright_ir.types import buffer_type, element_bytes, shape_of

from .analysis.structure import argument_attribute, body
from .launch import Param


def new_workspace(
    kernel: tile.KernelOp, name: str, shape: Sequence[int], element: ir.Type, zeroed: bool = False
) -> ir.Value:
    """A new argument. A `zeroed` one starts as zeros, and the kernel must leave it so."""
    attributes = {
        NAME: ir.StringAttr.get(name),
        ALIGNED: ir.UnitAttr.get(),
        WORKSPACE: ir.StringAttr.get("zeroed" if zeroed else "unset"),
    }
    kernel.arg_attrs = ir.ArrayAttr.get([*kernel.arg_attrs, ir.DictAttr.get(attributes)])
    return body(kernel).add_argument(buffer_type("global", shape, element), kernel.location)


def workspace_params(kernel: tile.KernelOp) -> dict[int, Param]:
    """By the number of the argument."""
    found = {}
    for number, value in enumerate(body(kernel).arguments):
        if (contents := argument_attribute(value, WORKSPACE)) is not None:
            size_bytes = math.prod(shape_of(value)) * element_bytes(value)
            found[number] = Param(contents.value, number, size_bytes=size_bytes)
    return found
