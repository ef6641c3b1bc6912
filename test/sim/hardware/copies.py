"""Asynchronous copies, clusters and atomics."""

import functools

import numpy as np

from tilewright import sim

from ..kernels import CLUSTER_BARRIER, aligned, small_integers, wait
from .case import Case
from .matrices import DTYPES, dump_shared, fill_shared
from .operands import COUNT, bits_of, canonical, operand
from .scalar import expand

POOL_BYTES = 16384
BARRIER = f"smem + {POOL_BYTES}"
SIGNAL = "mbarrier::complete_tx::bytes"


def _counting(shape, dtype):
    return aligned((np.arange(np.prod(shape)) * 7 % 251 + 1).astype(dtype).reshape(shape))


def into_shared(copy, size_bytes, source, blocks=1):
    """Runs `copy` on a filled pool, waits for its bytes, and gives each block's pool."""
    out = aligned(np.zeros((blocks, POOL_BYTES), np.uint8))
    body = f"""
    @first mbarrier.init.shared.b64 [{BARRIER}], 1;
    {fill_shared("arg1", POOL_BYTES)} fence.mbarrier_init.release.cluster; {CLUSTER_BARRIER}
    @first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {size_bytes};
    xor.b32 r9, block, {blocks - 1}; mapa.shared::cluster.u32 r9, smem, r9;
    {copy}
    {wait(BARRIER, 0, ".acquire.cluster")} {dump_shared("arg2", POOL_BYTES)} {CLUSTER_BARRIER}
    """
    args = [source, _counting(POOL_BYTES, np.uint8), out]
    options = {"shared_bytes": POOL_BYTES + 8, "directives": f".reqnctapercluster {blocks}"}
    return Case(body, args, lambda: {"": out}, blocks, **options)


def coordinates(at):
    return "{" + ", ".join(map(str, at[::-1])) + "}"


def tensor_load(shape, dtype, box, swizzle, at, offset=0):
    tensor = sim.TensorMap(_counting(shape, dtype), box, swizzle)
    copy = f"""@first cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.{SIGNAL}
        [smem + {offset}], [arg0, {coordinates(at)}], [{BARRIER}];"""
    return into_shared(copy, np.prod(box) * tensor.array.itemsize, tensor)


def multicast():
    copy = f"""mul.lo.u32 r10, block, 16; mad.lo.u32 r11, block, 2048, smem; mov.b16 h0, 3;
    @first cp.async.bulk.tensor.2d.shared::cluster.global.{SIGNAL}.multicast::cluster
        [r11], [arg0, {{0, r10}}], [{BARRIER}], h0;"""
    return into_shared(copy, 4096, sim.TensorMap(_counting((32, 64), "u2"), (16, 64), 128), 2)


_PEER = f"[r9 + {POOL_BYTES}]"
_PLAIN_COPIES = {
    "bulk from global": (
        f"@first cp.async.bulk.shared::cluster.global.{SIGNAL} [smem + 48], [arg0 + 16], 400, "
        f"[{BARRIER}];",
        400,
    ),
    "bulk to a peer": (
        f"@first cp.async.bulk.shared::cluster.shared::cta.{SIGNAL} [r9 + 4096], [smem + 32], "
        f"512, {_PEER};",
        512,
    ),
    "bulk reduction in a peer": (
        f"@first cp.reduce.async.bulk.shared::cluster.shared::cta.{SIGNAL}.add.u32 [r9 + 4096], "
        f"[smem + 32], 512, {_PEER};",
        512,
    ),
    "st.async": (
        f"mad.lo.u32 r10, tid, 8, r9; st.async.weak.shared::cluster.{SIGNAL}.v2.b32 [r10], "
        f"{{tid, block}}, {_PEER};",
        1024,
    ),
    "distributed shared memory": (
        "mad.lo.u32 r10, tid, 4, r9; ld.shared::cluster.b32 r11, [r10 + 512]; "
        "add.s32 r11, r11, block; st.shared::cluster.b32 [r10], r11; "
        f"red.shared::cluster.add.u32 [r9 + 2048], tid; {CLUSTER_BARRIER}",
        0,
    ),
    "cp.async": (
        "mad.wide.u32 d1, tid, 16, arg0; mad.lo.u32 r10, tid, 32, smem; rem.u32 r11, tid, 17; "
        "cp.async.cg.shared.global [r10], [d1], 16, r11; setp.lt.u32 p1, lane, 9; "
        "cp.async.ca.shared.global [r10 + 16], [d1 + 8], 8, p1; "
        "cp.async.ca.shared.global [r10 + 28], [d1 + 4], 4; cp.async.wait_all;",
        0,
    ),
}


def plain_copy(name):
    return into_shared(*_PLAIN_COPIES[name], _counting(4096, np.uint8), blocks=2)


def tensor_store(shape, dtype, box, swizzle, at, width=None, reduction=""):
    """`width` makes the tensor the first columns of its allocation."""
    whole = small_integers(shape, dtype)
    tensor = sim.TensorMap(whole[..., :width], box, swizzle)
    opcode = f"cp{'.reduce' * bool(reduction)}.async.bulk.tensor.{len(box)}d.global.shared::cta"
    body = f"""{fill_shared("arg1", POOL_BYTES)}
    @first {opcode}{reduction}.bulk_group [arg0, {coordinates(at)}], [smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    args = [tensor, _counting(POOL_BYTES // whole.itemsize, dtype)]
    findings = ["out-of-bounds"] if width else []
    return Case(body, args, lambda: {"": whole}, shared_bytes=POOL_BYTES, findings=findings)


def bulk_reduction(form):
    t = form.split(".")[-1]
    out, values = (aligned(operand(t, slot).astype(f"u{bits_of(t) // 8}")) for slot in (0, 1))
    body = f"""{fill_shared("arg1", values.nbytes)}
    @first cp.reduce.async.bulk.global.shared::cta.bulk_group.{form} [arg0], [smem], {out.nbytes};
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return Case(body, [out, values], lambda: {"": canonical(t, out)}, shared_bytes=values.nbytes)


_ATOMICS = expand(
    "<add.u32|add.u64|min.s32|max.u32|min.s64|inc.u32|dec.u32|and.b32|or.b64|xor.b32|exch.b32|"
    "cas.b16|cas.b32|cas.b64|add.f32|add.f64|add.noftz.f16|add.noftz.f16x2|add.noftz.bf16|"
    "add.noftz.bf16x2>"
)


def atomics(space):
    """Each thread updates a value of its own, and gives what it found and what it left."""
    types = [form.split(".")[-1] for form in _ATOMICS]
    cells = np.stack([[operand(t, slot) for slot in range(3)] for t in types])
    lines = ["mad.lo.u32 r0, block, 1024, tid; mad.wide.u32 d0, r0, 8, arg0;"]
    lines.append("mad.lo.u32 r1, tid, 8, smem;")
    for number, (form, t) in enumerate(zip(_ATOMICS, types, strict=True)):
        kind, (x, y, z) = (
            f"b{bits_of(t)}",
            (f"[d0 + {8 * COUNT * (3 * number + i)}]" for i in range(3)),
        )
        cell = x if space == "global" else "[r1]"
        lines.append(f"""{{ .reg .{kind} a, b, c;
        ld.global.{kind} a, {x}; ld.global.{kind} b, {y}; ld.global.{kind} c, {z};
        st.{space}.{kind} {cell}, a; atom.{space}.{form} c, {cell}, b{", c" * ("cas" in form)};
        ld.{space}.{kind} a, {cell}; st.global.{kind} {x}, a; st.global.{kind} {z}, c; }}""")

    def outputs():
        rows = zip(_ATOMICS, types, cells, strict=True)
        return {form: canonical(t, row[::2].ravel()) for form, t, row in rows}

    return Case("\n".join(lines), [cells], outputs, COUNT // 1024, 1024, 8192, ".maxntid 1024")


def wide_atomics():
    """Every third thread expects a value that differs in one half."""
    cells = _counting((128, 4, 2), "u8")
    cells[:, 1] = cells[:, 0]
    cells[::3, 1, 1] += 1
    body = """.reg .b128 a, b, c; mad.wide.u32 d0, tid, 64, arg0;
    ld.global.b128 a, [d0 + 16]; ld.global.b128 b, [d0 + 32];
    atom.global.cas.b128 c, [d0], a, b; atom.global.exch.b128 a, [d0 + 48], c;
    st.global.b128 [d0 + 16], a;"""
    return Case(body, [cells], lambda: {"": cells})


def contended_atomics():
    out = aligned(np.zeros((4, 8), np.float32))
    body = """
    rem.u32 r0, tid, 7; mad.wide.u32 d0, r0, 4, arg0; cvt.rn.f32.u32 r1, tid;
    red.global.add.f32 [d0], r1; atom.global.max.s32 r2, [d0 + 32], tid;
    atom.global.inc.u32 r2, [d0 + 64], 40;
    red.global.add.v4.f32 [arg0 + 96], {r1, r1, 0f3F800000, r1};"""
    return Case(body, [out], lambda: {"": out}, grid=3)


_LOADS = {
    **{
        f"swizzle {s}": ((40, 128), "u2", (24, (s or 48) // 2), s, (8, 16))
        for s in (0, 32, 64, 128)
    },
    "clipped after": ((20, 40), "f4", (16, 32), 128, (9, 20)),
    "clipped before": ((20, 40), "u2", (16, 32), 64, (-3, -8)),
    "wholly outside": ((20, 40), "u2", (8, 32), 0, (20, 0)),
    "rank 1": ((1000,), "u1", (256,), 0, (816,)),
    "rank 3": ((3, 10, 32), "f8", (2, 8, 16), 128, (2, 4, 24)),
    "rank 5": ((3, 2, 4, 5, 16), "u2", (2, 2, 3, 4, 16), 32, (1, -1, 2, 0, 0)),
    "rows narrower than the swizzle": ((40, 64), "u2", (16, 16), 128, (0, 16)),
    "inside a swizzle pattern": ((40, 64), "u2", (16, 64), 128, (0, 0), 384),
}
_STORES = {
    **{
        f"swizzle {s}": ((40, 128), "u2", (24, (s or 48) // 2), s, (8, 16))
        for s in (0, 32, 64, 128)
    },
    "clipped": ((20, 40), "f4", (16, 32), 128, (9, 20)),
    "rank 3": ((3, 10, 32), "u1", (2, 8, 32), 32, (2, 4, 16)),
    "rows narrower than the swizzle": ((40, 64), "u2", (16, 16), 64, (0, 16)),
    **{
        f"{name} {t}": ((20, 32), DTYPES[t], (16, 16), 0, (9, 8), None, f".{name}")
        for name, t in (("add", "f32"), ("add", "f16"), ("add", "bf16"), ("max", "s32"))
    },
}
_BULK_REDUCTIONS = expand("<add.f32|add.f64|add.noftz.f16|min.bf16|max.f16|inc.u32|min.s64>")
CASES = {
    **{f"tensor load, {name}": functools.partial(tensor_load, *a) for name, a in _LOADS.items()},
    **{f"tensor store, {name}": functools.partial(tensor_store, *a) for name, a in _STORES.items()},
    "tensor store, overrun": lambda: tensor_store((20, 40), "f4", (8, 32), 0, (2, 16), width=29),
    "multicast": multicast,
    **{name: functools.partial(plain_copy, name) for name in _PLAIN_COPIES},
    **{f"bulk {form}": functools.partial(bulk_reduction, form) for form in _BULK_REDUCTIONS},
    **{f"atom.{space}": functools.partial(atomics, space) for space in ("global", "shared")},
    "atom.b128": wide_atomics,
    "contended atomics": contended_atomics,
}
