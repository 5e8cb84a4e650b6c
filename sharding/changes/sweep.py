"""Finds the functions, classes and settings of ComfyUI and torch that differ from a worker's.

Each name gets a checksum, which is the same in two processes if they have the same code or value.
So it does not matter who has replaced a function, or when.
"""

from __future__ import annotations

import functools
import pkgutil
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import compress
from operator import attrgetter
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..protocol.rejections import Place
from .bulk import BulkWatch, Mapped
from .mirror.watch import holds_the_same
from .serialize import VALUES, is_node_code, uncompiled

_SWEPT = re.compile(
    r"(comfy|comfy_kitchen|einops|torch\.nn)(\..+)?|torch(\.(_tensor|functional|linalg|fft|special))?"
    r"|sageattention|flash_attn|xformers\.ops|spandrel.*"
)
FLAGS = "comfy.cli_args:args"
_WITH_SETTINGS = re.compile(
    r"comfy\.(ldm|text_encoders|weight_adapter|clip_model|sd1_clip|ops|quant_ops|lora|float|rmsnorm)\b"
    rf"|{FLAGS}"
)
"""Where a plain value may change a result. Other files hold the state of their own process."""
_OF_THE_PROCESS = re.compile(
    r"comfy\.model_management/(.*(memory|cache|_gpu|_models|interrupt).*"
    r"|\w+_(load|offload|initial)_device|(get_torch|text_encoder|vae|intermediate)_device)"
    r"|comfy\.memory_management/\w+_callback"
    r"|comfy\.model_patcher/CoreModelPatcher|comfy\.utils(/PROGRESS|[:/]ProgressBar).*"
    rf"|{FLAGS}/(cpu|cuda_malloc)"
)
"""What each process does in its own way: memory, devices and progress."""
_LEFT_BY_DYNAMO = re.compile(r"__\w+_\d\w*|\w*_\d+_c\d+")
"""`torch.compile` keeps its graphs under such names, in the files that it has traced."""
_CODE_AND_DEFAULTS = (attrgetter("__code__"), attrgetter("__defaults__"))

_FUNCTIONS = ""
"""The key under which all functions' code and defaults are watched."""

REMOVED = object()


class Entry(NamedTuple):
    value: Any
    checksum: int
    is_setting: bool
    """Whether it is a plain value, which is simply sent."""
    can_be_sent: bool = True
    """A function that was edited in place would be pickled by its name alone."""


Entries = Mapping[Place, Entry]


class Sweep:
    """Watches all those names in ComfyUI's process."""

    def __init__(self) -> None:
        self.first: dict[Place, Entry] = {}
        """Each name as it was when first seen. It only grows."""
        self._owners: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._editable: dict[Place, tuple[Any, Any]] = {}
        """The functions and containers, each with its first contents."""
        self._functions: list[FunctionType] = []
        self._function_places: list[Place] = []
        self._watch = BulkWatch[str | Place]()
        for read in _CODE_AND_DEFAULTS:
            self._watch.add(_FUNCTIONS, Mapped(read, self._functions))
        self._imported = 0
        self._edited: dict[str | Place, dict[Place, Entry]] = {}
        """The functions and containers that have been edited in place, by the watch's key."""
        self._replaced: dict[str, dict[Place, Entry]] = {}
        """The names that lead to something else by now, by their module or class."""
        self._changed: Entries = {}

    def changed(self) -> Entries:
        """The names that are no longer as in `first`. It is the same object until that changes."""
        self._add_new_modules()
        keys = self._watch.changed()
        # No watch reaches inside a list or a dict that a node has put in place, or has filled.
        if keys or any(map(_is_container, self._changed.values())):
            for table in (self._edited, self._replaced):
                keys.update(compress(table, table.values()))
            for key in keys:
                if isinstance(key, str) and key != _FUNCTIONS:
                    self._replaced[key] = dict(self._replaced_in(key))
                else:
                    places = self._function_places if isinstance(key, str) else [key]
                    self._edited[key] = dict(self._edited_among(places))
            found = filter(None, (*self._edited.values(), *self._replaced.values()))
            changed = {place: entry for some in found for place, entry in some.items()}
            if _identity(changed) != _identity(self._changed):
                self._changed = changed
        return self._changed

    def _add_new_modules(self) -> None:
        if len(sys.modules) == self._imported:
            return
        self._imported = len(sys.modules)
        for name, module in list(sys.modules.items()):
            if (
                name not in self._owners
                and isinstance(module, ModuleType)
                and _SWEPT.fullmatch(name)
            ):
                self._add(name, module)
        if FLAGS not in self._owners:
            self._add(FLAGS, pkgutil.resolve_name(FLAGS))

    def _add(self, key: str, owner: Any) -> None:
        self._owners[key] = (owner, dict(vars(owner)))
        self._watch.add(key, vars(owner))
        module, _, qualified = key.partition(":")
        for name, value in self._owners[key][1].items():
            if entry := _entry((key, name), value):
                self.first[key, name] = entry
                self._watch_inside((key, name), entry)
            inner = f"{qualified}.{name}".lstrip(".")
            if _is_class_named(value, f"{module}:{inner}"):
                self._add(_name_of(value), value)
        if key == "torch._tensor":
            self._add("torch:Tensor", owner.Tensor)

    def _watch_inside(self, place: Place, entry: Entry) -> None:
        value = entry.value
        if type(value) is FunctionType and place[0].startswith("comfy"):
            self._functions.append(value)
            self._function_places.append(place)
        elif _is_container(entry):
            for container in _containers_in(value):
                self._watch.add(place, container)
        else:
            return
        self._editable[place] = (value, _contents(value))

    def _edited_among(self, places: Iterable[Place]) -> Iterator[tuple[Place, Entry]]:
        for place in places:
            value, before = self._editable[place]
            if _contents(value) != before and (entry := _entry(place, value)):
                yield place, entry._replace(can_be_sent=entry.is_setting)

    def _replaced_in(self, key: str) -> Iterator[tuple[Place, Entry]]:
        owner, before = self._owners[key]
        now = vars(owner)
        if holds_the_same(now, before):
            return
        for name in {*now, *before}:
            value = now.get(name, REMOVED)
            if value is before.get(name, REMOVED):
                continue
            if name not in before and _is_inherited(owner, name, value):
                continue
            if name in before and _is_class_named(value, f"{key}:{name}"):
                # It is defined anew, and its checksum or pickle would lead to the first.
                yield (key, name), Entry(value, id(value), False, can_be_sent=False)
            elif entry := _entry((key, name), value, is_new=True):
                yield (key, name), entry


def differing(checksums: Mapping[Place, int]) -> dict[Place, bool]:
    """On a worker, finds the places that differ, each with whether its module is imported."""
    found = {}
    owner_of = functools.cache(pkgutil.resolve_name)
    for place, checksum in checksums.items():
        if place[0].partition(":")[0] not in sys.modules:
            found[place] = False
            continue
        try:
            value = vars(owner_of(place[0])).get(place[1], REMOVED)
        except AttributeError:  # a class that only ComfyUI's process has
            continue
        own = _entry(place, value)
        if own and own.checksum != checksum:
            found[place] = True
    return found


def is_from_a_node(value: Any) -> bool:
    """Judges a function by its globals, since `functools.wraps` gives it another's name."""
    value = _unwrapped(value)
    if type(value) is FunctionType:
        return is_node_code(value.__globals__.get("__name__", ""))
    return is_node_code(str((value if isinstance(value, type) else type(value)).__module__))


def is_comfyuis(value: Any) -> bool:
    """Whether it is a function of ComfyUI's own, with no wrapper round it but ours."""
    return _home(_unwrapped(value)).startswith("comfy.")


def _entry(place: Place, value: Any, is_new: bool = False) -> Entry | None:
    """Gives None for a name that is not compared."""
    key, name = place
    inner = _unwrapped(value)
    is_code = callable(inner) or isinstance(value, property) or value is REMOVED
    if not is_code and (name.startswith("__") or not _WITH_SETTINGS.match(key)):
        return None
    is_dynamos = key.startswith("torch") and _home(inner).startswith("torch._dynamo")
    if (
        is_dynamos
        or _LEFT_BY_DYNAMO.fullmatch(name)
        or issubclass(type(value), ModuleType)
        or _OF_THE_PROCESS.fullmatch(f"{key}/{name}")
    ):
        return None
    text = None if is_code else _plain_text(value)
    is_setting = text is not None
    if text is None:
        # Of two objects that are no functions, only their identity tells that they are equal.
        is_opaque = is_new and not callable(inner) and value is not REMOVED
        text = str(id(value)) if is_opaque else _code_text(inner)
    checksum = zlib.crc32(text.encode(errors="replace"))
    return Entry(value, checksum, is_setting, can_be_sent=value is not REMOVED)


def _unwrapped(value: Any) -> Any:
    """Looks through what changes no result: descriptors, `dynamo.disable`, and our own wrappers."""
    kind = type(value)
    if kind in (staticmethod, classmethod, MethodType):
        return _unwrapped(value.__func__)
    if kind is property:
        return _unwrapped(value.fget)
    if kind is FunctionType:
        is_ours = _home(value).startswith("shardweave")
        inner = vars(value).get("__wrapped__", value) if is_ours else uncompiled(value)
        return value if inner is value else _unwrapped(inner)
    return value


def _home(value: Any) -> str:
    return str(value.__globals__.get("__name__", "")) if type(value) is FunctionType else ""


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _is_class_named(value: Any, name: str) -> bool:
    return issubclass(type(value), type) and _name_of(value) == name


def _code_text(value: Any) -> str:
    if type(value) is FunctionType:
        code = value.__code__
        is_from_text = code.co_filename == "<string>"
        where = f"{_home(value)} {is_from_text} {code.co_firstlineno} {code.co_name}"
        wrapped = vars(value).get("__wrapped__")
        inner = "" if wrapped is None else _code_text(_unwrapped(wrapped))
        return f"{where} {_plain_text(value.__defaults__)} {inner}"
    if type(value) is functools.partial:
        return f"{_code_text(_unwrapped(value.func))} {_plain_text([value.args, value.keywords])}"
    if issubclass(type(value), type):
        return _name_of(value)
    is_builtin = type(value).__module__ == "builtins"
    return f"{_name_of(type(value))} {getattr(value, '__qualname__', '') if is_builtin else ''}"


def _plain_text(value: Any) -> str | None:
    """Gives None unless the value is made of plain values alone."""
    kind = type(value)
    if issubclass(kind, VALUES):
        return repr(value)
    if kind not in (list, tuple, set, frozenset, dict):
        return None
    texts = []
    for part in value.items() if kind is dict else value:
        if (text := _plain_text(part)) is None:
            return None
        texts.append(text)
    return f"[{','.join(sorted(texts) if kind in (set, frozenset) else texts)}]"


def _is_container(entry: Entry) -> bool:
    return entry.is_setting and type(entry.value) in (list, set, dict)


def _containers_in(value: Any) -> Iterator[Any]:
    if type(value) in (list, set, dict):
        yield value
        for part in value.values() if type(value) is dict else value:
            yield from _containers_in(part)


def _contents(value: Any) -> list[int]:
    if type(value) is FunctionType:
        return [id(value.__code__), id(value.__defaults__)]
    return [hash(_plain_text(value))]


def _is_inherited(owner: Any, name: str, value: Any) -> bool:
    """Undoing a change of a class's method can leave its parent's behind in the class."""
    parents = owner.__mro__[1:] if isinstance(owner, type) else ()
    return next((vars(p)[name] for p in parents if name in vars(p)), None) is value is not None


def _identity(entries: Entries) -> dict[Place, tuple[int, int]]:
    return {place: (id(entry.value), entry.checksum) for place, entry in entries.items()}
