"""Diagnostics of a run: collecting them, printing them, and matching them to `expected-*`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence

from mlir import ir

from tilewright_ir.diagnostics import KernelError, Remark, Span, spans

from ..records import record

_UNNAMED = "-"
"""What MLIR calls the source of IR that it parses from a string."""
_EXPECTED = re.compile(
    r"expected-(error|warning|remark|note)(-re)? *"
    r"(?:@ *([+-]\d+|above|below|unknown))? *\{\{(.*)\}\}"
)


@record
class Message:
    severity: str
    text: str
    span: Span | None
    optional: bool = False
    """Whether `--verify-diagnostics` lets it go unmentioned."""

    def render(self, file: str, lines: Sequence[str]) -> str:
        span = self.span
        if span and span.file == _UNNAMED:
            span = dataclasses.replace(span, file=file)
        place = f"{span}:{span.column}" if span else file
        text = f"{place}: {self.severity}: {self.text}"
        if self.severity == "error" and span and span.file == file and 0 < span.line <= len(lines):
            text += f"\n{lines[span.line - 1]}\n{'^':>{span.column}}"
        return text


def from_mlir(diagnostic: ir.Diagnostic | ir.DiagnosticInfo) -> Iterator[Message]:
    text = str(diagnostic.message)
    if not text.startswith("see current operation"):
        yield Message(diagnostic.severity.name.lower(), text, _first(spans(diagnostic.location)))
    for note in diagnostic.notes:
        yield from from_mlir(note)


def from_error(error: KernelError) -> Iterator[Message]:
    span = _first(error.spans)
    yield Message("error", error.message, span)
    for note in (*error.notes, *([f"help: {error.help}"] if error.help else [])):
        yield Message("note", note, span, optional=True)


def from_remark(remark: Remark, optional: bool) -> Message:
    topic = remark.topic if remark.taken else f"{remark.topic}, declined"
    way_out = f"; help: {remark.help}" if remark.help and not remark.taken else ""
    return Message("remark", f"[{topic}] {remark.text}{way_out}", _first(remark.spans), optional)


def _first(places: Sequence[Span]) -> Span | None:
    return places[0] if places else None


@record
class _Expectation:
    severity: str
    pattern: re.Pattern[str]
    line: int | None
    failure: Message

    def matches(self, message: Message) -> bool:
        line = message.span.line if message.span else None
        same_place = (message.severity, line) == (self.severity, self.line)
        return same_place and self.pattern.search(message.text) is not None


def _expectations(file: str, lines: Sequence[str]) -> Iterator[_Expectation]:
    marked = {n: found for n, line in enumerate(lines, 1) if (found := _EXPECTED.search(line))}
    for number, found in marked.items():
        severity, is_regex, offset, text = found.groups()
        line: int | None = number
        if offset in ("above", "below"):
            others = range(number, 0, -1) if offset == "above" else range(number, len(lines) + 1)
            line = next((other for other in others if other not in marked), number)
        elif offset:
            line = None if offset == "unknown" else number + int(offset)
        parts = re.split(r"\{\{(.*?)\}\}", text) if is_regex else [text]
        pattern = "".join(f"(?:{p})" if i % 2 else re.escape(p) for i, p in enumerate(parts))
        span = Span(file, number, found.start() + 1, number, found.end() + 1)
        failure = Message("error", f'expected {severity} "{text}" was not produced', span)
        try:
            yield _Expectation(severity, re.compile(pattern), line, failure)
        except re.error as error:
            failure = Message("error", f"this regular expression is malformed: {error.msg}", span)
            yield _Expectation(severity, re.compile("(?!)"), line, failure)


def mismatches(messages: Sequence[Message], file: str, lines: Sequence[str]) -> list[Message]:
    """An error for each message that nothing expects, and for each expectation left unmet."""
    expected = list(_expectations(file, lines))
    unexpected = [
        Message("error", f"unexpected {message.severity}: {message.text}", message.span)
        for message in messages
        if not message.optional and not any(e.matches(message) for e in expected)
    ]
    return unexpected + [e.failure for e in expected if not any(map(e.matches, messages))]
