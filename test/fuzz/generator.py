"""Puts random statements together, in loops, branches and roles, into a well-formed kernel."""

import itertools

from tilewright_ir.targets import TARGETS

from . import divergence, integers, pipelines, products, signals, threads, tiles
from .draft import Draft, Uniform
from .fetches import fetch
from .loops import counted
from .ordering import with_ranges_ordered
from .reference import IllFormed, interpret

_MAX_DEPTH = 3
_MAX_LINES = 24
"""No statement starts after this many lines, so that a kernel compiles in about a second."""


def generate(seed, target):
    """The source of a module that defines `main`. It depends on nothing but the arguments."""
    chip = TARGETS[target]
    for attempt in itertools.count():
        draft = Draft(f"{seed}/{attempt}", chip.has_tma, chip.has_wgmma)
        if draft.is_tuned:
            _tuned(draft)
        else:
            statements(draft, draft.randint(1, 6))
        tiles.publish_all(draft, [])
        if draft.is_tuned and draft.chance(0.12):
            draft.choice(list(signals.STATEMENTS))(draft)
        try:
            if interpret(source := draft.text()).after:
                return with_ranges_ordered(source)
        except IllFormed:
            pass


def _tuned(draft):
    if draft.chance(0.05):
        draft.choice(list(signals.STATEMENTS))(draft)
    statements(draft, draft.chance(0.1))
    attends = draft.chance(
        0.1 if draft.policy == "stream_k" else 0.8 if draft.threads == 384 else 0.5
    )
    (attention_loop if attends else gemm_loop)(draft)
    if len(draft.lines) < _MAX_LINES // 2 and draft.deviates(0.2):
        if draft.chance(0.7):
            tiles.publish_all(draft, [])
        gemm_loop(draft)
    statements(draft, draft.choice((0, 0, 0, 1, 2)))


def statements(draft, count):
    for _ in range(count):
        if len(draft.lines) < _MAX_LINES:
            table = _SIMPLE | (_COMPOUND if draft.scope.depth < _MAX_DEPTH else {})
            weights = [weight * draft.tastes[kind] for kind, weight in table.items()]
            draft.choices(list(table), weights)[0](draft)


def _meddle(draft):
    statements(draft, 1)


def loop(draft):
    with counted(draft) as counter:
        if draft.chance(0.7):
            tile = draft.allocate(draft.shape(), space="shared")
            fetch(draft, tile, {draft.randrange(len(tile.shape)): counter})
        statements(draft, draft.randint(1, 3))


def gemm_loop(draft):
    pipelines.gemm_loop(draft, _meddle)


def attention_loop(draft):
    pipelines.attention_loop(draft, _meddle)


def while_loop(draft):
    counter, outer = Uniform(draft.name("w"), 4), draft.scope
    draft.emit(f'{counter} = T.alloc_var("int32", 0)')
    with draft.inner_scope(f"while {counter} <= {draft.uniform()} % 4:", counter=counter) as scope:
        scope.uniforms.append(counter)
        statements(draft, draft.randint(1, 2))
        tiles.publish_all(draft, outer.live)
        draft.emit(f"{counter} += {draft.choice((1, 2))}")


def _region(draft, header, **changes):
    outer = draft.scope
    with draft.inner_scope(header, **changes) as scope:
        if "threads" in changes and draft.chance(0.7):
            scope.live = [buffer for buffer in scope.live if buffer.space != "fragment"]
        statements(draft, draft.randint(1, 2))
        if "threads" in changes and draft.chance(0.5):
            outer.live += [b for b in scope.live if b not in outer.live and b.space != "fragment"]
        tiles.publish_all(draft, outer.live)


def branch(draft):
    test = draft.choice(("% 2 == 0", "> 0", "< 1", "!= 1"))
    _region(draft, f"if {draft.uniform()} {test}:")
    if draft.chance(0.4):
        _region(draft, "else:")


def role(draft):
    """Whole warps, or threads of one warp, run statements of their own."""
    own = draft.scope.threads
    edges = range(own.start, own.stop + 1, 32)
    if len(edges) < 2 or draft.chance(0.15):
        start = draft.choice(edges[:-1] or edges)
        edges = range(start, min(start + 32, own.stop) + 1, draft.choice((1, 8, 16)))
    first, last = sorted(draft.sample(edges, 2)) if len(edges) > 1 else (own.start, own.stop)
    if own.start == 0 and own.stop >= 256 and draft.chance(0.6):
        group = draft.randrange(own.stop // 128)
        return _region(draft, f"with T.ws({group}):", threads=range(128 * group, 128 * group + 128))
    test = f"tx < {last}" if first == own.start else f"(tx >= {first}) & (tx < {last})"
    _region(draft, f"if {test}:", threads=range(first, last))


_SIMPLE = {
    tiles.load: 3,
    tiles.publish: 1,
    tiles.fill: 2,
    tiles.copy: 4,
    tiles.copy_part: 4,
    tiles.transpose: 1,
    tiles.reshape: 1,
    tiles.reduce: 7,
    tiles.scan: 1,
    tiles.parallel: 10,
    tiles.serial_in_parallel: 1,
    tiles.scatter: 2,
    tiles.reducer: 1,
    tiles.parallel_on_window: 3,
    tiles.update_reshaped: 1,
    tiles.accumulate: 1,
    threads.store_by_thread: 2,
    threads.gather_by_thread: 2,
    threads.count_by_thread: 1,
    threads.read_scalar: 2,
    threads.write_scalar: 2,
    threads.barrier: 0.5,
    products.gemm: 8,
    products.async_load: 0.5,
    **divergence.STATEMENTS,
    **integers.STATEMENTS,
    **signals.STATEMENTS,
}
_COMPOUND = {
    loop: 7,
    while_loop: 1,
    branch: 3,
    role: 6,
    products.scheduled_loop: 2,
    products.handshake: 2,
    gemm_loop: 3,
    attention_loop: 1,
}
