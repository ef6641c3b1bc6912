"""Branches, and the base of everything that a `with` statement opens."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from .allocation import allocate
from .arithmetic import logical_not, select, truth
from .casts import cast
from .dtypes import DType, boolean, float32, float64, loose_float
from .places import describe_error, refusal
from .scalars import (
    NotConstant,
    Operand,
    Scalar,
    common_type,
    is_typed_float,
    operand,
    plain,
    scalar,
)
from .trace import Scope, current, in_kernel


class Region:
    """A context manager that holds a block of the kernel."""

    def opened(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def __enter__(self) -> Any:
        self._manager = self.opened()
        return self._manager.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._manager.__exit__(*error)


def carried_type(*values: Operand) -> DType:
    """The type of a `Carrier` for these values."""
    dtype = common_type(*values)
    return loose_float if dtype is float32 and not any(map(is_typed_float, values)) else dtype


class Carrier:
    """A hidden variable that takes a number out of a block. It goes if nothing loads it."""

    def __init__(self, name: str, dtype: DType, sources: frozenset[object] = frozenset()) -> None:
        storage = allocate("local", (), dtype.stored, name)
        assert storage.alloc is not None
        current().drop_if_unused(storage.alloc)
        self.dtype, self.sources, self._cell = dtype, sources, storage.value
        self._precise = Carrier(name, float64, sources) if dtype is loose_float else None

    def store(self, value: Operand) -> None:
        self.sources |= scalar(value).sources
        current().store_if_loaded(cast(value, self.dtype).value, self._cell)
        if self._precise is not None:
            self._precise.store(value)

    def load(self) -> Scalar:
        value = current().value("tile.load", [self._cell], self.dtype.mlir())
        result = Scalar(self.dtype, value, self.sources)
        result.precise = None if self._precise is None else self._precise.load()
        return result


def is_number(value: Any) -> bool:
    return isinstance(value, Scalar | int | float)


def is_same(a: Any, b: Any) -> bool:
    """Whether two values are interchangeable."""
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        are_equal = a.number is not None and a.dtype is b.dtype and a.linear == b.linear
        return a is b or (are_equal and is_same(a.precise, b.precise))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(is_same, a, b))
    is_literal = isinstance(a, int | float | str) and not isinstance(b, Scalar)
    return a is b or (is_literal and repr(a) == repr(b))


def carried_out(name: str, first: Operand | None, ends: Sequence[tuple[Scope, Operand]]) -> Scalar:
    """After an op whose blocks have ended: what the last block to run left, or else `first`."""
    trace = current()
    numbers = [value for _, value in ends] + ([] if first is None else [first])
    guards = frozenset().union(*(scope.guards for scope, _ in ends))
    with trace.before(ends[0][0]):
        carrier = Carrier(name, carried_type(*numbers), guards)
        if first is not None:
            carrier.store(first)
    for scope, value in ends:
        with trace.inside(scope), trace.inside(scope.guarded or scope):
            carrier.store(value)
    return carrier.load()


class Branch:
    """An `scf.if`. Build its sides under `with branch.then()` and `with branch.otherwise()`."""

    def __init__(self, condition: Any) -> None:
        self._trace = trace = current()
        self.condition = cast(operand(condition), boolean)
        self._was_speculatable, epoch = trace.inner.is_speculatable, trace.epoch
        self._op = trace.effect("scf.if", [self.condition.value], regions=2)
        trace.epoch = epoch
        self._sides: dict[int, Scope] = {}

    def side(self, number: int) -> Scope:
        if number not in self._sides:
            block = self._op.regions[number].blocks.append()
            scope = self._sides[number] = self._trace.new_scope(self._op, block, "scf.yield")
            scope.guards |= self.condition.sources
        return self._sides[number]

    def then(self) -> AbstractContextManager[Scope]:
        return self._trace.inside(self.side(0))

    def otherwise(self) -> AbstractContextManager[Scope]:
        return self._trace.inside(self.side(1))

    def flatten(self) -> None:
        """Replaces the branch by its ops, if running both sides does no harm."""
        if not all(scope.is_speculatable for scope in self._sides.values()):
            return
        for scope in self._sides.values():
            for op in list(scope.block.operations)[:-1]:
                op.move_before(self._op)
            scope.is_inlined = True
        self._op.erase()
        self._trace.inner.is_speculatable = self._was_speculatable

    def merged(self, values: Sequence[tuple[str, Operand | None, Operand | None]]) -> list[Scalar]:
        """For each name, the value of the side that ran. None is a value that nothing will use."""
        results: dict[int, Scalar] = {}
        for number, (name, *pair) in enumerate(values):
            if not all(is_at_hand(value) for value in pair):
                ends = [(self.side(n), value) for n, value in enumerate(pair) if value is not None]
                results[number] = carried_out(name, None, ends)
        for number, (_, yes, no) in enumerate(values):
            if number not in results:
                either = no if yes is None else yes
                results[number] = select(self.condition, either, either if no is None else no)
        return [results[number] for number in range(len(values))]


def is_at_hand(value: object) -> bool:
    """Whether the block being built can use a value."""
    return not isinstance(value, Scalar) or value.is_visible


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """Builds a body that takes effect only where the condition holds."""
    if truth(plain(condition)) is True:
        yield
    else:
        with Branch(condition).then():
            yield


class If(Region):
    """Holds a `T.Then` and perhaps a `T.Else`. Unlike `if`, it works in plain Python code too."""

    def __init__(self, condition: Any) -> None:
        self.test = truth(plain(condition))

    def opened(self) -> AbstractContextManager[None]:
        return current().under(self)


class Then(Region):
    def __init__(self) -> None:
        if (branch := current().innermost(If)) is None:
            raise refusal(f"`T.{type(self).__name__}` belongs under `with T.If(...)`")
        self.test = branch.test

    def opened(self) -> AbstractContextManager[None]:
        return when(self.test)


class Else(Then):
    def __init__(self) -> None:
        super().__init__()
        self.test = logical_not(self.test)


def choose(condition: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """`yes() if condition else no()`, where the side not taken has no effect."""
    test = truth(plain(condition))
    if isinstance(test, bool):
        return yes() if test else no()
    if not in_kernel():
        return select(test, yes(), no())
    branch = Branch(test)
    with branch.then():
        first = plain(yes())
    with branch.otherwise():
        second = plain(no())
    branch.flatten()
    if is_same(first, second):
        return first
    pairs = [(first, second)]
    if is_tuple := isinstance(first, tuple) and isinstance(second, tuple):
        pairs = list(zip(first, second, strict=True))
    if not all(is_number(a) and is_number(b) for a, b in pairs):
        raise not_a_choice(test, "a run-time condition can choose only between numbers")
    results = branch.merged([("choice", a, b) for a, b in pairs])
    return tuple(results) if is_tuple else results[0]


def not_a_choice(test: Scalar, message: str) -> Exception:
    advice = "give the buffer one more dimension and index that, or write both branches out"
    return NotConstant(describe_error(message, help=advice), test.sources)


def if_then_else(cond: Any, t: Any, f: Any) -> Any:
    """`t if cond else f`. In a kernel's source only one side is evaluated."""
    return select(cond, t, f)
