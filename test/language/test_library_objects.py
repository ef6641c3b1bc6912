"""The objects of libraries, too, are watched between calls and never frozen in a loop."""

import collections
import ctypes
import functools
import io
import logging
import os
import pathlib
import queue
import sys
import threading
import types

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.language.captures.watch import Watch

torch = pytest.importorskip("torch")
nn = torch.nn


def factory_of(read):
    """Gives a function that says what a kernel was made from, and a list of the traces."""
    traces = []

    @tw.jit
    def make():
        traces.append(0)
        size = read()

        @T.prim_func
        def main(out: T.Tensor(size, "int32")):
            with T.Kernel(1, threads=1):
                out[0] = 1

        return main

    return lambda: make().program.params[0].shape[0], traces


def follows(read, write, is_cheap=True):
    size, traces = factory_of(read)
    for amount in (2, 4, 2):
        write(amount)
        assert size() == amount
    size()
    count = len(traces)
    assert size() == 2
    assert len(traces) == count or not is_cheap


class Stack(nn.Sequential):
    def first(self):
        return self[0]


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(layer)])

    def last(self):
        return list(self.modules())[-1]


@pytest.mark.parametrize(
    ("hold", "find"),
    [
        (lambda layer: layer, lambda held: held),
        (lambda layer: [layer], lambda held: held[0]),
        (nn.Sequential, lambda held: held[0]),
        (nn.Sequential, lambda held: next(held.children())),
        (nn.Sequential, lambda held: held.get_submodule("0")),
        (lambda layer: nn.ModuleDict({"norm": layer}), lambda held: held["norm"]),
        (Stack, lambda held: held.first()),
        (Model, lambda held: held.blocks[0][0]),
        (Model, lambda held: held.last()),
    ],
)
def test_a_stock_layer_is_watched_wherever_it_is(hold, find):
    held = hold(layer := nn.LayerNorm(3))
    follows(lambda: find(held).eps, lambda n: setattr(layer, "eps", n))
    follows(lambda: 4 if find(held).training else 2, lambda n: layer.train(n == 4))
    follows(
        lambda: next(find(held).parameters()).element_size(),
        lambda n: layer.to(torch.half if n == 2 else torch.float),
    )


def widen(layer, digits):
    layer.in_features = int("1" * digits)


def test_a_layer_that_is_replaced_or_called():
    layers = nn.Sequential(nn.Identity())
    follows(lambda: layers[0].in_features, lambda n: layers.__setitem__(0, nn.Linear(n, 1)))
    follows(lambda: str(layers[0]).count("1") - 1, lambda n: widen(layers[0], n))
    layers[0] = layer = nn.LeakyReLU()
    slope = functools.partial(setattr, layer, "negative_slope")
    follows(lambda: int(-layers(-torch.ones(()))), slope, is_cheap=False)
    key = (watch := Watch(layers)).key()
    slope(7)
    assert watch.key() not in (key, None)


@pytest.mark.parametrize(
    "read",
    [lambda t: 4 if t[0] > 3 else 2, lambda t: len(range(t[0])), lambda t: np.max(t.numpy())],
)
def test_elements_written_behind_the_version(read):
    tensor = torch.zeros(1, dtype=torch.int32)
    follows(lambda: int(read(tensor)), lambda n: tensor.data.fill_(n), is_cheap=False)


def test_a_tensor_that_gives_only_its_size():
    tensor = torch.zeros(1)
    follows(lambda: len(tensor), lambda n: setattr(tensor, "data", torch.zeros(n)))
    size, traces = factory_of(lambda: (lambda weight: int(weight.shape[0]))(tensor))
    for _ in range(3):
        tensor.add_(1)
        assert size() == 2
    assert len(traces) == 1


def test_tensor_arguments_beside_a_layer_cause_no_trace(capsys):
    @tw.jit
    def shift(x, layers):
        print("traced")
        x: T.Tensor(T.dynamic("n"), x.dtype)
        with T.Kernel(1, threads=1):
            x[0] += float(layers[0].eps)

    layers = nn.Sequential(nn.LayerNorm(3))
    assert len({id(shift.compile(torch.zeros(3), layers)) for _ in range(3)}) == 1
    assert capsys.readouterr().out == "traced\n"


def test_ordinary_functions_cause_no_trace():
    def read():
        if not os.cpu_count():
            sys.exit(1)
        return len(os.path.basename("a/b")) + len(pathlib.Path("a/b").name)

    size, traces = factory_of(read)
    assert [size(), size(), len(traces)] == [2, 2, 1]


def test_a_file_by_a_path_made_on_the_spot(tmp_path):
    name = str(path := tmp_path / "size")
    follows(lambda: int(pathlib.Path(name).read_text()), lambda n: path.write_text(str(n)), False)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(8)])
def test_what_a_cache_holds(cache):
    record, table = cache(lambda name: types.SimpleNamespace()), cache(lambda name: ({}, name))
    name = "some"
    follows(lambda: record(name).size, lambda n: setattr(record(name), "size", n))
    follows(lambda: table(name=name)[0]["size"], lambda n: table(name=name)[0].update(size=n))
    size, traces = factory_of(lambda: double(len(name)))
    double = cache(lambda n: 2 * n)
    assert [size(), double(9), size(), len(traces)] == [8, 18, 8, 1]


def test_settings_of_pytorch(request):
    request.addfinalizer(functools.partial(torch.set_default_dtype, torch.float))
    backend, device = torch.backends.cuda, "cpu"
    request.addfinalizer(functools.partial(backend.enable_flash_sdp, backend.flash_sdp_enabled()))
    for read in (lambda: torch.empty(0).element_size(), lambda: torch.finfo().bits // 8):
        follows(read, lambda n: torch.set_default_dtype(torch.half if n == 2 else torch.float))
    follows(lambda: 2 + 2 * backend.flash_sdp_enabled(), lambda n: backend.enable_flash_sdp(n == 4))
    follows(
        lambda: 2 + 2 * torch.is_autocast_enabled(device),
        lambda n: torch.set_autocast_enabled(device, n == 4),
    )


def test_the_level_of_a_logger():
    log = logging.getLogger(__name__)
    follows(lambda: log.level, log.setLevel)
    follows(lambda: 2 if log.isEnabledFor(3) else 4, log.setLevel)
    follows(lambda: logging.getLogger(__name__).getEffectiveLevel(), log.setLevel, is_cheap=False)


def test_reassigned_defaults(launch):
    def part(amount=1):
        return amount

    def store(out: T.Tensor(1, "int32"), tens=1, *, hundreds=1):
        with T.Kernel(1, threads=1):
            out[0] = macro() + 10 * tens + 100 * hundreds

    macro, kernel, out = T.macro(part), tw.jit(store), np.zeros(1, np.int32)
    launch(kernel, out)
    part.__defaults__, store.__defaults__, store.__kwdefaults__ = (2,), (3,), {"hundreds": 4}
    launch(kernel, out)
    assert out[0] == 432


def steps(step, length=None):
    """What a loop stores. It has a run-time length if none is given."""

    @tw.jit
    def store(out: T.Tensor(3, "float32"), count: T.int32):
        with T.Kernel(1, threads=1):
            for k in range(length or count):
                out[k] = step()

    store(out := np.zeros(3, np.float32), 3)
    return out.tolist()


def bump_item(owner, key=0):
    owner[key] += 1
    return float(owner[key])


def bump_value(owner):
    owner.value += 1
    return float(owner.value)


def bump_variable(environment):
    environment["STEPS"] += "."
    return len(environment["STEPS"])


def with_value(owner, value=0):
    owner.value = value
    return owner


def filled(items):
    for item in (1, 2, 3):
        items.put(item)
    return items


@pytest.mark.parametrize(
    ("make", "step"),
    [
        (lambda: torch.zeros(1), bump_item),
        (lambda: torch.zeros(1), lambda tensor: tensor.data.add_(1).item()),
        (lambda: with_value(nn.Identity()), bump_value),
        (lambda: with_value(nn.Identity(), nn.Parameter(torch.zeros(()), False)), bump_value),
        (lambda: with_value(threading.Event()), bump_value),
        (lambda: collections.UserDict({0: 0}), bump_item),
        (lambda: collections.UserList([3, 2, 1]), lambda items: items.pop()),
        (lambda: collections.ChainMap({}, {0: 0}), bump_item),
        (lambda: os.environ.update(STEPS="") or os.environ, bump_variable),
        (ctypes.c_int, bump_value),
        (ctypes.c_int * 2, bump_item),
        (lambda: filled(queue.Queue()), lambda items: items.get_nowait()),
        (io.StringIO, lambda text: text.write("a") and text.tell()),
    ],
)
def test_a_change_is_unrolled_or_refused(make, step, monkeypatch):
    monkeypatch.setenv("STEPS", "")
    assert steps(functools.partial(step, make()), 3) == [1, 2, 3]
    with pytest.raises(tw.CompileError, match="cannot change under run-time control"):
        steps(functools.partial(step, make()))


@pytest.mark.parametrize("length", [3, None])
def test_a_change_that_cannot_be_taken_back_is_refused(length):
    large, table, name = torch.zeros(2**16), functools.cache(lambda name: [0]), "some"
    with pytest.raises(tw.CompileError, match="a Python Tensor cannot change"):
        steps(lambda: bump_item(large), length)
    with pytest.raises(tw.CompileError, match="a Python list that a cache holds cannot change"):
        steps(lambda: bump_item(table(name)), length)


def test_a_tensor_changed_in_the_kernel_itself():
    total = torch.zeros(())

    @tw.jit
    def store(out: T.Tensor(3, "float32")):
        with T.Kernel(1, threads=1):
            for k in range(3):
                alias = total
                alias += 1
                out[k] = total.item()

    store(out := np.zeros(3, np.float32))
    assert out.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (lambda: nn.Linear(1, 1), lambda layer: next(layer.parameters()).element_size()),
        (lambda: nn.Linear(4, 1), lambda layer: layer.state_dict()["weight"].numel()),
        (lambda: torch.full((), 3), lambda tensor: tensor.clone().add_(1).item()),
        (threading.Event, lambda event: 4 + event.is_set()),
        (lambda: filled(queue.SimpleQueue()), lambda items: 1 + items.qsize()),
        (lambda: functools.cache(lambda name: [4]), lambda table: table("some")[0]),
    ],
)
def test_a_helper_that_only_reads_is_allowed(make, read):
    assert steps(functools.partial(read, make())) == [4] * 3
