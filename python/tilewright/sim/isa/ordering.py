"""The modifiers that say how an access or a fence orders memory."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.sim.check.clocks import Scope
from tilewright.sim.isa.decoder import Decoder
from tilewright.sim.machine.block import Block
from tilewright.sim.machine.threads import Threads

SCOPES = {"cta": Scope.CTA, "cluster": Scope.CLUSTER, "gpu": Scope.GPU, "sys": Scope.GPU}
_SEMANTICS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc")


@dataclass(frozen=True)
class Ordering:
    """`scope` is None for a weak access."""

    scope: Scope | None
    acquires: bool
    releases: bool

    @staticmethod
    def of(d: Decoder, semantics: str = "weak", scope: str = "gpu") -> Ordering:
        """Takes an instruction's modifiers, given their defaults."""
        d.ignore("mmio")
        semantics, scope = d.option(_SEMANTICS, semantics), d.option(SCOPES, scope)
        return Ordering(
            None if semantics == "weak" else SCOPES[scope],
            semantics in ("acquire", "acq_rel", "sc"),
            semantics in ("release", "acq_rel", "sc"),
        )


class _LastSeen(dict[tuple[int, int], bytes]):
    """What some threads last saw at a strong read, by instruction and threads."""

    def __init__(self, block: Block) -> None:
        super().__init__()


def yield_if_spinning(block: Block, threads: Threads, seen: bytes) -> int:
    """Lets all other threads run first if these have just read what they read here last time."""
    history, key = block.state(_LastSeen), (block.op.index, threads.bits)
    if history.get(key) != seen:
        history[key], shuffle = seen, block.machine.shuffle
        # Every block must see a grid's barrier open before one arrives again. Otherwise they
        # would acquire that arrival too, which hides a race between the two barriers.
        takes_turns = block.machine.shape.cooperative
        if not (takes_turns or (shuffle and shuffle.pauses(block.identity.serial))):
            return 0
    else:
        block.machine.has_spun = True
    reason = "another thread to change the value that is read here"
    return block.wait("memory", threads.bits, lambda: reason, polling=True)
