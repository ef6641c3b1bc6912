"""Properties of the layout algebra, each judged against plain enumeration."""

import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilewright_ir.layout import (
    Digit,
    Layout,
    blocked,
    fit,
    missing_element,
    register_moves,
    replicated,
)
from tilewright_passes.analysis.reductions import split_digits
from tilewright_passes.analysis.structure import Threads

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
radices = st.lists(st.sampled_from((2, 2, 2, 3, 4, 5)), max_size=3)
shapes = st.lists(st.integers(1, 40), min_size=1, max_size=3).map(tuple)
thread_counts = st.sampled_from((1, 32, 48, 96, 100, 128, 256, 384))


@st.composite
def digit_lists(draw):
    """Register digits, thread digits, and the shape that they cover exactly."""
    digits, shape = [], []
    for dim in range(draw(st.integers(1, 2))):
        stride = 1
        for size in draw(radices):
            digits.append(Digit(size, dim, stride))
            stride *= size
        shape.append(stride)
    digits = draw(st.permutations(digits))
    cut = draw(st.integers(0, len(digits)))
    copies = [Digit(size) for size in draw(radices)[:2]]
    return digits[:cut], draw(st.permutations(digits[cut:] + copies)), tuple(shape)


@st.composite
def layouts(draw, padded=True):
    registers, threads, shape = draw(digit_lists())
    if padded:
        shape = tuple(max(size - draw(st.integers(0, 2)), 1) for size in shape)
    return Layout.of(registers, threads), shape


def held(layout, shape):
    """The coordinates that each thread holds."""
    rows = layout.elements(shape)
    return [set(zip(*np.unravel_index(row[row >= 0], shape), strict=True)) for row in rows]


def test_the_accumulator_of_mma_sync_is_as_the_ptx_manual_draws_it():
    layout = Layout.parse("registers = [2: d1*1, 2: d0*8], threads = [4: d1*2, 8: d0*1]")
    for lane, row in enumerate(layout.elements((16, 8))):
        group, member = divmod(lane, 4)
        assert list(row) == [(group + i // 2 * 8) * 8 + member * 2 + i % 2 for i in range(4)]


@seeded
@given(digit_lists())
def test_merging_digits_keeps_every_element_in_place(parts):
    registers, threads, shape = parts
    plain = Layout(tuple(registers), tuple(threads))
    assert np.array_equal(Layout.of(registers, threads).elements(shape), plain.elements(shape))


@seeded
@given(layouts())
def test_text_round_trips(case):
    assert Layout.parse(str(case[0])) == case[0]


@seeded
@given(layouts())
def test_each_element_has_as_many_holders_as_the_replication(case):
    layout, shape = case
    assert layout.covers(shape)
    assert sum(map(len, held(layout, shape))) == math.prod(shape) * layout.replication
    assert not layout.covers((layout.extent(0) + 1, *shape[1:]))


@seeded
@given(layouts(padded=False))
def test_fit_recovers_a_layout_from_its_table(case):
    layout, shape = case
    assert fit(layout.elements(shape), shape) == layout


def test_fit_refuses_what_digits_cannot_express():
    lanes = np.arange(8)
    assert fit((lanes ^ lanes >> 1)[:, None], (8,)) is None
    assert fit(((lanes + 1) % 8)[:, None], (8,)) is None


@seeded
@given(layouts(padded=False), st.data())
def test_a_projection_holds_the_shadow_of_what_each_thread_holds(case, data):
    layout, shape = case
    dims = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(1, len(shape)))]
    shadows = [{tuple(point[d] for d in dims) for point in own} for own in held(layout, shape)]
    assert held(layout.project(dims), tuple(shape[d] for d in dims)) == shadows


@seeded
@given(layouts())
def test_without_copies_leaves_one_of_the_holders(case):
    layout, shape = case
    single = layout.without_copies(shape)
    assert single.replication == 1 and single.covers(shape)
    assert register_moves(layout, single, shape) is not None


@seeded
@given(digit_lists(), st.data())
def test_registers_move_exactly_when_no_element_changes_threads(parts, data):
    registers, threads, shape = parts
    source = Layout.of(registers, threads)
    other_threads = data.draw(st.just(threads) | st.permutations(threads))
    target = Layout.of(data.draw(st.permutations(registers)), other_threads)
    moves, missing = register_moves(source, target, shape), missing_element(source, target, shape)
    assert (moves is not None) == (missing is None) == (held(source, shape) == held(target, shape))
    if missing is None:
        assert np.array_equal(source.elements(shape)[:, moves], target.elements(shape))
    else:
        thread, element = missing
        assert element in held(target, shape)[thread] - held(source, shape)[thread]


@seeded
@given(layouts(padded=False))
def test_a_reshape_keeps_row_major_numbers(case):
    layout, shape = case
    flat = (math.prod(shape),)
    reshaped = layout.reshaped(shape, flat)
    assert np.array_equal(reshaped.elements(flat), layout.elements(shape))
    assert reshaped.reshaped(flat, shape) == layout


def test_a_reshape_cannot_cut_through_a_digit():
    layout = Layout.of([Digit(2, 0, 1)], [Digit(3, 0, 2)])
    assert layout.reshaped((6,), (3, 2)) == Layout.of([Digit(2, 1, 1)], [Digit(3, 0, 1)])
    assert layout.reshaped((6,), (2, 3)) is None


def test_a_reshape_keeps_padding_that_no_index_carries_into():
    layout = blocked((5, 24), threads=32, run=8)
    reshaped = layout.reshaped((5, 24), (5, 3, 8))
    assert np.array_equal(reshaped.elements((5, 3, 8)), layout.elements((5, 24)))
    assert layout.reshaped((5, 24), (120,)) is None


@seeded
@given(shapes, thread_counts, st.sampled_from((1, 2, 4, 8, 16)), st.booleans())
def test_every_shape_has_a_blocked_layout_for_every_thread_count(shape, threads, run, within_warp):
    assume(math.prod(shape) <= 8192)
    layout = blocked(shape, threads, run, within_warp=within_warp)
    assert layout.threads == threads and layout.covers(shape)


@pytest.mark.parametrize("shape", [(4096,), (64, 64), (128, 192), (4, 32, 96)])
def test_round_tiles_get_whole_runs_and_neither_padding_nor_copies(shape):
    layout = blocked(shape, 128, 8)
    assert layout.registers * 128 == math.prod(shape)
    first = layout.elements(shape)[:, :8]
    assert (first == first[:, :1] + np.arange(8)).all() and not (first[:, 0] % 8).any()


@seeded
@given(shapes, thread_counts)
def test_a_replicated_tile_has_what_any_other_layout_needs(shape, threads):
    assume(math.prod(shape) <= 512)
    whole = replicated(shape, threads)
    assert (whole.registers, whole.replication) == (math.prod(shape), threads)
    assert missing_element(whole, blocked(shape, threads, 4), shape) is None


@seeded
@given(layouts(padded=False), st.sampled_from((0, 8, 32)), st.data())
def test_shuffles_and_partial_results_count_each_element_once(case, first, data):
    layout, shape = case
    axis = data.draw(st.integers(0, len(shape) - 1))
    split = split_digits(layout, axis, Threads(first, first + layout.threads))
    sums = held(layout, shape)
    for mask in split.lane_masks:
        partners = [((first + thread) ^ mask) - first for thread in range(layout.threads)]
        assert mask < 32 and not any(sums[t] & sums[p] for t, p in enumerate(partners))
        sums = [sums[t] | sums[p] for t, p in enumerate(partners)]
    partial_shape = (*shape[:axis], split.groups, *shape[axis + 1 :])
    assert split.partial_layout.covers(partial_shape)
    groups = {}
    for own, places in zip(sums, held(split.partial_layout, partial_shape), strict=True):
        along = frozenset(point[axis] for point in own)
        assert all(groups.setdefault(place[axis], along) == along for place in places)
    assert sorted(i for along in groups.values() for i in along) == list(range(shape[axis]))
