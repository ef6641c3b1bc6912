"""Shows the results of library.py as Markdown tables and as a plot.

Run on a library.json, it rewrites the tables and the plot of docs/performance.md.
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

Results = dict[str, Any]

_PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_BEGIN, _END = "<!-- begin: written by benchmarks/report.py -->\n", "<!-- end -->\n"


def ratios(suite: Results) -> list[float]:
    """Our speed over the peer's, for each case."""
    return [case["peer_us"] / case["ours_us"] for case in suite["cases"].values()]


def tables(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    summary = [("Work", "Peer", "Cases", "Geometric mean", "Lowest", "Highest")]
    details = [("Work", "Case", "Tilewright, µs", "Peer, µs", "Ratio", "Rate")]
    for suite in results["suites"]:
        speeds = ratios(suite)
        figures = statistics.geometric_mean(speeds), min(speeds), max(speeds)
        summary.append((suite["title"], suite["peer"], len(speeds), *(f"{x:.3f}" for x in figures)))
        for (name, case), ratio in zip(suite["cases"].items(), speeds, strict=True):
            ours, peer = case["ours_us"], case["peer_us"]
            rate = (
                f"{case['flops'] / ours / 1e6:.0f} TFLOP/s"
                if case["flops"]
                else f"{case['bytes'] / ours / 1e6:.2f} TB/s"
            )
            details.append(
                (suite["title"], name, f"{ours:.1f}", f"{peer:.1f}", f"{ratio:.2f}", rate)
            )
    heading = f"{results['gpu']}, {versions}. A ratio above 1 means that Tilewright is faster."
    return f"{heading}\n\n{_table(summary)}\n{_table(details)}"


def _table(rows: list[tuple[Any, ...]]) -> str:
    rule = ("---", "---", *["--:"] * (len(rows[0]) - 2))
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (rows[0], rule, *rows[1:]))


def plot(results: Results, path: Path) -> None:
    """A row for each suite, with a dot for each case and a bar at their geometric mean."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    suites = results["suites"]
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(suites)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.3", linewidth=1)
    for row, suite in enumerate(suites):
        speeds = ratios(suite)
        mean = statistics.geometric_mean(speeds)
        dots = axes.scatter(speeds, [row] * len(speeds), color="tab:blue", alpha=0.55, linewidths=0)
        bar = axes.scatter(mean, row, color="tab:red", marker="|", s=320, linewidths=2)
        axes.text(1.01, row, f"{mean:.2f}", va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(suites)), [f"{s['title']}\nagainst {s['peer']}" for s in suites])
    axes.set(
        xlabel=f"Speed over the peer's, on an {results['gpu']}", ylim=(len(suites) - 0.5, -0.5)
    )
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.grid(axis="x", color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["left", "top", "right"]].set_visible(False)
    labels = ["one case", "geometric mean"]
    figure.legend([dots, bar], labels, loc="outside upper right", ncols=2, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tilewright"}):
        figure.savefig(path, metadata={"Date": None})


def publish(results: Results) -> None:
    head, rest = _PAGE.read_text(encoding="utf-8").split(_BEGIN)
    page = f"{head}{_BEGIN}\n{tables(results)}\n{rest[rest.index(_END) :]}"
    plot(results, _PAGE.with_name("library.svg"))
    _PAGE.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=argparse.FileType(encoding="utf-8"))
    publish(json.load(parser.parse_args().results))
