"""The pass that turns block-level kernels into per-thread functions."""

from __future__ import annotations

import itertools
from dataclasses import replace

from mlir import ir
from mlir.dialects import nvvm, scf

from tilewright_ir import tile
from tilewright_ir.attributes import (
    BLOCKS_PER_SM,
    CLUSTER,
    LAUNCH,
    MAX_REGISTERS,
    SCRATCH,
    SHARED_BYTES,
)
from tilewright_ir.builders import enum_attr
from tilewright_ir.diagnostics import KernelError, spans
from tilewright_ir.shared_layout import SharedLayout
from tilewright_ir.targets import MAX_THREAD_REGISTERS, MBARRIER_BYTES
from tilewright_ir.types import is_tile, space_of

from ..analysis.buffers import shared_layout
from ..analysis.code_size import is_marked
from ..analysis.effects import accesses, changing_arguments, written_arguments
from ..analysis.fetches import streaming_bytes
from ..analysis.pool import blocks_by_grid
from ..analysis.registers import launch_registers
from ..analysis.signals import Signals
from ..analysis.structure import (
    Op,
    attribute,
    body,
    enclosing,
    kernel_of,
    ops,
    target_of,
    trip_count,
    users,
    walk,
    worker_of,
)
from ..analysis.tensor_memory import tensor_layout
from ..base import Pass
from ..launch import KernelInfo, Line, SharedBuffer
from ..workspaces import workspace_params
from .arguments import bind_arguments
from .engine import Lowering
from .nodes import Body, line_of
from .notes import IndexNotes
from .rules.mbarriers import initialise_barriers
from .symbols import Symbols
from .unrolling import copies_of, loads_tensors
from .upstream import i32, i32s, unit_attr


class Lower(Pass):
    """Rebuilds each scheduled kernel as the `llvm.func` that one thread runs.

    It needs a layout on every tile and parallel loop, an instruction for every gemm, an offset for
    every shared buffer and mbarrier, and all barriers and fences in place. It leaves one
    `gpu.module` of upstream ops, and the module attribute `tile.launch`.

    Before:

        tile.kernel @k(%y: !tile.global<32xi32>) threads(32) grid(1) {
          %t = tile.thread_id
          tile.store %t, %y[%t] : !tile.global<32xi32>
        }

    After:

        llvm.func @k(%y: !llvm.ptr<1>
          %t = nvvm.read.ptx.sreg.tid.x
          %address = llvm.getelementptr ... %y[...]
          llvm.store %t, %address
    """

    name = "tile-lower"

    def run(self, module: ir.Module) -> None:
        kernels = [op for op in ops(module.body) if isinstance(op, tile.KernelOp)]
        if not kernels:
            return
        with line_of(kernels[0]):
            symbols = Symbols(module, target_of(kernels[0]))
            infos = [_lower(kernel, symbols).to_attribute() for kernel in kernels]
        module.operation.attributes[LAUNCH] = ir.ArrayAttr.get(infos)
        for kernel in kernels:
            kernel.erase()


def _has_registers_to_spare(kernel: tile.KernelOp) -> bool:
    """`ptxas` knows neither the grid nor the shared memory, and would save them for more blocks."""
    fitting = target_of(kernel).shared_bytes // max(attribute(kernel, SHARED_BYTES, 0), 1)
    sharers = max(min(blocks_by_grid(kernel), fitting), 1)
    return launch_registers(kernel.threads.value, sharers) == MAX_THREAD_REGISTERS


def _gathers_loads(op: Op) -> bool:
    """Whether it is a loop that is unrolled for its loads, or a load in a thread's own such loop.

    To save registers, `ptxas` would start few at once.
    """
    if isinstance(op, scf.ForOp) and not is_marked(op):
        return bool(trip_count(op)) and loads_tensors(op) and (copies_of(op) or 1) > 1
    if not isinstance(op, tile.LoadOp) or space_of(op.buffer) != "global":
        return False
    loop = enclosing(op, scf.ForOp)
    return loop is not None and is_marked(loop) and enclosing(op, tile.ParallelOp) is None


def _lower(kernel: tile.KernelOp, symbols: Symbols) -> KernelInfo:
    inner = walk(kernel)
    for op in inner:
        _check_scheduled(op)
    threads, cluster = kernel.threads.value, attribute(kernel, CLUSTER, 1)
    attributes = {"nvvm.kernel": unit_attr(), "nvvm.maxntid": i32s(threads, 1, 1)}
    # Without a number of blocks, ptxas ignores `setmaxnreg`.
    sets_registers = any(isinstance(op, tile.SetRegistersOp) for op in inner)
    blocks_per_sm = attribute(kernel, BLOCKS_PER_SM, 1)
    is_free = _has_registers_to_spare(kernel) or any(map(_gathers_loads, inner))
    if sets_registers or BLOCKS_PER_SM in kernel.attributes or is_free:
        attributes["nvvm.minctasm"] = i32(blocks_per_sm)
    # A role cannot raise its registers to fewer than it was launched with.
    raised = [op.count.value for op in inner if isinstance(op, tile.SetRegistersOp) and op.increase]
    if raised and min(raised) < launch_registers(threads, blocks_per_sm):
        attributes["nvvm.maxnreg"] = i32(min(raised))
    elif MAX_REGISTERS in kernel.attributes:
        attributes["nvvm.maxnreg"] = i32(attribute(kernel, MAX_REGISTERS))
    if cluster > 1:
        attributes["nvvm.cluster_dim"] = i32s(cluster, 1, 1)
    function = symbols.kernel(kernel.sym_name.value, line_of(kernel), **attributes)

    waits = target_of(kernel).has_tma and any(
        isinstance(op, nvvm.GriddepcontrolOp) and op.kind == enum_attr("GridDepActionAttr", "wait")
        for op in inner
    )
    cx = Lowering(kernel, function.regions[0].blocks.append(), symbols)
    cx.before_each = IndexNotes()
    # A kernel that starts early, or polls, can see another write any argument.
    polls = any(isinstance(op, scf.WhileOp | tile.PtxOp) for op in inner) and Signals(kernel).waits
    bind_arguments(
        cx, set(body(kernel).arguments) if waits or polls else changing_arguments(kernel)
    )
    initialise_barriers(cx, [op for op in inner if isinstance(op, tile.AllocBarriersOp)])
    cx.run(Body.of(body(kernel), terminated=False))
    cx.emit.finish()
    cx.signature.complete(function)

    buffers = _shared_buffers([op for op in inner if _is_in_pool(op)])
    end = max((buffer.offset_bytes + buffer.layout.size_bytes for buffer in buffers), default=0)
    worker, workspaces = worker_of(kernel), workspace_params(kernel)
    return KernelInfo(
        symbol=function.attributes["sym_name"].value,
        threads=threads,
        shared_bytes=max(attribute(kernel, SHARED_BYTES, 0), end),
        params=tuple(
            workspaces.get(p.argument, p) if p.is_from_call else p for p in cx.signature.params
        ),
        written=tuple(sorted({v.arg_number for v in written_arguments(kernel)} - {*workspaces})),
        buffers=tuple(buffers),
        cluster=cluster,
        blocks_per_sm=blocks_per_sm,
        persistent=worker is not None,
        workers=0 if worker is None else attribute(worker, "workers", 0),
        workers_per_block=1 if worker is None else attribute(worker, "per_block", 1),
        streaming_bytes=streaming_bytes(kernel),
        dependent_launch=waits,
        tensor_buffers=tuple(
            (op.label.value, op.offset.value, tensor_layout(op.result).columns)
            for op in inner
            if isinstance(op, tile.TensorViewOp)
        ),
    )


def _is_in_pool(op: Op) -> bool:
    is_shared = isinstance(op, tile.AllocOp) and space_of(op.result) == "shared"
    return is_shared or isinstance(op, tile.AllocBarriersOp)


def _shared_buffers(allocs: list[Op]) -> list[SharedBuffer]:
    buffers = list(map(_shared_buffer, allocs))
    pairs = itertools.pairwise(sorted(buffers, key=lambda buffer: buffer.offset_bytes))
    if all(a.offset_bytes + a.layout.size_bytes <= b.offset_bytes for a, b in pairs):
        return buffers
    found = accesses(kernel_of(allocs[0]), "shared")
    scratch = {op.result for op in allocs if SCRATCH in op.attributes}

    def lines(alloc: Op, writes: bool) -> tuple[Line, ...]:
        # LLVM can give a load the line of the op that uses its value, or of a loop that carries it.
        # So the compiler's own buffers, which it always writes first, all count as one.
        roots = scratch if alloc.result in scratch else {alloc.result}
        own = [a.op for a in found if a.writes == writes and a.root in roots]
        if alloc.result in scratch:
            own += [user for op in own if isinstance(op, tile.ReadOp) for user in users(op.result)]
        starts = (span for op in own for span in spans(op.location)[:1])
        return tuple(dict.fromkeys((span.file, span.line, span.column) for span in starts))

    return [
        replace(buffer, written_at=lines(alloc, True), read_at=lines(alloc, False))
        for buffer, alloc in zip(buffers, allocs, strict=True)
    ]


def _shared_buffer(op: Op) -> SharedBuffer:
    if isinstance(op, tile.AllocBarriersOp):
        layout = SharedLayout((len(op.arrivals),), MBARRIER_BYTES)
    else:
        layout = shared_layout(op.result)
    return SharedBuffer(op.label.value, op.offset.value, layout)


def _check_scheduled(op: Op) -> None:
    missing = None
    if any(is_tile(value) and value.type.encoding is None for value in op.results):
        missing = "a layout for its result"
    elif isinstance(op, tile.ParallelOp) and op.layout is None:
        missing = "a layout"
    elif isinstance(op, tile.GemmOp) and op.via is None:
        missing = "an instruction"
    elif _is_in_pool(op) and op.offset is None:
        missing = "an offset"
    if missing:
        raise KernelError(
            op.location,
            f"`{op.operation.name}` needs {missing} before it is lowered to threads",
            help="run the earlier stages first",
        )
