"""Runs a kernel: checks the launch, binds its arguments and collects the report."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim import arguments, collector, coverage, limits, program, recorder, saving, stream
from tilewright.sim.allocations import Allocation, Allocations
from tilewright.sim.check.findings import Findings
from tilewright.sim.fresh import Fresh
from tilewright.sim.isa import special
from tilewright.sim.machine.journal import Journal
from tilewright.sim.machine.memory import Pager
from tilewright.sim.machine.pointers import Memory, Pointers
from tilewright.sim.machine.scheduler import Machine
from tilewright.sim.machine.shape import Dims, Shape, dim3, indices
from tilewright.sim.machine.shuffle import Shuffle
from tilewright.sim.machine.trail import Trail
from tilewright.sim.machine.workers import Workers
from tilewright.sim.names import Names
from tilewright.sim.program import Program
from tilewright.sim.progress import showing
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Dim3, Label, Launch, Report, Sample
from tilewright.sim.reruns import Reruns
from tilewright.sim.review import Review
from tilewright.sim.sampling import Sampler
from tilewright.sim.variables import Variables


@collector.running_seldom()
def run(
    ptx: str | bytes,
    args: Sequence[object] | bytes,
    *,
    grid: Dims,
    block: Dims,
    shared_bytes: int = 0,
    entry: str | None = None,
    cluster: Dims | None = None,
    cooperative: bool | None = None,
    sm_count: int = limits.DEFAULT_SM_COUNT,
    blocks: Iterable[Dims] | None = None,
    step_limit: int = limits.DEFAULT_STEP_LIMIT,
    budget: int | None = None,
    orders: int | None = None,
    workers: int | None = None,
    dependent: bool | None = None,
    labels: Sequence[Label] = (),
    spellings: Mapping[str, str] | None = None,
    fresh: Sequence[Fresh] = (),
    allocations: Allocations | Iterable[Allocation | Array] | None = None,
    variables: Variables | None = None,
    pager: Pager | None = None,
    memory: Memory | None = None,
    progress: bool | None = None,
) -> Report:
    """Runs a kernel on the CPU, in place on its arrays, and reports what is wrong with it.

    Args:
        ptx: The text of a PTX module.
        args: One for each parameter: a NumPy array (a pointer to its first element), a
            `TensorMap`, a number, bytes, or a tuple of these for a struct. Or the bytes of all.
        grid, block: One to three sizes each.
        shared_bytes: The dynamic shared memory of a block.
        entry: The kernel's name, if the module has several.
        cluster: The size of a cluster, if the kernel has no `.reqnctapercluster`.
        cooperative: Whether the blocks may synchronise as a grid. By default, if they try to.
        sm_count: The number of SMs, which bounds how many blocks can wait for one another.
        blocks: Runs only these blocks, with the rest of their clusters.
        step_limit: The instructions that one block may run before it counts as endless.
        budget: Runs only a sample of a grid that would take more steps than this.
        orders: In how many orders of blocks and atomics to run a kernel that can tell them apart.
            By default two, and three if its threads can wait for a value in memory.
        workers: The most processes that share a long launch. By default, one for each core.
        dependent: Whether it may start before the last launch ends. By default, if it waits for it.
        labels: Names for memory, used in findings.
        spellings: How the kernel's language writes the PTX that a finding's help may name.
        fresh: The arrays among the arguments that started with no contents.
        allocations: The memory that addresses in the arguments, or in other memory, lead to.
        variables: The module's variables, if they are to outlive the launch.
        pager: Is told of each access to an array before it is made, to fill in those bytes.
        memory: Gives the bytes at a host address that the kernel reads and makes a tensor of.
        progress: Whether long runs show their progress. By default they do on a terminal.

    Raises:
        LaunchError: If the PTX is malformed, or the driver would refuse the launch.
    """
    blocks, step_limit = recorder.chosen_blocks(blocks), recorder.option("step_limit", step_limit)
    orders, workers = recorder.option("orders", orders), recorder.option("workers", workers)
    budget = recorder.option("budget", budget) if blocks is None else None
    if not isinstance(ptx, str | bytes):
        raise LaunchError(f"the PTX must be text, not {type(ptx).__name__}")
    if not isinstance(args, Sequence) or isinstance(args, str):
        raise LaunchError(f"args must be a list, not {type(args).__name__}")
    if not isinstance(entry, str | None):
        raise LaunchError(f"entry must be a name, not {entry!r}")
    if not isinstance(labels, Sequence) or not all(isinstance(each, Label) for each in labels):
        raise LaunchError(f"labels must be a list of Label, not {labels!r}")
    if not isinstance(spellings, Mapping | None):
        raise LaunchError(f"spellings must be a dict, not {type(spellings).__name__}")
    if not isinstance(fresh, Sequence) or not all(isinstance(each, Fresh) for each in fresh):
        raise LaunchError(f"fresh must be a list of Fresh, not {fresh!r}")
    text = ptx.decode(errors="replace") if isinstance(ptx, bytes) else ptx
    table = _table(text, allocations, variables)
    kernel = program.load(text, entry, variables)
    directives = kernel.entry.directives
    syncs_grid = special.syncs_grid(kernel.registers)
    shape = Shape(
        dim3("grid", grid),
        dim3("block", block),
        dim3("cluster", directives.get("reqnctapercluster", 1) if cluster is None else cluster),
        _count("shared_bytes", shared_bytes, least=0),
        _count("sm_count", sm_count),
        syncs_grid if cooperative is None else bool(cooperative),
    )
    if broken := list(shape.broken_rules(directives, kernel.dynamic_offset)):
        raise LaunchError("\n  ".join([f"{kernel.entry.name} cannot be launched:", *broken]))
    if shape.cooperative:  # Its blocks wait for each other, so none can be left out.
        blocks = budget = None
    if blocks is None and budget is None:
        check_whole_grid(kernel.entry.name, shape.grid)
    chosen = None if blocks is None else _chosen_clusters(shape, blocks)
    step_limit = _count("step_limit", step_limit)
    orders = None if orders is None else _count("orders", orders)
    budget = None if budget is None else _count("budget", budget)
    workers = None if workers is None else _count("workers", workers)

    def new_machine(program: Program, findings: Findings) -> Machine:
        windows = arguments.bind(kernel.symbols, args, labels, fresh, pager, table)
        names, trail = Names(kernel.symbols, labels), Trail(bytearray(len(kernel.ops)))
        pointers = Pointers(windows, memory)
        return Machine(program, shape, windows, names, step_limit, pointers, findings, trail)

    def rerun(
        program: Program, findings: Findings, shuffle: Shuffle | None, only: set[Dim3] | None
    ) -> Machine:
        again = new_machine(program, findings)
        again.windows.on_open = machine.windows.on_open
        again.shuffle, again.prints, again.journal = shuffle, False, Journal(math.inf)
        try:
            some = only and [each for each in chosen or indices(shape.clusters) if each in only]
            _execute(again, some or chosen, None if some else budget, on_progress)
        finally:
            again.journal.swap()
        return again

    review = Review(kernel.entry.name, kernel, spellings)
    machine = new_machine(kernel, Findings(review))
    if dependent is None:
        dependent = any(op.opcode == "griddepcontrol.wait" for op in kernel.ops)
    machine.prerequisites.running = stream.running() if dependent else []
    listed = None if chosen is None else tuple(b for at in chosen for b in shape.blocks_of(at))

    def so_far() -> Launch:
        sizes = shape.grid, shape.block, shape.cluster
        done = machine.blocks_finished, machine.steps
        return Launch(kernel.entry.name, *sizes, listed, *done, test=review.test)

    options = dataclasses.asdict(shape) | {"entry": kernel.entry.name, "budget": budget}
    options["dependent"] = dependent
    options["blocks"] = chosen and [shape.blocks_of(index)[0] for index in chosen]
    with (
        saving.if_asked(text, args, options, fresh, machine.windows, variables),
        showing(so_far, review.launch_id, progress) as on_progress,
        np.errstate(all="ignore"),
    ):
        total = math.prod(shape.clusters) if chosen is None else len(chosen)
        machine.workers = Workers(lambda: chosen or indices(shape.clusters), total, workers)
        with contextlib.closing(machine.workers):
            sample = _execute(machine, chosen, budget, on_progress)
        orders = Reruns(machine, rerun).finish(1 if sample else orders)
    stream.add(machine, (args, table), recorder.is_listening())
    launch = dataclasses.replace(
        so_far(),
        sample=sample,
        orders=orders,
        has_stopped=machine.has_stopped,
        coverage=coverage.measure(kernel, machine.trail),
    )
    report = review.report(machine.findings.collect(), launch)
    recorder.publish(report, review.launch_id)
    return report


def _execute(
    machine: Machine, chosen: list[Dim3] | None, budget: int | None, on_progress: Callable[[], None]
) -> Sample | None:
    clusters = indices(machine.shape.clusters) if chosen is None else chosen
    return (machine if budget is None else Sampler(machine, budget)).run(clusters, on_progress)


def check_whole_grid(name: str, grid: Sequence[int]) -> None:
    """Refuses a grid that has too many blocks to run them all."""
    if (count := math.prod(grid)) > limits.MAX_BLOCKS:
        raise LaunchError(
            f"{name} cannot be simulated: its grid {tuple(grid)} has {count:,} blocks, and the "
            f"simulator runs at most {limits.MAX_BLOCKS:,}; choose some with `blocks=` of "
            "`tw.check` or `tw.sim.recording`, or with `--only`"
        )


def _table(ptx: str, allocations: object, variables: Variables | None) -> Allocations | None:
    if variables is not None:
        if not isinstance(variables, Variables) or variables.ptx != ptx:
            raise LaunchError("variables must be the Variables of the same PTX")
        if allocations is not None and allocations is not variables.allocations:
            raise LaunchError("variables must be made with the same Allocations as the launch has")
        return variables.allocations
    if allocations is None or isinstance(allocations, Allocations):
        return allocations
    if not isinstance(allocations, Iterable) or isinstance(allocations, np.ndarray):
        raise LaunchError(f"allocations must be a list, not {type(allocations).__name__}")
    return Allocations(allocations)


def _count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise LaunchError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _chosen_clusters(shape: Shape, blocks: Iterable[Dims]) -> list[Dim3]:
    if not isinstance(blocks, Iterable):
        raise LaunchError(f"blocks must be a list of block indices, not {blocks!r}")
    chosen = [dim3("a chosen block", block, fill=0) for block in blocks]
    if not chosen:
        raise LaunchError("no block is chosen, so nothing would be checked")
    for block in chosen:
        if any(index >= size for index, size in zip(block, shape.grid, strict=True)):
            raise LaunchError(f"the chosen block {block} is outside the grid {shape.grid}")
    return list(dict.fromkeys(map(shape.cluster_of, chosen)))
