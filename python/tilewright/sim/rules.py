"""Every rule that a finding can break. Users' files name the rules, so a name never changes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "race", "deadlock", "out-of-bounds", "uninitialized", "missing-fence", "protocol", "incomplete"
]
Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Rule:
    name: str
    kind: Kind
    severity: Severity
    summary: str


_ERRORS: dict[Kind, dict[str, str]] = {
    "race": {
        "data-race": "Two accesses to a byte are unordered, and one of them writes.",
        "store-collision": "Threads store different values to one address in one instruction.",
        "volatile-race": "Two warps share data through volatile shared memory in no order.",
        "dependent-launch": "An access before griddepcontrol.wait meets one of an earlier kernel.",
        "register-in-flight": "A register is used while a wgmma still reads or writes it.",
        "noncoherent-load": "ld.global.nc reads what the kernel wrote.",
        "mbarrier-init": "A use of an mbarrier is not ordered after its initialization.",
        "mbarrier-inval": "An mbarrier is invalidated while warps may still wait on it.",
    },
    "missing-fence": {
        "proxy-fence": "TMA or a tensor core follows a store with no fence.proxy.async.",
        "tensormap-fence": "A copy uses a tensor map that the kernel wrote and did not fence.",
        "wgmma-fence": "No wgmma.fence comes before a wgmma.",
    },
    "deadlock": {"deadlock": "Threads wait, and none can go on."},
    "out-of-bounds": {
        "out-of-bounds": "An access or an index is outside its array, buffer or allocation.",
        "wild-address": "An address is in no allocation.",
        "misaligned": "An address is not a multiple of what its access needs.",
        "read-only": "A write goes to memory that may only be read.",
        "tensor-lanes": "A warp names lanes of tensor memory that it cannot reach.",
        "tma-store-overrun": "A TMA store overruns a row whose size is no multiple of 16 bytes.",
    },
    "uninitialized": {
        "uninitialized-use": "A value that nothing set reaches a result, an address or a branch.",
        "unwritten-update": "An atomic or a bulk reduction updates memory that nothing wrote.",
        "unwritten-output": "An output is not completely written.",
    },
    "protocol": {
        "invalid-call": "A launch, a copy or another call of CUDA is one that the driver refuses.",
        "trap": "The kernel traps, or an assertion fails.",
        "invalid-operand": "An operand or a descriptor has a value that the hardware refuses.",
        "divergence": "Threads that must run an instruction together, and alike, do not.",
        "barrier-count": "The arrivals at a named barrier disagree on its thread count.",
        "barrier-reuse": "An arrival at a barrier could be counted in another use of it.",
        "mbarrier-count": "An mbarrier gets more arrivals or bytes than it can count.",
        "mbarrier-state": "An mbarrier is used where there is none, or after it was overwritten.",
        "peer-lifetime": "A block's shared memory is used before it starts or after it exits.",
        "exit-in-flight": "A block exits while asynchronous work may still use its shared memory.",
        "register-budget": "setmaxnreg asks for registers that the block cannot have.",
        "tensor-allocation": "Tensor memory is allocated or freed against the rules.",
        "tensor-leak": "A block exits with tensor memory allocated.",
        "several-issuers": "Several threads issue one tcgen05.mma or tcgen05.cp.",
    },
    "incomplete": {
        "unsupported-call": "A CUDA function is not simulated, or a kernel has no PTX.",
        "unsupported": "The run stopped at something that the simulator does not know.",
        "step-limit": "The run stopped at the step limit.",
        "too-many-errors": "The run stopped after many errors.",
        "stopped-early": "The run stopped at a waived error, so its rest was not checked.",
        "interrupted": "The process ended, or was interrupted, during a launch.",
    },
}

# The major libraries ship these and the hardware tolerates them, or the input hid their effect.
_WARNINGS: dict[Kind, dict[str, str]] = {
    "race": {
        "same-value-stores": "Two unordered stores write the same value.",
        "warp-convergence": "Lanes that have only converged count on being ordered.",
        "dropped-load": "A load races with a store, in threads that never use what they read.",
        "rounded-stores": "Threads store copies of one sum that differ only in rounding.",
        "volatile-lanes": "The lanes of a warp share volatile data as if they ran in step.",
        "relaxed-barrier": "Only a relaxed cluster barrier orders a block's own on-chip memory.",
        "partial-wgmma-release": "A buffer is released when only some warps awaited its wgmma.",
        "tcgen05-issue-order": "tcgen05 operations rely on an issue order that is not promised.",
    },
    "missing-fence": {
        "proxy-fence-after-read": "TMA or a tensor core follows a read or cp.async with no fence.",
        "missing-acquire": "A load that skips L1 follows a relaxed read with no fence between.",
        "cluster-scope": "Data goes to another block by an arrive or a wait at CTA scope.",
        "tcgen05-fence": "A barrier between tcgen05 operations has no tcgen05 fences around it.",
        "tcgen05-wait": "The result of a tcgen05.ld is used before tcgen05.wait::ld.",
        "late-wgmma-fence": "A register is used after wgmma.fence, so ptxas adds another.",
    },
    "out-of-bounds": {
        "tensor-column": "An operand in tensor memory is at an even column, no multiple of 4.",
        "tensor-first-lanes": "Every warp names the first quarter of the tensor-memory lanes.",
    },
    "uninitialized": {
        "unwritten-read": "A read of global memory that nothing wrote, whose value may be dropped.",
    },
    "protocol": {
        "mbarrier-phase": "An arrival or a wait could fall in another phase of an mbarrier.",
        "exit-before-store": "A block exits without awaiting its last bulk store.",
        "exit-before-commit": "A block exits before a tcgen05.commit of finished work arrives.",
        "uneven-setmaxnreg": "The warps of a warpgroup ask setmaxnreg for different counts.",
        "ignored-setmaxnreg": "ptxas ignores setmaxnreg, since the kernel's registers are unknown.",
    },
    "incomplete": {
        "unconfirmed": "An error may come from values that a sampled launch did not compute.",
    },
}

_TABLES: dict[Severity, dict[Kind, dict[str, str]]] = {"error": _ERRORS, "warning": _WARNINGS}
RULES = {
    name: Rule(name, kind, severity, summary)
    for severity, table in _TABLES.items()
    for kind, summaries in table.items()
    for name, summary in summaries.items()
}
