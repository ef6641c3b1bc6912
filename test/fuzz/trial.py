"""Compiles and runs one kernel, and says what is wrong with the outcome."""

import functools
import linecache
import os
import random
import re
import traceback
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

import numpy as np

import tilewright as tw
from tilewright.runtime import cache
from tilewright.sim.machine.scheduler import Machine
from tilewright_passes.transform.schedule import schedule_loops
from tilewright_passes.transform.schedule.modulo import Schedule

from .reference import interpret, numpy_type

_STEP_LIMIT = 8_000_000
"""Updates that collide run in one thread, and in nested loops can pass the usual limit."""
_GUARD = 64
"""How many elements lie on each side of a tensor."""
_GUARD_VALUE = 5
"""What those elements, and any between its rows, must still hold after the kernel."""


@dataclass(frozen=True)
class Fault:
    kind: str
    """Equal for faults that probably have one cause."""
    details: str


def _fault(headline, details):
    return Fault(re.sub(r"\d+", "N", headline.strip().partition("\n")[0])[:110], details)


def _placed(values, parameter, offset):
    """A view that holds the values, and the larger array that it lies in."""
    dtype = numpy_type(parameter.dtype)
    strides = parameter.strides or [step // values.itemsize for step in values.strides]
    reach = sum((size - 1) * step for size, step in zip(values.shape, strides, strict=True)) + 1
    backing = np.full(reach + offset + 2 * _GUARD, _GUARD_VALUE, dtype)
    steps = [step * dtype.itemsize for step in strides]
    view = np.ndarray(values.shape, dtype, backing, (_GUARD + offset) * dtype.itemsize, steps)
    view[...] = values
    return view, backing


@functools.lru_cache(maxsize=1)
def _function(source):
    name, namespace = "kernel.py", {}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), namespace)
    return namespace["main"]


def _drawing(seed):
    """Stands in for the scheduler's choice, with any valid schedule of up to three stages."""
    rng = random.Random(seed)

    def draw(kernel, search):
        statements = search.graph.statements
        for _ in range(10):
            count = rng.randint(1, 2 if search.graph.guard is None else 1)
            cuts = [search.delayed([rng.choice(statements)]) for _ in range(count)]
            stages = {each: sum(each in cut for cut in cuts) for each in statements}
            order = search.ordered(stages, rng.sample(statements, len(statements)))
            if (schedule := Schedule(stages, order)).broken_edge(search.graph) is None:
                return search.estimate(schedule)
        return search.serial

    return draw


def _backwards(machine, clusters, on_progress, run=Machine.run):
    run(machine, list(clusters)[::-1], on_progress)


def _applying(settings):
    """With a `SCHEDULE`, loops get the random valid schedule of that seed.

    `BACKWARDS` starts the last block first, so that another is the last to finish a shared tile.
    """
    stack = ExitStack()
    stack.enter_context(mock.patch.dict(os.environ, TILEWRIGHT_SIM_SMS=str(settings["SMS"])))
    if seed := settings.get("SCHEDULE"):
        stack.enter_context(mock.patch.object(schedule_loops, "_fastest", _drawing(seed)))
        stack.enter_context(mock.patch.object(cache, "_enabled", False))
    if settings.get("BACKWARDS"):
        stack.enter_context(mock.patch.object(Machine, "run", _backwards))
    return stack


def find_fault(source, target, assembles=True):
    """None if all is well. It runs on the GPU if there is one for the target.

    Unless it `assembles`, a run in the simulator spares the time of `ptxas`, and misses its notes.
    A random schedule may well be slow, so its notes do not count.
    """
    outcome = interpret(source)
    settings, arguments, backings = outcome.settings, dict(outcome.before), {}
    assembles = assembles and not settings.get("SCHEDULE")

    def place(name, values):
        return _placed(values, outcome.parameters[name], settings["OFFSETS"].get(name, 0))

    for name in outcome.after:
        arguments[name], backings[name] = place(name, outcome.before[name])
    try:
        with _applying(settings):
            kernel = tw.compile(_function(source), target=target, pass_configs=settings["OPTIONS"])
            with tw.sim.recording(step_limit=_STEP_LIMIT) as reports:
                kernel(*arguments.values())
            notes = assembles and kernel.variant_for(*arguments.values()).resources.notes
    except tw.Error as error:
        return _fault(str(error).rpartition("error: ")[2], traceback.format_exc(limit=0))
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1].name
        return _fault(f"{type(error).__name__} in {where}: {error}", traceback.format_exc(-8))
    if findings := (report := tw.sim.Report.merge(reports)).findings:
        return _fault(findings[0].kind, str(report))
    for name, values in outcome.after.items():
        got, wanted = (a.astype(np.float64) for a in (backings[name], place(name, values)[1]))
        if (got != wanted).any():
            wrong = np.argwhere(arguments[name].astype(np.float64) != values)
            shown = [
                f"{list(i)} is {arguments[name][i]}, not {values[i]}"
                for i in map(tuple, wrong[:6].tolist())
            ]
            count = f"{len(wrong)} of the {values.size} elements of `{name}` are wrong"
            return Fault("wrong result", "\n".join([count, *shown]))
    return _fault(notes[0], "\n".join(notes)) if notes else None
