"""Times rivals in interleaved rounds, so that clocks and temperature treat them alike."""

import statistics
from collections.abc import Callable, Iterable, Mapping

import torch

_FLUSH_BYTES = 256 << 20
_PAUSE_CYCLES = 4_000_000


def time_rounds(
    rivals: Mapping[str, Callable[[], object]],
    rounds: int = 6,
    calls: int = 8,
    pauses: bool = False,
) -> dict[str, float]:
    """The median milliseconds of one call of each rival, by CUDA events, from a cold L2.

    Each round times `calls` calls of every rival, and starts with the next rival in turn. L2 is
    flushed by reading. Writing would leave it full of lines that the call must first write back,
    which favours whichever rival displaces fewer. With `pauses`, the GPU idles before each call, so
    that the host's work is hidden.
    """
    flush = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    names, events = list(rivals), {name: [] for name in rivals}
    for call in rivals.values():
        call()
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            for _ in range(calls):
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                if pauses:
                    torch.cuda._sleep(_PAUSE_CYCLES)
                flush.sum()
                start.record()
                rivals[name]()
                end.record()
                events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(start.elapsed_time(end) for start, end in pairs)
        for name, pairs in events.items()
    }


def graph_of(calls: Iterable[Callable[[], object]]) -> Callable[[], None]:
    """Replays the calls as one CUDA graph, which leaves the host's time out of theirs.

    They must have run before, and the current stream must not be the default one.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for call in calls:
        call()
    graph.capture_end()
    return graph.replay


def relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    return ((got.to(expected.dtype) - expected).norm() / expected.norm()).item()
