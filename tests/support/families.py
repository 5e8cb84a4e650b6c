"""The families beyond FLUX and Wan: a small model of each, and scenes for it.

A new plan needs an entry in `MODELS` and one in `PLANNED`.
"""

from dataclasses import dataclass, field

import torch

from shardweave.sharding.plans import PLANS
from shardweave.sharding.tools.harness.graph import randn

from .scene import Scene, rand


@dataclass(frozen=True)
class Model:
    family: str
    """Its class in `comfy.supported_models`."""
    config: dict
    full: dict = field(default_factory=dict)
    """What differs in the smallest model that ComfyUI detects from a file."""

    def shapes(self, **changes):
        import comfy.supported_models

        family = getattr(comfy.supported_models, self.family)({**self.config, **changes})
        family.set_inference_dtype(torch.float32, None)
        network = family.get_model({}, device=torch.device("meta")).diffusion_model
        return {key: tuple(value.shape) for key, value in network.state_dict().items()}


def model(family, *bases, full=None, **config):
    return Model(family, {k: v for base in (*bases, config) for k, v in base.items()}, full or {})


# fmt: off
_QWEN = {"num_attention_heads": 2, "num_layers": 2, "joint_attention_dim": 64}
_LTX = {"num_attention_heads": 4, "attention_head_dim": 32, "cross_attention_dim": 128,
        "caption_channels": 64, "num_layers": 2}
_LTX2 = {**_LTX, "audio_num_attention_heads": 2, "audio_attention_head_dim": 32,
         "audio_cross_attention_dim": 64, "connector_num_attention_heads": 2,
         "connector_attention_head_dim": 32, "connector_num_layers": 1, "rope_type": "split",
         "use_middle_indices_grid": True, "apply_gated_attention": True,
         "cross_attention_adaln": True}
_LUMINA = {"in_channels": 16, "dim": 288, "n_heads": 6, "n_kv_heads": 2, "axes_dims": [16] * 3,
           "n_layers": 2, "n_refiner_layers": 1, "cap_feat_dim": 64, "qk_norm": True}
_Z = {**_LUMINA, "n_kv_heads": 6, "z_image_modulation": True, "pad_tokens_multiple": 32}
_BLOCKS = {"hidden_size": 256, "num_heads": 2, "mlp_ratio": 4.0, "depth": 1,
           "depth_single_blocks": 1, "axes_dim": [16, 56, 56], "theta": 256, "qkv_bias": True,
           "context_in_dim": 64}
_HUNYUAN = {**_BLOCKS, "in_channels": 16, "out_channels": 16, "patch_size": [1, 2, 2],
            "vec_in_dim": 768, "guidance_embed": True, "byt5": False, "meanflow": False,
            "use_cond_type_embedding": False, "vision_in_dim": None, "meanflow_sum": False}
_CHROMA = {**_BLOCKS, "in_channels": 64, "out_channels": 64, "patch_size": 2, "in_dim": 64,
           "out_dim": 256, "hidden_dim": 64, "n_layers": 1, "txt_ids_dims": [], "vec_in_dim": None}
_FULL_CHROMA = {"hidden_size": 3072, "num_heads": 24, "out_dim": 3072, "hidden_dim": 5120,
                "n_layers": 5}
_COSMOS = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "in_channels": 16,
           "out_channels": 16, "patch_spatial": 2, "patch_temporal": 1, "model_channels": 256,
           "num_heads": 2, "num_blocks": 2, "pos_emb_cls": "rope3d", "use_adaln_lora": True}
_FULL_COSMOS = {"model_channels": 2048, "num_heads": 16, "num_blocks": 28}
_UNET = {"image_size": 32, "in_channels": 4, "out_channels": 4, "model_channels": 64,
         "use_spatial_transformer": True, "legacy": False, "num_res_blocks": [1, 1],
         "channel_mult": [1, 2], "transformer_depth": [1, 2], "transformer_depth_middle": 2,
         "transformer_depth_output": [1, 1, 2, 2], "context_dim": 64}

MODELS = {
    "qwen": model("QwenImage", _QWEN,
        full={"num_attention_heads": 24, "num_layers": 1, "joint_attention_dim": 3584}),
    "ltxv": model("LTXV", _LTX, full={"num_attention_heads": 32, "attention_head_dim": 64,
        "cross_attention_dim": 2048, "caption_channels": 4096, "num_layers": 1}),
    "ltx2": model("LTXAV", _LTX2),
    "lumina2": model("Lumina2", _LUMINA, full={"dim": 2304, "n_heads": 24, "n_kv_heads": 8,
        "axes_dims": [32] * 3, "n_refiner_layers": 2}),
    "z_image": model("ZImage", _Z, full={"dim": 3840, "n_heads": 30, "n_kv_heads": 30,
        "axes_dims": [32, 48, 48], "n_refiner_layers": 2, "ffn_dim_multiplier": 8 / 3}),
    "z_pixels": model("ZImagePixelSpace", _Z, in_channels=3, decoder_hidden_size=32),
    "hunyuan": model("HunyuanVideo", _HUNYUAN),
    "hunyuan15": model("HunyuanVideo15", _HUNYUAN, in_channels=65, out_channels=32, depth=2,
        depth_single_blocks=0, patch_size=[1, 1, 1], vec_in_dim=None, guidance_embed=False,
        byt5=True, use_cond_type_embedding=True, vision_in_dim=1152),
    "chroma": model("Chroma", _CHROMA, full=_FULL_CHROMA),
    "radiance": model("ChromaRadiance", _CHROMA, in_channels=3, out_channels=3,
        nerf_hidden_size=16, nerf_mlp_ratio=4, nerf_depth=1, nerf_max_freqs=8, nerf_tile_size=32,
        nerf_final_head_type="conv", nerf_embedder_dtype=None, use_x0=False,
        use_sequential_txt_ids=False,
        full={**_FULL_CHROMA, "nerf_hidden_size": 64, "nerf_depth": 4}),
    "kandinsky": model("Kandinsky5", model_dim=192, ff_dim=256, time_dim=64, num_text_blocks=1,
        num_visual_blocks=2),
    "ernie": model("ErnieImage", hidden_size=256, num_attention_heads=2, num_layers=2,
        ffn_hidden_size=512, full={"hidden_size": 4096, "num_attention_heads": 32,
        "num_layers": 36, "ffn_hidden_size": 12288}),
    "anima": model("Anima", _COSMOS, full=_FULL_COSMOS),
    "predict2": model("CosmosI2VPredict2", _COSMOS, in_channels=17, full=_FULL_COSMOS),
    "cosmos": model("CosmosT2V", _COSMOS, block_x_format="THWBD", affline_emb_norm=True,
        extra_per_block_abs_pos_emb=True, extra_per_block_abs_pos_emb_type="learnable",
        full={"model_channels": 4096, "num_heads": 32, "num_blocks": 28}),
    "sd15": model("SD15", _UNET, full={"model_channels": 320, "context_dim": 768}),
    "sdxl": model("SDXL", _UNET, use_linear_in_transformer=True, num_classes="sequential",
        adm_in_channels=2816, full={"model_channels": 320, "context_dim": 2048,
        "num_res_blocks": [2] * 3, "channel_mult": [1, 2, 4], "transformer_depth_middle": 10,
        "transformer_depth": [0, 0, 2, 2, 10, 10],
        "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]}),
    "svd": model("SVD_img2vid", _UNET, in_channels=8, use_linear_in_transformer=True,
        num_classes="sequential", adm_in_channels=768, use_temporal_resblock=True,
        use_temporal_attention=True, extra_ff_mix_layer=True, use_spatial_context=True,
        merge_strategy="learned_with_images", merge_factor=0.0, video_kernel_size=[3, 1, 1]),
    "sd3": model("SD3", in_channels=16, patch_size=2, depth=2, input_size=None, num_patches=256,
        pos_embed_max_size=16, adm_in_channels=64, context_embedder_config={
        "target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}),
    "aura": model("AuraFlow", dim=128, n_heads=2, n_layers=2, n_double_layers=1,
        global_conddim=128, cond_seq_dim=64),
}
# fmt: on


def scene(name, latent, width=64, **conditions):
    return Scene(name, "mixed", (1, *latent), (1, 7, width), conditions)


def with_sound(track):
    """Samples a video and its sound, and gives one of them."""

    def rewire(wires):
        sound = wires.value({"samples": randn(1, 8, 11, 16)})
        both = {"video_latent": wires.latent, "audio_latent": sound}
        wires.latent = wires.graph.add("LTXVConcatAVLatent", **both)
        return [wires.graph.add("LTXVSeparateAVLatent", av_latent=wires.sample())[0], track]

    return rewire


def qwen_controlnet(kind):
    def rewire(wires):
        vae = wires.graph.add("VAELoader", vae_name=wires.library.wan_vae())
        inputs = {"vae": vae, "image": wires.value(rand(1, 144, 112, 3)), "strength": 0.8}
        if kind == "patch":
            config = '{"num_layers": 2, "dim": 256}'
            patch = wires.graph.add(
                "RandomModelPatch", kind="QwenImageBlockWiseControlNet", config=config
            )
            return wires.patch("QwenImageDiffsynthControlnet", model_patch=patch, **inputs)
        name = wires.library.qwen_controlnet(kind)
        inputs["control_net"] = wires.graph.add("ControlNetLoader", control_net_name=name)
        inputs |= {"positive": wires.positive, "negative": wires.negative}
        applied = wires.graph.add(
            "ControlNetApplyAdvanced", start_percent=0.0, end_percent=1.0, **inputs
        )
        wires.positive = applied
        wires.negative = [applied[0], 1]

    return rewire


_IMAGE = (16, 18, 14)
_STILL = (16, 1, 18, 14)
_VIDEO = (16, 3, 10, 14)
_CLIP = (128, 3, 5, 7)
_BY_FRAME = {"noise_mask": rand(1, 1, 3, 1, 1)}
_GUIDE = {
    "keyframe_idxs": rand(1, 3, 35, 2),
    "guide_attention_entries": [{"pre_filter_count": 35, "strength": 0.3}],
}
_WORDS = {"attention_mask": randn(1, 1, 1, 7)}
_POOLED = {"pooled_output": randn(1, 768)}
_REFERENCES = [randn(1, 16, 1, 6, 10), randn(1, 16, 1, 4, 6)]

QWEN = scene("qwen", _STILL)

PLANNED = {
    "Qwen-Image": QWEN,
    "LTX-Video": scene("ltxv", _CLIP, **_WORDS),
    "LTX-2": scene("ltx2", _CLIP).but(rewire=with_sound(0)),
    "Z-Image": scene("z_image", _IMAGE),
    "Lumina 2": scene("lumina2", _IMAGE),
    "HunyuanVideo": scene("hunyuan", _VIDEO, **_POOLED),
    "HunyuanVideo 1.5": scene(
        "hunyuan15", (32, 3, 5, 7), pooled_output=None, conditioning_byt5small=randn(1, 3, 1472)
    ),
    "Chroma": scene("chroma", _IMAGE),
    "Chroma Radiance": scene("radiance", (3, 18, 14)),
    "Kandinsky 5": scene("kandinsky", _VIDEO, 3584, **_POOLED),
    "ERNIE": scene("ernie", (128, 9, 7), 3072),
    "Anima": scene("anima", _STILL, 1024),
    "Cosmos Predict2": scene("predict2", _VIDEO, 1024).but(latent_extras=_BY_FRAME),
    "Cosmos": scene("cosmos", _VIDEO, 1024),
}
PLANNED_VARIANTS = {
    "Qwen-Image Edit with a prompt mask": scene(
        "qwen",
        _STILL,
        reference_latents=_REFERENCES,
        reference_latents_method="index_timestep_zero",
        attention_mask=randn(1, 7),
    ),
    **{
        f"Qwen-Image {k} ControlNet": QWEN.but(rewire=qwen_controlnet(k))
        for k in ("InstantX", "Fun", "patch")
    },
    "LTX-Video with a guide": scene("ltxv", _CLIP, **_WORDS, **_GUIDE).but(latent_extras=_BY_FRAME),
    "LTX-2 with a guide": scene("ltx2", _CLIP, **_GUIDE).but(
        latent_extras=_BY_FRAME, rewire=with_sound(0)
    ),
    "LTX-2's sound": scene("ltx2", _CLIP).but(rewire=with_sound(1)),
    "Z-Image with a reference": scene("z_image", _IMAGE, reference_latents=[randn(1, 16, 6, 10)]),
    "Z-Image on pixels": scene("z_pixels", (3, 18, 14)),
    "HunyuanVideo from a frame": scene(
        "hunyuan", _VIDEO, **_POOLED, guiding_frame_index=0, attention_mask=randn(1, 7)
    ),
    "HunyuanVideo with a reference": scene(
        "hunyuan", _VIDEO, **_POOLED, ref_latent=randn(1, 16, 1, 10, 14)
    ),
}
UNPLANNED = {
    "SD1.5": scene("sd15", (4, 18, 14)),
    "SDXL": scene("sdxl", (4, 18, 14), pooled_output=randn(1, 1280)),
    "SD3, which has no _forward": scene("sd3", _IMAGE, pooled_output=randn(1, 64)),
    "SVD, whose rows are frames": Scene("svd", "mixed", (3, 4, 10, 14), (1, 1, 64)),
}
AURA = scene("aura", (4, 18, 14))


def model_table():
    """For docs/models.md, from the registry."""
    rows = []
    for plan in PLANS:
        classes = ", ".join(f"`{name.rpartition('.')[2]}`" for name in plan.classes)
        rows.append(f"| {plan.family} | {classes} | Yes | Yes | Yes |")
    titles = "| Family | ComfyUI's class | Sharded weights | Rows on replicas | Token split |"
    return "\n".join([titles, "|---" * 5 + "|", *rows, "| Any other | | Yes | Yes | No |"])
