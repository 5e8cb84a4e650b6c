"""Parses a file's JSON within the header's limits. As Python's objects, it can grow 30 times."""

from __future__ import annotations

import json
from typing import Any

from .header import MAX_ENTRIES, MAX_VALUES, check_limit


def parse(path: str, text: bytes) -> Any:
    _check_size(path, text)
    return json.loads(text.decode())


def _check_size(path: str, text: bytes) -> None:
    """Counts punctuation, but not inside strings: metadata may hold a whole workflow as one."""
    text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    check_limit(path, text.count(b'"') // 2, MAX_VALUES, "values")
    punctuation = b"".join(text.split(b'"')[::2])
    check_limit(path, punctuation.count(b"{") - 1, MAX_ENTRIES, "entries")
    check_limit(path, sum(map(punctuation.count, b",:[")), MAX_VALUES, "values")
