"""A launch on behalf of a program that believes it has a GPU. Every front end goes through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import LaunchError
from tilewright.sim import recorder, spool
from tilewright.sim.launch import run
from tilewright.sim.ptx.syntax import PtxError
from tilewright.sim.report import Finding, Report, plain_name
from tilewright.sim.review import Review


class FindingsError(LaunchError):
    """A launch has errors. Under `tilewright check`, they are in its final report already."""


def launch(ptx: str | bytes, args: Sequence[object] | bytes, **options: Any) -> Report:
    """Takes what `run` takes, and raises as `raise_on_errors` does.

    Unless the report `is_computed`, the caller must count all that the kernel can write as written.
    """
    try:
        report = run(ptx, args, **options)
    except PtxError as error:
        unchecked(options.get("entry") or "a kernel", f"its PTX cannot be read: {error}")
        raise
    raise_on_errors(report.launches[0].kernel, report)
    return report


def raise_on_errors(name: str, report: Report) -> None:
    """Waived errors do not raise, and none does if the command was told to keep going."""
    if not report.ok and not keeps_going():
        raise FindingsError(f"{name} failed in the simulator:\n{report}")


def keeps_going() -> bool:
    policy = spool.policy()
    return policy is not None and policy.keeps_going


def unchecked(kernel: str, reason: str, help: str = "") -> None:
    """Reports a launch that the simulator never saw, in case the program ignores its failure."""
    message = f"{plain_name(kernel)} was not checked: {reason}"
    recorder.publish(Report.of([Review(kernel)(Finding.of("unsupported", message, help=help))]))
