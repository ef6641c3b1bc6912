"""Scalars as the lowering holds them, and their packing into registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias, TypeVar

from mlir import ir

from tilewright_ir.linear import Int

from .emitter import Condition, Emitter, constraint_of
from .fields import Field, Fields
from .integers import Integers
from .upstream import FLOAT_BITS, INTEGER_BITS, Type, i64s, struct_of, vector_of

T = TypeVar("T")

WORD_BITS = 32
HALF_TYPES = ("f16", "bf16")
FORM_TYPES = ("i32", "i64")
"""The types whose values can be linear forms."""


class Part(NamedTuple):
    """An element of a vector or struct, which is taken out only if it is used alone."""

    whole: ir.Value
    type: ir.Type
    position: int


Scalar: TypeAlias = ir.Value | Int | Part | bool
Tile = Sequence[Scalar]
"""One thread's elements of a tile, by register number."""


def bits_of(type: Type) -> int:
    """Zero for anything but a number."""
    return INTEGER_BITS.get(type) or FLOAT_BITS.get(type, 0)


def is_fp8(type: Type) -> bool:
    return FLOAT_BITS.get(type) == 8


def held_as(type: str) -> str:
    """The type of the register that holds a scalar."""
    return "i8" if is_fp8(type) else type


def batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Registers:
    """`type` is always that of one scalar, as it is held."""

    def __init__(self, emit: Emitter, ints: Integers) -> None:
        self._emit, self._ints = emit, ints
        self.bits = Fields(emit, ints)

    def value(self, scalar: Scalar, type: str) -> ir.Value:
        if isinstance(scalar, Part):
            whole, position = scalar.whole, i64s(scalar.position)
            if isinstance(scalar.type, ir.VectorType):
                return self._emit.pure("vector.extract", type, whole, static_position=position)
            return self._emit.pure("llvm.extractvalue", type, whole, position=position)
        if isinstance(scalar, Int):
            return self._ints.value(scalar, bits_of(type))
        return self._emit.flag(scalar)

    def form(self, scalar: Scalar, type: str = "i32") -> Int:
        if isinstance(scalar, Int):
            return scalar
        return self._ints.atom(self.value(scalar, type), bits_of(type))

    def exact(self, scalar: Scalar, type: str = "i32") -> Int:
        return self._ints.exact(self.form(scalar, type), bits_of(type))

    def condition(self, scalar: Scalar) -> Condition:
        return scalar if isinstance(scalar, bool) else self.value(scalar, "i1")

    def select(self, condition: Condition, yes: Scalar, no: Scalar, type: str) -> Scalar:
        if isinstance(condition, bool):
            return yes if condition else no
        if same(yes, no):
            return yes
        if no is False:
            return self._emit.both(condition, self.condition(yes))
        result = self._emit.select(condition, type, self.value(yes, type), self.value(no, type))
        if isinstance(yes, Int) and isinstance(no, Int):
            return self._ints.one_of(result, bits_of(type), [yes, no])
        return result

    def pack(self, scalars: Sequence[Scalar], type: str) -> ir.Value:
        """A vector of them, or the only one."""
        if len(scalars) == 1:
            return self.value(scalars[0], type)
        vector = vector_of(len(scalars), type)
        if (whole := _whole(scalars, vector)) is not None:
            return whole
        word = self._word(scalars, type) if len(scalars) * bits_of(type) == WORD_BITS else None
        if word is not None:
            return self._emit.bitcast(word, vector)
        is_byte_pair = (len(scalars), bits_of(type)) == (2, 8)
        if is_byte_pair and (word := self._word([*scalars, *scalars], type)) is not None:
            return self._emit.bitcast(self._emit.pure("arith.trunci", "i16", word), vector)
        # `vector.from_elements` aborts when it folds an undefined element.
        whole = self._emit.undefined(vector)
        for position, scalar in enumerate(scalars):
            operands = whole, self.value(scalar, type), self._emit.constant(position)
            whole = self._emit.pure("llvm.insertelement", vector, *operands)
        return whole

    def field(self, scalar: Scalar) -> Field | None:
        if isinstance(scalar, Part):
            is_vector = isinstance(scalar.type, ir.VectorType)
            return self.bits.of_element(scalar.whole, scalar.position) if is_vector else None
        if isinstance(scalar, Int):
            is_word = all(atom.bits == WORD_BITS for atom, _ in scalar.sum.terms)
            return self.bits.of(self._ints.value(scalar)) if is_word else None
        return None if isinstance(scalar, bool) else self.bits.of(scalar)

    def _word(self, scalars: Sequence[Scalar], type: str) -> ir.Value | None:
        """Theirs, if it can be made from the words that they were taken from."""
        values = [scalar for scalar in scalars if isinstance(scalar, ir.Value)]
        if len(values) == len(scalars) == 2 and (word := self.bits.pair_of(*values)) is not None:
            return word
        if bits_of(type) < 8 or (type == "i16" and values):
            return None
        fields = [field for field in takewhile(bool, map(self.field, scalars)) if field]
        return self.bits.word_of(fields) if len(fields) == len(scalars) else None

    def unpack(self, vector: ir.Value, count: int, type: str) -> list[Scalar]:
        if count == 1:
            return [vector]
        whole = vector_of(count, type)
        return [Part(vector, whole, position) for position in range(count)]

    def struct(self, scalars: Sequence[Scalar], type: str) -> ir.Value:
        struct = struct_of([type] * len(scalars))
        if (whole := _whole(scalars, struct)) is not None:
            return whole
        whole = self._emit.undefined(struct)
        for position, scalar in enumerate(scalars):
            operands = whole, self.value(scalar, type)
            where = i64s(position)
            whole = self._emit.op("llvm.insertvalue", operands, (struct,), position=where).result
        return whole

    def fields(self, whole: ir.Value, count: int, type: str) -> list[Scalar]:
        """The results of an op that gives a struct if it has several."""
        struct = struct_of([type] * count)
        return [whole] if count == 1 else [Part(whole, struct, n) for n in range(count)]

    def pinned(self, scalars: Sequence[Scalar], type: str) -> list[Scalar]:
        """The same registers through an empty `asm`.

        LLVM takes asynchronous instructions to be done at once. This keeps what computes their
        registers above the next fence, and what reads them below the last wait.
        """
        count = len(scalars)
        constraints = [f"={constraint_of(type)}"] * count + [str(n) for n in range(count)]
        values = [self.value(scalar, type) for scalar in scalars]
        result = struct_of([type] * count) if count > 1 else type
        return self.fields(self._emit.assembly("", constraints, values, result).result, count, type)

    def words(self, scalars: Sequence[Scalar], type: str) -> list[ir.Value]:
        """Their bits as `i32` values; elements of 64 bits give two."""
        if bits_of(type) > WORD_BITS:
            pairs = (self._emit.bitcast(self.value(s, type), vector_of(2, "i32")) for s in scalars)
            return [self.value(h, "i32") for pair in pairs for h in self.unpack(pair, 2, "i32")]
        groups = batches(scalars, WORD_BITS // bits_of(type))
        return [self._emit.bitcast(self.pack(group, type), "i32") for group in groups]

    def from_words(self, words: Sequence[Scalar], type: str) -> list[Scalar]:
        emit = self._emit
        if bits_of(type) > WORD_BITS:
            return [emit.bitcast(self.pack(pair, "i32"), type) for pair in batches(words, 2)]
        count = WORD_BITS // bits_of(type)
        vectors = (emit.bitcast(self.value(word, "i32"), vector_of(count, type)) for word in words)
        return [scalar for vector in vectors for scalar in self.unpack(vector, count, type)]

    def carried_types(self, count: int, type: str) -> list[Type]:
        """The values in which `count` scalars cross control flow. Narrow ones stay packed."""
        group = _group(count, type)
        return [vector_of(group, type)] * (count // group)

    def carry(self, scalars: Sequence[Scalar], type: str) -> list[ir.Value]:
        return [self.pack(group, type) for group in batches(scalars, _group(len(scalars), type))]

    def receive(self, values: Iterator[ir.Value], count: int, type: str) -> list[Scalar]:
        group = _group(count, type)
        return [s for _ in range(count // group) for s in self.unpack(next(values), group, type)]


def same(first: object, second: object) -> bool:
    """Whether two scalars are known to be equal."""
    if isinstance(first, ir.Value) != isinstance(second, ir.Value):
        return False
    return first is second or bool(first == second)


def _group(count: int, type: str) -> int:
    group = WORD_BITS // bits_of(type) if bits_of(type) in (8, 16) else 1
    return group if count % group == 0 else 1


def _whole(scalars: Sequence[Scalar], type: ir.Type) -> ir.Value | None:
    """The value of this type whose parts they are, in order."""
    first = scalars[0]
    if not isinstance(first, Part) or first.type != type:
        return None
    for position, scalar in enumerate(scalars):
        if not (isinstance(scalar, Part) and scalar.position == position):
            return None
        if scalar.whole is not first.whole:
            return None
    return first.whole
