"""Every discardable `tile.*` attribute: its name, its form, where it may stand, and its meaning.

The dialect's verifier refuses any other. An attribute that only one op of ours can carry is
better declared as an argument of that op, in TableGen.
"""

from __future__ import annotations

from dataclasses import dataclass

from . import _native
from .targets import CARD_LIMITS


@dataclass(frozen=True)
class Form:
    """`kind` names a test in Reflection.cpp. Its numbers must be from `least` to `most`, and its
    strings among `words`, if there are any."""

    kind: str
    description: str
    least: int = 0
    most: int = 2**63 - 1
    words: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    name: str
    form: Form
    places: tuple[str, ...]
    """The names of ops, or `statement` for any op in a kernel, or a kind of kernel argument."""
    meaning: str


TABLE: list[Row] = []

_HEADING = """<!-- Generated from tilewright_ir/attributes.py by ./dev docs. -->

# Attributes

These are all the discardable attributes of [the `tile` dialect](dialect.md). The verifier refuses
one that is unknown, misplaced or of another form. A statement is any op inside a kernel.

| Attribute | Stands on | Is | Meaning |
|---|---|---|---|"""


def _declare(name: str, form: Form, places: str, meaning: str) -> str:
    row = Row(f"tile.{name}", form, tuple(places.split(", ")), meaning)
    TABLE.append(row)
    _native.declare_attribute(
        row.name, row.places, form.kind, form.description, form.least, form.most, form.words
    )
    return row.name


def reference() -> str:
    """The page docs/attributes.md."""
    rows = [
        f"| `{r.name}` | {', '.join(r.places)} | {r.form.description} | {r.meaning} |"
        for r in TABLE
    ]
    return "\n".join([_HEADING, *rows, ""])


def _one_of(*words: str) -> Form:
    return Form("string", " or ".join(f'"{word}"' for word in words), words=words)


_UNIT = Form("unit", "a flag")
_NATURAL = Form("integer", "a non-negative integer")
_POSITIVE = Form("integer", "a positive integer", least=1)
_AXIS = Form("integer", "an axis, 0 to 2", most=2)
_STRING = Form("string", "a string")
_STRINGS = Form("strings", "a list of strings")
_RECORDS = Form("records", "a list of dictionaries")
_ELEMENT = Form("element", "a number of the element type")
_DIMENSIONS = Form("dimensions", "an array of the tensor's dimensions")
_PER_DIMENSION = Form("per dimension", "an array with a number for each dimension", least=-1)

_MODULE, _KERNEL, _FOR, _STATEMENT = "builtin.module", "tile.kernel", "scf.for", "statement"
_TENSOR, _SCALAR = "tensor argument", "scalar argument"

# fmt: off
TARGET = _declare("target", _STRING, _MODULE, "The chip to compile for.")
MAX_OF = {
    limit: _declare(f"max_{limit}", _POSITIVE, _MODULE,
        f"The card's `{limit}`, where it has less than is usual for the target.")
    for limit in CARD_LIMITS
}
SM_COUNT = _declare("sm_count", _POSITIVE, _MODULE,
    "How many SMs to tune for. Only the order of stream-K's sums depends on it.")
FAST_MATH = _declare("fast_math", _UNIT, _MODULE, "Allows approximate functions.")
DISABLE = _declare("disable", _STRINGS, _MODULE, "The automation to leave out.")
POLICY = _declare("policy", _one_of("static", "dynamic", "stream_k"), _MODULE,
    "How blocks walk the grid, if the author chose.")
CUDA_FLAGS = _declare("cuda_flags", _STRINGS, _MODULE, "For NVRTC, where a kernel calls CUDA C++.")
PTX_DEFINITIONS = _declare("ptx_definitions", _STRING, _MODULE,
    "PTX of the functions and variables that inlined CUDA C++ uses.")
LAUNCH = _declare("launch", _RECORDS, _MODULE,
    "What a launch must know about each kernel, once they are lowered.")

NAME = _declare("name", _STRING, f"{_TENSOR}, {_SCALAR}", "Its name in the source.")
STRIDES = _declare("strides", _PER_DIMENSION, _TENSOR,
    "Strides in elements, -1 where dynamic. Row-major if absent.")
SIZES = _declare("sizes", _PER_DIMENSION, _TENSOR,
    "The number of the scalar argument that equals each size, or -1.")
GRID_AXES = _declare("grid_axes", _PER_DIMENSION, _TENSOR,
    "The axis of the logical grid whose size equals each dynamic size, or -1.")
ALIGNED = _declare("aligned", _UNIT, _TENSOR,
    "The address, the dynamic strides and a dynamic innermost size are multiples of 16 bytes, and "
    "it is not empty. The innermost dimension is that of stride 1, or else the last.")
FILL = _declare("fill", _ELEMENT, _TENSOR, "What reads outside it give. Zero if absent.")
WORKSPACE = _declare("workspace", _one_of("zeroed", "unset"), _TENSOR,
    "The compiler added it, and the launch provides it in this state.")
RECORDS = _declare("records", _POSITIVE, _TENSOR,
    "It takes the timelines of that many blocks, and has two `i32` in each row.")
SIZE = _declare("size", _UNIT, _SCALAR, "It is a size, from 0 to 2^28.")
EXACT = _declare("exact", _UNIT, _SCALAR, "Arithmetic on it must not wrap.")
LARGE = _declare("large", _UNIT, _SCALAR, "This size may exceed 2^28.")
_declare("large", _DIMENSIONS, _TENSOR, "The dimensions that exceed 2^28.")
_declare("large", _UNIT, _KERNEL,
    "A dynamic grid may exceed 2^20 blocks along x, or 2^30 in a plane.")
WIDE = _declare("wide", _UNIT, _SCALAR,
    "32 bits cannot hold this size. `tile-widen-indices` makes it an `i64`.")
_declare("wide", _DIMENSIONS, _TENSOR,
    "It has so many elements that indices may need 64 bits. Lists the dimensions that are so long "
    "themselves.")
_declare("wide", _UNIT, _KERNEL, "Its grid is computed from a number of 2^31 or more.")

MAY_ALIAS = _declare("may_alias", _UNIT, _KERNEL, "Written arguments may overlap others.")
CLUSTER = _declare("cluster", _POSITIVE, _KERNEL, "Blocks in a cluster, along x.")
BLOCKS_PER_SM = _declare("blocks_per_sm", _POSITIVE, _KERNEL,
    "How many blocks its registers and shared memory must let onto an SM.")
MAX_REGISTERS = _declare("max_registers", _POSITIVE, _KERNEL,
    "The most that `ptxas` may give a thread. No pass plans for it.")
SHARED_BYTES = _declare("shared_bytes", _NATURAL, _KERNEL, "The size of its shared memory.")

PANEL = _declare("panel", _POSITIVE, _KERNEL, "Walk the grid in panels that many blocks wide.")
PANEL_AXIS = _declare("panel_axis", _AXIS, _KERNEL, "The axis along which panels are that wide.")
WORK_LOOP = _declare("work", _UNIT, f"{_FOR}, scf.while",
    "Its iterations are the logical blocks of a persistent kernel.")

UNROLL = _declare("unroll", _UNIT, _FOR, "Unroll it if its bounds are constant.")
VECTORIZED = _declare("vectorized", _UNIT, _FOR,
    "Its bounds are constant and its iterations independent.")
STAGES = _declare("stages", _NATURAL, f"{_FOR}, scf.while",
    "How many iterations' loads may be in flight.")

ROLE = _declare("role", _one_of("producer", "mma"), _STATEMENT,
    "The specialised warps that run it. The author's threads if absent.")
STAGE = _declare("stage", _NATURAL, _STATEMENT, "Its stage in the software pipeline of its loop.")
ORDER = _declare("order", _NATURAL, _STATEMENT, "Its place in the steady state of its loop.")
TURN = _declare("turn", _UNIT, _STATEMENT, "The warpgroups of its loop run it one at a time.")
AHEAD = _declare("ahead", _NATURAL, "tile.fetch",
    "How many iterations early the author's threads start it, where there is no producer.")

ONE_COPY = _declare("one_copy", _UNIT, "tile.parallel",
    "Its layout must name all the threads that run it, and is not repeated for more.")
ANY_ORDER = _declare("any_order", _UNIT, "tile.reduce",
    "What a loop adds to its input may be added in any order.")

SCRATCH = _declare("scratch", _UNIT, "tile.alloc, tile.alloc_barriers, tile.tensor_view",
    "The compiler made it, so the author cannot order its accesses.")
FOLDED = _declare("folded", _UNIT, "tile.alloc, tile.tensor_view",
    "Its blocks of 64 rows take half the columns of tensor memory, and all lanes.")
RING = _declare("ring", _UNIT, "tile.alloc",
    "It is multi-buffered: its first dimension counts the slots.")
BULK = _declare("bulk", _UNIT, "tile.tma_load, tile.tma_store",
    "It is one plain bulk copy, with no tensor map.")
PREFETCH = _declare("prefetch", _UNIT, "tile.tma_load",
    "It only brings its source into L2, and touches neither its target nor its barrier.")
LEADER_SCOPE = _declare("leader_scope", _POSITIVE, "tile.tma_load, tile.tma_store",
    "Each group of that many threads starts a copy, with its own operands.")
CLUSTER_BARRIER = _declare("cluster_barrier", _UNIT, "tile.alloc_barriers",
    "In a kernel whose blocks multiply in pairs, TMA signals those of the even block.")

# fmt: on
