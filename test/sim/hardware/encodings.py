"""Arguments for the driver's encoders of tensor maps: seeded, and near the edge of each rule."""

import ctypes
import random

import numpy as np

from tilewright.errors import LaunchError
from tilewright.runtime import driver
from tilewright.sim.tma import driver as stand_in
from tilewright.sim.tma.fields import ELEMENTS, MAP_BYTES

KINDS = ("tiled", "im2col")
_COUNT, _BATCH = 2000, 500
_HOPPER_TYPES = 13


def arguments(kind, seed):
    """What `encode_tiled` or `encode_im2col` takes."""
    rng = random.Random(seed)

    def pick(usual, rare=()):
        return rng.choice(rare if rare and rng.random() < 0.03 else usual)

    rank = pick(range(1 if kind == "tiled" else 3, 6), (1, 2, 6))
    data_type, interleave = (
        rng.randrange(_HOPPER_TYPES),
        pick((0, 0, 0, 1, 2) if rank > 2 else (0,)),
    )
    swizzle = pick((1,) if interleave == 2 else range(4), (0, 2, 3))
    size = ELEMENTS[stand_in.DATA_TYPES[data_type]].bits // 8
    address = 0x7F1234567000 + pick(range(0, 256, 32), (8, 16, 2**49, 2**56, 2**57))
    sizes = (1, 2, 3, 7, 16, 32, 64, 100, 128, 256, 1000)
    dims = [pick(sizes, (0, 2**16, 2**31, 2**32, 2**32 + 1)) for _ in range(rank)]
    pitches = (32, 96, 256, 1024, 4096, 2**16, 2**17)
    strides = [pick(pitches, (0, 8, 16, 2**37 + 32, 2**40 - 32, 2**40)) for _ in range(rank - 1)]
    row = pick(
        [n for n in (16, 32, 48, 64, 128, 256) if n <= 16 << swizzle or not swizzle], (8, 256)
    )
    steps = [pick((1, 1, 1, 2, 3, 8), (0, 9)) for _ in range(rank)]
    if kind == "tiled":
        box = [[row // size, *(pick((1, 2, 5, 8, 64), (0, 256, 257)) for _ in range(rank - 1))]]
    else:
        edge = 2 ** (16 // max(rank - 2, 1) - 1)
        edges = (-edge - 1, -edge, edge - 1, edge)
        corners = [[pick((-3, -1, 0, 0, 2), edges) for _ in range(rank - 2)] for _ in range(2)]
        box = [*corners, row // size, pick((1, 7, 64, 256, 1024), (0, 1025))]
    fill = pick((0, 1) if data_type > 5 else (0,), (1,))
    return data_type, address, dims, strides, *box, steps, interleave, swizzle, seed % 4, fill


def simulated(kind, args):
    """The map's bytes, or none if it is refused."""
    try:
        return getattr(stand_in, f"encode_{kind}")(*args)
    except LaunchError:
        return b""


def measured(kind, args):
    data_type, address, dims, strides, *box, steps, interleave, swizzle, l2, fill = args

    def listed(item, values):
        return (item * 8)(*values)

    box = [listed(ctypes.c_int32, part) if isinstance(part, list | tuple) else part for part in box]
    storage = ctypes.create_string_buffer(2 * MAP_BYTES)
    start = ctypes.addressof(storage) + -ctypes.addressof(storage) % MAP_BYTES
    with driver.devices()[0].current():
        status = getattr(ctypes.CDLL("libcuda.so.1"), f"cuTensorMapEncode{kind.capitalize()}")(
            ctypes.c_void_p(start),
            data_type,
            len(dims),
            ctypes.c_void_p(address),
            listed(ctypes.c_uint64, dims),
            listed(ctypes.c_uint64, strides),
            *box,
            listed(ctypes.c_uint32, steps),
            interleave,
            swizzle,
            l2,
            fill,
        )
    return b"" if status else ctypes.string_at(start, MAP_BYTES)


def sweep(kind, encode):
    """The maps in batches, with zeros for those that are refused."""
    maps = [encode(kind, arguments(kind, seed)).ljust(MAP_BYTES, b"\0") for seed in range(_COUNT)]
    batches = np.frombuffer(b"".join(maps), np.uint8).reshape(-1, _BATCH * MAP_BYTES)
    return {f"from {_BATCH * number}": batch for number, batch in enumerate(batches)}


def encode_on_gpu(descriptor):
    """What the driver makes of a `Descriptor`."""
    d = descriptor
    args = (
        stand_in.DATA_TYPES.index(d.element.name),
        d.address,
        d.shape,
        d.strides_bytes,
        *((*d.corners, *d.box) if d.corners else (d.box,)),
        d.element_strides,
        d.interleave_bytes // 16,
        stand_in.SWIZZLE_MODES.index((d.swizzle_bytes, d.atom_bytes, d.flips_halves)),
        d.l2_promotion,
        int(d.fills_nan),
    )
    data = measured("im2col" if d.corners else "tiled", args)
    assert data, f"the driver refuses {d}"
    return data
