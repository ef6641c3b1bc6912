"""Arithmetic on the bytes or halves of a register, which CUDA's __v* intrinsics compile to."""

from __future__ import annotations

import numpy as np

from tilewright.sim.isa.decoder import Decoder, Unsupported, rule
from tilewright.sim.isa.elementwise import Function, elementwise
from tilewright.sim.machine.op import Step
from tilewright.sim.ptx.syntax import Name
from tilewright.sim.ptx.types import STORAGE, Array

_OPERATIONS: dict[str, Function] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vabsdiff": lambda a, b: abs(a - b),
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@rule(*(name + count for name in _OPERATIONS for count in "24"))
def _video(d: Decoder) -> Step:
    if any(isinstance(term, Name) and "." in term.text for term in d.terms):
        raise Unsupported("it selects parts of its operands")
    function, count = _OPERATIONS[d.name[:-1]], int(d.name[-1])
    to, *types = (STORAGE[f"{d.choice(('s32', 'u32'))[0]}{32 // count}"] for _ in range(3))
    saturates, adds = d.flag("sat"), d.flag("add")

    def compute(*words: Array) -> Array:
        parts = (np.ascontiguousarray(x).view(t) for x, t in zip(words, types, strict=True))
        exact = function(*(x.astype(np.int64) for x in parts))
        if adds:
            return np.asarray(exact.reshape(-1, count).sum(axis=1).astype(np.uint32))
        exact = exact.clip(np.iinfo(to).min, np.iinfo(to).max) if saturates else exact
        return np.asarray(exact.astype(to).view(np.uint32))

    result, a, b, addend = d.result("u32"), *d.sources("u32", "u32", "u32")
    if adds:
        return elementwise(lambda x, y, z: compute(x, y) + z, result, a, b, addend)
    # The third source would only fill the parts that a selector leaves out.
    return elementwise(compute, result, a, b)
