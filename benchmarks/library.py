"""Checks every operator of `tw.ops` against float64, and times it beside its peer.

It needs a Hopper GPU, PyTorch and Matplotlib. It writes library.json, library.md and library.svg.
"""

import argparse
import importlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import attention_suites
import layer_suites
import product_suites
import serving_suites
import torch
from contests import Contest
from report import plot, publish, tables
from rounds import graph_of, relative_error, time_rounds

SUITES = {
    **attention_suites.SUITES,
    **serving_suites.SUITES,
    **product_suites.SUITES,
    **layer_suites.SUITES,
}


def as_list(results: Any) -> list[torch.Tensor]:
    return [results] if isinstance(results, torch.Tensor) else list(results)


def checked_error(name: str, contest: Contest) -> float:
    inputs = contest.inputs[0]
    # The second call gets the first one's memory, so what it leaves unwritten is NaN.
    for stale in as_list(contest.ours(*inputs)):
        stale.fill_(torch.nan)
    del stale
    results = as_list(contest.ours(*inputs))
    exact = (contest.part(x).double() if x.is_floating_point() else x for x in inputs)
    expected = as_list(contest.expected(*exact))
    pairs = zip(results, expected, strict=True)
    error = max(relative_error(contest.part(result), wanted) for result, wanted in pairs)
    if error > contest.tolerance or not all(result.isfinite().all() for result in results):
        raise SystemExit(f"{name} is wrong: it is not finite, or off by {error:.1e}")
    return error


def measure(name: str, contest: Contest, rounds: int) -> dict[str, float]:
    error, rivals = checked_error(name, contest), {}
    for side, function in (("ours_us", contest.ours), ("peer_us", contest.peer)):
        calls = [partial(function, *inputs) for inputs in contest.inputs]
        calls[0]()
        rivals[side] = graph_of(calls) if contest.is_capturable else calls[0]
    count = len(contest.inputs) if contest.is_capturable else 1
    medians = time_rounds(rivals, rounds, calls=2, pauses=not contest.is_capturable)
    times = {side: 1e3 * ms / count for side, ms in medians.items()}
    return {**times, "flops": contest.flops, "bytes": contest.moved_bytes, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--publish", action="store_true", help="also rewrite docs/performance.md")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    suites = []
    for suite in map(SUITES.get, args.only):
        try:
            importlib.import_module(suite.needs)
        except ImportError as error:
            print(f"{suite.title}: skipped, since {suite.peer} cannot be imported ({error})")
            continue
        cases = {}
        for name, make in suite.contests.items():
            case = cases[name] = measure(f"{suite.title}, {name}", make(), args.rounds)
            print(f"{suite.title}, {name}: {case['peer_us'] / case['ours_us']:.3f}", flush=True)
        suites.append({"title": suite.title, "peer": suite.peer, "cases": cases})
    if not suites:
        return
    versions = {
        "PyTorch": torch.__version__,
        "CUDA": torch.version.cuda,
        "cuDNN": torch.backends.cudnn.version(),
    }
    results = {"gpu": torch.cuda.get_device_name(), "versions": versions, "suites": suites}
    (args.out / "library.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    (args.out / "library.md").write_text(tables(results), encoding="utf-8")
    plot(results, args.out / "library.svg")
    if args.publish:
        publish(results)
    print(f"\n{tables(results)}")


if __name__ == "__main__":
    main()
