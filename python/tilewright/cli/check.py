"""`tilewright check`: runs a PTX file, or each launch of a script or command, in the simulator."""

from __future__ import annotations

import argparse
import contextlib
import math
import runpy
import shutil
import subprocess
import sys
import traceback
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.cli.run import environment
from tilewright.cli.scripts import as_main_program, awaiting_threads
from tilewright.errors import Error, LaunchError

if TYPE_CHECKING:
    import numpy as np

    from tilewright.sim import Report

_CLEAN, _ERRORS, _BAD_USAGE = 0, 1, 2
_PTX_OPTIONS = ("grid", "block", "shared", "cluster", "entry", "sm_count", "save")
_MAX_ARRAY_BYTES = 1 << 36
_ARGUMENT_FORMS = """\
arguments of a PTX kernel:
  x.npy                    a pointer to the array in that file, which is not changed
  zeros:128x64:float32     a pointer to a zeroed array
  map:64x32:128:ARRAY      a tensor map with that box and swizzle, over either of the above
  7, 0x10, 1.5             a number, converted to the parameter's type
  bfloat16:1.5             a number of a given type

exit status: 0 if there is no error, 1 if there is, 2 on bad usage"""


class _UsageError(Exception):
    """The command was given something that it cannot check."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _ARGUMENT_FORMS, argparse.RawDescriptionHelpFormatter
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="a .py script, a file of PTX, or a command such as pytest, with its arguments",
    )
    add("--args", nargs="+", action="extend", default=[], metavar="ARG",
        help="the kernel's arguments, or the script's; write --args=-x for a dash")  # fmt: skip
    add("--only", type=_sizes, action="append", metavar="X,Y,Z",
        help="run this block and the rest of its cluster; may be repeated")  # fmt: skip
    add("--step-limit", type=int, metavar="N", help="the instructions that a block may run")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group("for a PTX file").add_argument
    add("--grid", type=_sizes, metavar="X,Y,Z", help="the blocks of the grid (required)")
    add("--block", type=_sizes, metavar="X,Y,Z", help="the threads of a block (required)")
    add("--shared", type=int, metavar="BYTES", help="the dynamic shared memory of a block")
    add("--cluster", type=_sizes, metavar="X,Y,Z", help="the blocks of a cluster")
    add("--entry", metavar="NAME", help="the kernel, if there are several")
    add("--sm-count", type=int, metavar="N", help="the SMs of the simulated GPU")
    add("--save", type=Path, metavar="FILE.npz", help="save the arrays after the run")


def split_command(argv: Sequence[str]) -> tuple[Sequence[str], Sequence[str] | None]:
    """Our arguments, and the command if one is to be checked. All after its name is its own."""
    for number, word in enumerate(argv):
        is_value = number and argv[number - 1] in ("--only", "--step-limit")
        if not (word.startswith("-") or is_value):
            if shutil.which(word) and Path(word).suffix not in (".py", ".ptx"):
                return argv[: number + 1], argv[number:]
            break
    return argv, None


def run(args: argparse.Namespace) -> int:
    options = _given(blocks=args.only, step_limit=args.step_limit)
    check = _check_script if args.file.suffix == ".py" else _check_ptx
    check = check if args.checked is None else _check_command
    try:
        # What kernels and scripts print must not spoil the JSON.
        with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
            report, has_failed = check(args, options)
    except (_UsageError, LaunchError, OSError) as error:
        print(f"tilewright check: {error}", file=sys.stderr)
        return _BAD_USAGE
    if report.launches or report.findings or args.json:
        print(report.to_json() if args.json else report)
    return _CLEAN if report.ok and not has_failed else _ERRORS


def _given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(part) for part in text.replace("x", ",").split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not integers joined by commas") from None


def _check_ptx(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Report, bool]:
    import numpy as np

    from tilewright import sim

    ptx = args.file.read_bytes()
    if args.grid is None or args.block is None:
        raise _UsageError("a PTX file needs --grid and --block")
    loaded: dict[Path, np.ndarray] = {}
    values = [_argument(text, loaded) for text in args.args]
    options |= _given(
        shared_bytes=args.shared, cluster=args.cluster, entry=args.entry, sm_count=args.sm_count
    )
    try:
        report = sim.run(ptx, values, grid=args.grid, block=args.block, **options)
    except sim.PtxError as error:
        raise _UsageError(f"{args.file}:{error.line}:{error.column}: {error.reason}") from None
    if args.save:
        # The file format has no bfloat16 or the like, which NumPy counts as user-defined.
        held = (value.array if isinstance(value, sim.TensorMap) else value for value in values)
        arrays: dict[str, Any] = {
            f"arg{index}": array.astype(np.float32) if array.dtype.isbuiltin == 2 else array
            for index, array in enumerate(held)
            if isinstance(array, np.ndarray)
        }
        np.savez(args.save, **arrays)
    return report, False


def _argument(text: str, loaded: dict[Path, np.ndarray]) -> object:
    from tilewright import sim

    try:
        match text.split(":", 3):
            case ["map", box, swizzle, array]:
                return sim.TensorMap(_array(array, loaded), _sizes(box), int(swizzle))
            case [first, *_] if first == "zeros" or text.endswith(".npy"):
                return _array(text, loaded)
            case [name, number]:
                dtype, value = _dtype(name), _number(number)
                if dtype.kind in "iu" and isinstance(value, float):
                    raise ValueError(f"{number} is not an integer")
                return dtype.type(value)
            case _:
                return _number(text)
    except (ValueError, TypeError, OverflowError, MemoryError, ArgumentTypeError, Error) as error:
        raise _UsageError(f"cannot read the argument {text!r}: {error}") from None


def _array(text: str, loaded: dict[Path, np.ndarray]) -> np.ndarray:
    """A file that is named twice gives the same array twice."""
    import numpy as np

    if text.endswith(".npy"):
        path = Path(text).resolve()
        if path not in loaded:
            stored = np.lib.format.open_memmap(path, "r")
            loaded[path] = _allocate(stored.shape, stored.dtype.newbyteorder("="))
            loaded[path][...] = stored
        return loaded[path]
    match text.split(":"):
        case ["zeros", shape, name]:
            return _allocate(_sizes(shape), _dtype(name))
    raise ValueError("expected a .npy file or zeros:SHAPE:TYPE")


def _dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if not name.isidentifier() or np.dtype(name).kind in "OSUMm":
        raise ValueError(f"{name!r} is not a type of number, such as float32 or bfloat16")
    return np.dtype(name)


def _number(text: str) -> int | float:
    with contextlib.suppress(ValueError):
        return int(text, 0 if "x" in text.lower() else 10)
    with contextlib.suppress(ValueError):
        return float(text)
    raise ValueError("expected a .npy file, zeros:SHAPE:TYPE, map:BOX:SWIZZLE:ARRAY or a number")


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    """A zeroed array, aligned as the driver aligns its allocations."""
    import numpy as np

    size = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or size > _MAX_ARRAY_BYTES:
        raise ValueError(f"an array must have from 0 to {_MAX_ARRAY_BYTES:,} bytes")
    storage = np.zeros(size + 256, np.uint8)
    return storage[-storage.ctypes.data % 256 :][:size].view(dtype).reshape(shape)


def _check_script(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Report, bool]:
    from tilewright import sim
    from tilewright.sim.recorder import recording_children

    _refuse_ptx_options(args)
    if not args.file.is_file():
        raise _UsageError(f"there is no file {args.file}")
    has_failed = False
    program = as_main_program(args.file, args.args, TILEWRIGHT_BACKEND="sim")
    with (
        program,
        sim.recording(**options) as reports,
        recording_children(**options) as elsewhere,
        awaiting_threads() as failures,
    ):
        try:
            runpy.run_path(str(args.file), run_name="__main__")
        except SystemExit as stop:
            if has_failed := stop.code not in (None, 0):
                print(f"{args.file} exited with {stop.code!r}", file=sys.stderr)
        except Error as error:
            has_failed = True
            # A kernel call raises what the report is about to show.
            is_reported = any(each.launches and not each.ok for each in reports)
            if not (isinstance(error, LaunchError) and is_reported):
                print(error, file=sys.stderr)
        except Exception:
            has_failed = True
            traceback.print_exc()
    has_failed |= bool(failures)
    reports += elsewhere
    if not reports and not has_failed:
        raise _UsageError(f"{args.file} launched no kernel, so nothing was checked")
    return sim.Report.merge(reports), has_failed


def _refuse_ptx_options(args: argparse.Namespace) -> None:
    if given := [name for name in _PTX_OPTIONS if getattr(args, name) is not None]:
        raise _UsageError(f"--{given[0].replace('_', '-')} is for a PTX file, not a script")


def _check_command(args: argparse.Namespace, options: dict[str, Any]) -> tuple[Report, bool]:
    from tilewright import sim
    from tilewright.sim.recorder import recording_children

    _refuse_ptx_options(args)
    with recording_children(**options) as reports:
        variables = environment("check") | {"TILEWRIGHT_BACKEND": "sim"}
        output = sys.__stderr__ if args.json else None
        status = subprocess.call(args.checked, env=variables, stdout=output)
    if status:
        print(f"{args.file} exited with {status}", file=sys.stderr)
    elif not reports:
        raise _UsageError(f"{args.file} launched no kernel, so nothing was checked")
    return sim.Report.merge(reports), bool(status)
