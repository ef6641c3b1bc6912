"""For each byte of a memory, the accesses that a later one could race with.

Those are the last plain write, and the reads and atomic writes since.
"""

from __future__ import annotations

from tilewright.sim import _core
from tilewright.sim.check.clocks import Scope
from tilewright.sim.check.events import Access, Effect
from tilewright.sim.ptx.types import Array

# What a block's threads know and have fenced themselves, the plane that orders accesses, and the
# plane of the proxy that the access uses, or -1.
Known = tuple[_core.Partition, Array, int, int]

_READ, _UPDATE = Effect.READ, Effect.UPDATE


class Shadow(_core.Shadow):
    _has_narrow_scope = False

    def record(self, access: Access, known: Known | None = None) -> list[Access]:
        """Adds an access, and returns the earlier ones that conflict with it unless ordered.

        With `known`, it leaves out those of the same block that are ordered and fenced.
        """
        scope, effect = access.actor.scope, access.effect
        if scope is not None and scope is not Scope.GPU:
            self._has_narrow_scope = True
        writes, updates = effect is not _READ, effect is _UPDATE
        return self.add(access, writes, scope is not None, updates, self._has_narrow_scope, known)
