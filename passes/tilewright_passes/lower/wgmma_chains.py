"""Converts each chain of `nvvm.wgmma.mma_async` to one `asm`, where upstream makes one of each."""

from __future__ import annotations

from mlir import ir
from mlir.dialects import llvm, nvvm

from ..analysis.effects import is_effect_free
from ..analysis.structure import Op, block_of, ops, walk
from .emitter import assembly_attributes
from .upstream import case_of, i64s, sizes_in
from .wgmma_text import Form, Step


def join_chains(module: ir.Module) -> None:
    """In a chain each takes the accumulator of the last, and nothing between them has effects."""
    found = walk(module.operation.opview, nvvm.WgmmaMmaAsyncOp)
    for block in dict.fromkeys(map(block_of, found)):
        for form, chain in _chains(block):
            if len(chain) > 1:
                _join(form, chain)


def _chains(block: ir.Block) -> list[tuple[Form, list[Op]]]:
    chains: list[tuple[Form, list[Op]]] = []
    is_open = False
    for op in ops(block):
        if isinstance(op, nvvm.WgmmaMmaAsyncOp) and (form := _form_of(op)):
            if not (is_open and form == chains[-1][0] and _continues(op, chains[-1][1][-1])):
                chains.append((form, []))
            chains[-1][1].append(op)
            is_open = True
        elif is_open:
            is_open = not op.regions and is_effect_free(op)
    return chains


def _continues(op: Op, last: Op) -> bool:
    return bool(op.inouts == last.result) and len(list(last.result.uses)) == 1


def _form_of(op: Op) -> Form | None:
    """None for the modifiers that the lowering has no use for."""
    names = "typeD", "typeA", "typeB", "layoutA", "layoutB", "scaleA", "scaleB"
    d_type, a_type, b_type, a_layout, b_layout, *scales = (case_of(op.attributes[n]) for n in names)
    if d_type == "f16" or scales != ["one", "one"] or "satfinite" in op.attributes:
        return None
    _, n, k = sizes_in(op.shape)
    return Form(n, k, d_type, a_type, b_type, a_layout == "row", b_layout == "col")


def _join(form: Form, chain: list[Op]) -> None:
    start, last = chain[0].inouts, chain[-1]
    steps = [Step(0, [op.descriptorA], op.descriptorB, case_of(op.scaleD) == "one") for op in chain]
    with ir.InsertionPoint(last), last.location:
        types = enumerate(llvm.StructType(start.type).body)
        sums = [
            ir.Operation.create("llvm.extractvalue", [type], [start], {"position": i64s(n)}).result
            for n, type in types
        ]
        text, constraints, operands = form.assembly(sums, steps)
        attributes = assembly_attributes(text, constraints)
        joined = ir.Operation.create("llvm.inline_asm", [start.type], operands, attributes)
    last.result.replace_all_uses_with(joined.result)
    for op in reversed(chain):
        op.erase()
