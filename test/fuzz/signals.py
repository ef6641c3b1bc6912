"""Clock reads, tickets and flags, in forms whose results do not depend on timing."""

from .reference import UNWRITTEN

_CLOCKS = (("mov.u32 $0, %clock;", "int32"), ("mov.u64 $0, %globaltimer;", "int64"))


def _one_thread(draft):
    return draft.under(f"if tx == {draft.scope.threads.start}:")


def clock(draft):
    text, dtype = draft.choice(_CLOCKS)
    notes = draft.tensor("out", (draft.blocks,), "int32")
    with _one_thread(draft):
        time = f'T.ptx.asm("{text}", results="{dtype}")'
        draft.emit(f"{notes}[block] = T.if_then_else({time} == -1, 1, 0)")


def ticket(draft):
    """Whoever draws a number marks it."""
    count, marks = (draft.tensor("out", (size,), "int32") for size in (1, 32))
    order = draft.choice(("relaxed", "relaxed", "acq_rel"))
    with _one_thread(draft):
        number = draft.name("u")
        draft.emit(f'{number} = T.atomic_add({count}[0], 1, memory_order="{order}")')
        draft.emit(f"{marks}[{number} - {UNWRITTEN}] = 1")


def flag(draft):
    """One that nothing in this kernel waits for."""
    flags = draft.tensor("out", (draft.blocks,), "int32")
    if draft.chance(0.5):
        draft.emit("T.sync_threads()")
    with _one_thread(draft):
        draft.emit(f'T.atomic_store({flags}[block], 1, memory_order="release")')


def relayed(draft):
    """Each block waits until the one before has done its setup so far. Gives that one's number."""
    flags = draft.tensor("out", (draft.blocks,), "int32", regular=True)
    draft.setup += [
        "T.sync_threads()",
        "if tx == 0:",
        f'    T.atomic_store({flags}[block], 1, memory_order="release")',
        f'    while T.atomic_load({flags}[T.max(block - 1, 0)], memory_order="acquire") != 1:',
        "        pass",
        "T.sync_threads()",
    ]
    return "T.max(block - 1, 0)"


STATEMENTS = {clock: 0.3, ticket: 0.3, flag: 0.3}
