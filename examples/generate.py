"""Generates text with a pretrained Llama-style model, from a paged cache, on `tw.ops` alone.

    python examples/generate.py "Why is the sky blue?" "Name three rivers."

PyTorch only holds the arrays, looks up the embeddings and picks each token. At the end, the logits
of every step are compared with those of Hugging Face's own model in float32.
"""

import argparse
import itertools
from typing import NamedTuple

import torch

import tilewright as tw

PAGE_SIZE = 16


class Layer(NamedTuple):
    first_norm: torch.Tensor
    qkv: torch.Tensor
    mix: torch.Tensor
    second_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


class Batch(NamedTuple):
    """The new tokens of all sequences, end to end, and where they belong."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    page_table: torch.Tensor
    lengths: torch.Tensor
    offsets: torch.Tensor | None
    """None if each sequence has one new token."""


class Llama:
    def __init__(self, embedding, layers, norm, head, heads, kv_heads, angles, eps):
        self.embedding, self.layers, self.norm, self.head = embedding, layers, norm, head
        self.heads, self.kv_heads, self.eps = heads, kv_heads, eps
        self.cos, self.sin = angles

    def new_cache(self, pages):
        """The keys and values of each layer. Nothing need clear them."""
        shape = len(self.layers), 2, pages, PAGE_SIZE, self.kv_heads, 2 * self.cos.shape[1]
        return [tuple(both) for both in self.embedding.new_empty(shape)]

    def linear(self, x, weight, **fused):
        return tw.ops.matmul(x, weight, transpose_b=True, eps=self.eps, constant_b=True, **fused)

    def __call__(self, batch, cache):
        """The logits after each sequence's last token."""
        x = self.embedding[batch.tokens]
        for layer, caches in zip(self.layers, cache, strict=True):
            qkv = self.linear(x, layer.qkv, norm=layer.first_norm)
            counts = self.heads, self.kv_heads, self.kv_heads
            q, k, v = qkv.unflatten(1, (sum(counts), -1)).split(counts, 1)
            q = tw.ops.rotary_and_cache(
                q, k, v, self.cos, self.sin, batch.positions, *caches, batch.slots
            )
            seen = tw.ops.paged_attention(
                q, *caches, batch.page_table, batch.lengths, batch.offsets
            )
            x = self.linear(seen.flatten(1), layer.mix, residual=x)
            inner = self.linear(x, layer.gate_up, norm=layer.second_norm, activation="swiglu")
            x = self.linear(inner, layer.down, residual=x)
        if batch.offsets is not None:
            x = x[batch.offsets[1:] - 1]
        return self.linear(x, self.head, norm=self.norm, out_dtype="float32")


def converted(model, longest, dtype):
    """From Hugging Face's `LlamaForCausalLM`, for sequences of up to `longest` tokens."""

    def joined(*modules):
        return torch.cat([module.weight.detach() for module in modules]).to(dtype)

    def layer(given):
        attention, mlp = given.self_attn, given.mlp
        return Layer(
            joined(given.input_layernorm),
            joined(attention.q_proj, attention.k_proj, attention.v_proj),
            joined(attention.o_proj),
            joined(given.post_attention_layernorm),
            joined(mlp.gate_proj, mlp.up_proj),
            joined(mlp.down_proj),
        )

    config, body = model.config, model.model
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        raise SystemExit("this example runs Llama models without biases")
    positions = torch.arange(longest, device=model.device)[None]
    angles = [x[0].chunk(2, -1)[0] for x in body.rotary_emb(positions.float(), positions)]
    return Llama(
        joined(body.embed_tokens),
        [layer(each) for each in body.layers],
        joined(body.norm),
        joined(model.lm_head),
        config.num_attention_heads,
        config.num_key_value_heads,
        angles,
        config.rms_norm_eps,
    )


def generate(llama, prompts, count):
    """Adds `count` tokens to each prompt, greedily. It also gives their logits, by sequence."""
    sequences, known = [list(prompt) for prompt in prompts], [0] * len(prompts)
    most_pages = tw.cdiv(max(map(len, prompts)) + count, PAGE_SIZE)
    cache = llama.new_cache(len(prompts) * most_pages)
    free, pages, logits = itertools.count(), [[] for _ in prompts], []
    for _ in range(count):
        new = [(n, at) for n, own in enumerate(sequences) for at in range(known[n], len(own))]
        for n, at in new:
            if at % PAGE_SIZE == 0:
                pages[n].append(next(free))
        counts = [len(own) - seen for own, seen in zip(sequences, known, strict=True)]
        known = list(map(len, sequences))
        lists = (
            [sequences[n][at] for n, at in new],
            [at for _, at in new],
            [pages[n][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for n, at in new],
            [own + [-1] * (most_pages - len(own)) for own in pages],
            known,
            [0, *itertools.accumulate(counts)] if max(counts) > 1 else None,
        )
        batch = Batch(*(x and llama.embedding.new_tensor(x, dtype=torch.int32) for x in lists))
        logits.append(llama(batch, cache))
        for own, token in zip(sequences, logits[-1].argmax(-1).tolist(), strict=True):
            own.append(token)
    return sequences, torch.stack(logits, 1)


@torch.no_grad()
def logit_error(model, sequences, logits):
    """The greatest, relative to the norm of a step's logits."""
    errors = []
    for own, ours in zip(sequences, logits, strict=True):
        theirs = model(torch.tensor([own[:-1]], device=model.device)).logits[0, -len(ours) :]
        errors.append(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max().item())
    return max(errors)


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "prompts", nargs="*", default=["Why is the sky blue?", "Name three rivers."]
    )
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--tokens", type=int, default=48)
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU, and a pretrained model is too large to simulate")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).cuda()
    chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    llama = converted(model, max(map(len, prompts)) + args.tokens, torch.float16)
    sequences, logits = generate(llama, prompts, args.tokens)
    for question, own in zip(args.prompts, sequences, strict=True):
        answer = tokenizer.decode(own[-args.tokens :]).partition(tokenizer.eos_token)[0]
        print(f"> {question}\n{answer}\n")
    error = logit_error(model, sequences, logits)
    print(f"The logits are within {error:.1e} of those of transformers in float32.")
    assert error < 0.02


if __name__ == "__main__":
    main()
