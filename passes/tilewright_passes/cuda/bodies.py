"""Cuts the PTX that NVRTC made of some calls into pieces of inline PTX."""

from __future__ import annotations

import re

from ..records import record

_COMMENT = re.compile(r"//[^\n]*")
_HEADER = re.compile(r"^\.(?:version|target|address_size) .*$", re.MULTILINE)
_ENTRY = re.compile(r"\.visible \.entry tw_call(\d+)\(\)\s*\{")
_UNDEFINED = re.compile(r"^\.extern \.func\s*(?:\([^)]*\))?\s*(?!vprintf|__assertfail)(\w+)", re.M)
_DEFINED = re.compile(
    r"^(?:\.(?:visible|weak) )?"
    r"(?:\.func\s*(?:\([^)]*\))?|\.(?:global|const)(?:\s+(?:\.\w+|\d+))+)\s+([\w$]+)",
    re.MULTILINE,
)
_OWN_REGISTER = re.compile(r"%(?:p|rs|r|rd|rq|f|fd)(?=\d+\b|<)|%SPL?\b")
_INPUT = re.compile(r"mov\.b\d+ (%\w+), tw_in(\d+);")
_OUTPUT = re.compile(r"mov\.b\d+ tw_out(\d+), (%\w+);")
_WRITTEN = re.compile(r"(?:^|[;{}:])\s*(?:@!?[\w%]+\s+)?[a-z][\w.:]*\s+(\{[^}]*\}|[^,;\[]*)")
_ARITHMETIC = re.compile(
    r"(?:abs|add|and|bf[ei]|bfind|brev|clz|copysign|cos|cvt|div|dp[24]a|ex2|fma|lg2|lop3|mad|max|min|"
    r"mov|mul|mul24|neg|not|or|popc|prmt|rcp|rem|rsqrt|sad|selp|set|setp|sh[flr]|sin|slct|sqrt|sub|"
    r"tanh|testp|v(?:abs|add|avrg|max|min|set|sub)\w*|xor)\b|\.reg\b|$"
)


@record
class Body:
    """PTX that reads registers `tw_in<n>` and writes `tw_out<n>`, which it does not declare."""

    text: str

    def numbers(self, prefix: str) -> list[int]:
        return sorted(set(map(int, re.findall(rf"\b{prefix}(\d+)", self.text))))

    @property
    def is_arithmetic(self) -> bool:
        """Whether its results depend on its operands alone, and it does nothing else."""
        statements = (re.sub(r"^[\s{}]*(@\S+\s+)?", "", each) for each in self.text.split(";"))
        has_special = re.search(r"%(?!tw_)", self.text)
        return not has_special and all(map(_ARITHMETIC.match, statements))

    def without_unchanged(self, pairs: dict[int, int]) -> Body:
        """Drops each output that only passes on its input, and then the inputs that go unused."""
        inputs = {register: int(number) for register, number in _INPUT.findall(self.text)}
        rest = _OUTPUT.sub("", _INPUT.sub("", self.text))
        written = set(re.findall(r"%\w+", " ".join(_WRITTEN.findall(rest))))
        changed = {
            number
            for number, register in _OUTPUT.findall(self.text)
            if register in written or inputs.get(register, -1) != pairs.get(int(number))
        }
        text = _OUTPUT.sub(lambda move: move[0] * (move[1] in changed), self.text)
        used = set(re.findall(r"%\w+", _INPUT.sub("", text)))
        return Body(_INPUT.sub(lambda move: move[0] * (move[1] in used), text))


def split(ptx: str, prefix: str) -> tuple[dict[int, Body], str]:
    """The body of each `tw_call<n>`, and the functions and variables that they use.

    The names of those get `prefix`, and registers get names that hide none of LLVM's.
    """
    ptx = _HEADER.sub("", _COMMENT.sub("", ptx))
    if names := set(_DEFINED.findall(ptx)):
        ptx = re.sub(r"[\w$]+", lambda word: prefix * (word[0] in names) + word[0], ptx)
    definitions, *parts = _ENTRY.split(ptx)
    bodies = {}
    for number, text in zip(parts[::2], parts[1::2], strict=True):
        end = _closing_brace(text)
        bodies[int(number)], definitions = _body(text[:end]), definitions + text[end + 1 :]
    return bodies, definitions.strip()


def undefined_function(ptx: str) -> str | None:
    """One that is called, but only declared."""
    if (found := _UNDEFINED.search(ptx)) is None:
        return None
    names, rest = list[str](), found[1].removeprefix("_ZN").removeprefix("_Z")
    while mangled := re.match(r"\d+", rest):
        end = mangled.end() + int(mangled[0])
        names, rest = [*names, rest[mangled.end() : end]], rest[end:]
    return "::".join(names) or found[1]


def _closing_brace(text: str) -> int:
    depth = 1
    for brace in re.finditer("[{}]", text):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return len(text)


def _body(text: str) -> Body:
    text = _OWN_REGISTER.sub(lambda register: f"%tw_{register[0][1:]}", text)
    text = re.sub(r"\bret;\s*$", "", text)
    text, early = re.subn(r"\bret;", "bra tw_end;", text)
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    return Body("\n".join(lines + ["tw_end:"] * bool(early)))
