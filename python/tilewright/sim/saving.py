"""Writes a launch to a file: its PTX, its arguments, and the memory as it found it."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.errors import LaunchError
from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.fresh import Fresh
from tilewright.sim.machine.windows import Windows
from tilewright.sim.ptx.types import Array
from tilewright.sim.tensormap import TensorMap
from tilewright.sim.variables import Variables

SUFFIX = ".launch"
FORMAT = 1
_NAME_LENGTH = 60
_serials = itertools.count()


@contextlib.contextmanager
def if_asked(
    ptx: str,
    args: Sequence[object] | bytes,
    options: Mapping[str, Any],
    fresh: Sequence[Fresh],
    windows: Windows,
    variables: Variables | None,
) -> Iterator[None]:
    """Saves the launch that runs in the block, if `TILEWRIGHT_SAVE_LAUNCHES` names a folder."""
    if not (folder := os.environ.get("TILEWRIGHT_SAVE_LAUNCHES")):
        yield
        return
    saver = _Saver(ptx, args, options, fresh, windows.allocations, variables)
    windows.on_open = saver.keep_allocation
    try:
        yield
    finally:
        saver.write(Path(folder))


class _Saver:
    """Copies a launch's memory before the kernel changes it, and writes the file afterwards."""

    def __init__(
        self,
        ptx: str,
        args: Sequence[object] | bytes,
        options: Mapping[str, Any],
        fresh: Sequence[Fresh],
        table: Allocations | None,
        variables: Variables | None,
    ) -> None:
        self._arrays: dict[str, Array] = {"ptx": np.frombuffer(ptx.encode(), np.uint8)}
        # The host address of each block of memory.
        self._origins: list[int] = []
        self._blocks: dict[Allocation, int] = {}
        self._allocations: list[dict[str, Any]] = []
        views: list[Array] = []
        self._facts = {
            "format": FORMAT,
            "options": options,
            "args": _encode(args if isinstance(args, bytes) else list(args), views),
            "views": self._keep_views(views, table),
            "origins": self._origins,
            "allocations": self._allocations,
            "fresh": [
                {"view": index, "name": each.name, "written": self._keep(each.written)}
                | {"is_scratch": each.is_scratch, "is_padded": each.is_padded}
                for index, view in enumerate(views)
                for each in fresh
                if each.array is view
            ],
            "variables": {name: self._keep(each.bytes) for name, each in variables.in_use()}
            if variables
            else {},
        }
        self._name = re.sub(r"\W", "_", options["entry"])[:_NAME_LENGTH]

    def keep_allocation(self, allocation: Allocation) -> int:
        """To be called before the launch first accesses it."""
        if allocation not in self._blocks:
            block = self._blocks[allocation] = self._keep_block(allocation.bytes)
            written = allocation.fresh and self._keep(allocation.fresh.written)
            place = {"address": allocation.address, "name": allocation.name}
            self._allocations.append({"block": block, "written": written, **place})
        return self._blocks[allocation]

    def write(self, folder: Path) -> None:
        path = folder / f"{os.getpid()}-{next(_serials):04}-{self._name}{SUFFIX}"
        partial = path.with_suffix(".partial")
        facts = json.dumps(self._facts, default=lambda number: number.tolist()).encode()
        arrays: dict[str, Any] = self._arrays | {"launch": np.frombuffer(facts, np.uint8)}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, **arrays)
            partial.rename(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                partial.unlink()
            raise LaunchError(f"cannot save a launch in {folder}: {error.strerror}") from None

    def _keep(self, array: Array) -> str:
        key = f"array{len(self._arrays)}"
        self._arrays[key] = array.copy()
        return key

    def _keep_block(self, data: Array) -> int:
        self._arrays[f"memory{len(self._origins)}"] = data.copy()
        self._origins.append(data.ctypes.data)
        return len(self._origins) - 1

    def _keep_views(self, views: list[Array], table: Allocations | None) -> list[dict[str, Any]]:
        """Views that overlap share a block of memory, so that they alias in a replay too."""
        bounds = [byte_bounds(view) if view.size else (view.ctypes.data,) * 2 for view in views]
        spans: list[list[int]] = []
        for low, high in sorted(bounds):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(high, spans[-1][1])
            else:
                spans.append([low, high])
        blocks = []
        for low, high in spans:
            holder = None if table is None else table.find(low)
            if holder and holder.address == holder.array.ctypes.data and high <= holder.end:
                blocks.append((holder.address, high, self.keep_allocation(holder)))
            else:
                data = np.ctypeslib.as_array((ctypes.c_uint8 * (high - low)).from_address(low))
                blocks.append((low, high, self._keep_block(data)))
        described = []
        for view, (low, high) in zip(views, bounds, strict=True):
            start, block = next((a, block) for a, b, block in blocks if a <= low and high <= b)
            dtype = view.dtype.str if view.dtype.names else view.dtype.name
            described.append(
                {"block": block, "offset": view.ctypes.data - start, "dtype": dtype}
                | {"shape": view.shape, "strides": view.strides, "writable": view.flags.writeable}
            )
        return described


def _encode(value: Any, views: list[Array]) -> Any:
    if isinstance(value, list | tuple):
        return [_encode(each, views) for each in value]
    if isinstance(value, np.ndarray):
        views.append(value)
        return {"view": len(views) - 1}
    if isinstance(value, TensorMap):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"map": _encode(fields.pop("array"), views), "fields": fields}
    if isinstance(value, np.generic):
        return {"bytes": value.tobytes().hex(), "dtype": value.dtype.name}
    return {"bytes": value.hex()} if isinstance(value, bytes) else value
