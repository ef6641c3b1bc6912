"""The objects that a `functools.lru_cache` holds, which its callers share and may change."""

from __future__ import annotations

import gc
import itertools
from typing import Any

from .libraries import is_library, is_ours
from .objects import is_value
from .reads import is_fixed


def cached_results(function: Any) -> list[Any]:
    """Those that can change, in an order that a hit does not alter."""
    held = gc.get_referents(function)
    table = [each for each in held if type(each) is dict and each is not vars(function)][-1]
    if function.cache_info().maxsize is None:
        results = list(table.values())
    else:
        # The table holds links, and the collector is shown each link's key and then its result.
        keys = set(map(id, table))
        results = [result for key, result in itertools.pairwise(held) if id(key) in keys]
    return sorted(filter(_can_change, results), key=id)


class CachedResults:
    """`cached_results` for a guard. A cache of plain data is searched only after a miss."""

    def __init__(self) -> None:
        self._plain_at: tuple[int, ...] | None = None

    def __call__(self, function: Any) -> list[Any]:
        if (counts := function.cache_info()[1:]) == self._plain_at:
            return []
        results = cached_results(function)
        self._plain_at = None if results else counts
        return results


def _can_change(value: Any) -> bool:
    if is_fixed(value) or is_ours(value):
        return False
    is_like_number = isinstance(value, type) or (is_value(value) and not isinstance(value, tuple))
    return not (is_like_number and is_library(value))
