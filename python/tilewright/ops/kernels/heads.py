"""The tensors of attention, and how kernels cut them up."""

from typing import NamedTuple

import tilewright.language as T

from .common import declared


class HeadTiles(NamedTuple):
    """They change speed, and the order in which sums are rounded."""

    m: int
    """Queries."""
    n: int
    """Keys."""
    width: int
    """The head size of queries and keys, padded. Loads fill the rest with zeros."""
    value_width: int
    stages: int
    threads: int


class Heads:
    """A tensor that is indexed as (batch, heads, length, size).

    If it is stored `by_tokens`, its length comes before its heads.
    """

    def __init__(self, tensor, by_tokens):
        self.tensor, self.by_tokens, self.dtype = tensor, by_tokens, tensor.dtype
        self.shape = _ordered(tensor.shape, by_tokens)

    @staticmethod
    def given(tensor, name, shape, by_tokens):
        return Heads(declared(tensor, name, _ordered(shape, by_tokens)), by_tokens)

    def empty(self, size=None):
        """A new one like this, perhaps with another head size."""
        shape = (*self.tensor.shape[:3], self.shape[3] if size is None else size)
        return Heads(T.empty(shape, dtype=self.dtype), self.by_tokens)

    def __getitem__(self, index):
        return self.tensor[_ordered(index, self.by_tokens)]

    def __setitem__(self, index, value):
        self.tensor[_ordered(index, self.by_tokens)] = value

    def window(self, b, h, first, tile):
        """The rows from `first` on that fill a tile."""
        return self[b, h, first : first + tile.shape[0], 0 : tile.shape[1]]


def _ordered(index, by_tokens):
    b, h, row, column = index
    return (b, row, h, column) if by_tokens else (b, h, row, column)
