"""The state of a function that is being built: its module, parameters and open regions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from mlir import ir

from tilewright_ir import new_context
from tilewright_ir.diagnostics import Span

from .dtypes import DType, int32, int64
from .places import here, refusal

if TYPE_CHECKING:
    from .buffers import Cell, Storage
    from .kernels import Launch
    from .nests import ParallelNest
    from .scalars import Symbol

Mark = TypeVar("Mark")

MAX_OPS = 100_000
MAX_REGION_DEPTH = 64


@dataclass(eq=False)
class Scope:
    """One block of the kernel."""

    op: ir.Operation
    block: ir.Block
    point: ir.InsertionPoint
    parent: Scope | None
    threads: range
    nest: ParallelNest | None = None
    """The `T.Parallel` loop that holds this block."""
    guards: frozenset[object] = frozenset()
    """What the conditions around this block were computed from."""
    depth: int = 0
    is_open: bool = False
    is_inlined: bool = False
    """Its ops were moved to the parent."""
    is_speculatable: bool = True
    guarded: Scope | None = None
    """The branch in it that holds the author's statements, if the language put them in one."""
    made: dict[object, ir.Value] = field(default_factory=dict)

    @property
    def is_visible(self) -> bool:
        return self.parent.is_visible if self.is_inlined and self.parent else self.is_open


class Trace:
    def __init__(self) -> None:
        self.context = new_context()
        self.module = ir.Module.create(ir.Location.unknown(self.context))
        self.params: list[Storage | Symbol] = []
        self.launches: list[Launch] = []
        self.names: set[str] = set()
        """Those of parameters, which must differ."""
        self.attrs: dict[str, Any] = {}
        self.pass_configs: dict[Any, Any] = {}
        self.name = "main"
        self.kernel_name = ""
        """Starts the symbols of later kernels, in place of the function's name."""
        self.scope: Scope | None = None
        self.epoch = 0
        """Loads of one element in one epoch give one value."""
        self.accesses: list[tuple[Cell, bool]] = []
        """Each element that an op has named, and whether the op writes it."""
        self.region_names: tuple[str, ...] = ()
        """Those of the open `T.region`s. Only locations carry them, so no pass is affected."""
        self._marks: list[object] = []
        self._op_count = 0
        self._locations: dict[tuple[tuple[Span, ...], tuple[str, ...]], ir.Location] = {}
        self._removable: list[tuple[ir.Operation, ir.Value | None]] = []

    @property
    def inner(self) -> Scope:
        """The innermost open block."""
        if self.scope is None:
            raise refusal(
                "this runs on the GPU, but stands outside any kernel",
                help="move it under `with T.Kernel(...)`",
            )
        return self.scope

    @property
    def launch(self) -> Launch:
        """The open kernel."""
        assert self.inner
        return self.launches[-1]

    @property
    def index_type(self) -> DType:
        """That of block and loop indices: wide if a tensor is too long for 32 bits to cross."""
        sizes = (size for param in self.params for size in getattr(param, "shape", ()))
        return int64 if any(isinstance(n, int) and not int32.holds(n) for n in sizes) else int32

    def unique(self, name: str) -> str:
        """`name`, with a number if a parameter already has it."""
        chosen, number = name, len(self.names)
        while chosen in self.names:
            chosen, number = f"{name}_{number}", number + 1
        self.names.add(chosen)
        return chosen

    def location(self) -> ir.Location:
        key = spans, names = here(), self.region_names
        if key not in self._locations:
            places = [
                ir.Location.file(_encodable(s.file), s.line, s.column, s.end_line, s.end_column)
                for s in spans
            ] or [ir.Location.unknown()]
            chained = ir.Location.callsite(places[0], places[1:]) if places[1:] else places[0]
            for name in reversed(names):
                chained = ir.Location.name(_encodable(name), chained)
            self._locations[key] = chained
        return self._locations[key]

    @contextmanager
    def building(self) -> Iterator[None]:
        """Sets MLIR's insertion point and location, for ops with effects or regions."""
        self._count(has_effects=True)
        with self.inner.point, self.location():
            yield

    def effect(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        regions: int = 0,
        attributes: Mapping[str, Any] | None = None,
    ) -> ir.Operation:
        """Emits an op that must stay. Attributes that are None or False are left out."""
        self._count(has_effects=True)
        return self._create(name, operands, results, regions, attributes)

    def value(
        self,
        name: str,
        operands: Sequence[ir.Value],
        result: ir.Type,
        attributes: Mapping[str, Any] | None = None,
        speculatable: bool = True,
    ) -> ir.Value:
        """Emits an op that goes again if nothing uses its result."""
        self._count(has_effects=False)
        self.inner.is_speculatable &= speculatable
        op = self._create(name, operands, [result], 0, attributes)
        self._removable.append((op, None))
        return op.result

    def store_if_loaded(self, value: ir.Value, cell: ir.Value) -> None:
        """Emits a store to a variable, which goes again if nothing loads the variable."""
        self._removable.append((self.effect("tile.store", [value, cell]), cell))

    def drop_if_unused(self, op: ir.Operation) -> None:
        self._removable.append((op, None))

    def once(self, key: object, make: Callable[[], ir.Value]) -> ir.Value:
        """The value that `make` emitted for `key` in an open block, or a new one."""
        scope: Scope | None = self.inner
        while scope is not None:
            if key in scope.made:
                return scope.made[key]
            scope = scope.parent
        made = self.inner.made[key] = make()
        return made

    def new_scope(self, op: ir.Operation, block: ir.Block, terminator: str | None) -> Scope:
        """A scope for an empty block of `op`, which stands in the innermost open block."""
        parent = self.inner
        if parent.depth >= MAX_REGION_DEPTH:
            raise refusal(f"loops and conditions nest more than {MAX_REGION_DEPTH} deep")
        point = ir.InsertionPoint(block)
        if terminator:
            point = ir.InsertionPoint(ir.Operation.create(terminator, loc=op.location, ip=point))
        depth = parent.depth + 1
        return Scope(op, block, point, parent, parent.threads, parent.nest, parent.guards, depth)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        outer, self.scope, scope.is_open = self.scope, scope, True
        try:
            yield scope
        finally:
            self.scope, scope.is_open = outer, False

    @contextmanager
    def under(self, mark: object) -> Iterator[None]:
        """Lets what is built meanwhile find `mark`, as `T.Then` finds its `T.If`."""
        self._marks.append(mark)
        try:
            yield
        finally:
            self._marks.pop()

    def innermost(self, kind: type[Mark]) -> Mark | None:
        return next((mark for mark in reversed(self._marks) if isinstance(mark, kind)), None)

    @contextmanager
    def before(self, scope: Scope) -> Iterator[None]:
        """Builds just ahead of the op that holds `scope`, which must be the latest of its block."""
        parent, inner = scope.parent, self.scope
        assert parent is not None
        end, parent.point, self.scope = parent.point, ir.InsertionPoint(scope.op), parent
        try:
            yield
        finally:
            parent.point, self.scope = end, inner

    def checkpoint(self) -> Callable[[ir.Operation], None]:
        """A function that erases one op built after now, and forgets what that op held."""
        count, nest = len(self._removable), self.inner.nest
        loops = [] if nest is None else list(nest.inner)

        def undo(op: ir.Operation) -> None:
            del self._removable[count:]
            if nest is not None:
                nest.inner = loops
            op.erase()

        return undo

    def sweep(self) -> None:
        """Removes the loads and arithmetic that only served to name an element or a size."""
        pending, self._removable = self._removable, []
        while True:
            kept, loaded = [], {}
            for op, cell in reversed(pending):
                if cell is None:
                    needed = next(iter(op.result.uses), None) is not None
                else:
                    if cell not in loaded:
                        loaded[cell] = any(use.owner.name != "tile.store" for use in cell.uses)
                    needed = loaded[cell]
                if needed:
                    kept.append((op, cell))
                else:
                    op.erase()
            if len(kept) == len(pending):
                return
            pending = kept[::-1]

    def _count(self, has_effects: bool) -> None:
        self._op_count += 1
        if self._op_count > MAX_OPS:
            raise refusal(
                f"the function expands to more than {MAX_OPS} operations",
                help="use `T.serial` in place of unrolling at compile time",
            )
        if has_effects:
            self.epoch += 1
            self.inner.is_speculatable = False

    def _create(
        self,
        name: str,
        operands: Sequence[ir.Value],
        results: Sequence[ir.Type],
        regions: int,
        attributes: Mapping[str, Any] | None,
    ) -> ir.Operation:
        present = {
            key: attribute(value)
            for key, value in (attributes or {}).items()
            if value is not None and value is not False
        }
        place = {"loc": self.location(), "ip": self.inner.point}
        op = ir.Operation.create(name, results, operands, present, regions=regions, **place)
        return op.operation


def segments(*groups: Sequence[object]) -> dict[str, ir.Attribute]:
    """The attribute that tells an op's groups of operands apart."""
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(group) for group in groups])}


def attribute(value: Any) -> ir.Attribute:
    """True is a unit attribute, an integer an i64, and a list an array of i64."""
    if value is True:
        return ir.UnitAttr.get()
    if isinstance(value, int):
        if not int32.holds(value):
            raise refusal(f"{value} is too large a number here")
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.StringAttr.get(_encodable(value))
    return ir.DenseI64ArrayAttr.get(value) if isinstance(value, list) else value


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


active: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    trace = active.get()
    if trace is None:
        raise refusal(
            "this belongs in a kernel, but none is being built",
            help="call it from a `@T.prim_func` or `@tw.jit` function, or under `T.Builder`",
        )
    return trace


def in_kernel() -> bool:
    trace = active.get()
    return trace is not None and trace.scope is not None


def collective(what: str) -> Trace:
    """The trace, for an operation that all threads of the range do together."""
    trace = current()
    if trace.inner.nest is not None:
        raise refusal(
            f"{what} is done by all threads together, so it cannot stand inside `T.Parallel`",
            help="move it out of the loop, or make the loop `T.serial`",
        )
    return trace


def by_threads(what: str) -> Trace:
    """The trace, for an operation whose meaning depends on which thread runs it."""
    trace = current()
    if trace.inner.nest is not None:
        raise refusal(
            f"{what} belongs to a thread, so it cannot stand in an iteration of `T.Parallel`",
            help="move it out of the loop",
        )
    return trace
