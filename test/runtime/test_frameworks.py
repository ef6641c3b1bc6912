"""PyTorch, CuPy and JAX: on the CPU through the simulator, and on a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

RANK = """
import os, torch, tilewright as tw, tilewright.language as T

@T.prim_func
def double(x: T.Tensor((64,), "float32"), out: T.Tensor((64,), "float32")):
    with T.Kernel(1, threads=64):
        for i in T.Parallel(64):
            out[i] = 2 * x[i]

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank % torch.cuda.device_count())
x = torch.full((64,), rank + 1.0, device="cuda")
assert torch.equal(tw.compile(double, out_idx=1)(x), 2 * x)
print(f"rank {rank} is right")
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jnp():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax.numpy")


@on_both
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "bool", "int64"])
def test_torch_outputs_have_the_arguments_device(launch, torch, device, dtype):
    @T.prim_func
    def reverse(x: T.Tensor((4,), dtype), out: T.Tensor((4,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                out[i] = x[3 - i]

    x = torch.tensor([1, 1, 0, 1], device=device).to(getattr(torch, dtype))
    out = launch(reverse, x, out_idx=1)
    assert (out.device, out.dtype, out.float().tolist()) == (x.device, x.dtype, [1, 0, 1, 1])


def test_torch_without_cuda_has_its_tensors_copied_to_the_gpu(
    torch, axpy, fake_driver, monkeypatch
):
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    x = torch.arange(4.0)
    assert tw.compile(axpy, out_idx=-1)(2.0, x, x).tolist() == [0, 3, 6, 9]
    assert fake_driver.streams == [0]


def test_torch_tensors_that_are_not_plain(torch, axpy):
    kernel, x = tw.compile(axpy, out_idx=-1), torch.ones(4)
    assert kernel(1.0, torch.nn.Parameter(x), np.ones(4, "f4")).tolist() == [2] * 4
    for wrong, message in [
        (x.to("meta"), "it is on the device meta"),
        (x.to_sparse(), "do not lie in memory"),
        (torch.ones(1, dtype=torch.complex64).conj().imag, "do not lie in memory"),
        (torch.empty(4, dtype=torch.bits8), "bits8"),
    ]:
        with pytest.raises(tw.LaunchError, match=f"cannot take `y`: .*{message}"):
            kernel(1.0, x, wrong)


@on_both
def test_an_operator_is_traced_whole_with_dynamic_sizes(torch, axpy, device):
    op = tw.torch_op(f"test_{device}::axpy", tw.compile(axpy, out_idx=-1))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    twice = torch.compile(
        lambda x: op(2.0, op(1.0, x, x), x) + 1, fullgraph=True, dynamic=True, backend=backend
    )
    for size in (5, 300):
        x = torch.arange(size, dtype=torch.float32, device=device)
        assert torch.equal(twice(x), 5 * x + 1)
    assert len(graphs) == 1
    torch.library.opcheck(op, (2.0, x, x))


@on_both
def test_an_operator_declares_what_it_writes(torch, axpy, device):
    op = tw.torch_op(f"test_{device}::axpy_into", tw.compile(axpy))

    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def apply(x):
        out = torch.zeros_like(x)
        op(2.0, x, x, out)
        return out + 1

    x = torch.arange(8, dtype=torch.float32, device=device)
    assert torch.equal(apply(x), 3 * x + 1)


@on_both
def test_an_operator_of_a_jit_function_takes_every_shape_and_a_gradient(torch, device):
    @tw.jit
    def scale(x, by):
        rows, columns = T.dynamic("rows"), T.const("columns")
        x: T.Tensor((rows, columns), "float32")
        out = T.empty((rows, columns), "float32")
        with T.Kernel(rows, threads=32) as row:
            for i in T.Parallel(columns):
                out[row, i] = x[row, i] * by
        return out

    op = tw.torch_op(f"test_{device}::scale", scale, torch.empty(2, 2, device=device), by=3)
    op.register_autograd(lambda context, gradient: op(gradient.contiguous()))
    total = torch.compile(lambda x: op(x).sum(), fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in [(2, 5), (3, 5), (3, 7)]:
        x = torch.ones(shape, device=device, requires_grad=True)
        (result := total(x)).backward()
        assert (result.item(), x.grad.unique().tolist()) == (3 * x.numel(), [3])


def test_an_operator_solves_a_symbolic_size(torch):
    n = T.dynamic("n")

    @T.prim_func
    def lengths(starts: T.Tensor((n + 1,), "int64"), out: T.Tensor((n,), "int64")):
        with T.Kernel(n, threads=1) as i:
            out[i] = starts[i + 1] - starts[i]

    op = tw.torch_op("test::lengths", tw.compile(lengths, out_idx=1))
    traced = torch.compile(
        lambda x: op(x).flip(0), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for size in (4, 7):
        assert traced(torch.arange(size) ** 2).tolist() == list(range(2 * size - 3, 0, -2))


def test_what_cannot_be_an_operator(torch, axpy):
    @tw.jit
    def same(x):
        x: T.Tensor((1,), "float32")
        with T.Kernel(1, threads=1):
            x[0] = 1
        return x

    with pytest.raises(tw.CompileError, match="cannot return its argument `x`"):
        tw.torch_op("test::same", same, torch.ones(1))
    with pytest.raises(tw.CompileError, match="has a name such as"):
        tw.torch_op("axpy", tw.compile(axpy))
    with pytest.raises(tw.CompileError, match="needs a compiled kernel"):
        tw.torch_op("test::source", axpy)
    with pytest.raises(tw.CompileError, match="takes no tensor"):
        tw.torch_op("test::none", tw.compile(axpy, out_idx=[1, 2, 3]))
    with pytest.raises(tw.CompileError, match="needs no example"):
        tw.torch_op("test::fixed", tw.compile(axpy), torch.ones(1))


def test_jax_arrays_are_read_and_made_but_never_written(launch, jnp, axpy):
    x = jnp.arange(300, dtype=jnp.float32)
    outs = [launch(axpy, a, x, x + 1, out_idx=-1) for a in (2.0, 3.0)]
    assert [(type(out), out.device) for out in outs] == [(type(x), x.device)] * 2
    assert_array_equal(outs, [3 * x + 1, 4 * x + 1])
    with pytest.raises(tw.LaunchError, match="`out`: it is read-only"):
        tw.compile(axpy)(1.0, x, x, x + 0)


@pytest.mark.gpu
def test_the_current_stream_orders_the_launch(torch, axpy):
    kernel, x = tw.compile(axpy, out_idx=-1), torch.zeros(1000, device="cuda")
    kernel(1.0, x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.fill_(1)
        assert kernel(2.0, x, x).unique().tolist() == [3]


@pytest.mark.gpu
def test_a_cuda_graph_captures_even_a_first_call(torch, matmul):
    kernel, graph = tw.compile(matmul, out_idx=-1), torch.cuda.CUDAGraph()
    a = torch.zeros(128, 128, device="cuda", dtype=torch.float16)
    with torch.cuda.graph(graph):
        c = kernel(kernel(a, a).half(), a)
    del kernel
    for _ in range(2):
        a.random_(-1, 2)
        graph.replay()
        assert torch.equal(c, a.float() @ a.float() @ a.float())


@pytest.mark.gpu
def test_frameworks_mix_in_one_call(torch, jnp, axpy):
    cupy, kernel = pytest.importorskip("cupy"), tw.compile(axpy, out_idx=-1)
    arrays = [torch.ones(8, device="cuda"), cupy.ones(8, "f4"), jnp.ones(8)]
    for x in arrays:
        for y in arrays:
            out = kernel(2.0, x, y)
            assert (type(out), out.tolist()) == (type(x), [3] * 8)


@pytest.mark.gpu
def test_a_dependent_launch_sees_what_the_kernel_before_it_wrote(torch):
    @T.prim_func
    def increment(x: T.Tensor((1 << 16,), "int32")):
        with T.Kernel(256, threads=256) as block:
            T.pdl_trigger()
            T.pdl_sync()
            for i in T.Parallel(256):
                x[block * 256 + i] += 1

    kernel, x = tw.compile(increment), torch.zeros(1 << 16, dtype=torch.int32, device="cuda")
    for _ in range(100):
        kernel(x)
    assert x.unique().tolist() == [100]


@pytest.mark.gpu
def test_processes_under_torchrun_share_a_cache(torch, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*launcher, *rendezvous, script], capture_output=True, text=True)
    assert done.stdout.count("is right") == 2, done.stderr
