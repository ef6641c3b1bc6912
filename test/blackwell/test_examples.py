"""The Blackwell examples are right, and the checker reports each fault that is put into them."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

EXAMPLES = Path(__file__).parents[2] / "examples"


def load(name, tmp_path=None, *changes):
    path = EXAMPLES / f"{name}.py"
    if changes:
        text = path.read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (path := tmp_path / path.name).write_text(text)
    return runpy.run_path(str(path))


def test_unordered_hand_off_is_one_race_that_names_both_lines():
    report = tw.check(load("tensor_memory_hand_off")["hand_off"](ordered=False))
    assert [(f.kind, f.severity) for f in report.findings] == [("race", "error")]
    for text in (
        "T.ptx.tcgen05_st(own_lanes, words)",
        "T.ptx.tcgen05_ld(words, own_lanes)",
        "tcgen05.fence::before_thread_sync, a barrier, then tcgen05.fence::after_thread_sync",
    ):
        assert text in str(report)


def test_ordered_hand_off(launch):
    result = launch(load("tensor_memory_hand_off")["hand_off"](ordered=True))
    np.testing.assert_array_equal(result.ravel(), np.arange(128 * 32) + 1)


def test_two_products(launch):
    output, scores = launch(load("two_products")["two_products"]())
    np.testing.assert_array_equal(output, 32)
    np.testing.assert_array_equal(scores, 16)


SECOND_ISSUE = "if thread == 0:\n                shape = T.ptx.instruction_descriptor(ROWS, 128"
STORE = "T.ptx.tcgen05_st(own_lanes, p)"
LAST_READ = "await_product(done, 1)\n            copy_out(own_lanes + SCORES_AT, scores)"
FAULTS = {
    "too few columns": ("out-of-bounds", "columns 64-191", "COLUMNS = 256", "COLUMNS = 64"),
    "one issuer in each warp": (
        "protocol",
        "4 threads issue",
        SECOND_ISSUE,
        SECOND_ISSUE.replace("thread", "thread % 32"),
    ),
    "first product not awaited": ("race", "in flight", "await_product(done, 0)", "pass"),
    "second product not awaited": ("race", "in flight", "await_product(done, 1)", "pass"),
    "no commit": ("deadlock", "", "T.ptx.tcgen05_commit(done)", "pass"),
    "no proxy fence": ("missing-fence", "fence.proxy.async", "T.ptx.fence_proxy_async()", "pass"),
    "no fence before": ("missing-fence", "before_thread", "T.ptx.tcgen05_fence_before()", "pass"),
    "fence ahead of its wait": (
        "missing-fence",
        "after the mbarrier wait",
        "T.ptx.mbarrier_wait(done, parity)\n    T.ptx.tcgen05_fence_after()",
        "T.ptx.tcgen05_fence_after()\n    T.ptx.mbarrier_wait(done, parity)",
    ),
    "store not awaited": ("race", "wait::st", "T.ptx.tcgen05_wait_st()", "pass"),
    "one warp stores A": ("uninitialized", "", STORE, f"if warp == 0:\n                {STORE}"),
    "freed in flight": ("race", "tcgen05.dealloc", LAST_READ, "pass"),
    "never freed": ("protocol", "still allocated", "T.ptx.tcgen05_dealloc(base, COLUMNS)", "pass"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_alone_is_reported(tmp_path, fault):
    kind, words, *change = FAULTS[fault]
    report = tw.check(load("two_products", tmp_path, change)["two_products"]())
    assert any(f.kind == kind and words in str(f) for f in report.findings), str(report)


def test_too_little_shared_memory_is_reported():
    ptx = load("two_products")["two_products"]().get_kernel_source()
    results = [np.zeros((128, n), np.float32) for n in (16, 128)]
    report = tw.sim.run(ptx, results, grid=1, block=128, shared_bytes=896)
    assert "out-of-bounds" in [finding.kind for finding in report.findings]


def test_float32_ones_in_place_of_pairs_halve_the_first_product(launch, tmp_path):
    output, _ = launch(
        load("two_products", tmp_path, ("0x3F803F80", "0x3F800000"))["two_products"]()
    )
    np.testing.assert_array_equal(output, 16)


@pytest.mark.parametrize("pair", [False, True])
def test_gemm_by_hand(launch, pair):
    a, b = (
        np.random.default_rng(0).integers(-3, 4, s).astype(np.float16)
        for s in ((300, 328), (328, 200))
    )
    kernel = load("blackwell_gemm")["gemm"](300, 200, 328, pair)
    np.testing.assert_array_equal(launch(kernel, a, b), a @ b)
    assert f"tcgen05.mma.cta_group::{1 + pair}" in kernel.get_kernel_source()


@pytest.mark.parametrize("form, kind", [("mxfp8", "mxf8f6f4"), ("nvfp4", "mxf4nvf4")])
def test_block_scaled_gemm(launch, form, kind):
    example, rng = load("block_scaled_gemm"), np.random.default_rng(1)
    a, a_scales, left = example["random_operand"](rng, 128, 1280, form)
    b, b_scales, right = example["random_operand"](rng, 256, 1280, form)
    kernel = example["scaled_gemm"](128, 256, 1280, form)
    result = launch(kernel, a, b, a_scales, b_scales)
    np.testing.assert_allclose(result, left @ right.T, rtol=1e-4, atol=2e-2)
    assert f"kind::{kind}.block_scale" in kernel.get_kernel_source()
