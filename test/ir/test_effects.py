"""What the analyses say that PTX and statements touch and order."""

import pytest
from mlir import ir

from tilewright_ir import new_context
from tilewright_passes.analysis.buffers import label_of
from tilewright_passes.analysis.by_hand import ByHand
from tilewright_passes.analysis.dependences import Dependences
from tilewright_passes.analysis.effects import changing_arguments, pointer_accesses
from tilewright_passes.analysis.instructions import FENCE, Effect, summarise
from tilewright_passes.analysis.signals import Signals
from tilewright_passes.analysis.structure import walk

BARRIER = FENCE | Effect.WAITS


@pytest.mark.parametrize(
    ("text", "effects"),
    [
        ("mov.u64 $0, %globaltimer;", Effect.NONE),
        ("prefetch.global.L2 [$0]; // bar.sync 0;", Effect.NONE),
        ("bar.sync 3, 64;", BARRIER),
        ("barrier.cta.sync.aligned 0;", BARRIER | Effect.ALL_THREADS),
        ("bar.red.popc.u32 $0, 2, $1;", BARRIER | Effect.ALL_THREADS),
        ("bar.red.popc.u32 $0, 2, 64, $1;", BARRIER),
        ("bar.arrive 1, 64;", Effect.RELEASE | Effect.ARRIVES),
        ("ld.volatile.shared.u32 $0, [$1];", Effect.WAITS),
        ("atom.global.add.u32 $0, [$1], 1;", Effect.NONE),
        ("membar.cta;", FENCE),
        ("fence.acq_rel.gpu;", FENCE | Effect.DEVICE),
        ("st.release.cta.shared.u32 [$0], 1;", Effect.RELEASE),
        ("@$1 red.release.gpu.global.add.u32 [$0], 1;", Effect.RELEASE | Effect.DEVICE),
        ("{ .reg .pred p; A: @!p bra A; }", Effect.LOOPS),
        ("mov.u32 $0, %ntid.x;", Effect.ALL_THREADS),
        ("mov.u32 $0, %ctaid.y;", Effect.BLOCK_INDEX),
        ("@$0 exit;", Effect.ALL_THREADS | Effect.ONCE),
        ("cp.async.wait_all;", Effect.COPY_GROUP),
    ],
)
def test_effects_of_text(text, effects):
    assert summarise(text).effects == effects | Effect.VOLATILE


@pytest.fixture
def parse():
    """Gives the kernel, and its ops that carry `test.n`, in the order of those numbers."""
    modules = []

    def parse(text, attributes=""):
        modules.append(ir.Module.parse(f"""
            !g = !tile.global<64xi32>
            !s = !tile.shared<64xi32>
            tile.kernel @k(%a: !g {{tile.name = "a"}}, %b: !g {{tile.name = "b"}},
                           %flag: !g {{tile.name = "flag"}}, %raw: i64, %c: i1)
                threads(64) grid(4) {attributes} {{
              %0 = arith.constant 0 : i32
              %1 = arith.constant 1 : i32
              %s = tile.alloc "s" : !s
              %t = tile.alloc "t" : !s
              {text}
            }}"""))  # fmt: skip
        kernel = modules[-1].body.operations[0]
        marked = [op for op in walk(kernel) if "test.n" in op.attributes]
        return kernel, *sorted(marked, key=lambda op: op.attributes["test.n"].value)

    with new_context():
        yield parse


@pytest.mark.parametrize(
    ("text", "operand", "touched"),
    [
        ("ld.global.u32 r, [$0];", "%next", {("a", False)}),
        ("st.global.u32 [$0 + 4], 1;", "%next", {("a", True)}),
        ("prefetch.global.L2 [$0];", "%next", set()),
        ("st.u32 [$0], 1;", "%either", {("a", True), ("b", True)}),
        ("{ .reg .b64 p; mov.b64 p, $0; red.global.add.u32 [p], 1; }", "%pb", {("b", True)}),
        ("st.global.u32 [$0], 1;", "%raw", {("a", True), ("b", True)}),
    ],
)
def test_ptx_touches_what_its_operands_point_at(parse, text, operand, touched):
    kernel, op = parse(f"""
        %pa = tile.address %a[%0] : !g -> i64
        %pb = tile.address %b[%0] : !g -> i64
        %next = arith.addi %pa, %raw : i64
        %either = arith.select %c, %next, %pb : i64
        tile.ptx "{text}"({operand}) {{test.n = 0}} : (i64) -> ()""")
    assert {(label_of(access.root), access.writes) for access in pointer_accesses(op)} == touched
    assert set(map(label_of, changing_arguments(kernel))) == {n for n, w in touched if w}


CLOCK = 'tile.ptx "mov.u32 $0, %clock;"() N : () -> i32'
LOAD_A, LOAD_S = "tile.load %a[%0] N : !g", "tile.load %s[%0] N : !s"
STORE_B, COPY = "tile.store %0, %b[%0] N : !g", "tile.copy %a to %s N : !g, !s"
TICKET = 'tile.atomic "add" %flag[%0], %1 N : !g, i32'


@pytest.mark.parametrize(
    ("first", "second", "is_ordered"),
    [
        (COPY, LOAD_S, True),
        (COPY, "tile.copy %a to %t N : !g, !s", False),
        (CLOCK, CLOCK, True),
        (CLOCK, COPY, True),
        (CLOCK, LOAD_S, False),
        (STORE_B, TICKET, False),
        (STORE_B, 'tile.ptx "membar.gl;"() N : () -> ()', True),
        ("tile.sync N", LOAD_S, True),
        ("tile.sync N", LOAD_A, False),
        ("nvvm.griddepcontrol wait N", LOAD_A, True),
        (STORE_B, LOAD_A, False),
    ],
)
def test_which_statements_keep_their_order(parse, first, second, is_ordered):
    kernel, *both = parse(
        first.replace("N", "{test.n = 0}") + "\n" + second.replace("N", "{test.n = 1}")
    )
    assert Dependences(kernel).must_order(*both) == is_ordered


def test_tensors_that_may_overlap_keep_their_order(parse):
    text = STORE_B.replace("N", "{test.n = 0}") + "\n" + LOAD_A.replace("N", "{test.n = 1}")
    kernel, *both = parse(text, "attributes {tile.may_alias}")
    assert Dependences(kernel).must_order(*both)


def test_only_the_buffer_that_the_author_starts_a_copy_to_is_theirs(parse):
    kernel, start, copy = parse("""
        tile.async_copy %a to %s {test.n = 0} : !g, !s
        tile.copy %a to %t {test.n = 1} : !g, !s""")
    assert ByHand(kernel).manager_of(start.target) == start
    assert ByHand(kernel).manager_of(copy.target) is None


def test_the_authors_mmas_are_in_flight_until_they_drain(parse):
    kernel, *statements = parse("""
        tile.sync {test.n = 0}
        tile.ptx "wgmma.commit_group.sync.aligned;"() : () -> ()
        tile.sync {test.n = 1}
        tile.mma_wait 0
        tile.sync {test.n = 2}""")
    in_flight = [ByHand(kernel).mma_in_flight(op) is not None for op in statements]
    assert in_flight == [False, True, False]


def test_a_wait_guards_only_the_loads_after_it(parse):
    kernel, early, poll, late = parse("""
        tile.copy %a to %s {test.n = 0} : !g, !s
        scf.while : () -> () {
          %seen = tile.atomic "load" %flag[%0] {test.n = 1, order = "acquire"} : !g
          %unset = arith.cmpi eq, %seen, %0 : i32
          scf.condition(%unset)
        } do { scf.yield }
        tile.copy %a to %t {test.n = 2} : !g, !s""")
    signals = Signals(kernel)
    assert signals.waits == [poll]
    assert signals.acquire_before(early, early.source) is None
    assert signals.acquire_before(late, late.source) == poll


def test_a_ticket_is_no_wait_and_releases_only_the_stores_before_it(parse):
    kernel, early, ticket, late, load = parse("""
        tile.store %0, %b[%0] {test.n = 0} : !g
        %drawn = tile.atomic "add" %flag[%0], %1 {test.n = 1, order = "acq_rel"} : !g, i32
        tile.store %drawn, %b[%1] {test.n = 2} : !g
        tile.copy %a to %t {test.n = 3} : !g, !s""")
    signals = Signals(kernel)
    assert not signals.waits
    assert signals.release_after(early) == ticket
    assert signals.release_after(late) is None
    assert signals.acquire_before(load, load.source) is None
    assert signals.acquire_before(load, early.buffer) == ticket
