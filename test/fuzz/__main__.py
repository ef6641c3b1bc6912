"""Tries a range of seeds in several processes, or replays and shrinks a saved kernel."""

import argparse
import collections
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

from tilewright_ir.targets import DEFAULT_TARGET, TARGETS

from .generator import generate
from .shrink import shrink
from .trial import Fault, find_fault

_TIMEOUT_SECONDS = 300


def _serve(connection, assembles):
    while True:
        seed, target = connection.recv()
        signal.alarm(_TIMEOUT_SECONDS)
        connection.send(find_fault(generate(seed, target), target, assembles(seed)))


def _freeze():
    """The workers' collectors need not go through the modules that they inherit."""
    gc.freeze()
    gc.set_threshold(50_000)


def _outcomes(seeds, targets_of, processes, assembles):
    """Each seed and target with its fault, if any. A crash or a hang costs one of them.

    One worker takes a seed through its targets, so that it runs the reference once.
    """
    context, busy = multiprocessing.get_context("fork"), {}

    def start(jobs, worker=None):
        if not jobs:
            if (seed := next(seeds, None)) is None:
                return worker and worker[1].terminate()
            jobs = [(seed, target) for target in targets_of(seed)]
        if worker is None:
            ours, theirs = context.Pipe()
            worker = ours, context.Process(target=_serve, args=(theirs, assembles), daemon=True)
            worker[1].start()
            theirs.close()
        worker[0].send(jobs[0])
        busy[worker[0]] = worker, jobs

    for _ in range(processes):
        start([])
    while busy:
        for connection in wait(busy):
            worker, jobs = busy.pop(connection)
            try:
                fault = connection.recv()
            except EOFError:
                worker[1].join()
                fault = Fault(f"the process ended with {worker[1].exitcode}", "")
            yield jobs[0], fault
            if fault:
                # A fault on a GPU leaves the context unusable.
                worker[1].terminate()
            start(jobs[1:], None if fault else worker)


def _campaign(options):
    first, _, last = options.seeds.partition(":")
    deadline = time.monotonic() + options.seconds
    seeds = range(int(first), int(last or int(first) + 1))
    seeds = (seed for seed in seeds if time.monotonic() < deadline)
    passed, kinds = collections.Counter(), collections.defaultdict(list)
    _freeze()

    def targets_of(seed):
        return [options.target[seed % len(options.target)]] if options.deal else options.target

    def assembles(seed):
        return seed % options.assemble_every == 0

    for (seed, target), fault in _outcomes(seeds, targets_of, options.processes, assembles):
        if fault is None:
            passed[target] += 1
            continue
        print(f"seed {seed} for {target}: {fault.kind}", flush=True)
        kinds[fault.kind].append(f"{target}-{seed}")
        options.keep.mkdir(parents=True, exist_ok=True)
        (options.keep / f"{target}-{seed}.py").write_text(generate(seed, target))
        (options.keep / f"{target}-{seed}.txt").write_text(fault.details)
    print(f"{passed.total()} passed {dict(passed)}, {sum(map(len, kinds.values()))} failed")
    for kind, failed in kinds.items():
        print(f"  {kind}: {' '.join(failed)}")
    return bool(kinds)


def _replay(path, target, shrinks):
    source = path.read_text()
    if (fault := find_fault(source, target)) is None:
        print(f"{path} passes")
        return False
    if shrinks:
        kind = fault.kind
        source = shrink(source, lambda s: getattr(find_fault(s, target), "kind", None) == kind)
        path.write_text(source)
        fault = find_fault(source, target)
        print(source)
    print(fault.details)
    return True


def main():
    parser = argparse.ArgumentParser(prog="PYTHONPATH=test python -m fuzz", description=__doc__)
    parser.add_argument("seeds", help="SEED, FIRST:END, or a kernel that an earlier run kept")
    parser.add_argument(
        "--target",
        nargs="+",
        choices=TARGETS,
        default=[DEFAULT_TARGET],
        help="every seed runs on each of them",
    )
    parser.add_argument("--deal", action="store_true", help="give each seed to one target in turn")
    parser.add_argument("--backend", choices=("sim", "cuda"), default="sim")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no seed later")
    parser.add_argument(
        "--assemble-every",
        type=int,
        default=1,
        metavar="N",
        help="ask ptxas for its notes only on every Nth seed",
    )
    parser.add_argument("--keep", type=Path, default="build/fuzz", help="where failing kernels go")
    parser.add_argument("--shrink", action="store_true", help="cut a kept kernel down, in place")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tilewright-cache-") as cache:
        os.environ.update(TILEWRIGHT_CACHE_DIR=cache, TILEWRIGHT_BACKEND=options.backend)
        os.environ.setdefault("TILEWRIGHT_VERIFY", "1")
        if (path := Path(options.seeds)).suffix != ".py":
            return _campaign(options)
        named = path.name.partition("-")[0]
        return _replay(path, named if named in TARGETS else options.target[0], options.shrink)


if __name__ == "__main__":
    sys.exit(main())
