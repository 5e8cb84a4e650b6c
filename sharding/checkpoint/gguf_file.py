"""Reads the header of a GGUF file with the gguf package."""

from __future__ import annotations

import math
import struct
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType

from .header import Entry, Header, check_header_end, refuse

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_TRUE_SHAPE = "comfy.gguf.orig_shape."
"""Converters for ComfyUI reshape a tensor whose rows do not hold whole blocks, and note this."""
_LONGEST_LIST = 64
_MOST_ENTRIES = 100_000


class _HeaderReader(GGUFReader):
    """The package's reader trusts every length, takes seconds over a vocabulary, and fails without
    a reason on a file that is cut off. These overrides of its internals mend that."""

    def __init__(self, path: str) -> None:
        self._path = path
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
        if max(count, self.fields["GGUF.tensor_count"].contents()) > _MOST_ENTRIES:
            raise ValueError(f"it claims more than {_MOST_ENTRIES:,} entries")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == GGUFValueType.ARRAY:
            kind, count = struct.unpack("<IQ", self._get(orig_offs, np.uint8, 12))
            if count > _LONGEST_LIST:
                end = self._skip(orig_offs + 12, GGUFValueType(kind), count)
                return end - orig_offs, [], [], []
        return super()._get_field_parts(orig_offs, raw_type)

    def long_list(self, offset: int) -> list[Any]:
        kind, count = struct.unpack("<IQ", self._get(offset, np.uint8, 12))
        offset += 12
        if kind != GGUFValueType.STRING:
            return list(self._get(offset, self.gguf_scalar_to_np[kind], count).tolist())
        data = self.data.data
        texts = []
        for _ in range(count):
            start = offset + 8
            offset = start + int.from_bytes(data[offset:start], "little")
            texts.append(str(data[start:offset], "utf-8"))
        return texts

    def _skip(self, offset: int, kind: GGUFValueType, count: int) -> int:
        if kind != GGUFValueType.STRING:
            return int(offset + self._get(offset, self.gguf_scalar_to_np[kind], count).nbytes)
        data = self.data.data
        check_header_end(self._path, offset + 8 * count, len(data))
        for _ in range(count):
            offset += 8 + int.from_bytes(data[offset : offset + 8], "little")
        return offset

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        for field in fields:
            *_, dimensions, [number], [offset] = field.parts
            kind = GGMLQuantizationType(number)
            shape = dimensions.tolist()[::-1]
            if true_shape := self.get_field(_TRUE_SHAPE + field.name):
                shape = [int(size) for size in true_shape.contents()]
            block, block_bytes = GGML_QUANT_SIZES[kind]
            blocks, rest = divmod(math.prod(dimensions.tolist()), block)
            if rest or min(shape, default=0) < 0 or math.prod(shape) != blocks * block:
                raise ValueError(f"the shape of {field.name!r} does not fit its blocks")
            dtype = _PLAIN.get(kind.name, kind.name)
            start = int(start_offs) + int(offset)
            self.entries[field.name] = Entry(dtype, tuple(shape), start, blocks * block_bytes)


def read(path: str) -> Header:
    try:
        reader = _HeaderReader(path)
        texts = [field for field in reader.fields.values() if field.types == [GGUFValueType.STRING]]
        metadata = {field.name: field.contents() for field in texts}
    except (ValueError, LookupError, TypeError, ArithmeticError, RecursionError) as error:
        remedy = "Download it again. If it is of a new kind, update the gguf package."
        refuse(path, f"has a damaged header ({error!s:.200})", remedy)
    return Header(path, "gguf", reader.entries, metadata)


class Fields:
    """All that the header says beside its tensors. A long list is read when it is asked for."""

    def __init__(self, path: str) -> None:
        self._reader = _HeaderReader(path)

    def __getitem__(self, name: str) -> Any:
        field = self._reader.fields[name]
        if field.types:
            return field.contents()
        # Before the list stand its name's length, its name and its type.
        return self._reader.long_list(field.offset + 8 + len(name.encode()) + 4)

    def get(self, name: str, default: Any) -> Any:
        return self[name] if name in self._reader.fields else default
