"""Finding one's way around a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeAlias, get_args

from mlir import ir
from mlir.dialects import arith, scf

from tilewright_ir import _native, tile
from tilewright_ir.attributes import DISABLE, MAX_OF, SM_COUNT, TARGET, WORK_LOOP
from tilewright_ir.diagnostics import KernelError
from tilewright_ir.targets import DEFAULT_TARGET, TARGETS, Target

from ..records import record

Op: TypeAlias = ir.OpView

identity = _native.address
"""A dictionary key for an op. An op's own hash changes when its operands or attributes do."""


def body(op: Op, region: int = 0) -> ir.Block:
    return op.regions[region].blocks[0]


def blocks(op: Op) -> list[ir.Block]:
    return [block for region in op.regions for block in region.blocks]


def ops(block: ir.Block) -> list[Op]:
    """A snapshot, so that the block may change while it is walked."""
    return list(block.operations)


def following(op: Op) -> list[Op]:
    """The ops after `op` in its block."""
    statements = ops(block_of(op))
    return statements[statements.index(op) + 1 :]


def preceding(op: Op) -> list[Op]:
    """The ops before `op` in its block, latest first."""
    statements = ops(block_of(op))
    return statements[: statements.index(op)][::-1]


def terminator(block: ir.Block) -> Op:
    return block.operations[len(block.operations) - 1]


def walk(root: Op, kinds: Any = Op) -> list[Op]:
    """`root` and all ops inside it that are of `kinds`, in program order."""
    return _native.walk(root, () if kinds is Op else _names(kinds))


@cache
def _names(kinds: Any) -> tuple[str, ...]:
    """`kinds` is a class of ops, or a union or tuple of them."""
    parts = kinds if isinstance(kinds, tuple) else get_args(kinds)
    return sum(map(_names, parts), ()) if parts else (kinds.OPERATION_NAME,)


def parent(op: Op) -> Op:
    return op.parent.opview


def block_of(op: Op) -> ir.Block:
    return op.operation.block


def ancestors(op: Op) -> Iterator[Op]:
    """The ops around `op`, innermost first, up to but not including its kernel."""
    if not isinstance(op, tile.KernelOp):
        while not isinstance(op := op.parent.opview, tile.KernelOp):
            yield op


def holders_of(inner: Iterable[Op]) -> set[int]:
    """The identities of these ops, and of all around them."""
    return {identity(outer) for op in inner for outer in (op, *ancestors(op))}


def enclosing(op: Op, kinds: Any) -> Op | None:
    return next((outer for outer in ancestors(op) if isinstance(outer, kinds)), None)


def is_within(op: Op, outer: Op) -> bool:
    return bool(op == outer or any(above == outer for above in ancestors(op)))


def statement_in(block: ir.Block, op: Op) -> Op | None:
    """The op of `block` that is or holds `op`."""
    if block_of(op) == block:
        return op
    return next((outer for outer in ancestors(op) if block_of(outer) == block), None)


def definer(value: ir.Value) -> Op | None:
    """The op of which `value` is a result."""
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner


def is_result_of(value: ir.Value, statements: Iterable[Op]) -> bool:
    op = definer(value)
    return op is not None and op in statements


def is_same(first: ir.Value | Op | None, second: ir.Value | Op) -> bool:
    """`==` for something optional, since the bindings refuse to compare with None."""
    return first is not None and bool(first == second)


def origin(value: ir.Value) -> Op:
    """The op of which `value` is a result or a block argument."""
    owner = value.owner
    return owner.owner if isinstance(owner, ir.Block) else owner


def is_defined_in(value: ir.Value, op: Op) -> bool:
    source = origin(value)
    return is_within(source, op) and (source != op or definer(value) is None)


def users(value: ir.Value, kinds: Any = Op) -> list[Op]:
    """Those of `kinds`, once for each operand that it is."""
    return [op for use in value.uses if isinstance(op := use.owner, kinds)]


def operands_within(op: Op) -> list[ir.Value]:
    """The operands of `op` and of every op inside it."""
    return [value for inner in walk(op) for value in inner.operands]


def constant_of(value: ir.Value) -> int | float | None:
    op = definer(value)
    if isinstance(op, arith.ConstantOp) and not isinstance(op.value, ir.DenseElementsAttr):
        number: int | float = op.value.value
        return number
    return None


def int_of(value: ir.Value) -> int | None:
    number = constant_of(value)
    return int(number) if isinstance(number, int) else None


def attribute(op: Op, name: str, default: Any = None) -> Any:
    """An integer or string attribute as a Python value."""
    found = op.attributes.get(name)
    return default if found is None else found.value


def static_range(loop: scf.ForOp) -> range | None:
    first, last, step = (int_of(bound) for bound in list(loop.operands)[:3])
    if first is None or last is None or step is None or step < 1:
        return None
    return range(first, last, step)


def trip_count(loop: scf.ForOp) -> int | None:
    return None if (steps := static_range(loop)) is None else len(steps)


def kernel_of(op: Op) -> tile.KernelOp:
    while not isinstance(op, tile.KernelOp):
        op = parent(op)
    return op


def target_of(op: Op) -> Target:
    module = parent(kernel_of(op))
    name = attribute(module, TARGET, DEFAULT_TARGET)
    if name not in TARGETS:
        raise KernelError(op.location, f"the target is {name!r}, not one of {', '.join(TARGETS)}")
    stated = {limit: attribute(module, name) for limit, name in MAX_OF.items()}
    limits = {limit: most for limit, most in stated.items() if most is not None}
    return TARGETS[name].within(limits) if limits else TARGETS[name]


def set_target(module: ir.Module, target: Target) -> None:
    """The module states a limit only where the card has less than is usual for the target."""
    attributes, usual = module.operation.attributes, TARGETS[target.name].limits
    attributes[TARGET] = ir.StringAttr.get(target.name)
    for limit, most in target.limits.items():
        if most < usual[limit]:
            attributes[MAX_OF[limit]] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), most)


def sm_count(op: Op) -> int:
    """How many SMs to tune for. Only the order in which stream-K adds may depend on it."""
    return int(attribute(parent(kernel_of(op)), SM_COUNT, target_of(op).typical_sms))


def is_disabled(op: Op, automation: str) -> bool:
    names = parent(kernel_of(op)).attributes.get(DISABLE) or ()
    return any(name.value == automation for name in names)


def grid_of(kernel: tile.KernelOp) -> tuple[int | None, ...]:
    """The logical grid's three sizes, with None for dynamic ones."""
    sizes = [*kernel.grid, 1, 1][:3]
    return tuple(None if size < 0 else size for size in sizes)


def argument_attribute(value: ir.Value, name: str) -> ir.Attribute | None:
    """An attribute of a kernel argument; None too for any other value."""
    kernel = origin(value)
    if not isinstance(kernel, tile.KernelOp):
        return None
    attributes = kernel.arg_attrs[value.arg_number]
    return attributes[name] if name in attributes else None  # noqa: SIM401


@record
class Threads:
    """The threads `first` up to, not including, `last`."""

    first: int
    last: int

    @property
    def count(self) -> int:
        return self.last - self.first

    def holds(self, other: Threads) -> bool:
        return self.first <= other.first and other.last <= self.last

    def overlaps(self, other: Threads) -> bool:
        return self.first < other.last and other.first < self.last

    def in_units_of(self, size: int) -> bool:
        """Whether it consists of whole warps or warpgroups, given their size."""
        return self.first % size == 0 and self.last % size == 0

    def __str__(self) -> str:
        return f"threads {self.first} to {self.last - 1}"


def threads_inside(op: Op) -> Threads:
    """The threads that run the regions of `op`."""
    while not isinstance(op, tile.RoleOp | tile.KernelOp):
        op = parent(op)
    if isinstance(op, tile.KernelOp):
        return Threads(0, op.threads.value)
    return Threads(op.first.value, op.last.value)


def threads_of(op: Op) -> Threads:
    """The threads that run `op`."""
    return threads_inside(parent(op))


@record
class Carry:
    """One value that control flow carries: the operands that feed it and the values it becomes."""

    sources: tuple[tuple[Op, int], ...]
    targets: tuple[ir.Value, ...]

    @property
    def source_values(self) -> list[ir.Value]:
        return [op.operands[number] for op, number in self.sources]


def carries(op: Op) -> list[Carry]:
    """What an `scf` op, a role or a select passes on unchanged. Empty for other ops."""
    if isinstance(op, arith.SelectOp):
        return [Carry(((op, 1), (op, 2)), (op.result,))]
    if not isinstance(op, scf.ForOp | scf.IfOp | scf.WhileOp | tile.RoleOp):
        return []
    ends = [terminator(block) for block in blocks(op)]
    results = list(enumerate(op.results))
    if isinstance(op, scf.ForOp):
        carried = body(op).arguments
        return [Carry(((op, i + 3), (ends[0], i)), (carried[i + 1], r)) for i, r in results]
    if isinstance(op, scf.WhileOp):
        before, after = (body(op, region).arguments for region in (0, 1))
        return [Carry(((op, i), (ends[1], i)), (value,)) for i, value in enumerate(before)] + [
            Carry(((ends[0], i + 1),), (after[i], r)) for i, r in results
        ]
    return [Carry(tuple((end, i) for end in ends), (r,)) for i, r in results]


def controls(op: Op) -> list[ir.Value]:
    """The values that decide whether, and how often, the regions of `op` run."""
    if isinstance(op, scf.ForOp):
        return list(op.operands)[:3]
    if isinstance(op, scf.WhileOp):
        return [terminator(body(op)).operands[0]]
    return [op.operands[0]] if isinstance(op, scf.IfOp) else []


LOOPS = (scf.ForOp, scf.WhileOp)


def walk_of(kernel: tile.KernelOp) -> tile.WalkOp | None:
    return next((op for op in body(kernel).operations if isinstance(op, tile.WalkOp)), None)


def worker_of(op: Op) -> tile.WorkerIdOp | None:
    """Where a kernel, or a role, asks which worker it is, once its walk has been lowered."""
    for inner in body(op).operations:
        found = worker_of(inner) if isinstance(inner, tile.RoleOp) else inner
        if isinstance(found, tile.WorkerIdOp):
            return found
    return None


def is_persistent(kernel: tile.KernelOp) -> bool:
    """Whether a block that is launched may go through several logical ones."""
    grid = walk_of(kernel)
    return worker_of(kernel) is not None if grid is None else grid.policy.value != "hardware"


def in_authors_loop(op: Op) -> bool:
    """Whether one logical block may run `op` more than once."""
    return any(isinstance(o, LOOPS) and WORK_LOOP not in o.attributes for o in ancestors(op))
