"""tcgen05.mma. The result is computed at once; the checker holds it in flight until its commit."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.sim import _core
from tilewright.sim.check.events import Actor, Unit
from tilewright.sim.isa import sparse
from tilewright.sim.isa.decoder import Decoder, Pointer, Unsupported, rule
from tilewright.sim.isa.operands import K_BYTES, NARROW_BITS, Layout
from tilewright.sim.isa.product import Matrix, narrow_floats
from tilewright.sim.isa.tcgen05 import common, descriptor
from tilewright.sim.isa.tcgen05.descriptor import Input, InstructionDescriptor
from tilewright.sim.limits import TENSOR_LANES, WARP_THREADS
from tilewright.sim.machine import access
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Step
from tilewright.sim.machine.registers import Operand, Undefined
from tilewright.sim.machine.tensor_memory import CELL_BYTES, TensorMemory
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Address, Group
from tilewright.sim.ptx.types import Array

_LANES = np.arange(TENSOR_LANES)
# With M = 64 in one block, each quarter of the lanes holds 16 rows.
_HALF_LANES = _LANES[_LANES % WARP_THREADS < 16]
_QUARTERS = TENSOR_LANES // WARP_THREADS
_SCALE_COUNTS = {"scale_vec::1X": 1, "scale_vec::2X": 2, "scale_vec::4X": 4, "block16": 4}


@dataclass(frozen=True)
class _Mma:
    """The operands of the instruction. A pointer is an address in tensor memory."""

    kind: str
    cta_group: int
    scale_count: int
    a: Pointer | Operand
    b: Operand
    metadata: Pointer | None
    descriptor: Operand
    scales: tuple[Pointer, ...]
    disabled_lanes: list[Operand]
    accumulates: Operand
    shift: int
    is_stationary: bool
    zero_columns: Operand | None


@rule("tcgen05.mma")
def _mma(d: Decoder) -> Step:
    d.modifiers = [modifier for modifier in d.modifiers if not modifier.startswith("collector::")]
    kind = d.choice([f"kind::{name}" for name in descriptor.KINDS]).removeprefix("kind::")
    scale_count = 0
    if kind.startswith("mx"):
        d.ignore("block_scale", "block32")
        scale_count = _SCALE_COUNTS.get(d.option(_SCALE_COUNTS), 1 if kind == "mxf8f6f4" else 2)
    is_sparse, is_stationary = d.flag("sp"), d.flag("ws")
    target = d.pointer("tensor")
    mma = _Mma(
        kind,
        common.take_group(d),
        scale_count,
        d.pointer("tensor") if d.terms and isinstance(d.terms[0], Address) else d.source("b64"),
        d.source("b64"),
        d.pointer("tensor") if is_sparse else None,
        d.source("b32"),
        (d.pointer("tensor"), d.pointer("tensor")) if scale_count else (),
        [d.source("b32", t) for t in d.items()]
        if d.terms and isinstance(d.terms[0], Group)
        else [],
        d.source("pred"),
        d.count() if d.terms and not is_stationary else 0,
        is_stationary,
        d.source("b64") if d.terms and is_stationary else None,
    )
    if is_stationary and (scale_count or mma.cta_group == 2):
        raise d.malformed(".ws takes neither block scales nor .cta_group::2")

    def issue(block: Block, thread: Threads, address: int) -> None:
        bits = block.uniform(mma.descriptor, thread)
        try:
            shape = descriptor.decode(
                bits, kind, mma.cta_group, scale_count, is_sparse, is_stationary
            )
        except Unsupported as reason:
            block.halt("unsupported", str(reason), thread)
        except descriptor.InvalidDescriptor as reason:
            block.halt(
                "invalid-operand", f"{bits:#010x} is no instruction descriptor: {reason}", thread
            )
        common.check_column(block, thread, "the accumulator", address)
        if isinstance(mma.a, Pointer):
            common.check_column(block, thread, "A", mma.a.uniform(block, thread))
        for scales in mma.scales:
            common.check_column(block, thread, "a scale", scales.uniform(block, thread), grain=2)
        if mma.metadata:
            column = mma.metadata.uniform(block, thread)
            common.check_column(block, thread, "the sparsity metadata", column, grain=2)
        actor = common.issue(block, thread, Unit.TENSOR_MMA, (address, shape.m, shape.n))
        _Run(mma, shape, block, actor).multiply(address)

    return common.from_one_thread(target, issue)


class _Run:
    """One execution. Each quarter of a block's lanes multiplies its rows of A by its own B."""

    def __init__(self, mma: _Mma, shape: InstructionDescriptor, block: Block, actor: Actor) -> None:
        self._mma, self._shape, self._block, self._actor = mma, shape, block, actor
        self._thread, self._rows = actor.threads, shape.m // mma.cta_group
        # With fewer than 128 rows, N may be cut into parts that lie in lanes of their own.
        is_folded = mma.is_stationary or (mma.cta_group == 2 and not mma.metadata)
        self._parts = TENSOR_LANES // self._rows if is_folded else 1
        self._lanes = _LANES if self._parts * self._rows == TENSOR_LANES else _HALF_LANES

    def multiply(self, address: int) -> None:
        mma, shape, block = self._mma, self._shape, self._block
        if address >> 16 not in ((0, 16) if self._lanes is _HALF_LANES else (0,)):
            message = f"an accumulator of {shape.m} rows cannot start at lane {address >> 16}"
            block.halt("out-of-bounds", message, self._thread)
        peers = common.group_blocks(block, self._thread, mma.cta_group)
        b = self._b(peers)
        for number, peer in enumerate(peers):
            left, right = self._a(peer), b
            if mma.scale_count:
                left, right = self._scaled(peer, left, right)
            right = right.arranged(lambda x: x.mT)
            if mma.metadata:
                codes = self._metadata(peer, mma.metadata)
                product = sparse.times(block, self._thread, left, codes, right, is_ordered=False)
            else:
                product = left.times(right)
            product = product.arranged(lambda x: x.reshape(len(self._lanes), -1))
            self._accumulate(peer, number, address, product.scaled(-1 if shape.negates else 1))

    def _b(self, peers: list[Block]) -> Matrix:
        """B, shaped (quarters or 1, columns, k)."""
        mma, n, parts = self._mma, self._shape.n, self._parts
        bits = self._block.uniform(mma.zero_columns, self._thread) if mma.zero_columns else 0
        skipped = bits >> 56 & 0x3F
        halves = [self._shared(p, mma.b, self._shape.b, n // len(peers) + skipped) for p in peers]
        b = Matrix.stacked(halves).arranged(lambda x: x[:, skipped:].reshape(parts, n // parts, -1))
        if bits:
            is_zero = descriptor.zero_columns(bits, parts, n // parts)[..., None]
            b = b.arranged(lambda x: np.where(is_zero, x.dtype.type(0), x))
        return b if parts == 1 else b.arranged(lambda x: np.repeat(x, _QUARTERS // parts, axis=0))

    def _metadata(self, peer: Block, pointer: Pointer) -> Matrix:
        """The codes of each row of A, shaped (quarters, rows, codes)."""
        is_wide = self._mma.kind in ("f16", "tf32")

        def by_row(codes: Array) -> Array:
            # For wide types, a lane holds half of each of two rows, which are 8 apart.
            rows = codes.reshape(-1, 2, 8, 2, 4).transpose(0, 3, 2, 1, 4) if is_wide else codes
            return rows.reshape(_QUARTERS, len(self._lanes) // _QUARTERS, -1)

        cells = self._read(peer, pointer, self._lanes, 1 if is_wide else 2, self._shape.selector)
        return Matrix.of(*cells, "u4", by_row)

    def _shared(self, peer: Block, operand: Operand, stored: Input, extent: int) -> Matrix:
        block, is_padded = self._block, not self._mma.kind.startswith("mxf4")
        matrix = common.shared_matrix(block, self._thread, operand)
        if (matrix.atom_bytes == 32) != (stored.type == "tf32" and not stored.is_k_major):
            message = "the swizzle with 32-byte atoms is for MN-major tf32, which needs it"
            block.report("invalid-operand", message, self._thread)
        k_bytes = K_BYTES << bool(self._mma.metadata and stored is self._shape.b)
        layout = Layout.of(stored.type, extent, stored.is_k_major, is_padded, k_bytes)
        return layout.decode(*layout.read(block, self._actor, peer.rank, matrix))

    def _cells(self, peer: Block, address: int, lanes: Array, count: int) -> access.Piece:
        memory = peer.state(TensorMemory)
        return memory.block_of_cells(self._block, self._actor, address, lanes, count)

    def _read(
        self, peer: Block, pointer: Pointer, lanes: Array, count: int, skipped: int = 0
    ) -> tuple[Array, Undefined | None]:
        # CUTLASS leaves the id of a scale in the top two bits of its address.
        bits = 30 if any(pointer is scale for scale in self._mma.scales) else 32
        address = pointer.uniform(self._block, self._thread) & (1 << bits) - 1
        return access.read(
            self._block, self._actor, self._cells(peer, address + skipped, lanes, count)
        )

    def _a(self, peer: Block) -> Matrix:
        """A, shaped (quarters, rows, k)."""
        source, stored = self._mma.a, self._shape.a

        def by_quarter(rows: Array) -> Array:
            return rows.reshape(_QUARTERS, len(self._lanes) // _QUARTERS, -1)

        if isinstance(source, Operand):
            a = self._shared(peer, source, stored, self._rows)
            return a.arranged(
                lambda x: by_quarter(np.tile(x, (self._parts, 1)) if self._parts > 1 else x)
            )
        if not stored.is_k_major:
            self._block.halt("invalid-operand", "A must be K-major in tensor memory", self._thread)
        data, undefined = self._read(peer, source, self._lanes, K_BYTES // CELL_BYTES)
        if stored.type in NARROW_BITS:
            is_packed = self._mma.kind.startswith("mxf4")
            data, undefined = narrow_floats(data, undefined, stored.type, is_packed)
        return Matrix.of(data, undefined, stored.type, by_quarter)

    def _scaled(self, peer: Block, a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
        shape, count = self._shape, self._mma.scale_count

        def scales(pointer: Pointer, stored: Input, extent: int, k: int) -> Matrix:
            """Each quarter's copy, shaped (quarters, extent, k). Row i is in column i / 32."""

            def arrange(elements: Array) -> Array:
                cells = elements.reshape(_QUARTERS, WARP_THREADS, -1, CELL_BYTES).swapaxes(1, 2)
                rows = cells.reshape(_QUARTERS, -1, CELL_BYTES)[:, :extent]
                return np.repeat(rows[..., stored.scale_byte :][..., :count], k // count, axis=2)

            data, undefined = self._read(peer, pointer, _LANES, -(-extent // WARP_THREADS))
            data = data & 0x7F if shape.scale_type == "e4m3" else data
            return Matrix.of(data, undefined, shape.scale_type, arrange)

        own_rows = scales(self._mma.scales[0], shape.a, self._rows, a.values.shape[-1]).arranged(
            lambda x: x[_LANES // WARP_THREADS, _LANES % self._rows].reshape(a.values.shape)
        )
        columns = scales(self._mma.scales[1], shape.b, *b.values.shape[1:])
        # The scales of A and B may be huge and tiny, so only their product need fit float32.
        return own_rows.widened().combined(np.multiply, a), columns.widened().combined(
            np.multiply, b
        )

    def _accumulate(self, peer: Block, number: int, address: int, product: Matrix) -> None:
        block, thread, mma, d_type = self._block, self._thread, self._mma, self._shape.d_type
        lanes = self._lanes
        words = [block.uniform(word, thread) for word in mma.disabled_lanes[4 * number :][:4]]
        if any(words):
            disabled = np.unpackbits(np.array(words, np.uint32).view(np.uint8), bitorder="little")
            kept = disabled[lanes + (address >> 16)] == 0
            lanes, product = lanes[kept], product.arranged(lambda x: x[kept])
            if not len(lanes):
                return
        piece = self._cells(peer, address, lanes, product.values.shape[1])
        # A 16-bit element has a cell to itself.
        step = 2 if d_type == "f16" else 1
        if block.uniform(mma.accumulates, thread):
            data = _core.take_rows(piece.region.data, piece.starts, piece.width)
            undefined = access.undefined_in(self._block, self._actor, piece)
            old = Matrix.of(data, undefined, d_type, lambda x: x[:, ::step])
            product = product.combined(np.add, old.scaled(2.0**-mma.shift))
        values, undefined = product.encode(d_type, self._shape.saturates)
        values = np.ascontiguousarray(values, np.float32 if d_type == "f32" else None)
        if d_type == "f16":
            values = values.view(np.uint16).astype(np.uint32)
            undefined = undefined and Undefined(
                np.repeat(undefined.bytes, 2, axis=1), undefined.origin
            )
        access.write(block, self._actor, piece, values.view(np.uint8), undefined)
