"""ComfyUI's entry to Shardweave. Importing it loads nothing heavy and starts nothing."""

from __future__ import annotations

import importlib
import sys
from typing import Any

__version__ = "0.3.0"

WEB_DIRECTORY = "web"

# ComfyUI names this module after its folder's path, but pickles that cross to the workers need
# one fixed name. The folder itself must stay off sys.path: our `nodes` would shadow ComfyUI's.
sys.modules.setdefault("shardweave", sys.modules[__name__])


def comfy_entrypoint() -> Any:
    return importlib.import_module("shardweave.nodes").Extension()
