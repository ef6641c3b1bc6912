"""Tile schedulers, and classes that hold a kernel's state."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T


def in_panels(length, breadth, width):
    panels = [range(edge, min(edge + width, breadth)) for edge in range(0, breadth, width)]
    return [(along, across) for panel in panels for along in range(length) for across in panel]


@pytest.mark.parametrize(("width", "column_major"), [(1, True), (2, True), (2, False)])
def test_workers_take_turns_at_the_tiles(launch, width, column_major):
    @T.prim_func
    def main(out: T.Tensor((3, 5), "int32")):
        with T.Kernel(4, threads=32) as worker:
            tiles = T.PersistentTileScheduler(6, 5, 4, width, column_major, cluster_size=2)
            tiles.init(worker)
            while tiles.valid():
                out[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 100 + tiles.linear_idx
                tiles.next_tile()

    order = in_panels(3, 5, width) if column_major else [p[::-1] for p in in_panels(5, 3, width)]
    expected = np.zeros((3, 5), np.int32)
    for number, place in enumerate(order):
        expected[place] = number // 4 * 100 + number
    assert_array_equal(launch(main, out_idx=0), expected)


def test_a_scheduler_without_state_only_gives_coordinates(launch):
    def kernel(starts):
        @T.prim_func
        def main(out: T.Tensor((6, 2), "int32")):
            with T.Kernel(6, threads=32) as tile:
                tiles = T.PersistentTileScheduler(2, 3, swizzle_size=2, stateful=False)
                if starts:
                    tiles.init(tile)
                out[tile, 0], out[tile, 1] = tiles.coord(tile)

        return main

    assert_array_equal(launch(kernel(False), out_idx=0), in_panels(2, 3, 2))
    with pytest.raises(tw.CompileError, match="this scheduler has no state"):
        tw.compile(kernel(True))


def test_a_scheduler_of_the_authors_branches_at_run_time(launch):
    @T.meta_class
    class Snake(T.BaseTileScheduler):
        def __init__(self):
            super().__init__()
            self._total_tiles = 12

        def update_current_idx(self, tile):
            self._m_idx[0] = tile // 4
            if tile // 4 % 2:
                self._n_idx[0] = 3 - tile % 4
            else:
                self._n_idx[0] = tile % 4

    @T.prim_func
    def main(out: T.Tensor((3, 4), "int32")):
        with T.Kernel(2, threads=32) as worker:
            tiles = Snake()
            tiles.init(worker)
            while tiles.valid():
                out[tiles.m_idx, tiles.n_idx] = tiles.linear_idx
                tiles.next_tile(2)

    assert_array_equal(launch(main, out_idx=0), [[0, 1, 2, 3], [7, 6, 5, 4], [8, 9, 10, 11]])
