"""ldmatrix, stmatrix, and dense and sparse mma and wgmma, on small integers for exact sums."""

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


def move(verb, pointer, first, count, size=4):
    """Loads or stores `count` registers in each thread."""
    lines = [f"mad.wide.u32 d1, tid, {size * count}, {pointer};"]
    for index in range(count):
        pair = [f"{'r' if size == 4 else 'x'}{first + index}", f"[d1 + {size * index}]"]
        lines.append(
            f"{verb}.global.b{8 * size} {', '.join(pair if verb == 'ld' else pair[::-1])};"
        )
    return "\n".join(lines)


def vector(first, count, size=4):
    return registers(first, count).replace("r", "r" if size == 4 else "x")


def sizes(shape):
    return tuple(map(int, shape[1:].replace("n", "k").split("k")))


def bits_in(type_name):
    return 8 * np.dtype(DTYPES[type_name]).itemsize if type_name in DTYPES else int(type_name[1])


def values(type_name, words, seed):
    """`words` 32-bit registers' worth for each thread."""
    if type_name not in DTYPES:
        return aligned(np.random.RandomState(seed).randint(0, 256, (_THREADS, 4 * words), np.uint8))
    dtype = np.dtype(DTYPES[type_name])
    result = small_integers((_THREADS, 4 * words // dtype.itemsize), dtype, seed)
    if type_name == "tf32":  # The bits below tf32's precision must be dropped, not rounded.
        result.view(np.uint32)[...] |= 0x1FFF
    return result


def _metadata(type_name, is_ordered=True):
    """A register for each thread, with eight pairs of positions."""
    pairs = [a | b << 2 for a in range(4) for b in range(4) if (a < b if is_ordered else a != b)]
    pairs = [0b0100, 0b1110] if type_name == "tf32" else pairs
    chosen = np.random.RandomState(9).choice(pairs, (_THREADS, 8))
    return aligned((chosen << np.arange(0, 32, 4)).sum(axis=1).astype(np.uint32))


def exact(out):
    # Adding zero makes -0 the same as 0.
    return lambda: {"": out + out.dtype.type(0)}


def transfer(opcode):
    count = int(opcode.split(".x")[1][0]) if ".x" in opcode else 1
    data = aligned(np.arange(2048, dtype=np.uint16))
    out = aligned(np.zeros(2048, np.uint16))
    rows = "mul.lo.u32 r2, tid, 37; and.b32 r2, r2, 255; mad.lo.u32 r2, r2, 16, smem;"
    load, store = move("ld", "arg0", 8, count), move("st", "arg1", 8, count)
    body = {
        "ld": f"{rows} {opcode} {registers(8, count)}, [r2]; {store}",
        "st": f"{rows} {load} {opcode} [r2], {registers(8, count)}; {dump_shared('arg1', 4096)}",
        "mo": f"{load} {opcode} r8, r8; {store}",
    }[opcode[:2]]
    return Case(fill_shared("arg0", 4096) + body, [data, out], exact(out), shared_bytes=4096)


def mma(form, layouts="row.col", sparse="", selector=0):
    shape, *types = form.split(".")
    (m, n, k), types, tail = sizes(shape), types[:4], "".join(f".{word}" for word in types[4:])
    size = 8 if types[0] == "f64" else 4
    # A warp computes four products of this shape.
    lanes = 8 if (shape, types[1]) == ("m8n8k4", "f16") else 32
    elements = (m * n, m * k // (2 if sparse else 1), n * k, m * n)
    words = [count * bits_in(t) // 32 // lanes for count, t in zip(elements, types, strict=True)]
    args = [values(t, w, seed) for seed, (t, w) in enumerate(zip(types, words, strict=True))]
    counts = [4 * w // size for w in words]
    lines = [
        ".reg .b64 x<40>;",
        *(move("ld", f"arg{i}", 10 * i, counts[i], size) for i in (1, 2, 3)),
    ]
    vectors = ", ".join(vector(10 * i, count, size) for i, count in enumerate(counts))
    if sparse:
        args.append(_metadata(types[1], "ordered" in sparse))
        lines.append(move("ld", "arg4", 50, 1))
        vectors += f", r50, {selector}"
    lines.append(f"mma{sparse}.sync.aligned.{shape}.{layouts}.{'.'.join(types)}{tail} {vectors};")
    return Case("\n".join([*lines, move("st", "arg0", 0, counts[0], size)]), args, exact(args[0]))


def wgmma(
    types, n, swizzle, *, a="K", b="K", start=0, base_offset=0, scale=1, adds=1, selector=None
):
    """`a` and `b` are "K" or "MN" for the major dimension, or `a` is "registers"."""
    d_type, a_type, b_type = types.split(".")[:3]
    size, count = -(-bits_in(a_type) // 8), n * bits_in(d_type) // 64
    is_sparse = selector is not None
    form = f"{'.sp' * is_sparse}.sync.aligned.m64n{n}k{(256 << is_sparse) // bits_in(a_type)}"
    half = _POOL_BYTES // 2
    pool = [values(t, half // 512, seed).view(np.uint8) for seed, t in enumerate((a_type, b_type))]
    args = [aligned(np.stack(pool)), values(d_type, count, 2), values(a_type, 4, 3)]
    args.append(_metadata(a_type))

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
    sparsity = f"r9, {selector}, " * is_sparse
    body = f"""
    {fill_shared("arg0", _POOL_BYTES)} {descriptor("d2", 0, a)} {descriptor("d3", half, b)}
    {move("ld", "arg1", 20, count)} {move("ld", "arg2", 10, 4)} {move("ld", "arg3", 9, 1)}
    setp.ne.u32 p1, {adds}, 0;
    wgmma.fence.sync.aligned;
    wgmma.mma_async{form}.{types} {registers(20, count)},
        {registers(10, 4) if a == "registers" else "d2"}, d3, {sparsity}p1{tail};
    wgmma.commit_group.sync.aligned;
    wgmma.wait_group.sync.aligned 0;
    {move("st", "arg1", 20, count)}
    """
    return Case(body, args, exact(args[1]), shared_bytes=_POOL_BYTES)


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
    for a in ("K", "registers"):
        yield ("s32.b1.b1.and.popc", 32, 64), {"a": a}
    for swizzle in (0, 32, 64, 128):
        for a, b in (("K", "K"), ("MN", "MN"), ("registers", "K")):
            yield ("f32.f16.f16", 64, swizzle), {"a": a, "b": b, "selector": int(a == "K")}
    for types in expand("<f16.f16.f16|f32.bf16.bf16|f32.tf32.tf32|f32.e4m3.e5m2|s32.s8.u8>"):
        yield (types, 32, 128), {"selector": 0}
        yield (types, 24, 64), {"a": "registers", "selector": int("f" in types[4:])}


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
    *expand("m16n8k16.<f32.e4m3.e5m2.f32|f16.e5m2.e4m3.f16>"),
    *expand("<m8n8k32|m16n8k32|m16n8k64>.s32.<s4.s4|u4.s4>.s32"),
    *expand("<m8n8k128|m16n8k128|m16n8k256>.s32.b1.b1.s32.<xor|and>.popc"),
]
_QUAD_PAIRS = expand("m8n8k4.<f32.f16.f16.f32|f16.f16.f16.f16|f32.f16.f16.f16> <row|col>.<row|col>")
# Each with the number of its selectors.
_SPARSE_MMAS = {
    "m16n8k16.f32.f16.f16.f32": 4,
    "m16n8k16.f16.f16.f16.f16": 1,
    "m16n8k32.f32.bf16.bf16.f32": 2,
    "m16n8k8.f32.tf32.tf32.f32": 4,
    "m16n8k16.f32.tf32.tf32.f32": 2,
    "m16n8k32.s32.s8.u8.s32": 2,
    "m16n8k64.s32.s8.s8.s32": 1,
    "m16n8k64.f32.e4m3.e5m2.f32": 1,
    "m16n8k64.s32.s4.u4.s32": 2,
    "m16n8k128.s32.s4.s4.s32": 1,
}
CASES = {
    **{opcode: functools.partial(transfer, opcode) for opcode in _TRANSFERS},
    **{f"mma.{form}": functools.partial(mma, form) for form in _MMAS},
    **{f"mma.{form}": functools.partial(mma, *form.split()) for form in _QUAD_PAIRS},
    **{
        f"mma{sparse}.{form} {selector}": functools.partial(mma, form, "row.col", sparse, selector)
        for form, count in _SPARSE_MMAS.items()
        for sparse, selector in [(".sp", 0), *((".sp::ordered_metadata", n) for n in range(count))]
    },
    **{
        " ".join(["wgmma", *map(str, args), *(f"{k}={v}" for k, v in options.items())]): (
            functools.partial(wgmma, *args, **options)
        )
        for args, options in _wgmma_forms()
    },
}
