"""`tw.compile`, `tw.jit` and `tw.check`, and what a kernel shows of itself."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
import tilewright.language as T
from tilewright.runtime import ptxas
from tilewright_passes.opt.main import main as tile_opt

Key = tw.PassConfigKey


@T.prim_func
def bounds(x: T.Tensor((4,), "int32"), low: T.Tensor((4,), "int32"), high: T.Tensor((4,), "int32")):
    with T.Kernel(1, threads=32):
        for i in T.Parallel(4):
            low[i] = x[i] - 1
            high[i] = x[i] + 1


@T.prim_func
def racy(out: T.Tensor((4,), "int32")):
    with T.Kernel(2, threads=1) as block:
        out[0] = block


def test_outputs_come_in_the_order_of_out_idx(launch):
    x = np.arange(4, dtype=np.int32)
    assert_array_equal(launch(bounds, x, out_idx=[-1, 1]), [x + 1, x - 1])
    assert launch(bounds, x, x * 0, x * 0) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"out_idx": 4}, "out_idx has 4, and axpy has 4 parameters"),
        ({"out_idx": 1.0}, "out_idx has 1.0"),
        ({"out_idx": [3, -1]}, "out_idx names `out` of axpy twice"),
        ({"out_idx": 0}, "out_idx names `a` of axpy, which is a scalar"),
        ({"target": "hip"}, "the target is 'hip', and must be auto, sm_80, sm_90a, sm_100a"),
        ({"target": {"kind": "cuda", "arch": "sm_75"}}, "the target is 'sm_75'"),
        ({"pass_configs": {"tl.enable_dump_ir": True}}, "`tile-opt` show the passes at work"),
        ({"pass_configs": {"tl.disable_wgma": True}}, "did you mean 'tl.disable_wgmma'?"),
        ({"pass_configs": {Key.TL_DISABLE_WGMMA: "no"}}, "takes True or False, not 'no'"),
        ({"pass_configs": {Key.TL_PTXAS_REGISTER_USAGE_LEVEL: 11}}, "is 0 to 10, not 11"),
        ({"pass_configs": [Key.TL_DISABLE_WGMMA]}, "must be a dictionary"),
        ({"outputs": 1}, "there is no setting `outputs`"),
    ],
)
def test_wrong_settings(axpy, settings, message):
    with pytest.raises(tw.CompileError) as error:
        tw.compile(axpy, **settings)
    assert message in str(error.value)


def test_only_a_prim_func_compiles():
    with pytest.raises(tw.CompileError, match=r"cannot compile print: it is not a `T\.prim_func`"):
        tw.compile(print)


@pytest.mark.parametrize(
    ("name", "value"),
    [("TILEWRIGHT_TARGET", "sm_70"), ("TILEWRIGHT_BACKEND", "cpu"), ("TILEWRIGHT_SIM_SMS", "0")],
)
def test_wrong_environment(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tw.Error, match=f"{name} is '{value}', and must be"):
        tw.compile(bounds)


@pytest.mark.parametrize(
    ("spelling", "target"),
    [
        ({"kind": "cuda", "arch": "sm_90"}, "sm_90a"),
        ("cuda -arch=sm_100a", "sm_100a"),
        ("sm_89", "sm_80"),
    ],
)
def test_tilelangs_spellings_of_a_target(spelling, target):
    assert tw.compile(bounds, target=spelling, target_host="c").target == target


def test_what_a_kernel_does_not_have():
    kernel = tw.compile(racy)
    with pytest.raises(tw.Error, match="lacks TileLang's `get_host_source`"):
        kernel.get_host_source()
    with pytest.raises(tw.LaunchError, match="check has no option `block`"):
        kernel.check(np.zeros(4, np.int32), block=0)


def test_a_named_target_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sm_80")
    assert ".target sm_80" in tw.compile(bounds).get_kernel_source()
    assert tw.compile(bounds, target="sm_90a").target == "sm_90a"


@pytest.mark.parametrize(
    ("key", "instruction"),
    [
        (Key.TL_DISABLE_TMA_LOWER, "cp.async.bulk"),
        ("tl.disable_wgmma", "wgmma"),
        (Key.TL_DISABLE_WARP_SPECIALIZED, 'tile.role = "producer"'),
    ],
)
def test_automation_can_be_turned_off(launch, matmul, ints, key, instruction):
    def code(kernel):
        return (
            kernel.get_kernel_source()
            + kernel.mlir("scheduled").partition("\nmodule")[2].partition("\n")[2]
        )

    assert instruction in code(tw.compile(matmul, target="sm_90a"))
    kernel, a = tw.compile(matmul, -1, "sm_90a", {key: True}), ints(32, 32, dtype="f2")
    assert instruction not in code(kernel)
    assert_array_equal(launch(kernel, a, a), a.astype("f4") @ a)


@pytest.mark.parametrize(
    ("configs", "is_fast"),
    [({}, False), ({Key.TL_ENABLE_FAST_MATH: 1}, True), ({Key.TL_DISABLE_FAST_MATH: False}, True)],
)
def test_fast_math_is_opt_in(configs, is_fast):
    assert ("tile.fast_math" in tw.compile(bounds, pass_configs=configs).mlir("source")) == is_fast


def test_keys_that_only_steer_tilelang_change_nothing():
    configs = {Key.TL_DISABLE_DATA_RACE_CHECK: True, Key.TL_CONFIG_INDEX_BITWIDTH: 64}
    configs |= {Key.TL_FORCE_LET_INLINE: True, Key.TL_DEVICE_COMPILE_FLAGS: ["-O3"]}
    kernel = tw.compile(bounds, pass_configs=configs, execution_backend="cython")
    assert kernel.get_kernel_source(kernel_only=True) == tw.compile(bounds).get_kernel_source()


def test_the_ir_of_any_stage_gives_the_same_ptx_through_tile_opt(matmul, tmp_path):
    kernel, source, ptx = tw.compile(matmul), tmp_path / "in.mlir", tmp_path / "out.ptx"
    stages = ["source", "values", "scheduled", "threads"]
    for index, stage in enumerate(stages):
        source.write_text(kernel.mlir(stage))
        rest = [f"--stage={name}" for name in stages[index + 1 :]]
        assert tile_opt([str(source), *rest, "--emit-ptx", "-o", str(ptx)]) == 0
        instructions = [
            [line for line in text.splitlines() if line.endswith(";")]
            for text in (ptx.read_text(), kernel.get_kernel_source())
        ]
        assert instructions[0] == instructions[1], stage
    kernel.export_ptx(ptx)
    assert ptx.read_text() == kernel.get_kernel_source()
    with pytest.raises(tw.CompileError, match=f"the stages are {', '.join(stages)}"):
        kernel.mlir("last")


def test_the_ir_of_a_named_barrier_parses_with_locations(tmp_path):
    @T.prim_func
    def meet():
        with T.Kernel(1, threads=64):
            T.sync_threads(1, 64)

    (source := tmp_path / "in.mlir").write_text(tw.compile(meet).mlir("threads", locations=True))
    assert "nvvm.barrier id" in source.read_text()
    assert tile_opt([str(source), "-o", str(tmp_path / "out.mlir")]) == 0


def test_resources_and_layouts(matmul):
    kernel = tw.compile(matmul, target="sm_90a")
    assert (kernel.layouts["acc"].registers, kernel.layouts["acc"].replication) == (16, 1)
    used = kernel.resources
    assert used.registers > 16
    assert used.shared_bytes >= 2 * 2 * (64 * 32 + 32 * 32)
    assert (used.spill_bytes, used.local_bytes, used.notes) == (0, 0, ())


def test_the_binary_has_the_python_lines_that_profilers_show(axpy):
    variant = tw.compile(axpy).variants[0]
    assert b".debug_line" in variant.assembly.cubin
    assert b"conftest.py" in variant.assembly.cubin


def test_what_ptxas_says_is_passed_on():
    head = ".version 8.0\n.target sm_90a\n.address_size 64\n"
    ptx = head + ".entry a() { setmaxnreg.dec.sync.aligned.u32 40; ret; }\n.entry b() { ret; }"
    assembly = ptxas.assemble(ptx, "sm_90a")
    assert "setmaxnreg" in assembly.resources("a", 0).notes[0]
    with pytest.raises(tw.CompileError, match=r"ptxas refused(.|\n)*frobnicate %r1;"):
        ptxas.assemble(head + ".entry a() {\nfrobnicate %r1;\n}", "sm_90a")


@pytest.mark.parametrize("count", [1, 3])
def test_ptxas_gets_a_thread_for_each_kernel_and_reports_on_each(count):
    head = ".version 8.0\n.target sm_90a\n.address_size 64\n"
    body = "{{ .shared .b32 s[{0}]; st.volatile.shared.b32 [s], 1; ret; }}\n"
    ptx = head + "".join(f".entry k{n}() {body.format(4 << n)}" for n in range(count))
    assembly = ptxas.assemble(ptx, "sm_90a")
    assert (f"-split-compile {count}".encode() in assembly.cubin) == (count > 1)
    for n in range(count):
        assert assembly.resources(f"k{n}", 0).shared_bytes == 16 << n


def test_jit_compiles_once_for_each_set_of_constants(launch, ints):
    @tw.jit
    def scale(x, by):
        size = T.const("size")
        x: T.Tensor((size,), "float32")
        out = T.empty((size,), "float32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(size):
                out[i] = x[i] * by
        return out

    x = ints(8)
    assert_array_equal(scale(x, 2), 2 * x)
    assert_array_equal(launch(scale, x[:4], by=3), 3 * x[:4])
    assert scale.compile(x, 2) is scale.compile(x + 1, by=2)
    assert scale.compile(x, 2) is not scale.compile(x, 3)
    assert_array_equal(scale.compile(size=8, by=2)(x), 2 * x)
    assert tw.check(scale, x, by=2).ok


def test_check_reports_in_the_authors_names_and_changes_nothing():
    out = np.full(4, 7, np.int32)
    report = tw.check(racy, out)
    assert [finding.kind for finding in report.findings] == ["race"]
    assert "out[0]" in report.findings[0].message
    assert "out[0] = block" in str(report)
    assert out.tolist() == [7] * 4
    assert tw.check(racy, out, blocks=[1]).ok


def test_a_simulated_call_raises_its_findings_and_shows_unwritten_outputs(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    with pytest.raises(tw.LaunchError, match="racy failed in the simulator:\nerror: race"):
        tw.compile(racy, out_idx=0)()

    @T.prim_func
    def lazy(out: T.Tensor((2,), "float32")):
        with T.Kernel(1, threads=1):
            out[0] = 1

    assert_array_equal(tw.compile(lazy, out_idx=0)(), [1, np.nan])


def test_names_load_lazily_and_all_exist():
    code = (
        "import sys, tilewright as tw; tw.sim; assert 'mlir' not in sys.modules\n"
        "[getattr(tw, name) for name in tw.__all__]; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_name_that_only_tilelang_has():
    with pytest.raises(ImportError, match=r"lacks TileLang's `tvm\.te`: it is built on MLIR"):
        from tilewright.tvm import te  # noqa: F401
    with pytest.raises(ImportError, match=r"lacks TileLang's `carver\.template\.ConvTemplate`"):
        from tilewright.carver.template import ConvTemplate  # noqa: F401
    assert not hasattr(tw, "nonsense")


@pytest.mark.parametrize(
    "name, advice",
    [("TL_ENABLE_DUMP_IR", "`kernel.mlir(stage)`"), ("TL_DISABLE_WGMA", "'TL_DISABLE_WGMMA'?")],
)
def test_a_missing_key_says_what_to_use(name, advice):
    with pytest.raises(AttributeError, match=f"Tilewright has no `PassConfigKey.{name}`") as caught:
        getattr(Key, name)
    assert advice in str(caught.value)
