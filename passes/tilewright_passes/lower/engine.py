"""Runs the rules over a kernel, rebuilding it for one thread.

A thread's points of a parallel loop run in lockstep: each op is lowered for all of them before the
next, so that a rule sees neighbouring elements together. Other code is the case of one point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import FAST_MATH
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.linear import Int
from tilewright_ir.types import is_handle, is_tile, layout_of

from ..analysis.named_barriers import barrier_ids
from ..analysis.registers import crowded_statements
from ..analysis.structure import Threads, identity, parent, target_of
from ..analysis.uniformity import Uniformity
from .emitter import Condition, Emitter
from .integers import Integers
from .interleaving import interleave, left_at_wait, length_of_run
from .nodes import Body, Node
from .registers import Registers, Scalar, held_as, same
from .signature import Signature
from .symbols import Symbols
from .thread_range import ThreadIds, ThreadRange
from .upstream import Type, element_name, type_of

Points = list[Any]
"""What a value is at each point, or a single entry if it is the same at all.

An entry is a scalar, a tile, a view of a buffer or an array of barriers.
"""
Rule = Callable[["Lowering", Node], None]
F = TypeVar("F", bound=Callable[..., Any])

OTHER_OPS = "*"
_RULES: dict[str, Rule] = {}


def lockstep(*names: str) -> Callable[[F], F]:
    """Registers a rule that handles all points, and their guards, by itself."""
    return lambda function: _register(names, function, function)


def pointwise(*names: str) -> Callable[[F], F]:
    """Registers a function from an op's operands at one point to its result. It has no effects."""
    return lambda function: _register(names, lambda cx, node: cx.map(node, function), function)


def alone(*names: str) -> Callable[[F], F]:
    """Registers a rule that sees one point at a time, with no guard."""
    return lambda function: _register(names, lambda cx, node: cx.each(node, function), function)


def _register(names: Sequence[str], rule: Rule, function: F) -> F:
    _RULES.update(dict.fromkeys(names, rule))
    return function


@dataclass
class Frame:
    guards: list[Condition]
    """For each point, whether its effects may happen."""
    outer: Frame | None = None
    within: Sequence[int] | None = None
    """For each point, that of the outer frame which it is part of. None if they are the same."""
    offsets: Sequence[tuple[int, ...]] = ()
    """If its points are those of a parallel loop, their registers' share of the coordinates."""
    values: dict[ir.Value, Points] = field(default_factory=dict)

    def find(self, value: ir.Value) -> Points:
        found = self.values.get(value)
        if found is not None:
            return found
        assert self.outer is not None, "values are defined before they are used"
        found = self.outer.find(value)
        if len(found) == 1 or self.within is None:
            return found
        is_one = self.within[0] == self.within[-1]
        return [found[point] for point in (self.within[:1] if is_one else self.within)]


class Lowering:
    """The state that the rules share while one kernel is lowered."""

    def __init__(self, kernel: tile.KernelOp, entry: ir.Block, symbols: Symbols) -> None:
        self.kernel, self.symbols = kernel, symbols
        self.target = target_of(kernel)
        self.fast_math = FAST_MATH in parent(kernel).attributes
        self.emit = Emitter(entry, Node(kernel).location)
        self.ints = Integers(self.emit)
        self.registers = Registers(self.emit, self.ints)
        self.signature = Signature(entry, self.emit)
        self.ids = ThreadIds(self.emit, self.ints, kernel.threads.value, self.target)
        self.range = ThreadRange(self.ids, Threads(0, self.ids.count))
        self.uniformity = Uniformity(kernel)
        self.barrier_ids = barrier_ids(kernel)
        self._crowded = set(map(identity, crowded_statements(kernel)))
        self.frame = Frame([True])
        self.following: list[Node] = []
        """The ops of the current block that are still to be lowered, last first."""
        self.remarked: set[Node] = set()
        self.chained_products: dict[ir.Value, int] = {}
        """For an accumulator, how many wgmma products in a row have written its registers."""
        self.before_each: Rule = lambda cx, node: None
        """Sees each op before its own rule does."""

    def run(self, body: Body) -> None:
        outer = self.following, self.emit.location
        self.following = body.nodes[::-1]
        while self.following:
            if self._crowded and identity(self.following[-1].op) in self._crowded:
                self._lower_crowded()
            else:
                self._lower_next()
        self.following, self.emit.location = outer

    def _lower_crowded(self) -> None:
        statements = [node.op for node in reversed(self.following)]
        length, fixed = length_of_run(statements), set[int]()
        with self.ids.read_anew(), self.emit.recording() as emitted:
            for op in statements[: max(length, 1)]:
                count = len(emitted)
                self._lower_next()
                if isinstance(op, tile.ReduceOp):
                    fixed.update(range(count, len(emitted)))
        interleave(emitted if length else [], fixed)
        for value in left_at_wait(statements[:length], statements[length:]):
            self.define(value, [self.registers.pinned(self.one(value), "f32")])

    def _lower_next(self) -> None:
        node = self.following.pop()
        self.emit.location = node.location
        self.before_each(self, node)
        _RULES.get(node.name, _RULES[OTHER_OPS])(self, node)

    def call(self, body: Body, arguments: Sequence[Points] = ()) -> list[Points]:
        """Lowers a block in the current frame, and returns what it yields."""
        self.frame.values.update(zip(body.arguments, arguments, strict=True))
        self.run(body)
        return [self.frame.find(value) for value in body.yielded]

    @contextmanager
    def entering(self, frame: Frame) -> Iterator[None]:
        outer, self.frame = self.frame, frame
        yield
        self.frame = outer

    @property
    def guards(self) -> list[Condition]:
        return self.frame.guards

    def spread(self, points: Points) -> Points:
        """One entry for each point."""
        return points * len(self.guards) if len(points) == 1 else points

    def points(self, value: ir.Value) -> Points:
        return self.spread(self.frame.find(value))

    def one(self, value: ir.Value) -> Any:
        """A value that is the same at all points."""
        return self.frame.find(value)[0]

    def is_shared_by_points(self, value: ir.Value) -> bool:
        first, *others = self.frame.find(value)
        return all(same(first, other) for other in others)

    def index(self, value: ir.Value) -> Int:
        return self.registers.exact(self.one(value), type_of(value))

    def value(self, value: ir.Value) -> ir.Value:
        return self.registers.value(self.one(value), held_as(type_of(value)))

    def define(self, value: ir.Value, points: Points) -> None:
        self.frame.values[value] = points

    def give(self, node: Node, *results: Any) -> None:
        """Defines the results of an op, the same at all points."""
        for value, result in zip(node.results, results, strict=True):
            self.frame.values[value] = [result]

    def columns(self, node: Node) -> list[Points]:
        """The operands of an op, in lists of one length."""
        found = [self.frame.find(value) for value in node.operands]
        count = max(map(len, found), default=1)
        return [points * count if len(points) == 1 else points for points in found]

    def map(self, node: Node, function: Callable[..., Any]) -> None:
        rows = zip(*self.columns(node), strict=True) if node.operands else [()]
        self.frame.values[node.results[0]] = [function(self, node, *row) for row in rows]

    def each(self, node: Node, rule: Rule) -> None:
        """Applies a rule to one point after another, each in a branch on its guard."""
        if len(self.guards) == 1 and self.guards[0] is True:
            rule(self, node)
            return
        rows = []
        for point, guard in enumerate(self.guards):
            with self.entering(Frame([True], self.frame, [point])):

                def apply() -> list[Points]:
                    rule(self, node)
                    return [self.frame.find(value) for value in node.results]

                rows.append(self.branch(guard, node.results, apply, None))
        for number, value in enumerate(node.results):
            self.define(value, [row[number][0] for row in rows])

    def branch(
        self,
        condition: Condition,
        results: Sequence[ir.Value],
        then: Callable[[], Sequence[Points | None]],
        otherwise: Callable[[], Sequence[Points | None]] | None,
    ) -> list[Any]:
        """An `scf.if` whose results are like `results`. Those that a side leaves out are zero."""
        sides = then, otherwise or (lambda: [None] * len(results))
        if condition is True or (condition is False and otherwise is not None):
            return list(sides[not condition]())
        op = self.emit.op("scf.if", [self.emit.flag(condition)], self.carried_types(results), 2)
        given = []
        for region, side in enumerate(sides if results or otherwise else sides[:1]):
            with self.emit.inside(op, region):
                if region == 0:
                    self.emit.assume(condition)
                given.append(side())
                self.emit.op("scf.yield", self.carry(results, given[-1]))
        received = self.receive(results, op.results)
        for value, points, *choices in zip(results, received, *given, strict=True):
            columns = [self.spread(choice or [Int()]) for choice in choices]
            for point, forms in enumerate(zip(*columns, strict=True)):
                if all(isinstance(form, Int) for form in forms):
                    points[point] = self.ints.one_of(points[point], value.type.width, forms)
        return received

    def _carried(self, value: ir.Value) -> tuple[int, str]:
        if is_handle(value):
            raise KernelError(
                value.location,
                "a buffer cannot be passed on by a loop, a branch or a select",
                help="carry the index, and take the slice where it is used",
            )
        if is_tile(value):
            return layout_of(value).registers, held_as(element_name(value))
        return len(self.guards), held_as(type_of(value))

    def carried_types(self, values: Sequence[ir.Value]) -> list[Type]:
        return [t for value in values for t in self.registers.carried_types(*self._carried(value))]

    def carry(self, values: Sequence[ir.Value], given: Sequence[Points | None]) -> list[ir.Value]:
        """The operands that pass `given`, which are like `values`, across control flow."""
        operands = []
        for value, points in zip(values, given, strict=True):
            if points is None:
                filler = self.emit.undefined if is_tile(value) else self.emit.zero
                operands += [filler(type) for type in self.carried_types([value])]
            else:
                scalars: Sequence[Scalar] = points[0] if is_tile(value) else self.spread(points)
                operands += self.registers.carry(scalars, self._carried(value)[1])
        return operands

    def receive(self, values: Sequence[ir.Value], carried: Sequence[ir.Value]) -> list[Points]:
        stream, received = iter(carried), []
        for value in values:
            scalars: Points = self.registers.receive(stream, *self._carried(value))
            received.append([scalars] if is_tile(value) else scalars)
        return received
