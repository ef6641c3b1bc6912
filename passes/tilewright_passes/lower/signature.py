"""The parameters of a PTX entry, each added when it is first needed."""

from __future__ import annotations

from mlir import ir

from ..launch import Param
from .emitter import Emitter
from .upstream import Type, function_of, type_attr


class Signature:
    def __init__(self, entry: ir.Block, emit: Emitter) -> None:
        self._entry, self._emit, self._location = entry, emit, emit.location
        self.params: dict[Param, ir.Value] = {}
        self._attributes: list[ir.Attribute] = []

    def get(
        self, param: Param, type: Type, attributes: dict[str, ir.Attribute] | None = None
    ) -> ir.Value:
        if param not in self.params:
            self.params[param] = self._entry.add_argument(self._emit.type(type), self._location)
            self._attributes.append(ir.DictAttr.get(attributes or {}))
        return self.params[param]

    def complete(self, function: ir.Operation) -> None:
        types = [value.type for value in self.params.values()]
        function.attributes["function_type"] = type_attr(function_of(None, types))
        if self.params:
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(self._attributes)
