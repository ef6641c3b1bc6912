"""Statements on whole tiles, and parallel loops. Each function writes one at random."""

import math

from .draft import TYPES, WIDE, Buffer


def holds(target, source):
    """Whether values of the type `source` are likely to fit the type `target`."""
    if target == source:
        return True
    is_small = "8" in source
    return "u" not in target and "float8" not in target and (is_small or "8" not in target)


def type_for(draft, source):
    return source if draft.chance(0.6) else draft.choice([t for t in TYPES if holds(t, source)])


def load(draft, shape=None, dtype=None, space=None, along=None):
    """Copies a window of an input to a new buffer, or to one that has been used before."""

    def suits(buffer):
        given = zip((shape, dtype, space), (buffer.shape, buffer.dtype, buffer.space), strict=True)
        return all(wanted in (None, own) for wanted, own in given)

    target = draft.chance(0.15) and draft.pick(lambda b: suits(b) and not b.unseen)
    target = target or draft.allocate(shape or draft.shape(), dtype, space)
    stored = target.dtype
    if draft.chance(0.08):
        stored = draft.choice([t for t in TYPES if "u" in t or "u" not in target.dtype])
    hint = ", disable_tma=True" if draft.chance(0.05) else ""
    draft.emit(f"T.copy({draft.source_window(target.shape, stored, along)}, {target}{hint})")
    return draft.wrote(target)


def operand(draft, wanted=lambda buffer: True, **otherwise):
    return draft.read(draft.pick(wanted) or load(draft, **otherwise))


def destination(draft, shape, source_type, space=None):
    """An old or new buffer that is about to be overwritten."""
    old = draft.chance(0.3) and draft.pick(
        lambda b: b.shape == shape and holds(b.dtype, source_type) and not b.unseen
    )
    return old or draft.allocate(shape, type_for(draft, source_type), space)


def publish(draft, buffer=None):
    """Writes a buffer to a new output."""
    buffer = draft.read(buffer or operand(draft))
    dtype = type_for(draft, buffer.dtype)
    if draft.chance(0.1):
        dtype = draft.choice(WIDE + ("float16", "bfloat16") * ("8" in buffer.dtype))
        total = Buffer(draft.tensor("out", buffer.shape, dtype), buffer.shape, dtype, "global")
        draft.emit(f"T.atomic_add({window(draft, total, total.shape)}, {buffer})")
    elif draft.chance(0.15) and buffer.space == "fragment":
        passing = draft.allocate(buffer.shape, dtype, "shared")
        draft.emit(f"T.copy({buffer}, {passing})")
        draft.emit(f"T.copy({passing}, {draft.result_window(buffer.shape, dtype)})")
    else:
        draft.emit(f"T.copy({buffer}, {draft.result_window(buffer.shape, dtype)})")


def publish_all(draft, staying):
    """What goes out of scope unread would test nothing."""
    for buffer in list(draft.scope.live):
        if buffer.unseen and buffer not in staying and buffer.space != "global":
            publish(draft, buffer)


def window(draft, buffer, extents):
    starts = []
    for size, extent in zip(buffer.shape, extents, strict=True):
        if size >= 2 * extent and draft.scope.uniforms and draft.chance(0.4):
            starts.append(f"{draft.uniform()} % {size // extent} * {extent}")
        else:
            starts.append(draft.choice((0, size - extent, draft.randint(0, size - extent))))
    return buffer.at(*(f"{a}:{a} + {n}" for a, n in zip(starts, extents, strict=True)))


def part_of(draft, shape):
    return tuple(draft.choice((n, n, -(-n // 2), draft.randint(1, n))) for n in shape)


def fill(draft):
    value = draft.choice(("0", "0", "2", f"{draft.uniform()} % 3"))
    if draft.chance(0.3) and (buffer := draft.pick()):
        draft.emit(f"T.fill({window(draft, buffer, part_of(draft, buffer.shape))}, {value})")
    else:
        like = draft.pick()
        buffer = destination(draft, like.shape if like else draft.shape(), draft.choice(WIDE))
        draft.emit(f"T.fill({buffer}, {value})")
    draft.wrote(buffer)


def copy(draft):
    source = operand(draft)
    target = destination(draft, source.shape, source.dtype)
    draft.emit(f"T.copy({source}, {target})")
    draft.wrote(target)


def copy_part(draft):
    """From a window to a window, perhaps an overlapping one, or to a whole buffer."""
    source = operand(draft)
    target = draft.pick(
        lambda b: len(b.shape) == len(source.shape) and holds(b.dtype, source.dtype)
    )
    extents = part_of(draft, tuple(map(min, source.shape, (target or source).shape)))
    if target is None or draft.chance(0.3):
        place = target = draft.allocate(extents, type_for(draft, source.dtype))
    else:
        place = window(draft, target, extents)
    if draft.chance(0.25):
        draft.emit(f"T.copy({draft.source_window(extents, target.dtype)}, {place})")
    else:
        draft.emit(f"T.copy({window(draft, source, extents)}, {place})")
    draft.wrote(target)


def transpose(draft):
    rows = draft.size()
    source = operand(draft, lambda b: len(b.shape) == 2, shape=(rows, draft.size(rows)))
    target = destination(draft, source.shape[::-1], source.dtype)
    draft.emit(f"T.transpose({source}, {target})")
    draft.wrote(target)


def reshape(draft):
    """Copies through a flat view, so that no two live buffers have the same bytes."""
    source = operand(draft)
    if source.prefix or source.pinned:
        return
    shape = draft.choice(((math.prod(source.shape),), source.shape[::-1]))
    view = draft.name("v")
    draft.preamble.append(f"{view} = T.reshape({source}, {shape})")
    target = draft.allocate(shape, type_for(draft, source.dtype))
    draft.emit(f"T.copy({view}, {target})")
    draft.wrote(target)


def _axis(buffer, dim):
    """Counted from the end in an entry of a buffer, whose leading index may count as an axis."""
    return dim - len(buffer.shape) if buffer.prefix else dim


def reduce(draft):
    source = operand(draft)
    dim = draft.choice((len(source.shape) - 1, draft.randrange(len(source.shape))))
    shape = source.shape[:dim] + source.shape[dim + 1 :] or (1,)
    kinds = ("sum", "sum", "max", "max", "min", "absmax", "abssum", "argmax", "argmin")
    kind = draft.choice(kinds + ("bitor", "bitand", "bitxor") * (source.dtype == "int32"))
    dtype = "int32" if source.is_integer or "arg" in kind else "float32"
    old = draft.pick(lambda b: (b.shape, b.dtype) == (shape, dtype) and b is not source)
    if old and "arg" not in kind and draft.chance(0.6):
        target, clear = old, ", clear=False"
    else:
        space = draft.choice(("fragment",) * 4 + ("shared",))
        target, clear = draft.allocate(shape, dtype, space), ""
    draft.emit(f"T.reduce_{kind}({source}, {target}, dim={_axis(source, dim)}{clear})")
    draft.wrote(target)


def scan(draft):
    source = operand(draft)
    target = source if source.dtype in WIDE and draft.chance(0.5) else None
    target = target or draft.allocate(source.shape, "int32" if source.is_integer else "float32")
    dim = min(range(len(source.shape)), key=lambda dim: source.shape[dim] * draft.random())
    draft.emit(
        f"T.cumsum({source}, {target}, dim={_axis(source, dim)}, reverse={draft.chance(0.3)})"
    )
    draft.wrote(target)


def index(draft, size, variables):
    """An index below `size`, from variables with the given extents."""
    name, extent = draft.choice(list(variables.items()))
    options = [f"({name} * {draft.choice((1, 3))} + {draft.randrange(5)}) % {size}"]
    options += [
        f"{name} // {-(-extent // size) * draft.choice((1, 2))}",
        str(draft.randrange(size)),
    ]
    options += [f"{size - 1} - {name}"] * (extent <= size)
    return draft.choice([*options, f"({name} + {draft.uniform()}) % {size}"])


def element(draft, buffer, variables):
    """Plain variables where their extents allow it, mostly."""
    free, indices = dict(variables), []
    for size in buffer.shape:
        plain = [name for name, extent in free.items() if extent == size]
        plain = plain or [name for name, n in free.items() if n < size and draft.chance(0.5)]
        if plain and draft.chance(0.9):
            indices.append(plain[0] if draft.chance(0.85) else plain[-1])
            del free[indices[-1]]
        else:
            indices.append(index(draft, size, variables))
    return draft.read(buffer).at(*indices)


def condition(draft, variables):
    first, last = (draft.choice(list(variables)) for _ in range(2))
    size, step = variables[first], draft.uniform()
    return draft.choice(
        (
            f"{first} < {draft.randint(0, size)}",
            f"{first} + {step} * {size} >= {last} + {draft.randint(0, 2 * size)}",
            f"{step} * {size} + {first} < {step.limit * size - draft.randrange(size)}",
            f"({first} + {last}) % 3 == 0",
            f"{first} // 2 * 2 - {step} < {last}",
        )
    )


def expression(draft, variables, dtype, written=None, own=None, depth=2):
    """Computes in `dtype`. It reads the buffer `written` only at the element `own`."""

    def inner():
        return expression(draft, variables, dtype, written, own, depth - 1)

    if depth and draft.chance(0.7):
        return draft.choice(
            (
                lambda: f"({inner()} {draft.choice('+-')} {inner()})",
                lambda: f"({inner()} {draft.choice('+-')} {inner()})",
                lambda: f"{inner()} * {draft.choice((2, -1))}",
                lambda: f"T.{draft.choice(('max', 'min'))}({inner()}, {inner()})",
                lambda: f"T.if_then_else({condition(draft, variables)}, {inner()}, {inner()})",
            )
        )()
    sizes = set(variables.values())
    fitting = draft.pick(lambda b: b is not written and set(b.shape) <= sizes)
    other = fitting if fitting and draft.chance(0.9) else draft.pick(lambda b: b is not written)
    if own and draft.chance(0.35):
        leaf = own
    elif other and draft.chance(0.75):
        leaf = element(draft, other, variables)
    elif draft.chance(0.5):
        shape = tuple(variables.values())
        name = draft.tensor("x", [draft.ragged(n, n) for n in shape], draft.choice(TYPES))
        leaf = f"{name}[{', '.join(variables)}]"
    else:
        leaf = draft.choice((*variables, str(draft.uniform())))
    return f'T.cast({leaf}, "{dtype}")'


def value_for(draft, target, variables, own=None):
    """An expression whose value fits the type of `target`."""
    dtype = "int32" if target.is_integer else "float32"
    value = expression(draft, variables, dtype, target, own)
    if "8" in target.dtype or ("16" in target.dtype and draft.chance(0.7)):
        return f'T.cast({value}, "int32") % 7' + " - 3" * ("u" not in target.dtype)
    return value


def loop_header(draft, variables, may_pin=False):
    shape = tuple(variables.values())
    layout = may_pin and draft.chance(0.1) and draft.thread_layout(shape)
    arguments = ", ".join([*map(str, shape), *[f"loop_layout={layout}"] * bool(layout)])
    return f"for {', '.join(variables)} in T.Parallel({arguments}):"


def parallel(draft):
    like = operand(draft)
    is_update = draft.chance(0.5)
    target = like if is_update else draft.allocate(like.shape)
    shape = part_of(draft, like.shape) if is_update and draft.chance(0.2) else like.shape
    variables = dict(zip("ijl", shape, strict=False))
    indices = list(variables)
    if draft.chance(0.1):
        indices[-1] = f"{target.shape[-1] - 1} - {indices[-1]}"
    if draft.chance(0.1):
        variables = dict(reversed(variables.items()))
    place = target.at(*indices)
    own = place if is_update else None
    with draft.under(loop_header(draft, variables, not target.pinned)):
        if draft.chance(0.25):
            with draft.under(f"if {condition(draft, variables)}:"):
                draft.emit(f"{place} = {value_for(draft, target, variables, own)}")
            if not is_update or draft.chance(0.3):
                with draft.under("else:"):
                    draft.emit(f"{place} = {value_for(draft, target, variables, own)}")
        else:
            draft.emit(f"{place} = {value_for(draft, target, variables, own)}")
        if draft.chance(0.15):
            second = draft.allocate(shape, draft.choice(WIDE), plain=True)
            draft.emit(f"{second.at(*'ijl'[: len(shape)])} = {place}")
            draft.wrote(second)
    draft.wrote(target)


def parallel_on_window(draft):
    """A loop over part of a buffer, or over one of its rows."""
    large = operand(draft)
    variables, indices = {}, []
    for name, size, extent in zip("ijl", large.shape, part_of(draft, large.shape), strict=False):
        has_variable = name == "ijl"[len(large.shape) - 1] or draft.chance(0.8)
        variables |= {name: extent} if has_variable else {}
        extent = extent if has_variable else 1
        start = draft.choice(
            (draft.randint(0, size - extent), f"{draft.uniform()} % {size // extent} * {extent}")
        )
        indices.append(f"{name} + {start}" if has_variable else str(start))
    place = large.at(*indices)
    with draft.under(loop_header(draft, variables)):
        if draft.chance(0.5):
            draft.emit(f"{place} = {value_for(draft, large, variables, place)}")
            draft.wrote(large)
        else:
            small = draft.allocate(tuple(variables.values()), type_for(draft, large.dtype))
            draft.emit(f"{small.at(*variables)} = {place}")
            draft.wrote(small)


def update_reshaped(draft):
    """Through a view that splits the last dimension, which is then reduced."""
    source = operand(draft)
    *outer, last = source.shape
    inner = draft.choice([n for n in range(1, last + 1) if last % n == 0])
    if source.prefix or source.pinned or len(outer) > 1:
        return
    view = Buffer(draft.name("v"), (*outer, last // inner, inner), source.dtype, source.space)
    draft.preamble.append(f"{view} = T.reshape({source}, {view.shape})")
    variables = dict(zip("ijl", view.shape, strict=False))
    draft.scope.live.remove(source)
    with draft.under(loop_header(draft, variables)):
        place = view.at(*variables)
        draft.emit(f"{place} = {value_for(draft, view, variables, place)}")
    sums = draft.allocate(view.shape[:-1], "int32" if source.is_integer else "float32")
    draft.emit(f"T.reduce_sum({view}, {sums}, dim={len(outer) + 1})")
    draft.wrote(source)
    draft.wrote(sums)


def reducer(draft):
    source, name = operand(draft), draft.name("f")
    variables = dict(zip("ijl", source.shape, strict=False))
    total = Buffer(name, (draft.choice(source.shape),), draft.choice(WIDE), "fragment")
    kind = draft.choice(("sum", "max", "min"))
    draft.preamble.append(f'{name} = T.alloc_reducer({total.shape}, "{total.dtype}", "{kind}")')
    draft.emit(f"T.reducer_init({name}, 1)")
    with draft.under(loop_header(draft, variables)):
        value = f'T.cast({source.at(*variables)}, "{total.dtype}")'
        draft.emit(f"T.reducer_update({element(draft, total, variables)}, {value})")
    target = draft.allocate(total.shape, total.dtype)
    draft.emit(f"T.finalize_reducer({name}, {target})")
    draft.wrote(target)


def serial_in_parallel(draft):
    source = operand(draft)
    size = source.shape[0]
    target = draft.allocate((size,), draft.choice(WIDE))
    trips = min(source.shape[-1], 8)
    with draft.under(loop_header(draft, {"i": size})):
        draft.emit(f"{target.at('i')} = 1")
        with draft.under(f"for j in T.{draft.choice(('serial', 'unroll'))}({trips}):"):
            term = element(draft, source, {"i": size, "j": trips})
            draft.emit(f'{target.at("i")} += T.cast({term}, "{target.dtype}")')
    draft.wrote(target)


def scatter(draft):
    """Many iterations update one element."""
    source = operand(draft)
    variables = dict(zip("ijl", source.shape, strict=False))
    target = draft.pick(lambda b: b.dtype in WIDE and b is not source)
    if target is None or draft.chance(0.3):
        shape, dtype = (draft.size(),), draft.choice(WIDE)
        target = Buffer(draft.tensor("out", shape, dtype), shape, dtype, "everyone's")
    kind = draft.choice(("add", "add", "max", "min"))
    with draft.under(loop_header(draft, variables, True)):
        place = element(draft, target, variables)
        draft.emit(f'T.atomic_{kind}({place}, T.cast({source.at(*variables)}, "{target.dtype}"))')
    target.unseen = True


def accumulate(draft):
    source = operand(draft)
    target = draft.pick(lambda b: b.shape == source.shape and b.dtype in WIDE and b is not source)
    if target:
        draft.emit(f"T.atomic_add({target}, {source})")
        draft.wrote(target)
