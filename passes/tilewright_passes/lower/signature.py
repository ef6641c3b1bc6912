"""The parameters of a PTX entry, each added when it is first needed."""

from __future__ import annotations

from mlir import ir

from ..launch import Param
from .emitter import Emitter

TENSOR_MAP = "{llvm.byval = !llvm.array<128 x i8>, llvm.align = 128 : i64, nvvm.grid_constant}"


class Signature:
    def __init__(self, entry: ir.Block, emit: Emitter) -> None:
        self._entry, self._emit, self._location = entry, emit, emit.location
        self.params: dict[Param, ir.Value] = {}
        self._attributes: list[str] = []

    def get(self, param: Param, type: str, attributes: str = "{}") -> ir.Value:
        if param not in self.params:
            self.params[param] = self._entry.add_argument(self._emit.type(type), self._location)
            self._attributes.append(attributes)
        return self.params[param]

    def complete(self, function: ir.Operation) -> None:
        types = ", ".join(str(value.type) for value in self.params.values())
        function.attributes["function_type"] = ir.Attribute.parse(f"!llvm.func<void ({types})>")
        if self.params:
            function.attributes["arg_attrs"] = ir.Attribute.parse(
                f"[{', '.join(self._attributes)}]"
            )
