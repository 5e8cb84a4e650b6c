"""Gives the tests' server the doctor's node, from the copy of the pack beside this file."""

import runpy
from pathlib import Path

[_FILE] = Path(__file__).parent.glob("*/sharding/tools/doctor/probe_node.py")
NODE_CLASS_MAPPINGS = runpy.run_path(str(_FILE))["NODE_CLASS_MAPPINGS"]
