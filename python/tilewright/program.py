"""What the language hands to the runtime: kernels as IR, and how to call them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from tilewright.symbolic import maximum


class SizeExpression(Protocol):
    """An integer computed from `T.dynamic` sizes and scalar arguments. `str` spells it."""

    @property
    def symbol(self) -> str | None:
        """The name, if this is nothing but one size or argument."""

    def evaluate(self, values: Mapping[str, int]) -> int: ...

    def unknown(self, known: Collection[str]) -> str | None:
        """The one other size in it, if `invert` can find that size from the whole."""

    def invert(self, total: int, values: Mapping[str, int]) -> int:
        """What the `unknown` size must be for this to come to `total`, rounded down."""


Size = int | SizeExpression


def implied_sizes(
    equations: Sequence[tuple[Size, int]], values: Mapping[str, int]
) -> Iterator[tuple[int, str, int]]:
    """The sizes beyond `values` that follow from expressions and their totals.

    Each comes with the number of its equation. A total that no size gives yields a near one, so
    the caller must still compare.
    """
    known, count = dict(values), -1
    while count < (count := len(known)):
        for number, (size, total) in enumerate(equations):
            if not isinstance(size, int) and (name := size.unknown(known)):
                with suppress(ArithmeticError, ValueError):
                    known[name] = maximum(size.invert(total, known), 0)
                    yield number, name, known[name]


@dataclass(frozen=True)
class TensorParam:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    """In elements. None means row-major."""
    source: Literal["argument", "output", "scratch"] = "argument"
    """The caller passes an argument; the launch allocates the others."""
    is_cleared: bool = False
    """Whether each call fills it with zeros before its first kernel."""
    packs: str = ""
    """The type of which each byte holds two, if any. Any array of bytes may then be passed."""

    @property
    def stored_type(self) -> str:
        """That of an element of its array, which may be a pair."""
        return f"{self.packs}_x2" if self.packs in ("int4", "float4_e2m1fn") else self.dtype.name


@dataclass(frozen=True)
class ScalarParam:
    name: str
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class KernelCall:
    """One launch of the `tile.kernel` named `symbol`."""

    symbol: str
    grid: tuple[Size, ...]
    arguments: tuple[str, ...]
    """For each argument of the kernel, the name of a parameter or of a dynamic size."""
    is_cooperative: bool = False
    """Its blocks wait for each other, so all must run at once."""


@dataclass(frozen=True)
class Program:
    name: str
    params: tuple[TensorParam | ScalarParam, ...]
    calls: tuple[KernelCall, ...]
    ir: str
    """A module of `tile.kernel` ops, printed with locations."""
    returns: tuple[str, ...] = ()
    """The tensors that a call gives back, in order."""
    reinterprets: bool = True
    """Whether a kernel may view a buffer with another shape or element type."""

    @property
    def cleared(self) -> list[str]:
        """The tensors from `T.zeros`."""
        return [p.name for p in self.params if isinstance(p, TensorParam) and p.is_cleared]

    @property
    def sizes(self) -> list[Size]:
        """All in its shapes, strides and grids."""
        tensors = [param for param in self.params if isinstance(param, TensorParam)]
        rows = [(*param.shape, *(param.strides or ())) for param in tensors]
        return [size for row in (*rows, *(call.grid for call in self.calls)) for size in row]
