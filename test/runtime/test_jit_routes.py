"""The quick route of a repeated call notices what a trace would read, and only that."""

import os
import types

import numpy as np

import tilewright as tw
import tilewright.language as T


def test_objects_and_the_environment(cupy, monkeypatch):
    @tw.jit
    def store(out: T.Tensor(1, "int32"), first=None, second=None):
        with T.Kernel(1, threads=1):
            tens = 0 if first is None else first.inner.amount
            ones = 0 if second is None else second.inner.amount
            out[0] = 100 * int(os.environ["HUNDREDS"]) + 10 * tens + ones

    def settings(amount):
        return types.SimpleNamespace(inner=types.SimpleNamespace(amount=amount))

    def check_all():
        for hundreds, amount in [(1, 2), (1, 3), (4, 3)]:
            monkeypatch.setenv("HUNDREDS", str(hundreds))
            kept.inner.amount = amount
            for args, rest in [
                ((None, None), 0),
                ((kept, None), 10 * amount),
                ((None, kept), amount),
                ((kept, settings(7)), 10 * amount + 7),
            ]:
                store(out, *args)
                assert out.get()[0] == 100 * hundreds + rest

    out, kept = cupy.asarray(np.zeros(1, np.int32)), settings(0)
    check_all()
    monkeypatch.setattr(store, "resolve", None)
    check_all()
