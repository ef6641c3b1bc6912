"""mbarriers, fences and cluster barriers."""

from __future__ import annotations

from typing import Any

from ..dtypes import boolean, uint32
from ..loops import While
from ..scalars import Scalar
from .inline import address_in, one_of, run, word

_PROXY_SPACES = {"shared": ".shared::cta", "global": ".global", "all": ""}


def barrier_address(barrier: Any) -> Scalar:
    return address_in("shared", barrier, "an mbarrier")


def elect_sync() -> Scalar:
    """True in one lane of the warp, and always the same. All lanes must run it."""
    return run("elect.sync _|$0, 0xffffffff;", (), "tma", [boolean])[0]


def mapa(place: Any, rank: Any) -> Scalar:
    """The address of the same place in the shared memory of the cluster's block `rank`."""
    operands = [address_in("shared", place, "what is mapped"), word(rank, "a rank")]
    return run("mapa.shared::cluster.u32 $0, $1, $2;", operands, "tma", [uint32])[0]


def mbarrier_init(barrier: Any, count: Any) -> None:
    operands = [barrier_address(barrier), word(count, "a count of arrivals")]
    run("mbarrier.init.shared::cta.b64 [$0], $1;", operands)


def mbarrier_inval(barrier: Any) -> None:
    run("mbarrier.inval.shared::cta.b64 [$0];", [barrier_address(barrier)])


def mbarrier_arrive(barrier: Any, expect_bytes: Any = None, rank: Any = None) -> None:
    """Arrives once, after expecting more bytes, here or in the cluster's block `rank`."""
    where = ".shared::cta" if rank is None else ".release.cluster.shared::cluster"
    operands = [barrier_address(barrier) if rank is None else mapa(barrier, rank)]
    if expect_bytes is None:
        run(f"mbarrier.arrive{where}.b64 _, [$0];", operands, "tma")
    else:
        operands.append(word(expect_bytes, "a number of bytes"))
        run(f"mbarrier.arrive.expect_tx{where}.b64 _, [$0], $1;", operands, "tma")


def mbarrier_expect_tx(barrier: Any, size_bytes: Any) -> None:
    operands = [barrier_address(barrier), word(size_bytes, "a number of bytes")]
    run("mbarrier.expect_tx.shared::cta.b64 [$0], $1;", operands, "tma")


def mbarrier_try_wait(barrier: Any, parity: Any, scope: str = "cta") -> Scalar:
    """Whether the phase of this parity has ended. It may wait for a while."""
    scope = one_of(scope, ("cta", "cluster"), "the scope")
    text = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 $0, [$1], $2;"
    return run(text, [barrier_address(barrier), word(parity, "a parity") & 1], "tma", [boolean])[0]


def mbarrier_wait(barrier: Any, parity: Any, scope: str = "cta") -> None:
    """Tries until the phase of this parity has ended."""
    where, phase = barrier_address(barrier), word(parity, "a parity")
    with While(lambda: ~mbarrier_try_wait(where, phase, scope)):
        pass


def fence_mbarrier_init() -> None:
    """Makes this thread's `mbarrier_init` visible after the next cluster barrier."""
    run("fence.mbarrier_init.release.cluster;", (), "tma")


def fence_proxy_async(space: str = "shared") -> None:
    """Orders this thread's ordinary accesses before later ones by TMA and the tensor cores."""
    run(f"fence.proxy.async{_PROXY_SPACES[one_of(space, _PROXY_SPACES, 'the space')]};", (), "tma")


def cluster_arrive(relaxed: bool = False) -> None:
    run(f"barrier.cluster.arrive{'.relaxed' * bool(relaxed)};", (), "tma")


def cluster_wait() -> None:
    run("barrier.cluster.wait;", (), "tma")
