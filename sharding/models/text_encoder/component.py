"""A text encoder as a component: its layers are spread over the workers, as a pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import comfy.sd
import comfy.utils
import torch

from ...changes import serialize
from ...changes.attributes import assigned
from ...checkpoint.families import family_of
from ...checkpoint.header import refuse
from ...layout import Degrees, Layout
from ...monkeypatch import overridden
from ...parallel.pipeline import shared
from ...planner import pipeline
from ...planner.schedule import Schedule
from ...planner.search import Decision, Problem
from ...protocol.messages import Dtypes, Serialized
from ...tensors import heap
from ...weights.gguf_encoder import EncoderFile, fitting_vocabularies
from ...weights.mapped import MappedFile, ModelFile
from ...weights.skeleton import LOADER_ERRORS, Skeleton, loading_without_weights
from ...weights.structure import find_stages
from ...worker.component import Assignment, Component, Precedence, Runner
from ...worker.pipelined import PipelinedModel
from ...worker.sharded import ShardedModel

_CPU = torch.device("cpu")
_LTX_PROJECTION = "text_embedding_projection."
"""LTX-2's text encoder takes these weights from the diffusion model's checkpoint."""


@dataclass(frozen=True)
class EncoderCall:
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    attributes: dict[str, Any]
    """What ComfyUI has set on the modules, such as the layer of a clip skip, by path."""
    force_cast: bool


@dataclass(frozen=True)
class TextEncoder(Component[Serialized[EncoderCall], Serialized[Any] | None]):
    """A call runs one method of the `cond_stage_model`. The first worker gives the result."""

    kind = "text_encoder"
    precedence = Precedence.TEXT_ENCODER
    model_class = PipelinedModel

    more_files: tuple[ModelFile, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """The other arguments of stock's `load_clip`."""
    is_in_checkpoint: bool = False
    dynamic_vram: bool = False
    """Whether the stock loader would use it."""

    @property
    def files(self) -> tuple[ModelFile, ...]:
        return self.file, *self.more_files

    def with_files(self, files: Sequence[ModelFile]) -> TextEncoder:
        return replace(self, file=files[0], more_files=tuple(files[1:]))

    def build(self) -> Skeleton:
        built = self.build_with_clip(has_tokenizer=False)
        assert built is not None  # ComfyUI's process has built it before
        return built[0]

    def build_with_clip(self, has_tokenizer: bool = True) -> tuple[Skeleton, Any] | None:
        """Gives stock's `CLIP` too. None for a checkpoint that holds no text encoder."""
        files = [EncoderFile(file, has_tokenizer) for file in self.files]
        kind = comfy.sd.CLIP if has_tokenizer else _WithoutTokenizer
        on_cpu = {"initial_device": _CPU, "offload_device": _CPU}
        with (
            loading_without_weights(*files),
            overridden(comfy.sd, CLIP=kind),
            fitting_vocabularies(),
        ):
            try:
                clip = self.load_stock(on_cpu)
            except LOADER_ERRORS as error:
                self._check_kinds(files)
                for mapped in files:
                    mapped.explain_failure(error)
                cause = f"does not fit the text encoder that ComfyUI takes it for ({error!r:.400})"
                _refuse(files, cause)
        if clip is None:
            return None
        network = clip.cond_stage_model
        skeleton = Skeleton(
            files[0],
            network,
            Dtypes(weights=torch.float32, compute=torch.float32),
            blocks=find_stages(network),
            follows_dynamic_vram=self.dynamic_vram,
            more_files=files[1:],
        )
        # Layers compute in float32, so it shows whether stock has rounded the file's dtype.
        skeleton.weights.update(skeleton.assigned)
        skeleton.drop_missing_weights()
        if any(map(skeleton.lacks, skeleton.blocks)):
            self._check_kinds(files)
        if all(map(skeleton.lacks, skeleton.blocks)):
            _refuse(files, "holds no text encoder that ComfyUI knows")
        return skeleton, clip

    def _check_kinds(self, files: Sequence[MappedFile]) -> None:
        if not self.is_in_checkpoint:
            for mapped in files:
                _check_kind(mapped)

    def load_stock(self, model_options: dict[str, Any]) -> Any:
        """Has ComfyUI load the `CLIP`."""
        paths = [file.path for file in self.files]
        options = dict(self.options)
        model_options = {**options.pop("model_options", {}), **model_options}
        if not self.is_in_checkpoint:
            return comfy.sd.load_clip(paths, model_options=model_options, **options)
        state, metadata = comfy.utils.load_torch_file(paths[0], return_metadata=True)
        return comfy.sd.load_state_dict_guess_config(
            state,
            output_vae=False,
            output_model=False,
            te_model_options=model_options,
            metadata=metadata,
            **options,
        )[1]

    def runner(self, model: ShardedModel) -> EncoderRunner:
        assert isinstance(model, PipelinedModel)
        return EncoderRunner(model)

    def choose(self, problem: Problem) -> Decision:
        workers = problem.layout.workers
        rooms = problem.room.beside([problem.work.row_bytes] * workers)
        placement = pipeline.place(
            problem.sizes, rooms, problem.room, problem.layout.offload, problem.present
        )
        together = Degrees(replicas=1, ring=1, ulysses=workers)
        return Decision(
            schedule=Schedule(together, parts=(1,), busy_replicas=(0,), shares=(1,) * workers),
            placement=placement,
            seconds=0,
            shortfall=placement.shortfall(rooms),
        )

    def memory_advice(self, layout: Layout) -> str:
        return "Shorten the prompt, give it smaller images, or use the text encoder in FP8."


class EncoderRunner(Runner[Serialized[EncoderCall], Serialized[Any] | None]):
    def __init__(self, model: PipelinedModel) -> None:
        self._model = model
        skeleton = model.skeleton
        for path, module in skeleton.modules.items():
            if hasattr(module, "logits"):  # it reads the head's weight without calling the head
                heads = (b for b in skeleton.blocks if b.startswith(path) and b.endswith("lm_head"))
                model.run_with(next(heads, None), module, "logits")
            if hasattr(module, "sample_token"):  # unlike cards may draw different tokens
                model.run_with(None, module, "sample_token")

    def run(
        self, inputs: Serialized[EncoderCall], assignment: Assignment
    ) -> Serialized[Any] | None:
        model = self._model
        network = model.skeleton.network
        call = serialize.loads(inputs, model.device)
        for module in model.skeleton.modules.values():
            module.comfy_force_cast_weights = call.force_cast
            if call.force_cast and hasattr(module, "comfy_cast_weights"):
                module.comfy_cast_weights = True
        workers = assignment.groups.tokens
        with heap.reusing(model.device), assigned(network, call.attributes), model.in_step(workers):
            result = shared(getattr(network, call.method)(*call.args, **call.kwargs))
        return serialize.dumps(result, model.device) if workers.rank == 0 else None


class _WithoutTokenizer(comfy.sd.CLIP):  # type: ignore[misc]
    """Workers are sent tokens, and a large vocabulary takes seconds to load."""

    def __init__(self, target: Any, *args: Any, **kwargs: Any) -> None:
        target.tokenizer = lambda **_: None
        super().__init__(target, *args, **kwargs)


def _check_kind(mapped: MappedFile) -> None:
    family = family_of(mapped.tensors)
    if family is None or family.name == "text encoder":
        return
    if not any(key.startswith(_LTX_PROJECTION) for key in mapped.tensors):
        refuse(mapped.path, f"is {family.described}, not a text encoder", family.where_it_belongs)


def _refuse(files: Sequence[MappedFile], cause: str) -> NoReturn:
    others = "".join(f"with {mapped.name} " for mapped in files[1:])
    refuse(files[0].path, others + cause, "Pick another file or type, or update ComfyUI.")
