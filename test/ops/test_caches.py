"""Paged caches: writing them, and attending to them."""

import itertools

import pytest

import tilewright as tw

from . import exact
from .exact import assert_near, assert_near_with_gradients, band, case, every_target, torch

pytestmark = pytest.mark.slow("sm_80|sm_100a")

FP8 = torch.float8_e4m3fn


def paged(tensor, lengths, page_size, *shapes, dtype=torch.float16):
    """A table, and caches that hold NaN wherever no key lies."""
    counts = [-(-length // page_size) for length in lengths]
    pages = torch.randperm(sum(counts) + 1, generator=torch.Generator().manual_seed(0))
    table = torch.full((len(lengths), max(counts) + 1), int(pages[-1]), dtype=torch.int32)
    is_used = torch.zeros(len(pages), page_size, dtype=torch.bool)
    for row, own, length in zip(table, pages[:-1].split(counts), lengths, strict=True):
        row[: len(own)] = own
        is_used[own] = (torch.arange(len(own) * page_size) < length).view(-1, page_size)
    caches = [tensor(len(pages), page_size, *shape, dtype=torch.float32) for shape in shapes]
    for cache in caches:
        cache[~is_used] = torch.nan
    return tensor(table), *(cache.to(dtype) for cache in caches)


def reference(q, k, v, table, lengths, counts, reach=(None, 0), **options):
    results = []
    for queries, pages, length in zip(q.split(counts), table, lengths, strict=True):
        keys, values = (x.double()[pages].flatten(0, 1)[:length].transpose(0, 1) for x in (k, v))
        seen = band(len(queries), length, *reach)
        results.append(exact.attention(queries.transpose(0, 1), keys, values, seen, **options))
    return tuple(torch.cat(each, 1).transpose(0, 1) for each in zip(*results, strict=True))


def offsets_of(tensor, counts):
    return tensor([0, *itertools.accumulate(counts)])


@every_target
def test_decoding_with_skewed_lengths(tensor):
    lengths = [5, 0, 700, 64, 33]
    table, k, v = paged(tensor, lengths, 16, (1, 64), (1, 64))
    q, sinks = tensor(5, 3, 64), tensor(3)
    results = tw.ops.paged_attention(q, k, v, table, tensor(lengths), sinks=sinks, return_lse=True)
    for pair in zip(results, reference(q, k, v, table, lengths, 1, sinks=sinks), strict=True):
        assert_near(*pair, dtype=q.dtype)


@every_target
@pytest.mark.slow
def test_prefill_beside_decoding_from_an_fp8_cache(tensor):
    lengths, counts = [150, 300, 9, 40], [70, 1, 0, 3]
    table, k, v = paged(tensor, lengths, 32, (2, 64), (2, 48), dtype=FP8)
    q, v_scale = tensor(74, 6, 64), tensor([0.5, 2.0])
    options = {"window": 100, "softcap": 3.0, "k_scale": 0.5, "v_scale": v_scale}
    out = tw.ops.paged_attention(
        q, k, v, table, tensor(lengths), offsets_of(tensor, counts), **options
    )
    k, v = k.double() * 0.5, v.double() * v_scale[:, None]
    assert_near(out, reference(q, k, v, table, lengths, counts, (99, 0), softcap=3.0)[0])


@pytest.mark.parametrize(
    "target, size, value_size, dtype",
    [
        *(case(name, 96, 80, FP8) for name in ("sm_90a", "sm_80", "sm_100a")),
        *(
            case("sm_90a", size, value_size, dtype, gpu=True)
            for size, value_size in ((16, 16), (64, 32), (128, 128), (192, 128), (256, 256))
            for dtype in (FP8, torch.float8_e5m2)
        ),
    ],
    indirect=["target"],
)
def test_decoding_from_an_fp8_cache(tensor, size, value_size, dtype):
    lengths = [500, 7]
    table, k, v = paged(tensor, lengths, 16, (1, size), (1, value_size), dtype=dtype)
    q = tensor(2, 5, size, dtype=torch.bfloat16)
    out = tw.ops.paged_attention(q, k, v, table, tensor(lengths))
    assert_near(out, reference(q, k, v, table, lengths, 1)[0], roundings=2)


@pytest.mark.parametrize("page_size", [1, 24, 256])
@pytest.mark.slow(after=1)
def test_page_sizes_and_many_sequences(tensor, page_size):
    lengths = [300, *[3] * 69] if page_size == 24 else [300, 70]
    table, k, v = paged(tensor, lengths, page_size, (1, 64), (1, 64))
    q = tensor(len(lengths), 2, 64)
    out = tw.ops.paged_attention(q, k, v, table, tensor(lengths))
    assert_near(out, reference(q, k, v, table, lengths, 1)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "page_size, dtype",
    [(1, None), (2, FP8), (7, None), (16, None), (16, FP8), (48, None), (256, None)],
)
@pytest.mark.parametrize(
    "counts", [None, [3, 1, 1, 2] * 20, [700, 1, 1, 1500]], ids=["one", "few", "many"]
)
@pytest.mark.parametrize("heads, kv_heads, size", [(28, 4, 128), (8, 8, 64), (4, 2, 256)])
def test_large(tensor, page_size, dtype, counts, heads, kv_heads, size):
    lengths = [700, 9000, 1, 2047, *range(5, 3000, 40), 77][: len(counts or range(30))]
    shape = kv_heads, size
    table, k, v = paged(tensor, lengths, page_size, shape, shape, dtype=dtype or torch.bfloat16)
    q = tensor(sum(counts or [30]), heads, size, dtype=torch.bfloat16)
    out = tw.ops.paged_attention(
        q, k, v, table, tensor(lengths), counts and offsets_of(tensor, counts)
    )
    assert_near(out, reference(q, k, v, table, lengths, counts or 1)[0])


@pytest.mark.parametrize(
    "target, heads, queries, page_size, dtype",
    [
        *(case(name, 20, 1, 64, torch.bfloat16) for name in ("sm_90a", "sm_80", "sm_100a")),
        *(
            case("sm_90a", heads, queries, page_size, dtype, gpu=True)
            for heads, queries in ((16, 1), (16, 2), (128, 1), (128, 2))
            for page_size, dtype in ((1, torch.bfloat16), (16, FP8), (64, torch.bfloat16))
        ),
    ],
    indirect=["target"],
)
@pytest.mark.slow(after=1)
def test_latent_decoding(tensor, heads, queries, page_size, dtype):
    lengths = [3, 200] if heads == 20 else [3, 2000, 4097, 64]
    table, cache = paged(tensor, lengths, page_size, (1, 576), dtype=dtype)
    q = tensor(len(lengths), queries, heads, 576, dtype=torch.bfloat16)
    out = tw.ops.mla_decode(q.transpose(1, 2), cache[:, :, 0], tensor(lengths), page_table=table)
    expected = reference(q.flatten(0, 1), cache, cache[..., :512], table, lengths, queries)[0]
    assert_near(out.transpose(1, 2).flatten(0, 1), expected)
    ends = offsets_of(tensor, [queries] * len(lengths))
    if heads != 20:
        out = tw.ops.paged_attention(
            q.flatten(0, 1), cache[:, :, 0], None, table, tensor(lengths), ends
        )
        assert_near(out, expected)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.slow(after=1)
def test_ids_lengths_and_offsets_out_of_range_stay_inside_the_arrays(tensor, page_size):
    q, cache = tensor(9, 2, 64), tensor(3, page_size, 1, 64)
    table = tensor([[0, -1, 3, 2**32 + 1], [2**31 - 1, -(2**31), 1, 2], [0, 1, 2, 0]])
    lengths = tensor([2**40, 4 * page_size, -5])
    tw.ops.paged_attention(q, cache, cache, table, lengths, tensor([4, -2, 2**35, 7]))
    out = tw.ops.paged_attention(q, cache, cache, table, lengths, tensor([0, 4, 6, 8]))
    # A page that the cache lacks is all zeros, and so is the result of a token of no sequence.
    extended = torch.cat([cache, 0 * cache[:1]])
    table = torch.where((table >= 0) & (table < 3), table, 3)
    expected = reference(q[:8], extended, extended, table, [4 * page_size] * 2 + [0], [4, 2, 2])[0]
    assert_near(out, torch.cat([expected, 0 * q[8:]]))


@pytest.mark.parametrize("kind", [case("prefill"), case("latent"), case("decode", gpu=True)])
@pytest.mark.slow(after=1)
def test_gradients(tensor, kind):
    lengths, size = [20, 5], 576 if kind == "latent" else 64
    counts = [3, 2] if kind == "prefill" else [1, 1]
    table, k, v = paged(tensor, lengths, 16, (1, size), (1, size))
    offsets = offsets_of(tensor, counts) if kind == "prefill" else None

    def ours(q, k, v=None):
        k = k[:, :, 0] if v is None else k
        return tw.ops.paged_attention(q, k, v, table, tensor(lengths), offsets)

    def expected(q, k, v=None):
        return reference(q, k, k[..., :512] if v is None else v, table, lengths, counts)[0]

    inputs = [tensor(sum(counts), 2, size), k, v][: 2 if kind == "latent" else 3]
    assert_near_with_gradients(ours, expected, inputs)


def turned(x, cos, sin, positions, interleaved=False):
    pairs = cos.shape[1]
    c, s = (table.double()[positions][..., None, :] for table in (cos, sin))
    halves = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    first, second = halves if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    out = x.double().clone()
    out[..., first] = x[..., first] * c - x[..., second] * s
    out[..., second] = x[..., second] * c + x[..., first] * s
    return out


@pytest.mark.parametrize("interleaved, pairs", [(False, 20), (True, 8)])
def test_rotary_and_its_gradients(tensor, interleaved, pairs):
    positions = tensor([[5, 0, 1], [2, 2, 6]]) if interleaved else None
    assert_near_with_gradients(
        lambda *inputs: tw.ops.rotary(*inputs, positions, interleaved=interleaved),
        lambda *inputs: turned(*inputs, positions if interleaved else slice(3), interleaved),
        [tensor(2, 3, 5, 40), *tensor(2, 7, pairs, dtype=torch.float32)],
    )


@every_target
def test_rotary_with_the_cache_write(tensor):
    q, k, v = tensor(5, 10, 64).split([6, 2, 2], 1)
    (cos, sin), positions = tensor(2, 9, 32, dtype=torch.float32), tensor([8, 0, 1, 2, 3])
    k_cache, v_cache = (0 * tensor(3, 2, 4, 64).transpose(1, 2).half() for _ in "kv")
    slots, v_cache = tensor([11, -1, 2, 12, 2**32 + 5]), v_cache.to(FP8)
    out = tw.ops.rotary_and_cache(
        q, k, v, cos, sin, positions, k_cache, v_cache, slots, v_scale=0.5
    )
    assert_near(out, turned(q, cos, sin, positions))
    for cache, rows in ((k_cache, turned(k, cos, sin, positions)), (v_cache, 2 * v.double())):
        expected = rows.new_zeros(12, 2, 64)
        expected[[11, 2]] = rows[[0, 2]]
        assert_near(cache.flatten(0, 1), expected, 1)


def test_writing_a_latent_cache(tensor):
    k, cache = tensor(2, 576), 0 * tensor(2, 16, 576)
    assert tw.ops.write_cache(k, None, cache, None, tensor([17, 3])) is None
    assert torch.equal(cache.flatten(0, 1)[[17, 3]], k)
    assert cache.count_nonzero() == k.count_nonzero()
