"""Decides which findings a suppression file or a baseline accepts."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from tilewright.sim.report import Finding, SourceLine, Waiver, plain_name

STOPPED = "stopped-early"
"""Only a suppression that spells this rule accepts it, since it means that code went unchecked."""
NEVER_WAIVED = ("too-many-errors", "interrupted")
INSTALLED = frozenset(("site-packages", "dist-packages"))


@dataclass(frozen=True)
class Suppression:
    """`rule`, `kernel` and `source` are globs. `origin` is the file and line of the entry."""

    rule: str
    kernel: str | None
    source: str | None
    reason: str
    origin: str

    def matches(self, finding: Finding) -> bool:
        names = finding.kernel, plain_name(finding.kernel)
        places = (each for site in finding.sites for p in site.source for each in _spellings(p))
        return (
            (self.rule == STOPPED if finding.rule == STOPPED else self.covers(finding.rule))
            and (self.kernel is None or any(fnmatchcase(name, self.kernel) for name in names))
            and (self.source is None or any(fnmatchcase(each, self.source) for each in places))
        )

    def covers(self, rule: str) -> bool:
        return rule not in NEVER_WAIVED and fnmatchcase(rule, self.rule)


@dataclass(frozen=True)
class Waivers:
    suppressions: tuple[Suppression, ...] = ()
    # The `identity` of each finding in it.
    baseline: frozenset[tuple[str, str]] = frozenset()
    # The folders that may be the project's top, if it is no Git checkout.
    roots: tuple[Path, ...] = ()
    is_writing_baseline: bool = False

    def waiver(self, finding: Finding) -> Waiver | None:
        for each in self.suppressions:
            if each.matches(finding):
                return Waiver("suppression", each.reason, each.origin)
        if finding.kind == "incomplete":
            return None
        is_known = self.is_writing_baseline or self.identity(finding) in self.baseline
        return Waiver("baseline") if is_known else None

    def identity(self, finding: Finding) -> tuple[str, str]:
        """The fingerprint, and the file as any copy of the project would name it."""
        if not finding.file:
            return finding.fingerprint, ""
        path = Path(finding.file).resolve()
        tops = (
            next((each for each in path.parents if each.name in INSTALLED), None),
            checkout_of(path.parent),
            next((each for each in path.parents if each in self.roots), path.parent),
        )
        return finding.fingerprint, path.relative_to(next(filter(None, tops))).as_posix()


def checkout_of(folder: Path) -> Path | None:
    return next((x for x in (folder, *folder.parents) if os.path.exists(x / ".git")), None)


def _spellings(place: SourceLine) -> Iterator[str]:
    """Every end of the path, with the line and without."""
    parts = os.path.abspath(place.file).split(os.sep)
    for tail in (os.sep.join(parts[start:]) for start in range(len(parts))):
        yield from (tail, f"{tail}:{place.line}")
