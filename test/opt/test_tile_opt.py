import io
import subprocess
import sys

import pytest

from tilewright_passes.opt.main import main
from tilewright_passes.pipelines import PASSES

SOURCE = """\
// Zählt.
tile.kernel @k(%x: !tile.global<i32>) threads(32) grid(1) {
  %one = arith.constant 1 : i32
  %v = tile.alloc "v" : !tile.local<1xi32>
  %zero = arith.constant 0 : i32
  tile.store %one, %v[%zero] : !tile.local<1xi32>
  %a = tile.load %v[%zero] : !tile.local<1xi32>
  %two = arith.addi %a, %one : i32
  tile.store %two, %x[] : !tile.global<i32>
}
"""
UNSCHEDULED = """\
tile.kernel @k(%x: !tile.global<64x64xf16> {tile.aligned}) threads(128) grid(1) {
  %s = tile.alloc "s" : !tile.shared<64x64xf16>
  tile.copy %x to %s : !tile.global<64x64xf16>, !tile.shared<64x64xf16>
  %c = tile.gemm %s, %s : !tile.shared<64x64xf16>, !tile.shared<64x64xf16> -> tensor<64x64xf32>
  %h = tile.read %s : !tile.shared<64x64xf16> -> tensor<64x64xf16>
  tile.write %h to %x : tensor<64x64xf16>, !tile.global<64x64xf16>
}
"""
BROKEN = "tile.kernel @k() threads(0) grid(1) {}\n"


@pytest.fixture
def opt(monkeypatch, capsys):
    def run(*argv, text=SOURCE):
        data = text if isinstance(text, bytes) else text.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = main(argv)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "argv",
    [
        ["--tile-promote", "--canonicalize"],
        ["-tile-promote", "-canonicalize"],
        ["--tile-promote=fragments=false", "--canonicalize=max-iterations=5"],
        ["--pass-pipeline=builtin.module(tile-promote{fragments=0},canonicalize)"],
        ["--pass-pipeline", "builtin.module(tile.kernel(tile-promote, canonicalize))"],
        ["--stage=values"],
        ["--through", "values"],
    ],
)
def test_ways_to_name_passes(opt, argv):
    status, out, _ = opt(*argv)
    assert status == 0
    assert "arith.constant 2 : i32" in out
    assert "arith.addi" not in out


def test_passes_run_in_the_order_given(opt):
    assert "arith.addi" in opt("--canonicalize", "--tile-promote")[1]


def test_upstream_pass_is_nested_under_the_op_that_it_needs(opt):
    text = "gpu.module @m { gpu.func @f() kernel { gpu.return } }"
    assert "llvm.func @f" in opt("--convert-gpu-to-nvvm", text=text)[1]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--tile-promot"], "did you mean tile-promote?"),
        (["--tile-promote=speed=3"], "has no option 'speed'"),
        (["--tile-unroll=max-ops=many"], "cannot read the options"),
        (["--canonicalize=speed=3"], "speed"),
        (["--pass-pipeline=cse"], "a pipeline has the form"),
        (["--pass-pipeline=builtin.module(cse{)"], "do not match"),
        (["--stage=last"], "takes one of values, scheduled, threads"),
        (["--target=sm_70"], "invalid choice"),
    ],
)
def test_wrong_command_lines(opt, argv, message):
    status, out, err = opt(*argv)
    assert (status, out) == (2, "")
    assert message in err


def test_help_lists_every_pass(opt):
    status, out, _ = opt("--help")
    assert status == 0
    assert all(f"  --{name}" in out for name in PASSES)


def test_dumps_and_times_go_to_standard_error(opt):
    _, out, err = opt("--tile-promote", "--cse", "--mlir-print-ir-after-all", "--mlir-timing")
    assert err.index("IR Dump After tile-promote") < err.index("IR Dump After cse")
    assert " ms  cse" in err
    assert out == opt("--tile-promote", "--cse")[1]


def test_emit_ptx(opt):
    status, out, _ = opt("--emit-ptx", "--target=sm_80")
    assert status == 0
    assert ".target sm_80" in out
    assert ".entry k(" in out
    assert "lowered to threads" in opt("--emit-ptx", "--cse")[2]


def test_files_as_editors_save_them(opt):
    saved = b"\xef\xbb\xbf" + SOURCE.replace("  ", "\t").replace("\n", "\r\n").encode()
    assert opt(text=saved) == opt()


@pytest.mark.parametrize("data", [b"\xff\xfe", b"\0\1\2", b"tile.kernel @"])
def test_what_is_not_ir_is_an_error(opt, data):
    status, out, err = opt(text=data)
    assert (status, out) == (1, "")
    assert "error" in err


def test_deep_nesting_is_refused(opt):
    status, _, err = opt(text="module {" * 50_000 + "}" * 50_000)
    assert status == 1
    assert "nested more than" in err


def test_output_file_is_written_only_on_success(opt, tmp_path):
    output = tmp_path / "out.mlir"
    assert opt("-o", str(output))[:2] == (0, "")
    assert opt("-o", str(output), text=BROKEN)[0] == 1
    assert output.read_text() == opt()[1]


def test_missing_input(opt, tmp_path):
    status, _, err = opt(str(tmp_path / "absent.mlir"))
    assert status == 1
    assert "absent.mlir" in err


def test_errors_in_later_pieces_keep_the_lines_of_the_file(opt, tmp_path):
    path = tmp_path / "two.mlir"
    path.write_text(f"{SOURCE}// -----\n{BROKEN}")
    status, out, err = opt(str(path), "--split-input-file")
    assert status == 1
    assert "tile.kernel @k" in out
    assert err == f"{path}:12:1: error: 'tile.kernel' op needs 1 to 1024 threads\n{BROKEN}^\n"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("// expected-error @+1 {{1024 threads}}\n" + BROKEN, None),
        ("// expected-error-re @below {{to {{[0-9]+}} threads}}\n" + BROKEN, None),
        (BROKEN + "// expected-error @above {{1024 threads}}\n", None),
        ("// expected-error @+2 {{1024 threads}}\n" + BROKEN, "unexpected error"),
        ("// expected-error @+1 {{grid}}\n" + SOURCE, 'expected error "grid" was not produced'),
        ("// expected-error-re @+1 {{ {{(}} }}\n" + BROKEN, "regular expression"),
    ],
)
def test_verify_diagnostics(opt, text, complaint):
    status, _, err = opt("--verify-diagnostics", text=text)
    assert status == (complaint is not None)
    assert complaint in err if complaint else err == ""


def test_installed_command():
    command = ["tile-opt", "--cse"]
    done = subprocess.run(command, input=SOURCE, capture_output=True, text=True, check=True)
    assert "tile.kernel @k" in done.stdout


@pytest.mark.parametrize(
    "text",
    [
        "tile.kernel @k() threads(32) grid(1) { nvvm.cluster.arrive }",
        f"#map = affine_map<(d0) -> ({'-' * 200_000}d0)>",
    ],
    ids=["instruction that the target lacks", "deep expression"],
)
def test_input_that_stops_llvm_or_mlir_is_an_error(text):
    command = ["tile-opt", "--emit-ptx", "--target=sm_80"]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot handle this input" in done.stderr


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_run_out_of_turn_works_or_gives_an_error(opt, name):
    assert opt(text=UNSCHEDULED)[0] == 0
    status, out, err = opt(f"--{name}", text=UNSCHEDULED)
    assert (status, bool(out), "error: " in err) in [(0, True, False), (1, False, True)]


def test_a_pass_that_fails_by_itself_is_named(opt, monkeypatch):
    monkeypatch.setattr(PASSES["tile-promote"], "run", lambda self, module: [][0])
    status, _, err = opt("--tile-promote")
    assert status == 1
    assert "error: tile-promote cannot handle this IR" in err
    assert "IndexError" in err
