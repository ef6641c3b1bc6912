"""Ready-made layouts for `T.annotate_layout`."""

from __future__ import annotations

from typing import Any

from .language.buffers import buffer_of
from .language.layouts import Fragment, Layout, Swizzled, spans_of

__all__ = [
    "Fragment",
    "Layout",
    "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment",
    "make_half_bank_swizzled_layout",
    "make_linear_layout",
    "make_quarter_bank_swizzled_layout",
    "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]


def _swizzled(buffer: Any, span_bytes: int) -> Layout:
    return Swizzled(buffer_of(buffer, "what has a layout").shape, span_bytes)


def make_linear_layout(buffer: Any) -> Layout:
    """Row-major."""
    return _swizzled(buffer, 0)


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    """The widest hardware swizzle that the rows allow, or row-major if they allow none."""
    return _swizzled(buffer, max(spans_of(buffer_of(buffer, "what has a layout")), default=0))


def make_wgmma_swizzled_layout(
    buffer: Any, continuity: int | None = None, k_major: bool = True
) -> Layout:
    """The same as `make_swizzled_layout`, since wgmma reads every hardware swizzle."""
    return make_swizzled_layout(buffer)


def make_full_bank_swizzled_layout(buffer: Any) -> Layout:
    """The 128-byte swizzle."""
    return _swizzled(buffer, 128)


def make_half_bank_swizzled_layout(buffer: Any) -> Layout:
    """The 64-byte swizzle."""
    return _swizzled(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: Any) -> Layout:
    """The 32-byte swizzle."""
    return _swizzled(buffer, 32)


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    """Each of `threads` threads holds the whole fragment."""
    shape = buffer_of(buffer, "what has a layout").shape
    return Fragment(shape, forward_thread_fn=lambda *at: at[-1] * (threads > 1), replicate=threads)


def __getattr__(name: str) -> Any:
    advice = "write it as a `T.Fragment` or `T.Layout`, or leave the layout to inference"
    raise AttributeError(f"Tilewright has no `layout.{name}`: {advice}")
