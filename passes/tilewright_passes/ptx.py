"""From per-thread IR to PTX, through upstream's passes and LLVM."""

from __future__ import annotations

import re

from mlir import ir
from mlir.dialects import gpu
from mlir.passmanager import PassManager

from tilewright_ir.attributes import PTX_DEFINITIONS

from .lower.wgmma_chains import join_chains

_TO_LLVM = (
    "convert-nvgpu-to-nvvm",
    "convert-scf-to-cf",
    "convert-nvvm-to-llvm",
    "convert-to-llvm",
    "reconcile-unrealized-casts",
)
_PIPELINE = (
    f"builtin.module(gpu.module({','.join(_TO_LLVM)}),"
    "ensure-debug-info-scope-on-llvm-func{emission-kind=DebugDirectivesOnly},"
    "gpu-module-to-binary{format=isa})"
)
_HEADER_END = re.compile(r"^\.address_size .*\n", re.MULTILINE)
_FILE_NAME = re.compile(r'^\s*\.file\s.*(?="$)', re.MULTILINE)


def emit_ptx(module: ir.Module) -> str:
    """The PTX of a module that `tile-lower` made, which then holds a `gpu.binary` instead."""
    with module.context:
        # The passes abort on invalid IR, so it is verified once rather than after each of them.
        module.operation.verify()
        join_chains(module)
        attributes = module.operation.attributes
        own = attributes[PTX_DEFINITIONS].value if PTX_DEFINITIONS in attributes else ""
        passes = PassManager.parse(_PIPELINE)
        passes.enable_verifier(False)
        passes.run(module.operation)
        binaries = (op for op in module.body.operations if isinstance(op, gpu.BinaryOp))
        objects = (gpu.ObjectAttr(binary.objects[0]).object for binary in binaries)
        ptx = "".join(text.rstrip(b"\0").decode() for text in objects)
    ptx = _HEADER_END.sub(lambda line: f"{line[0]}{own}", ptx, count=1)
    # LLVM writes a quote in a file's name as `\"`, where ptxas ends the string.
    return _FILE_NAME.sub(lambda name: name[0].replace('\\"', "\\042"), ptx)
