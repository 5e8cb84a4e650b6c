"""Small VAEs with random weights. `custom_nodes/small_parts.py` has ComfyUI build them so."""

import importlib
import json

import torch

from shardweave.sharding.tools.harness import synthetic

# fmt: off
_LTX = {
    "dims": 3, "latent_channels": 128, "patch_size": 4, "norm_layer": "pixel_norm",
    "latent_log_var": "uniform", "encoder_base_channels": 8, "decoder_base_channels": 8,
    "encoder_blocks": [
        ["res_x", {"num_layers": 1}], ["compress_space_res", {"multiplier": 2}],
        ["compress_time_res", {"multiplier": 2}], ["compress_all_res", {"multiplier": 2}],
        ["compress_all", {}], ["res_x", {"num_layers": 1}],
    ],
    "decoder_blocks": [
        ["res_x", {"num_layers": 1}], *[["compress_all", {"residual": True, "multiplier": 2}]] * 3,
        ["res_x", {"num_layers": 1}],
    ],
}
_SOUND = {
    "double_z": True, "mel_bins": 64, "z_channels": 8, "resolution": 256, "in_channels": 2,
    "out_ch": 2, "ch": 128, "ch_mult": [1, 1, 1], "num_res_blocks": 1, "attn_resolutions": [],
    "dropout": 0.0, "mid_block_add_attention": False, "norm_type": "pixel",
    "causality_axis": "height", "downsample_time": False,
}
LTX_SOUND = {
    "audio_vae": {
        "model": {"params": {"ddconfig": _SOUND, "sampling_rate": 16000}},
        "preprocessing": {"stft": {"filter_length": 1024, "hop_length": 160}},
    },
    "vocoder": {
        "upsample_initial_channel": 64, "resblock_kernel_sizes": [3],
        "resblock_dilation_sizes": [[1, 3, 5]],
    },
}
_KL = {
    "double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32,
    "ch_mult": [1, 2, 4, 4], "num_res_blocks": 1, "attn_resolutions": [],
}
# fmt: on
CONFIGS = {
    "ltx": {"vae": _LTX},
    "ltx_with_noise": {"vae": {**_LTX, "timestep_conditioning": True}},
    # LTX-Video 0.9.1 draws noise of the picture's size inside its blocks.
    "ltx_with_inner_noise": {
        "vae": {
            **_LTX,
            "decoder_blocks": [
                ["res_x", {"num_layers": 1, "inject_noise": True}],
                *_LTX["decoder_blocks"][1:],
            ],
        }
    },
    "ltx_sound": LTX_SOUND,
}


def write(library, name):
    metadata = {"config": json.dumps(CONFIGS[name])} if name in CONFIGS else {}
    return library.once("vae", name, lambda path: synthetic.save(path, weights(name), metadata))


def weights(name):
    importlib.import_module("support.custom_nodes.small_parts")
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for key, value in _network(name).state_dict().items():
        tensors[key] = (
            synthetic.random_weight(key, tuple(value.shape), generator) if value.ndim else value
        )
        if key.endswith("gamma"):
            tensors[key] = 1 + 0.1 * tensors[key]
    if name.startswith("ltx") and name != "ltx_sound":  # by which ComfyUI knows it
        tensors.setdefault("decoder.up_blocks.0.res_blocks.0.conv1.conv.weight", torch.zeros(1))
    if name == "h3":
        tensors.setdefault("encoder.down.5.block.0.conv1.weight", torch.zeros(1))
    return tensors


def _network(name):
    def build(path, *args, **config):
        module, _, kind = f"comfy.ldm.{path}".rpartition(".")
        return getattr(importlib.import_module(module), kind)(*args, **config)

    if name in ("sd", "flux1", "flux2"):
        channels = {"sd": 4, "flux1": 16, "flux2": 32}[name]
        config = {**_KL, "z_channels": channels, "batch_norm_latent": name == "flux2"}
        network = build("models.autoencoder.AutoencoderKL", ddconfig=config, embed_dim=channels)
        if name == "flux1":
            del network.quant_conv, network.post_quant_conv
        return network
    halving = {"temperal_downsample": [False, True, True]}
    if name == "wan21":
        return build("wan.vae.WanVAE", dim=8, z_dim=16, **halving)
    if name == "wan22":
        return build("wan.vae2_2.WanVAE", z_dim=48, **halving)
    if name == "h3":
        return build("minimax.vae.MiniMaxH3VideoVAE")
    if name == "h3_sound":
        return build("minimax.audio_vae.MiniMaxH3AudioVAE")
    if name == "triposplat":
        return build("triposplat.vae.OctreeGaussianDecoder")
    if name == "ltx_sound":
        return build("lightricks.vae.audio_vae.AudioVAE", {"config": LTX_SOUND})
    return build("lightricks.vae.causal_video_autoencoder.VideoVAE", config=CONFIGS[name]["vae"])
