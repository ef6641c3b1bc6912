"""For each byte of a memory, the accesses that a later one could race with.

Those are the last plain write, and the reads and atomic writes since.
"""

from __future__ import annotations

from tilewright.sim import _core
from tilewright.sim.check.clocks import Scope
from tilewright.sim.check.events import Access, Effect


class Shadow(_core.Shadow):
    _has_narrow_scope = False

    def record(self, access: Access) -> list[Access]:
        """Adds an access, and returns the earlier ones that conflict with it unless ordered."""
        scope, effect = access.actor.scope, access.effect
        if scope is not None and scope is not Scope.GPU:
            self._has_narrow_scope = True
        writes = effect is not Effect.READ
        updates = writes and effect is Effect.UPDATE
        return self.add(access, writes, scope is not None, updates, self._has_narrow_scope)
