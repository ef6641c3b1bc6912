"""The headers of loops, and the conditions and exits in them."""

from contextlib import contextmanager

from .draft import Uniform
from .tiles import publish_all


def _bounds(draft, stages):
    """The arguments of `range`, the most that the counter reaches, and whether it surely runs."""
    first = draft.choice((0, 0, 0, 1, 2))
    trips = draft.choice((*range(stages + 2), 2, 3, 4, 5, 2 * stages + 2))
    if draft.policy == "stream_k" and not draft.scope.depth:
        # Blocks share a tile only if its loop is long, and as long as every other's.
        last = first + draft.randint(6, 12)
        if draft.chance(0.6):
            return f"{first}, {last}", last, True
        return f"{first}, T.clamp({draft.scalar()}, 0, 2) * 2 + {last - 2}", last + 2, True
    if draft.chance(0.5):
        return f"{first}, {first + trips}", first + max(trips, 1), trips > 0
    if draft.chance(0.35):
        start = draft.loaded(3) if draft.chance(0.3) else first
        return f"{start}, {draft.loaded(first + stages + 3)}", first + stages + 2, False
    step, extra = draft.uniform(), draft.randrange(3)
    limit = step.limit + extra
    return draft.choice(
        (
            (f"{step} + {extra}", limit, extra > 0),
            (f"{step}, {limit - 1}", limit, extra > 0),
            (f"T.min({step} + {extra}, 3)", limit, extra > 0),
            (f"T.ceildiv({step} * 3 + {extra}, 4)", limit, extra > 0),
        )
    )


@contextmanager
def counted(draft, pipelined=False):
    """Opens a loop, and gives its counter."""
    outer, stages = draft.scope, draft.choice((0, 1, 2, 2, 2, 3, 3, 3, 4))
    bounds, limit, runs = _bounds(draft, stages)
    counter = Uniform(draft.name("k"), limit)
    if pipelined or draft.chance(0.6):
        iterator = f"Pipelined({bounds}, num_stages={stages})"
    else:
        iterator, stages = f"{draft.choice(('serial', 'serial', 'unroll'))}({bounds})", 1
    header = f"for {counter} in T.{iterator}:"
    with draft.inner_scope(header, counter=counter, stages=max(stages, outer.stages)) as scope:
        scope.uniforms.append(counter)
        yield counter
        if draft.chance(0.05):
            leave(draft, "break")
        if runs and draft.chance(0.3):
            outer.live = scope.live
        publish_all(draft, outer.live)


def condition(draft):
    """A test that all threads share, and that holds more often than not."""
    if draft.chance(0.6):
        return f"{draft.loaded(3)} > 0"
    counter = draft.scope.counter or draft.uniform()
    other = draft.uniform()
    tests = (f"!= {other}", f"<= {other} + 1", "% 2 == 0", "> 0")
    return f"{counter} {draft.choice(tests)}" if draft.chance(0.8) else f"{other} != 1"


def leave(draft, how=None):
    """Ends the loop, or this trip of it, under a condition."""
    with draft.under(f"if not {condition(draft)}:"):
        draft.emit(how or draft.choice(("break", "break", "continue")))
