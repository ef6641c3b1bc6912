"""The form of a measurement: a piece of work, its peer and its float64 reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import tilewright as tw

_ROTATED_BYTES = 150 << 20
"""Three times an H100's L2 cache."""
_MOST_SETS = 24


@dataclass(frozen=True)
class Contest:
    ours: Callable[..., Any]
    peer: Callable[..., Any]
    inputs: Sequence[Sequence[Tensor]]
    """Sets of arguments, which are used in turn so that none stays in L2."""
    expected: Callable[..., Any]
    """Takes the first set, with its floats in float64."""
    flops: float = 0
    moved_bytes: float = 0
    tolerance: float = 3e-3
    part: Callable[[Tensor], Tensor] = lambda whole: whole
    """What is checked of every argument and result, where the whole would not fit in float64."""
    is_capturable: bool = True
    """If not, each call is timed alone, behind a pause that hides the host's work."""


@dataclass(frozen=True)
class Suite:
    title: str
    peer: str
    contests: dict[str, Callable[[], Contest]]
    needs: str = "torch"
    """The peer's module. Without it the suite is skipped."""


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def rotated(make: Callable[[], Sequence[Tensor]]) -> list[Sequence[Tensor]]:
    first = make()
    count = min(tw.cdiv(_ROTATED_BYTES, sum(x.nbytes for x in first)), _MOST_SETS)
    return [first, *(make() for _ in range(count - 1))]
