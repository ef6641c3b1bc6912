"""An `eviction_policy` reaches every TMA instruction of its copy, and no other."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import driver


def policies(kernel):
    """Each kind of bulk copy in the PTX, with its policy."""
    ptx = kernel.get_kernel_source()
    made = {name: kind for kind, name in re.findall(r"createpolicy\S*evict_(\w+)\S* (%\w+)", ptx)}
    copies = re.findall(r"cp\.async\.bulk(\.tensor)?\S*?\.(shared|global)(\S*) .*?(%\w+)?;", ptx)
    return {
        (
            "tensor" if tensor else "bulk",
            "load" if target == "shared" else "store",
            made[last] if "cache_hint" in rest else None,
        )
        for tensor, target, rest, last in copies
    }


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize(("route", "size"), [("bulk", 256), ("tensor", 200)])
def test_a_load_and_a_store(launch, route, size, by_hand):
    @T.prim_func
    def main(x: T.Tensor((size,), "int32"), out: T.Tensor((size,), "int32")):
        with T.Kernel(2, threads=32) as b:
            tile = T.alloc_shared((128,), "int32")
            if by_hand:
                loaded = T.alloc_barrier(32)
                T.tma_copy(x[b * 128], tile, barrier=loaded, eviction_policy="evict_first")
                T.mbarrier_arrive(loaded)
                T.mbarrier_wait_parity(loaded, 0)
                T.tma_copy(tile, out[b * 128], eviction_policy="evict_last")
                T.tma_store_wait(0)
            else:
                T.copy(x[b * 128], tile, eviction_policy="evict_first")
                T.copy(tile, out[b * 128], eviction_policy="evict_last")

    kernel = tw.compile(main, target="sm_90a", out_idx=1)
    x = np.arange(size, dtype=np.int32)
    assert_array_equal(launch(kernel, x), x)
    assert policies(kernel) == {(route, "load", "first"), (route, "store", "last")}


@pytest.mark.parametrize(
    ("target", "configs", "mark"),
    [
        ("sm_90a", {}, "multicast"),
        ("sm_90a", {"tl.disable_warp_specialized": True}, "wgmma"),
        ("sm_100a", {}, "cta_group::2"),
        ("sm_80", {}, "cp.async.cg"),
    ],
)
def test_one_operand_of_a_pipelined_product(launch, monkeypatch, target, configs, mark):
    monkeypatch.setenv("TILEWRIGHT_SIM_SMS", "2")
    rows = 512 if target == "sm_100a" or not driver.devices() else 128 * 300

    @T.prim_func
    def main(
        a: T.Tensor((rows, 192), "float16"),
        b: T.Tensor((256, 192), "float16"),
        c: T.Tensor((rows, 256), "float32"),
    ):
        with T.Kernel(rows // 128, threads=256) as x:
            a_tile = T.alloc_shared((128, 64), "float16")
            b_tile = T.alloc_shared((256, 64), "float16")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(3, num_stages=3):
                T.copy(a[x * 128, k * 64], a_tile, eviction_policy="evict_normal")
                T.copy(b[0, k * 64], b_tile, eviction_policy="evict_last")
                T.gemm(a_tile, b_tile, acc, transpose_B=True)
            T.copy(acc, c[x * 128, 0])

    kernel = tw.compile(main, target=target, pass_configs=configs, out_idx=2)
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (n, 192)).astype(np.float16) for n in (rows, 256))
    assert_array_equal(launch(kernel, a, b), a.astype(np.float32) @ b.T)
    assert mark in kernel.get_kernel_source()
    loads = {policy for _, direction, policy in policies(kernel) if direction == "load"}
    assert loads == (set() if target == "sm_80" else {None, "last"})
