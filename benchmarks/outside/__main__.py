"""Checks other people's programs, unmodified, with one `tilewright check` command each.

Run it as `python -m benchmarks.outside`. It needs no GPU. Each module of `suites/` lists its
`PROGRAMS`, and what they need from the package index is installed once, at pinned versions.
"""

import argparse
import collections
import contextlib
import ctypes
import dataclasses
import importlib
import json
import os
import pkgutil
import resource
import shlex
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from . import mutants, suites
from .programs import Cache, Program, Unavailable

_SET_CHILD_SUBREAPER = 36


def all_programs() -> list[Program]:
    names = [f"{suites.__name__}.{each.name}" for each in pkgutil.iter_modules(suites.__path__)]
    return [program for name in names for program in importlib.import_module(name).PROGRAMS]


def check(program: Program, cache: Cache, folder: Path) -> bool:
    """Runs a program, prints its row and tells whether it went as expected."""
    command = program.prepare(cache)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    variables = {
        "TILEWRIGHT_TARGET": program.target,
        "PYTHONPATH": os.pathsep.join(map(str, command.python_path)),
        **command.environment,
    }
    tilewright = Path(sys.executable).with_name("tilewright")
    words = [str(tilewright), "check", "--json", "--full", "--keep-going"]
    words += ["--save-launches", str(folder), "--", *map(str, command.words)]
    before = _children_seconds()
    with (folder / "log.txt").open("w") as log:
        print(shlex.join([*map("=".join, variables.items()), *words]), file=log, flush=True)
        done = subprocess.run(
            words,
            env=os.environ | variables,
            cwd=command.folder or folder,
            stdout=subprocess.PIPE,
            stderr=log,
        )
    (folder / "report.json").write_bytes(done.stdout)
    report = json.loads(done.stdout or '{"findings": [], "launches": []}')
    rules = collections.defaultdict(set)
    for finding in report["findings"]:
        rules[finding["severity"]].add(finding["rule"])
    # With --keep-going no error raises, so the program itself fails only on wrong results.
    has_failed = report.get("command_status") != 0
    if has_failed or not report["launches"] or rules["error"] - set(program.known_errors):
        verdict = f"FAILED, see {folder}"
    else:
        verdict = "right, with known errors" if rules["error"] else "right"
    found = "; ".join(f"{each}s: {', '.join(sorted(rules[each]))}" for each in rules if rules[each])
    launches, seconds = len(report["launches"]), _children_seconds() - before
    print(f"{program.name:<44}{launches:>5} launches{seconds:>6.0f} s  {verdict}  {found}")
    return not verdict.startswith("FAILED")


def mutate(folder: Path, count: int, seed: int) -> list[mutants.Outcome]:
    """Prints the mutants of a program's saved launches that are no errors, and keeps them all."""
    if not any(folder.glob("*.launch")):
        raise Unavailable("no launch of it is saved")
    outcomes = mutants.mutate(folder, count, seed)
    listed = [dataclasses.asdict(each) for each in outcomes]
    (folder / "mutants.json").write_text(json.dumps(listed, indent=1))
    print(f"  {mutants.summary(outcomes)}")
    for each in outcomes:
        place = f"{each.launch}:{each.line} {each.opcode}"
        if each.verdict in (mutants.WARNING, mutants.MISSED):
            print(f"    {each.verdict}: {place} {each.found}")
        elif each.found and each.reason:
            print(f"    disputed: {place} {each.found}, though {each.reason}")
    return outcomes


def _children_seconds() -> float:
    """A C++ program's simulator outlives it by a moment, and is then this process's child."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _checkout(text: str) -> tuple[str, Path]:
    name, _, folder = text.partition("=")
    if not folder or not Path(folder).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FOLDER, with a folder that exists")
    return name, Path(folder).resolve()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.outside", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which programs, as in 'cub/*'")
    parser.add_argument("--list", action="store_true", help="only name the programs")
    parser.add_argument(
        "--mutants", type=int, default=0, metavar="N", help="also try N mutants of each program"
    )
    parser.add_argument("--seed", type=int, default=0, help="chooses the mutants")
    parser.add_argument(
        "--saved", action="store_true", help="mutate the launches of the last run, and run nothing"
    )
    parser.add_argument(
        "--cache",
        type=Path,
        default=Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tw-outside"),
        help="where packages, logs and saved launches are kept (default: %(default)s)",
    )
    parser.add_argument(
        "--checkout",
        type=_checkout,
        action="append",
        default=[],
        metavar="NAME=FOLDER",
        help="your own copy of a repository whose programs are in no package",
    )
    options = parser.parse_args()
    chosen = [p for p in all_programs() if any(fnmatchcase(p.name, x) for x in options.patterns)]
    if not chosen:
        parser.error("no program matches; --list names them")
    if options.list:
        print(*(program.name for program in chosen), sep="\n")
        return 0
    sys.stdout.reconfigure(line_buffering=True)
    cache, outcomes = Cache(options.cache.resolve(), dict(options.checkout)), []
    mutated: list[mutants.Outcome] = []
    for program in chosen:
        folder = cache.root / "runs" / program.name
        try:
            if options.saved:
                print(program.name)
            else:
                outcomes.append(check(program, cache, folder))
            if options.mutants:
                mutated += mutate(folder, options.mutants, options.seed)
        except Unavailable as reason:
            print(f"{program.name:<44}skipped: {reason}")
    if not options.saved:
        skipped = len(chosen) - len(outcomes)
        print(f"{sum(outcomes)} of {len(outcomes)} as expected, {skipped} skipped")
    if mutated:
        print(mutants.summary(mutated))
        reasons = (each.reason for each in mutated if each.verdict == mutants.HARMLESS)
        for reason, count in collections.Counter(reasons).most_common():
            print(f"{count:>6} harmless: {reason}")
    return 0 if (outcomes or mutated) and all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
