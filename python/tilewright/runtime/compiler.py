"""Takes a program's IR to PTX, for one set of facts about its arguments."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mlir import ir

import tilewright_ir
import tilewright_passes
from tilewright import collector
from tilewright.errors import CompileError
from tilewright.runtime import cache, permission
from tilewright.runtime.magnitudes import Magnitudes
from tilewright.runtime.options import Options
from tilewright.source_errors import compile_error
from tilewright_ir import _native
from tilewright_ir.attributes import (
    ALIGNED,
    CUDA_FLAGS,
    DISABLE,
    EXACT,
    FAST_MATH,
    LARGE,
    MAY_ALIAS,
    POLICY,
    SIZE,
    SM_COUNT,
    WIDE,
)
from tilewright_ir.diagnostics import KernelError, NamedLayout, Remark, Span, collect_remarks
from tilewright_ir.layout import Layout
from tilewright_ir.targets import Target
from tilewright_ir.types import is_scalar, size_bytes
from tilewright_passes.launch import KernelInfo, kernel_infos

SOURCE_STAGE = "source"

# Upstream's parser takes the location of an `nvvm.barrier` for its optional attribute.
_BARRIER_LOCATION = re.compile(r"^( *nvvm\.barrier\b.*) loc\(#\w+\)$", re.MULTILINE)
_QUOTED_INCLUDE = re.compile(r"include(?: |\\09)*(?:\\22|</)")


@dataclass(frozen=True)
class Assumptions:
    """What one kernel may assume about its arguments."""

    aligned: tuple[int, ...]
    """The arguments that get `tile.aligned`."""
    may_alias: bool
    magnitudes: Magnitudes


@dataclass(frozen=True)
class Job:
    """All that decides the PTX. It is the key of the cache, and can go to another process."""

    ir: str
    target: Target
    """With the limits of the card."""
    sm_count: int
    options: Options
    assumptions: tuple[tuple[str, Assumptions], ...]
    """By the kernel's symbol."""


@dataclass(frozen=True)
class Lowered:
    ptx: str
    kernels: dict[str, KernelInfo]
    scalar_bytes: dict[str, list[int]]
    """For each kernel, the size of each argument that is a scalar, and 0 for the others."""
    remarks: tuple[Remark, ...]


def lower(job: Job) -> Lowered:
    def make() -> bytes:
        permission.require()
        return _compile(job)

    fields = json.loads(
        make() if _reads_files(job) else cache.cached("ptx", (job, fingerprint()), make)
    )
    kernels = {kernel["symbol"]: KernelInfo.from_fields(kernel) for kernel in fields["kernels"]}
    remarks = tuple(map(_decode_remark, fields["remarks"]))
    return Lowered(fields["ptx"], kernels, fields["scalar_bytes"], remarks)


def _reads_files(job: Job) -> bool:
    """Whether it may compile headers of the author's, which the key of the cache would miss."""
    has_paths = any("include" in flag for flag in job.options.cuda_flags)
    return "tile.call " in job.ir and (has_paths or bool(_QUOTED_INCLUDE.search(job.ir)))


def stages(job: Job) -> Generator[tuple[str, ir.Module], None, None]:
    """One module, as it stands after each stage in turn. Close the iterator if you leave early."""
    from tilewright_passes.pipelines import STAGES, run_stage

    with _module(job) as module:
        yield SOURCE_STAGE, module
        for name in STAGES:
            run_stage(module, name)
            yield name, module


def stage_text(job: Job, stage: str, locations: bool) -> str:
    passed = []
    with closing(stages(job)) as each:
        for name, module in each:
            if name == stage:
                text = module.operation.get_asm(enable_debug_info=locations)
                return _BARRIER_LOCATION.sub(r"\1", text)
            passed.append(name)
    raise CompileError(f"there is no stage {stage!r}; the stages are {', '.join(passed)}")


@functools.cache
def fingerprint() -> str:
    """A hash of the compiler. The native module stands for the MLIR that it was built against."""
    roots = (Path(package.__file__ or "").parent for package in (tilewright_ir, tilewright_passes))
    sources = [path for root in roots for path in sorted(root.rglob("*.py"))]
    sources += sorted(
        filter(Path.is_file, Path(tilewright_passes.__file__).parent.glob("cuda/include/**/*"))
    )
    digest = hashlib.sha256()
    for path in (*sources, Path(__file__), Path(_native.__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@collector.paused()
def _compile(job: Job) -> bytes:
    # A hit in the cache is spared the time that importing the passes takes.
    from tilewright_passes.pipelines import STAGES, run_stage
    from tilewright_passes.ptx import emit_ptx

    with _module(job) as module, collect_remarks() as remarks:
        *early, last = STAGES
        for name in early:
            run_stage(module, name)
        scalar_bytes = {
            op.sym_name.value: [
                size_bytes(argument.type) if is_scalar(argument) else 0
                for argument in op.region.blocks[0].arguments
            ]
            for op in module.body.operations
        }
        run_stage(module, last)
        kernels = [asdict(info) for info in kernel_infos(module)]
        ptx = emit_ptx(module)
    fields = {"ptx": ptx, "kernels": kernels, "scalar_bytes": scalar_bytes}
    return json.dumps({**fields, "remarks": list(map(_encode_remark, remarks))}).encode()


@contextmanager
def _module(job: Job) -> Iterator[ir.Module]:
    """The job as a module that says everything in its attributes."""
    from tilewright_passes.analysis.structure import set_target

    with tilewright_ir.new_context(), ir.Location.unknown():
        module = ir.Module.parse(job.ir)
        attributes = module.operation.attributes
        set_target(module, job.target)
        attributes[SM_COUNT] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), job.sm_count)
        if job.options.fast_math:
            attributes[FAST_MATH] = ir.UnitAttr.get()
        if features := [ir.StringAttr.get(feature) for feature in job.options.disabled]:
            attributes[DISABLE] = ir.ArrayAttr.get(features)
        if flags := [ir.StringAttr.get(flag) for flag in job.options.cuda_flags]:
            attributes[CUDA_FLAGS] = ir.ArrayAttr.get(flags)
        if job.options.grid_policy:
            attributes[POLICY] = ir.StringAttr.get(job.options.grid_policy)
        assumptions = dict(job.assumptions)
        for op in module.body.operations:
            _assume(op, assumptions[op.sym_name.value])
        try:
            yield module
        except KernelError as error:
            raise compile_error(error) from None


def _assume(kernel: ir.OpView, assumptions: Assumptions) -> None:
    arguments = [{entry.name: entry.attr for entry in each} for each in kernel.arg_attrs]
    for index in assumptions.aligned:
        arguments[index][ALIGNED] = ir.UnitAttr.get()
    magnitudes = assumptions.magnitudes
    for index in magnitudes.negative_sizes:
        del arguments[index][SIZE]
    for index in magnitudes.large_sizes:
        arguments[index][LARGE] = ir.UnitAttr.get()
    for index, dims in magnitudes.large_dims:
        arguments[index][LARGE] = ir.DenseI64ArrayAttr.get(list(dims))
    for index, long_dims in magnitudes.wide:
        is_size = is_scalar(kernel.region.blocks[0].arguments[index])
        arguments[index][WIDE] = (
            ir.UnitAttr.get() if is_size else ir.DenseI64ArrayAttr.get(list(long_dims))
        )
    for index in magnitudes.exact:
        arguments[index][EXACT] = ir.UnitAttr.get()
    if magnitudes.counts_far:
        kernel.attributes[WIDE] = ir.UnitAttr.get()
    if magnitudes.has_large_grid:
        kernel.attributes[LARGE] = ir.UnitAttr.get()
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, arguments)))
    if assumptions.may_alias:
        kernel.attributes[MAY_ALIAS] = ir.UnitAttr.get()


def _encode_remark(remark: Remark) -> list[Any]:
    spans = [list(vars(span).values()) for span in remark.spans]
    named = remark.layout and [
        remark.layout.name,
        remark.layout.shape,
        remark.layout.layout.numbers,
    ]
    return [spans, remark.topic, remark.text, remark.taken, named, remark.help, remark.cost]


def _decode_remark(fields: list[Any]) -> Remark:
    spans, topic, text, taken, named, help, cost = fields
    layout = named and NamedLayout(named[0], tuple(named[1]), Layout.from_numbers(*named[2]))
    return Remark(tuple(Span(*span) for span in spans), topic, text, taken, layout, help, cost)
