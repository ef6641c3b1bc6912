"""Every barrier, wait and fence in the compiler's loops is needed, as far as the checker can tell.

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


def small_gemm(m, k, gathers):
    @T.prim_func
    def main(
        a: T.Tensor((m, k), "float16"),
        b: T.Tensor((16, k), "float16"),
        rows: T.Tensor((m,), "int32"),
        c: T.Tensor((m, 16), "float32"),
    ):
        with T.Kernel(m // 64, threads=128) as y:
            T.annotate_min_blocks_per_sm(1)
            left, right = T.alloc_shared((64, 32), "float16"), T.alloc_shared((16, 32), "float16")
            acc = T.alloc_fragment((64, 16), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                if gathers:
                    for i, j in T.Parallel(64, 32):
                        left[i, j] = a[rows[y * 64 + i], step * 32 + j]
                else:
                    T.copy(a[y * 64, step * 32], left)
                T.copy(b[0, step * 32], right)
                T.gemm(left, right, acc, transpose_B=True)
            T.copy(acc, c[y * 64, 0])

    return main


def chain(tiles, rows, length):
    """Two products with powers of two between them, as in attention."""

    @T.prim_func
    def main(
        q: T.Tensor((tiles * rows, 16), "float16"),
        kv: T.Tensor((2, length, 16), "float16"),
        out: T.Tensor((tiles * rows, 16), "float32"),
    ):
        with T.Kernel(tiles, threads=2 * rows) as x:
            T.annotate_min_blocks_per_sm(1)
            queries = T.alloc_shared((rows, 16), "float16")
            keys, values = [T.alloc_shared((16, 16), "float16") for _ in range(2)]
            scores, acc = [T.alloc_fragment((rows, 16), "float32") for _ in range(2)]
            weights = T.alloc_fragment((rows, 16), "float16")
            top = T.alloc_fragment((rows,), "float32")
            T.copy(q[x * rows, 0], queries)
            T.clear(acc)
            for step in T.Pipelined(length // 16, num_stages=2):
                T.copy(kv[0, step * 16, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, top, dim=1)
                for i, j in T.Parallel(rows, 16):
                    scores[i, j] = T.exp2(T.max(scores[i, j] - top[i] + 4, 0))
                T.copy(scores, weights)
                T.copy(kv[1, step * 16, 0], values)
                T.gemm(weights, values, acc)
            T.copy(acc, out[x * rows, 0])

    return main


def _releases_before_use(text):
    return re.search(r"bar\.sync|cluster\.arrive(?!\.relaxed)", text.partition("mbarrier.")[0])


def why_harmless(mutant):
    opcode, before, after = mutant.opcode, mutant.before, mutant.after
    is_drain = not re.search(r"cp\.async\.bulk\.tensor|wgmma|tcgen05\.(mma|ld)|\.arrive", after)
    if opcode.startswith("mbarrier.try_wait") and is_drain and "mbarrier.try_wait" in after:
        return "of the waits that drain a ring before exit, the last implies the others"
    count = re.search(r"add\.s32 mutated, (\d+), 32", mutant.replacement)
    if count and re.search(rf"\.(max|req)ntid {int(count[1]) + 32}\b", before):
        return "a barrier for the whole block does not wait for the producer once that has exited"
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
    if opcode == "bar.sync" and "bar.arrive" in before and not re.search(r"bar\.(arr|sync)", after):
        return "the last wait for a turn only uses up an arrival that nobody else needs"
    if opcode == "bar.sync" and re.findall(r"ld\.relaxed|fence|st\.|atom", after)[:1] == [
        "ld.relaxed"
    ]:
        return "a block that only looks whether the others have stored has nothing to publish"
    if opcode.startswith("setmaxnreg.inc"):
        return "taking fewer registers cannot overdraw the budget"
    if opcode == "cp.async.commit_group" and "cp.async.wait_group" not in before + after:
        return "the copies are awaited by an mbarrier, which needs no groups"
    return None


@pytest.fixture(autouse=True)
def two_simulated_sms(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")


@pytest.fixture(autouse=True)
def runs_stop_at_their_first_error(monkeypatch):
    monkeypatch.setattr("tilewright.sim.check.findings.MAX_FINDINGS", 1)


def found_mutants(function, target, inputs, out, expected, features, opcodes="", policy=None):
    """Each mutant of those opcodes that gets a finding, with its kind. The others are harmless."""
    with mock.patch.object(sim, "run", wraps=sim.run) as spy, sim.recording() as reports:
        options = {"tl.enable_fast_math": True, "tw.grid_policy": policy}
        # Otherwise a loop of any length carries code for shared tiles, which may never run.
        options["tw.disable_stream_k"] = policy is None
        # A longer ring would not go round in so few trips.
        options["tw.disable_more_stages"] = True
        tw.compile(function, target=target, pass_configs=options)(*inputs, out)
    (ptx, args), options = spy.call_args
    assert [feature for feature in features if not re.search(feature, ptx)] == []
    assert not reports[0].findings
    np.testing.assert_array_equal(out, expected)

    found, unexplained = [], []
    arrays = [(arg, arg.copy()) for arg in args if isinstance(arg, np.ndarray)]

    def findings_of(text):
        """Blocks that share a tile take other paths when they come in another order."""
        for blocks in (None, range(options["grid"][0])[::-1])[: 1 + (policy == "stream_k")]:
            for array, values in arrays:
                array[...] = values  # A mutant may leave a counter of the compiler's in any state.
            out[...] = 0
            if findings := sim.run(text, args, **options, blocks=blocks).findings:
                return findings
        return []

    assert not findings_of(ptx)
    for mutant in (each for each in mutants(ptx) if re.match(opcodes, each.opcode)):
        if findings := findings_of(mutant.ptx):
            found.append((mutant, findings[0].kind))
        elif not why_harmless(mutant) or (out != expected).any():
            unexplained.append(str(mutant))
    assert not unexplained, "\n".join(unexplained)
    return found


@pytest.mark.parametrize(
    ("target", "m", "n", "k", "features"),
    [
        ("sm_90a", 768, 128, 256, ["wgmma.mma_async", "multicast", "stmatrix"]),
        ("sm_80", 128, 128, 448, ["mma.sync", "cp.async"]),
        ("sm_100a", 1024, 256, 256, ["tcgen05.mma.cta_group::2"]),
    ],
)
def test_every_mutant_is_found_or_harmless(target, m, n, k, features):
    # On two SMs a persistent block takes three or four tiles, and the ring wraps inside each.
    a, b = small_integers((m, k), np.float16), small_integers((n, k), np.float16, 1)
    c, expected = small_integers((m, n), np.float16), a.astype(np.float32) @ b.T
    function = gemm(m, n, T.dynamic("k"))
    assert len(found_mutants(function, target, (a, b), c, expected, features)) > 20


def found_in_chain(tiles, rows, features, opcodes):
    q = small_integers((tiles * rows, 16), np.float16)
    kv = small_integers((2, 64, 16), np.float16, 1)
    scores = (q.astype(np.float32) @ kv[0].T).reshape(len(q), -1, 16)
    weights = np.exp2(np.maximum(scores - scores.max(2, keepdims=True) + 4, 0))
    expected = weights.reshape(len(q), -1) @ kv[1]
    function, out = chain(tiles, rows, 64), np.zeros_like(expected)
    return found_mutants(function, "sm_90a", (q, kv), out, expected, features, opcodes)


def test_a_rotated_loop_needs_its_waits_and_releases(monkeypatch):
    # The last slots of a tile matter only if the block has another.
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "1")
    found = found_in_chain(
        2, 128, [r"wait_group.sync.aligned\s+1"], r"wgmma|mbarrier\.(arrive(?!.exp)|try)"
    )
    assert sum("wgmma.wait_group" in mutant.opcode for mutant, _ in found) >= 6


@pytest.mark.parametrize("warpgroups", [2, 3])
def test_a_lost_turn_stops_the_warpgroups(warpgroups):
    """Turns order no memory, so there is no race to find."""
    found = found_in_chain(1, 64 * warpgroups, [r"bar\.arrive"], r"bar\.(arrive|sync)")
    kinds = [kind for mutant, kind in found if "arrive" in mutant.opcode]
    assert len(kinds) >= 6
    assert set(kinds) <= {"deadlock", "protocol"}


def found_in_small_gemm(tiles, steps, gathers, target, features, opcodes="", policy=None):
    m, k = 64 * tiles, 32 * steps
    a, b = small_integers((m, k), np.float16), small_integers((16, k), np.float16, 1)
    rows = np.random.default_rng(0).permutation(m).astype(np.int32)
    expected = (a[rows] if gathers else a).astype(np.float32) @ b.T
    function, out = (
        small_gemm(m, T.dynamic("k") if gathers else k, gathers),
        np.zeros_like(expected),
    )
    return found_mutants(function, target, (a, b, rows), out, expected, features, opcodes, policy)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_gather_needs_its_waits_arrivals_and_fences(monkeypatch, target):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "1")
    opcodes = r"cp\.async\.[mwc]|mbarrier\.(arrive|try|init)|fence\.proxy"
    found = found_in_small_gemm(2, 5, True, target, [r"cp\.async\.c[ag]"], opcodes)
    assert any(mutant.opcode.startswith("cp.async") for mutant, _ in found)


def test_blocks_that_share_a_tile_need_their_barriers_and_fences(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "3")
    opcodes = r"bar\.sync|fence\.(acq|rel|sc)"
    found = found_in_small_gemm(1, 9, False, "sm_90a", [r"atom\."], opcodes, "stream_k")
    assert sum(mutant.opcode.startswith("fence") for mutant, _ in found) >= 2
