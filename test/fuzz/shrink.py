"""Cuts a failing kernel down, statement by statement, while it fails in the same way."""

import ast
import re

from .reference import IllFormed, interpret

_PROTOCOL = re.compile(r"T\.(mbarrier_|wait_|ptx_wait|tma_copy|wgmma_|reducer_init|atomic_load)")
"""The reference ignores these, so it cannot tell that a kernel is ill-formed without them."""
_SYNCS_BY_HAND = re.compile("storage_sync|mbarrier_wait|atomic_load")
_DEFINITION = re.compile(r"\s*(?:T\.annotate_\w+\(\{)?([a-z]+\d+)(?::| = T\.(?:alloc|dyn|resh))")


def _without_unused(lines):
    while True:
        defined = [_DEFINITION.match(line) for line in lines]
        users = [
            line.partition("=" if "=" in line[:24] else ":")[2] if found else line
            for line, found in zip(lines, defined, strict=True)
            if not re.match(r"[A-Z]|\s*T\.annotate", line)
        ]
        used = set(re.findall(r'(?<!")\b[a-z]+\d+', "\n".join(users)))
        kept = [x for x, found in zip(lines, defined, strict=True) if not found or found[1] in used]
        if kept == lines:
            return lines
        lines = kept


def _candidates(source):
    """Sources with one statement removed, or with one header removed, latest first."""
    lines, kernel = source.split("\n"), ast.parse(source).body[-1].body[0]
    nodes = [node for node in ast.walk(kernel) if isinstance(node, ast.stmt)][1:]
    for node in sorted(nodes, key=lambda node: (-node.end_lineno, node.lineno)):
        head, own = lines[: node.lineno - 1], lines[node.lineno - 1 : node.end_lineno]
        rest = lines[node.end_lineno :]
        is_waited = len(own) < 8 and _PROTOCOL.search("".join(own))
        is_waited = is_waited or ("sync_threads" in own[0] and _SYNCS_BY_HAND.search(source))
        if not is_waited and not re.match(r"\s*w\d+ \+=", own[0]):
            yield head + rest
        if isinstance(node, ast.If | ast.For | ast.While) and not _PROTOCOL.search("".join(own)):
            yield head + [line[4:] for line in own[1:] if not node.orelse] + rest


def shrink(source, still_fails):
    position = 0
    while position < len(candidates := list(_candidates(source))):
        smaller = "\n".join(_without_unused(candidates[position]))
        try:
            interpret(smaller)
        except (IllFormed, SyntaxError, NameError, ValueError, IndexError, TypeError):
            position += 1
            continue
        if still_fails(smaller):
            source = smaller
        else:
            position += 1
    return source
