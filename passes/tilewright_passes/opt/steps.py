"""Turns pass flags and pipeline strings into a list of steps.

MLIR's own parser cannot name Python passes, so this one splits a pipeline at its top level and
hands upstream whatever is not ours.
"""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator

from mlir.passmanager import PassManager

from tilewright_ir.attributes import _KERNEL
from tilewright_passes.base import Pass, Step
from tilewright_passes.pipelines import PASSES, STAGES

_ELEMENT = re.compile(r"([\w.-]+)\s*(?:\{(.*)\}|\((.*)\))?", re.DOTALL)
_ANCHOR = re.compile(r"restricted to '([\w.]+)'")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class UsageError(Exception):
    """The command line is wrong."""


def parse_flag(flag: str) -> list[Step]:
    """The steps of one `--name` or `--name=value`."""
    name, _, value = flag.removeprefix("--").partition("=")
    if name == "pass-pipeline":
        found = _ELEMENT.fullmatch(value.strip())
        if not found or found[1] not in ("builtin.module", "any") or found[3] is None:
            raise UsageError(f"a pipeline has the form 'builtin.module(pass,...)', not {value!r}")
        return list(_parse_list(found[3], nested=False))
    if name in ("stage", "through"):
        if value not in STAGES:
            raise UsageError(f"--{name} takes one of {', '.join(STAGES)}, not {value!r}")
        last = list(STAGES).index(value)
        stages = list(STAGES.values())[last if name == "stage" else 0 : last + 1]
        return [step for stage in stages for step in stage]
    return [_ours(name, value) if name in PASSES else _upstream(name, value)]


def _parse_list(text: str, nested: bool) -> Iterator[Step]:
    for element in _split(text):
        found = _ELEMENT.fullmatch(element)
        if not found:
            raise UsageError(f"cannot read {element!r} in the pipeline")
        name, options, inner = found.groups()
        if name == _KERNEL and inner is not None and not nested:
            yield from _parse_list(inner, nested=True)
        elif name in PASSES:
            yield _ours(name, options or "")
        elif inner is not None or nested:
            yield _checked(f"tile.kernel({element})" if nested else element, name)
        else:
            yield _upstream(name, options or "")


def _split(text: str) -> Iterator[str]:
    depth = start = 0
    for position, character in enumerate(text):
        depth += (character in "({") - (character in ")}")
        if character == "," and depth == 0:
            yield text[start:position].strip()
            start = position + 1
    if depth:
        raise UsageError(f"the brackets in {text!r} do not match")
    if text.strip():
        yield text[start:].strip()


def _ours(name: str, options: str) -> Pass:
    fields = PASSES[name].options()
    values: dict[str, object] = {}
    try:
        for option in shlex.split(options):
            key, equals, text = option.partition("=")
            if key not in fields:
                raise UsageError(f"{name} has no option {key!r}; it has {list(fields) or 'none'}")
            kind: type = type(fields[key].default)
            values[fields[key].name] = (
                _BOOLEANS[text if equals else "true"] if kind is bool else kind(text)
            )
    except (KeyError, ValueError) as error:
        raise UsageError(f"cannot read the options {options!r} of {name}: {error}") from None
    return PASSES[name](**values)


def _upstream(name: str, options: str) -> str:
    """A pass that is restricted to some op gets nested under that op, as in `mlir-opt`."""
    element = f"{name}{{{options}}}" if options else name
    try:
        return _checked(element, name)
    except UsageError as error:
        if anchor := _ANCHOR.search(str(error)):
            return _checked(f"{anchor[1]}({element})", name)
        raise


def _checked(element: str, name: str) -> str:
    try:
        PassManager.parse(f"builtin.module({element})")
    except ValueError as error:
        if f"'{name}' does not refer to a registered pass" not in str(error):
            raise UsageError(str(error).strip()) from None
        close = difflib.get_close_matches(name, PASSES, n=1)
        hint = f"did you mean {close[0]}?" if close else "--help lists ours"
        raise UsageError(f"there is no pass or option named {name!r}; {hint}") from None
    return element
