"""Copies and wgmma stay in flight, for the checker, until the right wait."""

import numpy as np
import pytest

from tilewright import sim

from .kernels import CLUSTER_BARRIER, aligned, kinds, run, small_integers, wait

BARRIER = "smem + 4088"
INIT = f"@first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0;"
EXPECT = f"@first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 256;"
LOAD = f"""@first cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
    [smem], [arg0, {{0}}], [{BARRIER}];"""
STORE = "@first cp.async.bulk.tensor.1d.global.shared::cta.bulk_group [arg0, {0}], [smem];"
COMMIT = "cp.async.bulk.commit_group;"
READ = "mad.lo.u32 r0, tid, 4, smem; ld.shared.b32 r1, [r0];"
WRITE = "mad.lo.u32 r0, tid, 4, smem; st.shared.b32 [r0], tid;"
FENCE, SYNC = "fence.proxy.async;", "bar.sync 0;"


def tensor():
    return sim.TensorMap(small_integers(64, np.float32), (64,))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([EXPECT, LOAD, wait(BARRIER, 0), READ], []),
        ([LOAD, EXPECT, wait(BARRIER, 0), READ], []),
        ([EXPECT, LOAD, SYNC, READ, wait(BARRIER, 0)], ["race"]),
        ([EXPECT, LOAD], ["protocol"]),
        ([EXPECT, wait(BARRIER, 1), LOAD, READ, wait(BARRIER, 0)], ["protocol?", "race"]),
        ([EXPECT.replace("256", "512"), LOAD, wait(BARRIER, 0)], ["deadlock"]),
        ([EXPECT.replace("256", "128"), LOAD, wait(BARRIER, 0)], ["deadlock"]),
        ([WRITE, SYNC, EXPECT, LOAD, wait(BARRIER, 0)], ["missing-fence"]),
        ([WRITE, FENCE, SYNC, EXPECT, LOAD, wait(BARRIER, 0)], []),
        ([READ, SYNC, EXPECT, LOAD, wait(BARRIER, 0)], ["missing-fence?"]),
        ([READ, FENCE, EXPECT, LOAD, wait(BARRIER, 0)], ["race"]),
    ],
)
def test_tensor_loads(steps, expected):
    assert kinds(run("\n".join([INIT, *steps]), tensor())) == expected


DRAIN = COMMIT + "cp.async.bulk.wait_group.read 0;"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([FENCE, SYNC, STORE, DRAIN, SYNC, WRITE], []),
        ([SYNC, "@first " + FENCE, STORE, DRAIN], []),
        ([SYNC, STORE, DRAIN], ["missing-fence"]),
        (["@first " + FENCE, SYNC, STORE, DRAIN], ["missing-fence"]),
        (["fence.proxy.async.global;", SYNC, STORE, DRAIN], ["missing-fence"]),
        ([FENCE, STORE, DRAIN], ["race"]),
        ([FENCE, SYNC, STORE, DRAIN, WRITE], ["race"]),
        ([FENCE, SYNC, STORE, COMMIT], ["protocol?"]),
        ([FENCE, SYNC, STORE, "cp.async.bulk.wait_group 0;"], ["protocol?"]),
        ([FENCE, SYNC, STORE, COMMIT, "cp.async.bulk.wait_group 1;"], ["protocol?"]),
        ([FENCE, SYNC, STORE, COMMIT, COMMIT, "cp.async.bulk.wait_group 1;"], []),
        ([FENCE, SYNC, STORE, DRAIN, "@first ld.global.b32 r1, [arg1];"], ["race"]),
        ([FENCE, SYNC, STORE, DRAIN.replace(".read", ""), "@first ld.global.b32 r1, [arg1];"], []),
    ],
)
def test_tensor_stores(steps, expected):
    out = tensor()
    assert kinds(run("\n".join([WRITE, *steps]), out, out.array)) == expected
    assert (out.array.view(np.uint32) == np.arange(64)).all()


@pytest.mark.parametrize(("fence", "expected"), [("", ["missing-fence"]), (FENCE, [])])
def test_a_copy_of_what_the_kernel_wrote_to_global_memory_needs_a_fence(fence, expected):
    source = tensor()
    body = f"st.global.b32 [arg1], 1; {fence} {INIT} {EXPECT} {LOAD} {wait(BARRIER, 0)}"
    assert kinds(run(body, source, source.array)) == expected


@pytest.mark.parametrize(("before", "expected"), [(CLUSTER_BARRIER, []), (SYNC, ["protocol"])])
def test_a_multicast_needs_its_targets_to_have_started(before, expected):
    copy = LOAD.replace("@first", "@p0").replace("bytes", "bytes.multicast::cluster")
    body = f"""{INIT} {before} setp.eq.and.u32 p0, block, 1, first; {EXPECT}
    {copy.replace(";", ", 3;")} {wait(BARRIER, 0)} {READ}"""
    report = run(body, tensor(), grid=2, directives=".reqnctapercluster 2")
    assert [kind for kind in kinds(report) if kind != "race"] == expected
    assert report.ok == (not expected)


def test_a_store_overruns_a_row_that_is_no_multiple_of_16_bytes():
    whole = aligned(np.zeros((2, 32), np.uint32))
    store = STORE.replace("1d", "2d").replace("{0}", "{0, 0}")
    body = f"{WRITE} {FENCE} {SYNC} {store} {DRAIN}"
    (finding,) = run(body, sim.TensorMap(whole[:, :29], (2, 32))).findings
    assert "overwrites the 12 bytes after each row" in finding.message
    # What lies past the array's last element is not the simulator's to change.
    assert whole.ravel().tolist() == [*range(61), 0, 0, 0]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("[smem]", "[smem + 64]", "multiple of 128"),
        ("[smem]", "[smem + 3968]", "which has 4,096 bytes"),
        ("{0}", "{1}", "innermost coordinate 1"),
        ("arg0", "arg1", "does not hold a tensor map"),
        ("1d", "2d", "rank 1"),
    ],
)
def test_a_tensor_copy_with_bad_operands(old, new, words):
    load = LOAD.replace(old, new).replace("{0}", "{0, 0}" if new == "2d" else "{0}")
    body = f"{INIT} {EXPECT} {load} {wait(BARRIER, 0)}"
    report = run(body, tensor(), aligned(np.zeros(128, np.uint8)))
    assert words in report.findings[0].message


COPY = """mad.lo.u32 r0, tid, 4, smem; mad.wide.u32 d0, tid, 4, arg0;
    cp.async.ca.shared.global [r0], [d0], 4;"""
GROUP = "cp.async.commit_group;"
READ_ANOTHER = "ld.shared.b32 r1, [smem];"
TRACK = f"cp.async.mbarrier.arrive.noinc.shared.b64 [{BARRIER}];"


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([GROUP, "cp.async.wait_group 0;", READ], []),
        (["cp.async.wait_all;", SYNC, READ_ANOTHER], []),
        ([GROUP, SYNC, READ], ["race"]),
        (["cp.async.wait_group 0;", READ], ["race"]),
        ([GROUP, "cp.async.wait_group 1;", READ], ["race"]),
        ([GROUP, GROUP, "cp.async.wait_group 1;", READ], []),
        ([GROUP, "@first " + GROUP, "cp.async.wait_group 1;", READ], ["race"]),
        ([SYNC, "cp.async.wait_all;", READ_ANOTHER], ["race"]),
        ([TRACK, wait(BARRIER, 0), READ_ANOTHER], []),
        ([f"mbarrier.arrive.shared.b64 _, [{BARRIER}];", wait(BARRIER, 0), READ], ["race"]),
    ],
)
def test_cp_async(steps, expected):
    body = "\n".join([INIT.replace("], 1", "], 64"), COPY, *steps])
    assert kinds(run(body, small_integers(64, np.float32))) == expected


@pytest.mark.parametrize(("fence", "expected"), [("", ["missing-fence?"]), (FENCE, [])])
def test_an_mbarrier_does_not_take_cp_async_to_the_async_proxy(fence, expected):
    store = STORE.replace("arg0", "arg1")
    steps = [COPY, TRACK, wait(BARRIER, 0), fence, store, COMMIT, "cp.async.bulk.wait_group 0;"]
    body = "\n".join([INIT.replace("], 1", "], 64"), *steps])
    assert kinds(run(body, small_integers(64, np.float32), tensor())) == expected


FILL = "mad.lo.u32 r9, tid, 16, smem; st.shared.v4.b32 [r9], {0, 0, 0, 0};"
REFILL = FILL.replace("{0,", "{1,")
OPERANDS = f"""{FILL} shr.u32 r9, smem, 4; cvt.u64.u32 d0, r9; or.b64 d0, d0, 0x1000080000;
    mov.b32 r0, 0; mov.b32 r1, 0; mov.b32 r2, 0; mov.b32 r3, 0; mov.b32 r4, 0;"""
ARRIVE, DONE = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
USE = "add.f32 r8, r0, r1;"


def mma(result="r0, r1, r2, r3", a="d0"):
    flags = "1, 1, 1, 0" + ", 0" * (a == "d0")
    return f"wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{{result}}}, {a}, d0, {flags};"


def retire(allowed=0):
    return f"wgmma.wait_group.sync.aligned {allowed};"


ANEW = mma().replace("d0, 1,", "d0, 0,")
FROM_REGISTERS = mma(a="{r4, r4, r4, r4}")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([ARRIVE, mma(), mma(), DONE, retire(), USE, SYNC, REFILL], []),
        ([ARRIVE, mma(), DONE, USE, retire()], ["race"]),
        ([ARRIVE, mma(), DONE, "mov.b32 r0, 0;", retire()], ["race"]),
        ([ARRIVE, mma(), DONE, "mov.b32 r7, r0;", retire(), "add.f32 r8, r7, r7;"], []),
        ([ARRIVE, mma(), DONE, "mov.b32 r7, r0;", "add.f32 r8, r7, r7;", retire()], ["race"]),
        ([ARRIVE, mma(), retire(), USE, DONE, retire()], ["race"]),
        ([ARRIVE, mma(), DONE, retire(1), USE, retire()], ["race"]),
        ([ARRIVE, mma(), DONE, mma(), DONE, retire(1), USE, retire()], ["race"]),
        ([ARRIVE, mma(), DONE, DONE, retire(1), USE], []),
        ([ARRIVE, mma(), DONE, SYNC, REFILL, retire()], ["race"]),
        ([ARRIVE, mma(), DONE, retire(), REFILL], ["race"]),
        ([ARRIVE, mma(), DONE], ["protocol"]),
        ([mma(), DONE, retire()], ["missing-fence"]),
        ([ARRIVE, mma(), DONE, retire(), "neg.f32 r0, r0;", mma(), DONE, retire()],
         ["missing-fence"]),
        ([ARRIVE, mma(), DONE, retire(), USE, ANEW, DONE, retire()], ["missing-fence?"]),
        ([ARRIVE, mma(), DONE, retire(), USE, ARRIVE, ANEW, DONE, retire()], []),
        ([ARRIVE, "neg.f32 r0, r0;", mma(), DONE, retire()], ["missing-fence?"]),
        ([ARRIVE, FROM_REGISTERS, DONE, "add.u32 r8, r4, 1;", retire()], []),
        ([ARRIVE, FROM_REGISTERS, DONE, "add.u32 r4, r4, 1;", retire()], ["race"]),
        ([ARRIVE, mma(), mma("r4, r1, r2, r3", "{r0, r0, r0, r0}"), DONE, retire()], ["race"]),
    ],
)  # fmt: skip
def test_wgmma(steps, expected):
    assert kinds(run("\n".join([OPERANDS, FENCE, SYNC, *steps]), block=128)) == expected


@pytest.mark.parametrize(("before", "expected"), [(SYNC, "missing-fence"), (FENCE, "race")])
def test_operands_that_threads_wrote_need_a_proxy_fence_and_a_barrier(before, expected):
    body = "\n".join([OPERANDS, before, ARRIVE, mma(), DONE, retire()])
    assert kinds(run(body, block=128)) == [expected]


def test_wgmma_needs_a_whole_warpgroup():
    assert kinds(run(ARRIVE, block=96)) == ["protocol"]
    assert kinds(run(f"setp.eq.u32 p0, warp, 0; @p0 {ARRIVE} {SYNC}", block=128)) == ["deadlock"]


def test_a_bulk_store_with_a_mask_touches_only_its_bytes():
    out = aligned(np.full((16, 16), 255, np.uint8))
    store = "cp.async.bulk.global.shared::cta.bulk_group.cp_mask [arg0], [smem], 256, 0x1F01;"
    body = f"{WRITE} {FENCE} {SYNC} @first {store} @first st.global.b8 [arg0 + 1], 255; {DRAIN}"
    assert kinds(run(body, out)) == []
    expected = np.arange(64, dtype=np.uint32).view(np.uint8).reshape(16, 16)
    assert (out == np.where(0x1F01 >> np.arange(16) & 1, expected, 255)).all()


@pytest.mark.parametrize(
    ("margins", "first", "words"),
    [
        ("4, 12", 4, ""),
        ("4, 12", 0, "that the copy ignores"),
        ("4, 8", 4, "which has 240 bytes"),
        ("4, 16", 4, "may ignore 15"),
    ],
)
def test_a_bulk_load_that_ignores_bytes_at_its_ends(margins, first, words):
    source, out = aligned(np.arange(64, dtype=np.uint32))[1:61], np.zeros(60, np.uint32)
    body = f"""{INIT} {EXPECT}
    @first cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.ignore_oob
        [smem], [arg0 + -4], 256, {margins}, [{BARRIER}];
    {wait(BARRIER, 0)} mad.lo.u32 r1, tid, 4, smem; ld.shared.b32 r2, [r1 + {first}];
    mad.wide.u32 d1, tid, 4, arg1; st.global.b32 [d1], r2;"""
    report = run(body, source, out, block=60)
    assert words in str(report) if words else report.ok and (out == source).all()
