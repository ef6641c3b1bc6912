"""Which keys a query sees, and which tiles can be skipped or need no test.

A `Sight` looks from rows to columns: from queries to keys, or in the backward pass the other way.
"""

import itertools

import tilewright as tw
import tilewright.language as T

from .common import any_array, broadcast, count_up_to, declared, fragments, named, sizes_of
from .scoring import HIDDEN, users_arrays

BLOCK = 128
"""The side of the squares that a block mask lists."""
PARTIAL, LIVE, FIRST_ENTRY = 0, 1, 2
"""A list counts its partial blocks and all live ones. Their numbers follow, partial ones first."""
_AT_ONCE, _OCTETS_AT_ONCE, _SORTED = 256, 2, 512


class Band:
    """The columns that each row sees, by a window and perhaps the bounds of packed sequences."""

    def __init__(self, rows, columns, before, after, offsets=None, column_offsets=None):
        """With offsets, it starts a kernel that finds each row's sequence."""
        self.rows, self.columns, self.before, self.after = rows, columns, before, after
        self.table = None
        if offsets is not None:
            self.table = T.alloc_global((2, rows), "int32")
            _find_spans(self, offsets, column_offsets)

    def within(self, level, start, stop):
        """Of the columns from `start` to `stop`, those seen by a row that is level with one."""
        low = start if self.before is None else T.clamp(level - self.before, start, stop)
        return low, stop if self.after is None else T.clamp(level + self.after + 1, start, stop)

    def span(self, row):
        """The first column that it sees, and the one after the last. Both only grow."""
        if self.table is None:
            return self.within(row + self.columns - self.rows, 0, self.columns)
        row = T.min(row, self.rows - 1)
        return tuple(T.clamp(self.table[end, row], 0, self.columns) for end in range(2))

    def sees(self, row, column):
        """Without a table, and leaving out the ends of the columns."""
        level, tests = row + self.columns - self.rows, []
        if self.before is not None:
            tests.append(column >= level - self.before)
        if self.after is not None:
            tests.append(column <= level + self.after)
        return _all(tests)


@T.macro
def _find_spans(band, offsets, column_offsets):
    sequences = offsets.shape[0] - 1
    with T.Kernel(T.ceildiv(band.rows, _AT_ONCE), threads=_AT_ONCE) as x:
        row = x * _AT_ONCE + T.get_thread_binding()
        following = count_up_to(offsets, row)
        # A row outside all sequences gets an empty span at the nearer end.
        ends = T.max(following - 1, 0), T.min(following, sequences)
        start, stop = (T.int32(T.clamp(column_offsets[n], 0, band.columns)) for n in ends)
        level = row + stop - T.int32(T.clamp(offsets[ends[1]], 0, band.rows))
        band.table[0, row], band.table[1, row] = band.within(level, start, stop)


def _all(tests):
    tests = [test for test in tests if test is not True]
    for test in tests[1:]:
        tests[0] = tests[0] & test
    return tests[0] if tests else True


class Sight:
    """What the kernels of one direction know of the mask."""

    def __init__(
        self, rules, queries, keys, mask, offsets, lists, arrays, is_ragged, from_keys=False
    ):
        """`offsets` are those of queries and keys, and `lists` those of this direction."""
        self.function, self.mask, self.arrays, self.lists = rules.mask, mask, arrays, lists
        self.keys, self.from_keys = keys, from_keys
        order = slice(None, None, -1 if from_keys else 1)
        sizes, reaches = (queries, keys), (rules.before, rules.after)
        self.band = Band(*sizes[order], *reaches[order], *offsets[order])
        self.has_ragged_keys = is_ragged and rules.after != 0
        """Whether a test must keep out the keys beyond the last."""

    def allows(self, b, h, row, column):
        """By the user's tensor or function."""
        query, key = (column, row) if self.from_keys else (row, column)
        if self.mask is not None:
            return self.mask[(*broadcast(self.mask, b, h, query), key)]
        return self.function is None or T.bool(self.function.of(self.arrays, b, h, query, key))


class Path:
    """A tile of rows' way through the tiles of columns that it sees."""

    def __init__(self, sight, b, first, height, width):
        self.sight, self.b, self.first, self.height, self.width = sight, b, first, height, width
        self.top, self.bottom = sight.band.span(first), sight.band.span(first + height - 1)

    def steps(self, h):
        """The first, and the one after the last."""
        if self.sight.lists is None:
            start, stop = self.top[0], self.bottom[1]
            if self.sight.band.table is None and self.sight.band.before is None:
                return 0, T.ceildiv(stop, self.width)
            return start // self.width, T.ceildiv(stop, self.width)
        count = T.clamp(self._entry(h, LIVE), 0, T.ceildiv(self.sight.band.columns, BLOCK))
        return 0, count * (BLOCK // self.width)

    def tile(self, h, step):
        """The number of a step's tile."""
        if self.sight.lists is None:
            return step
        parts = BLOCK // self.width
        block = self._entry(h, FIRST_ENTRY + step // parts)
        return T.clamp(block, 0, 2**28 // BLOCK) * parts + step % parts

    def _entry(self, h, position):
        lists = self.sight.lists
        return lists[(*broadcast(lists, self.b, h), self.first // BLOCK, position)]


class View(Path):
    """A path, with the scores that are hidden along it."""

    def __init__(self, sight, b, first, height, width):
        super().__init__(sight, b, first, height, width)
        self.is_plain = sight.lists is None and sight.band.table is None
        self.spans = None
        if sight.band.table is not None:
            self.spans = fragments(2, (height,), "int32")
            for end, held in enumerate(self.spans):
                T.copy(sight.band.table[end, first], held)

    def is_partial(self, h, step):
        """Whether a step may hide some of its scores."""
        sight, column = self.sight, step * self.width
        if sight.lists is not None:
            return step < self._entry(h, PARTIAL) * (BLOCK // self.width)
        end = column + self.width
        if not sight.from_keys:
            return (column < self.bottom[0]) | (end > self.top[1])
        # Queries beyond the last have no weight anyway.
        is_cut = (column < self.bottom[0]) | (T.min(end, sight.band.columns) > self.top[1])
        return is_cut | (self.first + self.height > sight.keys)

    def may_be_first(self, h, step):
        """Whether some row may see its first column in a step."""
        if self.sight.lists is not None:
            return step <= self._entry(h, PARTIAL) * (BLOCK // self.width)
        return step * self.width <= self.bottom[0]

    def sees(self, h, i, column):
        sight, row = self.sight, self.first + i
        if self.spans is not None:
            is_near = (self.spans[0][i] <= column) & (column < self.spans[1][i])
        else:
            is_near = sight.band.sees(row, column)
            if sight.has_ragged_keys:
                is_near = _all([is_near, (row if sight.from_keys else column) < sight.keys])
        return _all([is_near, sight.allows(self.b, h, row, column)])


@T.macro
def hide(scores, view, h, step, is_transposed=False):
    """Gives the scores that the rows do not see no weight."""
    column = view.tile(h, step) * view.width
    if view.sight.lists is None or is_transposed:
        if view.is_partial(h, step):
            for i, j in T.Parallel(view.height, view.width):
                at = (j, i) if is_transposed else (i, j)
                scores[at] = T.if_then_else(view.sees(h, i, column + j), scores[at], HIDDEN)
        return
    # A user's mask may need many registers. So it goes into words first, a few scores at a time,
    # each word for the columns that a thread of an MMA holds of one row.
    words = T.alloc_fragment((view.height, 4), "uint32")
    octets = T.if_then_else(view.is_partial(h, step), view.width // 8, 0)
    for i, quad in T.Parallel(view.height, 4):
        word = T.uint32(0)
        for start in T.serial(0, octets, _OCTETS_AT_ONCE):
            for octet, half in itertools.product(range(_OCTETS_AT_ONCE), range(2)):
                is_seen = view.sees(h, i, column + (start + octet) * 8 + quad * 2 + half)
                word |= T.uint32(is_seen) << (start + octet) * 2 + half
        words[i, quad] = word
    if view.is_partial(h, step):
        cut = T.reshape(scores, (view.height, view.width // 8, 4, 2))
        for i, octet, quad, half in T.Parallel(*cut.shape):
            is_seen = words[i, quad] & T.uint32(1) << octet * 2 + half != 0
            cut[i, octet, quad, half] = T.if_then_else(is_seen, cut[i, octet, quad, half], HIDDEN)


@T.macro
def longest_first(sight, batch, heads, group, height, width):
    """Starts a kernel that sorts the tiles of rows by falling steps, `_SORTED` at a time.

    It does so for one head of each group.
    """
    tiles = T.ceildiv(sight.band.rows, height)
    order = T.alloc_global((batch, heads, tiles), "int32")
    with T.Kernel(T.ceildiv(tiles, _SORTED), heads, batch, threads=_SORTED) as (x, g, b):
        lengths, own = T.alloc_shared((_SORTED,), "int32"), T.get_thread_binding()
        first, rank = x * _SORTED, 0
        start, stop = Path(sight, b, (first + own) * height, height, width).steps(g * group)
        lengths[own] = length = stop - start
        for other in T.serial(T.min(tiles - first, _SORTED)):
            rank += T.int32(lengths[other] > length - T.int32(other < own))
        if first + own < tiles:
            order[b, g, first + rank] = first + own
    return order


def declared_masks(mask, offsets, key_offsets, *lists):
    """The mask's tensor, both offsets, and the lists."""
    bounds = (T.dynamic("bounds"),)
    return (
        declared(mask, "mask", sizes_of("mask", 4)),
        (declared(offsets, "offsets", bounds), declared(key_offsets, "key_offsets", bounds)),
        *(declared(x, f"lists_{n}", sizes_of(f"lists_{n}", 4)) for n, x in enumerate(lists)),
    )


@tw.jit
def list_blocks(
    like, mask, offsets, key_offsets, array_0, array_1, array_2, array_3,
    batch, heads, queries, keys, *, rules,
):  # fmt: skip
    """For each block of queries the live blocks of keys, and the other way round.

    `like` is any array, and says where the lists are made.
    """
    named("block_mask")
    any_array(like, "like")
    mask, offsets = declared_masks(mask, offsets, key_offsets)
    arrays = users_arrays(array_0, array_1, array_2, array_3)
    batch: T.int32
    heads: T.int32
    queries: T.int32
    keys: T.int32
    down, across = T.ceildiv(queries, BLOCK), T.ceildiv(keys, BLOCK)
    by_queries = T.empty((batch, heads, down, FIRST_ENTRY + across), dtype="int32")
    by_keys = T.empty((batch, heads, across, FIRST_ENTRY + down), dtype="int32")
    seen = T.alloc_global((batch * heads, down, across), "int32")
    sight = Sight(rules, queries, keys, mask, offsets, None, arrays, is_ragged=True)

    with T.Kernel(across, down, batch * heads, threads=128) as (x, y, z):
        first, key = y * BLOCK, x * BLOCK
        view = View(sight, z // heads, first, BLOCK, BLOCK)
        counts = T.alloc_fragment((BLOCK, BLOCK), "int32")
        by_row, total = T.alloc_fragment((BLOCK,), "int32"), T.alloc_fragment((1,), "int32")
        T.clear(total)
        if key < view.bottom[1] and key + BLOCK > view.top[0]:
            for i, j in T.Parallel(BLOCK, BLOCK):
                counts[i, j] = view.sees(z % heads, i, key + j) & (first + i < queries)
            T.reduce_sum(counts, by_row, dim=1)
            T.reduce_sum(by_row, total, dim=0)
        for i in T.Parallel(1):
            is_full = total[i] == T.min(queries - first, BLOCK) * BLOCK
            seen[z, y, x] = T.if_then_else(is_full, _FULL, T.min(total[i], _PARTIAL))

    with T.Kernel(down + across, heads, batch, threads=_AT_ONCE) as (x, h, b):
        z = b * heads + h
        if x < down:
            _compact(by_queries[b, h, x], across, lambda n: seen[z, x, n])
        else:
            _compact(by_keys[b, h, x - down], down, lambda n: seen[z, n, x - down])
    return by_queries, by_keys


_PARTIAL, _FULL = 1, 2


@T.macro
def _compact(entries, length, kind_of):
    places = T.alloc_shared((_AT_ONCE,), "int32")
    count = 0
    for kind, counter in ((_PARTIAL, PARTIAL), (_FULL, LIVE)):
        for start in T.serial(0, length, _AT_ONCE):
            for n in T.Parallel(_AT_ONCE):
                places[n] = kind_of(start + n) == kind
            T.cumsum(places)
            for n in T.Parallel(_AT_ONCE):
                if kind_of(start + n) == kind:
                    entries[FIRST_ENTRY + count + places[n] - 1] = start + n
            count += places[_AT_ONCE - 1]
        for _ in T.Parallel(1):
            entries[counter] = count
    for n in T.Parallel(length - count):
        entries[FIRST_ENTRY + count + n] = 0
