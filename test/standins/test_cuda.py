"""`tilewright check` on programs that nvcc built, and on Python that calls CUDA."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tilewright.runtime import ptxas
from tilewright.standins.cuda import images
from tilewright.standins.cuda.errors import Failure

HERE = Path(__file__).parent
TOOLKIT = ptxas.executable().parent.parent
LIBRARIES = next(TOOLKIT.glob("lib*/libcudart_static.a")).parent


def nvcc(*words):
    subprocess.run([TOOLKIT / "bin/nvcc", f"-L{LIBRARIES}", *words], check=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Links the program with more options."""
    folder = tmp_path_factory.mktemp("cuda")
    options = ["-arch=compute_90", "-lineinfo", "-Xcompiler=-fPIC"]
    nvcc(*options, "-c", HERE / "program.cu", "-o", folder / "program.o")

    def link(name, *options):
        options = options or ["-l:libcudart_static.a"]
        libraries = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}", *options, "-ldl", "-lrt"]
        command = ["c++", "-pthread", folder / "program.o", *libraries, "-o", folder / name]
        subprocess.run(command, check=True)
        return folder / name

    return link


@pytest.fixture
def check(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_TARGET", raising=False)

    def run(*words):
        command = ["tilewright", "check", "--json", "--sm-count", "4", *words]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        return done.returncode, json.loads(done.stdout), done.stderr

    return run


def test_a_program_with_a_static_runtime_gets_right_results(built, check):
    status, report, output = check(built("static"), "right")
    assert (status, report["findings"]) == (0, []), output
    assert "host, hello 3\n" in output


def test_each_mistake_of_a_program_with_a_shared_runtime_is_reported(built, check):
    status, report, output = check(built("shared", "-l:libcudart.so.13"), "faults")
    assert status == 1 and "expected" not in output
    errors = [
        f"{f['rule']}: {f['message']}" for f in report["findings"] if f["severity"] == "error"
    ]
    for pattern in [
        "wild-address: a write of 4 bytes",
        "dependen.*: .* of cudaMalloc #1",
        "out-of-bounds: .* at byte 128 of cudaMalloc #2, which has 128 bytes",
        "uninitialized-use: .*byte 124 of cudaMalloc #5, which was never written",
        "invalid-call: cudaLaunchKernel: count asks for 65,536 bytes of dynamic shared memory",
        "invalid-call: cudaLaunchKernel: count cannot be launched",
        "invalid-call: cudaFree: no device allocation starts at",
        "invalid-call: cudaMemcpy: 256 bytes from byte 0 on overrun cudaMalloc #4",
        "invalid-call: cudaMemcpy: the target .* is not device memory",
        "unsupported-call: cudaIpcGetMemHandle: this function is not simulated",
    ]:
        assert [errors.remove(each) for each in errors if re.match(pattern, each)], (
            pattern,
            errors,
        )
    assert errors == []


def test_a_stripped_program_is_told_how_to_build(built, check):
    status, report, _ = check(built("stripped", "-s", "-l:libcudart_static.a"), "faults")
    [finding] = report["findings"]
    assert status == 1 and "-cudart shared" in finding["help"]


def test_python_reaches_the_same_gpu_through_each_interface(built, check):
    library = built("library.so", "-shared", "-l:libcudart_static.a")
    status, report, output = check(HERE / "cuda_script.py", library)
    assert (status, report["findings"]) == (0, []), output
    assert [launch["entry"] for launch in report["launches"]] == ["fill", "twice"]


def fatbin(folder, *options):
    (folder / "k.cu").write_text('extern "C" __global__ void k() {}')
    nvcc("-fatbin", *options, folder / "k.cu", "-o", folder / "k.fatbin")
    return images.entries((folder / "k.fatbin").read_bytes())


@pytest.mark.parametrize(
    "options",
    [
        "-arch=compute_90a --compress-mode=none",
        "-arch=compute_90a --compress-mode=speed -Xfatbin=-compress-all",
        "-arch=compute_90a --compress-mode=size -Xfatbin=-compress-all",
        "-gencode=arch=compute_90a,code=sm_90a -lineinfo -Xfatbin=-compress-all",
    ],
)
def test_ptx_is_found_in_a_fat_binary(tmp_path, options):
    chosen = images.choose(fatbin(tmp_path, *options.split()), (9, 0))
    assert (chosen.architecture, chosen.suffix) == (90, "a") and ".entry k" in chosen.text


def test_code_that_cannot_be_checked_is_refused(tmp_path):
    unit = fatbin(tmp_path, "-gencode=arch=compute_90a,code=sm_90a")
    # The card would run the cubin, which the plain PTX does not describe.
    unit += images.entries(b".target sm_90")
    with pytest.raises(Failure, match="machine code with no PTX") as caught:
        images.choose(unit, (9, 0))
    assert "code=compute_90a" in caught.value.help
    with pytest.raises(Failure, match="is for sm_90a, compute_90, not sm_80"):
        images.choose(unit, (8, 0))
    with pytest.raises(Failure, match="no PTX, cubin or fat binary"):
        images.entries(b"text")
    with pytest.raises(Failure, match="cut short"):
        images.entries((tmp_path / "k.fatbin").read_bytes()[:40])


def test_the_card_follows_an_executable_and_a_forked_child_gets_its_own(tmp_path, check):
    (tmp_path / "k.cu").write_text("""
        #include <sys/wait.h>
        #include <unistd.h>
        __global__ void k() {}
        int main() { cudaFree(0); fork(); k<<<1, 1>>>(); while (wait(0) > 0); }
    """)
    nvcc("-arch=compute_100a", tmp_path / "k.cu", "-o", tmp_path / "k")
    status, report, output = check(tmp_path / "k")
    assert (status, len(report["launches"])) == (0, 2), output
