"""What programs ask of PyTorch's GPU. `test_suites.py` runs it under `tilewright check`."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.nn import attention


def test_what_is_computed_stays_where_it_was():
    gpu, host = torch.ones(4, device="cuda"), torch.ones(4)
    for tensor in (gpu, host):
        results = tensor * 2, tensor.half(), torch.cat([tensor, tensor]), tensor.sort().values
        made = (
            torch.zeros_like(tensor),
            tensor.new_ones(2),
            torch.from_dlpack(tensor),
            copy.deepcopy(tensor),
        )
        assert {each.device for each in (*results, *made)} == {tensor.device}
    assert (gpu.is_cuda, gpu.is_cpu, host.is_cuda, host.is_cpu) == (True, False, False, True)
    assert (gpu * host.sum()).is_cuda and host.type_as(gpu).is_cuda


def test_only_a_move_copies():
    host, array = torch.ones(4) * 2, np.ones(4)
    for moved in (host.cuda(), host.to(0), torch.as_tensor(host, device="cuda")):
        assert moved.to("cuda") is moved and moved.to(device=moved.device) is moved
        moved.zero_().cpu().fill_(7)
        assert not moved.any()
    torch.as_tensor(array, device="cuda").zero_()
    assert host.tolist() == [2] * 4 and host.to("cpu") is host and not host.is_cuda and array.all()


def test_default_devices():
    with torch.device("cuda"):
        assert torch.nn.Linear(2, 2).weight.is_cuda and not torch.ones(1, device="cpu").is_cuda
        assert torch.get_default_device().type == "cuda"
    with torch.device("meta"):
        assert torch.empty(4).is_meta
    assert not torch.ones(1).is_cuda and torch.normal(0.0, 1.0, (2,), device="cuda").is_cuda


def test_modules():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    assert not model[0].weight.is_cuda
    model.to("cuda", torch.float64)
    model(torch.randn(3, 4, device="cuda", dtype=torch.float64)).sum().backward()
    assert model[0].weight.grad.is_cuda and model[1].running_mean.is_cuda
    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location="cuda")
    assert loaded["0.weight"].is_cuda and not model.cpu()[0].weight.is_cuda


class Product(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
        return x @ x

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, grad):
        assert grad.is_cuda and torch.is_autocast_enabled("cuda")
        return torch.ones(2, 2, device=grad.device)


def test_autocast():
    x = torch.ones(2, 2, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        y = Product.apply(x)
    y.sum().backward()
    assert y.dtype == torch.float16 and x.grad.tolist() == [[1, 1], [1, 1]]


def test_random_numbers_repeat():
    def draw():
        return torch.rand(4, device="cuda").tolist()

    torch.cuda.manual_seed(3)
    state, first = torch.cuda.get_rng_state(), draw()
    torch.cuda.set_rng_state(state)
    with torch.random.fork_rng(devices=[0]):
        assert draw() == first
    assert draw() == first
    generator = torch.Generator(device="cuda").manual_seed(3)
    assert torch.rand(4, device="cuda", generator=generator).tolist() == first
    assert isinstance(torch.default_generator, torch.Generator)


def test_operators_with_a_kernel_for_each_device():
    library = torch.library.Library("suite", "DEF")
    library.define("where(Tensor x) -> Tensor")
    library.impl("where", lambda x: x + 1, "CUDA")
    library.impl("where", lambda x: x + 2, "CPU")
    assert [torch.ops.suite.where(torch.zeros(1, device=d)).item() for d in (0, "cpu")] == [1, 2]


def test_a_product_with_a_wider_result():
    x = torch.full((1, 3), 255.0, dtype=torch.bfloat16, device="cuda")
    assert torch.mm(x, x.T, out_dtype=torch.float32).item() == 3 * 255**2


def test_compiled_functions_run_as_they_are():
    assert torch.compile(fullgraph=True)(torch.abs) is torch.abs
    assert torch.jit.script(zeros_after)(torch.ones(1)).tolist() == [1, 0]


def zeros_after(x):
    return torch.cat([x, torch.zeros(1)])


def test_dlpack_tells_where_a_tensor_is():
    gpu, host = torch.ones(4, device="cuda"), torch.ones(4)
    assert gpu.__dlpack_device__() == (2, 0) and np.from_dlpack(host).sum() == 4
    with pytest.raises((BufferError, RuntimeError), match="device"):
        np.from_dlpack(gpu)
    back = torch.from_dlpack(capsule := torch.to_dlpack(gpu))
    assert back.is_cuda and back.data_ptr() == gpu.data_ptr()
    with pytest.raises(BufferError, match="used already"):
        torch.from_dlpack(capsule)


def test_attention_with_a_backend_of_the_gpu():
    x = torch.ones(1, 1, 2, 8, device="cuda")
    with attention.sdpa_kernel(attention.SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(torch.nn.functional.scaled_dot_product_attention(x, x, x), x)


def test_log_softmax_rounds_only_its_result():
    x = torch.randn(4, 3000, device="cuda").bfloat16()
    result = torch.log_softmax(x, -1)
    assert result.is_cuda and torch.equal(result, torch.log_softmax(x.float(), -1).bfloat16())


def test_factories_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(torch.empty)) is torch.empty


def test_streams_and_graphs():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.device(0):
        torch.cuda.current_stream().wait_event(stream.record_event())
    assert stream.query() and torch.version.cuda
    with pytest.raises(Exception, match="no CUDA graphs"):
        torch.cuda.CUDAGraph()


def test_a_product_takes_block_scales_in_the_tensor_cores_layout():
    a = torch.full((130, 64), 0x2B, dtype=torch.uint8, device="cuda")  # Pairs of -1.5 and 1.
    b = torch.full((16, 64), 0x22, dtype=torch.uint8, device="cuda")
    scale_a, scale_b = torch.ones(2, 2, 32, 4, 4), torch.ones(1024)
    scale_a[0, 1, 5, 2, 3], scale_a[1, 0, 1, 0, 0] = 3, 5  # Rows 69 and 129.
    packed = (each.view(torch.float4_e2m1fn_x2) for each in (a, b.t()))
    scales = (each.flatten().to("cuda", torch.float8_e4m3fn) for each in (scale_a, scale_b))
    product = torch._scaled_mm(*packed, *scales, out_dtype=torch.float16)
    assert product.is_cuda and (product == product[:, :1]).all()
    assert product[:, 0].tolist() == [{69: -40, 129: -48}.get(row, -32) for row in range(130)]
