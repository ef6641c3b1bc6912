"""A kernel as plain Python objects, which are quicker to visit repeatedly than the IR."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mlir import ir

from tilewright_ir.diagnostics import spans

from ..analysis.structure import Op, blocks
from .upstream import Type, type_of


@dataclass(eq=False)
class Body:
    arguments: list[ir.Value]
    nodes: list[Node]
    """All but the terminator."""
    yielded: list[ir.Value]

    @staticmethod
    def of(block: ir.Block, terminated: bool = True) -> Body:
        ops = list(block.operations)
        yielded = list(ops.pop().operands) if terminated else []
        return Body(list(block.arguments), [Node(op) for op in ops], yielded)


class Node:
    def __init__(self, op: Op) -> None:
        self.op = op
        self.name: str = op.operation.name
        self.operands: list[ir.Value] = list(op.operands)
        self.results: list[ir.Value] = list(op.results)
        self.location = line_of(op)

    @cached_property
    def bodies(self) -> list[Body]:
        return [Body.of(block) for block in blocks(self.op)]

    @cached_property
    def operand_types(self) -> list[Type]:
        return [type_of(value) for value in self.operands]

    @cached_property
    def type(self) -> Type:
        """That of its first result."""
        return type_of(self.results[0])

    @cached_property
    def attributes(self) -> dict[str, ir.Attribute]:
        """Without those of the dialect, which mean nothing once it is lowered."""
        return {name: a for name, a in self.op.attributes.items() if not name.startswith("tile.")}


def line_of(op: Op) -> ir.Location:
    """The start of an op's innermost span, which is all that a `.loc` line can say."""
    location = op.location
    if location.is_a_callsite() and (callee := location.callee).is_a_file():
        location = callee
    for span in spans(location):
        return ir.Location.file(span.file, span.line, span.column)
    return ir.Location.unknown()
