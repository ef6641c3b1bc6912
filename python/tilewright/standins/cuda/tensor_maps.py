"""The driver's functions that encode tensor maps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import LaunchError
from tilewright.sim.tma import driver
from tilewright.standins.cuda.errors import Failure, invalid
from tilewright.standins.cuda.session import Int, Session, api

_MAP = "128s"
_MAX_RANK = 5


def _store(session: Session, out: int, encode: Callable[..., bytes], *arguments: Any) -> None:
    try:
        session.process.put(out, _MAP, encode(*arguments))
    except Failure:
        raise
    except LaunchError as error:
        raise invalid(str(error)) from None


def _list(session: Session, address: int, count: int, kind: str) -> tuple[int, ...]:
    return session.process.get(address, f"{count}{kind}") if count > 0 else ()


def _tensor(session: Session, rank: int, dims: int, strides: int) -> list[tuple[int, ...]]:
    if not 1 <= rank <= _MAX_RANK:
        raise invalid(f"the rank is {rank}, and must be 1 to {_MAX_RANK}")
    return [_list(session, dims, rank, "Q"), _list(session, strides, rank - 1, "Q")]


@api("cuTensorMapEncodeTiled")
def _encode_tiled(
    session: Session, out: int, data_type: Int, rank: Int, address: int, dims: int, strides: int,
    box: int, steps: int, interleave: Int, swizzle: Int, promotion: Int, fill: Int,
) -> None:  # fmt: skip
    lists = _tensor(session, rank, dims, strides)
    lists += [_list(session, box, rank, "I"), _list(session, steps, rank, "I")]
    modes = interleave, swizzle, promotion, fill
    _store(session, out, driver.encode_tiled, data_type, address, *lists, *modes)


@api("cuTensorMapEncodeIm2col")
def _encode_im2col(
    session: Session, out: int, data_type: Int, rank: Int, address: int, dims: int, strides: int,
    lower: int, upper: int, channels: Int, pixels: Int, steps: int,
    interleave: Int, swizzle: Int, promotion: Int, fill: Int,
) -> None:  # fmt: skip
    lists = _tensor(session, rank, dims, strides)
    lists += [_list(session, corner, rank - 2, "i") for corner in (lower, upper)]
    rest = channels, pixels, _list(session, steps, rank, "I"), interleave, swizzle, promotion, fill
    _store(session, out, driver.encode_im2col, data_type, address, *lists, *rest)


@api("cuTensorMapReplaceAddress")
def _replace_address(session: Session, out: int, address: int) -> None:
    _store(session, out, driver.replace_address, *session.process.get(out, _MAP), address)
