"""Numbers that are only some bits of a word, which can be moved and converted several at a time.

They are recognised in the ops that have been emitted, so it does not matter through which tiles
and local buffers they have passed. Those ops then go unused, and LLVM drops them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from tilewright_ir.linear import Int

from ..analysis.structure import definer, int_of
from .emitter import Emitter
from .integers import Integers
from .upstream import vector_of

_MAX_DEPTH = 8
_EXPONENTS = {"f16": (0x6400, 10), "bf16": (0x4300, 7), "f32": (0x4B000000, 23)}
"""The bits of the power of two whose last place is one, and that power."""
_CHOOSE = 0xF0 & 0xCC ^ 0xAA
"""The table of `lop3` for `a & b ^ c`."""


class Field(NamedTuple):
    """The number `word >> position & mask`. The mask is positive."""

    word: ir.Value
    position: Int
    mask: int
    is_signed: bool = False
    """Its highest bit counts negatively."""
    is_exact: bool = True
    """If not, the number may have any bits above the mask."""

    @property
    def width(self) -> int:
        return self.mask.bit_length()

    def within(self, mask: int) -> Field | None:
        """Its bits under another mask."""
        if mask >> self.width and (self.is_signed or not self.is_exact):
            return None
        return Field(self.word, self.position, self.mask & mask)


class Fields:
    def __init__(self, emit: Emitter, ints: Integers) -> None:
        self._emit, self._ints = emit, ints

    def of_element(self, vector: ir.Value, position: int) -> Field | None:
        count, bits = vector.type.shape[0], vector.type.element_type.width
        if count * bits not in (16, 32) or bits < 8:
            return None
        source = definer(vector)
        if (
            source
            and source.name == "llvm.bitcast"
            and isinstance(source.operands[0].type, ir.IntegerType)
        ):
            whole = source.operands[0]
        else:
            whole = self._emit.bitcast(vector, f"i{count * bits}")
        return Field(self._extended(whole), Int(position * bits), (1 << bits) - 1)

    def _extended(self, value: ir.Value) -> ir.Value:
        return value if value.type.width == 32 else self._emit.pure("arith.extui", "i32", value)

    def of(self, value: ir.Value, depth: int = 0) -> Field | None:
        """One that fills the value's type is unsigned. Any integer is a field of itself."""
        op, bits = definer(value), value.type.width
        found = self._of_result(op, bits, depth + 1) if op and depth < _MAX_DEPTH else None
        if found is None and 8 <= bits <= 32 and isinstance(value.type, ir.IntegerType):
            return Field(self._extended(value), Int(), (1 << bits) - 1)
        return found

    def _of_result(self, op: ir.OpView, bits: int, depth: int) -> Field | None:
        name = op.name.partition(".")[2]
        if name == "extract":
            return self.of_element(op.operands[0], op.static_position[0])
        if name not in ("bitcast", "trunci", "extui", "extsi", "andi", "shrsi", "shrui"):
            return None
        source = op.operands[0]
        if not 8 <= getattr(source.type, "width", 0) <= 32 or not 8 <= bits <= 32:
            return None
        if name.startswith("shr"):
            return self._shifted(source, op.operands[1], name == "shrsi", depth)
        if (field := self.of(source, depth)) is None:
            return None
        if name == "andi":
            mask = int_of(op.operands[1])
            return None if mask is None else field.within(mask % (1 << bits))
        if name.startswith("ext"):
            if field.width == source.type.width:
                return field._replace(is_signed=name == "extsi", is_exact=True)
            return field if field.is_exact and (name == "extsi" or not field.is_signed) else None
        return field.within((1 << bits) - 1) if field.width >= bits else field

    def _shifted(self, source: ir.Value, by: ir.Value, is_signed: bool, depth: int) -> Field | None:
        bits, amount, raised = source.type.width, self._ints.form_of(by), definer(source)
        if amount is None or amount.low < 0 or amount.high >= bits:
            return None
        factor = int_of(raised.operands[1]) if raised and raised.name == "arith.muli" else None
        if is_signed and amount.is_constant and raised and factor == 1 << amount.const:
            # Up and down again extends a sign.
            low = self.of(raised.operands[0], depth)
            low = low and low.within((1 << bits - amount.const) - 1)
            return (
                low._replace(is_signed=True) if low and low.width == bits - amount.const else None
            )
        if (field := self.of(source, depth)) is None or field.mask & field.mask + 1:
            return None
        if not (mask := field.mask >> amount.high):
            return None
        fills = field.width == bits
        is_exact = amount.is_constant and (fills or field.is_exact)
        is_exact &= is_signed or fills or not field.is_signed
        is_signed &= fills or field.is_signed
        return Field(field.word, field.position + amount, mask, is_signed and is_exact, is_exact)

    def word_of(self, fields: Sequence[Field]) -> ir.Value | None:
        """Two halves or four bytes side by side, if each is whole bytes of its word."""
        size = 4 // len(fields)
        if any(
            not field.position.is_constant
            or field.position.const % 8
            or field.mask != 256**size - 1
            for field in fields
        ):
            return None
        places = [(f.word, f.position.const // 8 + n) for f in fields for n in range(size)]
        if len(words := list(dict.fromkeys(word for word, _ in places))) > 2:
            # Each takes along the neighbours of its bytes, which a transposition needs next.
            pairs = places[:2], places[2:]
            places = [place for (a, i), (b, j) in pairs for place in self._zipped(a, i, b, j)]
            words = list(dict.fromkeys(word for word, _ in places))
        selector = sum(
            4 * words.index(word) + byte << 4 * n for n, (word, byte) in enumerate(places)
        )
        return self._permuted(words[0], words[-1], Int(selector))

    def _zipped(self, a: ir.Value, i: int, b: ir.Value, j: int) -> list[tuple[ir.Value, int]]:
        selector = (i & 2) * 0x101 + (4 + (j & 2)) * 0x1010 + 0x1100
        word = self._permuted(a, b, Int(selector))
        return [(word, i % 2 * 2), (word, j % 2 * 2 + 1)]

    def _permuted(self, first: ir.Value, second: ir.Value, selector: Int) -> ir.Value:
        if selector == Int(0x3210):
            return first
        return self._emit.intrinsic("nvvm.prmt", "i32", first, second, self._ints.value(selector))

    def of_sum(self, form: Int) -> ir.Value | None:
        """The word that it puts together from bytes or halves."""
        terms = sorted(form.sum.terms, key=lambda term: term[1])
        if len(terms) not in (2, 4) or form.const:
            return None
        if [factor for _, factor in terms] != [1 << n for n in range(0, 32, 32 // len(terms))]:
            return None
        fields = [self.of(atom.value) for atom, _ in terms]
        plain = [field for field in fields if field and field.is_exact and not field.is_signed]
        return self.word_of(plain) if len(plain) == len(terms) else None

    def _paired(self, low: Field, high: Field) -> ir.Value:
        """A word whose halves have the bits of the two, and any others beside their masks."""
        if low.word == high.word and high.position - low.position == Int(16):
            return self._down(low.word, low.position)
        source = definer(low.word)
        is_byte = source and source.name == "arith.extui" and source.operands[0].type.width == 8
        if is_byte and low.word == high.word and (low.position, high.position) == (Int(), Int(4)):
            return self._emit.pure("arith.muli", "i32", low.word, self._emit.constant(0x1001))
        words, selector = [], Int(0x5410)
        for field, weight in ((low, 0x11), (high, 0x1100)):
            rest = Int(field.position.const % 8)
            rest = rest if field.position.sum.divisor % 8 == 0 else field.position
            words.append(self._down(field.word, rest))
            selector += self._ints.quotient(field.position - rest, 8) * weight
        return self._permuted(words[0], words[1], selector)

    def _down(self, word: ir.Value, by: Int) -> ir.Value:
        if by == Int():
            return word
        return self._emit.pure("arith.shrui", "i32", word, self._ints.value(by))

    def pair_of(self, low: ir.Value, high: ir.Value) -> ir.Value | None:
        """A word of two 16-bit numbers, if both are the same sum of the like fields."""
        ours, theirs = self._terms(low), self._terms(high)
        if ours is None or theirs is None or ours[0] != theirs[0]:
            return None
        if [(f.mask, by) for f, by in ours[1]] != [(f.mask, by) for f, by in theirs[1]]:
            return None
        emit, ints, total = self._emit, self._ints, self._emit.constant(ours[0] * 0x10001)
        for (first, factor), (second, _) in zip(ours[1], theirs[1], strict=True):
            term = ints.atom(self._paired(first, second)) * factor
            mask = emit.constant(first.mask * factor * 0x10001)
            total = self._masked_into(ints.value(term), mask, total)
        return total

    def _masked_into(self, word: ir.Value, mask: ir.Value, other: ir.Value) -> ir.Value:
        """`word & mask ^ other`. LLVM would keep the two steps apart, with an immediate in each."""
        if int_of(other) == 0:
            return self._emit.pure("arith.andi", "i32", word, mask)
        return self._emit.pure(
            "llvm.inline_asm",
            "i32",
            word,
            mask,
            other,
            asm_string=ir.StringAttr.get(f"lop3.b32 $0, $1, $2, $3, {_CHOOSE};"),
            constraints=ir.StringAttr.get("=r,r,r,r"),
        )

    def _terms(self, value: ir.Value) -> tuple[int, list[tuple[Field, int]]] | None:
        """A constant, and fields times powers of two, which share none of the 16 bits."""
        while (op := definer(value)) is not None and op.name in ("llvm.bitcast", "arith.trunci"):
            if not isinstance(op.operands[0].type, ir.IntegerType):
                return None
            value = op.operands[0]
        if value.type != self._emit.type("i32") or (form := self._ints.form_of(value)) is None:
            return None
        terms, taken = [], form.const
        for atom, factor in sorted(form.sum.terms, key=lambda term: term[1]):
            field = self.of(atom.value) if atom.bits == 32 else None
            field = field and field.within(0xFFFF)
            if not field or factor < 1 or factor & factor - 1 or taken & field.mask * factor:
                return None
            taken |= field.mask * factor
            terms.append((field, factor))
        is_packed = any(field.mask != 0xFFFF or field.position != Int() for field, _ in terms)
        return (form.const, terms) if is_packed and 0 <= taken <= 0xFFFF else None

    def to_floats(self, fields: Sequence[Field], type: str) -> ir.Value | None:
        """One `f32` or two halves, exactly. Each goes into the last places of a power of two."""
        (bits, power), first, emit = _EXPONENTS[type], fields[0], self._emit
        if first.width > power or any(not f.is_exact or f[2:] != first[2:] for f in fields):
            return None
        sign = first.is_signed << first.width - 1
        if type == "f32":
            word, each = self._down(first.word, first.position), 1
        else:
            word, each = self._paired(*fields), 0x10001
        offset = emit.constant((bits | sign) * each)
        raised = self._masked_into(word, emit.constant(first.mask * each), offset)
        whole = vector_of(len(fields), type)
        return emit.pure("arith.subf", whole, *(emit.bitcast(v, whole) for v in (raised, offset)))
