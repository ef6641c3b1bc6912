"""Creating ops quickly, and each pure one only once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

from mlir import ir

from tilewright_ir.builders import constant_attr
from tilewright_ir.types import scalar_type

from .upstream import FLOAT_BITS, INTEGER_BITS, Type, i32s, pointer_to, segments, unit_attr

T = TypeVar("T")

Condition: TypeAlias = ir.Value | bool
"""An `i1`, or what it is known to be."""

_CONSTRAINTS = {
    "i1": "b",
    "i16": "h",
    "f16": "h",
    "bf16": "h",
    "f32": "f",
    "i64": "l",
    "f64": "d",
}
_MISSING = object()
_MAX_OPEN_STORES = 512
_STORES_PER_RUN = 64
_MAX_OPEN_DEPTH = 128
"""LLVM's strength reduction takes cubic time in a chain of integer ops, so it sees only these."""
_INSTRUCTIONS = {"arith.addi": "add", "arith.subi": "sub", "arith.muli": "mul.lo"}


def constraint_of(type: Type) -> str:
    """The letter of a register class in inline PTX."""
    if not isinstance(type, str) and type == pointer_to(1):
        return "l"
    return _CONSTRAINTS.get(type, "r")


def assembly_attributes(text: str, constraints: Sequence[str]) -> dict[str, ir.Attribute]:
    """Those of inline PTX that may touch memory."""
    return {
        "asm_string": ir.StringAttr.get(text),
        "constraints": ir.StringAttr.get(",".join([*constraints, "~{memory}"])),
        "has_side_effects": unit_attr(),
    }


def _as_assembly(name: str, type: str) -> dict[str, ir.Attribute]:
    """The attributes of inline PTX that does what an integer op does."""
    letter = constraint_of(type)
    return {
        "asm_string": ir.StringAttr.get(f"{_INSTRUCTIONS[name]}.s{INTEGER_BITS[type]} $0, $1, $2;"),
        "constraints": ir.StringAttr.get(f"={letter},{letter},{letter}"),
    }


class Emitter:
    """Appends to the body of one function. The body starts with a prologue that can still grow."""

    def __init__(self, entry: ir.Block, location: ir.Location) -> None:
        self.location = location
        self._entry_location = location
        self._types: dict[str, ir.Type] = {}
        self._constants: dict[tuple[Type, object], ir.Value] = {}
        self._conjuncts: dict[ir.Value, frozenset[ir.Value]] = {}
        self._known: dict[Hashable, Any] = {}
        self._known_at_entry: dict[Hashable, Any] = {}
        self._stores = 0
        self._trail: tuple[ir.InsertionPoint, list[ir.Operation]] | None = None
        self.stretch = 0
        """It changes wherever a loop or a branch of the kernel's own starts or ends."""
        self._depths: dict[ir.Value, int] = {}
        self._point = ir.InsertionPoint(entry)
        self._marker = self.op("llvm.mlir.undef", (), ["i1"])
        self._prologue = ir.InsertionPoint(self._marker)

    def finish(self) -> None:
        self.op("llvm.return")
        self._marker.erase()

    def type(self, type: Type) -> ir.Type:
        if not isinstance(type, str):
            return type
        found = self._types.get(type)
        if found is None:
            found = self._types[type] = scalar_type(type)
        return found

    def op(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[Type] = (),
        regions: int = 0,
        /,
        **attributes: ir.Attribute,
    ) -> ir.Operation:
        if name == "llvm.store":
            self._count_store()
        op = ir.Operation.create(
            name,
            list(map(self.type, results)),
            operands,
            attributes or None,
            None,
            regions,
            self.location,
            self._point,
        )
        if self._trail is not None and self._trail[0] is self._point:
            self._trail[1].append(op)
        return op

    @contextmanager
    def recording(self) -> Iterator[list[ir.Operation]]:
        """Lists the ops that are appended to the present block."""
        outer, self._trail = self._trail, (self._point, [])
        yield self._trail[1]
        self._trail = outer

    def _count_store(self) -> None:
        """LLVM's vectorizer takes quadratic time in a run of accesses, which any `asm` ends."""
        self._stores += 1
        if self._stores > _MAX_OPEN_STORES and self._stores % _STORES_PER_RUN == 0:
            self.assembly("", [], [])

    def pure(
        self, name: str, type: Type, /, *operands: ir.Value, **attributes: ir.Attribute
    ) -> ir.Value:
        """The result of an op without effects, or that of an equal op in scope."""
        key = (name, type, operands, *attributes.values())
        found = self._known.get(key)
        if found is not None:
            return found
        depth = 0
        if isinstance(type, str) and type in INTEGER_BITS:
            depth = 1 + max([self._depths.get(operand, 0) for operand in operands], default=0)
            if depth > _MAX_OPEN_DEPTH and name in _INSTRUCTIONS and type in ("i32", "i64"):
                name, attributes = "llvm.inline_asm", _as_assembly(name, type)
        found = self._known[key] = self.op(name, operands, (type,), **attributes).result
        if depth:
            self._depths[found] = depth
        return found

    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key earlier in scope, or gives now."""
        found = self._known.get(key, _MISSING)
        if found is _MISSING:
            found = self._known[key] = make()
        return found

    def constant(self, number: int | float, type: Type = "i32") -> ir.Value:
        """Integers wrap."""
        found = self._constants.get((type, number))
        if found is None:
            with self.at_entry():
                value = constant_attr(number, self.type(type))
                found = self.op("arith.constant", (), (type,), value=value).result
            self._constants[type, number] = found
        return found

    def undefined(self, type: Type) -> ir.Value:
        with self.at_entry():
            return self.pure("llvm.mlir.undef", type)

    def zero(self, type: Type) -> ir.Value:
        if type in INTEGER_BITS or type in FLOAT_BITS:
            return self.constant(0, type)
        with self.at_entry():
            return self.pure("llvm.mlir.zero", type)

    def bitcast(self, value: ir.Value, type: Type) -> ir.Value:
        return value if value.type == self.type(type) else self.pure("llvm.bitcast", type, value)

    def intrinsic(self, name: str, type: Type, *operands: ir.Value) -> ir.Value:
        """A call of one of LLVM's pure intrinsics."""
        return self.pure(
            "llvm.call_intrinsic",
            type,
            *operands,
            intrin=ir.StringAttr.get(f"llvm.{name}"),
            operandSegmentSizes=segments(len(operands), 0),
            op_bundle_sizes=i32s(),
        )

    def compute_here(self, value: ir.Value) -> None:
        """A use that makes no code. LLVM moves a value down to the block of its first use."""
        self.op(
            "llvm.call_intrinsic",
            [value],
            intrin=ir.StringAttr.get("llvm.fake.use"),
            operandSegmentSizes=segments(1, 0),
            op_bundle_sizes=i32s(),
        )

    def assembly(
        self,
        text: str,
        constraints: Sequence[str],
        operands: Sequence[ir.Value],
        result: Type | None = None,
    ) -> ir.Operation:
        """Inline PTX that keeps its place among memory accesses and other inline PTX."""
        results = () if result is None else (result,)
        attributes = assembly_attributes(text, constraints)
        return self.op("llvm.inline_asm", operands, results, **attributes)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emits at the end of the prologue, which every thread runs first."""
        saved = self._point, self._known, self.location
        self._point, self._known = self._prologue, self._known_at_entry
        self.location = self._entry_location
        try:
            yield
        finally:
            self._point, self._known, self.location = saved

    @contextmanager
    def inside(self, op: ir.Operation, region: int = 0, *types: Type) -> Iterator[list[ir.Value]]:
        """Fills a region of `op` with a new block, and yields the block's arguments."""
        block = op.regions[region].blocks.append(
            *map(self.type, types), arg_locs=[self.location] * len(types)
        )
        point, location, count = self._point, self.location, len(self._known)
        self._point = ir.InsertionPoint(block)
        self.stretch += 1
        try:
            yield list(block.arguments)
        finally:
            self._point, self.location = point, location
            self.stretch += 1
            while len(self._known) > count:
                self._known.popitem()

    @contextmanager
    def when(self, condition: Condition) -> Iterator[None]:
        if condition is True:
            yield
            return
        stretch = self.stretch
        with self.inside(self.op("scf.if", [self.flag(condition)], (), 2)):
            yield
            self.op("scf.yield")
        self.stretch = stretch

    def guarded(self, guard: Condition, type: Type, make: Callable[[], ir.Value]) -> ir.Value:
        """What `make` emits under `guard`, and otherwise zero."""
        if isinstance(guard, bool):
            return make() if guard else self.zero(type)
        choice, stretch = self.op("scf.if", [guard], [type], 2), self.stretch
        with self.inside(choice):
            self.op("scf.yield", [make()])
        with self.inside(choice, 1):
            self.op("scf.yield", [self.zero(type)])
        self.stretch = stretch
        return choice.result

    def flag(self, condition: Condition) -> ir.Value:
        return self.constant(int(condition), "i1") if isinstance(condition, bool) else condition

    def assume(self, condition: Condition) -> None:
        """Lets `both` drop a condition for the rest of the current region."""
        if not isinstance(condition, bool):
            for part in (condition, *self._conjuncts.get(condition, ())):
                self._known["holds", part] = True

    def both(self, first: Condition, second: Condition) -> Condition:
        if second is not True and ("holds", second) in self._known:
            return first
        if first is True or second is False:
            return second
        if second is True or first is False:
            return first
        have, more = (self._conjuncts.get(c) or frozenset([c]) for c in (first, second))
        if more <= have:
            return first
        result = self.pure("arith.andi", "i1", first, second)
        self._conjuncts[result] = have | more
        return result

    def either(self, first: Condition, second: Condition) -> Condition:
        if first is False or second is True:
            return second
        if second is False or first is True or first == second:
            return first
        return self.pure("arith.ori", "i1", first, second)

    def negate(self, condition: Condition) -> Condition:
        if isinstance(condition, bool):
            return not condition
        return self.pure("arith.xori", "i1", condition, self.flag(True))

    def select(self, condition: Condition, type: Type, yes: ir.Value, no: ir.Value) -> ir.Value:
        if isinstance(condition, bool):
            return yes if condition else no
        return self.pure("arith.select", type, condition, yes, no)
