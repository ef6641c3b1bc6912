"""`export`, its command, and the libraries that they write."""

import functools
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
import tilewright.language as T
from tilewright.cli.main import main
from tilewright.runtime import driver, ptxas
from tilewright.serving import library

tvm_ffi = pytest.importorskip("tvm_ffi")

HERE = Path(__file__).parent
ROWS = T.Tensor((T.dynamic("M"), 64), "float16")
WITHOUT_TILEWRIGHT = """
import sys
sys.modules.update(dict.fromkeys("tilewright tilewright_ir tilewright_passes mlir cuda".split()))
import tvm_ffi
print(tvm_ffi.load_module(sys.argv[1]).describe())
mapped = open("/proc/self/maps").read()
assert not any(name in mapped for name in ("_launcher", "MLIR", "LLVM"))
"""


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def softmax(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "café softmax.so"
    words = ["export", "ops.softmax", "-o", str(path), "float16[ M, 64]", "--range", "M=1:300"]
    assert main([*words, "--target", "sm_90a"]) == 0
    return path


@pytest.mark.parametrize("part", ["kernels", "operators", "stored"])
@pytest.mark.slow("operators")
def test_results_and_refusals(tmp_path, part):
    if part == "stored" and platform.machine() != "x86_64":
        pytest.skip("the stored files are for x86-64")
    status, output = run(sys.executable, HERE / "exported_on_a_stand_in.py", tmp_path, part)
    assert status == 0, output


def test_it_loads_without_tilewright(softmax):
    summary = "softmax(x: float16[M, 64]) for M from 1 to 300, on sm_90a\n"
    assert run(sys.executable, "-c", WITHOUT_TILEWRIGHT, softmax) == (0, summary)


def test_a_file_that_is_cut_damaged_or_newer_is_refused(softmax, tmp_path):
    data = softmax.read_bytes()
    start = data.rindex(library.MAGIC) + len(library.MAGIC)
    newer = data[:start] + struct.pack("<q", library.VERSION + 1) + data[start + 8 :]
    cases = [
        (data[:-1], "is truncated: its last 1 bytes are missing"),
        (data[: start + 30], "is truncated"),
        (data[: start - 3], "has no kernels: it is truncated"),
        *[(data[:size], "cannot read file data") for size in range(4096, start - 100, 30_000)],
        (data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], "is damaged"),
        (newer, "has version 2 of Tilewright's format, which is newer than 1"),
    ]
    for number, (contents, message) in enumerate(cases):
        (path := tmp_path / f"{number}.so").write_bytes(contents)
        with pytest.raises(RuntimeError, match=message):
            tvm_ffi.load_module(path)()


def test_the_cpp_example(tmp_path):
    """With no GPU, it gets as far as starting the driver."""
    path, program = tmp_path / "matmul.so", tmp_path / "example"
    sizes = "M=1,77,1000" if driver.devices() else "M=1"
    operands = "bfloat16[M,512]", "bfloat16[512,256]"
    assert main(["export", "ops.matmul", "-o", str(path), *operands, "--range", sizes]) == 0
    package = Path(tvm_ffi.__file__).parent
    flags = [f"-I{package}/include", f"-I{ptxas.executable().parents[1]}/include"]
    flags += [f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-ltvm_ffi"]
    if driver.devices():
        flags.append("-l:libcuda.so.1")
    else:
        (tmp_path / "driver.cpp").write_text('extern "C" int cuInit(unsigned) { return 100; }')
        flags += [tmp_path / "driver.cpp", "-Wl,--unresolved-symbols=ignore-all", "-no-pie"]
    source = HERE.parents[1] / "examples" / "exported_matmul.cpp"
    assert run("c++", "-std=c++17", source, *flags, "-o", program) == (0, "")
    status, output = run(program, path)
    assert output.startswith("matmul(a: bfloat16[M, 512], b: bfloat16[512, 256]) for M from 1 to")
    ending = "1000 rows is right.\n" if driver.devices() else "failed with status 100\n"
    assert output.endswith(ending) and bool(status) != bool(driver.devices())


@pytest.mark.gpu
def test_pytorch_gets_new_tensors_on_its_stream_and_in_its_graphs(tmp_path):
    torch = pytest.importorskip("torch")
    weight = torch.randn(256, 8192, device="cuda", dtype=torch.float16)
    rows = T.Tensor((T.dynamic("M"), 8192), "float16")

    def layer(x, weight):
        return tw.ops.quantize_fp8(tw.ops.matmul(x, weight, transpose_b=True))

    tw.export(tmp_path / "layer.so", layer, rows, weight, ranges={"M": [24]})
    exported, x = tvm_ffi.load_module(tmp_path / "layer.so"), weight[:24].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = exported(x, weight)
    x *= 2
    graph.replay()
    for ours, again, expected in zip(exported(x, weight), replayed, layer(x, weight), strict=True):
        for each in map(torch.from_dlpack, (ours, again)):
            assert torch.equal(each.float(), expected.float())


def test_a_script_s_function_is_exported_by_name(tmp_path, capsys):
    (script := tmp_path / "kernels.py").write_bytes(
        b"import tilewright as tw, tilewright.language as T\r\n"
        b"@tw.jit\r\ndef fill(x, value: T.float32, tile):\r\n"
        b"\tx: T.Tensor((T.dynamic('n'),), 'float32')\r\n"
        b"\twith T.Kernel(1, threads=tile):\r\n\t\tx[0] = value\r\n"
        b"assert __name__ != '__main__'\r\n"
    )
    words = [f"{script}:fill", "float32[2*n]", "1", "tile=32", "-o", str(tmp_path / "fill.so")]
    assert main(["export", *words, "--target", "sm_100a"]) == 0
    assert capsys.readouterr().out == "fill(x: float32[n * 2], value: float), on sm_100a\n"


@pytest.mark.parametrize(
    "words, message",
    [
        (["ops.nothing"], "there is no operator `ops.nothing`"),
        (["missing.py:f"], "there is no file missing.py"),
        (["ops.softmax"], "it takes no array"),
        (["ops.softmax", "float16[4]", "dim=1"], "unexpected keyword argument 'dim'"),
        (["ops.softmax", "float16[M/2]"], "has the size 'M/2'"),
        (["ops.softmax", "float17[4]"], "`float17` is not an element type"),
        (["ops.softmax", "int32[4]"], "softmax cannot take `x`: its elements are int32"),
        (["ops.softmax", "float16[M]", "--range", "M=1-8"], "must be like M=1:8192"),
        (["ops.softmax", "float16[M]", "--range", "M=8:1"], "is not empty"),
        (["ops.softmax", "float16[4]", "--target", "sm_70"], "the target is 'sm_70'"),
        (["ops.softmax", "float16[4]", "-o", "softmax.bin"], "only if it is named *.so"),
        (["ops.softmax", "float16[4]", "-o", "nowhere/softmax.so"], "there is no folder nowhere"),
    ],
)
def test_a_wrong_command_leaves_the_old_file(tmp_path, capsys, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    Path("old.so").write_text("old")
    assert main(["export", "-o", "old.so", *words]) == 1
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.so", "old")]


@pytest.mark.parametrize(
    "function, message",
    [
        (functools.partial(tw.ops.rms_norm, weight=np.ones(64, "f2")), "not one of its arguments"),
        (lambda x: tw.ops.softmax(x).swapaxes(0, 1), "it returns a view of an output"),
        (lambda x: tw.ops.softmax(x.swapaxes(0, 1).swapaxes(0, 1).copy()), "it copies an array"),
        (lambda x: x, "it launches no kernel"),
    ],
)
def test_what_only_python_can_do_is_refused(tmp_path, function, message):
    with pytest.raises(tw.LaunchError, match=f"cannot be exported: .*{message}"):
        tw.export(tmp_path / "f.so", function, ROWS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["many sizes", "coarse grid", "shorter output", "strided"])
def test_a_kernel_s_first_route_has_its_usual_variant(tmp_path, monkeypatch, kind):
    a, b, c, d, step = T.dynamic("a, b, c, d, step")
    shape = (a, b, c, d) if kind == "many sizes" else (a, 64)
    spec = T.StridedTensor(shape, (step, 1)) if kind == "strided" else T.Tensor(shape)

    @T.prim_func
    def first(x: spec, count: T.int32, out: T.Tensor((a - 1000 if "short" in kind else a,))):
        with T.Kernel(count // 1024 if kind == "coarse grid" else count, threads=32) as block:
            out[block] = x[(0,) * len(shape)]

    kernel, written = tw.compile(first, out_idx=-1), []
    monkeypatch.setattr(library, "write", lambda *args: written.extend(*args[-1].values()))
    kernel.export(tmp_path / "first.so")
    usual, general = (recording.steps[0] for recording in written)
    assert usual.variant.job.assumptions == kernel.variants[0].job.assumptions
    assert all(usual.launch.logical_grid) and general.variant.job.assumptions[0][1].may_alias
