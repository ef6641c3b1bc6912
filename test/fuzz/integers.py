"""Statements whose integers wrap, or come near the ends of int32.

The reference wraps the arithmetic that is assigned to a name `h...`. Only small digests of such
numbers reach a buffer.
"""

from . import tiles
from .draft import Uniform

_LEAST, _MOST = -(2**31), 2**31 - 1
_FACTORS = (1664525, 1103515245, -1640531535, 2**30, 2**28, 3 * 2**29, 65536, 65537, 46341, 128, -1)
_ADDENDS = (1013904223, _MOST, _MOST - 2, _MOST - 40, _LEAST, _LEAST + 3, 2**30, -(2**30), 1, -7)
_DIVISORS = (2, 3, 7, 12, 64, 1000, 1024, 2**30, _MOST, -2, -5)


def _scalar(draft, value):
    name = draft.name("p")
    draft.parameters.append(f"{name}: T.int32")
    draft.sizes[name] = value
    return name


def _seed(draft, variables):
    """A run-time number: an index, a size, or an argument that may lie at an end of the type."""
    if draft.chance(0.15):
        return _scalar(draft, draft.choice(_ADDENDS))
    if draft.dynamic_names and draft.chance(0.3):
        return draft.choice(draft.dynamic_names)
    return draft.choice(variables) if variables and draft.chance(0.7) else str(draft.uniform())


def _expression(draft, variables, depth):
    if not depth:
        return _seed(draft, variables)
    inner, by = _expression(draft, variables, depth - 1), draft.choice(_DIVISORS)
    forms = (
        (5, lambda: f"({inner} * {draft.choice(_FACTORS)})"),
        (4, lambda: f"({inner} + {draft.choice(_ADDENDS)})"),
        (1, lambda: f"({draft.choice(_ADDENDS)} - {inner})"),
        (4, lambda: f"({inner} {draft.choice('++-*^&|')} {other()})"),
        (1, lambda: f"({inner} << {draft.choice((1, 7, 20, 30, 31))})"),
        (1, lambda: f"({inner} >> {draft.choice((1, 7, 20, 31))})"),
        (2, lambda: f"({inner} {draft.choice(('//', '%'))} {by})"),
        (1, lambda: f"T.ceildiv({inner}, {by})"),
        (1, lambda: f"T.{draft.choice(('min', 'max'))}({inner}, {other()})"),
    )

    def other():
        return _expression(draft, variables, draft.randrange(depth))

    weights, builders = zip(*forms, strict=True)
    return draft.choices(builders, weights)[0]()


def _hash(draft, variables=()):
    name = draft.name("h")
    draft.emit(f"{name} = {_expression(draft, variables, draft.randint(1, 4))}")
    return name


def _position(draft, number):
    """A hash as an index. One that only falls from below zero would be refused as a reversal."""
    may_fall = "-" in draft.lines[-1] or "<<" in draft.lines[-1]
    if may_fall:
        draft.emit(f"{number} = T.max({number}, {_LEAST + 1})")
    return number


def _digest(draft, number, variables):
    """From -1024 to 1024."""
    if draft.chance(0.35):
        other = _hash(draft, variables) if draft.chance(0.5) else draft.choice((0, *_ADDENDS))
        return f"T.if_then_else({number} {draft.choice(('<', '<=', '>', '>='))} {other}, 1, 2)"
    forms = ("{} % 1000", "{} % 768", "{} >> 21", "{} // 3000000", "T.ceildiv({}, 4194304)")
    return draft.choice(forms).format(number)


def hash_uniform(draft):
    """A hash steers later indices, branches and loops."""
    number, name, limit = _hash(draft), draft.name("u"), draft.choice((2, 3, 3, 4))
    draft.emit(f"{name} = {number} % {limit}")
    draft.scope.uniforms.append(Uniform(name, limit))


def hash_elements(draft):
    """Each element is the digest of a hash, or is read from where a hash points."""
    threads, by_thread = draft.scope.threads, draft.chance(0.3)
    size = len(threads) if by_thread else draft.size()
    target = draft.allocate((size,), "int32")

    def store(variable, index):
        number = _hash(draft, [variable])
        if draft.chance(0.3):
            source = draft.tensor("x", (draft.choice((8, 100, 1024)),), "int32")
            value = f"{source}[{_position(draft, number)}]"
        else:
            value = _digest(draft, number, [variable])
        draft.emit(f"{target.at(index)} = {value}")

    if by_thread:
        store("tx", f"tx - {threads.start}")
    else:
        with draft.under(f"for i in T.Parallel({size}):"):
            store("i", "i")
    draft.wrote(target)


def far_window(draft):
    """A window whose start wraps, mostly to somewhere outside its tensor."""
    size, dtype, start = draft.size(), draft.choice(("float16", "int32")), _hash(draft)
    source, target = draft.tensor("x", (4 * size,), dtype), draft.allocate((size,), dtype)
    start = _position(draft, start)
    draft.emit(f"T.copy({source}[{start}:{start} + {size}], {target})")
    draft.wrote(target)


def _known(draft, number):
    """The number as a constant, an argument, or a sum that ranges can bound."""
    if draft.chance(0.3):
        return str(number)
    if draft.chance(0.6):
        return _scalar(draft, number)
    return f"{number} {'-' if number > 0 else '+'} {draft.uniform()}"


def far_loop(draft):
    """A few trips that start or end at an end of int32."""
    step = draft.choice((1, 1, 2, 3, 5, 128, 2**20, 2**30, _MOST))
    span = min(step * draft.randrange(5) + draft.randrange(step), 2**32 - 8)
    low = draft.choice((_LEAST + draft.randrange(3), _MOST - draft.randrange(3) - span))
    ends, sign = (low, low + span), draft.choice((1, -1))
    bounds = [_known(draft, end) for end in ends[::sign]]
    bounds.append(_scalar(draft, sign * step) if draft.chance(0.3) else str(sign * step))
    loop = f"T.serial({', '.join(bounds)})"
    counter, total, threads = draft.name("k"), draft.name("t"), draft.scope.threads
    draft.emit(f"{total} = 0")
    with draft.under(f"for {counter} in {f'reversed({loop})' if draft.chance(0.2) else loop}:"):
        number = _hash(draft, [counter]) if draft.chance(0.5) else counter
        draft.emit(f"{total} = ({total} * 3 + 1 + ({_digest(draft, number, [counter])})) % 1021")
        if draft.chance(0.15):
            with draft.under(f"if {total} % 4 == 0:"):
                draft.emit("break")
    target = draft.allocate((len(threads),), "int32")
    draft.emit(f"{target.at(f'tx - {threads.start}')} = {total}")
    draft.wrote(target)


def far_pipeline(draft):
    """Copies that run ahead of an index which has no room left."""
    trips, stages, name = draft.randint(1, 5), draft.choice((2, 3, 4)), draft.name("k")
    first = draft.choice((_MOST - trips, _MOST - trips, _LEAST))
    start, stop = (_scalar(draft, n) if draft.chance(0.6) else n for n in (first, first + trips))
    counter, shape = Uniform(f"({name} - {first})", trips), draft.shape()
    header = f"for {name} in T.Pipelined({start}, {stop}, num_stages={stages}):"
    with draft.inner_scope(header, counter=counter, stages=max(stages, draft.scope.stages)):
        tiles.publish(draft, tiles.load(draft, shape, space="shared", along={0: counter}))


STATEMENTS = {hash_uniform: 2, hash_elements: 4, far_window: 1, far_loop: 3, far_pipeline: 1}
