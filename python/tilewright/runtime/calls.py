"""Carries out a checked call: on the arguments' GPU, on copies on a GPU, or in the simulator."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import LaunchError
from tilewright.runtime import _launcher, description, driver, machine
from tilewright.runtime.binding import Arguments, refusal, require_given, used_names
from tilewright.runtime.driver import Device
from tilewright.runtime.frameworks import framework_of
from tilewright.runtime.launches import launches
from tilewright.runtime.mirror import LazyCopies, mirrored
from tilewright.runtime.placeholders import Clearing, Launching, Recording
from tilewright.runtime.selection import Selector
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Fresh, View

if TYPE_CHECKING:
    from tilewright.sim import Report


@dataclass(frozen=True)
class ReadyCall:
    """A call whose tensors all lie where it runs."""

    run: Callable[[], object]
    device: Device | None
    """None for the simulator."""
    stream: int
    made: dict[str, Any]
    """The outputs and scratch tensors."""


@contextmanager
def ready(selector: Selector, arguments: Arguments) -> Iterator[ReadyCall]:
    """At the end of the block the caller's arrays have the results, in stream order."""
    bound, views, stream = arguments.bound, arguments.views, arguments.stream
    device, made = executor(selector, arguments), _begin(selector, arguments)
    with ExitStack() as stack:
        if device is None:
            if bound.device is not None:
                views = stack.enter_context(on_host(arguments, selector.written))
            yield ReadyCall(functools.partial(_run, selector, arguments, views), None, 0, made)
            return
        stack.enter_context(device.current())
        if bound.device is None:
            views = stack.enter_context(mirrored(views, device.ordinal, selector.written))
        recording, functions = Recording(), dict[description.Function, int]()
        _add_steps(recording, selector, arguments, views, device)
        route = description.describe(recording, description.numbering(functions))

        def lend(size_bytes: int) -> int:
            array, address = bound.framework.empty((size_bytes,), "uint8", device.ordinal)
            stack.callback(id, array)  # Holds it until the stack unwinds.
            return address

        native = description.native(functions)
        run = _launcher.Launches(route, native, device.ordinal, stream, lend).run
        yield ReadyCall(run, device, stream, made)
        if bound.device is None or arguments.mixed or not bound.framework.has_streams:
            driver.call("cuStreamSynchronize", stream)


def record(recording: Recording, selector: Selector, arguments: Arguments) -> dict[str, Any]:
    """Notes the launches of a call on placeholders, and gives the tensors that it makes."""
    if recording.device is not None:
        executor(selector, arguments)
    made = _begin(selector, arguments)
    _add_steps(recording, selector, arguments, arguments.views, _device(arguments))
    return made


def _begin(selector: Selector, arguments: Arguments) -> dict[str, Any]:
    _require_writable(arguments, selector.written)
    made = arguments.allocate()
    for name, array in arguments.arrays.items():
        if name in selector.written and (record := framework_of(array).write_recorder()):
            record([array])
    return made


def _add_steps(
    recording: Recording,
    selector: Selector,
    arguments: Arguments,
    views: Mapping[str, View],
    device: Device | None,
) -> None:
    bound, addresses = arguments.bound, arguments.addresses(views)
    variant = selector.select(bound, device, addresses, recording.assumes_nothing)
    require_given(bound.program, bound.absent, used_names(bound.program, variant.kernels))
    for name in bound.program.cleared:
        recording.steps.append(Clearing(addresses[name], bound.geometries[name].reach_bytes[1]))
    for launch in launches(bound, variant):
        step = Launching(launch, variant, bound.geometries, arguments.scalars | addresses)
        recording.steps.append(step)


def check(selector: Selector, arguments: Arguments, **options: Any) -> Report:
    if arguments.bound.device is None:
        lazy = LazyCopies(arguments.views)
        arguments.allocate()
        views = arguments.views | lazy.views
        return _simulate(selector, arguments, views, is_check=True, pager=lazy.pager, **options)
    arguments.allocate()
    with on_host(arguments, write_back=()) as copies:
        return _simulate(selector, arguments, copies, is_check=True, **options)


def variant_for(selector: Selector, arguments: Arguments) -> Variant:
    fresh = {name: Fresh(number) for number, name in enumerate(arguments.bound.allocators)}
    addresses = fresh | arguments.addresses(arguments.views)
    return selector.select(arguments.bound, _device(arguments), addresses)


def _require_writable(arguments: Arguments, written: Collection[str]) -> None:
    for name, view in arguments.views.items():
        if name in written and (view.is_copy or not view.writable):
            fault = "it is exported only as a copy" if view.is_copy else "it is read-only"
            reason = f"{fault}, and the kernel writes it; have it returned by `out_idx`"
            raise refusal(arguments.bound.program, name, reason)


def _device(arguments: Arguments) -> Device | None:
    ordinal = arguments.bound.device
    return machine.default_device() if ordinal is None else driver.device(ordinal)


def executor(selector: Selector, arguments: Arguments) -> Device | None:
    """The GPU that runs a call, or None for the simulator."""
    if (backend := machine.forced_backend()) == "sim":
        return None
    device = _device(arguments)
    target = machine.choose(selector.target, device).target
    if device and machine.runs_on(target, device):
        return device
    reason = f"{device} cannot run {target} code" if device else str(driver.absence())
    if backend == "cuda" or arguments.bound.device is not None:
        raise LaunchError(f"{selector.program.name} cannot be launched: {reason}")
    _announce_simulator(reason)
    return None


@functools.cache
def _announce_simulator(reason: str) -> None:
    logging.getLogger("tilewright").warning("tilewright: simulating kernels, since %s", reason)


def _run(selector: Selector, arguments: Arguments, views: dict[str, View]) -> None:
    from tilewright.sim.checked import raise_on_errors

    raise_on_errors(selector.program.name, _simulate(selector, arguments, views))


def _simulate(
    selector: Selector, arguments: Arguments, views: dict[str, View], **options: Any
) -> Report:
    from tilewright.runtime.simulate import simulate

    variant, bound = variant_for(selector, arguments), arguments.bound
    require_given(bound.program, bound.absent, used_names(bound.program, variant.kernels))
    return simulate(arguments, views, variant, **options)


@contextmanager
def on_host(arguments: Arguments, write_back: Collection[str]) -> Iterator[dict[str, View]]:
    with ExitStack() as stack:
        if (ordinal := arguments.bound.device) is not None:
            stack.enter_context(driver.device(ordinal).current())
            driver.call("cuStreamSynchronize", arguments.stream)
            stack.callback(driver.call, "cuStreamSynchronize", 0)  # For the copies back.
        yield stack.enter_context(mirrored(arguments.views, None, write_back))
