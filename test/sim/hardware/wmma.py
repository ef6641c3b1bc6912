"""wmma, whose fragments the PTX ISA leaves open: every shape, type and layout."""

import functools
import itertools

import numpy as np

from ..kernels import aligned
from .case import Case
from .matrices import bits_in, exact, fill_shared, move, sizes, values, vector

_WIDE = ("m16n16k16", "m8n32k16", "m32n8k16")
# The types of A and B, with their shapes and accumulators.
_TYPES = {
    "f16": (_WIDE, ("f16", "f32")),
    "bf16": (_WIDE, ("f32",)),
    "s8": (_WIDE, ("s32",)),
    "u8": (_WIDE[:1], ("s32",)),
    "tf32": (("m16n16k8",), ("f32",)),
    "f64": (("m8n8k4",), ("f64",)),
    "s4": (("m8n8k32",), ("s32",)),
    "u4": (("m8n8k32",), ("s32",)),
    "b1": (("m8n8k128",), ("s32",)),
}
_WARP_BYTES = 4096


def _extents(matrix, shape):
    m, n, k = sizes(shape)
    return {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))


def _words(matrix, shape, t):
    rows, columns = _extents(matrix, shape)
    return 8 if t == "f16" and matrix in "ab" else rows * columns * bits_in(t) // 1024


def transfer(matrix, shape, t, layout, space="global", is_padded=True):
    """Each warp loads or stores a matrix of random bits."""
    random = np.random.RandomState(0)
    memory, held = (aligned(random.randint(0, 256, n, np.uint8)) for n in (4 * _WARP_BYTES, 4096))
    size = 8 if t == "f64" else 4
    count = 4 * _words(matrix, shape, t) // size
    length = _extents(matrix, shape)[layout == "row"]
    stride = f", {length + 256 // bits_in(t)}" * is_padded
    if space == "shared":
        start = f"{fill_shared('arg0', memory.nbytes)} mad.lo.u32 r2, warp, {_WARP_BYTES}, smem;"
    else:
        start = f"mad.wide.u32 d2, warp, {_WARP_BYTES}, arg0;"
    address, fragment = "[r2]" if space == "shared" else "[d2]", vector(10, count, size)
    form = f"{matrix}.sync.aligned.{layout}.{shape}{f'.{space}' * bool(space)}.{t}"
    if matrix == "d":
        body = move("ld", "arg1", 10, count, size)
        body += f"wmma.store.{form} {address}, {fragment}{stride};"
    else:
        body = f"wmma.load.{form} {fragment}, {address}{stride};"
        body += move("st", "arg1", 10, count, size)
    result = memory if matrix == "d" else held
    body = f".reg .b64 x<50>; {start} {body}"
    return Case(body, [memory, held], lambda: {"": result}, shared_bytes=memory.nbytes)


def product(shape, t, d_type, c_type, layouts, extra=""):
    """The fragments are unrelated values, also where a load would repeat an element."""
    size, types = 8 if t == "f64" else 4, (d_type, t, t, c_type)
    words = [_words(matrix, shape, each) for matrix, each in zip("dabc", types, strict=True)]
    args = [values(each, n, seed) for seed, (each, n) in enumerate(zip(types, words, strict=True))]
    counts = [4 * n // size for n in words]
    loads = " ".join(move("ld", f"arg{i}", 10 * i, counts[i], size) for i in (1, 2, 3))
    vectors = ", ".join(vector(10 * i, count, size) for i, count in enumerate(counts))
    named = ".".join(types[::3] if t == "f16" else types)
    body = f""".reg .b64 x<50>; {loads}
    wmma.mma{extra}.sync.aligned.{layouts}.{shape}.{named} {vectors};
    {move("st", "arg0", 0, counts[0], size)}"""
    return Case(body, args, exact(args[0]))


def _forms():
    for t, (shapes, accumulators) in _TYPES.items():
        pairs = list(itertools.product(("row", "col"), repeat=2))
        pairs = [("row", "col")] if bits_in(t) < 8 else pairs
        for shape, (a, b) in itertools.product(shapes, pairs):
            yield transfer, ("a", shape, t, a)
            yield transfer, ("b", shape, t, b)
            for c in accumulators:
                yield from ((transfer, (matrix, shape, c, b)) for matrix in "cd")
                for extra in (".xor.popc", ".and.popc") if t == "b1" else ("",):
                    yield product, (shape, t, c, c, f"{a}.{b}", extra)
    for shape in _WIDE:
        yield product, (shape, "f16", "f32", "f16", "row.col")
        yield product, (shape, "f16", "f16", "f32", "row.col")
    yield transfer, ("a", "m32n8k16", "f16", "col", "shared", False)
    yield transfer, ("b", "m8n32k16", "s8", "row", "shared")
    yield transfer, ("d", "m8n32k16", "f32", "col", "", False)


CASES = {
    " ".join(["wmma", *map(str, args)]).strip(): functools.partial(make, *args)
    for make, args in _forms()
}
