"""TileLang's hints that have nothing to tell this compiler. Each is accepted and does nothing."""

from __future__ import annotations

from typing import Any


def no_set_max_nreg() -> None:
    """Registers are moved between warpgroups only by `set_max_nreg`, or for an added producer."""


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """The compiler computes the budget of the producer that it adds."""


def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    """The compiler computes the budget of the consumers of the producer that it adds."""


def annotate_l2_hit_ratio(l2_hit_ratio_map: Any) -> None:
    """No part of L2 is set aside."""


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Each launch checks which arguments overlap."""


def tma_store_arrive() -> None:
    """`tma_copy` commits its own group."""


def ldg(value: Any, index: Any = None) -> Any:
    """Every tensor that a kernel does not write is read through the read-only cache."""
    return value if index is None else value[index]


def evaluate(value: Any) -> None:
    """A call takes effect where it stands."""
