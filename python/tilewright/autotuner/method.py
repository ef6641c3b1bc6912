"""The options of a search."""

from __future__ import annotations

import dataclasses
import dis
import functools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from numbers import Number, Real
from types import NoneType
from typing import Any

from tilewright.cases import Judge, within
from tilewright.comparison import Tolerance
from tilewright.errors import CompileError
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.supply import TensorSupplyType

_TILELANG_ONLY = (
    "backend",
    "cache_input_tensors",
    "enable_grouped_compile",
    "group_compile_size",
    "use_pipeline",
)
"""They steer how TileLang spends its time, and change no outcome."""

_FUNCTIONS = ("supply_prog", "ref_prog", "manual_check_prog", "timer")
_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("warmup", "rep", "timeout", "early_stop_factor"), Real),
    **dict.fromkeys(("rtol", "atol", "max_mismatched_ratio"), (Real, NoneType)),
    **dict.fromkeys(_FUNCTIONS, (Callable, NoneType)),
    "executor": (Executor, NoneType),
    "do_not_specialize": (list, tuple, set, NoneType),
}


@dataclasses.dataclass(frozen=True)
class Method:
    """How to tune. `autotune` documents the fields."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[[list[Any]], Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    manual_check_prog: Judge | None = None
    skip_check: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0
    executor: Executor | None = None
    timer: Callable[[Kernel, Sequence[Any]], float] | None = None
    do_not_specialize: Collection[str] | None = None

    def amended(self, changes: Mapping[str, Any]) -> Method:
        known = [field.name for field in dataclasses.fields(self)]
        if unknown := [name for name in changes if name not in (*known, *_TILELANG_ONLY)]:
            raise CompileError(f"autotune has no option `{unknown[0]}`; it has {', '.join(known)}")
        for name, kind in _OPTION_TYPES.items():
            if not isinstance(changes.get(name, getattr(self, name)), kind):
                raise CompileError(f"autotune cannot take {changes[name]!r} for `{name}`")
        return dataclasses.replace(self, **{n: changes[n] for n in known if n in changes})

    @property
    def judge(self) -> Judge | None:
        """What judges a kernel's outputs, if anything does."""
        if self.skip_check or (self.ref_prog is None and self.manual_check_prog is None):
            return None
        tolerance = Tolerance(self.rtol, self.atol, self.max_mismatched_ratio)
        return self.manual_check_prog or within(tolerance)

    @property
    def key(self) -> object:
        """For the cache. It cannot say all that a function does, so a hit is checked again."""
        check = self.skip_check, self.rtol, self.atol, self.max_mismatched_ratio
        return [_identity(getattr(self, name)) for name in _FUNCTIONS], check


def _identity(value: Any, is_outermost: bool = True) -> object:
    """What is the same in every process: a function's code, and the constants bound to it."""
    if isinstance(value, Number | str | None):
        return value
    if isinstance(value, tuple):
        return [_identity(each, is_outermost) for each in value]
    if isinstance(value, functools.partial):
        return _identity((value.func, value.args, tuple(value.keywords.items())), is_outermost)
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, _identity(value.co_consts)
    if not isinstance(code := getattr(value, "__code__", None), types.CodeType):
        return getattr(value, "__name__", type(value).__qualname__)
    bound = list(value.__defaults__ or ())
    assigned = {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            bound += [] if name in assigned else [cell.cell_contents]
    return value.__qualname__, _identity(code), is_outermost and _identity(tuple(bound), False)
