"""The layout: which devices work, how they are grouped, and what share each one takes."""

from .choices import ATTENTION_MODES, OFFLOAD_MODES, WIRE_MODES, XFUSER_KERNELS, Layout
from .degrees import Degrees, divisors
from .devices import parse_devices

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
