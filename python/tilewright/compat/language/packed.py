"""TileLang's operations on pairs, and its loads and stores of a stated width."""

from __future__ import annotations

from typing import Any

import tilewright.language as T
from tilewright.language.buffers import Cell, cell_of
from tilewright.language.combiners import COMBINERS
from tilewright.language.packing import Lanes
from tilewright.language.places import refusal
from tilewright.language.regions import when
from tilewright.language.vectors import lanewise

_WIDTHS = {"g": (32, 64, 128, 256), "s": (32, 64, 128)}


def _run(place: Any, space: str, bits: int) -> tuple[Cell | Lanes, Any]:
    """The elements that fill these bits, and their type."""
    first = cell_of(place, "what is accessed")
    count, rest = divmod(bits, first.dtype.bits)
    if first.storage.space[0] != space or rest or first.dtype.lanes > 1:
        raise refusal(f"this cannot access {first.dtype} in {first.storage.space} memory")
    return Lanes(first, T.Ramp(0, 1, count)) if count > 1 else first, first.dtype.with_lanes(count)


def _accesses(space: str, bits: int) -> dict[str, Any]:
    words = T.uint32.with_lanes(bits // 32)

    def load(src: Any, pred: Any = True) -> Any:
        run, loaded = _run(src, space, bits)[0], T.alloc_var(words)
        with when(pred):
            loaded.write(T.reinterpret(run.read(), words))
        return loaded.read()

    def store(dst: Any, value: Any, pred: Any = True) -> None:
        run, dtype = _run(dst, space, bits)
        with when(pred):
            run.write(T.reinterpret(value, dtype))

    return {f"ld{space}{bits}": load, f"st{space}{bits}": store}


def _clamp_symmetric(x: Any, limit: Any) -> Any:
    size = COMBINERS["min"].keeping_nan().combine(T.abs(x), T.cast(limit, x.dtype))
    return T.cast(T.copysign(size, x), x.dtype)


NAMES: dict[str, Any] = {
    "add2": lanewise(lambda x, y: x + y),
    "sub2": lanewise(lambda x, y: x - y),
    "mul2": lanewise(lambda x, y: x * y),
    "fma2": lanewise(T.fma),
    "max2": lanewise(T.max),
    "min2": lanewise(T.min),
    "abs2": lanewise(T.abs),
    "fmul": lanewise(T.ieee_mul),
    "clamp_symmetric": lanewise(_clamp_symmetric),
}
for _space, _widths in _WIDTHS.items():
    for _bits in _widths:
        NAMES |= _accesses(_space, _bits)
