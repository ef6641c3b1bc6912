"""Writes the function that takes a repeated call from its values to its launch.

Its source is made for each signature, since loops over the arguments would cost more than the
tests in them.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tilewright.program import ScalarParam
from tilewright.runtime import driver
from tilewright.runtime.binding import passed_params, scalar_bytes
from tilewright.runtime.plan import Plan, as_result
from tilewright.runtime.summaries import FAILURES

FastPath = Callable[[tuple[Any, ...]], Any]
"""Gives a call's result, or `NotImplemented` for values unlike those that it was made for."""

# The size of each array's memory is part of `words`, so `bounds` need only be tested for new ones.
# Its last branch is `Plan.launch` for the usual case, without the cost of a call.
_TEMPLATE = """
def make({constants}):
    def fast_path(values):
        try:
            {values}, = values
            if not ({conditions}):
                return NotImplemented
            {allocations}
            words = {words}, {current_stream}({ordinal})
            steps = {lookup}(words)
            if steps is None and not ({bounds}):
                return NotImplemented
        except FAILURES:
            return NotImplemented
        {record_writes}
        if steps is None or {current_context}() != {context}:
            {plan}.launch(words)
        else:
            for start, _ in steps:
                if status := start()[0]:
                    raise {plan}.failure(status)
        return {result}
    return fast_path
"""


def make_fast_path(
    plan: Plan,
    values: Mapping[str, Any],
    pinned: Mapping[str, Callable[[Any], Hashable]],
    arguments: Sequence[Any],
) -> FastPath:
    """For calls like one with these `values`, in which `plan` launched `arguments`.

    `pinned` has a function for each value that must not change, which gives what to compare.
    """
    bound, framework = plan.bound, plan.bound.framework
    constants: dict[str, Any] = {}

    def held(constant: object) -> str:
        constants[name := f"c{len(constants)}"] = constant
        return name

    variables = {name: f"v{index}" for index, name in enumerate(values)}
    conditions = [
        f"{held(key)}({variables[name]}) == {held(key(values[name]))}"
        for name, key in pinned.items()
    ]
    words, arrays, firsts = [], dict[str, str](), dict[int, str]()
    for param, argument in zip(passed_params(bound.program), arguments, strict=True):
        variable = variables.get(param.name) or held(argument)  # A default has no variable.
        if isinstance(param, ScalarParam):
            words.append(f"{held(_packer(param))}({variable})")
        elif argument is None:
            words.append("0")
            conditions.append(f"{variable} is None")
        else:
            words.append(framework.address_source(variable))
            if (first := firsts.setdefault(id(argument), variable)) == variable:
                arrays[param.name] = variable
            else:
                conditions.append(f"{variable} is {first}")
    conditions += framework.conditions({arrays[name]: values[name] for name in arrays}, held)

    made = {name: f"m{index}" for index, name in enumerate(bound.allocators)}
    words += map(framework.address_source, made.values())
    bounds = []
    for name, variable in arrays.items():
        geometry = bound.geometries[name]
        if (reach := geometry.reach_bytes[1]) and (memory := framework.memory_source(variable)):
            size, offset = memory
            needed = f"{offset} * {geometry.dtype.itemsize} + {held(reach)}"
            bounds.append(f"words[{len(words)}] >= {needed}")
            words.append(size)

    written = "".join([f"{variables[name]}, " for name in values if name in plan.written])
    record = written and framework.write_recorder()
    result = as_result([made.get(name) or variables.get(name) for name in bound.program.returns])
    source = _TEMPLATE.format(
        values=", ".join(variables.values()),
        conditions=" and ".join(conditions),
        allocations="; ".join(
            [f"{made[n]} = {held(make)}()" for n, make in bound.allocators.items()]
        ),
        words=", ".join(words),
        lookup=held(plan.packed.get),
        bounds=" and ".join(bounds) or True,
        record_writes=f"{held(record)}(({written}))" if record else "",
        current_context=held(driver.api().cuCtxGetCurrent),
        context=held(plan.context),
        plan=held(plan),
        current_stream=held(framework.stream_reader()),
        ordinal=bound.device,
        result=f"[{', '.join(map(str, result))}]" if isinstance(result, list) else result,
        constants=", ".join(constants),
    )
    return _maker(source)(*constants.values())


@functools.cache
def _maker(source: str) -> Callable[..., FastPath]:
    scope: dict[str, Any] = {"FAILURES": FAILURES}
    exec(compile(source, "<route>", "exec"), scope)
    return scope["make"]


def _packer(param: ScalarParam) -> Callable[[Any], bytes]:
    """`scalar_bytes`, with a quick way for Python's own numbers."""
    is_native = param.dtype.isbuiltin == 1
    plain = {"i": int, "u": int, "f": float}.get(param.dtype.kind) if is_native else None
    pack = struct.Struct(param.dtype.char if plain else "").pack
    return lambda value: pack(value) if type(value) is plain else scalar_bytes(param, value)
