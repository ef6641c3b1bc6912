"""Runs a launch again that `saving` wrote to a file.

The file is a NumPy archive with no pickled object, so one from a stranger runs only as PTX.
"""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (It gives NumPy the names of the narrow floats.)
import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim import stream
from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.fresh import Fresh
from tilewright.sim.launch import run
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Report
from tilewright.sim.saving import FORMAT
from tilewright.sim.tensormap import TensorMap
from tilewright.sim.variables import Variables

_ALIGNMENT = 256


@dataclass(frozen=True)
class Replay:
    """The report of a replay, and the memory that it left."""

    report: Report
    memory: Sequence[Array]


class SavedLaunch:
    """A launch that was saved, which can run any number of times.

    `options` are the keywords of `run` that give its shape.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        with self._reading(), np.load(path) as archive:
            self._arrays: dict[str, Array] = dict(archive)
            self._facts = json.loads(self._arrays["launch"].tobytes())
            if self._facts["format"] != FORMAT:
                raise LaunchError(f"{path} was saved by another version of Tilewright")
            self.ptx: str = self._arrays["ptx"].tobytes().decode()
            self.options: dict[str, Any] = self._facts["options"]

    def run(
        self, ptx: str | None = None, *, after: SavedLaunch | None = None, **options: Any
    ) -> Replay:
        """Runs it on a copy of its memory, with other PTX or keywords of `run` if given.

        `after` is the launch that came before it in its process, which a dependent launch overlaps.
        """
        copies: dict[tuple[int, int], Array] = {}
        with stream.following(copies, goes_on=False):
            if after is not None:
                after._run(after.ptx, copies, {})
            return self._run(self.ptx if ptx is None else ptx, copies, options)

    def _run(
        self, text: str, copies: dict[tuple[int, int], Array], options: dict[str, Any]
    ) -> Replay:
        facts = self._facts
        with self._reading():
            memory = [self._copy(*each, copies) for each in enumerate(facts["origins"])]
            views = [_view(memory, **each) for each in facts["views"]]
            args = _decode(facts["args"], views)
            table = Allocations(self._allocation(memory, **each) for each in facts["allocations"])
            fresh = [self._fresh(views, **each) for each in facts["fresh"]]
            state: dict[str, Any] = {"fresh": fresh, "allocations": table if len(table) else None}
            if facts["variables"]:
                state |= {"allocations": table, "variables": (variables := Variables(text, table))}
                for name, key in facts["variables"].items():
                    variables[name].bytes[:] = self._arrays[key]
        return Replay(run(text, args, **self.options | state | options), memory)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LaunchError(f"cannot read {self.path}: {error.strerror}") from None
        except LaunchError:
            raise
        except (LookupError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise LaunchError(f"{self.path} is not a saved launch, or is damaged") from None

    def _copy(self, index: int, origin: int, copies: dict[tuple[int, int], Array]) -> Array:
        """It is as far past an aligned address as the original was."""
        data = self._arrays[f"memory{index}"]
        room = copies.setdefault((origin, len(data)), np.empty(len(data) + _ALIGNMENT, np.uint8))
        copy = room[(origin - room.ctypes.data) % _ALIGNMENT :][: len(data)]
        copy[:] = data
        return copy

    def _allocation(
        self, memory: list[Array], block: int, address: int, name: str, written: str | None
    ) -> Allocation:
        allocation = Allocation(memory[block], address, name, is_written=written is None)
        if allocation.fresh and written:
            allocation.fresh.written[:] = self._arrays[written]
        return allocation

    def _fresh(self, views: list[Array], view: int, name: str, written: str, **kind: bool) -> Fresh:
        fresh = Fresh(name, views[view], **kind)
        fresh.written[:] = self._arrays[written]
        return fresh


def _view(
    memory: list[Array], block: int, offset: int, dtype: str, writable: bool, **layout: Any
) -> Array:
    if np.dtype(dtype).hasobject:
        raise ValueError(dtype)
    view: Array = np.ndarray(dtype=dtype, buffer=memory[block].data, offset=offset, **layout)
    view.flags.writeable = writable
    return view


def _decode(value: Any, views: list[Array]) -> Any:
    match value:
        case list():
            return tuple(_decode(each, views) for each in value)
        case {"view": index}:
            return views[index]
        case {"map": array, "fields": fields}:
            return TensorMap(_decode(array, views), **fields)
        case {"bytes": digits, "dtype": dtype}:
            return np.frombuffer(bytes.fromhex(digits), dtype)[0]
        case {"bytes": digits}:
            return bytes.fromhex(digits)
    return value
