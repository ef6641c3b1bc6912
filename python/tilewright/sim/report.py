"""What a run found, as data, text and JSON."""

from __future__ import annotations

import dataclasses
import json
import linecache
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tilewright.sim.rules import RULES, Kind, Severity

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f":{self.column}" if self.column else "")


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
            # The PTX may name anything, and reading a pipe or a device would never end.
            can_read = os.path.isfile(place.file) or place.file in linecache.cache
            text = linecache.getline(place.file, place.line).strip() if can_read else ""
            prefix = "called from " if depth else ""
            lines.append(f"    {prefix}{place}" + (f": {text}" if text else ""))
        return "\n".join(lines)


@dataclass(frozen=True)
class Finding:
    """One defect. `count` says how many times it happened at the same source lines."""

    kind: Kind
    severity: Severity
    message: str
    sites: tuple[Site, ...] = ()
    help: str = ""
    count: int = 1
    rule: str = ""

    @staticmethod
    def of(rule: str, message: str, sites: tuple[Site, ...] = (), help: str = "") -> Finding:
        return Finding(RULES[rule].kind, RULES[rule].severity, message, sites, help, rule=rule)

    def __str__(self) -> str:
        repeats = f" ({self.count} times)" if self.count > 1 else ""
        lines = [f"{self.severity}: {self.kind}: {self.message}{repeats}", *map(str, self.sites)]
        return "\n".join([*lines, f"  help: {self.help}"] if self.help else lines)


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

    def __str__(self) -> str:
        total = self.grid[0] * self.grid[1] * self.grid[2]
        threads = self.block[0] * self.block[1] * self.block[2]
        text = f"{self.entry}: ran {self.blocks_finished} of {plural(total, 'block')}"
        text += f" of {plural(threads, 'thread')} in {plural(self.steps, 'step')}"
        if self.chosen_blocks is not None:
            text += f"; only these were chosen: {', '.join(map(str, self.chosen_blocks))}"
        return text


@dataclass(frozen=True)
class Report:
    """The findings of one or more launches, errors first."""

    findings: tuple[Finding, ...] = ()
    launches: tuple[Launch, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there is no error. Warnings do not count."""
        return all(finding.severity != "error" for finding in self.findings)

    @staticmethod
    def merge(reports: Iterable[Report]) -> Report:
        """Joins reports, folding the findings that several launches share."""
        folded: dict[Finding, int] = {}
        launches: list[Launch] = []
        for report in reports:
            launches += report.launches
            for finding in report.findings:
                key = dataclasses.replace(finding, count=1)
                folded[key] = folded.get(key, 0) + finding.count
        findings = [dataclasses.replace(key, count=count) for key, count in folded.items()]
        return Report(tuple(sorted(findings, key=lambda f: f.severity)), tuple(launches))

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **dataclasses.asdict(self)}, indent=2)

    def __str__(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        verdict = f"{plural(errors, 'error')}, {plural(len(self.findings) - errors, 'warning')}"
        summary = [*map(str, self.launches), verdict if self.findings else "clean: no findings"]
        return "\n\n".join([*map(str, self.findings), "\n".join(summary)])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
