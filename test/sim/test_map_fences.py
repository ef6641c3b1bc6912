"""A tensor map that a kernel writes must be released and acquired before a copy uses it."""

import numpy as np
import pytest

from tilewright import sim

from .kernels import aligned, rules, run, wait

COPY = "mul.wide.u32 d0, lane, 4; add.s64 d1, arg0, d0; ld.b32 r0, [d1];"
DIRECT = COPY + "add.s64 d1, arg1, d0; st.global.b32 [d1], r0;"
STAGED = (
    COPY
    + """mad.lo.u32 r1, lane, 4, smem; st.shared.b32 [r1], r0; bar.warp.sync -1;
tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
[arg1], [smem], 128;"""
)
RELEASE = "fence.proxy.tensormap::generic.release.gpu;"
ACQUIRE = "fence.proxy.tensormap::generic.acquire.gpu [arg1], 128;"


@pytest.mark.parametrize(
    ("writer", "user", "words"),
    [
        (DIRECT + RELEASE, ACQUIRE, None),
        (DIRECT, RELEASE + ACQUIRE, None),
        (STAGED, ACQUIRE, None),
        (STAGED + ACQUIRE, "", None),
        (DIRECT, ACQUIRE, "no releasing"),
        (DIRECT + "fence.proxy.async;", ACQUIRE, "no releasing"),
        (RELEASE + DIRECT, ACQUIRE, "no releasing"),
        (DIRECT + RELEASE, "", "no acquiring"),
        (STAGED, "", "no acquiring"),
        (ACQUIRE + STAGED, "", "no acquiring"),
        (STAGED, ACQUIRE.replace("arg1", "arg1 + 128"), "no acquiring"),
    ],
)
def test_a_map_needs_both_fences(writer, user, words):
    body = f"""@first mbarrier.init.shared.b64 [smem + 1024], 1; fence.proxy.async;
    setp.ne.u32 p0, warp, 0; @p0 bra written; {writer}
    written: bar.sync 0; setp.ne.u32 p0, tid, 32; @p0 ret; {user}
    mbarrier.arrive.expect_tx.shared.b64 _, [smem + 1024], 16;
    cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes
    [smem + 512], [arg1, {{0}}], [smem + 1024]; {wait("smem + 1024", 0)}"""
    template = sim.TensorMap(aligned(np.arange(4, dtype=np.uint32)), [4])
    report = run(body, template, aligned(np.zeros(256, np.uint8)))
    assert rules(report) == ["tensormap-fence"] * bool(words)
    assert not words or words in str(report)


@pytest.mark.parametrize(
    ("last_write", "expected"),
    [
        ("tensormap.replace.tile.rank.shared::cta.b1024.b32 [smem], 0;", "proxy-fence-after-read"),
        ("st.shared.b32 [smem], 0;", "proxy-fence"),
    ],
)
def test_a_load_may_reuse_the_bytes_in_which_a_map_was_built(last_write, expected):
    body = f"""mbarrier.init.shared.b64 [smem + 1024], 1; fence.proxy.async; {last_write}
    mbarrier.arrive.expect_tx.shared.b64 _, [smem + 1024], 16;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
    [smem], [arg0], 16, [smem + 1024]; {wait("smem + 1024", 0)}"""
    assert rules(run(body, aligned(np.zeros(16, np.uint8)), block=1)) == [expected]
