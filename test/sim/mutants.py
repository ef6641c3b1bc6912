"""Breaks the synchronisation of a kernel's PTX, one instruction at a time."""

import re
from dataclasses import dataclass

_SYNCHRONISING = (
    r"(?:bar|barrier|fence|membar|mbarrier|setmaxnreg)\.[\w.:]+"
    r"|(?:wgmma|cp\.async(?:\.bulk)?)\.(?:fence|commit_group|wait_group|wait_all|mbarrier)[\w.:]*"
    r"|tcgen05\.(?:fence|wait|commit|dealloc)[\w.:]*"
)
_INSTRUCTION = re.compile(rf"(?<![\w.])(@!?[%\w]+\s+)?({_SYNCHRONISING})\s*([^;]*);")


@dataclass(frozen=True)
class Mutant:
    """`change` says what was done to an instruction, and `before` and `after` surround it."""

    opcode: str
    change: str
    before: str
    replacement: str
    after: str

    @property
    def ptx(self):
        return f"{self.before}{{ {self.replacement} }}{self.after}"

    def __str__(self):
        line = self.before.count("\n") + 1
        return f"line {line}: {self.opcode}, {self.change}"


def _changes(opcode, operands):
    """Pairs of a change's name and the text that replaces the instruction."""

    def with_operand(index, operation, amount):
        changed = [*operands[:index], "mutated", *operands[index + 1 :]]
        prefix = f".reg .b32 mutated; {operation} mutated, {operands[index]}, {amount};"
        return f"{prefix} GUARD {opcode} {', '.join(changed)};"

    if "_wait" in opcode and opcode.startswith("mbarrier"):
        yield "removed", f"GUARD setp.eq.u32 {operands[0]}, 0, 0;"
        yield "other parity", with_operand(2, "xor.b32", 1)
        return
    yield "removed", ""
    if "wait_group" in opcode:
        yield "one more pending", f"GUARD {opcode} {int(operands[0]) + 1};"
    elif "expect_tx" in opcode:
        yield "more bytes", with_operand(len(operands) - 1, "add.s32", 16)
        yield "half the bytes", with_operand(len(operands) - 1, "shr.u32", 1)
    elif opcode.startswith("mbarrier.init"):
        yield "one more arrival", with_operand(1, "add.s32", 1)
        yield "one fewer arrival", with_operand(1, "add.s32", -1)
    elif re.match(r"bar(rier)?(\.cta)?\.(sync|arrive)", opcode) and len(operands) == 2:
        yield "one more warp", with_operand(1, "add.s32", 32)
        yield "one fewer warp", with_operand(1, "add.s32", -32)
    elif opcode.startswith("setmaxnreg.inc"):
        yield "all registers", f"GUARD {opcode} 256;"


def mutants(ptx):
    for match in _INSTRUCTION.finditer(ptx):
        guard, opcode, operands = match[1] or "", match[2], match[3].split(",")
        head, tail = ptx[: match.start()], ptx[match.end() :]
        for change, text in _changes(opcode, [operand.strip() for operand in operands]):
            yield Mutant(opcode, change, head, text.replace("GUARD", guard), tail)
