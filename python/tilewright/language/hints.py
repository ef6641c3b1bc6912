"""The `annotations` of copies and loops, which are hints unless they stand for a keyword."""

from __future__ import annotations

from typing import Any

from .places import refusal

_KEYWORDS = {
    "barrier": "`barrier=` of `T.tma_copy`",
    "cluster_mask": "`cluster_mask=` of `T.copy_cluster`",
    "dst_block": "`dst_block=` of `T.copy_cluster`",
    "leader_scope_threads": "`leader_scope_threads=`",
    "parallel_loop_layout": "`loop_layout=`",
}


def only_hints(given: Any) -> None:
    """Refuses those that could change a result."""
    for key in _KEYWORDS.keys() & set(given or ()):
        raise refusal(f"the annotation {key!r} would be ignored", help=f"use {_KEYWORDS[key]}")
