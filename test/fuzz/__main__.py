"""Tries a range of seeds in several processes, or replays and shrinks a saved kernel."""

import argparse
import collections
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


def _serve(connection):
    """Ends after a fault on a GPU, which leaves the context unusable."""
    while True:
        seed, target = connection.recv()
        signal.alarm(_TIMEOUT_SECONDS)
        connection.send(fault := find_fault(generate(seed, target), target))
        if fault and os.environ["TILEWRIGHT_BACKEND"] == "cuda":
            return


def _outcomes(jobs, processes):
    """Each job with its fault, if any. A crash or a hang costs one job and one process."""
    context, busy = multiprocessing.get_context("fork"), {}

    def start(job, worker=None):
        if worker is None:
            ours, theirs = context.Pipe()
            worker = ours, context.Process(target=_serve, args=(theirs,), daemon=True)
            worker[1].start()
            theirs.close()
        worker[0].send(job)
        busy[worker[0]] = worker, job

    for _, job in zip(range(processes), jobs, strict=False):
        start(job)
    while busy:
        for connection in wait(busy):
            worker, job = busy.pop(connection)
            try:
                fault = connection.recv()
            except EOFError:
                worker[1].join()
                fault = Fault(f"the process ended with {worker[1].exitcode}", "")
            yield job, fault
            following = next(jobs, None)
            if fault or following is None:
                worker[1].terminate()
            if following is not None:
                start(following, None if fault else worker)


def _campaign(options):
    first, _, last = options.seeds.partition(":")
    deadline, targets = time.monotonic() + options.seconds, options.target
    seeds = range(int(first), int(last or int(first) + 1))
    jobs = ((n, targets[n % len(targets)]) for n in seeds if time.monotonic() < deadline)
    passed, kinds = collections.Counter(), collections.defaultdict(list)
    for (seed, target), fault in _outcomes(jobs, options.processes):
        if fault is None:
            passed[target] += 1
            continue
        print(f"seed {seed} for {target}: {fault.kind}", flush=True)
        kinds[fault.kind].append(seed)
        options.keep.mkdir(parents=True, exist_ok=True)
        (options.keep / f"{target}-{seed}.py").write_text(generate(seed, target))
        (options.keep / f"{target}-{seed}.txt").write_text(fault.details)
    print(f"{passed.total()} passed {dict(passed)}, {sum(map(len, kinds.values()))} failed")
    for kind, failed in kinds.items():
        print(f"  {kind}: {' '.join(map(str, failed))}")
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
        help="seeds take turns among several",
    )
    parser.add_argument("--backend", choices=("sim", "cuda"), default="sim")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no seed later")
    parser.add_argument("--keep", type=Path, default="build/fuzz", help="where failing kernels go")
    parser.add_argument("--shrink", action="store_true", help="cut a kept kernel down, in place")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tilewright-cache-") as cache:
        os.environ.update(TILEWRIGHT_CACHE_DIR=cache, TILEWRIGHT_BACKEND=options.backend)
        if (path := Path(options.seeds)).suffix != ".py":
            return _campaign(options)
        named = path.name.partition("-")[0]
        return _replay(path, named if named in TARGETS else options.target[0], options.shrink)


if __name__ == "__main__":
    sys.exit(main())
