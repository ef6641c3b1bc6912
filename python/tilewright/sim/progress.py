"""Shows how far a long launch has come."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

from tilewright.sim import spool
from tilewright.sim.report import Launch

_DELAY_SECONDS = 2
_FIRST_LINE_SECONDS, _MOST_SECONDS_APART = 10, 60


class Pace:
    """Says when a log is due another line: seldom, yet before a CI runner thinks that it hangs."""

    def __init__(self) -> None:
        self._start, self._due = time.monotonic(), float(_FIRST_LINE_SECONDS)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def is_due(self) -> bool:
        if (now := self.seconds) < self._due:
            return False
        self._due = now + min(now, _MOST_SECONDS_APART)
        return True


def line(launch: Launch) -> str:
    text = f"{launch.kernel}: {launch.blocks_finished:,}/{launch.blocks_asked:,} blocks"
    return f"{text}, {launch.steps:,} steps" + (f", in {launch.test}" if launch.test else "")


@contextlib.contextmanager
def showing(
    state: Callable[[], Launch], launch_id: str, wanted: bool | None
) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. The command shows the progress of what it starts."""
    is_spooled, pace, sent_at = spool.policy() is not None, Pace(), 0.0
    is_shown = (not is_spooled and sys.stderr.isatty()) if wanted is None else wanted
    first = state()
    spool.send(first, launch_id)
    bar = tqdm(
        desc=first.kernel,
        total=first.blocks_asked,
        unit="block",
        miniters=0,
        delay=_DELAY_SECONDS,
        leave=False,
        disable=not (is_shown and sys.stderr.isatty()),
    )

    def update() -> None:
        nonlocal sent_at
        if is_shown and bar.disable and pace.is_due():
            print(line(state()), file=sys.stderr, flush=True)
        if pace.seconds < sent_at + 0.5:
            return
        now, sent_at = state(), pace.seconds
        spool.send(now, launch_id)
        if not bar.disable:
            bar.set_postfix_str(f"{now.steps:,} steps", refresh=False)
            bar.update(now.blocks_finished - bar.n)

    with bar:
        yield update
