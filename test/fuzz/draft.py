"""A kernel while it is being written: its lines, its buffers and what is in scope."""

import math
import random
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from .reference import numpy_type

WIDE = ("float32", "int32")
TYPES = ("float32",) * 5 + ("float16",) * 5 + ("int32",) * 3 + ("bfloat16",) * 2
TYPES += ("int8", "uint8", "int16", "int64", "float64", "float8_e4m3fn", "float8_e5m2")
_ROUND_SIZES = (16, 32, 32, 64, 64, 64, 64, 128)
_ODD_SIZES = (
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    8,
    12,
    17,
    24,
    24,
    33,
    40,
    48,
    48,
    72,
    80,
    96,
    100,
    130,
    192,
    257,
)
_THREADS = (128,) * 7 + (256,) * 4 + (32, 64, 64, 96, 160, 384, 512, 48, 100)
_GRIDS = ((1, 1),) * 5 + ((2, 1), (2, 1), (1, 2), (3, 1), (2, 2), (2, 2), (1, 3), (3, 2), (1, 4))
_GRIDS += ((1, 5), (2, 2), (2, 3))
_SWITCHES = ("tl.disable_tma_lower", "tl.disable_warp_specialized", "tl.disable_wgmma")
_SWITCHES += ("tw.disable_overlap", "tw.disable_multicast")
_SWITCHES += ("tw.disable_more_threads", "tw.disable_more_stages")
_POLICIES = (None,) * 12 + ("stream_k",) * 4 + ("dynamic", "dynamic", "static")
_ELEMENTS_PER_THREAD = 32
_SHARED_BYTES = 72 * 1024
"""What the author's buffers may take. The compiler's own need room too."""


@dataclass(eq=False)
class Buffer:
    name: str
    shape: tuple
    dtype: str
    space: str
    prefix: tuple = ()
    """Leading indices, if it is one entry of a larger buffer."""
    pinned: bool = False
    unseen: bool = True
    """Nothing has read it since it was written."""

    @property
    def is_integer(self):
        return "int" in self.dtype

    def at(self, *indices):
        return f"{self.name}[{', '.join((*self.prefix, *indices))}]"

    def __str__(self):
        return self.at(*(f"0:{size}" for size in self.shape)) if self.prefix else self.name


@dataclass(frozen=True)
class Uniform:
    """An integer expression that all threads of a block share, from 0 to below `limit`."""

    text: str
    limit: int

    def __str__(self):
        return self.text


@dataclass
class Scope:
    threads: range
    uniforms: list
    live: list = field(default_factory=list)
    """The buffers that are certain to have been written."""
    depth: int = 0
    stages: int = 1
    counter: Uniform | None = None
    """That of the innermost loop."""


class Draft(random.Random):
    def __init__(self, seed, has_tma, has_wgmma):
        super().__init__(seed)
        self.has_tma, self.has_wgmma = has_tma, has_wgmma
        self.is_tuned = self.chance(0.6)
        """It is like a kernel written for speed, so that the scheduling passes take it."""
        self.is_round = self.is_tuned or self.chance(0.4)
        self.threads = self.choice(_THREADS[:11] if self.is_round else _THREADS)
        if self.is_tuned and self.chance(0.12):
            self.threads = 384  # Three warpgroups take turns.
        self.grid = self.choice(_GRIDS[7:] if self.is_tuned else _GRIDS)
        sizes = _ROUND_SIZES if self.is_round else _ROUND_SIZES[::2] + _ODD_SIZES
        self.syncs_by_hand = self.chance(0.02 if self.is_tuned else 0.06)
        self.tastes = defaultdict(lambda: self.expovariate(1) ** 2)
        """Each kernel favours some kinds of statement, so that they meet their like."""
        self.policy = self.choice(_POLICIES) if self.is_tuned else None
        self.oddity = self.choice((0.25, 0.6, 1.2)) if self.is_tuned else 1
        self.oddity /= 2 if self.policy == "stream_k" else 1
        self.palette = self.choices(sizes, k=3)
        self.blocks = math.prod(self.grid)
        ids = [Uniform("bx", self.grid[0]), Uniform("by", self.grid[1])]
        self.scope = Scope(range(self.threads), [u for u in ids if u.limit > 1])
        self.parameters, self.preamble, self.lines = [], [], []
        self.setup = []
        """Lines that run before the others, in all threads, for a loop to find its buffers set."""
        self.sizes, self.offsets, self.ranges, self.dynamic_names = {}, {}, {}, []
        self._names = self._shared_bytes = self._indent = 0

    def chance(self, probability):
        return self.random() < probability

    def deviates(self, probability):
        """A chance to leave the plainest form. Some kernels seldom do, so that all passes fire."""
        return self.chance(probability * self.oddity)

    def name(self, stem):
        self._names += 1
        return f"{stem}{self._names}"

    def emit(self, line):
        is_collective = self._indent == self.scope.depth and line != "else:"
        if self.syncs_by_hand and is_collective and self.lines:
            self.lines.append("    " * self._indent + "T.sync_threads()")
        self.lines.append("    " * self._indent + line)

    @contextmanager
    def under(self, header):
        self.emit(header)
        count = len(self.lines)
        self._indent += 1
        yield
        if len(self.lines) == count:
            self.emit("pass")
        self._indent -= 1

    @contextmanager
    def inner_scope(self, header, **changes):
        outer = self.scope
        copies = {"uniforms": list(outer.uniforms), "live": list(outer.live)}
        with self.under(header):
            self.scope = replace(outer, depth=outer.depth + 1, **copies, **changes)
            yield self.scope
        self.scope = outer

    def fits(self, *shape):
        return math.prod(shape) <= min(_ELEMENTS_PER_THREAD * len(self.scope.threads), 8192)

    def size(self, *others):
        """A size that makes, with the others, a tile that the threads can hold."""
        fitting = [size for size in self.palette if self.fits(size, *others)]
        return self.choice(
            fitting or [size for size in (1, 2, 8, 16) if self.fits(size, *others)] or [1]
        )

    def shape(self):
        rank = self.choice((1, 2, 2, 2, 2, 2, 3))
        sizes = [self.choice((2, 3, 4))] if rank == 3 else []
        while len(sizes) < rank:
            sizes.append(self.size(*sizes))
        return (sizes[0] * self.choice((1, 1, 4)),) if rank == 1 else tuple(sizes)

    def uniform(self):
        if self.scope.uniforms and self.chance(0.85):
            return self.choice(self.scope.uniforms + self.scope.uniforms[-1:])
        return self.scalar()

    def scalar(self):
        """A new scalar parameter."""
        name = self.name("p")
        self.parameters.append(f"{name}: T.int32")
        self.sizes[name] = self.randrange(3)
        return Uniform(name, 3)

    def indices(self, shape, least, limit, dtype="int32"):
        """A new input of integers from `least` to below `limit`."""
        name = self.tensor("ids", shape, dtype)
        self.ranges[name] = least, limit
        return name

    def loaded(self, limit, by_trip=True):
        """A uniform from memory, which may differ from block to block and from trip to trip."""
        ids = Uniform("block", self.blocks), Uniform("by", self.grid[1]), Uniform("0", 1)
        keys = [self.choice(ids)] + [self.scope.counter] * bool(by_trip and self.scope.counter)
        name = self.indices([key.limit for key in keys], 0, limit)
        text = f"{name}[{', '.join(map(str, keys))}]"
        if len(keys) == 1 and not self.syncs_by_hand and self.chance(0.15):
            # One thread tells the others, so that no producer can know it.
            cell = self.allocate((1,), "int32", "shared", plain=True)
            self.setup += ["if tx == 0:", f"    {cell}[0] = {text}"]
            text = f'T.cast({cell}[0], "int32")'
        return Uniform(text, limit)

    def pick(self, wanted=lambda buffer: True):
        """A written buffer that suits, by preference one that nothing has read yet."""
        found = [b for b in self.scope.live if wanted(b) and self.fits(*b.shape)]
        return self.choices(found, [4 if b.unseen else 1 for b in found])[0] if found else None

    def wrote(self, buffer):
        buffer.unseen = True
        if buffer not in self.scope.live:
            self.scope.live.append(buffer)
        return buffer

    def read(self, buffer):
        buffer.unseen = False
        return buffer

    def allocate(self, shape, dtype=None, space=None, plain=False):
        """A buffer that nothing has written. If `plain`, it has no layout and is no entry."""
        dtype = dtype or self.choice(TYPES)
        space = space or self.choice(("fragment",) * 5 + ("shared",) * 4 + ("global",))
        slots = self.choice((2, 3)) if space == "shared" and not plain and self.chance(0.1) else 1
        size = math.prod(shape) * numpy_type(dtype).itemsize * max(slots, self.scope.stages)
        if space == "shared" and self._shared_bytes + size > _SHARED_BYTES and not plain:
            space, slots = "fragment", 1
        if space == "global":
            return Buffer(
                self.tensor("out", (self.blocks, *shape), dtype), shape, dtype, space, ("block",)
            )
        buffer = Buffer(self.name(space[0]), shape, dtype, space)
        if slots > 1:
            buffer.prefix, shape = (str(self.randrange(slots)),), (slots, *shape)
        self._shared_bytes += size if space == "shared" else 0
        line = f'{buffer.name} = T.alloc_{space}({shape}, "{dtype}")'
        self.preamble.append(line)
        if (
            not plain
            and self.chance(0.03 if self.is_tuned else 0.15)
            and (layout := self._layout_for(buffer))
        ):
            buffer.pinned = True
            self.preamble.append(f"T.annotate_layout({{{buffer.name}: {layout}}})")
        return buffer

    def _layout_for(self, buffer):
        if buffer.space == "fragment":
            return self.thread_layout(buffer.shape)
        row_bytes = buffer.shape[-1] * numpy_type(buffer.dtype).itemsize
        spans = {"full_bank_swizzled": 128, "half_bank_swizzled": 64, "quarter_bank_swizzled": 32}
        kinds = [kind for kind, span in spans.items() if row_bytes % span == 0]
        kind = self.choice(["linear", *kinds] if len(buffer.shape) > 1 else ["linear"])
        return f"tw.layout.make_{kind}_layout({buffer.name})"

    def thread_layout(self, shape):
        """A `T.Fragment` that deals out the prime factors of the threads, if that is fair."""
        if len(self.scope.threads) != self.threads:
            return None
        terms, place, copies = [], 1, 1
        free = [(name, size, 1) for name, size in zip("ijl", shape, strict=False)]
        for prime in self.sample(_factors(self.threads), len(_factors(self.threads))):
            fitting = [part for part in free if part[1] % prime == 0]
            if not fitting or self.chance(0.08):
                terms.append(f"r // {copies} % {prime} * {place}")
                copies *= prime
            else:
                name, size, stride = part = self.choice(fitting)
                below = self.choice([n for n in (1, 1, 2, 4, 8) if size % (n * prime) == 0])
                free.remove(part)
                free += [
                    (name, below, stride),
                    (name, size // below // prime, stride * below * prime),
                ]
                terms.append(f"{name} // {stride * below} % {prime} * {place}")
            place *= prime
        if math.prod(shape) * copies > 2 * _ELEMENTS_PER_THREAD * self.threads:
            return None
        names = ", ".join("ijl"[: len(shape)] + "r" * (copies > 1))
        function = f"lambda {names}: {' + '.join(terms)}"
        return f"T.Fragment({shape}, forward_thread_fn={function}, replicate={copies})"

    def tensor(self, stem, shape, dtype, regular=False):
        """A parameter. Unless `regular`, it may be dynamic, strided or misaligned."""
        name, sizes = self.name(stem), list(map(str, shape))
        odds = 0 if regular else 0.01 if self.is_tuned else 0.04 if self.is_round else 0.12
        if self.chance(2 * odds):
            dim = self.randrange(len(shape))
            sizes[dim] = self._dynamic(shape[dim])
        if self.chance(odds):
            self.offsets[name] = self.choice((1, 2, 4))
        spelled = f"({', '.join(sizes)},)"
        if self.chance(odds):
            strides = [self.choice((1, 1, 1, 2))]
            for size in reversed(shape[1:]):
                strides.insert(0, strides[0] * size + self.choice((0, 1, 8, 16)))
            steps = [self._dynamic(n) if self.chance(0.3) else str(n) for n in strides]
            kind = f'StridedTensor({spelled}, ({", ".join(steps)},), "{dtype}")'
        else:
            kind = f'Tensor({spelled}, "{dtype}")'
        self.parameters.append(f"{name}: T.{kind}")
        return name

    def _dynamic(self, value):
        self.dynamic_names.append(name := self.name("n"))
        self.sizes[name] = value
        return name

    def ragged(self, size, extent):
        """A tensor's size, which the last window of `extent` may overhang."""
        if self.chance(0.75 if self.is_round else 0.5):
            return size
        return size - self.choice([n for n in (0, 1, 3, 8, 8, 16) if n < extent])

    def source_window(self, shape, dtype, along=None, regular=False):
        """A window of a new input. `along` gives dimensions the uniforms that they step with."""
        starts, sizes = [], []
        for dim, extent in enumerate(shape):
            step = (along or {}).get(dim)
            if along is None and self.scope.uniforms and self.chance(0.5):
                step = self.uniform()
            shift = (
                0
                if regular or self.chance(0.98 if self.is_tuned else 0.9)
                else self.choice((1, 3, 8, -2, -8))
            )
            shift = shift if step else abs(shift)
            starts.append(
                f"{step} * {extent} + {shift}".removesuffix(" + 0") if step else str(shift)
            )
            size = (step.limit if step else 1) * extent + max(shift, 0)
            sizes.append(size if regular or not step else self.ragged(size, extent))
        indices = [f"{start}:{start} + {n}" for start, n in zip(starts, shape, strict=True)]
        if along is None and self.chance(0.2):
            place, step = self.randrange(len(shape) + self.chance(0.1)), self.uniform()
            indices.insert(place, str(step))
            sizes.insert(place, step.limit)
        name = self.tensor("x", sizes, dtype, regular)
        if not regular and self.chance(0.06):
            self.preamble.append(f"T.annotate_safe_value({{{name}: 2}})")
        return f"{name}[{', '.join(indices)}]"

    def result_window(self, shape, dtype):
        """A window of a new output that no other block writes."""
        steps = [("block", self.blocks)]
        if len(shape) > 1:
            steps = [("by", self.grid[1]), ("bx", self.grid[0]), ("0", 1)]
        indices, sizes = [], []
        for (step, count), extent in zip(steps, shape, strict=False):
            shift = self.choice((1, 8, -1) if count > 1 else (1, 8)) if self.chance(0.08) else 0
            start = f"{step} * {extent} + {shift}".removesuffix(" + 0") if count > 1 else shift
            indices.append(f"{start}:{start} + {extent}")
            size = count * extent + max(shift, 0)
            sizes.append(self.ragged(size, extent) if count > 1 else size)
        if self.scope.counter and self.chance(0.7):
            indices.insert(0, str(self.scope.counter))
            sizes.insert(0, self.scope.counter.limit)
        return f"{self.tensor('out', sizes, dtype)}[{', '.join(indices)}]"

    def _walk(self, work):
        """The grid, the names of its indices, and the work, perhaps in a loop over tiles."""
        waits = any("mbarrier" in line or "atomic_load" in line for line in work)
        if waits or self.policy or not self.chance(0.2 if self.is_tuned else 0.03):
            return self.grid, "bx, by", work
        workers, (columns, rows) = self.choice((1, 2, 3, 4, 4)), self.grid
        if self.chance(0.2):
            start = ['tile = T.alloc_var("int32", worker)', f"while tile < {self.blocks}:"]
            work = [f"by, bx = tile // {columns}, tile % {columns}", *work, f"tile += {workers}"]
            return (workers, 1), "worker, _", [*start, *(f"    {line}" for line in work)]
        if self.chance(0.6):
            loop = f"for by, bx in T.Persistent([{rows}, {columns}], {workers}, worker):"
        else:
            loop = f"for tile in T.serial(worker, {self.blocks}, {workers}):"
            work = [f"by, bx = tile // {columns}, tile % {columns}", *work]
        return (workers, 1), "worker, _", [loop, *(f"    {line}" for line in work)]

    def text(self):
        switches = {name: True for name in _SWITCHES if self.chance(0.04)}
        switches |= {"tl.disable_thread_storage_sync": True} if self.syncs_by_hand else {}
        switches |= {"tl.disable_warp_specialized": True} if self.chance(0.08) else {}
        switches |= {"tw.grid_policy": self.policy} if self.policy else {}
        sms = self.choice((2, 2, 2, 3, 4, 132))
        if self.policy == "stream_k":
            # At least two workers for each tile of the last wave.
            sms = self.choice([n for n in (2, 3, 4, 5, 9, 132) if 0 < self.blocks % n <= n // 2])
        hints = ["T.annotate_min_blocks_per_sm(1)"] * self.chance(0.7 if self.is_tuned else 0.3)
        hints += [f"T.use_swizzle({self.choice((2, 3))})"] * self.chance(0.15)
        setup = self.setup + ["T.sync_threads()"] * self.syncs_by_hand
        grid, ids, work = self._walk([f"block = by * {self.grid[0]} + bx", *setup, *self.lines])
        body = ("tx = T.get_thread_binding()", *hints, *self.preamble, *work)
        return "\n".join(
            (
                "import tilewright as tw",
                "import tilewright.language as T",
                f"SMS = {sms}",
                f"SCHEDULE = {self.randrange(1, 1000) * self.chance(0.3)}",
                f"BACKWARDS = {self.chance(0.4) and 'atomic_load' not in str(work)}",
                f"OPTIONS = {switches}",
                f"SIZES = {self.sizes}",
                f"OFFSETS = {self.offsets}",
                f"RANGES = {self.ranges}",
                *(f'{name} = T.dynamic("{name}")' for name in self.dynamic_names),
                "@T.prim_func",
                "def main(",
                *(f"    {parameter}," for parameter in self.parameters),
                "):",
                f"    with T.Kernel({str(grid)[1:-1]}, threads={self.threads}) as ({ids}):",
                *(f"        {line}" for line in body),
                "",
            )
        )


def _factors(number):
    prime = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if prime is None else [prime, *_factors(number // prime)]
