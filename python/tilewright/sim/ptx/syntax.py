"""The syntax tree of a PTX module. For speed, what is made for each line is not frozen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.errors import LaunchError


class PtxError(LaunchError):
    """The PTX text is malformed."""

    def __init__(self, message: str, line: int, column: int) -> None:
        super().__init__(f"PTX line {line}, column {column}: {message}")
        self.reason, self.line, self.column = message, line, column


@dataclass(slots=True, unsafe_hash=True)
class Name:
    """A register, variable, label or function, with a byte offset if it is an address."""

    text: str
    negated: bool = False
    offset: int = 0


@dataclass(frozen=True)
class Number:
    """A literal. `float_bytes` is set for 0f and 0d literals, whose value is their bits."""

    value: int | float
    float_bytes: int = 0


@dataclass(frozen=True)
class Group:
    """Operands in braces or parentheses, or the two results of `a|b`."""

    items: tuple[Term, ...]


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `[map, {coordinates}]`."""

    base: Name | None
    offset: int
    extra: tuple[Term, ...] = ()


@dataclass(frozen=True)
class Text:
    """A string, which only a note may have as an operand."""

    text: str


Term = Name | Number | Group | Address | Text


@dataclass(eq=False, slots=True)
class Loc:
    """A `.loc` directive."""

    file: int
    line: int
    column: int
    inlined_at: Loc | None = None


@dataclass(frozen=True)
class Initial:
    """A value in an initializer. With `byte_shift`, only the byte at that bit of it.

    Tables may have megabytes, so a run of plain integers counts as one value.
    """

    value: Name | Number | tuple[int, ...]
    byte_shift: int | None = None


@dataclass(frozen=True)
class Variable:
    """A declaration in any state space. `count` is None for an array of unstated size."""

    name: str
    space: str
    type: str
    element_bytes: int
    count: int | None
    align_bytes: int
    # By element number. Other elements are zero.
    initial: tuple[tuple[int, Initial], ...] = ()

    @property
    def size_bytes(self) -> int:
        return self.element_bytes * (self.count or 0)


@dataclass(frozen=True, eq=False)
class Scope:
    """The names declared between a pair of braces. Labels map to instruction indices."""

    parent: Scope | None
    variables: dict[str, Variable] = field(default_factory=dict)
    register_ranges: dict[str, Variable] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_targets: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def chain(self) -> list[Scope]:
        """This scope and those around it, innermost first."""
        return [self, *(self.parent.chain() if self.parent else ())]


@dataclass(eq=False, slots=True)
class Instruction:
    opcode: str
    operands: tuple[Term, ...]
    guard: Name | None
    scope: Scope
    loc: Loc | None
    line: int
    column: int
    # From a used_bytes_mask pragma: a bit for each byte of a load that the program needs.
    used_bytes: int | None = None


@dataclass(frozen=True, eq=False)
class Function:
    """A kernel or device function."""

    name: str
    is_entry: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]
    scope: Scope
    # Parses the body when it is first needed, since a module may hold hundreds of kernels. None
    # for a declaration.
    read_body: Callable[[], tuple[Instruction, ...]] | None

    @property
    def is_defined(self) -> bool:
        return self.read_body is not None

    @property
    def body(self) -> tuple[Instruction, ...]:
        return self.read_body() if self.read_body else ()


@dataclass(frozen=True, eq=False)
class Module:
    scope: Scope
    functions: dict[str, Function]
    files: dict[int, str]
