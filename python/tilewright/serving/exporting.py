"""`export`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.errors import LaunchError
from tilewright.language.builder import PrimFunc
from tilewright.language.sizes import Computed, Named, symbols_in
from tilewright.program import Program, ScalarParam, Size, TensorParam, implied_sizes
from tilewright.runtime import dlpack, machine
from tilewright.runtime.binding import passed_params
from tilewright.runtime.jit import JitFunction, compile
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.placeholders import Launching, Placeholder, Recording
from tilewright.runtime.recording import REALS, Place, Values, is_number, record, symbolic
from tilewright.runtime.views import spare_address
from tilewright.symbolic import because

from . import library
from .covering import Workshop, cover, workshop
from .families import Array, Count, Family, Point
from .library import Parameter


def export(
    path: str | os.PathLike[str],
    function: Callable[..., Any] | PrimFunc,
    /,
    *args: Any,
    ranges: Mapping[str, Collection[int]] | None = None,
    targets: str | Sequence[str] | None = None,
    **keywords: Any,
) -> str:
    """Writes a library that makes the call `function(*args, **keywords)` through tvm-ffi.

    The library takes the arrays, in this order, and the scalars that a kernel takes at run time.
    All else is fixed. It needs no GPU to write.

    Args:
        function: An operator, a kernel, a `tw.jit` function, or a function that calls those.
        args: As for `warm_up`. A kernel needs none.
        ranges: As for `warm_up`.
        targets: The architectures that it must run on. By default that of the function.

    Returns:
        What the library takes, as its `describe()` gives it.
    """
    library.require_room(Path(path))
    function = compile(function) if isinstance(function, PrimFunc) else function
    if isinstance(function, JitFunction) and function.staged.is_factory:
        raise LaunchError("this function makes kernels; call it, and export the one it gives")
    if isinstance(function, Kernel) and not args:
        args = _examples(function.program)
    export = _Export(Family(function, Values(args, keywords), ranges))
    with workshop() as shop:
        routes = {name: export.routes(name, shop) for name in _architectures(function, targets)}
    summary = f"{export.signature()}, on {' and '.join(routes)}"
    library.write(Path(path), export.family.name, summary, export.parameters(), routes)
    return summary


def _architectures(function: Any, targets: str | Sequence[str] | None) -> list[str]:
    if targets is None and isinstance(function, Kernel):
        return [function.variants[0].machine.architecture]
    if targets is None:
        targets = function.settings.target if isinstance(function, JitFunction) else "auto"
    if not (names := [targets] if isinstance(targets, str) else list(targets)):
        raise LaunchError("`targets` is empty; name an architecture, such as sm_90a")
    devices = [machine.default_device() if name == "auto" else None for name in names]
    return list(dict.fromkeys(each.architecture for each in map(machine.choose, names, devices)))


def _examples(program: Program) -> tuple[Any, ...]:
    """Arguments with the kernel's own sizes, and no padding beyond what it declares."""
    params = passed_params(program)
    shapes = set(symbols_in(n for p in params if isinstance(p, TensorParam) for n in p.shape))
    sizing = set(symbols_in(program.sizes))

    def example(param: TensorParam | ScalarParam) -> Any:
        if isinstance(param, ScalarParam):
            if param.dtype.kind not in "biu":
                return 1.0
            return (
                Count(Named(param.name)) if param.name in sizing and param.dtype.itemsize > 1 else 1
            )
        strides: list[Any] = []
        reach: Any = 1
        for size, step in zip(reversed(param.shape), reversed(param.strides or ()), strict=False):
            is_free = not isinstance(step, int) and step.symbol and step.symbol not in shapes
            strides.insert(0, reach if is_free else step)
            reach = Computed("*", (size, strides[0]))  # type: ignore[arg-type]
        return Array(param.dtype.name, param.shape, tuple(strides), spare_address(), True)

    return tuple(map(example, params))


def _declared_params(family: Family) -> dict[str, TensorParam | ScalarParam]:
    """Those of a kernel or a `tw.jit` function, which say more than an example of them does."""
    if isinstance(function := family.function, JitFunction):
        values = family.at({}, None)
        function = function.get_tir(*values.args, **values.keywords)
    is_kernel = isinstance(function, Kernel | PrimFunc)
    return {param.name: param for param in passed_params(function.program)} if is_kernel else {}


class _Export:
    def __init__(self, family: Family) -> None:
        self.family = family
        self._is_kernel = isinstance(family.function, Kernel | JitFunction)
        self._declared = _declared_params(family)

        def own(place: Place, member: Any) -> Any:
            """Each array is an argument of its own, and where an example lay says nothing."""
            if isinstance(member, Array):
                return dataclasses.replace(member, address=spare_address())
            param = self._declared.get(family.name_of(place))
            is_real = isinstance(param, ScalarParam) and param.dtype.kind not in "biu"
            return float(member) if is_real and is_number(member) else member

        family.values = family.values.mapped(own)
        leaves = list(family.values.leaves())
        self._varying = [at for at, x in leaves if isinstance(x, Count)] + family.free
        taken = [
            (at, x)
            for at, x in leaves
            if isinstance(x, Array | Count) or (is_number(x) and at in self._varying)
        ]
        if not any(isinstance(member, Array) for _, member in taken):
            raise self._refusal("it takes no array, so no call could say which GPU to run on")
        places = [place for place, _ in taken]
        self._taken = {
            family.name_of(at) + f"[{places[:n].count(at)}]" * (places.count(at) > 1): member
            for n, (at, member) in enumerate(taken)
        }

    def parameters(self) -> list[Parameter]:
        def parameter(name: str, member: Any) -> Parameter:
            if not isinstance(member, Array):
                return Parameter(name, "real" if type(member) in REALS else "integer")
            if getattr(self._declared.get(name), "packs", ""):
                return Parameter(name, "tensor", library.ANY_BYTE, len(member.shape), "bytes")
            if member.dtype not in dlpack.TYPES:
                raise self._refusal(f"tvm-ffi has no type for the {member.dtype} of `{name}`")
            number = dlpack.TYPES[member.dtype]
            return Parameter(name, "tensor", number, len(member.shape), member.dtype)

        return [parameter(*each) for each in self._taken.items()]

    def signature(self) -> str:
        def spelled(member: Any) -> str:
            if isinstance(member, Array | Count):
                return str(member if isinstance(member, Array) else member.size)
            return "float" if type(member) in REALS else "int"

        taken = ", ".join(f"{name}: {spelled(member)}" for name, member in self._taken.items())
        spans = [f"{n} from {x.min()} to {x.max()}" for n, x in self.family.ranges.items()]
        return f"{self.family.name}({taken})" + f" for {' and '.join(spans)}" * bool(spans)

    def routes(self, architecture: str, shop: Workshop) -> list[Recording]:
        """For a kernel, those that suit any alignment and overlap come last."""
        found = list[Recording]()
        for assumes_nothing in (False, True)[: 1 + self._is_kernel]:

            def attempt(
                recording: Recording, point: Point, is_general: bool = assumes_nothing
            ) -> None:
                recording.assumes_nothing = is_general
                values = self.family.at(point, None)
                values = symbolic(recording, values, self.family.free, self._varying)
                self._guard_signature(recording, values)
                record(recording, self.family.function, values)

            with machine.planning_for(architecture):
                routes, refusals = cover(self.family, attempt, shop, None, self._varying)
            if not (found := found + [recording for _, recording in routes]):
                raise refusals[0]
        for recording in found:
            if recording.obstacle:
                raise self._refusal(f"{recording.obstacle}, which only Python can do")
            if not any(isinstance(step, Launching) for step in recording.steps):
                raise self._refusal("it launches no kernel")
        return found

    def _guard_signature(self, recording: Recording, values: Values) -> None:
        """Its guards come first, so that a wrong argument is told in the exporter's own terms."""
        arrays: list[Placeholder] = recording.arguments
        members = [(name, x) for name, x in self._taken.items() if isinstance(x, Array)]
        claims: list[tuple[str, Size, Any]] = [
            (f"dimension {dim} of `{name}`", size, array.shape[dim])
            for (name, member), array in zip(members, arrays, strict=True)
            if not (member.is_example and self._is_kernel)
            for dim, size in enumerate(member.shape)
        ]
        for (place, own), (_, value) in zip(
            self.family.values.leaves(), values.leaves(), strict=True
        ):
            if isinstance(own, Count):
                claims.append((f"`{self.family.name_of(place)}`", own.size, value))
        equations = [(size, actual) for _, size, actual in claims]
        sizes, origins = {}, {}
        for number, symbol, value in implied_sizes(equations, {}):
            sizes[symbol], origins[symbol] = value, claims[number][0]
        for what, size, actual in claims:
            with contextlib.suppress(KeyError):
                notes = [
                    f", where {name} comes from {origins[name]}" for name in symbols_in([size])
                ]
                with because(f"{what} must be {size}{''.join(notes[:1])}"):
                    bool(actual == (size if isinstance(size, int) else size.evaluate(sizes)))
        for name, each in self.family.ranges.items():
            low, high = int(np.min(each)), int(np.max(each))
            if name in sizes:
                with because(f"{name}, from {origins[name]}, must be {low} to {high}"):
                    bool(low <= sizes[name] <= high)

    def _refusal(self, reason: str) -> LaunchError:
        return LaunchError(f"{self.family.name} cannot be exported: {reason}")
