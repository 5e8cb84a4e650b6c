"""Families that ComfyUI detects only at their real sizes, with the settings of a small model."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Model:
    family: str
    """Its class in `comfy.supported_models`."""
    config: dict
    full: dict = field(default_factory=dict)
    """What differs in the smallest model that ComfyUI detects from a file."""
    fixed: dict = field(default_factory=dict)
    """Settings that the class would overwrite."""
    beside: dict = field(default_factory=dict)
    """The shapes of weights that the file holds outside the network."""

    def shapes(self, **changes):
        import comfy.supported_models

        family = getattr(comfy.supported_models, self.family)({**self.config, **changes})
        family.unet_config.update(self.fixed)
        family.set_inference_dtype(torch.float32, None)
        beside = {key: torch.zeros(shape) for key, shape in self.beside.items()}
        # ACE-Step 1.5 reads a value while it is built.
        device = torch.device("cpu" if self.family == "ACEStep15" else "meta")
        network = family.get_model(beside, device=device).diffusion_model
        shapes = {key: tuple(value.shape) for key, value in network.state_dict().items()}
        return shapes | self.beside


def model(family, *bases, full=(), fixed=(), beside=(), **config):
    config = {key: value for base in (*bases, config) for key, value in base.items()}
    return Model(family, config, dict(full), dict(fixed), dict(beside))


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
_OMNIGEN = {"hidden_size": 288, "num_attention_heads": 6, "num_kv_heads": 2, "num_layers": 2,
            "num_refiner_layers": 1, "axes_dim_rope": [16] * 3}
_PIXELS = {"hidden_size": 128, "num_groups": 2, "pixel_attn_hidden_size": 64, "patch_size": 4,
           "pixel_num_groups": 2, "patch_depth": 2, "pixel_depth": 1, "txt_embed_dim": 64}
_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 2, "text_dim": 64}

MODELS = {
    "qwen": model("QwenImage", _QWEN,
        full={"num_attention_heads": 24, "num_layers": 1, "joint_attention_dim": 3584}),
    "ltxv": model("LTXV", _LTX, full={"num_attention_heads": 32, "attention_head_dim": 64,
        "cross_attention_dim": 2048, "caption_channels": 4096, "num_layers": 1}),
    "ltx2": model("LTXAV", _LTX2),
    "ltx23": model("LTXAV", _LTX2, caption_proj_before_connector=True,
        caption_projection_first_linear=False, connector_num_attention_heads=4,
        audio_connector_num_attention_heads=2, audio_connector_attention_head_dim=32),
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
    "sd15_all_blocks": model("SD15", _UNET, num_res_blocks=[2] * 4, channel_mult=[1] * 4,
        model_channels=320, transformer_depth=[1] + [0] * 7, transformer_depth_middle=1,
        transformer_depth_output=[1] + [0] * 11),
    "sdxl": model("SDXL", _UNET, use_linear_in_transformer=True, num_classes="sequential",
        adm_in_channels=2816, full={"model_channels": 320, "context_dim": 2048,
        "num_res_blocks": [2] * 3, "channel_mult": [1, 2, 4], "transformer_depth_middle": 10,
        "transformer_depth": [0, 0, 2, 2, 10, 10],
        "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]}),
    "sdxl_for_small_clip": model("SDXL", _UNET, use_linear_in_transformer=True,
        num_classes="sequential", adm_in_channels=1600, context_dim=128),
    "svd": model("SVD_img2vid", _UNET, in_channels=8, use_linear_in_transformer=True,
        num_classes="sequential", adm_in_channels=768, use_temporal_resblock=True,
        use_temporal_attention=True, extra_ff_mix_layer=True, use_spatial_context=True,
        merge_strategy="learned_with_images", merge_factor=0.0, video_kernel_size=[3, 1, 1]),
    "sd3": model("SD3", in_channels=16, patch_size=2, depth=2, input_size=None, num_patches=256,
        pos_embed_max_size=16, adm_in_channels=64, context_embedder_config={
        "target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}}),
    "aura": model("AuraFlow", dim=128, n_heads=2, n_layers=2, n_double_layers=1,
        global_conddim=128, cond_seq_dim=64),
    "ideogram4": model("Ideogram4", num_layers=2, fixed={"num_attention_heads": 2,
        "intermediate_size": 256, "adaln_dim": 64, "llm_features_dim": 64}),
    "lens": model("Lens", num_layers=2, num_attention_heads=4, enc_hidden_dim=16),
    "joyimage": model("JoyImage", hidden_size=256, num_attention_heads=2, num_layers=2,
        text_dim=64),
    "mage_flow": model("MageFlow", _QWEN),
    "omnigen2": model("Omnigen2", _OMNIGEN, text_feat_dim=64),
    "boogu": model("Boogu", _OMNIGEN, num_double_stream_layers=1, instruction_feat_dim=64),
    "cogvideox": model("CogVideoX_I2V", in_channels=32, num_attention_heads=4, num_layers=2,
        time_embed_dim=64, text_embed_dim=64, use_rotary_positional_embeddings=True),
    "hidream": model("HiDream", patch_size=2, in_channels=16, num_layers=1, num_single_layers=2,
        num_attention_heads=2, caption_channels=[64, 64], text_emb_dim=64,
        axes_dims_rope=[64, 32, 32], llama_layers=[0, 1, 1]),
    "hidream_o1": model("HiDreamO1", text_config_overrides={"hidden_size": 64,
        "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2}, vision_config_overrides={"hidden_size": 32, "num_heads": 2,
        "intermediate_size": 32, "depth": 1}),
    "pixart": model("PixArtSigma", hidden_size=128, depth=2, num_heads=2, caption_channels=64,
        micro_condition=False, pe_interpolation=1),
    "hunyuan_dit": model("HunyuanDiT", hidden_size=128, depth=4, num_heads=2, text_states_dim=64,
        text_states_dim_t5=64, text_len=7, text_len_t5=5),
    "mochi": model("GenmoMochi", in_channels=12, hidden_size_x=256, hidden_size_y=128, depth=2,
        num_heads=2, mlp_ratio_x=48.0, learn_sigma=False, qk_norm=True, qkv_bias=False,
        out_bias=True, posenc_preserve_area=True, timestep_scale=1000.0, use_t5=True,
        t5_feat_dim=64),
    "pixeldit": model("PixelDiTT2I", _PIXELS),
    "pid": model("PiD", _PIXELS, lq_hidden_dim=32, lq_num_res_blocks=1),
    "wan_for_small_clip": model("WAN21_T2V", _WAN),
    "wan_causal": model("WAN21_CausalAR_T2V", _WAN),
    "wan_dancer": model("WAN22_WanDancer", _WAN, model_type="wandancer", in_dim=36,
        audio_inject_layers=[0]),
    "hunyuan3d": model("Hunyuan3Dv2", hidden_size=128, num_heads=2, depth=1, depth_single_blocks=1,
        context_in_dim=64),
    "hunyuan3d_21": model("Hunyuan3Dv2_1", hidden_size=128, num_heads=2, depth=4, context_dim=64,
        num_moe_layers=1, num_experts=3, guidance_cond_proj_dim=None),
    "triposplat": model("TripoSplat", q_token_length=63, model_channels=128, cond_channels=64,
        num_blocks=2, num_refiner_blocks=1),
    "seedvr2": model("SeedVR2", norm_eps=1e-5, num_layers=2, mlp_type="swiglu", vid_dim=256,
        heads=2, txt_in_dim=64, mm_layers=1, vid_out_norm=True),
    "ace": model("ACEStep", num_layers=2, inner_dim=128, num_attention_heads=2,
        text_embedding_dim=64, lyric_encoder_vocab_size=16, ssl_encoder_depths=[1, 1]),
    "ace15": model("ACEStep15", hidden_size=256, text_hidden_dim=64, num_dit_layers=2,
        num_lyric_layers=1, num_timbre_layers=1, num_tokenizer_layers=1, num_heads=2,
        num_kv_heads=1, intermediate_size=256, sliding_window=8, fsq_dim=256,
        encoder_hidden_size=256, encoder_intermediate_size=256, encoder_num_heads=2),
    "stable_audio": model("StableAudio", embed_dim=768, num_heads=12, depth=2,
        beside={f"conditioner.conditioners.seconds_{edge}.embedder.embedding.{key}": shape
        for edge in ("start", "total")
        for key, shape in (("0.weights", (128,)), ("1.weight", (768, 257)), ("1.bias", (768,)))}),
    "wan_animate2": model("WAN_Animate2", _WAN),
    "qwen21": model("QwenImage21", num_attention_heads=2, num_layers=2, context_in_dim=64),
    "flux3": model("Flux3", hidden_size=256, num_heads=2, depth=1, depth_single_blocks=2),
    "cascade_c": model("Stable_Cascade_C", c_cond=64, c_hidden=[64, 64], nhead=[2, 2],
        blocks=[[1, 1], [1, 1]], c_clip_text=64, c_clip_text_pooled=64),
    "cascade_b": model("Stable_Cascade_B", c_cond=64, c_hidden=[32, 64], nhead=[-1, 2],
        blocks=[[1, 1], [1, 1]], block_repeat=[[1, 1], [1, 1]], level_config=["CT", "CTA"],
        c_clip=64, dropout=[0, 0]),
}
# fmt: on
