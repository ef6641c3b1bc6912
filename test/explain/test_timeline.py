import contextlib
import dataclasses
import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.explain import facts
from tilewright.timeline import Timeline, tracks
from tilewright.timeline.cards import Card
from tilewright.timeline.twins import disturbances, twin, twin_for
from tilewright_ir.targets import TARGETS
from tilewright_passes.analysis.marks import Lane
from tilewright_passes.analysis.structure import Threads
from tilewright_passes.mark_table import END, FINISH_CELLS, Table

ROOT = Path(__file__).parents[2]
EDITS = runpy.run_path(str(ROOT / "benchmarks" / "edits.py"))["EDITS"]
NAME = '</script><img src=x onerror="document.title=1"> `é` &amp;'
M, N, K = 128, 64, 128


def product(target="sm_90a", region=T.region, depth=K):
    @T.prim_func
    def main(
        a: T.Tensor((M, depth), "float16"),
        b: T.Tensor((depth, N), "float16"),
        c: T.Tensor((M, N), "float32"),
    ):
        with T.Kernel(2, threads=128) as x:
            a_tile = T.alloc_shared((M, 32), "float16")
            b_tile = T.alloc_shared((32, N // 2), "float16")
            acc = T.alloc_fragment((M, N // 2), "float32")
            T.clear(acc)
            for step in T.Pipelined(depth // 32, num_stages=2):
                T.copy(a[0, step * 32], a_tile)
                T.copy(b[step * 32, x * (N // 2)], b_tile)
                T.gemm(a_tile, b_tile, acc)
            with region("epilogue"):
                with region(NAME):
                    for i, j in T.Parallel(M, N // 2):
                        acc[i, j] = T.max(acc[i, j], 0)
                T.copy(acc, c[0, x * (N // 2)])

    return tw.compile(main, out_idx=[2], target=target)


def operands(depth=K):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float16) for shape in ((M, depth), (depth, N))]


def traced(kernel, *args, **options):
    """The simulator must find nothing in the marks either."""
    with tw.sim.recording() as reports:
        timeline = kernel.trace(*args, **options)
    assert not tw.sim.Report.merge(reports).findings
    return timeline


@pytest.fixture(scope="module")
def timeline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWRIGHT_BACKEND", "sim")
        return traced(product(), *operands())


@tw.jit
def doubled(x, blocks=1):
    n = T.dynamic("n")
    x: T.Tensor((n, 32), "float32")
    with T.Kernel(n, threads=32) as row:
        for i in T.Parallel(32):
            x[row, i] *= 2 * blocks


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
def test_it_gives_the_result_and_counts_the_work(target):
    a, b = operands()
    timeline = traced(product(target), a, b)
    np.testing.assert_array_equal(timeline.result, np.maximum(a.astype(np.float32) @ b, 0))
    (kernel,) = timeline.kernels
    assert kernel.flops == 2 * M * N * K
    assert kernel.moved_bytes == a.nbytes + b.nbytes + timeline.result.nbytes
    assert {total.name for total in kernel.regions} == {"epilogue", f"epilogue/{NAME}"}
    assert kernel.is_whole
    for track in kernel.tracks:
        assert (track.durations >= 0).all()
        assert track.times[-1] == track.end <= kernel.duration


def test_products_of_packed_numbers_count_each():
    example, rng = (
        runpy.run_path(str(ROOT / "examples" / "block_scaled_gemm.py")),
        np.random.default_rng(0),
    )
    a, scales, _ = example["random_operand"](rng, 128, 256, "nvfp4")
    timeline = traced(example["scaled_gemm"](128, 128, 256, "nvfp4"), a, a, scales, scales)
    assert timeline.kernels[0].flops == 2 * 128 * 128 * 256


def test_a_tensor_at_an_address_counts_with_what_is_asked_of_it():
    @T.prim_func
    def main(x: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            T.fill(T.make_tensor(T.address_of(x[0]), (64,)), 1)

    assert traced(tw.compile(main), np.zeros(64, np.float32)).kernels[0].moved_bytes == 256


def test_waits_are_counted_by_role_and_line(timeline):
    (kernel,) = timeline.kernels
    found = {(w.role, w.name): (w.count, w.line.text.strip()[:9]) for w in kernel.waits}
    consumer, producer = dict.fromkeys(total.role for total in kernel.totals)
    assert consumer == "threads 0 to 127"
    assert producer.endswith("(producer)")
    steps = 2 * K // 32
    assert found[consumer, "`a_tile` and `b_tile` to be filled"] == (steps, "T.copy(a[")
    assert found[producer, "`a_tile` and `b_tile` to be free"] == (steps, "T.copy(a[")
    assert found[consumer, "the tensor cores"] == (steps, "T.gemm(a_")
    own = [total for total in kernel.totals if total.role == consumer and total.kind != "region"]
    assert sum(total.share for total in own) == pytest.approx(1)


def test_the_simulator_claims_no_speed(timeline):
    (kernel,) = timeline.kernels
    assert kernel.tensor_core_share is kernel.bandwidth_share is None
    assert "steps of the simulator" in str(timeline)
    assert not re.search("µs|peak|/s\\b", str(timeline).replace(NAME, ""))


def test_shares_of_peak_follow_from_the_card(timeline):
    (kernel,) = timeline.kernels
    reading = dataclasses.replace(kernel.reading, duration=2.0, clock_mhz=1000.0)
    card = Card("a card", 2, 1500, 1e11, 4096)
    kernel = dataclasses.replace(kernel, card=card, reading=reading)
    # Each of two SMs could do 4,096 operations on halves in each of 2,000 cycles.
    assert kernel.tensor_core_share == pytest.approx(2 * M * N * K / (2 * 4096 * 2000))
    assert kernel.bandwidth_share == pytest.approx(kernel.moved_bytes / 2e5)
    assert "13% of peak at 1,000 MHz, 1.0 TFLOP/s" in str(Timeline([kernel], None))


def test_a_wait_lasts_until_the_other_role_is_done():
    @T.prim_func
    def main(x: T.Tensor((32,), "float32"), trips: T.int32):
        with T.Kernel(1, threads=64):
            done, thread = T.alloc_barrier(32), T.get_thread_binding()
            if thread < 32:
                T.mbarrier_wait_parity(done, 0)
            else:
                with T.region("slow"):
                    value = T.alloc_var("float32", x[thread - 32])
                    for _ in T.serial(trips):
                        value = T.sin(value)
                    x[thread - 32] = value
                T.mbarrier_arrive(done)

    kernel, x = tw.compile(main), np.ones(32, np.float32)
    short, long = (traced(kernel, x, trips).kernels[0] for trips in (4, 100))
    ((wait,), (region,)) = long.waits, long.regions
    assert (wait.role, wait.name) == ("threads 0 to 31", "the mbarrier `done`")
    assert region.role == "threads 32 to 63"
    assert wait.longest == pytest.approx(region.longest, rel=0.2)
    assert wait.longest > 3 * short.waits[0].longest


@pytest.mark.parametrize(
    ("name", "target"),
    [("gemm", "sm_100a"), ("attention", "sm_90a")],
)
def test_the_schedule_is_the_untraced_one(name, target):
    sizes = (4096, 4096, 4096) if name.startswith("gemm") else (32, 4096)
    kernel = tw.compile(EDITS[name].build(*sizes), target=target)
    other = twin(kernel.program, target, kernel.variants[0].job.options, 8, 1000)

    def schedule(text):
        text = re.sub(r", %arg\d+: [^%]*tile.records[^}]*}", "", text)
        return re.sub(r"%arg\d+", "%arg", text)

    def synchronisation(ptx):
        return re.findall(r"\b(?:wgmma|mma|tcgen05|mbarrier|bar|cp|fence|setmaxnreg)\.\S+", ptx)

    assert schedule(other.mlir("scheduled")) == schedule(kernel.mlir("scheduled"))
    plain, marked = kernel.get_kernel_source(), other.get_kernel_source()
    assert sorted(synchronisation(marked)) == sorted(synchronisation(plain))
    assert "%clock" in marked
    assert "%clock" not in plain
    assert other.resources.notes == ()
    assert other.resources.spill_bytes <= kernel.resources.spill_bytes + 32


def test_as_many_blocks_fit_an_sm():
    kernel, args = product("sm_80"), operands()
    traced = twin_for(kernel, "sm_80", args, 8, 100_000)
    plain, marked = (
        facts.occupancy(each.resources, 128, TARGETS["sm_80"]) for each in (kernel, traced)
    )
    assert marked == plain
    starved = twin(
        kernel.program, "sm_80", kernel.variants[0].job.options, 8, 256, (("main_kernel", 32),)
    )
    said = " ".join(disturbances("main_kernel", kernel.variants[0], starved.variants[0]))
    assert re.search("it spills [1-9].* its registers let .* onto an SM", said)


def test_a_region_changes_no_instruction():
    named, plain = product(), product(region=contextlib.nullcontext)
    assert "epilogue" in named.mlir("source", locations=True)
    assert named.get_kernel_source() == plain.get_kernel_source()


def test_full_records_are_stated():
    depth = 32 * 48
    (kernel,) = traced(product(depth=depth), *operands(depth), blocks=1, marks=256).kernels
    assert not kernel.is_whole
    consumer, producer = kernel.tracks
    assert consumer.coverage < 1 == producer.coverage
    assert len(consumer.sites) < 4 * 48
    assert "partial: the records are full" in kernel.notes[0]
    assert '"not recorded"' in tw.timeline.perfetto.render([kernel])


@pytest.mark.parametrize(("rows", "blocks"), [(1, 8), (7, 1), (9, 8), (50, 3), (64, 8)])
def test_the_blocks_that_record_are_spread_over_the_grid(rows, blocks):
    x = np.ones((rows, 32), np.float32)
    (kernel,) = traced(doubled.compile(x), x, blocks=blocks, marks=256).kernels
    run = max(rows // blocks, 1)
    assert [track.block // run for track in kernel.tracks] == list(range(min(rows, blocks)))
    assert run < 8 or blocks == 1 or len({track.block % run for track in kernel.tracks}) > 1
    assert kernel.reading.blocks == rows
    assert kernel.moved_bytes == pytest.approx(2 * x.nbytes)


def test_a_function_keeps_its_own_keywords_and_runs_once_unless_told():
    x = np.ones((3, 32), np.float32)
    timeline = traced(doubled, x, blocks=3, marks=256)
    assert (x == 6).all()
    assert timeline.result is None
    traced(doubled, x, warmups=2)
    assert (x == 48).all()


def test_work_that_waits_for_a_load_says_so():
    x = np.ones((1, 32), np.float32)
    said = str(traced(doubled, x))
    assert re.search(r"%  other work, with loads of `x`, .*\n.*: for i in T.Parallel\(32\)", said)


def test_an_empty_grid_has_no_tracks():
    timeline = traced(doubled, np.ones((0, 32), np.float32))
    assert "no block that records was run" in str(timeline)
    assert json.loads(tw.timeline.perfetto.render(timeline.kernels))["traceEvents"] == []


def test_each_kernel_of_a_program_has_its_own_timeline():
    @tw.jit
    def both(x):
        x: T.Tensor((64,), "float32")
        y, z = T.empty((64,), "float32"), T.empty((64,), "float32")
        with T.Kernel(1, threads=64), T.region("first"):
            T.copy(x, y)
        with T.Kernel(2, threads=32) as half:
            for i in T.Parallel(32):
                with T.region("inside"):
                    z[half * 32 + i] = y[half * 32 + i] + 1
        return y, z

    x = np.arange(64, dtype=np.float32)
    timeline = traced(both, x)
    np.testing.assert_array_equal(timeline.result, [x, x + 1])
    first, second = timeline.kernels
    assert (first.recorded_blocks, second.recorded_blocks) == (1, 2)
    assert [total.name for total in first.regions] == ["first"]
    assert "the region `inside` has no time of its own" in second.notes[0]
    assert timeline.html().count("<canvas") == 2


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    a, b = (
        torch.from_numpy(x).to("cuda" if torch.cuda.is_available() else "cpu") for x in operands()
    )
    timeline = traced(product("auto"), a, b)
    assert torch.equal(timeline.result, (a.float() @ b.float()).relu())
    assert timeline.kernels[0].flops == 2 * M * N * K


def test_clocks_may_wrap():
    table = Table(FINISH_CELLS + 16, 1, 2)
    words = np.zeros((table.cells, 2), np.uint32)
    for lane, start in enumerate((2**32 - 1000, 1000)):
        clocks = [(start + cycles) % 2**32 for cycles in (0, 4000, 60_000)]
        cells = [(5, 9), (6, clocks[0]), (0, 7), (1, clocks[1]), (END, clocks[2]), (30_000, 7)]
        words[lane:12:2] = cells
    words[table.finish] = 50_000, 7
    lanes = [Lane(thread, Threads(0, 256), "") for thread in (0, 128)]
    reading = tracks.read(words.view(np.int32), 1, lanes, 1234)
    assert (reading.clock_mhz, reading.duration, reading.blocks) == (2000, 50, 6)
    assert [track.times.tolist() for track in reading.tracks] == [[0, 2, 30], [1, 3, 31]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 1}, "no option `block`; it has blocks, marks, warmups"),
        ({"blocks": 0}, "`blocks` is an integer from 1, not 0"),
        ({"marks": 1e6}, "`marks` is an integer from 256, not 1000000.0"),
        ({"warmups": True}, "`warmups` is an integer from 0, not True"),
        ({"blocks": 10**6}, "lower `blocks` or `marks`"),
    ],
)
def test_bad_options(options, message):
    x = np.ones((1, 32), np.float32)
    with pytest.raises(tw.LaunchError, match=message):
        doubled.compile(x).trace(x, **options)


def test_bad_calls():
    with pytest.raises(tw.LaunchError, match=r"takes 2 arguments \(a, b\), and was given 0"):
        product().trace()

    @tw.jit
    def factory():
        @T.prim_func
        def main(x: T.Tensor((1,), "float32")):
            with T.Kernel(1), T.region(3):
                x[0] = 1

        return main

    with pytest.raises(tw.LaunchError, match="call it, and trace the one it gives"):
        factory.trace()
    with pytest.raises(tw.CompileError, match="the name of a region is a string"):
        factory()


def test_perfetto_gets_slices_that_nest(timeline, tmp_path):
    timeline.save_perfetto(path := tmp_path / "trace.json")
    events = json.loads(path.read_text(encoding="utf-8"))["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert len(threads) == len(timeline.kernels[0].tracks) == 4
    depths = {}
    for tid in threads:
        ends = []
        for event in sorted(
            (e for e in events if e["tid"] == tid and "ts" in e), key=lambda e: e["ts"]
        ):
            ends = [end for end in ends if end > event["ts"]]
            assert all(event["ts"] + event["dur"] <= end for end in ends)
            depths[event["name"]] = len(ends)
            ends.append(event["ts"] + event["dur"])
    assert [depths[name] for name in ("epilogue", NAME, "copy registers to c")] == [0, 1, 1]


@pytest.mark.parametrize(("width", "in_notebook"), [(1280, False), (420, True)])
def test_the_page_in_a_browser(browser, timeline, tmp_path, width, in_notebook):
    path, trouble = tmp_path / "page.html", []
    timeline.save(path)
    if in_notebook:
        path.write_text(f"<meta charset=utf-8>{timeline._repr_html_()}", encoding="utf-8")
    tab = browser.new_page(viewport={"width": width, "height": 800})
    tab.on("pageerror", trouble.append)
    tab.on("request", lambda request: request.url == path.as_uri() or trouble.append(request))
    tab.goto(path.as_uri())
    page, (kernel,) = tab.frames[-1], timeline.kernels
    canvas, detail = page.locator("canvas"), page.locator(".detail")

    # The longest wait of the second block's consumer is drawn where it happened.
    page.get_by_label("Block").select_option("1")
    own = [track for track in kernel.tracks if track.block == 1]
    first, last = min(track.times[0] for track in own), max(track.end for track in own)
    waits = np.array([kernel.sites[site].kind == "wait" for site in own[0].sites])
    longest = int((own[0].durations * waits).argmax())
    middle = own[0].times[longest : longest + 2].mean()
    point = {"x": canvas.bounding_box()["width"] * (middle - first) / (last - first), "y": 90}
    colour = "(c, p) => [...c.getContext('2d').getImageData(p.x, p.y, 1, 1).data]"
    assert canvas.evaluate(colour, point) == [0xF0, 0xA0, 0x70, 0xFF]
    canvas.click(position=point)
    said = f"wait for a_tile and b_tile to be filled: {own[0].durations[longest]:.0f} steps"
    assert said in detail.inner_text()
    assert "T.copy(a[" in page.locator(".source .chosen").inner_text()

    whole = canvas.evaluate("c => c.toDataURL()")
    page.get_by_role("button", name="Zoom in").click()
    zoomed = canvas.evaluate("c => c.toDataURL()")
    canvas.press("ArrowRight")
    assert len({whole, zoomed, canvas.evaluate("c => c.toDataURL()")}) == 3
    page.get_by_role("button", name="Show all").click()
    assert canvas.evaluate("c => c.toDataURL()") == whole

    page.locator(".total", has_text="the tensor cores").click()
    assert "T.gemm(" in page.locator(".source .chosen").inner_text()
    assert page.locator(".total", has_text=f"region epilogue/{NAME}").count() == 1
    assert page.get_by_text("steps of the simulator").is_visible()
    assert page.title() == "main · Tilewright"
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert trouble == []


def test_every_kernel_of_a_function_is_traced():
    def layer(x):
        return tw.ops.softmax(tw.ops.rms_norm(x))

    x = np.linspace(-1, 1, 256, dtype="f4").reshape(4, 64)
    timeline = tw.trace(layer, x, blocks=1)
    np.testing.assert_array_equal(timeline.result, layer(x))
    names = ["tw_rms_norm_32x64_kernel", "tw_softmax_32x64_kernel"]
    assert [each.symbol for each in timeline.kernels] == names
    assert all(name in timeline.html() and name in str(timeline) for name in names)
    with pytest.raises(tw.LaunchError, match="abs ran no kernel"):
        tw.trace(abs, 1)
