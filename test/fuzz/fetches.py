"""The ways to fill a tile from tensors in a loop: whole, in parts, from pages, or by a gather.

Each takes `along`, which gives dimensions of the tile the uniforms that they step with.
"""

from .loops import condition
from .signals import relayed

_STORED_TYPES = ("float32", "float16", "bfloat16", "int8", "int32")


def fetch(draft, tile, along):
    """Many are plain copies, so that loops mix those with every other kind."""
    ways = {way: weight * draft.tastes[way] for way, weight in _WAYS.items()}
    if len(tile.shape) != 2 or not draft.deviates(0.6):
        ways = {_whole: 1}
    draft.choices(list(ways), ways.values())[0](draft, tile, along)
    return draft.wrote(tile)


def _stored_type(draft, tile, converts=0.1):
    if "u" in tile.dtype or not draft.chance(converts):
        return tile.dtype
    return draft.choice(_STORED_TYPES)


def _source(draft, tile, along, replaced=None):
    """A new input, and where the tile starts in it. `replaced` gives dimensions other sizes."""
    starts, sizes = [], []
    for dim, extent in enumerate(tile.shape):
        step = along.get(dim)
        starts.append(f"{step} * {extent} + " if step else "")
        own = draft.ragged(step.limit * extent, extent) if step else extent
        sizes += (replaced or {}).get(dim, [own])
    name = draft.tensor("x", sizes, _stored_type(draft, tile))
    if draft.chance(0.06):
        draft.preamble.append(f"T.annotate_safe_value({{{name}: 2}})")
    return name, starts


def _table(draft, length, rows):
    """A tensor of row numbers, of which some may lie outside the rows."""
    beyond = draft.choice((0, 0, 1, 1 + rows // 4))
    dtype = draft.choice(("int32",) * 6 + ("int64", "int16"))
    return draft.indices((length,), -beyond, rows + beyond, dtype)


def _span(start, extent):
    return f"{start}:{start} + {extent}"


def _whole(draft, tile, along, converts=0.08):
    window = draft.source_window(tile.shape, _stored_type(draft, tile, converts), along)
    draft.emit(f"T.copy({window}, {tile}{', disable_tma=True' * draft.chance(0.05)})")


def _converted(draft, tile, along):
    _whole(draft, tile, along, converts=1)


def _in_parts(draft, tile, along):
    """The parts may differ in size and source, and one may be set or left as it was."""
    dim = draft.choice((0, 0, 1))
    size, (source, starts) = tile.shape[dim], _source(draft, tile, along)

    def windows(first, extent):
        own = [(first, extent) if d == dim else (0, n) for d, n in enumerate(tile.shape)]
        there = (_span(f"{start}{a}", n) for start, (a, n) in zip(starts, own, strict=True))
        return f"{source}[{', '.join(there)}]", tile.at(*(_span(a, n) for a, n in own))

    count = draft.choice((2, 2, 4))
    if size % count == 0 and draft.chance(0.6):
        part, kind = draft.name("q"), draft.choice(("unroll", "serial"))
        with draft.under(f"for {part} in T.{kind}({count}):"):
            draft.emit(
                "T.copy({}, {})".format(*windows(f"{part} * {size // count}", size // count))
            )
        return
    cut = draft.choice((size // 2, size // 2, size // 4, draft.randrange(size)))
    first, second = draft.sample([(0, cut), (cut, size - cut)], 2) if cut else [(0, size)] * 2
    draft.emit("T.copy({}, {})".format(*windows(*first)))
    if draft.chance(0.15):
        draft.setup.append(f"T.fill({tile}, 1)")
    elif draft.chance(0.15):
        draft.emit(f"T.clear({windows(*second)[1]})")
    else:
        source = _source(draft, tile, along)[0] if draft.chance(0.4) else source
        overlaps = second[0] > 0 and draft.chance(0.1)
        draft.emit("T.copy({}, {})".format(*windows(second[0] - overlaps, second[1] + overlaps)))


def _page_size(draft, rows):
    return draft.choice([n for n in (1, 4, 8, 8, 16, 16, 32) if rows % n == 0])


def _paged(draft, tile, along):
    (rows, columns), pages, step = tile.shape, 5, along.get(0)
    size = _page_size(draft, rows)
    count, page, is_flat = rows // size, draft.name("q"), draft.chance(0.5)
    source, starts = _source(draft, tile, along, {0: [pages * size] if is_flat else [pages, size]})
    table = _table(draft, count * (step.limit if step else 1), pages)
    number = f"{table}[{step} * {count} + {page}]" if step else f"{table}[{page}]"
    kind = draft.choice(("unroll", "serial")) if count <= 8 else "serial"
    with draft.under(f"for {page} in T.{kind}({count}):"):
        draft.emit(f"{(name := draft.name('u'))} = {number}")
        first = _span(f"{name} * {size}", size) if is_flat else f"{name}, 0:{size}"
        window = f"{source}[{first}, {_span(f'{starts[1]}0', columns)}]"
        draft.emit(f"T.copy({window}, {tile.at(_span(f'{page} * {size}', size), f'0:{columns}')})")


def _staged(draft, table, start, extent):
    """Row numbers on the chip, copied in each trip or, if they allow it, once."""
    held = draft.allocate((extent,), "int32", draft.choice(("shared", "fragment")), plain=True)
    line = f"T.copy({table}[{_span(f'{start}0', extent)}], {held})"
    if start[:2] in ("", "bx", "by") and draft.chance(0.7):
        draft.setup.append(line)
    else:
        draft.emit(line)
    return held


def _gathered(draft, tile, along):
    dim = int(draft.chance(0.1))
    extent, step, variable, rows = tile.shape[dim], along.get(dim), "ij"[dim], 24
    length = extent * (step.limit if step else 1)
    size = _page_size(draft, extent) if draft.chance(0.3) else None
    source, starts = _source(draft, tile, along, {dim: [rows, size] if size else [rows]})
    table, position = _table(draft, length // (size or 1), rows), f"{starts[dim]}{variable}"
    if size:
        number = f"{table}[({position}) // {size}]"
    elif draft.chance(0.3):
        number = _staged(draft, table, starts[dim], extent).at(variable)
    else:
        number = f"{table}[{position}]"
    indices = [f"{starts[0]}i", f"{starts[1]}j"]
    indices[dim] = f"{number}, ({position}) % {size}" if size else number
    masks = (f"{number} >= 2", f"{position} < {draft.loaded(length + 1)}")
    mask = draft.choice(masks) if draft.chance(0.5) else None
    _assign(draft, tile, f"{source}[{', '.join(indices)}]", mask)


def _moved(draft, tile, along):
    """A parallel loop with no table, which may reverse the rows or compute a little."""
    source, starts = _source(draft, tile, along)
    row = f"{tile.shape[0] - 1} - i" if draft.chance(0.15) else "i"
    value = f"{source}[{starts[0]}{row}, {starts[1]}j]"
    if "u" not in tile.dtype and draft.chance(0.2):
        value = draft.choice((f"-{value}", f"{value} + 1"))
    masks = (f"{starts[1]}j < {draft.randrange(2 * tile.shape[1])}", f"{starts[0]}i >= j")
    _assign(draft, tile, value, draft.choice(masks) if draft.chance(0.3) else None)


def _assign(draft, tile, value, mask):
    (rows, columns), element = tile.shape, tile.at("i", "j")
    other = draft.choice((0, 0, 0, 1))
    if mask and draft.chance(0.6):
        value, mask = f"T.if_then_else({mask}, {value}, {other})", None
    if not mask and columns % 8 == 0 and tile.space == "shared" and draft.chance(0.1):
        with (
            draft.under(f"for i, l in T.Parallel({rows}, {columns // 8}):"),
            draft.under(f"for {(lane := draft.name('q'))} in T.vectorized(8):"),
        ):
            draft.emit(f"j = l * 8 + {lane}")
            draft.emit(f"{element} = {value}")
        return
    with draft.under(f"for i, j in T.Parallel({rows}, {columns}):"):
        if not mask:
            draft.emit(f"{element} = {value}")
            return
        with draft.under(f"if {mask}:"):
            draft.emit(f"{element} = {value}")
        if draft.chance(0.25):
            draft.setup.append(f"T.fill({tile}, {other})")
            return
        with draft.under("else:"):
            draft.emit(f"{element} = {other}")


def _at_loaded_place(draft, tile, along):
    """As a block-sparse loop reads its list of live blocks."""
    _whole(
        draft, tile, along | {draft.choice(list(along) or [0]): draft.loaded(3, draft.chance(0.7))}
    )


def _under_condition(draft, tile, along):
    """Otherwise the tile comes from elsewhere, is cleared, or keeps what it held."""
    with draft.inner_scope(f"if {condition(draft)}:"):
        fetch(draft, tile, along)
    if draft.chance(0.3):
        draft.setup.append(f"T.fill({tile}, 1)")
        return
    with draft.inner_scope("else:"):
        if draft.chance(0.5):
            _whole(draft, tile, along)
        else:
            draft.emit(f"T.clear({tile})")


def _written_here(draft, tile, along):
    """The kernel itself wrote the source: this block or the one before, perhaps a trip ago."""
    if draft.syncs_by_hand or not draft.scope.counter:
        return _whole(draft, tile, along)
    shape, step = (draft.blocks, 2, *tile.shape), draft.scope.counter
    rest = ", ".join(f"0:{size}" for size in tile.shape)
    first, kept = (draft.tensor(stem, shape, tile.dtype, regular=True) for stem in ("x", "out"))
    draft.setup.append(f"T.copy({first}[block, 0:2, {rest}], {kept}[block, 0:2, {rest}])")
    writer = relayed(draft) if draft.chance(0.5) else "block"
    draft.emit(f"T.copy({kept}[{writer}, {step} % 2, {rest}], {tile})")
    if writer == "block" and draft.chance(0.5):
        draft.emit(f"T.copy({tile}, {kept}[block, ({step} + 1) % 2, {rest}])")


_WAYS = {
    _gathered: 6,
    _paged: 3,
    _in_parts: 3,
    _moved: 2,
    _converted: 1,
    _at_loaded_place: 1,
    _under_condition: 2,
    _written_here: 0.6,
}
