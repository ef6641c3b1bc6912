"""Finds the rule for an instruction, and hands it the modifiers and operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from tilewright.sim import _core
from tilewright.sim.isa import special
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.memory import RANK_SHIFT, SPACE_BASE
from tilewright.sim.machine.op import Op, Step
from tilewright.sim.machine.registers import Operand, Register, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.literals import literal_bits
from tilewright.sim.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Name,
    Number,
    PtxError,
    Term,
)
from tilewright.sim.ptx.types import STORAGE, TYPE_BYTES, Array
from tilewright.sim.symbols import Symbol, Symbols, function_address


@dataclass(frozen=True, eq=False)
class Form:
    """A native kernel with the types of its operands.

    A rule that looks at no operand may return one. It then serves every use of that opcode.
    """

    operation: _core.Operation
    result: str
    sources: tuple[str, ...]


@functools.lru_cache(maxsize=4096)
def form(kernel: str, result: str, *sources: str, option: int = 0) -> Form:
    """simulator/Kernels.cpp says what each kernel computes, and what `option` means to it."""
    dtypes = tuple(STORAGE[name] for name in sources)
    return Form(_core.Operation(kernel, STORAGE[result], dtypes, option), result, sources)


Rule = Callable[["Decoder"], Step | Form]

# By the first word of the opcode.
_RULES: dict[str, list[tuple[str, Collection[str] | None, Rule]]] = {}
_FORMS: dict[str, Form] = {}
_SPACES = {
    "global": "global",
    "shared": "shared",
    "shared::cta": "shared",
    "shared::cluster": "shared::cluster",
    "local": "local",
    "const": "const",
    "param": "param",
    "param::entry": "param",
    "param::func": "param",
}
_VECTORS = ("v2", "v4", "v8")


class Unsupported(Exception):
    """The simulator has no rule for this form of an instruction."""


def rule(*opcodes: str, types: Collection[str] | None = None) -> Callable[[Rule], Rule]:
    """Registers a rule for opcodes that have these words and, if given, one of `types`."""

    def register(function: Rule) -> Rule:
        for opcode in opcodes:
            _RULES.setdefault(opcode.partition(".")[0], []).append((opcode, types, function))
        return function

    return register


def nothing(block: Block, threads: Threads) -> None:
    """The step of a hint, which changes only speed."""


def in_turn(*steps: Step) -> Step:
    """One step out of several, none of which jumps or waits."""
    native = [step for step in steps if isinstance(step, _core.Computed)]
    if native and len(native) == len(steps):
        return functools.reduce(_core.Computed.then, native)

    def step(block: Block, threads: Threads) -> None:
        for part in steps:
            part(block, threads)

    return step


def computed(form: Form, result: Operand, *sources: Operand) -> Step:
    ids = [~source.id if source.negated else source.id for source in sources]
    return _core.Computed(form.operation, result.id, ids)


@dataclass(slots=True)
class Pointer:
    """An address operand."""

    space: str
    base: Operand
    offset: int

    def each(self, block: Block, threads: Threads) -> Array:
        """The address in each of the threads."""
        block.check_defined(self.base, threads, "is used as an address")
        return block.registers.addresses(self.base, self.offset, threads)

    def uniform(self, block: Block, threads: Threads) -> int:
        return block.uniform(self.base, threads) + self.offset


class Decoder:
    """One instruction. Each modifier and operand is taken once; none may be left over."""

    def __init__(
        self, symbols: Symbols, function: Function, instruction: Instruction, index: int
    ) -> None:
        self.symbols, self.function, self.instruction = symbols, function, instruction
        self.index = index
        self._registers = symbols.plain_registers[instruction.scope]
        self.name = ""
        self.modifiers: list[str] = []
        self.terms = list(instruction.operands)
        if symbols.has_vectors(instruction.scope):
            self.terms = [symbols.spelled_out(instruction.scope, term) for term in self.terms]
        # What the rule tells the scheduler and the checker; see `Op`.
        self.reads: list[Register] = []
        self.writes: list[Register] = []
        self.lent: list[Register] = []
        self.jumps: list[int] = []
        self.pointers: list[tuple[str, Register, int]] = []
        self.is_move = False
        self.falls_through = True

    def malformed(self, message: str) -> Exception:
        """The error for operands that do not fit. A modifier that is not known may explain them."""
        if left := [m for m in self.modifiers if m not in _SPACES and m not in _VECTORS]:
            return Unsupported(f"{message}, unless .{left[0]} changes that")
        return self._invalid(message)

    def _invalid(self, message: str) -> PtxError:
        instruction = self.instruction
        return PtxError(f"{instruction.opcode}: {message}", instruction.line, instruction.column)

    # Modifiers

    def flag(self, name: str) -> bool:
        found = name in self.modifiers
        if found:
            self.modifiers.remove(name)
        return found

    def option(self, names: Collection[str], default: str = "") -> str:
        """Takes the first modifier that is one of `names`."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return default

    def choice(self, names: Collection[str]) -> str:
        if found := self.option(names):
            return found
        raise Unsupported(f"it has none of .{', .'.join(names)}")

    def type(self) -> str:
        if found := self.option(STORAGE):
            return found
        raise Unsupported("it has no type that is known")

    def space(self, default: str = "generic") -> str:
        return _SPACES.get(self.option(_SPACES), default)

    def ignore(self, *names: str) -> None:
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]

    def ignore_rest(self) -> None:
        """Drops every modifier and operand that is left."""
        self.modifiers, self.terms = [], []

    def cache_hints(self) -> None:
        """Drops cache modifiers, and the policy that is then the last operand."""
        if self.flag("L2::cache_hint") and self.terms:
            self.terms.pop()
        self.modifiers = [m for m in self.modifiers if not m.startswith(("L1::", "L2::"))]

    # Operands

    def term(self) -> Term:
        if not self.terms:
            raise self.malformed("an operand is missing")
        return self.terms.pop(0)

    def items(self, term: Term | None = None) -> tuple[Term, ...]:
        """The members of the next operand if it is a group, else that operand alone."""
        term = term or self.term()
        return term.items if isinstance(term, Group) else (term,)

    def literal(self) -> int:
        term = self.term()
        if not isinstance(term, Number) or not isinstance(term.value, int):
            raise self.malformed("expected an integer literal")
        return term.value

    def count(self) -> int:
        if (value := self.literal()) < 0:
            raise self.malformed("the count is negative")
        return value

    def source(self, type_name: str, term: Term | None = None, size_bytes: int = 0) -> Operand:
        """The next operand, or `term`. A literal is kept in a register of `size_bytes`."""
        term = term or self.term()
        number = self._read(type_name, term, size_bytes)
        return Operand(self.reads[-1], STORAGE[type_name], max(number, ~number), number < 0)

    def _read(self, type_name: str, term: Term, size_bytes: int = 0) -> int:
        """Adds a source to `reads`, and gives its number, or the complement if it is negated."""
        if not isinstance(term, Name):
            term = self._single(term)
        needed = TYPE_BYTES[type_name]
        if isinstance(term, Number):
            bits = literal_bits(term, type_name)
            register = self.symbols.registers.constant(bits, max(size_bytes, needed))
        else:
            known = None if term.offset else self._registers.get(term.text)
            register = known or self._readable(term, max(size_bytes, needed))
        if register.size_bytes < needed:
            raise self.malformed(f"{register.name} is too narrow for .{type_name}")
        self.reads.append(register)
        return ~register.id if isinstance(term, Name) and term.negated else register.id

    def sources(self, *type_names: str) -> list[Operand]:
        return [self.source(name) for name in type_names]

    def result(self, type_name: str, term: Term | None = None, size_bytes: int = 0) -> Operand:
        """A destination. An integer is extended to fill a wider register."""
        register, dtype = (
            self._written(type_name, term or self.term(), size_bytes),
            STORAGE[type_name],
        )
        if register.size_bytes > dtype.itemsize and dtype.kind in "iu":
            dtype = np.dtype(f"{dtype.kind}{register.size_bytes}")
        return Operand(register, dtype, register.id)

    def _written(self, type_name: str, term: Term, size_bytes: int = 0) -> Register:
        if not isinstance(term, Name):
            term = self._single(term)
        register = None
        if isinstance(term, Name):
            if term.text == "_":
                return self.scratch("_", type_name, size_bytes).register
            register = self._registers.get(term.text) or self.lookup(term.text)
        if not isinstance(register, Register):
            name = f"`{term.text}`" if isinstance(term, Name) else "a literal"
            raise self._invalid(f"the result goes to {name}, which is not a declared register")
        if register.size_bytes < TYPE_BYTES[type_name]:
            raise self.malformed(f"{register.name} is too narrow for .{type_name}")
        self.writes.append(register)
        return register

    def compute(self, form: Form) -> Step:
        """The step that applies a form to the next operands: a result, and then the sources."""
        terms, count = self.terms, len(form.sources)
        if len(terms) <= count:
            raise self.malformed("an operand is missing")
        result, self.terms = self._written(form.result, terms[0]), terms[count + 1 :]
        sources = list(map(self._read, form.sources, terms[1:]))
        return _core.Computed(form.operation, result.id, sources)

    def scratch(self, name: str, type_name: str, size_bytes: int = 0) -> Operand:
        """A register that no PTX can name."""
        dtype = STORAGE[type_name]
        if size_bytes > dtype.itemsize:
            dtype = np.dtype(f"{dtype.kind}{size_bytes}")
        return Operand.of(self.symbols.register(None, name, dtype.itemsize), dtype)

    def source_vector(self, type_name: str, term: Term | None = None) -> Vector:
        return self._vector(self.source, type_name, term)

    def result_vector(self, type_name: str, term: Term | None = None) -> Vector:
        return self._vector(self.result, type_name, term)

    def halves(self, read: Callable[[str, Term, int], Operand]) -> Vector:
        """A .b128 operand as two .b64. `read` is `source` or `result`."""
        vector = self._vector(read, "b64", None)
        if len(vector) > 1:
            return vector
        (low,) = vector.operands
        return Vector.of([low, self.scratch(f"{low.register.name} (high, {low.id})", "b64")])

    def pointer(self, space: str, term: Term | None = None) -> Pointer:
        term = term or self.term()
        if not isinstance(term, Address):
            raise self.malformed("expected an address in brackets")
        offset = term.offset
        found = self.lookup(term.base.text) if term.base else None
        if isinstance(found, Symbol) and space == "generic":
            offset += SPACE_BASE[found.space]
        if space == "param" and (
            found.space == "local" if isinstance(found, Symbol) else not self.function.is_entry
        ):
            space = "local"
        # Addresses in these spaces have 32 bits, whatever register holds them.
        is_short = space.startswith(("shared", "tensor")) or (
            isinstance(found, Register) and found.size_bytes < 8
        )
        base = self.source("s32" if is_short else "s64", term.base or Number(0))
        self.pointers.append((space, base.register, offset))
        return Pointer(space, base, (offset + (1 << 63)) % (1 << 64) - (1 << 63))

    def label(self, term: Term | None = None) -> int:
        term = term or self.term()
        name = term.text if isinstance(term, Name) else ""
        target = self.symbols.label(self.function, self.instruction.scope, name)
        if target is None:
            raise self.malformed(f"there is no label `{name}`")
        self.jumps.append(target)
        return target

    def lookup(self, name: str) -> Register | Symbol | None:
        found = self.symbols.lookup(self.instruction.scope, name)
        if isinstance(found, Register):
            self._registers[name] = found
        return found

    def _single(self, term: Term | None) -> Name | Number:
        term = term or self.term()
        if isinstance(term, Group) and len(term.items) == 1:
            term = term.items[0]
        if not isinstance(term, Name | Number):
            raise self.malformed("expected a register or a literal")
        return term

    def _vector(
        self, read: Callable[[str, Term, int], Operand], type_name: str, term: Term | None
    ) -> Vector:
        items = self.items(term)
        named = (
            self._registers.get(item.text) or self.lookup(item.text)
            for item in items
            if isinstance(item, Name)
        )
        size = next((r.size_bytes for r in named if isinstance(r, Register)), 0)
        operands = [read(type_name, item, size) for item in items]
        if len({operand.register.size_bytes for operand in operands}) != 1:
            raise self.malformed("a vector needs one or more registers, all of one size")
        return Vector.of(operands)

    def _readable(self, name: Name, size: int) -> Register:
        found, symbols = self.lookup(name.text), self.symbols
        if isinstance(found, Register):
            if name.offset:
                raise Unsupported("it adds an offset to a register")
            return found
        if isinstance(found, Symbol):
            address = found.address + name.offset
            if found.space != "shared":
                return symbols.registers.constant(address, size)
            register = symbols.register(None, f"{name.text} at {address}", size)
            symbols.shared_bases[register] = found
            symbols.registers.specials[register] = lambda b: address + (b.rank << RANK_SHIFT)
            return register
        if name.text in special.REGISTERS:
            register = symbols.register(None, name.text, size)
            symbols.registers.specials[register] = special.REGISTERS[name.text]
            return register
        if name.text in symbols.module.functions:
            return symbols.registers.constant(function_address(symbols.module, name.text), size)
        if special.is_reserved(name.text):
            raise Unsupported(f"it takes the value of {name.text}")
        raise self._invalid(f"`{name.text}` is not declared")


@functools.lru_cache(maxsize=4096)
def _find_rule(opcode: str) -> tuple[Rule, str, tuple[str, ...]] | None:
    """The rule that names the most words. ptxas takes modifiers in any order, so these do too."""
    words, found = opcode.split("."), []
    for name, types, function in _RULES.get(words[0], ()):
        named = name.split(".")
        if set(named) <= set(words) and (types is None or any(word in types for word in words)):
            rest = tuple(word for word in words if word not in named)
            is_prefix = words[: len(named)] == named
            found.append(((len(named), is_prefix), (function, name, rest)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def _unknown(opcode: str, reason: str) -> Step:
    def step(block: Block, threads: Threads) -> None:
        message = f"the simulator cannot run {opcode}: {reason}"
        block.halt("unsupported", message, threads, "nothing after this instruction was checked")

    return step


def _apply_rule(d: Decoder) -> Step:
    found = _find_rule(d.instruction.opcode)
    if found is None:
        raise Unsupported("it does not know this instruction")
    build, d.name, modifiers = found
    d.modifiers = list(modifiers)
    built = build(d)
    if d.modifiers:
        raise Unsupported(f"it does not know .{d.modifiers[0]} here")
    if not isinstance(built, Form):
        return built
    _FORMS[d.instruction.opcode] = built
    return d.compute(built)


def decode(symbols: Symbols, function: Function, instruction: Instruction, index: int) -> Op:
    """An instruction that is not known becomes an op that reports so if it is ever run."""
    d = Decoder(symbols, function, instruction, index)
    guard = d.source("pred", instruction.guard) if instruction.guard else None
    d.reads.clear()
    try:
        step = d.compute(known) if (known := _FORMS.get(instruction.opcode)) else _apply_rule(d)
        if d.terms:
            raise d.malformed("there are too many operands")
    except Unsupported as reason:
        step = _unknown(instruction.opcode, str(reason))
    return Op(
        index,
        instruction.opcode,
        instruction.line,
        symbols.source(instruction.loc),
        step,
        guard,
        tuple(d.reads),
        tuple(d.writes),
        tuple(d.lent),
        d.is_move,
        tuple(d.jumps),
        d.falls_through or guard is not None,
        tuple(d.pointers),
    )
