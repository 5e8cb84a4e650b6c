"""A sampler that logs when its steps begin and end. ComfyUI loads this file by path."""

import logging
import time

import comfy.k_diffusion.sampling
import comfy.samplers


def timed_euler(*args, **kwargs):
    logging.info("Sampling at %f", time.time())
    result = comfy.k_diffusion.sampling.sample_euler(*args, **kwargs)
    result.sum().item()  # a GPU has then finished
    logging.info("Sampling at %f", time.time())
    return result


class TimedEuler:
    """It takes a prompt, so that this is encoded first."""

    RETURN_TYPES = ("SAMPLER",)
    FUNCTION = "make"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"after": ("CONDITIONING", {})}}

    def make(self, after):
        return (comfy.samplers.KSAMPLER(timed_euler),)


NODE_CLASS_MAPPINGS = {"TimedEuler": TimedEuler}
