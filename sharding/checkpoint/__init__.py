"""Model files: their headers and dtypes. Needs neither ComfyUI nor Ray."""
