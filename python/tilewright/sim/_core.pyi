"""The simulator's inner loops, from simulator/. None of them words a finding."""

from collections.abc import Callable, Sequence
from types import ModuleType

from tilewright.sim.check.clocks import BarrierKey, View
from tilewright.sim.check.events import Access, Actor
from tilewright.sim.check.shadow import Known
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.op import Op
from tilewright.sim.machine.registers import Operand, Origin, Undefined, Vector
from tilewright.sim.machine.threads import Threads
from tilewright.sim.ptx.syntax import Instruction, Loc, Scope, Term
from tilewright.sim.ptx.tokens import Tokens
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
    def where(self, predicate: Operand, threads: Threads) -> Threads | None:
        """Those of the threads in which a predicate holds, if it is defined in all."""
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

class Scanner:
    """A cursor over the tokens of a text. A place is an index, its line, and that line's start."""

    def __init__(
        self, text: str, place: tuple[int, int, int], error: Callable[[str, int, int], Exception]
    ) -> None: ...
    def peek(self, ahead: int = 0) -> str:
        """The next token or the one after, which is empty at the end of the text."""
    def take(self) -> str: ...
    def accept(self, word: str) -> bool: ...
    def plain_integer(self) -> int | None:
        """Takes a decimal integer with its sign, if one comes next and no operator follows."""
    def plain_integers(self, most: int) -> list[int]:
        """Takes such integers, with no sign, for as long as a comma follows each."""
    def skip_braces(self, max_depth: int) -> bool:
        """Goes past a pair of braces and all between them. Says whether it found the end."""
    def place(self) -> tuple[int, int, int]: ...
    def position(self) -> tuple[int, int]:
        """The line and column of the next token, from 1."""

class InstructionReader:
    def __init__(
        self, tokens: Tokens, syntax: ModuleType, constants: ModuleType, max_nesting: int
    ) -> None: ...
    def read(
        self, body: list[Instruction], scope: Scope, loc: Loc | None, used_bytes: int | None
    ) -> None:
        """Appends instructions until something else comes. `used_bytes` is for the first."""
    def term(self) -> Term: ...

class Clock:
    """For each block: a time for each plane and thread, and when each barrier last completed."""

    @staticmethod
    def of(serial: int, threads: Threads, time: int, reached: int, own: Array, kept: int) -> Clock:
        """Knows only of some threads. `reached` and `kept` have a bit for each plane.

        The planes in `reached` get `time`. Others in `kept` get those times of `own` up to it.
        """
    def join(self, other: Clock) -> Clock: ...
    def rearranged(self, sources: bytes) -> Clock:
        """Gives each plane the times of the plane that `sources` names for it, if that exists."""
    def with_phase(self, barrier: BarrierKey, time: int) -> Clock: ...
    def knows_phase(self, barrier: BarrierKey, time: int) -> bool: ...
    def knows_block(self, serial: int) -> bool: ...

class Partition:
    """Threads, divided by their views. It never changes: its methods give new ones."""

    def __init__(self, parts: list[tuple[Threads, View]]) -> None: ...
    def split(self, threads: Threads) -> list[tuple[int, View]]: ...
    def changed(self, threads: Threads, change: Callable[[View], View]) -> Partition: ...
    def acquired(self, threads: Threads, clock: Clock) -> Partition: ...
    def adopted(self, threads: Threads, clock: Clock) -> Partition: ...
    def with_warps_synced(
        self, threads: Threads, serial: int, time: int, reached: int, own: Array
    ) -> Partition:
        """Each warp adopts all that its lanes know, and a `Clock.of` themselves."""
    def joined(self, threads: Threads, clock: Clock, sources: bytes) -> Clock:
        """Joins the clock with those of the threads, `rearranged` if there are `sources`."""
    def ignorant(self, threads: Threads, barrier: BarrierKey, time: int) -> int:
        """The threads that do not know of a barrier's phase."""

def issued(actor: Actor, clock: Clock, plane: int) -> int: ...
def finished(actor: Actor, clock: Clock, plane: int, done_plane: int) -> int: ...
def finished_in_own_view(actor: Actor, own: Array, fence_plane: int) -> int: ...
def is_ordered(
    earlier: Access,
    later: Access,
    knowledge: Partition,
    plane: int,
    done_plane: int,
    own: Array,
    fence_plane: int,
    by_warp: bool,
) -> bool:
    """Whether each later thread knows that all which shared a byte with it have finished."""

def keep_earliest(times: Array, threads: Threads, now: int) -> None: ...

class Shadow:
    def __init__(self, size_bytes: int) -> None: ...
    def add(
        self,
        access: Access,
        writes: bool,
        is_strong: bool,
        is_update: bool,
        checks_scopes: bool,
        known: Known | None,
    ) -> list[Access]:
        """Gives the access's rivals. Two strong ones are rivals only if their scopes differ."""
    def last_write(self, offset: int) -> Access | None: ...
    def has_rival(self, starts: Array, width: int, writes: bool) -> bool:
        """Whether a weak access to these rows would have any rival."""

def offsets_within(addresses: Array, low: int, last: int, align: int, shift: int) -> Array | None:
    """Adds `shift` to addresses, if all are aligned and lie from `low` to `last`."""

def take_rows(memory: Array, starts: Array, width: int) -> Array: ...
def put_rows(memory: Array, starts: Array, rows: Array) -> None: ...
def put_rows_and_compare(memory: Array, starts: Array, rows: Array) -> tuple[Array, bool]:
    """Gives a flag for each row that was there already, and whether one overwrote another."""

def fill_rows(flags: Array, starts: Array, width: int, value: bool) -> None: ...
def rows_are_all(flags: Array, starts: Array, width: int, value: bool) -> bool: ...
def look_up(table: Array, codes: Array) -> Array:
    """Decodes the bytes of an array, in ones or twos as the table's length implies."""

def as_a_operand(elements: Array, per_register: int, rows: int) -> Array: ...
def as_fragments(matrices: Array) -> Array: ...
def multiply_halves(
    registers: Registers,
    threads: Threads,
    d: Vector,
    a: Vector | tuple[Array, bool],
    b: Vector | tuple[Array, bool],
    c: Vector | None,
    k: int,
    is_bf16: bool,
    sign: int,
) -> bool:
    """Computes d = sign * a * b + c in float32, unless a register is undefined. Says if it did.

    An operand from shared memory is its bytes, and whether it is K-major.
    """
