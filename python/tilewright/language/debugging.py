"""Printing and assertions on the device, and names for a timeline."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS

from .arithmetic import truth
from .buffers import Buffer
from .casts import cast
from .dtypes import boolean, float64, int32, int64, uint64
from .kernels import thread_id
from .parallel import each
from .places import refusal
from .regions import Region, when
from .scalars import Scalar, plain, scalar
from .tiles import is_per_thread
from .trace import current


def _printf(*parts: str | Scalar) -> None:
    text, values = "", []
    for part in parts:
        if isinstance(part, str):
            text += part.replace("%", "%%").replace("\0", " ")
            continue
        if part.dtype.is_float:
            code, dtype = "%g", float64
        elif part.dtype.bits < 32 or part.dtype is int32:
            code, dtype = "%d", int32
        else:
            code, dtype = "%llu" if part.dtype is uint64 else "%lld", int64
        text += code
        values.append(cast(part, dtype).value)
    current().effect("tile.print", values, attributes={"format": text + "\n"})


def print_(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Prints a line: for a number from each thread, and for each element of a buffer once."""
    obj, label = plain(obj), f"{msg}: " if msg else ""
    if obj is None or isinstance(obj, str):
        _printf(str(msg) if obj is None else label + obj)
    elif isinstance(obj, Buffer):
        _print_buffer(obj, label, warp_group_id * WARPGROUP_THREADS + warp_id * WARP_THREADS)
    else:
        _printf(label, scalar(obj))


def _print_buffer(buffer: Buffer, label: str, thread: int) -> None:
    is_own = is_per_thread(buffer)
    alone = buffer.space == "local" and current().inner.nest is None
    with when(thread_id() == thread if alone else True), each(buffer.shape, is_own) as position:
        indices = [part for index in position for part in (", ", index)][1:]
        _printf(f"{label}{buffer.name}[", *indices, "] = ", buffer.at(position).read())


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stops the kernel with a message in any thread where the condition fails."""
    if (test := truth(plain(condition))) is not True:
        attributes = {"message": str(msg).replace("\0", " ") or "assertion failed"}
        current().effect("tile.assert", [cast(test, boolean).value], attributes=attributes)


class region(Region):
    """Names the statements under it for `kernel.trace`. It makes no code, and orders nothing."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise refusal(f"the name of a region is a string that is not empty, not {name!r}")
        self.name = name

    @contextmanager
    def opened(self) -> Iterator[None]:
        trace = current()
        outer = trace.region_names
        trace.region_names = (*outer, self.name)
        try:
            yield
        finally:
            trace.region_names = outer


def assume(cond: Any) -> None:
    """Refuses a condition that is false at compile time, and otherwise does nothing."""
    if truth(plain(cond)) is False:
        raise refusal("this assumption is false")
