"""Every case, and the digests of what an H200 gave for each.

To record them again on a GPU, run `python -m sim.hardware.catalogue` in the test folder.
"""

import functools
import json
from pathlib import Path

from . import copies, encodings, matrices, scalar, tensor_maps, wmma
from .case import digest

RECORD = Path(__file__).with_name("h200.json")
EXACT = {
    **{name: functools.partial(scalar.case, name) for name in scalar.FAMILIES},
    **matrices.CASES,
    **copies.CASES,
    **tensor_maps.CASES,
    **wmma.CASES,
}
approximate = EXACT.pop("approximate")


def digests(name, outputs):
    return {f"{name} {part}".strip(): digest(values) for part, values in outputs.items()}


def record():
    results = {}
    for name, make in EXACT.items():
        case = make()
        case.run_on_gpu()
        results |= digests(name, case.outputs())
    for kind in encodings.KINDS:
        results |= digests(f"encode {kind}", encodings.sweep(kind, encodings.measured))
    RECORD.write_text(json.dumps(results, indent=0) + "\n")


if __name__ == "__main__":
    record()
