"""The fused cross-entropy, and the gradients of the row operators."""

import pytest

import tilewright as tw

from .exact import assert_near, assert_near_with_gradients, case, torch

pytestmark = pytest.mark.slow("sm_80|sm_100a")

functional = torch.nn.functional
TARGETS = "sm_90a", "sm_80", "sm_100a"


@pytest.mark.parametrize(
    "target, tokens, classes, size, reduction, softcap",
    [
        *(case(name, 20, 300, 40, "mean", None) for name in TARGETS),
        case("sm_90a", 20, 300, 40, "none", 2.0),
        case("sm_90a", 2050, 50257, 768, "sum", None, gpu=True),
        case("sm_90a", 1000, 32000, 520, "none", 30.0, gpu=True),
    ],
    indirect=["target"],
)
@pytest.mark.slow(after=1)
def test_cross_entropy(monkeypatch, tensor, tokens, classes, size, reduction, softcap):
    monkeypatch.setattr("tilewright.ops.library.losses.CHUNK_BYTES", tokens * classes)
    targets = tensor(torch.arange(tokens).view(2, -1) * 37 % classes)
    targets[0, :2] = tensor([-100, classes - 1])

    def ours(x, weight, bias):
        return tw.ops.linear_cross_entropy(
            x, weight, targets, bias, reduction=reduction, softcap=softcap
        )

    def reference(x, weight, bias):
        logits = x @ weight.T + bias
        logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        return functional.cross_entropy(logits.mT, targets, reduction=reduction)

    inputs = tensor(2, tokens // 2, size), tensor(classes, size) * size**-0.5, tensor(classes)
    assert_near(ours(*inputs), reference(*(x.double() for x in inputs)), 64)
    assert_near_with_gradients(ours, reference, inputs)


def test_a_target_that_names_no_class_gives_nan(tensor):
    targets = tensor([-1, 8, 2**32 + 1, -100, 7])
    losses = tw.ops.linear_cross_entropy(tensor(5, 8), tensor(8, 8), targets, reduction="none")
    assert losses.isnan().tolist() == [True, True, True, False, False]


ROWS = pytest.mark.parametrize(
    "target, shape",
    [
        *(case(name, (3, 50, 200)) for name in TARGETS),
        case("sm_90a", (2, 8200)),
        case("sm_90a", (3001, 4096), gpu=True),
        case("sm_90a", (700, 20001), gpu=True),
    ],
    indirect=["target"],
)


@ROWS
def test_softmax_gradient(tensor, shape):
    assert_near_with_gradients(tw.ops.softmax, lambda x: x.softmax(-1), [tensor(*shape) * 3])


@ROWS
def test_layer_norm_gradients(tensor, shape):
    assert_near_with_gradients(
        tw.ops.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        [tensor(*shape) + 3, tensor(shape[-1]), tensor(shape[-1], dtype=torch.float32)],
    )


@pytest.mark.parametrize(
    "shape, has_weight", [case((5, 72), False), case((3001, 5120), True, gpu=True)]
)
def test_rms_norm_gradients(tensor, shape, has_weight):
    assert_near_with_gradients(
        tw.ops.rms_norm,
        lambda x, weight=None: functional.rms_norm(x, shape[-1:], weight, 1e-6),
        [tensor(*shape), tensor(shape[-1])][: 1 + has_weight],
    )
