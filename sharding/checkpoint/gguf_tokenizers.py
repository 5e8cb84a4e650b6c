"""Rebuilds, from a GGUF file's vocabulary, the tokenizers that ComfyUI expects inside the file."""

from __future__ import annotations

import base64
import json
from typing import Any

from gguf import TokenType

from .gguf_file import Fields

_GEMMAS_CONTROLS = 4
"""Its vocabulary begins with padding, the end, the start and the unknown piece."""
_NOT_GEMMAS_OWN = "<image_soft_token>"
"""The converter adds it to the vocabulary, and ComfyUI finds it in a prompt by itself."""


def sentencepiece(fields: Fields) -> bytes:
    """Builds the tokenizer of UMT5 or Gemma."""
    from sentencepiece import sentencepiece_model_pb2  # ComfyUI requires the package

    def setting(name: str, default: Any) -> Any:
        return fields.get(f"tokenizer.ggml.{name}", default)

    model = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
    kinds = fields["tokenizer.ggml.token_type"]
    pieces = zip(
        fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.scores"], kinds, strict=True
    )
    unknown = setting("unknown_token_id", None)
    is_gemmas = setting("model", "") != "t5"
    for index, (piece, score, kind) in enumerate(pieces):  # both number the kinds alike
        if is_gemmas:
            piece, kind = _before_conversion(index, piece, kind)
        model.pieces.add(
            piece=piece, score=score, type=TokenType.UNKNOWN if index == unknown else kind
        )
    trainer = model.trainer_spec
    trainer.model_type = trainer.BPE if is_gemmas else trainer.UNIGRAM
    trainer.byte_fallback = TokenType.BYTE in kinds
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        if isinstance(index := setting(f"{theirs}_token_id", None), int):
            setattr(trainer, f"{ours}_piece", model.pieces[index].piece)
    normalizer = model.normalizer_spec
    normalizer.add_dummy_prefix = setting("add_space_prefix", True)
    normalizer.remove_extra_whitespaces = setting("remove_extra_whitespaces", False)
    normalizer.precompiled_charsmap = bytes(fields.get("tokenizer.ggml.precompiled_charsmap", []))
    return bytes(model.SerializeToString())


def _before_conversion(index: int, piece: str, kind: int) -> tuple[str, int]:
    """The converter respells Gemma's user-defined pieces with spaces, and turns some, such as
    `<start_of_turn>`, into control pieces. sentencepiece would find neither in a prompt."""
    if kind == TokenType.CONTROL and index >= _GEMMAS_CONTROLS and piece != _NOT_GEMMAS_OWN:
        kind = TokenType.USER_DEFINED
    if kind == TokenType.USER_DEFINED:
        piece = piece.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
    return piece, kind


def tekken(fields: Fields) -> bytes:
    """Builds Mistral's tokenizer. Its special tokens come first, and GGUF spells the bytes of the
    others as GPT-2 does."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # ComfyUI requires it

    letters = bytes_to_unicode()  # type: ignore[no-untyped-call]
    byte_of = {letter: byte for byte, letter in letters.items()}
    tokens = fields["tokenizer.ggml.tokens"]
    special = fields["tokenizer.ggml.token_type"].index(TokenType.NORMAL)
    ordinary = (base64.b64encode(bytes(map(byte_of.__getitem__, t))) for t in tokens[special:])
    model = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": special},
        "special_tokens": [{"rank": n, "token_str": t} for n, t in enumerate(tokens[:special])],
        "vocab": [{"rank": n, "token_bytes": t.decode()} for n, t in enumerate(ordinary)],
    }
    return json.dumps(model).encode()
