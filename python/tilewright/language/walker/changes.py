"""Plain Python code runs once, while compiling, however often the kernel would reach it.

So what it changes under run-time control is taken back, and the loop is unrolled or refused.
"""

from __future__ import annotations

import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ..captures.caches import cached_results
from ..captures.libraries import is_ours
from ..captures.reach import Reach
from ..captures.reads import is_fixed, is_own_object
from ..captures.states import Items, State, states_of
from ..layouts import Layout
from ..places import refusal
from ..regions import is_same
from ..scalars import Scalar
from ..trace import active
from .frames import Walk, conditional_scope, frozen_change

_ROWS = (tuple, list)
_INSPECTORS = (len, isinstance, print, type, range)
_PURE = (min, max, abs, int, float, bool, divmod, pow, round, sum)
_MUTATORS = frozenset(
    name for kind in (list, dict, set) for name in vars(kind) if not name.startswith("_")
) - {*vars(tuple), *vars(frozenset), *vars(types.MappingProxyType)}


def run_plain(walk: Walk, action: Callable[[], Any], *operands: Any) -> Any:
    """Does `action`, which may call the `operands`, iterate over them or change them."""
    if all(map(_is_stateless, operands)):
        return action()
    reach = _reach(operands)
    for stream in reach.streams:
        walk.will_draw(stream)
    if reach.probes or reach.reflects:
        for value in reach.values():
            walk.will_probe(value)
    states, epoch = states_of(reach), _epoch()
    result = action()
    changed = [state for state in states if state.has_changed()]
    if reach.caches:
        _settle_caches(walk, reach, changed)
    _settle(walk, changed, lambda: _epoch() == epoch and _repeats(action, result, reach))
    made = (result, *(state.now() for state in changed))
    # What a table remembers outlives the iteration that made it.
    if not (_is_stateless(made) or reach.caches) and all(map(walk.allows, changed)):
        # A copy shares even the attributes that no code names.
        older = reach.values() + ([] if changed else _reach(operands, known=()).values())
        for value in _reach(made, known=map(id, older)).values():
            walk.note_birth(value)
    return result


def is_plain(function: Any) -> bool:
    """Whether a function is neither the language's nor a macro, whose body is walked."""
    return not is_ours(getattr(function, "__func__", function)) or isinstance(function, Layout)


def call_plain(
    walk: Walk, function: Any, action: Callable[[], Any], arguments: tuple[Any, ...]
) -> Any:
    """Does `action`, which calls a plain function."""
    owner = getattr(function, "__self__", None)
    if type(owner) in (list, dict, set) and function.__name__ in _MUTATORS:
        walk.will_change(Items(owner))
        return run_plain(walk, action, *filter(runs_code, arguments))
    if any(function is inspector for inspector in _INSPECTORS):
        return action()
    if any(function is pure for pure in _PURE):
        return run_plain(walk, action, *arguments)
    return run_plain(walk, action, function, *arguments)


def runs_code(value: Any) -> bool:
    """Whether an operator or a subscript on a value may change something."""
    return is_own_object(value) or isinstance(value, Iterator | defaultdict)


@contextmanager
def entered(walk: Walk, manager: Any) -> Iterator[Any]:
    """`with manager`. Under run-time control, it changes back all but new entries of tables."""
    if is_ours(manager):
        with manager as value:
            yield value
        return
    states = states_of(_reach([manager]))
    with manager as value:
        yield value
    _settle(walk, [state for state in states if state.has_changed()], lambda: True)


def _settle(walk: Walk, changed: list[State], repeats: Callable[[], bool]) -> None:
    """Takes changes back if they cannot stand. A helper may fill a table of its own results."""
    for state in changed:
        if not state.can_restore:
            walk.changed_for_good(state)
    refused = [state for state in changed if not walk.allows(state)]
    if refused and not (all(state.has_only_grown() for state in refused) and repeats()):
        for state in changed:
            state.restore()
        raise frozen_change(refused[0].name)
    for state in changed:
        walk.lessons.changes.setdefault(state.key, state)


def _settle_caches(walk: Walk, reach: Reach, changed: list[State]) -> None:
    """A call may change the object that it has just put into a cache. The next walk sees that."""
    lessons = walk.lessons
    for state in changed:
        if id(state.owner) in lessons.cached and not walk.allows(state):
            raise refusal(
                f"{state.name} that a cache holds cannot change under run-time control",
                help="make the object before the kernel, and pass it to the helper",
            )
    older = set(map(id, reach.values()))
    new = [
        each for cache in reach.caches for each in cached_results(cache) if id(each) not in older
    ]
    if new and conditional_scope() is not None and not (walk.is_only or lessons.drawn):
        lessons.are_new |= not lessons.cached
        lessons.cached.update((id(each), each) for each in _reach(new, known=older).values())


def iterated(walk: Walk, items: Any) -> Iterable[Any]:
    """The items, each of which plain code may have to make."""
    if type(items) in (*_ROWS, dict, set, range, str) or is_ours(items):
        return items
    iterator, end = run_plain(walk, lambda: iter(items), items), object()
    if not _reach([iterator]).functions:
        return run_plain(walk, lambda: iterator, iterator)
    return _until(end, lambda: run_plain(walk, lambda: next(iterator, end), iterator))


def _until(end: object, draw: Callable[[], Any]) -> Iterator[Any]:
    while (item := draw()) is not end:
        yield item


def _is_stateless(value: Any) -> bool:
    """A quick answer for what nearly every call takes."""
    if type(value) is tuple:
        return all(map(_is_stateless, value))
    if type(value) is types.MethodType:
        return _is_stateless(value.__self__) and _is_stateless(value.__func__)
    return is_fixed(value) or (is_ours(value) and not isinstance(value, Layout))


def _reach(values: Iterable[Any], known: Iterable[int] | None = None) -> Reach:
    """With `known`, it takes in every attribute, and stops at the objects of those identities."""
    reach = Reach(is_guard=False, known=known)
    for value in values:
        reach.add(reach.reads.constant(value))
    reach.close()
    return reach


def _epoch() -> int:
    return 0 if (trace := active.get()) is None else trace.epoch


def _repeats(action: Callable[[], Any], result: Any, reach: Reach) -> bool:
    """Whether a helper gives the same result again, and changes nothing more."""
    if result is None or not reach.functions:
        return False
    states = states_of(reach)
    return _are_alike(action(), result) and not any(state.has_changed() for state in states)


def _are_alike(a: Any, b: Any) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return a.dtype is b.dtype and a.linear == b.linear
    if type(a) in _ROWS and type(a) is type(b):
        return len(a) == len(b) and all(map(_are_alike, a, b))
    return is_same(a, b)
