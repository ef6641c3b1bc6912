"""Tensors that are not plain, tracers and autograd, after a plain call has made a route."""

import ctypes
import itertools
import re

import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import adapters, frameworks
from tilewright.runtime.views import host_bytes, is_mapped

torch = pytest.importorskip("torch")
forward_ad = torch.autograd.forward_ad
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")

N = T.dynamic("n")
Vector = T.Tensor((N,), "float32")
TRACERS = "real", "fake", "symbolic", "pre_dispatch", "jit", "export"
_numbers = itertools.count()


@T.prim_func
def add(x: Vector, y: Vector, out: Vector):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            out[i] = x[i] + y[i]


def jit_add(x: Vector, y: Vector):
    out = T.empty(N, "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            out[i] = x[i] + y[i]
    return out


def scaled(x: Vector, by):
    out = T.empty(N, "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            out[i] = x[i] * by
    return out


def new_name():
    return f"test_pytorch::op{next(_numbers)}"


@pytest.fixture(params=["fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Tensors on a GPU, or host tensors that pass for those of the fake driver's first GPU."""
    if request.param == "cuda":
        yield "cuda"
        return
    fake = type(request.getfixturevalue("fake_driver"))
    usual, start = fake._from, adapters.TorchAdapter.__init__

    def from_tensors(self, address):
        """Any address is that of a small tensor, unless the fake driver knows it."""
        if (known := usual(self, address)) is not None or not is_mapped(address, address + 1):
            return known
        ends = range(address - address % 4096 + 2**17, address, -4096)
        return host_bytes(address, next(end for end in ends if is_mapped(address, end)))

    def on_the_host(self):
        start(self)
        self.gpu_type = 0

    def symbol(self, name):
        """That of streams fails, so the launcher asks Python."""
        return (
            find(self, name)
            if "stream" not in name
            else ctypes.cast(failing, ctypes.c_void_p).value
        )

    find, failing = adapters.TorchAdapter.symbol, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 1)
    monkeypatch.setattr(adapters.TorchAdapter, "symbol", symbol)
    quick = lambda: 0, torch._C._dynamo.guards._empty_strided_cpu
    monkeypatch.setattr(fake, "_from", from_tensors)
    monkeypatch.setattr(adapters.TorchAdapter, "__init__", on_the_host)
    monkeypatch.setattr(adapters.TorchAdapter, "allocation", lambda self: quick)
    monkeypatch.setattr(frameworks._Torch, "has_gpus", lambda self: True)
    monkeypatch.setattr(frameworks._Torch, "device", lambda self, array: -array.is_meta)
    monkeypatch.setattr(frameworks._Torch, "stream_reader", lambda self: lambda device: 0)
    adapters.reset()
    yield "cpu"
    adapters.reset()


@pytest.fixture
def x(device):
    return torch.arange(8.0, device=device)


@pytest.fixture
def library_x():
    """`tw.ops` keeps its launches for the whole process, so it must not meet the fake driver."""
    return torch.arange(32.0, device=frameworks.torch_device()).reshape(4, 8).sin()


@pytest.fixture(params=["kernel", "jit", "operator"])
def plus(request, x):
    """Adds two vectors. It has been called with distinct ones and with the same one twice."""
    function = tw.jit(jit_add) if request.param == "jit" else tw.compile(add, out_idx=-1)
    if request.param == "operator":
        function = tw.torch_op(new_name(), function)
    for y in (x, x + 1) * 2:
        assert torch.equal(function(x, y), x + y)
    return function


@pytest.fixture
def add_into(x):
    kernel = tw.compile(add)
    kernel(x, x + 1, x + 2)
    return kernel


def test_a_route_serves_each_kind_of_call_that_it_has_seen(x, monkeypatch):
    kernel, weight = tw.compile(add, out_idx=-1), torch.nn.Parameter(x + 1)

    def call_all():
        for y in (x, x + 1, torch.ones(9, device=x.device)[1:]):
            assert torch.equal(kernel(x, y), x + y)
        assert torch.equal(kernel(x[:4], x[4:]), x[:4] + x[4:])
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode():
                assert torch.equal(kernel(x, weight), x + weight)

    call_all()
    monkeypatch.setattr("tilewright.runtime.kernel.bind", None)
    call_all()


def test_a_route_notices_every_difference(x):
    kernel = tw.compile(add, out_idx=-1)
    kernel(x[:1], x[1:2])
    negated = torch.ones(1, dtype=torch.complex64, device=x.device).conj().imag
    zero = torch._efficientzerotensor(1, device=x.device)
    functional = torch._to_functional_tensor(x[:1])
    others = x[:2], x[0], x[:1].int(), x[:1].to("meta"), x[:1].to_sparse(), 1, None
    for other in (*others, negated, zero, functional):
        with pytest.raises(tw.LaunchError, match="cannot take `y`"):
            kernel(x[:1], other)


@pytest.mark.parametrize("start, left", [(0, 0), (0, 28), (8, 0), (8, 32), (8, 60)])
def test_freed_or_shrunk_storage_is_refused(plus, x, start, left):
    y = torch.ones(16, device=x.device)[start : start + 8]
    plus(x, y)
    y.untyped_storage().resize_(left)
    with pytest.raises(tw.LaunchError, match=f"`y`: its storage was freed or shrunk to {left} "):
        plus(x, y)


def test_the_result_of_a_collective_is_waited_for(plus, add_into, x):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor as Pending

    assert torch.equal(plus(x, Pending(x + 1)), 2 * x + 1)
    add_into(x, x, Pending(out := x + 1))
    assert torch.equal(out, 2 * x)


def test_a_distributed_tensor_is_refused(add_into, x):
    from torch.distributed import destroy_process_group, init_process_group
    from torch.distributed.tensor import DTensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        spread = DTensor.from_local(x, init_device_mesh(x.device.type, (1,)))
        with pytest.raises(tw.LaunchError, match="`y`: it is a DTensor"):
            add_into(x, spread, x + 1)
        with pytest.raises(tw.LaunchError, match="`weight`: it is a DTensor"):
            tw.ops.rms_norm(x, spread)
        with pytest.raises(tw.LaunchError, match="`y`: it is a DTensor"):
            tw.check(add_into, x, spread, x + 1)
    finally:
        destroy_process_group()


def test_fake_tensors_give_fake_results(plus, x):
    with torch._subclasses.FakeTensorMode() as mode:
        fake = mode.from_tensor(x)
        out = plus(fake, fake)
    assert (type(out), out.shape) == (type(fake), x.shape)


def test_a_meta_tensor_among_real_ones_is_refused(plus, x):
    meta = torch.nn.Parameter(x.to("meta"))
    with pytest.raises(tw.LaunchError, match="cannot take `y`: it is on"):
        plus(x, meta)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(plus, x):
    rows = torch.stack([x, x * x])
    assert torch.equal(torch.vmap(lambda row: plus(x, row))(rows), x + rows)


def traced(how, function, example):
    from torch.fx.experimental.proxy_tensor import make_fx

    if how == "jit":
        return torch.jit.trace(function, example, check_trace=False)
    if how == "export":
        module = type("Module", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
        return torch.export.export(module(), (example,), strict=False).module()
    if how == "functionalize":
        return make_fx(torch.func.functionalize(function))(example)
    options = {"pre_dispatch": True} if how == "pre_dispatch" else {"tracing_mode": how}
    return make_fx(function, **options)(example)


@pytest.mark.parametrize("how", TRACERS)
def test_tracers_record_every_launch(add_into, x, how):
    plus = tw.jit(jit_add)

    def function(x):
        add_into(x, x + 1, out := torch.zeros_like(x))
        return plus(out, x)

    function(x)
    graph, other = traced(how, function, x), x.flip(0) / 4
    assert torch.equal(graph(other), 3 * other + 1)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_the_library_is_seen_by_pytorch_too(library_x):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor as Pending

    x, softmax = library_x, tw.ops.softmax
    results = [softmax(x), softmax(Pending(x)), torch.vmap(softmax)(x)]
    results += [traced(how, lambda x: softmax(x), 2 * x)(x) for how in (*TRACERS, "functionalize")]
    for result in results:
        torch.testing.assert_close(result, x.softmax(1))


def test_the_library_refuses_what_it_cannot_read(library_x):
    x = library_x
    with forward_ad.dual_level(), pytest.raises(tw.LaunchError, match="`x`: it has a forward-mode"):
        tw.ops.softmax(forward_ad.make_dual(x, x))
    with pytest.raises(tw.LaunchError, match="`x`: it has a forward-mode"):
        torch.func.jvp(tw.ops.softmax, (x,), (x,))
    with pytest.raises(tw.LaunchError, match="`weight`: it is on the device meta"):
        tw.ops.rms_norm(x, torch.nn.Parameter(x[0].to("meta")))
    with pytest.raises(tw.LaunchError, match="`eps`: it is a tensor"):
        tw.ops.rms_norm(torch.nn.Parameter(x), eps=torch.nn.Parameter(torch.tensor(0.5)))
    for view in (x.clone(), x.clone().T):
        tw.ops.softmax(view)
        view.untyped_storage().resize_(0)
        with pytest.raises(tw.LaunchError, match="softmax cannot take `x`: its storage was freed"):
            tw.ops.softmax(view)


def test_compile_breaks_its_graph_at_a_bare_kernel(library_x):
    add_into, x = tw.compile(add), library_x[0]

    @torch.compile(backend="aot_eager")
    def function(x):
        add_into(x, x + 1, out := torch.empty_like(x))
        return 2 * out

    for values in (x[:4], x[4:], x, x):
        torch.testing.assert_close(function(values), 4 * values + 2)


def test_a_tangent_is_refused(plus, x):
    with forward_ad.dual_level():
        assert torch.equal(plus(x, x + 1), 2 * x + 1)
        dual = forward_ad.make_dual(x + 1, x)
        with pytest.raises(tw.LaunchError, match="`y`: it has a forward-mode tangent"):
            plus(x, dual)
    with pytest.raises(tw.LaunchError, match="`y`: it has a forward-mode tangent"):
        torch.func.jvp(lambda y: plus(x, y), (x + 1,), (x,))


def test_a_function_gives_a_kernel_both_derivatives(plus, x):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: plus(x, x))
        backward = jvp = staticmethod(lambda context, d: plus(d.contiguous(), d.contiguous()))

    Double.apply(leaf := x.clone().requires_grad_()).sum().backward()
    assert leaf.grad.tolist() == [2] * 8
    with forward_ad.dual_level():
        out = Double.apply(forward_ad.make_dual(x + 1, x))
        assert torch.equal(forward_ad.unpack_dual(out).tangent, 2 * x)


def test_a_backward_pass_through_an_output_raises(plus, x):
    weight = torch.nn.Parameter(x + 1)
    with torch.no_grad():
        assert not plus(x, weight).requires_grad
    out = plus(x, weight)
    assert torch.equal(out, x + weight)
    (out.detach() * weight).sum().backward()
    with pytest.raises(RuntimeError, match=r"`y` needs one|no autograd formula"):
        (out.mul_(2) + weight).sum().backward()


@pytest.mark.parametrize("how", ["kernel", "operator", "compiled"])
def test_a_backward_pass_through_a_written_argument_raises(add_into, x, how):
    write = add_into if how == "kernel" else tw.torch_op(new_name(), add_into)

    def function(weight):
        whole = torch.zeros(16, device=x.device)
        write(x, weight, whole[8:])
        return whole[8:] + weight

    if how == "compiled":
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out = function(torch.nn.Parameter(x + 1))
    assert torch.equal(out, 3 * x + 2)
    with pytest.raises(RuntimeError, match="has no gradient, and its argument `y` needs one"):
        out.sum().backward()


def test_overwriting_an_intermediate_ends_its_history(add_into, x):
    doubled = 2 * torch.nn.Parameter(x + 1)
    add_into(x, x, doubled)
    with pytest.raises(RuntimeError, match="`out` needs one"):
        doubled.sum().backward()


def test_a_parameter_that_is_updated_stays_a_leaf(add_into, x):
    add_into(weight := torch.nn.Parameter(x + 1), x, weight)
    weight.sum().backward()
    assert (weight.tolist(), weight.grad.tolist()) == ((2 * x + 1).tolist(), [1] * 8)


def test_each_write_raises_the_version(add_into, x):
    whole = torch.zeros(16, device=x.device)
    for read, out in [(x + 1, whole[:8]), (x + 1, whole[8:]), (x, whole[8:]), (x, whole[:8])]:
        before = whole._version, read._version
        add_into(x, read, out)
        assert (whole._version, read._version) == (before[0] + 1, before[1])
    with torch.inference_mode():
        for out in (x + 1, x + 2):
            add_into(x, x, out)
            assert torch.equal(out, 2 * x)


def test_operators_of_one_name_keep_their_own_kernels(x, caplog):
    name = new_name()
    first = tw.torch_op(name, tw.jit(scaled), x, 2)
    graph = traced("real", lambda x: first(x), x)
    second = tw.torch_op(name, tw.jit(scaled), x, by=3)
    assert [each(x)[1].item() for each in (first, graph, second)] == [2, 2, 3]
    assert re.search(f"the new one is {name}_2", caplog.text)


def test_none_and_zeros_pass_through_routes_and_operators(x):
    @tw.jit
    def total(x: Vector, unused: T.Tensor((T.dynamic("m"),), "float32")):
        out = T.zeros(2, "float32")
        with T.Kernel(N, threads=1) as i:
            T.atomic_add(out[0], x[i])
        return out

    kernel = total.compile(x, x)
    op = tw.torch_op(new_name(), kernel)
    for call in (kernel, op, torch.compile(op, fullgraph=True, backend="aot_eager")):
        for unused in (None, x + 1, None):
            assert call(x, unused).tolist() == [28, 0]


@pytest.mark.gpu
def test_a_cuda_graph_clears_at_each_replay():
    @tw.jit
    def count(x: Vector):
        out = T.zeros(1, "float32")
        with T.Kernel(N, threads=1) as i:
            T.pdl_sync()
            T.atomic_add(out[0], x[i])
        return out

    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = count(x), count(x)
    for value in (1, 2, 3):
        x.fill_(value)
        graph.replay()
        assert [out.item() for out in outs] == [8 * value] * 2


@pytest.mark.gpu
def test_a_kernel_that_takes_no_tensor_is_traced():
    @tw.jit
    def sevens():
        out = T.empty(8, "float32")
        with T.Kernel(1, threads=32):
            T.fill(out, 7)
        return out

    x = torch.ones(8, device="cuda")
    assert traced("real", lambda x: x + sevens(), x)(2 * x).tolist() == [9] * 8


def times(x: Vector, by: T.float32):
    out = T.empty(N, "float32")
    with T.Kernel(1, threads=32):
        for i in T.Parallel(N):
            out[i] = x[i] * by
    return out


def test_a_traced_scalar_stays_symbolic_or_is_refused():
    from torch.fx.experimental.proxy_tensor import make_fx

    kernel, x = tw.jit(times), torch.ones(4)
    for call, value in [
        (lambda x: kernel(x, x.shape[0]), 6),
        (lambda x: kernel(x, x.shape[0] / 4), 1.5),
        (lambda x: kernel(x, 2), 2),
    ]:
        assert make_fx(call, tracing_mode="symbolic")(x)(torch.ones(6)).tolist() == [value] * 6
    with pytest.raises(tw.LaunchError, match=r"`by`: it is a Tensor"):
        torch.jit.trace(lambda x: kernel(x, x.shape[0]), x)
    with pytest.raises(tw.LaunchError, match=r"`by`: it is a Tensor"):
        make_fx(lambda x, by: kernel(x, by))(x, torch.tensor(2.0))
    with pytest.raises(tw.LaunchError, match=r"`by`: it must be a number"):
        make_fx(lambda x: kernel(x, "2"))(x)


def test_a_result_that_can_carry_no_history_is_refused():
    kernel, x = tw.compile(add), torch.ones(4, requires_grad=True)
    array, leaf = torch.ones(4).numpy(), torch.zeros(4, requires_grad=True)
    for call, name in [
        (lambda: tw.jit(jit_add)(array, x), "x"),
        (lambda: kernel(x, x, array), "out"),
        (lambda: kernel(x, x, leaf), "out"),
        (lambda: kernel(x, leaf, leaf[:]), "out"),
        (lambda: tw.torch_op(new_name(), kernel)(x, x, leaf), "out"),
    ]:
        with pytest.raises(tw.LaunchError, match=f"`{name}`: .* would be lost"):
            call()
    assert (array.tolist(), leaf.tolist()) == ([1] * 4, [0] * 4)
    kernel(leaf, x.detach(), leaf)
    with torch.no_grad():
        kernel(leaf, x, leaf)
    assert leaf.tolist() == [2] * 4


@pytest.mark.slow
def test_attention_s_quick_way_to_autograd_gives_what_the_general_one_does(device):
    q, k, v = (torch.randn(1, 1, 20, 16, device=device).half().requires_grad_() for _ in range(3))
    quick = tw.ops.attention(q, k, v, True, scale=0.5)
    general, _ = tw.ops.attention(q, k, v, True, scale=0.5, return_lse=True)
    assert type(quick.grad_fn) is not type(general.grad_fn) and torch.equal(quick, general)
    for loss in (torch.sum, lambda out: out.square().sum()):  # The first one's slope is a view.
        found = [
            torch.autograd.grad(loss(x), (q, k, v), retain_graph=True) for x in (quick, general)
        ]
        torch.testing.assert_close(*found)
    (d_q,) = torch.autograd.grad(quick.square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        d_q.sum().backward()
    with torch.no_grad():
        assert not tw.ops.attention(q, k, v, True, scale=0.5).requires_grad
        k += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        quick.sum().backward()
