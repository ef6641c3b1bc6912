"""Gives all threads the flags that a parallel loop sets in some."""

from __future__ import annotations

import math
from collections.abc import Callable

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import buffer_type, element_of, integer, shape_of

from ...analysis.buffers import label_of
from ...analysis.effects import accesses_by_root, has_side_effects, is_collective, is_effect_free
from ...analysis.structure import (
    Op,
    blocks,
    enclosing,
    int_of,
    is_defined_in,
    is_within,
    origin,
    terminator,
    threads_of,
    users,
    walk,
)
from ...base import KernelPass
from ...edit import after, before, replace
from ..control.promote import Promote


class ShareFlags(KernelPass):
    """Combines over the threads a variable that a `tile.parallel` sets, where all must agree on it.

    The loop stores one constant to it, or updates it by `and` or `or`. It then holds what it would
    if every thread ran every iteration. That is needed where it guards an operation on tiles, or
    a branch in another parallel loop.

    ```mlir
    tile.parallel ... tile.store %c1, %moved[]    ->    tile.parallel ... %any[0] = %any[0] | %true
    scf.if %moved { tile.parallel ... }                 scf.if %any[0] { tile.parallel ... }
    ```
    """

    name = "tile-share-flags"

    def apply(self, kernel: tile.KernelOp) -> None:
        has_changed = False
        for loop in filter(_is_shared_out, walk(kernel, tile.ParallelOp)):
            for flag, found in accesses_by_root(loop, "local").items():
                is_variable = math.prod(shape_of(flag)) == 1 and not is_defined_in(flag, loop)
                if is_variable and all(a.buffer == flag for a in found) and _must_agree(flag, loop):
                    has_changed |= _share(flag, loop, [access.op for access in found])
        if has_changed:
            Promote(fragments=False).apply(kernel)


def _is_shared_out(loop: Op) -> bool:
    return loop.layout is None and threads_of(loop).count > 1


def _is_reader(loop: Op | None, flag: ir.Value) -> bool:
    stores = users(flag, tile.StoreOp)
    return loop is not None and _is_shared_out(loop) and not any(is_within(s, loop) for s in stores)


def _must_agree(flag: ir.Value, loop: Op) -> bool:
    loads = [op for op in users(flag, tile.LoadOp) if not is_within(op, loop)]
    values = dict.fromkeys(load.result for load in loads)
    for value in (pending := list(values)):
        for user in users(value):
            if isinstance(user, scf.IfOp) and (
                any(map(is_collective, walk(user)))
                or _is_reader(enclosing(user, tile.ParallelOp), flag)
            ):
                return True
            if not user.regions and is_effect_free(user):
                pending += (result for result in user.results if result not in values)
                values.update(dict.fromkeys(user.results))
    return False


def _share(flag: ir.Value, loop: Op, inside: list[Op]) -> bool:
    """Moves the updates to a fragment of one element, which the threads then reduce."""
    loads = [op for op in inside if isinstance(op, tile.LoadOp)]
    stores = [op for op in inside if isinstance(op, tile.StoreOp)]
    if not stores or len(loads) + len(stores) < len(inside):
        return False
    numbers = {int_of(store.value) for store in stores}
    if is_set := not loads and len(numbers) == 1 and None not in numbers:
        combine, element = arith.ori, integer(1)
    elif len(loads) == len(stores) == 1 and (found := _update(loads[0].result, stores[0].value)):
        combine, element = found, element_of(flag)
    else:
        return False
    with before(loop):
        shared = tile.alloc(buffer_type("fragment", [1], element), label_of(flag))
        zero, identity = constant(0), constant(-(combine is arith.andi), element)
        tile.store(identity, shared, [zero])
    for load in loads:
        replace(load, [identity])
    for store in stores:
        with before(store):
            term = constant(1, element) if is_set else store.value
            tile.store(combine(tile.load(shared, [zero]), term), shared, [zero])
        store.erase()
    with after(loop):
        place = [zero] * len(shape_of(flag))
        old, total = tile.load(flag, place), tile.load(shared, [zero])
        if is_set:
            tile.store(
                arith.select(total, constant(numbers.pop() or 0, old.type), old), flag, place
            )
        else:
            tile.store(combine(old, total), flag, place)
    remark(loop, "sync", f"the threads combine `{label_of(flag)}`, since all must agree on it")
    return True


def _update(old: ir.Value, new: ir.Value) -> Callable[..., ir.Value] | None:
    """The `and` or `or` that makes the one of the other, if nothing else sees either."""
    op = origin(new)
    if users(old) != [op] or len(users(new)) != 1 or has_side_effects(op):
        return None
    if isinstance(op, scf.IfOp) and op.condition == old and len(op.results) == 1:
        yes, no = (int_of(terminator(block).operands[0]) for block in blocks(op))
        return arith.andi if no == 0 else arith.ori if yes else None
    return {arith.AndIOp: arith.andi, arith.OrIOp: arith.ori}.get(type(op))
