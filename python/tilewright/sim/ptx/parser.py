"""A recursive-descent parser for PTX modules."""

from __future__ import annotations

import re
import threading

from tilewright.sim import _core
from tilewright.sim.ptx import constants, syntax
from tilewright.sim.ptx.constants import (
    read_count,
    read_number,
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
    Function,
    Instruction,
    Loc,
    Module,
    PtxError,
    Scope,
    Variable,
)
from tilewright.sim.ptx.tokens import MAX_NESTING, Tokens, is_name

_LINKAGES = (".visible", ".extern", ".weak", ".common")
_USED_BYTES = re.compile(r"used_bytes_mask +(0[xX][0-9a-fA-F]{1,16}|[1-9][0-9]{0,19})")


def parse(text: str) -> Module:
    """Parses a module, or raises PtxError with the line and column of the first fault.

    A fault inside a function's braces is raised when its body is asked for.
    """
    text = text.removeprefix("\ufeff").rstrip("\0")
    return _Parser(text, Tokens(text), {}).module()


class _Body:
    def __init__(
        self, text: str, place: tuple[int, int, int], files: dict[int, str], scope: Scope
    ) -> None:
        self._text, self._place, self._files, self._scope = text, place, files, scope
        self._lock = threading.Lock()
        self._instructions: tuple[Instruction, ...] = ()

    def __call__(self) -> tuple[Instruction, ...]:
        with self._lock:
            if not self._instructions:
                self._scope.labels.clear()  # Those of a try that failed.
                parser = _Parser(self._text, Tokens(self._text, self._place), self._files)
                self._instructions = parser.body(self._scope)
        return self._instructions


class _Parser:
    def __init__(self, text: str, tokens: Tokens, files: dict[int, str]) -> None:
        self._text, self._tokens, self._files = text, tokens, files
        self._reader = _core.InstructionReader(tokens, syntax, constants, MAX_NESTING)
        self._loc: Loc | None = None
        self._locs: dict[tuple[int, int, int], Loc] = {}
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
                if earlier is None or not earlier.is_defined:
                    functions[function.name] = function
                elif function.is_defined:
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
                    caller = self._locs.get(site) or Loc(*site)
                else:
                    self._reader.term()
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
        body = _Body(self._text, tokens.place(), self._files, scope)
        if not tokens.skip_braces(MAX_NESTING + 1):
            body()  # To say what is wrong.
        return Function(name, is_entry, results, parameters, directives, scope, body)

    def body(self, scope: Scope) -> tuple[Instruction, ...]:
        body: list[Instruction] = []
        self._braces(scope, body)
        return (*body, Instruction("ret", (), None, scope, self._loc, *self._tokens.position()))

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
                self._reader.read(body, scope, self._loc, self._used_bytes)
                self._used_bytes = None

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

    def _place(self) -> tuple[int, int, int]:
        return read_count(self._tokens), read_count(self._tokens), read_count(self._tokens)
