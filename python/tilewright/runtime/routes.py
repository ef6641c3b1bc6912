"""Teaches the native launcher the routes of a kernel or function.

A route serves every call that would take the same decisions as the one that it was recorded from,
whatever its addresses and sizes. Any other call comes here, is checked in Python, and adds a route.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright import collector
from tilewright.runtime import _launcher, adapters, description, machine
from tilewright.runtime.permission import Forbidden
from tilewright.runtime.placeholders import Placeholder, Recording, outline_of, recording_of
from tilewright.runtime.recording import Place, Values, is_number, pin_geometries, record, symbolic
from tilewright.runtime.torch_state import outside_dynamo
from tilewright.runtime.views import Geometry, spare_address
from tilewright.symbolic import hint_of

Function = Callable[..., Any]

_rehearsed_on: ContextVar[int | None] = ContextVar("rehearsed_on", default=None)


def _is_hashable(value: Any) -> bool:
    return isinstance(value, Hashable)


class Router(_launcher.Routes):
    """Its `take(args, keywords, state)` gives a call's result, or else `NotImplemented`."""

    def __init__(
        self,
        name: str,
        admits: Callable[[Any], bool] = _is_hashable,
        with_gradient: Callable[..., Function | None] | None = None,
    ) -> None:
        """
        Args:
            admits: Says of a value that is no number or array whether equal ones act alike.
            with_gradient: Only an operator has this. For a call that needs a gradient, it may give
                a quicker function for all that have the same constants.
        """
        self._name, self._admits, self._with_gradient = name, admits, with_gradient
        super().__init__(with_gradient is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no routes."""
        return Router, (self._name, self._admits, self._with_gradient)

    @outside_dynamo
    def run(
        self,
        function: Function,
        args: tuple[Any, ...],
        keywords: Mapping[str, Any],
        state: Hashable = None,
        free: Collection[Place] = (),
        pins: bool = False,
        prepare: Callable[..., Function] | None = None,
    ) -> Any:
        """Makes a call that no route has taken, and adds one where it can.

        Args:
            state: Stands for all that the function reads besides its arguments.
            free: The numbers that the function only hands to kernels.
            pins: Whether the route serves only these sizes and strides.
            prepare: If a route cannot do all that the function does, this gives what to call in its
                place for these sizes and strides.
        """
        values = Values(args, keywords)
        try:
            if (device := _rehearsed_on.get()) is not None and recording_of(values.arrays()):
                return self._rehearse(function, values, state, free, prepare, device)
            is_learned = self.learn(function, values, state, free, pins, prepare)
            if is_learned and (result := self.take(args, keywords, state)) is not NotImplemented:
                return result
            return function(*args, **keywords)
        except Forbidden as error:
            error.call = f"{self._name}({values})"
            raise

    def learn(
        self,
        function: Function,
        values: Values,
        state: Hashable = None,
        free: Collection[Place] = (),
        pins: bool = False,
        prepare: Callable[..., Function] | None = None,
    ) -> bool:
        """Adds the route of a call, unless the launcher cannot take its values."""
        found = self.read(*values, state, self._admits)
        if found is None or machine.forced_backend() == "sim":
            return False
        signature, device, needs_gradient = found
        if needs_gradient and self._with_gradient:
            recording = Recording(device)
            if quicker := self._with_gradient(*values.args, **values.keywords):
                function = quicker
                symbolic(recording, values, free)
            self.add(signature, description.guards_of(recording), [], function, device)
        else:
            self._learn(function, values, signature, device, free, pins, prepare)
        return True

    @collector.paused()
    def _learn(
        self,
        function: Function,
        values: Values,
        signature: list[int],
        device: int,
        free: Collection[Place],
        pins: bool = False,
        prepare: Callable[..., Function] | None = None,
    ) -> Recording:
        recording = Recording(device)
        symbols = symbolic(recording, values, free)
        if pins:
            pin_geometries(recording)
        with rehearsing(None):
            record(recording, function, symbols)
        if recording.obstacle is None:
            functions: dict[description.Function, int] = {}
            route = description.describe(recording, description.numbering(functions))
            self.add(signature, route, description.native(functions), None, device)
            return recording
        if prepare:
            pin_geometries(recording)
            function = prepare(*values.args, **values.keywords)
        elif self._with_gradient:  # An operator takes any numbers, and a seed is new each time.
            numbers = sum(is_number(value) for _, value in values.leaves())
            del recording.symbols.guards[:numbers]
        self.add(signature, description.guards_of(recording), [], function, device)
        return recording

    def _rehearse(
        self,
        function: Function,
        values: Values,
        state: Hashable,
        free: Collection[Place],
        prepare: Callable[..., Function] | None,
        device: int,
    ) -> Any:
        values = values.with_arrays(lambda array: outline_of(array, device))
        readable = values.with_arrays(adapters.Readable)
        if (found := self.read(*readable, state, self._admits)) is None:
            return function(*values.args, **values.keywords)
        return _with_hints(
            self._learn(function, values, *found[:2], free, prepare=prepare).result, device
        )


def _with_hints(result: Any, device: int) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_with_hints(each, device) for each in result)
    if not isinstance(result, Placeholder):
        return result
    shape, strides = (tuple(map(hint_of, each)) for each in (result.shape, result.stride()))
    geometry = Geometry(result.geometry.dtype, shape, strides)
    return dataclasses.replace(
        result, geometry=geometry, address=spare_address(), recording=Recording(device)
    )


@contextmanager
def rehearsing(device: int | None) -> Iterator[None]:
    """Meanwhile, calls add their routes for that GPU, launch nothing, and return placeholders."""
    token = _rehearsed_on.set(device)
    try:
        yield
    finally:
        _rehearsed_on.reset(token)
