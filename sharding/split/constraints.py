"""What a call's patches allow. ComfyUI's process works it out, and the workers keep to it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class PatchConstraints:
    """Each text names the node of the first patch that sets that constraint, or else is empty."""

    on_workers: str = ""
    """The patch's code runs on the workers. It may mix rows, so all replicas run one program, and
    it may keep state, which forbids running the call a second time."""
    sees_tokens: str = ""
    """It is handed tokens, and so may run a block's layers by itself."""
    inside_blocks: str = ""
    """All that are handed them inside a block, where a gather takes an unsplit one's memory."""
    scales_by_batch: str = ""
    """The model's file, if its layers take a scale from all rows, as NVFP4's may."""

    @property
    def needs_all_rows(self) -> str:
        """What does, so that replicas can share a call only as one program."""
        return self.on_workers or self.scales_by_batch

    def add(self, patch: str, *, between_blocks: bool = False, inside_blocks: bool = False) -> None:
        """Notes a patch that runs on the workers, and where it may look at all tokens."""
        self.on_workers = self.on_workers or patch
        if between_blocks or inside_blocks:
            self.sees_tokens = self.sees_tokens or patch
        if inside_blocks and patch not in self.inside_blocks:
            self.inside_blocks += f"{patch}; "
