"""Takes a call like an earlier one straight to that one's plan.

Nothing is validated here. Values that match those of an earlier call passed their checks then, and
any others go the long way, which says what is wrong with them.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilewright.language.keys import frozen
from tilewright.program import Program, ScalarParam, TensorParam
from tilewright.runtime.binding import passed_params, scalar_bytes
from tilewright.runtime.plan import Plan, remember
from tilewright.runtime.summaries import FAILURES, OF_ARRAYS, of_new_array

Values = tuple[Any, ...]
Summarizer = Callable[[Any], Hashable]


class Route:
    """From the values of a call to a launch: the arrays, the scalars, and what must not change."""

    def __init__(
        self, plan: Plan, names: Sequence[str], values: Values, arguments: Sequence[Any]
    ) -> None:
        """`names` are those of `values`. `arguments` are what the kernel was given."""
        program, framework = plan.bound.program, plan.bound.framework
        params = passed_params(program)
        tensors = {param.name for param in params if isinstance(param, TensorParam)}
        free = _free_scalars(program)
        self.summarizers: list[Summarizer] = [
            _of_array if name in tensors else _of_nothing if name in free else _of_constant
            for name in names
        ]
        self.plan = plan
        self._address = framework.address_reader()
        self._words: list[Callable[[Any], Any]] = [
            _packer(param) if isinstance(param, ScalarParam) else self._address for param in params
        ]
        self._arrays = [index for index, name in enumerate(names) if name in tensors]
        self._same_arrays = framework.matcher([values[index] for index in self._arrays])
        self._fixed = [
            (index, _of_constant(value))
            for index, value in enumerate(values)
            if self.summarizers[index] is _of_constant
        ]
        # A scalar that the call leaves at its default stands after the call's own values.
        omitted = {p.name: a for p, a in zip(params, arguments, strict=True) if p.name not in names}
        self._defaults = tuple(omitted.values())
        self._places = [[*names, *omitted].index(param.name) for param in params]
        self._only_arrays = self._arrays == self._places == list(range(len(names)))

    def follow(self, values: Values, is_known_to_match: bool = False) -> Any:
        """The call's result, or `NotImplemented` if the values are not like those it was for."""
        try:
            if self._only_arrays:
                if not (is_known_to_match or self._same_arrays(*values)):
                    return NotImplemented
                words = tuple(map(self._address, values))
            else:
                if not (is_known_to_match or self._matches(values)):
                    return NotImplemented
                values = tuple(map((values + self._defaults).__getitem__, self._places))
                words = tuple([word(arg) for word, arg in zip(self._words, values, strict=True)])
        except FAILURES:
            return NotImplemented
        return self.plan.call(values, words)

    def _matches(self, values: Values) -> bool:
        for index, expected in self._fixed:
            if _of_constant(values[index]) != expected:
                return False
        return self._same_arrays(*map(values.__getitem__, self._arrays))


class Router:
    """The routes of one kernel or function. The last one used is tried first.

    A call's `form` stands for all about it but its values, such as their number and their names.
    """

    def __init__(self) -> None:
        self._last: tuple[Hashable, Route | None] = (None, None)
        self._summarizers: dict[Hashable, list[Summarizer]] = {}
        self._routes: dict[Hashable, Route] = {}

    def take(self, form: Hashable, values: Values) -> Any:
        """The call's result, or `NotImplemented` if none like it was made before."""
        last_form, route = self._last
        if route and form == last_form and (result := route.follow(values)) is not NotImplemented:
            return result
        if (route := self.find(form, values)) is None:
            return NotImplemented
        self._last = form, route
        return route.follow(values, is_known_to_match=True)

    def find(self, form: Hashable, values: Values) -> Route | None:
        return self._routes.get(self._key(form, values))

    def learn(
        self, form: Hashable, names: Sequence[str], values: Values, plan: Plan, arguments: Values
    ) -> None:
        """Notes a call that was just made, in which `plan` launched `arguments`."""
        params = passed_params(plan.bound.program)
        if any(isinstance(param, TensorParam) and param.name not in names for param in params):
            return
        try:
            route = Route(plan, names, values, arguments)
        except FAILURES:
            return
        known = self._summarizers.get(form) or remember(self._summarizers, form, route.summarizers)
        if known == route.summarizers and (key := self._key(form, values)):
            self._last = form, remember(self._routes, key, route)

    def _key(self, form: Hashable, values: Values) -> Hashable:
        try:
            summarizers = self._summarizers[form]
            pairs = zip(summarizers, values, strict=True)
            return form, *[summarize(value) for summarize, value in pairs]
        except (KeyError, *FAILURES):
            return None


def _of_array(array: Any) -> Hashable:
    return OF_ARRAYS.get(type(array), of_new_array)(array)[1]


def _of_nothing(value: Any) -> None:
    return None


def _of_constant(value: Any) -> Hashable:
    if hasattr(value, "__dlpack__"):
        raise TypeError("an array is no constant")
    return frozen(value)


def _free_scalars(program: Program) -> set[str]:
    """The scalar arguments that no shape, stride or grid depends on."""
    tensors = [param for param in program.params if isinstance(param, TensorParam)]
    rows = [(*param.shape, *(param.strides or ())) for param in tensors]
    rows += [call.grid for call in program.calls]
    words = set(re.findall(r"\w+", " ".join(str(size) for row in rows for size in row)))
    scalars = (param.name for param in program.params if isinstance(param, ScalarParam))
    return {name for name in scalars if name.isidentifier() and name not in words}


def _packer(param: ScalarParam) -> Callable[[Any], bytes]:
    """`scalar_bytes`, with a quick way for Python's own numbers."""
    is_native = param.dtype.isbuiltin == 1
    plain = {"i": int, "u": int, "f": float}.get(param.dtype.kind) if is_native else None
    pack = struct.Struct(param.dtype.char if plain else "").pack
    return lambda value: pack(value) if type(value) is plain else scalar_bytes(param, value)
