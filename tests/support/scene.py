"""A scene is a workflow with its loader left open, so that stock's and ours can both go in."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardweave.sharding.tools.harness.graph import randn


@dataclass(frozen=True)
class Scene:
    model: str
    form: str
    latent: tuple
    prompt: tuple
    conditions: dict = field(default_factory=dict)
    """Extras of both prompts, as `RandomValue` is told of them."""
    latent_extras: dict = field(default_factory=dict)
    loras: int = 0
    settings: dict = field(default_factory=dict)
    """KSampler's, where they are not the usual ones."""
    weight_dtype: str = "default"
    rewire: Callable | None = None
    """Given the `Wires`, adds nodes in front of the sampler, or samples and returns the latent."""

    def but(self, **changes):
        """Changes fields. Other names are KSampler's settings."""
        settings = {k: changes.pop(k) for k in list(changes) if k not in self.__dataclass_fields__}
        return replace(self, **{"settings": {**self.settings, **settings}, **changes})

    def sample(self, graph, library, model, cached):
        for seed in range(self.loras):
            model = graph.lora(model, library.lora(self.model, seed), 1.0 - 0.4 * seed)
        prompts = [graph.value([[randn(*self.prompt), self.conditions]], n, True) for n in (1, 2)]
        latent = graph.value({"samples": randn(*self.latent), **self.latent_extras}, 3, cached)
        wires = Wires(graph, library, self, model, *prompts, latent)
        return (self.rewire and self.rewire(wires)) or wires.sample()


@dataclass
class Wires:
    graph: object
    library: object
    scene: Scene
    model: list
    positive: list
    negative: list
    latent: list

    def patch(self, kind, /, **inputs):
        self.model = self.graph.add(kind, model=self.model, **inputs)

    def value(self, spec, seed=4):
        return self.graph.value(spec, seed, cached=True)

    def sample(self, kind="KSampler", /, **settings):
        inputs = {"model": self.model, "positive": self.positive, "negative": self.negative}
        inputs = {**inputs, "latent_image": self.latent, **self.scene.settings, **settings}
        return self.graph.sample(kind, **inputs)


def rand(*shape):
    return {"rand": shape}


def third_party(patch):
    """A `rewire` that applies one of the patches in `custom_nodes/third_party.py`."""
    return lambda wires: wires.patch("ThirdPartyPatch", patch=patch)


def other_packs(*patches):
    """The same for `custom_nodes/other_packs.py`. A patch may come paired with its options."""

    def rewire(wires):
        for patch in patches:
            name, options = (patch, {}) if isinstance(patch, str) else patch
            wires.patch("OtherPacksPatch", patch=name, options=json.dumps(options))

    return rewire


# Both have 9 x 7 tokens in a frame, which no worker count here divides evenly but 3.
FLUX2 = Scene("flux2", "mixed", (1, 128, 9, 7), (1, 7, 512))
WAN = Scene("wan", "scaled", (1, 16, 3, 18, 14), (1, 12, 4096))
FLUX1 = Scene("flux1", "mixed", (1, 16, 18, 14), (1, 7, 512), {"pooled_output": randn(1, 768)})
