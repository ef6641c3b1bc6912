"""Picks the instruction for each product."""

from __future__ import annotations

from itertools import takewhile

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.attributes import FAST_MATH
from tilewright_ir.builders import elementwise
from tilewright_ir.diagnostics import place, remark
from tilewright_ir.targets import WARP_THREADS, WARPGROUP_THREADS, WGMMA_ROWS
from tilewright_ir.tensor_layout import CELL_BYTES, COLUMNS, LEAST_COLUMNS, TensorLayout
from tilewright_ir.types import element_bytes, element_of, integer, is_tile, shape_of, space_of

from ...analysis.affine import Bounds
from ...analysis.buffers import label_of
from ...analysis.fma import plan_fma
from ...analysis.mma import plan_mma, plan_wgmma
from ...analysis.operands import descriptor_spans
from ...analysis.pieces import has_spare_room
from ...analysis.structure import (
    LOOPS,
    ancestors,
    attribute,
    carries,
    definer,
    is_defined_in,
    is_disabled,
    kernel_of,
    parent,
    target_of,
    threads_of,
    users,
    walk,
)
from ...analysis.tcgen05 import TensorPlan, plan_tcgen05, tensor_plan
from ...analysis.tensor_memory import allocates_by_hand, tensor_allocs, tensor_layout
from ...analysis.work import cost_of, share_of_time
from ...base import KernelPass
from ...edit import after, before, read, scratch_like, set_attribute
from .place_conversions import unnamed

_FMA_SLOWDOWN, _MMA_SYNC_SLOWDOWN = 16, 1.5
"""How many times longer a product takes than with the best instruction."""


class SelectGemms(KernelPass):
    """Gives each `tile.gemm` the fastest instruction that serves: tcgen05, wgmma or `mma.sync`.

    Operands move to where that instruction reads them, and narrow accumulators are widened around
    it. A product that tensor cores cannot do, such as one in float32, gets fused multiply-adds.

    Before:

        !s = !tile.shared<64x64xf16>
        tile.kernel @k() threads(128) grid(1) {
          %a = tile.alloc "a" : !s
          %d = tile.gemm %a, %a : !s, !s -> tensor<64x64xf32>
        }

    After:

        %d = tile.gemm %a, %a via "wgmma"
    """

    name = "tile-select-gemms"

    def apply(self, kernel: tile.KernelOp) -> None:
        bounds, lost_group = Bounds(), False
        for gemm in walk(kernel, tile.GemmOp):
            if reason := _why_no_tensor_cores(gemm):
                _use_fma(gemm, reason)
            else:
                _select(gemm, bounds)
            is_narrow = element_of(gemm.result).width < 32
            if gemm.in_flight and (gemm.via.value != "wgmma" or is_narrow):
                del gemm.attributes["in_flight"]
                lost_group = True
            if is_narrow:
                _widen_accumulator(gemm)
        for wait in walk(kernel, tile.MmaWaitOp):
            if not target_of(kernel).has_wgmma:
                wait.erase()
            elif lost_group:
                set_attribute(wait, "pending", 0)


def _loss(gemm: tile.GemmOp, slowdown: float) -> float:
    return share_of_time(cost_of(gemm) * (slowdown - 1), gemm)


def _takes_three_passes(gemm: tile.GemmOp) -> bool:
    """Whether it has float32 operands that may be split, into TF32 numbers and their errors."""
    is_exact = isinstance(element_of(gemm.a), ir.F32Type) and not gemm.tf32
    return is_exact and FAST_MATH in parent(kernel_of(gemm)).attributes


def _why_no_tensor_cores(gemm: tile.GemmOp) -> str | None:
    a, b, result = (element_of(value) for value in (gemm.a, gemm.b, gemm.result))
    if not threads_of(gemm).in_units_of(WARP_THREADS):
        return f"{threads_of(gemm)} are not whole warps"
    if isinstance(a, ir.F32Type) and a == b and not gemm.tf32 and not _takes_three_passes(gemm):
        return "tensor cores would round float32 operands; T.tfloat32 or fast math allows that"
    if isinstance(a, ir.IntegerType):
        served = a == b and a.width == 8 and isinstance(result, ir.IntegerType)
    else:
        alike = a == b or (isinstance(b, ir.FloatType) and a.width == b.width == 8)
        served = alike and a.width <= 32 and isinstance(result, ir.FloatType)
    return None if served and result.width <= 32 else f"no instruction takes {a} x {b} to {result}"


def _use_fma(gemm: tile.GemmOp, reason: str) -> None:
    set_attribute(gemm, "via", "fma")
    with before(gemm):
        gemm.operands[0], gemm.operands[1] = _in_shared(gemm.a), _in_shared(gemm.b)
    plan = plan_fma(gemm)
    text = f"fused multiply-adds on {plan.threads_m} x {plan.threads_n} threads, because {reason}"
    way_out = "use whole warps, and operands of one type that tensor cores take"
    remark(gemm, "gemm", text, taken=False, help=way_out, cost=_loss(gemm, _FMA_SLOWDOWN))


def _select(gemm: tile.GemmOp, bounds: Bounds) -> None:
    for number in (0, 1):
        if space_of(gemm.operands[number]) not in (None, "shared"):
            with before(gemm):
                gemm.operands[number] = _in_shared(gemm.operands[number])
    if _takes_three_passes(gemm):
        reason: str | None = "float32 takes three passes in TF32, which T.tfloat32 would make one"
    elif target_of(gemm).has_tcgen05:
        if (reason := _why_no_tcgen05(gemm, bounds)) is None:
            _use_tcgen05(gemm, bounds)
    elif (reason := _why_no_wgmma(gemm, bounds)) is None:
        _use_wgmma(gemm, bounds)
    if reason:
        set_attribute(gemm, "via", "mma")
        if gemm.policy is None and _is_used_by_rows(gemm):
            set_attribute(gemm, "policy", "rows")
        plan = plan_mma(gemm)
        text = f"mma.sync m16n8k{plan.instruction_k} on {plan.warps_m} x {plan.warps_n} warps"
        if target_of(gemm).has_tma:
            way_out = f"give each {WARPGROUP_THREADS} threads a multiple of {WGMMA_ROWS} rows"
            text, cost = f"{text}, because {reason}", _loss(gemm, _MMA_SYNC_SLOWDOWN)
            way_out += ", and whole shared buffers with K as their last dimension"
            remark(gemm, "gemm", text, taken=False, help=way_out, cost=cost)
        else:
            remark(gemm, "gemm", f"{text}, because {reason}")


def _is_used_by_rows(gemm: tile.GemmOp) -> bool:
    """Whether its result is reduced along its rows, or is the A of a gemm.

    Either passes through shared memory if warps share a row, which costs more than reading B twice.
    """
    tiles = [gemm.result]
    for value in tiles:
        for user in users(value):
            if isinstance(user, tile.ReduceOp) and user.axis.value == 1:
                return True
            if isinstance(user, tile.GemmOp) and user.a == value and not user.transpose_a:
                return True
            flows = carries(parent(user) if isinstance(user, scf.YieldOp) else user)
            later = [v for flow in flows if value in flow.source_values for v in flow.targets]
            later += user.results if isinstance(user, tile.NameOp | tile.ParallelOp) else ()
            tiles += (v for v in later if shape_of(v) == shape_of(value) and v not in tiles)
    return False


def _use_wgmma(gemm: tile.GemmOp, bounds: Bounds) -> None:
    set_attribute(gemm, "via", "wgmma")
    plan = plan_mma(gemm)
    with before(gemm):
        gemm.operands[1] = _in_shared(gemm.b)
        if not is_tile(gemm.a) and not descriptor_spans(gemm.a, True, plan, bounds):
            gemm.operands[0] = read(gemm.a)
    if is_tile(gemm.a) and not (gemm.in_flight or gemm.transpose_a):
        _park_invariant_a(gemm)
    shape = f"m64n{plan.instruction_n}k{plan.instruction_k}"
    warps = f"{plan.warps_m} x {plan.warps_n} warps"
    source = "registers" if is_tile(gemm.a) else "shared memory"
    remark(gemm, "gemm", f"wgmma {shape} on {warps}, with A from {source}")


def _park_invariant_a(gemm: tile.GemmOp) -> None:
    """Moves to shared memory an A that a loop does not change, if there is room to spare.

    In registers it is held twice, since each wgmma needs a fresh copy of it.
    """
    a = unnamed(gemm.a)
    around = takewhile(lambda op: not is_defined_in(a, op), ancestors(gemm))
    loops = [op for op in around if isinstance(op, LOOPS) and threads_of(op) == threads_of(gemm)]
    if not loops or not has_spare_room(kernel_of(gemm), a):
        return
    source = definer(a)
    if isinstance(source, tile.ReadOp) and space_of(source.source) == "global":
        with before(source):
            gemm.operands[0] = _in_shared(source.source)
    else:
        with before(loops[-1]):
            gemm.operands[0] = _in_shared(a)


def _use_tcgen05(gemm: tile.GemmOp, bounds: Bounds) -> None:
    set_attribute(gemm, "via", "tcgen05")
    plan = tensor_plan(gemm)
    with before(gemm):
        gemm.operands[1] = _in_shared(gemm.b)
        if not _can_hold_a(gemm, plan):
            gemm.operands[0] = _in_shared(gemm.a)
        elif _is_out_of_reach(gemm, plan, bounds) and not is_tile(gemm.a):
            gemm.operands[0] = read(gemm.a)
    source = "registers, through tensor memory" if is_tile(gemm.a) else "shared memory"
    remark(gemm, "gemm", f"tcgen05.mma {plan}, with A from {source}")


def _can_hold_a(gemm: tile.GemmOp, plan: TensorPlan) -> bool:
    """Whether tensor memory can: A must be M x K, in the same lanes as the whole result."""
    shapes = (plan.m, plan.n), (plan.m, plan.k)
    return not gemm.transpose_a and not any(TensorLayout.of_sums(s).is_folded for s in shapes)


def _is_out_of_reach(gemm: tile.GemmOp, plan: TensorPlan, bounds: Bounds) -> bool:
    """Whether A cannot be read where it is."""
    return is_tile(gemm.a) or not descriptor_spans(gemm.a, True, plan, bounds)


def _why_no_tcgen05(gemm: tile.GemmOp, bounds: Bounds) -> str | None:
    threads, kernel = threads_of(gemm), kernel_of(gemm)
    if is_disabled(gemm, "wgmma") or attribute(gemm, "via") == "mma":
        return "tcgen05 is turned off, together with wgmma"
    if not threads.in_units_of(WARPGROUP_THREADS):
        return f"{threads} are not whole warpgroups of {WARPGROUP_THREADS}"
    pairs = (op for op in walk(kernel, tile.TensorMmaOp) if op.pair)
    if (manual := next(pairs, allocates_by_hand(kernel))) is not None:
        return f"the author manages the tensor cores, as at {place(manual)}"
    plan = plan_tcgen05(gemm)
    if isinstance(plan, str):
        return plan
    if plan.result_layout.replication > 1:
        return f"{plan.m} x {plan.n} does not split among {threads.count} threads"
    if not is_tile(gemm.b) and not descriptor_spans(gemm.b, False, plan, bounds):
        return f"no descriptor can name this part of `{label_of(gemm.b)}` in its layout"
    columns = TensorLayout.of_sums((plan.m, plan.n)).columns
    if not _can_hold_a(gemm, plan):
        if gemm.transpose_a and plan.element_bytes == CELL_BYTES:
            return "tcgen05 reads a float32 A only as M x K"
        if not is_tile(gemm.a) and _is_out_of_reach(gemm, plan, bounds):
            return f"no descriptor can name this part of `{label_of(gemm.a)}` in its layout"
    elif _is_out_of_reach(gemm, plan, bounds):
        columns = _rounded(columns) + _rounded(tensor_layout(gemm.a).columns)
    if columns > (room := _spare_columns(kernel)):
        return f"it needs {columns} columns of tensor memory, and can have {room}"
    return None


def _rounded(columns: int) -> int:
    return -(-columns // LEAST_COLUMNS) * LEAST_COLUMNS


def _spare_columns(kernel: tile.KernelOp) -> int:
    """What the author's own buffers leave, for each range of threads that has products."""
    taken = sum(_rounded(tensor_layout(op.result).columns) for op in tensor_allocs(kernel))
    ranges = {threads_of(op) for op in walk(kernel, tile.GemmOp)}
    return max(COLUMNS - taken, 0) // len(ranges) // LEAST_COLUMNS * LEAST_COLUMNS


def _why_no_wgmma(gemm: tile.GemmOp, bounds: Bounds) -> str | None:
    threads, (m, n) = threads_of(gemm), shape_of(gemm.result)
    if not target_of(gemm).has_wgmma:
        return f"{target_of(gemm).name} has no wgmma"
    if is_disabled(gemm, "wgmma") or (gemm.via is not None and gemm.via.value == "mma"):
        return "wgmma is turned off"
    if not threads.in_units_of(WARPGROUP_THREADS):
        return f"{threads} are not whole warpgroups of {WARPGROUP_THREADS}"
    if not gemm.transpose_b and element_bytes(gemm.b) != 2:
        return "wgmma reads B as K x N only for 16-bit types; store it as N x K"
    plan = plan_wgmma(gemm)
    if plan is None:
        return f"{m} x {n} does not split into wgmma shapes for {threads.count} threads"
    if plan.k % plan.instruction_k:
        return f"K is {plan.k}, not a multiple of {plan.instruction_k}"
    if not is_tile(gemm.b) and not descriptor_spans(gemm.b, False, plan, bounds):
        return f"no descriptor can name this part of `{label_of(gemm.b)}` in its layout"
    return None


def _in_shared(operand: ir.Value) -> ir.Value:
    if space_of(operand) == "shared":
        return operand
    staged = scratch_like(operand, "gemm operand")
    if is_tile(operand):
        tile.write(operand, staged)
    else:
        tile.copy(operand, staged)
    return staged


def _widen_accumulator(gemm: tile.GemmOp) -> None:
    narrow = element_of(gemm.result)
    wide = integer(32) if isinstance(narrow, ir.IntegerType) else ir.F32Type.get()
    if gemm.acc is not None:
        with before(gemm):
            gemm.operands[2] = elementwise(wide, lambda x: converted(x, wide), gemm.acc)
    gemm.result.set_type(ir.RankedTensorType.get(list(shape_of(gemm.result)), wide))
    with after(gemm):
        rounded = elementwise(narrow, lambda x: converted(x, narrow), gemm.result)
    gemm.result.replace_all_uses_except(rounded, rounded.owner.operation)


def converted(value: ir.Value, to: ir.Type, unsigned: bool = False) -> ir.Value:
    """Emits the number as another type."""
    source = value.type
    if source == to:
        return value
    if isinstance(source, ir.IntegerType):
        if isinstance(to, ir.FloatType):
            return (arith.uitofp if unsigned else arith.sitofp)(to, value)
        widen = arith.extui if unsigned else arith.extsi
        return (widen if source.width < to.width else arith.trunci)(to, value)
    if isinstance(to, ir.IntegerType):
        return arith.fptosi(to, value)
    if 32 not in (source.width, to.width) and 8 in (source.width, to.width):
        return converted(converted(value, ir.F32Type.get()), to)
    return (arith.extf if source.width < to.width else arith.truncf)(to, value)
