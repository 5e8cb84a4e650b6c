"""The stored settings, and every `SHARDWEAVE_*` variable that a user may set.

Each is read anew whenever it is asked for. None of them is a node's input, since people run
strangers' workflows.
"""

from __future__ import annotations

import functools
import itertools
import json
import logging
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .errors import SettingError, SetupError

RAY_ADDRESS = "SHARDWEAVE_RAY_ADDRESS"
BACKEND = "SHARDWEAVE_BACKEND"
STAGE_THROUGH_CPU = "SHARDWEAVE_STAGE_THROUGH_CPU"
CACHE = "SHARDWEAVE_CACHE"

_BACKENDS = ("auto", "shared_memory", "torch")

_MOST_MINUTES = 1e9

_VERSION = 1
"""The stored file's. A later version may add fields, but never gives one another meaning."""
_FILE_LOCK = threading.Lock()
"""Windows refuses to replace a file while another thread reads it."""
_ON_OR_OFF = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}


@dataclass(frozen=True)
class _Kind:
    accepts: Callable[[Any], bool]
    from_variable: Callable[[str], object]
    wanted: str


_FLAG = _Kind(
    lambda value: isinstance(value, bool),
    lambda text: _ON_OR_OFF.get(text.lower(), text),
    "true or false",
)
_DEVICES = _Kind(lambda value: isinstance(value, str), str, 'text, such as "auto" or "0,1"')


def _minutes_in(text: str) -> object:
    try:
        return None if text.lower() == "never" else float(text)
    except ValueError:
        return text


_MINUTES = _Kind(
    lambda value: value is None or (type(value) in (int, float) and 0 < value < _MOST_MINUTES),
    _minutes_in,
    'a number of minutes above 0, or null for never ("never" in a variable)',
)


def _setting(default: object, kind: _Kind, variable: str) -> Any:
    return field(default=default, metadata={"kind": kind, "variable": variable})


@dataclass(frozen=True)
class Settings:
    """They hold for the whole machine."""

    all_workflows: bool = _setting(False, _FLAG, "SHARDWEAVE_ALL_WORKFLOWS")
    devices: str = _setting("auto", _DEVICES, "SHARDWEAVE_DEVICES")
    """For a workflow with no layout, as it was typed. `host/default_devices.py` reads it."""
    side_by_side: bool = _setting(True, _FLAG, "SHARDWEAVE_SIDE_BY_SIDE")
    """Whether queued jobs, and the entries of a list, may share the workers."""
    idle_minutes: float | None = _setting(None, _MINUTES, "SHARDWEAVE_IDLE_MINUTES")
    """Workers that no job has used for so long are ended."""


@dataclass(frozen=True)
class Reading:
    settings: Settings
    variables: dict[str, str]
    """For each field that a variable has set, that variable's name."""
    problems: list[str]
    """A message for each value that was passed over, or for a damaged file."""


_FIELDS = {each.name: each.metadata for each in fields(Settings)}


def current() -> Settings:
    """Only for ComfyUI's process. It never raises, since stock workflows ask for it too."""
    return read().settings


def read() -> Reading:
    values = {}
    variables = {}
    problems = []
    path = _path()
    try:
        with _FILE_LOCK:
            stored = _stored(path)
    except (OSError, ValueError) as error:
        stored = {}
        problems.append(
            f"The settings in {path} cannot be read ({error}), so the defaults are in use. "
            "Mend that file, or choose the settings again in the GPUs panel. The file is kept."
        )
    for name, about in _FIELDS.items():
        if name in stored:
            if fault := _fault(name, stored[name]):
                problems.append(f"In {path}, {fault}. It is ignored until you set it again.")
            else:
                values[name] = stored[name]
        variable = about["variable"]
        # Windows' `set` keeps quotes, and the space before an `&&`.
        if text := os.environ.get(variable, "").strip().strip("\"'"):
            value = about["kind"].from_variable(text)
            if fault := _fault(name, value):
                problems.append(f"{variable} is ignored: {fault}. Correct it, and restart ComfyUI.")
            else:
                values[name] = value
                variables[name] = variable
    for problem in problems:
        _log_once(problem)
    return Reading(Settings(**values), variables, problems)


def check(changes: Mapping[str, object]) -> None:
    for name, value in changes.items():
        if name not in _FIELDS:
            raise SettingError(f"There is no setting {name!r}. There are: {', '.join(_FIELDS)}.")
        if fault := _fault(name, value):
            raise SettingError(f"{fault}.")


def store(changes: Mapping[str, object]) -> None:
    """Takes changes that have passed `check`. Other fields stay, a later version's too."""
    path = _path()
    with _FILE_LOCK:
        try:
            stored = _stored(path)
        except ValueError:
            stored = {}
            copies = (path.with_name(f"settings.damaged-{n}.json") for n in itertools.count(1))
            path.rename(next(copy for copy in copies if not copy.exists()))
        path.parent.mkdir(parents=True, exist_ok=True)
        # Two ComfyUIs may share one user folder.
        draft = path.with_suffix(f".{os.getpid()}.tmp")
        try:
            with draft.open("w", encoding="utf-8") as file:
                json.dump({"version": _VERSION, **stored, **changes}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def folder() -> Path:
    """Ours, in ComfyUI's user folder."""
    import folder_paths  # ComfyUI's, which the commands do without

    return Path(folder_paths.get_system_user_directory("shardweave"))


def _path() -> Path:
    return folder() / "settings.json"


def _stored(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(stored, dict):
        raise ValueError("it holds no JSON object")
    return stored


def _fault(name: str, value: object) -> str:
    kind = _FIELDS[name]["kind"]
    return "" if kind.accepts(value) else f"{name} must be {kind.wanted}, not {json.dumps(value)}"


@functools.cache
def _log_once(problem: str) -> None:
    logging.getLogger("shardweave").error("Shardweave: %s", problem)


def cluster_address() -> str:
    """The address of an existing Ray cluster's head, or nothing for workers on this machine."""
    address = unchecked_cluster_address()
    # Given other words, such as "local", Ray would start a cluster that listens everywhere.
    if address and not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address):
        raise SetupError(f"{RAY_ADDRESS}={address!r} must be the head's HOST:PORT, or unset.")
    return address


def unchecked_cluster_address() -> str:
    return os.environ.get(RAY_ADDRESS, "").strip()


def backend() -> str:
    """What carries bytes between the workers. With `auto`, they time both and take the faster."""
    wanted = os.environ.get(BACKEND, "").strip().lower() or "auto"
    if wanted not in _BACKENDS:
        raise SetupError(f"{BACKEND}={wanted} must be one of {_BACKENDS}, or unset.")
    return wanted


def stages_through_cpu() -> bool:
    """Whether the GPUs send everything through RAM, and do without NCCL and XCCL."""
    return os.environ.get(STAGE_THROUGH_CPU, "") not in ("", "0")


def cache_folder() -> Path:
    """Where the commands and the tests keep all that they set up."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardweave"
    return Path(os.environ.get(CACHE) or default).absolute()
