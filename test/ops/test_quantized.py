"""Products with weights from quantised checkpoints."""

import pytest

import tilewright as tw

from .exact import assert_near, assert_near_with_gradients, case, torch

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def words(codes, order=range(8)):
    """Eight neighbours along the last dimension to a word, the first in the lowest bits."""
    return (codes.unflatten(-1, (-1, 8))[..., list(order)] << 4 * torch.arange(8)).sum(-1).int()


def checkpoint(tensor, kind, n, k, group, dtype):
    """A repacked weight, and its (N, K) numbers."""
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    owners, codes = torch.arange(k) // group, integers(0, 16, n, k)
    scales = (torch.rand(n, -(-k // group), generator=generator) / 8 + 0.01).to(dtype)
    zeros = integers(0, 16, *scales.shape)
    if kind == "mxfp4":
        scales, values = integers(122, 130, n, k // 32), torch.tensor(E2M1 + [-x for x in E2M1])
        blocks = (codes[:, ::2] | codes[:, 1::2] << 4).byte().view(n, -1, 16)
        weight = tw.ops.repack_mxfp4(tensor(blocks), tensor(scales.byte()))
        return weight, tensor(
            values[codes].double() * 2.0 ** (scales - 127)[:, torch.arange(k) // 32]
        )
    if kind == "int8":
        codes, zeros = integers(-128, 128, n, k), 0 * zeros
        weight = tw.ops.repack_int8(tensor(codes.char()), tensor(scales))
    elif kind == "awq":
        packed = (tensor(words(x.T, (0, 2, 4, 6, 1, 3, 5, 7))) for x in (codes, zeros))
        weight = tw.ops.repack_awq(next(packed), tensor(scales.T), next(packed))
    else:
        owners = owners[torch.randperm(k, generator=generator)] if kind == "act-order" else owners
        arrays = words(codes).T, scales.T, words(zeros.T - 1 & 15), owners
        weight = tw.ops.repack_gptq(*map(tensor, arrays))
    return weight, tensor((codes - zeros[:, owners]) * scales.double()[:, owners])


@pytest.mark.parametrize(
    "target, kind, m, n, k, group, dtype",
    [
        *(
            case(name, "gptq", 3, 72, 384, 128, "bfloat16")
            for name in ("sm_90a", "sm_80", "sm_100a")
        ),
        case("sm_90a", "awq", 140, 136, 192, 64, "float16"),
        case("sm_90a", "act-order", 5, 64, 96, 32, "float16"),
        case("sm_90a", "mxfp4", 20, 70, 160, 32, "bfloat16"),
        case("sm_90a", "int8", 1, 33, 200, 200, "bfloat16"),
        *(
            case("sm_90a", kind, m, 4104, 2816, group, dtype, gpu=True)
            for kind, group in (("gptq", 128), ("awq", 256), ("mxfp4", 32), ("int8", 64))
            for m in (1, 13, 64, 100, 1500)
            for dtype in ("float16", "bfloat16")
        ),
    ],
    indirect=["target"],
)
@pytest.mark.slow(after=3)
def test_products(tensor, kind, m, n, k, group, dtype):
    dtype = getattr(torch, dtype)
    weight, numbers = checkpoint(tensor, kind, n, k, group, dtype)
    a, bias = tensor(m, k, dtype=dtype), tensor(n)
    assert_near(weight.dequantize(dtype), numbers, 1)
    assert_near(tw.ops.matmul(a, weight, bias), a.double() @ numbers.T + bias, 2)


def test_swiglu_a_residual_and_the_gradient_of_the_activations(tensor):
    weight, numbers = checkpoint(tensor, "act-order", 80, 128, 64, torch.float16)

    def ours(a, residual):
        return tw.ops.matmul(a, weight, activation="swiglu", residual=residual)

    def reference(a, residual):
        gate, other = (a.double() @ numbers.T).chunk(2, -1)
        return torch.nn.functional.silu(gate) * other + residual

    inputs = tensor(2, 3, 128), tensor(2, 3, 40)
    assert_near(ours(*inputs), reference(*inputs))
    assert_near_with_gradients(ours, reference, inputs)
