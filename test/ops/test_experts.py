"""Routing, the layer of experts, and the grouped products under it."""

import pytest

import tilewright as tw

from .exact import assert_near, assert_near_with_gradients, case, every_target, torch

pytestmark = pytest.mark.slow("sm_80|sm_100a")

functional = torch.nn.functional
TARGETS = "sm_90a", "sm_80", "sm_100a"


def routes(logits, top_k, renormalize=True):
    ids = logits.sort(descending=True, stable=True)[1][..., :top_k]
    weights = logits.double().softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def layer(x, weights, ids, gate_up, down):
    out = torch.zeros_like(x, dtype=torch.float64)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, ranks = (ids == expert).nonzero(as_tuple=True)
        gate, other = (x[tokens].double() @ first.double().T).chunk(2, -1)
        results = functional.silu(gate) * other @ second.double().T
        out = out.index_add(0, tokens, results * weights[tokens, ranks, None])
    return out


def block_scaled(weight):
    """fp8 values, their scales, and the numbers that both stand for."""
    blocks = weight.float().unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scales = blocks.abs().amax((2, 4), keepdim=True) / 448
    values = (blocks / scales).to(torch.float8_e4m3fn)
    return (
        values.view(weight.shape),
        scales[:, :, 0, :, 0],
        (values.double() * scales).view(weight.shape),
    )


@pytest.mark.parametrize("renormalize, count", [(True, 5), (False, 160)])
def test_route_and_its_gradient(tensor, renormalize, count):
    logits = tensor(2, 7, count)
    logits[0, 0], logits[0, 1, 2:] = 1, -torch.inf
    assert (
        tw.ops.route(logits, 3, renormalize=renormalize)[1].tolist()
        == routes(logits, 3)[1].tolist()
    )
    assert_near_with_gradients(
        lambda logits: tw.ops.route(logits, 3, renormalize=renormalize)[0],
        lambda logits: routes(logits, 3, renormalize)[0],
        [logits],
    )


def model(tensor, tokens, count, size, inner, dtype=torch.float16):
    shapes = (tokens, size), (tokens, count), (count, 2 * inner, size), (count, size, inner)
    x, logits, gate_up, down = (tensor(*shape, dtype=dtype) for shape in shapes)
    return x, logits, gate_up * size**-0.5, down * inner**-0.5


LARGE = [case("sm_90a", tokens, 40, 4, 1024, 768, gpu=True) for tokens in (1, 100, 300, 3000)]


@pytest.mark.parametrize(
    "target, tokens, count, top_k, size, inner",
    [*(case(name, 70, 3, 2, 72, 40) for name in TARGETS), case("sm_90a", 3, 5, 2, 136, 72), *LARGE],
    indirect=["target"],
)
@pytest.mark.slow(after=1)
def test_layer(tensor, tokens, count, top_k, size, inner):
    x, logits, *weights = model(tensor, tokens, count, size, inner)
    assert_near(tw.ops.moe(x, logits, *weights, top_k), layer(x, *routes(logits, top_k), *weights))


@pytest.mark.parametrize(
    "target, tokens, count, top_k, size, inner",
    [*(case(name, 9, 2, 2, 256, 128) for name in TARGETS), *LARGE],
    indirect=["target"],
)
def test_block_scaled_layer(tensor, tokens, count, top_k, size, inner):
    x, logits, *weights = model(tensor, tokens, count, size, inner, torch.bfloat16)
    values, scales, numbers = zip(*map(block_scaled, weights), strict=True)
    out = tw.ops.moe(x, logits, *values, top_k, gate_up_scales=scales[0], down_scales=scales[1])
    assert_near(out, layer(x, *routes(logits, top_k), *numbers), 1, torch.float8_e4m3fn)


def test_given_routes_with_ids_that_name_no_expert_and_gradients(tensor):
    x, _, gate_up, down = model(tensor, 4, 3, 72, 40)
    ids = tensor([[0, 2], [-1, 2], [3, 2**32], [2, 2]])
    assert_near_with_gradients(
        lambda x, weights, *rest: tw.ops.moe(x, (weights, ids), *rest),
        lambda x, weights, *rest: layer(x, weights, ids, *rest),
        [x, tensor(4, 2), gate_up, down],
    )


def grouped(a, b, sizes):
    parts = a.split([*sizes, len(a) - sum(sizes)])
    return torch.cat([x.double() @ y.double() for x, y in zip(parts, [*b, 0 * b[0]], strict=True)])


def check_grouped_gradients(tensor, sizes, n, k):
    assert_near_with_gradients(
        lambda a, b: tw.ops.grouped_matmul(a, b, tensor(sizes)),
        lambda a, b: grouped(a, b, sizes),
        [tensor(sum(sizes) + 5, k), tensor(len(sizes), k, n)],
    )


@every_target
def test_grouped_gradients(tensor):
    check_grouped_gradients(tensor, [140, 0, 7], 72, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [[1000, 0, 3333, 128], list(range(300)), [3] * 7], ids=len)
def test_large_grouped_gradients(tensor, sizes):
    check_grouped_gradients(tensor, sizes, 1032, 520)


@pytest.mark.parametrize("sizes", [case([130, 20]), case([1000, 3, 2000], gpu=True)])
def test_grouped_with_block_scales_and_swiglu(tensor, sizes):
    a, scale_a = tw.ops.quantize_fp8(tensor(sum(sizes), 256), blocked=True)
    b, scale_b, numbers = block_scaled(tensor(len(sizes), 256, 256) / 16)
    options = {"activation": "swiglu", "scale_a": scale_a, "scale_b": scale_b.mT}
    gate, other = grouped(a.double() * scale_a.repeat_interleave(128, 1), numbers.mT, sizes).chunk(
        2, -1
    )
    assert_near(
        tw.ops.grouped_matmul(a, b.mT, tensor(sizes), **options), functional.silu(gate) * other
    )
