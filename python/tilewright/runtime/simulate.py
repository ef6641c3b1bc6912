"""Runs a call's launches in the simulator, with the author's names on its memory."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright import sim
from tilewright.runtime.binding import Arguments
from tilewright.runtime.launches import Launch, Map, Number, Pointer, Scalar, Workspace, launches
from tilewright.runtime.poison import Poisoner
from tilewright.runtime.variant import Variant
from tilewright.runtime.views import Geometry, View, host_bytes, is_mapped
from tilewright.sim import checked, recorder, stream
from tilewright.sim.launch import check_whole_grid
from tilewright.sim.machine.tensor_memory import CELL_BYTES
from tilewright.sim.review import Review
from tilewright_ir.shared_layout import SharedLayout

_UNWRITTEN = 0xFF
"""Fills new outputs, so that what a kernel leaves unwritten reads as NaN or -1 on every run."""
_MAX_FILLED_BYTES = 1 << 26
"""A larger output is left as it was allocated when only some blocks run."""


def simulate(
    arguments: Arguments,
    views: Mapping[str, View],
    variant: Variant,
    *,
    is_check: bool = False,
    **options: Any,
) -> sim.Report:
    """Runs in place on `views`, which are on the host, and stops at a launch with an error.

    A call may return an output that is written in part, so only a check or a recording is told.
    """
    is_recorded = recorder.is_listening()
    if not (is_check or is_recorded):
        options = {"orders": 1} | options
    with stream.following((arguments, views), goes_on=is_recorded and not is_check):
        return _run_launches(arguments, views, variant, is_check, options)


def _run_launches(
    arguments: Arguments,
    views: Mapping[str, View],
    variant: Variant,
    is_check: bool,
    options: dict[str, Any],
) -> sim.Report:
    bound = arguments.bound
    planned = [launch for launch in launches(bound, variant) if all(launch.logical_grid)]
    is_whole = recorder.chosen_blocks(options.get("blocks")) is None
    may_sample = recorder.option("budget", options.get("budget")) is not None
    for launch in planned if is_whole and not may_sample else ():
        check_whole_grid(bound.program.name, launch.logical_grid)
    arrays = {name: view.as_numpy() for name, view in views.items()}
    fresh = []
    for name in bound.allocators:
        memory = host_bytes(*views[name].span)
        if name in bound.program.cleared:
            _clear(memory)
            sim.synchronize()
            continue
        fresh.append(sim.Fresh(name, arrays[name], is_scratch=name not in bound.program.returns))
        is_poisoned = isinstance(bound.allocators[name], Poisoner)
        if not is_poisoned and ((is_whole and not may_sample) or len(memory) <= _MAX_FILLED_BYTES):
            memory.fill(_UNWRITTEN)
    sm_count, reports = variant.machine.sm_count, []

    @functools.cache
    def memory_at(address: int, size_bytes: int) -> np.ndarray | None:
        if not is_mapped(address, address + size_bytes):
            return None
        found = host_bytes(address, address + size_bytes)
        return found.copy() if is_check else found

    for launch in planned:
        info = launch.info
        reports.append(
            sim.run(
                variant.ptx,
                _args(launch, arrays, arguments.scalars, is_whole),
                grid=launch.grid(sm_count * info.blocks_per_sm // info.cluster),
                block=info.threads,
                shared_bytes=info.shared_bytes,
                entry=info.symbol,
                sm_count=max(sm_count, info.cluster),
                labels=list(_labels(launch, variant)),
                dependent=info.dependent_launch,
                fresh=fresh,
                memory=memory_at,
                **options,
            )
        )
        if not reports[-1].ok and not checked.keeps_going():
            return sim.Report.merge(reports)
        if not reports[-1].is_computed:
            # The blocks that were left out may write anything that the kernel can.
            call = next(
                call for call in bound.program.calls if variant.kernels[call.symbol] is info
            )
            written = {call.arguments[index] for index in info.written}
            fresh = [each for each in fresh if each.name not in written]
    outputs = (each for each in fresh if not each.is_scratch)
    if gaps := tuple(filter(None, (each.gaps() for each in outputs))):
        review = Review(planned[-1].info.symbol if planned else bound.program.name)
        unwritten = sim.Report.of(map(review, gaps))
        recorder.publish(unwritten, review.launch_id)
        if is_check:
            reports.append(unwritten)
    return sim.Report.merge(reports)


def _clear(memory: np.ndarray) -> None:
    """A vast new tensor is mostly pages that are zero already, and take no memory until written."""
    for start in range(0, len(memory), _MAX_FILLED_BYTES):
        if (part := memory[start : start + _MAX_FILLED_BYTES]).max():
            part.fill(0)


def _as_mapped(array: np.ndarray, value: Map) -> np.ndarray:
    if value.unit == 1 and not value.dims:
        return array
    strides = tuple(stride // array.itemsize for stride in array.strides)
    seen = value.describes(Geometry(array.dtype, array.shape, strides))
    return as_strided(array.view(seen.dtype), seen.shape, seen.strides_bytes)


def _args(
    launch: Launch, arrays: Mapping[str, np.ndarray], scalars: Mapping[str, bytes], is_whole: bool
) -> Sequence[object]:
    def convert(value: object) -> object:
        match value:
            case Pointer(name):
                return arrays[name]
            case Map(name, box, swizzle_bytes):
                return sim.TensorMap(_as_mapped(arrays[name], value), box, swizzle_bytes)
            case Number(number, size_bytes):
                return number.to_bytes(size_bytes, "little", signed=True)
            case Scalar(name):
                return scalars[name]
            case Workspace(_, size_bytes, is_zeroed=False):
                return np.empty(size_bytes, np.uint8)
            case Workspace(_, size_bytes):
                # Else the first block to run would also draw the tiles of all that are left out.
                are_drawn = not is_whole and not launch.info.workers
                return np.full(size_bytes // 4, 2**30 * are_drawn, np.int32)
        return value

    return list(map(convert, launch.values))


def _labels(launch: Launch, variant: Variant) -> Iterable[sim.Label]:
    for index, value in enumerate(launch.values):
        if isinstance(value, Pointer | Map | Workspace):
            yield sim.Label(value.name, "global", index)
    for buffer in launch.info.buffers:
        element = functools.partial(_element, buffer.layout)
        place = buffer.offset_bytes, buffer.layout.size_bytes
        written, read = (
            [sim.SourceLine(*at) for at in lines] for lines in (buffer.written_at, buffer.read_at)
        )
        yield sim.Label(buffer.name, "shared", *place, element, written, read)
    for name, first, columns in launch.info.tensor_buffers:
        yield sim.Label(name, "tensor", first * CELL_BYTES, columns * CELL_BYTES)
    for remark in variant.remarks:
        if remark.layout:
            lines = [sim.SourceLine(at.file, at.line, at.column) for at in remark.spans[:1]]
            yield sim.Label(remark.layout.name, "registers", written_at=lines)


def _element(layout: SharedLayout, offset_bytes: int) -> str:
    return str(list(layout.index_at(offset_bytes)))
