"""Products and matrix moves that no Hopper can run, against the PTX ISA, and sparse misuse."""

import ml_dtypes
import numpy as np
import pytest

from .hardware import matrices
from .hardware.matrices import dump_shared, fill_shared, move
from .kernels import CLUSTER_BARRIER, aligned, kinds, registers, run, small_integers, wait
from .test_tensor_memory import (
    AFTER,
    BARRIER,
    BEFORE,
    DESCRIPTORS,
    POOL_BYTES,
    WAIT_LD,
    WAIT_ST,
    commit,
    core_matrices,
    load,
    output,
    run_allocated,
    store,
)

E2M1, E3M2, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float8_e4m3fn


def nibbles(codes):
    codes = codes.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def tcgen05(opcode, operands, a, b, cells, count, group=1, before=""):
    """`cells` go to the 8 columns from 48 on. Gives `count` columns of every lane."""

    def wide(rows):
        data = rows.view(np.uint8).reshape(-1, 8, rows[0].nbytes // 16, 16).swapaxes(1, 2).ravel()
        return np.pad(data, (0, POOL_BYTES // 2 - len(data)))

    pool = [
        [core_matrices(x), wide(y)]
        for x, y in zip(*(np.split(m, group) for m in (a, b)), strict=True)
    ]
    out, stride = np.zeros((128 * group, count), np.float32), (b[0].nbytes - 32) // 2 << 32
    body = f"""mad.wide.u32 d4, block, {POOL_BYTES}, arg1; {fill_shared("d4", POOL_BYTES)}
    {DESCRIPTORS} add.s64 d3, d3, {stride}; setp.eq.and.u32 p2, block, 0, first;
    {"".join(f"mov.b32 r{20 + i}, 0;" for i in range(32))} {store(32)}
    mad.wide.u32 d4, block, 4096, arg2; {move("ld", "d4", 20, 8)} {store(8, "own + 48")}
    {WAIT_ST} {BEFORE} {CLUSTER_BARRIER} {AFTER} {before}
    @p2 tcgen05.mma.cta_group::{group}.{opcode} [base], {operands};
    {commit(group, "@p2")} {wait(BARRIER, 0)} {AFTER} {load(count)} {WAIT_LD} {output(count)}"""
    cells = np.ascontiguousarray(cells).view(np.uint8).reshape(128 * group, -1)
    cells = aligned(np.pad(cells, ((0, 0), (0, 32 - cells.shape[1]))))
    return run_allocated(body, out, aligned(pool), cells, group=group), out


def shape(m, n, bits):
    return m >> 4 << 24 | n >> 3 << 17 | bits


def two_of_four(m, k, dtype):
    """The dense matrix, the elements that are kept, and their codes."""
    kept, random = small_integers((m, k // 2), dtype), np.random.RandomState(5)
    places = np.sort(random.rand(m, k // 4, 4).argsort()[..., :2])
    dense = np.zeros((m, k // 4, 4), np.float32)
    np.put_along_axis(dense, places, kept.reshape(m, -1, 2), axis=2)
    return dense.reshape(m, k), kept, (places[..., 0] | places[..., 1] << 2).astype(np.uint8)


def in_lanes(rows, m, group):
    """With 64 rows in a block, each quarter of its lanes has 16."""
    if m // group == 64:
        rows = np.pad(rows.reshape(-1, 16, rows.shape[1]), ((0, 0), (0, 16), (0, 0)))
    return rows.reshape(128 * group, -1)


@pytest.mark.parametrize(("m", "group"), [(128, 1), (64, 1), (256, 2), (128, 2)])
@pytest.mark.parametrize("kind", ["f16", "f8f6f4"])
def test_a_sparse_tcgen05_product(kind, m, group):
    dtype, k = (np.float16, 32) if kind == "f16" else (E4M3, 64)
    (dense, kept, codes), b = two_of_four(m, k, dtype), small_integers((32, k), dtype, 1)
    if kind == "f16":
        row, column = np.indices(codes.shape)
        cells = np.zeros((m, 16), np.uint8)
        cells[row & ~8 | column // 4 * 8, 8 + column % 4 + row // 8 % 2 * 4] = codes
    else:
        cells = codes
    operands = f"d2, d3, [base + 48], {shape(m, 32, 1 << 4 | 4 | (kind == 'f16'))}, 0"
    cells = in_lanes(nibbles(cells), m, group)
    report, out = tcgen05(f"sp.kind::{kind}", operands, kept, b, cells, 32, group)
    assert kinds(report) == []
    assert (out == in_lanes(dense @ b.astype(np.float32).T, m, group)).all()


NO_CELLS = np.zeros((128, 1), np.uint32)


@pytest.mark.parametrize(
    ("m", "mask", "zeroed"),
    [
        (64, "", ["0", "0"]),
        (32, "", ["0"] * 4),
        (64, ", 0x3028100000000", ["1110000", "0000111"]),
        (32, ", 0x203028301020100", ["1110000", "1100001", "0011100", "0001110"]),
    ],
)
def test_a_weight_stationary_product_spreads_its_columns_over_the_lanes(m, mask, zeroed):
    a, b = small_integers((m, 16), np.float16), small_integers((72, 16), np.float16, 1)
    operands, width = f"d2, d3, {shape(m, 64, 1 << 4)}, 0{mask}", m // 2
    report, out = tcgen05("ws.kind::f16.collector::b0::fill", operands, a, b, NO_CELLS, width)
    parts = (a @ b[2 * (m == 32 and mask != "") :][:64].T).reshape(m, -1, width).swapaxes(0, 1)
    used = np.array([np.resize([bit == "0" for bit in bits], width) for bits in zeroed])
    assert kinds(report) == []
    assert (out == (parts * used[:, None]).reshape(128, width)).all()


@pytest.mark.parametrize("copies", [False, True])
def test_4_bit_elements_with_a_byte_each_in_tensor_memory(copies):
    a, b = small_integers((128, 32), E2M1), small_integers((32, 32), E4M3, 1)
    padded = np.pad(nibbles(a).reshape(128, 2, 8), ((0, 0), (0, 0), (0, 8))).reshape(128, 32)
    copy = "@p2 tcgen05.cp.cta_group::1.128x256b.b8x16.b4x16_p64 [base + 48], d2;" * copies
    cells = NO_CELLS if copies else a.view(np.uint8) << 2
    operands = f"[base + 48], d3, {shape(128, 32, 1 << 4 | 5 << 7)}, 0"
    report, out = tcgen05("kind::f8f6f4", operands, padded, b, cells, 32, before=copy)
    assert kinds(report) == []
    assert (out == a.astype(np.float32) @ b.astype(np.float32).T).all()


def test_a_pair_with_64_rows_each_keeps_the_scales_of_each_half_of_b_in_its_lanes():
    a, b = small_integers((128, 32), E4M3), small_integers((64, 32), E4M3, 1)
    of_a, of_b = small_integers(128, np.int32, 2), small_integers(64, np.int32, 3)
    cells, lane = np.zeros((2, 128, 8), np.int32), np.arange(128)
    cells[..., :2] = 127 + of_a.reshape(2, 2, 32).swapaxes(1, 2)[:, lane % 32]
    cells[..., 4] = 127 + of_b[lane // 64 * 32 + lane % 32]
    operands = f"d2, d3, {shape(128, 64, 1 << 23)}, [base + 48], [base + 52], 0"
    report, out = tcgen05("kind::mxf8f6f4.block_scale", operands, a, b, cells, 32, group=2)
    expected = np.ldexp(a.astype(np.float32) @ b.astype(np.float32).T, of_a[:, None] + of_b)
    assert kinds(report) == []
    assert (out == expected.reshape(2, 64, 2, 32).swapaxes(1, 2).reshape(256, 32)).all()


@pytest.mark.parametrize(
    ("opcode", "operands", "words"),
    [
        ("sp.kind::f16", f"[base + 48], {shape(128, 32, 16)}", "asks for a dense A"),
        ("sp.kind::f16", f"[base + 48], {shape(128, 32, 20)}", "holds 0b0000, and must hold two"),
        ("sp.kind::f16", f"[base + 56], {shape(128, 32, 20)}", "column 56, which was never"),
        ("sp.kind::f16", f"[base + 49], {shape(128, 32, 20)}", "metadata is misaligned"),
        ("sp.kind::f8f6f4", f"[base + 48], {shape(128, 32, 21)}", "selector must be 0"),
        (
            "kind::mxf4.block_scale",
            f"{shape(128, 32, 0x80800480)}, [base + 48], [base + 52]",
            "K=96",
        ),
        ("ws.kind::f16", shape(128, 32, 16), "with .ws, M is one of"),
    ],
)
def test_sparse_and_stationary_misuse(opcode, operands, words):
    a, b = small_integers((128, 16), np.float16), small_integers((32, 32), np.float16)
    assert words in str(tcgen05(opcode, f"d2, d3, {operands}, 0", a, b, NO_CELLS, 32)[0])


@pytest.mark.parametrize(
    ("code", "scale", "expected"),
    [(0b0110, 1, ["protocol"]), (0b0000, 1, ["protocol"]), (0b0000, 0, []), (0b1001, 1, [])],
)
def test_ordered_metadata_must_rise_where_a_is_not_zero(code, scale, expected):
    case = matrices.mma("m16n8k16.f32.f16.f16.f32", sparse=".sp::ordered_metadata")
    case.args[1] *= scale
    case.args[4][...] = code * 0x11111111
    assert kinds(case.simulate()) == expected


def held(matrix):
    """Rows of 32 bytes as the lanes of a warp hold A or B."""
    words = np.ascontiguousarray(matrix).view(np.uint32).reshape(-1, 8, 2, 4)
    return aligned(words.transpose(1, 3, 2, 0).reshape(32, -1))


@pytest.mark.parametrize(
    ("form", "types", "count"),
    [
        ("k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32", (E2M1, E3M2), 0),
        ("k32.row.col.kind::mxf8f6f4.block_scale.f32.e2m1.e4m3.f32.ue8m0", (E2M1, E4M3), 1),
        ("k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0", (E2M1, E2M1), 2),
    ],
)
def test_narrow_floats_and_block_scales_in_registers(form, types, count):
    k, out = int(form[1:3]), np.zeros((8, 4, 2, 2), np.float32)
    a, b = (small_integers((n, k), t, n) for n, t in zip((16, 8), types, strict=True))
    stored = [nibbles(x) if k == 64 else x.view(np.uint8) << 2 * (x.dtype == E2M1) for x in (a, b)]
    scales = aligned((small_integers((8, 4, 4), np.int32) + 127).astype(np.uint8))
    body = f"""{move("ld", "arg1", 10, 4)} {move("ld", "arg2", 14, 2)} {move("ld", "arg3", 16, 1)}
    mov.b32 r9, 0; mma.sync.aligned.m16n8{form} {registers(20, 4)}, {registers(10, 4)},
        {{r14, r15}}, {{r9, r9, r9, r9}}{", r16, {2, 1}, r16, {0, 3}" * bool(count)};
    {move("st", "arg0", 20, 4)}"""
    assert kinds(run(body, out, *map(held, stored), scales, block=32, target="sm_120a")) == []
    a, b = a.astype(np.float32), b.astype(np.float32)
    if count:
        powers = np.exp2(scales - 127.0)
        a *= np.repeat(np.concatenate([powers[:, 2], powers[:, 3]])[:, 2:][:, :count], 32, axis=1)
        b *= np.repeat(powers[:, 3, :count], 32, axis=1)
    assert (out.transpose(2, 0, 1, 3).reshape(16, 8) == a @ b.T).all()


ROWS = aligned(np.random.RandomState(0).randint(0, 256, (128, 16), np.uint8))
LANE, BYTE = np.indices((32, 4))


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("m16n16.x1.trans.b8", [ROWS[4 * (LANE % 4) + BYTE, LANE // 4 + 8 * i] for i in range(2)]),
        (
            "m8n16.x2.b8x16.b4x16_p64",
            [
                ROWS[LANE // 4 + 8 * i, LANE % 4 * 2 + BYTE // 2] >> BYTE % 2 * 4 & 15
                for i in range(2)
            ],
        ),
    ],
)
def test_ldmatrix_of_bytes(form, expected):
    out = aligned(np.zeros((128, 2, 4), np.uint8))
    body = f"""{fill_shared("arg0", 2048)} mad.lo.u32 r2, lane, 16, smem;
    ldmatrix.sync.aligned.shared.{form} {{r8, r9}}, [r2]; {move("st", "arg1", 8, 2)}"""
    assert kinds(run(body, ROWS, out, block=128, target="sm_100a")) == []
    assert (out[:32] == np.stack(expected, axis=1)).all()


def test_stmatrix_of_bytes():
    out = aligned(np.zeros_like(ROWS))
    body = f"""{move("ld", "arg0", 8, 4)} mad.lo.u32 r2, tid, 16, smem;
    stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [r2], {registers(8, 4)};
    {dump_shared("arg1", 2048)}"""
    assert kinds(run(body, ROWS, out, block=128, target="sm_100a")) == []
    for i in range(4):
        places = 8 * i + 2 * (LANE % 4) + BYTE % 2, LANE // 4 + BYTE // 2 * 8
        assert (out[places] == ROWS[LANE, 4 * i + BYTE]).all()
