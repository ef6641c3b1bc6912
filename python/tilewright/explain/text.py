"""An explanation as text."""

from __future__ import annotations

from tilewright.explain import facts
from tilewright.program import Program
from tilewright.runtime.variant import Variant


def render(program: Program, variant: Variant) -> str:
    lines = []
    if costliest := facts.costliest(variant.remarks):
        lines.append("declined, by estimated share of speed lost:")
        for line, remark in costliest:
            lines.append(f"  {remark.cost:>4.0%}  {remark.text}")
            lines += [f"{'':8}at {line}"] * bool(line) + [f"{'':8}help: {remark.help}"]
        lines.append("")
    for symbol, rows in facts.summaries(program, variant):
        lines.append(f"{symbol}, for {variant.machine.target}")
        lines += [f"  {name:<16}{value}" for name, value in rows]
        buffers = sorted(variant.kernels[symbol].buffers, key=lambda buffer: buffer.offset_bytes)
        for index, buffer in enumerate(buffers):
            end = buffer.offset_bytes + buffer.layout.size_bytes
            place = f"{buffer.offset_bytes:>7,} to {end:>7,}"
            lines.append(f"  {'' if index else 'buffers':<16}{place}  {buffer.name}")
        lines.append("")
    for line, remarks in facts.by_line(variant.remarks):
        lines.append(f"{line}: {line.text.strip()}".rstrip() if line else "the whole program:")
        for remark in remarks:
            lines.append(
                f"  {remark.topic + ':':<12}{'declined: ' * (not remark.taken)}{remark.text}"
            )
            if remark.help and not remark.taken:
                lines.append(f"  {'':<12}help: {remark.help}")
            if remark.layout:
                lines.append(f"  {'':<12}{remark.layout.layout}")
    return "\n".join(lines).rstrip()
