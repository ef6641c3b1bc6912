"""Statements that each thread runs for itself."""

import math

from .draft import WIDE, Uniform
from .tiles import element, operand, value_for


def _position(shape, flat):
    return [f"{flat} // {math.prod(shape[d + 1 :])} % {n}" for d, n in enumerate(shape)]


def store_by_thread(draft):
    """Each thread writes its own elements, in a strided loop or under a guard."""
    target, threads = operand(draft), draft.scope.threads
    count, size = len(threads), math.prod(target.shape)
    own = f"(tx + {draft.choice((0, 0, 1, 37))} - {threads.start}) % {count}"
    own = "tx" if not threads.start and draft.chance(0.5) else own
    variables = {"tx": threads.stop}

    def store(flat):
        place = target.at(*_position(target.shape, flat))
        draft.emit(f"{place} = {value_for(draft, target, variables, place)}")

    if draft.chance(0.5):
        with draft.under(f"if {own} < {draft.randint(1, min(size, count))}:"):
            store(f"({own})")
    else:
        step = draft.name("k")
        with draft.under(f"for {step} in T.serial({min(-(-size // count), 3)}):"):
            flat = f"({step} * {count} + {own})"
            with draft.under(f"if {flat} < {size}:"):
                store(flat)
    draft.wrote(target)


def gather_by_thread(draft):
    """Through a local array, and perhaps across the warp."""
    source, threads = operand(draft), draft.scope.threads
    local, step, dtype = draft.name("r"), draft.name("k"), draft.choice(WIDE)
    length = draft.choice((1, 2, 4))
    draft.preamble.append(f'{local} = T.alloc_local(({length},), "{dtype}")')
    with draft.under(f"for {step} in T.{draft.choice(('serial', 'vectorized'))}({length}):"):
        variables = {f"(tx * {length} + {step})": threads.stop * length, "tx": threads.stop}
        draft.emit(f"{local}[{step}] = {element(draft, source, variables)}")
    value = f"{local}[0] + {local}[{draft.choice(('tx', draft.uniform()))} % {length}]"
    if draft.threads % 32 == threads.start % 32 == threads.stop % 32 == 0 and draft.chance(0.5):
        value = draft.choice((f"T.shfl_xor({value}, 5)", f"T.warp_reduce_sum({value})"))
    target = draft.allocate((len(threads),), dtype)
    draft.emit(f"{target.at(f'tx - {threads.start}')} = {value}")
    draft.wrote(target)


def count_by_thread(draft):
    if target := draft.pick(lambda buffer: buffer.dtype in WIDE):
        draft.emit(f"T.atomic_add({element(draft, target, {'tx': draft.scope.threads.stop})}, 1)")
        draft.wrote(target)


def _somewhere(draft, buffer):
    return buffer.at(
        *(
            f"{draft.uniform()} % {size}" if draft.chance(0.2) else str(draft.randrange(size))
            for size in buffer.shape
        )
    )


def read_scalar(draft):
    """An element becomes a value that steers later indices, branches and loops."""
    name, limit = draft.name("u"), draft.choice((2, 3, 4))
    draft.emit(f'{name} = T.cast({_somewhere(draft, operand(draft))}, "int32") % {limit}')
    draft.scope.uniforms.append(Uniform(name, limit))


def write_scalar(draft):
    target = operand(draft)
    line = f"{_somewhere(draft, target)} = {draft.uniform()} % 3"
    if target.space == "fragment" and draft.chance(0.7):
        draft.emit(line)
    else:
        with draft.under(f"if tx == {draft.choice(draft.scope.threads)}:"):
            draft.emit(line)
    draft.wrote(target)


def barrier(draft):
    draft.emit("T.sync_threads()")
