"""`tilewright cache`: shows or clears the cache."""

from __future__ import annotations

import argparse
from collections import defaultdict
from contextlib import suppress

from tilewright.runtime import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")


def run(args: argparse.Namespace) -> int:
    if args.action == "clear":
        print(f"removed {cache.clear_cache()} entries from {cache.directory()}")
        return 0
    sizes = defaultdict(list)
    for path in cache.entries():
        with suppress(FileNotFoundError):  # Another process has just renamed or removed it.
            sizes[path.suffix[1:]].append(path.stat().st_size)
    print(cache.directory())
    for kind, found in sorted(sizes.items()):
        print(f"  {kind:<8}{len(found):>7,} entries{sum(found) / 2**20:>10,.1f} MiB")
    if not sizes:
        print("  empty")
    return 0
