"""Allocates memory, and tells what lies at an address."""

from __future__ import annotations

import collections
import contextlib
import mmap
from collections.abc import Iterator
from typing import Literal

import numpy as np

from tilewright.sim.allocations import Allocation
from tilewright.sim.ptx.types import Array
from tilewright.standins.cuda.errors import Code, Failure, invalid
from tilewright.standins.cuda.process import Local, Process
from tilewright.standins.memory import Memory

Kind = Literal["device", "pinned", "registered", "managed"]

# No process has memory here, so the host faults on a device pointer as it would with a GPU.
DEVICE_ADDRESSES = range(0x2000_0000_0000, 0x5000_0000_0000)
_GAP_BYTES = 1 << 20


class Block(Allocation):
    def __init__(self, data: Array, address: int, name: str, kind: Kind, is_written: bool) -> None:
        super().__init__(data, address, name, is_written=is_written)
        self.kind, self.is_variable = kind, False


class Mirrors(Memory):
    """A launch works on copies of the host memory that it reaches in another process."""

    def __init__(self, process: Process) -> None:
        super().__init__()
        self._process = process
        self._before: dict[Block, Array] | None = None

    def find(self, address: int) -> Allocation | None:
        found = super().find(address)
        if self._before is None or found in self._before:
            return found
        if isinstance(found, Block) and found.kind != "device":
            self._before[found] = self._process.read(found.address, len(found.bytes))
            found.bytes[:] = self._before[found]
        return found

    @contextlib.contextmanager
    def launch(self, undo: bool = False) -> Iterator[None]:
        before: dict[Block, Array] = {}
        self._before = before
        try:
            with super().launch(undo):
                yield
        finally:
            self._before = None
            for block, old in before.items():
                # The program's other threads may be writing the rest.
                if len(changed := np.flatnonzero(block.bytes != old)):
                    low, high = int(changed[0]), int(changed[-1]) + 1
                    now = self._process.read(block.address + low, high - low)
                    now[changed - low] = block.bytes[changed]
                    self._process.write(block.address + low, now)


class Heap:
    """Device addresses are never used twice, so a pointer that was freed leads nowhere."""

    def __init__(self, process: Process, table: Memory) -> None:
        self._process, self.table = process, table
        self._next = DEVICE_ADDRESSES.start
        self._counts: collections.Counter[str] = collections.Counter()
        self.blocks: dict[int, Block] = {}
        self.used_bytes = 0

    def numbered(self, origin: str) -> str:
        self._counts[origin] += 1
        return f"{origin} #{self._counts[origin]}"

    def on_device(self, size_bytes: int, name: str, is_written: bool = False) -> Block:
        address = self._next
        # An overrun by as much as the block's own size still lands in no other.
        end = address + 2 * (size_bytes + -size_bytes % _GAP_BYTES)
        if end not in DEVICE_ADDRESSES:
            raise Failure(Code.OUT_OF_MEMORY)
        try:
            block = Block(np.zeros(size_bytes, np.uint8), address, name, "device", is_written)
        except MemoryError:
            raise Failure(Code.OUT_OF_MEMORY) from None
        self._next = end
        return self._add(block)

    def on_host(self, size_bytes: int, name: str, kind: Kind) -> Block:
        # A page that no block has comes after it, for overruns to land in.
        if not (address := self._process.map(size_bytes + mmap.PAGESIZE)):
            raise Failure(Code.OUT_OF_MEMORY)
        return self.register(address, size_bytes, name, kind)

    def register(self, address: int, size_bytes: int, name: str, kind: Kind) -> Block:
        is_here = isinstance(self._process, Local)
        data = self._process.read(address, size_bytes) if is_here else np.zeros(size_bytes, "u1")
        return self._add(Block(data, address, name, kind, is_written=True))

    def free(self, block: Block) -> None:
        del self.blocks[block.address]
        self.table.remove(block)
        self.used_bytes -= len(block.bytes)
        if block.kind in ("pinned", "managed"):
            self._process.unmap(block.address, len(block.bytes) + mmap.PAGESIZE)

    def holder(self, address: int) -> Allocation | None:
        below = self.table.around(address)[0]
        return below if below and address < below.end else None

    def span(self, address: int, size_bytes: int) -> Span:
        holder = self.holder(address)
        if holder is None and address in DEVICE_ADDRESSES:
            raise invalid(f"the device address {address:#x} is in no allocation, or was freed")
        if isinstance(holder, Block) and address + size_bytes > holder.end:
            raise invalid(
                f"{size_bytes:,} bytes from byte {address - holder.address:,} on overrun "
                f"{holder.name}, which has {len(holder.bytes):,}"
            )
        return Span(self._process, holder, address, size_bytes)

    def _add(self, block: Block) -> Block:
        self.table.add(block)
        self.blocks[block.address] = block
        self.used_bytes += len(block.bytes)
        return block


class Span:
    """Bytes of any memory, as a copy sees them."""

    def __init__(
        self, process: Process, holder: Allocation | None, address: int, size: int
    ) -> None:
        self._process, self._address, self._size = process, address, size
        start = address - holder.address if holder else 0
        part = slice(start, start + size)
        self._data = holder.bytes[part] if holder and address in DEVICE_ADDRESSES else None
        self._written = holder.fresh.written[part] if holder and holder.fresh else None

    def read(self) -> Array:
        return self._process.read(self._address, self._size) if self._data is None else self._data

    def write(self, data: Array, written: Array | None = None) -> None:
        if self._data is None:
            self._process.write(self._address, data)
        else:
            self._data[:] = data
        if self._written is not None:
            self._written[:] = True if written is None else written

    def copy_from(self, source: Span) -> None:
        """What was unwritten on the device stays so."""
        self.write(source.read(), None if source._data is None else source._written)
