"""Keeps pytest honest under `tilewright check`, which loads this plugin.

After a sampled launch, a test compares values that were never computed. Whether it then passes or
fails means nothing, so it is reported as skipped. An error that the checker found still fails it.
"""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from tilewright.sim import spool
from tilewright.sim.review import history

# Why the values of a fixture are not computed, by its name. The empty name is for whole modules.
_uncomputed: dict[str, str] = {}


def pytest_collection_finish() -> None:
    _uncomputed[""] = history.uncomputed


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(fixturedef: Any) -> Generator[None, Any, None]:
    before = history.uncomputed
    yield
    if fixturedef.scope != "function":
        _uncomputed[fixturedef.argname] = "" if before else history.uncomputed


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    reasons = map(_uncomputed.get, ["", *getattr(item, "fixturenames", ())])
    history.uncomputed = next(filter(None, reasons), "")


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item, call: Any) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if not spool.policy() or not (
        report.when == "call" or (report.when == "setup" and report.failed)
    ):
        return
    has_errors = spool.take_note(item.nodeid, "errors")
    uncomputed = spool.take_note(item.nodeid, "uncomputed") or history.uncomputed
    if uncomputed and not report.skipped and not has_errors:
        reason = f"tilewright found no error, but computed no result: {uncomputed}"
        reason += f" (the test then raised {call.excinfo.typename})" if call.excinfo else ""
        path, line = item.reportinfo()[:2]
        report.outcome, report.longrepr = "skipped", (str(path), (line or 0) + 1, reason)
        vars(report).pop("wasxfail", None)
