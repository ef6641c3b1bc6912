"""The stand-in for the CuTe DSL. Only the first test needs the DSL."""

import ctypes
import importlib.util
import json
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.standins import cuda, cute
from tilewright.standins.cuda import images

PTX = ".version 8.8\n.target sm_90a\n.address_size 64\n.entry k() { ret; }\n"


@pytest.mark.skipif(not importlib.util.find_spec("cutlass"), reason="needs nvidia-cutlass-dsl")
def test_an_unmodified_suite_passes_and_its_races_are_reported(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("CUTE_DSL_CACHE_DIR", str(tmp_path))
    words = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-q", "--tb=short"]
    check = ["tilewright", "check", "--json", "--target", "sm_90a", "--sm-count", "6"]
    command = [*check, sys.executable, *words, Path(__file__).with_name("cute_suite.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["command_status"]) == (1, 0), done.stderr
    assert {finding["rule"] for finding in report["findings"]} == {"data-race", "invalid-call"}


def test_an_image_keeps_its_machine_code_and_gains_the_ptx():
    cubin = struct.pack("<HHIQ12xI8xQ16x", 2, 0x101, 64, 8, 90, 0x100011) + b"\x7fELF...."
    fatbin = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(cubin)) + cubin
    image = cute.with_ptx(fatbin + b"\0", PTX.encode() + b"\0")
    assert [str(entry) for entry in images.entries(image)] == ["sm_90a", "compute_90a"]
    assert images.choose(images.entries(image), (9, 0)).text == PTX
    assert cubin in image and len(image) % 8 == 0


@pytest.mark.parametrize("option", ["", "dump-ptx-path='/a b/k' ", "dump-ptx-path=/a/k "])
def test_the_ptx_is_dumped_where_the_user_asked_or_else_for_us(option):
    given = f"builtin.module(first, cute-to-nvvm{{{option}opt-level=3}})"
    pipeline, stem = cute.dumping_ptx(given, Path("/ours/k"))
    assert str(stem) == (option.partition("=")[2].strip("' ") or "/ours/k")
    assert pipeline.count("dump-ptx-path") == 1 and str(stem) in pipeline


def test_inline_assembly_has_the_place_of_its_call_and_keeps_its_lines():
    ptx = b".loc 1 7 0\n// begin inline asm\na;\n\t.loc 1 8 0\nb;\n// end inline asm\n.loc 1 9 0\n"
    assert cute.one_place_for_assembly(ptx) == ptx.replace(b"\t.loc 1 8 0", b"")


def test_the_runtime_loads_a_library_once_and_names_a_failure():
    runtime = ctypes.CDLL(str(Path(cuda.library_path()).with_name("libcute_dsl_runtime.so")))
    codes, errors, library = [218, 0], [], ctypes.c_void_p()

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
    def load(out):
        out[0] = 7
        return codes.pop(0)

    note = ctypes.CFUNCTYPE(None, *[ctypes.c_char_p] * 2)(lambda kind, text: errors.append(text))
    once = runtime.cuda_dialect_init_library_once
    assert [once(ctypes.byref(library), load, None, note) for _ in range(3)] == [-1, 0, 0]
    assert (library.value, errors) == (7, [b"CUDA Error Code: 218"])
