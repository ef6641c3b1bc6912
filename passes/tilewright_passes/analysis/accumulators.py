"""Which tile values can stay in one buffer of tensor memory, from product to product."""

from __future__ import annotations

import math
from functools import cached_property

from mlir import ir
from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.attributes import ROLE

from ..records import record
from .slices import backward_slice, can_repeat
from .structure import (
    LOOPS,
    Carry,
    Op,
    ancestors,
    blocks,
    carries,
    constant_of,
    controls,
    definer,
    identity,
    kernel_of,
    ops,
    origin,
    parent,
    statement_in,
    threads_of,
    trip_count,
)
from .tcgen05 import is_tcgen05
from .tensor_memory import stretch
from .unset import unset_name

_ACCUMULATOR = 2
"""Its number among the operands of a `tile.gemm`."""
Use = tuple[Op, int]


@record
class Web:
    """Results of tcgen05 products, and the values that loops and branches carry them in.

    A use by anything else is plain, and needs the tile in registers. If `eager`, every use is.
    """

    values: tuple[ir.Value, ...]
    eager: bool = False

    @cached_property
    def gemms(self) -> list[Op]:
        return [op for op in map(definer, self.values) if isinstance(op, tile.GemmOp)]

    @cached_property
    def carriers(self) -> list[tuple[Op, Carry]]:
        owners = {identity(op): op for op in map(origin, self.values) if op.regions}
        return [(op, c) for op in owners.values() for c in carries(op) if c.targets[0] in self]

    def __contains__(self, value: ir.Value) -> bool:
        return value in self._members

    @cached_property
    def _members(self) -> set[ir.Value]:
        return set(self.values)

    def plain_uses(self, value: ir.Value) -> list[Use]:
        uses = [(use.owner, use.operand_number) for use in value.uses]
        return [u for u in uses if not any(v in self for v in _continuations(value, *u))]

    @cached_property
    def read_points(self) -> dict[ir.Value, Op]:
        """For each value with a plain use, the statement before which it is read."""
        points = {}
        for value in self.values:
            op = definer(value)
            block = value.owner if op is None else op.operation.block
            using = {identity(statement_in(block, user)) for user, _ in self.plain_uses(value)}
            if using:
                statements = ops(block)
                first = next(each for each in statements if identity(each) in using)
                points[value] = statements[statements.index(op) + 1] if self.eager else first
        return points

    @cached_property
    def statements(self) -> list[Op]:
        """The stretch during which the buffer is needed."""
        reads = [] if self.eager else list(self.read_points.values())
        return stretch([*self.gemms, *(op for op, _ in self.carriers), *reads])

    @cached_property
    def writes_zeros(self) -> bool:
        """Whether an MMA warp runs the products, and cannot follow the flow that carries them."""
        if ROLE not in self.gemms[0].attributes:
            return False
        flow = backward_slice(value for op, _ in self.carriers for value in controls(op))
        return not can_repeat(flow, kernel_of(self.gemms[0]))

    def surely_holds(self, value: ir.Value, assumed: frozenset[ir.Value] = frozenset()) -> bool:
        """Whether the buffer has its elements. It need not, if they are zeros."""
        if value not in self:
            return counts_as_held(value) or self.writes_zeros
        op = origin(value)
        if value in assumed or isinstance(op, tile.GemmOp):
            return True
        sources = next(c for _, c in self.carriers if value in c.targets).source_values
        if isinstance(op, scf.ForOp) and definer(value) is not None and trip_count(op):
            sources = sources[1:]
        return all(self.surely_holds(source, assumed | {value}) for source in sources)


def is_blank(value: ir.Value) -> bool:
    op = definer(value)
    number = constant_of(op.value) if isinstance(op, tile.SplatOp) else None
    return isinstance(op, tile.UndefOp) or (number == 0 and math.copysign(1, number) > 0)


def counts_as_held(value: ir.Value) -> bool:
    """An unset fragment is whatever the buffer holds, so that the simulator sees it being read."""
    return not is_blank(value) or unset_name(value) is not None


def webs_of(gemms: list[Op]) -> list[Web]:
    """The largest webs of which one value at a time is needed. Others fall into single results."""
    groups: list[dict[ir.Value, None]] = []
    for gemm in gemms:
        reached = [gemm.result]
        for value in reached:
            onward = (
                v for u in value.uses for v in _continuations(value, u.owner, u.operand_number)
            )
            reached += [v for v in dict.fromkeys(onward) if v not in reached]
        joined = [group for group in groups if not group.keys().isdisjoint(reached)]
        groups = [group for group in groups if group not in joined]
        groups.append(dict.fromkeys([*(v for group in joined for v in group), *reached]))
    webs = []
    for web in (Web(tuple(group)) for group in groups):
        webs += [web] if fits_one_buffer(web) else [Web((gemm.result,)) for gemm in web.gemms]
    return webs


def _continuations(value: ir.Value, user: Op, number: int) -> tuple[ir.Value, ...]:
    """What a use makes of a value without needing it in registers."""
    if is_tcgen05(user):
        alike = threads_of(user) == threads_of(origin(value))
        return (user.result,) if number == _ACCUMULATOR and alike else ()
    flow = parent(user) if isinstance(user, scf.YieldOp) else user
    if not isinstance(flow, scf.ForOp | scf.IfOp):
        return ()
    return next((c.targets for c in carries(flow) if (user, number) in c.sources), ())


def fits_one_buffer(web: Web) -> bool:
    """Whether each value is still the latest wherever it is used."""
    carried = {identity(op): carry for op, carry in web.carriers}
    defining = [*web.gemms, *(op for op, _ in web.carriers)]
    changing = {identity(outer) for op in defining for outer in (op, *ancestors(op))}
    reads: dict[int, list[ir.Value]] = {}
    for value, op in web.read_points.items():
        reads.setdefault(identity(op), []).append(value)
    fits = len(carried) == len(web.carriers) and len({threads_of(op) for op in web.gemms}) == 1

    def need(values: list[ir.Value], latest: ir.Value | None) -> None:
        nonlocal fits
        fits &= all(latest is not None and value == latest for value in values if value in web)

    def run(statements: list[Op], latest: ir.Value | None) -> ir.Value | None:
        for op in statements:
            need(reads.get(identity(op), []), latest)
            if identity(op) not in changing:
                continue
            if isinstance(op, tile.GemmOp):
                need([] if op.acc is None else [op.acc], latest)
                latest = op.result
            elif (carry := carried.get(identity(op))) is None:
                for block in blocks(op):
                    run(ops(block), None if isinstance(op, LOOPS) else latest)
                latest = None
            else:
                sources = carry.source_values
                if isinstance(op, scf.ForOp):
                    need([sources.pop(0)], latest)
                    latest = carry.targets[0]
                for block, source in zip(blocks(op), sources, strict=True):
                    need([source], run(ops(block), latest))
                latest = carry.targets[-1]
        return latest

    run(web.statements, None)
    return fits
