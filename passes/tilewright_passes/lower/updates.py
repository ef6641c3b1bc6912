"""Relaxed atomic accesses to one element, at the scope of the device."""

from __future__ import annotations

from mlir import ir
from mlir.dialects.arith import CmpIPredicate
from mlir.dialects.llvm import AtomicBinOp, AtomicOrdering

from .engine import Lowering
from .integers import compare
from .registers import bits_of
from .upstream import INTEGER_BITS, i64, i64s, pointer_to, struct_of

_RELAXED = AtomicOrdering.monotonic.value
_ON_INTEGERS = {
    "add": (AtomicBinOp.add, "arith.addi"),
    "max": (AtomicBinOp.max, "arith.maxsi"),
    "min": (AtomicBinOp.min, "arith.minsi"),
    "umax": (AtomicBinOp.umax, "arith.maxui"),
    "umin": (AtomicBinOp.umin, "arith.minui"),
    "and": (AtomicBinOp._and, "arith.andi"),
    "or": (AtomicBinOp._or, "arith.ori"),
    "xor": (AtomicBinOp._xor, "arith.xori"),
    "exchange": (AtomicBinOp.xchg, None),
}
ON_FLOATS = {
    "add": (AtomicBinOp.fadd, "arith.addf"),
    "max": (AtomicBinOp.fmax, "arith.maxnumf"),
    "min": (AtomicBinOp.fmin, "arith.minnumf"),
}


def arithmetic_of(kind: str, type: str) -> str:
    """The op that combines two values as an update of this kind does."""
    return str((_ON_INTEGERS if type in INTEGER_BITS else ON_FLOATS)[kind][1])


def fence(cx: Lowering, order: str) -> None:
    cx.emit.op(
        "llvm.fence",
        ordering=i64(AtomicOrdering[order].value),
        syncscope=ir.StringAttr.get("device"),
    )


def _common(type: str) -> dict[str, ir.Attribute]:
    return {"syncscope": ir.StringAttr.get("device"), "alignment": i64(bits_of(type) // 8)}


def update(cx: Lowering, kind: str, type: str, pointer: ir.Value, *values: ir.Value) -> ir.Value:
    """What the element held. `type` is an integer's unless the kind is one of `ON_FLOATS`."""
    emit = cx.emit
    if kind == "load":
        return emit.op(
            "llvm.load", [pointer], [type], ordering=i64(_RELAXED), **_common(type)
        ).result
    if kind == "store":
        emit.op("llvm.store", [*values, pointer], ordering=i64(_RELAXED), **_common(type))
        return emit.zero(type)
    if kind == "cas":
        return _compare_and_swap(cx, type, pointer, *values)
    operation, arithmetic = (_ON_INTEGERS if type in INTEGER_BITS else ON_FLOATS)[kind]
    if not _has_instruction(cx, kind, type):
        return _retry(cx, arithmetic, type, pointer, *values)
    attributes = {"bin_op": i64(operation.value), "ordering": i64(_RELAXED), **_common(type)}
    return emit.op("llvm.atomicrmw", [pointer, *values], [type], **attributes).result


def _has_instruction(cx: Lowering, kind: str, type: str) -> bool:
    if type in INTEGER_BITS:
        return bits_of(type) >= 32
    return kind == "add" and (type != "bf16" or cx.target.has_tma)


def _compare_and_swap(
    cx: Lowering, type: str, pointer: ir.Value, expected: ir.Value, new: ir.Value
) -> ir.Value:
    emit = cx.emit
    if type == "i16":
        # LLVM would swap the whole word, and so race with accesses to the other half.
        generic = emit.pure("llvm.addrspacecast", pointer_to(), pointer)
        text = "atom.relaxed.gpu.cas.b16 $0, [$1], $2, $3;"
        return emit.assembly(text, ["=h", "l", "h", "h"], [generic, expected, new], type).result
    attributes = {
        "success_ordering": i64(_RELAXED),
        "failure_ordering": i64(_RELAXED),
        **_common(type),
    }
    pair = emit.op(
        "llvm.cmpxchg", [pointer, expected, new], [struct_of([type, "i1"])], **attributes
    )
    return emit.pure("llvm.extractvalue", type, pair.result, position=i64s(0))


def _retry(
    cx: Lowering, arithmetic: str | None, type: str, pointer: ir.Value, operand: ir.Value
) -> ir.Value:
    """A compare-and-swap loop. LLVM's own starts with a plain load, which is a data race."""
    emit, word = cx.emit, f"i{bits_of(type)}"
    loop = emit.op("scf.while", [update(cx, "load", word, pointer)], [word], 2)
    with emit.inside(loop, 0, word) as (seen,):
        old = emit.bitcast(seen, type)
        new = operand if arithmetic is None else emit.pure(arithmetic, type, old, operand)
        found = _compare_and_swap(cx, word, pointer, seen, emit.bitcast(new, word))
        emit.op("scf.condition", [compare(emit, CmpIPredicate.ne, found, seen), found])
    with emit.inside(loop, 1, word) as carried:
        emit.op("scf.yield", carried)
    return emit.bitcast(loop.result, type)
