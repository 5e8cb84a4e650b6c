"""The layout: which devices work, how they are grouped, and what share each one takes."""

from .degrees import Degrees, divisors
from .devices import parse_devices
from .settings import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, XFUSER_KERNELS, Layout

__all__ = [
    "ATTENTION_MODES",
    "OFFLOAD_MODES",
    "WIRE_MODES",
    "XFUSER_KERNELS",
    "Degrees",
    "Layout",
    "divisors",
    "parse_devices",
]
