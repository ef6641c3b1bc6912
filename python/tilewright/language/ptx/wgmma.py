"""Hopper's warpgroup product. All four warps of a warpgroup run each of these together."""

from __future__ import annotations

from typing import Any

from ..buffers import Buffer
from ..casts import cast, reinterpret
from ..dtypes import boolean, float32, uint32, uint64
from ..places import refusal
from ..scalars import static_int
from .inline import names, one_of, registers, run, update, wait_for, word

_FAMILIES = {("f16",): 16, ("bf16",): 16, ("tf32",): 8, ("e4m3", "e5m2"): 32, ("s8", "u8"): 32}
"""The types that can be multiplied with each other, and the K of one instruction."""
_A_WORDS = 4
_MAX_SUMS = 128


def wgmma_fence(*rows: Any) -> None:
    """Goes between other accesses to registers and a `wgmma_mma` on them. Pass those rows."""
    wait_for("wgmma.fence.sync.aligned;", rows, "wgmma")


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
    a_type = one_of(a_type, (name for family in _FAMILIES for name in family), "the type of A")
    family = next(family for family in _FAMILIES if a_type in family)
    b_type = one_of(b_type or a_type, family, f"beside {a_type}, the type of B")
    cells, is_float = registers(sums, "the sums"), "s8" not in family
    count, sum_type = len(cells), "f32" if is_float else "s32"
    if count % 4 or count > _MAX_SUMS or (cells[0].dtype is float32) != is_float:
        raise refusal(f"the sums are a multiple of 4 numbers of type {sum_type}, up to {_MAX_SUMS}")
    if in_registers := isinstance(a, Buffer):
        left = [reinterpret(cell.read(), uint32) for cell in registers(a, "A")]
        if len(left) != _A_WORDS:
            raise refusal(f"A in registers is {_A_WORDS} words, not {len(left)}")
    else:
        left = [word(a, "a descriptor", uint64)]
    is_half = _FAMILIES[family] == 16
    flips = [
        one_of(major, ("k", "mn")[: 1 + can_flip], f"here the order of {name}") == "mn"
        for name, major, can_flip in (
            ("A", a_major, is_half and not in_registers),
            ("B", b_major, is_half),
        )
    ]
    first = 2 * count
    fields = [names(0, count), names(first, _A_WORDS) if in_registers else f"${first}"]
    fields += [f"${first + len(left)}", f"${first + len(left) + 1}", *["1", "1"] * is_float]
    fields += [str(int(flip)) for flip in flips[in_registers:]] * is_half
    shape = f"m64n{2 * count}k{_FAMILIES[family]}"
    text = f"wgmma.mma_async.sync.aligned.{shape}.{sum_type}.{a_type}.{b_type} {', '.join(fields)};"
    update(text, cells, "wgmma", *left, word(b, "a descriptor", uint64), cast(accumulate, boolean))


def wgmma_commit() -> None:
    run("wgmma.commit_group.sync.aligned;", (), "wgmma")


def wgmma_wait(pending: int = 0, *rows: Any) -> None:
    """Waits until at most `pending` groups are unfinished. Pass the sums that are read next."""
    count = static_int(pending, "the number of groups", 0)
    wait_for(f"wgmma.wait_group.sync.aligned {count};", rows, "wgmma")
