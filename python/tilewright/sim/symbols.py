"""Gives every name that a kernel can reach a place: a register, an address or an instruction.

Recursion is not supported, so each function has one set of registers and one frame.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.errors import LaunchError
from tilewright.sim import limits
from tilewright.sim.machine.memory import CODE, global_address
from tilewright.sim.machine.registers import Register, RegisterPlan
from tilewright.sim.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Loc,
    Module,
    Name,
    Scope,
    Term,
    Variable,
)
from tilewright.sim.report import SourceLine

if TYPE_CHECKING:
    from tilewright.sim.allocations import Allocation
    from tilewright.sim.variables import Variables

# The second half of a call, which the linker adds. No PTX opcode can be spelled this way.
CALL_RETURN = "call return"
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,9})")
_ELEMENTS = {letter: index % 4 for index, letter in enumerate("xyzwrgba")}
_MAX_CALLERS = 16
_source_line = functools.lru_cache(maxsize=4096)(SourceLine)
_SPACE_LIMITS = {
    "local": limits.MAX_LOCAL_BYTES,
    "param": limits.MAX_PARAMETER_BYTES,
    "const": limits.MAX_CONSTANT_BYTES,
    "global": limits.MAX_GLOBAL_VARIABLE_BYTES,
}


@dataclass(frozen=True)
class Symbol:
    """A variable in memory. The parameters of device functions lie in local memory."""

    variable: Variable
    space: str
    address: int


class Symbols:
    def __init__(self, module: Module, kernel: Function, variables: Variables | None) -> None:
        self.module, self.kernel, self._variables = module, kernel, variables
        self.registers = RegisterPlan()
        self.sizes = dict.fromkeys(_SPACE_LIMITS, 0) | {"shared": limits.RESERVED_SHARED_BYTES}
        self.placed: dict[tuple[Scope, str], Symbol] = {}
        self.globals: list[Symbol] = []
        # The registers that hold the address of a shared variable.
        self.shared_bases: dict[Register, Symbol] = {}
        self._named: dict[tuple[Scope | None, str, int], Register] = {}
        self._found: dict[tuple[Scope, str], Register | Symbol | None] = {}
        self._pointed_to: list[tuple[Scope, str]] = []
        self._vectors: dict[Register, int] = {}
        self._has_vectors: dict[Scope, bool] = {}
        # The registers that the instructions of each scope have named so far.
        self.plain_registers = collections.defaultdict[Scope, dict[str, Register]](dict)
        self._last_source: tuple[Loc | None, tuple[SourceLine, ...]] = (None, ())
        self.functions = self._callees_first()
        self.starts: dict[Function, int] = {}
        self.bodies: dict[Function, list[Instruction]] = {}
        self._indices: dict[Function, list[int]] = {}
        self._number_instructions()
        self.parameters = [self._place(kernel.scope, p, "param") for p in kernel.parameters]
        self.dynamic_offset = self._place_shared()

    def _callees_first(self) -> list[Function]:
        order: list[Function] = []
        seen, path = {self.kernel}, [(self.kernel, self._callees(self.kernel))]
        while path:
            callee = next((f for f in path[-1][1] if f not in seen), None)
            if callee is None:
                order.append(path.pop()[0])
            else:
                seen.add(callee)
                path.append((callee, self._callees(callee)))
        return order

    def _callees(self, function: Function) -> Iterator[Function]:
        for instruction in function.body:
            if instruction.opcode[:4] == "call":
                yield from self.callees(instruction)

    def callees(self, instruction: Instruction) -> list[Function]:
        """The defined functions that an instruction may call: by pointer, all that would fit."""
        if instruction.opcode.partition(".")[0] not in ("call", CALL_RETURN):
            return []
        terms, functions = instruction.operands, self.module.functions
        at = next((i for i, term in enumerate(terms) if not isinstance(term, Group)), 0)
        if not terms or not isinstance(target := terms[at], Name):
            return []
        if target.text in functions:
            return [functions[target.text]] if functions[target.text].is_defined else []

        def fit(formals: tuple[Variable, ...], groups: tuple[Term, ...]) -> bool:
            actuals = groups[0].items if groups and isinstance(groups[0], Group) else ()
            names = (term.text if isinstance(term, Name) else "" for term in actuals)
            declared = [_declaration(instruction.scope, name) for name in names]
            return len(formals) == len(actuals) and all(
                formal.space == "reg"
                if found is None or found[1].space == "reg"
                else (formal.space, formal.size_bytes) == ("param", found[1].size_bytes)
                for formal, found in zip(formals, declared, strict=True)
            )

        return [
            function
            for function in functions.values()
            if function.is_defined and not function.is_entry
            if fit(function.results, terms[:at]) and fit(function.parameters, terms[at + 1 :])
        ]

    def _number_instructions(self) -> None:
        index = 0
        for function in self.functions:
            self.starts[function], linked = index, self.bodies.setdefault(function, [])
            indices = self._indices[function] = []
            for instruction in function.body:
                indices.append(index + len(linked))
                linked.append(instruction)
                if instruction.opcode[:4] == "call" and self.callees(instruction):
                    linked.append(dataclasses.replace(instruction, opcode=CALL_RETURN))
            index += len(linked)

    def _place_shared(self) -> int:
        """Lays out the shared variables that are used, and returns where the dynamic pool is."""
        used: dict[tuple[Scope, str], Variable] = {}
        for instruction in (i for function in self.functions for i in function.body):
            for term in instruction.operands:
                name = term.base if isinstance(term, Address) else term
                if isinstance(name, Name) and name.text[0] != "%":
                    found = _declaration(instruction.scope, name.text)
                    if found and found[1].space == "shared":
                        used[found[0], name.text] = found[1]
        dynamic = [variable for variable in used.values() if variable.count is None]
        for (scope, _), variable in used.items():
            if variable.count is not None:
                self._place(scope, variable, "shared")
        align = max([16, *(variable.align_bytes for variable in dynamic)])
        offset = -(-self.sizes["shared"] // align) * align
        for key, variable in used.items():
            self.placed.setdefault(key, Symbol(variable, "shared", offset))
        return offset

    def kept(self, scope: Scope, variable: Variable) -> Allocation | None:
        """Where a variable stays between launches, if it does."""
        if self._variables is None or scope.parent or variable.name not in self._variables:
            return None
        return self._variables[variable.name]

    def _place(self, scope: Scope, variable: Variable, space: str) -> Symbol:
        if space == "global" and (kept := self.kept(scope, variable)):
            symbol = Symbol(variable, space, kept.address)
        elif space == "global":
            symbol = Symbol(variable, space, global_address(len(self.globals)))
            self.globals.append(symbol)
            self.sizes[space] += variable.size_bytes
        else:
            offset = -(-self.sizes[space] // variable.align_bytes) * variable.align_bytes
            self.sizes[space] = offset + variable.size_bytes
            symbol = Symbol(variable, space, offset)
        if space in _SPACE_LIMITS and self.sizes[space] > _SPACE_LIMITS[space]:
            raise LaunchError(
                f"{self.kernel.name} needs {self.sizes[space]:,} bytes of .{space} memory with "
                f"`{variable.name}`, and may have {_SPACE_LIMITS[space]:,}"
            )
        self.placed[scope, variable.name] = symbol
        names = (initial.value for _, initial in variable.initial)
        self._pointed_to += [(scope, name.text) for name in names if isinstance(name, Name)]
        return symbol

    def place_pointees(self) -> None:
        """Places the variables that only the initializers of others name."""
        while self._pointed_to:
            scope, name = self._pointed_to.pop()
            if self.lookup(scope, name) is None and name not in self.module.functions:
                raise LaunchError(f"an initializer names `{name}`, which is not declared")

    def lookup(self, scope: Scope, name: str) -> Register | Symbol | None:
        if (found := self._found.get((scope, name))) is None:
            found = self._found[scope, name] = self._resolve(scope, name)
        return found

    def _resolve(self, scope: Scope, name: str) -> Register | Symbol | None:
        found = _declaration(scope, name)
        if found is None:
            return self._element(scope, name)
        home, variable = found
        if variable.space == "reg":
            # Of a .b128 register, this is the low half.
            register = self.register(home, name, min(variable.element_bytes, 8))
            if variable.count != 1 and name in home.variables:
                self._vectors[register] = variable.count or 0
            return register
        space = "local" if variable.space == "param" else variable.space
        return self.placed.get((home, variable.name)) or self._place(home, variable, space)

    def _element(self, scope: Scope, name: str) -> Register | None:
        """An element of a register declared with .v2 or .v4, such as `pair.x`."""
        whole, _, letter = name.rpartition(".")
        vector = self.lookup(scope, whole) if letter in _ELEMENTS else None
        if not isinstance(vector, Register) or _ELEMENTS[letter] >= self._vectors.get(vector, 0):
            return None
        return self.register(
            None, f"{whole}.{'xyzw'[_ELEMENTS[letter]]} ({vector.id})", vector.size_bytes
        )

    def has_vectors(self, scope: Scope) -> bool:
        if (found := self._has_vectors.get(scope)) is None:
            found = any(
                each.space == "reg" and each.count != 1 for each in scope.variables.values()
            )
            found = self._has_vectors[scope] = found or bool(
                scope.parent and self.has_vectors(scope.parent)
            )
        return found

    def spelled_out(self, scope: Scope, term: Term) -> Term:
        """A vector register as the list of its elements, and any other operand as it is."""
        if isinstance(term, Name) and isinstance(found := self.lookup(scope, term.text), Register):
            letters = "xyzw"[: self._vectors.get(found, 0)]
            return Group(tuple(Name(f"{term.text}.{x}") for x in letters)) if letters else term
        return term

    def reserve(self, name: str, size_bytes: int) -> int:
        """The address of local memory that no PTX declares."""
        scope, variable = self.kernel.scope, Variable(name, "local", "b8", 1, size_bytes, 16)
        return (self.placed.get((scope, name)) or self._place(scope, variable, "local")).address

    def register(self, scope: Scope | None, name: str, size_bytes: int) -> Register:
        key = (scope, name, size_bytes)
        if (register := self._named.get(key)) is None:
            register = self._named[key] = self.registers.add(name, size_bytes)
        return register

    def label(self, function: Function, scope: Scope, name: str) -> int | None:
        for home in scope.chain():
            if name in home.labels:
                return self._indices[function][home.labels[name]]
        return None

    def source(self, loc: Loc | None) -> tuple[SourceLine, ...]:
        if loc is not self._last_source[0]:
            self._last_source = loc, self._source(loc)
        return self._last_source[1]

    def _source(self, loc: Loc | None) -> tuple[SourceLine, ...]:
        lines: list[SourceLine] = []
        while loc is not None and len(lines) < _MAX_CALLERS:
            if loc.line and loc.file in self.module.files:
                lines.append(_source_line(self.module.files[loc.file], loc.line, loc.column))
            loc = loc.inlined_at
        return tuple(lines)


def function_address(module: Module, name: str) -> int:
    return CODE + 16 * list(module.functions).index(name)


def _declaration(scope: Scope, name: str) -> tuple[Scope, Variable] | None:
    numbered = _NUMBERED.fullmatch(name)
    home: Scope | None = scope
    while home is not None:
        if name in home.variables:
            return home, home.variables[name]
        family = home.register_ranges.get(numbered[1]) if numbered else None
        if numbered and family and int(numbered[2]) < (family.count or 0):
            return home, family
        home = home.parent
    return None
