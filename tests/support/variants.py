"""A scene for each variant of FLUX and Wan, with the conditioning that its stock nodes give."""

from shardweave.sharding.tools.harness.graph import randn

from .scene import FLUX1, FLUX2, WAN, rand


def references(method=None):
    """A 4 x 6 target, and two references of other sizes."""
    latents = {"reference_latents": [randn(1, 128, 5, 3), randn(1, 128, 2, 7)]}
    chosen = {"reference_latents_method": method} if method else {}
    return FLUX2.but(latent=(1, 128, 4, 6), conditions={**latents, **chosen})


def flux1(model="flux1", **conditions):
    return FLUX1.but(model=model, conditions={**FLUX1.conditions, **conditions})


def wan(model, **conditions):
    return WAN.but(model=model, conditions=conditions)


def controlnet(wires):
    name = wires.library.checkpoint("flux1_controlnet", "fp32", kind="controlnet")
    applied = wires.graph.add(
        "ControlNetApplyAdvanced",
        positive=wires.positive,
        negative=wires.negative,
        control_net=wires.graph.add("ControlNetLoader", control_net_name=name),
        image=wires.value(rand(1, 144, 112, 3)),
        strength=0.8,
        start_percent=0.0,
        end_percent=1.0,
    )
    wires.positive = applied
    wires.negative = [applied[0], 1]


def control_lora(wires):
    wires.model = wires.graph.lora(wires.model, wires.library.control_lora())


def clip_vision(tokens=257):
    return {"object": {"penultimate_hidden_states": randn(1, tokens, 1280)}}


_VIDEO = randn(*WAN.latent)
_FRAME = randn(1, 16, 1, 18, 14)
_IMAGE = randn(*FLUX1.latent)
_START = {"concat_latent_image": _VIDEO, "concat_mask": rand(1, 1, 3, 18, 14)}
_I2V = {**_START, "clip_vision_output": clip_vision()}
_SCAIL = {
    "clip_vision_output": clip_vision(),
    "reference_latents": [randn(1, 16, 1, 20, 12)],
    "pose_video_latent": randn(1, 16, 3, 10, 6),
}

MASKED = FLUX2.but(
    conditions={"attention_mask": randn(1, 575, 575), "attention_mask_img_shape": [9, 7]}
)

VARIANTS = {
    "FLUX.2 Klein": FLUX2.but(model="klein"),
    "FLUX.2 references": references(),
    **{f"FLUX.2 references by {m}": references(m) for m in ("offset", "uxo")},
    # Stock cannot batch this method on a model that takes a guidance value.
    "FLUX.2 references at timestep zero": references("index_timestep_zero").but(model="klein"),
    "FLUX.2 attention mask": MASKED,
    "FLUX.2 inpainting mask": FLUX2.but(latent_extras={"noise_mask": rand(1, 1, 9, 7)}),
    "FLUX.1": FLUX1,
    "FLUX.1 Kontext": flux1(reference_latents=[randn(1, 16, 10, 6)]),
    "FLUX.1 Fill": flux1("flux1_fill", concat_latent_image=_IMAGE, concat_mask=rand(1, 1, 18, 14)),
    "FLUX.1 ControlNet": FLUX1.but(rewire=controlnet),
    "FLUX.1 control LoRA": flux1(concat_latent_image=_IMAGE).but(rewire=control_lora),
    "Wan 2.1 I2V": wan("wan_i2v", **_I2V),
    "Wan 2.1 first and last frame": wan("wan_flf", **_START, clip_vision_output=clip_vision(514)),
    "Wan 2.2 I2V": wan("wan22_i2v", **_START),
    "Wan 2.2 5B with a start frame": wan("wan22_5b").but(
        latent=(1, 48, 3, 18, 14), latent_extras={"noise_mask": rand(1, 1, 3, 18, 14)}
    ),
    "Wan Fun control": wan(
        "wan_fun", concat_latent_image=randn(1, 32, 3, 18, 14), reference_latents=[_FRAME]
    ),
    "Wan Fun camera": wan("wan_camera", **_I2V, camera_conditions=randn(1, 24, 3, 144, 112)),
    "Wan VACE": wan(
        "wan_vace",
        vace_frames=[randn(1, 32, 3, 18, 14)] * 2,
        vace_mask=[rand(1, 64, 3, 18, 14)] * 2,
        vace_strength=[1.0, 0.5],
    ),
    "Wan context latents": wan("wan", context_latents=[randn(1, 16, 1, 6, 10), _VIDEO]),
    "Wan S2V": wan(
        "wan_s2v",
        audio_embed=randn(1, 25, 1024, 12),
        reference_latents=[_FRAME],
        reference_motion=randn(1, 16, 19, 18, 14),
        control_video=_VIDEO,
    ),
    "Wan HuMo": wan("wan_humo", audio_embed=randn(1, 3, 8, 5, 1280), reference_latents=[_FRAME]),
    "Wan Animate": wan(
        "wan_animate", **_I2V, pose_video_latent=_VIDEO, face_video_pixels=rand(1, 3, 1, 512, 512)
    ).but(steps=1),
    "Wan SCAIL": wan("wan_scail", **_SCAIL).but(latent=(1, 16, 3, 20, 12)),
    "Wan SCAIL-2": wan(
        "wan_scail2",
        **_SCAIL,
        driving_mask_28ch=rand(1, 3, 28, 10, 6),
        ref_mask_28ch=rand(1, 4, 28, 20, 12),
    ).but(latent=(1, 16, 3, 20, 12)),
}
