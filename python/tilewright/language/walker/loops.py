"""`for` and `while`: at run time where they can be, and unrolled where Python needs that."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from ..arithmetic import logical_not, truth
from ..dtypes import DType, boolean
from ..loops import Loop, Serial, While
from ..parallel import Parallel
from ..places import refusal
from ..regions import Carrier, carried_out, carried_type, choose, is_at_hand, is_number, is_same
from ..scalars import NotConstant, Scalar, scalar
from ..trace import current, in_kernel
from .branches import are_numbers, changeable, leaves, rebuilt, run_block, unless
from .changes import iterated
from .expressions import assign, evaluate, rule
from .frames import BREAK, JUMPS, RESULT, RETURN, SKIP, Frame, Slot, Unusable
from .source import own_nodes

MAX_UNROLLED_TRIPS = 4096

Body = Callable[[], None]


@rule(ast.For)
def _for(node: ast.For, frame: Frame) -> None:
    _refuse_else(node)
    frame.cursor.node = node.iter
    loop = evaluate(node.iter, frame)
    if isinstance(loop, range) and in_kernel():
        loop = Serial(loop.start, loop.stop, loop.step)
    run_loop(loop, node, node.target, lambda: run_block(node.body, frame), frame)


def _refuse_else(node: ast.For | ast.While) -> None:
    if node.orelse:
        raise refusal("a loop's `else` is not supported in a kernel's source", help="use a flag")


def run_loop(loop: Any, node: ast.stmt, target: ast.expr | None, body: Body, frame: Frame) -> None:
    def iteration(item: Any) -> None:
        if target is not None:
            assign(target, item, frame, rebind=True)
        body()

    can_unroll = _trips(loop) <= MAX_UNROLLED_TRIPS
    stays = isinstance(loop, Loop) and not (can_unroll and _is_unrolled(node, frame))
    if not stays or not _RunTimeLoop(loop, node, frame).attempt(iteration, can_unroll):
        _unroll(iterated(frame.walk, loop), node, iteration, frame)


def _is_unrolled(node: ast.stmt, frame: Frame) -> bool:
    return not in_kernel() or node in frame.walk.lessons.unrolled


def _trips(loop: object) -> float:
    if not isinstance(loop, Serial) or not loop.is_static:
        return float("inf")
    return max(-((int(loop.start) - int(loop.stop)) // int(loop.step)), 0)


def _unroll(
    items: Iterable[Any], node: ast.stmt, iteration: Callable[[Any], None], frame: Frame
) -> None:
    names = changeable([node])
    frame.loops.append(node)
    for item in items:
        frame.walk.step()
        unless(BREAK, frame, names, lambda item=item: iteration(item))  # type: ignore[misc]
        if frame.jump(BREAK) is True:
            break
    frame.loops.pop()
    frame.set_jumps(frame.jump(RETURN), SKIP, BREAK)


@rule(ast.While)
def _while(node: ast.While, frame: Frame) -> None:
    _refuse_else(node)
    frame.cursor.node = node.test

    def known_trips() -> Iterable[None]:
        while frame.jump(BREAK) is False:
            if isinstance(test := truth(evaluate(node.test, frame)), Scalar):
                test.known("the condition of a loop that changes Python values")
            if not test:
                return
            yield None
        scalar(frame.jump(BREAK)).known("the `break` of a loop that changes Python values")

    if _is_unrolled(node, frame):
        _unroll(known_trips(), node, lambda _: run_block(node.body, frame), frame)
    else:
        loop = _RunTimeLoop(While(lambda: loop.holds(node.test)), node, frame)
        loop.run(lambda _: run_block(node.body, frame))


class _RunTimeLoop:
    """Builds one loop, with hidden variables for the names that it carries."""

    def __init__(self, loop: Loop, node: ast.stmt, frame: Frame) -> None:
        walk = frame.walk
        self._loop, self._node, self._frame, self._lessons = loop, node, frame, walk.lessons
        place = (walk.loop, node, frame.cursor.calls)
        walk.visits[place] += 1
        self._key: Hashable = (place, walk.visits[place])
        self._names = [name for name in changeable([node]) if name not in JUMPS]
        self._before = frame.snapshot(self._names)
        self._entry = {n: Slot(s.value, (s,)) for n, s in self._before.items() if s is not None}
        self._carriers: dict[str, Carrier] = {}
        self._broken: Carrier | None = None
        loop.marks = frozenset([node])

    def run(self, iteration: Callable[[Any], None]) -> None:
        frame, walk = self._frame, self._frame.walk
        self._prepare()
        outer, walk.loop = walk.loop, self._key
        depth = len(frame.loops)
        frame.loops.append(self._node)
        try:
            with self._opened() as variables:
                self._enter()
                iteration(variables)
                self._end_iteration()
        finally:
            walk.loop, frame.loops[depth:] = outer, []
        self._leave()

    def attempt(self, iteration: Callable[[Any], None], can_unroll: bool) -> bool:
        """Runs it, or takes it back and gives False if Python needs what it computes."""
        frame, place, undo = self._frame, self._frame.cursor.node, current().checkpoint()
        try:
            self.run(iteration)
        except NotConstant as error:
            if not can_unroll or self._node not in error.sources:
                raise
            undo(self._loop.scope.op)
            frame.restore(self._before)
            frame.set_jumps(False, *JUMPS)
            frame.cursor.node = place
            self._lessons.unrolled.add(self._node)
            return False
        return True

    def holds(self, test: ast.expr) -> Any:
        """The condition of a `while`."""
        self._enter()
        return choose(self._goes_on(), lambda: truth(evaluate(test, self._frame)), lambda: False)

    def _goes_on(self) -> Any:
        return self._broken is None or logical_not(self._broken.load())

    def _prepare(self) -> None:
        types: dict[str, DType] = self._lessons.carried.get(self._key, {})
        breaks = self._key in self._lessons.breaking
        if self._frame.walk.is_only and not isinstance(self._loop, Parallel):
            types = {n: scalar(s.value).dtype for n, s in self._entry.items() if is_number(s.value)}
            breaks = any(isinstance(n, ast.Break | ast.Return) for n in own_nodes([self._node]))
        for name, dtype in types.items():
            if name in self._entry and is_number(self._entry[name].value):
                self._carriers[name] = Carrier(name, dtype, self._loop.marks)
                self._carriers[name].store(self._entry[name].value)
        if breaks:
            self._broken = Carrier("break", boolean)
            self._broken.store(False)

    def _opened(self) -> AbstractContextManager[Any]:
        if isinstance(self._loop, Serial) and self._broken is not None:
            return self._loop.opened_while(self._goes_on)
        return self._loop.opened()

    def _enter(self) -> None:
        for name, carrier in self._carriers.items():
            self._entry[name].value = carrier.load()
        self._frame.restore(self._entry)

    def _end_iteration(self) -> None:
        frame = self._frame
        if frame.jump(BREAK) is not False:
            if isinstance(self._loop, Parallel):
                raise refusal(
                    "the iterations of `T.Parallel` are independent, so none can end the loop",
                    help="use `continue`, or a serial loop",
                )
            if self._broken is None:
                self._lessons.breaking.add(self._key)
                self._lessons.are_new = True
            else:
                self._broken.store(frame.jump(BREAK))
        for name, entry in self._entry.items():
            end = frame.slots.get(name) or Slot(Unusable(f"`{name}` was deleted"))
            if end is not entry and not is_same(end.value, entry.value):
                self._carry(name, entry, end)

    def _carry(self, name: str, entry: Slot, end: Slot) -> None:
        """Passes a changed name on to the next iteration, if that can see it."""
        is_serial = not isinstance(self._loop, Parallel)
        if is_serial and is_number(entry.value) and is_number(end.value):
            end.mark_read()
            carrier = self._carriers.get(name)
            dtype = carried_type(entry.value, end.value)
            if carrier is not None and carrier.dtype is dtype:
                carrier.store(end.value)
            elif carrier is not None or entry.was_read:
                self._lessons.carried.setdefault(self._key, {})[name] = dtype
                self._lessons.are_new = True
        elif entry.was_read and is_serial:
            reason = f"`{name}` changes from one iteration to the next, which only numbers can do"
            raise Unusable(
                reason, "index a buffer with the loop's variable", self._loop.marks
            ).error()
        elif entry.was_read:
            raise refusal(
                f"each iteration of this `T.Parallel` reads the `{name}` that another assigned",
                help="use a reduction, or a new name inside the loop",
            )

    def _leave(self) -> None:
        frame, marks = self._frame, self._loop.marks
        always_runs = 0 < _trips(self._loop) < float("inf")
        for name, old in self._before.items():
            new = frame.slots.get(name)
            if name in self._carriers and new is not None and is_number(new.value):
                frame.slots[name] = Slot(self._carriers[name].load(), (self._entry[name],))
            elif new is None or (old is not None and is_same(old.value, new.value)):
                continue
            elif not are_numbers(new.value):
                if old is not None and not always_runs and not isinstance(new.value, Unusable):
                    reason = f"`{name}` depends on whether a loop runs, which only numbers can do"
                    frame.slots[name] = Slot(
                        Unusable(reason, "use another name in the loop", marks)
                    )
            elif isinstance(self._loop, Parallel):
                reason = f"`{name}` belongs to one iteration of a `T.Parallel` that has ended"
                frame.slots[name] = Slot(Unusable(reason, "store it in a fragment"))
            elif always_runs or name == RESULT:
                frame.slots[name] = Slot(self._last(name, None, new.value))
            elif old is not None and are_numbers(old.value, new.value):
                frame.slots[name] = Slot(self._last(name, old.value, new.value), (old,))
            else:
                reason = f"`{name}` is assigned only in a loop that may not run"
                frame.slots[name] = Slot(Unusable(reason, "give it a value before the loop", marks))
        returned = frame.jump(RETURN)
        frame.set_jumps(returned is not False and self._last(RETURN, False, returned), *JUMPS)

    def _last(self, name: str, first: Any, value: Any) -> Any:
        """What the last iteration left, or `first` if there was none."""
        firsts = [None] * len(leaves(value)) if first is None else leaves(first)
        parts = [
            last
            if before is None and is_at_hand(last)
            else carried_out(name.lstrip("%"), before, [(self._loop.scope, last)])
            for before, last in zip(firsts, leaves(value), strict=True)
        ]
        return rebuilt(value, parts)
