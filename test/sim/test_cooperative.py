"""Barriers across a grid, and wmma, as nvcc compiles them."""

import numpy as np
import pytest

from tilewright import LaunchError, sim

from .kernels import aligned, kinds, small_integers
from .test_cuda import compiled


def launch(entry, *args, **options):
    return sim.run(compiled("cooperative.cu", "sm_90"), args, entry=entry, **options)


def rotate(grid, barriers=3, **options):
    x = np.arange(32 * grid, dtype=np.int32)
    return launch("rotate", x, 2, barriers, grid=grid, block=32, **options), x


@pytest.mark.parametrize("options", [{}, {"cooperative": True}, {"blocks": [0]}, {"budget": 1}])
def test_a_grid_barrier_orders_blocks_and_runs_them_all(options):
    report, x = rotate(20, **options)
    assert kinds(report) == []
    assert (x == np.roll(np.arange(640), -64)).all()


@pytest.mark.parametrize("barriers", [0, 1, 2])
def test_each_grid_barrier_is_needed(barriers):
    assert "race" in kinds(rotate(3, barriers)[0])


def test_the_steps_of_a_grid_barrier_grow_as_its_blocks():
    few, many = (rotate(grid)[0].launches[0].steps for grid in (4, 32))
    assert many < 10 * few


def test_a_grid_that_is_not_on_the_gpu_at_once_is_refused():
    with pytest.raises(LaunchError, match="its 33 blocks on the GPU at once, and 1 SM can hold 32"):
        rotate(33, sm_count=1)


def test_a_grid_barrier_traps_in_an_ordinary_launch():
    (finding,) = rotate(2, cooperative=False)[0].findings
    assert finding.rule == "trap"
    assert "unless the launch is cooperative" in finding.help


@pytest.mark.parametrize(
    ("syncs", "pitch", "rule"), [(1, 24, None), (0, 24, "data-race"), (1, 20, "misaligned")]
)
def test_wmma(syncs, pitch, rule):
    a, b = small_integers((32, 32), np.float16), small_integers((32, 16), np.float16, 1)
    c = aligned(np.zeros((32, 16), np.float32))
    report = launch("product", a, b, c, syncs, pitch, grid=1, block=64)
    assert {finding.rule for finding in report.findings} == {rule} - {None}
    assert rule or (c == a @ b + 1).all()
