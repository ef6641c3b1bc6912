"""Reads and writes a baseline: the findings that a project has accepted for now."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from tilewright.cli import files
from tilewright.cli.check_options import UsageError
from tilewright.sim.report import Finding
from tilewright.sim.waivers import Waivers

_FORMAT, _VERSION = "tilewright-baseline", 1


def read(path: Path) -> frozenset[tuple[str, str]]:
    try:
        data = json.loads(files.read_text(path))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}:{error.lineno}: this is not JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        data = None
    if not isinstance(data, dict) or data.get("format") != _FORMAT:
        raise UsageError(f"{path} is no baseline; write one with --write-baseline")
    if (version := data.get("version")) != _VERSION:
        raise UsageError(
            f"{path} is a baseline of version {version!r}, and this Tilewright reads version "
            f"{_VERSION}; write it again with --write-baseline"
        )
    if not isinstance(entries := data.get("findings"), list):
        raise UsageError(f'{path} has no list of "findings"')
    known = set()
    for number, entry in enumerate(entries, 1):
        match entry:
            case {"fingerprint": str(fingerprint), "file": str(file)}:
                known.add((fingerprint, file))
            case _:
                raise UsageError(f'{path}: finding {number} needs a "fingerprint" and a "file"')
    return frozenset(known)


def write(path: Path, waived: Iterable[Finding], waivers: Waivers) -> int:
    """Gives the number of entries. They have no line numbers or sizes, so a diff shows news."""
    entries = {}
    for finding in waived:
        if finding.waiver and finding.waiver.by == "baseline":
            fingerprint, file = waivers.identity(finding)
            code = sorted({site.source[-1].text().strip() for site in finding.sites if site.source})
            entry = {"rule": finding.rule, "file": file, "fingerprint": fingerprint, "code": code}
            entries[file, finding.rule, fingerprint] = entry
    findings = [entries[key] for key in sorted(entries)]
    files.write_json(path, {"format": _FORMAT, "version": _VERSION, "findings": findings})
    return len(findings)
