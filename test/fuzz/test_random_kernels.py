"""A few seeds for each target. `python -m fuzz` runs as many as there is time for."""

import pytest

from .generator import generate
from .ordering import with_ranges_ordered
from .reference import IllFormed, interpret
from .shrink import shrink
from .trial import find_fault

CASES = [(seed, "sm_90a") for seed in range(20)]
CASES += [(seed, "sm_80") for seed in range(20, 28)] + [(seed, "sm_100a") for seed in range(28, 36)]
SMALL = """\
import tilewright.language as T
SMS = 2
OPTIONS = {}
SIZES = {}
OFFSETS = {}
@T.prim_func
def main(
    x1: T.Tensor((64, 64), "float32"),
    out2: T.Tensor((64, 64), "float32"),
    out4: T.Tensor((64, 64), "float32"),
):
    with T.Kernel(1, 1, threads=128) as (bx, by):
        s3 = T.alloc_shared((64, 64), "float32")
        T.copy(x1, s3, disable_tma=True)
        T.copy(x1, out4)
        T.transpose(s3, out2)
"""
RACY = SMALL.replace("OPTIONS = {}", "OPTIONS = {'tl.disable_thread_storage_sync': True}")
BETWEEN_ROLES = (
    SMALL.partition("        T.copy(x1, s3")[0]
    + """\
        tx = T.get_thread_binding()
        if tx < 64:
            T.copy(x1, s3, disable_tma=True)
        if tx >= 64:
            T.copy(x1, out4)
        if tx >= 64:
            T.transpose(s3, out2)
"""
)
HANDSHAKE = """\
        done5 = T.alloc_barrier([64])
        if tx < 64:
            T.mbarrier_wait_parity(done5[0], 0)
        if tx >= 64:
            T.mbarrier_arrive(done5[0])
"""


@pytest.mark.parametrize("seed, target", CASES)
@pytest.mark.slow(after=12)
def test_a_random_kernel_agrees_with_numpy(seed, target):
    fault = find_fault(source := generate(seed, target), target)
    assert fault is None, f"{source}\n{fault.details}"


def test_a_seed_always_gives_the_same_kernel():
    assert generate(7, "sm_90a") == generate(7, "sm_90a") != generate(8, "sm_90a")


def test_the_reference_refuses_to_read_what_nothing_wrote():
    with pytest.raises(IllFormed, match="unwritten"):
        interpret(SMALL.replace("T.copy(x1, s3, disable_tma=True)", "pass"))


def test_a_wrong_result_is_a_fault():
    # Only the reference has `KEY`, so the two see different kernels.
    source = SMALL.replace("SMS = 2", "SMS = 2\nvalue = int('KEY' in globals())")
    fault = find_fault(source.replace("T.copy(x1, out4)", "T.fill(out4, value)"), "sm_90a")
    assert fault.details.startswith("4096 of the 4096 elements of `out4` are wrong")


def test_a_race_is_a_fault_that_shrinks_to_its_two_statements(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    assert find_fault(SMALL, "sm_90a") is None
    shrunk = shrink(RACY, lambda source: find_fault(source, "sm_90a") is not None)
    assert shrunk == "".join(line for line in RACY.splitlines(True) if "out4" not in line)


def test_disjoint_roles_get_the_authors_barrier_only_where_a_role_waits(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BACKEND", "sim")
    assert with_ranges_ordered(BETWEEN_ROLES) == BETWEEN_ROLES
    assert find_fault(BETWEEN_ROLES, "sm_90a") is None
    ordered = with_ranges_ordered(unordered := BETWEEN_ROLES + HANDSHAKE)
    assert find_fault(unordered, "sm_90a").kind.startswith("race: a read")
    assert find_fault(ordered, "sm_90a") is None
    assert ordered.count("T.sync_threads()") == 2
