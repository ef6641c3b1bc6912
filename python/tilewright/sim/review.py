"""Takes each finding of a launch on its way to the report: names it, doubts it or waives it."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.sim import spool
from tilewright.sim.fingerprints import fingerprint
from tilewright.sim.flow import dependence
from tilewright.sim.program import Program
from tilewright.sim.report import Finding, Launch, Report
from tilewright.sim.waivers import STOPPED

# What values that are merely wrong can lead to, through a branch.
_BY_BRANCHES = ("out-of-bounds", "wild-address", "uninitialized-use", "trap", "step-limit")


@dataclass
class History:
    """What a checked process has launched. Under pytest, each test starts with its fixtures'."""

    # The first launch whose results were not computed, in words.
    uncomputed: str = ""


history = History()


def current_test() -> str:
    return os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0] if spool.policy() else ""


class Review:
    def __init__(
        self,
        kernel: str,
        program: Program | None = None,
        spellings: Mapping[str, str] | None = None,
    ) -> None:
        self._spellings = spellings or {}
        self.launch_id, self.test = uuid.uuid4().hex, current_test()
        self._kernel, self._program, self._policy = kernel, program, spool.policy()

    def __call__(self, finding: Finding) -> Finding:
        if self._policy and history.uncomputed and self._may_come_from_values(finding):
            help = f"this may come from values that were never computed: {history.uncomputed}"
            message = f"{finding.message} ({finding.rule})"
            finding = Finding.of("unconfirmed", message, finding.sites, help)
        spelled = [f"{ptx} is {own}" for ptx, own in self._spellings.items() if ptx in finding.help]
        if spelled:
            help = f"{finding.help}; in your source, {' and '.join(spelled)}"
            finding = dataclasses.replace(finding, help=help)
        tests = (self.test,) if self.test else ()
        finding = dataclasses.replace(finding, kernel=self._kernel, tests=tests)
        finding = dataclasses.replace(finding, fingerprint=fingerprint(self._program, finding))
        if self._policy:
            finding = dataclasses.replace(finding, waiver=self._policy.waivers.waiver(finding))
            spool.send(finding, self.launch_id)
        return finding

    def report(self, findings: list[Finding], launch: Launch) -> Report:
        waived = [each for each in findings if each.waiver and each.severity == "error"]
        is_told = any(
            f.rule == "unconfirmed" or (f.severity == "error" and not f.waiver) for f in findings
        )
        if launch.has_stopped and waived and not is_told:
            last = waived[-1]
            message = f"{launch.kernel} stopped at a waived error ({last.rule})"
            help = f"the rest of the launch was not checked; to accept that, suppress {STOPPED}"
            findings = [*findings, self(Finding.of(STOPPED, message, last.sites[-1:], help))]
        return Report.of(findings, (launch,))

    def _may_come_from_values(self, finding: Finding) -> bool:
        program = self._program
        if finding.rule == "unwritten-output":
            return True
        if program is None or finding.severity != "error" or finding.kind == "missing-fence":
            return False
        addressed, controlled = dependence.steered_by_memory(program)
        lines = {(site.ptx_line, site.instruction) for site in finding.sites}
        ops = [op for op in program.ops if (op.ptx_line, op.opcode) in lines]
        by_branch = finding.rule in _BY_BRANCHES or (
            finding.rule == "deadlock" and any(op.opcode.startswith(("ld", "atom")) for op in ops)
        )
        return any(op.index in addressed or (by_branch and op.index in controlled) for op in ops)
