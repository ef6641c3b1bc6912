"""The `gpu.module`, and what it holds besides the bodies of kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence

from mlir import ir

from tilewright_ir.targets import Target

POOL = "__tile_pool"
_POOL_ALIGNMENT_BYTES = 1024
_RESERVED = re.compile(r"$|\d|_$|__|(vprintf|WARP_SZ|A7|function_name|inlined_at)$")
"""Names that PTX does not allow, or that the module may use for something else."""


class Symbols:
    def __init__(self, module: ir.Module, target: Target) -> None:
        # Upstream's verifier knows tcgen05 only on sm_100a, though LLVM emits it for the others.
        verifies = str(not target.has_tcgen05 or target.name == "sm_100a").lower()
        settings = f'chip = "{target.name}", features = "{target.ptx_feature}", O = 3'
        chip = f"[#nvvm.target<{settings}, verifyTarget = {verifies}>]"
        attributes = {"sym_name": ir.StringAttr.get("kernels"), "targets": ir.Attribute.parse(chip)}
        op = ir.Operation.create(
            "gpu.module", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
        )
        self._block = op.regions[0].blocks.append()
        self._names: set[str] = set()
        self._strings: dict[bytes, str] = {}

    def kernel(self, name: str, location: ir.Location, **attributes: str) -> ir.Operation:
        """A function without parameters, whose name is the nearest that PTX allows."""
        stem = re.sub(r"\W", "_", name, flags=re.ASCII)
        symbol = stem = f"kernel_{stem}" if _RESERVED.match(stem) else stem
        while symbol in self._names:
            symbol = f"{stem}_{len(self._names)}"
            stem = symbol
        return self._add(
            "llvm.func", symbol, location, function_type="!llvm.func<void ()>", **attributes
        )

    def external(self, name: str, result: str, parameters: Sequence[str]) -> str:
        if name not in self._names:
            type = f"!llvm.func<{result} ({', '.join(parameters)})>"
            self._add("llvm.func", name, function_type=type)
        return f"@{name}"

    def pool(self) -> str:
        """The block's dynamic shared memory."""
        if POOL not in self._names:
            self._add(
                "llvm.mlir.global",
                POOL,
                global_type="!llvm.array<0 x i8>",
                linkage="#llvm.linkage<external>",
                addr_space="3 : i32",
                alignment=f"{_POOL_ALIGNMENT_BYTES} : i64",
            )
        return f"@{POOL}"

    def string(self, text: bytes) -> str:
        """A C string in global memory."""
        if text not in self._strings:
            self._strings[text] = f"__tile_text_{len(self._strings)}"
            op = self._add(
                "llvm.mlir.global",
                self._strings[text],
                global_type=f"!llvm.array<{len(text) + 1} x i8>",
                linkage="#llvm.linkage<internal>",
                addr_space="1 : i32",
                constant="unit",
            )
            op.attributes["value"] = ir.StringAttr.get(text + b"\0")
        return f"@{self._strings[text]}"

    def _add(
        self, kind: str, name: str, location: ir.Location | None = None, **attributes: str
    ) -> ir.Operation:
        """Declarations, which have no location, go before the kernels."""
        self._names.add(name)
        parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
        point = ir.InsertionPoint if location else ir.InsertionPoint.at_block_begin
        return ir.Operation.create(
            kind,
            attributes={"sym_name": ir.StringAttr.get(name), **parsed},
            regions=1,
            loc=location or ir.Location.unknown(),
            ip=point(self._block),
        )
