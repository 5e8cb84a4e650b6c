"""Does that part of a first job which is the same for all jobs, while ComfyUI is idle."""

from __future__ import annotations

import gc
import importlib
import logging
import threading

from ..sharding.host.queue import running_job
from .runtime import RUNTIME

log = logging.getLogger("shardweave")

_BUSY = threading.Lock()


def begin() -> None:
    """Call it once workers have started, if each job calls `make_way`. By then all packs are
    imported. A job that comes first does this work itself."""
    threading.Thread(target=_run, name="shardweave-warm-up", daemon=True).start()


def make_way() -> None:
    """Waits for a warm-up that is under way. None begins while the job runs."""
    with _BUSY:
        pass


def _run() -> None:
    # A job replaces some of ComfyUI's functions for a while, and those would be noted for good.
    with _BUSY:
        try:
            if not running_job():
                _warm_up()
        except Exception:  # the first job will meet it again, and tell the user
            log.debug("Shardweave could not warm up.", exc_info=True)


def _warm_up() -> None:
    import cloudpickle  # the pack loads without its requirements

    from ..sharding.models.diffusion.component import DiffusionModel
    from ..sharding.models.text_encoder.component import TextEncoder
    from ..sharding.models.vae.component import Autoencoder

    is_first = "code" not in vars(RUNTIME)
    importlib.import_module("..sharding.loading.switching", __package__)
    kinds = (DiffusionModel, TextEncoder, Autoencoder)
    RUNTIME.pool.run_function(cloudpickle.dumps(lambda _: len(kinds)))  # they import these too
    RUNTIME.code.differing_now()
    if is_first:
        gc.collect()  # or so many new objects would set off a full collection in the job
