"""The simulator's inner loops, from simulator/. None of them words a finding."""

from collections.abc import Sequence

from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Operand, Origin, Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.types import Array, DType

class Registers:
    """A value for each register and thread, and a mark with a bit for each undefined byte."""

    width: int
    data: Array
    def __init__(
        self, sizes: bytearray, constants: Sequence[int], values: Sequence[int], width: int
    ) -> None: ...
    def read(self, operand: Operand) -> Array:
        """The operand in every thread of the block. The result may alias the register."""
    def write(self, operand: Operand, values: Array | int | bool, threads: Threads) -> None:
        """Gives defined values to some threads, one for each."""
    def uniform(self, operand: Operand, threads: Threads) -> int | None:
        """An integer operand, if it is defined and the same in all the threads."""
    def addresses(self, base: Operand, offset: int, threads: Threads) -> Array: ...
    def gather(self, vector: Vector, threads: Threads) -> Array:
        """The vector's values, shaped (threads, elements)."""
    def gather_bytes(self, vector: Vector, threads: Threads) -> Array: ...
    def scatter(
        self, vector: Vector, values: Array, threads: Threads, undefined: Undefined | None = None
    ) -> None:
        """Writes values shaped (threads, elements)."""
    def mark(self, register: int, marks: int, origin: Origin) -> None:
        """Adds marks, which have a byte for each thread."""
    def undefined_codes(self, operand: Operand) -> Array:
        """For each thread of the block, a bit for each undefined byte of the operand."""
    def undefined_threads(self, operand: Operand, threads: Threads) -> int:
        """Those of the threads in which some byte of the operand is undefined."""
    def undefined_bytes(self, vector: Vector, threads: Threads) -> tuple[Array, int] | None:
        """If any byte is undefined: a flag for each, and the first element that has one."""
    def origin_of(self, register: int) -> Origin | int:
        """Where its undefined bytes came from, or the number of a register that nothing wrote."""

class Operation:
    def __init__(
        self, kernel: str, result: DType, sources: tuple[DType, ...], option: int
    ) -> None: ...

class Computed:
    """A step that only computes on registers. A negated source has the complement of its number."""

    def __init__(self, operation: Operation, result: int, sources: list[int]) -> None: ...
    def then(self, other: Computed) -> Computed: ...
    def __call__(self, block: Block, threads: Threads) -> None: ...

class Stretch:
    """Consecutive ops whose steps are all `Computed`."""

    def __init__(self, ops: list[Op]) -> None: ...
    def run(
        self, registers: Registers, threads: Threads
    ) -> list[tuple[int, int, Origin | int]] | None:
        """Gives the undefined guards, if any: each with its place, its threads and its origin."""
