"""Maps that only Blackwell takes, against the PTX ISA, and the misuse of any kind of map."""

import numpy as np
import pytest

from tilewright import LaunchError, sim
from tilewright.sim.tma import descriptor, driver, fields

from .hardware.copies import SIGNAL
from .hardware.matrices import fill_shared
from .kernels import aligned, kinds, run, wait

POOL_BYTES = 2048
BARRIER = f"smem + {POOL_BYTES}"


def random_bytes(*shape, seed=0):
    return aligned(np.random.RandomState(seed).randint(1, 256, shape, np.uint8))


def load(tensor, at, size_bytes, form="2d", tail="", words=2):
    """Gives the first `words` words, of 8 bytes, in each chunk of shared memory."""
    out = aligned(np.zeros((POOL_BYTES // 16, 16), np.uint8))
    copy = " ".join(
        f"ld.shared.b32 r4, [r2 + {i}]; st.global.b32 [d2 + {i}], r4;"
        for i in range(0, 8 * words, 4)
    )
    body = f"""@first mbarrier.init.shared.b64 [{BARRIER}], 1; {fill_shared("arg1", POOL_BYTES)}
    @first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], {size_bytes};
    @first cp.async.bulk.tensor.{form}.shared::cta.global.{SIGNAL}
        [smem], [arg0, {{{at}}}], [{BARRIER}]{tail};
    {wait(BARRIER, 0)} mad.lo.u32 r2, tid, 16, smem; mad.wide.u32 d2, tid, 16, arg1; {copy}"""
    return run(body, tensor, out, block=128, target="sm_100a"), out


def store(tensor, at, source, form="2d", opcode="cp.async"):
    body = f"""{fill_shared("arg1", POOL_BYTES)}
    @first {opcode}.bulk.tensor.{form}.global.shared::cta.bulk_group [arg0, {{{at}}}], [smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    return run(body, tensor, aligned(np.resize(source, POOL_BYTES)), block=128, target="sm_100a")


def test_packed_4_bit_elements_move_as_their_bytes():
    x, y = random_bytes(6, 80), aligned(np.zeros((6, 80), np.uint8))
    report, pool = load(sim.TensorMap(x, (4, 128), element="b4x16"), "64, 3", 256)
    assert kinds(report) == []
    assert (pool[:16].reshape(4, 64) == np.pad(x[3:, 32:], ((0, 1), (0, 16)))).all()
    assert kinds(store(sim.TensorMap(y, (4, 128), element="b4x16"), "64, 3", pool)) == []
    assert (y == np.pad(x[3:, 32:], ((3, 0), (32, 0)))).all()


@pytest.mark.parametrize(("element", "size"), [("b4x16_p64", 8), ("b6x16_p32", 12)])
def test_padded_elements_get_16_bytes_for_16_and_the_padding_is_not_counted(element, size):
    x = random_bytes(8, 16 * size)
    tensor = sim.TensorMap(x, (8, 128), 128, element=element)
    report, pool = load(tensor, "128, 0", 64 * size, words=1)
    assert kinds(report) == []
    row, chunk = np.indices((8, 8))
    assert (pool[8 * row + (chunk ^ row), :8] == x.reshape(8, 16, size)[:, 8:, :8]).all()
    report, pool = load(tensor, "128, 0", 64 * size)
    assert "the padding after 16 packed elements" in str(report)
    assert (pool[8 * row + (chunk ^ row), :size] == x.reshape(8, 16, size)[:, 8:]).all()


def test_a_store_packs_6_bit_elements():
    y, source = aligned(np.zeros((2, 96), np.uint8)), random_bytes(256)
    assert kinds(store(sim.TensorMap(y, (2, 128), element="b6x16_p32"), "0, 0", source)) == []
    packed = int.from_bytes(y.tobytes(), "little")
    assert [packed >> 6 * i & 63 for i in range(256)] == (source & 63).tolist()


@pytest.mark.parametrize(
    ("atom", "lines"),
    [(32, ["01234567", "23016745", "45670123", "67452301"]), (64, ["01234567", "45670123"])],
)
def test_swizzles_of_larger_atoms(atom, lines):
    x, y = random_bytes(8, 128), aligned(np.zeros((8, 128), np.uint8))
    report, pool = load(sim.TensorMap(x, (8, 128), 128, atom=atom), "0, 0", 1024)
    order = [8 * row + int(chunk) for row in range(8) for chunk in lines[row % len(lines)]]
    assert kinds(report) == []
    assert (pool[:64] == x.reshape(64, 16)[order]).all()
    assert kinds(store(sim.TensorMap(y, (8, 128), 128, atom=atom), "0, 0", pool)) == []
    assert (y == x).all()


def test_the_swizzle_that_flips_halves_in_every_other_line():
    class Flipping(sim.TensorMap):
        def encode(self, address):
            return driver.encode_tiled(0, address, (128, 2), (128,), (128, 2), (1, 1), swizzle=5)

    x = random_bytes(2, 128)
    pool = load(Flipping(x, (2, 128)), "0, 0", 256)[1].reshape(-1, 16, 8)
    assert (pool[0].ravel() == x[0]).all()
    assert (pool[1] == x[1].reshape(16, 8)[np.arange(16) ^ 5]).all()


def test_four_rows_are_gathered_and_scattered():
    x, y = random_bytes(9, 96), aligned(np.zeros((9, 96), np.uint8))
    report, pool = load(sim.TensorMap(x, (1, 64)), "48, 7, -1, 2, 7", 256, "2d.tile::gather4")
    rows = np.pad(x[:, 48:], ((0, 1), (0, 16)))[[7, -1, 2, 7]]
    assert kinds(report) == []
    assert (pool[:16].reshape(4, 64) == rows).all()
    assert (
        kinds(store(sim.TensorMap(y, (1, 64)), "48, 0, 5, 9, 3", pool, "2d.tile::scatter4")) == []
    )
    assert (y[[0, 5, 3], 48:] == rows[[0, 1, 3], :48]).all()
    assert y.astype(bool).sum() == 2 * 48


IMAGES = random_bytes(2, 6, 16)
PADDED = sim.TensorMap(IMAGES, (8, 16), corners=((-1,), (0,)))
NIBBLES = sim.TensorMap(random_bytes(2, 128), (2, 128), element="b4x16_p64")


@pytest.mark.parametrize(
    ("tensor", "at", "form", "tail", "words"),
    [
        (PADDED, "0, 0, 0", "3d", "", "a .tile copy is given an im2col tensor map"),
        (sim.TensorMap(IMAGES, (1, 8, 16)), "0, 0, 0", "3d.im2col", ", {0}", "given a tiled"),
        (PADDED, "0, -2, 0", "3d.im2col", ", {0}", "is -2, outside its corners at -1 and 5"),
        (PADDED, "0, 6, 0", "3d.im2col", ", {0}", "is 6, outside its corners"),
        (
            sim.TensorMap(IMAGES[None], (8, 16), corners=((0, 0), (0, 0))),
            "0, 0, 0, 0",
            "4d.im2col",
            ", {256, 0}",
            "offset is 256, and must be less than 256",
        ),
        (NIBBLES, "64, 0", "2d", "", "is at byte 32, which is no multiple of 64"),
        (NIBBLES, "0, 0, 0, 0, 0", "2d.tile::gather4", "", "needs a box of one row"),
        (PADDED, "0, 0, 0", "3d.im2col::w", ", {0, 0}", "cannot run"),
    ],
)
def test_a_load_that_cannot_run(tensor, at, form, tail, words):
    (finding,) = load(tensor, at, 128, form, tail)[0].findings
    assert words in finding.message


@pytest.mark.parametrize(
    ("tensor", "at", "form", "opcode", "words"),
    [
        (PADDED, "0, 0, 0", "3d.im2col_no_offs", "cp.async", "which reach outside the tensor"),
        (NIBBLES, "0, 0", "2d", "cp.async", ".b4x16_p64 cannot be stored"),
        (NIBBLES, "0, 0", "2d.add", "cp.reduce.async", "cannot be reduced"),
    ],
)
def test_a_store_that_cannot_run(tensor, at, form, opcode, words):
    (finding,) = store(tensor, at, IMAGES, form, opcode).findings
    assert words in finding.message


@pytest.mark.parametrize(
    ("field", "words"),
    [
        ("box_dim.b32 [arg0], 1, 257", "a .box_dim of 257: it must be at most 256"),
        ("element_stride.b32 [arg0], 1, 9", "at most 8"),
        ("global_stride.b64 [arg0], 0, 24", "a stride of 24 bytes"),
        ("global_stride.b64 [arg0], 1, 24", None),
    ],
)
def test_a_replacement_that_would_lose_bits(field, words):
    data = driver.encode_tiled(0, 0, (16, 4, 1), (16, 64), (16, 1, 1), (1, 1, 1))
    report = run(f"tensormap.replace.tile.b1024.{field};", aligned(bytearray(data)), block=1)
    assert words in str(report) if words else report.ok


@pytest.mark.parametrize(
    ("shape", "box", "options", "words"),
    [
        ((4, 64), (4, 64), {"swizzle": 64, "atom": 32}, "need a swizzle of 128"),
        ((4, 64), (4, 64), {"atom": 8}, "the atom is 8, and must be 16, 32 or 64"),
        ((4, 64), (4, 64), {"element": "tf32"}, "must be one of u8, b4x16, "),
        ((4, 64), (4, 64), {"element": "b4x16_p64"}, "has 64 of .b4x16_p64, and must have 128"),
        ((4, 32), (4, 128), {"element": "b4x16_p64"}, "needs a multiple of 128"),
        ((4, 64), (4, 128), {"element": "b6x16_p32"}, "not a whole number of .b6x16_p32"),
        ((4, 64), (4, 64), {"fill_nan": True}, "have no NaN"),
        ((4, 64), (4, 64), {"element_strides": (9, 1)}, "element stride 0 is 9"),
        ((4, 64), (4, 64), {"element_strides": (1,)}, "do not have the array's rank"),
        ((4, 64), (4, 64), {"interleave": 16}, "the rank is 2, and must be 3 to 5"),
        ((2, 4, 64), (4, 64), {"corners": (0, 0)}, "must be two lists of 1"),
        ((2, 4, 64), (4, 64), {"corners": ((2,), (-2,))}, "leave no pixel"),
        ((2, 4, 64), (1, 4, 64), {"corners": ((0,), (0,))}, "its pixels and channels"),
        ((2, 4, 64), (1025, 64), {"corners": ((0,), (0,))}, "1025 pixels in a column"),
    ],
)
def test_a_map_that_is_refused(shape, box, options, words):
    with pytest.raises(LaunchError, match=words):
        sim.TensorMap(random_bytes(*shape), box, **options)


@pytest.mark.parametrize(
    ("element", "word", "atom"),
    [("b4x16", 0x246592, 16), ("b4x16_p64", 0x2C6612, 32), ("b6x16_p32", 0x246692, 16)],
)
def test_bytes_that_a_program_wrote_itself(element, word, atom):
    """The codes are those of CuTe DSL, which sets bits that we do not and leaves half unwritten."""
    words = [0x7F1234567800, 0x30 << 32 | word, 0, 0, 299 << 32 | 511, 0, 127 << 56, 7]
    data = np.array(words, np.uint64).tobytes() + random_bytes(64).tobytes()
    found = descriptor.decode(driver.replace_address(data, 4096))
    expected = fields.ELEMENTS[element], 4096, (512, 300), (768,), (128, 8), (1, 1), 0, 128, atom
    assert found == descriptor.Descriptor(*expected, l2_promotion=2)
