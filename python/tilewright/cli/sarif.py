"""A report as SARIF 2.1.0, which code-scanning services show at the lines of a change."""

from __future__ import annotations

import os
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tilewright.sim.report import Finding, Report, Site, SourceLine, plain_name
from tilewright.sim.rules import RULES
from tilewright.sim.summary import coverage_lines, launch_lines
from tilewright.sim.waivers import INSTALLED, checkout_of

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_MAX_RELATED = 100


def log(report: Report, subject: str, notes: Sequence[str], status: int) -> dict[str, Any]:
    """`subject` is the file or command that was checked. A finding with no line is put there."""
    root = checkout_of(Path.cwd()) or Path.cwd()
    places = _Places(root, subject)
    rules = [
        {
            "id": rule.name,
            "name": rule.name.title().replace("-", ""),
            **{key: {"text": rule.summary} for key in ("shortDescription", "fullDescription")},
            "help": {"text": rule.summary},
            "defaultConfiguration": {"level": rule.severity},
            "properties": {"tags": [rule.kind]},
        }
        for rule in RULES.values()
    ]
    lines = [*launch_lines(report.launches), *coverage_lines(report.launches), *notes]
    is_whole = all(
        each.kind != "incomplete" or each.severity != "error" for each in report.findings
    )
    invocation = {
        "executionSuccessful": is_whole and bool(report.launches) and status in (0, 1),
        "exitCode": status,
        "toolExecutionNotifications": [{"level": "note", "message": {"text": x}} for x in lines],
    }
    run = {
        "tool": {
            "driver": {"name": "Tilewright", "version": version("tilewright"), "rules": rules}
        },
        "originalUriBaseIds": {"%SRCROOT%": {"uri": root.as_uri().rstrip("/") + "/"}},
        "invocations": [invocation],
        "results": [_result(each, places) for each in (*report.findings, *report.waived)],
    }
    return {"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}


def _result(finding: Finding, places: _Places) -> dict[str, Any]:
    sites = [site for each in finding.unfolded() for site in each.sites][:_MAX_RELATED]
    related = [
        {
            "id": number,
            **places.location(finding, [site]),
            "message": {"text": f"{site.role}: {site.instruction}, by {site.threads}"},
        }
        for number, site in enumerate(sites, 1)
    ]
    # GitHub shows a related location only where the message links to it.
    links = [f"[{_escaped(s.role)}]({n})" for n, s in enumerate(finding.sites[:_MAX_RELATED], 1)]
    parts = [_escaped(finding.message), ", ".join(links), _escaped(finding.help)]
    result = {
        "ruleId": finding.rule,
        "ruleIndex": list(RULES).index(finding.rule),
        "level": finding.severity,
        "message": {"text": "\n".join(filter(None, parts))},
        "locations": [places.location(finding, finding.sites[::-1])],
        "relatedLocations": related,
        "occurrenceCount": finding.count,
        "partialFingerprints": {"tilewright/v1": finding.fingerprint or finding.rule},
        "suppressions": [],
        "properties": {"kernel": plain_name(finding.kernel), "tests": list(finding.tests)},
    }
    if waiver := finding.waiver:
        reason = waiver.reason or "in the baseline"
        result["suppressions"] = [{"kind": "external", "justification": reason}]
    return result


def _escaped(text: str) -> str:
    """Brackets would otherwise start a link."""
    return text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")


class _Places:
    def __init__(self, root: Path, subject: str) -> None:
        self._root, self._subject = root, subject

    def location(self, finding: Finding, sites: Sequence[Site]) -> dict[str, Any]:
        """The innermost line that is the project's own, or else the best there is."""
        lines = [place for site in sites for place in site.source]
        if self._subject.endswith(".ptx"):
            lines += [SourceLine(self._subject, site.ptx_line, 0) for site in sites]
        spare = [*(test.partition("::")[0] for test in finding.tests[:1]), self._subject]
        lines += [SourceLine(file, 1, 0) for file in spare]
        place = next((each for each in lines if self._is_own(Path(each.file).resolve())), lines[0])
        path = Path(place.file).resolve()
        artifact = {"uri": path.as_uri()}
        if path.is_relative_to(self._root):
            relative = quote(os.fsencode(path.relative_to(self._root)))
            artifact = {"uri": relative, "uriBaseId": "%SRCROOT%"}
        region = {"startLine": place.line} | ({"startColumn": place.column} if place.column else {})
        return {"physicalLocation": {"artifactLocation": artifact, "region": region}}

    def _is_own(self, path: Path) -> bool:
        is_inside = path.is_relative_to(self._root) and INSTALLED.isdisjoint(path.parts)
        return is_inside and os.path.isfile(path)
