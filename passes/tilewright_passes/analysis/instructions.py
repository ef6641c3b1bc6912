"""What a piece of PTX does beyond computing its results, as read from its text."""

from __future__ import annotations

import re
from enum import Flag, auto
from functools import lru_cache

from ..records import record


class Effect(Flag):
    """What an op does besides reading and writing buffers."""

    NONE = 0
    VOLATILE = auto()
    """It keeps its place among such ops and the tile statements of its thread."""
    ACQUIRE = auto()
    """Later accesses to memory that other threads may write stay after it."""
    RELEASE = auto()
    """Earlier accesses to memory that other threads may use are complete before it."""
    DEVICE = auto()
    """It acquires or releases for other blocks too."""
    WAITS = auto()
    """It may wait for threads of the block that are at another statement."""
    LAUNCH = auto()
    """It waits for the kernel before, which may write any tensor until then."""
    LOOPS = auto()
    """It may run its own instructions again."""
    ASYNC_PROXY = auto()
    """TMA or the tensor cores make its accesses, after it has ended."""
    MMA_GROUP = auto()
    COPY_GROUP = auto()
    BULK_GROUP = auto()
    """It adds to, or waits for, the thread's groups of wgmma, `cp.async` or bulk stores."""
    MBARRIER = auto()
    """It depends on or moves the phase of an mbarrier."""
    ARRIVES = auto()
    """It leaves an arrival on a named barrier."""
    ALL_THREADS = auto()
    """It depends on how many threads the block has."""
    BLOCK_INDEX = auto()
    """It depends on the block's place in the grid that is launched."""
    ONCE = auto()
    """What it does lasts until the block ends, so the block cannot start again."""
    REGISTERS = auto()
    """It moves registers between warpgroups."""


FENCE = Effect.ACQUIRE | Effect.RELEASE
GROUPS = Effect.MMA_GROUP | Effect.COPY_GROUP | Effect.BULK_GROUP


@record
class Pointer:
    """An address through which an instruction reads or writes."""

    register: int | None
    """The `n` of its `$n`. None if the text computes it."""
    spaces: tuple[str, ...]
    writes: bool


@record
class Summary:
    effects: Effect
    pointers: tuple[Pointer, ...]
    barrier_ids: tuple[str, ...]
    """The text of each operand that names a barrier."""


_BARRIER = FENCE | Effect.WAITS
_BULK_STORE = Effect.ASYNC_PROXY | Effect.BULK_GROUP
_OPCODES = [
    (re.compile(pattern), effects, roles)
    for pattern, effects, roles in (
        # The first row that matches counts. Its letters say, for each address in turn, whether it
        # is read, written, updated or (`-`) only named. A capital is a matrix descriptor.
        (r"prefetch|applypriority|createpolicy|cp\.async\.bulk\.prefetch", Effect.NONE, "-"),
        (r"ld\S*\.(acquire|relaxed|volatile)", Effect.WAITS, "r"),
        (r"atom(?!\S*\.global)", Effect.WAITS, "u"),
        (r"ld|tex|tld4|suld|multimem\.ld|wmma\.load|tcgen05\.ld", Effect.NONE, "r"),
        (r"st\.async|red\.async", Effect.MBARRIER, "wu"),
        (r"st|sust|discard|multimem\.st|wmma\.store|tcgen05\.st", Effect.NONE, "w"),
        (r"cp\.async\.bulk\.(commit|wait)_group", Effect.BULK_GROUP, ""),
        (r"cp\.async\.(commit_group|wait_)", Effect.COPY_GROUP, ""),
        (r"cp\.async\.mbarrier", Effect.COPY_GROUP | Effect.MBARRIER | Effect.RELEASE, "u"),
        (r"cp\.(reduce\.)?async\.bulk.*bulk_group", _BULK_STORE, "wr"),
        (r"cp\.(reduce\.)?async\.bulk", Effect.ASYNC_PROXY | Effect.MBARRIER, "wru"),
        (r"cp\.async", Effect.COPY_GROUP, "wr"),
        (r"mbarrier\.(try|test)_wait", Effect.MBARRIER | Effect.ACQUIRE | Effect.WAITS, "u"),
        (r"mbarrier\.in|tcgen05\.commit", Effect.MBARRIER | Effect.RELEASE | Effect.ONCE, "u"),
        (r"mbarrier", Effect.MBARRIER | Effect.RELEASE, "u"),
        (r"barrier\.cluster", _BARRIER | Effect.DEVICE | Effect.ALL_THREADS | Effect.ONCE, ""),
        (r"bar\.warp", FENCE, ""),
        (r"bar(rier)?(\.cta)?\.arrive", Effect.RELEASE | Effect.ARRIVES, ""),
        (r"bar", _BARRIER, ""),
        (r"(fence|membar)\.(proxy|mbarrier_init|.*\bcta\b)|tcgen05\.(fence|wait)", FENCE, "-"),
        (r"fence|membar", FENCE | Effect.DEVICE, ""),
        (r"wgmma\.mma", Effect.MMA_GROUP | Effect.ASYNC_PROXY, "R"),
        (r"wgmma", Effect.MMA_GROUP, ""),
        (r"tcgen05\.(mma|cp|shift)", Effect.ASYNC_PROXY, "uR"),
        (r"tcgen05|clusterlaunchcontrol", Effect.ONCE, "u"),
        (r"griddepcontrol\.wait", Effect.LAUNCH, ""),
        (r"setmaxnreg", Effect.REGISTERS | Effect.ONCE, ""),
        (r"exit|ret", Effect.ALL_THREADS | Effect.ONCE, ""),
        (r"bra|brx", Effect.LOOPS, ""),
        (r"call", Effect.NONE, "U"),
        (r"", Effect.NONE, "u"),
    )
]
_SPECIAL_REGISTERS = (
    (re.compile(r"%ntid\b"), Effect.ALL_THREADS),
    (re.compile(r"%(n?ctaid|n?clusterid|cluster_|is_explicit_cluster)"), Effect.BLOCK_INDEX),
)
_ORDERS = {"acquire": Effect.ACQUIRE, "release": Effect.RELEASE, "acq_rel": FENCE}
_ANY_SPACE = ("global", "shared")

_COMMENT = re.compile(r"(?://|\.loc\s)[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    r"(?:[\s{}]|[\w$%]+:(?!:)|@!?[\w$%]+)*(?P<opcode>[\w.:]*)(?P<operands>.*)", re.DOTALL
)
_ADDRESS = re.compile(r"\[\s*(?:\$(\d+))?[^\]]*\]")
_SPACE = re.compile(r"\.(global|shared|local|const|param)\b")
_NAMED_BARRIER = re.compile(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive|red)")


@lru_cache(maxsize=1024)
def summarise(text: str) -> Summary:
    """An instruction that no row knows updates what its addresses point at, and orders nothing."""
    text, effects = _COMMENT.sub(" ", text), Effect.VOLATILE
    pointers: list[Pointer] = []
    barrier_ids = []
    for pattern, effect in _SPECIAL_REGISTERS:
        if pattern.search(text):
            effects |= effect
    for match in filter(None, map(_STATEMENT.match, text.split(";"))):
        opcode, operands = match["opcode"], match["operands"]
        if opcode.startswith("."):
            continue
        own, roles = next(row[1:] for row in _OPCODES if row[0].match(opcode))
        found = _pointers(opcode, operands, roles)
        effects |= own | _order(opcode, found)
        pointers += found
        if named := _NAMED_BARRIER.match(opcode):
            # A reduction has its result first and its predicate last.
            fields = operands.split(",")[1:-1] if named[1] == "red" else operands.split(",")
            barrier_ids.append("".join(fields[:1]).strip())
            if len(fields) < 2:
                effects |= Effect.ALL_THREADS
    return Summary(effects, tuple(dict.fromkeys(pointers)), tuple(barrier_ids))


def _pointers(opcode: str, operands: str, roles: str) -> list[Pointer]:
    stated = ["tmem"] if re.match(r"tcgen05\.(?!alloc|commit)", opcode) else _SPACE.findall(opcode)
    letters, found = [role for role in roles if not role.isupper()], []
    for number, register in enumerate(_ADDRESS.findall(operands) if letters else ()):
        if (role := letters[min(number, len(letters) - 1)]) != "-":
            # A copy states two spaces. Its third address is an mbarrier.
            spaces = (stated[number % len(stated)],) if stated else _ANY_SPACE
            found.append(Pointer(int(register) if register else None, spaces, role != "r"))
    if "R" in roles:
        found.append(Pointer(None, ("shared",), False))
    if "U" in roles:
        found.append(Pointer(None, _ANY_SPACE, True))
    return found


def _order(opcode: str, pointers: list[Pointer]) -> Effect:
    """What the memory semantics and the scope of an access add."""
    parts = opcode.split(".")
    order = next((_ORDERS[part] for part in parts if part in _ORDERS), Effect.NONE)
    return order | Effect.DEVICE if order and pointers and "cta" not in parts else order
