"""Removes one wait, fence or barrier at a time from a saved launch, and checks the rest again."""

import collections
import functools
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from tilewright import sim
from tilewright.sim.saved import Replay

from . import trace
from .harmless import why_harmless

# A reducing barrier gives a value, so it cannot be left out.
_REMOVABLE = (
    r"(?:bar|barrier)(?![\w.]*\.red)\.[\w.:]+|(?:fence|membar)\.[\w.:]+|griddepcontrol\.wait"
    r"|(?:mbarrier\.(?:try|test)_wait|(?:wgmma|tcgen05|cp\.async(?:\.bulk)?)\.(?:wait|fence))[\w.:]*"
)
_INSTRUCTION = re.compile(rf"//[^\n]*|(?<![\w.])(@!?[%\w]+\s+)?({_REMOVABLE})\s*([^;]*);")
_NO_VERDICT = ("too-many-errors", "unsupported")
_QUICK_BYTES = 1 << 20
ERROR, HARMLESS, WARNING, MISSED = "error", "harmless", "warning", "missed"
# The hardware or ptxas makes the wait or the fence that these miss, and libraries rely on it.
_TOLERATED = {"exit-before-store", "late-wgmma-fence", "tcgen05-wait"}


@dataclass(frozen=True)
class Removal:
    """An instruction, where it stands in the text, and what takes its place."""

    opcode: str
    line: int
    span: tuple[int, int]
    replacement: str


@dataclass(frozen=True)
class Outcome:
    """`found` has the rules that the mutant breaks, and `reason` why it is harmless.

    An error has no reason, unless the checker or the reason is wrong.
    """

    verdict: str
    launch: str
    line: int
    opcode: str
    found: str
    reason: str

    @property
    def is_tolerated(self) -> bool:
        return self.verdict == WARNING and set(self.found.split(", ")) <= _TOLERATED


def removals(ptx: str) -> Iterator[Removal]:
    line, counted = 1, 0
    for match in _INSTRUCTION.finditer(ptx):
        if opcode := match[2]:
            line, counted = line + ptx.count("\n", counted, match.start()), match.start()
            passes = f"{match[1] or ''}setp.eq.u32 {match[3].split(',')[0]}, 0, 0;"
            text = passes if opcode.startswith("mbarrier") else "{ }"
            yield Removal(opcode, line, match.span(), text + "\n" * match[0].count("\n"))


class Subject:
    """A launch to mutate. `previous` is the file of the launch before it."""

    def __init__(self, path: Path, previous: Path | None = None) -> None:
        self.launch, self._previous = sim.SavedLaunch(path), previous
        self._original = self.launch.run(workers=1)
        coverage = self._original.report.launches[0].coverage
        self._ran = {(place.ptx_line, place.instruction) for place in coverage.ran}

    def runs(self, removal: Removal) -> bool:
        return (removal.line, removal.opcode) in self._ran

    def judge(self, removal: Removal) -> Outcome:
        place = removal.line, removal.opcode
        ops = [op for op in self._trace.ops if (op.ptx_line, op.opcode) == place]
        reason = why_harmless(ops[0], self._trace, self.launch) if len(ops) == 1 else None
        verdict, found = self._run(removal)
        verdict = HARMLESS if reason and not found else verdict
        return Outcome(verdict, self.launch.path.name, *place, found, reason or "")

    def _run(self, removal: Removal) -> tuple[str, str]:
        ptx, (start, end), original = self.launch.ptx, removal.span, self._original
        after = None
        if removal.opcode == "griddepcontrol.wait" and self._previous:
            after = sim.SavedLaunch(self._previous)
            original = self.launch.run(after=after, workers=1)
        known = _findings(original)
        enough = sum(finding.severity == "error" for finding in original.report.findings) + 1
        with mock.patch("tilewright.sim.check.findings.MAX_FINDINGS", enough):
            text = ptx[:start] + removal.replacement + ptx[end:]
            mutant = self.launch.run(text, after=after, workers=1)
        rules = collections.defaultdict(set)
        for severity, rule, _ in _findings(mutant) - known:
            rules[severity].add(rule)
        if rules["error"]:
            return ERROR, ", ".join(sorted(rules["error"]))
        if rules["warning"]:
            return WARNING, ", ".join(sorted(rules["warning"]))
        is_same = all(map(np.array_equal, mutant.memory, original.memory))
        return MISSED, "" if is_same else "other results"

    @functools.cached_property
    def _trace(self) -> trace.Trace:
        return trace.record(lambda: self.launch.run(orders=1, workers=1))


def _findings(replay: Replay) -> set[tuple[str, str, tuple[int, ...]]]:
    return {
        (each.severity, each.rule, tuple(site.ptx_line for site in each.sites))
        for finding in replay.report.findings
        for each in finding.unfolded()
        if each.rule not in _NO_VERDICT
    }


def mutate(folder: Path, count: int, seed: int) -> list[Outcome]:
    """A uniform sample of the instructions that ran. One launch stands for each kernel."""
    paths, chosen = sorted(folder.glob("*.launch")), {}
    for path in sorted(paths, key=_fitness):
        launch = sim.SavedLaunch(path)
        chosen[launch.options["entry"], launch.ptx] = path
    pool = [(path, each) for (_, ptx), path in sorted(chosen.items()) for each in removals(ptx)]
    random.Random(seed).shuffle(pool)

    @functools.lru_cache(maxsize=8)
    def subject(path: Path) -> Subject:
        return Subject(path, _before(path, paths))

    outcomes: list[Outcome] = []
    for path, removal in pool:
        if len(outcomes) < count and subject(path).runs(removal):
            outcomes.append(subject(path).judge(removal))
    return sorted(outcomes, key=lambda each: (each.launch, each.line))


def _fitness(path: Path) -> int:
    """The largest launch that is still quick, or else the smallest."""
    size = path.stat().st_size
    return size if size <= _QUICK_BYTES else -size


def _before(path: Path, paths: Sequence[Path]) -> Path | None:
    """A file's name starts with its process and its number."""
    process = path.name.partition("-")[0]
    return max((p for p in paths if p < path and p.name.startswith(f"{process}-")), default=None)


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = collections.Counter(each.verdict for each in outcomes)
    matter, errors = len(outcomes) - counts[HARMLESS], counts[ERROR]
    tolerated = sum(each.is_tolerated for each in outcomes)
    shares = [f"{errors / n:.1%}" if n else "none" for n in (matter, matter - tolerated)]
    return (
        f"{len(outcomes)} mutants: {counts[HARMLESS]} harmless, {errors} errors, {tolerated} "
        f"tolerated, {counts[WARNING] - tolerated} other warnings, {counts[MISSED]} missed; "
        f"errors are {shares[0]} of those that matter, or {shares[1]} without the tolerated"
    )
