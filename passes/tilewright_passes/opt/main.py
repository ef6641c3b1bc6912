"""The `tile-opt` command."""

from __future__ import annotations

import argparse
import inspect
import os
import re
import signal
import sys
import textwrap
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mlir import ir

from tilewright_ir import new_context, tile
from tilewright_ir.attributes import TARGET
from tilewright_ir.diagnostics import KernelError, collect_remarks
from tilewright_ir.targets import TARGETS
from tilewright_passes.base import InvalidIR, Step, name_of, run_steps
from tilewright_passes.opt import messages
from tilewright_passes.opt.messages import Message
from tilewright_passes.opt.steps import UsageError, parse_flag
from tilewright_passes.pipelines import PASSES, STAGES
from tilewright_passes.ptx import emit_ptx

_SEPARATOR = "// -----"
_MAX_NESTING = 200
_BRACKETS = re.compile(r'//.*|"(?:[^"\\\n]|\\.)*"?|->|[<>]=|(?P<open>[({\[<])|(?P<close>[)}\]>])')
_SWITCHES = {
    "--emit-ptx": "print PTX instead of IR; if no pass is named, run every stage first",
    "--remarks": "print what the passes chose and declined",
    "--split-input-file": f"take the pieces between lines of '{_SEPARATOR}' one at a time",
    "--verify-diagnostics": "match diagnostics against expected-error, -note and -remark comments",
    "--allow-unregistered-dialect": "accept ops of unknown dialects",
    "--mlir-print-ir-before-all": "print the IR to standard error before each pass",
    "--mlir-print-ir-after-all": "print the IR to standard error after each pass",
    "--mlir-print-debuginfo": "print locations",
    "--mlir-print-local-scope": "print attributes in place instead of as aliases",
    "--mlir-print-op-generic": "print ops in the generic form",
    "--mlir-timing": "print the time of each pass to standard error",
}


def main(argv: Sequence[str] | None = None) -> int:
    """As a command, it works in a child: MLIR and LLVM end the process on some bad input."""
    if argv is not None:
        return _run(argv)
    if not (child := os.fork()):
        return _run(sys.argv[1:])
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status < 0:
        cause = signal.strsignal(-status)
        print(f"tile-opt: error: MLIR or LLVM cannot handle this input ({cause})", file=sys.stderr)
    return 1 if status < 0 else status


def _run(argv: Sequence[str]) -> int:
    parser = _parser()
    options, steps = _parse_command(parser, argv)
    try:
        data = sys.stdin.buffer.read() if options.input == "-" else Path(options.input).read_bytes()
        pieces = _pieces(data.decode("utf-8-sig"), options.split_input_file)
        results = [_process(piece, steps, options) for piece in pieces]
        failed = not all(ok for _, ok in results)
        output = f"{_SEPARATOR}\n".join(text for text, _ in results)
        if options.output == "-":
            sys.stdout.write(output)
        elif not failed:
            Path(options.output).write_text(output, encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.exit(1, f"tile-opt: error: {error}\n")
    return int(failed)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tile-opt",
        usage="%(prog)s [options] [passes] [input]",
        description="Runs Tilewright's passes and upstream MLIR's on textual IR.",
        epilog="\n".join(_pass_help()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("input", nargs="?", default="-", help="a file; standard input by default")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="the output file")
    parser.add_argument("--target", choices=TARGETS, help="set the module's `tile.target`")
    for switch, text in _SWITCHES.items():
        parser.add_argument(switch, action="store_true", help=text)
    return parser


def _pass_help() -> Iterator[str]:
    yield "passes, which run in the order given:"
    yield "  --pass-pipeline='builtin.module(PASS{KEY=VALUE},...)'"
    yield f"  --stage=STAGE\n      The passes of one stage: {', '.join(STAGES)}."
    yield "  --through=STAGE\n      Every stage up to and including that one."
    for name, kind in PASSES.items():
        defaults = " ".join(f"{key}={field.default}" for key, field in kind.options().items())
        yield f"  --{name}" + (f"[='{defaults}']" if defaults else "")
        yield textwrap.indent((inspect.getdoc(kind) or "").partition("\n\n")[0], " " * 6)
    yield "  --canonicalize, --cse, --convert-nvgpu-to-nvvm, ...\n      Any pass of upstream MLIR."


def _parse_command(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[argparse.Namespace, list[Step]]:
    """As in `mlir-opt`, one dash is as good as two."""
    own, flags = [], []
    words = iter(re.sub(r"^-(?=[a-z][\w-])", "--", word) for word in argv)
    for word in words:
        if word in ("--pass-pipeline", "--stage", "--through"):
            flags.append(f"{word}={next(words, '')}")
        elif word.startswith("--") and word.split("=")[0] not in (*_SWITCHES, "--target", "--help"):
            flags.append(word)
        else:
            own.append(word)
    options = parser.parse_args(own)
    try:
        with new_context():
            return options, [step for flag in flags for step in parse_flag(flag)]
    except UsageError as error:
        parser.error(str(error))


def _pieces(text: str, split: bool) -> Iterator[str]:
    """Blank lines stand in for earlier pieces, so that line numbers are those of the file."""
    lines_before = 0
    for piece in re.split(rf"^{_SEPARATOR}[ \t\r]*$", text, flags=re.M) if split else [text]:
        yield "\n" * lines_before + piece
        lines_before += piece.count("\n")


def _process(text: str, steps: Sequence[Step], options: argparse.Namespace) -> tuple[str, bool]:
    """The output for one piece, and whether all went as it should."""
    file = "<stdin>" if options.input == "-" else options.input
    found: list[Message] = []
    output = ""

    def collect(diagnostic: ir.Diagnostic) -> bool:
        found.extend(messages.from_mlir(diagnostic))
        return True

    with new_context() as context, ir.Location.unknown(), collect_remarks() as remarks:
        context.allow_unregistered_dialects = options.allow_unregistered_dialect
        with context.attach_diagnostic_handler(collect):
            try:
                output = _transform(_parse(text, file), steps, options)
            except KernelError as error:
                found += messages.from_error(error)
            except InvalidIR as error:
                found.append(Message("error", error.message, error.span))
            except ir.MLIRError as error:
                found += [m for each in error.error_diagnostics for m in messages.from_mlir(each)]
                if not any(message.severity == "error" for message in found):
                    found.append(Message("error", error.message, None))
    if options.remarks or options.verify_diagnostics:
        found[:0] = [messages.from_remark(r, optional=not options.remarks) for r in remarks]
    lines = text.split("\n")
    if options.verify_diagnostics:
        found = messages.mismatches(found, file, lines)
    for message in found:
        print(message.render(file, lines), file=sys.stderr)
    return output, not any(message.severity == "error" for message in found)


def _parse(text: str, file: str) -> ir.Module:
    """Only IR that MLIR reads from the file itself has that file's name in its locations."""
    _check_nesting(text, file)
    is_whole = Path(file).is_file() and Path(file).read_bytes() == text.encode()
    return ir.Module.parseFile(file) if is_whole else ir.Module.parse(text)


def _check_nesting(text: str, file: str) -> None:
    """MLIR's parser recurses, and would overflow the stack."""
    depth = 0
    for token in _BRACKETS.finditer(text):
        if token["open"] and (depth := depth + 1) > _MAX_NESTING:
            line = text.count("\n", 0, token.start()) + 1
            place = ir.Location.file(file, line, token.start() - text.rfind("\n", 0, token.start()))
            raise KernelError(place, f"brackets are nested more than {_MAX_NESTING} deep")
        depth = max(depth - bool(token["close"]), 0)


def _transform(module: ir.Module, steps: Sequence[Step], options: argparse.Namespace) -> str:
    def printed() -> str:
        text = module.operation.get_asm(
            enable_debug_info=options.mlir_print_debuginfo,
            print_generic_op_form=options.mlir_print_op_generic,
            use_local_scope=options.mlir_print_local_scope,
        )
        return f"{text.rstrip()}\n"

    def has_kernels() -> bool:
        return any(isinstance(op, tile.KernelOp) for op in module.body.operations)

    @contextmanager
    def around(step: Step) -> Iterator[None]:
        name = name_of(step)
        if options.mlir_print_ir_before_all:
            print(f"// -----// IR Dump Before {name} //----- //\n{printed()}", file=sys.stderr)
        start = time.perf_counter()
        try:
            yield
        except (KernelError, InvalidIR, ir.MLIRError):
            raise
        except Exception as error:
            raise _unprepared(module, name, error) from error
        if options.mlir_timing:
            print(f"{1e3 * (time.perf_counter() - start):9.1f} ms  {name}", file=sys.stderr)
        if options.mlir_print_ir_after_all:
            print(f"// -----// IR Dump After {name} //----- //\n{printed()}", file=sys.stderr)

    if options.target:
        module.operation.attributes[TARGET] = ir.StringAttr.get(options.target)
    if options.emit_ptx and not steps and has_kernels():
        steps = [step for stage in STAGES.values() for step in stage]
    run_steps(module, steps, verify=True, around=around)
    if not options.emit_ptx:
        return printed()
    if has_kernels() or not any(op.name == "gpu.module" for op in _top_level(module)):
        raise KernelError(
            module.operation.location,
            "--emit-ptx needs kernels that are lowered to threads",
            help="name no pass to run every stage, or end with --stage=threads",
        )
    return emit_ptx(module)


def _unprepared(module: ir.Module, name: str, error: Exception) -> KernelError:
    """A pass counts on those before it, and here it may run without them."""
    raised = traceback.extract_tb(error.__traceback__)[-1]
    return KernelError(
        module.operation.location,
        f"{name} cannot handle this IR",
        [f"it stopped at {Path(raised.filename).name}:{raised.lineno} with {error!r}"],
        help="if the passes before it in the pipeline have run, this is a bug in Tilewright",
    )


def _top_level(module: ir.Module) -> Iterator[ir.Operation]:
    return (op.operation for op in module.body.operations)
