"""Properties of the layouts of shared buffers."""

import itertools

import pytest

from tilewright_ir.shared_layout import SharedLayout

LAYOUTS = [
    SharedLayout((*outer, rows, max(span, 16) * panels // size), size, span, slot)
    for span, size, panels in ((0, 2, 3), (32, 1, 1), (64, 4, 3), (128, 2, 2))
    for outer, slot in (((), 1), ((3,), 128))
    for rows in (5, 16)
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_elements_have_bytes_of_their_own_that_lead_back_to_them(layout):
    for index in itertools.product(*map(range, layout.shape)):
        offset = layout.offset_bytes(index)
        assert offset % layout.element_bytes == 0
        assert offset + layout.element_bytes <= layout.size_bytes
        assert layout.index_at(offset) == index


@pytest.mark.parametrize("span", [32, 64, 128])
def test_eight_rows_of_one_chunk_lie_in_different_banks(span):
    layout = SharedLayout((16, 128), 2, span)
    for first, column in itertools.product((0, 8), range(0, 128, 8)):
        offsets = [layout.offset_bytes((first + row, column)) for row in range(8)]
        assert sorted(offset % 128 for offset in offsets) == list(range(0, 128, 16))
