"""Our header parsers read whatever the formats' own packages read, and name any other file."""

import contextlib
import json
import random
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from shardweave.sharding.checkpoint import safetensors_file
from shardweave.sharding.checkpoint.containers import read_header
from shardweave.sharding.checkpoint.families import family_of
from shardweave.sharding.checkpoint.header import MAX_ENTRIES, MAX_HEADER_BYTES, MAX_VALUES
from shardweave.sharding.errors import CheckpointError
from shardweave.sharding.tensors.views import as_bytes
from shardweave.sharding.tools.harness.synthetic_gguf import finish
from support import gguf_files
from support.small_models import MODELS

MB = 1_000_000
TEXT, LIST, BYTE = (gguf.GGUFValueType[name] for name in ("STRING", "ARRAY", "UINT8"))


def opened(path):
    from shardweave.sharding.weights.mapped import MappedFile, ModelFile

    return MappedFile(ModelFile(str(path)))


def contents(path):
    """Each tensor's shape and bytes, as we read them. None if the file is refused by name."""
    try:
        mapped = opened(path)
    except CheckpointError as error:
        assert str(error).startswith(f"{path.name} ")
        assert len(str(error)) < 600
        return None
    with contextlib.suppress(CheckpointError):
        mapped.explain_failure(ValueError())
    family_of(mapped.tensors)
    return {
        key: (tuple(t.shape), as_bytes(getattr(t, "payload", t)).numpy().tobytes())
        for key, t in mapped.tensors.items()
    }


@contextlib.contextmanager
def within(seconds):
    """Of this thread's processor time, which a busy machine does not lengthen."""
    began = time.thread_time()
    yield
    assert time.thread_time() - began < seconds


@contextlib.contextmanager
def in_at_most(size):
    """Of memory for Python's objects and numpy's arrays."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def safetensors_sample(_):
    description = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
    tensors = {
        "a.weight": torch.arange(12.0).view(3, 4).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.tensor(0.5),
        "a.comfy_quant": description,
        "b.bias": torch.arange(5).bfloat16(),
        "empty": torch.ones(0, 3),
    }
    listed = json.dumps({"layers": {"a": {"format": "mxfp8"}}})
    return safetensors.torch.save(tensors, {"_quantization_metadata": listed})


def gguf_sample(path):
    writer = gguf.GGUFWriter(path, "wan")
    writer.add_token_list(["a", "fox"])
    writer.add_token_scores([0.5, 0.25])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_custom_alignment(16)
    writer.add_array("comfy.gguf.orig_shape.a", [4, 16])
    blocks = np.arange(68, dtype=np.uint8).reshape(2, 34)
    writer.add_tensor("a", blocks, raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("b", np.arange(6, dtype=np.float16).reshape(2, 3))
    finish(writer)
    return path.read_bytes()


def by_safetensors(path):
    tensors = safetensors.torch.load_file(path)
    return {key: (tuple(t.shape), as_bytes(t).numpy().tobytes()) for key, t in tensors.items()}


class ImpatientReader(gguf.GGUFReader):
    """The package's own would read on for as long as a damaged length says."""

    def _get(self, offset, *args, **kwargs):
        if offset >= len(self.data):
            raise EOFError
        return super()._get(offset, *args, **kwargs)


def by_gguf(path):
    with np.errstate(over="raise"):  # or an offset wraps round, and it reads the header as data
        reader = ImpatientReader(path)
    tensors = {}
    for tensor in reader.tensors:
        shape = tensor.shape.tolist()[::-1]
        if note := reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}"):
            shape = np.empty(tensor.n_elements).reshape(note.contents()).shape
            assert list(shape) == note.contents()
        tensors[tensor.name] = (tuple(shape), tensor.data.tobytes())
    return tensors


def damaged(whole, rng):
    data = bytearray(whole)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(data))
        number = rng.choice([0, 1, 9, 64, 1 << 20, 1 << 31, 1 << 40, (1 << 64) - 1])
        patch = rng.choice(
            [
                rng.randbytes(1),
                bytes([data[at] ^ 1 << rng.randrange(8)]),
                bytes([rng.choice(b'019-[]{}",:\\ ')]),
                struct.pack("<Q", number),
                data[rng.randrange(len(data)) :][:16],
            ]
        )
        data[at : at + len(patch)] = patch
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


@pytest.mark.parametrize(
    ("sample", "by_package"),
    [(safetensors_sample, by_safetensors), (gguf_sample, by_gguf)],
    ids=["safetensors", "gguf"],
)
@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.thorough)])
def test_a_damaged_file_is_read_as_its_package_reads_it_or_named(
    tmp_path, sample, by_package, count
):
    """Each within 1 s and 5 MB."""
    whole = sample(tmp_path / "whole")
    (tmp_path / "whole").write_bytes(whole)
    assert contents(tmp_path / "whole") == by_package(tmp_path / "whole")
    read = 0
    for seed in range(count):
        path = tmp_path / f"seed {seed}"
        path.write_bytes(damaged(whole, random.Random(seed)))
        with within(1), in_at_most(5 * MB):
            ours = contents(path)
        theirs = None
        with contextlib.suppress(Exception):
            theirs = by_package(path)
        if theirs:
            assert ours == theirs, seed
            read += 1
    assert 0.05 * count < read < 0.95 * count


def as_safetensors(text, data=b""):
    return struct.pack("<Q", len(text)) + text + data


def as_gguf(fields, tensors=(), data=b""):
    """`fields` hold a type and its bytes, and `tensors` the bytes after a name."""

    def named(name):
        return struct.pack("<Q", len(name)) + name.encode()

    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(fields))]
    parts += [named(name) + struct.pack("<I", kind) + rest for name, (kind, rest) in fields.items()]
    parts += [named(name) + rest for name, rest in dict(tensors).items()]
    header = b"".join(parts)
    return header + bytes(-len(header) % 32) + data


def gguf_list(kind, item, count):
    return struct.pack("<IQ", kind, count) + item * count


def gguf_floats(*shape):
    return struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, gguf.GGMLQuantizationType.F32, 0)


def repeated(item, size=30 * MB):
    return as_safetensors(b'{"a":[' + item * (size // len(item)) + b"0]}")


def empty_objects():
    return as_safetensors(b"{" + b'"tensor":{},' * (30 * MB // 12) + b'"":{}}')


PAST_A_LIMIT = {
    "named objects": (empty_objects, "values, over the limit of 2,000,000"),
    "objects": (lambda: repeated(b"{},"), "entries, over the limit of 100,000"),
    "lists": (lambda: repeated(b"[],"), "values, over the limit of 2,000,000"),
    "numbers": (lambda: repeated(b"1.5,"), "values, over the limit of 2,000,000"),
    "texts": (lambda: repeated(b'"ab",'), "values, over the limit of 2,000,000"),
    "depth": (lambda: as_safetensors(b'{"a":' + b"[" * MB), "has a damaged header"),
    "gguf tensors": (
        lambda: b"GGUF" + struct.pack("<IQQ", 3, MAX_ENTRIES + 1, 0),
        "entries, over the limit of 100,000",
    ),
    "gguf texts": (
        lambda: as_gguf({"a": (LIST, gguf_list(TEXT, bytes(8), 3 * MB))}),
        "values, over the limit of 2,000,000",
    ),
    "gguf texts that are not there": (
        lambda: as_gguf({"a": (LIST, struct.pack("<IQ", TEXT, MAX_VALUES))}),
        "is cut off inside its header",
    ),
    "gguf depth": (
        lambda: as_gguf({"a": (LIST, struct.pack("<IQ", LIST, 1) * MB)}),
        "has a damaged header",
    ),
    "gguf dimensions": (
        lambda: as_gguf({}, {"a": gguf_floats(*[1 << 60] * MB)}),
        "has an absurd shape",
    ),
    "gguf true shape": (
        lambda: as_gguf(
            {"comfy.gguf.orig_shape.a": (LIST, gguf_list(BYTE, b"\xff", 30 * MB))},
            {"a": gguf_floats(1)},
        ),
        "has more than 64 values",
    ),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_header_past_a_limit_is_refused_within_2_s_and_200_mb(tmp_path, name):
    write, cause = PAST_A_LIMIT[name]
    path = tmp_path / "huge"
    path.write_bytes(write())
    with within(2), in_at_most(200 * MB), pytest.raises(CheckpointError, match=f"^huge .*{cause}"):
        read_header(str(path))


def most_tensors():
    entry = {"dtype": "U8", "shape": [1] * 5, "data_offsets": [0, 1]}
    table = {f"{n:0800}": entry for n in range(MAX_ENTRIES)}
    return as_safetensors(json.dumps(table).encode(), b"\0")


AT_A_LIMIT = {
    "tensors": most_tensors,
    "values": lambda: as_safetensors(
        json.dumps({"__metadata__": {f"{n:080}": "" for n in range(MAX_VALUES // 2 - 2)}}).encode()
    ),
    "bytes": lambda: as_safetensors(
        '{"__metadata__":{"a":"🦊'.encode() + b"a" * (MAX_HEADER_BYTES - 99) + b'"}}'
    ),
    "gguf tensors": lambda: as_gguf(
        {}, {f"{n:0400}": gguf_floats(*[1] * 64) for n in range(MAX_ENTRIES)}, bytes(4)
    ),
    "gguf lists": lambda: as_gguf(
        {"a": (LIST, gguf_list(LIST, gguf_list(BYTE, b"a", 30), MAX_VALUES))}
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", AT_A_LIMIT)
def test_a_header_at_a_limit_is_read_within_20_s_and_1_gb(tmp_path, name):
    path = tmp_path / "huge"
    path.write_bytes(AT_A_LIMIT[name]())
    with within(20):
        read_header(str(path))
    with in_at_most(1000 * MB):
        read_header(str(path))


def test_a_workflow_in_the_metadata_counts_as_one_value(tmp_path):
    workflow = json.dumps([{"a": 'b"\\'}] * (MAX_ENTRIES + 1))
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "saved", {"workflow": workflow})
    assert opened(tmp_path / "saved").metadata == {"workflow": workflow}


@pytest.mark.parametrize("length", [0x280, 0x13C, 0x101], ids=["pickle", "page", "unaligned"])
def test_a_safetensors_header_may_have_any_length(tmp_path, length):
    text = json.dumps({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    (tmp_path / "m").write_bytes(as_safetensors(text.ljust(length), struct.pack("<2f", 1, 2)))
    assert opened(tmp_path / "m").tensors["a"].tolist() == [1, 2]


def test_shared_bytes_and_metadata_that_is_no_text_load_as_under_dynamic_vram(tmp_path):
    """ComfyUI then reads the header itself, and is less strict than the safetensors package."""
    entry = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    table = {"a": entry, "b": entry, "__metadata__": {"epoch": 3}}
    (tmp_path / "m").write_bytes(as_safetensors(json.dumps(table).encode(), b"ab"))
    assert contents(tmp_path / "m") == {"a": ((2,), b"ab"), "b": ((2,), b"ab")}


def test_a_dtype_that_only_the_safetensors_package_knows_is_read(tmp_path, monkeypatch):
    monkeypatch.delitem(safetensors_file._DTYPES, "F8_E5M2")
    tensor = torch.arange(6.0).view(2, 3).to(torch.float8_e5m2)
    safetensors.torch.save_file({"a": tensor}, tmp_path / "m")
    torch.testing.assert_close(opened(tmp_path / "m").tensors["a"], tensor, rtol=0, atol=0)
    (tmp_path / "n").write_bytes((tmp_path / "m").read_bytes().replace(b"F8_E5M2", b"F8_E9M9"))
    with pytest.raises(CheckpointError, match=r"^n holds the F8_E9M9 tensor 'a'.*Update"):
        opened(tmp_path / "n")


def test_a_gguf_keeps_its_settings_but_not_the_formats_of_the_file_that_it_was_made_from(tmp_path):
    metadata = {"config": "{}", "_quantization_metadata": '{"layers": {"a": {"format": "nvfp4"}}}'}
    gguf_files.write(tmp_path / "m.gguf", {"a.weight": torch.ones(2, 2)}, {}, metadata)
    assert opened(tmp_path / "m.gguf").metadata == {"config": "{}"}


@pytest.mark.parametrize("name", ["sdxl", "sd15"])
def test_comfyui_detects_a_unet_of_real_size_as_stable_diffusion_cpp_writes_it(tmp_path, name):
    from comfy.model_detection import model_config_from_unet

    model = MODELS[name]
    shapes = model.shapes(**model.full)
    tensors = {}
    for key, shape in shapes.items():
        written = (*shape[:2], 1, 1) if gguf_files.is_convolution_in_sd_cpp(key) else shape
        tensors[f"model.diffusion_model.{key}"] = gguf_floats(*reversed(written))
    largest = max(torch.Size(shape).numel() for shape in shapes.values())
    (tmp_path / "m.gguf").write_bytes(as_gguf({}, tensors, bytes(4 * largest)))
    state = opened(tmp_path / "m.gguf").state_dict()
    assert type(model_config_from_unet(state, "model.diffusion_model.")).__name__ == model.family
