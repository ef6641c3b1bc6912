"""A thread's own part of a fragment, as a row in the order of its registers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from tilewright_ir.attributes import ONE_COPY
from tilewright_ir.layout import Layout
from tilewright_ir.targets import WARPGROUP_THREADS, WGMMA_ROWS

from .allocation import scratch
from .buffers import Buffer, Cell, Storage, cell_of
from .layouts import Fragment
from .parallel import Parallel
from .places import refusal
from .scalars import static
from .trace import attribute, collective, current


@contextmanager
def in_registers(*places: Any) -> Iterator[list[Any]]:
    """The places, with each fragment or its first element as the thread's own part of it."""
    with ExitStack() as stack:
        own_part = cache(lambda storage: stack.enter_context(_own_part(storage)))
        pairs = zip(places, map(_fragment_of, places), strict=True)
        yield [place if storage is None else own_part(storage) for place, storage in pairs]


def _fragment_of(place: Any) -> Storage | None:
    if not isinstance(place, Buffer | Cell) or place.storage.space != "fragment":
        return None
    if any(static(index) != 0 for index in cell_of(place, "an operand").indices):
        raise refusal(
            f"which thread holds this element of `{place.storage.name}` depends on its layout",
            help="pass the whole fragment, or its first element",
        )
    return place.storage


@contextmanager
def _own_part(storage: Storage) -> Iterator[Buffer]:
    """A local copy, which is written back afterwards. The copies only rename registers."""
    collective(f"a use of the registers of `{storage.name}`")
    whole, layout = Buffer(storage), _layout_of(storage)
    digits = layout.in_register_order(whole.shape, f"`{storage.name}`")
    row = scratch("local", [digits.registers], storage.dtype, f"registers of {storage.name}")
    with _each(layout) as position:
        row[_register(digits, position)] = whole[position]
    yield row
    with _each(layout) as position:
        whole[position] = row[_register(digits, position)]


def _layout_of(storage: Storage) -> Fragment:
    if isinstance(storage.layout, Fragment):
        return storage.layout
    if not storage.takes_wgmma or storage.shape[0] != WGMMA_ROWS:
        raise refusal(
            f"the registers of the fragment `{storage.name}` have no order that code can rely on",
            help="give it a `T.Fragment` by `T.annotate_layout`, or pass a local buffer",
        )

    def place(i: Any, j: Any) -> tuple[Any, Any]:
        thread = i // 16 * WARPGROUP_THREADS // 4 + i % 8 * 4 + j % 8 // 2
        return thread, j // 8 * 4 + i % 16 // 8 * 2 + j % 2

    return Fragment(storage.shape, place)


@contextmanager
def _each(layout: Fragment) -> Iterator[tuple[Any, ...]]:
    with Parallel(*layout.shape, loop_layout=layout).indices() as position:
        nest = current().inner.nest
        assert nest is not None
        nest.scope.op.attributes[ONE_COPY] = attribute(True)
        yield tuple(position)


def _register(layout: Layout, position: tuple[Any, ...]) -> Any:
    number, place = 0, 1
    for digit in layout.register_digits:
        number += position[digit.dim] // digit.stride % digit.size * place
        place *= digit.size
    return number
