"""Makes the CuTe DSL launch on the stand-in for CUDA's libraries.

The DSL's compiled host code calls a runtime library that has its own copy of CUDA's, and loads
images that hold machine code only. It gets our runtime library, and its images get their PTX.
"""

from __future__ import annotations

import functools
import importlib
import os
import re
import struct
import sys
import tempfile
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.standins import cuda
from tilewright.standins.cuda import images

# The DSL knows its runtime by this name.
_RUNTIME = Path(cuda.library_path()).with_name("libcute_dsl_runtime.so")
_ASSEMBLY = re.compile(rb"// begin inline asm.*?// end inline asm", re.DOTALL)
_FATBIN = struct.Struct("<IHHQ")
"""Its magic number, version, header bytes and the bytes of all entries."""
_FATBIN_MAGIC = 0xBA55ED50
_PTX_ENTRY = struct.Struct("<HHIQ4xIHHI8xQ16xI12x")
"""Its kind, version, header and text bytes, options, PTX version, target, flags and identifier."""


def install(compiler: Any) -> None:
    """`compiler` is imported before the DSL reads its settings."""
    others = os.environ.get("CUTE_DSL_LIBS", "").split(os.pathsep)
    kept = [path for path in others if path and Path(path).name != _RUNTIME.name]
    # Both are part of the key of the DSL's cache, so it gives us no image without PTX.
    os.environ["CUTE_DSL_LIBS"] = os.pathsep.join([str(_RUNTIME), *kept])
    os.environ.setdefault("CUTE_DSL_LINEINFO", "1")
    llvm = importlib.import_module("cutlass._mlir.dialects.llvm")
    if not hasattr(llvm, "ArrayType"):
        raise Error("this CuTe DSL is too old to be checked: install nvidia-cutlass-dsl>=4.9")
    _keep_ptx(compiler.Compiler)
    _locate_assembly(llvm)
    _raise_findings(importlib.import_module("cutlass.base_dsl.common"))


def _locate_assembly(llvm: Any) -> None:
    """Inline assembly that is given no location would get that of the outermost function."""
    ir, make = importlib.import_module("cutlass._mlir.ir"), llvm.inline_asm

    @functools.wraps(make)
    def located(*args: Any, loc: Any = None, **options: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("cutlass."):
            frame = frame.f_back
        here = ir.Location.file(frame.f_code.co_filename, frame.f_lineno, 0)
        return make(*args, loc=here if loc is None else loc, **options)

    llvm.inline_asm = located


def _raise_findings(common: Any) -> None:
    """The DSL would raise an error with nothing but CUDA's code, or call ours a bug of its own."""
    explain_code, explain = common.DSLCudaRuntimeError.__init__, common.DSLRuntimeError.__init__

    def from_code(own: Any, *args: Any, **options: Any) -> None:
        cuda.raise_pending()
        explain_code(own, *args, **options)

    def from_cause(own: Any, *args: Any, **options: Any) -> None:
        if isinstance(cause := options.get("cause"), Error):
            raise cause
        explain(own, *args, **options)

    common.DSLCudaRuntimeError.__init__, common.DSLRuntimeError.__init__ = from_code, from_cause


def _keep_ptx(compiler: Any) -> None:
    lower = compiler.compile

    @functools.wraps(lower)
    def keeping_ptx(own: Any, module: Any, pipeline: str, *args: Any, **options: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            pipeline, stem = dumping_ptx(pipeline, Path(folder, "kernels"))
            lowered = lower(own, module, pipeline, *args, **options)
            dumps = [each for each in stem.parent.iterdir() if _is_dump(each, stem)]
            if dumps:
                newest = max(dumps, key=lambda each: each.stat().st_mtime)
                _embed(lowered, one_place_for_assembly(newest.read_bytes()))
        return lowered

    compiler.compile = keeping_ptx


def dumping_ptx(pipeline: str, stem: Path) -> tuple[str, Path]:
    """A pipeline that writes its PTX, and how the file's name starts. The user's choice stays."""
    if chosen := re.search(r"""dump-ptx-path=(?:'([^']+)'|"([^"]+)"|([^\s}]+))""", pipeline):
        return pipeline, Path(chosen[chosen.lastindex or 0])
    return pipeline.replace("cute-to-nvvm{", f"cute-to-nvvm{{dump-ptx-path='{stem}' "), stem


def one_place_for_assembly(ptx: bytes) -> bytes:
    """The compiler counts the lines of inline assembly as if they were the next lines of Python."""
    return _ASSEMBLY.sub(lambda found: re.sub(rb"(?m)^[ \t]*\.loc\b.*", b"", found[0]), ptx)


def _is_dump(path: Path, stem: Path) -> bool:
    return bool(re.fullmatch(rf"{re.escape(stem.name)}(\.sm_\w+)?\.ptx", path.name))


def _embed(module: Any, ptx: bytes) -> None:
    ir = importlib.import_module("cutlass._mlir.ir")
    llvm = importlib.import_module("cutlass._mlir.dialects.llvm")
    for op in module.body.operations:
        if op.operation.name == "llvm.mlir.global" and "value" in op.attributes:
            value = op.attributes["value"]
            image = getattr(value, "value_bytes", b"")
            if image.startswith(_FATBIN_MAGIC.to_bytes(4, "little")):
                # A program may also load the cubin by itself.
                if (start := image.find(b"\x7fELF")) > 0:
                    images.register(image[start:], ptx.decode(errors="replace"))
                image = with_ptx(image, ptx)
                array = llvm.ArrayType.get(ir.IntegerType.get_signless(8), len(image))
                op.attributes["value"] = ir.StringAttr.get(image)
                op.attributes["global_type"] = ir.TypeAttr.get(array)


def with_ptx(fatbin: bytes, ptx: bytes) -> bytes:
    """The machine code stays, since a library may cache the image and later load it on a GPU."""
    magic, version, header_bytes, entry_bytes = _FATBIN.unpack_from(fatbin)
    text = ptx.rstrip(b"\0")
    text += bytes(8 - len(text) % 8)
    numbers = re.search(rb"\.version\s+(\d+)\.(\d+).*?\.target\s+sm_(\d+)([af]?)", text, re.DOTALL)
    assert numbers, "the DSL's PTX starts with its version and target"
    major, minor, target = map(int, numbers.groups()[:3])
    flags = 0x11 | {b"": 0, b"a": 1 << 20, b"f": 1 << 21}[numbers[4]]  # For 64-bit Linux.
    entry = _PTX_ENTRY.pack(1, 0x101, 80, len(text), 64, minor, major, target, flags, 72) + text
    header = _FATBIN.pack(magic, version, header_bytes, entry_bytes + len(entry))
    return header + fatbin[_FATBIN.size : header_bytes + entry_bytes] + entry
