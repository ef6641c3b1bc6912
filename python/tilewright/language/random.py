"""Random numbers in each thread: Philox 4x32-10, drawn as cuRAND draws them."""

from __future__ import annotations

import math
from typing import Any

from .allocation import allocate
from .arithmetic import select
from .buffers import Variable
from .casts import cast
from .dtypes import DType, boolean, float32, float64, uint32, uint64
from .kernels import get_block_binding, get_thread_binding, get_thread_extent
from .maths import cos, log, sin, sqrt
from .places import refusal
from .regions import Branch, when
from .scalars import Scalar, integer
from .trace import by_threads, current

_PHILOX = "curandStatePhilox4_32_10_t"
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _halves(wide: Scalar) -> list[Scalar]:
    return [cast(wide, uint32), cast(wide >> 32, uint32)]


class Generator:
    """The state of a kernel's threads."""

    def __init__(self) -> None:
        with current().launch.at_top():
            self.seed, self.sequence, self.position = (self._variable(uint64) for _ in range(3))
            self.words = [self._variable(uint32) for _ in range(4)]
            """Those of the counter that `position` lies in, once one has been drawn."""
            self.spares = {
                dtype: (self._variable(boolean), self._variable(dtype))
                for dtype in (float32, float64)
            }
            """Normal numbers come in pairs: whether the second is waiting, and what it is."""

    @staticmethod
    def _variable(dtype: DType) -> Variable:
        variable = Variable(allocate("local", (), dtype, "random state"), ())
        variable.write(0)
        return variable

    def refill(self) -> None:
        key = _halves(self.seed.read())
        words = _halves(self.position >> 2) + _halves(self.sequence.read())
        for _ in range(_ROUNDS):
            (low0, high0), (low1, high1) = (
                _halves(cast(word, uint64) * factor)
                for word, factor in zip(words[::2], _MULTIPLIERS, strict=True)
            )
            words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
            key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
        for variable, word in zip(self.words, words, strict=True):
            variable.write(word)

    def draw(self) -> Scalar:
        place = cast(self.position, uint32) & 3
        with when(place == 0):
            self.refill()
        self.position.write(self.position + 1)
        pairs = [select(place & 1, odd, even) for even, odd in (self.words[:2], self.words[2:])]
        return cast(select(place & 2, pairs[1], pairs[0]), uint32)

    def uniform(self, dtype: DType) -> Any:
        return cast(self.draw(), dtype) * 2.0**-32 + (2.0**-33 if dtype is float32 else 2.0**-32)

    def normal(self, dtype: DType) -> Scalar:
        """By the Box-Muller transform."""
        is_waiting, spare = self.spares[dtype]
        result = self._variable(dtype)
        branch = Branch(is_waiting)
        with branch.then():
            result.write(spare)
        with branch.otherwise():
            first, second = (self._fraction(dtype) for _ in range(2))
            radius, angle = sqrt(-2 * log(first)), second * math.tau
            result.write(radius * sin(angle))
            spare.write(radius * cos(angle))
        is_waiting.write(~is_waiting)
        return result.read()

    def _fraction(self, dtype: DType) -> Any:
        if dtype is float32:
            return self.uniform(dtype)
        low, high = (cast(self.draw(), uint64) for _ in range(2))
        return cast(low ^ high << 21, float64) * 2.0**-53 + 2.0**-54


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts sequence `seq` of a seed at draw `off`. By default, threads count on along x."""
    launch = by_threads("`T.rng_init`").launch
    if generator != _PHILOX:
        raise refusal(f"the generator is {_PHILOX}, not {generator!r}")
    if seq is None:
        seq = cast(get_block_binding(), uint64) * get_thread_extent() + get_thread_binding()
    state = launch.generator = launch.generator or Generator()
    state.seed.write(integer(seed, "a seed"))
    state.sequence.write(integer(seq, "a sequence"))
    state.position.write(integer(off, "an offset"))
    for is_waiting, _ in state.spares.values():
        is_waiting.write(False)
    with when(state.position & 3):
        state.refill()


def _generator() -> Generator:
    trace = current()
    if (state := trace.launch.generator) is None:
        raise refusal("this kernel has no generator yet", help="call `T.rng_init(seed)` first")
    if trace.inner.nest is not None:
        trace.inner.nest.is_by_threads = True
    return state


def rng_rand() -> Scalar:
    """The thread's next 32 random bits."""
    return _generator().draw()


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Any:
    """A float from (0, 1], or from the standard normal distribution."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise refusal(f"this takes 32 or 64 bits and uniform or normal, not {bit!r} and {dist!r}")
    state, dtype = _generator(), DType(f"float{bit}")
    return state.uniform(dtype) if dist == "uniform" else state.normal(dtype)
