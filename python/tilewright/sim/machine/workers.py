"""Runs the clusters of a long launch ahead of it, in forked processes.

The launch takes their transcripts in the grid's order. At the first that it cannot take, it ends
the workers and goes on alone, so nothing that happens to a worker can change a result.
"""

from __future__ import annotations

import collections
import contextlib
import faulthandler
import gc
import itertools
import math
import os
import pickle
import signal
import time
import warnings
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from tilewright.sim.machine.memory import Region
from tilewright.sim.machine.transcript import Transcriber, Transcript
from tilewright.sim.machine.windows import Windows
from tilewright.sim.report import Dim3

if TYPE_CHECKING:
    from tilewright.sim.machine.scheduler import Machine

# Forking takes some hundredths of a second for each worker. They start once a launch has run this
# long, and each must have as much to do.
LEAST_SECONDS = 0.25
# To make and play a transcript takes a fifth of a millisecond at the least.
LEAST_CLUSTER_SECONDS = 0.0005
# After this long they must be ahead of what the launch managed alone. They are not if the cores
# are busy, or if a kernel does little but access global memory, which the launch must follow.
TRIAL_SECONDS = 1.0
# A lock that another thread held at the fork is never released in a worker. One that takes this
# much longer than the clusters before the fork is given up.
_PATIENCE_SECONDS, _PATIENCE_FACTOR = 10, 50
_POLL_SECONDS = 0.25
# A message costs as much as a small cluster does, so it holds all those of this long.
_BATCH_SECONDS = 0.02


def available_cores() -> int:
    """Those that this process may use, less the shares of the other workers of pytest-xdist."""
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # A container may have a quota.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    peers = os.environ.get("PYTEST_XDIST_WORKER_COUNT", "")
    return max(cores // max(int(peers) if peers.isdecimal() else 1, 1), 1)


class Workers:
    """`clusters` gives those of the launch, of which there are `total`, from the start."""

    def __init__(
        self, clusters: Callable[[], Iterable[Dim3]], total: int, most: int | None
    ) -> None:
        self._clusters, self._total, self._most = clusters, total, most
        self._start, self._patience = time.thread_time(), 0.0
        self._is_over = most == 1
        # When the launch began, and when and after how many steps it forked.
        self._began, self._forked = time.monotonic(), (0.0, 0)
        self._regions: list[Region] = []
        self._children: list[tuple[int, Connection]] = []
        self._received = collections.defaultdict[int, collections.deque[Transcript]](
            collections.deque
        )
        # The clusters that the launch took over from them.
        self._played = 0

    def play(self, machine: Machine, cluster: Dim3, on_progress: Callable[[], None]) -> bool:
        """Is offered each cluster while no other is running. Says whether that one is done."""
        if self._is_over or not (self._children or self._fork(machine)):
            return False
        turn = self._played % len(self._children)
        if not self._received[turn]:
            self._received[turn].extend(self._receive(self._children[turn][1], on_progress))
        transcript = self._received[turn].popleft() if self._received[turn] else None
        if transcript and transcript.cluster == cluster and transcript.play(machine, self._regions):
            self._played += 1
            if self._are_behind(machine):
                self.close()
            return True
        self.close()
        return False

    def close(self) -> None:
        self._is_over = True
        for pid, connection in self._children:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            connection.close()
        self._children = []

    def _are_behind(self, machine: Machine) -> bool:
        then, steps = self._forked
        seconds, alone = time.monotonic() - then, steps / (then - self._began)
        is_judged = seconds > TRIAL_SECONDS and not self._played % len(self._children)
        return is_judged and machine.steps - steps < alone * seconds

    def _fork(self, machine: Machine) -> bool:
        """Starts the workers, if the launch has proved long."""
        done, spent = len(machine.taken), time.thread_time() - self._start
        if not done or spent < LEAST_SECONDS:
            return False
        left = self._total - done
        count = min(self._most or available_cores(), left)
        while count > 1 and spent / done * left < count * LEAST_SECONDS:
            count -= 1
        self._regions = machine.windows.regions()
        self._patience = _PATIENCE_SECONDS + _PATIENCE_FACTOR * spent / done
        if (
            count < 2
            or spent / done < LEAST_CLUSTER_SECONDS
            or machine.is_serial
            or not _are_plain(machine.windows)
        ):
            self.close()
            return False
        self._forked = time.monotonic(), machine.steps
        try:
            for number in range(count):
                self._children.append(self._fork_one(machine, number, done + number, count))
        except OSError:  # There is no room for more processes.
            self.close()
        return not self._is_over

    def _fork_one(
        self, machine: Machine, number: int, first: int, step: int
    ) -> tuple[int, Connection]:
        reader, writer = Pipe(duplex=False)
        with writer, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python and JAX warn of a fork beside threads.
            if pid := os.fork():
                return pid, reader
            try:
                for connection in (reader, *(each for _, each in self._children)):
                    connection.close()
                clusters = itertools.islice(self._clusters(), first, None, step)
                _serve(Transcriber(machine, self._regions, number), clusters, writer)
            finally:
                os._exit(1)

    def _receive(self, connection: Connection, on_progress: Callable[[], None]) -> list[Transcript]:
        for _ in range(math.ceil(self._patience / _POLL_SECONDS)):
            if connection.poll(_POLL_SECONDS):
                try:
                    return pickle.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    break
            on_progress()
        return []


def _serve(transcriber: Transcriber, clusters: Iterable[Dim3], connection: Connection) -> NoReturn:
    # The program's own garbage, and what its finalizers would do, are not ours.
    gc.freeze()
    faulthandler.disable()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    batch, due = [], 0.0
    try:
        for cluster in clusters:
            batch.append(transcriber.run(cluster))
            if time.monotonic() >= due:
                connection.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
                batch, due = [], time.monotonic() + _BATCH_SECONDS
    finally:
        connection.send_bytes(pickle.dumps(batch, pickle.HIGHEST_PROTOCOL))
    os._exit(0)


def _are_plain(windows: Windows) -> bool:
    """Whether the bytes of global memory are all there, and each is in only one region."""
    end, last = 0, None
    for low, high, region in sorted(windows.host_spans(), key=lambda span: span[:2]):
        if region.pager or (low < end and region is not last):
            return False
        end, last = max(end, high), region
    return True
