"""Swaps `tw.ops.attention` and `tw.ops.matmul` into a transformer block, for training.

Both versions run under `torch.compile`, and on a GPU also as CUDA graphs. It compares their outputs
and gradients, and prints their times. Without a GPU it checks a tiny block in the simulator.
"""

import torch
from torch import nn
from torch.nn import functional

import tilewright as tw

TOLERANCE = 0.02


def pytorch_attention(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def tilewright_attention(q, k, v):
    return tw.ops.attention(q, k, v, causal=True)


def tilewright_linear(x, weight, bias):
    return tw.ops.matmul(x, weight.T, bias)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x, linear, attention):
        def through(layer, x):
            return linear(x, layer.weight, layer.bias)

        packed = through(self.qkv, self.first_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = attention(*packed.permute(2, 0, 3, 1, 4))
        x = x + through(self.mix, attended.transpose(1, 2).flatten(2))
        return x + through(self.down, functional.gelu(through(self.up, self.second_norm(x))))


def training_step(block, x, d_out, linear, attention):
    """A function that gives the block's output, and the gradients of `x` and the parameters."""
    backend = "inductor" if x.is_cuda else "aot_eager"
    forward = torch.compile(lambda x: block(x, linear, attention), fullgraph=True, backend=backend)

    def step():
        out = forward(x)
        return out.detach(), *torch.autograd.grad(out, [x, *block.parameters()], d_out)

    if not x.is_cuda:
        return step
    step()  # Compiles, which a capture must not.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


def milliseconds(steps, rounds=20):
    """The median time of each step. They take turns, so that all see the same clocks."""
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            step()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end))
    return {name: sorted(each)[rounds // 2] for name, each in times.items()}


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    batch, length, width, heads = (2, 4096, 2048, 16) if device == "cuda" else (1, 24, 64, 1)
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    torch.manual_seed(0)
    block = Block(width, heads).to(device, torch.bfloat16)
    x, d_out = torch.randn(2, batch, length, width, device=device, dtype=torch.bfloat16)
    x = x.clone().requires_grad_()

    steps = {
        "PyTorch": training_step(block, x, d_out, functional.linear, pytorch_attention),
        "Tilewright": training_step(block, x, d_out, tilewright_linear, tilewright_attention),
    }
    pairs = zip(steps["Tilewright"](), steps["PyTorch"](), strict=True)
    errors = [
        float((ours - theirs).float().norm() / theirs.float().norm()) for ours, theirs in pairs
    ]
    assert all(error < TOLERANCE for error in errors), errors
    print(f"The output and {len(errors) - 1} gradients match PyTorch's within {max(errors):.1e}.")
    if device == "cuda":
        for name, time in milliseconds(steps).items():
            print(f"{name}: {time:.2f} ms forward and backward, on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
