"""Finds races that no barrier can mend, inside a branch that only some threads take."""

from __future__ import annotations

import numpy as np
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place

from .buffers import label_of
from .effects import ELEMENT_OPS, Access, orders_memory
from .structure import Op, Threads, ancestors, block_of, threads_of, walk
from .uniformity import per_thread


def check_divergent(statement: Op, accesses: list[Access]) -> None:
    """No barrier can stand inside, so refuses two accesses that certainly need one between them."""
    if any(not op.regions and orders_memory(op) for op in walk(statement)):
        return
    threads = threads_of(statement)
    touched = [(a, found) for a in accesses if (found := _elements(a.op, statement, threads))]
    for number, (earlier, first) in enumerate(touched):
        for later, second in touched[number + 1 :]:
            same = earlier.buffer == later.buffer
            if not same or not (earlier.writes or later.writes):
                continue
            for element in first.keys() & second.keys():
                if len(first[element] | second[element]) > 1:
                    index = ", ".join(map(str, element))
                    raise KernelError(
                        later.op.location,
                        f"another thread also uses `{label_of(later.root)}[{index}]`, "
                        "and no barrier can stand between the two",
                        [
                            f"the other access is at {place(earlier.op)}",
                            f"only some threads enter the branch at {place(statement)}",
                        ],
                        "end the branch between the two statements",
                    )


def _elements(op: Op, statement: Op, threads: Threads) -> dict[tuple[int, ...], set[int]] | None:
    """The threads that touch each element, if thread ids alone decide it."""
    if not isinstance(op, ELEMENT_OPS) or isinstance(op, tile.AtomicOp):
        return None
    active, inner = np.ones(threads.count, bool), op
    for outer in ancestors(op):
        taken = per_thread(outer.condition, threads) if isinstance(outer, scf.IfOp) else None
        if taken is None:
            return None
        active &= (taken != 0) == (block_of(inner) == outer.then_block)
        if outer == statement:
            break
        inner = outer
    indices = [per_thread(index, threads) for index in op.indices]
    if any(index is None for index in indices):
        return None
    found: dict[tuple[int, ...], set[int]] = {}
    for thread in np.flatnonzero(active):
        element = tuple(int(index[thread]) for index in indices if index is not None)
        found.setdefault(element, set()).add(int(thread))
    return found
