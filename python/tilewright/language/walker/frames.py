"""The names of a function that is being walked, and what one walk leaves to the next."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..captures.states import State
from ..dtypes import DType
from ..places import Cursor, describe_error, refusal
from ..scalars import NotConstant
from ..trace import Scope, active, in_kernel

MAX_STEPS = 250_000
MAX_ENTRIES = 2**20

# Jumps are variables, so that branches and loops merge them like any other.
SKIP, BREAK, RETURN, RESULT = "%skip", "%break", "%return", "%result"
JUMPS = (SKIP, BREAK, RETURN)


@dataclass
class Lessons:
    """What earlier walks of a function found out.

    A walk assumes that no loop carries a variable, breaks or needs unrolling, which keeps Python's
    constants constant. Where that proves wrong it says so here, and the function is walked again.
    """

    carried: dict[Hashable, dict[str, DType]] = field(default_factory=dict)
    breaking: set[Hashable] = field(default_factory=set)
    unrolled: set[object] = field(default_factory=set)
    are_new: bool = False
    changes: dict[Hashable, State] = field(default_factory=dict)
    """The Python objects that the last walk changed, as they were before."""
    drawn: list[str] = field(default_factory=list)
    """Errors for what it did outside the function that cannot be undone, as to an iterator."""
    cached: dict[int, object] = field(default_factory=dict)
    """The objects that the walks put into caches. How they began was not seen."""


class Restart(Exception):
    """Ends a walk that has learnt enough to be repeated."""


@dataclass
class Walk:
    lessons: Lessons
    is_only: bool = False
    """It cannot be repeated, because a `Builder` is driven from outside."""
    declare: Callable[[str, Any, Any], Any] | None = None
    """Gives a parameter's new value, from its name, its value and an annotation statement."""
    before_kernel: Callable[[], None] = lambda: None
    awaits_sizes: Callable[[], bool] = lambda: False
    """Whether a `T.const` is yet to get its value, so that the walk will be repeated."""
    loop: Hashable = ()
    """Identifies the innermost run-time loop, in the same way in every walk."""
    visits: Counter[Hashable] = field(default_factory=Counter)
    steps: int = 0
    calls: int = 0
    _births: dict[int, tuple[object, Scope | None]] = field(default_factory=dict)
    _probed: dict[int, object] = field(default_factory=dict)
    _grown: dict[int, tuple[object, Exception]] = field(default_factory=dict)

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise refusal(f"the function takes more than {MAX_STEPS} steps at compile time")

    def made(self, container: Any) -> Any:
        """Notes where a Python container was made."""
        if isinstance(container, list | dict | set):
            self.note_birth(container)
        # Branches and loops visit every entry of nested tuples, however many share one object.
        tuples, count = [container] if isinstance(container, tuple) else [], 0
        for each in tuples:
            check_entries(count := count + len(each))
            tuples += [item for item in each if isinstance(item, tuple)]
        return container

    def note_birth(self, value: object) -> None:
        self._births.setdefault(id(value), (value, conditional_scope()))

    def is_local(self, value: object) -> bool:
        """Whether an object was made under the same run-time control that the walk is under."""
        return self._births.get(id(value), (None, None))[1] is conditional_scope()

    def will_change(self, state: State) -> None:
        if not self.allows(state):
            raise frozen_change(state.name)
        if id(state.owner) not in self._births and state.key not in self.lessons.changes:
            self.lessons.changes[state.key] = state.saved()

    def allows(self, state: State) -> bool:
        """Python objects change once, while compiling, whatever the kernel goes on to do.

        A new attribute is only a name for a value, unless some code asks whether it is there.
        """
        if conditional_scope() is None or self.is_local(state.owner):
            return True
        if not state.is_new_attribute() or id(state.owner) in self._probed:
            return False
        self._grown[id(state.owner)] = state.owner, frozen_change(state.name)
        return True

    def will_probe(self, owner: object) -> None:
        """Notes that code may ask which attributes an object has."""
        if id(owner) in self._grown:
            raise self._grown[id(owner)][1]
        self._probed[id(owner)] = owner

    def changed_for_good(self, state: State) -> None:
        """Notes a change that cannot be taken back, to unroll a loop or to walk again."""
        advice = "keep the numbers in a list or a NumPy array"
        if not self.allows(state):
            raise refusal(f"{state.name} cannot change under run-time control", help=advice)
        if id(state.owner) not in self._births:
            message = f"this changes {state.name}, but the compiler must run the function again"
            self.lessons.drawn.append(describe_error(message, help=advice))

    def will_draw(self, stream: object) -> None:
        """Notes that code may advance an iterator, or a source of random numbers."""
        name = f"a Python {type(stream).__name__}"
        if conditional_scope() is not None and not self.is_local(stream):
            raise frozen_change(name)
        if id(stream) not in self._births and isinstance(stream, Iterator) and in_kernel():
            self.lessons.drawn.append(
                describe_error(
                    f"this draws from {name} that was made outside the function, "
                    "which the compiler must run more than once",
                    help="make the iterator inside the function, or index a list",
                )
            )


def frozen_change(what: str) -> Exception:
    """An error that unrolls the loops around the change, if they can be."""
    scope = conditional_scope()
    assert scope is not None
    advice = "keep run-time values in `T.alloc_local` or `T.alloc_var`, and change them in a macro"
    message = f"{what} cannot change under run-time control"
    return NotConstant(describe_error(message, help=advice), scope.guards)


def check_entries(count: int) -> None:
    if count > MAX_ENTRIES:
        raise refusal(f"this Python sequence has more than {MAX_ENTRIES} entries")


def conditional_scope() -> Scope | None:
    """The innermost open block that may run other than once."""
    trace = active.get()
    scope = None if trace is None else trace.scope
    while scope is not None and scope.op.name in ("tile.kernel", "tile.role"):
        scope = scope.parent
    return scope


walking: ContextVar[Walk | None] = ContextVar("walk", default=None)


@dataclass(frozen=True)
class Unusable:
    """The value of a name that is an error to read."""

    reason: str
    help: str = ""
    sources: frozenset[object] = frozenset()

    def error(self) -> Exception:
        return NotConstant(describe_error(self.reason, help=self.help), self.sources)


@dataclass(eq=False)
class Slot:
    """One binding of a name."""

    value: Any
    origins: tuple[Slot, ...] = ()
    """The earlier bindings whose value it may still have."""
    was_read: bool = False

    def mark_read(self) -> None:
        pending = [self]
        while pending:
            if not (slot := pending.pop()).was_read:
                slot.was_read = True
                pending += slot.origins


class Frame:
    def __init__(self, walk: Walk, cursor: Cursor, outer: Frame | Mapping[str, Any]) -> None:
        self.walk, self.cursor, self.outer = walk, cursor, outer
        self.function = cursor.node
        self.slots: dict[str, Slot] = {}
        self.loops: list[ast.stmt] = []
        self.is_entry = False
        self.set_jumps(False, *JUMPS)

    def set_jumps(self, value: Any, *names: str) -> None:
        self.slots.update((name, Slot(value)) for name in names)

    def jump(self, name: str) -> Any:
        """False, True, or a run-time condition."""
        return self.slots[name].value

    def lookup(self, name: str) -> Any:
        if (slot := self.slots.get(name)) is not None:
            if isinstance(slot.value, Unusable):
                raise slot.value.error()
            slot.mark_read()
            return slot.value
        if isinstance(self.outer, Frame):
            return self.outer.lookup(name)
        if name not in self.outer:
            raise refusal(f"`{name}` is not defined")
        return self.outer[name]

    def snapshot(self, names: list[str]) -> dict[str, Slot | None]:
        return {name: self.slots.get(name) for name in names}

    def restore(self, snapshot: Mapping[str, Slot | None]) -> None:
        for name, slot in snapshot.items():
            if slot is None:
                self.slots.pop(name, None)
            else:
                self.slots[name] = slot
