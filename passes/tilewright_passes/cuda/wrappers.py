"""A `tile.call` as a kernel of C++, whose operands and results are marked in its PTX."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from mlir import ir

from tilewright_ir import tile
from tilewright_ir.types import element_bytes, element_of, integer, shape_of, size_bytes, space_of

from ..analysis.buffers import root_of
from ..analysis.structure import definer, int_of, users
from ..records import record

_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}


@record
class Element:
    """Of a local buffer, which the call gets as a copy and gives back."""

    buffer: ir.Value
    indices: tuple[int | ir.Value, ...]
    count: int = 1
    """If more, it is the word that so many make from there on."""

    @property
    def type(self) -> ir.Type:
        return element_of(self.buffer) if self.count == 1 else integer(32)


def register_bits(scalar: ir.Type) -> int:
    return max(size_bytes(scalar), 2) * 8


class Wrapper:
    def __init__(self, call: tile.CallOp) -> None:
        self.inputs: list[ir.Value | Element] = []
        self.outputs: list[ir.Value | Element] = []
        self._before: list[str] = []
        self._after: list[str] = []
        self._arrays: dict[ir.Value, str] = {}
        types, operands = [each.value for each in call.types], iter(call.inputs)
        result_type = types.pop() if call.results else ""
        arguments = [t if t.startswith('"') else self._argument(t, next(operands)) for t in types]
        statement = f"{call.callee.value}({', '.join(arguments)})"
        if call.results and users(call.results[0]):
            statement = self._output(call.results[0], f"({result_type}){statement}")
        self.text = " ".join([*self._before, f"{statement};", *self._after])
        """Its statements, on one line."""

    @property
    def pairs(self) -> dict[int, int]:
        """For the number of each output that is also an input, that of the input."""
        numbers = {id(each): number for number, each in enumerate(self.inputs)}
        return {n: numbers[id(each)] for n, each in enumerate(self.outputs) if id(each) in numbers}

    def _input(self, source: ir.Value | Element, type: str) -> str:
        if isinstance(source, ir.Value) and (bits := _constant_bits(source)) is not None:
            return f"tilewright::bits<{type}>({bits}ull)"
        self.inputs.append(source)
        marker = f"input{register_bits(source.type)}<{len(self.inputs) - 1}>"
        return f"tilewright::bits<{type}>(tilewright::{marker}())"

    def _output(self, target: ir.Value | Element, value: str) -> str:
        self.outputs.append(target)
        return f"tilewright::output{register_bits(target.type)}<{len(self.outputs) - 1}>({value})"

    def _argument(self, type: str, value: ir.Value) -> str:
        if type.endswith("]"):
            kind, extent = type.split("[")
            return f"(*({kind} (*)[{extent}){self._argument(f'{kind}*', value)})"
        if not type.endswith(("*", "&")):
            return self._input(value, type)
        address = definer(value)
        if not isinstance(address, tile.AddressOp) or space_of(address.buffer) != "local":
            space, word = ("global", _WORDS[8]) if value.type.width == 64 else ("shared", _WORDS[4])
            return f"({type})__cvta_{space}_to_generic({self._input(value, word)})"
        if type.endswith("&"):
            name, element = (
                f"tw_v{len(self._before)}",
                Element(address.buffer, tuple(address.indices)),
            )
            self._before.append(f"auto {name} = {self._input(element, type[:-1])};")
            self._after.append(f"{self._output(element, name)};")
            return name
        shape, start = shape_of(address.buffer), self._array(root_of(address.buffer))
        steps = (
            f" + {self._input(index, 'long' if index.type.width == 64 else 'int')}"
            f" * {math.prod(shape[dim + 1 :]) * element_bytes(address.buffer)}"
            for dim, index in enumerate(address.indices)
        )
        return f"({type})((char *){start}{''.join(steps)})"

    def _array(self, buffer: ir.Value) -> str:
        if buffer not in self._arrays:
            name = self._arrays[buffer] = f"tw_a{len(self._arrays)}"
            count, shape = max(32 // element_of(buffer).width, 1), shape_of(buffer)
            count = count if shape and count <= 4 and shape[-1] % count == 0 else 1
            word = _WORDS[element_bytes(buffer) * count]
            elements = [Element(buffer, index, count) for index in np.ndindex(shape)][::count]
            values = ", ".join(self._input(element, word) for element in elements)
            self._before.append(f"alignas(16) {word} {name}[] = {{{values}}};")
            self._after += (f"{self._output(e, f'{name}[{n}]')};" for n, e in enumerate(elements))
        return self._arrays[buffer]


def _constant_bits(value: ir.Value) -> int | None:
    """An operand of inline PTX may have to be a constant."""
    if (number := int_of(value)) is not None:
        return number % (1 << value.type.width)
    op: Any = definer(value)
    if op is not None and op.operation.name == "arith.constant" and value.type.width == 32:
        return int.from_bytes(struct.pack("<f", op.value.value), "little")
    return None
