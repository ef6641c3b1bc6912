"""TileLang's hints that have nothing to tell this compiler. Each is accepted and does nothing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

__all__ = [
    "__ldg",
    "annotate_consumer_reg_alloc",
    "annotate_l2_hit_ratio",
    "annotate_producer_reg_dealloc",
    "annotate_restrict_buffers",
    "disable_warp_group_reg_alloc",
    "evaluate",
    "likely",
    "meta_var",
    "no_set_max_nreg",
    "prefetch_l1",
    "prefetch_l2",
    "prefetchu_l1",
    "reads",
    "sblock",
    "sblock_attr",
    "writes",
]


def no_set_max_nreg() -> None:
    """Registers are moved between warpgroups only by `set_max_nreg`, or for an added producer."""


disable_warp_group_reg_alloc = no_set_max_nreg


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """The compiler computes the budget of the producer that it adds."""


def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    """The compiler computes the budget of the consumers of the producer that it adds."""


def annotate_l2_hit_ratio(l2_hit_ratio_map: Any) -> None:
    """No part of L2 is set aside."""


def annotate_restrict_buffers(*buffers: Any) -> None:
    """Each launch checks which arguments overlap."""


def __ldg(value: Any, index: Any = None) -> Any:
    """Every tensor that a kernel does not write is read through the read-only cache."""
    return value if index is None else value[index]


def evaluate(value: Any) -> Any:
    """A call takes effect where it stands."""
    return value


def likely(cond: Any) -> Any:
    """Branches carry no weights."""
    return cond


def prefetch_l2(addr: Any, eviction_policy: str | None = None) -> None:
    """The compiler decides which loads start early."""


prefetch_l1 = prefetchu_l1 = prefetch_l2


def meta_var(value: Any) -> Any:
    """Every Python value stays one."""
    return value


def sblock(name: str = "") -> AbstractContextManager[None]:
    """A block of TVM's without axes is only a scope."""
    return nullcontext()


def reads(*regions: Any) -> None:
    """The compiler finds what a block touches."""


writes = reads


def sblock_attr(attrs: Any) -> None:
    """A buffer takes registers or memory only while it is live."""
