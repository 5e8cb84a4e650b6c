"""The `shardweave` command, as `python -m shardweave` or, in a checkout, `python . demo`."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path


def register() -> None:
    """Makes this folder importable as `shardweave`, and takes it off the path (see __init__)."""
    root = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != root]
    if "shardweave" not in sys.modules:
        spec = importlib.util.spec_from_file_location("shardweave", root / "__init__.py")
        assert spec and spec.loader
        sys.modules["shardweave"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["shardweave"])


if __name__ == "__main__":
    register()
    sys.exit(importlib.import_module("shardweave.sharding.tools.cli").main())
