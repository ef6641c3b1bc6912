"""Errors and remarks that point at the author's source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from mlir import ir

from .layout import Layout, Shape


@dataclass(frozen=True)
class Span:
    """A stretch of source. Lines and columns count from 1, and the end is exclusive."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def spans(location: ir.Location) -> tuple[Span, ...]:
    """The place that a location names, then the calls that led there."""
    if location.is_a_callsite():
        return spans(location.callee) + spans(location.caller)
    if location.is_a_name():
        return spans(location.child_loc)
    if location.is_a_fused():
        return next(filter(None, map(spans, location.locations)), ())
    if not location.is_a_file():
        return ()
    start, end = (location.start_line, location.start_col), (location.end_line, location.end_col)
    return (Span(location.filename, *start, *end),)


def region_names(location: ir.Location) -> tuple[str, ...]:
    """Those of the `T.region`s around a place, outermost first."""
    if location.is_a_name():
        return (location.name_str, *region_names(location.child_loc))
    if location.is_a_fused():
        return next((region_names(each) for each in location.locations if spans(each)), ())
    return ()


def place(op: ir.OpView) -> str:
    """`file:line` of an op, for use inside a message."""
    return next(map(str, spans(op.location)), "an unknown place")


class KernelError(Exception):
    """The kernel is ill-formed or does not fit. It outlives the IR that it speaks of."""

    def __init__(
        self, location: ir.Location, message: str, notes: Sequence[str] = (), help: str = ""
    ) -> None:
        super().__init__(message)
        self.spans = spans(location)
        self.message = message
        self.notes = tuple(notes)
        self.help = help


@dataclass(frozen=True)
class NamedLayout:
    """The layout of one value of the fragment `name`."""

    name: str
    shape: Shape
    layout: Layout


@dataclass(frozen=True)
class Remark:
    """A decision that a pass took or declined, with its reason."""

    spans: tuple[Span, ...]
    topic: str
    text: str
    taken: bool = True
    layout: NamedLayout | None = None
    help: str = ""
    """For a declined one, the way out."""
    cost: float = 0.0
    """For a declined one, an estimate of the share of the kernel's speed that is lost."""


_collected: ContextVar[list[Remark] | None] = ContextVar("remarks", default=None)


@contextmanager
def collect_remarks() -> Iterator[list[Remark]]:
    remarks: list[Remark] = []
    token = _collected.set(remarks)
    try:
        yield remarks
    finally:
        _collected.reset(token)


def remark(
    op: ir.OpView,
    topic: str,
    text: str,
    *,
    taken: bool = True,
    layout: NamedLayout | None = None,
    help: str = "",
    cost: float = 0.0,
) -> None:
    if (remarks := _collected.get()) is not None:
        remarks.append(Remark(spans(op.location), topic, text, taken, layout, help, cost))
