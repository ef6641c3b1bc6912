"""Refuses kernels whose results are certain to come from values that nothing set."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError, place
from tilewright_ir.types import space_of

from ...analysis.buffers import label_of, root_of
from ...analysis.effects import accesses, own_accesses
from ...analysis.structure import Op, attribute, blocks, body, ops, trip_count, walk
from ...base import KernelPass
from ...records import record

_MASKS = (arith.AndIOp, arith.OrIOp, arith.MulIOp)
"""One operand can decide their result alone."""
_RENAMES = (
    tile.NameOp,
    tile.ConvertOp,
    tile.ReshapeOp,
    tile.ExtractOp,
    tile.SplatOp,
    tile.SettleOp,
)
_READS = (tile.LoadOp, tile.ReadOp)


class CheckUnset(KernelPass):
    """Refuses a write to a tensor of what comes from a fragment or local buffer that nothing set.

    It needs fragments as values. It is certain if the whole buffer is unset on every path, and no
    branch or run-time loop can skip the write. `tw.check` reports the other cases.

    Before:

        tile.kernel @k(%y: !tile.global<64xf32>) threads(64) grid(1) {
          %sums = tile.undef {label = "sums"} : tensor<64xf32>
          tile.write %sums to %y : tensor<64xf32>, !tile.global<64xf32>
        }

    After:

        error: `sums` is read here before anything has set it
    """

    name = "tile-check-unset"

    def apply(self, kernel: tile.KernelOp) -> None:
        if any(_name_if_unset(op) for op in walk(kernel, tile.UndefOp | tile.AllocOp)):
            _Flow(kernel).run(body(kernel), is_certain=True)


def _name_if_unset(op: Op) -> str | None:
    is_array = isinstance(op, tile.AllocOp) and space_of(op.result) == "local"
    name: str | None = attribute(op, "label") if is_array or isinstance(op, tile.UndefOp) else None
    return name


@record
class _Unset:
    allocation: Op
    first_use: Op | None = None

    def used_by(self, op: Op) -> _Unset:
        return self if self.first_use is not None else replace(self, first_use=op)


class _Flow:
    """Follows the values, and the buffers, of which every element is unset."""

    def __init__(self, kernel: tile.KernelOp) -> None:
        self._unset: dict[ir.Value, _Unset] = {}
        written = [access.root for access in accesses(kernel, "shared") if access.writes]
        addressed = {root_of(op.buffer) for op in walk(kernel, tile.AddressOp)}
        # Threads take turns in shared memory, so only a buffer with one writer is followed.
        self._relays = {root for root in written if written.count(root) == 1} - addressed

    def run(self, block: ir.Block, is_certain: bool) -> list[_Unset | None]:
        """Gives what the block yields. `is_certain` says whether it is sure to run."""
        statements = ops(block)
        for op in statements:
            self._set(op.results, self._results(op, is_certain))
        return self._of(statements[-1].operands) if statements else []

    def _of(self, values: Iterable[ir.Value]) -> list[_Unset | None]:
        return [self._unset.get(root_of(value) if space_of(value) else value) for value in values]

    def _any_of(self, values: Iterable[ir.Value], user: Op) -> _Unset | None:
        return next((found.used_by(user) for found in self._of(values) if found), None)

    def _set(self, values: Iterable[ir.Value], states: Sequence[_Unset | None]) -> None:
        for number, value in enumerate(values):
            if number < len(states) and (state := states[number]):
                self._unset[value] = state
            else:
                self._unset.pop(value, None)

    def _results(self, op: Op, is_certain: bool) -> Sequence[_Unset | None]:
        if isinstance(op, tile.UndefOp | tile.AllocOp):
            return [_Unset(op)] if _name_if_unset(op) else []
        if isinstance(op, scf.ForOp):
            return self._loop(op, is_certain)
        if isinstance(op, tile.ParallelOp):
            self._set(list(body(op).arguments)[len(op.shape) :], self._of(op.inputs))
            # One iteration may set in a local buffer what the next one reads.
            return self._repeated(body(op), is_certain)
        if isinstance(op, tile.RoleOp):
            return self.run(body(op), is_certain)
        if isinstance(op, scf.IfOp):
            sides = [self.run(block, is_certain=False) for block in blocks(op)]
            return [first if all(rest) else None for first, *rest in zip(*sides, strict=True)]
        for access in accesses(op) if op.regions else own_accesses(op):
            if access.writes:
                self._write(op, access.root, is_certain)
        return [self._computed(op)] * len(op.results)

    def _computed(self, op: Op) -> _Unset | None:
        if isinstance(op, _RENAMES):
            return self._of(op.operands)[0]
        if isinstance(op, _READS):
            return self._any_of([op.operands[0]], op)
        if isinstance(op, tile.GemmOp):
            return self._any_of(op.operands if op.keep is None else [op.a, op.b], op)
        if isinstance(op, arith.SelectOp):
            choices = list(op.operands)[1:]
            return self._any_of(op.operands if all(self._of(choices)) else [op.condition], op)
        is_arithmetic = op.operation.name.startswith(("arith.", "math."))
        if isinstance(op, tile.ReduceOp) or (is_arithmetic and not isinstance(op, _MASKS)):
            return self._any_of(op.operands, op)
        return None

    def _loop(self, loop: scf.ForOp, is_certain: bool) -> list[_Unset | None]:
        runs, carried = bool(trip_count(loop)), list(body(loop).arguments)[1:]
        self._set(carried, self._of(list(loop.operands)[3:]))
        yielded = self._repeated(body(loop), is_certain and runs, carried)
        return [
            last if runs or first else None
            for first, last in zip(self._of(carried), yielded, strict=True)
        ]

    def _repeated(
        self, block: ir.Block, is_certain: bool, carried: Sequence[ir.Value] = ()
    ) -> list[_Unset | None]:
        """Checks the first trip, then finds what is unset on all trips."""
        while True:
            buffers = [value for value in self._unset if space_of(value)] if self._unset else []
            yielded = self.run(block, is_certain)
            pairs = zip(carried, yielded, strict=False)
            ended = [value for value, state in pairs if value in self._unset and not state]
            if not ended and all(self._of(buffers)):
                return yielded
            self._set(ended, [])
            is_certain = False

    def _write(self, op: Op, root: ir.Value, is_certain: bool) -> None:
        found = None
        if isinstance(op, tile.StoreOp | tile.WriteOp | tile.CopyOp):
            found = self._any_of([op.operands[0]], op)
        elif isinstance(op, tile.AtomicOp):
            found = self._any_of(op.values, op)
        if found is None:
            self._unset.pop(root, None)
        elif space_of(root) == "global" and is_certain:
            raise _refusal(found, op, root)
        elif root in self._relays or root in self._unset:
            self._unset[root] = found


def _refusal(unset: _Unset, write: Op, tensor: ir.Value) -> KernelError:
    name, use = _name_if_unset(unset.allocation), unset.used_by(write).first_use
    assert use is not None
    help = f"set `{name}` first, with `T.clear` or `T.fill`"
    return KernelError(
        use.location,
        f"`{name}` is read here before anything has set it",
        [
            f"`{name}` is allocated at {place(unset.allocation)}, and starts uninitialised",
            f"the value reaches `{label_of(tensor)}` at {place(write)}",
        ],
        f"{help}, or pass `clear_accum`" if isinstance(use, tile.GemmOp) else help,
    )
