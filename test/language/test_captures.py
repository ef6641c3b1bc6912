"""A `jit` function never answers with the kernel of other values, nor traces without need."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import itertools
import json
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.language.captures.watch import Watch

CASES = []
"""Each gives a function that reads a number, and one that sets it."""
AMOUNT = 0


def case(function):
    CASES.append(function)
    return function


class Plain:
    def get(self):
        return self.amount

    @property
    def through_property(self):
        return self.amount

    @classmethod
    def of_class(cls):
        return cls.amount


def setter(owner, name="amount"):
    return functools.partial(setattr, owner, name)


def module(text):
    made = types.ModuleType("settings")
    exec(text, vars(made))
    return made


@case
def nested_objects(_):
    outer = types.SimpleNamespace(layers=[Plain(), {"inner": (inner := Plain())}])
    return lambda: outer.layers[1]["inner"].amount, setter(inner)


@case
def through_a_local_name(_):
    outer = Plain()
    outer.inner = Plain()

    def read():
        for each in [outer.inner]:
            return each.amount

    return read, setter(outer.inner)


@case
def replaced_object(_):
    outer = Plain()
    return lambda: outer.inner.amount, lambda n: setter(outer, "inner")(
        types.SimpleNamespace(amount=n)
    )


@case
def slot(_):
    owner = type("Slots", (), {"__slots__": ("amount",)})()
    return lambda: owner.amount, setter(owner)


@case
def inherited_class_attribute(_):
    base = type("Base", (Plain,), {})
    return type("Derived", (base,), {})().of_class, setter(base)


@case
def bound_method(_):
    return (owner := Plain()).get, setter(owner)


@case
def replaced_method(_):
    owner = type("Own", (), {})()
    return lambda: owner.get(), lambda n: setter(type(owner), "get")(lambda self: n)


@case
def hidden_method(_):
    class Derived(Plain):
        def get(self):
            return super().get()

    return (owner := Derived()).get, setter(owner)


@case
def a_property(_):
    owner = Plain()
    return lambda: owner.through_property, setter(owner)


@case
def overwritten_cached_property(_):
    class Lazy:
        @functools.cached_property
        def amount(self):
            return 2

    owner = Lazy()
    return lambda: owner.amount, lambda n: (n == 2 and not vars(owner)) or setter(owner)(n)


@case
def fallback_attribute(_):
    class Table:
        def __getattr__(self, name):
            return values[name]

    values, owner = {}, Table()
    return lambda: [each.amount for each in [owner]].pop(), lambda n: values.update(amount=n)


@case
def special_methods(_):
    class Callable(Plain):
        def __call__(self):
            return self[0]

        def __getitem__(self, index):
            return self.amount

    return (owner := Callable()), setter(owner)


@case
def attribute_by_computed_name(_):
    owner, name = Plain(), "amo"
    return lambda: getattr(owner, name + "unt"), setter(owner)


@case
def attribute_that_appears(_):
    owner = Plain()
    return lambda: getattr(
        owner, "amount", 2
    ), lambda n: vars(owner).clear() if n == 2 else setter(owner)(n)


@case
def dataclass_as_a_dictionary(_):
    owner = dataclasses.make_dataclass("Fields", ["amount"])(0)
    return lambda: dataclasses.asdict(owner)["amount"], setter(owner)


@case
def compared_namespaces(_):
    owner, other = types.SimpleNamespace(), types.SimpleNamespace(amount=3)
    return lambda: 2 + (owner == other), setter(owner)


@case
def template(_):
    owner, text = Plain(), "{0.amount}"
    return lambda: int(text.format(owner)), setter(owner)


@case
def numpy_array(_):
    table = np.zeros(5000)
    return lambda: table.sum(), lambda n: table.put(4321, n)


@case
def queue(_):
    items = collections.deque([0], maxlen=1)
    return lambda: sum(items), items.append


@case
def layered_mapping(_):
    table = collections.ChainMap({}, below := collections.UserDict())
    return lambda: table["amount"], lambda n: below.update(amount=n)


@case
def partial_function(_):
    owner = Plain()
    return functools.partial(lambda of: of.amount, of=owner), setter(owner)


@case
def default_argument(_):
    def read(amount=0):
        return amount

    return read, lambda n: setter(read, "__defaults__")((n,))


@case
def function_attribute(_):
    def read():
        return read.amount

    return read, setter(read)


@case
def helper_in_a_table(_):
    settings, name = module("def get(): return amount"), "get"
    table = {"get": [settings.get]}
    return lambda: table[name][0](), setter(settings)


@case
def decorated_helper(_):
    settings = module("import functools\n@functools.singledispatch\ndef get(x): return amount")
    return lambda: settings.get(1), setter(settings)


@case
def one_of_two_names_for_a_function(_):
    table = types.SimpleNamespace(first=min, second=min)
    return lambda: table.second(2, 3) + table.first(0, 0), lambda n: setter(table, "second")(
        min if n == 2 else max
    )


@case
def attribute_named_like_a_variable(_):
    amount = [owner := Plain()]
    return lambda: amount.copy().pop().amount, setter(owner)


@case
def cached_helper(_):
    get = functools.cache(Plain)
    return lambda: get().amount, setter(get())


@case
def module_imported_by_the_helper(monkeypatch):
    monkeypatch.setitem(sys.modules, "some_settings", settings := module(""))

    def read():
        from some_settings import amount

        return amount

    return read, setter(settings)


@case
def shadowed_builtin(_):
    settings = module("def get(): return abs(2)")
    return (
        settings.get,
        lambda n: (
            vars(settings).pop("abs", None) if n == 2 else setter(settings, "abs")(lambda _: n)
        ),
    )


@case
def environment_by_name(monkeypatch):
    return lambda: int(os.getenv("AMOUNT", "0")), lambda n: monkeypatch.setenv("AMOUNT", str(n))


@case
def environment_by_computed_name(monkeypatch):
    name = "AMOUNT"
    return lambda: int(os.getenv(name)), lambda n: monkeypatch.setenv(name, str(n))


@case
def context_variable(_):
    variable = contextvars.ContextVar("amount")
    return variable.get, variable.set


@case
def thread_local(_):
    owner = threading.local()
    return lambda: owner.amount, setter(owner)


@case
def weak_reference(_):
    reference = weakref.ref(owner := Plain())
    return lambda: reference().amount, setter(owner)


@case
def enum_member(_):
    owner, kinds = Plain(), enum.IntEnum("Kinds", "A B C")
    return lambda: int(owner.amount), lambda n: setter(owner)(kinds(n))


@case
def identity_of_an_object(_):
    owner, special = Plain(), Plain()
    return lambda: 3 if owner.amount is special else 2, lambda n: setter(owner)(
        special if n == 3 else Plain()
    )


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_the_key_follows_what_is_read(make, monkeypatch):
    read, write = make(monkeypatch)
    watch, results = Watch(read), {}
    for amount in (2, 3, 2, 3):
        write(amount)
        key = watch.key()
        assert key is not None
        assert watch.key() == key
        assert results.setdefault(key, read()) == amount


def storing(style, read):
    """Gives a function that launches, and gives what the kernel stored."""

    @tw.jit
    def captured(out: T.Tensor(1, "float32")):
        with T.Kernel(1, threads=1):
            out[0] = read()

    @tw.jit
    def passed(out: T.Tensor(1, "float32"), get):
        with T.Kernel(1, threads=1):
            out[0] = get()

    @tw.jit
    def factory(get):
        amount = get()

        @T.prim_func
        def main(out: T.Tensor(1, "float32")):
            with T.Kernel(1, threads=1):
                out[0] = amount

        return main

    def run():
        out = np.zeros(1, np.float32)
        captured(out) if style == "captured" else (
            passed(out, read) if style == "passed" else factory(read)(out)
        )
        return out[0]

    return run


STYLES = pytest.mark.parametrize("style", ["captured", "passed", "factory"])


@STYLES
def test_a_changed_value_gives_another_kernel(style, monkeypatch):
    for make in (bound_method, helper_in_a_table, environment_by_name):
        read, write = make(monkeypatch)
        run = storing(style, read)
        for amount in (2, 3, 2):
            write(amount)
            assert run() == amount


@STYLES
def test_what_cannot_be_watched_is_traced_at_each_call(style, tmp_path):
    path, counter, stack = tmp_path / "amount.json", itertools.count(2), [3, 2]
    run = storing(style, lambda: json.loads(path.read_text()))
    for amount in (2, 3):
        path.write_text(str(amount))
        assert run() == amount
    for read in (lambda: next(counter), stack.pop):
        run = storing(style, read)
        assert [run(), run()] == [2, 3]


def test_the_same_ir_keeps_its_kernel(tmp_path):
    (path := tmp_path / "amount").write_text("2")

    @tw.jit
    def store(out: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=1):
            out[0] = int(path.read_text())

    assert store.compile() is store.compile()


def test_names_that_only_the_walker_reads(monkeypatch):
    @tw.jit
    def declared(out):
        out: T.Tensor(AMOUNT, "int32")
        with T.Kernel(1, threads=1):
            out[0] = 1

    @tw.jit
    def overridden(out, small=False):
        if small:
            AMOUNT = 1
        out: T.Tensor(AMOUNT + 0, "int32")
        with T.Kernel(1, threads=1):
            out[0] = 1

    for amount in (2, 3):
        monkeypatch.setitem(globals(), "AMOUNT", amount)
        for function in (declared, overridden):
            assert function.compile().program.params[0].shape == (amount,)


def test_what_is_not_read_causes_no_trace(capsys, monkeypatch):
    log, counts, owner, calls = [], [0], types.SimpleNamespace(calls=0), 0

    def count():
        nonlocal calls
        calls += 1
        counts[0] += 1
        owner.calls += 1

    @tw.jit
    def add(x, settings, activation):
        print("traced")
        log.append(x.ndim)
        count()
        assert x.ndim == 1
        x: T.Tensor(T.dynamic("n"), "float32")
        with T.Kernel(1, threads=1):
            x[0] = activation(settings.get()) + int(os.environ.get("AMOUNT", "0"))

    for step in range(1, 4):
        settings = Plain()
        settings.amount, settings.step = 2, step
        monkeypatch.setenv("UNRELATED", str(step))
        add(x := np.zeros(step, np.float32), settings, lambda value: value * 4)
        assert x[0] == 8
    assert capsys.readouterr().out == "traced\n"


def test_arguments_are_not_kept_alive():
    @tw.jit
    def factory(settings, array):
        size = settings.get() + array.shape[0]

        @T.prim_func
        def main(out: T.Tensor(size, "int32")):
            with T.Kernel(1, threads=1):
                out[0] = 1

        return main

    settings, array = Plain(), np.zeros(3)
    settings.amount = 2
    kernel = factory(settings, array)
    assert factory(settings, np.ones(3)) is kernel
    references = weakref.ref(settings), weakref.ref(array)
    del settings, array
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_pytorch_modules_tensors_and_settings():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Linear):
        def width(self):
            return self.weight.shape[1] * self.bias.size(0) * torch.get_default_dtype().itemsize

    layer, scale = Layer(3, 2), torch.tensor(2.0)
    watch = Watch(layer.width, is_traced=True)
    key = watch.key()
    layer.weight = torch.nn.Parameter(torch.ones(2, 3))
    assert key is not None and watch.key() == key
    layer.bias = torch.nn.Parameter(torch.ones(5))
    assert watch.key() != key
    watch = Watch(lambda: 1 if scale > 1 else 0)
    key = watch.key()
    scale.add_(0)
    assert key is not None and watch.key() not in (key, None)
    run = storing("captured", lambda: scale.item())
    assert run() == 2
    scale.data += 1
    assert run() == 3


def test_none_for_a_tensor_whose_size_nothing_else_gives(launch):
    @tw.jit
    def fill(bias, mask: T.ptr, out):
        m, n = T.const("m, n")
        bias: T.Tensor(m, "float32")
        mask = T.match_buffer(mask, n, "bool")
        out: T.Tensor(n, "float32")
        with T.Kernel(1, threads=32):
            T.fill(out, 4)

    launch(fill, None, None, out := np.zeros(3, np.float32))
    assert out.tolist() == [4] * 3
