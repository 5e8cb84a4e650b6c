"""Finds a place for the pool's temporary folder, and tells when its disk is full."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import tempfile
from pathlib import Path

from ..errors import SetupError

_NEEDED_MIB = 8
"""Far more than Ray's files take, so that a disk still counts as full once they are removed."""
_REMEDY = "Free some space there, or set TMPDIR to a folder on another disk and restart ComfyUI."


def place(longest: int) -> Path:
    """The user's temporary folder, unless Ray cannot work below it. Ray encodes paths as ASCII,
    and passes them through a shell. `longest` limits the path where Ray uses Unix sockets."""
    try:
        own = tempfile.gettempdir()
    except FileNotFoundError as error:  # it lists the folders, in none of which it could write
        raise SetupError(f"{error.strerror}: each is full or read-only. {_REMEDY}") from error
    if os.name == "posix":
        places = [path for path in (own, "/tmp", "/var/tmp") if len(path) <= longest]
    else:
        places = [ascii_name(own), os.environ.get("PROGRAMDATA", "")]
    for path in places:
        if path.isascii() and {"'", '"'}.isdisjoint(path) and os.access(path, os.W_OK):
            return Path(path)
    raise SetupError(
        f"Ray cannot keep its files in {own}, and no other temporary folder can be written to. "
        "Set TMPDIR to a short path with no accents or quotes, and restart ComfyUI."
    )


def ascii_name(path: str) -> str:
    """On Windows, a path with other letters has a short name too, unless its disk keeps none."""
    if sys.platform == "win32" and not path.isascii():
        short = ctypes.create_unicode_buffer(1 << 15)
        if ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short)):
            return short.value
    return path


def full_disk(folder: Path) -> str:
    """Sentences that name the folder's disk if that is full, and otherwise nothing.

    It writes to find out, since the free space shows neither a quota nor a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_NEEDED_MIB << 20))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return (
                f"The disk that holds {folder} is full, and Shardweave's workers need "
                f"{_NEEDED_MIB} MiB there for their temporary files. {_REMEDY}"
            )
    return ""


def require_space(folder: Path) -> None:
    if message := full_disk(folder):
        raise SetupError(message)
