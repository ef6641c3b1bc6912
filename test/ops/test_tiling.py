"""Every tile that an operator can pick must compile, fit and give the right result."""

import itertools

import numpy as np
import pytest

import tilewright as tw
from tilewright.ops import product_tiling, tiling
from tilewright.ops.product_model import Product, idle_partners

HOPPER = tiling.Chip(132, 227 * 1024, True)
SMALL = tiling.Chip(28, 99 * 1024, False)


@pytest.mark.parametrize("chip", [HOPPER, SMALL, HOPPER._replace(has_tensor_memory=True)])
def test_every_product_gets_tiles_that_fit(chip):
    sizes = itertools.product((0, 1, 100, 5000), (8, 100_000), (0, 64, 9000))
    kinds = [(2, False, False), (1, False, False), (1, True, False), (1, True, True)]
    for (m, n, k), (size, promote, blocked) in itertools.product(sizes, kinds):
        for majors in ((True, True), (False, False)):
            tiles = product_tiling.fastest(
                Product(m, n, k, 1, size, majors, promote, blocked), chip
            )
            assert tiles.stages > 1
            assert (tiles.m + tiles.n) * tiles.k * size * tiles.stages < chip.shared_bytes
            assert not blocked or (128 % tiles.n, tiles.k % 128) == (0, 0)


def test_k_is_split_only_where_tiles_are_few():
    assert product_tiling.fastest(Product(16, 768, 8192), HOPPER).splits > 1
    assert product_tiling.fastest(Product(4096, 4096, 8192), HOPPER).splits == 1


def test_b_streams_only_if_it_is_read_once_and_would_not_stay_in_l2():
    assert product_tiling.fastest(Product(16, 28672, 4096), HOPPER).streams_b
    assert not product_tiling.fastest(Product(16, 2048, 4096), HOPPER).streams_b
    assert not product_tiling.fastest(Product(4096, 28672, 4096), HOPPER).streams_b


def test_thin_tiles_on_most_sms_leave_room_for_the_next_kernel():
    def stages(m, n, k):
        return product_tiling.fastest(Product(m, n, k), HOPPER).stages

    assert stages(8, 7168, 2048) == 5
    assert stages(8, 4096, 4096) == stages(32, 7168, 2048) == stages(8, 7168, 1024) == 8


def test_tiles_narrow_to_fill_one_wave():
    tiles = product_tiling.fastest(Product(1024, 3584, 8192), HOPPER)
    assert 120 < tw.cdiv(1024, tiles.m) * tw.cdiv(3584, tiles.n) <= 132


def test_tiles_take_an_odd_height_to_fill_one_wave():
    tiles = product_tiling.fastest(Product(416, 8192, 4096), HOPPER)
    assert tiles.m % 64
    assert tw.cdiv(416, tiles.m) * tw.cdiv(8192, tiles.n) == 128


def test_a_result_that_turns_in_shared_memory_has_room_beside_the_rings():
    every = product_tiling.candidates(Product(5000, 8192, 4096), HOPPER)
    turned = [tiles for tiles in every if tiles.m % 64 and tiles.m > 64]
    assert turned
    for m, n, k, stages, *_ in turned:
        assert 2 * ((m + n) * k * stages + m * n) < HOPPER.shared_bytes


def test_the_idle_partners_of_an_odd_axis_never_add_a_wave():
    for tiles in product_tiling.candidates(Product(777, 4096, 11008), HOPPER):
        rows, columns = tw.cdiv(777, tiles.m), tw.cdiv(4096, tiles.n)
        if (tiles.m, tiles.n, tiles.splits) == (128, 112, 1):
            assert rows * columns <= 2 * 132 < rows * (columns + 1)
            assert not tiles.panel
            return
    pytest.fail("the tile is no candidate")


def test_blocks_that_share_the_last_wave_are_not_given_many_idle_partners():
    for n in range(8192, 20000, 1408):
        problem = Product(384, n, 12288)
        tiles = product_tiling.fastest(problem, HOPPER)
        assert not (tiles.shares_last_wave and tiles.panel) or idle_partners(problem, tiles) < 4


def every_tile():
    problems = Product(16, 4096, 64), Product(16, 10**6, 64), Product(2048, 10**5, 64)
    found = {
        tiles._replace(stays_inside=True)
        for each in problems
        for tiles in product_tiling.candidates(each, HOPPER)
    }
    simulated = {(96, 128), (64, 256), (128, 144), (208, 128), (256, 160)}
    for tiles in sorted(found):
        is_simulated = tiles[:2] in simulated and (tiles.panel or tiles.m < 128)
        name = "-".join(map(str, tiles))
        yield pytest.param(tiles, marks=[] if is_simulated else [pytest.mark.gpu], id=name)


@pytest.mark.parametrize("tiles", list(every_tile()))
@pytest.mark.slow(after=4)
def test_product_tiles(monkeypatch, normal, assert_close, tiles):
    monkeypatch.setattr(product_tiling, "fastest", lambda *_: tiles)
    a, b, bias = normal(tiles.m + 3, 136), normal(tiles.n + 8, 136), normal(tiles.n + 8)
    assert_close(tw.ops.matmul(a, b.T, bias), a.astype(np.float64) @ b.T + bias)
