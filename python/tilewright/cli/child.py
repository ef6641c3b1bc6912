"""Starts the command that `tilewright check` was given, and follows it to its end."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence

from tilewright.cli.run import environment
from tilewright.sim import progress
from tilewright.sim.report import plural
from tilewright.sim.spool import Spool
from tilewright.standins import cuda

_POLL_SECONDS = 1
# How long an interrupted command may take to end by itself.
_GRACE_SECONDS = 5


def variables() -> dict[str, str]:
    """The environment of a checked command. Whatever switches a stand-in on belongs here."""
    found = environment("check") | {"TILEWRIGHT_BACKEND": "sim"}
    plugins = [os.environ.get("PYTEST_PLUGINS"), "tilewright.cli.pytest_plugin"]
    found["PYTEST_PLUGINS"] = ",".join(filter(None, plugins))
    return found | cuda.environment(found)


def follow(command: Sequence[str], spool: Spool, *, owns_stdout: bool) -> int:
    """Gives the exit status, which is negative for a signal. An interruption ends the command."""
    output = None if owns_stdout else sys.__stderr__
    with subprocess.Popen(command, env=variables(), stdout=output) as child:
        try:
            _wait(child, spool)
        except KeyboardInterrupt:
            _end(child)
            raise
    return child.returncode


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A CI runner cancels with SIGTERM, and the report is as welcome then as after Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _wait(child: subprocess.Popen[bytes], spool: Spool) -> None:
    pace, told = progress.Pace(), 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)
            return
        spool.receive()
        if (spool.running or len(spool.reports) > told) and pace.is_due():
            told = len(spool.reports)
            done = plural(sum(len(each.launches) for each in spool.reports), "launch", "launches")
            now = "".join(f"; {progress.line(each)}" for each in list(spool.running.values())[-1:])
            # A test runner's line of dots may be open.
            print(f"\ntilewright check: {pace.seconds:.0f} s, {done} done{now}", file=sys.stderr)


def _end(child: subprocess.Popen[bytes]) -> None:
    # Ctrl-C has reached the whole group of processes. A signal for us alone has not.
    for stop, seconds in ((None, _POLL_SECONDS), (signal.SIGINT, _GRACE_SECONDS)):
        if stop:
            child.send_signal(stop)
        with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
            child.wait(seconds)
    child.kill()
