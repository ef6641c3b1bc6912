"""The checker's shared clocks and histories decide as a clock for each thread would."""

import random

import numpy as np
import pytest

from .kernels import run, wait

THREADS = np.arange(96)
GROUPS = [THREADS, THREADS[:32], THREADS[32:64], THREADS[64:], THREADS[5:6], THREADS[20:50]]
DATA_BYTES = 2048


class Program:
    """Builds PTX, and looks for races in it with one vector clock for each thread."""

    def __init__(self, rng):
        self._rng, self.lines, self.has_race = rng, [], False
        # Row t holds the latest step of each thread that thread t is known to come after.
        self._clocks = np.zeros((len(THREADS), len(THREADS)), int)
        self._accesses = []
        self._barriers = []

    @property
    def ptx(self):
        counts = enumerate(self._barriers)
        inits = [
            f"@first mbarrier.init.shared.b64 [smem + {DATA_BYTES + 8 * i}], {n};"
            for i, n in counts
        ]
        return "\n".join([*inits, "bar.sync 0;", *self.lines])

    def _emit(self, group, text):
        label, inside = f"skip{len(self.lines)}", f"r9, {len(group)}"
        guard = f"sub.u32 r9, tid, {group[0]}; setp.ge.u32 p0, {inside}; @p0 bra {label};"
        self.lines.append(f"{guard} {text} {label}:")
        self._clocks[group, group] = len(self.lines)

    def _order(self, senders, receivers):
        self._clocks[receivers] = np.maximum(self._clocks[receivers], self._clocks[senders].max(0))

    def access(self):
        rng = self._rng
        group, writes, size = rng.choice(GROUPS), rng.random() < 0.4, rng.choice([1, 2, 4])
        partner, offset = rng.choice([0, 0, 0, 1, 16, 32]), rng.choice([0, 4 - size, 512, 1024])
        address = f"xor.b32 r0, tid, {partner}; mad.lo.u32 r0, r0, 4, smem;"
        cell = f"shared.u{8 * size}", f"[r0 + {offset}]"
        use = f"st.{cell[0]} {cell[1]}, tid;" if writes else f"ld.{cell[0]} r1, {cell[1]};"
        self._emit(group, address + use)
        starts = 4 * (group ^ partner) + offset
        for step, threads, others, width, wrote in self._accesses:
            overlap = (starts[:, None] < others + width) & (others < starts[:, None] + size)
            unordered = self._clocks[np.ix_(group, threads)] < step
            self.has_race |= (writes or wrote) and bool((overlap & unordered).any())
        self._accesses.append((len(self.lines), group, starts, size, writes))

    def warp_barrier(self):
        first, count = self._rng.choice([(0, 32), (32, 32), (0, 16), (48, 16), (64, 32)])
        group = THREADS[first : first + count]
        self._emit(group, f"bar.warp.sync {(1 << count) - 1 << first % 32};")
        self._order(group, group)

    def named_barrier(self):
        if self._rng.random() < 0.5:
            self._emit(THREADS, "barrier.sync 0;")
            self._order(THREADS, THREADS)
        else:
            number = self._rng.choice([1, 2])
            group = THREADS[32 * number - 32 :][:64]
            self._emit(group, f"barrier.sync {number}, 64;")
            self._order(group, group)

    def mbarrier(self):
        senders, receivers = self._rng.choices(GROUPS, k=2)
        address = f"smem + {DATA_BYTES + 8 * len(self._barriers)}"
        self._barriers.append(len(senders))
        self._emit(senders, f"mbarrier.arrive.shared.b64 _, [{address}];")
        sent = self._clocks[senders].max(0)
        self._emit(receivers, wait(address, 0))
        self._clocks[receivers] = np.maximum(self._clocks[receivers], sent)


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    rng, racy = random.Random(seed), 0
    for _ in range(100):
        program = Program(rng)
        steps = [program.access, program.warp_barrier, program.named_barrier, program.mbarrier]
        for step in rng.choices(steps, [5, 2, 1, 2], k=16):
            step()
        report = run(program.ptx, block=len(THREADS))
        assert {f.kind for f in report.findings} == ({"race"} if program.has_race else set()), (
            f"{program.ptx}\n{report}"
        )
        racy += program.has_race
    assert 20 < racy < 80
