"""tcgen05. No Blackwell GPU has run these: the expected values come from the PTX ISA."""

import numpy as np
import pytest

from .hardware.matrices import fill_shared
from .kernels import CLUSTER_BARRIER, aligned, kinds, registers, run, small_integers, wait

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
HAND_OFF = f"{BEFORE} bar.sync 0; {AFTER}"
WAIT_LD, WAIT_ST = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
POOL_BYTES = 8192
BARRIER = f"smem + {POOL_BYTES + 8}"


def run_allocated(body, *args, group=1, frees=True, block=128):
    """Runs `body` with 64 columns at `base`. `own` is their part in the warp's own lanes."""
    sync = HAND_OFF.replace("bar.sync 0;", CLUSTER_BARRIER)
    free = f"{sync} @leads tcgen05.dealloc.cta_group::{group}.sync.aligned.b32 base, 64;"
    text = f""".reg .b32 base, own; .reg .pred leads; setp.eq.u32 leads, warp, 0;
    @first mbarrier.init.shared.b64 [{BARRIER}], 1;
    @leads tcgen05.alloc.cta_group::{group}.sync.aligned.shared::cta.b32 [smem + {POOL_BYTES}], 64;
    {sync} ld.shared.b32 base, [smem + {POOL_BYTES}];
    and.b32 own, warp, 3; mad.lo.u32 own, own, 0x200000, base;
    {body}
    {free if frees else ""}"""
    options = {"target": "sm_100a", "directives": f".reqnctapercluster {group}"}
    return run(text, *args, grid=group, block=block, shared_bytes=POOL_BYTES + 16, **options)


def load(count, address="own", shape="32x32b"):
    return f"tcgen05.ld.sync.aligned.{shape}.x{count}.b32 {registers(20, count)}, [{address}];"


def store(count, address="own"):
    return f"tcgen05.st.sync.aligned.32x32b.x{count}.b32 [{address}], {registers(20, count)};"


def output(count, pointer="arg0"):
    start = f"mad.lo.u32 r0, block, 128, tid; mad.wide.u32 d0, r0, {4 * count}, {pointer};"
    return start + "".join(f"st.global.b32 [d0 + {4 * i}], r{20 + i};" for i in range(count))


# Each cell gets its lane times 100, plus its column.
NUMBER_CELLS = "".join(f"mad.lo.u32 r{20 + i}, tid, 100, {i};" for i in range(16)) + store(16)


@pytest.mark.parametrize(
    ("form", "thread", "cells"),
    [
        ("32x32b.x4", 37, [3700, 3701, 3702, 3703]),
        ("16x64b.x4", 7, [901, 903, 905, 907]),
        ("16x128b.x2", 38, [3302, 4102, 3306, 4106]),
        ("16x256b.x1", 6, [104, 105, 904, 905]),
        ("16x32bx2.x4", 19, [308, 309, 310, 311]),
        ("32x32b.x4.pack::16b", 1, [100 + 2 * i + (101 + 2 * i << 16) for i in range(4)]),
    ],
)
def test_each_shape_loads_its_cells_and_stores_them_back(form, thread, cells):
    out, split = np.zeros((2, 128, 4), np.uint32), ", 8" * ("x2." in form)
    read = f"tcgen05.ld.sync.aligned.{form}.b32 {registers(20, 4)}, [own + {{}}]{split};"
    write = f"tcgen05.st.sync.aligned.{form.replace('pack', 'unpack')}.b32 [own + 32]{split}, "
    steps = [NUMBER_CELLS, WAIT_ST, read.replace("{}", "0"), WAIT_LD, output(4)]
    steps += [write + registers(20, 4) + ";", WAIT_ST, read.replace("{}", "32"), WAIT_LD]
    assert kinds(run_allocated("\n".join([*steps, output(4, "arg1")]), *out)) == []
    assert out[0, thread].tolist() == cells
    assert (out[0] == out[1]).all()


@pytest.mark.parametrize(
    ("awaits", "between", "expected"),
    [
        (WAIT_ST, HAND_OFF, []),
        (WAIT_ST, "", ["race"]),
        ("", HAND_OFF, ["race"]),
        (WAIT_ST, f"bar.sync 0; {AFTER}", ["missing-fence?"]),
        (WAIT_ST, f"{BEFORE} {AFTER} bar.sync 0;", ["missing-fence?"]),
    ],
)
def test_a_hand_off_between_warpgroups(awaits, between, expected):
    body = f"""setp.lt.u32 p1, warp, 4; mov.b32 r20, tid; @p1 {store(1)}
    {awaits} {between}
    @!p1 {load(1)} {WAIT_LD} {WAIT_ST}"""
    report = run_allocated(body, block=256)
    assert kinds(report) == expected
    assert len(report.findings) == len(expected)
    if not between:
        assert [site.warps for site in report.findings[0].sites] == [(0, 1, 2, 3), (4, 5, 6, 7)]
        assert "before_thread_sync, a barrier, then" in report.findings[0].help


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (load(8, "own + 60") + WAIT_LD, "out-of-bounds", "columns 0-63 are allocated"),
        (load(8, "own + 508") + WAIT_LD, "out-of-bounds", "columns 508-515"),
        (load(1, "base") + WAIT_LD, "out-of-bounds?", "can reach only lanes 32-63"),
        (load(1, "own + 0x100000") + WAIT_LD, "out-of-bounds", "names lanes 16-47"),
        (load(1) + WAIT_LD + output(1), "uninitialized", "lane 0, column 0, which was never"),
        (NUMBER_CELLS + load(1) + WAIT_LD + WAIT_ST, "race", "await it with tcgen05.wait::st"),
        (NUMBER_CELLS, "race", "a tcgen05.dealloc of"),
        (NUMBER_CELLS + WAIT_ST + load(1) + output(1) + WAIT_LD, "missing-fence?", "wait::ld"),
        ("@leads tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem], 48;",
         "protocol", "power of two"),
        ("@leads tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem], 512;",
         "deadlock", "512 free columns"),
        ("@leads tcgen05.dealloc.cta_group::1.sync.aligned.b32 base, 32;",
         "protocol", "32 columns are freed"),
        ("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
         "@leads tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem], 32;",
         "protocol", "after tcgen05.relinquish"),
        ("tcgen05.relinquish_alloc_permit.cta_group::2.sync.aligned;", "protocol", "the same"),
    ],
)  # fmt: skip
def test_misuse(body, kind, words):
    report = run_allocated(body, np.zeros(128, np.uint32))
    assert kinds(report) == [kind]
    assert words in str(report)


def test_a_leak():
    assert "64 columns of tensor memory still" in str(run_allocated("", frees=False))


def core_matrices(rows):
    """A K-major operand without swizzle: 128 bytes between halves of K, 256 between row groups."""
    data = rows.view(np.uint8).reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel()
    return np.pad(data, (0, POOL_BYTES // 2 - len(data)))


DESCRIPTORS = f"""shr.u32 r1, smem, 4; and.b32 r1, r1, 0x3fff; cvt.u64.u32 d2, r1;
    or.b64 d2, d2, 0x401000080000; add.s64 d3, d2, {POOL_BYTES // 32};"""


def mma(m=128, n=32, group=1, guard="@first", a="d2", adds=0, kind="f16", bits=1 << 4):
    shape = m >> 4 << 24 | n >> 3 << 17 | bits
    return f"{guard} tcgen05.mma.cta_group::{group}.kind::{kind} [base], {a}, d3, {shape}, {adds};"


def commit(group=1, guard="@first"):
    opcode = f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster"
    return f"{guard} {opcode}.multicast::cluster.b64 [{BARRIER}], {2**group - 1};"


def multiply(steps, a, b, out, group=1):
    pool = [[core_matrices(np.split(x, group)[rank]) for x in (a, b)] for rank in range(group)]
    body = f"""mad.wide.u32 d4, block, {POOL_BYTES}, arg1; {fill_shared("d4", POOL_BYTES)}
    {CLUSTER_BARRIER} setp.eq.and.u32 p2, block, 0, first; {DESCRIPTORS}"""
    return run_allocated("\n".join([body, *steps]), out, aligned(pool), group=group)


@pytest.mark.parametrize(
    ("group", "m", "lanes_of"),
    [
        (1, 128, lambda d: d),
        (1, 64, lambda d: np.pad(d.reshape(4, 16, -1), ((0, 0), (0, 16), (0, 0)))),
        (2, 256, lambda d: d),
        (2, 128, lambda d: d.reshape(2, 64, 2, -1).swapaxes(1, 2)),
    ],
)
def test_where_each_shape_of_mma_puts_its_result(group, m, lanes_of):
    a, b = small_integers((m, 16), np.float16), small_integers((32, 16), np.float16, 1)
    expected = lanes_of(2 * a.astype(np.float32) @ b.T).reshape(128 * group, -1)
    out, count = np.zeros_like(expected), expected.shape[1]
    clear = "".join(f"mov.b32 r{20 + i}, 0;" for i in range(32)) + store(32) + WAIT_ST
    steps = [clear, BEFORE, CLUSTER_BARRIER, AFTER]
    steps += [mma(m, 32, group, "@p2", adds=adds) for adds in (0, 1)]
    steps += [commit(group, "@p2"), wait(BARRIER, 0), AFTER, load(count), WAIT_LD, output(count)]
    assert kinds(multiply(steps, a, b, out, group)) == []
    assert (out == expected).all()


FINISH = [commit(), wait(BARRIER, 0), AFTER, load(32), WAIT_LD, output(32)]


@pytest.mark.parametrize(
    ("kind", "dtype", "bits", "result"),
    [
        ("f16", np.float16, 0, lambda out: out.view(np.float16)[:, ::2]),
        ("f16", np.float16, 1 << 4 | 1 << 13, lambda out: -out),
        ("tf32", np.float32, 1 << 4 | 2 << 7 | 2 << 10, lambda out: out),
        ("i8", np.int8, 2 << 4 | 1 << 7 | 1 << 10, lambda out: out.view(np.int32)),
    ],
)
def test_kinds_of_mma_with_a_copied_to_tensor_memory(kind, dtype, bits, result):
    k = 32 // np.dtype(dtype).itemsize
    a, b = small_integers((128, k), dtype), small_integers((32, k), dtype, 1)
    out, copy = np.zeros((128, 32), np.float32), "@first tcgen05.cp.cta_group::1.128x256b"
    steps = [f"{copy} [base + 32], d2;", mma(a="[base + 32]", kind=kind, bits=bits), *FINISH]
    assert kinds(multiply(steps, a, b, out)) == []
    assert (result(out) == a.astype(np.float32) @ b.T).all()


REFILL = "@first st.shared.b32 [smem], 0;"


@pytest.mark.parametrize(
    ("steps", "kind", "words"),
    [
        ([mma(), HAND_OFF, *FINISH[3:], *FINISH[:2]], "race", "await it with tcgen05.commit"),
        ([FINISH[0], mma(), *FINISH[1:]], "race", "tcgen05.mma write"),
        ([mma(), *FINISH[:2], *FINISH[3:]], "missing-fence?", "after the mbarrier wait"),
        ([mma(), REFILL, *FINISH], "race", "tcgen05.mma read"),
        ([mma(), mma(n=16), *FINISH], "race?", "tcgen05.mma write"),
        ([mma(guard="@leads"), *FINISH], "protocol", "32 threads issue this"),
        ([mma(), "setp.eq.u32 p3, tid, 32;", mma(guard="@p3")], "race", "thread 32"),
        ([commit()], "protocol", "exits while an asynchronous operation"),
        ([mma().replace("[base]", "[base + 1]")], "out-of-bounds", "accumulator is misaligned"),
        ([mma().replace("[base]", "[base + 2]")], "out-of-bounds?", "a multiple of 4 columns"),
        ([mma(a="[base + 33]")], "out-of-bounds", "A is misaligned: it starts at column 33"),
        (["@first tcgen05.cp.cta_group::1.128x256b [base + 3], d2;"], "out-of-bounds", "column 3"),
        ([load(1, "own + 1").replace(".b32", ".pack::16b.b32")], "out-of-bounds", "packed access"),
        ([mma(m=32)], "protocol", "M is one of [64, 128]"),
        ([mma(bits=5 << 7)], "protocol", "input types"),
        (["and.b64 d3, d3, 0xffffffffff;", mma()], "protocol", "no shared-memory descriptor"),
    ],
)
def test_mma_misuse(steps, kind, words):
    a, b = small_integers((128, 16), np.float16), small_integers((32, 16), np.float16)
    report = multiply(steps, a, b, np.zeros((128, 32), np.float32))
    assert kind in kinds(report)
    assert words in str(report)


@pytest.mark.parametrize(("form", "column"), [("max.u32", 3), ("min.abs.NaN.f32", 0)])
def test_a_load_that_reduces(form, column):
    out = np.zeros((128, 5), np.uint32)
    reduce = f"tcgen05.ld.red.sync.aligned.32x32b.x4.{form} {registers(20, 4)}, r24, [own];"
    assert kinds(run_allocated(NUMBER_CELLS + WAIT_ST + reduce + WAIT_LD + output(5), out)) == []
    assert (out == 100 * np.arange(128)[:, None] + [0, 1, 2, 3, column]).all()
