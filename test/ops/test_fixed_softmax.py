"""Long bfloat16 attention fixes each row's maximum early, and repeats the rows that outgrow it."""

from functools import partial

import pytest

import tilewright as tw
from tilewright.ops import tiling

from . import exact
from .exact import assert_near, assert_near_with_gradients, band, case, every_target, torch

pytestmark = pytest.mark.slow("sm_80|sm_100a")


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch, target):
    monkeypatch.setattr(tiling, "_pays_to_fix_top", lambda *_: True)


def heads(tensor, queries, keys, size=64, count=1):
    return [tensor(1, count, n, size, dtype=torch.bfloat16) for n in (queries, keys, keys)]


def with_jumps(q, k, jumps):
    """The scaled scores of each query rise by one of these, for the last third of the keys."""
    k[..., 0], k[..., -k.shape[2] // 3 :, 0] = 0, q.shape[3] ** 0.5
    q[..., 0] = q.new_tensor(jumps).repeat(q.shape[2])[: q.shape[2]]


@every_target
def test_scores_that_rise_by_any_amount(tensor):
    q, k, v = heads(tensor, 70, 300)
    with_jumps(q, k, [0, -3000, 30, 80, 98, 100, 104, 108, 112, 3000])
    out, lse = tw.ops.attention(q, k, v, True, return_lse=True)
    expected, expected_lse = exact.attention(q, k, v, band(70, 300, None, 0))
    assert_near(out, expected, roundings=2)
    assert torch.allclose(lse.double(), expected_lse, rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.slow(after=1)
def test_gradients_with_a_window_a_softcap_and_sinks(tensor, is_deterministic):
    options = {"softcap": 40.0}
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        assert_near_with_gradients(
            lambda *x: tw.ops.attention(*x[:3], True, window=150, sinks=x[3], **options),
            lambda *x: exact.attention(*x[:3], band(70, 300, 149, 0), sinks=x[3], **options)[0],
            [*heads(tensor, 70, 300), tensor(1)],
        )
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("value", [torch.finfo(torch.bfloat16).max, 2.0**-90])
def test_values_at_the_ends_of_their_range(tensor, value):
    q, k, v = heads(tensor, 20, 300)
    with_jumps(q, k, [0, 40])
    assert_near(
        tw.ops.attention(q, k, v.fill_(value)).double() / value, torch.ones_like(q), 1, q.dtype
    )


@pytest.mark.parametrize("size, scale", [(2.0**58, 2.0**-119), (2.0**-60, 9e36), (1.0, 2e-37)])
def test_scales_at_the_ends_of_their_range(tensor, size, scale):
    q, k, v = heads(tensor, 20, 300)
    results = tw.ops.attention(q * size, k * size, v, scale=scale, return_lse=True)
    expected = exact.attention(q * size, k * size, v, scale=scale)
    assert_near(results[0], expected[0])
    assert_near(results[1], expected[1], dtype=torch.float16)


def test_a_row_does_not_depend_on_the_rows_and_keys_after_it(tensor):
    q, k, v = heads(tensor, 40, 300)
    before = tw.ops.attention(q, k, v, True)
    q[..., 20:, :] *= 1000
    k[..., -20:, :] *= 1000
    after = tw.ops.attention(q, k, v, True)
    assert torch.equal(after[..., :20, :], before[..., :20, :])
    assert_near(after, exact.attention(q, k, v, band(40, 300, None, 0))[0])


def test_a_single_key_gives_its_exact_value(tensor):
    q, k, v = heads(tensor, 130, 130)
    assert torch.equal(tw.ops.attention(q, k, v, True, window=1), v)


@pytest.mark.slow
def test_rows_that_see_nothing_until_late_or_at_all(tensor):
    q, k, v = heads(tensor, 20, 400)
    mask = tensor(torch.arange(400) >= torch.arange(20)[:, None] * 25)
    out, lse = tw.ops.attention(q, k, v, mask=mask, return_lse=True)
    expected, expected_lse = exact.attention(q, k, v, mask)
    assert_near(out, expected)
    assert_near(lse, expected_lse, dtype=torch.float16)


@pytest.mark.parametrize(
    "size, queries, window",
    [
        case(size, *rest, gpu=True)
        for size in (64, 96, 128, 256)
        for rest in ((2500, None), (1111, 700))
    ],
)
def test_many_tiles(tensor, size, queries, window):
    q, k, v = heads(tensor, queries, 2600, size, count=9)
    with_jumps(q, k, [0] * 700 + [40, 200])
    assert_near_with_gradients(
        partial(tw.ops.attention, causal=True, window=window),
        lambda *x: exact.attention(*x, band(queries, 2600, window and window - 1, 0))[0],
        [q, k, v],
        roundings=8,
    )
