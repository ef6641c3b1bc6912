"""The `gpu.module`, and what it holds besides the bodies of kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlir import ir

from tilewright_ir.targets import Target

from .upstream import (
    SHARED_SPACE,
    Type,
    array_of,
    chip,
    function_of,
    i32,
    i64,
    linkage,
    type_attr,
    unit_attr,
)

POOL = "__tile_pool"
_POOL_ALIGNMENT_BYTES = 1024
_RESERVED = re.compile(r"$|\d|_$|__|(vprintf|WARP_SZ|A7|function_name|inlined_at)$")
"""Names that PTX does not allow, or that the module may use for something else."""


class Symbols:
    def __init__(self, module: ir.Module, target: Target) -> None:
        attributes = {
            "sym_name": ir.StringAttr.get("kernels"),
            "targets": ir.ArrayAttr.get([chip(target)]),
        }
        op = ir.Operation.create(
            "gpu.module", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        self._block = op.regions[0].blocks.append()
        self._names: set[str] = set()
        self._strings: dict[bytes, str] = {}

    def kernel(self, name: str, location: ir.Location, **attributes: ir.Attribute) -> ir.Operation:
        """A function without parameters, whose name is the nearest that PTX allows."""
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)
        symbol = stem = f"kernel_{stem}" if _RESERVED.match(stem) else stem
        while symbol in self._names:
            symbol = f"{stem}_{len(self._names)}"
            stem = symbol
        return self._add(
            "llvm.func",
            symbol,
            location,
            function_type=type_attr(function_of(None, ())),
            **attributes,
        )

    def external(self, name: str, result: Type | None, parameters: Sequence[Type]) -> ir.Attribute:
        if name not in self._names:
            type = type_attr(function_of(result, parameters))
            self._add("llvm.func", name, function_type=type)
        return ir.FlatSymbolRefAttr.get(name)

    def pool(self) -> ir.Attribute:
        """The block's dynamic shared memory."""
        if POOL not in self._names:
            self._add(
                "llvm.mlir.global",
                POOL,
                global_type=type_attr(array_of(0, "i8")),
                linkage=linkage(internal=False),
                addr_space=i32(SHARED_SPACE),
                alignment=i64(_POOL_ALIGNMENT_BYTES),
            )
        return ir.FlatSymbolRefAttr.get(POOL)

    def string(self, text: bytes) -> ir.Attribute:
        """A C string in global memory."""
        if text not in self._strings:
            self._strings[text] = f"__tile_text_{len(self._strings)}"
            op = self._add(
                "llvm.mlir.global",
                self._strings[text],
                global_type=type_attr(array_of(len(text) + 1, "i8")),
                linkage=linkage(internal=True),
                addr_space=i32(1),
                constant=unit_attr(),
            )
            op.attributes["value"] = ir.StringAttr.get(text + b"\0")
        return ir.FlatSymbolRefAttr.get(self._strings[text])

    def _add(
        self, kind: str, name: str, location: ir.Location | None = None, **attributes: ir.Attribute
    ) -> ir.Operation:
        """Declarations, which have no location, go before the kernels."""
        self._names.add(name)
        point = ir.InsertionPoint if location else ir.InsertionPoint.at_block_begin
        return ir.Operation.create(
            kind,
            attributes={"sym_name": ir.StringAttr.get(name), **attributes},
            regions=1,
            loc=location or ir.Location.unknown(),
            ip=point(self._block),
        )
