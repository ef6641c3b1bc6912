"""Statements under control that differs by thread, and updates of one element that collide."""

from contextlib import ExitStack, contextmanager

from .draft import WIDE
from .tiles import condition, element, index, loop_header, operand


def _cast(value, buffer):
    return f'T.cast({value}, "{buffer.dtype}")'


def _filled(draft, shape, dtype=None):
    target = draft.allocate(shape, dtype or draft.choice(WIDE))
    draft.emit(f"T.fill({target}, {draft.randrange(3)})")
    return target


def _digits(draft, size, variables):
    """An index below `size` that joins some digits of the variables."""
    terms, place = [], 1
    for name, extent in draft.sample(list(variables.items()), len(variables)):
        low = draft.choice([n for n in (1, 1, 2, 4, 8) if n <= extent])
        radix = draft.choice((2, 4, 8, extent // low, extent // low))
        if place * radix <= size:
            terms.append(f"{name} // {low} % {radix} * {place}")
            place *= radix
    room = size // place
    return " + ".join(
        [*terms, f"{draft.uniform()} % {room} * {place}" if draft.chance(0.2) else "0"]
    )


def collide(draft):
    """Many iterations of a parallel loop update one element, by plain assignment."""
    source = operand(draft)
    variables = dict(zip("ijl", source.shape, strict=False))
    target = (
        draft.pick(lambda b: b.dtype in WIDE and b is not source) if draft.chance(0.5) else None
    )
    target = target or _filled(draft, draft.shape())
    own = source.at(*variables)
    place = draft.choice(
        (
            lambda: element(draft, target, variables),
            lambda: target.at(*(_digits(draft, size, variables) for size in target.shape)),
            lambda: target.at(*(_digits(draft, size, variables) for size in target.shape)),
            lambda: target.at(*(f'T.cast({own}, "int32") % {size}' for size in target.shape)),
        )
    )()
    value = _cast(own, target)
    forms = (f"+= {value}", f"+= {value}", f"-= {value}", f"= T.max({place}, {value})")
    forms += (
        f"= T.min({place}, {value})",
        f"= T.if_then_else({place} < {value}, {value}, {place})",
    )
    with draft.under(loop_header(draft, variables, True)), ExitStack() as stack:
        if draft.chance(0.3):
            stack.enter_context(draft.under(f"if {condition(draft, variables)}:"))
        if draft.chance(0.1):
            stack.enter_context(
                draft.under(f"for {draft.name('k')} in T.serial({draft.uniform()} + 1):")
            )
        draft.emit(f"{place} {draft.choice(forms)}")
    draft.wrote(target)


@contextmanager
def _divergent(draft, depth):
    """Branches and loops that the threads of the range do not take alike."""
    threads, step = draft.scope.threads, draft.uniform()
    own, count = f"(tx - {threads.start})", len(threads)
    bound = f"{step} * {draft.randint(1, count)} + {draft.randint(1, count)}"
    headers = (
        lambda: f"if {own} < {bound}:",
        lambda: f"if (tx + {step}) % {draft.choice((2, 3, 5, 64))} != 1:",
        lambda: f"if {draft.tensor('x', (threads.stop,), 'int32')}[tx] > 0:",
        lambda: f"for {draft.name('k')} in T.serial({own}, {bound} + {count}, {count}):",
        lambda: f"for {draft.name('k')} in T.serial((tx + {step}) % 3):",
        lambda: f"for {draft.name('k')} in T.serial({step} + 1):",
    )
    with ExitStack() as stack:
        for level in range(depth):
            stack.enter_context(draft.under(draft.choice(headers if level else headers[:-1])()))
        yield own


def exchange(draft):
    """Threads read what others have just written, where no barrier could stand."""
    threads = draft.scope.threads
    if draft.syncs_by_hand or len(threads) == 1:
        return
    count, dtype = len(threads), draft.choice(WIDE)
    cells, seen = _filled(draft, (count,), dtype), _filled(draft, (count,), dtype)
    with _divergent(draft, draft.randint(1, 2)) as own:
        for _ in range(draft.randint(1, 2)):
            draft.emit(f"{cells.at(own)} = {_cast('tx % 7', cells)} + {seen.at(own)}")
            other = cells.at(index(draft, count, {own: count}))
            draft.emit(f"{seen.at(own)} = {other} - {seen.at(own)}")
    draft.wrote(cells)
    draft.wrote(seen)


def sum_in_warps(draft):
    """Over the lanes that are there."""
    threads = draft.scope.threads
    source, sums = operand(draft), _filled(draft, (len(threads),))
    with _divergent(draft, draft.randrange(3)) as own:
        value = _cast(element(draft, source, {"tx": threads.stop}), sums)
        draft.emit(f"{sums.at(own)} += T.warp_reduce_sum({value})")
    draft.wrote(sums)


STATEMENTS = {collide: 5, exchange: 3, sum_in_warps: 1}
