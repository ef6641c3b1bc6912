"""Checks what the author wrote for one kind of chip, and brings it into few forms."""

from __future__ import annotations

import re

from mlir import ir

from tilewright_ir import tile
from tilewright_ir.attributes import CLUSTER, CLUSTER_BARRIER
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.targets import (
    ARCHITECTURES,
    MAX_CLUSTER_BLOCKS,
    TARGETS,
    WARP_THREADS,
    WARPGROUP_THREADS,
)
from tilewright_ir.tensor_layout import BLOCK_ROWS, CELL_BYTES, OPERAND_COLUMNS
from tilewright_ir.types import element_bytes, element_of, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import Window, global_facts, label_of, root_of, swizzle_of, window_of
from ...analysis.operands import descriptor_spans
from ...analysis.structure import Op, attribute, definer, origin, target_of, threads_of, walk
from ...analysis.tcgen05 import PAIR, is_fp4, plan_tcgen05, scale_columns, tensor_plan
from ...analysis.tensor_memory import (
    PRODUCT_OPS,
    allocates_by_hand,
    tensor_allocs,
    tensor_layout,
    touches,
)
from ...analysis.tma import broken_global_rules
from ...base import KernelPass
from ...edit import before, read, set_attribute

_ISSUED = (*PRODUCT_OPS, tile.TensorCommitOp)
_TENSOR_CORE_WORK = re.compile(r"\btcgen05\.(mma|cp)\b")
_WHOLE_TILES = (*PRODUCT_OPS, tile.ReadOp, tile.WriteOp, tile.AddressOp)


class CheckInstructions(KernelPass):
    """Refuses the clusters, tensor maps, inline PTX and tensor memory that the target cannot run.

    It needs roles. Afterwards only `tile.read`, `tile.write` and the tensor cores access tensor
    memory, and if one product is a pair's, all that goes with products is marked `pair`.

    Before, on sm_100a:

        tile.kernel @k(%out: !tile.global<64x8xf32>) threads(128) grid(1) {
          %sums = tile.alloc "sums" : !tile.tmem<64x8xf32>
          tile.copy %sums to %out : !tile.tmem<64x8xf32>, !tile.global<64x8xf32>
        }

    After:

        %held = tile.read %sums
        tile.write %held to %out
    """

    name = "tile-check-instructions"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds = Bounds()
        _check_cluster(kernel)
        for op in walk(kernel, (*_ISSUED, tile.PtxOp, tile.TensorMapOp, tile.AllocOp)):
            _check_target(op)
            if isinstance(op, tile.TensorMapOp):
                _check_tensor_map(op, bounds)
            elif isinstance(op, tile.PtxOp) and _TENSOR_CORE_WORK.search(op.text.value):
                _check_columns(op, bounds)
        for alloc in tensor_allocs(kernel):
            _check_buffer(alloc, kernel)
            for op in touches(alloc.result):
                _through_registers(op, alloc.result)
            for op in touches(alloc.result):
                _check_access(op, alloc.result, bounds)
        _mark_pairs(kernel)
        for op in walk(kernel, PRODUCT_OPS):
            (_check_product if isinstance(op, tile.TensorMmaOp) else _check_copy)(op, bounds)


def _check_cluster(kernel: tile.KernelOp) -> None:
    if (blocks := attribute(kernel, CLUSTER, 1)) == 1:
        return
    _require(kernel, "tma", "a cluster")
    if blocks > MAX_CLUSTER_BLOCKS:
        raise KernelError(
            kernel.location,
            f"a cluster has at most {MAX_CLUSTER_BLOCKS} blocks, not {blocks}",
            help="use smaller clusters, and let them talk through global memory",
        )


def _check_target(op: Op) -> None:
    if isinstance(op, tile.PtxOp):
        feature, what = attribute(op, "needs"), "this instruction"
        if ".kind::i8" in op.text.value:
            feature = "tcgen05_int8"
    elif isinstance(op, tile.TensorMapOp):
        feature, what = "tma", "a tensor map"
    elif isinstance(op, tile.AllocOp):
        feature, what = "tcgen05" if space_of(op.result) == "tmem" else None, "tensor memory"
    else:
        feature, what = "tcgen05", "tcgen05"
    if feature is not None:
        _require(op, feature, what)


def _require(op: Op, feature: str, what: str) -> None:
    if not getattr(target_of(op), f"has_{feature}"):
        able = [name for name, target in TARGETS.items() if getattr(target, f"has_{feature}")]
        notes = [f"the targets that have it are {', '.join(able)}"] * (len(able) > 1)
        target = target_of(op)
        have, help = f"the target is {target.name}", f'compile with target="{able[0]}"'
        if not target.has_tma and target != TARGETS[target.name]:
            cards = [name for name, card in ARCHITECTURES.items() if card.name == target.name]
            notes.append(f"{', '.join(cards)} all get {target.name} code")
            have = f"this card gets {target.name} code"
            help = f'do without it, or compile for another card with target="{able[0]}"'
        raise KernelError(op.location, f"{what} needs {able[0]}, but {have}", notes, help)


def _check_tensor_map(op: tile.TensorMapOp, bounds: Bounds) -> None:
    rank = len(global_facts(op.buffer).sizes)
    first_box = Window(op.buffer, (None,) * rank, tuple(range(rank)), (1,) * rank)
    if broken := broken_global_rules(first_box, bounds, stores=False):
        raise KernelError(op.location, "no tensor map can describe this tensor", broken)


def _check_columns(op: tile.PtxOp, bounds: Bounds) -> None:
    """Only a place in a buffer has a known column. The simulator judges other addresses."""
    for address in (definer(value) for value in op.operands):
        if not isinstance(address, tile.AddressOp) or space_of(address.buffer) != "tmem":
            continue
        window = window_of(address.buffer)
        column = bounds.form(window.start[-1])
        if window.is_innermost:
            column += bounds.form(address.indices[-1])
        per_cell = tensor_layout(address.buffer).per_cell
        is_fixed = bounds.divisor(column.variable) % (2 * per_cell) == 0
        if is_fixed and column.const // per_cell % 2:
            raise KernelError(
                op.location,
                f"this part of `{label_of(address.buffer)}` starts at an odd column",
                help=f"start it on a multiple of {OPERAND_COLUMNS * per_cell} elements",
            )


def _check_buffer(alloc: tile.AllocOp, kernel: tile.KernelOp) -> None:
    shape, name = shape_of(alloc.result), alloc.label.value
    if len(shape) < 2 or shape[-2] % BLOCK_ROWS[-1]:
        raise KernelError(
            alloc.location,
            f"tensor memory holds matrices with a multiple of {BLOCK_ROWS[-1]} rows, "
            f"but `{name}` is {'x'.join(map(str, shape))}",
        )
    if element_of(alloc.result).width not in (8, 16, 32):
        message = (
            f"tensor memory holds elements of 8, 16 or 32 bits, not {element_of(alloc.result)}"
        )
        raise KernelError(alloc.location, message)
    if (other := allocates_by_hand(kernel)) is not None:
        raise KernelError(
            alloc.location,
            "the compiler cannot allocate tensor memory in a kernel that allocates its own",
            [f"that allocation is at {place(other)}"],
        )
    if kernel.threads.value < WARP_THREADS:
        raise KernelError(alloc.location, "only a block with a whole warp can take tensor memory")


def _through_registers(op: Op, root: ir.Value) -> None:
    with before(op):
        if isinstance(op, tile.CopyOp):
            tile.write(read(op.source), op.target)
            op.erase()
        elif isinstance(op, tile.GemmOp):
            for number in (0, 1):
                if space_of(op.operands[number]) and root_of(op.operands[number]) == root:
                    op.operands[number] = read(op.operands[number])


def _check_access(op: Op, root: ir.Value, bounds: Bounds) -> None:
    name, layout = label_of(root), tensor_layout(root)
    if not isinstance(op, _WHOLE_TILES) or "accumulate" in op.attributes:
        raise KernelError(
            op.location,
            f"`{name}` is in tensor memory, which can only be copied or multiplied",
            help="copy it to a fragment, and use that",
        )
    if isinstance(op, tile.AddressOp):
        return
    moves = not isinstance(op, PRODUCT_OPS)
    if moves and not threads_of(op).in_units_of(WARPGROUP_THREADS):
        raise KernelError(
            op.location,
            f"only whole warpgroups can copy tensor memory, and {threads_of(op)} run this",
            ["each warp reaches one quarter of the rows"],
        )
    grain = layout.column_grain if moves else layout.operand_grain
    for view in (v for v in op.operands if space_of(v) == "tmem" and root_of(v) == root):
        window, rank = window_of(view), len(layout.shape)
        row, column = (bounds.divisor(bounds.form(index)) for index in window.start[-2:])
        is_dynamic = column % grain != 0 and bool(bounds.form(window.start[-1]).terms)
        if (
            window.base != root
            or window.dims != (rank - 2, rank - 1)
            or any(n % layout.block_rows for n in (row, window.shape[0]))
            or any(n % grain for n in (column, window.shape[1]))
        ):
            raise KernelError(
                op.location,
                f"this part of `{name}` must start and end on multiples of {layout.block_rows} "
                f"rows and of {grain} columns",
                [f"it is {'x'.join(map(str, window.shape))}"],
                f"write a column that is known only at run time as `{grain} * n`" * is_dynamic,
            )


def _mark_pairs(kernel: tile.KernelOp) -> None:
    issued = walk(kernel, _ISSUED)
    first = next((op for op in issued if op.pair), None)
    if first is None:
        return
    if attribute(kernel, CLUSTER, 1) != PAIR:
        advice = f"use `T.ClusterKernel(..., cluster_dims={PAIR})`"
        raise KernelError(first.location, "a pair needs clusters of two blocks", help=advice)
    for op in issued:
        if isinstance(op, tile.TensorMmaOp) and (op.blocking or not op.pair):
            raise KernelError(
                op.location,
                "this product is one block's, but a kernel cannot mix those with a pair's",
                [f"a pair works together at {place(first)}"],
            )
        set_attribute(op, "pair")
    for load in walk(kernel, tile.TmaLoadOp):
        if CLUSTER_BARRIER in origin(load.barriers).attributes:
            set_attribute(load, "pair")


def _check_product(op: tile.TensorMmaOp, bounds: Bounds) -> None:
    plan = plan_tcgen05(op)
    broken = [plan] if isinstance(plan, str) else []
    if element_bytes(op.d) != CELL_BYTES:
        broken.append(f"its sums have 32 bits, but `{label_of(op.d)}` holds {element_of(op.d)}")
    for is_a, operand in ((True, op.a), (False, op.b)):
        in_shared = not isinstance(plan, str) and space_of(operand) == "shared"
        if in_shared and not descriptor_spans(operand, is_a, plan, bounds):  # type: ignore[arg-type]
            broken.append(f"no descriptor can name this part of `{label_of(operand)}`")
    if broken:
        advice = "`T.gemm` into a fragment takes any type, shape and layout"
        raise KernelError(op.location, "tcgen05 cannot compute this product", broken, advice)
    if not is_fp4(op):
        for side in range(len(op.scales)):
            _check_one_group(op, side, bounds)


def _check_one_group(op: tile.TensorMmaOp, side: int, bounds: Bounds) -> None:
    """An fp8 product that outruns its four scales starts on them again, whatever follows them."""
    scales, reach = op.scales[side], CELL_BYTES * op.scale_blocks[side]
    if (depth := tensor_plan(op).k) <= reach:
        return
    first = bounds.form(window_of(scales).start[-1])
    group, width = scale_columns(shape_of(op.d)[side]), shape_of(scales)[1]
    for copy in touches(root_of(scales)):
        if group == width or not isinstance(copy, tile.TensorCopyOp | tile.WriteOp):
            continue
        start = bounds.form(window_of(copy.target).start[-1]) - first
        if (
            bounds.minimum(start) < width
            and bounds.maximum(start) + shape_of(copy.target)[1] > group
        ):
            raise KernelError(
                op.location,
                f"this product reads only the first {group} columns of `{label_of(scales)}`, "
                f"whose scales cover {reach} of its {depth} numbers along K",
                [f"more scales are copied there at {place(copy)}"],
                f"multiply {reach} numbers at a time, each with its own {group} columns",
            )


def _check_copy(op: tile.TensorCopyOp, bounds: Bounds) -> None:
    window = window_of(op.source)
    starts = [bounds.divisor(bounds.form(window.start[-1])), *shape_of(window.base)[1:][-1:]]
    if swizzle_of(op.source) or not window.is_innermost or any(n % 4 for n in starts):
        raise KernelError(
            op.location,
            f"scales must be neighbouring words of `{label_of(op.source)}` that start on a "
            "16-byte boundary, with no swizzle",
        )
