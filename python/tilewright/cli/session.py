"""One run of `tilewright check`, from its options to its exit status."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright import sim
from tilewright.cli import baseline, child, files, kernel_arguments, sarif, suppressions
from tilewright.cli.check_options import DEFAULT_BUDGET, KERNEL_SUFFIXES, UsageError, is_command
from tilewright.errors import CompileError
from tilewright.sim import spool
from tilewright.sim.machine.shape import dim3
from tilewright.sim.report import Finding, Report, plural
from tilewright.sim.waivers import Waivers

_CLEAN, _ERRORS, _BAD_USAGE, _NOT_COMPUTED, _INTERRUPTED = 0, 1, 2, 3, 130
_PTX_OPTIONS = ("grid", "block", "shared", "cluster", "entry", "save")
_EXCLUSIVE = ("full budget", "full only", "budget only", "budget save", "baseline write_baseline")


def check(args: argparse.Namespace) -> int:
    command = _command(args)
    policy = _policy(args)
    for path in filter(None, (args.sarif, args.write_baseline, args.save)):
        files.check_writable(path)
    if args.save_launches:
        files.make_folder(args.save_launches)
    with _environment(args), spool.opened(policy) as messages, child.interruptible():
        status: int | None = 0
        try:
            if command:
                status = child.follow(command, messages, owns_stdout=not args.json)
            else:
                # What a kernel prints must not spoil the JSON.
                with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
                    _run_file(args)
        except KeyboardInterrupt:
            status = None
        messages.receive()
    report = Report.merge([*messages.reports, *_unfinished(messages)])
    verdict, reason = _verdict(args, report, status, messages.failures)
    _publish(args, policy.waivers, report, verdict, reason, status)
    return verdict


def _command(args: argparse.Namespace) -> list[str] | None:
    """What to start, or None for a file that holds a kernel."""
    name = args.file
    if not name:
        raise UsageError("name a command, a script or a PTX file, as in: tilewright check pytest")
    if name.endswith(".py") and not os.path.isfile(name):
        raise UsageError(f"there is no file {name}")
    if name.endswith(".py") or is_command(name):
        _refuse_ptx_options(args)
        start = [sys.executable, name] if name.endswith(".py") else [name]
        is_found = start[1:] or shutil.which(name)
        return [*(start if is_found else [os.path.abspath(name)]), *args.args, *args.rest]
    if not name.endswith(KERNEL_SUFFIXES) and args.grid is None:
        if not os.path.exists(name):
            raise UsageError(f"there is no command or file {name}")
        raise UsageError(f"{name} cannot be executed, and a PTX file needs --grid and --block")
    if args.rest:
        raise UsageError(f"a kernel's arguments come after --args, and {args.rest[0]!r} does not")
    return None


def _refuse_ptx_options(args: argparse.Namespace) -> None:
    if given := [name for name in _PTX_OPTIONS if getattr(args, name) is not None]:
        raise UsageError(f"--{given[0]} is for a PTX file, and {args.file} is none")


def _policy(args: argparse.Namespace) -> spool.Policy:
    for names in map(str.split, _EXCLUSIVE):
        if all(getattr(args, name) for name in names):
            raise UsageError(f"--{' and --'.join(names).replace('_', '-')} exclude each other")
    for block in args.only or ():
        dim3("a block of --only", block, fill=0)
    stored = args.baseline or args.write_baseline
    waivers = Waivers(
        tuple(entry for path in args.suppressions for entry in suppressions.read(path)),
        baseline.read(args.baseline) if args.baseline else frozenset(),
        (Path.cwd(), *([stored.resolve().parent] if stored else [])),
        is_writing_baseline=bool(args.write_baseline),
    )
    budget = None if args.full or args.save else args.budget or DEFAULT_BUDGET
    options = {"budget": budget} | _given(
        step_limit=args.step_limit, orders=args.orders, workers=args.workers
    )
    return spool.Policy(args.only, options, waivers, args.keep_going)


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


@contextlib.contextmanager
def _environment(args: argparse.Namespace) -> Iterator[None]:
    variables = _given(
        TILEWRIGHT_TARGET=args.target,
        TILEWRIGHT_SIM_SMS=args.sm_count,
        TILEWRIGHT_SAVE_LAUNCHES=args.save_launches and args.save_launches.resolve(),
    )
    if args.target is not None:
        _sm_count(args.target)
    before = dict(os.environ)
    os.environ.update({name: str(value) for name, value in variables.items()})
    # A test that runs this command is not one of the tests that it checks.
    os.environ.pop("PYTEST_CURRENT_TEST", None)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _sm_count(target: str) -> int:
    from tilewright.runtime import machine

    try:
        return machine.choose(target, None).sm_count
    except CompileError as error:
        raise UsageError(str(error)) from None


def _run_file(args: argparse.Namespace) -> None:
    sm_count = args.sm_count or (args.target and _sm_count(args.target))
    options = _given(sm_count=sm_count, progress=True)
    if args.file.endswith(".launch"):
        _refuse_ptx_options(args)
        if args.args:
            raise UsageError("a saved launch holds its arguments, so it takes no --args")
        sim.SavedLaunch(args.file).run(**options)
        return
    ptx = Path(args.file).read_bytes()
    if args.grid is None or args.block is None:
        raise UsageError("a PTX file needs --grid and --block")
    values = kernel_arguments.parse(args.args)
    options |= _given(shared_bytes=args.shared, cluster=args.cluster, entry=args.entry)
    try:
        sim.run(ptx, values, grid=args.grid, block=args.block, **options)
    except sim.PtxError as error:
        raise UsageError(f"{args.file}:{error.line}:{error.column}: {error.reason}") from None
    if args.save:
        kernel_arguments.save(values, args.save)


def _unfinished(messages: spool.Spool) -> Iterator[Report]:
    for launch, findings in messages.unfinished():
        message = f"a launch of {launch.kernel} never ended, so it was checked only in part"
        cut = Finding.of("interrupted", message)
        tests = (launch.test,) if launch.test else ()
        yield Report.of(
            [*findings, dataclasses.replace(cut, kernel=launch.entry, tests=tests)], [launch]
        )


def _verdict(
    args: argparse.Namespace, report: Report, status: int | None, failures: list[str]
) -> tuple[int, str]:
    """The exit status, and what the report does not say about it."""
    if status is None:
        return _INTERRUPTED, "interrupted"
    reason = f"{args.file} exited with {status}" if status else "".join(failures[:1])
    if status < 0:
        return _ERRORS, f"{args.file} was ended by signal {-status} ({signal.strsignal(-status)})"
    if not report.ok:
        return _ERRORS, reason
    if args.strict and report.findings:
        return _ERRORS, reason or "warnings fail, because of --strict"
    # Under pytest, such a failure has been turned into a skip.
    cut = next((each for each in report.launches if not (each.is_computed or each.test)), None)
    if reason and cut:
        reason += (
            f", after {cut.kernel} ran {cut.blocks_finished:,} of {cut.grid_blocks:,} blocks. Its "
            "results were not computed, so the program's own checks could not pass, and no later "
            "launch was checked."
        )
        return _NOT_COMPUTED, reason + " Use smaller sizes, or --full." * bool(cut.sample)
    if not (reason or report.launches):
        return _BAD_USAGE, f"{args.file} launched no kernel, so nothing was checked"
    return _ERRORS if reason else _CLEAN, reason


def _publish(
    args: argparse.Namespace,
    waivers: Waivers,
    report: Report,
    verdict: int,
    reason: str,
    status: int | None,
) -> None:
    waived = [each for finding in report.waived for each in finding.unfolded()]
    used = {each.waiver.origin for each in waived if each.waiver}
    unused = [each.origin for each in waivers.suppressions if each.origin not in used]
    stale = len(waivers.baseline - set(map(waivers.identity, waived)))
    notes = [f"{origin}: this suppression is unused" for origin in unused]
    if stale:
        notes.append(f"{args.baseline}: {plural(stale, 'finding')} in it did not occur")
    if args.json:
        data = report.to_data() | {"exit_status": verdict, "unused_suppressions": unused}
        data |= {"command_status": status, "unused_baseline_entries": stale}
        print(json.dumps(data, indent=2), flush=True)
    elif report.launches or report.findings or report.waived:
        print(*(f"note: {note}" for note in notes), report, sep="\n", flush=True)
    if reason:
        print(f"tilewright check: {reason}", file=sys.stderr)
    if args.sarif:
        log = sarif.log(report, args.file, [*notes, *filter(None, [reason])], verdict)
        files.write_json(args.sarif, log)
    if args.write_baseline and status is not None and status >= 0 and report.launches:
        count = baseline.write(args.write_baseline, waived, waivers)
        print(f"wrote {plural(count, 'finding')} to {args.write_baseline}", file=sys.stderr)
    elif args.write_baseline:
        print(f"{args.write_baseline} was not written: the run is incomplete", file=sys.stderr)
