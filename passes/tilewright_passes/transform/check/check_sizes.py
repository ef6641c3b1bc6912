"""Refuses kernels that are too large to compile or to run."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mlir.dialects import scf

from tilewright_ir import tile
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.types import element_bytes, is_tile, shape_of, space_of

from ...analysis.code_size import code_size, elements_held, points_held
from ...analysis.structure import Op, blocks, threads_of, walk
from ...base import KernelPass


@dataclass(frozen=True)
class CheckSizes(KernelPass):
    """Refuses a tile, local memory or code that is too large for one thread.

    The hardware limits local memory. Past the other two limits, LLVM and `ptxas` take minutes.
    A tile that has no layout yet counts as shared out evenly, and a constant one takes no room.

    Before:

        tile.kernel @k(%x: !tile.global<1024x1024xf32>) threads(32) grid(1) {
          %all = tile.read %x : !tile.global<1024x1024xf32> -> tensor<1024x1024xf32>
        }

    After:

        error: each of 32 threads would hold 32768 elements
    """

    name = "tile-check-sizes"
    max_elements: int = 1024
    max_local_bytes: int = 512 * 1024
    max_instructions: int = 200_000

    def apply(self, kernel: tile.KernelOp) -> None:
        local_bytes = 0
        for op in walk(kernel):
            if not isinstance(op, tile.SplatOp):
                self._check_tiles(op)
            if isinstance(op, tile.AllocOp) and space_of(op.result) == "local":
                local_bytes += math.prod(shape_of(op.result)) * element_bytes(op.result)
                if local_bytes > self.max_local_bytes:
                    raise KernelError(
                        op.location,
                        f"with `{op.label.value}`, each thread needs {local_bytes} bytes of local "
                        f"memory, and can have {self.max_local_bytes}",
                        help="work on smaller pieces, or use `T.alloc_global`",
                    )
        if (total := code_size(kernel).instructions) > self.max_instructions:
            raise KernelError(
                _largest(kernel).location,
                f"the kernel unrolls to about {total} instructions for each thread, "
                f"and the most is {self.max_instructions}",
                ["this is one of its largest statements"],
                "use a run-time loop, smaller tiles or more threads",
            )

    def _check_tiles(self, op: Op) -> None:
        shares = [(elements_held(v, op), shape_of(v)) for v in op.results if is_tile(v)]
        if isinstance(op, tile.ParallelOp) and (op.operands or op.results):
            shares.append((points_held(op), tuple(op.shape)))
        for held, shape in shares:
            if held > self.max_elements:
                raise KernelError(
                    op.location,
                    f"each of {threads_of(op).count} threads would hold {held} elements of a "
                    f"tile of {'x'.join(map(str, shape))}, and the most is {self.max_elements}",
                    help="use smaller tiles or more threads",
                )


def _largest(op: Op) -> Op:
    """The statement that is found by going into the largest at each level."""
    while isinstance(op, tile.KernelOp | tile.RoleOp | scf.ForOp | scf.IfOp | scf.WhileOp):
        inside = (inner for block in blocks(op) for inner in block.operations)
        op = max(inside, key=code_size)
    return op
