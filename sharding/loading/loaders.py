"""Runs a loader so that it builds stock's own objects, with their weights left in the files.

So which file a name means, and which options an input sets, is never written here.
"""

from __future__ import annotations

import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import comfy.memory_management

from ..changes.detector import Detector
from ..errors import ShardweaveError
from ..host.file_weights import FileWeights
from ..host.remote import AsLoaded, Remote
from ..host.runtime import Runtime
from ..layout import Layout
from ..models.diffusion.component import DiffusionModel, as_gguf_needs
from ..models.diffusion.forward import RemoteModel
from ..models.diffusion.messages import NETWORK
from ..models.text_encoder.component import TextEncoder
from ..models.text_encoder.remote import RemoteEncoder
from ..models.vae.component import Autoencoder
from ..models.vae.remote import RemoteVAE
from ..monkeypatch import comfyui
from ..tensors.deferred import undeferred
from ..weights import loader_call
from ..weights.gguf_encoder import EncoderFile, fitting_vocabularies
from ..weights.loader_call import CHECKPOINT, MODEL, TEXT_ENCODER, VAE
from ..weights.mapped import MappedFile, ModelFile
from ..weights.skeleton import LOADER_ERRORS, deferring_weights
from ..worker.component import Component
from . import entry_points
from .loan import Loan

log = logging.getLogger("shardweave")

T = TypeVar("T")

_REMOTES: dict[type, type[Remote[Any, Any]]] = {
    DiffusionModel: RemoteModel,
    TextEncoder: RemoteEncoder,
    Autoencoder: RemoteVAE,
}


def load(
    runtime: Runtime, loader: Callable[[], T], layout: Layout, is_transient: bool = False
) -> T:
    """Returns what `loader` returns. It reads the files' headers and tokenizers, and starts no
    worker. A model that `is_transient` is unloaded after each run."""
    entry_points.install()
    recording = _Recording()
    try:
        with recording.in_place():
            outputs = loader()
    except ShardweaveError:
        raise
    except LOADER_ERRORS:
        recording.explain_failure()
        raise
    recording.explain_failure()
    for patcher, component, as_loaded in recording.models:
        if not component:  # the TAESDs and pixel space, which cost less than sending a picture
            as_loaded.file_weights.give_back()
            continue
        Loan(
            _REMOTES[type(component)](runtime, component, as_loaded, layout, is_transient), patcher
        )
        if again := getattr(patcher, "cached_patcher_init", None):
            patcher.cached_patcher_init = (_Reloader(runtime, again[0], layout), *again[1:])
    return outputs


@dataclass(frozen=True)
class _Reloader:
    """Loads the second copy that stock wants for hooks, for compiling and for another device."""

    runtime: Runtime
    loader: Callable[..., Any]
    layout: Layout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return load(self.runtime, functools.partial(self.loader, *args, **kwargs), self.layout)

    def __reduce__(self) -> Any:
        """A copy of the patcher, here or on a worker, is stock's own."""
        return functools.partial, (self.loader,)


@dataclass
class _Recording:
    """Notes each call by which a loader builds a model, so that the workers can repeat it."""

    models: list[tuple[Any, Component[Any, Any] | None, AsLoaded]] = field(default_factory=list)
    _opened: list[MappedFile] = field(default_factory=list)
    _failed: list[Component[Any, Any]] = field(default_factory=list)
    """The components whose calls have raised, or have built nothing."""

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name in (MODEL, CHECKPOINT, TEXT_ENCODER):
                call = functools.partial(self._call, name)
                undo.enter_context(comfyui.wrapping_model_builder(name, call))
            undo.enter_context(comfyui.wrapping_vae_builder(self._make_vae))
            undo.enter_context(comfyui.opening_files_with(self._open))
            undo.enter_context(deferring_weights(self._opened))
            undo.enter_context(fitting_vocabularies())
            yield

    def explain_failure(self) -> None:
        """Builds each failed component again, which raises an error that names its file and says
        what is wrong with it."""
        for component in self._failed:
            component.build()

    def _open(self, path: str, *_: Any, return_metadata: bool = False, **__: Any) -> Any:
        mapped = EncoderFile(ModelFile.as_it_is_now(os.path.abspath(path)), has_tokenizer=True)
        self._opened.append(mapped)
        state = mapped.state_dict()
        return (state, dict(mapped.metadata) or None) if return_metadata else state

    def _make_vae(self, stock: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any) -> None:
        def make(*args: Any, **kwargs: Any) -> Any:
            stock(vae, *args, **kwargs)
            return vae

        make.__signature__ = inspect.signature(functools.partial(stock, vae))  # type: ignore[attr-defined]
        self._call(VAE, make, *args, **kwargs)

    def _call(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        (_, weights), *rest = inspect.signature(stock).bind(*args, **kwargs).arguments.items()
        call, files = loader_call.note(name, weights, dict(rest), self._opened)
        wanted = _components(call, files)
        is_gguf = any(mapped.container == "gguf" for mapped in files)
        self._failed += wanted.values()
        with ExitStack() as stack:
            arguments = dict(rest)
            if is_gguf:
                stack.enter_context(comfyui.without_dynamic_vram())
                if name in (MODEL, CHECKPOINT):
                    arguments = stack.enter_context(as_gguf_needs(arguments))
                    if "dtype" in dict(rest).get("model_options", {}):
                        log.warning("Shardweave: weight_dtype has no effect on a GGUF file.")
            made = stock(weights, **arguments)
            has_lazy_layers = comfy.memory_management.aimdo_enabled

        for kind, patcher in _patchers(name, made).items():
            component = wanted.get(kind)
            if patcher is None and (name != CHECKPOINT or made is None):
                continue
            self._failed = [each for each in self._failed if each is not component]
            if patcher is None or any(patcher is known for known, *_ in self.models):
                continue
            is_dynamic = patcher.is_dynamic()
            self.models.append(
                (
                    patcher,
                    component
                    and replace(
                        component,
                        dynamic_vram=is_dynamic,
                        lazy_layers=has_lazy_layers and not is_dynamic,
                    ),
                    undeferred(
                        _as_loaded, patcher, NETWORK if kind is DiffusionModel else "", files
                    ),
                )
            )
        return made


def _as_loaded(patcher: Any, network_path: str, files: list[MappedFile]) -> AsLoaded:
    model = patcher.model
    weights = FileWeights(model.get_submodule(network_path), files if patcher.is_dynamic() else ())
    return AsLoaded(Detector(model, network_path), weights)


def _components(
    call: loader_call.LoaderCall, files: list[MappedFile]
) -> dict[type, Component[Any, Any]]:
    """What the call may build for the workers. A checkpoint's VAE comes by a call of its own."""
    kinds: dict[str, list[type[Component[Any, Any]]]] = {
        MODEL: [DiffusionModel],
        CHECKPOINT: [DiffusionModel, TextEncoder],
        TEXT_ENCODER: [TextEncoder],
        VAE: [Autoencoder] if len(files) == 1 else [],
    }
    found = tuple(mapped.file for mapped in files)
    return {kind: kind(found[0], found[1:], call) for kind in kinds[call.function] if found}


def _patchers(name: str, made: Any) -> dict[type, Any]:
    if name == CHECKPOINT:
        model, clip, *_ = made or (None, None)
        return {DiffusionModel: model, TextEncoder: clip and clip.patcher}
    if name == MODEL:
        return {DiffusionModel: made}
    return {Autoencoder if name == VAE else TextEncoder: getattr(made, "patcher", None)}
