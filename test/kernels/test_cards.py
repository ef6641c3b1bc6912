"""Kernels are planned for the card that runs them, and get as many stages as it has room for."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import driver, machine

SMALL_BYTES = 99 * 1024
BLACKWELL = ("sm_100a", "sm_103a", "sm_110a")
NO_PRODUCER = {"tl.disable_warp_specialized": True}


def integers(*shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def shortened(kernel):
    """What each loop that lost stages is said to get."""
    texts = (remark.text for remark in kernel.variants[0].remarks)
    return [text.split()[3] for text in texts if text.startswith("the loop gets")]


@pytest.mark.parametrize(
    "target, stages",
    [
        ("sm_80", ["3"]),
        ("sm_86", ["2"]),
        ("sm_120", ["2"]),
        ("sm_90a", []),
        ("sm_100a", []),
        ("sm_103a", []),
        ("sm_110a", []),
    ],
)
def test_the_quickstart_runs_for_every_card(launch, monkeypatch, target, stages):
    monkeypatch.setenv("TILEWRIGHT_TARGET", target)
    path = Path(__file__).parents[2] / "examples" / "quickstart.py"
    spec = importlib.util.spec_from_file_location("quickstart", path)
    spec.loader.exec_module(quickstart := importlib.util.module_from_spec(spec))
    kernel = quickstart.linear_relu(128, 256, 320)
    a, b, bias = integers(128, 320), integers(320, 256), integers(256, dtype=np.float32)
    assert (launch(kernel, a, b, bias) == np.maximum(np.float32(a) @ b + bias, 0)).all()
    assert shortened(kernel) == stages
    assert ("of its 4 stages, because" in str(kernel.explain())) == bool(stages)
    assert ("tcgen05.mma" in kernel.get_kernel_source()) == (target in BLACKWELL)


def row_sums(*loops):
    """Each loop adds up three rows of so many KiB, with so many stages."""
    width = 256 * max(kib for kib, _ in loops)

    @T.macro
    def add_rows(x, total, size, stages):
        row = T.alloc_shared((size,), "float32")
        for step in T.Pipelined(3, num_stages=stages):
            T.copy(x[step, :size], row)
            for i in T.Parallel(128):
                total[i] += row[size - 1 - i]

    @T.prim_func
    def main(x: T.Tensor((3, width), "float32"), out: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            total = T.alloc_fragment((128,), "float32")
            T.clear(total)
            for kib, stages in loops:
                add_rows(x, total, 256 * kib, stages)
            T.copy(total, out)

    x = integers(3, width, dtype=np.float32)
    return main, x, sum(x[:, : 256 * kib][:, :-129:-1].sum(0) for kib, _ in loops)


@pytest.mark.parametrize("configs", [{}, NO_PRODUCER], ids=["producer", "alone"])
@pytest.mark.parametrize(
    "target, loops, stages",
    [
        ("sm_90a", [(64, 8)], ["3"]),
        ("sm_89", [(32, 4)], ["3"]),
        ("sm_89", [(33, 3)], ["2"]),  # Three would leave no byte for a barrier.
        ("sm_89", [(64, 2)], ["1"]),
        ("sm_89", [(16, 4), (16, 4)], []),
        ("sm_89", [(16, 10**9)], ["6"]),
    ],
    ids=str,
)
def test_a_loop_gets_the_stages_that_fit(launch, target, loops, stages, configs):
    main, x, expected = row_sums(*loops)
    kernel = tw.compile(main, -1, target, configs)
    assert (launch(kernel, x) == expected).all()
    assert shortened(kernel) == stages


@pytest.mark.parametrize("kib, stages", [(96, ["1"]), (99, ["none", "none"])], ids=str)
def test_a_loop_goes_without_stages_only_if_no_barrier_would_fit(launch, kib, stages):
    main, x, expected = row_sums((48, 2), (kib, 2))
    kernel = tw.compile(main, -1, "sm_86")
    assert (launch(kernel, x) == expected).all()
    assert shortened(kernel) == stages


def test_stages_make_room_for_what_the_compiler_allocates(launch):
    @T.prim_func
    def main(x: T.Tensor((4, 64, 128), "float32"), out: T.Tensor((128, 64), "float32")):
        with T.Kernel(1):
            tile, held = (
                T.alloc_shared((64, 128), "float32"),
                T.alloc_fragment((64, 128), "float32"),
            )
            total = T.alloc_fragment((128, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(x[step], tile)
                T.copy(tile, held)
                for i, j in T.Parallel(128, 64):
                    total[i, j] += held[(j + step) % 64, i]
            T.copy(total, out)

    kernel, x = tw.compile(main, -1, "sm_89"), integers(4, 64, 128, dtype=np.float32)
    assert (launch(kernel, x) == sum(np.roll(x[n], -n, 0) for n in range(4)).T).all()
    assert shortened(kernel) == ["2"]


def test_tiles_that_fit_in_no_way_are_refused_at_their_line():
    main, _, _ = row_sums((100, 3))
    with pytest.raises(tw.CompileError, match=f"needs 102400 .* can have {SMALL_BYTES}") as error:
        tw.compile(main, target="sm_121")
    assert "row = T.alloc_shared" in str(error.value)


@pytest.mark.parametrize("target", ["auto", "sm_80"])
@pytest.mark.parametrize("capability", [(8, 6), (12, 0), (13, 0)])
def test_the_gpu_that_is_present_sets_the_budget(monkeypatch, target, capability):
    main, _, _ = row_sums((32, 5))
    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)
    for room, stages in ((163 * 1024, []), (SMALL_BYTES, ["3"])):
        device = driver.Device(0, "a card", capability, 40, room)
        monkeypatch.setattr(machine, "default_device", lambda device=device: device)
        assert shortened(tw.compile(main, target=target)) == stages


def test_a_large_fragment_passes_through_a_small_card_in_pieces(launch):
    @T.prim_func
    def main(x: T.Tensor((256, 128), "int32"), out: T.Tensor((256, 128), "int32")):
        with T.Kernel(1, threads=512):
            held = T.alloc_fragment((256, 128), "int32")
            T.copy(x, held)
            for i, j in T.Parallel(256, 128):
                out[i, j] = held[x[i, 0] & 255, j]

    kernel, x = tw.compile(main, -1, "sm_86"), integers(256, 128, dtype=np.int32)
    assert (launch(kernel, x) == x[x[:, 0] & 255]).all()
    assert kernel.resources.shared_bytes <= SMALL_BYTES
    assert f"of {SMALL_BYTES:,} bytes" in str(kernel.explain())


def test_a_layout_conversion_makes_do_with_what_live_tiles_leave(launch):
    @T.prim_func
    def main(x: T.Tensor((192, 128), "float32"), out: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((192, 128), "float32")
            rows, columns = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.annotate_layout(
                {
                    rows: T.Fragment((64, 64), forward_thread_fn=lambda i, j: i * 2 + j // 32),
                    columns: T.Fragment((64, 64), forward_thread_fn=lambda i, j: j * 2 + i // 32),
                }
            )
            T.copy(x, tile)
            T.copy(x[0, 0], rows)
            T.copy(rows, columns)
            for i, j in T.Parallel(64, 64):
                out[i, j] = columns[i, j] + tile[128 + i, j]

    kernel, x = tw.compile(main, -1, "sm_89"), integers(192, 128, dtype=np.float32)
    assert (launch(kernel, x) == x[:64, :64] + x[128:, :64]).all()
    assert kernel.resources.shared_bytes > 96 * 1024


def test_no_more_blocks_are_planned_than_a_small_sm_has_threads_for():
    @T.prim_func
    def main(x: T.Tensor((999, 8, 512), "float32"), out: T.Tensor((999, 512), "float32")):
        with T.Kernel(999, threads=512) as block:
            row = T.alloc_shared((512,), "float32")
            T.annotate_min_blocks_per_sm(4)
            for step in T.Pipelined(8, num_stages=2):
                T.copy(x[block, step], row)
                T.copy(row, out[block])

    assert tw.compile(main, target="sm_89").resources.notes == ()


def ranks(size):
    @T.prim_func
    def main(out: T.Tensor((2 * size,), "int32")):
        with T.ClusterKernel(2 * size, cluster_dims=size, threads=32) as block:
            T.cluster_sync()
            out[block] = T.block_rank_in_cluster()

    return main


@pytest.mark.parametrize("size", [9, 16])
@pytest.mark.parametrize("backend", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_clusters_beyond_the_portable_size(launch, monkeypatch, size, backend):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", backend)
    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)
    out = np.zeros(2 * size, np.int32)
    launch(ranks(size), out)
    assert out.tolist() == [*range(size)] * 2


@pytest.mark.parametrize(
    "size, target, message",
    [(17, "sm_90a", "at most 16 blocks, not 17"), (2, "sm_89", "a cluster needs sm_90a")],
)
def test_a_cluster_that_cannot_launch_is_refused_at_its_line(size, target, message):
    with pytest.raises(tw.CompileError, match=message) as error:
        tw.compile(ranks(size), target=target)
    assert "with T.ClusterKernel" in str(error.value)


@pytest.mark.parametrize("target", ["sm_86", "sm_90a"])
def test_stages_make_room_for_the_blocks_that_are_asked_for(target, launch):
    def summing(blocks, rows=32):
        @T.prim_func
        def main(x: T.Tensor((3, rows, 128), "float32"), out: T.Tensor((rows, 128), "float32")):
            with T.Kernel(1):
                T.annotate_min_blocks_per_sm(blocks)
                part = T.alloc_shared((rows, 128), "float32")
                T.clear(out)
                for step in T.Pipelined(3, num_stages=12):
                    T.copy(x[step], part)
                    for i, j in T.Parallel(rows, 128):
                        out[i, j] += part[i, j]

        return tw.compile(main, -1, target)

    half = {"sm_86": 49, "sm_90a": 113}[target] * 1024
    kernel, x = summing(2), integers(3, 32, 128, dtype=np.float32)
    assert half - 17 * 1024 < kernel.resources.shared_bytes <= half
    assert "each of 2 blocks on an SM" in str(kernel.explain())
    assert (launch(kernel, x) == x.sum(axis=0)).all()
    # Where no number of stages fits the blocks, none is given up for them.
    crowded, alone = (summing(blocks, rows=128).resources.shared_bytes for blocks in (4, 1))
    assert crowded == alone


def test_a_refusal_says_which_code_the_named_card_gets():
    with pytest.raises(tw.CompileError, match="but this card gets sm_80 code") as caught:
        tw.compile(ranks(2), target="sm_120")
    assert "sm_120, sm_121 all get sm_80 code" in str(caught.value)
