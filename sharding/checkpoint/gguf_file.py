"""Reads the header of a GGUF file with the gguf package."""

from __future__ import annotations

import math
import operator
import struct
from dataclasses import replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType

from .families import model_prefix
from .header import (
    MAX_DIMENSIONS,
    MAX_ENTRIES,
    MAX_VALUES,
    Entry,
    Header,
    check_header_end,
    check_limit,
    refuse,
)

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_TRUE_SHAPE = "comfy.gguf.orig_shape."
"""Converters for ComfyUI reshape a tensor whose rows do not hold whole blocks, and note this."""
_ONLY_IN_SDXL = ("label_emb.0.0.weight", "add_embedding.linear_1.weight")
"""Under ComfyUI's key names and under those of diffusers. SD1.5 has neither."""


class _HeaderReader(GGUFReader):
    """The package's reader trusts every length, takes seconds over a vocabulary, and fails without
    a reason on a file that is cut off. These overrides of its internals mend that."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._values = 0
        self.entries: dict[str, Entry] = {}
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if type(self.data) is not np.ndarray:
            self.data = np.asarray(self.data)  # type: ignore[assignment] # slices far faster
        end = offset + np.dtype(dtype).itemsize * int(count)
        check_header_end(self._path, end, len(self.data))
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != GGUFEndian.LITTLE:
            refuse(self._path, "is a big-endian GGUF file", "Use a little-endian one.")
        entries = int(count) + self.fields["GGUF.tensor_count"].contents()
        check_limit(self._path, entries, MAX_ENTRIES, "entries")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:  # `value` reads a list when it is asked for
            return self._list_end(orig_offs) - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)

    def _list_end(self, offset: int) -> int:
        data = self.data.data
        check_header_end(self._path, offset + 12, len(data))
        kind, count = struct.unpack_from("<IQ", data, offset)
        offset += 12
        if kind in self.gguf_scalar_to_np:
            offset += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
        elif count:
            check_header_end(self._path, offset + 8 * count, len(data))  # each has a length
            self._values += count
            check_limit(self._path, self._values, MAX_VALUES, "values")
            holds_texts = GGUFValueType(kind) == GGUFValueType.STRING
            for _ in range(count):
                if holds_texts:
                    offset += 8 + int.from_bytes(data[offset : offset + 8], "little")
                else:
                    offset = self._list_end(offset)
        check_header_end(self._path, offset, len(data))
        return offset

    def value(self, name: str, longest_list: int = MAX_VALUES) -> Any:
        field = self.fields[name]
        if field.types == [GGUFValueType.STRING]:
            return field.parts[-1].tobytes().decode(errors="replace")
        if field.types:
            return field.contents()
        # Before the list stand its name's length, its name and its type.
        offset = field.offset + 8 + len(name.encode()) + 4
        data = self.data.data
        kind, count = struct.unpack_from("<IQ", data, offset)
        if count > longest_list:
            raise ValueError(f"{name!r} has more than {longest_list:,} values")
        offset += 12
        if kind != GGUFValueType.STRING:
            return list(self._get(offset, self.gguf_scalar_to_np[kind], count).tolist())
        texts = []
        for _ in range(count):
            start = offset + 8
            offset = start + int.from_bytes(data[offset:start], "little")
            texts.append(str(data[start:offset], "utf-8"))
        return texts

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            *_, dimensions, [number], [offset] = field.parts
            kind = GGMLQuantizationType(number)
            if len(dimensions) > MAX_DIMENSIONS or field.name in self.entries:
                raise ValueError(f"{field.name!r} has an absurd shape, or is listed twice")
            shape = dimensions.tolist()[::-1]
            block, block_bytes = GGML_QUANT_SIZES[kind]
            blocks, rest = divmod(math.prod(shape), block)
            if (note := _TRUE_SHAPE + field.name) in self.fields:
                shape = [*map(operator.index, self.value(note, MAX_DIMENSIONS))]
            if rest or min(shape, default=0) < 0 or math.prod(shape) != blocks * block:
                raise ValueError(f"the shape of {field.name!r} does not fit its blocks")
            dtype = _PLAIN.get(kind.name, kind.name)
            start = int(start_offs) + int(offset)
            self.entries[field.name] = Entry(dtype, tuple(shape), start, blocks * block_bytes)


def read(path: str) -> Header:
    try:
        reader = _HeaderReader(path)
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        remedy = "Download it again. If it is of a new kind, update the gguf package."
        refuse(path, f"has a damaged header ({error!s:.200})", remedy)
    texts = [name for name, field in reader.fields.items() if field.types == [GGUFValueType.STRING]]
    # That one could only describe the file that this was converted from. ComfyUI would obey it.
    metadata = {name: reader.value(name) for name in texts if name != "_quantization_metadata"}
    return Header(path, "gguf", _with_linear_projections(reader.entries), metadata)


def _with_linear_projections(entries: dict[str, Entry]) -> dict[str, Entry]:
    """stable-diffusion.cpp writes the linear layers round SDXL's transformers as the 1x1
    convolutions that SD1.5 has there. ComfyUI would then take the model for neither."""
    prefix = model_prefix(entries)
    if not any(prefix + key in entries for key in _ONLY_IN_SDXL):
        return entries
    return entries | {
        key: replace(entry, shape=entry.shape[:2])
        for key, entry in entries.items()
        if key.startswith(prefix) and key.endswith((".proj_in.weight", ".proj_out.weight"))
        if entry.shape[2:] == (1, 1)
    }


class Fields:
    """All that the header says beside its tensors."""

    def __init__(self, path: str) -> None:
        self._reader = _HeaderReader(path)

    def __getitem__(self, name: str) -> Any:
        return self._reader.value(name)

    def get(self, name: str, default: Any) -> Any:
        return self[name] if name in self._reader.fields else default
