"""Holds an access to the shared variable that its address was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.check.events import Access, Effect
from tilewright.sim.names import source_name

if TYPE_CHECKING:
    from tilewright.sim.machine.block import Block
    from tilewright.sim.machine.memory import Region
    from tilewright.sim.symbols import Symbol


def check(block: Block, region: Region, access: Access, variables: Sequence[Symbol]) -> None:
    """An instruction with several addresses may mean the variable of any."""
    starts, strays = access.starts, np.ones(len(access.starts), np.bool_)
    for each in variables:
        strays &= (starts < each.address) | (starts + access.width > _end(each, region))
    if not strays.any():
        return
    start, meant = int(starts[strays][0]), variables[0]
    verb, size = (
        "read" if access.effect is Effect.READ else "write",
        _end(meant, region) - meant.address,
    )
    message = (
        f"a {verb} of {access.width} bytes at byte {start - meant.address:,} of "
        f"{source_name(meant.variable.name)}, which has {size:,} bytes"
    )
    place = region.describe(max(start, _end(meant, region)) if start >= meant.address else start)
    threads = access.actor.threads.pick(access.lanes[strays])
    block.report("out-of-bounds", message, threads, role=verb, help=f"it reaches {place}")


def _end(symbol: Symbol, region: Region) -> int:
    is_dynamic = symbol.variable.count is None
    return len(region.data) if is_dynamic else symbol.address + symbol.variable.size_bytes
