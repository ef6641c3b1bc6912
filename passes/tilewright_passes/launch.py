"""What a launch must know about a lowered kernel. It travels as the attribute `tile.launch`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any, Literal

from mlir import ir

from tilewright_ir.attributes import LAUNCH
from tilewright_ir.shared_layout import SharedLayout

from .records import record

Line = tuple[str, int, int]
"""A file, a line and a column."""


@record
class Param:
    """One parameter of the PTX entry, made from the kernel's argument number `argument`.

    | kind | value |
    |---|---|
    | `pointer` | the tensor's address |
    | `scalar` | the scalar, with a boolean as one byte |
    | `size`, `stride` | that of dimension `dim`, in elements, as a 64-bit integer |
    | `tensor_map` | a map of the tensor, by `unit`s of a row; `box` is ordered like its shape |
    | `grid` | the logical grid's size along axis `dim`, as a 32-bit integer |
    | `zeroed`, `unset` | the address of `size_bytes` of workspace, for an argument of no call |
    """

    kind: Literal["pointer", "scalar", "size", "stride", "tensor_map", "grid", "zeroed", "unset"]
    argument: int = 0
    dim: int = 0
    box: tuple[int, ...] = ()
    swizzle_bytes: int = 0
    size_bytes: int = 0
    unit: int = 1
    dims: tuple[int, ...] = ()
    """Those of the tensor that a map has, unless it has all in order. -1 adds one of size 1."""

    @property
    def is_from_call(self) -> bool:
        return self.kind not in ("grid", "zeroed", "unset")


@record
class SharedBuffer:
    """A buffer, or an array of barriers, in the block's pool."""

    name: str
    offset_bytes: int
    layout: SharedLayout
    written_at: tuple[Line, ...] = ()
    read_at: tuple[Line, ...] = ()
    """Given only where buffers share bytes, so that the simulator can tell them apart."""


@record
class KernelInfo:
    symbol: str
    threads: int
    shared_bytes: int
    params: tuple[Param, ...]
    written: tuple[int, ...]
    """The arguments that it may write."""
    buffers: tuple[SharedBuffer, ...]
    cluster: int
    """Blocks per cluster, along x. The PTX states it too."""
    blocks_per_sm: int
    """How many blocks its registers and shared memory were budgeted for."""
    persistent: bool
    """If so, launch a row of as many clusters as fit the device at once, or fewer if the logical
    grid has fewer blocks. Any number gives the same result. If not, launch the logical grid."""
    dependent_launch: bool
    """Whether it waits by itself for the kernel before it, and so may start early."""
    tensor_buffers: tuple[tuple[str, int, int], ...] = ()
    """The name, first column and number of columns of each buffer in tensor memory."""
    workers: int = 0
    """If not zero, it is planned for that many clusters, whether or not they fit at once."""
    workers_per_block: int = 1
    """How many of those one logical block may keep busy. Any beyond need not be launched."""
    streaming_bytes: int = 0
    """The size of the rings that take data which is read once, and so bound what is in flight."""

    def to_attribute(self) -> ir.Attribute:
        return _encode(asdict(self))

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> KernelInfo:
        """The inverse of `dataclasses.asdict`, with lists allowed for tuples."""

        def buffer(entry: dict[str, Any]) -> SharedBuffer:
            layout = SharedLayout(**{**entry["layout"], "shape": tuple(entry["layout"]["shape"])})
            lines = (tuple(map(tuple, entry[name])) for name in ("written_at", "read_at"))
            return SharedBuffer(entry["name"], entry["offset_bytes"], layout, *lines)

        params = (
            Param(**{**entry, "box": tuple(entry["box"]), "dims": tuple(entry["dims"])})
            for entry in fields["params"]
        )
        nested = {
            "params": params,
            "buffers": map(buffer, fields["buffers"]),
            "written": fields["written"],
            "tensor_buffers": map(tuple, fields["tensor_buffers"]),
        }
        return KernelInfo(**{**fields, **{name: tuple(items) for name, items in nested.items()}})


def kernel_infos(module: ir.Module) -> list[KernelInfo]:
    """The kernels of a module that has been lowered to threads."""
    attributes = module.operation.attributes
    return [KernelInfo.from_fields(_decode(entry)) for entry in attributes[LAUNCH]]


def _encode(value: Any) -> ir.Attribute:
    if isinstance(value, dict):
        return ir.DictAttr.get({key: _encode(item) for key, item in value.items()})
    if isinstance(value, tuple):
        return ir.ArrayAttr.get([_encode(item) for item in value])
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)


def _decode(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _decode(entry.attr) for entry in attribute}
    if isinstance(attribute, ir.ArrayAttr):
        return [_decode(item) for item in attribute]
    return attribute.value
