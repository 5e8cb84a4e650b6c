"""A node that holds a value back. ComfyUI loads this file by path."""


class HeldBack:
    """Passes `value` on once its other inputs are there, as a switch with no lazy inputs does."""

    RETURN_TYPES = ("*",)
    FUNCTION = "pass_on"

    @classmethod
    def INPUT_TYPES(cls):
        anything = ("*", {})
        return {"required": {"value": anything}, "optional": {"latent": anything, "more": anything}}

    def pass_on(self, value, **_):
        return (value,)


NODE_CLASS_MAPPINGS = {"HeldBack": HeldBack}
