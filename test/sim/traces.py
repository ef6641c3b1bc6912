"""Records what each warp does in the simulator, to read a kernel's schedule off that."""

import collections
import dataclasses
import functools
import re
from contextlib import contextmanager
from unittest import mock

from tilewright import sim
from tilewright.sim import isa, program

_EVENTS = {
    "mma": r"wgmma\.commit_group",
    "wait": r"wgmma\.wait_group",
    "exp": r"ex2",
    "turn": r"bar(rier)?(\.cta)?\.arrive",
    "barrier": r"bar(rier)?(\.cta)?\.(sync|red)",
    "multicast": r"cp\.async\.bulk.*multicast",
    "async load": r"cp\.async\.(c[ag]|bulk(\.tensor\.\dd)?)\.shared",
    "load": r"ld\.global.*\.(v\d|[bu]16)",
    "fill": r"st\.shared.*\.(v\d|[bu]16)",
    "store": r"st\.global|cp\.async\.bulk(\.tensor\.\dd)?\.global",
}


@contextmanager
def tracing():
    """Gives a dictionary from a block's index and a warp to its events, each with its operands."""
    traces, decode = collections.defaultdict(list), isa.decode

    def traced(symbols, function, instruction, index):
        op = decode(symbols, function, instruction, index)
        kind = next((k for k, pattern in _EVENTS.items() if re.match(pattern, op.opcode)), None)

        def step(block, threads):
            for warp in threads.warps:
                traces[block.identity.index, warp].append((kind, instruction.operands))
            return op.step(block, threads)

        return dataclasses.replace(op, step=step) if kind else op

    with (
        mock.patch.object(isa, "decode", traced),
        mock.patch.object(program, "load", program.load.__wrapped__),
        mock.patch.object(sim, "run", functools.partial(sim.run, orders=1, workers=1)),
    ):
        yield traces


def main_loop_counts(trace):
    """How often a warp does each thing between two MMAs with no epilogue between them.

    A "drain" is a wait that leaves no MMA in flight, and a "hidden exp" runs while one is.
    """
    total, since, in_flight = collections.Counter(), None, 0
    for kind, operands in trace:
        if kind == "mma":
            total.update(since)
            since, in_flight = collections.Counter(), in_flight + 1
            continue
        if kind == "wait":
            before, in_flight = in_flight, min(in_flight, operands[0].value)
            kind = "drain" if before and not in_flight else kind
        elif kind == "exp" and in_flight:
            kind = "hidden exp"
        elif kind == "store":
            since = None
        if since is not None:
            since[kind] += 1
    return total
