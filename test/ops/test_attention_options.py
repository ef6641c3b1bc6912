"""Masks, scores and the other options of attention, forward and backward."""

import itertools
from functools import partial

import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.ops.kernels import attention_backward

from . import exact
from .exact import (
    assert_near,
    assert_near_with_gradients,
    band,
    case,
    every_target,
    torch,
)

pytestmark = pytest.mark.slow("sm_80|sm_100a")


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def heads(tensor, queries, keys, size=64, value_size=64, batch=1, counts=(2, 1), **kind):
    shapes = (counts[0], queries, size), (counts[1], keys, size), (counts[1], keys, value_size)
    return [tensor(batch, *shape, **kind) for shape in shapes]


@every_target
def test_window_softcap_sinks_narrow_values_and_log_sum_exp_together(tensor):
    def ours(q, k, v, sinks):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        options = {"window": 70, "softcap": 2.0, "sinks": sinks, "return_lse": True}
        out, lse = tw.ops.attention(q, k, v, True, layout="bshd", **options)
        assert out.is_contiguous()
        return out.transpose(1, 2), lse

    def reference(q, k, v, sinks):
        return exact.attention(q, k, v, band(150, 270, 69, 0), softcap=2.0, sinks=sinks)

    assert_near_with_gradients(ours, reference, [*heads(tensor, 150, 270, 64, 40), tensor(2)])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "size, value_size", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 64)]
)
@pytest.mark.parametrize("window", [(300, 0), (17, 130), (None, 5), (64, None)])
def test_windows(tensor, size, value_size, window):
    inputs = heads(tensor, 777, 1100, size, value_size, 2, (16, 4), dtype=torch.bfloat16)
    assert_near_with_gradients(
        partial(tw.ops.attention, window=window),
        lambda *inputs: exact.attention(*inputs, band(777, 1100, *window))[0],
        inputs,
    )


def packed_band(ends, key_ends, queries, keys, *reach):
    seen = torch.zeros(queries, keys, dtype=torch.bool)
    for a, b, c, d in zip(ends, ends[1:], key_ends, key_ends[1:], strict=False):
        seen[a:b, c:d] = band(b - a, d - c, *reach)
    return seen


def check_packed(tensor, ends, key_ends, size, causal, window):
    queries, keys = ends[-1] + 9, key_ends[-1] + 3
    seen = packed_band(ends, key_ends, queries, keys, window and window - 1, 0 if causal else None)

    def reference(*inputs):
        out, lse = exact.attention(*(x.transpose(0, 1) for x in inputs), seen)
        return out.transpose(0, 1), lse

    def ours(q, k, v):
        offsets = tensor(ends), tensor(key_ends).int()
        return tw.ops.packed_attention(
            q, k, v, *offsets, causal=causal, window=window, return_lse=True
        )

    inputs = tensor(queries, 2, size), tensor(keys, 1, size), tensor(keys, 1, size)
    assert_near_with_gradients(ours, reference, inputs)


@every_target
def test_packed_sequences_with_empty_ones_and_a_tail(tensor):
    check_packed(tensor, [0, 5, 5, 150, 170, 175], [0, 9, 20, 280, 290, 290], 64, True, None)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("causal, window", [(False, None), (True, None), (True, 200)])
def test_long_packed_sequences(tensor, size, causal, window):
    ends = [0, 1, 700, 701, 829, 2900, 3000, 9000]
    check_packed(tensor, ends, ends, size, causal, window)


@pytest.mark.parametrize("tokens", [case(300), case(70_000, gpu=True)])
@pytest.mark.slow
def test_gradients_of_packed_sequences_in_sections_of_heads(monkeypatch, tensor, tokens):
    """The long tiles come last, and the second section has a head less than the first."""
    monkeypatch.setattr(attention_backward, "_SECTION_BLOCKS", tw.cdiv(tokens, 128) * 3 // 2)
    ends = [*range(0, tokens - 150, 128), tokens]

    def reference(*inputs):
        parts = [[x[a:b].transpose(0, 1) for x in inputs] for a, b in itertools.pairwise(ends)]
        return torch.cat([exact.attention(*part)[0] for part in parts], 1).transpose(0, 1)

    ours = partial(tw.ops.packed_attention, offsets=tensor(ends))
    assert_near_with_gradients(ours, reference, list(tensor(3, tokens, 3, 64)))


def test_offsets_that_make_no_sense_stay_inside_the_arrays(tensor):
    q, offsets = tensor(70, 1, 64), tensor([50, -7, 2**40, 3, 900])
    assert tw.ops.packed_attention(q, q, q, offsets, causal=True).isfinite().all()


def left_padding(tensor, pads, keys):
    return (tensor(torch.arange(keys)) >= tensor(pads)[:, None])[:, None, None]


@every_target
@pytest.mark.slow
def test_a_padding_mask_and_a_bias(tensor):
    mask = left_padding(tensor, [0, 135], 160)
    assert_near_with_gradients(
        lambda q, k, v, bias: tw.ops.attention(q, k, v, True, mask=mask, bias=bias),
        lambda q, k, v, bias: exact.attention(
            q, k, v, mask.cpu() & band(40, 160, None, 0), bias=bias
        )[0],
        [*heads(tensor, 40, 160, batch=2, counts=(1, 1)), tensor(40, 160)],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 4, 333, 517), (4, 1, 517), (2, 1, 333, 517), (517,)])
@pytest.mark.parametrize(
    "size, dtype", [(64, torch.float32), (128, torch.float16), (256, torch.float32)]
)
def test_biases_and_masks_that_broadcast(tensor, shape, size, dtype):
    mask, hidden = tensor(*shape) > -0.5, torch.where(tensor(*shape) > 1, -torch.inf, 0).to(dtype)
    assert_near_with_gradients(
        lambda q, k, v, bias: tw.ops.attention(q, k, v, mask=mask, bias=bias + hidden),
        lambda q, k, v, bias: exact.attention(q, k, v, mask, bias=bias + hidden)[0],
        [*heads(tensor, 333, 517, size, size, 2, (4, 2)), tensor(*shape, dtype=dtype)],
    )


def test_few_queries_with_a_mask(tensor):
    (q, k, v), mask = heads(tensor, 2, 300, batch=2), left_padding(tensor, [300, 135], 300)
    assert_near(tw.ops.attention(q, k, v, mask=mask), exact.attention(q, k, v, mask)[0])


def same_document(ids, batch, head, query, key):
    return ids[query] == ids[key]


def bent(score, batch, head, query, key, slopes):
    return T.if_then_else(score > 0, T.log1p(score), score) + slopes[head] * (key - query)


def check_functions(tensor, ends, size):
    length, slopes = ends[-1], tensor([0.01, 0.03])
    positions = tensor(torch.arange(length))
    ids = torch.searchsorted(tensor(ends), positions, right=True)
    inputs = heads(tensor, length, length, size, size)
    mask = tw.ops.block_mask(partial(same_document, ids), *inputs[:2], causal=True)

    def score(scores):
        distances = slopes[:, None, None] * (positions - positions[:, None])
        return torch.where(scores > 0, scores.clamp_min(0).log1p(), scores) + distances

    seen = (ids == ids[:, None]).tril()
    assert_near_with_gradients(
        partial(tw.ops.attention, mask=mask, score=partial(bent, slopes=slopes)),
        lambda *inputs: exact.attention(*inputs, seen, score=score)[0],
        inputs,
    )
    return mask


@every_target
def test_users_functions_and_the_blocks_that_they_leave(tensor):
    mask = check_functions(tensor, [0, 256, 270], 64)
    assert mask.by_queries.shape[:2] == (1, 1)
    assert mask.by_queries[0, 0, :, :2].tolist() == [[1, 1], [1, 2], [1, 1]]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
def test_users_functions_on_long_sequences(tensor, size):
    check_functions(tensor, [0, 700, 701, 829, 2900, 5000], size)


@pytest.mark.slow
def test_dead_blocks_are_not_read_and_a_function_is_followed_as_it_changes(tensor):
    (q, k, v), limit = heads(tensor, 20, 300), 0
    v[:, :, 128:] = torch.nan

    def is_early(batch, head, query, key):
        return key < limit + head

    for limit in (100, 7):
        seen = torch.arange(128) < limit + torch.arange(2)[:, None, None]
        expected = exact.attention(q, k[:, :, :128], v[:, :, :128], seen)[0]
        assert_near(tw.ops.attention(q, k, v, mask=is_early), expected)


@every_target
def test_dropout_drops_the_same_weights_in_both_passes(tensor):
    q, k, v = heads(tensor, 70, 64)
    options = {"dropout": 0.25, "seed": 2**40 + 5}
    identity = tensor(torch.eye(64).half()[None, None])
    kept = tw.ops.attention(q, k, identity, return_lse=True, **options)[0] != 0
    assert abs(kept.double().mean() - 0.75) < 0.02
    assert abs((kept[0, 0] == kept[0, 1]).double().mean() - 0.625) < 0.03
    assert_near_with_gradients(
        partial(tw.ops.attention, **options),
        lambda *inputs: exact.attention(*inputs, kept=kept / 0.75)[0],
        [q, k, v],
    )


def test_dropout_follows_pytorchs_generator(tensor):
    def draw(seed):
        torch.manual_seed(seed)
        return [tw.ops.attention(q, k, v, dropout=0.25, return_lse=True)[0] for _ in range(2)]

    q, k, v = heads(tensor, 70, 64)
    first, again = draw(3), draw(3)
    assert all(map(torch.equal, first, again))
    assert not torch.equal(*first)


@pytest.mark.parametrize(
    "target, masked",
    [case("sm_90a", 1), case("sm_90a", 30000), case("sm_80", 30000), case("sm_100a", 30000)],
    indirect=["target"],
)
@pytest.mark.slow(after=1)
def test_a_deterministic_backward_pass_is_right_beside_huge_hidden_keys(
    tensor, deterministic, masked
):
    q, k, v = heads(tensor, 70, 150, counts=(1, 1))
    k[:, :, :5], v[:, :, :5] = (x[:, :, :5].sign() * masked for x in (k, v))
    assert_near_with_gradients(
        partial(tw.ops.attention, causal=True, window=76),
        lambda *inputs: exact.attention(*inputs, band(70, 150, 75, 0))[0],
        [q, k, v],
    )


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("kind", ["plain", "causal", "bias", "score", "steep"])
def test_a_deterministic_backward_pass_repeats_its_bits(tensor, deterministic, size, kind):
    inputs = heads(tensor, 1500, 2100, size, size, 2, (8, 2), dtype=torch.bfloat16)
    inputs += [tensor(8, 1, 2100, dtype=torch.float32)] * (kind in ("bias", "steep"))
    if kind == "steep":
        inputs[3][::2] -= 8192
    seen = band(1500, 2100, None, 0 if kind == "causal" else None)
    score = (lambda s, b, h, i, j: s * s * 0.1) if kind == "score" else None

    def ours(q, k, v, bias=None):
        return tw.ops.attention(q, k, v, kind == "causal", bias=bias, score=score)

    def reference(q, k, v, bias=0):
        return exact.attention(q, k, v, seen, bias=bias, score=score and (lambda s: s * s * 0.1))[0]

    assert_near_with_gradients(ours, reference, inputs)
    out = ours(*(x.requires_grad_() for x in inputs))
    first, *others = (torch.autograd.grad(out, inputs, out, retain_graph=True) for _ in range(5))
    assert all(all(map(torch.equal, first, other)) for other in others)
