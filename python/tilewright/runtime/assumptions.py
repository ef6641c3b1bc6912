"""Finds what the kernels of a call may assume about its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tilewright.program import Program, TensorParam
from tilewright.runtime import magnitudes
from tilewright.runtime.binding import Bound
from tilewright.runtime.compiler import Assumptions
from tilewright.runtime.magnitudes import Magnitudes
from tilewright.runtime.views import Fresh, Geometry
from tilewright.symbolic import any_of, because, maximum, minimum
from tilewright_ir.targets import VECTOR_BYTES
from tilewright_ir.types import innermost_dim

ByKernel = tuple[tuple[str, Assumptions], ...]

_MAX_STRIDE_BYTES = 2**40
_MAX_SIZE = 2**31


def usual(program: Program) -> ByKernel:
    """What holds of fresh arrays of round sizes, whose innermost stride is one element."""
    aligned = {
        param.name
        for param in _tensors(program)
        if not any(isinstance(size, int) and size == 0 for size in param.shape)
        and (not param.strides or isinstance(param.strides[_innermost(param)], int))
    }
    return by_kernel(program, aligned, (), magnitudes.usual(program))


def by_kernel(
    program: Program,
    aligned: Collection[str],
    aliased: Collection[str],
    found: Sequence[Magnitudes],
) -> ByKernel:
    """`aligned` names tensors, and `aliased` kernels. `found` has an entry for each kernel."""
    return tuple(
        (
            call.symbol,
            Assumptions(
                tuple(index for index, name in enumerate(call.arguments) if name in aligned),
                call.symbol in aliased,
                own,
            ),
        )
        for call, own in zip(program.calls, found, strict=True)
    )


def aligned(bound: Bound, addresses: Mapping[str, int]) -> list[str]:
    """The tensors that get `tile.aligned`."""

    def is_aligned(param: TensorParam) -> bool:
        faults = irregularities(param, bound.geometries[param.name], addresses[param.name])
        rule = f"the address, rows and strides of `{param.name}` must be multiples of 16 bytes"
        with because(rule):
            return not any_of(holds for holds, _ in faults)

    return [param.name for param in _tensors(bound.program) if is_aligned(param)]


def aliased(
    bound: Bound, written: Mapping[str, Collection[str]], addresses: Mapping[str, int]
) -> list[str]:
    """The kernels in which a tensor that they may write, as `written` says, overlaps another."""
    reaches = {name: each.reach_bytes for name, each in bound.geometries.items()}

    def overlap(a: str, b: str) -> Any:
        at, other = addresses[a], addresses[b]
        if isinstance(at, Fresh) or isinstance(other, Fresh):
            return at is other
        low = maximum(at + reaches[a][0], other + reaches[b][0])
        return low < minimum(at + reaches[a][1], other + reaches[b][1])

    with because("a tensor that it writes must not overlap another"):
        return [
            call.symbol
            for call in bound.program.calls
            if any_of(
                overlap(a, b)
                for a in written[call.symbol]
                for b in call.arguments
                if a != b and b in reaches
            )
        ]


def irregularities(
    param: TensorParam, geometry: Geometry, address: int
) -> Iterator[tuple[Any, str]]:
    """Whether each cause holds for a tensor not to get `tile.aligned`, with its words.

    The passes judge what is static themselves.
    """
    excess = address % VECTOR_BYTES
    yield excess != 0, f"its address is {excess} past a multiple of {VECTOR_BYTES} bytes"
    yield geometry.size == 0, "it is empty"
    for dim, (size, extent) in enumerate(zip(param.shape, geometry.shape, strict=True)):
        if isinstance(size, int):
            continue
        cause = f"dimension {dim} has {extent} entries, and TMA counts them in 31 bits"
        yield extent >= _MAX_SIZE, cause
        if dim == _innermost(param):
            row_bytes = extent * param.dtype.itemsize
            cause = f"its innermost size is {row_bytes} bytes, not a multiple of {VECTOR_BYTES}"
            yield row_bytes % VECTOR_BYTES != 0, cause
    for dim, step in enumerate(geometry.strides_bytes):
        if param.strides and not isinstance(param.strides[dim], int):
            holds = (step % VECTOR_BYTES != 0) | (step <= 0) | (step >= _MAX_STRIDE_BYTES)
            yield holds, f"stride {dim} is {step} bytes, not a positive multiple of 16 below 2**40"


def _innermost(param: TensorParam) -> int:
    return innermost_dim(param.strides) if param.strides else len(param.shape) - 1


def _tensors(program: Program) -> Iterator[TensorParam]:
    return (param for param in program.params if isinstance(param, TensorParam))
