"""Arrays that start with no contents, and which of their bytes have been written since."""

from __future__ import annotations

import numpy as np

from tilewright.errors import LaunchError
from tilewright.sim import _core
from tilewright.sim.ptx.types import Array
from tilewright.sim.report import Finding, plural


class Fresh:
    """A contiguous array that nothing has written yet. Several runs in a row may share one.

    A scratch array is no result, so it may get the unset values of another. Those bytes stay unset.
    A padded array may hold structs, so a store may leave some of its bytes unset, but not all.
    """

    def __init__(
        self, name: str, array: Array, *, is_scratch: bool = False, is_padded: bool = False
    ) -> None:
        if not array.flags.c_contiguous:
            raise LaunchError(f"the fresh array {name} must be contiguous")
        self.name, self.array, self.is_scratch = name, array, is_scratch
        self.is_padded = is_padded
        # The array that the first unset value stored in this one came from.
        self.unset_source: str | None = None
        # A flag for each byte, which a host that writes the array sets. Zeros take no memory until
        # they change, so a few blocks can run on a vast array.
        self.written = np.zeros(array.nbytes, np.bool_)

    def mark(self, starts: Array, width: int, is_set: Array | None = None) -> None:
        """Notes that the bytes of some rows are written: all, or those that `is_set` flags."""
        if is_set is None:
            _core.fill_rows(self.written, starts, width, True)
        else:
            _core.put_rows(self.written, starts, is_set)

    def admits(self, unset: Array) -> bool:
        """Whether rows with these unset bytes, which came from a fresh array, may be stored."""
        return self.is_scratch or (self.is_padded and not unset.all(axis=1).any())

    @property
    def advice(self) -> str:
        clear = "" if self.is_padded else " (T.zeros)"
        return f"{self.name} starts with no contents: write it first, or clear it{clear}"

    def unwritten(self, starts: Array, width: int) -> Array | None:
        """A flag for each byte of these rows that nothing wrote, or None if there is none."""
        if _core.rows_are_all(self.written, starts, width, True):
            return None
        return ~_core.take_rows(self.written, starts, width)

    def gaps(self) -> Finding | None:
        """The error for an output that is not completely written."""
        if self.written.all():
            return None
        is_set = self.written.reshape(-1, self.array.itemsize).all(axis=1)
        first = [int(n) for n in np.unravel_index(is_set.argmin(), self.array.shape)]
        message = (
            f"nothing wrote {is_set.size - np.count_nonzero(is_set):,} of the "
            f"{plural(is_set.size, 'element')} of the output {self.name}; "
            f"the first is {self.name}{first}"
        )
        help = "write every element, or start from a tensor of zeros (T.zeros)"
        return Finding.of("unwritten-output", message, help=help)
