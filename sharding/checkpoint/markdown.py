"""The inspector's report as Markdown, which also reads well in a terminal."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .inspection import Amount, Report

_MOST_SCALES = 10
_NOT_YET_SPLIT = "How a transformer splits shows in its first call. None has been split yet."


def render(report: Report) -> str:
    family = report.family or "unknown"
    if report.family and not report.is_diffusion_model:
        family += ", not a diffusion model"
    parts = [
        f"## {_literal(report.file)}",
        f"Family: **{family}**. {_size(report.bytes)} of {report.container}.",
        _amounts("Dtype", report.dtypes),
    ]
    if report.formats:
        parts.append(_amounts("Quantized format", report.formats))
    if problems := {**dict.fromkeys(report.missing_scales, "it is missing"), **report.odd_scales}:
        lines = [f"- {_literal(key)}: {problem}." for key, problem in problems.items()]
        if len(lines) > _MOST_SCALES:
            lines[_MOST_SCALES:] = [f"- And {len(lines) - _MOST_SCALES} more."]
        parts += ["### Scales", "\n".join(lines)]
    elif report.formats:
        parts.append("No scale is missing or odd.")
    if report.hazards:
        parts += [
            "### What a plain collective or cast would break",
            "\n".join(f"- `{dtype}`: {hazard}." for dtype, hazard in report.hazards.items()),
            f"Widening these to bfloat16 would add {_size(report.widening_bytes)}. "
            "Shardweave keeps and moves them as bytes.",
        ]
    if report.is_diffusion_model or report.split:
        parts += ["### Token split", report.split or _NOT_YET_SPLIT]
    rows = [(str(m.workers), _size(m.weight_bytes), _size(m.sampling_bytes)) for m in report.memory]
    parts += [
        "### Weight memory for each worker",
        _table(("Workers", "At rest", "With gather buffers"), rows),
        "Activations come on top. ComfyUI may cast standard floats: on a CPU, to float32.",
    ]
    if report.devices:
        devices = ", ".join(f"{device.name} ({_size(device.bytes)})" for device in report.devices)
        parts.append(f"This machine has: {devices}.")
    parts.append(f"**Verdict:** {report.verdict}")
    return "\n\n".join(parts) + "\n"


def _amounts(title: str, amounts: dict[str, Amount]) -> str:
    total = sum(amount.bytes for amount in amounts.values()) or 1
    rows = [
        (_literal(name), f"{amount.tensors:,}", _size(amount.bytes), f"{amount.bytes / total:.1%}")
        for name, amount in amounts.items()
    ]
    return _table((title, "Tensors", "Size", "Share"), rows)


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    lines = [titles, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _size(size: int) -> str:
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= factor:
            return f"{size / factor:,.2f} {unit}"
    return f"{size} B"


def _literal(name: str) -> str:
    """A name from a file, which must act neither as markup nor on a terminal."""
    printable = "".join(char if char.isprintable() else "?" for char in name[:200])
    return f"`{re.sub(r'[`|<>]', '?', printable)}`"
