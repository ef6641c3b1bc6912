"""A suite as a Triton user writes one. `test_suites.py` runs it under `tilewright check`."""

import collections
import math

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor


def failing(message):
    return pytest.raises(Exception, match=message)


@triton.jit
def accumulate(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(target + at, at < n) + tl.load(source + at, at < n), at < n)


def add_to(target, source, n=None):
    n = n or target.numel()
    return accumulate[(triton.cdiv(n, 128),)](source, target, n, 128)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_on_either_device(device):
    x, y = torch.randn(2, 160, device=device), torch.randn(2, 160, device=device) * 2
    expected = x + y
    compiled = add_to(y, x)
    assert torch.equal(y, expected) and x.device == y.device
    assert compiled.n_regs and ".target sm_90a" in compiled.asm["ptx"]
    compiled[(3, 1, 1)](x, y, 320, 128)
    accumulate[(0,)](x, y, 320, 128)
    assert torch.equal(y, expected + x)


def test_findings_name_arguments_and_lines():
    x = torch.ones(2, 160, device="cuda")
    with failing(r"(?s)byte 1,280 of source.*triton_suite.py:\d+:\d+: tl.store\(target"):
        add_to(torch.ones(336, device="cuda"), x)
    with failing(r"race: .*source\[128\] or target\[0\]|race: .*source\[0\] or target\[128\]"):
        add_to(x.view(-1)[128:], x.view(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_empty_tensors_are_unwritten_until_anything_writes_them(dtype):
    ones = torch.ones(160, dtype=dtype, device="cuda")
    with failing(r"source\[0\], which was never written"):
        add_to(ones.clone(), torch.empty_like(ones))
    for write in (
        lambda x: x.fill_(1),
        lambda x: x.data.copy_(ones),
        lambda x: torch.abs(ones, out=x),
        lambda x: [x[first::2].fill_(1) for first in (0, 1)],
    ):
        write(source := ones.new_empty(160))
        add_to(target := ones.clone(), source)
        assert torch.equal(target, 2 * ones)


def test_a_tensor_that_is_written_in_part():
    part = torch.empty(2, 80, device="cuda")
    part[0] = 1
    add_to(torch.ones(80, device="cuda"), part)
    with failing(r"source\[1, 0\], which was never written"):
        add_to(torch.ones(160, device="cuda"), part)


Pair = collections.namedtuple("Pair", "pointer scale")


@triton.jit
def scalars(out, flag, wide, huge, half: tl.float16, brain: tl.bfloat16, pair, nested, nothing):
    tl.store(out, tl.where(flag, 1.0, 2.0))
    tl.store(out + 1, wide)
    tl.store(out + 2, huge)
    tl.store(out + 3, half)
    tl.store(out + 4, brain)
    tl.store(out + 5, tl.load(pair.pointer) * pair.scale)
    tl.store(out + 6, tl.load(nested[0][0]) + nested[0][1] + nested[1])


def test_every_kind_of_argument():
    out, x = torch.empty(7, dtype=torch.float64, device="cuda"), torch.tensor([3.0], device="cuda")
    bits = triton.reinterpret(x.view(torch.int32), tl.float32)
    scalars[(1,)](out, True, -(2**40), 2**63, 0.5, -1.5, Pair(x, 1.5), ((bits, 1), -7), None)
    assert out.tolist() == [1, -(2**40), 2**63, 0.5, -1.5, 4.5, -3]


@triton.jit
def gather(addresses, out):
    row = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(row + tl.arange(0, 32))))


def test_pointers_stored_in_a_tensor():
    rows = [torch.full((32,), float(n), device="cuda") for n in (1, 2, 3)]
    addresses = rows[0].untyped_storage().data_ptr(), rows[1].data_ptr(), rows[2].data_ptr()
    table = torch.tensor(addresses, device="cuda")
    gather[(3,)](table, out := torch.empty(3, device="cuda"))
    assert out.tolist() == [32, 64, 96]
    del rows[1]
    with failing("out-of-bounds"):
        gather[(3,)](table, out)


@triton.jit
def product(a, b, c, k, M: tl.constexpr):
    right = tl.make_tensor_descriptor(b, [k, 64], [64, 1], [64, 64])
    acc = tl.zeros((M, 64), tl.float32)
    for at in range(0, k, 64):
        acc = tl.dot(a.load([0, at]), right.load([at, 0]), acc)
    c.store([0, 0], acc)


@pytest.mark.parametrize(
    ("target", "ctas", "instruction"),
    [("sm_90a", 2, "wgmma"), ("sm_100a", 1, "tcgen05.mma"), ("sm_80", 1, "mma.sync")],
)
def test_descriptors_from_the_host_and_the_device(target, ctas, instruction, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    product.device_caches.clear()
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in [(120, 192), (192, 64)])
    c = torch.empty(120, 64, device="cuda")
    a_tiles, c_tiles = (TensorDescriptor.from_tensor(each, [128, 64]) for each in (a, c))
    compiled = product[(1,)](a_tiles, b, c_tiles, 192, 128, num_ctas=ctas)
    assert instruction in compiled.asm["ptx"] and torch.equal(c, a.float() @ b.float())


load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def doubled(source, target, WAIT: gl.constexpr):
    tile = gl.allocate_shared_memory(source.dtype, source.block_type.shape, source.layout)
    full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(full, count=1)
    mbarrier.expect(full, source.block_type.nbytes)
    load(source, [0, 0], full, tile)
    if WAIT:
        mbarrier.wait(full, 0)
    tile.store(2 * tile.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])))
    fence_async_shared()
    store(target, [0, 0], tile)
    tma.store_wait(0)


def test_gluon():
    x, y = torch.randn(32, 32, device="cuda"), torch.empty(32, 32, device="cuda")
    layout = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
    tiles = [GluonDescriptor.from_tensor(each, [32, 32], layout) for each in (x, y)]
    doubled[(1,)](*tiles, True)
    assert torch.equal(y, 2 * x)
    with failing(r"(?s)race: .*tile.load"):
        doubled[(1,)](*tiles, False)


@triton.jit
def relay(source, target, WAIT: tl.constexpr):
    if WAIT:
        tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    tl.store(target + tl.arange(0, 128), tl.load(source + tl.arange(0, 128)))


def test_dependent_launch():
    def twice(between=lambda x: x.view(-1), **options):
        relay[(1,)](torch.ones(128, device="cuda"), middle := torch.empty(128, device="cuda"), True)
        between(middle)
        relay[(1,)](middle, torch.empty_like(middle), **options)

    twice(WAIT=False)
    twice(WAIT=True, launch_pdl=True)
    for between in (torch.sum, lambda x: x.mul_(2), lambda x: torch.cuda.synchronize()):
        twice(between, WAIT=False, launch_pdl=True)
    with failing("griddepcontrol.wait"):
        twice(WAIT=False, launch_pdl=True)
    # An autotuned kernel does not overlap its own trials.
    tuner = triton.autotune([triton.Config({"WAIT": waits}) for waits in (False, True)], [])
    tuner(relay)[(1,)](*torch.ones(2, 128, device="cuda"), launch_pdl=True)


@triton.jit
def meet(count):
    tl.atomic_add(count, 1)
    while tl.atomic_add(count, 0) < tl.num_programs(0):
        pass


def test_cooperative_launch():
    meet[(3,)](count := torch.zeros(1, dtype=torch.int32, device=0), launch_cooperative_grid=True)
    assert count.item() == 3
    with failing("cooperative"):
        meet[(100_000,)](count, launch_cooperative_grid=True)


@triton.jit(debug=True)
def talkative(x):
    tl.device_print("seen", tl.load(x))
    tl.device_assert(tl.load(x) > 0, "not positive")


def test_printing_and_asserting(capfd):
    talkative[(1,)](torch.tensor([41], device="cuda"), num_warps=1)
    assert "seen: 41" in capfd.readouterr().out
    with failing("not positive"):
        talkative[(1,)](torch.tensor([-1], device="cuda"), num_warps=1)


def tuned(*blocks):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], ["n"], cache_results=True)


def test_autotuning_checks_each_config_and_keeps_the_first(monkeypatch):
    x, y = torch.ones(320, device="cuda"), torch.ones(320, device="cuda")
    kernel = tuned(128, 256)(accumulate)
    kernel[lambda meta: (triton.cdiv(320, meta["BLOCK"]),)](x, y, 320)
    assert kernel.best_config.kwargs == {"BLOCK": 128} and torch.equal(y, 2 * x)
    # The grid suits only the first.
    with failing(r"(?s)out-of-bounds.*BLOCK: 256"):
        tuned(128, 256)(accumulate)[(2,)](x, y, 512)
    monkeypatch.setenv("TILEWRIGHT_TRITON_CONFIGS", "1")
    tuned(128, 256)(accumulate)[(2,)](x, y, 512)
    monkeypatch.setenv("TILEWRIGHT_TRITON_CONFIGS", "0")
    with failing("must be a positive integer"):
        kernel[(3,)](x, y, 320)


def test_a_benchmark_runs_once():
    x, y = torch.ones(320, device="cuda"), torch.zeros(320, device="cuda")
    times = triton.testing.do_bench(lambda: add_to(y, x), quantiles=[0.5, 0.2, 0.8])
    assert len(times) == 3 and all(map(math.isnan, times)) and torch.equal(x, y)


def test_the_binding_of_cublas():
    blas = triton._C.libtriton.nvidia.cublas.CublasLt(torch.empty(1024, device="cuda"))
    a, b, out = (torch.ones(rows, 3, device="cuda").half() for rows in (2, 3, 2))
    blas.matmul(a, b.triu(), out)
    blas.gemm(a, b, out.clone(), out, 2.0, -1.0)
    assert out.tolist() == [[3, 4, 5]] * 2


def test_the_card():
    driver = triton.runtime.driver.active
    found, card = driver.utils.get_device_properties(0), torch.cuda.get_device_properties(0)
    assert found["multiprocessor_count"] == card.multi_processor_count
    assert found["max_shared_mem"] == 227 * 1024 and driver.get_current_target().arch == 90
    assert type(triton.backends.backends["nvidia"].driver()) is type(driver)
    assert driver.get_active_torch_device() == torch.zeros(1, device="cuda").device
