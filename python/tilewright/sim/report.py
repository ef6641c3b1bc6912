"""What a run found, as data, text and JSON."""

from __future__ import annotations

import dataclasses
import json
import linecache
import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from tilewright.sim.rules import RULES, Kind, Severity

Dim3 = tuple[int, int, int]
_MAX_LISTED = 4
_MAX_NAME_CHARACTERS = 80


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")

    def text(self) -> str:
        # The PTX may name anything, and reading a pipe or a device would never end.
        can_read = self.file in linecache.cache or os.path.isfile(self.file)
        return linecache.getline(self.file, self.line).rstrip() if can_read else ""


@dataclass(frozen=True)
class Label:
    """A name for a range of memory, or for a tile in registers, used in findings.

    | space | `start` is |
    |---|---|
    | "global" | the index of an argument |
    | "shared" | a byte offset in the dynamic pool; labels may overlap |
    | "tensor" | a byte offset in each lane of the block's allocation |
    | "registers" | not used: the tile is known by `written_at` |

    `element` turns a byte offset into text like "[3, 17]". `written_at` and `read_at` tell labels
    that overlap apart: if a source line is in any label's, it is in that of each that it accesses.
    """

    name: str
    space: str
    start: int = 0
    size_bytes: int = 0
    element: Callable[[int], str] | None = None
    written_at: Collection[SourceLine] = ()
    read_at: Collection[SourceLine] = ()


@dataclass(frozen=True)
class Site:
    """One instruction's part in a finding. `source` goes from its own line out to its callers'."""

    role: str
    instruction: str
    ptx_line: int
    source: tuple[SourceLine, ...]
    block: Dim3
    warps: tuple[int, ...]
    threads: str

    def __str__(self) -> str:
        lines = [f"  {self.role}: {self.threads} of block {self.block}"]
        lines.append(f"    PTX line {self.ptx_line}: {self.instruction}")
        for depth, place in enumerate(self.source):
            text = place.text().strip()
            prefix = "called from " if depth else ""
            short = str(place).removeprefix(os.path.join(os.getcwd(), ""))
            lines.append(f"    {prefix}{short}" + (f": {text}" if text else ""))
        return "\n".join(lines)


@dataclass(frozen=True)
class Place:
    """An instruction, whoever runs it."""

    instruction: str
    ptx_line: int
    source: tuple[SourceLine, ...]

    def __str__(self) -> str:
        name = ".".join(self.instruction.split(".")[:2])
        if not self.source:
            return f"{name} (PTX line {self.ptx_line})"
        # A library's wrapper of one instruction says less than who called it.
        callers = (place for place in self.source if place.file != self.source[0].file)
        ends = dict.fromkeys((self.source[0], next(callers, self.source[-1])))
        return f"{name} ({' from '.join(f'{os.path.basename(p.file)}:{p.line}' for p in ends)})"


@dataclass(frozen=True)
class Waiver:
    """Why a finding does not count. `origin` is the file and line of a suppression."""

    by: Literal["suppression", "baseline"]
    reason: str = ""
    origin: str = ""


@dataclass(frozen=True)
class Finding:
    """One defect. `count` says how many times it happened, here and at the `others`.

    The `others` are the further places at which a kernel gets the same warning.
    """

    kind: Kind
    severity: Severity
    message: str
    sites: tuple[Site, ...] = ()
    help: str = ""
    count: int = 1
    rule: str = ""
    kernel: str = ""
    fingerprint: str = ""
    tests: tuple[str, ...] = ()
    waiver: Waiver | None = None
    others: tuple[Finding, ...] = ()

    @staticmethod
    def of(rule: str, message: str, sites: tuple[Site, ...] = (), help: str = "") -> Finding:
        return Finding(RULES[rule].kind, RULES[rule].severity, message, sites, help, rule=rule)

    @property
    def file(self) -> str:
        """That of the kernel's own line at the last site, if there is one."""
        return next((site.source[-1].file for site in self.sites[::-1] if site.source), "")

    def unfolded(self) -> Iterator[Finding]:
        """One finding for each place."""
        own = self.count - sum(other.count for other in self.others)
        yield dataclasses.replace(self, count=own, others=())
        yield from self.others

    def __str__(self) -> str:
        repeats = f" ({self.count} times)" if self.count > 1 else ""
        rule = f" [{self.rule}]" if self.rule else ""
        lines = [f"{self.severity}: {self.kind}: {self.message}{repeats}{rule}"]
        lines += map(str, self.sites)
        if self.others:
            lasts = (other.sites[-1] for other in self.others if other.sites)
            places = dict.fromkeys(str(Place(s.instruction, s.ptx_line, s.source)) for s in lasts)
            lines.append(f"  and at {plural(len(self.others), 'other place')}: {listed(places)}")
        if tests := dict.fromkeys(test for each in self.unfolded() for test in each.tests):
            lines.append(f"  launched by: {listed(tests, 2)}")
        return "\n".join([*lines, f"  help: {self.help}"] if self.help else lines)


@dataclass(frozen=True)
class Sample:
    """The blocks that ran for a grid: its `first` so many, then the `others`.

    `waiting` of the others ran only until they waited for a block that was left out. `first`
    is 0 if the first cluster was cut short.
    """

    first: int
    others: tuple[Dim3, ...]
    waiting: int
    budget: int

    def __str__(self) -> str:
        if not self.first:
            return "the first, while it drew the grid's work from a counter"
        text = f"the first {self.first:,}"
        text += f", then {listed(list(map(str, self.others)))}" if self.others else ""
        cut = f"; {self.waiting:,} of those ran until they waited for a block that was left out"
        return text + cut * bool(self.waiting)


@dataclass(frozen=True)
class Coverage:
    """The synchronisation that `ran` or was `missed`, and the waits of pipelines, by whether their
    mbarriers `wrapped` into a second round. `code` tells a kernel's compiled variants apart."""

    code: str = ""
    ran: frozenset[Place] = frozenset()
    missed: frozenset[Place] = frozenset()
    wrapped: frozenset[Place] = frozenset()
    unwrapped: frozenset[Place] = frozenset()

    @staticmethod
    def merge(coverages: Iterable[Coverage]) -> Coverage:
        distinct = set(coverages)
        ran, missed = _merge_marks((each.code, each.ran, each.missed) for each in distinct)
        wraps = _merge_marks((each.code, each.wrapped, each.unwrapped) for each in distinct)
        return Coverage("", ran, missed, *wraps)


def _merge_marks(
    marks: Iterable[tuple[str, frozenset[Place], frozenset[Place]]],
) -> tuple[frozenset[Place], frozenset[Place]]:
    """What some launch did, and what none did. Between variants, the source line stands in."""
    variants: dict[str, tuple[set[Place], set[Place]]] = {}
    for code, did, did_not in marks:
        done, undone = variants.setdefault(code, (set(), set()))
        done |= did
        undone |= did_not
    settled: set[object] = set()
    for done, undone in variants.values():
        undone -= done
        lines = [{(p.instruction, p.source) for p in each if p.source} for each in (done, undone)]
        settled |= lines[0] - lines[1]
    wanting = (p for _, undone in variants.values() for p in undone)
    return (
        frozenset(p for done, _ in variants.values() for p in done),
        frozenset(p for p in wanting if (p.instruction, p.source) not in settled),
    )


@dataclass(frozen=True)
class Launch:
    """What was run. `chosen_blocks` is None when the whole grid was asked for."""

    entry: str
    grid: Dim3
    block: Dim3
    cluster: Dim3
    chosen_blocks: tuple[Dim3, ...] | None
    blocks_finished: int
    steps: int
    sample: Sample | None = None
    orders: int = 1
    has_stopped: bool = False
    test: str = ""
    coverage: Coverage = field(default=Coverage(), repr=False)

    @property
    def kernel(self) -> str:
        return plain_name(self.entry)

    @property
    def grid_blocks(self) -> int:
        return math.prod(self.grid)

    @property
    def blocks_asked(self) -> int:
        return self.grid_blocks if self.chosen_blocks is None else len(self.chosen_blocks)

    @property
    def is_computed(self) -> bool:
        """Whether every block ran to its end, so that the arrays hold the kernel's results."""
        return self.blocks_finished == self.grid_blocks and not self.has_stopped

    def __str__(self) -> str:
        text = f"{self.kernel}: ran {self.blocks_finished} of {plural(self.grid_blocks, 'block')}"
        text += f" of {plural(math.prod(self.block), 'thread')} in {plural(self.steps, 'step')}"
        if self.orders > 1:
            text += f", and then in {plural(self.orders - 1, 'other order')}"
        if self.chosen_blocks is not None:
            text += f"; only these were chosen: {', '.join(map(str, self.chosen_blocks))}"
        return text + (f"; sampled: {self.sample}" if self.sample else "")


@dataclass(frozen=True)
class Report:
    """The findings of one or more launches, errors first. The `waived` ones do not count."""

    findings: tuple[Finding, ...] = ()
    launches: tuple[Launch, ...] = ()
    waived: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no error. Warnings do not count."""
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def is_computed(self) -> bool:
        return all(launch.is_computed for launch in self.launches)

    @staticmethod
    def of(findings: Iterable[Finding], launches: Iterable[Launch] = ()) -> Report:
        """Folds the findings at one place, and then the warnings of one rule in one kernel."""
        by_place = _grouped((x for each in findings for x in each.unfolded()), _place)
        by_cause = _grouped(map(_summed, by_place), _cause)
        folded = [
            dataclasses.replace(
                first, count=first.count + sum(each.count for each in others), others=tuple(others)
            )
            for first, *others in sorted(by_cause, key=lambda group: group[0].severity)
        ]
        counted, waived = ([f for f in folded if bool(f.waiver) == flag] for flag in (False, True))
        return Report(tuple(counted), tuple(launches), tuple(waived))

    @staticmethod
    def merge(reports: Iterable[Report]) -> Report:
        """Joins reports, folding the findings that several launches share."""
        reports = list(reports)
        findings = (finding for each in reports for finding in (*each.findings, *each.waived))
        return Report.of(findings, (launch for each in reports for launch in each.launches))

    def to_data(self) -> dict[str, Any]:
        from tilewright.sim.summary import coverage_by_kernel

        def data(value: object) -> Any:
            if isinstance(value, frozenset):
                value = sorted(value, key=lambda place: (place.ptx_line, str(place)))
            if isinstance(value, tuple | list):
                return list(map(data, value))
            if not dataclasses.is_dataclass(value):
                return value
            shown = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.repr}
            shown |= {"is_computed": value.is_computed} if isinstance(value, Launch) else {}
            return {name: data(each) for name, each in shown.items()}

        coverage = [
            {"kernel": name, "never_ran": data(each.missed), "never_wrapped": data(each.unwrapped)}
            for name, each in coverage_by_kernel(self.launches).items()
        ]
        return {"ok": self.ok, "is_computed": self.is_computed, **data(self), "coverage": coverage}

    def to_json(self) -> str:
        return json.dumps(self.to_data(), indent=2)

    def __str__(self) -> str:
        from tilewright.sim.summary import coverage_lines, launch_lines

        summary = [*launch_lines(self.launches), *coverage_lines(self.launches), self._verdict()]
        return "\n\n".join([*map(str, self.findings), "\n".join(summary)])

    def _verdict(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        parts = [f"{plural(errors, 'error')}, {plural(len(self.findings) - errors, 'warning')}"]
        for by, words in (("suppression", "suppressed"), ("baseline", "in the baseline")):
            if count := sum(
                each.waiver is not None and each.waiver.by == by for each in self.waived
            ):
                parts.append(f"{count:,} {words}")
        if cut := sum(bool(each.sample) for each in self.launches):
            parts.append(f"{plural(cut, 'launch', 'launches')} sampled, with no result computed")
        if self.ok and (cut := sum(each.has_stopped for each in self.launches)):
            parts.append(f"{plural(cut, 'launch', 'launches')} stopped early, checked in part")
        return "; ".join(parts) if self.findings or parts[1:] else "clean: no findings"


def _grouped(
    findings: Iterable[Finding], key: Callable[[Finding], Hashable]
) -> list[list[Finding]]:
    groups: dict[Hashable, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(key(finding), []).append(finding)
    return list(groups.values())


def _place(finding: Finding) -> Hashable:
    places = frozenset(
        (site.source, site.instruction.partition(".")[0]) for site in finding.sites if site.source
    )
    name = finding.fingerprint or dataclasses.replace(finding, count=1)
    return name, places, finding.waiver


def _cause(finding: Finding) -> Hashable:
    if finding.severity == "error" or not finding.rule or finding.kind == "incomplete":
        return _place(finding)
    return finding.rule, plain_name(finding.kernel), finding.waiver


def _summed(same: list[Finding]) -> Finding:
    tests = tuple(dict.fromkeys(test for each in same for test in each.tests))
    return dataclasses.replace(same[0], count=sum(each.count for each in same), tests=tests)


def plain_name(entry: str) -> str:
    """`cub::Sort` for `_ZN3cub4SortILi8EEEvPi`: a C++ name without its templates and parameters."""
    names, at = [], len(found[0]) if (found := re.match(r"_ZN?L?", entry)) else len(entry)
    while length := re.compile(r"\d{1,4}").match(entry, at):
        at = length.end() + int(length[0])
        names.append(entry[length.end() : at])
        if not entry.startswith("_ZN"):
            break
    # Anonymous and inline namespaces are named after the build and the version.
    name = "::".join(each for each in names if not re.match(r"_GLOBAL__N|\w*_\d{5,}", each))
    return (name or entry)[:_MAX_NAME_CHARACTERS]


def listed(items: Collection[str], most: int = _MAX_LISTED) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(list(items)[:most]) + more


def plural(count: int, noun: str, nouns: str = "") -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"
