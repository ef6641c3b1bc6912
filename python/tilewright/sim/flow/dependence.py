"""Which instructions of a kernel some values can steer, read from its text. It errs towards all."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable

from tilewright.sim.machine.op import Op
from tilewright.sim.program import Program

_LOADS = ("ld", "ldu", "atom", "ldmatrix")
_STORES = ("st", "atom", "red", "stmatrix")
_SPACES = ("global", "shared", "local", "param", "const")


@functools.lru_cache(maxsize=8)
def steered_by_memory(program: Program) -> tuple[set[int], set[int]]:
    """The ops whose address, and those whose running, may depend on what global memory holds."""
    reached = _reached(program, ["global"])
    addressed = {op.index for op in program.ops if not reached.isdisjoint(_address(op))}
    return addressed, _controlled(program, reached)


def steered_by(program: Program, sources: Iterable[Op]) -> set[int]:
    """The ops whose running may depend on the results of these."""
    return _controlled(program, _reached(program, [r.id for op in sources for r in op.writes]))


def _address(op: Op) -> list[int]:
    if op.family in _STORES:
        return [base.id for _, base, _ in op.pointers]
    is_access = op.family in (*_LOADS, "cp", "index", "map")
    return [register.id for register in op.reads] if is_access else []


def _spaces(op: Op) -> list[str]:
    named = [word.partition(":")[0] for word in op.opcode.split(".")]
    return [space for space in _SPACES if space in named] or list(_SPACES[:3])


def _reached(program: Program, sources: Collection[int | str]) -> set[int | str]:
    """The registers, by id, and the state spaces to which the values in `sources` can flow."""
    flows: dict[object, list[object]] = collections.defaultdict(list)
    has_called = False
    for op in program.ops:
        family = op.family
        inputs: list[object] = [register.id for register in op.reads]
        outputs: list[object] = [register.id for register in op.writes]
        has_called |= family == "call" and op.index >= program.start
        # Until it calls a function, all that a kernel can find in that space is its arguments.
        reads_argument = ".param" in op.opcode and op.index >= program.start and not has_called
        if family in _LOADS and not reads_argument:
            inputs += _spaces(op)
        if family in _STORES:
            outputs += _spaces(op)
        if family == "cp" and ".global" in op.opcode:
            flows["global"].append("shared")
        if family in ("wgmma", "tcgen05"):
            inputs += ["shared"]
        for each in inputs:
            flows[each].append(op)
        flows[op] = outputs
    reached: set[object] = set()
    pending: list[object] = list(sources)
    while pending:
        if (each := pending.pop()) not in reached:
            reached.add(each)
            pending += flows[each]
    return {each for each in reached if isinstance(each, int | str)}


def _controlled(program: Program, reached: Collection[int | str]) -> set[int]:
    """A branch decides over what ranks from it up to where its sides meet, or over its loop."""
    ranks = program.ranks
    in_order = sorted(program.ops, key=lambda op: ranks[op.index])
    controlled, stretches = set(), []
    for position, op in enumerate(in_order):
        if op.guard is None or op.guard.register.id not in reached:
            continue
        controlled.add(op.index)
        if op.family in ("ret", "exit"):
            stretches.append((ranks[op.index], len(ranks)))
        elif op.jumps and op.family != "call":
            ends = [ranks[op.index], *_next_ranks(program, op)]
            low, high = min(ends), max(ends)
            for inner in (in_order[n] for n in range(position + 1, len(in_order))):
                if ranks[inner.index] >= high:
                    break
                # A loop that starts before the branch runs again only if the branch lets it.
                beyond = _next_ranks(program, inner)
                is_exit_test = ranks[inner.index] + 1 == high and inner.jumps
                low = min([low, *beyond]) if is_exit_test else low
                high = max([high, *beyond])
            stretches.append((low, high))
    covered = bytearray(len(ranks))
    for low, high in stretches:
        covered[low:high] = b"\1" * (high - low)
    return controlled | {op.index for op in in_order if covered[ranks[op.index]]}


def _next_ranks(program: Program, op: Op) -> list[int]:
    return [program.ranks[index] for index in op.successors if index < len(program.ops)]
