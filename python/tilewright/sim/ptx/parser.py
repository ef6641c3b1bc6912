"""A recursive-descent parser for PTX modules."""

from __future__ import annotations

import re

from tilewright.sim.ptx.constants import (
    BINARY,
    read_count,
    read_expression,
    read_integer,
    read_number,
    read_offset,
    read_string,
)
from tilewright.sim.ptx.declarations import (
    SPACES,
    read_attributes,
    read_declaration,
    read_placement,
    read_variable,
)
from tilewright.sim.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Loc,
    Module,
    Name,
    PtxError,
    Scope,
    Term,
    Text,
    Variable,
)
from tilewright.sim.ptx.tokens import Tokens, is_name, is_number

_MAX_OPCODE_CHARACTERS = 512
_LINKAGES = (".visible", ".extern", ".weak", ".common")
_USED_BYTES = re.compile(r"used_bytes_mask +(0[xX][0-9a-fA-F]{1,16}|[1-9][0-9]{0,19})")


def parse(text: str) -> Module:
    """Parses a module, or raises PtxError with the line and column of the first fault."""
    return _Parser(Tokens(text.removeprefix("\ufeff").rstrip("\0"))).module()


class _Parser:
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._files: dict[int, str] = {}
        self._loc: Loc | None = None
        self._locs: dict[tuple[int, int, int], Loc] = {}
        self._names: dict[str, Name] = {}
        self._used_bytes: int | None = None

    def module(self) -> Module:
        tokens, scope = self._tokens, Scope(None)
        functions: dict[str, Function] = {}
        aliases: dict[str, str] = {}
        if tokens.peek() != ".version":
            raise tokens.expected("`.version`, with which PTX begins")
        while word := tokens.peek():
            if word in _LINKAGES:
                tokens.take()
            elif word in (".entry", ".func"):
                position, function = tokens.position(), self._function(scope)
                earlier = functions.get(function.name)
                if earlier is None or earlier.body is None:
                    functions[function.name] = function
                elif function.body is not None:
                    raise PtxError(f"`{function.name}` is defined twice", *position)
            elif tokens.accept(".alias"):
                position, names = tokens.position(), tokens.enclosed(";", tokens.name)
                if len(names) != 2 or names[1] not in functions:
                    raise PtxError("expected a name and the function that it is for", *position)
                aliases[names[0]] = names[1]
            elif word in SPACES:
                read_declaration(tokens, scope)
            elif tokens.accept(".version"):
                read_number(tokens)
            elif tokens.accept(".target"):
                tokens.separated(tokens.name)
            elif tokens.accept(".address_size"):
                tokens.expect("64")
            elif not self._annotation():
                raise tokens.expected("a directive")
        functions |= {alias: functions[name] for alias, name in aliases.items()}
        return Module(scope, functions, self._files)

    def _annotation(self) -> bool:
        """Reads a directive that may stand anywhere, if one comes next."""
        tokens = self._tokens
        if tokens.accept(".loc"):
            place, caller = self._place(), None
            while tokens.accept(","):
                if tokens.take() == "inlined_at":
                    site = self._place()
                    caller = self._locs.get(site, Loc(*site))
                else:
                    self._term()
            self._loc = self._locs[place] = Loc(*place, caller)
        elif tokens.accept(".file"):
            index, path = read_count(tokens), read_string(tokens)
            self._files[index] = (
                f"{path}/{read_string(tokens)}" if tokens.peek()[:1] == '"' else path
            )
            while tokens.accept(","):
                read_count(tokens)
        elif tokens.accept(".pragma"):
            for pragma in tokens.separated(lambda: read_string(tokens)):
                if match := _USED_BYTES.fullmatch(pragma):
                    self._used_bytes = int(match[1], 0)
            tokens.expect(";")
        else:
            return False
        return True

    def _function(self, outer: Scope) -> Function:
        tokens = self._tokens
        is_entry, scope = tokens.take() == ".entry", Scope(outer)
        read_placement(tokens)
        results = self._parameters(scope, is_entry)
        name = tokens.name()
        parameters = self._parameters(scope, is_entry)
        directives: dict[str, tuple[int, ...]] = {}
        while tokens.peek().startswith("."):
            if not self._annotation():
                key = tokens.take()[1:]
                directives[key] = (
                    tokens.separated(lambda: read_count(tokens)) if tokens.peek().isdigit() else ()
                )
        if tokens.accept(";"):
            return Function(name, is_entry, results, parameters, directives, scope, None)
        body: list[Instruction] = []
        self._loc = None
        self._braces(scope, body)
        body.append(Instruction("ret", (), None, scope, self._loc, *tokens.position()))
        return Function(name, is_entry, results, parameters, directives, scope, tuple(body))

    def _parameters(self, scope: Scope, is_entry: bool) -> tuple[Variable, ...]:
        def parameter() -> Variable:
            if self._tokens.peek() not in (".param", ".reg"):
                raise self._tokens.expected("`.param`")
            position, variable = (
                self._tokens.position(),
                read_variable(self._tokens, scope, *read_attributes(self._tokens)),
            )
            if is_entry and (variable.count is None or variable.name not in scope.variables):
                raise PtxError(f"the parameter `{variable.name}` needs one size", *position)
            return variable

        return self._tokens.enclosed(")", parameter) if self._tokens.accept("(") else ()

    def _braces(self, scope: Scope, body: list[Instruction]) -> None:
        tokens = self._tokens
        tokens.expect("{")
        while not tokens.accept("}"):
            word = tokens.peek()
            if word == "{":
                tokens.nested(lambda: self._braces(Scope(scope), body))
            elif word in SPACES:
                read_declaration(tokens, scope)
            elif is_name(word) and tokens.peek(1) == ":":
                self._label(scope, len(body))
            elif not (self._annotation() or tokens.accept(";")):
                body.append(self._instruction(scope))

    def _label(self, scope: Scope, index: int) -> None:
        tokens = self._tokens
        if tokens.peek() in scope.labels:
            raise tokens.error(f"the label `{tokens.peek()}` is defined twice")
        name = tokens.take()
        tokens.expect(":")
        if tokens.accept(".branchtargets"):
            scope.branch_targets[name] = tokens.separated(tokens.name)
        elif tokens.peek() in (".callprototype", ".calltargets"):
            while tokens.take() != ";":
                pass
        else:
            scope.labels[name] = index

    def _instruction(self, scope: Scope) -> Instruction:
        tokens, guard = self._tokens, None
        position = tokens.position()
        if tokens.accept("@"):
            negated = tokens.accept("!")
            guard = Name(tokens.name(), negated)
        if not (tokens.peek()[:1].isalpha() and tokens.peek().isascii()):
            raise tokens.expected("an instruction")
        opcode = tokens.take()
        while tokens.peek().startswith(".") and len(opcode) <= _MAX_OPCODE_CHARACTERS:
            opcode += tokens.take()
        if len(opcode) > _MAX_OPCODE_CHARACTERS:
            raise PtxError(f"an opcode has at most {_MAX_OPCODE_CHARACTERS} characters", *position)
        operands = tokens.enclosed(";", self._term)
        used_bytes, self._used_bytes = self._used_bytes, None
        return Instruction(opcode, operands, guard, scope, self._loc, *position, used_bytes)

    def _term(self) -> Term:
        tokens = self._tokens
        word = tokens.peek()
        if is_name(word):
            tokens.take()
            if tokens.accept("|"):
                return Group((Name(word), Name(tokens.name())))
            if tokens.peek() in ("+", "-"):
                return Name(word, offset=read_offset(tokens))
            return self._names.get(word) or self._names.setdefault(word, Name(word))
        if tokens.accept("["):
            base = Name(tokens.name()) if is_name(tokens.peek()) else None
            offset = read_offset(tokens) if base else read_integer(tokens)
            extra = (
                tokens.nested(lambda: tokens.separated(self._term)) if tokens.accept(",") else ()
            )
            tokens.expect("]")
            return Address(base, offset, extra)
        if word == "{" or (word == "(" and (is_name(tokens.peek(1)) or tokens.peek(1) == ")")):
            closing = "}" if tokens.take() == "{" else ")"
            return Group(tokens.nested(lambda: tokens.enclosed(closing, self._term)))
        if word == "!" and is_name(tokens.peek(1)):
            tokens.take()
            return Name(tokens.take(), negated=True)
        if is_number(word) and tokens.peek(1) not in BINARY:
            return read_number(tokens)
        return Text(read_string(tokens)) if word[:1] == '"' else read_expression(tokens)

    def _place(self) -> tuple[int, int, int]:
        return read_count(self._tokens), read_count(self._tokens), read_count(self._tokens)
