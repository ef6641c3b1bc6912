"""PyTorch's tensors, autograd and `torch.compile`, and the arrays of CuPy and JAX."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
functional = torch.nn.functional
TorchDispatchMode = pytest.importorskip("torch.utils._python_dispatch").TorchDispatchMode
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(DEVICE, torch.float16) for shape in shapes]


def assert_matches_with_gradients(ours, reference, inputs):
    results = []
    for function, dtype in ((ours, torch.float16), (reference, torch.float64)):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        (d_out,) = tensors(out.shape)
        results.append([out, *torch.autograd.grad(out, leaves, d_out.to(dtype))])
    for got, expected in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, torch.float16)
        assert (got - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize(
    "a_shape, b_shape, flips_a, flips_b",
    [
        ((2, 8, 24), (24, 16), False, False),
        ((24,), (16, 24), False, True),
        ((24, 8), (16, 24), True, True),
        ((8, 24), (2, 24, 16), False, False),
        ((2, 24, 8), (2, 16, 24), True, True),
    ],
)
def test_matmul_gradients(a_shape, b_shape, flips_a, flips_b):
    def reference(a, b, bias):
        return functional.silu((a.mT if flips_a else a) @ (b.mT if flips_b else b) + bias)

    ours = partial(tw.ops.matmul, activation="silu", transpose_a=flips_a, transpose_b=flips_b)
    assert_matches_with_gradients(ours, reference, tensors(a_shape, b_shape, (16,)))


def test_attention_gradients():
    reference = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    inputs = tensors((1, 2, 9, 64), (1, 1, 9, 64), (1, 1, 9, 64))
    assert_matches_with_gradients(partial(tw.ops.attention, causal=True), reference, inputs)


def test_the_gradient_of_a_sum_has_strides_of_zero():
    a, b = (x.requires_grad_() for x in tensors((8, 24), (24, 16)))
    tw.ops.matmul(a, b).sum().backward()
    torch.testing.assert_close(a.grad, b.detach().sum(1).expand(8, 24))


def test_an_operator_with_no_gradient_says_so():
    (x,) = tensors((2, 64))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        tw.ops.quantize_fp8(x.requires_grad_())[1].sum().backward()


def test_compile_traces_every_operator_with_the_right_shapes():
    def everything(x, weight, experts, sizes, q, latent):
        values, scales = tw.ops.quantize_fp8(x)
        return (
            tw.ops.matmul(values, values.T, scale_a=scales, scale_b=scales.T),
            tw.ops.grouped_matmul(x, experts, sizes),
            tw.ops.layer_norm(tw.ops.rms_norm(tw.ops.softmax(x), weight)),
            tw.ops.decode(tw.ops.attention(q, q, q), q, q),
            tw.ops.mla_decode(latent, latent[0]),
        )

    shapes = (16, 64), (64,), (2, 64, 8), (1, 1, 1, 64), (1, 1, 1, 576)
    x, weight, experts, q, latent = tensors(*shapes)
    inputs = x, weight, experts, torch.tensor([7, 9], device=DEVICE), q, latent
    traced = []

    def backend(graph, _):
        traced.extend(node.meta["example_value"] for node in graph.graph.output_node().args[0])
        return graph

    results = torch.compile(everything, fullgraph=True, backend=backend)(*inputs)
    kinds = [sorted(str((x.shape, x.dtype)) for x in each) for each in (traced, results)]
    assert kinds[0] == kinds[1]
    assert all(map(torch.equal, results, everything(*inputs)))


def test_what_attention_keeps_for_its_gradient_has_the_shape_that_is_traced():
    (q,) = tensors((1, 1, 8, 64))
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append((operator, args))
            return operator(*args, **kwargs or {})

    leaf = q.clone().requires_grad_()
    with Recorder():
        tw.ops.attention(leaf, q, q)
    ((operator, args),) = (call for call in calls if call[0].namespace == "tilewright")
    torch.library.opcheck(operator, args, test_utils="test_faketensor")


@pytest.mark.slow
def test_compile_traces_caches_experts_losses_and_users_functions():
    def everything(q, cache, table, lengths, x, weight, labels):
        out, lse = tw.ops.attention(q, q, q, score=halved, window=4, causal=True, return_lse=True)
        paged = tw.ops.paged_attention(q[:, :, 0], cache, cache, table, lengths)
        loss = tw.ops.linear_cross_entropy(x, weight, labels)
        return out, lse, paged, loss, tw.ops.matmul(x, weight.T, activation="swiglu")

    q, cache, x, weight = tensors((1, 1, 8, 64), (1, 16, 1, 64), (2, 64), (16, 64))
    table, lengths, labels = (torch.tensor(x, device=DEVICE) for x in ([[0]], [9], [3, 5]))
    inputs = q, cache, table, lengths, x, weight, labels
    results = torch.compile(everything, fullgraph=True, backend="aot_eager")(*inputs)
    assert all(map(torch.equal, results, everything(*inputs)))


def halved(score, b, h, i, j):
    return score / 2


def test_autocast_gives_products_and_attention_its_type():
    (q,) = tensors((1, 1, 8, 64))
    with torch.autocast(DEVICE, torch.float16):
        wide = q.float()
        product, attended = tw.ops.matmul(wide[0, 0], wide[0, 0].T), tw.ops.attention(*[wide] * 3)
    q = q.half()
    assert torch.equal(product, tw.ops.matmul(q[0, 0], q[0, 0].T))
    assert torch.equal(attended, tw.ops.attention(q, q, q))


@pytest.mark.slow
def test_the_scales_of_a_cache_count_in_its_gradients():
    q, k, v = (x.requires_grad_() for x in tensors((1, 2, 1, 64), (1, 1, 8, 64), (1, 1, 8, 64)))
    scaled = tw.ops.decode(q, k, v, k_scale=0.5, v_scale=torch.tensor([2.0], device=DEVICE))
    plain = tw.ops.decode(q, k / 2, v * 2)
    got, expected = (torch.autograd.grad(out.sum(), (q, k, v)) for out in (scaled, plain))
    torch.testing.assert_close(got, expected)


@pytest.mark.slow
def test_the_transformer_example(capsys):
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
        runpy.run_path(Path(__file__).parents[2] / "examples/transformer_block.py")["main"]()
    assert "11 gradients match" in capsys.readouterr().out


@pytest.mark.gpu
def test_a_remembered_call_follows_strides_and_options():
    a, b = tensors((64, 64), (64, 64))
    for _ in range(2):
        torch.testing.assert_close(tw.ops.matmul(a, b), a @ b)
        torch.testing.assert_close(tw.ops.matmul(a, b.T), a @ b.T)
        torch.testing.assert_close(tw.ops.matmul(b, a, activation="relu"), (b @ a).relu())


@pytest.mark.gpu
@pytest.mark.parametrize("module", ["cupy", "jax.numpy"])
def test_other_frameworks(monkeypatch, normal, assert_close, module):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    space = pytest.importorskip(module)
    a, b = normal(2, 20, 64), normal(32, 64)
    for _ in range(2):
        left = space.asarray(a)
        out = tw.ops.rms_norm(tw.ops.matmul(left, space.asarray(b).T))
        assert type(out) is type(left)
        exact = a.astype(np.float64) @ b.T
        exact /= np.sqrt(np.mean(exact**2, -1, keepdims=True))
        assert_close(np.array(out.tolist(), np.float16), exact)
