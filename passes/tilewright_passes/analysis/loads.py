"""Which statements only load a shared buffer, and whether they can run ahead of the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import STAGES
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.types import shape_of, space_of

from .affine import Bounds
from .buffers import contiguous_dim, label_of, root_of, views_of
from .by_hand import ByHand
from .coverage import is_written_once, written_elements
from .effects import accesses, changing_arguments
from .fetches import counters_of, inputs_of, pipelined_loop, stages_of
from .signals import Signals
from .slices import backward_slice, is_repeatable
from .sources import is_scalar, sources_within
from .structure import (
    Op,
    ancestors,
    block_of,
    blocks,
    body,
    following,
    identity,
    is_within,
    ops,
    parent,
    statement_in,
    terminator,
    threads_of,
    users,
    walk,
)
from .uniformity import Uniformity

_VIEWS = tile.SliceOp | tile.ReinterpretOp


class Obstacle(NamedTuple):
    reason: str
    help: str

    def report(self, load: Op, name: str, cost: float) -> None:
        text = f"the load of `{name}` stays in order, because {self.reason}"
        remark(load, "pipeline", text, taken=False, help=self.help, cost=cost)


def filled_by(op: Op) -> ir.Value | None:
    """The shared buffer that a copy or parallel loop sets from global memory and scalars alone."""
    if isinstance(op, tile.CopyOp):
        is_load = space_of(op.source) == "global" and space_of(op.target) == "shared"
        return root_of(op.target) if is_load else None
    if not isinstance(op, tile.ParallelOp) or op.operands or op.results:
        return None
    targets = set()
    for inner in walk(op)[1:]:
        if isinstance(inner, tile.StoreOp) and space_of(inner.buffer) == "shared":
            targets.add(root_of(inner.buffer))
        elif not is_scalar(inner):
            return None
    return targets.pop() if len(targets) == 1 else None


def movers_in(statement: Op) -> list[Op] | None:
    """Those copies and loops, if it holds nothing else but their control and scalars."""
    if filled_by(statement) is not None:
        return [statement]
    if not isinstance(statement, scf.ForOp | scf.IfOp) or statement.results:
        return [] if all(map(is_scalar, walk(statement))) else None
    found: list[Op] = []
    for op in (op for block in blocks(statement) for op in ops(block)[:-1]):
        if (inner := movers_in(op)) is None:
            return None
        found += inner
    return found


def loaders_in(loop: Op) -> list[Op]:
    """The copies and parallel loops that read global memory and write shared memory."""

    def is_loader(op: Op) -> bool:
        kinds = {(space_of(access.buffer), access.writes) for access in accesses(op)}
        return kinds >= {("global", False), ("shared", True)}

    return list(filter(is_loader, walk(loop, tile.CopyOp | tile.ParallelOp)))


def moves_along(access: Op, loop: tile.ParallelOp, bounds: Bounds) -> ir.Value | None:
    """The counter whose neighbouring points access neighbouring elements, if there is one."""
    indices = list(access.indices)
    terms = bounds.form(indices.pop(contiguous_dim(access.buffer)) if indices else None).terms
    others = [*indices, *(term for term in terms if term not in counters_of(loop))]
    taken = sources_within(others, loop)[1]
    return next((c for c in counters_of(loop)[::-1] if terms.get(c) == 1 and c not in taken), None)


@dataclass(eq=False)
class Fill:
    """Statements of one block that together replace a buffer, with no use of it between them."""

    buffer: ir.Value
    statements: list[Op]
    movers: list[Op]
    """The copies and parallel loops in them that write this buffer."""
    reach: list[Op] = field(default_factory=list)
    """The statements that follow, until the buffer is replaced again."""

    @cached_property
    def reads_memory(self) -> bool:
        return any(accesses(op, "global") for op in self.movers)

    @property
    def stages(self) -> int:
        return stages_of(self.statements[0])


@dataclass(eq=False)
class _Reach:
    """From a replacement of a buffer to the next one in its block, or the block's end."""

    fill: Fill | None
    """None for the stretch before there has been any."""
    end: float
    outer: _Reach | None = None
    last_use: Op | None = None
    """Leaving out those in a reach nested in this one."""


class Loads:
    """Judges the loads of one kernel, for as long as what it writes and waits for is the same."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._kernel, self._changing = kernel, changing_arguments(kernel)
        self._signals, self._uniformity = Signals(kernel), Uniformity(kernel)
        self._reaches: dict[Fill, _Reach] = {}

    def fills_of(self, buffer: ir.Value) -> list[Fill]:
        """In program order. Those that no movers make have none."""
        uses = [op for view in views_of(buffer) for op in users(view) if not isinstance(op, _VIEWS)]
        uses.sort(key=self._position)
        fills = list(_fills_in(body(self._kernel), buffer, uses, _writers(uses, buffer)))
        own = {identity(op): fill for fill in fills for op in fill.statements}
        current = _Reach(None, math.inf)
        for use in uses:
            while current.outer is not None and current.end < self._position(use):
                current = current.outer
            fill = next((own[n] for n in map(identity, (use, *ancestors(use))) if n in own), None)
            if fill is None:
                current.last_use = use
            elif fill is not current.fill:
                current = self._reaches[fill] = self._follow(current, fill)
        return fills

    def why_in_order(self, fill: Fill) -> Obstacle | None:
        """Why one that `fills_of` gave may not run ahead, into a buffer of its own."""
        name, buffer = label_of(fill.buffer), fill.buffer
        if any(users(view, tile.ReinterpretOp) for view in views_of(buffer)):
            return Obstacle(f"`{name}` is also used through a reshaped view", _OWN_BUFFER)
        if (manager := self.by_hand.manager_of(buffer)) is not None:
            return Obstacle(f"`{name}` is scheduled by hand, as at {place(manager)}", _OWN_BUFFER)
        inputs = [value for value in inputs_of(*fill.movers) if space_of(value) != "shared"]
        if obstacle := self.why_not_early(fill.movers, inputs, fill.movers):
            return obstacle
        around = self._reaches[fill].outer
        while around is not None:
            use, outer = around.last_use, around.fill
            block = body(self._kernel) if outer is None else block_of(outer.statements[0])
            if use is not None and not self._stands_before(use, fill.statements[0], block):
                text = (
                    f"the use of `{name}` at {place(use)} may need it after its iteration has ended"
                )
                return Obstacle(text, _OWN_BUFFER)
            around = around.outer
        return None

    def why_not_early(
        self, readers: Sequence[Op], inputs: Sequence[ir.Value], statements: Sequence[Op]
    ) -> Obstacle | None:
        """Why any thread, at an earlier time, may not read from global memory what these do.

        They are, or are part of, the statements, and take those inputs from outside. What only the
        author's threads can compute must be known before the pipelined loop.
        """
        steering = list(backward_slice(inputs, statements).ops.values())
        loop, threads = pipelined_loop(statements[0]), threads_of(statements[0])
        own = [op for op in steering if not is_repeatable(op, self._changing)]
        if (
            own
            and loop is not None
            and not any(self._uniformity.varies(v, threads) for v in inputs)
        ):
            steering = [op for op in steering if op not in own or is_within(op, loop)]
        roles = [op for op in ancestors(statements[0]) if isinstance(op, tile.RoleOp)]
        reads = [
            access
            for op in (*readers, *(op for op in steering if isinstance(op, tile.LoadOp)))
            for access in accesses(op, "global")
        ]
        for read in reads:
            if obstacle := self.why_unsteady(read.op, read.root):
                return obstacle
        for op in steering:
            if not is_repeatable(op, self._changing) and op not in roles:
                text = f"where or whether it loads depends on the value computed at {place(op)}"
                return Obstacle(text, "compute that from scalars and tensors that are only read")
        return None

    def why_unsteady(self, reader: Op, tensor: ir.Value) -> Obstacle | None:
        """Why it may matter when `reader` reads this tensor."""
        if root_of(tensor) in self._changing:
            text = f"the kernel may write `{label_of(tensor)}`"
            return Obstacle(text, "write to a tensor that overlaps none that the loop loads")
        if (wait := self._signals.acquire_before(reader, tensor)) is not None:
            text = f"`{label_of(tensor)}` may be valid only after the wait at {place(wait)}"
            return Obstacle(text, "let the kernel before finish, or wait for it by T.pdl_sync")
        return None

    @cached_property
    def by_hand(self) -> ByHand:
        return ByHand(self._kernel)

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {identity(op): number for number, op in enumerate(walk(self._kernel))}

    def _position(self, op: Op) -> int:
        return self._positions[identity(op)]

    def _stands_before(self, first: Op, second: Op, block: ir.Block) -> bool:
        """Whether it is part of an earlier statement of a block that holds both."""
        statement = statement_in(block, second)
        return statement is not None and self._position(first) < self._position(statement)

    def _follow(self, current: _Reach, fill: Fill) -> _Reach:
        last = fill.statements[-1]
        block, earlier, fill.reach = block_of(last), current.fill, following(last)
        end = math.inf if parent(last) == self._kernel else self._position(terminator(block))
        if earlier is None or block_of(earlier.statements[0]) != block:
            return _Reach(fill, end, current)
        del earlier.reach[earlier.reach.index(fill.statements[0]) :]
        return _Reach(fill, end, current.outer)


_OWN_BUFFER = "load into a buffer of its own, which nothing uses outside the iteration"


def _writers(uses: list[Op], buffer: ir.Value) -> list[Op]:
    return [op for op in uses if any(a.writes and a.root == buffer for a in accesses(op))]


def _fills_in(
    block: ir.Block, buffer: ir.Value, uses: list[Op], writers: list[Op]
) -> Iterator[Fill]:
    """`uses` are those in this block, and `writers` all of the kernel's."""
    held = [(op, list(own)) for op, own in groupby(uses, lambda use: statement_in(block, use))]
    movers = [_own_movers(op, buffer) for op, _ in held]
    start, has_slot = 0, False
    while start < len(held):
        op, own = held[start]
        stop = next((n for n in range(start, len(held)) if not movers[n]), len(held))
        run = [statement for statement, _ in held[start:stop]]
        later = [use for _, others in held[stop:] for use in others]
        if _replaces(op, buffer) and not run:
            # An iteration that reuses what it has loaded into needs no more memory for that.
            count = int(not has_slot)
        elif not (count := _covering(run, buffer, _conditions_around(later, block))):
            # What nothing ever writes need not be kept.
            inside = {identity(use) for _, others in held[start:stop] for use in others}
            is_alone = run and inside.issuperset(map(identity, writers))
            count = len(run) if is_alone and is_written_once(run, buffer) else 0
        if count:
            moving = [mover for each in movers[start : start + count] for mover in each]
            yield (fill := Fill(buffer, run[:count] or [op], moving))
            has_slot = fill.reads_memory and STAGES in block.owner.attributes
        else:
            for inner in blocks(op):
                within = [use for use in own if statement_in(inner, use) is not None]
                yield from _fills_in(inner, buffer, within, writers)
        start += count or 1


def _own_movers(statement: Op, buffer: ir.Value) -> list[Op]:
    return [op for op in movers_in(statement) or () if filled_by(op) == buffer]


def _replaces(op: Op, buffer: ir.Value) -> bool:
    """Whether `op` sets all of `buffer` without reading it."""
    if isinstance(op, tile.CopyOp):
        return bool(op.target == buffer and root_of(op.source) != buffer)
    return isinstance(op, tile.WriteOp) and op.target == buffer and not op.accumulate


def _conditions_around(uses: list[Op], block: ir.Block) -> dict[ir.Value, bool]:
    """The conditions of branches that hold for all `uses`, with the way that each goes."""

    def around(use: Op) -> Iterable[tuple[ir.Value, bool]]:
        for inner, outer in zip((use, *ancestors(use)), ancestors(use), strict=False):
            if isinstance(outer, scf.IfOp) and statement_in(block, outer) is not None:
                yield outer.condition, block_of(inner) == outer.then_block

    return dict(set.intersection(*(set(around(use)) for use in uses))) if uses else {}


def _covering(run: list[Op], buffer: ir.Value, taken: dict[ir.Value, bool]) -> int:
    """How many of the statements, from the first on, write each element once. Zero if none do."""
    if run and _replaces(run[0], buffer):
        return 1
    counts = np.zeros(math.prod(shape_of(buffer)), np.int64)
    for number, statement in enumerate(run):
        if (elements := written_elements(statement, buffer, taken)) is None:
            break
        counts += np.bincount(elements, minlength=len(counts))
        if counts.max() > 1:
            break
        if counts.min() == 1:
            return number + 1
    return 0
