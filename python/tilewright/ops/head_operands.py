"""Checks queries, keys and values against each other."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from .operands import FLOATS, HALVES, Operand

MAX_HEAD_SIZE = 256
LATENT_SIZE, ROTARY_SIZE = 512, 64


@dataclass(frozen=True)
class HeadOperands:
    """Each has four dimensions. Without `v`, the values are the latent entries of the keys."""

    q: Operand
    k: Operand
    v: Operand | None
    by_tokens: bool

    @staticmethod
    def dense(
        operator: str,
        q: Any,
        k: Any,
        v: Any,
        by_tokens: bool = False,
        is_packed: bool = False,
        cache_types: Collection[str] = (),
    ) -> HeadOperands:
        q = queries_of(operator, q, by_tokens, is_packed)
        k = Operand.of(operator, "k", k, [q.dtype, *cache_types])
        v = Operand.of(operator, "v", v, [k.dtype])
        middle = "keys, kv_heads" if by_tokens else "kv_heads, keys"
        batch, size = () if is_packed else q.shape[:1], q.shape[3]
        wanted = ", ".join(map(str, (*batch, middle, size)))
        k.require_shape((k.shape[:-3], k.shape[-3:][2:]) == (batch, (size,)), f"({wanted})")
        return HeadOperands.of(q, k, v, by_tokens)

    @staticmethod
    def of(q: Operand, k: Operand, v: Operand, by_tokens: bool) -> HeadOperands:
        size = q.shape[3]
        if size % 8 or not 0 < size <= MAX_HEAD_SIZE:
            raise q.refusal(f"its head size is {size}, and must be 8, 16, ... or {MAX_HEAD_SIZE}")
        heads, kv_heads = q.shape[1 + by_tokens], k.shape[by_tokens - 3]
        if not kv_heads or heads % kv_heads:
            raise k.refusal(f"its {kv_heads} heads do not divide the {heads} of `q`")
        fits = v.shape[:-1] == k.shape[:-1] and v.shape[-1] in range(8, size + 1, 8)
        v.require_shape(fits, f"{k.shape}, like that of `{k.name}`, or narrower by a multiple of 8")
        return HeadOperands(q, k.with_rank(4), v.with_rank(4), by_tokens)

    batch = property(lambda self: self.q.shape[0])
    heads = property(lambda self: self.q.shape[1 + self.by_tokens])
    queries = property(lambda self: self.q.shape[2 - self.by_tokens])
    size = property(lambda self: self.q.shape[3])
    kv_heads = property(lambda self: self.k.shape[1 + self.by_tokens])
    keys = property(lambda self: self.k.shape[2 - self.by_tokens])
    value_size = property(lambda self: LATENT_SIZE if self.v is None else self.v.shape[3])


def queries_of(operator: str, q: Any, by_tokens: bool, is_packed: bool) -> Operand:
    operand = Operand.of(operator, "q", q, HALVES)
    middle = "queries, heads" if by_tokens else "heads, queries"
    wanted = "(tokens, heads, size)" if is_packed else f"(batch, {middle}, size)"
    operand.require_shape(len(operand.shape) == 4 - is_packed, wanted)
    return operand.with_rank(4)


def sinks_of(operator: str, sinks: Any, heads: int) -> Operand | None:
    return None if sinks is None else Operand.of(operator, "sinks", sinks, FLOATS).as_vector(heads)
