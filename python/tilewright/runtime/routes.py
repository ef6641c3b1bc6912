"""Takes a call like an earlier one straight to that one's plan.

Nothing is validated here. Values that match those of an earlier call passed their checks then, and
any others go the long way, which says what is wrong with them.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from tilewright.language.keys import frozen
from tilewright.program import Program, ScalarParam, TensorParam
from tilewright.runtime.binding import passed_params, scalar_bytes, symbols_in
from tilewright.runtime.plan import Plan, as_result, remember
from tilewright.runtime.summaries import FAILURES, summary
from tilewright.runtime.torch_state import needs_pytorch

Values = tuple[Any, ...]
Summarizer = Callable[[Any], Hashable]
Follower = Callable[[Values], Any]
"""Gives a call's result, or `NotImplemented` for values unlike those that it was made for."""

_ROUTES_OF_A_KEY = 8

_FOLLOW = """
def make({constants}):
    def follow(values):
        try:
            {values}, = values
            if not ({conditions}):
                return NotImplemented
            {allocations}
            words = {words},
        except FAILURES:
            return NotImplemented
        {notice}
        {launch}(words)
        return {result}
    return follow
"""
"""Written out for each signature, since loops over the arguments would cost more than the tests."""


class Route(NamedTuple):
    """From the values of a call to a launch."""

    plan: Plan
    follow: Follower


class Router:
    """The routes of one kernel or function.

    A call's `form` stands for all about it but its values, such as their number and their names.
    """

    def __init__(self, pins_scalars: bool = False) -> None:
        """With `pins_scalars`, a route serves only the scalars that it was learned with."""
        self._pins_scalars = pins_scalars
        self.last: tuple[Hashable, Follower] = None, lambda values: NotImplemented
        self._summarizers: dict[Hashable, list[Summarizer]] = {}
        # Routes of one key differ in what only they test, such as which arguments are the same.
        self._routes: dict[Hashable, list[Route]] = {}

    def take(self, form: Hashable, values: Values) -> Any:
        """The call's result, or `NotImplemented` if none like it was made before."""
        last_form, follow = self.last
        if form == last_form and (result := follow(values)) is not NotImplemented:
            return result
        return self.search(form, values)

    def search(self, form: Hashable, values: Values) -> Any:
        """`take`, for a call that has tried the last route."""
        for route in self._candidates(form, values):
            if (result := route.follow(values)) is not NotImplemented:
                self.last = form, route.follow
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
            route = Route(plan, _follower(plan, names, kinds, values, arguments))
            others = self._routes.get(key, [])[: _ROUTES_OF_A_KEY - 1]
            remember(self._routes, key, [route, *others])
            self.last = form, route.follow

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


def _follower(
    plan: Plan, names: Sequence[str], kinds: Sequence[Summarizer], values: Values, arguments: Values
) -> Follower:
    """`names` and `kinds` are those of `values`. `arguments` are what the kernel was given."""
    bound, framework = plan.bound, plan.bound.framework
    constants: dict[str, Any] = {}

    def held(constant: object) -> str:
        constants[name := f"c{len(constants)}"] = constant
        return name

    variables = {name: f"v{index}" for index, name in enumerate(names)}
    conditions, arrays, firsts = [], {}, dict[int, str]()
    for (name, variable), kind, value in zip(variables.items(), kinds, values, strict=True):
        if kind is _of_constant:
            conditions.append(f"{held(kind)}({variable}) == {held(kind(value))}")
        elif name in bound.absent:
            conditions.append(f"{variable} is None")
        elif kind is summary and firsts.setdefault(id(value), variable) != variable:
            conditions.append(f"{variable} is {firsts[id(value)]}")
        elif kind is summary:
            arrays[variable] = value
    conditions += framework.conditions(arrays, held)
    written = [variable for name, variable in variables.items() if name in plan.written]
    record = written and framework.write_recorder()

    words, allocations = [], list[str]()
    for param, argument in zip(passed_params(bound.program), arguments, strict=True):
        variable = variables.get(param.name) or held(argument)
        if isinstance(param, ScalarParam):
            words.append(f"{held(_packer(param))}({variable})")
        else:
            words.append("0" if argument is None else framework.address_source(variable))
    results = {**dict.fromkeys(bound.absent, "None"), **variables}
    for name, allocator in bound.allocators.items():
        results[name] = f"m{len(allocations)}"
        allocations.append(f"{results[name]} = {held(allocator)}()")
        words.append(framework.address_source(results[name]))
    returned = as_result([results[name] for name in bound.program.returns])
    source = _FOLLOW.format(
        values=", ".join(variables.values()),
        conditions=" and ".join(conditions),
        allocations="; ".join(allocations),
        words=", ".join(words),
        notice=f"{held(record)}(({', '.join(written)},))" if record else "",
        launch=held(plan.launch),
        result=f"[{', '.join(returned)}]" if isinstance(returned, list) else returned,
        constants=", ".join(constants),
    )
    return _maker(source)(*constants.values())


@functools.cache
def _maker(source: str) -> Callable[..., Follower]:
    scope: dict[str, Any] = {"FAILURES": FAILURES}
    exec(compile(source, "<route>", "exec"), scope)
    return scope["make"]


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
    words = set(symbols_in([size for row in rows for size in row]))
    scalars = (param.name for param in program.params if isinstance(param, ScalarParam))
    return {name for name in scalars if name.isidentifier() and name not in words}


def _packer(param: ScalarParam) -> Callable[[Any], bytes]:
    """`scalar_bytes`, with a quick way for Python's own numbers."""
    is_native = param.dtype.isbuiltin == 1
    plain = {"i": int, "u": int, "f": float}.get(param.dtype.kind) if is_native else None
    pack = struct.Struct(param.dtype.char if plain else "").pack
    return lambda value: pack(value) if type(value) is plain else scalar_bytes(param, value)
