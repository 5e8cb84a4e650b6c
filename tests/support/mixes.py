"""Random queues of what people queue, and the workflow of each job. `queues.py` runs them."""

from dataclasses import dataclass, replace

from shardweave.sharding.tools.harness.graph import Graph, randn

from . import encoders

WAN = "wan_for_small_clip"
UNET = "sd15"
ENDLESS = 2000
"""The steps of a job that is to be stopped."""
FOLDER = "queued"
"""In ComfyUI's output folder."""


@dataclass(frozen=True)
class Recipe:
    model: str = WAN
    seed: int = 0
    words: int = 3
    """The encoder gives 77 tokens for each 75 words."""
    size: tuple = (96, 64)
    batch: int = 1
    steps: int = 3
    cfg: float = 1.0
    lora: float = 0
    shift: float = 8.0
    node: str = "KSampler"
    sampler: str = "euler"
    chain: bool = False
    """Whether a second model takes the later steps, as in Wan 2.2."""
    entries: int = 1
    """More than one make a list of seeds."""
    patch: str = ""
    effect: str = ""
    """Where an unknown pack's node with a side effect is."""
    grain: bool = False
    fault: str = ""
    makes_wrong_latent: bool = False
    """For the next job, whose sampler can then fail ahead of its turn."""
    ending: str = ""
    """`cancel` or `kill`, in the middle of its sampling."""
    acts: tuple = ()
    """What the user does to later jobs, by their numbers: before that ending, or else once this
    job has sampled."""


NODES = ("KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced")
LASTING = {
    "words": (3, 9, 100, 170),
    "size": ((96, 64), (80, 112), (144, 48)),
    "batch": (1, 1, 2),
    "steps": (1, 2, 3, 5),
    "cfg": (1.0, 3.0),
    "lora": (0, 0.5, 1.0, -0.7),
    "shift": (3.0, 5.0, 8.0),
    "node": NODES,
    # Of these, heunpp2 draws from the global generator, and the others from their own.
    "sampler": ("euler", "dpmpp_2m", "euler_ancestral", "heunpp2", "lcm"),
}
"""What a user changes, and then leaves so for the jobs that follow."""
PATCHES = ("counts outside", "counts inside", "APG", "EasyCache")
EFFECTS = ("before", "cached before", "beside", "far beside", "after")
FAULTS = ("damaged LoRA", "wrong latent")


def mix(rng, count, kills=1):
    """A queue that begins with three plain jobs, and has that many workers killed."""
    recipe = Recipe(rng.choice([WAN, UNET]))
    queue = [replace(recipe, seed=seed) for seed in range(3)]
    while len(queue) < count:
        recipe = _next(rng, recipe)
        once = {
            "entries": rng.choices([1, 2, 4], [8, 1, 1])[0],
            "effect": rng.choice(EFFECTS) if rng.random() < 0.35 else "",
            "grain": rng.random() < 0.3,
        }
        queue.append(replace(recipe, **once))
    rare = max(1, count // 15)
    mishaps = [{"fault": rng.choice(FAULTS)} for _ in range(rare)]
    mishaps += [{"ending": ending} for ending in ["cancel"] * rare + ["kill"] * kills]
    for number, mishap in zip(rng.sample(range(3, count - 1), len(mishaps)), mishaps, strict=True):
        # A patch's count would depend on the moment at which the job has stopped.
        queue[number] = replace(queue[number], patch="", entries=1, **mishap)
        if mishap.get("fault") == "wrong latent":
            queue[number - 1] = replace(queue[number - 1], makes_wrong_latent=True)
    for number in rng.sample(range(2, count - 2), 2 * rare):
        later = range(number + 1, min(number + 4, count))
        acts = [(rng.choice(["delete", "front"]), other) for other in rng.sample(later, 2)]
        queue[number] = replace(queue[number], acts=tuple(acts[: rng.randint(1, 2)]))
    return queue


def _next(rng, recipe):
    """Now and then the sampler's inputs all stay, so that ComfyUI has its result already."""
    if rng.random() < 0.07:
        return recipe
    names = rng.sample(list(LASTING), rng.randint(0, 2))
    changes = {name: rng.choice(LASTING[name]) for name in names}
    if rng.random() < 0.1:
        changes["model"] = rng.choice([WAN, UNET])
    if rng.random() < 0.2:
        changes["chain"] = rng.random() < 0.4
    if rng.random() < (0.4 if recipe.patch else 0.2):
        changes["patch"] = "" if recipe.patch else rng.choice(PATCHES)
    return replace(recipe, seed=rng.randrange(2**32), **changes)


def workflow(recipe, number, library, loaders):
    """`loaders` adds those: see `queues.Way`."""
    graph = Graph()

    def effect(place, value):
        name = place if place == "cached before" else f"{place} {number}"
        return graph.add("SideEffect", value=value, name=name) if recipe.effect == place else value

    clip = loaders.clip(graph, encoders.write(library, "clip_l"))
    text = " ".join((encoders.WORDS.split() * 20)[: recipe.words])
    positive = effect("before", graph.add("CLIPTextEncode", clip=clip, text=text))
    negative = effect("cached before", graph.add("CLIPTextEncode", clip=clip, text=""))
    inputs = {"positive": positive, "negative": negative}
    seed = recipe.seed
    if recipe.entries > 1:
        seeds = [graph.add("PrimitiveInt", value=seed + n) for n in range(recipe.entries)]
        seed = graph.add("CreateList", **{f"inputs.input{n}": s for n, s in enumerate(seeds)})

    models = [_model(graph, recipe, library, loaders, n) for n in range(1 + recipe.chain)]
    latent = _latent(graph, recipe)
    for stage, model in enumerate(models):
        latent = _sample(graph, recipe, stage, seed, model, latent, inputs)
    if recipe.grain:
        latent = graph.add("Grain", latent=latent, name=str(number))
    latent = effect("after", latent)
    if recipe.acts and not recipe.ending:
        latent = graph.add("Hold", value=latent, name=str(number))
    graph.add("SaveLatent", samples=latent, filename_prefix=f"{FOLDER}/{number}")

    if recipe.makes_wrong_latent:
        graph.add("PreviewAny", source=_wrong_latent(graph))
    if "beside" in recipe.effect:  # ComfyUI first runs what is nearest to an output
        value = effect(recipe.effect, graph.add("PrimitiveInt", value=number))
        for link in range(3 * (recipe.effect == "far beside")):
            value = graph.add("SideEffect", value=value, name=f"link {link} of {number}")
        graph.add("PreviewAny", source=value)
    return graph


def _model(graph, recipe, library, loaders, stage):
    model = loaders.model(graph, library.checkpoint(recipe.model, "fp16", stage))
    if recipe.lora:
        model = graph.lora(model, library.lora(recipe.model, stage), recipe.lora)
    if recipe.fault == "damaged LoRA":
        model = graph.lora(model, library.once("loras", "damaged", lambda p: p.write_text("?")))
    if recipe.model == WAN:
        model = graph.add("ModelSamplingSD3", model=model, shift=recipe.shift)
    match recipe.patch:
        case "counts outside" | "counts inside":
            return graph.add("CountingPatch", model=model, inside="inside" in recipe.patch)
        case "APG":
            return graph.add("APG", model=model, eta=1.0, norm_threshold=0.0, momentum=-0.5)
        case "EasyCache":
            when = {"start_percent": 0.0, "end_percent": 1.0}
            return graph.add("EasyCache", model=model, reuse_threshold=3.0, verbose=False, **when)
    return model


def _wrong_latent(graph):
    return graph.value({"samples": randn(1, 3, 8, 8)}, cached=True)


def _latent(graph, recipe):
    size = {"width": recipe.size[0], "height": recipe.size[1], "batch_size": recipe.batch}
    if recipe.fault == "wrong latent":
        return _wrong_latent(graph)
    if recipe.model == WAN:
        return graph.add("EmptyHunyuanLatentVideo", length=5, **size)
    return graph.add("EmptyLatentImage", **size)


def _sample(graph, recipe, stage, seed, model, latent, prompts):
    """In a chain, the first stage takes half of the steps and leaves its noise to the second."""
    steps = ENDLESS if recipe.ending else recipe.steps + recipe.chain
    sampler = "euler" if recipe.ending else recipe.sampler
    half = steps // 2
    given = {"model": model, "cfg": recipe.cfg, **prompts}
    if recipe.node.startswith("KSampler"):
        given |= {"latent_image": latent, "steps": steps, "sampler_name": sampler}
        if recipe.node == "KSampler":
            return graph.sample(seed=seed, denoise=1 - stage / 2, **given)
        is_cut_short = recipe.chain and not stage
        return graph.add(
            "KSamplerAdvanced",
            noise_seed=seed,
            scheduler="simple",
            add_noise="disable" if stage else "enable",
            start_at_step=half * stage,
            end_at_step=half if is_cut_short else steps,
            return_with_leftover_noise="enable" if is_cut_short else "disable",
            **given,
        )
    sigmas = graph.add("BasicScheduler", model=model, scheduler="simple", steps=steps, denoise=1.0)
    if recipe.chain:
        sigmas = [graph.add("SplitSigmas", sigmas=sigmas, step=half)[0], stage]
    parts = {"sampler": graph.add("KSamplerSelect", sampler_name=sampler), "sigmas": sigmas}
    parts["latent_image"] = latent
    if recipe.node == "SamplerCustom":
        return graph.add("SamplerCustom", add_noise=not stage, noise_seed=seed, **given, **parts)
    noise = graph.add("DisableNoise") if stage else graph.add("RandomNoise", noise_seed=seed)
    guider = graph.add("CFGGuider", **given)
    return graph.add("SamplerCustomAdvanced", noise=noise, guider=guider, **parts)
