"""Hopper's warpgroup product. All four warps of a warpgroup run each of these together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright_ir.targets import WGMMA_MAX_COLUMNS

from ..buffers import Buffer
from ..casts import cast, reinterpret
from ..dtypes import boolean, float32, uint32, uint64
from ..places import refusal
from ..scalars import static_int
from .inline import names, one_of, registers, run, update, wait_for, word

_FAMILIES = {("f16",): 16, ("bf16",): 16, ("tf32",): 8, ("e4m3", "e5m2"): 32, ("s8", "u8"): 32}
"""The types that can be multiplied with each other, and the K of one instruction."""
_HALF_DEPTH = 16
A_WORDS = 4
_MAX_SUMS = WGMMA_MAX_COLUMNS // 2


def wgmma_fence(*rows: Any) -> None:
    """Goes between other accesses to registers and a `wgmma_mma` on them. Pass those rows."""
    wait_for("wgmma.fence.sync.aligned;", rows, "wgmma")


@dataclass(frozen=True)
class Wgmma:
    """All that the name and the constant operands of one instruction say."""

    sums: int
    types: tuple[str, str]
    depth: int
    flips: tuple[bool, bool]
    signs: tuple[int, int]

    @staticmethod
    def of(
        sums: int,
        a_type: str,
        b_type: str,
        a_major: str,
        b_major: str,
        negates_a: bool = False,
        negates_b: bool = False,
    ) -> Wgmma:
        a_type = one_of(a_type, (name for family in _FAMILIES for name in family), "the type of A")
        family = next(family for family in _FAMILIES if a_type in family)
        b_type = one_of(b_type, family, f"beside {a_type}, the type of B")
        orders = ("k", "mn") if _FAMILIES[family] == _HALF_DEPTH else ("k",)
        flip_a, flip_b = (
            one_of(major, orders, f"here the order of {name}") == "mn"
            for name, major in (("A", a_major), ("B", b_major))
        )
        signs = -1 if negates_a else 1, -1 if negates_b else 1
        kind = Wgmma(sums, (a_type, b_type), _FAMILIES[family], (flip_a, flip_b), signs)
        if sums % 4 or not 0 < sums <= _MAX_SUMS:
            raise kind.wrong_sums()
        if kind.sum_type == "s32" and -1 in signs:
            raise refusal("a wgmma of integers cannot negate an operand")
        return kind

    @property
    def sum_type(self) -> str:
        return "s32" if self.types[0] in ("s8", "u8") else "f32"

    @property
    def shape(self) -> str:
        return f"m64n{2 * self.sums}k{self.depth}"

    def wrong_sums(self) -> Exception:
        rule = f"a multiple of 4 numbers of type {self.sum_type}, up to {_MAX_SUMS}"
        return refusal(f"the sums are {rule}")

    def text(self, a_in_registers: bool) -> str:
        """Its operands are the sums, A, B and whether to accumulate."""
        if a_in_registers and self.flips[0]:
            raise refusal("here the order of A is one of 'k', not 'mn'")
        a, count = 2 * self.sums, A_WORDS if a_in_registers else 1
        fields = [names(0, self.sums), names(a, count) if a_in_registers else f"${a}"]
        fields += [f"${a + count}", f"${a + count + 1}"]
        fields += map(str, self.signs if self.sum_type == "f32" else ())
        flips = self.flips[a_in_registers:] if self.depth == _HALF_DEPTH else ()
        fields += (str(int(flip)) for flip in flips)
        types = ".".join((self.sum_type, *self.types))
        return f"wgmma.mma_async.sync.aligned.{self.shape}.{types} {', '.join(fields)};"


def wgmma_mma(
    sums: Any,
    a: Any,
    b: Any,
    a_type: str,
    b_type: str | None = None,
    *,
    accumulate: Any = True,
    a_major: str = "k",
    b_major: str = "k",
) -> None:
    """Starts a product of 64 rows, with two columns for each element of the local row `sums`.

    `b` is a descriptor. `a` is one too, or a local row of four words.
    """
    cells = registers(sums, "the sums")
    kind = Wgmma.of(len(cells), a_type, b_type or a_type, a_major, b_major)
    if (cells[0].dtype is float32) != (kind.sum_type == "f32"):
        raise kind.wrong_sums()
    if in_registers := isinstance(a, Buffer):
        left = [reinterpret(cell.read(), uint32) for cell in registers(a, "A")]
        if len(left) != A_WORDS:
            raise refusal(f"A in registers is {A_WORDS} words, not {len(left)}")
    else:
        left = [word(a, "a descriptor", uint64)]
    operands = *left, word(b, "a descriptor", uint64), cast(accumulate, boolean)
    update(kind.text(in_registers), cells, "wgmma", *operands)


def wgmma_commit() -> None:
    run("wgmma.commit_group.sync.aligned;", (), "wgmma")


def wgmma_wait(pending: int = 0, *rows: Any) -> None:
    """Waits until at most `pending` groups are unfinished. Pass the sums that are read next."""
    count = static_int(pending, "the number of groups", 0)
    wait_for(f"wgmma.wait_group.sync.aligned {count};", rows, "wgmma")
