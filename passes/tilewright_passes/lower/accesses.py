"""Loads, stores and additions of many elements, joined into vectors where that is proved safe."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects.arith import CmpIPredicate

from tilewright_ir.linear import Int, Sum

from .banks import remark_conflicts
from .emitter import Condition, constraint_of
from .engine import Lowering
from .integers import compare
from .nodes import Node
from .registers import HALF_TYPES, Scalar, batches, bits_of, same
from .updates import update
from .upstream import i64, struct_of, unit_attr, vector_of
from .views import GlobalMemory, LocalMemory, Memory, shared_address

_MAX_IMMEDIATE = 1 << 23
_ADDED_AS = {"f32": "f32", "f64": "f64", "i32": "u32", "i64": "u64"}


class Run(NamedTuple):
    """One access to neighbouring elements."""

    offset: Int
    guard: Condition
    points: list[list[int]]
    """For each element, the places that name it."""


def runs_of(
    memory: Memory, places: Sequence[tuple[Int, Condition]], most_bytes: int
) -> Iterator[Run]:
    """The widest aligned accesses, in the order of their first places."""
    size = memory.element_bytes
    families: dict[tuple[Sum, Condition], dict[int, list[int]]] = {}
    members = []
    for point, (offset, guard) in enumerate(places):
        members.append(families.setdefault((offset.sum, guard), {}))
        members[-1].setdefault(offset.const, []).append(point)
    for (offset, guard), family in zip(places, members, strict=True):
        if guard is False or offset.const not in family:
            continue
        width = max(most_bytes, size)
        while True:
            first = offset.const - offset.const % width if width > size else offset.const
            steps = range(first, first + width, size)
            if width == size or (
                offset.sum.divisor % width == 0 and all(n in family for n in steps)
            ):
                break
            width //= 2
        yield Run(Int(first, offset.sum), guard, [family.pop(step) for step in steps])


def load(
    cx: Lowering, node: Node, memory: Memory, places: Sequence[tuple[Int, Condition]]
) -> list[Scalar]:
    """The elements at `places`; the memory's fill value, or zero, where a guard is false."""
    if isinstance(memory, LocalMemory) and (held := _held(cx, memory, places)) is not None:
        return held
    emit, stored = cx.emit, stored_as(memory.element)
    given = memory.fill if isinstance(memory, GlobalMemory) else None
    fill = emit.zero(stored) if given is None else _to_memory(cx, memory, [given])[0]
    loaded: list[Scalar] = [fill] * len(places)
    for run in runs_of(memory, places, memory.vector_bytes):
        unit, count = _units(stored, len(run.points))
        remark_conflicts(cx, node, memory, run.offset, count * bits_of(unit) // 8)
        if run.guard is True or memory.space == "local":
            units = _plain_load(cx, memory, run, unit, count)
        else:
            fills = _to_units(cx, [fill] * len(run.points), stored, unit)
            units = _predicated_load(cx, memory, run, unit, fills)
        for scalar, points in zip(_from_units(cx, units, stored, unit), run.points, strict=True):
            for point in points:
                loaded[point] = scalar
    if memory.element != "i1":
        return loaded
    zero = emit.zero("i8")
    return [compare(emit, CmpIPredicate.ne, cx.registers.value(b, "i8"), zero) for b in loaded]


def store(
    cx: Lowering,
    node: Node,
    memory: Memory,
    places: Sequence[tuple[Int, Condition]],
    scalars: Sequence[Scalar],
) -> None:
    if not isinstance(memory, LocalMemory) or not memory.forwards:
        _store(cx, node, memory, places, scalars)
        return
    if memory.stretch != cx.emit.stretch:
        memory.held.clear()
    for (offset, guard), scalar in zip(places, scalars, strict=True):
        if offset.is_constant:
            memory.held[offset.const] = scalar, guard
        else:
            memory.held.clear()
    _store(cx, node, memory, places, scalars)
    memory.stretch = cx.emit.stretch


def _held(
    cx: Lowering, memory: LocalMemory, places: Sequence[tuple[Int, Condition]]
) -> list[Scalar] | None:
    """What was stored there. Through LLVM, narrow elements would each take a register."""
    if memory.stretch != cx.emit.stretch:
        return None
    found = []
    for offset, guard in places:
        if not offset.is_constant or offset.const not in memory.held:
            return None
        scalar, stored_if = memory.held[offset.const]
        if stored_if is not True and not same(stored_if, guard):
            return None
        found.append(scalar)
    return found


def _store(
    cx: Lowering,
    node: Node,
    memory: Memory,
    places: Sequence[tuple[Int, Condition]],
    scalars: Sequence[Scalar],
) -> None:
    emit, stored, scalars = cx.emit, stored_as(memory.element), _to_memory(cx, memory, scalars)
    for run in runs_of(memory, places, memory.vector_bytes):
        unit, count = _units(stored, len(run.points))
        size = count * bits_of(unit) // 8
        remark_conflicts(cx, node, memory, run.offset, size)
        units = _to_units(cx, [scalars[points[-1]] for points in run.points], stored, unit)
        if run.guard is True or memory.space == "local":
            operands = cx.registers.pack(units, unit), memory.pointer(cx, run.offset)
            with emit.when(run.guard):
                emit.op("llvm.store", operands, alignment=i64(size))
        else:
            instruction = f"st.{memory.space}{_vector_suffix(count)}.b{bits_of(unit)}"
            _predicated_write(cx, memory, run, instruction, unit, units)


def accumulate(
    cx: Lowering,
    memory: Memory,
    places: Sequence[tuple[Int, Condition]],
    scalars: Sequence[Scalar],
) -> None:
    """Adds each scalar atomically to its element."""
    type = memory.element
    if len({offset for offset, _ in places}) < len(places):
        for place, scalar in zip(places, scalars, strict=True):
            accumulate(cx, memory, [place], [scalar])
        return
    for run in runs_of(memory, places, min(memory.vector_bytes, _widest_addition(cx, memory))):
        addends = [scalars[point] for (point,) in run.points]
        if len(addends) == 1 and run.guard is not True and type in _ADDED_AS:
            instruction = f"red.{memory.space}.add.{_ADDED_AS[type]}"
            _predicated_write(cx, memory, run, instruction, type, addends)
            continue
        if len(addends) == 1:
            operands = memory.pointer(cx, run.offset), cx.registers.value(addends[0], type)
            with cx.emit.when(run.guard):
                update(cx, "add", type, *operands)
            continue
        unit, count = _units(type, len(addends))
        kind = f".noftz{_vector_suffix(count)}.{type}x2" if type in HALF_TYPES else f".v{count}.f32"
        units = _to_units(cx, addends, type, unit)
        _predicated_write(cx, memory, run, f"red.{memory.space}.add{kind}", unit, units)


def _widest_addition(cx: Lowering, memory: Memory) -> int:
    if memory.space == "global" and cx.target.has_tma and memory.element in ("f32", *HALF_TYPES):
        return 16
    in_pairs = memory.element == "f16" or (memory.element == "bf16" and cx.target.has_tma)
    return 4 if in_pairs else 1


def stored_as(type: str) -> str:
    return "i8" if type == "i1" else type


def _to_memory(cx: Lowering, memory: Memory, scalars: Sequence[Scalar]) -> Sequence[Scalar]:
    if memory.element != "i1":
        return scalars
    return [cx.emit.pure("arith.extui", "i8", cx.registers.value(s, "i1")) for s in scalars]


def _units(type: str, count: int) -> tuple[str, int]:
    """The type and number of the registers that move `count` elements."""
    bits = bits_of(type) * count
    if count == 1 or bits_of(type) >= 32:
        return type, count
    return ("i32", bits // 32) if bits >= 32 else ("i16", 1)


def _to_units(cx: Lowering, scalars: Sequence[Scalar], type: str, unit: str) -> Sequence[Scalar]:
    if unit == type:
        return scalars
    groups = batches(scalars, bits_of(unit) // bits_of(type))
    return [cx.emit.bitcast(cx.registers.pack(group, type), unit) for group in groups]


def _from_units(cx: Lowering, units: Sequence[Scalar], type: str, unit: str) -> Sequence[Scalar]:
    if unit == type:
        return units
    count, registers = bits_of(unit) // bits_of(type), cx.registers
    vectors = (cx.emit.bitcast(registers.value(u, unit), vector_of(count, type)) for u in units)
    return [scalar for vector in vectors for scalar in registers.unpack(vector, count, type)]


def _is_constant(memory: Memory) -> bool:
    return isinstance(memory, GlobalMemory) and memory.is_constant


def _plain_load(cx: Lowering, memory: Memory, run: Run, unit: str, count: int) -> list[Scalar]:
    type, pointer = vector_of(count, unit), memory.pointer(cx, run.offset)
    attributes = {"alignment": i64(count * bits_of(unit) // 8)}
    if _is_constant(memory):
        attributes["invariant"] = unit_attr()
    vector = cx.emit.guarded(
        run.guard, type, lambda: cx.emit.op("llvm.load", [pointer], [type], **attributes).result
    )
    return cx.registers.unpack(vector, count, unit)


def _predicated_load(
    cx: Lowering, memory: Memory, run: Run, unit: str, fills: Sequence[Scalar]
) -> list[Scalar]:
    """LLVM would branch around the load, and wait for it before it issues the next."""
    emit, count = cx.emit, len(fills)
    held, values = _in_ptx_registers(cx, fills, unit)
    address, letter, immediate = _ptx_address(cx, memory, run.offset)
    cache = ".nc" if _is_constant(memory) else ""
    text = (
        f"@${2 * count + 1} ld.{memory.space}{cache}{_vector_suffix(count)}.b{bits_of(unit)} "
        f"{_operand_list(0, count)}, [${2 * count}{immediate}];"
    )
    constraints = [f"={constraint_of(held)}"] * count + [*map(str, range(count)), letter, "b"]
    result = held if count == 1 else struct_of([held] * count)
    whole = emit.assembly(text, constraints, [*values, address, run.guard], result).result
    if held != unit:
        return [emit.pure("arith.trunci", unit, whole)]
    return cx.registers.fields(whole, count, unit)


def _predicated_write(
    cx: Lowering, memory: Memory, run: Run, instruction: str, unit: str, units: Sequence[Scalar]
) -> None:
    held, values = _in_ptx_registers(cx, units, unit)
    address, letter, immediate = _ptx_address(cx, memory, run.offset)
    text = f"{instruction} [$0{immediate}], {_operand_list(1, len(units))};"
    constraints, operands = [letter] + [constraint_of(held)] * len(units), [address, *values]
    if run.guard is not True:
        text = f"@${len(operands)} {text}"
        constraints, operands = [*constraints, "b"], [*operands, run.guard]
    cx.emit.assembly(text, constraints, operands)


def _in_ptx_registers(
    cx: Lowering, units: Sequence[Scalar], unit: str
) -> tuple[str, list[ir.Value]]:
    """PTX has no 8-bit registers."""
    values = [cx.registers.value(scalar, unit) for scalar in units]
    if unit == "i8":
        return "i16", [cx.emit.pure("arith.extui", "i16", value) for value in values]
    return unit, values


def _ptx_address(cx: Lowering, memory: Memory, offset: Int) -> tuple[ir.Value, str, str]:
    """A register, its constraint and the text of the immediate."""
    const = offset.const if 0 < offset.const < _MAX_IMMEDIATE else 0
    immediate = f"+{const}" if const else ""
    if memory.space == "shared":
        return cx.ints.value(shared_address(cx, offset - const)), "r", immediate
    return memory.pointer(cx, offset - const), "l", immediate


def _vector_suffix(count: int) -> str:
    return f".v{count}" if count > 1 else ""


def _operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${number}" for number in range(first, first + count))
    return names if count == 1 else f"{{{names}}}"
