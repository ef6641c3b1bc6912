"""Tensor copies that do more than move a box, and maps that a kernel builds."""

import functools
import math

import numpy as np

from tilewright import sim

from ..kernels import aligned, small_integers
from .case import Case
from .copies import BARRIER, POOL_BYTES, SIGNAL, coordinates, into_shared
from .matrices import DTYPES, fill_shared
from .operands import operand


def _numbered(shape, dtype="u2"):
    return aligned((np.arange(math.prod(shape)) + 1000).astype(dtype).reshape(shape))


def _awkward(slot=0):
    """Zeros, subnormals, infinities and NaNs, and values at each side of a tie in tf32."""
    values = np.roll(operand("f32", 1)[:64], slot)
    heads = (0x3F800000, 0x3F802000, 0xBF802000, 0, 0x7F7FE000, 0x7F800000, 0x007FE000, 0xFFC00000)
    ties = [head + tail for head in heads for tail in (0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF, 0, 0)]
    return aligned(np.array([values, np.roll(ties, slot)], "u4").reshape(8, 16).view("f4"))


def load(array, box, at, size_bytes, offsets=None, **options):
    tensor = sim.TensorMap(array(), box, **options)
    mode, tail = ("", "") if offsets is None else (".im2col", f", {coordinates(offsets)}")
    copy = f"""@first cp.async.bulk.tensor.{len(at)}d.shared::cluster.global{mode}.{SIGNAL}
        [smem], [arg0, {coordinates(at)}], [{BARRIER}]{tail};"""
    return into_shared(copy, size_bytes, tensor)


def store(array, box, at, reduction="", source=None, **options):
    whole = array()
    tensor = sim.TensorMap(whole, box, **options)
    opcode = f"cp{'.reduce' * bool(reduction)}.async.bulk.tensor.{len(at)}d.global.shared::cta"
    opcode += ".im2col_no_offs" * ("corners" in options)
    body = f"""{fill_shared("arg1", POOL_BYTES)}
    @first {opcode}{reduction}.bulk_group [arg0, {coordinates(at)}], [smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    count = POOL_BYTES // whole.itemsize
    pool = np.resize(source(), count) if source else np.arange(count).astype(whole.dtype)

    def outputs():
        return {"": np.where(np.isnan(whole), np.nan, whole) if reduction else whole}

    return Case(body, [tensor, aligned(pool)], outputs, shared_bytes=POOL_BYTES)


_REPLACEMENTS = [
    "global_address.b64 MAP, 0x7f1234567890",
    "rank.b32 MAP, r9",
    *(f"{name}.b32 MAP, {axis}, r9" for name in ("box_dim", "global_dim") for axis in range(5)),
    *(f"element_stride.b32 MAP, {axis}, r9" for axis in range(5)),
    *(f"global_stride.b64 MAP, {axis}, 0xab12345670" for axis in range(4)),
    *(f"elemtype.b32 MAP, {code}" for code in range(13)),
    *(f"interleave_layout.b32 MAP, {code}" for code in range(3)),
    *(f"swizzle_mode.b32 MAP, {code}" for code in range(4)),
    *(f"fill_mode.b32 MAP, {code}" for code in range(2)),
]


def replacements():
    """Each of two threads replaces a field in a map of its own, of zeros or of ones."""
    maps = aligned(np.zeros((len(_REPLACEMENTS), 2, 128), np.uint8))
    maps[:, 1] = 255
    lines = ["mad.wide.u32 d0, tid, 128, arg0; add.u32 r9, tid, 3;"]
    for number, form in enumerate(_REPLACEMENTS):
        name, rest = form.replace("MAP", f"[d0 + {256 * number}]").split(".", 1)
        lines.append(f"tensormap.replace.tile.{name}.global.b1024.{rest};")
    return Case("\n".join(lines), [maps], lambda: dict(zip(_REPLACEMENTS, maps, strict=True)), 1, 2)


def _tensor(*shape, dtype="u2"):
    return functools.partial(_numbered, shape, dtype)


def _floats(t):
    return functools.partial(small_integers, (6, 24), DTYPES[t])


def _slices(size, *shape):
    """An interleaved tensor, whose rows have slices of `size` bytes."""
    return lambda: _numbered((*shape[:-1], 16 * shape[-1]))[..., : shape[-1] * size // 2]


def _window(lower, upper, steps=None, **options):
    return {"corners": (lower, upper), "element_strides": steps and (1, *steps, 1), **options}


_IMAGES, _CLIPS = _tensor(3, 7, 9, 32), _tensor(2, 4, 5, 6, 16)
_LOADS = {
    "every third row": (_tensor(40, 64), (16, 32), (27, 8), 384, {"element_strides": (3, 1)}),
    "strides from below zero": (
        _tensor(9, 20, 32),
        (4, 15, 32),
        (-1, -3, 0),
        512,
        {"element_strides": (2, 4, 1), "swizzle": 64},
    ),
    "an innermost stride": (_tensor(8, 64), (2, 32), (0, 48), 128, {"element_strides": (1, 3)}),
    **{
        f"interleave {size} {name}": (array, box, at, count * size, {"interleave": size, **options})
        for size in (16, 32)
        for name, (array, box, at, count, options) in {
            "rank 3": (_slices(size, 4, 5, 12), (2, 3, 8), (1, 3, 7), 16, {}),
            "rank 4": (
                _slices(size, 2, 4, 5, 12),
                (3, 24, 3, 8),
                (0, 1, 3, -2),
                72,
                {"swizzle": 32},
            ),
            "strided": (
                _slices(size, 4, 5, 12),
                (3, 1, 8),
                (0, 0, -2),
                6,
                {"element_strides": (2, 1, 3)},
            ),
            "im2col": (
                _slices(size, 3, 4, 5, 6),
                (70, 32),
                (0, 1, 1, 0),
                70,
                {"offsets": (1, 0), **_window((-1, -1), (0, -1))},
            ),
        }.items()
    },
    **{
        f"NaN fill {t}": (_floats(t), (4, 16), (4, 16), 64 * size, {"fill_nan": True})
        for t, size in (("f16", 2), ("bf16", 2), ("f32", 4), ("f64", 8))
    },
    **{
        t: (_awkward, (9, 16), (0, 0), 576, {"element": t, "fill_nan": True})
        for t in ("tf32", "tf32.ftz", "f32.ftz")
    },
    **{
        f"im2col {name}": (array, box, at, 2 * math.prod(box), {"offsets": offsets, **window})
        for name, (array, box, at, offsets, window) in {
            "padded": (_IMAGES, (64, 16), (0, 4, 7, 8), (0, 0), _window((-1, -1), (-1, -1))),
            "offset": (_IMAGES, (64, 32), (0, -1, -2, 0), (2, 1), _window((-1, -2), (-1, 0))),
            "inside": (_IMAGES, (50, 8), (1, 2, 3, 24), (2, 2), _window((0, 1), (-2, -2))),
            "strided": (_IMAGES, (40, 16), (0, 1, 2, 0), (1, 1), _window((-1, -1), (0, 0), (2, 3))),
            "off the grid of its strides": (
                _IMAGES,
                (40, 16),
                (0, 0, 1, 0),
                (0, 1),
                _window((-1, -1), (-1, -1), (2, 3)),
            ),
            "past the batch": (_IMAGES, (99, 16), (2, 3, 0, 24), (0, 0), _window((0, 0), (0, 0))),
            "swizzled": (
                _IMAGES,
                (128, 32),
                (0, 0, 0, 0),
                (1, 0),
                _window((0, 0), (1, 1), swizzle=64),
            ),
            "every other image": (
                _tensor(5, 4, 8),
                (16, 8),
                (-2, 1, 0),
                (0,),
                {"corners": ((0,), (0,)), "element_strides": (2, 1, 1)},
            ),
            "rank 3": (_tensor(4, 30, 16), (70, 16), (1, 20, 0), (3,), _window((-2,), (-1,), (2,))),
            "rank 5": (
                _CLIPS,
                (200, 16),
                (0, 1, 0, -1, 0),
                (1, 2, 0),
                _window((-1, 0, -1), (0, -2, 1), (2, 1, 1)),
            ),
        }.items()
    },
}
_STORES = {
    "every third row": (_tensor(40, 64), (16, 32), (27, 8), {"element_strides": (3, 1)}),
    **{
        f"{t}{reduction}": (
            _awkward,
            (8, 16),
            (0, 0),
            {"element": t, "reduction": reduction, "source": functools.partial(_awkward, 1)},
        )
        for t in ("f32", "f32.ftz", "tf32", "tf32.ftz")
        for reduction in ("", ".add")
    },
    "an innermost stride": (_tensor(8, 64), (2, 32), (0, 48), {"element_strides": (1, 3)}),
    "interleaved": (_slices(32, 2, 4, 5, 12), (2, 1, 3, 8), (0, 1, 3, 7), {"interleave": 32}),
    "im2col": (_IMAGES, (64, 16), (0, 4, 7, 8), _window((0, 0), (0, 0), swizzle=32)),
    "im2col inside": (_IMAGES, (40, 32), (1, 1, 2, 16), _window((1, 0), (-1, -2), (1, 2))),
    "im2col.add": (
        _tensor(3, 20, 8, dtype="f4"),
        (32, 8),
        (1, 15, 0),
        _window((0,), (0,), reduction=".add"),
    ),
}
CASES = {
    **{f"tensor load, {n}": functools.partial(load, *a, **k) for n, (*a, k) in _LOADS.items()},
    **{f"tensor store, {n}": functools.partial(store, *a, **k) for n, (*a, k) in _STORES.items()},
    "tensormap.replace": replacements,
}
