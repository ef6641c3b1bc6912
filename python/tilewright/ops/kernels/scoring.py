"""What happens to a score between the product of a query and a key, and the softmax."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T

from .common import LOG2_E, any_array, broadcast, declared, sizes_of

HIDDEN = -math.inf


class Slot(NamedTuple):
    """Stands for one of the arrays of a user's functions."""

    number: int


class Function(NamedTuple):
    """A user's function, with the arguments that `functools.partial` gave it."""

    function: Callable
    arguments: tuple
    keywords: tuple

    def of(self, arrays, *values):
        def filled(value):
            return arrays[value.number] if isinstance(value, Slot) else value

        keywords = {name: filled(value) for name, value in self.keywords}
        return self.function(*map(filled, self.arguments), *values, **keywords)


class Rules(NamedTuple):
    """The options of attention that are compiled in."""

    before: int | None = None
    """How many earlier keys a query sees at most. The last query is level with the last key."""
    after: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    score: Function | None = None
    mask: Function | None = None
    bias_has_rows: bool = False
    """If not, all queries share one row of the bias."""


def users_arrays(*tensors):
    return [any_array(each, f"array_{n}") for n, each in enumerate(tensors)]


class Scoring:
    """Scores are kept as they are where `scale` can be left to the exponential."""

    def __init__(self, rules, scale, bias=None, seed=None, arrays=()):
        self.rules, self.scale, self.arrays = rules, scale, arrays
        self.bias = declared(bias, "bias", sizes_of("bias", 4))
        self.seed = declared(seed, "seed", (2,))
        self.is_general = rules.score is not None or bias is not None
        self.is_plain = not self.is_general and rules.softcap is None
        self.log2_scale = LOG2_E * (1.0 if self.is_general else rules.softcap or scale)
        """What turns a `score` into the logarithm of its weight."""

    def bias_tile(self, b, h, first, key, tiles):
        """Loads it, and returns a function that gives its entries."""
        if self.bias is None:
            return lambda i, j: None
        has_rows = self.rules.bias_has_rows
        tile = T.alloc_shared((tiles.m if has_rows else 1, tiles.n), self.bias.dtype)
        T.copy(self.bias[(*broadcast(self.bias, b, h), first if has_rows else 0, key)], tile)
        return lambda i, j: T.float32(tile[i if has_rows else 0, j])

    def score(self, product, position=None, bias=None):
        """`position` is (batch, head, query, key)."""
        return self._of_scaled(product, position, bias)[0]

    def score_and_slope(self, product, position, bias):
        """The slope is that of the scaled score against the scaled product, or None for one."""
        score, capped, before, after = self._of_scaled(product, position, bias)
        slope = None if capped is None else 1 - capped * capped
        if self.rules.score is not None:
            own = T.derivative(after, before)
            slope = own if slope is None else slope * own
        return score, slope

    def _of_scaled(self, product, position, bias):
        cap, function = self.rules.softcap, self.rules.score
        capped = None if cap is None else T.tanh(product * (self.scale / cap))
        if not self.is_general:
            return product if cap is None else capped, capped, None, None
        before = after = product * self.scale if cap is None else capped * cap
        if function is not None:
            after = T.float32(function.of(self.arrays, before, *position))
        return after if bias is None else after + bias, capped, before, after

    def dropper(self, b, h):
        """A function of a query and a key that says whether their weight is kept.

        It hashes the position, so both passes agree however their tiles lie.
        """
        low, high = (T.uint32(self.seed[n]) for n in range(2))
        stream = _mixed(_mixed(_mixed(low) ^ T.uint32(b)) ^ T.uint32(h))
        other = _mixed(stream ^ high)
        least = min(round(self.rules.dropout * 2**32), 2**32 - 1)

        def is_kept(query, key):
            word = (_mixed(stream + T.uint32(query)) ^ _mixed(other ^ T.uint32(key))) * 0x9E3779B1
            return (word ^ word >> 15) * 0x85EBCA6B >= least

        return is_kept


def _mixed(word):
    for factor in (0x85EBCA6B, 0xC2B2AE35):
        word = (word ^ word >> 16) * factor
    return word ^ word >> 16
