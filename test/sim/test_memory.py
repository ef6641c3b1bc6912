"""Stray accesses, and values that nothing wrote."""

import numpy as np
import pytest

from tilewright import sim

from .kernels import aligned, kinds, run

OWN = "mad.wide.u32 d0, tid, 4, arg0;"


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (OWN + "st.global.b32 [d0 + 4], 1;", "at byte 256 of argument 0, which has 256 bytes"),
        ("ld.global.b32 r0, [arg0 + -4];", "at byte -4 of argument 0"),
        ("ld.global.v2.b32 {r0, r1}, [arg0 + 4];", "argument 0[1] is misaligned"),
        ("ld.global.b32 r0, [0];", "in no allocation"),
        ("ld.shared.b32 r0, [smem + 4096];", "of shared memory, which has 4,096 bytes"),
        ("cvta.shared.u64 d0, pool; ld.global.b32 r0, [d0];", "in no allocation"),
        ("{ .local .b32 few[2]; st.local.b32 [few + 32], 1; }", "of local memory"),
        ("ld.param.b32 r0, [param0 + 8];", "of the parameters"),
    ],
)
def test_out_of_bounds(body, words):
    whole = aligned(np.zeros(80, np.uint32))
    (finding,) = run(body, whole[:64]).findings
    assert finding.kind == "out-of-bounds"
    assert words in finding.message
    assert not whole[64:].any()


def test_bytes_between_the_elements_of_a_view_are_out_of_bounds():
    whole = aligned(np.zeros((16, 8), np.uint32))
    (finding,) = run(OWN + "st.global.b32 [d0], 1;", whole[:, :6]).findings
    assert "between its elements" in finding.message
    assert whole[:8, :6].all()
    assert not whole[:, 6:].any()


@pytest.mark.parametrize(
    ("mask", "stored", "expected"),
    [("0xf0f", "r2", []), ("0xf0f", "r1", ["uninitialized"]), ("0xfff", "r2", ["out-of-bounds"])],
)
def test_a_widened_load_touches_only_the_bytes_that_it_uses(mask, stored, expected):
    body = f""".pragma "used_bytes_mask {mask}"; ld.global.v4.b32 {{r0, r1, r2, r3}}, [arg0];
    st.global.b32 [arg1], {stored};"""
    out = np.zeros(1, np.uint32)
    assert kinds(run(body, aligned(np.arange(4, dtype=np.uint32))[::2], out)) == expected
    assert expected or out[0] == 2


def test_a_view_may_run_backwards():
    whole = np.zeros(128, np.uint32)
    assert run("mad.wide.s32 d0, tid, -8, arg0; st.global.b32 [d0], tid;", whole[::-2]).ok
    assert (whole[::-2] == np.arange(64)).all()


def test_reserved_shared_memory_is_for_kernels_that_ask_for_it():
    assert kinds(run("ld.shared.b32 r0, [smem + -768];")) == ["out-of-bounds"]
    body = "mov.u32 r1, %reserved_smem_offset_1; ld.shared.b32 r0, [r1]; st.b32 [arg0], r0;"
    out = np.ones(1, np.uint32)
    assert kinds(run(body, out)) == []
    assert out[0] == 0


def test_a_read_only_array_is_not_written():
    data = np.zeros(1, np.uint32)
    data.flags.writeable = False
    assert "read-only" in str(run("st.global.b32 [arg0], 1;", data))
    assert data[0] == 0


def test_labels_name_the_buffer_and_element():
    labels = [
        sim.Label(
            "tile", "shared", 64, 256, lambda offset: f"[{offset // 32}, {offset % 32 // 4}]"
        ),
        sim.Label("out", "global", 0, 0),
    ]
    body = "st.shared.b32 [smem + 104], tid;\n st.global.b32 [arg0 + 12], tid;"
    text = str(run(body, np.zeros((2, 2), np.uint32), labels=labels))
    assert "tile[1, 2]" in text
    assert "out[1, 1]" in text


OUTPUT = OWN + "st.global.b32 [d0], r1;"
HALF = "mov.b16 h0, 1; mov.b32 r2, {h0, h1};"


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("add.u32 r1, r0, 1;", ""),
        ("add.u32 r1, r0, 1;" + OUTPUT, "is stored to"),
        ("setp.eq.u32 p0, r0, 1; @p0 bra end; end:", "decides"),
        ("add.s64 d0, arg0, d5; ld.global.b32 r1, [d0];", "is used as an address"),
        ("@first mov.b32 r1, r0; @!first mov.b32 r1, 0; mov.b32 r1, 5;" + OUTPUT, ""),
        ("setp.lt.u32 p0, tid, 64; selp.b32 r1, tid, r0, p0;" + OUTPUT, ""),
        ("selp.b32 r1, tid, r0, first;" + OUTPUT, "is stored to"),
        ("setp.gt.u32 p0, tid, 64; and.pred p1, p0, p2; @p1 bra end; end:", ""),
        (HALF + "and.b32 r1, r2, 0xffff;" + OUTPUT, ""),
        (HALF + "mad.lo.u32 r3, r2, 3, r2; sub.u32 r3, 5, r3; cvt.u32.u16 r1, r3;" + OUTPUT, ""),
        ("mov.b32 r2, {h1, 1}; add.u32 r3, r2, 1; shr.u32 r1, r3, 16;" + OUTPUT, "is stored to"),
        (HALF + "shl.b32 r1, r2, 16;" + OUTPUT, ""),
        (HALF + "shr.u32 r1, r2, 16;" + OUTPUT, "is stored to"),
        (HALF + "prmt.b32 r1, r2, r0, 0x1010;" + OUTPUT, ""),
        (HALF + "mul.f16x2 r3, r2, r2; mov.b32 {h2, _}, r3; cvt.f32.f16 r1, h2;" + OUTPUT, ""),
        ("cvt.rn.f16x2.f32 r2, r0, tid; cvt.u32.u16 r1, r2;" + OUTPUT, ""),
        ("cvt.rn.f16x2.f32 r2, tid, r0; cvt.u32.u16 r1, r2;" + OUTPUT, "is stored to"),
        ("setp.eq.u32 p0, lane, 3; @p0 mov.b32 r0, 1; shfl.sync.idx.b32 r1, r0, 3, 31, -1;"
         + OUTPUT, ""),
        ("setp.eq.u32 p0, lane, 3; @p0 mov.b32 r0, 1; shfl.sync.idx.b32 r1, r0, 4, 31, -1;"
         + OUTPUT, "is stored to"),
        ("{ .local .b32 cell; ld.local.b32 r1, [cell]; }" + OUTPUT, "is stored to"),
        ("atom.shared.add.u32 r0, [smem], 1; bar.sync 0; ld.shared.b32 r1, [smem];" + OUTPUT,
         "is stored to"),
    ],
)  # fmt: skip
def test_an_uninitialized_value_is_reported_only_where_it_matters(body, use):
    report = run(body, np.zeros(64, np.uint32))
    assert kinds(report) == (["uninitialized"] if use else [])
    assert use in str(report)


def test_an_uninitialized_value_is_traced_to_its_first_read():
    body = f"""mad.lo.u32 r9, tid, 4, smem;
    ld.shared.b32 r0, [r9 + 512];
    mul.f32 r0, r0, r0; st.shared.b32 [r9], r0; ld.shared.u32 r1, [r9]; {OUTPUT}"""
    (finding,) = run(body, np.zeros(64, np.uint32)).findings
    assert "byte 512 of shared memory, which was never written" in finding.message
    assert [site.instruction for site in finding.sites] == ["ld.shared.b32", "st.global.b32"]


@pytest.mark.parametrize(("stored", "expected"), [("r10", []), ("r12", ["uninitialized"])])
def test_padding_rows_of_a_product_spoil_only_themselves(stored, expected):
    body = f"""mov.b32 r0, 0; mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
        {{r10, r11, r12, r13}}, {{r0, r1}}, {{r0}}, {{r0, r0, r0, r0}};
    {OWN} st.global.b32 [d0], {stored};"""
    assert kinds(run(body, np.zeros(64, np.uint32))) == expected


@pytest.mark.parametrize("thread", [0, 1])
def test_an_atomic_on_several_blocks_returns_what_none_of_them_wrote(thread):
    meet = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""{meet} mapa.shared::cluster.u32 r0, smem, tid;
        mov.u32 r1, %cluster_ctarank; setp.eq.u32 p0, r1, 0;
        @p0 atom.shared::cluster.add.u32 r2, [r0], 1;
        setp.eq.and.u32 p0, tid, {thread}, p0; @p0 st.global.u32 [arg0], r2; {meet}"""
    assert kinds(run(body, np.zeros(1, np.uint32), grid=2, cluster=2, block=2)) == ["uninitialized"]


def test_vector_registers():
    x = aligned(np.arange(4, dtype=np.uint32))
    body = """.reg .v4 .b32 v; .reg .v2 .b32 w; ld.global.v4.b32 v, [arg0];
    mov.v2.b32 w, {v.w, v.g}; add.u32 v.x, w.x, 10; mov.b64 d0, w; mov.b64 {v.z, v.y}, d0;
    st.global.v4.b32 [arg0], v;"""
    assert kinds(run(body, x, block=1)) == []
    assert x.tolist() == [13, 1, 3, 3]


@pytest.mark.parametrize(
    ("size", "between", "expected"),
    [
        (256, "bar.sync 0;", []),
        (256, "", ["race"]),
        (248, "bar.sync 0;", ["uninitialized"]),
        (4, "", ["protocol"]),
    ],
)
def test_a_bulk_store_of_zeros(size, between, expected):
    out = np.ones(64, np.uint32)
    body = f"""@first st.bulk.weak.shared::cta [smem], {size}, 0; {between}
    mad.lo.u32 r1, tid, 4, smem; ld.shared.b32 r2, [r1];
    mad.wide.u32 d1, tid, 4, arg0; st.global.b32 [d1], r2;"""
    assert kinds(run(body, out, target="sm_100a")) == expected
    assert expected or not out.any()


@pytest.mark.parametrize(("between", "expected"), [("bar.sync 0;", []), ("", ["race"])])
def test_discarding_a_line_counts_as_writing_it(between, expected):
    body = f"""ld.global.b32 r1, [arg0 + 64]; st.shared.b32 [smem], r1;
    {between} @first discard.global.L2 [arg0], 128;"""
    assert kinds(run(body, aligned(np.zeros(32, np.uint32)), block=32)) == expected


def test_restoring_the_stack_frees_what_alloca_took():
    again = "stacksave.u64 d0; alloca.u64 d1, 3000, 64; st.local.b32 [d1], 1; stackrestore.u64 d0;"
    assert kinds(run(again * 2)) == []
    assert "no saved stack pointer" in str(run("mov.b64 d0, 8; stackrestore.u64 d0;"))
