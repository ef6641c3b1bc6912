"""Every barrier, wait and fence in the compiler's GEMM is needed, as far as the checker can tell.

Each is removed in turn, and counts and parities are changed. A mutant must get a finding, unless
there is a reason here why it is harmless.
"""

import re
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright import sim

from .kernels import small_integers
from .mutants import mutants


def gemm(m, n, k):
    @T.prim_func
    def main(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((n, k), "float16"),
        c: T.Tensor((m, n), "float16"),
    ):
        with T.Kernel(T.ceildiv(m, 128), threads=256) as y:
            left = T.alloc_shared((128, 64), "float16")
            right = T.alloc_shared((n, 64), "float16")
            acc = T.alloc_fragment((128, n), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=3):
                T.copy(a[y * 128, step * 64], left)
                T.copy(b[0, step * 64], right)
                T.gemm(left, right, acc, transpose_B=True)
            T.copy(acc, c[y * 128, 0])

    return main


def _releases_before_use(text):
    return re.search(r"bar\.sync|cluster\.arrive(?!\.relaxed)", text.partition("mbarrier.")[0])


def why_harmless(mutant):
    opcode, before, after = mutant.opcode, mutant.before, mutant.after
    is_drain = not re.search(r"cp\.async\.bulk\.tensor|wgmma|tcgen05\.(mma|ld)|\.arrive", after)
    if opcode.startswith("mbarrier.try_wait") and is_drain and "mbarrier.try_wait" in after:
        return "of the waits that drain a ring before exit, the last implies the others"
    if mutant.change != "removed":
        return None
    accesses = re.findall(r"\b(?:(?:ld|st)(?:\.shared|matrix)|wgmma|tcgen05\.(?:ld|st))\S*", before)
    if opcode == "bar.warp.sync" and accesses and ".sync.aligned" in accesses[-1]:
        return "the access before it is a whole warp's, for which any lane can speak"
    if opcode.startswith("wgmma.fence") and "wgmma.mma_async" in before:
        return "a chain of wgmmas of one shape needs only its first fence"
    if opcode.startswith("fence.mbarrier_init") and _releases_before_use(after):
        return "a barrier that follows releases the initialization by itself"
    following = re.findall(r"tcgen05\.(\w+)", after)[:1]
    if opcode == "tcgen05.fence::after_thread_sync" and following == ["dealloc"]:
        return "tcgen05.dealloc is synchronous, so the barrier alone orders it"
    if opcode.startswith("setmaxnreg.inc"):
        return "taking fewer registers cannot overdraw the budget"
    if opcode == "cp.async.commit_group" and "cp.async.wait_group" not in before + after:
        return "the copies are awaited by an mbarrier, which needs no groups"
    return None


@pytest.mark.parametrize(
    ("target", "m", "n", "k", "features"),
    [
        ("sm_90a", 768, 128, 256, ["wgmma.mma_async", "multicast", "stmatrix"]),
        ("sm_80", 128, 128, 448, ["mma.sync", "cp.async"]),
        ("sm_100a", 1024, 256, 256, ["tcgen05.mma.cta_group::2"]),
    ],
)
def test_every_mutant_is_found_or_harmless(monkeypatch, target, m, n, k, features):
    # On two SMs a persistent block takes three or four tiles, and the ring wraps inside each.
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    a, b = small_integers((m, k), np.float16), small_integers((n, k), np.float16, 1)
    c, expected = small_integers((m, n), np.float16), a.astype(np.float32) @ b.T
    with mock.patch.object(sim, "run", wraps=sim.run) as spy, sim.recording() as reports:
        tw.compile(gemm(m, n, T.dynamic("k")), target=target)(a, b, c)
    (ptx, args), options = spy.call_args
    assert [feature for feature in features if feature not in ptx] == []
    assert not reports[0].findings

    found, unexplained = 0, []
    for mutant in mutants(ptx):
        c[...] = 0
        if sim.run(mutant.ptx, args, **options).findings:
            found += 1
        elif not why_harmless(mutant) or (c != expected).any():
            unexplained.append(str(mutant))
    assert unexplained == []
    assert found > 20
