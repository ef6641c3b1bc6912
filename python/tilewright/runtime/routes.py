"""Takes a call like an earlier one straight to that one's plan.

Nothing is validated here. Values that match those of an earlier call passed their checks then, and
any others go the long way, which says what is wrong with them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.language.keys import frozen
from tilewright.language.sizes import symbols_in
from tilewright.program import Program, ScalarParam, TensorParam
from tilewright.runtime.binding import passed_params
from tilewright.runtime.fast_paths import FastPath, make_fast_path
from tilewright.runtime.plan import Plan
from tilewright.runtime.summaries import FAILURES, summary
from tilewright.runtime.torch_state import needs_pytorch
from tilewright.tables import remember

Values = tuple[Any, ...]
Summarizer = Callable[[Any], Hashable]

_ROUTES_OF_A_KEY = 8


class Route(NamedTuple):
    """From the values of a call to a launch."""

    plan: Plan
    fast_path: FastPath


class Router:
    """The routes of one kernel or function.

    A call's `form` stands for all about it but its values, such as their number and their names.
    """

    def __init__(self, pins_scalars: bool = False) -> None:
        """With `pins_scalars`, a route serves only the scalars that it was learned with."""
        self._pins_scalars = pins_scalars
        self.last: tuple[Hashable, FastPath] = None, lambda values: NotImplemented
        self._summarizers: dict[Hashable, list[Summarizer]] = {}
        # Routes of one key differ in what only they test, such as which arguments are the same.
        self._routes: dict[Hashable, list[Route]] = {}

    def take(self, form: Hashable, values: Values) -> Any:
        """The call's result, or `NotImplemented` if none like it was made before."""
        last_form, fast_path = self.last
        if form == last_form and (result := fast_path(values)) is not NotImplemented:
            return result
        return self.search(form, values)

    def search(self, form: Hashable, values: Values) -> Any:
        """`take`, for a call that has tried the last route."""
        for route in self._candidates(form, values):
            if (result := route.fast_path(values)) is not NotImplemented:
                self.last = form, route.fast_path
                return result
        return NotImplemented

    def find(self, form: Hashable, values: Values) -> Route | None:
        """A route whose plan suits these values."""
        return next(iter(self._candidates(form, values)), None)

    def learn(
        self, form: Hashable, names: Sequence[str], values: Values, plan: Plan, arguments: Values
    ) -> None:
        """Notes a call that was just made, in which `plan` launched `arguments`."""
        program = plan.bound.program
        tensors = {p.name for p in passed_params(program) if isinstance(p, TensorParam)}
        if needs_pytorch(arguments) or not tensors - plan.bound.absent <= {*names}:
            return
        free = set() if self._pins_scalars else _free_scalars(program)
        kinds: list[Summarizer] = [
            summary if name in tensors else _of_nothing if name in free else _of_constant
            for name in names
        ]
        known = self._summarizers.get(form) or remember(self._summarizers, form, kinds)
        if known == kinds and (key := self._key(form, values)):
            pinned = {n: kind for n, kind in zip(names, kinds, strict=True) if kind is _of_constant}
            given = dict(zip(names, values, strict=True))
            route = Route(plan, make_fast_path(plan, given, pinned, arguments))
            others = self._routes.get(key, [])[: _ROUTES_OF_A_KEY - 1]
            remember(self._routes, key, [route, *others])
            self.last = form, route.fast_path

    def _candidates(self, form: Hashable, values: Values) -> Sequence[Route]:
        try:
            return self._routes.get(self._key(form, values), ())
        except TypeError:  # A symbolic size has no hash.
            return ()

    def _key(self, form: Hashable, values: Values) -> Hashable:
        try:
            summarizers = self._summarizers[form]
            pairs = zip(summarizers, values, strict=True)
            return form, *[summarize(value) for summarize, value in pairs]
        except (KeyError, *FAILURES):
            return None


def _of_nothing(value: Any) -> None:
    return None


def _of_constant(value: Any) -> Hashable:
    if hasattr(value, "__dlpack__"):
        raise TypeError("an array is no constant")
    return frozen(value)


def _free_scalars(program: Program) -> set[str]:
    """The scalar arguments that no shape, stride or grid depends on."""
    scalars = [param.name for param in program.params if isinstance(param, ScalarParam)]
    if not scalars:
        return set()
    tensors = [param for param in program.params if isinstance(param, TensorParam)]
    rows = [(*param.shape, *(param.strides or ())) for param in tensors]
    rows += [call.grid for call in program.calls]
    words = set(symbols_in([size for row in rows for size in row]))
    return {name for name in scalars if name.isidentifier() and name not in words}
