"""A third kind of component in one file, with no change to the pack: ComfyUI's T5, on token ids."""

import dataclasses
import functools
import json
import time
from pathlib import Path

import comfy.model_patcher
import comfy.ops
import comfy.text_encoders.t5
import comfy.utils
import folder_paths
import torch

CPU = torch.device("cpu")


def new_network(metadata):
    config = json.loads(metadata["config"])
    return comfy.text_encoders.t5.T5(config, torch.float32, CPU, comfy.ops.manual_cast)


@functools.cache
def text_encoder_kind():
    """In a function, since the pack may load after this file."""
    from shardweave.sharding.changes import serialize
    from shardweave.sharding.protocol.messages import Dtypes
    from shardweave.sharding.weights.mapped import MappedFile
    from shardweave.sharding.weights.skeleton import Skeleton, loading_without_weights
    from shardweave.sharding.worker.component import Component, Runner

    class Encoder(Runner):
        def __init__(self, model):
            self.model = model

        def run(self, inputs, assignment):
            prompts, marker = inputs
            if assignment.replica not in prompts:
                return None
            ids = serialize.loads(prompts[assignment.replica], self.model.device)
            while marker:  # for a cancel to find it running
                Path(marker).touch()
                self.model.skeleton.network(ids, attention_mask=None)
                time.sleep(0.05)
            hidden, _ = self.model.skeleton.network(ids, attention_mask=None)
            return serialize.dumps(hidden, serialize.NO_DEVICE)

    @dataclasses.dataclass(frozen=True)
    class TextEncoder(Component):
        kind = "text_encoder"

        def build(self):
            mapped = MappedFile(self.file)
            with loading_without_weights(mapped):
                network = new_network(mapped.metadata)
                network.load_state_dict(mapped.state_dict())
            return Skeleton(mapped, network, Dtypes(weights=torch.float32, compute=torch.float32))

        def runner(self, model):
            return Encoder(model)

    return TextEncoder


class ThirdKindLoader:
    RETURN_TYPES = ("THIRD_KIND",)
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"path": ("STRING", {}), "layout": ("SHARDWEAVE_LAYOUT", {})}}

    def load(self, path, layout):
        from shardweave.nodes.runtime import RUNTIME
        from shardweave.sharding.host.weight_manager import WeightManager
        from shardweave.sharding.weights.mapped import ModelFile

        component = text_encoder_kind()(ModelFile.as_it_is_now(path))
        return (WeightManager(RUNTIME, component, component.build(), layout, CPU),)


class ThirdKindEncode:
    """Encodes two prompts on the workers, and with stock's patcher in this process."""

    RETURN_TYPES = ("LATENT", "LATENT")
    FUNCTION = "encode"

    @classmethod
    def INPUT_TYPES(cls):
        inputs = {"encoder": "THIRD_KIND", "strength": "FLOAT", "endless": "BOOLEAN", "nonce": "*"}
        return {"required": {name: (kind, {}) for name, kind in inputs.items()}}

    def encode(self, encoder, strength, endless, nonce):
        from shardweave.sharding.changes import serialize
        from shardweave.sharding.host.run import Run
        from shardweave.sharding.planner.inputs import TokenSplit, Workload
        from shardweave.sharding.weights.merge import WeightPatches

        prompts = torch.arange(18).view(2, 1, 9)
        patcher = stock_patcher(encoder.component.file.path, strength)
        marker = endless and str(Path(folder_paths.base_path, "running"))
        work = Workload(pieces=(1, 1), tokens=9, split=TokenSplit.NONE)
        run = Run(encoder)
        try:
            encoder.open()
            encoder.latest_work = work
            encoder.store(WeightPatches(fixed=patcher.patches))
            schedule = run.reserve(work).schedule
            serialized = (serialize.dumps(ids, CPU) for ids in prompts)
            inputs = dict(zip(schedule.busy_replicas, serialized, strict=True))
            results = run.call(schedule, (inputs, marker))
        finally:
            run.end()
        ours = [serialize.loads(results[r].outputs, CPU) for r in schedule.busy_replicas]

        network = patcher.patch_model(CPU)
        stock = [network(ids, attention_mask=None)[0] for ids in prompts]
        return {"samples": torch.cat(stock)}, {"samples": torch.cat(ours)}


def stock_patcher(path, strength):
    state, metadata = comfy.utils.load_torch_file(path, return_metadata=True)
    network = new_network(metadata)
    network.load_state_dict(state)
    patcher = comfy.model_patcher.ModelPatcher(network, CPU, CPU)
    if strength:
        generator = torch.Generator().manual_seed(0)
        changes = {key: torch.randn(w.shape, generator=generator) for key, w in state.items()}
        patcher.add_patches({key: ("diff", (diff,)) for key, diff in changes.items()}, strength)
    return patcher


NODE_CLASS_MAPPINGS = {"ThirdKindLoader": ThirdKindLoader, "ThirdKindEncode": ThirdKindEncode}
