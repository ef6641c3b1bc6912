"""Reads a suppression file. Each entry is a line: `RULE [kernel=GLOB] [source=GLOB] -- reason`."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from tilewright.cli import files
from tilewright.cli.check_options import UsageError
from tilewright.sim.rules import RULES
from tilewright.sim.waivers import NEVER_WAIVED, Suppression

_FORM = "RULE [kernel=GLOB] [source=GLOB] -- reason"


def read(path: Path) -> Iterator[Suppression]:
    for number, line in enumerate(re.split(r"\r\n?|\n", files.read_text(path)), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                yield _entry(line, f"{path}:{number}")
            except ValueError as error:
                raise UsageError(f"{path}:{number}: {error}") from None


def _entry(line: str, origin: str) -> Suppression:
    head, *reason = re.split(r"\s--\s", line, maxsplit=1)
    if not "".join(reason).strip() or not head.strip():
        raise ValueError(f"an entry needs a rule and a reason: {_FORM}")
    rule, *words = shlex.split(head)
    globs: dict[str, str] = {}
    for word in words:
        key, _, glob = word.partition("=")
        if key not in ("kernel", "source") or not glob:
            raise ValueError(f"expected kernel=GLOB or source=GLOB, not {word!r}")
        if key in globs:
            raise ValueError(f"{key} is given twice; write an entry for each")
        globs[key] = glob
    source = globs["source"].removeprefix("./") if "source" in globs else None
    entry = Suppression(rule, globs.get("kernel"), source, reason[0].strip(), origin)
    if rule in NEVER_WAIVED:
        raise ValueError(f"{rule} cannot be suppressed")
    if not any(map(entry.covers, RULES)):
        close = "".join(f" (did you mean {x}?)" for x in difflib.get_close_matches(rule, RULES, 1))
        raise ValueError(f"there is no rule {rule!r}{close}; --list-rules lists them")
    return entry
