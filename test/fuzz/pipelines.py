"""Loops of fetches and products, as kernels written for speed have them.

A body is a list of steps, each a function that writes statements on buffers that exist already.
So a step can go under a condition, come again in its `else` or in a later loop, and have an exit
before it. `meddle` writes any other statement.
"""

import contextlib
from functools import partial

from . import signals
from .draft import Uniform
from .fetches import fetch
from .loops import condition, counted, leave
from .products import OPERAND_TYPES, options, sizes, sum_type
from .tiles import publish_all


def _block_ids(draft):
    return Uniform("by", draft.grid[1]), Uniform("bx", draft.grid[0])


def _each(draft, shape, line):
    with draft.under(f"for i, j in T.Parallel{shape}:"):
        draft.emit(line)


def _copy(draft, source, target):
    draft.emit(f"T.copy({draft.read(source)}, {draft.wrote(target)})")


def _gemm(draft, left, right, result, keywords, clear=False):
    operands = f"{draft.read(left)}, {draft.read(right)}, {draft.wrote(result)}"
    draft.emit(f"T.gemm({operands}, clear_accum={clear}, {keywords})")


def _filled(draft, shape, dtype, value=0):
    buffer = draft.allocate(shape, dtype, "fragment")
    draft.emit(f"T.fill({buffer}, {value})" if value else f"T.clear({buffer})")
    return draft.wrote(buffer)


def _loading(draft, tile, stepped, fixed):
    """The step that fetches a tile: along `stepped` by trip, and along the other by `fixed`."""
    along = {1 - stepped: fixed} if fixed else {}
    return lambda: fetch(draft, tile, along | {stepped: draft.scope.counter})


def _edit(draft, tile):
    if draft.chance(0.5):
        _each(draft, tile.shape, f"{tile.at('i', 'j')} = T.max({tile.at('i', 'j')}, 0)")
    else:
        draft.emit(f"T.clear({tile.at(f'0:{-(-tile.shape[0] // 4)}', f'0:{tile.shape[1]}')})")


def _operand(draft, shape, dtype, stepped, fixed, in_registers=0.03):
    """The buffer that a product reads, the step that fetches it, and those that prepare it."""
    passes = draft.deviates(in_registers + 0.04)
    stored = "int8" if passes and "u" not in dtype and draft.chance(0.4) else dtype
    space = "fragment" if not passes and draft.deviates(in_registers / 2) else "shared"
    tile = fetched = draft.allocate(shape, stored, space)
    steps = [partial(_edit, draft, fetched)] * draft.deviates(0.06)
    if passes:
        space = draft.choices(("fragment", "shared"), (in_registers, 0.04))[0]
        tile = draft.allocate(shape, dtype, space)
        steps.append(partial(_copy, draft, fetched, tile))
    return tile, _loading(draft, fetched, stepped, fixed), steps


def _scales(draft, shape, dtype):
    """A row or column that each trip fetches: its element at `i` and `j`, and the step."""
    m, n = shape
    size, indices = draft.choice([((1, n), "0j")] * 2 + [((m, 1), "i0"), ((n,), "j"), ((m,), "i")])
    tile = draft.allocate(size, dtype, draft.choice(("shared", "shared", "fragment")), plain=True)

    def step():
        draft.read(fetch(draft, tile, {max(indices.find("0"), 0): draft.scope.counter}))

    return tile.at(*indices), step


def _play(draft, steps):
    """Writes the steps, with some of them under a condition."""
    first = last = len(steps)
    if draft.deviates(0.35):
        first = draft.choice((0, 0, len(steps) - 1, draft.randrange(len(steps))))
        last = draft.choice((len(steps), len(steps), draft.randint(first + 1, len(steps))))
    for step in steps[:first]:
        step()
    if first == last:
        return
    outer, has_else = draft.scope, draft.chance(0.3)
    with draft.inner_scope(f"if {condition(draft)}:") as scope:
        for step in steps[first:last]:
            step()
    written = [buffer for buffer in scope.live if buffer not in outer.live]
    repeats = has_else and last - first < 5 and draft.chance(0.6)
    if has_else:
        with draft.inner_scope("else:"):
            for step in steps[first:last] if repeats else [partial(_clamp_one, draft, outer.live)]:
                step()
    if last < len(steps) and not repeats:
        draft.setup += [f"T.fill({buffer}, 1)" for buffer in written]
    for step in steps[last:]:
        step()


def _clamp_one(draft, live):
    sums = [b for b in live if b.space == "fragment" and len(b.shape) == 2 and "32" in b.dtype]
    if sums:
        element = (chosen := draft.choice(sums)).at("i", "j")
        _each(draft, chosen.shape, f"{element} = T.max({element}, 0)")


def _loops(draft, steps, meddle):
    """Runs the steps in a pipelined loop, or in two or three in turn."""
    extras = {meddle: 0.12 if draft.is_tuned else 0.4, leave: 0.1}
    extras |= {signals.clock: 0.03, signals.ticket: 0.02}
    peeled = draft.choice(("first", "last")) if draft.deviates(0.15) else None
    if peeled == "first":
        _one_trip(draft, steps)
    for _ in range(draft.choice((2, 2, 3)) if len(steps) < 8 and draft.deviates(0.25) else 1):
        body = list(steps)
        for extra, probability in extras.items():
            if draft.deviates(probability):
                body.insert(draft.randint(0, len(body)), partial(extra, draft))
        with counted(draft, pipelined=True):
            _play(draft, body)
    if peeled == "last":
        _one_trip(draft, steps)


def _one_trip(draft, steps):
    """Writes the steps outside any loop of their own."""
    with draft.inner_scope("if True:", counter=draft.loaded(2, by_trip=False)):
        for step in steps:
            step()


@contextlib.contextmanager
def _perhaps_nested(draft):
    """An outer loop makes the pipelined one start again, with an epilogue between."""
    if draft.scope.depth or not draft.deviates(0.15):
        yield
        return
    with counted(draft):
        yield
        publish_all(draft, [])


def gemm_loop(draft, meddle):
    """One product, or two with the same left side, perhaps scaled before or after each trip's."""
    (m, n, k), dtype = sizes(draft), draft.choice(OPERAND_TYPES)
    transpose_a, transpose_b = draft.chance(0.15), draft.chance(0.5)
    keywords, sums = options(draft, transpose_a, transpose_b), sum_type(dtype)
    rows, columns = _block_ids(draft)
    with _perhaps_nested(draft):
        shape = (k, m) if transpose_a else (m, k)
        left, load, steps = _operand(draft, shape, dtype, int(not transpose_a), rows, 0.2)
        loads, results = [load], []
        for _ in range(1 + draft.deviates(0.12)):
            results.append(result := _filled(draft, (m, n), sums, draft.chance(0.1) * 2))
            shape = (n, k) if transpose_b else (k, n)
            right, load, more = _operand(draft, shape, dtype, int(transpose_b), columns)
            loads.append(load)
            steps += more
            product, element = partial(_gemm, draft, left, right), result.at("i", "j")
            if not draft.deviates(0.25):
                steps.append(partial(product, result, keywords))
                continue
            scale, load = _scales(draft, (m, n), sums)
            loads.append(load)
            if draft.chance(0.5):
                part = draft.allocate((m, n), sums, "fragment")
                steps.append(lambda p=part, f=product: (f(p, keywords, True), draft.read(p)))
                line = f"{element} = {element} + {part.at('i', 'j')} * {scale}"
                steps.append(partial(_each, draft, (m, n), line))
            else:
                line = f"{element} *= T.if_then_else({scale} > 0, -1, 1)"
                pair = [partial(_each, draft, (m, n), line), partial(product, result, keywords)]
                steps += draft.sample(pair, 2)
        _loops(draft, draft.sample(loads, len(loads)) + steps, meddle)
        for result in results:
            draft.wrote(result)


def _mask(draft, scores, value):
    (m, n), step = scores.shape, draft.scope.counter
    visible = draft.choice(
        (
            f"by * {m} + i + {draft.choice((0, 0, n, 5))} >= {step} * {n} + j",
            f"{step} * {n} + j < {step.limit * n - draft.randrange(2 * n)}",
            f"{step} * {n} + j > by * {m} + i - {draft.randint(1, 2 * n)}",
            f"{step} * {n} + j < {{}}",
        )
    )
    if "{}" in visible:
        visible = visible.format(draft.loaded(step.limit * n + 1, by_trip=False))
    chosen = f'T.if_then_else({visible}, {value}, -T.infinity("float32"))'
    _each(draft, scores.shape, f"{draft.wrote(scores).at('i', 'j')} = {chosen}")


def _softmax(draft, scores, most, before, total):
    """A running maximum and sum, with weights that are whole numbers."""
    element = scores.at("i", "j")
    draft.emit(f"T.copy({most}, {draft.read(draft.wrote(before))})")
    draft.emit(f"T.reduce_max({scores}, {most}, dim=1, clear=False)")
    weight = draft.choice(("T.max({} + 20, 0)", "T.exp2(T.max({} + 4, 0))"))
    _each(draft, scores.shape, f"{element} = {weight.format(f'{element} - {most}[i]')}")
    draft.emit(f"T.reduce_sum({scores}, {total}, dim=1, clear=False)")


def _narrowed(draft, tile, dtype):
    """A tile as the left side of a product, and the step that makes it."""
    narrow = draft.allocate(tile.shape, dtype, "shared" if draft.deviates(0.3) else "fragment")
    return narrow, partial(_copy, draft, tile, narrow)


def attention_loop(draft, meddle):
    """Two or three chained products, with a mask and a running maximum after the first."""
    (m, n, d), dtype = sizes(draft), draft.choice(("float16", "bfloat16"))
    rows, heads = _block_ids(draft)
    keywords = "policy=T.GemmWarpPolicy.FullRow" if not draft.deviates(0.3) else options(draft)
    transposed = f"transpose_B=True, {keywords}"
    queries = draft.allocate((m, d), dtype, draft.choice(("shared",) * 4 + ("fragment",)))
    fetch(draft, queries, {0: rows})
    scores = draft.allocate((m, n), "float32", "fragment")
    before = draft.allocate((m,), "float32", "fragment")
    result, total = _filled(draft, (m, d), "float32"), _filled(draft, (m,), "float32")
    most = _filled(draft, (m,), "float32", -1000)

    keys, load, steps = _operand(draft, (n, d), dtype, 0, heads)
    steps.insert(0, load)
    score, element = partial(_gemm, draft, queries, keys, scores, transposed), scores.at("i", "j")
    if draft.chance(0.4):
        steps += [partial(_mask, draft, scores, 0), score]
    else:
        steps.append(partial(score, clear=True))
        steps += [partial(_mask, draft, scores, element)] * draft.chance(0.7)
    steps.append(partial(_softmax, draft, scores, most, before, total))
    if draft.deviates(0.25):
        other, load, more = _operand(draft, (n, d), dtype, 0, None)
        steps.insert(draft.choice((0, len(steps))), load)
        steps += more
        if draft.chance(0.5):
            # Through the width of a head and back: each product needs the one before.
            middle = draft.allocate((m, d), "float32", "fragment")
            weights, narrow = _narrowed(draft, scores, dtype)
            steps += [narrow, partial(_gemm, draft, weights, other, middle, keywords, True)]
            element, scores, n = middle.at("i", "j"), middle, d
            steps.append(
                partial(_each, draft, (m, d), f"{element} = T.max(T.min({element}, 9), 0)")
            )
        else:
            # As in a backward pass, two products that need nothing of each other feed the third.
            beside = draft.allocate((m, n), "float32", "fragment")
            steps.append(partial(_gemm, draft, queries, other, beside, transposed, True))
            line = f"{element} *= T.if_then_else({beside.at('i', 'j')} > 0, 1, -1)"
            steps.append(lambda: (_each(draft, (m, n), line), draft.read(beside)))
    weights, narrow = _narrowed(draft, scores, dtype)
    steps.append(narrow)
    values = keys
    if keys.shape != (n, d) or draft.chance(0.8):
        values, load, more = _operand(draft, (n, d), dtype, 0, None)
        steps.insert(draft.choice((1, len(steps), len(steps))), load)
        steps += more
    element, sign = result.at("i", "j"), f"T.if_then_else({most}[i] > {before}[i], -1, 1)"
    if draft.deviates(0.3):
        part = (
            scores
            if n == d and draft.chance(0.5)
            else draft.allocate((m, d), "float32", "fragment")
        )
        steps.append(
            lambda: (_gemm(draft, weights, values, part, keywords, True), draft.read(part))
        )
        steps.append(
            partial(_each, draft, (m, d), f"{element} = {element} * {sign} + {part}[i, j]")
        )
    else:
        steps += [partial(_each, draft, (m, d), f"{element} *= {sign}")] * draft.chance(0.9)
        steps.append(partial(_gemm, draft, weights, values, result, keywords))
    _loops(draft, steps, meddle)
    draft.wrote(result)
