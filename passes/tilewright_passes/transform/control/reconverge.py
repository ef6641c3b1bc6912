"""Makes room for barriers inside branches and loops that threads do not all take alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import VECTORIZED
from tilewright_ir.builders import constant
from tilewright_ir.diagnostics import remark
from tilewright_ir.types import buffer_type, integer, is_scalar

from ...analysis.buffers import label_of
from ...analysis.effects import accesses, is_effect_free
from ...analysis.exchanges import contested
from ...analysis.structure import (
    Op,
    blocks,
    body,
    int_of,
    is_disabled,
    kernel_of,
    ops,
    terminator,
    threads_of,
)
from ...analysis.uniformity import Uniformity
from ...base import KernelPass
from ...edit import at_start, before, only_if, replace, scratch, variable, when
from ...rewrites import count_trips

_ORDER = arith.CmpIPredicate
_DIVISIONS = ("div", "rem", "floordiv", "ceildiv", "floormod")


class Reconverge(KernelPass):
    """Lets all threads of a range walk through divergent control in which they exchange values.

    Each statement inside then stands under a branch of its own, and each loop goes on while any
    thread has a trip left. `tile-insert-barriers`, which must follow before any canonicalisation,
    orders those statements like any others. Control in which the author synchronises is left alone.

    Before:

        tile.kernel @k(%n: i32) threads(64) grid(1) {
          %t = tile.thread_id
          %s = tile.alloc "s" : !tile.shared<64xi32>
          %some = arith.cmpi slt, %t, %n : i32
          scf.if %some {
            tile.store %t, %s[%t] : !tile.shared<64xi32>
            %v = tile.load %s[%n] : !tile.shared<64xi32>
          }
        }

    After:

        scf.if %active { tile.store %t, %s[%t] ... }
        %v = scf.if %active -> (i32) { %loaded = tile.load %s[%n]
    """

    name = "tile-reconverge"

    def apply(self, kernel: tile.KernelOp) -> None:
        if is_disabled(kernel, "barriers"):
            return
        uniformity = Uniformity(kernel)
        found = [(op, contested(op, uniformity)) for op in _divergent(kernel, uniformity)]
        for statement, roots in found:
            if roots:
                names = " and ".join(sorted(f"`{label_of(root)}`" for root in roots))
                text = f"all of {threads_of(statement)} walk through this together"
                remark(statement, "sync", f"{text}, because they may pass values in {names}")
                with before(statement):
                    everyone = _flag(True)
                _Predicator(roots).statement(statement, everyone)


def _divergent(outer: Op, uniformity: Uniformity) -> Iterator[Op]:
    for op in (op for block in blocks(outer) for op in ops(block) if op.regions):
        if not uniformity.splits(op, threads_of(op)):
            yield from _divergent(op, uniformity)
        elif not isinstance(op, tile.ParallelOp | tile.ReduceOp):
            yield op


def _flag(value: bool) -> ir.Value:
    return constant(value, integer(1))


class _Predicator:
    """Moves statements to where all threads run them. They take effect where `active` holds."""

    def __init__(self, roots: set[ir.Value]) -> None:
        self._roots = roots

    def statement(self, op: Op, active: ir.Value) -> None:
        matters = op.regions and any(access.root in self._roots for access in accesses(op))
        if not matters or VECTORIZED in op.attributes:
            _guard(op, active)
        elif isinstance(op, scf.IfOp):
            self._branch(op, active)
        elif isinstance(op, scf.ForOp):
            self._for(op, active)
        elif isinstance(op, scf.WhileOp):
            self._while(op, active)
        else:
            self._inline(body(op), terminator(body(op)), active)

    def _inline(self, block: ir.Block, place: Op, active: ir.Value) -> list[ir.Value]:
        """Moves the statements of `block` to before `place`, and gives what it yields."""
        *statements, end = ops(block)
        for op in statements:
            op.move_before(place)
        for op in statements:
            self.statement(op, active)
        return list(end.operands)

    def _branch(self, branch: scf.IfOp, active: ir.Value) -> None:
        with before(branch):
            taken = arith.select(active, branch.condition, _flag(False))
            sides = zip(blocks(branch), (taken, arith.xori(active, taken)), strict=False)
        yielded = [self._inline(block, branch, where) for block, where in sides]
        with before(branch):
            results = [arith.select(taken, *pair) for pair in zip(*yielded, strict=True)]
        replace(branch, results)

    def _for(self, loop: scf.ForOp, active: ir.Value) -> None:
        block, end = body(loop), terminator(body(loop))
        if Uniformity(kernel_of(loop)).splits(loop, threads_of(loop)):
            with before(loop):
                trips = _trips(loop, active)
                count_trips(loop, _greatest(trips, loop))
            with at_start(loop):
                active = arith.cmpi(_ORDER.ult, loop.induction_variable, trips)
        statements = ops(block)[:-1]
        with before(end):
            for number, old in enumerate(list(block.arguments)[1:]):
                end.operands[number] = arith.select(active, end.operands[number], old)
        for op in statements:
            self.statement(op, active)

    def _while(self, loop: scf.WhileOp, active: ir.Value) -> None:
        """What the loop carries waits in variables, where it stays once a thread has left."""
        head, rest = blocks(loop)
        with before(loop):
            staying = variable("staying", integer(1), active)
            carried = [variable("carried", value.type, value) for value in loop.operands]
            passed = [variable("passed", value.type) for value in loop.results]
            new = scf.WhileOp([], [])
            with ir.InsertionPoint(new.regions[0].blocks.append()):
                tests = tile.load(staying, [])
                _take(list(head.arguments), carried)
                test = scf.ConditionOp(tests, [])
            with ir.InsertionPoint(new.regions[1].blocks.append()):
                runs = tile.load(staying, [])
                _take(list(rest.arguments), passed)
                end = scf.YieldOp([])
            _take(list(loop.results), passed)
        goes_on, *values = self._inline(head, test, tests)
        with before(test):
            _keep([goes_on, *values], [staying, *passed], tests)
            anyone = _greatest(arith.extui(integer(32), tile.load(staying, [])), new)
            test.operands[0] = arith.cmpi(_ORDER.ne, anyone, constant(0))
        values = self._inline(rest, end, runs)
        with before(end):
            _keep(values, carried, runs)
        loop.erase()


def _take(values: Sequence[ir.Value], cells: Sequence[ir.Value]) -> None:
    for value, cell in zip(values, cells, strict=True):
        value.replace_all_uses_with(tile.load(cell, []))


def _keep(values: Sequence[ir.Value], cells: Sequence[ir.Value], active: ir.Value) -> None:
    with when(active):
        for value, cell in zip(values, cells, strict=True):
            tile.store(value, cell, [])


def _guard(op: Op, active: ir.Value) -> None:
    """Threads that are not active get zeros for its results."""
    divides = op.operation.name.partition(".")[2].startswith(_DIVISIONS)
    is_safe = not op.regions and is_effect_free(op) and not (divides and not int_of(op.operands[1]))
    if not is_safe and all(map(is_scalar, op.results)):
        only_if(active, op)


def _trips(loop: scf.ForOp, active: ir.Value) -> ir.Value:
    zero, one = (constant(number, loop.step.type) for number in (0, 1))
    runs = arith.cmpi(_ORDER.slt, loop.lowerBound, loop.upperBound)
    runs = arith.select(active, runs, _flag(False))
    reach = arith.subi(arith.subi(loop.upperBound, loop.lowerBound), one)
    trips = arith.addi(arith.divui(reach, arith.select(runs, loop.step, one)), one)
    return arith.select(runs, trips, zero)


def _greatest(value: ir.Value, at: Op) -> ir.Value:
    """Emits the greatest `value` among the threads that run `at`."""
    cell, zero = scratch(buffer_type("shared", [1], value.type), "vote", 0), [constant(0)]
    with when(arith.cmpi(_ORDER.eq, tile.thread_id(), constant(threads_of(at).first))):
        tile.store(constant(0, value.type), cell, zero)
    tile.atomic("umax", cell, zero, [value])
    return tile.load(cell, zero)
