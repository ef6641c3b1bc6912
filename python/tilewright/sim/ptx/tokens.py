"""Splits PTX text into tokens."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Callable
from typing import TypeVar

from tilewright.sim.ptx.syntax import PtxError

MAX_CHARACTERS = 32 << 20
MAX_NESTING = 64

_Item = TypeVar("_Item")

_TOKEN = re.compile(
    r"""\s* (?: //@sim\b | //[^\r\n]* | /\*.*?\*/ | \Z
      | \.section\b[^{}]*\{[^{}/]*(?:(?://[^\n]*\n|/(?!/))[^{}/]*)*\}
      | ( [A-Za-z_$%][\w$]*(?:(?:\.|::)\w+)*
        | \.[A-Za-z_]\w*(?:::\w+)*
        | 0[xXfFdDbB][0-9a-fA-F]+U? | (?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?U?
        | "(?:[^"\\\n]|\\.)*"
        | << | >> | /\* | \S ))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)


@functools.lru_cache(maxsize=4096)
def is_name(word: str) -> bool:
    return word.isascii() and (word[:1].isalpha() or word[:1] in ("%", "_", "$"))


def is_number(word: str) -> bool:
    return word.removeprefix(".")[:1].isdigit()


class Tokens:
    """A cursor over the tokens of a text. Comments, but for notes, and debug sections go."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise PtxError(f"the text is longer than {MAX_CHARACTERS} characters", 1, 1)
        self._line_starts = [0, *(match.end() for match in re.finditer("\r\n?|\n", text))]
        self._words: list[str] = []
        self._starts: list[int] = []
        self._at = self._depth = 0
        for match in _TOKEN.finditer(text):
            if word := match[1]:
                self._words.append(word)
                self._starts.append(match.start(1))
                if word in ("/*", '"', ".section"):
                    self._at = len(self._words) - 1
                    raise self.error(f"this `{word}` is never closed")
        self._words += ["", ""]
        self._starts += [len(text)] * 2

    def peek(self, ahead: int = 0) -> str:
        """The next token, which is empty at the end of the text."""
        return self._words[self._at + ahead]

    def take(self) -> str:
        word = self._words[self._at]
        if not word:
            raise self.error("the text ends in the middle of a statement")
        self._at += 1
        return word

    def accept(self, word: str) -> bool:
        if self._words[self._at] != word:
            return False
        self._at += 1
        return True

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.expected(f"`{word}`")

    def name(self) -> str:
        if not is_name(self.peek()):
            raise self.expected("a name")
        return self.take()

    def separated(self, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def enclosed(self, closing: str, item: Callable[[], _Item]) -> tuple[_Item, ...]:
        items = () if self.peek() == closing else self.separated(item)
        self.expect(closing)
        return items

    def nested(self, read: Callable[[], _Item]) -> _Item:
        if self._depth == MAX_NESTING:
            raise self.error(f"this is nested more than {MAX_NESTING} deep")
        self._depth += 1
        item = read()
        self._depth -= 1
        return item

    def position(self) -> tuple[int, int]:
        """The line and column of the next token, from 1."""
        start = self._starts[self._at]
        line = bisect.bisect_right(self._line_starts, start)
        return line, start - self._line_starts[line - 1] + 1

    def error(self, message: str) -> PtxError:
        return PtxError(message, *self.position())

    def expected(self, what: str) -> PtxError:
        word = self.peek()[:40]
        found = f"`{word}`" if word.isprintable() else ascii(word)
        return self.error(f"expected {what}, found {found if word else 'the end of the text'}")
