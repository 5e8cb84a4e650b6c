"""A text encoder that llama.cpp has converted gives what stock gives for the original."""

import io
import os
import random

import gguf
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from torch.utils._pytree import tree_leaves

from shardweave.sharding.checkpoint import gguf_tokenizers
from shardweave.sharding.checkpoint.gguf_file import Fields
from shardweave.sharding.errors import CheckpointError
from shardweave.sharding.tensors.deferred import Deferred
from shardweave.sharding.tools.harness.synthetic_gguf import finish
from shardweave.sharding.weights.gguf_encoder import EncoderFile, fitting_vocabularies
from shardweave.sharding.weights.mapped import ModelFile
from support import encoders, gguf_encoders, gguf_files

FRAMES = {f"v.patch_embd.weight{suffix}": torch.ones(2, 3, 2, 2) for suffix in ("", ".1")}
THOROUGH = pytest.mark.thorough


def opened(path):
    return EncoderFile(ModelFile.as_it_is_now(str(path)), has_tokenizer=True)


def encoder(path, architecture, tensors=(), metadata=()):
    tensors = {"token_embd.weight": torch.ones(2, 2), **dict(tensors)}
    gguf_files.write(path, tensors, {}, {"general.architecture": architecture, **dict(metadata)})
    return opened(path)


def stock_clip(name, state):
    import comfy.sd

    encoders.built(name)  # which has ComfyUI build small encoders
    kind = comfy.sd.CLIPType[encoders.ALL[name].type.upper()]
    state = {**state, f"small.{encoders.ALL[name].kind}": torch.zeros(1)}
    return comfy.sd.load_text_encoder_state_dicts([state], clip_type=kind)


def converted_clip(name, file):
    with fitting_vocabularies():
        return stock_clip(name, {key: Deferred.of(t) for key, t in file.tensors.items()})


@pytest.mark.parametrize(
    "name", ["qwen3_vl_4b", "old_t5", pytest.param("qwen3_vl", marks=THOROUGH)]
)
def test_qwen3_vl_and_a_t5_with_no_gate_give_stocks_conditioning(library, name):
    path, twin = (library.path(n, "text_encoders") for n in gguf_encoders.write(library, name))
    image = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))

    def conditionings(clip):
        prompts = (clip.tokenize("a fox"), clip.tokenize("a fox", images=[image]))
        with torch.no_grad():
            return [tree_leaves(clip.encode_from_tokens_scheduled(each))[0] for each in prompts]

    wanted = conditionings(stock_clip(name, load_file(twin)))
    torch.testing.assert_close(conditionings(converted_clip(name, opened(path))), wanted)
    assert (wanted[0].shape != wanted[1].shape) == ("_vl" in name)


@pytest.mark.parametrize(
    ("kind", "width", "layer"),
    [("QWEN3VL_4B", 2560, 35), ("QWEN3VL_8B", 4096, 35), ("QWEN3VL_32B", 5120, 49)],
)
def test_comfyui_recognizes_each_qwen3_vl(tmp_path, kind, width, layer):
    import comfy.sd

    tower = {"v.deepstack.5.norm.weight": torch.ones(2), "mm.2.weight": torch.ones(width, 2)}
    gguf_files.write(tmp_path / "mmproj-qwen-F16.gguf", FRAMES | tower, {})
    last = {f"blk.{layer}.attn_q.weight": torch.ones(2, 2)}
    file = encoder(tmp_path / "qwen-Q8_0.gguf", "qwen3vl", last)
    assert comfy.sd.detect_te_model(file.tensors).name == kind


def test_qwen3_vl_without_its_own_mmproj_is_an_error_that_names_it(tmp_path):
    with pytest.raises(CheckpointError, match=r"there is none.* as qwen-mmproj\.gguf"):
        encoder(tmp_path / "qwen-Q8_0.gguf", "qwen3vl")
    gguf_files.write(tmp_path / "qwen-mmproj.gguf", FRAMES, {})
    with pytest.raises(CheckpointError, match=r"qwen-mmproj\.gguf is another model's"):
        opened(tmp_path / "qwen-Q8_0.gguf")


def test_a_vision_tower_under_comfyuis_names_needs_no_second_file(tmp_path):
    key = "visual.deepstack_merger_list.0.norm.weight"
    file = encoder(tmp_path / "qwen.gguf", "qwen3vl", {key: torch.ones(2)})
    assert sorted(file.tensors) == ["model.embed_tokens.weight", f"model.{key}"]


@pytest.mark.parametrize("name", ["qwen-Q4_K_M", "qwenQ8_0", "qwen-UD-IQ4_XS-v2", "qwen.f16"])
def test_a_vision_tower_is_found_beside_its_model_and_named_once_it_changes(tmp_path, name):
    vision = tmp_path / "Qwen-mmproj-F16.GGUF"
    gguf_files.write(vision, FRAMES, {})
    file = encoder(tmp_path / f"{name}.gguf", "qwen2vl")
    assert file.tensors["visual.patch_embed.proj.weight"].shape == (2, 3, 2, 2, 2)
    os.utime(vision, (0, 0))
    with pytest.raises(CheckpointError, match=f"^{vision.name} changed on disk"):
        file.for_workers()


def write_towers(folder, names, metadata=None):
    """Each is filled with its place among `names`."""
    for number, name in enumerate(names):
        frames = {key: frame * number for key, frame in FRAMES.items()}
        gguf_files.write(folder / f"{name}.gguf", frames, {}, metadata)


@pytest.mark.parametrize(
    ("model", "own", "other"),
    [
        ("qwen-Q4_K_M", "qwen-mmproj-F16", "qwen-abliterated-mmproj-F16"),
        ("qwen.i1-Q6_K", "mmproj-Qwen-bf16", "Huihui-qwen.mmproj-Q8_0"),
        ("qwen-Q8_0", "qwen-mmproj-Q8_0", "qwen-mmproj-Q8_0-tuned"),
        ("qwen-Q8_0-tuned", "qwen-tuned-mmproj", "qwen-mmproj"),
    ],
)
def test_a_model_takes_its_own_vision_tower_and_not_a_relatives(tmp_path, model, own, other):
    write_towers(tmp_path, [other, own])
    file = encoder(tmp_path / f"{model}.gguf", "qwen2vl")
    assert file.tensors["visual.patch_embed.proj.weight"].min() == 1


def test_vision_towers_that_may_be_another_models_are_not_guessed(tmp_path):
    model = tmp_path / "qwen-Q8_0.gguf"
    write_towers(tmp_path, ["qwen-a-mmproj"], {"general.name": "Qwen A"})
    file = encoder(model, "qwen2vl", metadata={"general.name": "Qwen"})
    assert list(file.tensors) == ["model.embed_tokens.weight"]

    write_towers(tmp_path, ["qwen-b-mmproj"])
    file = opened(model)
    write_towers(tmp_path, ["qwen-c-mmproj"])
    with pytest.raises(CheckpointError, match=r"from qwen-b-mmproj\.gguf or qwen-c-mmproj\.gguf"):
        opened(model)
    write_towers(tmp_path, ["qwen-mmproj"])
    with pytest.raises(CheckpointError, match=r"was loaded with qwen-b-mmproj\.gguf"):
        file.for_workers()


@pytest.mark.parametrize(
    ("name", "architecture", "rows"),
    [
        ("t5", "t5encoder", 32_129),
        ("t5", "t5encoder", 32_100),
        pytest.param("gemma3", "gemma3", 256_000, marks=THOROUGH),
    ],
)
def test_a_table_of_another_vocabulary_is_never_made_to_fit(tmp_path, name, architecture, rows):
    table = {"token_embd.weight": torch.zeros(rows, 64)}
    gguf_files.write(tmp_path / "other.gguf", table, {}, {"general.architecture": architecture})
    file = EncoderFile(ModelFile(str(tmp_path / "other.gguf")), has_tokenizer=False)
    file.tensors |= encoders.extras(name)
    with pytest.raises(CheckpointError, match=f"a vocabulary of {rows:,} tokens"):
        converted_clip(name, file)


def test_gemmas_tokenizer_is_rebuilt_with_its_runs_of_spaces_and_its_turns(tmp_path):
    turns = ["<start_of_turn>", "<end_of_turn>"]
    symbols = [*turns, "\n", "\n\n", "<b>", *("\u2581" * count for count in (2, 3, 4))]
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([encoders.WORDS]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=330,
        user_defined_symbols=symbols,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
        **{f"{name}_id": number for number, name in enumerate(("pad", "eos", "bos", "unk"))},
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())

    def as_converted(index):
        piece = original.id_to_piece(index)
        if index < 4 or piece in turns:
            return piece, -1000.0, gguf.TokenType.CONTROL
        if piece in symbols:
            return piece.replace("\u2581", " "), -1000.0, gguf.TokenType.USER_DEFINED
        kind = gguf.TokenType.BYTE if original.is_byte(index) else gguf.TokenType.NORMAL
        return piece, original.get_score(index), kind

    pieces, scores, kinds = zip(*map(as_converted, range(len(original))), strict=True)
    writer = gguf.GGUFWriter(tmp_path / "gemma.gguf", "gemma3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores(scores)
    writer.add_token_types(kinds)
    writer.add_unk_token_id(3)
    writer.add_add_space_prefix(False)
    finish(writer)
    model = gguf_tokenizers.sentencepiece(Fields(str(tmp_path / "gemma.gguf")))
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=model)

    rng = random.Random(0)
    parts = [*turns, "\n", "<b>", "<s>", "</s>", "é", "red", "fox", *[" "] * 6]
    prompts = ["a red  fox", *("".join(rng.choices(parts, k=12)) for _ in range(50))]
    assert rebuilt.encode(prompts) == original.encode(prompts)
