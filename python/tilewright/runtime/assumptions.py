"""Finds what the kernels of a call may assume about its arguments."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from tilewright.program import Program, TensorParam
from tilewright.runtime import magnitudes
from tilewright.runtime.binding import Bound
from tilewright.runtime.compiler import Assumptions
from tilewright.runtime.magnitudes import Magnitudes
from tilewright.runtime.views import Geometry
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


class Inspector:
    """Judges the addresses of calls that share their geometry."""

    def __init__(self, bound: Bound, written: Mapping[str, Collection[str]]) -> None:
        """`written` names the tensors that each kernel may write."""
        program, geometries = bound.program, bound.geometries
        self._regular = [
            param.name
            for param in _tensors(program)
            if not any(irregularities(param, geometries[param.name]))
        ]
        reaches = {name: each.reach_bytes for name, each in geometries.items() if each.size}
        # Two tensors overlap when the distance between their addresses lies in an open range.
        self._pairs = [
            (call.symbol, a, b, reaches[b][0] - reaches[a][1], reaches[b][1] - reaches[a][0])
            for call in program.calls
            for a in written[call.symbol]
            for b in call.arguments
            if a != b and a in reaches and b in reaches
        ]

    def judge(self, addresses: Mapping[str, int]) -> tuple[tuple[str, ...], frozenset[str]]:
        """The aligned tensors, and the kernels in which a written tensor overlaps another."""
        aligned = [name for name in self._regular if not addresses[name] % VECTOR_BYTES]
        aliased = [
            k for k, a, b, low, high in self._pairs if low < addresses[a] - addresses[b] < high
        ]
        return tuple(aligned), frozenset(aliased)


def irregularities(param: TensorParam, geometry: Geometry, address: int = 0) -> Iterator[str]:
    """Why a tensor does not get `tile.aligned`. The passes judge what is static themselves."""
    if excess := address % VECTOR_BYTES:
        yield f"its address is {excess} past a multiple of {VECTOR_BYTES} bytes"
    if not geometry.size:
        yield "it is empty"
    for dim, (size, extent) in enumerate(zip(param.shape, geometry.shape, strict=True)):
        if isinstance(size, int):
            continue
        if extent >= _MAX_SIZE:
            yield f"dimension {dim} has {extent} entries, and TMA counts them in 31 bits"
        row_bytes = extent * param.dtype.itemsize
        if dim == _innermost(param) and row_bytes % VECTOR_BYTES:
            yield f"its innermost size is {row_bytes} bytes, not a multiple of {VECTOR_BYTES}"
    for dim, step in enumerate(geometry.strides_bytes if param.strides else ()):
        is_dynamic = param.strides and not isinstance(param.strides[dim], int)
        if is_dynamic and (step % VECTOR_BYTES or not 0 < step < _MAX_STRIDE_BYTES):
            yield f"stride {dim} is {step} bytes, not a positive multiple of 16 below 2**40"


def _innermost(param: TensorParam) -> int:
    return innermost_dim(param.strides) if param.strides else len(param.shape) - 1


def _tensors(program: Program) -> Iterator[TensorParam]:
    return (param for param in program.params if isinstance(param, TensorParam))
