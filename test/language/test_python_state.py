"""What plain Python changes under run-time control is carried or refused, and never frozen."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import types
import warnings

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T

STEPPERS = []
"""Each gives a function whose result depends on how often it has been called."""
COUNT = 0


def stepper(function):
    STEPPERS.append(function)
    return function


class Counter:
    def __init__(self):
        self.count, self.log = 0, []

    def bump(self):
        self.count += 1
        return self.count

    @property
    def next(self):
        return self.bump()

    def __getitem__(self, key):
        return self.bump()

    def __iadd__(self, amount):
        self.count += amount
        return self

    @contextlib.contextmanager
    def turn(self):
        yield self.count
        self.bump()

    def upcoming(self):
        while True:
            yield self.bump()


@stepper
def method():
    return Counter().bump


@stepper
def slot():
    owner = type("Slots", (), {"__slots__": ("count",), "bump": Counter.bump})()
    owner.count = 0
    return owner.bump


@stepper
def class_attribute():
    return functools.partial(Counter.bump, type("Own", (), {"count": 0}))


@stepper
def global_variable():
    def bump():
        global COUNT
        COUNT += 1
        return COUNT

    globals()["COUNT"] = 0
    return bump


@stepper
def closure_variable():
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    return bump


@stepper
def nested_list():
    owner = types.SimpleNamespace(inner=Counter())
    return lambda: owner.inner.log.append(0) or len(owner.inner.log)


@stepper
def growing_dictionary():
    seen = {}
    return lambda: seen.setdefault(len(seen), len(seen))


@stepper
def rotating_queue():
    ring = collections.deque(range(3))
    return lambda: ring.rotate() or ring[0]


@stepper
def numpy_array():
    total = np.zeros(1, int)
    return lambda: int(np.add(total, 1, out=total)[0])


@stepper
def computed_attribute():
    owner, name = Counter(), "count"
    return lambda: setattr(owner, name, owner.count + 1) or owner.count


@stepper
def attribute_that_appears():
    owner = types.SimpleNamespace()

    def is_first():
        result = int(not hasattr(owner, "seen"))
        owner.seen = True
        return result

    return is_first


@stepper
def cycle():
    return functools.partial(next, itertools.cycle([4, 5, 6]))


@stepper
def generator():
    return Counter().upcoming().__next__


@stepper
def random_numbers():
    source = random.Random(0)
    return lambda: source.randrange(100)


@stepper
def generator_made_in_the_loop():
    counter = Counter()
    return T.macro(_first_of).__get__(counter)


def _first_of(counter):
    return next(counter.upcoming())


def _property(counter):
    return counter.next


def _item(counter):
    return counter[0]


def _in_place(counter):
    alias = counter
    alias += 2
    return counter.count


def _in_a_new_list(counter):
    return ([counter] * 2)[1].bump()


def _from_an_iterator(counter):
    return next(iter([counter])).bump()


def _shared_by_a_copy(counter):
    copy.copy(counter).log.append(0)
    return len(counter.log)


def _cached(get):
    return get().bump()


def _manager(counter):
    with counter.turn() as count:
        return count


def _loop(items):
    for item in items:
        return item


def walked(function, make):
    def made():
        return functools.partial(T.macro(function), make())

    made.__name__, made.plain = function.__name__, lambda: functools.partial(function, make())
    return made


generator_made_in_the_loop.plain = method
STEPPERS += [walked(function, Counter) for function in (_property, _item, _in_place, _manager)]
STEPPERS += [walked(f, Counter) for f in (_in_a_new_list, _from_an_iterator, _shared_by_a_copy)]
STEPPERS += [walked(_loop, itertools.count), walked(_cached, lambda: functools.cache(Counter))]
each_stepper = pytest.mark.parametrize("make", STEPPERS, ids=lambda make: make.__name__)


def test_a_loop_of_known_length_is_unrolled(launch):
    want = [[step() for _ in range(4)] for step in (getattr(m, "plain", m)() for m in STEPPERS)]

    @T.prim_func
    def main(out: T.Tensor((len(STEPPERS), 4), "int32")):
        with T.Kernel(1, threads=1):
            for row, make in enumerate(STEPPERS):
                fill_row(out, row, make())

    assert launch(main, out_idx=0).tolist() == want


@T.macro
def fill_row(out, row, step):
    for k in range(4):
        out[row, k] = step()


@each_stepper
@pytest.mark.parametrize("control", ["loop", "branch", "parallel"])
def test_other_control_is_refused(make, control):
    step = make()
    with pytest.raises(tw.CompileError, match="cannot change under run-time control"):

        @T.prim_func
        def main(out: T.Tensor(4, "int32"), n: T.int32):
            with T.Kernel(1, threads=32):
                if control == "loop":
                    for k in range(n):
                        out[k] = step()
                elif control == "parallel":
                    for k in T.Parallel(4):
                        out[k] = step()
                elif n > 0:
                    out[0] = step()


def test_frozen_dataclasses_are_values(launch):
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: object

        def __add__(self, step):
            return dataclasses.replace(self, x=self.x + step)

    @T.prim_func
    def main(out: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                out[i] = (Point(i) + 1).x

    assert launch(main, out_idx=0).tolist() == [1, 2, 3, 4]


def test_a_second_walk_starts_from_the_same_objects(launch):
    counter, weights = Counter(), [5, 100]

    @T.prim_func
    def main(out: T.Tensor(4, "int32"), n: T.int32):
        with T.Kernel(1, threads=1):
            for k in range(3):
                out[k] = counter.bump()
            total = weights.pop()
            for k in range(n):
                total += k
            out[3] = total

    assert launch(main, 4, out_idx=0).tolist() == [1, 2, 3, 106]
    assert (counter.count, weights) == (3, [5])


def test_an_iterator_from_outside_cannot_serve_a_second_walk():
    items = iter(range(100))
    with pytest.raises(tw.CompileError, match="made outside the function"):

        @T.prim_func
        def main(out: T.Tensor(1, "int32"), n: T.int32):
            with T.Kernel(1, threads=1):
                total = next(items)
                for k in range(n):
                    total += k
                out[0] = total


@pytest.mark.filterwarnings("ignore:this adds")
def test_what_an_iteration_makes_or_only_remembers_may_change(launch):
    squares, names = {}, types.SimpleNamespace()

    def square(n):
        if n not in squares:
            squares[n] = n * n
        return squares[n]

    def name(value):
        warnings.warn("this adds to the globals", stacklevel=1)
        names.doubled = value * 2

    @T.prim_func
    def main(out: T.Tensor(32, "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                counter, items = Counter(), iter([10, 20])
                counter.log.append(counter.bump() + counter.next)
                name(i)
                setattr(counter, "co" + "unt", 0)
                pairs = zip(items, counter.log * 2, strict=True)
                out[i] = sum(a * b for a, b in pairs) + square(3) + names.doubled

    assert launch(main, out_idx=0).tolist() == [99 + 2 * i for i in range(32)]
