"""An installed library that offers a class, whose method calls compiled code."""

from . import _compiled


class Smoothing:
    def apply(self, tokens):
        return _compiled.smooth(tokens)
