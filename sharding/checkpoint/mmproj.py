"""Finds a GGUF model's vision tower, which llama.cpp's converter puts in a second file."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .containers import read_header
from .header import refuse

_PRECISION = re.compile(
    r"(ud-|i1-)?i?q\d(_(xxs|xs|xl|nl|[ksml01]))+|(?<![a-z\d])(i?q\d|(bf|fp?)(16|32))(?![a-z\d])",
    re.IGNORECASE,
)


def find(model: Path, metadata: Mapping[str, Any]) -> Path | None:
    """The model's own file has its name, but for "mmproj" and the precision. Where there is none,
    a longer name will do, if no other does and its header names no other model."""
    files = sorted(path for path in model.parent.iterdir() if path.suffix.lower() == ".gguf")
    towers = [path for path in files if "mmproj" in path.name.lower() and path.is_file()]
    if own := [path for path in towers if _bare(path.stem) == _bare(model.stem)]:
        return max(own, key=lambda path: path.stat().st_size)  # the most precise
    start = _bare(_PRECISION.split(model.stem)[0])
    alike = [path for path in towers if start in _bare(path.stem) and _may_belong(path, metadata)]
    if len(alike) > 1:
        cause = f"could take its vision tower from {' or '.join(path.name for path in alike)}"
        refuse(str(model), cause, f"Rename its own to {expected_name(model)}.")
    return alike[0] if alike else None


def expected_name(model: Path) -> str:
    return f"{_PRECISION.sub('', model.stem).strip('-_.')}-mmproj.gguf"


def _bare(name: str) -> str:
    return re.sub(r"mmproj|[\W_]", "", _PRECISION.sub("", name).lower())


def _may_belong(tower: Path, metadata: Mapping[str, Any]) -> bool:
    names = (each.get("general.name") for each in (metadata, read_header(str(tower)).metadata))
    return len({_bare(name) for name in names if name}) < 2
