"""Frozen dataclasses that are quick to define.

`dataclass(frozen=True)` compiles six methods for each class, which would be a third of the time
that importing the passes takes. Here only `__init__` is compiled, and mypy refuses an assignment.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**settings):
        return lambda decorator: decorator


T = TypeVar("T")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def entity(kind: type[T]) -> type[T]:
    """Each instance equals only itself."""
    _provide(kind, __repr__=_show)
    return dataclass(kind, eq=False, repr=False)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(kind: type[T]) -> type[T]:
    """Instances are compared and hashed by their fields."""
    made: Any = entity(kind)
    key = _getter([each.name for each in fields(made) if each.compare])

    def equals(self: T, other: object) -> bool:
        return key(self) == key(other) if type(other) is type(self) else NotImplemented

    _provide(made, __eq__=equals, __hash__=lambda self: hash(key(self)))
    return made


def _provide(kind: type, **methods: Callable[..., Any]) -> None:
    for name, method in methods.items():
        if vars(kind).get(name) is None:
            setattr(kind, name, method)


def _getter(names: Sequence[str]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return attrgetter(*names)
    return lambda self: tuple(getattr(self, name) for name in names)


def _show(self: Any) -> str:
    shown = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"
