"""Which shared variable each address is computed from."""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Mapping, Sequence

from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Register
from tilewright.sim.symbols import Symbol


class _Base(enum.Enum):
    NONE = "a number, or an address whose variable is not followed"
    MIXED = "one of several variables, or a distance between them"


_Value = Symbol | _Base
_COPIES = ("mov", "cvt", "cvta", "mapa")
# A mask that keeps this bit rounds an address. One that drops it takes a remainder.
_HIGH_BIT = 1 << 20


def shared_variables(
    ops: Sequence[Op], starts_block: Sequence[bool], bases: Mapping[Register, Symbol]
) -> dict[Op, tuple[Symbol, ...]]:
    """For each op whose shared addresses all have a known variable, those variables.

    `bases` has the registers that hold the variables' addresses. A register that is written in
    several places has what they agree on, except after a write in the same basic block.
    """
    if len({symbol.address for symbol in bases.values()}) < 2:
        return {}
    anywhere, found = _solve(ops, bases), {}
    here: dict[Register, _Value | None] = {}

    def value(register: Register) -> _Value | None:
        return here.get(register) or anywhere.get(register, _Base.NONE)

    for op in ops:
        if starts_block[op.index]:
            here.clear()
        named = [base for space, base, _ in op.pointers if space.startswith("shared")]
        named = named or [base for space, base, _ in op.pointers if space == "generic"]
        variables = tuple(each for each in map(value, named) if isinstance(each, Symbol))
        if named and len(variables) == len(named):
            found[op] = variables
        result = _result(op, value)
        for register in op.writes:
            here[register] = result if op.guard is None else _either(result, value(register))
    return found


def _solve(ops: Sequence[Op], bases: Mapping[Register, Symbol]) -> dict[Register, _Value | None]:
    """A register is None until some write of it has a value, so that a loop can keep its base."""
    values: dict[Register, _Value | None] = {r: None for op in ops for r in op.writes}
    values.update(bases)
    users = collections.defaultdict(list)
    for op in ops:
        for register in op.reads:
            users[register].append(op)
    pending = list(reversed(ops))
    while pending:
        op = pending.pop()
        result = _result(op, lambda register: values.get(register, _Base.NONE))
        for register in op.writes:
            if (joined := _either(values[register], result)) != values[register]:
                values[register] = joined
                pending += users[register]
    return values


def _either(first: _Value | None, second: _Value | None) -> _Value | None:
    if first is None or second is None:
        return first or second
    return first if first == second else _Base.MIXED


def _result(op: Op, value: Callable[[Register], _Value | None]) -> _Value | None:
    name, reads = op.family, op.reads
    if name == "selp":
        return _either(value(reads[0]), value(reads[1]))
    if name == "and" and any(r.constant is not None and not r.constant & _HIGH_BIT for r in reads):
        return _Base.NONE
    if name == "mad":
        reads = reads[2:]
    elif name not in (*_COPIES, "add", "sub", "and", "or", "xor"):
        return _Base.NONE
    values = [value(register) for register in reads]
    if None in values:
        return None
    based = [each for each in values if each is not _Base.NONE]
    if name == "sub" and values[1:] != [_Base.NONE]:
        return _Base.NONE if isinstance(values[0], Symbol) and len({*values}) == 1 else _Base.MIXED
    return _Base.MIXED if len(based) > 1 else based[0] if based else _Base.NONE
