"""Tiny random Llama models, against Hugging Face's eager attention."""

import copy
import runpy
from pathlib import Path

import pytest

import tilewright as tw

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tilewright.transformers  # noqa: E402

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"
TOKENS = torch.randint(64, (2, 12), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(12) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def eager():
    """Its weights are large enough that a wrong mask shows in the logits."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        attn_implementation="eager",
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model.half().float()


@pytest.fixture(scope="module")
def ours(eager):
    model = copy.deepcopy(eager).half()
    model.set_attn_implementation("tilewright")
    assert model.config._attn_implementation == "tilewright"
    return model


def assert_close(logits, expected):
    assert logits.shape == expected.shape
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 5e-3


def test_left_padding(ours, eager):
    logits, expected = (model(TOKENS, PADDING).logits for model in (ours, eager))
    assert logits.isfinite().all()
    assert_close(logits[PADDING == 1], expected[PADDING == 1])


@pytest.mark.slow
def test_static_cache(ours, eager):
    cache = transformers.StaticCache(ours.config, max_cache_len=16)
    steps = [ours(part, past_key_values=cache).logits for part in TOKENS.split([8, 3, 1], 1)]
    assert_close(torch.cat(steps, 1), eager(TOKENS).logits)


@pytest.mark.parametrize("marks", ["positions", "offsets", "positions and offsets"])
def test_packed_batch(ours, eager, marks):
    parts = TOKENS[:1].split([7, 5], 1)
    given = {}
    if "positions" in marks:
        given["position_ids"] = torch.cat([torch.arange(7), torch.arange(5)])[None]
    if "offsets" in marks:
        offsets = torch.tensor([0, 7, 12], dtype=torch.int32)
        given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    expected = torch.cat([eager(part).logits for part in parts], 1)
    assert_close(ours(TOKENS[:1], use_cache=False, **given).logits, expected)


def test_mask_that_is_added_to_the_scores(ours, eager):
    mask = torch.randn(2, 1, 12, 12, generator=torch.Generator().manual_seed(0)).half()
    assert_close(ours(TOKENS, mask).logits, eager(TOKENS, mask.float()).logits)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attention_mask": torch.ones(2, 1, 12, 12).long()}, "int64, and must be bool"),
        ({"attention_mask": torch.ones(2, 1, 12, 8).bool()}, r"shape is \(2, 1, 12, 8\)"),
        ({"head_mask": torch.ones(2)}, "head_mask.*cannot be honoured"),
        ({"output_attentions": True}, "no weights are stored"),
    ],
    ids=["integers", "too few keys", "head mask", "weights"],
)
def test_refusal(ours, given, message):
    with pytest.raises(tw.LaunchError, match=message):
        ours(TOKENS, **given)


@pytest.mark.slow
def test_generation_example(eager):
    """The first sequence moves on to a page that does not follow its last one."""
    example = runpy.run_path(str(EXAMPLE))
    prompts = [TOKENS.flatten()[:16].tolist(), TOKENS[1, -3:].tolist()]
    llama = example["converted"](eager, 18, torch.float16)
    sequences, logits = example["generate"](llama, prompts, 2)
    assert [own[:-2] for own in sequences] == prompts
    for own, steps in zip(sequences, logits, strict=True):
        assert_close(steps, eager(torch.tensor([own[:-1]])).logits[0, -2:])
    assert example["logit_error"](eager, sequences, logits) < 5e-3
