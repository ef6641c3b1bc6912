"""Objects that hold a kernel's state while it is traced, such as the order of its tiles."""

from __future__ import annotations

import inspect
from typing import Any, TypeVar

import tilewright.language as T
from tilewright.compat.devices import get_num_sms
from tilewright.language.places import refusal
from tilewright.language.scalars import static_int

__all__ = ["BaseTileScheduler", "PersistentTileScheduler", "meta_class"]

_Class = TypeVar("_Class", bound=type)


def meta_class(cls: _Class) -> _Class:
    """Makes a macro of each method, so that it can branch on run-time values."""
    for name, member in list(vars(cls).items()):
        if inspect.isfunction(member) and not name.startswith("__"):
            setattr(cls, name, T.macro(member))
    return cls


def _state(name: str) -> property:
    return property(lambda scheduler: scheduler._cell(name)[0])


class BaseTileScheduler:
    """A cursor over numbered tiles. A subclass sets `_total_tiles`, and says where each one is."""

    m_idx, n_idx = _state("m_idx"), _state("n_idx")
    linear_idx, current_iter = _state("linear_idx"), _state("current_iter")

    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._total_tiles: Any = 0
        for field in ("m_idx", "n_idx", "linear_idx", "current_iter") if stateful else ():
            setattr(self, f"_{field}", T.alloc_var(T.int32))

    def _cell(self, field: str) -> Any:
        if not hasattr(self, f"_{field}"):
            raise refusal(
                "this scheduler has no state", help="use `coord`, or drop `stateful=False`"
            )
        return getattr(self, f"_{field}")

    def _move(self, tile: Any, trips: Any) -> None:
        self._cell("linear_idx")[0], self._cell("current_iter")[0] = tile, trips
        self.update_current_idx(self.linear_idx)

    def update_current_idx(self, linear_idx: Any) -> None:
        raise refusal("a scheduler needs an `update_current_idx` of its own")

    def init(self, linear_init: Any) -> None:
        self._move(linear_init, 0)

    def next_tile(self, step: Any) -> None:
        self._move(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Workers take turns at the tiles, which are numbered in panels of `swizzle_size` columns.

    Without `column_major` the panels are of rows. A row stands for a cluster of blocks.
    """

    def __init__(
        self,
        num_m_tiles: Any,
        num_n_tiles: Any,
        num_workers: Any = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful)
        self.swizzle_size = static_int(swizzle_size, "`swizzle_size`", 1)
        self.cluster_size = static_int(cluster_size, "`cluster_size`", 1)
        self.num_workers = get_num_sms() // cluster_size if num_workers is None else num_workers
        rows, self._order = T.ceildiv(num_m_tiles, cluster_size), 1 if column_major else -1
        self._length, self._breadth = (rows, num_n_tiles)[:: self._order]
        self._total_tiles = rows * num_n_tiles

    def coord(self, tile_id: Any) -> tuple[Any, ...]:
        """Its row and column. The last panel may be narrower."""
        whole = self._length * self.swizzle_size
        edge, place = tile_id // whole * self.swizzle_size, tile_id % whole
        width = T.clamp(self._breadth - edge, 1, self.swizzle_size)
        return (place // width, edge + place % width)[:: self._order]

    def update_current_idx(self, linear_idx: Any) -> None:
        self._cell("m_idx")[0], self._cell("n_idx")[0] = self.coord(linear_idx)

    def init(self, worker_id: Any) -> None:
        super().init(worker_id)

    def next_tile(self, step: Any = None) -> None:
        super().next_tile(self.num_workers if step is None else step)
