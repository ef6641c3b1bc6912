"""`tilewright check`: runs a PTX file, or each launch of a script or command, in the simulator."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys

from tilewright.cli.check_options import UsageError
from tilewright.cli.check_options import add_arguments as add_arguments
from tilewright.errors import LaunchError

_BAD_USAGE = 2


def run(args: argparse.Namespace) -> int:
    # The other commands need not load the simulator.
    from tilewright.cli import session

    try:
        return _list_rules(args.json) if args.list_rules else session.check(args)
    except (UsageError, LaunchError, OSError) as error:
        print(f"tilewright check: {error}", file=sys.stderr)
        return _BAD_USAGE


def _list_rules(as_json: bool) -> int:
    from tilewright.sim.rules import RULES

    rules, width = RULES.values(), max(map(len, RULES))
    lines = (f"{r.name:<{width}}  {r.severity:<7}  {r.kind:<13}  {r.summary}" for r in rules)
    data = list(map(dataclasses.asdict, rules))
    print(json.dumps(data, indent=2) if as_json else "\n".join(lines))
    return 0
