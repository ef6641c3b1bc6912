"""Where the tensor cores and the copy engine put bytes in shared memory."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from tilewright.sim.ptx.types import Array

CHUNK_BYTES = 16


def swizzled(
    addresses: Array, span_bytes: int, base_offset: int = 0, atom_bytes: int = 16
) -> Array:
    """Permutes the atoms of each span by the number of its 128-byte line in shared memory."""
    if not span_bytes:
        return addresses
    line = (addresses >> 7) - base_offset
    return addresses ^ (line & span_bytes // atom_bytes - 1) * atom_bytes


class MatrixDescriptor(NamedTuple):
    """The fields of a wgmma or tcgen05 shared-memory descriptor."""

    start: int
    leading_bytes: int
    stride_bytes: int
    base_offset: int
    span_bytes: int
    atom_bytes: int = 16

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(bits: int, span_bytes: int, atom_bytes: int = 16) -> MatrixDescriptor:
        start, leading, stride = ((bits >> at & 0x3FFF) << 4 for at in (0, 16, 32))
        return MatrixDescriptor(start, leading, stride, bits >> 49 & 7, span_bytes, atom_bytes)


@functools.lru_cache(maxsize=4096)
def chunks(matrix: MatrixDescriptor, lines: int, line_bytes: int, is_k_major: bool) -> Array:
    """The address of each 16-byte chunk of an operand, line by line.

    A line runs along the contiguous dimension, so it is a row of K if the operand is K-major.
    """
    y, x = np.arange(lines)[:, None], np.arange(0, line_bytes, CHUNK_BYTES)
    span, group = matrix.span_bytes or CHUNK_BYTES, 128 // matrix.atom_bytes
    across, along = matrix.stride_bytes, matrix.leading_bytes
    if not is_k_major and not matrix.span_bytes:
        across, along = along, across
    within = x % span + x // span * along
    offsets = matrix.start + y % group * span + y // group * across + within
    return swizzled(offsets.ravel(), matrix.span_bytes, matrix.base_offset, matrix.atom_bytes)
