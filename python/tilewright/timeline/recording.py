"""Runs a call on the twin of its kernel, and makes a timeline of the records."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from mlir import ir

from tilewright.errors import LaunchError
from tilewright.runtime import compiler
from tilewright.runtime.binding import as_result, named
from tilewright.runtime.compiler import Job
from tilewright.runtime.kernel import Kernel, intercepting
from tilewright.timeline import Timeline, tracks
from tilewright.timeline.cards import Card
from tilewright.timeline.totals import KernelTimeline
from tilewright.timeline.twins import disturbances, twin_for
from tilewright_ir.diagnostics import region_names, spans
from tilewright_passes.analysis.activities import Work
from tilewright_passes.analysis.marks import Lane, Site, lanes_of, marks_of
from tilewright_passes.analysis.structure import threads_inside, walk
from tilewright_passes.mark_table import CELL_BYTES

if TYPE_CHECKING:
    from tilewright.runtime.jit import JitFunction

_LEAST_MARKS = 256
_MOST_BYTES = 1 << 28
_MOST_BLOCKS = 2**32 - 1
"""In a grid, since blocks are numbered in 32 bits."""


@dataclass(frozen=True)
class Settings:
    blocks: int = 8
    """How many of those launched record."""
    marks: int = 100_000
    """The room of each, which its recording threads share evenly."""
    warmups: int = 0
    """How often the call runs before the one that counts."""

    @staticmethod
    def of(options: Mapping[str, Any]) -> Settings:
        least = {"blocks": 1, "marks": _LEAST_MARKS, "warmups": 0}
        for name, value in options.items():
            if name not in least:
                raise LaunchError(f"trace has no option `{name}`; it has {', '.join(least)}")
            is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
            if not is_integer or value < least[name]:
                raise LaunchError(
                    f"trace: `{name}` is an integer from {least[name]}, not {value!r}"
                )
        settings = Settings(**{name: int(value) for name, value in options.items()})
        if (size := settings.blocks * settings.marks * CELL_BYTES) > _MOST_BYTES:
            raise LaunchError(
                f"trace: {settings.blocks:,} blocks of {settings.marks:,} marks take {size:,} "
                f"bytes, and may take {_MOST_BYTES:,}; lower `blocks` or `marks`"
            )
        return settings


@dataclass(frozen=True)
class _Legend:
    """What the numbers in one kernel's records mean."""

    sites: tuple[Site, ...]
    lanes: tuple[Lane, ...]
    untimed: tuple[str, ...]
    """The regions that have no site."""


def trace(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Timeline:
    """Calls an operator or any other function, and records a timeline of each kernel that it runs.

    The keywords `blocks`, `marks` and `warmups` are those of `Kernel.trace`.
    """
    options = {
        f.name: keywords.pop(f.name) for f in dataclasses.fields(Settings) if f.name in keywords
    }
    kernels: list[KernelTimeline] = []

    def traced(kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        timeline = kernel.trace(*arguments, **options)
        kernels.extend(timeline.kernels)
        return timeline.result

    with intercepting(traced):
        result = function(*args, **keywords)
    if not kernels:
        name = getattr(function, "__name__", "the function")
        raise LaunchError(f"{name} ran no kernel of Tilewright's, so there is nothing to trace")
    return Timeline(kernels, result)


def record_function(
    function: JitFunction, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Timeline:
    """A keyword goes to the function if that has a parameter of its name."""
    if function.staged.is_factory:
        raise LaunchError("this function makes kernels; call it, and trace the one it gives")
    ours = {field.name for field in dataclasses.fields(Settings)} - {*function.signature.parameters}
    kernel, arguments = function.resolve(
        *args, **{n: v for n, v in kwargs.items() if n not in ours}
    )
    return kernel.trace(*arguments, **{n: v for n, v in kwargs.items() if n in ours})


def record(
    kernel: Kernel, target: str, args: Sequence[Any], options: Mapping[str, Any]
) -> Timeline:
    """`target` is the one that `kernel` was asked for."""
    settings, program = Settings.of(options), kernel.program
    plain, bound = kernel.variant_for(*args), kernel.bind(args).bound
    if max(map(math.prod, bound.grids)) > _MOST_BLOCKS:
        raise LaunchError(f"{program.name} cannot be traced: a grid has 2^32 blocks or more")
    traced = twin_for(kernel, target, args, settings.blocks, settings.marks)
    variant, device = traced.variant_for(*args), traced.gpu_for(*args)
    legends, card = _legends(variant.job), Card.of(device) if device else None
    with traced.repeated(*args) as ready:
        for _ in range(settings.warmups + 1):
            ready.run()
    arrays = named(program, args) | ready.made
    outputs = [arrays[name] for name in traced.program.returns]
    results, records = outputs[: len(program.returns)], outputs[len(program.returns) :]

    sizes = {name: each.size * each.dtype.itemsize for name, each in bound.geometries.items()}
    kernels = []
    for call, words in zip(program.calls, records, strict=True):
        legend, mhz = legends[call.symbol], card.clock_mhz if card else None
        cautions = [
            f"the region `{name}` has no time of its own: its statements were dropped, joined with "
            "others, or stand in a loop that is timed as a whole"
            for name in legend.untimed
        ]
        cautions += disturbances(call.symbol, plain, variant) if card else ()
        tensors: dict[int | None, tuple[str, int | None]] = {None: ("T.make_tensor", None)}
        tensors.update(enumerate((name, sizes.get(name)) for name in call.arguments))
        kernels.append(
            KernelTimeline(
                call.symbol,
                program,
                plain,
                card,
                legend.sites,
                tracks.read(_on_host(words), settings.blocks, legend.lanes, mhz),
                tensors,
                tuple(cautions),
            )
        )
    return Timeline(kernels, as_result(results))


@functools.lru_cache(maxsize=16)
def _legends(job: Job) -> dict[str, _Legend]:
    """Schedules once more, since the cache keeps no IR."""
    with closing(compiler.stages(job)) as stages:
        _, module = next(stages)
        written = {
            kernel.sym_name.value: {region_names(op.location) for op in walk(kernel)}
            for kernel in module.body.operations
        }
        next(name for name, _ in stages if name == "scheduled")
        return {
            kernel.sym_name.value: _legend(kernel, written[kernel.sym_name.value])
            for kernel in module.body.operations
        }


def _legend(kernel: ir.OpView, regions: set[tuple[str, ...]]) -> _Legend:
    marks = marks_of(kernel)
    start = Site("compute", "", spans(kernel.location)[:1], (), threads_inside(kernel), Work())
    sites = start, *(mark.site for mark in marks)
    untimed = (path for path in regions if all(s.regions[: len(path)] != path for s in sites))
    return _Legend(sites, tuple(lanes_of(kernel, marks)), tuple(sorted(map("/".join, untimed))))


def _on_host(array: Any) -> np.ndarray:
    """PyTorch and CuPy copy only when they are told to."""
    fetch = getattr(array, "cpu", None) or getattr(array, "get", None)
    return np.ascontiguousarray(fetch() if fetch else array)
