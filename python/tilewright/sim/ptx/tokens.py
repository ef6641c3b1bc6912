"""Splits PTX text into tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from tilewright.sim import _core
from tilewright.sim.ptx.syntax import PtxError

MAX_CHARACTERS = 32 << 20
MAX_NESTING = 64

_Item = TypeVar("_Item")


@functools.lru_cache(maxsize=4096)
def is_name(word: str) -> bool:
    return word.isascii() and (word[:1].isalpha() or word[:1] in ("%", "_", "$"))


def is_number(word: str) -> bool:
    return word.removeprefix(".")[:1].isdigit()


class Tokens(_core.Scanner):
    """A cursor over the tokens of a text. Comments, but for notes, and debug sections go."""

    def __init__(self, text: str, place: tuple[int, int, int] = (0, 1, 0)) -> None:
        if len(text) > MAX_CHARACTERS:
            raise PtxError(f"the text is longer than {MAX_CHARACTERS} characters", 1, 1)
        super().__init__(text, place, PtxError)
        self._depth = 0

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
            raise self.too_deep()
        self._depth += 1
        item = read()
        self._depth -= 1
        return item

    def too_deep(self) -> PtxError:
        return self.error(f"this is nested more than {MAX_NESTING} deep")

    def error(self, message: str) -> PtxError:
        return PtxError(message, *self.position())

    def expected(self, what: str) -> PtxError:
        word = self.peek()[:40]
        found = f"`{word}`" if word.isprintable() else ascii(word)
        return self.error(f"expected {what}, found {found if word else 'the end of the text'}")
