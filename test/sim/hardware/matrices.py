"""ldmatrix, stmatrix, mma.sync and wgmma, on small integers so that every sum is exact."""

import functools

import ml_dtypes
import numpy as np

from ..kernels import aligned, registers, small_integers
from .case import Case
from .scalar import expand

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
_THREADS, _POOL_BYTES = 128, 65536


def fill_shared(source, size_bytes):
    """Copies global to shared memory with 128 threads, for any proxy to read."""
    return f"""
    shl.b32 r0, tid, 4; cvt.u64.u32 d0, r0; add.s64 d0, d0, {source}; add.s32 r1, r0, smem;
    fill: ld.global.v4.b32 {registers(4, 4)}, [d0]; st.shared.v4.b32 [r1], {registers(4, 4)};
    add.s64 d0, d0, 2048; add.s32 r1, r1, 2048; add.s32 r0, r0, 2048;
    setp.lt.u32 p0, r0, {size_bytes}; @p0 bra fill;
    fence.proxy.async; bar.sync 0;
    """


def dump_shared(target, size_bytes):
    return f"""
    bar.sync 0; shl.b32 r0, tid, 4; mad.lo.u32 r1, block, {size_bytes}, r0;
    cvt.u64.u32 d0, r1; add.s64 d0, d0, {target}; add.s32 r1, r0, smem;
    dump: ld.shared.v4.b32 {registers(4, 4)}, [r1]; st.global.v4.b32 [d0], {registers(4, 4)};
    add.s64 d0, d0, 2048; add.s32 r1, r1, 2048; add.s32 r0, r0, 2048;
    setp.lt.u32 p0, r0, {size_bytes}; @p0 bra dump;
    """


def _move(verb, pointer, first, count, size=4):
    """Loads or stores `count` registers in each thread."""
    lines = [f"mad.wide.u32 d1, tid, {size * count}, {pointer};"]
    for index in range(count):
        pair = [f"{'r' if size == 4 else 'x'}{first + index}", f"[d1 + {size * index}]"]
        lines.append(
            f"{verb}.global.b{8 * size} {', '.join(pair if verb == 'ld' else pair[::-1])};"
        )
    return "\n".join(lines)


def _values(type_name, words, seed):
    """`words` 32-bit registers' worth for each thread."""
    dtype = np.dtype(DTYPES[type_name])
    values = small_integers((_THREADS, 4 * words // dtype.itemsize), dtype, seed)
    if type_name == "tf32":  # The bits below tf32's precision must be dropped, not rounded.
        values.view(np.uint32)[...] |= 0x1FFF
    return values


def _result(out):
    # Adding zero makes -0 the same as 0.
    return lambda: {"": out + out.dtype.type(0)}


def transfer(opcode):
    count = int(opcode.split(".x")[1][0]) if ".x" in opcode else 1
    data = aligned(np.arange(2048, dtype=np.uint16))
    out = aligned(np.zeros(2048, np.uint16))
    rows = "mul.lo.u32 r2, tid, 37; and.b32 r2, r2, 255; mad.lo.u32 r2, r2, 16, smem;"
    load, store = _move("ld", "arg0", 8, count), _move("st", "arg1", 8, count)
    body = {
        "ld": f"{rows} {opcode} {registers(8, count)}, [r2]; {store}",
        "st": f"{rows} {load} {opcode} [r2], {registers(8, count)}; {dump_shared('arg1', 4096)}",
        "mo": f"{load} {opcode} r8, r8; {store}",
    }[opcode[:2]]
    return Case(fill_shared("arg0", 4096) + body, [data, out], _result(out), shared_bytes=4096)


def mma(form):
    shape, *types = form.split(".")
    m, n, k = map(int, shape[1:].replace("n", "k").split("k"))
    size = 8 if types[0] == "f64" else 4
    words = [
        count * np.dtype(DTYPES[t]).itemsize // 128
        for count, t in zip((m * n, m * k, n * k, m * n), types, strict=True)
    ]
    args = [_values(t, w, seed) for seed, (t, w) in enumerate(zip(types, words, strict=True))]
    counts = [4 * w // size for w in words]
    lines = [
        ".reg .b64 x<40>;",
        *(_move("ld", f"arg{i}", 10 * i, counts[i], size) for i in (1, 2, 3)),
    ]
    vectors = ", ".join(registers(10 * i, count) for i, count in enumerate(counts))
    vectors = vectors if size == 4 else vectors.replace("r", "x")
    lines.append(f"mma.sync.aligned.{shape}.row.col.{'.'.join(types)} {vectors};")
    return Case(
        "\n".join([*lines, _move("st", "arg0", 0, counts[0], size)]), args, _result(args[0])
    )


def wgmma(types, n, swizzle, *, a="K", b="K", start=0, base_offset=0, scale=1, adds=1):
    """`a` and `b` are "K" or "MN" for the major dimension, or `a` is "registers"."""
    d_type, a_type, b_type = types.split(".")
    size, count = np.dtype(DTYPES[a_type]).itemsize, n * np.dtype(DTYPES[d_type]).itemsize // 8
    half = _POOL_BYTES // 2
    pool = [_values(t, half // 512, seed).view(np.uint8) for seed, t in enumerate((a_type, b_type))]
    args = [aligned(np.stack(pool)), _values(d_type, count, 2), _values(a_type, 4, 3)]

    def descriptor(register, offset, major):
        span = swizzle or 16
        leading, stride = (16 * span, 8 * span) if major == "MN" else (128, max(8 * span, 256))
        if not swizzle and major == "MN":
            leading, stride = 128, 384
        bits = (
            (0, 128, 64, 32).index(swizzle) << 62 | base_offset << 49 | stride << 28 | leading << 12
        )
        address = (
            f"add.s32 r0, smem, {offset + start}; shr.u32 r0, r0, 4; cvt.u64.u32 {register}, r0;"
        )
        return f"{address} or.b64 {register}, {register}, {bits:#x};"

    tail = "" if d_type == "s32" else f", {scale}, 1"
    if size == 2:
        tail += "".join(f", {int(major == 'MN')}" for major in (a, b) if major != "registers")
    body = f"""
    {fill_shared("arg0", _POOL_BYTES)} {descriptor("d2", 0, a)} {descriptor("d3", half, b)}
    {_move("ld", "arg1", 20, count)} {_move("ld", "arg2", 10, 4)}
    setp.ne.u32 p1, {adds}, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n{n}k{32 // size}.{types} {registers(20, count)},
        {registers(10, 4) if a == "registers" else "d2"}, d3, p1{tail};
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    {_move("st", "arg1", 20, count)}
    """
    return Case(body, args, _result(args[1]), shared_bytes=_POOL_BYTES)


def _wgmma_forms():
    for swizzle in (0, 32, 64, 128):
        for a, b in (("K", "K"), ("MN", "K"), ("K", "MN"), ("registers", "MN")):
            yield ("f32.f16.f16", 128, swizzle), {"a": a, "b": b}
    for types in expand("<f16.f16.f16|f32.bf16.bf16|f32.tf32.tf32|f32.e4m3.e5m2|s32.s8.u8>"):
        yield (types, 32, 128), {}
        yield (types, 24, 64), {"a": "registers"}
    yield ("f32.f16.f16", 256, 128), {"start": 96}
    yield ("f32.f16.f16", 8, 128), {"scale": -1, "adds": 0}
    yield ("f32.f16.f16", 40, 128), {"b": "MN"}
    yield ("f32.f16.f16", 64, 128), {"start": 384}
    yield ("f32.f16.f16", 64, 128), {"start": 384, "base_offset": 3}


_TRANSFERS = [
    *expand("<ld|st>matrix.sync.aligned.m8n8.x<1|2|4><|.trans>.shared.b16"),
    "movmatrix.sync.aligned.m8n8.trans.b16",
]
_MMAS = [
    *expand("m16n8k<8|16>.<f32.f16.f16.f32|f16.f16.f16.f16|f32.bf16.bf16.f32>"),
    *expand("m16n8k<4|8>.f32.tf32.tf32.f32"),
    *expand("<m8n8k16|m16n8k16|m16n8k32>.s32.<s8.s8|u8.s8>.s32"),
    *expand("m16n8k32.f32.<e4m3.e4m3|e5m2.e4m3>.f32"),
    *expand("<m8n8k4|m16n8k4|m16n8k8|m16n8k16>.f64.f64.f64.f64"),
]
CASES = {
    **{opcode: functools.partial(transfer, opcode) for opcode in _TRANSFERS},
    **{f"mma.{form}": functools.partial(mma, form) for form in _MMAS},
    **{
        " ".join(["wgmma", *map(str, args), *(f"{k}={v}" for k, v in options.items())]): (
            functools.partial(wgmma, *args, **options)
        )
        for args, options in _wgmma_forms()
    },
}
